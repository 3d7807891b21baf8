"""The error norm of the torchdiffeq engine, and its automatic atol: see `solve.tolerance`."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rnn_track.solve import tolerance
from rnn_track.solve.dense import DenseSolution
from rnn_track.solve.integration import Integration
from rnn_track.solve.state import Vector, flatten_parts
from rnn_track.solve.tolerance import ToleranceState


class Stage(NamedTuple):
    """One evaluation of the vector field, with the lags of its lookups."""

    time: float
    state: Tensor
    slope: Tensor
    lags: Vector

    @property
    def lookup_times(self) -> Vector:
        return self.time - self.lags


class EagerErrorNorm(Integration):
    """The base of `EagerIntegration`, which measures the steps that its subclass takes."""

    _time: float
    _state: Tensor
    _step_count: int
    _stages: list[Stage]  # of the current trial step
    _solution: DenseSolution

    def _get_tolerance(self) -> ToleranceState:
        return ToleranceState(*(tensor.cpu().numpy().copy() for tensor in self._tolerance))

    def _set_tolerance(self, tolerance: ToleranceState) -> None:
        self._tolerance = ToleranceState(*map(self._state.new_tensor, tolerance))
        self._probe_perturbation = self._get_probe_perturbation(tolerance)

    def _measure_error(self, error: Tensor) -> Tensor:
        """Return the error ratio of the trial step, and store it."""
        error = error.detach()
        trial_state = self._stages[-1].state.detach()
        self._error_ratio = self._compute_error_ratio(error, trial_state)
        if 1 < self._error_ratio < math.inf:
            current = self._tolerance
            if not tolerance.is_unstable(current, self._state, trial_state, error).any():
                rtol = self.equation.settings.rtol
                atol = tolerance.apply_prediction(torch.where, current, rtol, trial_state)
                self._tolerance = current._replace(atol=atol)
        return self._error_ratio

    @torch.no_grad()
    def _compute_error_ratio(self, error: Tensor, trial_state: Tensor) -> Tensor:
        """Return the root mean square of `error` divided by the tolerance."""
        equation = self.equation
        length = error.new_tensor(self._stages[-1].time - self._time)
        relaxation = tolerance.Relaxation(torch.zeros_like(length))
        if length <= equation.short_step:
            relaxation = tolerance.compute_relaxation(
                torch.where,
                self._tolerance.atol.mean(),
                equation.settings.rtol,
                length,
                equation.short_step,
                equation.resolution,
            )
        scale = tolerance.compute_tolerance(
            torch.where,
            self._tolerance,
            equation.settings.rtol,
            self._state,
            trial_state,
            length * self._stages[0].slope,
            relaxation,
        )
        return (error / scale).square().mean().sqrt()

    @torch.no_grad()
    def _probe_field(self, length: float) -> None:
        """Raise the automatic atol to the error that a step of `length` inherits."""
        equation = self.equation
        if not self._probe_perturbation:
            return
        index = torch.arange(len(self._state)).to(self._state)
        direction = self._probe_perturbation * tolerance.compute_probe_direction(index, torch.floor)
        slopes = []
        with suppress(Exception):  # the field may be undefined at a perturbed point
            for point in (1, 2, 3):
                time = tolerance.compute_probe_time(self._time, point, equation.resolution)
                slopes.append(self._evaluate_field(time, self._state * (1 + point * direction)))
            self._tolerance = self._tolerance._replace(atol=self._apply_probe(length, slopes))

    def _apply_probe(self, length: float, slopes: list[Tensor]) -> Tensor:
        return tolerance.apply_probe(torch.where, self._tolerance, length, slopes)

    def _evaluate_field(self, time: float, state: Tensor) -> Tensor:
        """Return the slope at a point that is not a stage."""
        equation = self.equation
        t = equation.make_time_tensor(time)
        x = equation.layout.unflatten_parts(state)
        return flatten_parts(equation.evaluate_field(t, x, partial(self._solution.read_past, t, x)))

    @torch.no_grad()
    def _update_tolerance(self, previous_state: Tensor, length: float) -> None:
        """Account for the accepted step from `previous_state`."""
        if not self._probe_perturbation:
            return
        rtol = self.equation.settings.rtol
        short_increment = length * (length <= self.equation.short_step) * self._stages[0].slope
        self._tolerance = tolerance.update_tolerance(
            torch.where, self._tolerance, rtol, previous_state, self._state, short_increment
        )
        if self._is_probe_due():
            self._probe_field(length)

    def _is_probe_due(self) -> bool:
        is_due = self._step_count % tolerance.PROBE_INTERVAL == 0
        return is_due and bool(self._error_ratio > tolerance.PROBE_MIN_ERROR_RATIO)
