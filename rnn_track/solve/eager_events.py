"""Events on the torchdiffeq engine: an `EventMachine` that executes each operation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.solve.dense import DenseSegment
from rnn_track.solve.equation import Equation
from rnn_track.solve.event_firing import EventDispatcher
from rnn_track.solve.event_record import EventRecord
from rnn_track.solve.event_schedule import EventSchedule
from rnn_track.solve.event_state import Cell, TensorCell
from rnn_track.solve.state import Vector, flatten_parts

type StateReader = Callable[[Tensor, list[Tensor], int, Tensor, Tensor | None], Tensor]
"""A `PastReader` with the leading arguments t and x."""


def _make_scalar(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")


class EagerEvents(EventRecord):
    """The events of one run. `read_past` reads its solution."""

    def __init__(self, equation: Equation, schedule: EventSchedule, read_past: StateReader) -> None:
        super().__init__(equation, schedule)
        self._read_past = read_past
        self._cells = schedule.initial_cells.copy()
        self._size = len(self._cells) // 2
        self.start_time = _make_scalar(equation.start)
        self.resolution = _make_scalar(equation.resolution)
        self._dispatcher = EventDispatcher(self)
        self.reset_record()

    def get_cells(self) -> Vector:
        return self._cells

    def get_log_buffer(self) -> Vector:
        return self._log

    def allocate_log_buffer(self, capacity: int) -> None:
        self._log = np.empty((capacity, 2))

    def is_due(self, time: float) -> bool:
        return bool(self._dispatcher.is_due(time))

    def merge_stop(self, stop: float) -> float:
        return float(self._dispatcher.merge_stop(stop))

    def locate_event(
        self, segment: DenseSegment, end: float, ends_at_stop: bool
    ) -> tuple[float, Tensor] | None:
        """Return the time and state of the first event in the step `segment`, if it has one."""
        self._cells[self._size :] = self._cells[: self._size]
        if not self.state.conditions:
            return None
        self._segment = segment
        times = _make_scalar(segment.start), _make_scalar(end)
        is_found, time, state_time = self._dispatcher.locator.locate_event(*times, ends_at_stop)
        self._raise_failure(end)
        if not is_found:
            return None
        self.state.next_stop.value = time
        return float(time), segment.interpolate_state(float(state_time))

    def can_undo_step(self) -> bool:
        """Return False once the events at the last step's end have fired."""
        return not np.isnan(self._cells[self._size])

    def undo_step(self) -> None:
        self._cells[: self._size] = self._cells[self._size :]

    def fire_events(self, time: float, state: Tensor) -> Tensor:
        """Return the flattened state after the events at `time`."""
        self._cells[self._size :] = np.nan
        self._current = state
        if len(self.get_log()) + len(self.state.events) > len(self._log):
            self.set_log(self.get_log())
        self._dispatcher.fire_events(_make_scalar(time))
        self._raise_failure(time)
        return self._current

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return _make_scalar(if_true if condition else if_false)

    def floor(self, value: Any) -> Any:
        return value.floor()

    def declare_variable(self, initial: Any) -> Cell:
        return TensorCell(_make_scalar(initial).clone())

    def run_if(self, condition: Any, body: Callable[[], object]) -> None:
        if condition:
            body()

    def run_while(self, condition: Callable[[], Any], body: Callable[[], object]) -> None:
        while condition():
            body()

    def read_table(self, index: Any) -> Any:
        return _make_scalar(self.schedule.table[int(index)])

    def read_log(self, index: Any) -> Any:
        return _make_scalar(self._log[int(index), 0])

    def write_log(self, index: Any, time: Any, event_index: int) -> None:
        self._log[int(index)] = float(time), event_index

    @torch.no_grad()
    def evaluate_conditions(self, time: Any, *, interpolate: bool) -> list[Any]:
        state = self._segment.interpolate_state(float(time)) if interpolate else self._current
        levels = self.equation.evaluate_conditions(*self._make_arguments(float(time), state))
        return [level.detach().cpu() for level in levels]

    def apply_reset(self, event_index: int, time: Any) -> Any:
        arguments = self._make_arguments(float(time), self._current)
        self._current = flatten_parts(self.equation.evaluate_reset(event_index, *arguments))
        return not self._current.isfinite().all()

    def _make_arguments(self, time: float, state: Tensor) -> tuple[Tensor, list[Tensor], Any]:
        t = self.equation.make_time_tensor(time)
        x = self.equation.layout.unflatten_parts(state)
        return t, x, partial(self._read_past, t, x)

    def _raise_failure(self, time: float) -> None:
        if self.state.failure.value and (error := self.find_error(time)):
            raise error
