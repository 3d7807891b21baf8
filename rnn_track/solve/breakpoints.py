"""Discontinuity tracking: the times at which the solution loses smoothness and steps must end.

The start time and each jump are breakpoints of generation 0. A lookup whose delayed time crosses a
breakpoint creates one of the next generation, which is one derivative smoother. For constant lags
these are sums of the lags. The lag of `past.derivative` repeats a breakpoint without smoothing it.

For variable lags they are located during the integration. A step that contains one is split into
three, with the middle one bracketing the secant estimate, until the breakpoint lies in a
negligibly short step. Ending a step exactly on it is not sufficient: a stage's state is inexact,
so its lookup could fall on either side.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnn_track.solve.state import Vector
from rnn_track.solve.tolerance import NEGLIGIBLE_STEP

# The number of sums grows combinatorially, so later generations are left to the error control.
MAX_LAG_SUMS = 500
MAX_TRACKED_BREAKPOINTS = 100  # located by search, per breakpoint of generation 0
MAX_STEP_SPLITS = 20_000
MAX_NEUTRAL_BREAKPOINTS = 100_000  # per generation
# A variable lag of `past.derivative` can reach the start tangentially. In generated code it reads
# the history this much longer, in multiples of the time resolution, so that rounding cannot cross.
START_TOLERANCE = 50

_BRACKET_HALF_WIDTH = 0.01  # as a fraction of the step
_MAX_PAIR_GAP = 100 * NEGLIGIBLE_STEP  # in multiples of the time resolution


class Breakpoints:
    """The breakpoints of one integration.

    The arrays are replaced and never modified in place, so a shallow copy is independent.

    Attributes:
        stops: The times at which a step must end, in ascending order. The last is the end time.
        discontinuities: The breakpoints that lookups with variable lags are tested against.
    """

    def __init__(
        self,
        start: float,
        end: float,
        jumps: Sequence[float],
        constant_lags: Sequence[float],
        variable_lookup_count: int,
        max_generation: int,
        resolution: float,
        neutral_lags: Sequence[float] = (),
        has_variable_neutral_lag: bool = False,
    ) -> None:
        self._neutral_lags = np.unique(neutral_lags if max_generation else ())
        self._has_variable_neutral_lag = has_variable_neutral_lag
        self._start = start
        self._end = end
        self._max_generation = max_generation
        self._resolution = resolution
        lags = np.unique(constant_lags)
        self._lags = lags[lags > resolution]
        lookup_count = len(self._lags) + max(variable_lookup_count, 1)
        self._tracked_generations = max(
            generation
            for generation in range(max_generation + 1)
            if math.comb(lookup_count + generation, generation) <= MAX_TRACKED_BREAKPOINTS
        )
        self._sources = np.array([start, *(jump for jump in jumps if jump < end)])
        if has_variable_neutral_lag:
            self._sources = np.append(self._sources, start + 2 * START_TOLERANCE * resolution)
        self._located: tuple[tuple[float, int], ...] = ()  # (time, generation), as in a snapshot
        self._split_count = 0
        self.stops = np.array([end])
        if max_generation and len(self._lags) < len(lags):  # a zero lag crosses each immediately
            self.add_stops(self._sources + NEGLIGIBLE_STEP * resolution)
        self._propagate_breakpoints()

    def split_step(
        self, start: float, end: float, initial_times: Vector, final_times: Vector
    ) -> bool:
        """Add stops inside a step in which a lookup crosses a discontinuity.

        Args:
            start: The step's start time.
            end: The step's end time.
            initial_times: The delayed times of the lookups at the first stage, shape (n,).
            final_times: Those at the last two stages, since either may cross, shape (2n,).

        Returns:
            True if the step was split and must be repeated.
        """
        initial_times = np.tile(initial_times, 2)
        next_indices = self.discontinuities.searchsorted(initial_times)
        has_crossed = next_indices != self.discontinuities.searchsorted(final_times)
        # A sample-and-hold lookup can rest on a discontinuity, up to rounding.
        has_moved = np.abs(final_times - initial_times) > self._resolution
        (crossing,) = np.nonzero(has_crossed & has_moved)
        if not len(crossing):
            return False
        initial_times = initial_times[crossing]
        final_times = final_times[crossing]
        crossed_indices = next_indices[crossing] - (final_times < initial_times)
        distances = self.discontinuities[crossed_indices] - initial_times
        fraction = np.nan_to_num(distances / (final_times - initial_times)).min()
        length = end - start
        self._split_count += 1
        if length > NEGLIGIBLE_STEP * self._resolution and self._split_count < MAX_STEP_SPLITS:
            offsets = np.array([-_BRACKET_HALF_WIDTH, _BRACKET_HALF_WIDTH])
            fractions = fraction + offsets
            if not _BRACKET_HALF_WIDTH < fraction < 1 - _BRACKET_HALF_WIDTH:
                fractions = np.append(fractions, 0.5)  # the secant stalls at a jump of the lag
            bracket = start + length * fractions
            self.add_stops(bracket[(bracket > start) & (bracket < end)])
            if self.get_next_stop(start) < end:
                return True
        if self._split_count >= MAX_STEP_SPLITS:
            self._tracked_generations = 0
        self._add_located_step(start, end, int(self._generations[crossed_indices].min()))
        self._propagate_breakpoints()
        return False

    def add_stops(self, times: Vector) -> None:
        """Make steps end at each of `times` that lies inside the integration interval."""
        self.stops = np.append(self._merge_times(np.append(self.stops, times)), self._end)

    def remove_stops(self, intervals: Vector) -> None:
        """Remove the stops strictly inside the sorted, disjoint `intervals`, shape (n, 2)."""
        edges = (intervals + np.array([1, -1]) * self._resolution).ravel()
        self.stops = np.append(
            self.stops[:-1][edges.searchsorted(self.stops[:-1]) % 2 == 0], self._end
        )

    def get_next_stop(self, time: float) -> float:
        """Return the first stop after `time`."""
        return float(self.stops[self.stops.searchsorted(time, "right")])

    def get_snapshot(self) -> dict[str, Any]:
        """Return the breakpoints located so far, as plain values."""
        return {"stops": self.stops, "found": self._located, "cuts": self._split_count}

    def restore_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        """Restore a snapshot of the same equation, whose end time may have been earlier."""
        self._located = tuple(map(tuple, snapshot["found"]))
        self._split_count = snapshot["cuts"]
        if self._split_count >= MAX_STEP_SPLITS:
            self._tracked_generations = 0
        self.add_stops(snapshot["stops"])
        self._propagate_breakpoints()

    def _add_located_step(self, start: float, end: float, crossed_generation: int) -> None:
        """Record the negligible step in which a lookup crosses a discontinuity."""
        if not self._has_variable_neutral_lag:
            self._located += ((end, crossed_generation + 1),)
            return
        # The derivative jumps somewhere inside the step, so both ends are tracked. Their own
        # crossings are close together, and merge into one pair again.
        last_time, last_generation = self._located[-1] if self._located else (-math.inf, 0)
        if start - last_time < _MAX_PAIR_GAP * self._resolution:
            self._located = (*self._located[:-1], (end, min(crossed_generation, last_generation)))
        else:
            self._located += ((start, crossed_generation), (end, crossed_generation))

    def _propagate_breakpoints(self) -> None:
        """Compute each generation from the previous one and the constant lags."""
        levels = [self._complete_generation(self._sources, 0)]
        capacity = MAX_LAG_SUMS + 10 * len(self._sources)
        for generation in range(1, self._max_generation + 1):
            sums = np.empty(0)
            if len(levels[-1]) * len(self._lags) <= 100 * MAX_LAG_SUMS + capacity:
                sums = self._merge_times(np.add.outer(levels[-1], self._lags).ravel())
            if len(sums) > capacity:
                sums = sums[:0]
            capacity -= len(sums)
            levels.append(self._complete_generation(sums, generation))

        self.add_stops(np.concatenate(levels))
        tracked = levels[: self._tracked_generations]
        generations = np.repeat(np.arange(len(tracked)), [len(level) for level in tracked])
        tracked_times = np.concatenate([[], *tracked])
        self.discontinuities, first_indices = np.unique(tracked_times, return_index=True)
        self._generations = generations[first_indices]

    def _complete_generation(self, times: Vector, generation: int) -> Vector:
        """Return `times`, the located ones of `generation`, and their neutral repetitions."""
        times = np.append(times, [time for time, level in self._located if level == generation])
        for lag in self._neutral_lags[::-1] if len(times) else ():
            count = min((self._end - times.min()) // lag, MAX_NEUTRAL_BREAKPOINTS // len(times))
            sums = np.add.outer(times, lag * np.arange(count + 1)).ravel()
            times = np.append(times[times <= self._start], self._merge_times(sums))
            if not len(times):
                break
        return times

    def _merge_times(self, times: Vector) -> Vector:
        """Return the sorted times inside the interval, merging those equal up to rounding."""
        tolerance = self._resolution / 4
        is_inside = (times > self._start + tolerance) & (times < self._end - 2 * self._resolution)
        times = np.sort(times[is_inside])
        return times[np.diff(times, prepend=-np.inf) > tolerance]
