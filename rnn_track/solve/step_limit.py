"""The limit on the step size, which stops a step from passing over a pulse of the field.

The stages of dopri5 are at most half a step apart. By default, a step therefore spans less than
two intervals between output times, and a pulse that is one interval wide contains a stage.

The limit reads only the previous and the next output time, so it does not depend on how the
outputs are divided between calls. If an output reveals an interval that is too short for the step
that overlaps it, that step is undone. The next steps then end on the previous output time.

The formulas accept Python numbers and values of generated code, so both engines share them.
"""

import math
from typing import Any, NamedTuple

from rnn_track.solve.tolerance import Select

MIN_STEP_COUNT = 50  # the default max_step is the duration divided by this

_MAX_INTERVALS_PER_STEP = 2.0
_SAFETY = 0.9  # so that rounded output times do not cause steps to be undone
_MIN_INTERVAL = 100  # in multiples of the time resolution


class StepLimit(NamedTuple):
    """The constants of the limit.

    Attributes:
        max_step: The upper bound on every step.
        intervals_per_step: The bound in output intervals. It is infinite if max_step is explicit.
        resolution: The smallest significant time difference.
    """

    max_step: Any
    intervals_per_step: Any
    resolution: Any

    @staticmethod
    def from_option(max_step: float | None, duration: float, resolution: float) -> StepLimit:
        """Return the limit for the solver's option `max_step`."""
        if max_step is not None:
            return StepLimit(max_step, math.inf, resolution)
        max_step = max(duration / MIN_STEP_COUNT, _MIN_INTERVAL * resolution)
        return StepLimit(max_step, _MAX_INTERVALS_PER_STEP, resolution)

    def compute_max_length(
        self, select: Select, time: Any, previous_output: Any, next_output: Any
    ) -> Any:
        """Return the limit for the step from `time`."""
        length = select(
            time < previous_output - self.resolution,
            previous_output - time,
            _SAFETY * self._compute_span(select, previous_output, next_output),
        )
        return select(length < self.max_step, length, self.max_step)

    def must_undo_step(
        self, select: Select, start: Any, end: Any, previous_output: Any, next_output: Any
    ) -> Any:
        """Return whether the last step, from `start` to `end`, is too long for the next output."""
        is_too_long = end - start > self._compute_span(select, previous_output, next_output)
        overlaps = (start < previous_output) & (end > previous_output + self.resolution)
        return is_too_long & overlaps & (next_output > previous_output)

    def _compute_span(self, select: Select, previous_output: Any, next_output: Any) -> Any:
        interval = next_output - previous_output
        min_interval = _MIN_INTERVAL * self.resolution
        return self.intervals_per_step * select(interval > min_interval, interval, min_interval)


def select_number(condition: bool, if_true: float, if_false: float) -> float:
    """The `Select` for Python numbers."""
    return if_true if condition else if_false
