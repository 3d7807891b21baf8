"""Lowering rules for gathers, scatters and searches, whose indices are tensors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnn_track.compiler.ir import Value
from rnn_track.compiler.loops import CoordinateMap, ScatterUpdate
from rnn_track.compiler.ops.registry import LoweringContext, register_rule
from rnn_track.compiler.tensors import (
    Coordinates,
    IRTensor,
    LazyTensor,
    Shape,
    StridedTensor,
    VectorIndex,
)
from rnn_track.errors import UnsupportedError


class _AdvancedIndex:
    """x[indices] by NumPy's rules: the result's `shape`, and the source of each element."""

    def __init__(
        self,
        context: LoweringContext,
        source_shape: Shape,
        indices: Sequence[IRTensor | None],
        *,
        allow_negative: bool = True,
    ) -> None:
        by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.kind == "bool" for index in by_axis.values()):
            raise UnsupportedError("it indexes with a boolean mask; torch.where would compile")
        index_shape = np.broadcast_shapes(*(index.shape for index in by_axis.values()))
        self._indices = {
            axis: context.broadcast_operand(index, index_shape) for axis, index in by_axis.items()
        }
        are_adjacent = max(by_axis) - min(by_axis) == len(by_axis) - 1
        first_axis = min(by_axis) if are_adjacent else 0
        free_shape = [size for axis, size in enumerate(source_shape) if axis not in by_axis]
        self.shape = (*free_shape[:first_axis], *index_shape, *free_shape[first_axis:])
        if 0 in source_shape and 0 not in self.shape:
            raise UnsupportedError(f"it indexes an empty tensor of shape {source_shape}")
        self._index_axes = slice(first_axis, first_axis + len(index_shape))
        self._context = context
        self._source_shape = source_shape
        self._allow_negative = allow_negative

    def map_coordinates(self, coordinates: Coordinates) -> Coordinates:
        """Map coordinates in x[indices] to bounds-checked coordinates in x."""
        axes = self._index_axes
        free_coordinates = iter([*coordinates[: axes.start], *coordinates[axes.stop :]])
        loops = self._context.loops
        mapped = []
        for axis, size in enumerate(self._source_shape):
            if axis in self._indices:
                index = self._indices[axis].read_elements(coordinates[axes])
                mapped.append(loops.check_index(index, size, allow_negative=self._allow_negative))
            else:
                mapped.append(next(free_coordinates))
        return mapped

    def make_update(self, values: IRTensor) -> ScatterUpdate:
        """Return x[indices] = values, with one index per tile, since indices may repeat."""
        end = self._index_axes.stop
        tile_shape = (*[1] * end, *self._context.loops.choose_tile(self.shape[end:]))
        source = self._context.broadcast_operand(values, self.shape)
        return ScatterUpdate(source, self.map_coordinates, tile_shape)


def _make_axis_index(
    context: LoweringContext, tensor: IRTensor, dim: int, index: IRTensor
) -> _AdvancedIndex:
    if not tensor.shape:
        raise UnsupportedError("it indexes a 0-dim tensor")
    index = context.broadcast_operand(index, (math.prod(index.shape),))
    indices = [*[None] * (dim % len(tensor.shape)), index]
    return _AdvancedIndex(context, tensor.shape, indices, allow_negative=False)


def _make_gather_map(
    context: LoweringContext, shape: Shape, dim: int, index: IRTensor
) -> CoordinateMap:
    """Return the map that replaces the coordinate on `dim` by the element of `index`."""
    if not shape or not index.shape or (0 in shape and 0 not in index.shape):
        raise UnsupportedError("it gathers or scatters with an empty or 0-dim tensor")
    dim %= len(shape)

    def replace_coordinate(coordinates: Coordinates) -> Coordinates:
        value = index.read_elements(coordinates)
        checked = context.loops.check_index(value, shape[dim], allow_negative=False)
        return [*coordinates[:dim], checked, *coordinates[dim + 1 :]]

    return replace_coordinate


@register_rule("index _unsafe_index")
def _lower_index(
    context: LoweringContext, source: IRTensor, indices: Sequence[IRTensor | None]
) -> LazyTensor:
    index = _AdvancedIndex(context, source.shape, indices)
    return context.gather_result(source, index.map_coordinates)


@register_rule("index_select")
def _lower_index_select(
    context: LoweringContext, source: IRTensor, dim: int, index: IRTensor
) -> LazyTensor:
    axis_index = _make_axis_index(context, source, dim, index)
    return context.gather_result(source, axis_index.map_coordinates)


@register_rule("index_put _unsafe_index_put")
def _lower_index_put(
    context: LoweringContext,
    base: IRTensor,
    indices: Sequence[IRTensor | None],
    values: IRTensor,
    accumulate: bool = False,
) -> Any:
    if any(index is not None and index.kind == "bool" for index in indices):
        return NotImplemented
    update = _AdvancedIndex(context, base.shape, indices).make_update(values)
    return context.loops.emit_scatter(base, [update], operator.add if accumulate else None)


@register_rule("index_add")
def _lower_index_add(
    context: LoweringContext,
    base: IRTensor,
    dim: int,
    index: IRTensor,
    source: IRTensor,
    alpha: float = 1,
) -> StridedTensor:
    update = _make_axis_index(context, base, dim, index).make_update(source)
    return context.loops.emit_scatter(
        base, [update], lambda a, b: a + (b if alpha == 1 else b * alpha)
    )


@register_rule("gather")
def _lower_gather(
    context: LoweringContext, source: IRTensor, dim: int, index: IRTensor, sparse_grad: bool = False
) -> LazyTensor:
    return context.gather_result(source, _make_gather_map(context, source.shape, dim, index))


@register_rule("scatter scatter_add")
def _lower_scatter(
    context: LoweringContext, base: IRTensor, dim: int, index: IRTensor, source: Any, **options: Any
) -> Any:
    if options:  # reduce=
        return NotImplemented
    values = (
        source if isinstance(source, IRTensor) else context.broadcast_operand(source, index.shape)
    )
    update = ScatterUpdate(
        LazyTensor(index.shape, values.kind, values.read_elements),
        _make_gather_map(context, base.shape, dim, index),
        tile_shape=(1,) * len(index.shape),
    )
    combine = operator.add if context.op_name == "scatter_add" else None
    return context.loops.emit_scatter(base, [update], combine)


@register_rule("searchsorted")
def _lower_searchsorted(
    context: LoweringContext,
    boundaries: IRTensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: IRTensor | None = None,
) -> Any:
    if sorter is not None:
        return NotImplemented
    table = context.loops.materialize_tensor(boundaries)
    queries = context.broadcast_operand(values, context.shape)
    size = boundaries.shape[-1]
    is_right = right or side == "right"

    def emit_binary_search(coordinates: Coordinates) -> Value:
        """Search without branches, so that all lanes proceed together."""
        query = queries.read_elements(coordinates)
        row = coordinates[: len(table.shape) - 1]
        count = context.code.as_value(0)
        for step in (1 << bit for bit in reversed(range(size.bit_length()))):
            column = VectorIndex.from_value((count + step).clamp_max(size) - 1)
            boundary = table.read_elements([*row, column])
            is_before_query = ~(boundary > query) if is_right else ~(boundary >= query)
            count = context.code.where(is_before_query, (count + step).clamp_max(size), count)
        return count

    return LazyTensor(context.shape, "int", emit_binary_search)


@register_rule("bucketize")
def _lower_bucketize(
    context: LoweringContext, values: Any, boundaries: IRTensor, **options: Any
) -> Any:
    return _lower_searchsorted(context, boundaries, values, **options)
