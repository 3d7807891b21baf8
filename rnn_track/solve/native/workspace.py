"""The memory layout and status codes that the generated integrator shares with Python."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from rnn_track.compiler.ir import Buffer, CodeBuilder, Operand, Pointer, Value, Variable
from rnn_track.compiler.tensors import StridedTensor
from rnn_track.solve.methods import ButcherTableau, evaluate_polynomial
from rnn_track.solve.state import StateLayout

type ChunkFunction = Callable[[Value | int, int], Value]
"""Maps the offset and width of a chunk of the state to a value of that width."""


class IntegratorStatus(IntEnum):
    """The reason that the generated code returned."""

    DONE = 0
    PAUSED = 1  # the iteration budget is exhausted, so that Python can handle Ctrl-C
    RING_FULL = 2
    TAPE_FULL = 3
    DISCONTINUITY_CROSSED = 4  # by a lookup's delayed time, inside the step
    FAILED = 5
    EVENT_LOG_FULL = 6


class StepInterval(NamedTuple):
    """The times of one step, as values of the generated code."""

    start: Value
    end: Value
    ends_at_stop: Value
    length: Value


class Workspace:
    """The integrator's variables, each an `Array` in a shared buffer.

    They hold the complete state of a run, so the generated code can resume after any return.

    Attributes:
        held_parts: The parts that only events change. Their slopes stay zero, and stages skip them.
        moving_parts: The other parts.
        dense_parts: The parts that have dense output. A held part that nothing reads has none.
    """

    def __init__(
        self,
        code: CodeBuilder,
        layout: StateLayout,
        tableau: ButcherTableau,
        held_parts: Sequence[int],
        has_adjoint: bool,
    ) -> None:
        self.has_adjoint = has_adjoint
        self.held_parts = held_parts
        self.moving_parts = [part for part in range(len(layout.names)) if part not in held_parts]
        self.dense_parts = list(range(len(layout.names)))
        self.code = code
        self.layout = layout
        self.tableau = tableau
        floats = code.add_shared_buffer("float_scalars", "float")
        integers = code.add_shared_buffer("int_scalars", "int")
        self.vectors = code.add_shared_buffer("vectors", "float")
        self.cursors = code.add_shared_buffer(
            "cursors", "int"
        )  # the step that each lookup last read
        self.stops = Pointer(code.add_shared_buffer("stops", "float"))
        self.discontinuities = Pointer(code.add_shared_buffer("discontinuities", "float"))
        self.output_times = Pointer(code.add_shared_buffer("times", "float"))
        self.outputs = Pointer(code.add_shared_buffer("outputs", "float"))
        step_log = code.add_shared_buffer("step_log", "float")  # a ring of the steps' end times
        self.step_log = step_log.allocate_elements(1)

        # Constant during a run
        self.start_time = floats.allocate_elements(1)
        self.resolution = floats.allocate_elements(1)
        self.rtol = floats.allocate_elements(1)
        self.probe_perturbation = floats.allocate_elements(1)  # 0 if no atol is automatic
        self.short_step = floats.allocate_elements(1)
        self.max_step = floats.allocate_elements(1)
        self.intervals_per_step = floats.allocate_elements(1)
        self.step_log_mask = integers.allocate_elements(1)
        self.max_delay = floats.allocate_elements(1)
        self.history_window = floats.allocate_elements(1)
        self.min_lag = floats.allocate_elements(1)  # of the positive constant lags

        # Step size control
        self.time = floats.allocate_elements(1)
        self.step_size = floats.allocate_elements(1)  # proposed for the next step
        self.log2_previous_error = floats.allocate_elements(1)
        self.trial_end_time = floats.allocate_elements(1)
        self.previous_time = floats.allocate_elements(1)  # the start of the last accepted step
        self.previous_output_time = floats.allocate_elements(1)

        self.invalid_lag = floats.allocate_elements(1)
        self.invalid_lag_time = floats.allocate_elements(1)
        self.has_invalid_lag = integers.allocate_elements(1)

        # Progress
        self.uniform_since = floats.allocate_elements(1)  # all later steps had the full size
        self.iteration_budget = integers.allocate_elements(1)  # steps and outputs until a pause
        self.step_count = integers.allocate_elements(1)
        self.grid_index = integers.allocate_elements(1)  # of the last fixed grid point reached
        self.next_stop_index = integers.allocate_elements(1)
        self.discontinuity_count = integers.allocate_elements(1)
        self.output_index = integers.allocate_elements(1)  # of the next output to write
        self.output_count = integers.allocate_elements(1)
        self.has_first_slope = integers.allocate_elements(1)  # FSAL: slopes[0] is reusable
        self.is_crossing_resolved = integers.allocate_elements(1)  # the step needs no crossing test
        self.has_overlap = integers.allocate_elements(1)  # a lookup fell inside the current step
        self.has_zero_lag = integers.allocate_elements(1)

        # The ring buffer
        self.oldest_step = integers.allocate_elements(1)
        self.newest_step = integers.allocate_elements(1)
        self.ring_mask = integers.allocate_elements(1)
        self.pinned_time = floats.allocate_elements(1)  # its history window is never overwritten

        # The step that `dense_coefficients` interpolates: θ = (t − dense_start) · dense_rate
        self.dense_start = floats.allocate_elements(1)
        self.dense_rate = floats.allocate_elements(1)

        # The adjoint
        self.tape_length = integers.allocate_elements(1)
        self.tape_capacity = integers.allocate_elements(1)
        self.is_first_segment = integers.allocate_elements(1)
        self.jump_count = integers.allocate_elements(1)
        self.cotangent_ring_mask = integers.allocate_elements(1)

        packing = Buffer(code, "", "float")
        self.offsets: list[int] = [packing.allocate_elements(size).offset for size in layout.sizes]  # type: ignore[misc]
        self.padded_size = packing.size
        self.state = self.allocate_vector()
        self.stage_state = self.allocate_vector()
        self.trial_state = self.allocate_vector()
        self.previous_iterate = self.allocate_vector()
        self.atol = self.allocate_vector()
        self.phase = self.allocate_vector()  # see `solve.tolerance`
        self.slopes = [self.allocate_vector() for _ in tableau.c]
        degree = len(tableau.dense_weights)
        self.dense_coefficients = [self.allocate_vector() for _ in range(degree + 1)]

    def allocate_vector(self) -> Pointer:
        """Allocate memory for one state."""
        return self.vectors.allocate_elements(self.padded_size)

    def get_parts(self, vector: Pointer) -> list[StridedTensor]:
        """Return a tensor view of each part of the state in `vector`."""
        pairs = zip(self.offsets, self.layout.shapes, strict=True)
        return [StridedTensor.from_pointer(vector + offset, shape) for offset, shape in pairs]

    def iterate_chunks(
        self, parts: Sequence[int] | None = None
    ) -> Iterator[tuple[Value | int, int]]:
        """Yield the offset and width of each SIMD chunk of a state, or of its `parts`.

        The chunks match those that the field stores, which allows store-to-load forwarding.
        """
        for part in range(len(self.offsets)) if parts is None else parts:
            for start, width in self.code.iterate_chunks(self.layout.sizes[part]):
                yield start + self.offsets[part], width

    def emit_copy(
        self, target: Pointer, source: Pointer, parts: Sequence[int] | None = None
    ) -> None:
        for offset, width in self.iterate_chunks(parts):
            target[offset] = source.load(offset, width)

    def emit_zero_fill(self, target: Pointer) -> None:
        for offset, width in self.iterate_chunks():
            target[offset] = self.code.as_value(0.0).broadcast_lanes(width)

    def emit_state_sum(self, term: ChunkFunction, parts: Sequence[int] | None = None) -> Value:
        """Return the sum of `term` over all components of the state, or of its `parts`."""
        code = self.code
        lanes = min(max(self.layout.sizes), code.width, 8)
        accumulator: Variable = code.declare_variable(code.as_value(0.0).broadcast_lanes(lanes))
        for offset, width in self.iterate_chunks(parts):
            padding = [code.as_value(0.0).broadcast_lanes(-width % lanes)] * (width % lanes > 0)
            padded_term = code.concatenate_lanes([term(offset, width), *padding])
            accumulator.value += padded_term.reduce_lanes(Value.__add__, (-1, lanes))
        return accumulator.value.reduce_lanes(Value.__add__)

    def emit_stage_state(
        self,
        target: Pointer,
        weights: Sequence[float],
        length: Value,
        parts: Sequence[int] | None = None,
    ) -> None:
        """Emit target = state + length · Σ weights·slopes, adding the newest slope last."""
        pairs = zip(weights, self.slopes, strict=False)
        terms = [(length * weight, slope) for weight, slope in pairs if weight]
        for offset, width in self.iterate_chunks(parts):
            total = self.state.load(offset, width)
            for factor, slope in terms:
                total = total + factor * slope.load(offset, width)
            target[offset] = total

    def emit_interpolation(self, target: Pointer, time: Value, parts: Sequence[int]) -> Value:
        """Store `parts` of the dense output at `time` in `target`, and return θ."""
        theta = (time - self.dense_start.value) * self.dense_rate.value
        for offset, width in self.iterate_chunks(parts):
            coefficients = [vector.load(offset, width) for vector in self.dense_coefficients]
            target[offset] = evaluate_polynomial(theta, coefficients)
        return theta

    def emit_coefficients(self, offset: Value | int, width: int, length: Value) -> list[Value]:
        """Return one chunk of the current step's interpolant, in ascending powers of θ."""
        slopes = [slope.load(offset, width) for slope in self.slopes]
        increments = [length * emit_weighted_sum(row, slopes) for row in self.tableau.dense_weights]
        return [self.state.load(offset, width), *increments]


def emit_weighted_sum(weights: Sequence[Operand], values: Sequence[Value]) -> Value:
    """Return Σ weights·values, omitting constant weights that are zero up to rounding."""
    pairs = zip(weights, values, strict=True)
    terms = [
        value * weight
        for weight, value in pairs
        if isinstance(weight, Value) or abs(weight) > 1e-14
    ]
    return (
        sum(terms[1:], terms[0])
        if terms
        else values[0].code.as_value(0.0).broadcast_lanes(values[0].width)
    )


def pad_to_cache_line(size: int) -> int:
    """Round a count of float64 values up to whole cache lines, unless it is below one."""
    return size if size < 8 else -(-size // 8) * 8
