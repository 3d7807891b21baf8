"""Code generation for events: an `EventMachine` that emits each operation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rnn_track.compiler.ir import IRFunction, Pointer, Value
from rnn_track.solve.event_firing import EventDispatcher
from rnn_track.solve.event_state import Cell, EventState
from rnn_track.solve.events import Event
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.programs import EquationPrograms
from rnn_track.solve.native.ring import END
from rnn_track.solve.native.tape import OUTPUT_ENTRY, Tape
from rnn_track.solve.native.workspace import IntegratorStatus, StepInterval


class EventEmitter:
    """Emits the resets and conditions, and their calls from the integration loop.

    Attributes:
        cells: The variables of `state`, followed by their copy from before the last step.
        levels: The results of the last evaluation of the conditions.
    """

    def __init__(
        self,
        functions: EquationEmitter,
        tape: Tape | None,
        programs: EquationPrograms,
        events: Sequence[Event],
    ) -> None:
        self.functions = functions
        self.tape = tape
        workspace = self.workspace = functions.workspace
        code = self.code = workspace.code
        self.cells = workspace.time.buffer.allocate_elements(2 * EventState.count_cells(events))
        self.state = EventState(events, self.cells.__add__)
        self.table = Pointer(code.add_shared_buffer("event_table", "float"))
        self.log = Pointer(code.add_shared_buffer("event_log", "float"))
        self.log_capacity = workspace.step_count.buffer.allocate_elements(1)
        self.levels = workspace.vectors.allocate_elements(len(self.state.conditions))
        self.dispatcher = EventDispatcher(self)
        self._changed_parts = programs.find_changed_parts()
        self._resets = {
            index: self._emit_reset(programs, index) for index in programs.reset_indices
        }
        if self.state.conditions:
            self._emit_conditions(programs)

    @property
    def start_time(self) -> Value:
        return self.workspace.start_time.value

    @property
    def resolution(self) -> Value:
        return self.workspace.resolution.value

    def emit_failure_check(self) -> None:
        has_failed = self.state.failure.value.ne(0.0) | self.functions.loops.fault.value.ne(0)
        with self.code.emit_if(has_failed.any()):
            self.code.emit_return(IntegratorStatus.FAILED)

    def emit_firing(self) -> None:
        """Fire the events of the current time, and prepare the outputs there."""
        workspace = self.workspace
        code = self.code
        time = workspace.time.value
        event_count = len(self.state.events)
        if self.tape:
            self.tape.emit_capacity_check(event_count + 1)
        if self.state.conditions:
            with code.emit_if(self.state.log_length.value + event_count > self.log_capacity.value):
                code.emit_return(IntegratorStatus.EVENT_LOG_FULL)
        self.dispatcher.fire_events(time)
        workspace.previous_time.value = time  # the last step can no longer be undone
        workspace.has_first_slope.value = 0
        output_time = workspace.output_times[workspace.output_index.value]
        with code.emit_if(output_time.clamp_max(self.state.termination_time.value) <= time):
            workspace.emit_copy(
                workspace.dense_coefficients[0], workspace.state, workspace.dense_parts
            )
            workspace.dense_rate.value = 0.0
            if self.tape:
                self.tape.emit_event_store(OUTPUT_ENTRY)
        if self.tape:
            self.tape.reuses_slope.value = 0.0

    def emit_step_truncation(self, step: StepInterval) -> tuple[StepInterval, Value]:
        """End the accepted `step` at its first event, given its dense output.

        Returns:
            The shortened step, whose result is in `trial_state`, and the time of that result if
            it was interpolated, or else infinity.
        """
        workspace = self.workspace
        code = self.code
        ring = self.functions.ring
        self._emit_cell_copy(self.cells + self.state.size, self.cells)
        has_overlap = workspace.has_overlap.value
        workspace.newest_step.value = workspace.step_count.value
        locator = self.dispatcher.locator
        is_found, time, state_time = locator.locate_event(step.start, step.end, step.ends_at_stop)
        workspace.has_overlap.value = has_overlap
        with code.emit_if(self.functions.loops.fault.value.ne(0)):
            code.emit_return(IntegratorStatus.FAILED)
        with code.emit_if(is_found):
            self.state.next_stop.value = time
            workspace.emit_interpolation(workspace.trial_state, state_time, workspace.moving_parts)
            if ring.is_used:
                ring.get_slot(workspace.step_count.value)[END] = time
        return step._replace(end=time, ends_at_stop=step.ends_at_stop | is_found), code.where(
            is_found, state_time, math.inf
        )

    def emit_step_undo(self) -> None:
        if self.state.conditions:
            self._emit_cell_copy(self.cells, self.cells + self.state.size)

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Value:
        return self.code.where(condition, if_true, if_false)

    def floor(self, value: Any) -> Value:
        return self.code.emit_instruction("floor", value)

    def declare_variable(self, initial: Any) -> Cell:
        return self.code.declare_variable(initial)

    def run_if(self, condition: Any, body: Callable[[], object]) -> None:
        with self.code.emit_if(condition):
            body()

    def run_while(self, condition: Callable[[], Any], body: Callable[[], object]) -> None:
        with self.code.emit_loop():
            self.code.emit_break_if(~condition())
            body()

    def read_table(self, index: Any) -> Value:
        return self.table[index.to("int") if isinstance(index, Value) else int(index)]

    def read_log(self, index: Any) -> Value:
        return self.log[2 * index.to("int")]

    def write_log(self, index: Any, time: Any, event_index: int) -> None:
        entry = self.log + 2 * index.to("int")
        entry[0] = time
        entry[1] = float(event_index)

    def evaluate_conditions(self, time: Any, *, interpolate: bool) -> list[Any]:
        self.code.emit_call(self._conditions, time, int(interpolate))
        return [self.levels[index] for index in range(len(self.state.conditions))]

    def apply_reset(self, event_index: int, time: Any) -> Value:
        workspace = self.workspace
        parts = self._changed_parts[event_index]
        if self.tape:
            self.tape.emit_event_store(event_index)
        self.code.emit_call(self._resets[event_index], time)
        total = workspace.emit_state_sum(
            lambda offset, width: workspace.state.load(offset, width) * 0.0, parts
        )
        return (~total.eq(0.0)).any()

    def _emit_reset(self, programs: EquationPrograms, event_index: int) -> IRFunction:
        """The results go to `trial_state` first, since they may read the state lazily."""
        workspace = self.workspace
        program = programs[programs.reset_indices[event_index]]
        parts = self._changed_parts[event_index]
        with self.code.define_function("reset", "float") as function:
            (time,) = function.parameters
            state = workspace.get_parts(workspace.state)
            results = self.functions.make_lowering(program, time, state).lower_graph(program.graph)
            targets = workspace.get_parts(workspace.trial_state)
            for part in parts:
                self.functions.loops.write_tensor(targets[part], results[part])
            workspace.emit_copy(workspace.state, workspace.trial_state, parts)
        return function

    def _emit_conditions(self, programs: EquationPrograms) -> None:
        workspace = self.workspace
        code = self.code
        program = programs[programs.conditions_index]
        parts = [part for part, node in enumerate(program.arguments[1:]) if node.users]
        with code.define_function("conditions", "float", "int") as self._conditions:
            time, interpolate = self._conditions.parameters
            with code.emit_if(interpolate.ne(0)):
                workspace.emit_interpolation(workspace.stage_state, time, parts)
            with code.emit_else():
                workspace.emit_copy(workspace.stage_state, workspace.state, parts)
            state = workspace.get_parts(workspace.stage_state)
            results = self.functions.make_lowering(program, time, state).lower_graph(program.graph)
            for index, result in enumerate(results):
                self.levels[index] = result.read_elements(())

    def _emit_cell_copy(self, target: Pointer, source: Pointer) -> None:
        for offset, width in self.code.iterate_chunks(self.state.size, 8):
            target[offset] = source.load(offset, width)
