"""Code generation for the user's vector field, observer and history."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from rnn_track.compiler.inputs import InputPacker
from rnn_track.compiler.ir import IRFunction, Pointer, Value
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.lower import GraphLowering
from rnn_track.compiler.ops.views import RESHAPE_OPS, VIEW_OPS
from rnn_track.compiler.tensors import IRTensor, StridedTensor
from rnn_track.compiler.trace import TracedProgram, get_op_name
from rnn_track.solve.native.lookups import LookupEmitter
from rnn_track.solve.native.programs import (
    PAST,
    PAST_VJP,
    EquationPrograms,
    ProgramTensors,
    find_dependents,
    get_lookup_arguments,
)
from rnn_track.solve.native.ring import StepRingBuffer
from rnn_track.solve.native.workspace import Workspace
from rnn_track.solve.state import StateLayout


class _SplitField(NamedTuple):
    """The field as two functions, so that stages at equal times share the first one's results."""

    time_terms: IRFunction  # the operations that do not depend on the state
    state_terms: IRFunction


class EquationEmitter:
    """Emits the functions for an equation's field, observer and history, and calls of them.

    Attributes:
        variable_lookup_count: The number of the field's lookups with a variable lag. The field
            stores their delayed times in `last_lookup_times`.
        has_uniform_field: Whether the field has a second version for uniform steps.
    """

    def __init__(
        self,
        workspace: Workspace,
        loops: LoopEmitter,
        programs: EquationPrograms,
        prepared: ProgramTensors,
        output_layout: StateLayout,
    ) -> None:
        self.workspace = workspace
        self.code = workspace.code
        self.loops = loops
        self.output_layout = output_layout
        self.inputs = InputPacker(self.code)
        self.input_tensors: dict[fx.Node, StridedTensor] = {}
        for program, values in zip(programs, prepared, strict=True):
            self.input_tensors |= self.inputs.add_inputs(program.inputs, values)

        field_lookups = get_lookup_arguments(programs.field)
        parts = {item.part for program in programs for item in get_lookup_arguments(program)}
        part_count = len(workspace.layout.names)
        self.ring = StepRingBuffer(workspace, {part % part_count for part in parts})
        variable_lags = [lookup.lag for lookup in field_lookups if lookup.is_variable]
        self.variable_lookup_count = sum(math.prod(lag.meta["val"].shape) for lag in variable_lags)
        # The delayed times at a step's first stage, and contiguously at its last two stages.
        self.first_lookup_times = workspace.vectors.allocate_elements(self.variable_lookup_count)
        self.penultimate_lookup_times = workspace.vectors.allocate_elements(
            2 * self.variable_lookup_count
        )
        self.last_lookup_times = self.penultimate_lookup_times + self.variable_lookup_count

        self.lookups = LookupEmitter(self.ring, loops, *self._emit_history(programs.history))
        if programs.slope_index is not None:
            self.lookups.history_slope = self._emit_history(programs[programs.slope_index])
        self._field_program = programs.field
        self._has_events = bool(programs.event_count)
        self._observer = self._emit_observer(programs.observer)
        self.lookups.time_buffer = self.last_lookup_times
        self._general_field = self._emit_field(programs.field, is_uniform=False)
        self.lookups.time_buffer = None
        # The ring buffer search dominates a step only if the field is small enough to be inlined.
        self.has_uniform_field = (
            all(function.is_inlined for function in self._general_field)
            and bool(field_lookups)
            and not self.variable_lookup_count
            and not workspace.tableau.is_adaptive
            and not self._has_events
        )
        if self.has_uniform_field:
            self._uniform_field = self._emit_field(programs.field, is_uniform=True)

    def emit_field_call(
        self, time: Value, stage: int, state: Pointer, is_uniform: bool = False
    ) -> None:
        """Compute a stage's slope. A stage at the previous stage's time reuses its lookups."""
        code = self.code
        workspace = self.workspace
        nodes = workspace.tableau.c
        field = self._uniform_field if is_uniform else self._general_field
        is_stale = code.as_value(stage == 0 or nodes[stage] != nodes[stage - 1])
        if not is_uniform:  # a lookup with a zero lag reads the stage's state
            is_stale = is_stale | workspace.has_zero_lag.value.ne(0)
        with code.emit_if(is_stale):
            code.emit_call(field.time_terms, time, nodes[stage], state.offset)
        code.emit_call(field.state_terms, time, state.offset, workspace.slopes[stage].offset)

    def emit_observer_call(self, time: Value, output_index: Value) -> None:
        """Write the output for the state in `workspace.stage_state`."""
        self.code.emit_call(self._observer, time, output_index)

    def get_output_parts(self, outputs: Pointer, output_index: Value) -> list[StridedTensor]:
        """Return a tensor view of each part of one row of `outputs`."""
        sizes = self.output_layout.sizes
        row = outputs + output_index * sum(sizes)
        shapes = enumerate(self.output_layout.shapes)
        return [
            StridedTensor.from_pointer(row + sum(sizes[:part]), shape) for part, shape in shapes
        ]

    def make_lowering(
        self,
        program: TracedProgram,
        time: Value,
        tensors: Sequence[IRTensor] = (),
        bindings: Any = (),
        forward: TracedProgram | None = None,
    ) -> GraphLowering:
        """Return a lowering of program(time, *tensors), with `bindings` for computed nodes.

        If `program` is a pullback, `forward` is the program that it differentiates.
        """
        arguments = zip(program.arguments, [StridedTensor.from_scalar(time), *tensors], strict=True)
        rules: dict[Any, Any] = {}
        if tensors:
            rules = {PAST: self.lookups.emit_past_read, PAST_VJP: self.lookups.emit_vjp}
            is_field = self._field_program is (forward or program)
            self.lookups.is_right_continuous = self._has_events and not is_field
        values = self.input_tensors | dict(bindings) | dict(arguments)
        return GraphLowering(self.loops, values, rules)

    def _emit_history(self, program: TracedProgram) -> tuple[IRFunction, list[Pointer]]:
        """Return the history function, and the arrays in which it stores the state's parts."""
        with self.code.define_function("history", "float") as function:
            if not self.ring.is_used:
                return function, []
            (time,) = function.parameters
            lowering = self.make_lowering(program, time)
            return function, [
                self.loops.materialize_in_memory(part)
                for part in lowering.lower_graph(program.graph)
            ]

    def _emit_observer(self, program: TracedProgram) -> IRFunction:
        workspace = self.workspace
        with self.code.define_function("observer", "float", "int") as function:
            time, output_index = function.parameters
            lowering = self.make_lowering(program, time, workspace.get_parts(workspace.stage_state))
            targets = self.get_output_parts(workspace.outputs, output_index)
            self._emit_stores(targets, lowering.lower_graph(program.graph))
        return function

    def _emit_field(self, program: TracedProgram, is_uniform: bool) -> _SplitField:
        workspace = self.workspace
        code = self.code
        time_nodes = _find_time_nodes(program)
        time_node_set = set(time_nodes)
        with code.define_function("time_terms", "float", "float", "int") as time_terms:
            time, stage_fraction, state_offset = time_terms.parameters
            self.lookups.stage_fraction = stage_fraction if is_uniform else None
            state = workspace.get_parts(Pointer(workspace.vectors, state_offset))
            lowering = self.make_lowering(program, time, state)
            lowering.lower_nodes(time_nodes)
            bindings = {}
            for node in time_nodes:
                if node.op == "call_function":
                    is_live_out = bool(node.users.keys() - time_node_set)
                    bindings[node] = (
                        self._spill_value(lowering.values[node]) if is_live_out else None
                    )
        self.lookups.stage_fraction = None
        with code.define_function("state_terms", "float", "int", "int") as state_terms:
            time, state_offset, slope_offset = state_terms.parameters
            state = workspace.get_parts(Pointer(workspace.vectors, state_offset))
            lowering = self.make_lowering(program, time, state, bindings)
            targets = workspace.get_parts(Pointer(workspace.vectors, slope_offset))
            rates = lowering.lower_graph(program.graph)
            for part in workspace.moving_parts:
                self.loops.write_tensor(targets[part], rates[part])
        return _SplitField(time_terms, state_terms)

    def _spill_value(self, value: Any) -> Any:
        """Store a tensor, or a list of tensors, in memory that another function can read."""
        if isinstance(value, list):
            return [self._spill_value(item) for item in value]
        return self.loops.export_tensor(value)

    def _emit_stores(self, targets: Sequence[StridedTensor], results: Sequence[IRTensor]) -> None:
        for target, result in zip(targets, results, strict=True):
            self.loops.write_tensor(target, result)


def _find_time_nodes(program: TracedProgram) -> list[fx.Node]:
    """Return the nodes of `_SplitField.time_terms`, in order."""
    state_nodes = find_dependents(program, program.arguments[1:])
    time_dependents = find_dependents(program, program.arguments[:1])
    for node in reversed(program.graph.nodes):  # views and fills are free to rematerialize
        is_free = (
            node not in time_dependents or get_op_name(node) in f"{VIEW_OPS} {RESHAPE_OPS}".split()
        )
        if is_free and state_nodes.issuperset(node.users):
            state_nodes.add(node)
    return [node for node in program.graph.nodes if node not in state_nodes and node.op != "output"]
