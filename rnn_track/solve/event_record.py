"""The Python view of a run's events, which both engines share: log, snapshot and errors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import DivergenceError
from rnn_track.solve.equation import Equation
from rnn_track.solve.event_location import MAX_SCAN_INTERVALS
from rnn_track.solve.event_schedule import EventSchedule
from rnn_track.solve.event_state import EventFailure, EventState
from rnn_track.solve.state import Vector

_FAILURE_MESSAGES = {
    EventFailure.ACCUMULATION: (
        "The firings of {event} accumulate at t={time:.12g}: it chatters, or its condition "
        "rebounds ever less (Zeno behaviour). Add hysteresis or a dwell time, let the reset bring "
        "the state to rest, or end the run earlier with a terminal event."
    ),
    EventFailure.NON_FINITE_RESET: (
        "The reset of {event} returned a non-finite state at t={time:.6g}. Check for an overflow, "
        "a division by zero, or a root or logarithm of a negative number."
    ),
    EventFailure.UNDEFINED_CONDITION: (
        "The condition of {event} is NaN near t={time:.6g}. Check for a division by zero, or a "
        "root or logarithm of a negative number."
    ),
    EventFailure.UNRESOLVED_CONDITION: (
        f"The condition of {{event}} needs more than {MAX_SCAN_INTERVALS:,} samples in one step "
        "near t={time:.6g}. It oscillates too fast for the step size, or is only rounding noise."
    ),
}


class EventRecord(ABC):
    """Reads and writes the variables and the log of a run's events."""

    def __init__(self, equation: Equation, schedule: EventSchedule) -> None:
        self.equation = equation
        self.schedule = schedule
        self._reported_length = 0

    @abstractmethod
    def get_cells(self) -> Vector:
        """Return a view of the variables of `EventState`."""

    @abstractmethod
    def get_log_buffer(self) -> Vector:
        """Return a view of the log's memory, shape (capacity, 2)."""

    @abstractmethod
    def allocate_log_buffer(self, capacity: int) -> None:
        """Replace the log's memory."""

    @cached_property
    def state(self) -> EventState:
        """A view of the variables by name."""
        cells = torch.from_numpy(self.get_cells())
        return EventState.from_tensor(self.equation.settings.events, cells)

    def get_log(self) -> Vector:
        return self.get_log_buffer()[: int(self.state.log_length.value)]

    def set_log(self, entries: Vector) -> None:
        """Replace the log by `entries`, with space for as many again."""
        entries = entries.copy()
        self.allocate_log_buffer(2 * (len(entries) + len(self.equation.settings.events)) + 32)
        self.get_log_buffer()[: len(entries)] = entries
        self.state.log_length.value = len(entries)

    def reset_record(self) -> None:
        """Return to the start time."""
        self.get_cells()[:] = self.schedule.initial_cells
        self.set_log(np.empty((0, 2)))
        self._reported_length = 0

    def start_report(self, time: float) -> None:
        """Forget the firings that cause no breakpoint after `time`, and report only later ones."""
        entries = self._get_live_entries(time)
        self.set_log(entries)
        self._reported_length = len(entries)

    def get_firing_times(self) -> dict[int, Tensor]:
        """Return the times since `start_report` of each event with a condition, by index."""
        times, indices = self.get_log()[self._reported_length :].T
        return {index: torch.from_numpy(times[indices == index]) for index in self.state.conditions}

    def get_termination_time(self) -> float | None:
        time = float(self.state.termination_time.value)
        return time if time < math.inf else None

    def get_snapshot(self, time: float) -> dict[str, Any]:
        return {"cells": self.get_cells().copy(), "log": self._get_live_entries(time)}

    def restore_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        self.get_cells()[:] = snapshot["cells"]
        self.set_log(snapshot["log"])
        self._reported_length = len(snapshot["log"])

    def find_error(self, time: float) -> DivergenceError | None:
        """Return the error for the recorded failure, if there is one."""
        state = self.state
        if not (failure := EventFailure(int(state.failure.value))):
            return None
        index = int(state.failed_event.value)
        name = f"events[{index}]"
        if failure is EventFailure.ACCUMULATION:
            time = float(state.conditions[index].last_time.value)
        error = DivergenceError(_FAILURE_MESSAGES[failure].format(event=name, time=time))
        error.time = time
        return error

    def _get_live_entries(self, time: float) -> Vector:
        entries = self.get_log()
        return entries[entries[:, 0] + self.schedule.max_offset >= time]
