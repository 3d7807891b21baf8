"""Find the first time in an accepted step at which a condition crosses zero.

The step's interpolant is scanned in intervals on which every condition is either monotonic or far
from zero. That finds a pair of crossings within one step, which its end points alone would hide.
The Illinois method then narrows the interval with the first crossing. The result lies just after
the crossing, so a reset sees the new sign.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from rnn_track.solve.event_state import EventFailure, EventMachine, record_failure
from rnn_track.solve.tolerance import GOLDEN_FRACTION

MAX_SCAN_INTERVALS = 100_000  # per step

MAX_LEVEL = 1e150  # an infinite condition is valid, and this keeps products finite
_MAX_CURVATURE = 0.2  # a parabola is monotonic up to φ(1 − φ) = 0.236, for the golden fraction φ
_SECANT_ITERATIONS = 10  # after which every second iteration bisects
_MAX_ROUNDING_FRACTION = 1e-3  # of the peak: a condition that changes more at its zero jumps there


def compute_any(flags: Iterable[Any]) -> Any:
    """Return the disjunction of at least one flag."""
    return reduce(operator.or_, flags)


class EventLocator:
    """The search for crossings, which also tracks the sign of each condition."""

    def __init__(self, machine: EventMachine) -> None:
        self.machine = machine
        self.state = machine.state
        self.conditions = list(machine.state.conditions.values())
        self._indices = list(machine.state.conditions)

    def evaluate_levels(self, time: Any, *, interpolate: bool = True) -> list[Any]:
        levels = self.machine.evaluate_conditions(time, interpolate=interpolate)
        return [level.clamp_min(-MAX_LEVEL).clamp_max(MAX_LEVEL) for level in levels]

    def find_triggers(self, levels: Sequence[Any]) -> list[Any]:
        """Return for each condition whether a change to `levels` fires its event."""
        triggers = []
        for index, condition, level in zip(self._indices, self.conditions, levels, strict=True):
            side = condition.side.value
            direction = self.state.events[index].direction
            is_armed = side.eq(float(-direction)) if direction else side.ne(0.0)
            triggers.append(is_armed & (side * level <= 0.0))
        return triggers

    def store_levels(self, levels: Sequence[Any]) -> None:
        """Advance the conditions' variables to `levels`.

        Rebounds that shrink to the rounding error end with the condition passing through zero
        unnoticed. That is how accumulating events are recognized.
        """
        select = self.machine.select
        for index, condition, level in zip(self._indices, self.conditions, levels, strict=True):
            is_outside = abs(level) > condition.dead_band.value
            departure = select(is_outside, condition.origin.value * level, 0.0)
            is_lost = (departure < 0.0) & (condition.is_collapsing.value > 0.0)
            record_failure(self.machine, is_lost, EventFailure.ACCUMULATION, index)
            has_rebounded = condition.has_rebounded
            has_rebounded.value = select(departure > 0.0, 1.0, has_rebounded.value)
            condition.origin.value = select(is_outside, 0.0, condition.origin.value)
            condition.level.value = level
            condition.side.value = select(is_outside, select(level > 0.0, 1.0, -1.0), 0.0)
            condition.dead_band.value = select(is_outside, 0.0, condition.dead_band.value)
            condition.peak.value = condition.peak.value.clamp_min(abs(level))

    def check_levels(self, levels: Sequence[Any]) -> None:
        for index, level in zip(self._indices, levels, strict=True):
            record_failure(self.machine, ~level.eq(level), EventFailure.UNDEFINED_CONDITION, index)

    def locate_event(self, start: Any, end: Any, ends_at_stop: Any) -> tuple[Any, Any, Any]:
        """Mark the first events of the step as pending.

        Returns:
            Whether there are any, their time or else `end`, and the time at which to interpolate
            their state. The latter is one time resolution later if a crossing is not yet complete.
        """
        machine = self.machine
        self._left = machine.declare_variable(start)
        self._right = machine.declare_variable(end)
        self._right_levels = [machine.declare_variable(c.level.value) for c in self.conditions]
        self._is_found = machine.declare_variable(0.0)
        self._scan_step(end)
        machine.run_if(self._is_found.value > 0.0, self._narrow_bracket)
        machine.run_if((self._is_found.value > 0.0) | ends_at_stop, lambda: self._mark_events(end))
        return self._is_found.value > 0.0, self._right.value, self.state.crossed_time.value

    def _scan_step(self, end: Any) -> None:
        """Advance the left end of the bracket to `end`, or to an interval with a crossing."""
        machine = self.machine
        select = machine.select
        scan_length = self.state.scan_length
        interval_count = machine.declare_variable(0.0)

        def is_unfinished() -> Any:
            is_running = self._is_found.value.eq(0.0) & self.state.failure.value.eq(0.0)
            return is_running & (self._left.value < end)

        def scan_interval() -> None:
            left = self._left.value
            right = left + scan_length.value
            right = select(right > end - machine.resolution, end, right)
            length = right - left
            inner_levels = self.evaluate_levels(left + GOLDEN_FRACTION * length)
            levels = self.evaluate_levels(right)
            curvatures = list(
                map(self._measure_curvature, self.conditions, inner_levels, levels, strict=True)
            )
            curvature = reduce(lambda first, second: first.clamp_min(second), curvatures)
            interval_count.value += 1.0
            for index, value in zip(self._indices, curvatures, strict=True):
                is_unresolved = (interval_count.value > MAX_SCAN_INTERVALS) & value.eq(curvature)
                record_failure(machine, is_unresolved, EventFailure.UNRESOLVED_CONDITION, index)
            is_resolved = (curvature <= 1.0) | (length <= 4.0 * machine.resolution)
            growth = select(curvature <= 0.01, 4.0, select(curvature <= 0.25, 2.0, 1.0))
            grown_length = scan_length.value.clamp_min(growth * length)
            scan_length.value = select(is_resolved, grown_length, 0.5 * length)

            def accept_interval() -> None:
                self.check_levels(levels)
                self._is_found.value = select(self._move_bracket(right, levels), 1.0, 0.0)

            machine.run_if(is_resolved, accept_interval)

        machine.run_while(is_unfinished, scan_interval)

    def _measure_curvature(self, condition: Any, inner: Any, right: Any) -> Any:
        """Return the deviation from the chord. Up to 1, a parabola hides no crossing."""
        select = self.machine.select
        left = condition.level.value
        deviation = abs(inner - left - GOLDEN_FRACTION * (right - left))
        has_one_sign = (left.clamp_max(right) > 0.0) | (left.clamp_min(right) < 0.0)
        clearance = select(has_one_sign, 0.5 * abs(left).clamp_max(abs(right)), 0.0)
        margin = clearance.clamp_min(_MAX_CURVATURE * abs(right - left))
        curvature = select(deviation.eq(0.0), 0.0, deviation / margin)
        return select(curvature < 2.0, curvature, 2.0)  # including NaN

    def _move_bracket(self, time: Any, levels: Sequence[Any]) -> Any:
        """Move one end of the bracket to `time`, and return whether it is the right one."""
        is_triggered = compute_any(self.find_triggers(levels))

        def move_right_end() -> None:
            self._right.value = time
            for cell, level in zip(self._right_levels, levels, strict=True):
                cell.value = level

        def move_left_end() -> None:
            self._left.value = time
            self.store_levels(levels)

        self.machine.run_if(is_triggered, move_right_end)
        self.machine.run_if(~is_triggered, move_left_end)
        return is_triggered

    def _narrow_bracket(self) -> None:
        machine = self.machine
        select = machine.select
        tolerance = 0.125 * machine.resolution
        left_weight, right_weight = (machine.declare_variable(1.0) for _ in range(2))
        iteration, last_direction = (machine.declare_variable(0.0) for _ in range(2))

        def run_iteration() -> None:
            right_levels = [cell.value for cell in self._right_levels]
            fractions = []
            for condition, level, is_triggered in zip(
                self.conditions, right_levels, self.find_triggers(right_levels), strict=True
            ):
                distance = left_weight.value * abs(condition.level.value)
                fraction = distance / (distance + right_weight.value * abs(level))
                fractions.append(select(is_triggered, fraction, 1.0))
            fraction = reduce(lambda first, second: first.clamp_max(second), fractions)
            iteration.value += 1.0
            is_odd = iteration.value > 2.0 * machine.floor(0.5 * iteration.value)
            must_bisect = (is_odd & (iteration.value > _SECANT_ITERATIONS)) | ~(fraction <= 1.0)
            left = self._left.value
            right = self._right.value
            time = left + select(must_bisect, 0.5, fraction) * (right - left)
            time = time.clamp_min(left + 0.5 * tolerance).clamp_max(right - 0.5 * tolerance)
            moved_right = self._move_bracket(time, self.evaluate_levels(time))
            direction = select(moved_right, 1.0, -1.0)
            decay = select(direction.eq(last_direction.value), 0.5, 1.0)
            left_weight.value = select(moved_right, decay * left_weight.value, 1.0)
            right_weight.value = select(moved_right, 1.0, decay * right_weight.value)
            last_direction.value = direction

        machine.run_while(lambda: self._right.value - self._left.value > tolerance, run_iteration)

    def _mark_events(self, end: Any) -> None:
        """Mark the events in the bracket, and those that follow it only by rounding errors."""
        machine = self.machine
        select = machine.select
        resolution = machine.resolution
        time = select(self._right.value > end - 3.0 * resolution, end, self._right.value)
        right_levels = [cell.value for cell in self._right_levels]
        later_levels = self.evaluate_levels(time + resolution)
        triggers = zip(*map(self.find_triggers, (right_levels, later_levels)), strict=True)
        are_pending = []
        are_early = []
        for (index, condition), level, later_level, (is_found, is_imminent) in zip(
            self.state.conditions.items(), right_levels, later_levels, triggers, strict=True
        ):
            change = abs(later_level - condition.level.value)
            is_continuous = change < _MAX_ROUNDING_FRACTION * condition.peak.value
            is_pending = (is_found & (self._is_found.value > 0.0)) | (is_imminent & is_continuous)
            self.state.is_pending[index].value = select(is_pending, 1.0, 0.0)
            dead_band = select(is_continuous, 2.0 * change, 0.0)
            condition.dead_band.value = select(is_pending, dead_band, condition.dead_band.value)
            are_pending.append(is_pending)
            are_early.append(is_pending & (condition.side.value * level >= 0.0))
        self._is_found.value = select(compute_any(are_pending), 1.0, 0.0)
        crossed_time = select(compute_any(are_early), time + resolution, time)
        self.state.crossed_time.value = crossed_time
        self._right.value = crossed_time.clamp_max(end)
