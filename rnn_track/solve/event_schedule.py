"""The times at which scheduled events fire, and the delays after which any event's jump returns.

A reset at s makes the field jump at s + τ, for each constant lag τ that reads a part which the
reset changes. Each further lag makes that breakpoint one derivative smoother, unless it is the
lag of `past.derivative`. These offsets from s are the same for every firing.
"""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rnn_track.solve.equation import Equation
from rnn_track.solve.event_state import EventState
from rnn_track.solve.events import Event
from rnn_track.solve.settings import FLOAT32_ROUNDOFF
from rnn_track.solve.state import Vector

MAX_INDIRECT_OFFSETS = 64  # later generations are left to the error control
MAX_NEUTRAL_OFFSETS = 1024
# With at most this many fixed steps per period, the jumps are as small as one step's increment.
MAX_STEPS_PER_SAMPLE = 8


class TableHeader(IntEnum):
    """The first entries of `EventSchedule.table`. A section ends where the next one begins."""

    PHASES = 0  # the index of the rows (period, phase) of the periodic events' breakpoints
    OFFSETS = 1  # the index of the offsets of the events with a condition
    END = 2
    EVENTS = 3  # from here, two entries per event: its period, or the index range of its times


class EventStructure(NamedTuple):
    """How the state's parts depend on each other.

    Attributes:
        lookup_parts: The part that each constant lag of the field or of a condition reads.
        changed_parts: For each event, the parts that its reset may change.
        held_parts: The parts whose rate is known to be zero.
    """

    lookup_parts: NDArray[np.int64]
    changed_parts: Sequence[Collection[int]]
    held_parts: Collection[int] = ()


class EventSchedule:
    """The constants of a run's events.

    Attributes:
        table: A `TableHeader`, followed by its sections.
        max_offset: The longest time for which a log entry causes breakpoints.
        initial_cells: The variables of `EventState` at the start time, twice. The second copy
            holds those from before the last step, for undoing it.
    """

    def __init__(self, equation: Equation, lags: Vector, structure: EventStructure) -> None:
        events = equation.settings.events
        resolution = equation.resolution
        cells = torch.zeros(EventState.count_cells(events), dtype=torch.float64, device="cpu")
        state = EventState.from_tensor(events, cells)
        state.next_stop.value = state.crossed_time.value = equation.start
        state.termination_time.value = math.inf
        header = np.zeros(TableHeader.EVENTS + 2 * len(events))
        rows = header[TableHeader.EVENTS :].reshape(-1, 2)
        times = np.empty(0)
        phases = [np.empty((0, 2))]
        offsets = [np.empty(0)]
        for index, event in enumerate(events):
            if event.times is not None:  # `Breakpoints` propagates these, as it does `jumps`
                own_times = np.array(event.times)
                own_times = own_times[own_times >= equation.start - resolution]
                rows[index] = len(header) + len(times) + np.array([0, len(own_times)])
                times = np.append(times, own_times)
                state.next_times[index].value = own_times.min(initial=math.inf)
                continue
            own_offsets = _compute_offsets(equation, index, lags, structure)
            if event.period is None:
                offsets.append(own_offsets)
                continue
            rows[index, 0] = event.period
            state.next_times[index].value = equation.start
            remainders = _merge_offsets(own_offsets % event.period, event.period, resolution)
            phases.append(np.stack([np.full_like(remainders, event.period), remainders], 1))
        all_offsets = _merge_offsets(np.concatenate(offsets), math.inf, resolution)
        sections = [header, times, np.concatenate(phases).ravel(), all_offsets]
        header[: TableHeader.EVENTS] = np.cumsum([len(section) for section in sections])[1:]
        self.table = np.concatenate(sections)
        self.max_offset = all_offsets.max(initial=0.0) + 2 * resolution
        self.initial_cells = np.tile(cells.numpy(), 2)


def snap_output_times(
    times: Vector, start: float, events: Sequence[Event], are_float32: bool
) -> Vector:
    """Move each output time onto a scheduled event that differs from it only by float32 rounding.

    Otherwise torch.tensor(0.7), which is below 0.7, would return the state before the reset.
    """
    events = [
        event
        for event in events
        if event.condition is None and (are_float32 or event.has_float32_times)
    ]
    if not events:
        return times
    tolerance = 4 * FLOAT32_ROUNDOFF * np.abs(times[[0, -1]]).max()
    gaps = np.minimum(np.diff(times, prepend=-math.inf), np.diff(times, append=math.inf))
    snapped = times
    for event in events:
        if event.period is not None:
            if event.period < 4 * tolerance:
                continue
            nearest = start + np.ceil((times - start - tolerance) / event.period) * event.period
        else:
            candidates = np.append(event.times, math.inf)
            nearest = candidates[candidates.searchsorted(times - tolerance)]
        is_close = np.abs(nearest - times) <= np.minimum(tolerance, gaps / 4)
        snapped = np.where(is_close, nearest, snapped)
    return snapped


def is_frequent_reset(event: Event, step_size: float) -> bool:
    """Return whether `event` resets the state at least every `MAX_STEPS_PER_SAMPLE` fixed steps."""
    period = event.period or math.inf
    return event.reset is not None and period <= MAX_STEPS_PER_SAMPLE * step_size


def _compute_offsets(
    equation: Equation, event_index: int, lags: Vector, structure: EventStructure
) -> Vector:
    """Return the times after a firing at which steps must end."""
    settings = equation.settings
    event = settings.events[event_index]
    changed_parts = list(structure.changed_parts[event_index])
    part_count = len(equation.layout.names)
    parts = structure.lookup_parts % part_count
    offsets = np.unique(lags[np.isin(parts, changed_parts)])
    if not changed_parts or is_frequent_reset(event, settings.step_size) or settings.is_sampled:
        return offsets
    is_moving = ~np.isin(parts, list(structure.held_parts))
    is_neutral = structure.lookup_parts >= part_count
    value_lags = np.unique(lags[is_moving & ~is_neutral])
    neutral_lags = np.unique(lags[is_moving & is_neutral])
    duration = equation.end - equation.start
    merge = partial(_merge_offsets, limit=math.inf, resolution=equation.resolution)
    capacity = MAX_NEUTRAL_OFFSETS if len(neutral_lags) else MAX_INDIRECT_OFFSETS
    generation = np.append(offsets, 0.0)
    generations = [offsets]
    for _ in range(settings.tableau.order - 1):
        for lag in neutral_lags[::-1]:
            count = min(duration // lag, capacity // len(generation))
            multiples = lag * np.arange(count + 1)
            generation = np.append(merge(np.add.outer(generation, multiples)), generation.min())
        generations.append(generation)
        if len(generation) * len(value_lags) > 100 * capacity:
            break
        generation = merge(np.add.outer(generation, value_lags))
        if (
            not len(generation)
            or len(merge(np.concatenate([*generations, generation]))) > len(offsets) + capacity
        ):
            break
        generations.append(generation)
    return merge(np.concatenate(generations))


def _merge_offsets(offsets: Vector, limit: float, resolution: float) -> Vector:
    """Return the sorted, distinct offsets that lie between 0 and `limit`, up to rounding."""
    tolerance = resolution / 4
    offsets = np.sort(offsets[(offsets > tolerance) & (offsets < limit - tolerance)])
    return offsets[np.diff(offsets, prepend=-math.inf) > tolerance]
