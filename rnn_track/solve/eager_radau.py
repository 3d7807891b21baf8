"""The Radau IIA method in torch, for any function. `solve.radau` has the formulas.

torchdiffeq has no such method for delay equations, so this module takes the steps itself. Newton's
iteration uses finite differences, since a function that does not compile often leaves autograd too.
Gradients follow from the implicit function theorem at the converged stages.
"""

import bisect
import math
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.errors import InputError, UnsupportedError
from rnn_track.solve import radau, tolerance
from rnn_track.solve.dense import DenseSegment
from rnn_track.solve.eager import EagerIntegration
from rnn_track.solve.equation import Equation
from rnn_track.solve.radau import STAGE_COUNT
from rnn_track.solve.snapshot import Snapshot
from rnn_track.solve.state import Vector

MAX_STATE_SIZE = 1000

_DIFFERENCE_STEP = math.sqrt(sys.float_info.epsilon)  # relative to a component's scale


class _PreviousStep(NamedTuple):
    """The last accepted step, for the predictor and the step size controller."""

    length: float
    squared_ratio: Tensor
    coefficients: Tensor  # of θ, θ² and θ³


class _StageSensitivity(torch.autograd.Function):
    """Zeros with the derivative M⁻¹ ∂F.

    Only the backward pass uses M, so a non-finite M, as for √x at 0, does not affect the state.
    """

    @staticmethod
    def forward(ctx: Any, fields: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return torch.zeros_like(fields)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise InputError('create_graph=True is not supported with method="radau"')
        (matrix,) = ctx.saved_tensors
        return torch.linalg.solve(matrix.T, cotangent.flatten()).view_as(cotangent), None


class EagerRadauIntegration(EagerIntegration):
    """An integration with implicit steps, which calls the user's function from Python."""

    def __init__(self, equation: Equation) -> None:
        if (size := equation.layout.total_size) > MAX_STATE_SIZE:
            raise UnsupportedError(
                f'method="radau" on the torchdiffeq engine supports {MAX_STATE_SIZE:,} components, '
                f'and the state has {size:,}. Use method="dopri5", or the native engine with a '
                "banded Jacobian."
            )
        super().__init__(equation)

    def _reset_solution(self) -> None:
        super()._reset_solution()
        self._previous_step: _PreviousStep | None = None
        self._jacobian: Tensor | None = None  # J, or all of ∂F/∂Z if a lookup is inside the step
        self._factors: Tensor | None = None
        self._factored_length = 0.0
        self._was_rejected = False  # an earlier trial of the current step
        self._retry_length = math.inf  # limits only the current step

    def _schedule_breakpoints(
        self,
        constant_lags: Vector,
        constant_parts: NDArray[np.int64],
        variable_parts: NDArray[np.int64],
    ) -> None:
        super()._schedule_breakpoints(constant_lags, constant_parts, variable_parts)
        self._constant_lags = np.unique(constant_lags)

    def _get_engine_snapshot(self) -> Snapshot:
        def export_value(value: Any) -> Any:
            return value.cpu().numpy().copy() if isinstance(value, Tensor) else value

        newton = {
            "previous_step": [*map(export_value, self._previous_step or ())],
            "jacobian": export_value(self._jacobian),
            "factored_length": self._factored_length,
        }
        return {**super()._get_engine_snapshot(), "newton": newton}

    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        super()._restore_engine_snapshot(snapshot)
        newton = snapshot["newton"]
        if newton["previous_step"]:
            length, *arrays = newton["previous_step"]
            self._previous_step = _PreviousStep(length, *map(self._state.new_tensor, arrays))
        if newton["jacobian"] is not None:
            self._jacobian = self._state.new_tensor(newton["jacobian"])
            self._factor_matrix(newton["factored_length"])

    def _evaluate_first_stage(self) -> None:
        super()._evaluate_first_stage()
        self._previous_step = None

    def _has_overlap(self) -> bool:
        return False  # Newton's iteration has resolved it, so no fixed-point iteration follows

    def _get_step_length(self) -> float:
        starts = self._time - self._constant_lags
        ends, _ = self._find_span_ends(starts)
        limit = float((ends - starts).min(initial=self._retry_length))
        is_before_stop = self._time + limit < self._stop - self.equation.resolution
        return min(super()._get_step_length(), limit if is_before_stop else math.inf)

    def _find_span_ends(self, times: Vector) -> Vector:
        """Return the end of each of `radau.SPAN_OFFSETS` from each time's step, or infinity."""
        segments = self._solution.segments
        step_count = len(segments) - self._iteration_count
        ends = np.full((len(radau.SPAN_OFFSETS), len(times)), math.inf)
        for column, time in enumerate(times.tolist()):
            step = max(bisect.bisect(segments, time, key=attrgetter("start")) - 1, 0)
            for row, offset in enumerate(radau.SPAN_OFFSETS):
                if step + offset < step_count:
                    ends[row, column] = (
                        segments[step + offset].start + segments[step + offset].length
                    )
        return ends

    def _compute_retry_fraction(self) -> float:
        """Return the fraction of the trial step that the variable lags permit, or infinity."""
        first = self._stages[0]
        last = self._stages[-1]
        if first.lags.shape != last.lags.shape or (first.lags == last.lags).all():
            return math.inf
        times = first.lookup_times, last.lookup_times, *self._find_span_ends(first.lookup_times)
        return float(radau.compute_retry_fraction(torch.where, *map(torch.tensor, times)).min())

    def _run_odeint(self) -> None:
        """Try one step."""
        if len(self._outputs) == len(self._output_times):
            return
        self._stop = self.breakpoints.get_next_stop(self._time)
        if self._events:
            self._stop = self._events.merge_stop(self._stop)
        if self._first_stage is None:
            self._evaluate_first_stage()
        if not self._step_size >= self.equation.resolution / 4:
            raise self._make_step_failure_error(self._step_size)
        self._end = min(self._time + self._get_step_length(), self._stop)
        length = self._length = self._end - self._time
        with torch.no_grad():
            increments, progress = self._solve_stages()
            self._error_ratio = self._state.new_tensor(math.inf)
            if progress.has_converged:
                self._measure_error(self._estimate_error(increments))
        if self._error_ratio <= 1:
            fraction = self._compute_retry_fraction()
            if fraction < 1 and length > self.equation.short_step:
                self._discard_iterate()
                self._retry_length = max(fraction * length, self.equation.short_step / 2)
            else:
                self._accept_step(increments, ~progress.is_slow)
            return
        self._discard_iterate()
        self._was_rejected = True
        if length <= self.equation.short_step:
            self._probe_field(length)
        if self._error_ratio < math.inf:
            factor = radau.compute_step_factor(torch.sqrt, self._error_ratio**2)
            self._step_size = length * float(factor)
        else:
            self._jacobian = None
            if self._is_jacobian_fresh:
                self._step_size = length * radau.NEWTON_FAILURE_FACTOR

    def _solve_stages(self) -> tuple[Tensor, radau.NewtonProgress]:
        """Return the last iterate of the stage increments Z, shape (stages, size)."""
        state = self._state
        length = self._length
        increments = state.new_zeros(STAGE_COUNT, len(state))
        previous = self._previous_step
        if previous is not None and length <= radau.MAX_PREDICTOR_RATIO * previous.length:
            weights = radau.compute_predictor_weights(length / previous.length)
            increments = state.new_tensor(weights) @ previous.coefficients
        previous_residuals = torch.zeros_like(increments)
        norm = state.new_zeros(())
        count = 0
        while True:
            fields = self._evaluate_stages(increments)
            if count == 0:
                self._update_matrix(increments, fields)
            residuals = fields - self._compute_slopes(increments)
            corrections = self._solve_system(residuals)
            increments = increments + corrections
            count += 1
            magnitudes = radau.remove_roundoff(corrections, state, increments)
            errors = radau.estimate_remaining_error(
                magnitudes, residuals, previous_residuals, length
            )
            self._trial_state = state + increments[-1]
            previous_norm = norm
            norm, remaining = (
                self._compute_error_ratio(values.amax(0), self._trial_state)
                for values in (magnitudes, errors)
            )
            progress = radau.assess_iteration(count, norm, previous_norm, remaining)
            if progress.has_converged or progress.has_failed:
                return increments, progress
            previous_residuals = residuals

    def _compute_slopes(self, increments: Tensor) -> Tensor:
        return increments.new_tensor(radau.INVERSE_MATRIX / self._length) @ increments

    def _store_iterate(self, increments: Tensor) -> None:
        """Make `increments` the step's interpolant, which lookups inside the step read."""
        self._discard_iterate()
        coefficients = increments.new_tensor(radau.COEFFICIENT_WEIGHTS) @ increments
        coefficients = torch.cat([self._state[None], coefficients])
        self._solution.append_segment(DenseSegment(self._time, self._length, coefficients))
        self._iteration_count = 1

    def _evaluate_stages(self, increments: Tensor) -> Tensor:
        """Return F(Z), and keep the evaluations in `_stages`."""
        assert self._first_stage is not None
        self._store_iterate(increments)
        times = [*(self._time + radau.NODES[:-1] * self._length).tolist(), self._end]
        stages = [*map(self._evaluate_stage, times, self._state + increments, strict=True)]
        self._stages = [self._first_stage, *stages]
        return torch.stack([stage.slope for stage in stages])

    def _update_matrix(self, increments: Tensor, fields: Tensor) -> None:
        """Evaluate the Jacobian at the predicted stages and factor M, unless both can be reused."""
        length = self._length
        has_overlap = super()._has_overlap()
        is_factored = abs(self._factored_length - length) <= radau.LENGTH_TOLERANCE * length
        size = increments.numel() if has_overlap else len(self._state)
        self._is_jacobian_fresh = (
            self._jacobian is None
            or len(self._jacobian) != size
            or (has_overlap and not is_factored)
        )
        if self._is_jacobian_fresh and has_overlap:
            steps = self._select_difference_steps(increments, fields).repeat(STAGE_COUNT)
            self._jacobian = _compute_differences(self._evaluate_stages, increments, fields, steps)
        elif self._is_jacobian_fresh:
            self._jacobian = self._compute_state_jacobian(self._stages[2].time, increments[1])
        if self._is_jacobian_fresh or not is_factored:
            self._factor_matrix(length)

    def _compute_state_jacobian(self, time: float, increment: Tensor) -> Tensor:
        """Return J at `time`, and at the current state plus `increment`."""
        evaluate_field = partial(self._evaluate_field, time)
        state = self._state + increment
        field = evaluate_field(state)
        steps = self._select_difference_steps(increment[None], field)
        return _compute_differences(evaluate_field, state, field, steps)

    def _select_difference_steps(self, increments: Tensor, fields: Tensor) -> Tensor:
        """Return a perturbation of each component. One without a magnitude uses the others'."""
        scale = torch.maximum(self._state.abs(), increments.abs().amax(0))
        common_scale = torch.maximum(scale.max(), self._length * fields.abs().max())
        scale = scale.where(scale > 0, common_scale)
        return (_DIFFERENCE_STEP * scale).maximum(_DIFFERENCE_STEP**0.5 * self._tolerance.atol)

    def _factor_matrix(self, length: float) -> None:
        assert self._jacobian is not None
        jacobian = self._jacobian
        if len(jacobian) == len(self._state):
            jacobian = torch.block_diag(*[jacobian] * STAGE_COUNT)
        self._factors = _make_newton_matrix(jacobian, length)
        _factor_in_place(self._factors)
        self._factored_length = length

    def _solve_system(self, residuals: Tensor) -> Tensor:
        """Return M⁻¹ residuals."""
        assert self._factors is not None
        column = _solve_lower_factor(self._factors, residuals.reshape(-1, 1))
        return torch.linalg.solve_triangular(self._factors, column, upper=True).view_as(residuals)

    def _filter_vector(self, vector: Tensor) -> Tensor:
        """Return (γ/h − J)⁻¹ vector, which is M⁻¹ along the real eigenvector of A⁻¹."""
        return self._solve_system(vector.new_tensor(radau.EIGENVECTORS[:, :1].real) * vector)[-1]

    def _estimate_error(self, increments: Tensor) -> Tensor:
        """Return the largest of the filtered defects at θ = 0 and inside the step."""
        state = self._state
        self._store_iterate(increments)
        times = (self._time + radau.DEFECT_NODES * self._length).tolist()
        states = state + state.new_tensor(radau.DEFECT_STATE_WEIGHTS) @ increments
        stages = [self._stages[0], *map(self._evaluate_stage, times, states, strict=True)]
        # The test for crossings reads the lookups of the last stage.
        self._stages[-1] = self._evaluate_stage(self._end, state + increments[-1])
        weights = np.vstack([radau.COEFFICIENT_WEIGHTS[0], radau.DEFECT_SLOPE_WEIGHTS])
        slopes = state.new_tensor(weights / self._length) @ increments
        defects = torch.stack([stage.slope for stage in stages]) - slopes
        return torch.stack([*map(self._filter_vector, defects)]).abs().amax(0)

    def _accept_step(self, increments: Tensor, keeps_jacobian: Tensor) -> None:
        length = self._length
        previous = self._previous_step
        squared_ratio = self._error_ratio**2
        factor = radau.compute_accepted_step_factor(
            torch.where,
            torch.sqrt,
            squared_ratio,
            previous.squared_ratio if previous else squared_ratio,
            length / previous.length if previous else math.inf,
            keeps_jacobian,
        )
        coefficients = increments.new_tensor(radau.COEFFICIENT_WEIGHTS) @ increments
        if torch.is_grad_enabled():
            increments = self._attach_gradient(increments)
        first, *stages = self._stages
        rows = zip(stages, self._state + increments, self._compute_slopes(increments), strict=True)
        self._stages = [first, *(stage._replace(state=x, slope=k) for stage, x, k in rows)]
        self._previous_step = _PreviousStep(length, squared_ratio, coefficients)
        if not keeps_jacobian:
            self._jacobian = None
        self._retry_length = math.inf
        step_count = self._step_count
        try:
            self._finish_step(self._end, length * float(factor))
        finally:
            if self._step_count == step_count:  # it was split at a discontinuity, or undone
                self._previous_step = previous

    def _attach_gradient(self, increments: Tensor) -> Tensor:
        """Return the converged `increments` with the derivative M⁻¹ ∂F, for the exact M."""
        fields = self._evaluate_stages(increments)
        if not fields.requires_grad:
            return increments
        variables = increments.clone().requires_grad_()
        outputs = self._evaluate_stages(variables).flatten()
        size = len(self._state)
        identity = torch.eye(len(outputs)).to(outputs)
        # Without a lookup inside the step, one product gives a row of each stage's block.
        has_overlap = super()._has_overlap()
        seeds = identity if has_overlap else identity[:size, :size].repeat(1, STAGE_COUNT)
        gradients = [
            torch.autograd.grad(outputs, variables, seed, retain_graph=True, materialize_grads=True)
            for seed in seeds
        ]
        rows = torch.stack([gradient for (gradient,) in gradients])
        jacobian = rows.flatten(1) if has_overlap else torch.block_diag(*rows.unbind(1))
        matrix = _make_newton_matrix(jacobian, self._length)
        return increments + _StageSensitivity.apply(fields, matrix)

    def _is_probe_due(self) -> bool:
        is_due = self._was_rejected or super()._is_probe_due()
        self._was_rejected = False
        return is_due

    def _probe_field(self, length: float) -> None:
        perturbation = self._probe_perturbation
        self._probe_perturbation *= radau.compute_probe_scale(self._step_count, math.floor)
        super()._probe_field(length)
        self._probe_perturbation = perturbation

    def _apply_probe(self, length: float, slopes: list[Tensor]) -> Tensor:
        """Filter the field's response: a stiff component damps the error that it inherits."""
        if self._jacobian is None or len(self._jacobian) > len(self._state):
            # The probe does not perturb the lookups, so the filter must not contain them either.
            time = self._time + self.equation.resolution
            self._jacobian = self._compute_state_jacobian(time, torch.zeros_like(self._state))
            self._factor_matrix(length)
        first, second, third = slopes
        filtered = [self._filter_vector(second - first), 0.0, self._filter_vector(third - second)]
        atol = tolerance.apply_probe(torch.where, self._tolerance, radau.REAL_EIGENVALUE, filtered)
        return atol.clamp_max(super()._apply_probe(length, slopes))


def _make_newton_matrix(jacobian: Tensor, length: float) -> Tensor:
    """Return M = A⁻¹/h ⊗ I − ∂F/∂Z."""
    identity = torch.eye(len(jacobian) // STAGE_COUNT).to(jacobian)
    return torch.kron(jacobian.new_tensor(radau.INVERSE_MATRIX / length), identity) - jacobian


def _factor_in_place(matrix: Tensor) -> None:
    """Overwrite `matrix` with L and U. `compiler.band_lu` explains why there is no pivoting."""
    if half := len(matrix) // 2:
        leading, right = matrix[:half, :half], matrix[:half, half:]
        below, trailing = matrix[half:, :half], matrix[half:, half:]
        _factor_in_place(leading)
        right[:] = _solve_lower_factor(leading, right)
        below[:] = torch.linalg.solve_triangular(leading, below, upper=True, left=False)
        trailing -= below @ right
        _factor_in_place(trailing)


def _solve_lower_factor(factors: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factors, columns, upper=False, unitriangular=True)


def _compute_differences(
    function: Callable[[Tensor], Tensor], point: Tensor, value: Tensor, steps: Tensor
) -> Tensor:
    """Return the Jacobian of `function` at `point`, with 0 for each entry that is not finite."""
    columns = [
        (function(point + shift.view_as(point)) - value).flatten() / step
        for shift, step in zip(torch.diag(steps), steps, strict=True)
    ]
    return torch.stack(columns, 1).nan_to_num(0.0, 0.0, 0.0)
