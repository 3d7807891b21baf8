"""Code generation for the stored past: a ring buffer with one interpolant per step."""

from collections.abc import Iterable

from rnn_track.compiler.ir import Buffer, Pointer, Value
from rnn_track.solve.methods import MAX_EXTRAPOLATION
from rnn_track.solve.native.workspace import IntegratorStatus, Workspace, pad_to_cache_line

START, END, RATE = range(3)  # the offsets in a slot's header; RATE is 1 / length


class StepRingBuffer:
    """A ring buffer whose capacity is a power of two. It stores only the state parts in `parts`.

    Attributes:
        coefficient_offsets: For each stored part, the offset of each coefficient within a slot.
        stride: The size of a slot.
    """

    def __init__(self, workspace: Workspace, parts: Iterable[int]) -> None:
        self.workspace = workspace
        self.code = workspace.code
        self.slots = Pointer(self.code.add_shared_buffer("ring", "float"))
        packing = Buffer(self.code, "", "float", size=3)
        sizes = workspace.layout.sizes
        self.coefficient_offsets = {
            part: [
                packing.allocate_elements(sizes[part]).offset for _ in workspace.dense_coefficients
            ]
            for part in sorted(parts)
        }
        self.stride = pad_to_cache_line(packing.size)

    @property
    def is_used(self) -> bool:
        """False for an equation without lookups."""
        return bool(self.coefficient_offsets)

    def get_slot(self, step: Value) -> Pointer:
        return self.slots + (step & self.workspace.ring_mask.value) * self.stride

    def get_cotangent_slot(self, step: Value, cotangents: Pointer) -> Pointer:
        """Return the step's slot in the ring buffer `cotangents`, which has a separate capacity."""
        return cotangents + (step & self.workspace.cotangent_ring_mask.value) * self.stride

    def emit_slot_reservation(self) -> None:
        """Free the slot for the next step, or return RING_FULL so that Python grows the buffer."""
        workspace = self.workspace
        code = self.code
        oldest = workspace.oldest_step.value
        with code.emit_if(workspace.step_count.value - oldest > workspace.ring_mask.value):
            reference_time = workspace.time.value.clamp_max(workspace.pinned_time.value)
            earliest_needed = reference_time - workspace.history_window.value
            with code.emit_if(self.get_slot(oldest)[END].assume_uniform() >= earliest_needed):
                code.emit_return(IntegratorStatus.RING_FULL)
            workspace.oldest_step.value = oldest + 1

    def emit_step_store(self, end: Value, length: Value) -> None:
        """Store the interpolant of the current step."""
        workspace = self.workspace
        slot = self.get_slot(workspace.step_count.value)
        slot[START] = workspace.time.value
        slot[END] = end
        slot[RATE] = 1.0 / length
        for part, offsets in self.coefficient_offsets.items():
            for start, width in self.code.iterate_chunks(workspace.layout.sizes[part]):
                state_offset = start + workspace.offsets[part]
                coefficients = workspace.emit_coefficients(state_offset, width, length)
                if part in workspace.held_parts:
                    zero = self.code.as_value(0.0).broadcast_lanes(width)
                    coefficients[1:] = [zero] * (len(offsets) - 1)
                for offset, coefficient in zip(offsets, coefficients, strict=True):
                    slot[start + offset] = coefficient

    def emit_uniform_index(self, stage_fraction: Value, lag: Value) -> tuple[Value, Value]:
        """Compute the result of `emit_step_search` directly, if all steps have equal length."""
        fractional_offset = stage_fraction - lag / self.workspace.step_size.value
        step_offset = self.code.emit_instruction("floor", fractional_offset)
        return self.workspace.step_count.value + step_offset.to(
            "int"
        ), fractional_offset - step_offset

    def emit_step_search(self, time: Value, cursor: Pointer) -> tuple[Value, Value]:
        """Return the step that contains `time`, and θ in it, by linear search from `cursor`."""
        workspace = self.workspace
        code = self.code
        oldest = workspace.oldest_step.value
        newest = workspace.newest_step.value
        # A lag that is a multiple of the step falls on a knot. Without a tolerance, rounding would
        # make the branch unpredictable there.
        tolerance = workspace.resolution.value * 0.25
        step = code.declare_variable(cursor.value.clamp_min(oldest).clamp_max(newest))
        theta = code.declare_variable(0.0)
        lower_bound = code.declare_variable(oldest)
        with code.emit_loop():
            header = self.get_slot(step.value).load(0, 3)
            start, end, rate = (
                header.take_lanes(offset).assume_uniform() for offset in (START, END, RATE)
            )
            theta.value = (time - start) * rate
            is_later = (time > end + tolerance) & (step.value < newest)
            is_earlier = (time < start - tolerance) & (step.value > lower_bound.value)
            code.emit_break_if(~(is_later | is_earlier))
            step.value += code.where(is_later, 1, -1)
            # The search never reverses after moving forward, so it terminates.
            lower_bound.value = code.where(is_later, step.value, lower_bound.value)
        cursor.value = step.value
        return step.value, theta.value.clamp_max(MAX_EXTRAPOLATION)
