"""Lowering rules that only rearrange elements: views, concatenation and writes through a view."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rnn_track.compiler.ir import Value
from rnn_track.compiler.loops import CoordinateMap, ScatterUpdate
from rnn_track.compiler.ops.registry import LoweringContext, register_rule
from rnn_track.compiler.tensors import (
    Coordinates,
    IRTensor,
    Shape,
    StridedTensor,
    VectorIndex,
    compute_contiguous_strides,
)

VIEW_OPS = (
    "t transpose permute select slice expand unsqueeze squeeze diagonal unbind split "
    "split_with_sizes unfold alias detach lift_fresh _conj"
)
RESHAPE_OPS = "view _unsafe_view _reshape_alias"


def insert_coordinate(dim: int, index: Value | int, coordinates: Coordinates) -> Coordinates:
    """Return `coordinates` with `index` inserted as axis `dim`."""
    return [*coordinates[:dim], VectorIndex.from_value(index), *coordinates[dim:]]


def _map_slice_coordinate(dim: int, start: int, step: int, coordinates: Coordinates) -> Coordinates:
    return [*coordinates[:dim], coordinates[dim] * step + start, *coordinates[dim + 1 :]]


def _make_meta_tensor(tensor: StridedTensor) -> torch.Tensor:
    """Return a tensor without data, on which torch can compute the strides of a view."""
    return torch.empty_strided(tensor.shape, tensor.strides, device="meta")


def _apply_view(tensor: StridedTensor, meta_view: torch.Tensor) -> StridedTensor:
    offset = tensor.offset + int(meta_view.storage_offset())
    return replace(tensor, shape=tuple(meta_view.shape), strides=meta_view.stride(), offset=offset)


def _overwrite_regions(
    context: LoweringContext, base: IRTensor, regions: Sequence[tuple[IRTensor, CoordinateMap]]
) -> StridedTensor:
    """Return a copy of `base` with each source written through its injective coordinate map."""
    updates = [
        ScatterUpdate(source, destination, context.loops.choose_tile(source.shape))
        for source, destination in regions
    ]
    return context.loops.emit_scatter(base, updates)


@register_rule(VIEW_OPS)
def _lower_view(context: LoweringContext, source: IRTensor, *args: Any, **kwargs: Any) -> Any:
    tensor = context.loops.materialize_tensor(source)
    views = context.op(_make_meta_tensor(tensor), *args, **kwargs)
    if isinstance(views, torch.Tensor):
        return _apply_view(tensor, views)
    return [_apply_view(tensor, view) for view in views]


@register_rule(RESHAPE_OPS)
def lower_reshape(context: LoweringContext, source: IRTensor, *_: Any) -> IRTensor:
    """Return `source` in the result's shape, as a view if its strides allow that."""
    shape = context.shape
    if source.shape == shape:
        return source
    tensor = context.loops.materialize_tensor(source)
    try:
        return _apply_view(tensor, _make_meta_tensor(tensor).view(shape))
    except RuntimeError:  # the IR tensor's strides may differ from those in the trace
        copy = context.loops.copy_tensor(tensor)
        return replace(copy, shape=shape, strides=compute_contiguous_strides(shape))


@register_rule("flip")
def _lower_flip(context: LoweringContext, source: IRTensor, dims: Sequence[int]) -> IRTensor:
    shape = source.shape
    flipped_axes = {dim % max(len(shape), 1) for dim in dims}

    def flip_coordinates(coordinates: Coordinates) -> Coordinates:
        return [
            index * -1 + (shape[axis] - 1) if axis in flipped_axes else index
            for axis, index in enumerate(coordinates)
        ]

    return context.gather_result(source, flip_coordinates)


@register_rule("cat")
def _lower_cat(
    context: LoweringContext, tensors: Sequence[IRTensor], dim: int = 0
) -> StridedTensor:
    dim %= len(context.shape)
    start = 0
    regions = []
    for tensor in tensors:
        if 0 not in tensor.shape:
            regions.append((tensor, partial(_map_slice_coordinate, dim, start, 1)))
            start += tensor.shape[dim]
    return _overwrite_regions(context, context.fill_result(0), regions)


@register_rule("stack")
def _lower_stack(
    context: LoweringContext, tensors: Sequence[IRTensor], dim: int = 0
) -> StridedTensor:
    dim %= len(context.shape)
    regions = [(tensor, partial(insert_coordinate, dim, i)) for i, tensor in enumerate(tensors)]
    return _overwrite_regions(context, context.fill_result(0), regions)


@register_rule("select_scatter")
def _lower_select_scatter(
    context: LoweringContext, base: IRTensor, source: IRTensor, dim: int, index: int
) -> StridedTensor:
    destination = partial(insert_coordinate, dim % len(context.shape), index % context.shape[dim])
    return _overwrite_regions(context, base, [(source, destination)])


@register_rule("slice_scatter")
def _lower_slice_scatter(
    context: LoweringContext,
    base: IRTensor,
    source: IRTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> StridedTensor:
    first, _, _ = slice(start, end, step).indices(context.shape[dim])
    destination = partial(_map_slice_coordinate, dim % len(context.shape), first, step)
    return _overwrite_regions(context, base, [(source, destination)])


@register_rule("diagonal_scatter")
def _lower_diagonal_scatter(
    context: LoweringContext,
    base: IRTensor,
    source: IRTensor,
    offset: int = 0,
    dim1: int = 0,
    dim2: int = 1,
) -> StridedTensor:
    rank = len(context.shape)
    shifts = {dim1 % rank: max(-offset, 0), dim2 % rank: max(offset, 0)}

    def map_to_diagonal(coordinates: Coordinates) -> Coordinates:
        diagonal = coordinates[-1]
        others = iter(coordinates)
        return [diagonal + shifts[axis] if axis in shifts else next(others) for axis in range(rank)]

    return _overwrite_regions(context, base, [(source, map_to_diagonal)])


@register_rule("constant_pad_nd")
def _lower_constant_pad(
    context: LoweringContext, source: IRTensor, pad: Shape, value: float = 0
) -> StridedTensor:
    leading_pads = [0] * (len(context.shape) - len(pad) // 2) + list(pad[-2::-2])
    if min(pad, default=0) < 0:  # negative padding crops
        tensor = context.loops.materialize_tensor(source)
        crop = tuple(
            slice(max(-shift, 0), max(size - shift, 0))
            for shift, size in zip(leading_pads, context.shape, strict=True)
        )
        source = _apply_view(tensor, _make_meta_tensor(tensor)[crop])
        leading_pads = [max(shift, 0) for shift in leading_pads]

    def shift_coordinates(coordinates: Coordinates) -> Coordinates:
        return [index + shift for index, shift in zip(coordinates, leading_pads, strict=True)]

    return _overwrite_regions(context, context.fill_result(value), [(source, shift_coordinates)])
