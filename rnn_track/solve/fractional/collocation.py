"""The collocation step for Dᵅx = f, and its error control.

On a step of length h, f is replaced by the polynomial through its values F at five Radau nodes:

    x(t + θh) = b(θ) + hᵅ Σⱼ Aⱼ(θ) Fⱼ

The baseline b is x(t₀) plus the memory of the earlier steps, or x(t) for the order 1. Aⱼ is the
fractional integral of a Lagrange polynomial. The stage states X solve this equation at the nodes.
An explicit method would need hᵅ·|∂f/∂x| < 1, which for a small α no step satisfies.

The formulas accept tensors and values of generated code, so both engines share them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.legendre import legroots

from rnn_track.solve import tolerance
from rnn_track.solve.methods import ButcherTableau
from rnn_track.solve.state import Vector
from rnn_track.solve.tolerance import Select, ToleranceState

STAGE_COUNT = 5
NODES = np.append((legroots([0] * (STAGE_COUNT - 1) + [-1, 1]).real[:-1] + 1) / 2, 1.0)
# The interpolant of x has its largest error near these, if x is singular at θ = 0 or smooth.
CHECK_POINTS = np.array([0.02, 0.43])
POINTS = np.concatenate([NODES, CHECK_POINTS])

SLOPE_COEFFICIENTS = np.linalg.inv(np.vander(NODES, increasing=True))
"""Maps F to the coefficients of its polynomial, in ascending powers of θ."""
STATE_COEFFICIENTS = np.linalg.inv(np.vander(NODES, increasing=True) * NODES[:, None])
"""Maps X − x(t) to the coefficients of θ¹ to θ⁵ in the interpolant of x."""
_CHECK_WEIGHTS = CHECK_POINTS[:, None] ** np.arange(1, STAGE_COUNT + 1) @ STATE_COEFFICIENTS

MIN_STEP = 32  # in multiples of the time resolution, so that the stage times are distinct
MAX_PREDICTION_THETA = 4.0  # up to which the last interpolant predicts the stage states
ITERATION_TOLERANCE = 0.03  # on the residual, in units of the error tolerance
MAX_ITERATIONS = 300  # many, since for a small α a shorter step hardly converges faster
MAX_BACKTRACKS = 20  # per step, from iterates at which the field is not finite
BACKTRACK_FACTOR = 0.25
ANDERSON_DEPTH = 15
ANDERSON_RANK_TOLERANCE = 1e-7  # the sine below which a residual difference is linearly dependent
PROBE_STAGE = 2
PROBE_POINTS = (1.0, 2.0)

_SLOW_ITERATIONS = 150  # above which the next step is shorter
_SAFETY = 0.85
_FACTOR_MIN = 0.15
_FACTOR_MAX = 5.0
_ERROR_EXPONENT = -1 / (STAGE_COUNT + 0.5)
_ROUNDING_ERROR = 2.0**-46  # relative
_ROUNDING_MARGIN = 10.0
_MAX_GENERATIONS = 50


@dataclass(frozen=True)
class CollocationTableau(ButcherTableau):
    """Describes the step to the code for breakpoints, lookups and outputs.

    The slope of stage i > 0 is the secant (Xᵢ − x(t))/h. `order` is the number of generations of
    breakpoints.
    """

    @staticmethod
    def from_order(min_order: float, is_adaptive: bool) -> CollocationTableau:
        """Return the tableau for an equation whose smallest order is `min_order`."""
        # A lag makes a singularity smoother by α derivatives, not by one.
        generation_count = math.ceil(min(STAGE_COUNT / min_order, _MAX_GENERATIONS))
        nodes = (0.0, *NODES.tolist())
        return CollocationTableau(
            "collocation", generation_count, (), nodes, b_error=() if is_adaptive else None
        )

    @property
    def dense_weights(self) -> Vector:
        return np.hstack([np.zeros((STAGE_COUNT, 1)), STATE_COEFFICIENTS])


class StepWeights(NamedTuple):
    """The constants of a step for one order.

    Attributes:
        integral: A at `POINTS`, shape (STAGE_COUNT, len(POINTS)).
        defect: The largest error of x/hᵅ, if f misses its polynomial by 1 at θ = 0.
    """

    integral: Vector
    defect: float

    @staticmethod
    def from_order(order: float) -> StepWeights:
        """Return the constants for the order α."""
        powers = np.arange(STAGE_COUNT + 1)
        gamma_ratios = [math.gamma(power + 1) / math.gamma(power + 1 + order) for power in powers]
        monomial_integrals = POINTS[:, None] ** (powers + order) * gamma_ratios
        node_polynomial = np.poly(NODES)[::-1]
        defect = np.abs(monomial_integrals @ node_polynomial / node_polynomial[0]).max()
        return StepWeights((monomial_integrals[:, :-1] @ SLOPE_COEFFICIENTS).T, float(defect))


def perturb_state(state: Any, index: Any, point: Any, floor: Callable[[Any], Any]) -> Any:
    """Return the state at one of `PROBE_POINTS`. `index` numbers its components."""
    direction = tolerance.compute_probe_direction(index, floor)
    return state * (1.0 + point * _ROUNDING_ERROR * direction)


def perturb_time(time: Any, point: Any, resolution: Any) -> Any:
    """Return the time at one of `PROBE_POINTS`, a few units in the last place later."""
    return tolerance.compute_probe_time(time, point, resolution / 16)


def compute_error_scale(
    select: Select,
    current: ToleranceState,
    rtol: Any,
    state: Any,
    magnitude: Any,
    increment: Any,
    probe_increments: Sequence[Any],
) -> Any:
    """Return the permitted local error of each component.

    It includes the rounding error that the component inherits through the field. Unlike in
    `solve.tolerance`, a probe measures that in every iteration, since it is large only near a
    singularity. A wider probe would loosen the tolerance of a stiff component.

    Args:
        select: The conditional for the type of the operands.
        current: The state of the tolerance at the start of the step.
        rtol: The relative tolerance.
        state: x at the start of the step.
        magnitude: The largest magnitude of x within the step.
        increment: h·ẋ at its start for the order 1, and 0 for a fractional order, whose decay is
            only algebraic.
        probe_increments: hᵅ·f at `PROBE_STAGE` and at two perturbed points.
    """
    relaxation = tolerance.Relaxation(0.0 * magnitude)
    scale = tolerance.compute_tolerance(
        select, current, rtol, state, magnitude, increment, relaxation
    )
    first, second, third = probe_increments
    differences = abs(second - first), abs(third - second)
    inherited = differences[0].clamp_max(differences[1])  # a jump changes only one of them
    inherited = select(differences[0] + differences[1] < math.inf, inherited, 0.0)
    return scale + _ROUNDING_MARGIN * (inherited + _ROUNDING_ERROR * (magnitude + abs(first)))


def estimate_error(
    increments: Sequence[Any],
    check_increments: Sequence[Any],
    first_slope: Any,
    slopes: Sequence[Any],
    defect_weight: Any,
) -> Any:
    """Return the local error of each component: that of f's polynomial, or of x's if it is larger.

    Args:
        increments: X − x(t), for each stage.
        check_increments: x − x(t) at each of `CHECK_POINTS`, from the collocation equation.
        first_slope: f at the start of the step.
        slopes: F, for each stage.
        defect_weight: hᵅ times `StepWeights.defect`.
    """
    error = defect_weight * abs(first_slope - compute_weighted_sum(SLOPE_COEFFICIENTS[0], slopes))
    for weights, expected in zip(_CHECK_WEIGHTS, check_increments, strict=True):
        error = error.clamp_min(abs(compute_weighted_sum(weights, increments) - expected))
    return error


def compute_weighted_sum(weights: Vector, values: Sequence[Any]) -> Any:
    """Return Σ weights·values."""
    terms = [weight * value for weight, value in zip(weights.tolist(), values, strict=True)]
    return sum(terms[1:], terms[0])


def is_minimal_step(length: Any, resolution: Any) -> Any:
    """Return whether a step is accepted whatever its error.

    At a singularity, x ~ tᵅ defeats every polynomial, and for a small α float64 cannot make the
    step short enough. The effect on later times is proportional to h, which is negligible.

    The exception is a step against the direction of its first iterate, the explicit step. An
    implicit step does that where x grows too fast to be resolved, so the run fails instead.
    """
    return length <= 1.05 * MIN_STEP * resolution


def propose_step_size(
    select: Select,
    power: Callable[[Any, float], Any],
    length: Any,
    error_ratio: Any,
    iteration_count: Any,
    *,
    resolution: Any,
) -> Any:
    """Return the size of the step after a trial step. `error_ratio` is infinite if that failed."""
    factor = _SAFETY * power(error_ratio + 1e-30, _ERROR_EXPONENT)
    max_factor = select(iteration_count > _SLOW_ITERATIONS, _SAFETY, _FACTOR_MAX)
    factor = factor.clamp_min(_FACTOR_MIN).clamp_max(max_factor)
    return (length * factor).clamp_min(MIN_STEP * resolution)
