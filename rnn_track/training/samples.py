"""The sample times of a run, and the type of the signals sampled at them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rnn_track.control.sampled.sampled_field import MAX_CONTROLLER_CALLS
from rnn_track.errors import ArgumentError
from rnn_track.validation import check_float

MAX_SAMPLES = 10_000_000
_MAX_TRANSIENT_JUMPS = 100
# Offsets from a jump, in sample times and 9 % apart. The negative one prevents the trapezoidal
# rule from integrating the jump as a ramp.
_TRANSIENT_OFFSETS = np.append([-1e-6, 0], np.geomspace(1e-6, 20, 200))

type Signals = dict[str, np.ndarray]
"""`t` and the observed signals (`reference`, `plant`, `control`, ...), with time as axis 0."""


class SampleGrid:
    """Samples that are `sample_time` apart, from t = 0.

    Args:
        duration: The length of the run.
        sample_time: The spacing of the samples.
        dt: The sample time of a discrete-time controller, which must divide `sample_time`.

    Attributes:
        end_time: The time of the last sample: `duration`, which with `dt` is rounded up to a
            multiple of `sample_time`.
    """

    def __init__(self, duration: float, sample_time: float, dt: float | None = None) -> None:
        self.sample_count = count_samples(duration, sample_time)
        self.duration = float(duration)
        self.sample_time = float(sample_time)
        self.dt = dt
        self.end_time = self.duration
        if dt is not None:
            self._check_controller_calls(dt)
            self.end_time = (self.sample_count - 1) / (1 / self.sample_time)

    def make_times(self, start_index: int, count: int) -> np.ndarray:
        """Return the times of at most `count` samples from `start_index`."""
        stop_index = min(start_index + count, self.sample_count)
        # Dividing by the rate keeps round times exact: 7 / 100 is 0.07, and 7 * 0.01 is not.
        times = np.arange(start_index, stop_index, dtype=np.float64) / (1 / self.sample_time)
        if stop_index == self.sample_count:
            times[-1] = self.end_time
        return times

    def make_transient_times(self, jumps: Sequence[float]) -> np.ndarray:
        """Return log-spaced times after t = 0 and after each jump, where a loop changes fastest.

        With `dt`, they are the controller's calls before and after those that are not samples.
        """
        start_times = [0.0, *jumps[:_MAX_TRANSIENT_JUMPS]]
        times = np.unique(np.add.outer(start_times, self.sample_time * _TRANSIENT_OFFSETS))
        times = times[(times >= 0) & (times < self.duration)]
        if self.dt is None:
            return times
        indices = np.union1d(np.floor(times / self.dt), np.ceil(times / self.dt))
        return indices[indices % round(self.sample_time / self.dt) != 0] / (1 / self.dt)

    def _check_controller_calls(self, dt: float) -> None:
        if (call_count := self.duration / dt) > MAX_CONTROLLER_CALLS:
            raise ArgumentError(
                "duration",
                f"/ sampling.dt gives {call_count:.3g} controller calls, and the limit is "
                f"{MAX_CONTROLLER_CALLS:,}. Shorten duration or raise sampling.dt.",
            )
        if abs(round(self.sample_time / dt) * dt / self.sample_time - 1) > 1e-9:
            raise ArgumentError(
                "sample_time",
                f"must be a multiple of sampling.dt={dt:g}, got {self.sample_time:g}. It is the "
                f"spacing of the saved trajectory: add sample_time={dt:g}",
            )


def count_samples(duration: float, sample_time: float) -> int:
    """Return the number of samples of a run, both ends included, if at most `MAX_SAMPLES`."""
    duration = check_float("duration", duration, exclusive_minimum=0)
    sample_time = check_float("sample_time", sample_time, exclusive_minimum=0)
    interval_count = duration / sample_time
    if interval_count > MAX_SAMPLES:
        raise ArgumentError(
            "duration",
            f"/ sample_time gives {interval_count:.3g} samples, and the limit is "
            f"{MAX_SAMPLES:,}. Shorten duration or raise sample_time.",
        )
    return math.ceil(interval_count * (1 - 1e-12)) + 1


def make_sample_times(duration: float, sample_time: float) -> Tensor:
    """Return all the times of a `SampleGrid`."""
    grid = SampleGrid(duration, sample_time)
    return torch.from_numpy(grid.make_times(0, grid.sample_count))
