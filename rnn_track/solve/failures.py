"""Diagnose a failed integration, and build an error that names the likely cause."""

from typing import NamedTuple

import numpy as np

from rnn_track.errors import DivergenceError, InputError
from rnn_track.solve.equation import Equation
from rnn_track.solve.state import Vector, flatten_parts

DIVERGENCE_FACTOR = 1e6  # relative to the magnitude of the initial state

_STIFFNESS_ADVICE = (
    "The equation is stiff or chatters there. Lower its largest gain, smooth any switch, "
    "list known discontinuities in `jumps`, or increase rtol."
)
_IMPLICIT_METHOD_ADVICE = (
    "The solution oscillates or chatters there, or has a transient that is too fast for the "
    "time span. Lower the largest gain, smooth any switch, list known discontinuities in `jumps`, "
    "shorten the time span, or increase rtol."
)


class StepVectors(NamedTuple):
    """The flattened current state, its slope, and the state at the end of the last trial step."""

    state: Vector
    slope: Vector
    trial_state: Vector


def has_diverged(equation: Equation, state: Vector) -> bool:
    """Return whether `state` is much larger than the initial state."""
    initial_magnitude = flatten_parts(equation.initial_state).abs().max().item()
    return bool(np.abs(state).max() > DIVERGENCE_FACTOR * (initial_magnitude or 1.0))


def make_invalid_lag_error(equation: Equation, time: float, lag: float) -> InputError:
    """Return the error for a lag that is negative or exceeds `max_delay`."""
    if lag < 0:
        return InputError(f"At t={time:.6g}, a lag is {lag:.3g}. Lags must be at least 0.")
    max_delay = equation.settings.max_delay
    return InputError(f"At t={time:.6g}, a lag is {lag:.9g}, above max_delay={max_delay:.6g}.")


def make_step_failure_error(
    equation: Equation, time: float, step_size: float, vectors: StepVectors
) -> DivergenceError:
    """Return the error for an unbounded state, a non-finite field or a step size underflow."""
    if has_diverged(equation, vectors.state):
        flat_index = np.abs(vectors.state).argmax()
        advice = "The solution is unbounded: check for a wrong sign or excessive delayed feedback."
        if not equation.settings.tableau.is_adaptive:
            advice = "Either the solution is unbounded, or step_size is too large for the equation."
            advice += _suggest_implicit_method(equation)
        details = f"It reached {vectors.state[flat_index]:.3g}. {advice}"
        return _make_divergence_error(equation, "The state diverged", time, flat_index, details)
    for values in (vectors.slope, vectors.trial_state):
        if not np.isfinite(values).all():
            summary = "The vector field became non-finite"
            details = "Check for a division by zero, or a root or logarithm of a negative number."
            flat_index = np.isfinite(values).argmin()
            return _make_divergence_error(equation, summary, time, flat_index, details)
    if equation.settings.is_fractional and equation.settings.step_size:
        summary = "The implicit step of fractional_order did not converge"
        details = "Lower step_size, or omit it for adaptive steps."
        flat_index = _find_fastest_component(vectors)
        return _make_divergence_error(equation, summary, time, flat_index, details)
    advice = _make_stiffness_advice(equation)
    details = f"It fell to {step_size:.1e}. {advice} The field may also be singular."
    flat_index = _find_fastest_component(vectors)
    return _make_divergence_error(equation, "The step size underflowed", time, flat_index, details)


def make_max_steps_error(
    equation: Equation,
    time: float,
    step_count: int,
    step_size: float,
    max_steps: float,
    vectors: StepVectors,
) -> DivergenceError:
    """Return the error for a run that needs more than `max_steps` steps at `step_size`."""
    projected_count = step_count + (equation.end - time) / step_size
    summary = f"The projected step count {projected_count:.3g} exceeds max_steps={max_steps:.3g}"
    advice = _make_stiffness_advice(equation)
    details = f"The step size is {step_size:.1e}. {advice} To continue, raise max_steps."
    flat_index = _find_fastest_component(vectors)
    return _make_divergence_error(equation, summary, time, flat_index, details)


def _make_stiffness_advice(equation: Equation) -> str:
    """Return the advice for steps that are too short."""
    advice = _STIFFNESS_ADVICE + _suggest_implicit_method(equation)
    if equation.settings.tableau.is_implicit:
        advice = _IMPLICIT_METHOD_ADVICE
    magnitude = np.abs(flatten_parts(equation.initial_state).detach().cpu().numpy())
    if ((magnitude > 0) & (equation.explicit_atol > magnitude)).any():
        return f"atol exceeds the initial state: lower or omit it. Otherwise: {advice}"
    return advice


def _suggest_implicit_method(equation: Equation) -> str:
    """Return a sentence to append to the advice, unless the method cannot solve `equation`."""
    is_supported = equation.diffusion is None and not equation.settings.is_fractional
    return ' If it is stiff, use method="radau".' if is_supported else ""


def _find_fastest_component(vectors: StepVectors) -> np.intp:
    magnitude = np.fmax(np.abs(vectors.state), np.abs(vectors.trial_state))
    return (np.abs(vectors.slope) / np.where(magnitude > 0, magnitude, np.inf)).argmax()


def _make_divergence_error(
    equation: Equation, summary: str, time: float, flat_index: np.intp, details: str
) -> DivergenceError:
    """Return an error that names the component at `flat_index` in the flattened state."""
    name, index = equation.layout.locate_component(int(flat_index))
    component = (name or "x") + (str(list(index)) if index else "")
    error = DivergenceError(f"{summary} at t={time:.6g} ({component}). {details}")
    error.time = time
    error.name = name
    error.index = index
    return error
