"""Lowering rules for matrix products, as reductions whose accumulators stay in registers."""

import operator
from dataclasses import replace

from rnn_track.compiler.blocked_matmul import L2_CACHE_ELEMENTS, accumulate_matmul
from rnn_track.compiler.loops import LoopEmitter, map_elementwise, round_down_to_power_of_two
from rnn_track.compiler.ops.registry import LoweringContext, register_rule
from rnn_track.compiler.ops.views import lower_reshape
from rnn_track.compiler.tensors import IRTensor, Shape, StridedTensor

_VECTOR_LENGTH = 8  # the shortest axis that can fill a vector register


@register_rule("mm bmm mv dot vdot")
def _lower_matmul(context: LoweringContext, left: IRTensor, right: IRTensor) -> IRTensor:
    a = context.loops.materialize_tensor(left)
    b = context.loops.materialize_tensor(right)
    b = b.unsqueeze(1) if len(b.shape) == 1 else b
    a, b = (x.expand((*[1] * (3 - len(x.shape)), *x.shape)) for x in (a, b))
    return lower_reshape(context, _emit_batched_matmul(context.loops, a, b))


@register_rule("addmm addmv baddbmm")
def _lower_addmm(
    context: LoweringContext,
    bias: IRTensor,
    left: IRTensor,
    right: IRTensor,
    beta: float = 1,
    alpha: float = 1,
) -> IRTensor:
    if beta != 1 or alpha != 1:
        return NotImplemented
    bias = context.broadcast_operand(bias, context.shape)
    product = _lower_matmul(context, left, right)
    return map_elementwise(operator.add, context.shape, context.kind, bias, product)


def _emit_batched_matmul(loops: LoopEmitter, a: StridedTensor, b: StridedTensor) -> StridedTensor:
    """Emit (batch, m, k) @ (batch, k, n), vectorized along an axis that is contiguous in memory."""
    batch, m, k = a.shape
    n = b.shape[2]
    is_vectorized = loops.code.width > 1 and batch * m * k * n > 2 * loops.code.width
    has_long_columns = m >= _VECTOR_LENGTH
    if is_vectorized and n >= _VECTOR_LENGTH and (b.strides[2] == 1 or has_long_columns):
        return _emit_outer_product_matmul(loops, a, b)
    has_short_inner_axis = k < _VECTOR_LENGTH and batch == 1
    if is_vectorized and has_long_columns and (a.strides[1] == 1 or has_short_inner_axis):
        transposed = _emit_outer_product_matmul(loops, b.permute(0, 2, 1), a.permute(0, 2, 1))
        return transposed.permute(0, 2, 1)

    b = b.permute(0, 2, 1)
    tile_shape: Shape = ()
    if is_vectorized and k >= 2 * _VECTOR_LENGTH:
        a = _make_rows_contiguous(loops, a)
        b = _make_rows_contiguous(loops, b)
        columns = min(n, 4)
        max_rows = loops.accumulator_lanes // (2 * _VECTOR_LENGTH * columns)
        rows = min(m, round_down_to_power_of_two(max_rows))
        tile_shape = (1, rows, columns, _VECTOR_LENGTH * (1 if rows * columns >= 4 else 2))
    return _emit_contraction(loops, a.unsqueeze(2), b.unsqueeze(1), (batch, m, n, k), 3, tile_shape)


def _emit_outer_product_matmul(
    loops: LoopEmitter, a: StridedTensor, b: StridedTensor
) -> StridedTensor:
    """Emit a @ b as a sum of outer products: each element of a times a segment of a row of b."""
    batch, m, k = a.shape
    n = b.shape[2]
    if batch == 1 and k * n > L2_CACHE_ELEMENTS:
        result = loops.allocate_tensor((m, n), a.kind)
        zero = loops.code.as_value(0).to(a.kind)
        loops.write_tensor(result, StridedTensor.from_scalar(zero, (m, n)))
        matrices = (replace(x, shape=x.shape[1:], strides=x.strides[1:]) for x in (a, b))
        accumulate_matmul(loops, result, *matrices)
        return result.unsqueeze(0)
    columns = min(n, loops.accumulator_lanes // min(m, 4), 64)
    if columns >= _VECTOR_LENGTH:
        columns -= columns % _VECTOR_LENGTH
    rows = min(m, round_down_to_power_of_two(min(loops.accumulator_lanes // columns, 8)))
    left = a.permute(0, 2, 1).unsqueeze(3)
    right = _make_rows_contiguous(loops, b).unsqueeze(2)
    return _emit_contraction(loops, left, right, (batch, k, m, n), 1, (1, 1, rows, columns))


def _make_rows_contiguous(loops: LoopEmitter, x: StridedTensor) -> StridedTensor:
    return x if x.strides[-1] == 1 else loops.copy_tensor(x)


def _emit_contraction(
    loops: LoopEmitter,
    a: StridedTensor,
    b: StridedTensor,
    shape: Shape,
    axis: int,
    tile_shape: Shape,
) -> StridedTensor:
    """Emit the sum over `axis` of a · b, both broadcast to `shape`."""
    terms = map_elementwise(operator.mul, shape, a.kind, a.expand(shape), b.expand(shape))
    return loops.emit_reduction(terms, [axis], operator.add, 0, tile_shape)
