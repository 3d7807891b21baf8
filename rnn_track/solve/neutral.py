"""Validation of an equation that reads `past.derivative`."""

import numpy as np
import torch

from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve.equation import Equation
from rnn_track.solve.state import Vector, flatten_parts

_DIFFERENCE_STEPS = (1e-3, 1e-5, 1e-7)  # relative to the shortest lag, or else to the duration


def check_neutral_terms(equation: Equation, constant_lags: Vector) -> None:
    """Raise `InputError` if a term with one of these lags, or the history's slope, is undefined."""
    if equation.diffusion is not None:
        raise InputError(
            "past.derivative cannot be combined with a diffusion method, "
            "since the path of an Itô equation has no derivative."
        )
    if (constant_lags <= equation.resolution).any():
        raise InputError(
            "past.derivative got a lag of 0, which makes the equation implicit. "
            "Solve it for the current derivative."
        )
    history = equation.history_function
    if history is not None and not hasattr(history, "derivative"):
        time_scale = constant_lags.min(initial=equation.end - equation.start)
        for time in equation.start - time_scale * np.array([0.037, 0.81]):
            if _has_wrong_slope(equation, time, time_scale):
                raise ArgumentError(
                    "history",
                    f"has a derivative at t={time:.6g} that autograd cannot compute for "
                    "past.derivative. Write it with torch operations on t, or give it a method "
                    "`derivative(t)`.",
                )


@torch.no_grad()
def _has_wrong_slope(equation: Equation, time: float, time_scale: float) -> bool:
    """Return whether autograd contradicts every difference quotient, as with math.sin(t)."""
    t = equation.make_time_tensor(time)
    steps = [time_scale * relative_step for relative_step in _DIFFERENCE_STEPS]
    try:
        slope = flatten_parts(equation.evaluate_history_slope(t))
        pairs = [
            [flatten_parts(equation.evaluate_history(t + offset)) for offset in (-step, step)]
            for step in steps
        ]
    except Exception:  # variable lags may never reach this far back
        return False
    is_wrong = torch.ones_like(slope, dtype=torch.bool)
    for step, (left, right) in zip(steps, pairs, strict=True):
        tolerance = 0.01 * (right - left).abs() + 1e-14 * right.abs()
        is_wrong &= (right - left - 2 * step * slope).abs() > tolerance
    return bool(is_wrong.any())
