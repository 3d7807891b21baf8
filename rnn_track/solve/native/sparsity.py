"""The sparsity pattern of a traced field's Jacobian, and an ordering that makes it a narrow band.

The graph is interpreted with NaN in one component of the state, and the pattern records where the
NaN arrives. It holds for every time, state and branch: an operation that only moves or adds
elements runs unchanged, and any other is replaced by one with at least its dependencies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from rnn_track.compiler.ops.views import RESHAPE_OPS, VIEW_OPS
from rnn_track.compiler.trace import TracedProgram, get_op_name
from rnn_track.solve.native.programs import PAST, LookupArguments
from rnn_track.solve.state import StateLayout, flatten_parts

_MAX_UNANALYZED_SIZE = 12  # a band gains little in a smaller matrix
_ELEMENTS_PER_BATCH = 2**21
_PROPAGATING_OPS = frozenset(
    f"{VIEW_OPS} {RESHAPE_OPS} getitem clone copy _to_copy cat stack flip roll repeat sum mean "
    "cumsum amax amin linalg_vector_norm _softmax constant_pad_nd reflection_pad1d "
    "reflection_pad2d replication_pad1d replication_pad2d convolution index _unsafe_index "
    "index_select gather index_put index_add scatter scatter_add".split()
)
_VIEW_BY_SCATTER = {
    "select_scatter": torch.ops.aten.select.int,
    "slice_scatter": torch.ops.aten.slice.Tensor,
    "diagonal_scatter": torch.ops.aten.diagonal.default,
}
_MATMUL_OPS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"})


@dataclass(frozen=True)
class BandStructure:
    """The Jacobian's band, with rows and columns in the order of `components`.

    Attributes:
        components: Indices into the flattened state.
        lower: The number of diagonals below the main one.
        upper: The number above it.
        assumed_zeros: By index of an input of the field, the mask of the zeros that the band needs.
    """

    components: NDArray[np.int64]
    lower: int
    upper: int
    assumed_zeros: dict[int, Tensor] = field(default_factory=dict)

    @property
    def diagonal_count(self) -> int:
        """The largest number of entries in a row."""
        return min(self.lower + self.upper + 1, len(self.components))

    def count_violations(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the number of `assumed_zeros` that are not zero in `inputs`, shape (1,)."""
        counts = [((inputs[index] != 0) & mask).sum() for index, mask in self.assumed_zeros.items()]
        return sum(counts, torch.zeros(1, dtype=torch.int64))


def find_band_structure(
    program: TracedProgram,
    inputs: Sequence[Tensor],
    layout: StateLayout,
    components: NDArray[np.int64],
) -> BandStructure:
    """Return a band that contains the derivatives by the current state and by all lookups.

    Args:
        program: The traced field.
        inputs: The values of its inputs. The zeros of a matrix in a product count as structure.
        layout: That of the state.
        components: The indices of the components whose rows and columns are needed.
    """
    size = len(components)
    dense = BandStructure(components, size - 1, size - 1)
    if size <= _MAX_UNANALYZED_SIZE:
        return dense
    interpreter = _DependencyInterpreter(program, inputs)
    largest_size = max(
        value.numel()
        for node in interpreter.varying_nodes
        if isinstance(value := node.meta.get("val"), Tensor)
    )

    def find_dependent_rows(component: Tensor) -> Tensor:
        state = _make_marker(torch.arange(layout.total_size) == component)
        return flatten_parts(interpreter.propagate_markers(layout.unflatten_parts(state))).isnan()

    batch_size = max(_ELEMENTS_PER_BATCH // largest_size, 1)
    with torch.no_grad():
        transposed = torch.vmap(find_dependent_rows, chunk_size=batch_size)(
            torch.from_numpy(components)
        )
    pattern = transposed.numpy().T[components]
    structure = _measure_band(pattern, np.arange(size), components, interpreter.assumed_zeros)
    if structure.diagonal_count > 2 * pattern.sum(1).max():
        from scipy.sparse import csgraph, csr_array  # here, since the import is slow

        order = csgraph.reverse_cuthill_mckee(csr_array(pattern | pattern.T), symmetric_mode=True)
        reordered = _measure_band(pattern, order, components, interpreter.assumed_zeros)
        structure = min(structure, reordered, key=lambda band: band.diagonal_count)
    return structure if structure.diagonal_count < size else dense


def _measure_band(
    pattern: NDArray[np.bool_],
    order: NDArray[Any],
    components: NDArray[np.int64],
    assumed_zeros: dict[int, Tensor],
) -> BandStructure:
    rows, columns = np.argsort(order)[np.stack(pattern.nonzero())]
    lower, upper = (int(distances.max(initial=0)) for distances in (rows - columns, columns - rows))
    return BandStructure(components[order], lower, upper, assumed_zeros)


def _make_marker(is_dependent: Tensor) -> Tensor:
    return torch.where(is_dependent, math.nan, 1.0).double()


class _DependencyInterpreter:
    """Maps markers, which are NaN where a value depends on a component, through a graph.

    A node that varies with the time or the state holds a float marker, whatever its dtype.
    """

    def __init__(self, program: TracedProgram, inputs: Sequence[Tensor]) -> None:
        self._program = program
        self._inputs = dict(zip(program.inputs, inputs, strict=True))
        self.assumed_zeros: dict[int, Tensor] = {}
        self.varying_nodes = set(program.arguments)
        for node in program.graph.nodes:
            if not self.varying_nodes.isdisjoint(node.all_input_nodes):
                self.varying_nodes.add(node)

    def propagate_markers(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Return the markers of the field's parts."""
        program = self._program
        time = torch.ones((), dtype=torch.float64)
        values = self._inputs | dict(zip(program.arguments, [time, *state], strict=True))
        for node in program.graph.nodes:
            if node.op == "call_function":
                values[node] = self._evaluate_node(node, values)
        return [values[node].double() for node in program.outputs]

    def _evaluate_node(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        name = get_op_name(node)
        target: Any = node.target
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        operands = [operand for operand in node.all_input_nodes if operand in self.varying_nodes]
        example = node.meta["val"]
        if not operands or name == "getitem":
            return target(*args, **kwargs)
        if target is PAST:
            lookup = LookupArguments._make(node.args)
            if lookup.row_index not in self.varying_nodes:
                return self._propagate_lookup(LookupArguments._make(args), example.shape)
        elif torch.Tag.pointwise in getattr(target, "tags", ()) and isinstance(example, Tensor):
            return reduce(torch.maximum, map(values.__getitem__, operands)).expand(example.shape)
        elif all(map(_is_floating_point, [node, *operands])):
            if name in _MATMUL_OPS:
                return self._propagate_matmul(node, values)
            if name in RESHAPE_OPS.split():
                return args[0].reshape(example.shape)
            if name in _VIEW_BY_SCATTER:
                return _propagate_scatter(_VIEW_BY_SCATTER[name], *args, **kwargs)
            if name in _PROPAGATING_OPS:
                return target(*args, **kwargs)
        leaves = [leaf for operand in operands for leaf in _list_tensors(values[operand])]
        marker = _make_marker(flatten_parts(leaves).isnan().any())
        markers = [marker.expand(tensor.shape) for tensor in _list_tensors(example)]
        return markers[0] if isinstance(example, Tensor) else markers

    def _propagate_lookup(self, lookup: Any, shape: torch.Size) -> Tensor:
        """A lookup depends on the same components as a current value, and on its lag."""
        rows = lookup.x
        if lookup.row_index is not None:
            rows = rows[lookup.row_index % len(rows)]
        lag = lookup.lag.reshape((*lookup.lag.shape, *[1] * (len(shape) - lookup.lag.ndim)))
        return _make_marker(rows.isnan() | lag.isnan())

    def _propagate_matmul(self, node: fx.Node, values: dict[fx.Node, Any]) -> Tensor:
        operands: Any = node.args
        *biases, left, right = operands
        is_dependent = [values[bias].isnan() for bias in biases]
        if left in self.varying_nodes:
            is_dependent.append(values[left].isnan().float() @ self._get_nonzeros(right) > 0)
        if right in self.varying_nodes:
            is_dependent.append(self._get_nonzeros(left) @ values[right].isnan().float() > 0)
        return _make_marker(reduce(torch.logical_or, is_dependent)).expand(node.meta["val"].shape)

    def _get_nonzeros(self, factor: fx.Node) -> Tensor:
        """Return 1 for each entry of a matrix product's `factor` that may be nonzero."""
        if factor not in self._inputs:
            return torch.ones(factor.meta["val"].shape, dtype=torch.float32)
        is_zero = self._inputs[factor] == 0
        if is_zero.any():
            self.assumed_zeros[self._program.inputs.index(factor)] = is_zero
        return (~is_zero).float()


def _propagate_scatter(
    view: Any, base: Tensor, source: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Replace a view of `base`. The rule of vmap for slice_scatter fails on an open-ended slice."""
    indices = view(torch.arange(base.numel()).view(base.shape), *args, **kwargs).flatten()
    return base.flatten().index_put((indices,), source.flatten().to(base)).reshape(base.shape)


def _list_tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value)


def _is_floating_point(node: fx.Node) -> bool:
    return all(tensor.is_floating_point() for tensor in _list_tensors(node.meta["val"]))
