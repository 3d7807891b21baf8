"""An equation with the same solution as the user's, whose gradient includes the events' times.

An adjoint treats the times of steps and resets as constants. If a condition g crosses zero at s, a
perturbation moves s by δs = −δg/ġ. The reset R is therefore replaced by

    R(t + δs, x + f⁻·δs, past + ṗast·δs) − f⁺·δs,

where δs has the value 0, and f⁻ and f⁺ are the detached slopes before and after it. A lag τ
delivers the jump to the field at s + τ, where one more event adds (f⁻ − f⁺)·(δs + δτ). It finds
those times, and δs, in the past of an additional held part of the state.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_track.errors import UnsupportedError
from rnn_track.solve.equation import Equation, VectorField
from rnn_track.solve.evaluation import EquationEvaluation, evaluate_equation, make_probe_point
from rnn_track.solve.events import Event, check_level
from rnn_track.solve.gradients.crossings import compute_time_unit
from rnn_track.solve.jump_sensitivity import has_independent_equal_lags
from rnn_track.solve.past import Past, PastReader, make_past
from rnn_track.solve.state import State, flatten_parts
from rnn_track.solve.tolerance import compute_probe_direction

_LEDGER = "event ledger"  # the name of the additional part
_DIFFERENCE_STEP = 4  # in time units
_MAX_RELATIVE_STEP = 1e-6  # of the shortest lag, or of the time since the start
_MIN_DIFFERENCE_STEP = 100  # in multiples of the time resolution
_MIN_KINK = 0.01  # a second difference, relative to the first
_ARRIVAL_WINDOW = 4  # in multiples of the time resolution, on each side


class _Ledger(NamedTuple):
    """The entries of the additional part."""

    jump_count: Tensor  # of the resets that a lag reads
    arrival_count: Tensor  # the sum of the delayed jump counts so far
    shift: Tensor  # δs of the last event
    time: Tensor  # of the last event, minus the start time, plus 1 duration
    is_moving: Tensor  # whether that event crossed zero by itself
    is_terminated: Tensor
    is_ambiguous: Tensor  # whether an event's time had no unique derivative


def make_event_time_equation(equation: Equation, engine: str) -> Equation | None:
    """Return the replacement for `equation`, or None if no event and no arrival can move.

    Raises:
        UnsupportedError: If the times move in a way for which there is no term.
    """
    events = equation.settings.events
    initial = evaluate_equation(equation, equation.start, equation.initial_state)
    changed_parts = {part for parts in initial.changed_parts for part in parts}
    part_count = len(equation.layout.names)
    reads_jump = torch.tensor(
        [part % part_count in changed_parts for part in initial.field_parts], dtype=torch.bool
    )
    has_conditions = any(event.condition is not None for event in events)
    has_variable_lag = _has_variable_lag(equation, initial, reads_jump)
    has_moving_lag = bool(initial.lag_requires_grad.cpu()[reads_jump].any())
    if has_variable_lag:  # it may depend on a state that has no gradient yet
        state = [part.detach().requires_grad_() for part in equation.initial_state]
        lag_requires_grad = evaluate_equation(equation, equation.start, state).lag_requires_grad
        has_moving_lag = bool(lag_requires_grad.cpu()[reads_jump].any())
    if not has_conditions and not has_moving_lag:
        return None
    for is_unsupported, feature in (
        (has_variable_lag, "a variable lag that reads a reset part"),
        (equation.is_neutral, "past.derivative"),
        # A stiff field amplifies the error of an interpolated state in f⁻ and f⁺.
        (equation.settings.tableau.is_implicit, 'method="radau"'),
        (equation.diffusion is not None, "a diffusion method"),
        (has_independent_equal_lags(initial.field_lags[reads_jump]), "equal, independent lags"),
    ):
        if is_unsupported:
            raise UnsupportedError(
                f"the time of an event, or a lag that delivers its jump, has none with {feature}"
            )
    return _EventTimeSystem(equation, initial, changed_parts).make_equation(engine)


def has_ambiguous_times(state: State) -> bool:
    """Return whether the final `state` of the replacement equation rules out its gradient."""
    return bool(_Ledger(*state[_LEDGER]).is_ambiguous)


def _has_variable_lag(equation: Equation, initial: EquationEvaluation, selection: Tensor) -> bool:
    try:
        lags = evaluate_equation(equation, *make_probe_point(equation, 0.37)).field_lags
    except Exception:  # the field may be undefined at the probe point
        return bool(selection.any())
    return lags.shape != selection.shape or not lags[selection].equal(initial.field_lags[selection])


class _Point(NamedTuple):
    """The arguments of a user's function."""

    t: Tensor
    x: list[Tensor]
    reader: PastReader


class _EventTimeSystem:
    """The functions of the state {name: part, …, `_LEDGER`: ledger}."""

    def __init__(
        self, equation: Equation, initial: EquationEvaluation, changed_parts: Collection[int]
    ) -> None:
        self.func = equation.func
        self.observer = equation.observer
        self.events = equation.settings.events
        self.layout = equation.layout
        self.names = [name or "x" for name in self.layout.names]
        self._equation = equation
        # Tensors, so that another interval needs no compilation.
        lags = torch.cat([initial.field_lags, initial.output_lags]).detach().cpu().numpy()
        shortest_lag = lags[lags > equation.resolution].min(initial=math.inf)
        step = min(
            _DIFFERENCE_STEP * compute_time_unit(equation), _MAX_RELATIVE_STEP * shortest_lag
        )
        self.min_step = equation.make_time_tensor(_MIN_DIFFERENCE_STEP * equation.resolution)
        self.step = equation.make_time_tensor(step).clamp(min=self.min_step)
        self.start = equation.make_time_tensor(equation.start)
        self.has_lookups = bool(len(lags))
        self.window = equation.make_time_tensor(_ARRIVAL_WINDOW * equation.resolution)
        self.origin = equation.make_time_tensor(2 * equation.start - equation.end)
        read_parts = {*initial.field_parts.tolist(), *initial.output_parts.tolist()}
        self.jumping_parts = read_parts & set(changed_parts)
        self.changed_parts = initial.changed_parts

    def __call__(self, t: Tensor, state: State, past: Past) -> State:
        rates = self._evaluate_field(self._split_arguments(t, state, past))
        return self._join_state(rates, torch.zeros_like(state[_LEDGER]))

    def make_equation(self, engine: str) -> Equation:
        equation = self._equation
        del self._equation  # the search for side effects would find its changing attributes
        settings = equation.settings
        events = [self._wrap_event(index) for index in range(len(self.events))]
        if self.jumping_parts:
            events.insert(
                0, Event(self._apply_arrival, condition=self._count_arrivals, direction=1)
            )
        atol = settings.atol
        if not isinstance(atol, dict):
            atol = dict.fromkeys(self.names, atol)
        max_delay = settings.max_delay + 4 * float(self.step)
        settings = replace(
            settings,
            events=tuple(events),
            atol={**atol, _LEDGER: 1.0},
            max_delay=max_delay,
            engine=engine,
        )
        ledger = equation.make_time_tensor(0.0).new_zeros(len(_Ledger._fields))
        history: Any = self._join_state(equation.history_end_state, ledger)
        if equation.history_function is not None:
            history = partial(self._evaluate_history, equation.history_function, ledger)
        x0 = None if equation.x0 is None else self._join_state(equation.initial_state, ledger)
        result = Equation(
            self, self._evaluate_observer, history, x0, equation.start, equation.end, settings
        )
        result.output_layout = equation.output_layout
        result.output_dtypes = equation.output_dtypes
        return result

    def _evaluate_history(self, history: Callable[..., State], ledger: Tensor, t: Tensor) -> State:
        parts = self.layout.split_state(history(t), "history", broadcast=True)
        return self._join_state(parts, ledger)

    def _evaluate_observer(self, t: Tensor, state: State, past: Past) -> State:
        """After a terminal event, the outputs move with its time."""
        point = self._split_arguments(t, state, past)
        if any(event.terminal for event in self.events):
            ledger = _Ledger(*state[_LEDGER])
            point = self._shift_point(point, ledger.is_terminated * ledger.shift)
        return self._call_function(self.observer or (lambda t, x, past: x), point)

    def _wrap_event(self, index: int) -> Event:
        event = self.events[index]

        def evaluate_condition(t: Tensor, state: State, past: Past) -> Tensor:
            return self._evaluate_level(index, self._split_arguments(t, state, past))

        condition = None if event.condition is None else evaluate_condition
        return replace(event, reset=partial(self._apply_reset, index), condition=condition)

    def _apply_reset(self, index: int, t: Tensor, state: State, past: Past) -> State:
        event = self.events[index]
        point = self._split_arguments(t, state, past)
        ledger = _Ledger(*state[_LEDGER])
        is_simultaneous = ledger.time == t - self.origin
        shift = ledger.is_terminated * ledger.shift
        is_moving = is_ambiguous = torch.zeros_like(is_simultaneous)
        is_running = 1 - ledger.is_terminated
        if event.condition is not None:
            slopes = self._evaluate_slopes(point, -1)
            shift, is_moving = self._compute_shift(index, point, slopes)
            # A condition that another event moves across zero fires at that event's time.
            shift = torch.where(is_moving & (is_running > 0), shift, ledger.shift)
            has_kink = self._has_kink(index, point, slopes)
            is_ambiguous = torch.where(is_moving, has_kink, ~is_simultaneous)
            point = self._shift_point(point, shift)
            point = point._replace(x=_add_scaled(point.x, slopes, is_running * shift))
        if self.jumping_parts:  # the past keeps only one shift per time
            was_moving = (ledger.is_moving > 0) & (event.condition is None)
            is_ambiguous = is_ambiguous | (is_simultaneous & (is_moving | was_moving))
        parts = point.x
        if event.reset is not None:
            result = self._call_function(event.reset, point)
            parts = self.layout.update_parts(parts, result, f"the result of events[{index}].reset")
        if event.condition is not None and not event.terminal:
            slopes = self._evaluate_slopes(point._replace(x=parts), 1)
            parts = _add_scaled(parts, slopes, -is_running * shift)
        ledger = ledger._replace(
            jump_count=ledger.jump_count
            + (not self.jumping_parts.isdisjoint(self.changed_parts[index])),
            shift=shift,
            time=t - self.origin,
            is_moving=is_moving.double(),
            is_terminated=ledger.is_terminated.clamp(min=float(event.terminal)),
            is_ambiguous=ledger.is_ambiguous + is_ambiguous,
        )
        return self._join_state(parts, self._stack_ledger(ledger))

    def _compute_shift(
        self, index: int, point: _Point, slopes: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return δs, and whether the condition reaches zero continuously."""
        level = self._evaluate_level(index, point)
        step = self._get_step(point)
        first, second = (
            self._evaluate_level(index, self._move_point(point, slopes, -count * step)).detach()
            for count in (1, 2)
        )
        rate = (3 * level.detach() - 4 * first + second) / (2 * step)
        is_moving = level.detach().abs() < (first - second).abs()
        return (level.detach() - level) / torch.where(is_moving, rate, 1.0), is_moving

    def _has_kink(self, index: int, point: _Point, slopes: Sequence[Tensor]) -> Tensor:
        """Return whether the condition has no gradient here, as a maximum of tied entries."""
        indices = torch.arange(self.layout.total_size, dtype=point.t.dtype, device=point.t.device)
        pattern = self.layout.unflatten_parts(compute_probe_direction(indices, torch.floor))
        directions = [slope * factor for slope, factor in zip(slopes, pattern, strict=True)]
        step = self._get_step(point)
        points = [point._replace(x=_add_scaled(point.x, directions, n * step)) for n in (-1, 0, 1)]
        points.append(self._move_point(point, slopes, -step))
        left, level, right, earlier = (self._evaluate_level(index, moved) for moved in points)
        return (left + right - 2 * level).abs() > _MIN_KINK * (level - earlier).abs()

    def _get_step(self, point: _Point) -> Tensor:
        """Return the step of the difference quotients. Lags set a time scale, or else the age."""
        if self.has_lookups:
            return self.step
        return (_MAX_RELATIVE_STEP * (point.t.detach() - self.start)).clamp(
            self.min_step, self.step
        )

    def _count_arrivals(self, t: Tensor, state: State, past: Past) -> Tensor:
        lags = self._find_jumping_lags(self._split_arguments(t, state, past))
        delayed = _Ledger(*past(lags)[_LEDGER].unbind(-1))
        count = (delayed.jump_count * (lags > self.window)).sum()
        return count - _Ledger(*state[_LEDGER]).arrival_count - 0.5

    def _apply_arrival(self, t: Tensor, state: State, past: Past) -> State:
        point = self._split_arguments(t, state, past)
        ledger = _Ledger(*state[_LEDGER])
        lags = self._find_jumping_lags(point)
        before, after = (
            _Ledger(*past((lags.detach() + offset).clamp(min=0))[_LEDGER].unbind(-1))
            for offset in (self.window, -self.window)
        )
        is_delayed = lags > self.window
        has_jumped = is_delayed & (after.jump_count > before.jump_count)
        shifts = torch.where(has_jumped, after.shift + (lags - lags.detach()), 0.0)
        shift = shifts.sum() / has_jumped.sum().clamp(min=1)
        longest = torch.where(has_jumped, lags, 0.0).max()
        is_ambiguous = (has_jumped & (lags < longest - self.window)).any()
        left, right = (
            self._evaluate_field(self._move_past(point, offset))
            for offset in (-self.window, self.window)
        )
        jumps = [(old - new).detach() for old, new in zip(left, right, strict=True)]
        ledger = ledger._replace(
            arrival_count=(after.jump_count * is_delayed).sum(),
            shift=shift,
            time=t - self.origin,
            is_moving=torch.zeros_like(t),
            is_ambiguous=ledger.is_ambiguous + is_ambiguous,
        )
        return self._join_state(_add_scaled(point.x, jumps, shift), self._stack_ledger(ledger))

    def _find_jumping_lags(self, point: _Point) -> Tensor:
        """Return the flattened lags at which the field or a condition reads a part that jumps."""
        lags = [torch.zeros_like(point.t)]

        def record_lag(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            if part in self.jumping_parts:
                lags.append(lag.to(point.t))
            return point.reader(part, lag, index)

        self._evaluate_field(point._replace(reader=record_lag))
        for index, event in enumerate(self.events):
            if event.condition is not None:
                self._evaluate_level(index, point._replace(reader=record_lag))
        return flatten_parts(lags)

    def _evaluate_slopes(self, point: _Point, side: int) -> list[Tensor]:
        """Return the detached field on one side, since it may switch where the condition does."""
        slopes = [slope.detach() for slope in self._evaluate_field(self._move_past(point, 0.0))]
        offset = side * (0.01 * self._get_step(point)).clamp(min=0.1 * self.min_step)
        moved = self._move_point(point, slopes, offset)
        return [slope.detach() for slope in self._evaluate_field(moved)]

    def _move_point(self, point: _Point, slopes: Sequence[Tensor], offset: Tensor) -> _Point:
        """Return the arguments at t + `offset`."""
        moved = _Point(point.t + offset, _add_scaled(point.x, slopes, offset), point.reader)
        return self._move_past(moved, offset)

    def _move_past(self, point: _Point, offset: Tensor | float) -> _Point:
        """Return `point` with the past of t + `offset`, in which a zero lag reads `point.x`."""

        def read_moved(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            value = point.reader(part, (lag.detach() - offset).clamp(min=0), index)
            current = point.x[part] if index is None else point.x[part][index]
            is_current = (lag <= self.window).reshape((*lag.shape, *[1] * (value.ndim - lag.ndim)))
            return torch.where(is_current.to(value.device), current, value)

        return point._replace(reader=read_moved)

    def _shift_point(self, point: _Point, shift: Tensor) -> _Point:
        """Return the time and the past at t + `shift`, to first order."""

        def read_shifted(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            first, second = (
                point.reader(part, lag.detach() + count * self.step, index) for count in (1, 2)
            )
            return point.reader(part, lag, index) + (first - second).detach() * (shift / self.step)

        return _Point(point.t + shift, point.x, read_shifted)

    def _evaluate_field(self, point: _Point) -> list[Tensor]:
        return self.layout.split_state(self._call_function(self.func, point), "the result of func")

    def _evaluate_level(self, index: int, point: _Point) -> Tensor:
        condition: Any = self.events[index].condition
        return check_level(index, self._call_function(condition, point))

    def _call_function(self, function: VectorField, point: _Point) -> Any:
        state = self.layout.join_parts([part.clone() for part in point.x])
        return function(point.t.clone(), state, make_past(self.layout, point.reader))

    def _split_arguments(self, t: Tensor, state: State, past: Past) -> _Point:
        def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            return past(lag, index)[self.names[part]]

        return _Point(t, [state[name] for name in self.names], read_past)

    def _join_state(self, parts: Sequence[Tensor], ledger: Tensor) -> State:
        return {**dict(zip(self.names, parts, strict=True)), _LEDGER: ledger}

    def _stack_ledger(self, ledger: _Ledger) -> Tensor:
        return torch.stack([entry if entry is ledger.shift else entry.detach() for entry in ledger])


def _add_scaled(parts: Sequence[Tensor], slopes: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    return [part + factor * slope for part, slope in zip(parts, slopes, strict=True)]
