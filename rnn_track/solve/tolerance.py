"""The error tolerance of each component, atol + rtol·|x|, and the automatic choice of atol.

An automatic atol has no unit: it is `PEAK_FRACTION`·rtol times the component's largest magnitude
so far. Four rules cover the components for which that magnitude is not a usable scale.

- One that has never changed sign may decay and grow again, as a population does. Far below
  its peak, it keeps a relative error of rtol/`PEAK_FRACTION`.
- One that rises from exactly 0, such as t⁶, has the same relative error in any first step. In
  short steps, it uses the mean atol of all components.
- One that is tiny when its field jumps or chatters would need steps below the time resolution. A
  rejected step predicts its magnitude, and atol grows in inverse proportion to a short step.
- One whose rate is a difference of nearly equal terms inherits their errors. A probe measures
  how its rate responds to a small relative perturbation, and raises its atol to match.

The formulas accept tensors and values of generated code, so both engines share them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnn_track.solve.state import Vector

PEAK_FRACTION = 0.01
MIN_ATOL = 1e-100  # of a component that has been 0 so far
SHORT_STEP_FRACTION = 1e-7  # of the duration
NEGLIGIBLE_STEP = 1000  # in multiples of the time resolution
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2
PROBE_INTERVAL = 32  # in accepted steps
PROBE_MIN_ERROR_RATIO = 1e-3  # a step that its error does not limit may span many time constants

_MAX_PROBE_PERTURBATION = 1e-9
_MIN_PROBE_PERTURBATION = 2.0**-46
_PROBE_MARGIN = 10.0
_MAX_PREDICTION_ERROR = 0.25  # relative; an unstable step has at least 0.6
_MAX_SHORT_STEP_ERROR = 1e-5  # relative to the peak, so that a singularity still stops a run
_MAX_DECAY = 1e-50  # relative to atol: below this, a decaying component is not resolved
_MIN_RELATIVE_CHANGE = 0.2  # per step: a component that changes less cannot decay unresolved

# The phase of a component. It only decreases during a run.
EXPLICIT = -1.0  # the user set its atol
SIGN_CHANGED = 0.0
SIGN_CONSTANT = 1.0
RISING_FROM_ZERO = 2.0

type Select = Callable[[Any, Any, Any], Any]
"""`torch.where`, or `CodeBuilder.where`."""


class ToleranceState(NamedTuple):
    """The current atol and phase of each component."""

    atol: Any
    phase: Any


def initialize_tolerance(explicit_atol: Vector, rtol: float, state: Vector) -> ToleranceState:
    """Return the arrays at the start time.

    Args:
        explicit_atol: The user's atol, which is NaN where it is automatic, shape (size,).
        rtol: The relative tolerance.
        state: The initial state, shape (size,), or (size, members).
    """
    explicit_atol = explicit_atol.reshape(-1, *[1] * (state.ndim - 1))
    is_automatic = np.isnan(explicit_atol)
    peak_atol = np.maximum(PEAK_FRACTION * rtol * np.abs(state), np.finfo(float).tiny)
    automatic_atol = np.where(state == 0, MIN_ATOL, peak_atol)
    phase = np.where(state == 0, RISING_FROM_ZERO, SIGN_CONSTANT)
    return ToleranceState(
        np.where(is_automatic, automatic_atol, explicit_atol),
        np.where(is_automatic, phase, EXPLICIT),
    )


class Relaxation(NamedTuple):
    """How a step relaxes an automatic atol. The defaults are for a step that is not short."""

    shared_atol: Any = 0.0  # the lower bound for rising components
    factor: Any = 1.0


def compute_relaxation(
    select: Select, mean_atol: Any, rtol: Any, length: Any, short_step: Any, resolution: Any
) -> Relaxation:
    """Return the relaxation for a `length` of at most `short_step`."""
    max_factor = _MAX_SHORT_STEP_ERROR / (PEAK_FRACTION * rtol + MIN_ATOL)
    factor = (short_step / length.clamp_min(resolution)).clamp_max(max_factor).clamp_min(1.0)
    return Relaxation(select(length <= NEGLIGIBLE_STEP * resolution, math.inf, mean_atol), factor)


def compute_tolerance(
    select: Select,
    tolerance: ToleranceState,
    rtol: Any,
    state: Any,
    trial_state: Any,
    increment: Any,
    relaxation: Relaxation,
) -> Any:
    """Return the permitted local error of each component.

    Args:
        select: The conditional for the type of the operands.
        tolerance: The state of the tolerance at the start of the step.
        rtol: The relative tolerance.
        state: x at the start of the step.
        trial_state: x at its end.
        increment: h·ẋ at its start.
        relaxation: That of the step.
    """
    atol, phase = tolerance
    magnitude = abs(state).clamp_min(abs(trial_state))
    shared_atol, factor = relaxation
    atol = select(phase > EXPLICIT, factor * atol, atol)
    is_capped = _is_capped(phase, state, increment) & shared_atol.eq(0.0)
    capped_atol = atol.clamp_max((rtol / PEAK_FRACTION) * magnitude + _MAX_DECAY * atol)
    atol = select(is_capped, capped_atol.clamp_min(np.finfo(float).tiny.item()), atol)
    atol = select(phase.eq(RISING_FROM_ZERO), atol.clamp_min(shared_atol), atol)
    return atol + rtol * magnitude


def update_tolerance(
    select: Select,
    tolerance: ToleranceState,
    rtol: Any,
    state: Any,
    next_state: Any,
    short_increment: Any,
) -> ToleranceState:
    """Return the state of the tolerance after an accepted step from `state` to `next_state`.

    `short_increment` is h·ẋ if the step is short, and otherwise 0. A component that needs short
    steps for its relative error is arriving at 0 in finite time, which counts as a change of sign.
    """
    atol, phase = tolerance
    peak_atol = PEAK_FRACTION * rtol * abs(next_state)
    phase = select(abs(next_state) < abs(state), phase.clamp_max(SIGN_CONSTANT), phase)
    changes_sign = (state.clamp_max(next_state) < 0.0) & (state.clamp_min(next_state) > 0.0)
    reaches_zero = changes_sign | _is_capped(phase, state, short_increment)
    phase = select(reaches_zero, phase.clamp_max(SIGN_CHANGED), phase)
    return ToleranceState(select(phase > EXPLICIT, atol.clamp_min(peak_atol), atol), phase)


def is_unstable(tolerance: ToleranceState, state: Any, trial_state: Any, error: Any) -> Any:
    """Return for each component whether its `error` rules out `apply_prediction` for the step."""
    magnitude = abs(state).clamp_min(abs(trial_state))
    return ~(abs(error) <= _MAX_PREDICTION_ERROR * magnitude + tolerance.atol) & magnitude.ne(0.0)


def apply_prediction(select: Select, tolerance: ToleranceState, rtol: Any, trial_state: Any) -> Any:
    """Return atol, raised for each component by its value after a rejected step."""
    atol, phase = tolerance
    predicted_atol = PEAK_FRACTION * rtol * abs(trial_state)
    # A component that already has a magnitude can afford a margin for an overestimate.
    predicted_atol = select(phase.eq(RISING_FROM_ZERO), predicted_atol, 0.01 * predicted_atol)
    return select(phase > EXPLICIT, atol.clamp_min(predicted_atol), atol)


def compute_probe_perturbation(rtol: float) -> float:
    """Return the relative distance between the states of a probe."""
    return min(max(PEAK_FRACTION * rtol, _MIN_PROBE_PERTURBATION), _MAX_PROBE_PERTURBATION)


def compute_probe_time(time: Any, point: Any, resolution: Any) -> Any:
    """Return the time of `point` = 1, 2 or 3. Rounding errors can repeat at equal distances."""
    return time + point * (1.0 + GOLDEN_FRACTION * point) * resolution


def compute_probe_direction(index: Any, floor: Callable[[Any], Any]) -> Any:
    """Return a number in [−1, 1) for each component, distinct so that equal terms do not cancel."""
    angle = (index + 1.0) * GOLDEN_FRACTION
    return 2.0 * (angle - floor(angle)) - 1.0


def apply_probe(select: Select, tolerance: ToleranceState, length: Any, slopes: list[Any]) -> Any:
    """Return atol, raised to the error that a step of `length` inherits through the field.

    Args:
        select: The conditional for the type of the operands.
        tolerance: The current state of the tolerance.
        length: The step size.
        slopes: The field at three equidistant perturbed points. A jump of the field changes only
            one of their two differences, so the smaller difference is used.
    """
    atol, phase = tolerance
    first, second, third = slopes
    differences = abs(second - first), abs(third - second)
    inherited = _PROBE_MARGIN * length * differences[0].clamp_max(differences[1])
    is_finite = differences[0] + differences[1] < math.inf
    return select((phase > EXPLICIT) & is_finite, atol.clamp_min(inherited), atol)


def _is_capped(phase: Any, state: Any, increment: Any) -> Any:
    """Return whether a component keeps a relative error in a step, however small it is."""
    return phase.eq(SIGN_CONSTANT) & (abs(increment) > _MIN_RELATIVE_CHANGE * abs(state))
