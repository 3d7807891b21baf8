"""The torchdiffeq engine: any function on any device, differentiated by autograd.

torchdiffeq takes the steps and controls their error between breakpoints. This module records its
stages to build each step's interpolant, and interrupts it when a step must be repeated.
"""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.solve import failures
from rnn_track.solve.dense import DenseSegment, DenseSolution, DiscardedSegmentError
from rnn_track.solve.determinism import check_deterministic_field
from rnn_track.solve.eager_error_norm import EagerErrorNorm, Stage
from rnn_track.solve.eager_events import EagerEvents
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import evaluate_equation, make_probe_point
from rnn_track.solve.event_schedule import EventSchedule, EventStructure
from rnn_track.solve.integration import select_initial_step
from rnn_track.solve.jump_sensitivity import find_delayed_jumps
from rnn_track.solve.methods import FIXED_STEP_ITERATIONS, ITERATION_TOLERANCE, MAX_ITERATIONS
from rnn_track.solve.snapshot import Snapshot, concatenate_parts, split_into_named_parts
from rnn_track.solve.state import Vector, flatten_parts
from rnn_track.solve.step_limit import select_number

_SECONDS_PER_EVALUATION = 1e-3  # an estimate for a closed loop


class _RestartError(Exception):
    """Exits `odeint`, which is then called again from the last accepted step."""


class EagerIntegration(EagerErrorNorm):
    """An integration that calls the user's function from `torchdiffeq.odeint`."""

    engine = "torchdiffeq"

    def __init__(self, equation: Equation) -> None:
        super().__init__(equation, _SECONDS_PER_EVALUATION * len(equation.settings.tableau.c))
        check_deterministic_field(equation)
        self._initialize_run()

    @property
    def time(self) -> float:
        return self._time

    @property
    def steps(self) -> int:
        return self._step_count

    def _initialize_run(self) -> None:
        equation = self.equation
        with equation.translate_shape_errors():
            initial = evaluate_equation(equation, equation.start, equation.initial_state)
        lags = initial.field_lags
        all_lags = torch.cat([lags, initial.condition_lags])
        are_constant = torch.zeros_like(all_lags, dtype=torch.bool)
        with suppress(Exception), torch.no_grad():  # the field may be undefined at the probe point
            probe = evaluate_equation(equation, *make_probe_point(equation, 0.37))
            probe_lags = torch.cat([probe.field_lags, probe.condition_lags])
            are_constant = all_lags.isclose(probe_lags, rtol=0, atol=0, equal_nan=True)
        is_constant = are_constant[: len(lags)]
        constant_lags = lags[is_constant]
        all_parts = np.append(initial.field_parts, initial.condition_parts)
        constant_parts = all_parts[are_constant.cpu().numpy()]
        variable_parts = initial.field_parts[~is_constant.cpu().numpy()]
        checked_lags = self._check_lags(all_lags[are_constant])
        self._schedule_breakpoints(checked_lags, constant_parts, variable_parts)
        self._events = None
        if equation.settings.events:
            structure = EventStructure(constant_parts, initial.changed_parts)
            schedule = EventSchedule(equation, checked_lags, structure)
            self.event_record = self._events = EagerEvents(equation, schedule, self._read_past)
        variable_lags_require_grad = bool((initial.lag_requires_grad & ~is_constant).any())
        self._jumps = find_delayed_jumps(equation, constant_lags, variable_lags_require_grad)
        self.breakpoints.add_stops(self._jumps.times)
        state = flatten_parts(equation.initial_state).detach().cpu().numpy()
        slope = flatten_parts(initial.slope).detach().cpu().numpy()
        self._initial_step_size = equation.settings.step_size or float(
            select_initial_step(equation, state, slope)
        )
        # An estimate, since lags may change later. If it is too short, the run is repeated with
        # an infinite window.
        max_lag = max(torch.cat([lags, initial.output_lags]).tolist(), default=0.0)
        self._history_window = 2 * max_lag if is_constant.all() else math.inf
        if math.isfinite(equation.settings.max_delay):
            self._history_window = equation.settings.max_delay
        self._previous_output_time = equation.start
        self._max_replay_step = math.inf
        self._reset_solution()

    def _reset_solution(self) -> None:
        self._solution = DenseSolution(self.equation)
        self._time = self.equation.start
        self._step_count = 0
        self._state = self._trial_state = flatten_parts(self.equation.initial_state)
        self._step_size = self._initial_step_size
        self._set_tolerance(self.equation.initialize_tolerance(self._state.detach().cpu().numpy()))
        self._stop = self._time  # the stop at the current time, or else the next one
        self._first_stage: Stage | None = None  # of the next step
        self._previous_slope: Tensor | None = None
        if self._events:
            self._events.reset_record()
        self._iteration_count = 0  # if positive, the last segment is an iterate of the current step
        self._reset_step_budget()

    def _get_engine_snapshot(self) -> Snapshot:
        layout = self.equation.layout
        stage = self._first_stage
        vectors = self._get_step_vectors()
        return {
            "step": float(self._step_size),
            "state": split_into_named_parts(layout, vectors.state.copy()),
            "slope": None
            if stage is None
            else split_into_named_parts(layout, vectors.slope.copy()),
            "slope_time": None if stage is None else float(stage.time),
            "lags": None if stage is None else stage.lags,
            "past": self._solution.export_steps(self._time),
            "window": float(self._history_window),
        }

    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        layout = self.equation.layout
        self._reset_solution()
        self._time = snapshot["time"]
        self._step_count = snapshot["steps"]
        self._step_size = snapshot["step"]
        self._previous_output_time = snapshot["last_output"]
        state = self._state.new_tensor(concatenate_parts(layout, snapshot["state"]))
        self._state = self._trial_state = state
        self._history_window = snapshot["window"]
        self._solution.load_steps(snapshot["past"])
        if snapshot["slope"] is not None:
            slope = state.new_tensor(concatenate_parts(layout, snapshot["slope"]))
            self._first_stage = Stage(snapshot["slope_time"], state, slope, snapshot["lags"])

    def _compute_outputs(self, times: Vector) -> Tensor:
        self._output_times = times
        self._outputs = list[Tensor]()
        while len(self._outputs) < len(times):
            try:
                self._write_outputs()
                self._run_odeint()
            except _RestartError:
                continue
            except DiscardedSegmentError:
                self._history_window = math.inf
                # The earlier output times are gone, so the mean step size replaces their limit.
                self._max_replay_step = (self._time - self.equation.start) / self._step_count
                self._reset_solution()
        return self._get_completed_outputs()

    def _get_completed_outputs(self) -> Tensor:
        if not self._outputs:
            return self._state.new_empty(0, self.equation.output_layout.total_size)
        return torch.stack(self._outputs)

    def _get_step_vectors(self) -> failures.StepVectors:
        slope = self._state * 0 if self._first_stage is None else self._first_stage.slope
        tensors = self._state, slope, self._trial_state
        return failures.StepVectors(*(tensor.detach().cpu().numpy() for tensor in tensors))

    def _read_past(
        self, t: Tensor, x: list[Tensor], part: int, lag: Tensor, index: Tensor | None
    ) -> Tensor:
        """Read the solution for any function but the field."""
        for invalid_lag in self._find_invalid_lags(lag.detach().cpu().numpy()):
            raise failures.make_invalid_lag_error(self.equation, float(t), invalid_lag)
        return self._solution.read_past(t + self.equation.lookup_shift, x, part, lag, index)

    def _write_outputs(self) -> None:
        """Evaluate the observer at each remaining output time up to the current time."""
        equation = self.equation
        for output_time in self._output_times[len(self._outputs) :]:
            self._undo_overlong_step(output_time)
            time = self._fire_events_before(output_time)
            if time > self._time:
                break
            state = self._state
            if time != self._time:
                state = self._solution.segments[-1].interpolate_state(time)
            t = equation.make_time_tensor(time)
            x = equation.layout.unflatten_parts(state.clone())
            outputs = equation.evaluate_observer(t, x, partial(self._read_past, t, x))
            self._outputs.append(flatten_parts(outputs))
            self._previous_output_time = output_time

    def _fire_events_before(self, output_time: float) -> float:
        """Fire the current time's events, unless the output is earlier. Return its time."""
        events = self._events
        if events is None or output_time < self._time - self.equation.resolution:
            return output_time
        if events.is_due(self._time):
            self._state = events.fire_events(self._time, self._state)
            self._first_stage = None
        is_current = output_time <= self._time or events.state.termination_time.value < math.inf
        return self._time if is_current else output_time

    def _undo_overlong_step(self, output_time: float) -> None:
        """Undo the last step and restart, if it is too long for the interval before an output."""
        equation = self.equation
        segments = self._solution.segments
        if not segments or self._iteration_count or not equation.settings.tableau.is_adaptive:
            return
        if self._events and not self._events.can_undo_step():
            return
        times = segments[-1].start, self._time, self._previous_output_time, output_time
        if equation.step_limit.must_undo_step(select_number, *times):
            self._time, _, coefficients = self._solution.pop_segment()
            self._state = coefficients[0]
            self._step_count -= 1
            self._first_stage = self._previous_slope = None
            if self._events:
                self._events.undo_step()
            raise _RestartError

    def _get_step_length(self) -> float:
        """Return the proposed size of the next adaptive step, within the limit."""
        output_times = self._previous_output_time, self._output_times[len(self._outputs)]
        limit = self.equation.step_limit.compute_max_length(
            select_number, self._time, *output_times
        )
        if self._time < self._previous_output_time:
            limit = min(limit, self._max_replay_step)
        length = min(self._step_size, float(limit))
        remainder = self._stop - (self._time + length)
        return math.inf if remainder < self.equation.resolution else length

    def _run_odeint(self) -> None:
        """Call `odeint` once: up to the next stop for an adaptive method, or else for one step."""
        import torchdiffeq  # here, since it imports SciPy, which the native engine does not need

        if len(self._outputs) == len(self._output_times):
            return
        equation = self.equation
        settings = equation.settings
        is_adaptive = settings.tableau.is_adaptive
        self._stop = self.breakpoints.get_next_stop(self._time)
        if self._events:
            self._stop = self._events.merge_stop(self._stop)
        if self._first_stage is None:
            self._evaluate_first_stage()
        end = self._stop
        options: dict[str, Any] = {}
        if is_adaptive:
            # With rtol=0 and atol=1, torchdiffeq passes the unscaled error estimate to `norm`.
            options = {
                "first_step": min(self._get_step_length(), 2 * (self._stop - self._time)),
                "step_t": [self._stop],
                "norm": self._measure_error,
            }
        else:
            end = self._select_fixed_step_end()

        def evaluate_slope(t: Tensor, state: Tensor) -> Tensor:
            assert self._first_stage is not None
            if not self._stages:
                self._stages.append(self._first_stage)
            else:
                self._stages.append(self._evaluate_stage(t.item(), state))
            return self._stages[-1].slope

        if is_adaptive:
            evaluate_slope.callback_step = self._begin_step  # type: ignore[attr-defined]
        self._stages = []
        state = torchdiffeq.odeint(
            evaluate_slope,
            self._state,
            self._state.new_tensor([self._time, end]),
            method=settings.tableau.name,
            rtol=0.0,
            atol=1.0,
            options=options,
        )[-1]
        if not is_adaptive:
            self._trial_state = state
            if not state.isfinite().all():
                raise self._make_step_failure_error(self._step_size)
            self._stages.append(self._evaluate_stage(end, state))
        self._finish_step(end)

    def _select_fixed_step_end(self) -> float:
        """Return the next grid point or stop. For a sampled field, it becomes the next stop."""
        equation = self.equation
        settings = equation.settings
        grid_index = (self._time - equation.start + equation.resolution) // settings.step_size
        end = equation.start + (grid_index + 1) * settings.step_size
        end = self._stop if end > self._stop - equation.resolution else end
        self._stop = end if settings.is_sampled else self._stop
        return end

    def _evaluate_first_stage(self) -> None:
        """Evaluate the first stage after a stop, as the limit from the right."""
        resolution = self.equation.resolution
        time = self._time + resolution
        self._first_stage = self._evaluate_stage(time, self._state)
        is_at_jump = np.abs(self._jumps.times - self._time) <= resolution
        if is_at_jump.any() and self._previous_slope is not None:
            slope_jump = (self._previous_slope - self._first_stage.slope).detach()
            time_shift = self._jumps.time_shifts[torch.as_tensor(is_at_jump)].sum()
            self._state = self._state + slope_jump * time_shift
            self._first_stage = self._evaluate_stage(time, self._state)

    def _begin_step(self, start: Tensor, state: Tensor, step_size: Tensor) -> None:
        """Handle the previous trial step. torchdiffeq calls this before each adaptive step."""
        is_proposal = len(self._stages) > 1  # and not the first step of this call of `odeint`
        if start.item() > self._time:
            self._finish_step(start.item(), step_size.item())
        elif is_proposal:
            self._discard_iterate()
            length = self._stages[-1].time - self._time
            if length <= self.equation.short_step:
                self._probe_field(length)
            self._step_size = step_size.item()
            if self._step_size == 0:  # torchdiffeq's proposal after a non-finite stage
                self._retry_step(length / 5)
        assert self._first_stage is not None
        self._stages = [self._first_stage]
        if len(self._outputs) == len(self._output_times):
            raise _RestartError
        if not self._step_size >= self.equation.resolution / 4:
            raise self._make_step_failure_error(self._step_size)
        if is_proposal and self._get_step_length() != self._step_size:
            raise _RestartError

    def _evaluate_stage(self, time: float, state: Tensor) -> Stage:
        equation = self.equation
        time = min(time, self._stop - equation.resolution)
        t = equation.make_time_tensor(time)
        x = equation.layout.unflatten_parts(state)
        lags = [np.empty(0)]
        self._trial_state = state

        def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            lags.append(lag.detach().cpu().numpy().flatten())
            for invalid_lag in self._find_invalid_lags(lags[-1]):
                step_size = min(self._get_step_length(), self._stop - self._time)
                if (
                    self._first_stage is None
                    or equation.settings.step_size
                    or step_size < 2 * equation.resolution
                ):
                    raise failures.make_invalid_lag_error(equation, time, invalid_lag)
                self._retry_step(step_size / 5)  # an overlong step can give an invalid stage
            if lag.requires_grad:  # it never reads the current state: see `DenseSolution.read_past`
                lags[-1] = np.maximum(lags[-1], 1.5 * equation.resolution)
            return self._solution.read_past(t, x, part, lag, index)

        slope = flatten_parts(equation.evaluate_field(t, x, read_past))
        return Stage(time, state, slope, np.concatenate(lags))

    def _finish_step(self, end: float, proposal: float = 0.0) -> None:
        """Store the step that torchdiffeq accepted, unless it must be repeated.

        Args:
            end: The step's end time.
            proposal: torchdiffeq's size for the next step, or 0 if it has none.
        """
        first = self._stages[0]
        last = self._stages[-1]
        length = end - self._time
        segment = self._make_segment(length)
        if self._has_overlap() and not self._has_converged(segment):
            iteration_count = self._iteration_count + 1
            if iteration_count == MAX_ITERATIONS:
                self._retry_step(length / 2)
            self._discard_iterate()
            self._solution.append_segment(segment)
            self._iteration_count = iteration_count
            raise _RestartError
        self._discard_iterate()
        final_stages = self._stages[-2:]
        has_same_lookups = all(stage.lags.shape == first.lags.shape for stage in final_stages)
        if has_same_lookups and (first.lags != last.lags).any():
            final_times = np.concatenate([stage.lookup_times for stage in final_stages])
            if self.breakpoints.split_step(self._time, end, first.lookup_times, final_times):
                raise _RestartError

        self._solution.append_segment(segment)
        self._solution.discard_segments_before(self._time - self._history_window)
        previous_state = self._state
        self._state = last.state
        if self._events and (event := self._events.locate_event(segment, end, end == self._stop)):
            end, self._state = event
            self._solution.segments[-1] = segment.truncate_segment(end)
            self._stop = end
        self._time = end
        self._step_count += 1
        # A step that the limit shortened a lot says little about the next step size.
        if proposal and 4 * length > self._step_size:
            self._step_size = proposal
        if self.equation.settings.tableau.is_adaptive:
            self._update_tolerance(previous_state, length)
        if self._step_times is not None:
            self._step_times.append(np.array([end]))
        self._first_stage = None if end == self._stop else last  # FSAL, except at a stop
        self._previous_slope = last.slope
        self._check_step_budget()
        self._write_outputs()
        if self._events and self._first_stage is None:
            raise _RestartError

    def _make_segment(self, length: float) -> DenseSegment:
        """Return the interpolant of the current step."""
        tableau = self.equation.settings.tableau
        slopes = [stage.slope for stage in self._stages]
        if tableau.is_adaptive:
            weights = tableau.dense_weights
        else:  # torchdiffeq's rk4 is the 3/8 rule, so only the step's endpoints are used
            slopes = [(self._stages[-1].state - self._state) / length, slopes[0], slopes[-1]]
            weights = tableau.compute_hermite_weights(*np.eye(3))
        increments = self._state.new_tensor(length * weights) @ torch.stack(slopes)
        return DenseSegment(self._time, length, torch.cat([self._state[None], increments]))

    def _has_overlap(self) -> bool:
        """Return whether a lookup fell inside the current step."""
        resolution = self.equation.resolution
        return any(
            ((stage.lookup_times > self._time + resolution) & (stage.lags > resolution)).any()
            for stage in self._stages[1:]
        )

    def _has_converged(self, segment: DenseSegment) -> bool:
        """Return whether the fixed-point iteration of the current step ends with `segment`."""
        settings = self.equation.settings
        if not settings.tableau.is_adaptive:
            return self._iteration_count + 1 == FIXED_STEP_ITERATIONS
        if self._iteration_count == 0:
            return False
        end_state = segment.coefficients.sum(0)
        change = end_state - self._solution.segments[-1].coefficients.sum(0)
        return bool(self._compute_error_ratio(change, end_state) <= ITERATION_TOLERANCE)

    def _discard_iterate(self) -> None:
        if self._iteration_count:
            self._solution.pop_segment()
        self._iteration_count = 0

    def _retry_step(self, step_size: float) -> None:
        self._discard_iterate()
        self._step_size = step_size
        raise _RestartError
