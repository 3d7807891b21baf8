"""Code generation for the steps of the Radau IIA method. `solve.radau` has the formulas."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.compiler.trace import TracedProgram
from rnn_track.solve import radau, tolerance
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.jacobian import JacobianEmitter
from rnn_track.solve.native.newton_matrix import NewtonMatrixEmitter
from rnn_track.solve.native.span_limit import SpanLimitEmitter
from rnn_track.solve.native.stepping import IntegratorEmitter
from rnn_track.solve.native.workspace import IntegratorStatus, StepInterval, emit_weighted_sum
from rnn_track.solve.radau import STAGE_COUNT
from rnn_track.solve.state import Vector
from rnn_track.solve.tolerance import PROBE_INTERVAL, PROBE_MIN_ERROR_RATIO, ToleranceState


class RadauEmitter(IntegratorEmitter):
    """Emits `integrate` with implicit steps. All of its state is in `workspace.vectors`.

    Args:
        functions: The equation's generated functions.
        field: The traced field.
        inputs: The values of its inputs.
    """

    def __init__(
        self, functions: EquationEmitter, field: TracedProgram, inputs: Sequence[Tensor]
    ) -> None:
        super().__init__(functions, tape=None, is_sampled=False)
        workspace = self.workspace
        vectors = workspace.vectors
        code = self.code
        self._sqrt = partial(code.emit_instruction, "sqrt")
        self.jacobian = JacobianEmitter(functions, field, inputs)
        self.matrix = NewtonMatrixEmitter(self.jacobian)

        # These and the matrix pass from one step to the next, and are contiguous for snapshots.
        self._has_jacobian = vectors.allocate_elements(1)
        self._previous_length = vectors.allocate_elements(1)  # 0 after a stop
        self._previous_squared_ratio = vectors.allocate_elements(1)
        self._previous_coefficients = self._allocate_stage_vectors()
        self._persistent_slice = slice(self.matrix.is_coupled.offset, vectors.size)

        self._increments = self._allocate_stage_vectors()
        self._residuals = self._allocate_stage_vectors()
        self._previous_residuals = self._allocate_stage_vectors()
        self._corrections = self._allocate_stage_vectors()
        self._error = workspace.allocate_vector()
        self._remaining_error = workspace.allocate_vector()
        self._squared_ratio = vectors.allocate_elements(1)
        self._is_jacobian_fresh = vectors.allocate_elements(1)  # evaluated for this trial step
        self._is_newton_slow = vectors.allocate_elements(1)
        self._was_rejected = vectors.allocate_elements(1)  # an earlier trial of this step
        self._retry_length = vectors.allocate_elements(1)  # limits only this step; 0 is no limit

        self._scratch_end = vectors.size

        defect_columns = radau.DEFECT_NODES, radau.DEFECT_STATE_WEIGHTS, radau.DEFECT_SLOPE_WEIGHTS
        self._defect_table = code.add_constant_table(np.column_stack(defect_columns).ravel())
        self._span_limit = SpanLimitEmitter(functions, field)
        with code.define_function("filter", "int") as self._filter:
            self.matrix.emit_filter(Pointer(vectors, self._filter.parameters[0]))
        with code.define_function("measure_error", "int", "float") as self._measure_error:
            offset, length = self._measure_error.parameters
            error = Pointer(vectors, offset)
            self._squared_ratio.value = self.error_norm.emit_squared_error_ratio(error.load, length)

    def export_state(self, vectors: Vector) -> dict[str, Any]:
        """Return the matrix and the predictor in the buffer `vectors`, for a snapshot."""
        return {"layout": self._describe_layout(), "values": vectors[self._persistent_slice].copy()}

    def load_state(self, vectors: Vector, state: dict[str, Any]) -> None:
        """Invert `export_state`. With another layout, the next step computes both anew."""
        has_same_layout = np.array_equal(state["layout"], self._describe_layout())
        vectors[self._persistent_slice] = state["values"] if has_same_layout else 0.0
        vectors[self._persistent_slice.stop : self._scratch_end] = 0.0

    def _describe_layout(self) -> NDArray[np.int64]:
        structure = self.jacobian.structure
        start = self._persistent_slice.start
        sizes = [self._persistent_slice.stop - start, self.matrix.storage.offset - start]
        return np.array([*sizes, structure.lower, structure.upper, *structure.components])

    def _allocate_stage_vectors(self) -> list[Pointer]:
        """Allocate one state vector for each stage, at equal distances."""
        return [self.workspace.allocate_vector() for _ in range(STAGE_COUNT)]

    def _emit_first_stage(self) -> None:
        super()._emit_first_stage()
        self._previous_length.value = 0.0

    def _emit_step_selection(self) -> StepInterval:
        """Apply the span limit, and keep the proposed step size for the steps after it."""
        step_size = self.workspace.step_size
        proposal = step_size.value
        length = proposal.clamp_max(self._span_limit.emit_max_length())
        retry_length = self._retry_length.value
        step_size.value = self.code.where(
            retry_length > 0.0, length.clamp_max(retry_length), length
        )
        step = super()._emit_step_selection()
        step_size.value = proposal
        return step

    def _emit_trial_step(self, step: StepInterval) -> Value:
        """Solve for the stage increments, and return whether Newton's iteration converged."""
        workspace = self.workspace
        code = self.code
        self._emit_predictor(step)
        self._is_jacobian_fresh.value = 0.0
        workspace.has_overlap.value = 0
        workspace.newest_step.value = workspace.step_count.value
        count = code.declare_variable(0)
        previous_norm = code.declare_variable(0.0)
        has_converged = code.declare_variable(False)
        has_finished = code.declare_variable(False)
        with code.emit_loop():
            self._emit_interpolant_store(step)
            code.emit_break_if(has_finished.value)
            self._emit_residuals(step)
            with code.emit_if(count.value.eq(0)):
                self._emit_matrix_update(step)
            self.matrix.emit_solution(self._residuals, self._corrections)
            self._emit_correction(step)
            count.value += 1
            norm = self._sqrt(self._emit_squared_ratio(self._error, step))
            remaining = code.declare_variable(0.0)
            with code.emit_if(count.value > 1):
                remaining.value = self._sqrt(self._emit_squared_ratio(self._remaining_error, step))
            progress = radau.assess_iteration(
                count.value, norm, previous_norm.value, remaining.value
            )
            previous_norm.value = norm
            has_converged.value = progress.has_converged
            has_finished.value = progress.has_converged | progress.has_failed
            self._is_newton_slow.value = progress.is_slow
        workspace.newest_step.value = workspace.step_count.value - 1
        return has_converged.value

    def _emit_predictor(self, step: StepInterval) -> None:
        """Extrapolate the previous step's interpolant to the stages."""
        code = self.code
        ratio = step.length / self._previous_length.value
        weights = radau.compute_predictor_weights(
            code.where(ratio <= radau.MAX_PREDICTOR_RATIO, ratio, 0.0)
        )
        self._emit_combinations(self._increments, weights, self._previous_coefficients)

    def _emit_combinations(
        self, targets: Sequence[Pointer], weights: Any, sources: Sequence[Pointer]
    ) -> None:
        """Emit targets = weights · sources, for lists of state vectors."""
        for offset, width in self.workspace.iterate_chunks():
            values = [source.load(offset, width) for source in sources]
            for target, row in zip(targets, weights, strict=True):
                target[offset] = emit_weighted_sum(row, values)

    def _emit_stage_slopes(self, targets: Sequence[Pointer], step: StepInterval) -> None:
        """Store the slopes A⁻¹Z/h of the collocation polynomial."""
        rate = 1.0 / step.length
        weights = [[rate * weight for weight in row] for row in radau.INVERSE_MATRIX.tolist()]
        self._emit_combinations(targets, weights, self._increments)

    def _emit_interpolant_store(self, step: StepInterval) -> None:
        """Make the current iterate the step's result, which lookups inside the step read."""
        self._emit_stage_slopes(self.workspace.slopes[1:], step)
        if self.ring.is_used:
            self.ring.emit_step_store(step.end, step.length)

    def _emit_stage_point(self, step: StepInterval, stage: Value | int) -> Value:
        """Store the state of `stage` in `workspace.stage_state`, and return its time."""
        first, second, third = (self.emit_stage_time(step, 1 + i) for i in range(STAGE_COUNT))
        index = self.code.as_value(stage)
        self._emit_state_sum(self.workspace.stage_state, _select_stage(self._increments, stage))
        return self.code.where(index.eq(0), first, self.code.where(index.eq(1), second, third))

    def _emit_state_sum(self, target: Pointer, increment: Pointer) -> None:
        workspace = self.workspace
        for offset, width in workspace.iterate_chunks():
            target[offset] = workspace.state.load(offset, width) + increment.load(offset, width)

    def _emit_field_call(self, time: Value, state: Pointer) -> Pointer:
        """Evaluate the field, and return its address. The slope of stage 1 is overwritten."""
        self.functions.emit_field_call(time, 1, state)
        return self.workspace.slopes[1]

    def _emit_residuals(self, step: StepInterval) -> None:
        """Store F(Z) − A⁻¹Z/h."""
        workspace = self.workspace
        for residual, slope in zip(self._residuals, workspace.slopes[1:], strict=True):
            workspace.emit_copy(residual, slope)
        for stage in self.code.emit_range(STAGE_COUNT):
            time = self._emit_stage_point(step, stage)
            field = self._emit_field_call(time, workspace.stage_state)
            residual = _select_stage(self._residuals, stage)
            for offset, width in workspace.iterate_chunks():
                residual[offset] = field.load(offset, width) - residual.load(offset, width)

    def _emit_matrix_update(self, step: StepInterval) -> None:
        """Evaluate the Jacobian at the predicted stages and factor M, unless both can be reused."""
        code = self.code
        matrix = self.matrix
        has_overlap = self.workspace.has_overlap.value.ne(0)
        is_factored = (
            abs(matrix.factored_length.value - step.length) <= radau.LENGTH_TOLERANCE * step.length
        )
        is_stale = self._has_jacobian.value.eq(0.0) | matrix.is_coupled.value.ne(has_overlap)
        is_stale = is_stale | (has_overlap & ~is_factored)
        self._has_jacobian.value = 1.0
        self._is_jacobian_fresh.value = is_stale
        with code.emit_if(~has_overlap & (is_stale | ~is_factored)):
            matrix.emit_decoupled_update(self._emit_stage_point(step, 1), step.length, is_stale)
        if self.ring.is_used:
            with code.emit_if(has_overlap & is_stale):
                matrix.emit_coupled_reset(step.length)
                for stage in code.emit_range(STAGE_COUNT):
                    matrix.emit_coupled_stage(stage, self._emit_stage_point(step, stage))
                matrix.emit_coupled_factorization()

    def _emit_correction(self, step: StepInterval) -> None:
        """Add the corrections to Z. Store the largest one, and the largest remaining error."""
        workspace = self.workspace
        stages = self._increments, self._corrections, self._residuals, self._previous_residuals
        for offset, width in workspace.iterate_chunks(workspace.moving_parts):
            state = workspace.state.load(offset, width)
            magnitudes = []
            errors = []
            for increments, corrections, residuals, previous in zip(*stages, strict=True):
                correction = corrections.load(offset, width)
                increment = increments[offset] = increments.load(offset, width) + correction
                residual = residuals.load(offset, width)
                magnitudes.append(radau.remove_roundoff(correction, state, increment))
                errors.append(
                    radau.estimate_remaining_error(
                        magnitudes[-1], residual, previous.load(offset, width), step.length
                    )
                )
                previous[offset] = residual
            workspace.trial_state[offset] = state + increment
            self._error[offset] = reduce(Value.clamp_min, magnitudes)
            self._remaining_error[offset] = reduce(Value.clamp_min, errors)

    def _emit_squared_ratio(self, error: Pointer, step: StepInterval) -> Value:
        self.code.emit_call(self._measure_error, error.offset, step.length)
        return self._squared_ratio.value

    def _emit_error_estimate(self, step: StepInterval) -> None:
        """Store the largest of the filtered defects at θ = 0 and inside the step in `_error`."""
        workspace = self.workspace
        code = self.code
        defect, increment, saved_slope = self._corrections
        self._emit_combinations([self._error], [self.tableau.b_error], workspace.slopes)
        code.emit_call(self._filter, self._error.offset)
        workspace.emit_copy(saved_slope, workspace.slopes[1])
        workspace.newest_step.value = workspace.step_count.value
        end_time = self.emit_stage_time(step, STAGE_COUNT)
        for point in code.emit_range(len(radau.DEFECT_NODES)):
            row = self._defect_table + point * (1 + 2 * STAGE_COUNT)
            state_weights = [row[1 + stage] for stage in range(STAGE_COUNT)]
            slope_weights = [row[1 + STAGE_COUNT + i] / step.length for i in range(STAGE_COUNT)]
            weights = [state_weights, slope_weights]
            self._emit_combinations([increment, defect], weights, self._increments)
            self._emit_state_sum(workspace.stage_state, increment)
            time = (step.start + row[0] * step.length).clamp_max(end_time)
            field = self._emit_field_call(time, workspace.stage_state)
            self._emit_combinations([defect], [[-1.0, 1.0]], [defect, field])
            code.emit_call(self._filter, defect.offset)
            for offset, width in workspace.iterate_chunks():
                error = abs(defect.load(offset, width))
                largest = abs(self._error.load(offset, width)).clamp_min(error)
                self._error[offset] = largest + 0.0 * error  # NaN if either one is
        if self.functions.variable_lookup_count:  # the test for crossings reads these two points
            self._emit_lookup_time_copy(self.functions.penultimate_lookup_times)
            self._emit_field_call(end_time, workspace.trial_state)
        workspace.newest_step.value = workspace.step_count.value - 1
        workspace.emit_copy(workspace.slopes[1], saved_slope)

    def _emit_error_control(self, step: StepInterval, has_converged: Value) -> None:
        workspace = self.workspace
        code = self.code
        estimate = code.declare_variable(math.inf)
        with code.emit_if(has_converged):
            self._emit_error_estimate(step)
            estimate.value = self._emit_squared_ratio(self._error, step)
        squared_ratio = estimate.value
        is_valid = (squared_ratio < math.inf) & self.fault.value.eq(0)
        must_probe = code.declare_variable(step.length <= workspace.short_step.value)
        with code.emit_if(is_valid & (squared_ratio <= 1.0)):
            fraction = self._span_limit.emit_retry_fraction()
            with code.emit_if((fraction < 1.0) & (step.length > workspace.short_step.value)):
                self._retry_length.value = (fraction * step.length).clamp_min(
                    0.5 * workspace.short_step.value
                )
            with code.emit_else():
                self._emit_accepted_step(step, squared_ratio)
                is_due = (workspace.step_count.value & (PROBE_INTERVAL - 1)).eq(0)
                is_due = is_due & (squared_ratio > PROBE_MIN_ERROR_RATIO**2)
                must_probe.value = is_due | self._was_rejected.value.ne(0.0)
                self._was_rejected.value = 0.0
        with code.emit_else():
            self._was_rejected.value = 1.0
            with code.emit_if(is_valid):
                self.error_norm.emit_prediction(self._error.load)
                factor = radau.compute_step_factor(self._sqrt, squared_ratio)
                workspace.step_size.value = step.length * factor
            with code.emit_else():
                self._has_jacobian.value = 0.0
                with code.emit_if(self._is_jacobian_fresh.value.ne(0.0)):
                    workspace.step_size.value = step.length * radau.NEWTON_FAILURE_FACTOR
        with code.emit_if(~(workspace.step_size.value >= 0.25 * workspace.resolution.value)):
            code.emit_return(IntegratorStatus.FAILED)
        with code.emit_if(must_probe.value & (workspace.probe_perturbation.value > 0.0)):
            self._emit_probe(step.length)
        # An overlong step can give an invalid stage, so a fault only rejects the step.
        self.fault.value = workspace.has_invalid_lag.value = 0

    def _emit_accepted_step(self, step: StepInterval, squared_ratio: Value) -> None:
        """Accept `step`, and prepare the predictor and the size of the next one."""
        workspace = self.workspace
        code = self.code
        self._emit_step_acceptance(step)
        keeps_jacobian = self._is_newton_slow.value.eq(0.0)
        factor = radau.compute_accepted_step_factor(
            code.where,
            self._sqrt,
            squared_ratio,
            self._previous_squared_ratio.value,
            step.length / self._previous_length.value,
            keeps_jacobian,
        )
        # A step that a stop or the limit shortened a lot says little about the next step size.
        with code.emit_if(4.0 * step.length > workspace.step_size.value):
            workspace.step_size.value = step.length * factor
        self._retry_length.value = 0.0
        self._has_jacobian.value = keeps_jacobian
        self._previous_length.value = step.length
        self._previous_squared_ratio.value = squared_ratio
        weights = radau.COEFFICIENT_WEIGHTS.tolist()
        self._emit_combinations(self._previous_coefficients, weights, self._increments)

    def _emit_probe(self, length: Value) -> None:
        """Probe the field, and filter its response: a stiff component damps what it inherits."""
        workspace = self.workspace
        code = self.code
        # The probe does not perturb the lookups, so the filter must not contain them either.
        with code.emit_if(self.matrix.is_coupled.value.ne(0.0)):
            workspace.emit_copy(workspace.stage_state, workspace.state)
            time = workspace.time.value + workspace.resolution.value
            self.matrix.emit_decoupled_update(time, length, is_stale=code.as_value(True))
        previous_atol, *differences = self._corrections
        workspace.emit_copy(previous_atol, workspace.atol)
        perturbation = workspace.probe_perturbation.value
        workspace.probe_perturbation.value = perturbation * radau.compute_probe_scale(
            workspace.step_count.value, partial(code.emit_instruction, "floor")
        )
        self.error_norm.emit_probe(length)
        workspace.probe_perturbation.value = perturbation
        weights = [[-1.0, 1.0, 0.0], [0.0, -1.0, 1.0]]
        self._emit_combinations(differences, weights, workspace.slopes[1:])
        for difference in differences:
            code.emit_call(self._filter, difference.offset)
        for offset, width in workspace.iterate_chunks():
            previous = ToleranceState(
                previous_atol.load(offset, width), workspace.phase.load(offset, width)
            )
            first, second = (difference.load(offset, width) for difference in differences)
            atol = tolerance.apply_probe(
                code.where, previous, radau.REAL_EIGENVALUE, [first, 0.0, second]
            )
            workspace.atol[offset] = atol.clamp_max(workspace.atol.load(offset, width))


def _select_stage(vectors: Sequence[Pointer], stage: Value | int) -> Pointer:
    """Return vectors[stage] for a run-time index."""
    return vectors[0] + stage * (vectors[1].offset - vectors[0].offset)
