"""`Event`: a reset of the state at given times, periodically, or when a condition crosses zero."""

import reprlib
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import ArgumentError
from rnn_track.solve.arguments import check_callable, check_float_option, convert_times, is_float32
from rnn_track.solve.past import Past
from rnn_track.solve.state import State, convert_to_tensor

MAX_EVENTS = 256  # each has its own generated code


@dataclass(frozen=True, eq=False)
class Event:
    """x(t) ← reset(t, x, past), at the times that `times`, `period` or `condition` selects.

    An output at an event's time is the state after the reset. Simultaneous events fire once each,
    in the order in which they are listed.

    Args:
        reset: A function of (t, x, past) that returns the new state, or None to keep the state.
            For a dict state, it may return only the parts that change.
        times: The times at which the event fires. Those outside the run are ignored.
        period: The event fires at t[0], and then once per period.
        condition: A scalar function of (t, x, past). The event fires when it crosses zero.
        direction: 1 for upward crossings only, -1 for downward ones, or 0 for both.
        terminal: Whether the run ends at the event. Later outputs repeat the one at that time.
    """

    reset: Callable[[Tensor, State, Past], State] | None
    _: KW_ONLY
    times: Any = None
    period: float | None = None
    condition: Callable[[Tensor, State, Past], Any] | None = None
    direction: int = 0
    terminal: bool = False
    has_float32_times: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        triggers = [
            name for name in ("times", "period", "condition") if getattr(self, name) is not None
        ]
        if len(triggers) != 1:
            raise ArgumentError(
                "Event",
                "needs exactly one of times, period and condition, "
                f"got {' and '.join(triggers) or 'none'}",
            )
        for name in ("reset", "condition"):
            if getattr(self, name) is not None:
                check_callable(name, getattr(self, name), "t", "x", "past")
        object.__setattr__(
            self, "has_float32_times", is_float32(self.times) or is_float32(self.period)
        )
        if self.times is not None:
            times = np.unique(convert_times("times", self.times))
            object.__setattr__(self, "times", tuple(times.tolist()))
        if self.period is not None:
            if torch.is_tensor(self.period) and self.period.requires_grad:
                raise ArgumentError("period", "must not require a gradient: detach it")
            period = check_float_option("period", self.period, exclusive_minimum=0)
            object.__setattr__(self, "period", period)
        if isinstance(self.direction, bool) or self.direction not in (-1, 0, 1):
            raise ArgumentError(
                "direction", f"must be -1, 0 or 1, got {reprlib.repr(self.direction)}"
            )
        if self.direction and self.condition is None:
            raise ArgumentError("direction", "applies only to an event with a condition")
        if not isinstance(self.terminal, bool):
            raise ArgumentError(
                "terminal", f"must be True or False, got {reprlib.repr(self.terminal)}"
            )
        if self.terminal and self.period is not None:
            raise ArgumentError("terminal", "would end a periodic event's run at its start time")


def check_level(event_index: int, level: Any) -> Tensor:
    """Return the result of an event's condition as a float64 scalar."""
    argument = f"the result of events[{event_index}].condition"
    tensor = convert_to_tensor(level, argument)
    if tensor.dtype == torch.bool:
        raise ArgumentError(
            argument, "must be a number that crosses zero, got a Boolean: return a - b, not a > b"
        )
    if tensor.numel() != 1:
        raise ArgumentError(
            argument,
            f"must be a scalar, got shape {tuple(tensor.shape)}: "
            "use one Event per entry, or their .max() with a reset that masks the entries",
        )
    return tensor.double().reshape(())


def describe_event(event: Event) -> str:
    """Return the trigger of `event` as text, for comparing it with that of a saved run."""
    trigger = f"period={event.period!r}" if event.period else f"direction={event.direction}"
    if event.times is not None:
        trigger = f"{len(event.times)} times, CRC {zlib.crc32(repr(event.times).encode()):08x}"
    return f"{trigger}, terminal" if event.terminal else trigger


def check_events(events: Any) -> tuple[Event, ...]:
    """Return the solver's option `events` as a tuple. It may be a single `Event`."""
    events = [events] if isinstance(events, Event) else events
    if not isinstance(events, list | tuple) or not all(isinstance(e, Event) for e in events):
        raise ArgumentError("events", f"must be a list of Event, got {reprlib.repr(events)}")
    if len(events) > MAX_EVENTS:
        raise ArgumentError("events", f"has {len(events):,} entries, above the limit {MAX_EVENTS}")
    return tuple(events)


def get_own_events(system: object) -> list[Event]:
    """Return the entries of the attribute `events` of `system` that are an `Event`."""
    events = getattr(system, "events", ())
    entries = events if isinstance(events, list | tuple) else [events]
    return [entry for entry in entries if isinstance(entry, Event)]


def select_events(func: object, events: Any) -> tuple[Event, ...]:
    """Return the option `events`, or else those of `func`. The option must not drop the latter."""
    events = check_events(events)
    own_events = get_own_events(func)
    if events and Counter(map(describe_event, own_events)) - Counter(map(describe_event, events)):
        raise ArgumentError("events", "would replace those of func: pass [*func.events, ...]")
    return events or tuple(own_events)
