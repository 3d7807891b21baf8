"""Enforce `max_steps`, and distinguish a run that will exceed it from a short stiff transient."""

import math

from rnn_track.errors import ArgumentError
from rnn_track.solve.equation import Equation

# The bounds on the default of `max_steps`.
MIN_DEFAULT_STEPS = 1e6
MAX_DEFAULT_STEPS = 5e8
# The fraction of that default spent on marginally too short steps before the run is stopped.
SLOW_STEP_FRACTION = 0.01

_DEFAULT_BUDGET_SECONDS = 3600
_MIN_WINDOW_STEPS = 100  # the number of steps over which the step size is averaged
_RECOVERY_FACTOR = 1.1  # steps that grow by this factor between windows indicate a transient
_MAX_IMPLICIT_BUDGET_RATIO = 3.0  # tiny steps in a stiff transient do not predict the later ones


class StepBudget:
    """Projects the step count of a run from its recent step sizes.

    Args:
        equation: The equation, with its settings.
        seconds_per_step: The cost of a step, estimated from its size and not from a timer.

    Attributes:
        max_steps: The user's limit, or the default for this cost.
        mean_step_size: The mean over the last window.
    """

    def __init__(self, equation: Equation, seconds_per_step: float) -> None:
        default_steps = float(f"{_DEFAULT_BUDGET_SECONDS / seconds_per_step:.0e}")  # one digit
        default_steps = min(max(default_steps, MIN_DEFAULT_STEPS), MAX_DEFAULT_STEPS)
        self.max_steps = equation.settings.max_steps or default_steps
        self.mean_step_size = 0.0
        self._end = equation.end
        is_implicit = equation.settings.tableau.is_implicit
        self._max_budget_ratio = _MAX_IMPLICIT_BUDGET_RATIO if is_implicit else math.inf
        self._max_slow_steps = SLOW_STEP_FRACTION * default_steps
        self._window_start_step = 0
        self._window_start_time = equation.start
        self._slow_step_count = 0
        if equation.settings.step_size:
            self._check_step_size("step_size", equation.settings.step_size, equation)
        for index, event in enumerate(equation.settings.events):
            if event.period is not None:
                self._check_step_size(f"events[{index}].period", event.period, equation)

    def exceeds_budget(self, step_count: int, time: float) -> bool:
        """Record the run's progress, and return whether it will clearly exceed `max_steps`.

        The further the step size is below the required one, the sooner this returns True.
        """
        window_steps = step_count - self._window_start_step
        if window_steps < (1 if step_count > self.max_steps else _MIN_WINDOW_STEPS):
            return False
        step_size = (time - self._window_start_time) / window_steps
        budget_ratio = (self._end - time) / step_size / self.max_steps
        budget_ratio = min(budget_ratio, self._max_budget_ratio)
        is_still_slow = (
            self._slow_step_count > 0 and step_size < _RECOVERY_FACTOR * self.mean_step_size
        )
        self._window_start_step = step_count
        self._window_start_time = time
        self.mean_step_size = step_size
        self._slow_step_count = self._slow_step_count + window_steps if budget_ratio > 1 else 0
        is_too_slow = is_still_slow and self._slow_step_count * budget_ratio > self._max_slow_steps
        return is_too_slow or step_count > self.max_steps

    def _check_step_size(self, name: str, step_size: float, equation: Equation) -> None:
        step_count = (equation.end - equation.start) / step_size
        if step_count > self.max_steps:
            raise ArgumentError(
                name,
                f"of {step_size:.3g} needs {step_count:.3g} steps, more than "
                f"max_steps={self.max_steps:.3g}. Increase {name} or max_steps.",
            )
        if step_size < 100 * equation.resolution:
            raise ArgumentError(
                name,
                f"of {step_size:.3g} is below the float64 resolution at t={equation.end:g}",
            )
