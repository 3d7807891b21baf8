"""Lowering rules for elementwise operations and for tensor factories."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from rnn_track.compiler.elementary import (
    INLINED_FUNCTIONS,
    emit_elementary_function,
    emit_libm_call,
    emit_power,
)
from rnn_track.compiler.ir import Value
from rnn_track.compiler.loops import map_elementwise
from rnn_track.compiler.ops.registry import LoweringContext, register_rule
from rnn_track.compiler.tensors import Coordinates, IRTensor, LazyTensor, StridedTensor

type _ElementFunction = Callable[..., Value]


class _DivisionResult(NamedTuple):
    quotient: Value
    remainder: Value


def emit_maximum(a: Value, b: Value) -> Value:
    """Emit max(a, b). A NaN in either operand propagates, as in torch."""
    return a.code.where(b.ne(b), b, a.clamp_min(b))


def emit_minimum(a: Value, b: Value) -> Value:
    """Emit min(a, b). A NaN in either operand propagates, as in torch."""
    return a.code.where(b.ne(b), b, a.clamp_max(b))


def _lower_elementwise_op(
    function: _ElementFunction, context: LoweringContext, *operands: IRTensor | float, **_: Any
) -> LazyTensor:
    """Apply `function` to the broadcast operands, without converting their kinds.

    Keywords are ignored: they select only a dtype or a layout, which `context` already has.
    """

    def emit_element(*values: Value) -> Value:
        result = function(*values).to(context.kind)
        if context.example_result.dtype == torch.float32:
            return context.code.emit_instruction("round_to_float32", result)
        return result

    tensors = [context.broadcast_operand(operand, context.shape) for operand in operands]
    return map_elementwise(emit_element, context.shape, context.kind, *tensors)


def _lower_arithmetic(
    function: _ElementFunction, context: LoweringContext, *operands: IRTensor | float, **_: Any
) -> LazyTensor:
    """Apply `function` in the result's kind. Booleans add and multiply as integers."""
    kind = "float" if context.kind == "float" else "int"
    return _lower_elementwise_op(
        lambda *values: function(*(value.to(kind) for value in values)), context, *operands
    )


def _emit_intrinsic(op: str, *operands: Value) -> Value:
    """Emit a float instruction. Only the roundings receive integers, and leave them unchanged."""
    first = operands[0]
    if first.kind != "float":
        return first
    return first.code.emit_instruction(op, *first.code.promote_operands(*operands))


def _emit_logical_op(function: _ElementFunction, *operands: Value) -> Value:
    return function(*(operand.to("bool") for operand in operands))


def _emit_sign(x: Value) -> Value:
    return (x > 0).to(x.kind) - (x < 0).to(x.kind)


def _emit_left_shift(x: Value, count: Value) -> Value:
    return x.code.where((count & ~63).eq(0), x << (count & 63), 0)


def _emit_right_shift(x: Value, count: Value) -> Value:
    return x >> x.code.where((count & ~63).eq(0), count, 63)


_INTRINSIC_OPS = ("sqrt", "floor", "ceil", "trunc", "copysign")
_LIBM_OPS = (
    *("log", "log1p", "log2", "log10", "exp2", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc", "hypot"),
)

_ARITHMETIC_FUNCTIONS: dict[str, _ElementFunction] = {
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "sign sgn": _emit_sign,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: emit_power(x, -0.5),
    "maximum clamp_min": emit_maximum,
    "minimum clamp_max": emit_minimum,
    "relu": lambda x: x.clamp_min(0),
    "sigmoid": lambda x: 1.0 / (1.0 + emit_elementary_function("exp", -x)),
    "tanh_backward": lambda cotangent, y: cotangent * (1.0 - y * y),
    "sigmoid_backward": lambda cotangent, y: cotangent * (1.0 - y) * y,
    **{name: partial(emit_elementary_function, name) for name in INLINED_FUNCTIONS},
    **{name: partial(_emit_intrinsic, name) for name in _INTRINSIC_OPS},
    **{name: partial(emit_libm_call, name) for name in _LIBM_OPS},
}

_MIXED_KIND_FUNCTIONS: dict[str, _ElementFunction] = {
    "eq": Value.eq,
    "ne": Value.ne,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x.to("float")).eq(math.inf),
    "where": lambda condition, a, b: condition.code.where(condition, a, b),
    "masked_fill": lambda x, mask, fill: x.code.where(mask, fill, x),
    "clone _to_copy lift_fresh_copy conj_physical": lambda x: x,
    "bitwise_and __and__": operator.and_,
    "bitwise_or __or__": operator.or_,
    "bitwise_xor __xor__": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": _emit_left_shift,
    "bitwise_right_shift __rshift__": _emit_right_shift,
    "logical_and": partial(_emit_logical_op, operator.and_),
    "logical_or": partial(_emit_logical_op, operator.or_),
    "logical_xor": partial(_emit_logical_op, operator.xor),
    "logical_not": partial(_emit_logical_op, operator.invert),
}

for _op_names, _function in _ARITHMETIC_FUNCTIONS.items():
    register_rule(_op_names)(partial(_lower_arithmetic, _function))
for _op_names, _function in _MIXED_KIND_FUNCTIONS.items():
    register_rule(_op_names)(partial(_lower_elementwise_op, _function))


@register_rule("add")
def _lower_add(context: LoweringContext, a: Any, b: Any, alpha: float = 1) -> LazyTensor:
    return _lower_arithmetic(lambda x, y: x + (y if alpha == 1 else y * alpha), context, a, b)


@register_rule("sub")
def _lower_sub(context: LoweringContext, a: Any, b: Any, alpha: float = 1) -> LazyTensor:
    return _lower_arithmetic(lambda x, y: x - (y if alpha == 1 else y * alpha), context, a, b)


@register_rule("rsub")
def _lower_rsub(context: LoweringContext, a: Any, b: Any, alpha: float = 1) -> LazyTensor:
    return _lower_sub(context, b, a, alpha)


def _emit_truncated_division(context: LoweringContext, a: Value, b: Value) -> _DivisionResult:
    """Divide, rounding the quotient towards zero."""
    code = context.code
    if a.kind == "float":
        remainder = emit_libm_call("fmod", a, b)
        quotient = code.where(b.eq(0), a / b, code.emit_instruction("rint", (a - remainder) / b))
        return _DivisionResult(quotient, remainder)
    context.loops.set_fault_if(b.eq(0))
    may_trap = b.eq(0) | b.eq(-1)  # the processor traps on x / 0 and on INT64_MIN / -1
    quotient = code.where(may_trap, -a, a / code.where(may_trap, 1, b))
    return _DivisionResult(quotient, a - quotient * b)


def _emit_floor_division(context: LoweringContext, a: Value, b: Value) -> _DivisionResult:
    """Divide, rounding the quotient towards −∞."""
    quotient, remainder = _emit_truncated_division(context, a, b)
    was_rounded_up = remainder.ne(0) & (remainder < 0).ne(b < 0)
    return _DivisionResult(
        quotient - was_rounded_up.to(a.kind),
        context.code.where(was_rounded_up, remainder + b, remainder),
    )


@register_rule("div")
def _lower_div(
    context: LoweringContext, a: Any, b: Any, rounding_mode: str | None = None
) -> LazyTensor:
    def emit_quotient(x: Value, y: Value) -> Value:
        if rounding_mode == "floor":
            return _emit_floor_division(context, x, y).quotient
        if x.kind == "int":
            return _emit_truncated_division(context, x, y).quotient
        return x / y if rounding_mode is None else context.code.emit_instruction("trunc", x / y)

    return _lower_arithmetic(emit_quotient, context, a, b)


@register_rule("floor_divide")
def _lower_floor_divide(context: LoweringContext, a: Any, b: Any) -> LazyTensor:
    return _lower_div(context, a, b, "floor")


@register_rule("fmod remainder")
def _lower_remainder(context: LoweringContext, a: Any, b: Any) -> LazyTensor:
    divide = _emit_truncated_division if context.op_name == "fmod" else _emit_floor_division
    return _lower_arithmetic(lambda x, y: divide(context, x, y).remainder, context, a, b)


@register_rule("pow")
def _lower_pow(context: LoweringContext, base: Any, exponent: Any) -> LazyTensor:
    if isinstance(exponent, IRTensor):
        return _lower_arithmetic(emit_power, context, base, exponent)
    return _lower_arithmetic(lambda x: emit_power(x, exponent), context, base)


@register_rule("round")
def _lower_round(context: LoweringContext, x: IRTensor, decimals: int = 0) -> Any:
    if decimals:
        return NotImplemented
    return _lower_arithmetic(partial(_emit_intrinsic, "rint"), context, x)


@register_rule("clamp")
def _lower_clamp(
    context: LoweringContext, x: IRTensor, min: Any = None, max: Any = None
) -> IRTensor:
    if min is not None:
        x = _lower_arithmetic(emit_maximum, context, x, min)
    if max is not None:
        x = _lower_arithmetic(emit_minimum, context, x, max)
    return x


_ZERO_FILL_OPS = (
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
)
_ONE_FILL_OPS = ("ones", "ones_like", "new_ones")
_FIXED_FILL_VALUES = dict.fromkeys(_ZERO_FILL_OPS, 0) | dict.fromkeys(_ONE_FILL_OPS, 1)
FILL_OPS = {*_FIXED_FILL_VALUES, "full", "full_like", "new_full", "scalar_tensor", "fill"}


@register_rule(" ".join(FILL_OPS))
def _lower_fill(context: LoweringContext, *arguments: Any, **_: Any) -> IRTensor:
    value = _FIXED_FILL_VALUES.get(context.op_name, arguments[-1])
    if isinstance(value, IRTensor):
        return _lower_elementwise_op(lambda x: x, context, value)
    number = torch.tensor(value, dtype=context.example_result.dtype).item()
    return StridedTensor.from_scalar(context.code.as_value(number), context.shape)


@register_rule("eye")
def _lower_eye(context: LoweringContext, *sizes: int, **_: Any) -> LazyTensor:
    def emit_element(coordinates: Coordinates) -> Value:
        row, column = coordinates
        return (row + column * -1).to_value(context.code).eq(0).to(context.kind)

    return LazyTensor(context.shape, context.kind, emit_element)


@register_rule("arange")
def _lower_arange(context: LoweringContext, *arguments: float, **_: Any) -> LazyTensor:
    start = arguments[0] if len(arguments) > 1 else 0
    step = arguments[2] if len(arguments) > 2 else 1

    def emit_element(coordinates: Coordinates) -> Value:
        return coordinates[0].to_value(context.code) * step + start

    return LazyTensor(context.shape, context.kind, emit_element)
