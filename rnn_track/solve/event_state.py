"""The variables of a run's events, and the operations through which their logic runs.

`event_location` and `event_firing` are written against `EventMachine`. The native engine implements
it by emitting code, and the torchdiffeq engine by executing each operation on scalar tensors. All
variables are float64, including flags and indices.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rnn_track.solve.events import Event


class Cell(Protocol):
    """A mutable scalar."""

    value: Any


class TensorCell:
    """A `Cell` that stores its value in the scalar tensor `storage`."""

    def __init__(self, storage: Tensor) -> None:
        self._storage = storage

    @property
    def value(self) -> Any:
        return self._storage.clone()

    @value.setter
    def value(self, value: Any) -> None:
        self._storage.copy_(torch.as_tensor(value, dtype=torch.float64))


class EventFailure(IntEnum):
    """The reason that an event ended the run with an error."""

    NONE = 0
    ACCUMULATION = 1
    NON_FINITE_RESET = 2
    UNDEFINED_CONDITION = 3
    UNRESOLVED_CONDITION = 4


class ConditionState(NamedTuple):
    """The variables of an event with a condition g."""

    level: Cell  # g at the current time
    side: Cell  # the sign of g, or 0 until g leaves the dead band
    dead_band: Cell  # the rounding error of g at its last zero
    peak: Cell  # the largest |g| since the last firing
    last_time: Cell  # of a firing, or the start time
    last_interval: Cell  # between firings
    short_interval_count: Cell
    max_peak: Cell
    origin: Cell  # the side from which g last reached zero, until it leaves the dead band
    has_rebounded: Cell  # whether g has ever left the dead band on that side, as a ball does
    is_collapsing: Cell  # whether the next rebound may be too small to resolve


class EventState:
    """The variables of `events`. `get_cell` returns the cell at an offset in one block.

    Attributes:
        next_stop: The next time at which an event fires, or a lag delivers an earlier one's jump.
        crossed_time: The time of the last crossing's state, which its functions are called with.
        scan_length: The interval over which the conditions are nearly linear. It is 0 at the start.
        log_length: The number of entries (time, event index) in the log of condition events.
        is_pending: For each event, whether it fires at `next_stop`.
        next_times: For each event without a condition, by index, the time of its next firing.
        conditions: For each event with a condition, by index, its variables.
        size: The number of cells.
    """

    def __init__(self, events: Sequence[Event], get_cell: Callable[[int], Cell]) -> None:
        offsets = count()

        def allocate_cell() -> Cell:
            return get_cell(next(offsets))

        self.events = events
        self.next_stop = allocate_cell()
        self.termination_time = allocate_cell()
        self.crossed_time = allocate_cell()
        self.scan_length = allocate_cell()
        self.log_length = allocate_cell()
        self.failure = allocate_cell()
        self.failed_event = allocate_cell()
        self.is_pending = [allocate_cell() for _ in events]
        self.next_times = {
            index: allocate_cell() for index, event in enumerate(events) if event.condition is None
        }
        self.conditions = {
            index: ConditionState(*(allocate_cell() for _ in ConditionState._fields))
            for index in range(len(events))
            if index not in self.next_times
        }
        self.size = next(offsets)

    @staticmethod
    def from_tensor(events: Sequence[Event], block: Tensor) -> EventState:
        """Return a view of the variables in `block`, shape (size,)."""
        return EventState(events, lambda offset: TensorCell(block[offset]))

    @staticmethod
    def count_cells(events: Sequence[Event]) -> int:
        unused = TensorCell(torch.empty(()))
        return EventState(events, lambda offset: unused).size


class EventMachine(Protocol):
    """The control flow, memory and user functions that the logic of events needs."""

    @property
    def state(self) -> EventState: ...

    @property
    def start_time(self) -> Any: ...

    @property
    def resolution(self) -> Any: ...

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any: ...

    def floor(self, value: Any) -> Any: ...

    def declare_variable(self, initial: Any) -> Cell: ...

    def run_if(self, condition: Any, body: Callable[[], object]) -> None: ...

    def run_while(self, condition: Callable[[], Any], body: Callable[[], object]) -> None: ...

    def read_table(self, index: Any) -> Any:
        """Return an entry of `EventSchedule.table`."""

    def read_log(self, index: Any) -> Any:
        """Return the time of a log entry."""

    def write_log(self, index: Any, time: Any, event_index: int) -> None: ...

    def evaluate_conditions(self, time: Any, *, interpolate: bool) -> list[Any]:
        """Return each condition, on the last step's interpolant or at the current state."""

    def apply_reset(self, event_index: int, time: Any) -> Any:
        """Reset the current state, and return whether the result is not finite."""


def record_failure(
    machine: EventMachine, has_failed: Any, failure: EventFailure, event_index: int
) -> None:
    """Record `failure` if `has_failed` holds."""

    def store_failure() -> None:
        machine.state.failure.value = float(failure)
        machine.state.failed_event.value = float(event_index)

    machine.run_if(has_failed, store_failure)
