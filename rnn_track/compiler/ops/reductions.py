"""Lowering rules for sums, products, extrema, norms and cumulative operations."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rnn_track.compiler.elementary import emit_power
from rnn_track.compiler.ir import Value
from rnn_track.compiler.loops import BinaryOperator, ScatterUpdate, map_elementwise
from rnn_track.compiler.ops.pointwise import emit_maximum, emit_minimum
from rnn_track.compiler.ops.registry import LoweringContext, register_rule
from rnn_track.compiler.ops.views import insert_coordinate, lower_reshape
from rnn_track.compiler.tensors import Coordinates, IRTensor, LazyTensor

type Dims = Sequence[int] | int | None

_MAXIMUM_IDENTITY = {"float": -math.inf, "int": -(2**63), "bool": False}
_MINIMUM_IDENTITY = {"float": math.inf, "int": 2**63 - 1, "bool": True}


def _reduce_dims(
    context: LoweringContext,
    source: IRTensor,
    dim: Dims,
    combine: BinaryOperator,
    identity: float,
    transform: Callable[[Value], Value] = lambda x: x,
) -> IRTensor:
    """Reduce transform(source) over `dim`, and reshape to the result's shape for `keepdim`."""
    rank = len(source.shape)
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    axes = {axis % rank for axis in dims} if rank else set()
    kind = context.kind
    terms = map_elementwise(lambda x: transform(x.to(kind)), source.shape, kind, source)
    reduced = context.loops.emit_reduction(terms, list(axes), combine, identity)
    return lower_reshape(context, reduced)


def _reduce_extremum(
    context: LoweringContext,
    source: IRTensor,
    dim: Dims,
    is_maximum: bool,
    transform: Callable[[Value], Value] = lambda x: x,
) -> IRTensor:
    combine = emit_maximum if is_maximum else emit_minimum
    identity = (_MAXIMUM_IDENTITY if is_maximum else _MINIMUM_IDENTITY)[context.kind]
    return _reduce_dims(context, source, dim, combine, identity, transform)


@register_rule("sum")
def _lower_sum(
    context: LoweringContext, x: IRTensor, dim: Dims = None, keepdim: bool = False, **_: Any
) -> IRTensor:
    return _reduce_dims(context, x, dim, operator.add, 0)


@register_rule("prod")
def _lower_prod(
    context: LoweringContext, x: IRTensor, dim: Dims = None, keepdim: bool = False, **_: Any
) -> IRTensor:
    return _reduce_dims(context, x, dim, operator.mul, 1)


@register_rule("mean")
def _lower_mean(
    context: LoweringContext, x: IRTensor, dim: Dims = None, keepdim: bool = False, **_: Any
) -> IRTensor:
    count = math.prod(x.shape) / max(math.prod(context.shape), 1)
    totals = _lower_sum(context, x, dim)
    return map_elementwise(lambda total: total / count, context.shape, "float", totals)


@register_rule("amax amin")
def _lower_amax_amin(
    context: LoweringContext, x: IRTensor, dim: Dims = None, keepdim: bool = False
) -> IRTensor:
    return _reduce_extremum(context, x, dim, is_maximum=context.op_name == "amax")


@register_rule("any all")
def _lower_any_all(
    context: LoweringContext, x: IRTensor, dim: Dims = None, keepdim: bool = False
) -> Any:
    if dim == []:
        return NotImplemented
    return _reduce_extremum(context, x, dim, is_maximum=context.op_name == "any")


@register_rule("linalg_vector_norm")
def _lower_vector_norm(
    context: LoweringContext,
    x: IRTensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    **_: Any,
) -> IRTensor:
    if math.isinf(ord):
        return _reduce_extremum(context, x, dim, is_maximum=ord > 0, transform=abs)
    if ord == 0:
        return _reduce_dims(context, x, dim, operator.add, 0, lambda v: v.ne(0))
    totals = _reduce_dims(context, x, dim, operator.add, 0, lambda v: emit_power(abs(v), ord))
    return map_elementwise(lambda v: emit_power(v, 1 / ord), context.shape, "float", totals)


@register_rule("cumsum cumprod")
def _lower_cumulative(context: LoweringContext, x: IRTensor, dim: int, **_: Any) -> IRTensor:
    if not x.shape:
        return map_elementwise(lambda v: v, (), context.kind, x)
    loops = context.loops
    dim %= len(x.shape)
    result = loops.allocate_tensor(x.shape, context.kind)
    loops.write_tensor(result, x)
    combine = operator.add if context.op_name == "cumsum" else operator.mul
    slice_shape = (*x.shape[:dim], *x.shape[dim + 1 :])

    def read_slice(index: Value | int, coordinates: Coordinates) -> Value:
        return result.read_elements(insert_coordinate(dim, index, coordinates))

    def map_to_next_slice(index: Value | int, coordinates: Coordinates) -> Coordinates:
        return insert_coordinate(dim, index + 1, coordinates)

    for index in context.code.emit_range(max(x.shape[dim] - 1, 0)):
        update = ScatterUpdate(
            LazyTensor(slice_shape, context.kind, partial(read_slice, index)),
            partial(map_to_next_slice, index),
            loops.choose_tile(slice_shape),
        )
        loops.emit_scatter_into(result, update, combine)
    return result
