"""The base class of a running integration, which both engines implement."""

import copy
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.errors import ArgumentError, DivergenceError, InputError
from rnn_track.solve import failures
from rnn_track.solve.arguments import is_float32
from rnn_track.solve.breakpoints import Breakpoints
from rnn_track.solve.equation import Equation
from rnn_track.solve.event_record import EventRecord
from rnn_track.solve.event_schedule import is_frequent_reset, snap_output_times
from rnn_track.solve.fractional.support import check_output_times
from rnn_track.solve.neutral import check_neutral_terms
from rnn_track.solve.settings import FLOAT32_ROUNDOFF, check_times
from rnn_track.solve.snapshot import (
    Snapshot,
    check_compatibility,
    concatenate_parts,
    describe_equation,
    split_into_named_parts,
)
from rnn_track.solve.state import State, Vector, flatten_parts
from rnn_track.solve.step_budget import StepBudget
from rnn_track.solve.tolerance import (
    EXPLICIT,
    RISING_FROM_ZERO,
    ToleranceState,
    compute_probe_perturbation,
)

# A training loop needs the same breakpoints in every iteration.
_get_cached_breakpoints = lru_cache(maxsize=8)(Breakpoints)


def select_initial_step(equation: Equation, state: Vector, slope: Vector) -> Any:
    """Return 1 % of the time in which the state changes by 100 % of its magnitude.

    `state` and `slope` have shape (size,), or (size, members) for one step size per member.
    """
    settings = equation.settings
    duration = equation.end - equation.start
    atol, phase = equation.initialize_tolerance(state)
    scale = np.where(phase == RISING_FROM_ZERO, np.inf, atol + settings.rtol * np.abs(state))
    state_norm = np.abs(state / scale).max(0)
    slope_norm = np.abs(slope / scale).max(0)
    estimate = 0.01 * np.maximum(state_norm, 100.0) / np.fmax(slope_norm, 1e-200)
    # A rising component needs a long first trial step, which predicts its magnitude.
    step_at_rest = np.where((phase == RISING_FROM_ZERO).any(0), duration, 1e-6 * duration)
    step_size = np.where(slope_norm > 0, estimate, step_at_rest)
    return np.clip(step_size, 100 * equation.resolution, 0.01 * duration)


class Integration(ABC):
    """A running integration, as returned by `Solver.start`.

    Any partition of the output times between calls of `advance` gives the same result.

    Args:
        equation: The validated problem.
        seconds_per_step: The estimated cost of a step, which sets the default `max_steps`.

    Attributes:
        engine: "native" or "torchdiffeq".
        max_steps: The step limit in effect.
        event_times: For each event with a condition, by index, its times in the last `advance`.
    """

    engine: ClassVar[str]
    _last_output_time: float
    event_record: EventRecord | None = None

    def __init__(self, equation: Equation, seconds_per_step: float) -> None:
        self.equation = equation
        self._seconds_per_step = seconds_per_step
        self._step_times: list[Vector] | None = None
        self._returned_state: State = None
        self.event_times: dict[int, Tensor] = {}
        self._reset_step_budget()
        self.max_steps = self._step_budget.max_steps

    @property
    @abstractmethod
    def time(self) -> float:
        """The solver's current time: the last output time, or up to one step after it."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of accepted steps."""

    @property
    def may_record_gradients(self) -> bool:
        """Whether the outputs of `solve` can require a gradient."""
        return torch.is_grad_enabled()

    @property
    def last_output_time(self) -> float:
        """The earliest time that the next call of `advance` accepts."""
        return float(self._last_output_time)

    @property
    def termination_time(self) -> float | None:
        """The time at which a terminal event ended the run, or None."""
        return self.event_record.get_termination_time() if self.event_record else None

    @property
    def state(self) -> State:
        """The state at `time`. `advance` rejects a change of it: use `restart` or `start`."""
        if self._returned_state is None:
            layout = self.equation.layout
            flat_state = torch.tensor(self._get_step_vectors().state)
            self._returned_state = layout.join_parts(layout.unflatten_parts(flat_state))
        return self._returned_state

    def advance(self, times: Any) -> State:
        """Integrate up to the last of `times`, without gradients.

        Args:
            times: Strictly increasing output times, from `last_output_time` to the end time.

        Returns:
            A tensor of shape (len(times), *x.shape), or a dict of such tensors.
        """
        are_float32 = is_float32(times)
        times = check_times("times", times)
        if events := self.equation.settings.events:
            snapped = snap_output_times(times, self.equation.start, events, are_float32)
            times = np.where(snapped < self._last_output_time, times, snapped)
        self._check_state_unchanged()
        end = self.equation.end
        if times[-1] <= end + FLOAT32_ROUNDOFF * abs(end):
            times = times.clip(max=end)
        with torch.no_grad():
            return self.solve(times)

    def solve(self, times: Vector) -> State:
        """Return the outputs as `advance` does, but differentiable, for validated `times`."""
        if times[0] < self._last_output_time or times[-1] > self.equation.end:
            raise ArgumentError(
                "times",
                f"must lie in the remaining interval [{self._last_output_time:.9g}, "
                f"{self.equation.end:.9g}], got {times[0]:.9g} to {times[-1]:.9g}",
            )
        if self.equation.settings.is_fractional:
            check_output_times(self.equation, times)
        self._last_output_time = times[-1]
        record = self.event_record
        if record:
            record.start_report(self.time)
        try:
            return self.equation.unflatten_outputs(self._compute_outputs(times))
        except DivergenceError as error:
            error.partial = self.equation.unflatten_outputs(self._get_completed_outputs())
            raise
        finally:
            self.event_times = record.get_firing_times() if record else {}

    def restart(self, x0: State) -> None:
        """Return to the start time, with the same history and the tensors' current values.

        This is for loops of many short solves. It skips the check that the function is otherwise
        unchanged, so only the values of its tensors may have changed, in place.

        Args:
            x0: The new initial state, with the shape of the previous one.
        """
        with torch.no_grad():
            self.equation.set_initial_state(x0, "x0")
            self._returned_state = None
            self._initialize_run()

    def add_stops(self, times: Vector) -> None:
        """Make steps end at each of `times`, which must be after the current time."""
        self.breakpoints.add_stops(times)

    def record_steps(self, times: Vector) -> Vector:
        """Integrate over the output `times`, and return the end times of the adaptive steps."""
        self._step_times = [np.empty(0)]
        self.advance(times)
        return np.unique(np.concatenate(self._step_times))

    def get_snapshot(self) -> Snapshot:
        """Return the state needed to resume the run, between two calls of `advance`."""
        self._check_state_unchanged()
        layout = self.equation.layout
        record = self.event_record
        return {
            **({"events": record.get_snapshot(self.time)} if record else {}),
            "tolerance": [split_into_named_parts(layout, array) for array in self._get_tolerance()],
            "equation": describe_equation(self.equation, self.engine),
            "time": float(self.time),
            "steps": self.steps,
            "last_output": self.last_output_time,
            "breakpoints": self.breakpoints.get_snapshot(),
            **self._get_engine_snapshot(),
        }

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Resume a run of the same equation. This run may have a later end time.

        Args:
            snapshot: A result of `get_snapshot`.
        """
        check_compatibility(snapshot, self.equation, self.engine)
        self.breakpoints = copy.copy(self._initial_breakpoints)
        self.breakpoints.restore_snapshot(snapshot["breakpoints"])
        self._last_output_time = snapshot["last_output"]
        self._returned_state = None
        self._restore_engine_snapshot(snapshot)
        if self.event_record:
            self.event_record.restore_snapshot(snapshot["events"])
        layout = self.equation.layout
        if "tolerance" in snapshot:
            arrays = [concatenate_parts(layout, parts) for parts in snapshot["tolerance"]]
        else:
            values = snapshot["equation"]["atol"], EXPLICIT
            arrays = [np.full(layout.total_size, value) for value in values]
        self._set_tolerance(ToleranceState(*arrays))

    @abstractmethod
    def _initialize_run(self) -> None:
        """Set the engine's state to the start time."""

    @abstractmethod
    def _get_engine_snapshot(self) -> Snapshot:
        """Return the engine-specific entries of a snapshot."""

    @abstractmethod
    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        """Restore the engine-specific entries of a snapshot."""

    @abstractmethod
    def _compute_outputs(self, times: Vector) -> Tensor:
        """Return the flattened outputs, shape (times, output size)."""

    @abstractmethod
    def _get_completed_outputs(self) -> Tensor:
        """Return the rows that `_compute_outputs` wrote before it failed."""

    @abstractmethod
    def _get_step_vectors(self) -> failures.StepVectors:
        """Return the current state, its slope and the last trial state."""

    @abstractmethod
    def _get_tolerance(self) -> ToleranceState:
        """Return a copy of the tolerance's state, as arrays of shape (size,)."""

    @abstractmethod
    def _set_tolerance(self, tolerance: ToleranceState) -> None:
        """Invert `_get_tolerance`."""

    def _get_probe_perturbation(self, tolerance: ToleranceState) -> float:
        """Return the perturbation for probes of the field, or 0 if no atol is automatic."""
        is_automatic = (tolerance.phase != EXPLICIT).any()
        return compute_probe_perturbation(self.equation.settings.rtol) if is_automatic else 0.0

    def _check_state_unchanged(self) -> None:
        """Raise `InputError` if the last value of `state` was modified, and then discard it."""
        state = self._returned_state
        self._returned_state = None
        if state is None:
            return
        parts = self.equation.layout.split_state(state, "state")
        if not np.array_equal(flatten_parts(parts).detach(), self._get_step_vectors().state):
            raise InputError(
                f"`state` was modified at t={self.time:.6g}, which cannot change a started run. "
                "To continue from another state, call Solver.start with x0 and a history. "
                "To modify only your own copy, clone `state` first."
            )

    def _schedule_breakpoints(
        self,
        constant_lags: Vector,
        constant_parts: NDArray[np.int64],
        variable_parts: NDArray[np.int64],
    ) -> None:
        """Compute the initial breakpoints, and reset the output time and the step budget.

        The parts are those that the field's lookups read, as in `PastReader`.
        """
        equation = self.equation
        settings = equation.settings
        # Propagated breakpoints do not improve Euler's method, and a sampled field has too many.
        order = settings.tableau.order
        max_generation = 0 if settings.is_sampled or order == 1 else order
        part_count = len(equation.layout.names)
        is_neutral = constant_parts >= part_count
        if equation.is_neutral:
            check_neutral_terms(equation, constant_lags[is_neutral])
        jumps = settings.jumps
        for event in settings.events:
            max_generation = max(max_generation, 1)
            jumps += tuple(time for time in event.times or () if time > equation.start)
        if any(is_frequent_reset(event, settings.step_size) for event in settings.events):
            max_generation = 1  # as for the event's own jumps, which are far more numerous
        self._initial_breakpoints = _get_cached_breakpoints(
            equation.start,
            equation.end,
            jumps,
            tuple(constant_lags[~is_neutral].tolist()),
            len(variable_parts),
            max_generation,
            equation.resolution,
            tuple(constant_lags[is_neutral].tolist()),
            bool((variable_parts >= part_count).any()),
        )
        self.breakpoints = copy.copy(self._initial_breakpoints)
        self._last_output_time = equation.start
        self._reset_step_budget()

    def _check_lags(self, constant_lags: Tensor) -> Vector:
        """Return `constant_lags` as an array, if they are finite and from 0 to `max_delay`."""
        equation = self.equation
        lags = constant_lags.detach().cpu().numpy()
        if not np.isfinite(lags).all():
            raise InputError(f"A lag is {lags[~np.isfinite(lags)][0]}. Lags must be finite.")
        for lag in self._find_invalid_lags(lags):
            raise failures.make_invalid_lag_error(equation, equation.start, lag)
        return lags

    def _find_invalid_lags(self, lags: Vector) -> Vector:
        resolution = self.equation.resolution
        return lags[(lags < -resolution) | (lags > self.equation.settings.max_delay + resolution)]

    def _reset_step_budget(self) -> None:
        self._step_budget = StepBudget(self.equation, self._seconds_per_step)

    def _check_step_budget(self) -> None:
        if self._step_budget.exceeds_budget(self.steps, self.time):
            raise failures.make_max_steps_error(
                self.equation,
                self.time,
                self.steps,
                self._step_budget.mean_step_size,
                self.max_steps,
                self._get_step_vectors(),
            )

    def _make_step_failure_error(self, step_size: float) -> DivergenceError:
        vectors = self._get_step_vectors()
        return failures.make_step_failure_error(self.equation, self.time, step_size, vectors)
