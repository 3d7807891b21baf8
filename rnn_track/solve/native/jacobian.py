"""Code generation for the rows of the field's Jacobian, from the pullback of its trace."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, fx

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.compiler.pullback import trace_pullback
from rnn_track.compiler.trace import TracedProgram, get_op_name
from rnn_track.errors import UnsupportedError
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.lookups import LookupCotangents
from rnn_track.solve.native.programs import PAST_VJP, label_lookups
from rnn_track.solve.native.ring import StepRingBuffer
from rnn_track.solve.native.sparsity import find_band_structure

MAX_STATE_SIZE = 5000
MAX_JACOBIAN_ENTRIES = 250_000  # inside the band


class _CurrentStepRing(StepRingBuffer):
    """A view of a ring buffer with two cotangent slots: the current step's, and all others'."""

    def __init__(self, ring: StepRingBuffer) -> None:
        vars(self).update(vars(ring))

    def get_cotangent_slot(self, step: Value, cotangents: Pointer) -> Pointer:
        return cotangents + step.ne(self.workspace.step_count.value).to("int") * self.stride


class JacobianEmitter:
    """Emits vector–Jacobian products that each give all rows whose bands do not overlap.

    Args:
        functions: The equation's generated functions.
        program: The traced field.
        inputs: The values of its inputs.

    Attributes:
        structure: The band. A row or column index refers to its order.
        size: The number of rows. Held parts have none, unless all parts are held.
        state_gradient: After a product, the derivatives by the state.
        coefficient_gradients: Those by each coefficient of the current step's interpolant, through
            the lookups inside the step. The list is empty for an equation without lookups.
    """

    def __init__(
        self, functions: EquationEmitter, program: TracedProgram, inputs: Sequence[Tensor]
    ) -> None:
        workspace = self.workspace = functions.workspace
        code = self.code = workspace.code
        layout = workspace.layout
        sizes = layout.sizes
        pairs = zip(workspace.offsets, sizes, strict=True)
        offsets = np.concatenate([start + np.arange(size) for start, size in pairs])
        parts = np.repeat(np.arange(len(sizes)), sizes)
        (components,) = np.isin(parts, workspace.moving_parts or [0]).nonzero()
        self.size = len(components)
        if self.size > MAX_STATE_SIZE:
            raise UnsupportedError(
                f'method="radau" supports {MAX_STATE_SIZE:,} components, and it has {self.size:,}'
            )
        self.structure = find_band_structure(program, inputs, layout, components)
        if (entry_count := self.size * self.structure.diagonal_count) > MAX_JACOBIAN_ENTRIES:
            raise UnsupportedError(
                f'method="radau" supports {MAX_JACOBIAN_ENTRIES:,} entries in the band of the '
                f"Jacobian, and it has {entry_count:,}"
            )
        self._offsets = code.add_constant_table(offsets[self.structure.components])
        self._seed = workspace.allocate_vector()
        self.state_gradient = workspace.allocate_vector()
        self.coefficient_gradients = [
            workspace.allocate_vector()
            for _ in workspace.dense_coefficients
            if functions.ring.is_used
        ]
        self._emit_product_function(functions, _copy_for_differentiation(program), program, inputs)

    def prepare_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the inputs of the pullback that are not views of the field's `inputs`."""
        program = self._pullback.program
        if len(self._shared_inputs) == len(program.inputs):
            return []
        constants = [value.detach().contiguous() for value in inputs]
        values = program.compute_inputs([*constants, *program.constants[len(constants) :]])
        pairs = zip(program.inputs, values, strict=True)
        return [value for node, value in pairs if node not in self._shared_inputs]

    def get_offset(self, index: Value | int) -> Value:
        """Return the offset within a state vector of the component of a row or column."""
        return self._offsets[index]

    def iterate_entries(self, time: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over the band at `time` and `workspace.stage_state`.

        Yields:
            The row, the column, and the offset of that entry in each gradient vector.
        """
        code = self.code
        structure = self.structure
        color_count = structure.diagonal_count
        for color in code.emit_range(color_count):
            self.workspace.emit_zero_fill(self._seed)
            for index in code.emit_range(self.size - color, color_count):
                self._seed[self.get_offset(color + index)] = 1.0
            code.emit_call(self._product, time)
            for index in code.emit_range(self.size - color, color_count):
                row = code.as_value(color + index)
                first = (row - structure.lower).clamp_min(0)
                stop = (row + structure.upper + 1).clamp_max(self.size)
                for distance in code.emit_range(stop - first):
                    column = first + distance
                    yield row, column, self.get_offset(column)

    def _emit_product_function(
        self,
        functions: EquationEmitter,
        program: TracedProgram,
        original: TracedProgram,
        inputs: Sequence[Tensor],
    ) -> None:
        workspace = self.workspace
        code = self.code
        pullback = self._pullback = trace_pullback(program, program.arguments[1:], use_cache=True)
        field_inputs = [functions.input_tensors[node] for node in original.inputs]
        self._shared_inputs = pullback.find_shared_inputs(field_inputs)
        packed_nodes = [node for node in pullback.program.inputs if node not in self._shared_inputs]
        bindings = functions.inputs.add_inputs(packed_nodes, self.prepare_inputs(inputs))

        lookups = copy.copy(functions.lookups)
        ring = lookups.ring = _CurrentStepRing(functions.ring)
        slots = workspace.vectors.allocate_elements(2 * ring.stride)
        lookups.cotangents = LookupCotangents(slots, workspace.allocate_vector(), None)
        with code.define_function("jacobian_product", "float") as self._product:
            (time,) = self._product.parameters
            for offset, width in code.iterate_chunks(ring.stride):
                slots[offset] = code.as_value(0.0).broadcast_lanes(width)
            workspace.emit_zero_fill(self.state_gradient)
            tensors = [
                *workspace.get_parts(workspace.stage_state),
                *workspace.get_parts(self._seed),
            ]
            lowering = functions.make_lowering(
                pullback.program, time, tensors, self._shared_inputs | bindings, original
            )
            lowering.custom_rules = {**lowering.custom_rules, PAST_VJP: lookups.emit_vjp}
            parts = workspace.get_parts(self.state_gradient)
            targets = dict(zip(program.arguments[1:], parts, strict=True))
            lowering.accumulate_results(
                pullback.program.graph, [targets[node] for node in pullback.targets]
            )
            for part, slot_offsets in ring.coefficient_offsets.items():
                for start, width in code.iterate_chunks(workspace.layout.sizes[part]):
                    for target, offset in zip(
                        self.coefficient_gradients, slot_offsets, strict=True
                    ):
                        target[workspace.offsets[part] + start] = slots.load(offset + start, width)


def _copy_for_differentiation(program: TracedProgram) -> TracedProgram:
    """Return `program` without `detach`, and with derivatives through state-dependent lags."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(program.graph, copies))
    for node in graph.nodes:
        if get_op_name(node) == "detach":
            node.target = torch.ops.aten.alias.default
    arguments, inputs = (
        [copies[node] for node in nodes] for nodes in (program.arguments, program.inputs)
    )
    result = replace(program, graph=graph, arguments=arguments, inputs=inputs)
    label_lookups(result, [])
    return result
