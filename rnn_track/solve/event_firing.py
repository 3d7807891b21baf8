"""Fire the events of the current time, and find the next time at which a step must end for them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rnn_track.solve.event_location import EventLocator, compute_any
from rnn_track.solve.event_schedule import TableHeader
from rnn_track.solve.event_state import Cell, EventFailure, EventMachine, record_failure

MAX_SHORT_INTERVALS = 16  # consecutive ones, after which an event chatters

# In multiples of the time resolution.
_SHORT_INTERVAL = 1e3
_INITIAL_SCAN_LENGTH = 1e5

_COLLAPSED_PEAK_FRACTION = 1e-3  # of the largest peak
_MIN_RESOLVED_PEAK = 1e4  # in dead bands


class EventDispatcher:
    """Applies the resets at `state.next_stop`, in the order of the events."""

    def __init__(self, machine: EventMachine) -> None:
        self.machine = machine
        self.state = machine.state
        self.locator = EventLocator(machine)

    def is_due(self, time: Any) -> Any:
        """Return whether `fire_events` must run at `time`, before any output there."""
        return self.state.next_stop.value <= time + self.machine.resolution

    def merge_stop(self, stop: Any) -> Any:
        """Return the earlier of `stop` and the events' next stop, or `stop` if they coincide."""
        next_stop = self.state.next_stop.value
        return self.machine.select(next_stop < stop - self.machine.resolution, next_stop, stop)

    def fire_events(self, time: Any) -> None:
        """Fire each event of `time` once, including those whose condition a reset makes cross."""
        machine = self.machine
        state = self.state
        for index, next_time in state.next_times.items():
            is_due = next_time.value <= time + machine.resolution
            state.is_pending[index].value = machine.select(is_due, 1.0, 0.0)
        if state.conditions:
            machine.run_if(state.scan_length.value.eq(0.0), lambda: self._start_conditions(time))
            machine.run_if(self._has_pending_event(), lambda: self._fire_cascade(time))
        else:
            self._fire_pending_events(time)
        self._update_next_stop(time)

    def _get_call_time(self, time: Any) -> Any:
        return time.clamp_min(self.state.crossed_time.value)

    def _has_pending_event(self) -> Any:
        return compute_any(cell.value > 0.0 for cell in self.state.is_pending)

    def _start_conditions(self, time: Any) -> None:
        levels = self.locator.evaluate_levels(time, interpolate=False)
        self.locator.check_levels(levels)
        self.locator.store_levels(levels)
        self.state.scan_length.value = _INITIAL_SCAN_LENGTH * self.machine.resolution
        for condition in self.locator.conditions:
            condition.last_time.value = time

    def _fire_cascade(self, time: Any) -> None:
        machine = self.machine
        select = machine.select
        state = self.state
        has_fired = {index: machine.declare_variable(0.0) for index in state.conditions}

        def fire_once() -> None:
            for index, cell in has_fired.items():
                cell.value += state.is_pending[index].value
            self._fire_pending_events(time)
            levels = self.locator.evaluate_levels(self._get_call_time(time), interpolate=False)
            triggers = self.locator.find_triggers(levels)
            for index, level, is_triggered in zip(has_fired, levels, triggers, strict=True):
                is_new = is_triggered & has_fired[index].value.eq(0.0)
                state.is_pending[index].value = select(is_new, 1.0, 0.0)
                state.conditions[index].level.value = level

        machine.run_while(self._has_pending_event, fire_once)
        # Another event's firing ends a dead band, so that two opposite events can chatter.
        for index, condition in state.conditions.items():
            is_fired = has_fired[index].value > 0.0
            has_returned = condition.side.value * condition.level.value > 0.0
            needs_band = is_fired & ~has_returned
            condition.dead_band.value = select(needs_band, condition.dead_band.value, 0.0)
            condition.peak.value = select(is_fired, 0.0, condition.peak.value)
        levels = [condition.level.value for condition in self.locator.conditions]
        self.locator.store_levels(levels)
        machine.run_if(state.failure.value.eq(0.0), lambda: self.locator.check_levels(levels))

    def _fire_pending_events(self, time: Any) -> None:
        for index, is_pending in enumerate(self.state.is_pending):
            can_fire = (is_pending.value > 0.0) & self.state.failure.value.eq(0.0)
            is_pending.value = 0.0
            self.machine.run_if(can_fire, partial(self._fire_event, index, time))

    def _fire_event(self, index: int, time: Any) -> None:
        machine = self.machine
        state = self.state
        event = state.events[index]
        if event.reset is not None:
            record_failure(
                machine,
                machine.apply_reset(index, self._get_call_time(time)),
                EventFailure.NON_FINITE_RESET,
                index,
            )
        if event.terminal:
            state.termination_time.value = time
        if event.condition is not None:
            machine.write_log(state.log_length.value, time, index)
            state.log_length.value += 1.0
            self._check_interval(index, time)
            return
        row = TableHeader.EVENTS + 2.0 * index
        after = time + machine.resolution
        if event.period is not None:
            next_time = self._compute_next_multiple(after, machine.read_table(row), 0.0)
        else:
            begin, end = machine.read_table(row), machine.read_table(row + 1.0)
            next_time = self._find_next_time(machine.read_table, begin, end, after)
        state.next_times[index].value = next_time

    def _check_interval(self, index: int, time: Any) -> None:
        """Fail if the event chatters, and predict whether its firings accumulate."""
        machine = self.machine
        condition = self.state.conditions[index]
        interval = time - condition.last_time.value
        ratio = interval / condition.last_interval.value
        ratio = machine.select(ratio < 1.0, ratio, 1.0)
        condition.max_peak.value = condition.max_peak.value.clamp_min(condition.peak.value)
        next_peak = condition.peak.value * ratio * ratio
        band = condition.dead_band.value
        is_collapsing = (
            (condition.has_rebounded.value > 0.0)
            & (next_peak < _COLLAPSED_PEAK_FRACTION * condition.max_peak.value)
            & (band.eq(0.0) | (next_peak < _MIN_RESOLVED_PEAK * band))
        )
        is_short = interval < _SHORT_INTERVAL * machine.resolution
        short_count = machine.select(is_short, condition.short_interval_count.value + 1.0, 0.0)
        has_failed = short_count > MAX_SHORT_INTERVALS
        record_failure(machine, has_failed, EventFailure.ACCUMULATION, index)
        condition.is_collapsing.value = machine.select(is_collapsing, 1.0, 0.0)
        condition.origin.value = condition.side.value
        condition.short_interval_count.value = short_count
        condition.last_time.value = time
        condition.last_interval.value = interval

    def _update_next_stop(self, time: Any) -> None:
        machine = self.machine
        state = self.state
        after = time + machine.resolution
        stop = machine.declare_variable(math.inf)
        for next_time in state.next_times.values():
            stop.value = stop.value.clamp_max(next_time.value)

        def find_periodic_stop(row: Any) -> Any:
            period, phase = machine.read_table(row), machine.read_table(row + 1.0)
            return self._compute_next_multiple(after, period, phase)

        def find_logged_stop(row: Any) -> Any:
            offset = machine.read_table(row)
            return self._find_next_time(
                lambda index: machine.read_log(index) + offset, 0.0, state.log_length.value, after
            )

        if any(event.period is not None for event in state.events):
            self._minimize_rows(stop, TableHeader.PHASES, 2.0, find_periodic_stop)
        if state.conditions:
            self._minimize_rows(stop, TableHeader.OFFSETS, 1.0, find_logged_stop)
        is_running = state.termination_time.value.eq(math.inf)
        state.next_stop.value = machine.select(is_running, stop.value, math.inf)

    def _minimize_rows(
        self, minimum: Cell, section: TableHeader, stride: float, compute: Callable[[Any], Any]
    ) -> None:
        """Lower `minimum` to the result of `compute` for each row of a section of the table."""
        machine = self.machine
        row = machine.declare_variable(machine.read_table(float(section)))
        end = machine.read_table(section + 1.0)

        def visit_row() -> None:
            minimum.value = minimum.value.clamp_max(compute(row.value))
            row.value += stride

        machine.run_while(lambda: row.value < end, visit_row)

    def _compute_next_multiple(self, after: Any, period: Any, phase: Any) -> Any:
        """Return the first time start + phase + k·period that is later than `after`."""
        origin = self.machine.start_time + phase
        return origin + (self.machine.floor((after - origin) / period) + 1.0) * period

    def _find_next_time(self, read: Callable[[Any], Any], begin: Any, end: Any, after: Any) -> Any:
        """Return the first of the ascending times later than `after`, or infinity."""
        machine = self.machine
        low, high, result = map(machine.declare_variable, (begin, end, math.inf))

        def bisect_range() -> None:
            middle = machine.floor(0.5 * (low.value + high.value))
            time = read(middle)
            is_later = time > after
            low.value = machine.select(is_later, low.value, middle + 1.0)
            high.value = machine.select(is_later, middle, high.value)
            result.value = machine.select(is_later, time, result.value)

        machine.run_while(lambda: low.value < high.value, bisect_range)
        return result.value
