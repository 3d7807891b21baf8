"""The kernel of the fractional integral as a sum of exponentials, which makes its memory finite.

Time is measured in units of the horizon H, a power of two above the duration. For u ≤ 1,

    u^(α−1)/Γ(α) = (sin πα/π) ∫ λ^(−α) exp(−λu) dλ ≈ Σₖ wₖ(α) exp(−λₖu).

The integral is discretized by the trapezoidal rule in log λ (Guglielmi and Hairer,
arXiv:2506.04188). Its infinitely many rates below 1 are interpolated at Chebyshev nodes. The rates
are the same for every order, and the relative error is below 1e-11 for u ≥ 2⁻⁴⁹.

The memory of a component is its modes zₖ(u) = ∫ exp(−λₖ(u − s)) f(s) ds.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from rnn_track.solve.state import Vector
from rnn_track.solve.tolerance import Select

HORIZON_PER_RESOLUTION = 2.0**49  # of the time resolution, rounded down to a power of two
MAX_EXPONENT = 45.0  # exp(−45) is negligible, and the bound avoids slow subnormal numbers

_RATES_PER_OCTAVE = 2
_SLOW_COUNT = 10
_FAST_COUNT = 110
_SERIES_LIMIT = 2.0  # the exponent below which the forward recurrence of the moments is unstable
_SERIES_LENGTH = 18

_SLOW_RATES = (chebpts1(_SLOW_COUNT) + 1) / 2
_FAST_RATES = np.exp2(np.arange(1, _FAST_COUNT + 1) / _RATES_PER_OCTAVE)
RATES = np.concatenate([_SLOW_RATES, _FAST_RATES])
MODE_COUNT = len(RATES)


def compute_horizon(resolution: float) -> float:
    """Return H for an equation with this time resolution."""
    return math.ldexp(HORIZON_PER_RESOLUTION, math.frexp(resolution)[1] - 1)


def compute_mode_weights(order: float) -> Vector:
    """Return wₖ(α), shape (MODE_COUNT,). They are 0 for the order 1, which needs no memory."""
    if order == 1:
        return np.zeros(MODE_COUNT)
    spacing = math.log(2) / _RATES_PER_OCTAVE
    factor = spacing * math.sin(math.pi * min(order, 1 - order)) / math.pi
    tail_rates = np.exp(-spacing * np.arange(_FAST_COUNT))
    tail_weights = tail_rates ** (1 - order)
    # The remaining rates are 0 up to rounding, and their weights form a geometric series.
    tail_weights[-1] /= -math.expm1(-spacing * (1 - order))
    slow_weights = tail_weights @ _compute_interpolation_matrix(tail_rates)
    return factor * np.concatenate([slow_weights, _FAST_RATES ** (1 - order)])


def compute_moments(select: Select, exponent: Any, decay: Any, count: int) -> list[Any]:
    """Return ∫₀¹ exp(−μ(1 − θ)) θᵖ dθ for each p < `count`, for tensors or generated code.

    Args:
        select: The conditional for the type of the operands.
        exponent: μ, the product of a rate and a step's length.
        decay: exp(−μ).
        count: The number of moments.
    """
    reciprocal = 1.0 / exponent.clamp_min(_SERIES_LIMIT)
    forward = [(1.0 - decay) * reciprocal]
    for power in range(1, count):
        forward.append((1.0 - power * forward[-1]) * reciprocal)
    # The backward recurrence from 0 sums the Taylor series.
    small_exponent = exponent.clamp_max(_SERIES_LIMIT)
    backward: list[Any] = [0.0]
    for power in range(count + _SERIES_LENGTH, 0, -1):
        backward.insert(0, (1.0 - small_exponent * backward[0]) * (1 / power))
    is_small = exponent < _SERIES_LIMIT
    return [select(is_small, *pair) for pair in zip(backward, forward, strict=False)]


def rescale_modes(modes: Vector, horizon_ratio: float) -> Vector:
    """Return `modes`, shape (components, MODE_COUNT), for a horizon that is 2ⁿ ≥ 1 times as long.

    Each new rate is an old one, or lies below 1, where z is a polynomial in λ up to rounding.
    """
    if horizon_ratio == 1:
        return modes
    shift = min(_RATES_PER_OCTAVE * round(math.log2(horizon_ratio)), _FAST_COUNT)
    interpolation = _compute_interpolation_matrix(RATES[: _SLOW_COUNT + shift] / horizon_ratio)
    interpolated = modes[:, :_SLOW_COUNT] @ interpolation.T
    return np.hstack([interpolated, modes[:, _SLOW_COUNT : MODE_COUNT - shift]]) / horizon_ratio


def _compute_interpolation_matrix(rates: Vector) -> Vector:
    """Return the Lagrange basis of the slow rates at `rates`, shape (len(rates), _SLOW_COUNT)."""
    basis = chebvander(2 * _SLOW_RATES - 1, _SLOW_COUNT - 1)
    return chebvander(2 * rates - 1, _SLOW_COUNT - 1) @ np.linalg.inv(basis)
