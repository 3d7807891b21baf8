"""The formulas of the Radau IIA method: Newton's iteration, the error estimate and the step size.

The unknowns of a step are the stage increments Zᵢ = u(t + cᵢh) − x of its collocation polynomial u.
They solve R(Z) = F(Z) − A⁻¹Z/h = 0, where Fᵢ is the field at stage i. A simplified Newton iteration
adds M⁻¹R to Z, with M = A⁻¹/h ⊗ I − ∂F/∂Z. If no lookup falls inside the step, then
∂F/∂Z ≈ I ⊗ J, and the eigenvectors of A⁻¹ decouple M into one real and one complex system.

The error estimate is (γ/h − J)⁻¹ times the defect f(u) − u̇, where γ is the real eigenvalue of A⁻¹.
The defect at θ = 0 gives the estimate of Hairer and Wanner (Solving Ordinary Differential Equations
II, section IV.8), which vanishes for a stiff component. The defects inside the step give that
component's interpolation error, which outputs and lookups would otherwise inherit unchecked.

The formulas accept tensors and values of generated code, so both engines share them.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnn_track.solve.methods import RADAU
from rnn_track.solve.tolerance import Select, compute_probe_direction

NODES = np.array(RADAU.c[1:])
STAGE_COUNT = len(NODES)
INVERSE_MATRIX = np.linalg.inv(np.array(RADAU.a[1:])[:, 1:])  # A⁻¹
# u(t + θh) = x + Σₚ θᵖ⁺¹ (COEFFICIENT_WEIGHTS · Z)ₚ
COEFFICIENT_WEIGHTS = RADAU.dense_weights[:, 1:] @ INVERSE_MATRIX

_eigenvalues, _eigenvectors = np.linalg.eig(INVERSE_MATRIX)
_order = np.argsort(_eigenvalues.imag)[[1, 2, 0]]  # the real one, and then the conjugate pair
REAL_EIGENVALUE = float(_eigenvalues[_order[0]].real)
COMPLEX_EIGENVALUE = complex(_eigenvalues[_order[1]])
EIGENVECTORS = _eigenvectors[:, _order] / _eigenvectors[-1, _order]  # each ends in 1
INVERSE_EIGENVECTORS = np.linalg.inv(EIGENVECTORS)

# The extrema of the interpolation error θ·Πᵢ(θ − cᵢ). One defect alone can vanish by coincidence.
DEFECT_NODES = np.array([0.4, 0.86])
_powers = np.arange(1, STAGE_COUNT + 1)
_monomials = DEFECT_NODES[:, None] ** (_powers - 1)
DEFECT_STATE_WEIGHTS = DEFECT_NODES[:, None] * _monomials @ COEFFICIENT_WEIGHTS  # of Z, in u − x
DEFECT_SLOPE_WEIGHTS = _powers * _monomials @ COEFFICIENT_WEIGHTS  # of Z, in h·u̇

NEWTON_TOLERANCE = 0.03  # on the remaining error of Z, in units of the error tolerance
MAX_NEWTON_ITERATIONS = 8
NEWTON_FAILURE_FACTOR = 0.5  # of the step size
MAX_PREDICTOR_RATIO = 10.0  # of a step to the previous one; a longer step starts from Z = 0
LENGTH_TOLERANCE = 1e-6  # a factorization serves the step sizes within this relative distance

# A stiff equation can delay a narrow pulse without smoothing it, and a long step would miss it.
# The pulse took many steps, so in one step, a lookup may advance by only this many stored steps.
MAX_SPANNED_STEPS = 8
_MAX_VARIABLE_SPAN = MAX_SPANNED_STEPS + 4  # a secant estimates the step, so it needs a margin
SPAN_OFFSETS = MAX_SPANNED_STEPS, _MAX_VARIABLE_SPAN

_MAX_RETRY_FRACTION = 0.9  # the secant stalls at a jump of a lag
_MAX_REUSE_RATE = 1e-3  # a slower contraction renews the Jacobian for the next step
_MAX_RATE = 0.9
_NOISE_TOLERANCE = 0.5  # for an iteration that stagnates, since roundoff in the field limits it
_MIN_NOISE_RATE = 0.3
_ROUNDOFF = 4 * sys.float_info.epsilon
_TINY = 1e-300
_SAFETY = 0.9
_FACTOR_MIN = 0.2
_FACTOR_MAX = 8.0
_MAX_SKIPPED_FACTOR = 1.2  # a smaller growth of the step is not worth a factorization
_MIN_PREVIOUS_SQUARED_RATIO = 1e-4


class NewtonProgress(NamedTuple):
    """The conditions after one iteration."""

    has_converged: Any
    has_failed: Any
    is_slow: Any


def compute_predictor_weights(ratio: Any) -> list[list[Any]]:
    """Return the weights of the last step's coefficients in Z, for a step `ratio` times as long."""
    thetas = [1.0 + ratio * node for node in NODES.tolist()]
    return [[theta - 1.0, theta * theta - 1.0, theta * theta * theta - 1.0] for theta in thetas]


def remove_roundoff(correction: Any, state: Any, increment: Any) -> Any:
    """Return the magnitude of a `correction` to `increment`, less the roundoff of the stage."""
    return (abs(correction) - _ROUNDOFF * (abs(state) + abs(increment))).clamp_min(0.0)


def estimate_remaining_error(
    correction: Any, residual: Any, previous_residual: Any, length: Any
) -> Any:
    """Return the error of each entry of Z after a `correction`, from the secant of its residual.

    A Jacobian that is far too large for one component makes that component's corrections tiny.
    The norm of all corrections then suggests convergence, but its residual does not decrease.
    """
    change = abs(residual - previous_residual) + _TINY
    return abs(residual) * (correction / change).clamp_max(length)


def assess_iteration(count: Any, norm: Any, previous_norm: Any, remaining: Any) -> NewtonProgress:
    """Return the progress after `count` iterations. Convergence is measured, so it needs two.

    Args:
        count: The number of iterations so far.
        norm: The norm of the last correction, relative to the tolerance.
        previous_norm: That of the correction before.
        remaining: The norm of the last result of `estimate_remaining_error`.
    """
    rate = norm / (previous_norm + _TINY)
    bounded_rate = rate.clamp_max(_MAX_RATE)
    error = (norm * bounded_rate / (1.0 - bounded_rate)).clamp_min(remaining)
    is_noise = (norm.clamp_min(remaining) <= _NOISE_TOLERANCE) & (rate >= _MIN_NOISE_RATE)
    has_converged = ((error <= NEWTON_TOLERANCE) & (count >= 2)) | (is_noise & (count >= 3))
    # Each of the first iterations may reach a new component that rises from 0.
    is_diverging = ~(norm < np.inf) | ((rate >= 1.0) & (count >= 4))
    has_failed = ~has_converged & (is_diverging | (count >= MAX_NEWTON_ITERATIONS))
    return NewtonProgress(has_converged, has_failed, (rate > _MAX_REUSE_RATE) & (count > 2))


def compute_retry_fraction(select: Select, first: Any, last: Any, target: Any, limit: Any) -> Any:
    """Return the fraction of a step that moves a delayed time from `first` to `target`.

    The result is infinite unless the delayed time at the step's end, `last`, exceeds `limit`.
    """
    fraction = ((target - first) / (last - first)).clamp_max(_MAX_RETRY_FRACTION)
    return select(last > limit, fraction, np.inf)


def compute_probe_scale(step_count: Any, floor: Callable[[Any], Any]) -> Any:
    """Return a factor of a probe's perturbation. A fixed one can miss roundoff for many steps."""
    return 0.75 + 0.25 * compute_probe_direction(step_count, floor)


def compute_step_factor(sqrt: Callable[[Any], Any], squared_ratio: Any) -> Any:
    """Return the factor of the step size for a squared error ratio, which grows as h⁸."""
    factor = _SAFETY / sqrt(sqrt(sqrt(squared_ratio + _TINY)))
    return factor.clamp_min(_FACTOR_MIN).clamp_max(_FACTOR_MAX)


def compute_accepted_step_factor(
    select: Select,
    sqrt: Callable[[Any], Any],
    squared_ratio: Any,
    previous_squared_ratio: Any,
    length_ratio: Any,
    keeps_jacobian: Any,
) -> Any:
    """Return the factor after an accepted step, with Gustafsson's prediction of a growing error.

    Args:
        select: The conditional for the type of the operands.
        sqrt: The square root for that type.
        squared_ratio: The step's squared error ratio.
        previous_squared_ratio: That of the previous step.
        length_ratio: The step's size divided by the previous one, or infinity after a stop.
        keeps_jacobian: Whether an unchanged step size would reuse the factorization.
    """
    error_growth = squared_ratio / previous_squared_ratio.clamp_min(_MIN_PREVIOUS_SQUARED_RATIO)
    trend = (length_ratio / sqrt(sqrt(sqrt(error_growth + _TINY)))).clamp_max(1.0)
    factor = (trend * compute_step_factor(sqrt, squared_ratio)).clamp_min(_FACTOR_MIN)
    return select(keeps_jacobian & (factor > 0.95) & (factor < _MAX_SKIPPED_FACTOR), 1.0, factor)
