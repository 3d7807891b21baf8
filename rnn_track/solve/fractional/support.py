"""The features that a fractional equation refuses."""

from rnn_track.errors import ArgumentError, UnsupportedError
from rnn_track.solve.equation import Equation
from rnn_track.solve.fractional.collocation import MIN_STEP
from rnn_track.solve.fractional.options import make_combination_error
from rnn_track.solve.state import Vector

_MAX_RELATIVE_MIN_STEP = 1e-5  # of the duration, so that the error of a minimal step is negligible


def check_equation(equation: Equation) -> None:
    """Raise `ArgumentError` if a fractional `equation`, once evaluated, is not supported."""
    if equation.settings.events:
        raise make_combination_error("events", "A reset is not defined for the memory")
    if equation.is_neutral:
        raise make_combination_error("past.derivative", "ẋ is unbounded at every breakpoint")
    duration = equation.end - equation.start
    if 0 < _MAX_RELATIVE_MIN_STEP * duration < MIN_STEP * equation.resolution:
        raise ArgumentError(
            "t",
            f"spans {equation.start:.17g} to {equation.end:.17g}, where float64 cannot resolve the "
            "first steps of a fractional_order. Move the time origin closer to the start.",
        )


def check_output_times(equation: Equation, times: Vector) -> None:
    """Raise `ArgumentError` if one of `times` lies in the unresolved steps after the start."""
    min_elapsed = 2 * MIN_STEP * equation.resolution
    elapsed = times - equation.start
    for time in times[(elapsed > 0) & (elapsed < min_elapsed)][:1]:
        raise ArgumentError(
            "t",
            f"contains {time:.17g}, but a fractional_order resolves only the times from "
            f"{min_elapsed:.2g} after the start. Solve a shorter interval for earlier outputs.",
        )


def check_gradient(lags_require_grad: bool, has_switches: bool) -> None:
    """Raise `UnsupportedError` if the gradient of a fractional equation would be wrong."""
    if lags_require_grad:
        raise UnsupportedError(
            "fractional_order cannot be combined with a lag that depends on the state or requires "
            "a gradient, since ẋ is unbounded at every breakpoint. Detach the lag to ignore it"
        )
    if has_switches:
        raise UnsupportedError(
            "fractional_order cannot be combined with a switch whose time moves. Smooth the "
            "switch, or detach its condition to ignore how its time moves"
        )
