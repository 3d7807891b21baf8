"""Elementary functions of IR values.

exp, tanh, sin and cos dominate the cost of most vector fields, and libm is scalar. The inlined
SIMD versions here are accurate to a few units in the last place, and propagate NaN and infinity.
"""

import math
from collections.abc import Callable, Sequence

from numpy.polynomial import Chebyshev, Polynomial

from rnn_track.compiler.ir import Operand, Value

_ROUNDING_SHIFT = 1.5 * 2**52  # adding it leaves the nearest integer in the low mantissa bits
_EXPONENT_BIAS = 1023
_MANTISSA_BITS = 52
# Split into terms with short mantissas, so that their integer multiples are exact.
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_PI_HIGH = 3.1415926534682512
_PI_MIDDLE = 1.2154201012607932e-10
_PI_LOW = 4.044532497591901e-21
_MAX_REDUCIBLE_ANGLE = 1e6  # beyond it the multiples of π are no longer exact
_MAX_UNROLLED_EXPONENT = 64


def _economize_series(
    taylor: Sequence[float], low: float, high: float, term_count: int
) -> list[float]:
    """Return the Chebyshev economization of a Taylor series on [low, high]."""
    series = Polynomial(taylor).convert(kind=Chebyshev, domain=[low, high])
    dropped = series - series.truncate(term_count)
    return (Polynomial(taylor) - dropped.convert(kind=Polynomial)).coef[:term_count].tolist()


_EXP_COEFFICIENTS = _economize_series(
    [1 / math.factorial(n + 2) for n in range(16)], -0.35, 0.35, 10
)
_SIN_COEFFICIENTS = _economize_series(
    [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in range(12)], 0, 2.5, 8
)


def emit_libm_call(name: str, *operands: Value) -> Value:
    """Call the libm function `name` once for each lane."""
    code = operands[0].code
    values = code.promote_operands(*(operand.to("float") for operand in operands))
    lanes = [[value.take_lanes(lane) for value in values] for lane in range(values[0].width)]
    return code.concatenate_lanes(
        [code.emit_instruction("libm", *arguments, detail=name) for arguments in lanes]
    )


def emit_exp(x: Value) -> Value:
    exponent, fraction = _reduce_exp_argument(x.clamp_min(-746.0).clamp_max(710.0))
    half = exponent >> 1  # two factors can reach the subnormal numbers and infinity
    return (1.0 + fraction) * _emit_power_of_two(half) * _emit_power_of_two(exponent - half)


def emit_expm1(x: Value) -> Value:
    exponent, fraction = _reduce_exp_argument(x.clamp_min(-40.0).clamp_max(40.0))
    scale = _emit_power_of_two(exponent)
    return x.code.where(x > 40.0, emit_exp(x), scale * fraction + (scale - 1.0))


def emit_tanh(x: Value) -> Value:
    """Use the Padé form exp(2|x|) = 2ⁿ(even + odd)/(even − odd), which needs one division."""
    magnitude = abs(x).clamp_max(20.0)
    shift = _ROUNDING_SHIFT + _EXPONENT_BIAS
    shifted = magnitude * (2 / math.log(2)) + shift
    r = magnitude - (shifted - shift) * (math.log(2) / 2)  # a large n damps its rounding error
    scale = (shifted.bitcast("int") << _MANTISSA_BITS).bitcast("float")
    square = r * r
    even = ((square + 210.0) * square + 4725.0) * square + 10395.0
    odd = ((square * 21.0 + 1260.0) * square + 10395.0) * r
    scale_minus_one = scale - 1.0
    scale_plus_one = scale + 1.0
    numerator = scale_minus_one * even + scale_plus_one * odd
    denominator = scale_plus_one * even + scale_minus_one * odd
    return x.code.emit_instruction("copysign", numerator / denominator, x)


INLINED_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": emit_exp,
    "expm1": emit_expm1,
    "tanh": emit_tanh,
    "sin": lambda x: _emit_sinusoid("sin", x, 0.0),
    "cos": lambda x: _emit_sinusoid("cos", x, 0.5),
}


def emit_elementary_function(name: str, x: Value) -> Value:
    """Emit one of `INLINED_FUNCTIONS`, or its libm call if the builder disables `inline_math`."""
    return INLINED_FUNCTIONS[name](x) if x.code.inline_math else emit_libm_call(name, x)


def emit_power(base: Value, exponent: Operand) -> Value:
    """Emit base ** exponent. A small constant integer exponent uses repeated squaring."""
    is_unrolled = not isinstance(exponent, Value) and abs(exponent) <= _MAX_UNROLLED_EXPONENT
    if base.kind == "int" and not is_unrolled:
        return _emit_integer_power(*base.code.promote_operands(base, exponent))
    if isinstance(exponent, Value):
        return emit_libm_call("pow", base, exponent)
    if abs(exponent) == 0.5:
        root = base.code.emit_instruction("sqrt", base)
        return root if exponent > 0 else 1.0 / root
    if not (is_unrolled and exponent == int(exponent)):
        return emit_libm_call("pow", base, base.code.as_value(float(exponent)))
    if exponent < 0:
        return emit_power(1.0 / base, -exponent)
    if exponent <= 1:
        return base if exponent else base.code.as_value(1).to(base.kind)
    half = emit_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _emit_integer_power(base: Value, exponent: Value) -> Value:
    """Emit base ** exponent modulo 2⁶⁴. As in torch, a negative power truncates towards zero."""
    code = base.code
    product = code.declare_variable(code.as_value(1).broadcast_lanes(base.width))
    square = code.declare_variable(base)
    for bit in code.emit_range(63):
        is_set = ((exponent >> bit) & 1).ne(0)
        product.value = code.where(is_set, product.value * square.value, product.value)
        square.value = square.value * square.value
    return code.where((exponent < 0) & abs(base).ne(1), 0, product.value)


def _reduce_exp_argument(x: Value) -> tuple[Value, Value]:
    """Return the integer n and the fraction p for which exp(x) = 2ⁿ(1 + p)."""
    shifted = x * (1 / math.log(2)) + _ROUNDING_SHIFT
    n = shifted - _ROUNDING_SHIFT
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    exponent = shifted.bitcast("int") - x.code.as_value(_ROUNDING_SHIFT).bitcast("int")
    return exponent, r + r * r * _evaluate_polynomial(r, _EXP_COEFFICIENTS)


def _emit_power_of_two(exponent: Value) -> Value:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast("float")


def _emit_sinusoid(libm_name: str, x: Value, phase: float) -> Value:
    """Emit sin(x + phase·π) = ±sin r, with r = x − (n − phase)π in [−π/2, π/2]."""
    code = x.code
    scaled = x * (1 / math.pi)
    shifted = (scaled + phase if phase else scaled) + _ROUNDING_SHIFT
    half_turns = shifted - _ROUNDING_SHIFT - phase
    r = x - half_turns * _PI_HIGH - half_turns * _PI_MIDDLE - half_turns * _PI_LOW
    square = r * r
    sine = r + r * square * _evaluate_polynomial(square, _SIN_COEFFICIENTS)
    signed_bits = sine.bitcast("int") ^ (shifted.bitcast("int") << 63)
    needs_libm = abs(x) > _MAX_REDUCIBLE_ANGLE
    approximation = signed_bits.bitcast("float")
    result = code.declare_variable(approximation)
    with code.emit_if(needs_libm.any()):
        result.value = code.where(needs_libm, emit_libm_call(libm_name, x), approximation)
    return result.value


def _evaluate_polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Use Estrin's scheme, whose dependency chain is shorter than that of Horner's scheme."""
    if len(coefficients) == 1:
        return x.code.as_value(coefficients[0])
    pairs = [
        low + high * x for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)
    ]
    return _evaluate_polynomial(x * x, [*pairs, *coefficients[2 * len(pairs) :]])
