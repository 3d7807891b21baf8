"""Code generation for the discrete adjoint: reverse-mode differentiation of the accepted steps.

Step sizes are treated as constants. A name that ends in `_bar` is the cotangent of that quantity,
and VJP stands for vector–Jacobian product.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import fx

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.compiler.pullback import trace_pullback
from rnn_track.compiler.tensors import MemoryStorage, StridedTensor
from rnn_track.compiler.trace import TracedProgram
from rnn_track.solve.native.lookups import LookupCotangents
from rnn_track.solve.native.programs import EquationPrograms, ProgramIndex, ProgramTensors
from rnn_track.solve.native.stepping import IntegratorEmitter
from rnn_track.solve.native.tape import OUTPUT_ENTRY, STEP_ENTRY, Tape, TapeEntry
from rnn_track.solve.native.workspace import IntegratorStatus, StepInterval, emit_weighted_sum

# For a step with a lookup inside it. Each iteration scales the residual by about h·|∂f/∂past|.
_MAX_ADJOINT_ITERATIONS = 40


@dataclass
class _BackwardProgram:
    program: TracedProgram
    forward_index: int  # the forward program that supplies its constants
    is_packed: list[bool]  # for each input, whether it needs a separate allocation


class AdjointEmitter:
    """Emits `backpropagate`, which reads the tape in reverse. Its state is in "cotangents"."""

    def __init__(
        self,
        integrator: IntegratorEmitter,
        tape: Tape,
        programs: EquationPrograms,
        prepared: ProgramTensors,
    ) -> None:
        self.integrator = integrator
        self.tape = tape
        self.functions = integrator.functions
        self.ring = integrator.ring
        workspace = self.workspace = integrator.workspace
        code = self.code = integrator.code
        self._programs = programs
        self._prepared = prepared
        self._backward_programs = list[_BackwardProgram]()
        self.inputs_bar = Pointer(code.add_shared_buffer("inputs_bar", "float"))
        self.ring_bar = Pointer(code.add_shared_buffer("ring_bar", "float"))
        self.outputs_bar = Pointer(code.add_shared_buffer("outputs_bar", "float"))
        self.jumps = Pointer(
            code.add_shared_buffer("jumps", "float")
        )  # pairs of a time and its cotangent
        cotangents = code.add_shared_buffer("cotangents", "float")
        size = workspace.padded_size
        # These three pass from each step to the previous one.
        self.end_bar = cotangents.allocate_elements(size)
        self.fsal_bar = cotangents.allocate_elements(size)  # of the slope that two steps share
        self.next_slope = cotangents.allocate_elements(size)  # the first slope after a stop
        self.history_bar = cotangents.allocate_elements(size)
        self.time_bar = cotangents.allocate_elements(1)
        self._processed_steps = cotangents.allocate_elements(1)  # of the current tape
        self._processed_outputs = cotangents.allocate_elements(1)
        self.start_bar = cotangents.allocate_elements(size)
        self.stage_bar = cotangents.allocate_elements(size)
        self.slope_bars = [cotangents.allocate_elements(size) for _ in workspace.slopes]
        self.dense_bars = [cotangents.allocate_elements(size) for _ in workspace.dense_coefficients]

        history = programs.history
        with code.define_function("history_vjp", "float") as self._history_vjp:
            self.time_bar.value = 0.0
            if self.ring.is_used:
                (time,) = self._history_vjp.parameters
                targets = {history.arguments[0]: StridedTensor.from_pointer(self.time_bar, ())}
                seeds = workspace.get_parts(self.history_bar)
                self._emit_vjp(ProgramIndex.HISTORY, time, [], seeds, targets)
            workspace.emit_zero_fill(self.history_bar)
        is_history_constant = not history.arguments[0].users
        self.functions.lookups.cotangents = LookupCotangents(
            self.ring_bar, self.history_bar, None if is_history_constant else self._emit_history_vjp
        )
        with code.define_function("field_vjp", "float", "int") as self._field_vjp:
            time, seed_offset = self._field_vjp.parameters
            seeds = workspace.get_parts(Pointer(cotangents, seed_offset))
            self._emit_state_vjp(ProgramIndex.FIELD, time, seeds)
        with code.define_function("observer_vjp", "float", "int") as self._observer_vjp:
            time, output_index = self._observer_vjp.parameters
            seeds = self.functions.get_output_parts(self.outputs_bar, output_index)
            self._emit_state_vjp(ProgramIndex.OBSERVER, time, seeds)
        self._reset_vjps = {}
        for event_index, index in programs.reset_indices.items():
            with code.define_function("reset_vjp", "float") as function:
                (time,) = function.parameters
                self._emit_state_vjp(index, time, workspace.get_parts(self.end_bar))
            self._reset_vjps[event_index] = function

    def prepare_inputs(self, prepared: ProgramTensors) -> list[torch.Tensor]:
        """Return the inputs of the backward programs, which follow those of the forward ones."""
        programs = self._backward_programs
        return [value for entry in programs for value in _prepare_backward_inputs(entry, prepared)]

    def emit_backward_loop(self) -> None:
        """Emit `backpropagate`. It pauses after `iteration_budget` steps, and can resume."""
        workspace = self.workspace
        code = self.code
        with code.define_function("backpropagate", exported=True):
            output_index = code.allocate_stack_array("int", 1)
            output_index.value = workspace.output_index.value - self._processed_outputs.value.to(
                "int"
            )
            with code.emit_loop():  # after an undone step, these belong to the next segment
                output_time = workspace.output_times[(output_index.value - 1).clamp_min(0)]
                is_reached = self.integrator.emit_state_time(output_time) <= workspace.time.value
                code.emit_break_if(is_reached | output_index.value.eq(0))
                output_index.value -= 1
            with code.emit_loop():
                processed = self._processed_steps.value.to("int")
                code.emit_break_if(processed >= workspace.tape_length.value)
                with code.emit_if(workspace.iteration_budget.value <= 0):
                    self._processed_outputs.value = (
                        workspace.output_index.value - output_index.value
                    )
                    code.emit_return(IntegratorStatus.PAUSED)
                workspace.iteration_budget.value -= 1
                self._processed_steps.value = processed + 1
                entry = self.tape.emit_entry_load(workspace.tape_length.value - 1 - processed)
                with code.emit_if(entry.kind.eq(STEP_ENTRY)):
                    self._emit_step_entry_adjoint(entry, output_index)
                if self.integrator.events:
                    self._emit_event_adjoint(entry, output_index)
            self._processed_steps.value = self._processed_outputs.value = 0.0
            with code.emit_if(workspace.is_first_segment.value.ne(0)):
                self._emit_initial_state_adjoint()

    def _emit_step_entry_adjoint(self, entry: TapeEntry, output_index: Pointer) -> None:
        workspace = self.workspace
        step = entry.step
        workspace.newest_step.value = entry.step_index
        self._emit_output_adjoint(step, output_index)
        if self.integrator.events:
            with self.code.emit_if(entry.event_detail < math.inf):  # the result was interpolated
                self._emit_dense_accumulation(
                    self.end_bar, (entry.event_detail - step.start) / step.length
                )
                workspace.emit_zero_fill(self.end_bar)
        self._emit_jump_adjoint(step)
        workspace.newest_step.value = entry.step_index - (~entry.has_overlap).to("int")
        self._emit_step_adjoint(step, entry.step_index, entry.has_overlap)
        with self.code.emit_if(entry.starts_at_stop):
            workspace.newest_step.value = entry.step_index - 1
            self._emit_first_stage_adjoint(step)

    def _emit_event_adjoint(self, entry: TapeEntry, output_index: Pointer) -> None:
        """Backpropagate a reset, or the outputs that follow the events of one time."""
        workspace = self.workspace
        code = self.code
        with code.emit_if(entry.kind.ne(STEP_ENTRY)):
            workspace.newest_step.value = entry.step_index - 1
            workspace.emit_copy(workspace.stage_state, workspace.state)
            for event_index, reset_vjp in self._reset_vjps.items():
                with code.emit_if(entry.kind.eq(event_index)):
                    code.emit_call(reset_vjp, entry.step.start)
                    workspace.emit_copy(self.end_bar, self.stage_bar)
            with code.emit_if(entry.kind.eq(OUTPUT_ENTRY)), code.emit_loop():
                code.emit_break_if(output_index.value <= entry.event_detail)
                output_index.value -= 1
                code.emit_call(self._observer_vjp, entry.step.start, output_index.value)
                self._emit_accumulation(self.end_bar, self.stage_bar)

    def _emit_state_vjp(self, index: int, time: Value, seeds: Sequence[StridedTensor]) -> None:
        """Set `stage_bar` to a program's VJP with respect to the state in `stage_state`."""
        workspace = self.workspace
        program = self._programs[index]
        targets = dict(zip(program.arguments[1:], workspace.get_parts(self.stage_bar), strict=True))
        workspace.emit_zero_fill(self.stage_bar)
        self._emit_vjp(index, time, workspace.get_parts(workspace.stage_state), seeds, targets)

    def _emit_vjp(
        self,
        index: int,
        time: Value,
        state: Sequence[StridedTensor],
        seeds: Sequence[StridedTensor],
        targets: dict[fx.Node, StridedTensor],
    ) -> None:
        """Add a program's VJP to `targets`, and to `inputs_bar` for inputs that need a gradient."""
        functions = self.functions
        forward = self._programs[index]
        for node, value in zip(forward.inputs, self._prepared[index], strict=True):
            if value.requires_grad:
                storage = functions.input_tensors[node].storage
                assert isinstance(storage, MemoryStorage)
                targets[node] = StridedTensor.from_pointer(
                    self.inputs_bar + storage.pointer.offset, value.shape
                )
        backward = trace_pullback(forward, list(targets))
        bindings = backward.find_shared_inputs(
            [functions.input_tensors[node] for node in forward.inputs]
        )
        nodes = backward.program.inputs
        entry = _BackwardProgram(backward.program, index, [node not in bindings for node in nodes])
        self._backward_programs.append(entry)
        values = _prepare_backward_inputs(entry, self._prepared)
        bindings |= functions.inputs.add_inputs(list(compress(nodes, entry.is_packed)), values)
        lowering = functions.make_lowering(
            backward.program, time, [*state, *seeds], bindings, forward
        )
        lowering.accumulate_results(
            backward.program.graph, [targets[node] for node in backward.targets]
        )

    def _emit_history_vjp(self, time: Value) -> Value:
        """Backpropagate `history_bar` through history(time), and return the cotangent of `time`."""
        self.code.emit_call(self._history_vjp, time)
        return self.time_bar.value

    def _emit_output_adjoint(self, step: StepInterval, output_index: Pointer) -> None:
        """Add the cotangents of the outputs inside `step` to those of its interpolant."""
        workspace = self.workspace
        code = self.code
        with code.emit_if(workspace.output_times[output_index.value - 1] > step.start):
            self.integrator.emit_dense_output(step)
        with code.emit_loop():
            time = workspace.output_times[output_index.value - 1]
            code.emit_break_if(
                time <= step.start
            )  # terminates, as the first output is the start time
            output_index.value -= 1
            theta = self.integrator.emit_interpolation(time)
            code.emit_call(self._observer_vjp, time, output_index.value)
            self._emit_dense_accumulation(self.stage_bar, theta)

    def _emit_dense_accumulation(self, state_bar: Pointer, theta: Value) -> None:
        """Add the cotangent of the interpolant's value at `theta` to that of its coefficients."""
        power = self.code.as_value(1.0)
        for coefficient_bar in self.dense_bars:
            self._emit_accumulation(coefficient_bar, state_bar, power)
            power = power * theta

    def _emit_jump_adjoint(self, step: StepInterval) -> None:
        """Accumulate the cotangent of the time of a jump at `step.end`: see `jump_sensitivity`."""
        workspace = self.workspace
        code = self.code

        def emit_term(offset: Value | int, width: int) -> Value:
            last_slope = workspace.slopes[-1].load(offset, width)
            slope_jump = last_slope - self.next_slope.load(offset, width)
            return self.end_bar.load(offset, width) * slope_jump

        with code.emit_if(step.ends_at_stop):
            for jump in code.emit_range(workspace.jump_count.value):
                with code.emit_if(
                    abs(self.jumps[2 * jump] - step.end) <= workspace.resolution.value
                ):
                    self.jumps[2 * jump + 1] += workspace.emit_state_sum(emit_term)

    def _emit_step_adjoint(self, step: StepInterval, step_index: Value, has_overlap: Value) -> None:
        """Map the cotangents of the final state and last slope to those of the initial and first.

        A lookup inside the step adds to the step's interpolant cotangent, which requires iteration.
        """
        workspace = self.workspace
        code = self.code
        workspace.emit_zero_fill(self.start_bar)
        workspace.emit_zero_fill(self.slope_bars[0])
        for _ in code.emit_range(_MAX_ADJOINT_ITERATIONS):
            self._emit_interpolant_adjoint(step, step_index)
            for stage in reversed(range(1, len(self.slope_bars))):
                self._emit_stage_adjoint(step, stage)
            code.emit_break_if(~has_overlap)
            workspace.emit_zero_fill(self.end_bar)
            workspace.emit_zero_fill(self.fsal_bar)
            residual = self._emit_slot_norm(step_index)
            start_norm = workspace.emit_state_sum(
                lambda offset, width: abs(self.start_bar.load(offset, width))
            )
            code.emit_break_if(~(residual > 1e-15 * start_norm))
        if self.ring.is_used:
            with code.emit_if(has_overlap):  # clear the residual, since the slot will be reused
                for offset, width in code.iterate_chunks(self.ring.stride):
                    zero = code.as_value(0.0).broadcast_lanes(width)
                    self.ring.get_cotangent_slot(step_index, self.ring_bar)[offset] = zero
        workspace.emit_copy(self.end_bar, self.start_bar)
        workspace.emit_copy(self.fsal_bar, self.slope_bars[0])

    def _emit_stage_adjoint(self, step: StepInterval, stage: int) -> None:
        """Backpropagate a stage's slope to the initial state and the earlier slopes."""
        workspace = self.workspace
        weights = workspace.tableau.a[stage]
        workspace.emit_stage_state(workspace.stage_state, weights, step.length)
        time = self.integrator.emit_stage_time(step, stage)
        self.code.emit_call(self._field_vjp, time, self.slope_bars[stage].offset)
        for offset, width in workspace.iterate_chunks():
            state_bar = self.stage_bar.load(offset, width)
            if stage == len(self.slope_bars) - 1:  # the last stage's state is the final state
                state_bar = state_bar + self.end_bar.load(offset, width)
            self.start_bar[offset] = self.start_bar.load(offset, width) + state_bar
            for weight, slope_bar in zip(weights, self.slope_bars, strict=False):
                if weight:
                    previous = slope_bar.load(offset, width)
                    slope_bar[offset] = previous + (step.length * weight) * state_bar

    def _emit_interpolant_adjoint(self, step: StepInterval, step_index: Value) -> None:
        """Move the cotangents of the step's interpolant to its initial state and its slopes."""
        workspace = self.workspace
        code = self.code
        ring = self.ring
        columns = workspace.tableau.dense_weights.T
        slot = ring.get_cotangent_slot(step_index, self.ring_bar)
        for part, size in enumerate(workspace.layout.sizes):
            for start, width in code.iterate_chunks(size):
                offset = start + workspace.offsets[part]
                zero = code.as_value(0.0).broadcast_lanes(width)
                terms = [vector.load(offset, width) for vector in self.dense_bars]
                for power, coefficient_bar in enumerate(self.dense_bars):
                    coefficient_bar[offset] = zero
                    if part in ring.coefficient_offsets:
                        slot_offset = start + ring.coefficient_offsets[part][power]
                        terms[power] = terms[power] + slot.load(slot_offset, width)
                        slot[slot_offset] = zero
                self.start_bar[offset] = self.start_bar.load(offset, width) + terms[0]
                sums = [step.length * emit_weighted_sum(column, terms[1:]) for column in columns]
                sums[0] += self.slope_bars[0].load(offset, width)
                sums[-1] += self.fsal_bar.load(offset, width)
                for slope_bar, value in zip(self.slope_bars, sums, strict=True):
                    slope_bar[offset] = value

    def _emit_first_stage_adjoint(self, step: StepInterval) -> None:
        """Backpropagate the first slope after a stop, where FSAL does not apply."""
        workspace = self.workspace
        workspace.emit_copy(workspace.stage_state, workspace.state)
        time = step.start + workspace.resolution.value
        self.code.emit_call(self._field_vjp, time, self.fsal_bar.offset)
        self._emit_accumulation(self.end_bar, self.stage_bar)
        workspace.emit_zero_fill(self.fsal_bar)
        workspace.emit_copy(self.next_slope, workspace.slopes[0])

    def _emit_initial_state_adjoint(self) -> None:
        """Backpropagate the output at the start time, and the remaining `history_bar`."""
        workspace = self.workspace
        workspace.newest_step.value = -1
        if self.integrator.events is None:  # otherwise that output has an entry on the tape
            workspace.emit_copy(workspace.stage_state, workspace.state)
            self.code.emit_call(self._observer_vjp, workspace.start_time.value, 0)
            self._emit_accumulation(self.end_bar, self.stage_bar)
        self.code.emit_call(self._history_vjp, workspace.start_time.value)

    def _emit_accumulation(
        self, target: Pointer, source: Pointer, factor: Value | float = 1.0
    ) -> None:
        """Emit target += factor · source, for two state vectors."""
        for offset, width in self.workspace.iterate_chunks():
            target[offset] = target.load(offset, width) + factor * source.load(offset, width)

    def _emit_slot_norm(self, step_index: Value) -> Value:
        """Return the 1-norm of a step's slot in `ring_bar`."""
        total = self.code.declare_variable(0.0)
        slot = self.ring.get_cotangent_slot(step_index, self.ring_bar)
        for offset, width in self.code.iterate_chunks(
            self.ring.stride if self.ring.is_used else 0, 8
        ):
            total.value += abs(slot.load(offset, width)).reduce_lanes(operator.add)
        return total.value


def _prepare_backward_inputs(
    entry: _BackwardProgram, prepared: ProgramTensors
) -> list[torch.Tensor]:
    """Return the inputs of a backward program that need a separate allocation."""
    if not any(entry.is_packed):
        return []
    forward_inputs = [value.detach().contiguous() for value in prepared[entry.forward_index]]
    program = entry.program
    values = program.compute_inputs([*forward_inputs, *program.constants[len(forward_inputs) :]])
    return list(compress(values, entry.is_packed))
