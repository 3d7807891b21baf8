"""Code generation for the step of `fractional.collocation`, within the ordinary stepping loop."""

import math
from functools import partial

import numpy as np

from rnn_track.compiler.elementary import emit_power
from rnn_track.compiler.ir import Value
from rnn_track.solve.fractional import collocation
from rnn_track.solve.fractional.collocation import (
    NODES,
    POINTS,
    PROBE_POINTS,
    PROBE_STAGE,
    STAGE_COUNT,
    StepWeights,
)
from rnn_track.solve.fractional.native_anderson import AndersonEmitter
from rnn_track.solve.fractional.native_memory import Component, MemoryEmitter
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.stepping import IntegratorEmitter
from rnn_track.solve.native.workspace import IntegratorStatus, StepInterval
from rnn_track.solve.state import Vector
from rnn_track.solve.tolerance import ToleranceState

# An iteration evaluates the field at the probe's points, and then at the stages.
_EVALUATION_STAGES = np.array([PROBE_STAGE] * len(PROBE_POINTS) + [*range(STAGE_COUNT)])


class FractionalEmitter(IntegratorEmitter):
    """Emits `integrate` for Dᵅx = f. `orders` has α for each component of the flattened state.

    Attributes:
        stage_slopes: F, one state vector after another.
        is_resolved: Whether the last accepted step met the tolerance.
    """

    def __init__(self, functions: EquationEmitter, is_sampled: bool, orders: Vector) -> None:
        super().__init__(functions, None, is_sampled)
        functions.has_uniform_field = False  # that fast path takes Runge–Kutta steps
        code = self.code
        vectors = self.workspace.vectors
        self._stride = stride = self.workspace.padded_size
        self.memory = MemoryEmitter(self.workspace, orders)
        self._anderson = AndersonEmitter(vectors, STAGE_COUNT * stride)
        self._evaluations = vectors.allocate_elements(len(_EVALUATION_STAGES) * stride)
        self.stage_slopes = self._evaluations + len(PROBE_POINTS) * stride
        self._first_trial_state = self.workspace.allocate_vector()
        self.is_resolved = vectors.allocate_elements(1)
        self._iteration_count = vectors.allocate_elements(1)
        self._error_ratio = vectors.allocate_elements(1)

        weights = [*map(StepWeights.from_order, self.memory.distinct_orders)]
        self._integrals = code.add_constant_table(np.ravel([entry.integral for entry in weights]))
        self._defects = code.add_constant_table(np.array([entry.defect for entry in weights]))
        self._nodes = code.add_constant_table(NODES)
        self._evaluation_stages = code.add_constant_table(_EVALUATION_STAGES)

    def _emit_trial_step(self, step: StepInterval) -> Value:
        """Solve for the stages and estimate their error. Return whether the solution is valid."""
        workspace = self.workspace
        code = self.code
        self.memory.emit_update(self.stage_slopes)
        self.memory.emit_baseline(step.length)
        is_minimal = collocation.is_minimal_step(step.length, workspace.resolution.value)
        self._emit_prediction(step, is_minimal)
        threshold = collocation.ITERATION_TOLERANCE**2 * STAGE_COUNT * workspace.layout.total_size
        iteration = code.declare_variable(0)
        backtrack_count = code.declare_variable(0)
        squared_norm = code.declare_variable(math.nan)
        is_finished = code.declare_variable(False)
        workspace.newest_step.value = workspace.step_count.value
        with code.emit_loop():
            self._emit_interpolant(step)
            code.emit_break_if(is_finished.value)
            self._emit_evaluations(step)
            self._emit_image(step, iteration.value.eq(0))
            squared_norm.value = norm = self._anderson.emit_squared_residual_norm()
            is_finite = norm < math.inf
            can_backtrack = backtrack_count.value < collocation.MAX_BACKTRACKS
            with code.emit_if(~is_finite & can_backtrack & (iteration.value > 0)):
                self._anderson.emit_backtrack()
                backtrack_count.value += 1
            with code.emit_else():
                self._anderson.emit_update(iteration.value)
                iteration.value += 1
                is_last = iteration.value.eq(collocation.MAX_ITERATIONS)
                is_finished.value = (norm <= threshold) | ~is_finite | is_last
        workspace.newest_step.value = workspace.step_count.value - 1
        self._iteration_count.value = iteration.value
        error_ratio = self._emit_error_ratio()
        has_converged = (squared_norm.value <= threshold) & (error_ratio < math.inf)
        is_valid = code.declare_variable(has_converged & self.fault.value.eq(0))
        with code.emit_if(is_minimal & (error_ratio > 1.0)):
            is_valid.value &= self._emit_alignment() >= 0.0
        self._error_ratio.value = code.where(is_valid.value, error_ratio, math.inf)
        return is_valid.value

    def _emit_error_control(self, step: StepInterval, has_converged: Value) -> None:
        workspace = self.workspace
        code = self.code
        resolution = workspace.resolution.value
        is_minimal = collocation.is_minimal_step(step.length, resolution)
        with code.emit_if(is_minimal & ~has_converged):
            code.emit_return(IntegratorStatus.FAILED)
        error_ratio = self._error_ratio.value
        is_accepted = is_minimal | (error_ratio <= 1.0)
        with code.emit_if(is_accepted):
            self._emit_step_acceptance(step)
        # A step that a stop or the limit shortened a lot says little about the next step size.
        with code.emit_if(~is_accepted | (4.0 * step.length > workspace.step_size.value)):
            iteration_count = self._iteration_count.value
            workspace.step_size.value = collocation.propose_step_size(
                code.where,
                emit_power,
                step.length,
                error_ratio,
                iteration_count,
                resolution=resolution,
            )
        self.fault.value = workspace.has_invalid_lag.value = 0

    def _emit_fixed_step_acceptance(self, step: StepInterval) -> None:
        with self.code.emit_if(self._error_ratio.value.eq(math.inf)):
            self.code.emit_return(IntegratorStatus.FAILED)
        self.error_norm.emit_tolerance_update(step.length)
        self._emit_step_acceptance(step)

    def _emit_step_acceptance(self, step: StepInterval) -> None:
        workspace = self.workspace
        super()._emit_step_acceptance(step)
        last_slope = self.stage_slopes + (STAGE_COUNT - 1) * self._stride
        workspace.emit_copy(workspace.slopes[0], last_slope)
        self.is_resolved.value = self._error_ratio.value <= 1.0

    def _needs_dense_output(self, step: StepInterval) -> Value:
        return self.code.as_value(True)  # for the next step's prediction

    def _emit_prediction(self, step: StepInterval, is_minimal: Value) -> None:
        """Start from the last step's interpolant if that is reliable, or else from the state."""
        workspace = self.workspace
        code = self.code
        theta = (step.end - workspace.dense_start.value) * workspace.dense_rate.value
        is_near = theta <= collocation.MAX_PREDICTION_THETA
        can_extrapolate = is_near & ~is_minimal & self.is_resolved.value.ne(0.0)
        for stage in code.emit_range(STAGE_COUNT):
            workspace.emit_copy(workspace.stage_state, workspace.state)
            with code.emit_if(can_extrapolate):
                self.emit_interpolation(step.start + self._nodes[stage] * step.length)
            workspace.emit_copy(
                self._anderson.iterate + stage * self._stride, workspace.stage_state
            )

    def _emit_interpolant(self, step: StepInterval) -> None:
        """Make the iterate the current step's interpolant, which a short lag reads."""
        workspace = self.workspace
        rate = 1.0 / step.length
        for offset, width in workspace.iterate_chunks():
            state = workspace.state.load(offset, width)
            for stage, secant in enumerate(workspace.slopes[1:]):
                stage_state = self._anderson.iterate.load(stage * self._stride + offset, width)
                secant[offset] = (stage_state - state) * rate
            workspace.trial_state[offset] = stage_state
        if self.ring.is_used:
            self.ring.emit_step_store(step.end, step.length)

    def _emit_evaluations(self, step: StepInterval) -> None:
        """Fill `_evaluations` from the iterate. This overwrites the first secant."""
        workspace = self.workspace
        code = self.code
        resolution = workspace.resolution.value
        end_time = self.emit_stage_time(step, STAGE_COUNT)
        for row in code.emit_range(len(_EVALUATION_STAGES)):
            row = code.as_value(row)
            stage = self._evaluation_stages[row]
            stage_time = step.start + self._nodes[stage] * step.length
            time = code.declare_variable(code.where(stage < STAGE_COUNT - 1, stage_time, end_time))
            workspace.emit_copy(
                workspace.stage_state, self._anderson.iterate + stage * self._stride
            )
            with code.emit_if(row < len(PROBE_POINTS)):
                point = row + PROBE_POINTS[0]
                time.value = collocation.perturb_time(stage_time, point, resolution)
                self._emit_perturbation(point)
            with code.emit_if(row.eq(len(PROBE_POINTS))):  # only this iterate's stages can fault
                self.fault.value = workspace.has_invalid_lag.value = 0
            self._emit_lookup_time_copy(self.functions.penultimate_lookup_times)
            self.functions.emit_field_call(time.value, 1, workspace.stage_state)
            workspace.emit_copy(self._evaluations + row * self._stride, workspace.slopes[1])

    def _emit_perturbation(self, point: Value) -> None:
        """Move `workspace.stage_state` to a point of the probe."""
        workspace = self.workspace
        code = self.code
        floor = partial(code.emit_instruction, "floor")
        for offset, width in workspace.iterate_chunks():
            index = code.make_constant(np.arange(width, dtype=float)) + offset
            state = workspace.stage_state.load(offset, width)
            workspace.stage_state[offset] = collocation.perturb_state(state, index, point, floor)

    def _emit_image(self, step: StepInterval, is_first: Value) -> None:
        """Compute the right side of the collocation equation, and each component's weight."""
        workspace = self.workspace
        code = self.code
        memory = self.memory
        anderson = self._anderson
        for component in memory.iterate_components(workspace.layout.total_size):
            offset = component.offset
            slopes = memory.load_rows(self.stage_slopes, offset)
            images = self._emit_collocation_states(component, slopes)[:STAGE_COUNT]
            magnitude = abs(images[0])
            for value in images[1:] + memory.load_rows(anderson.iterate, offset):
                magnitude = magnitude.clamp_min(abs(value))
            is_ordinary = code.as_value(component.loop_index) >= memory.fractional_count
            probes = memory.load_rows(self._evaluations, offset, len(PROBE_POINTS))
            step_power = memory.step_powers[component.order_index]
            weight = 1.0 / collocation.compute_error_scale(
                code.where,
                ToleranceState(workspace.atol[offset], workspace.phase[offset]),
                workspace.rtol.value,
                workspace.state[offset],
                magnitude,
                code.where(is_ordinary, step.length * workspace.slopes[0][offset], 0.0),
                [step_power * slope for slope in (slopes[PROBE_STAGE], *probes)],
            )
            for stage, image in enumerate(images):
                anderson.image[stage * self._stride + offset] = image
                anderson.weights[stage * self._stride + offset] = weight
        with code.emit_if(is_first):
            last_image = anderson.image + (STAGE_COUNT - 1) * self._stride
            workspace.emit_copy(self._first_trial_state, last_image)

    def _emit_collocation_states(self, component: Component, slopes: list[Value]) -> list[Value]:
        """Return b + hᵅ Σ A F of one component, at each of `POINTS`."""
        memory = self.memory
        count = len(POINTS)
        table = self._integrals + component.order_index * (STAGE_COUNT * count)
        terms = [slope * table.load(stage * count, count) for stage, slope in enumerate(slopes)]
        integral = memory.step_powers[component.order_index] * sum(terms[1:], terms[0])
        baseline = memory.load_rows(memory.baseline, component.offset, count)
        return [value + integral.take_lanes(point) for point, value in enumerate(baseline)]

    def _emit_error_ratio(self) -> Value:
        """Return the root mean square of the local error, divided by the tolerance."""
        workspace = self.workspace
        memory = self.memory
        total = self.code.declare_variable(0.0)
        for component in memory.iterate_components(workspace.layout.total_size):
            offset = component.offset
            state = workspace.state[offset]
            slopes = memory.load_rows(self.stage_slopes, offset)
            checks = self._emit_collocation_states(component, slopes)[STAGE_COUNT:]
            error = collocation.estimate_error(
                [value - state for value in memory.load_rows(self._anderson.iterate, offset)],
                [value - state for value in checks],
                workspace.slopes[0][offset],
                slopes,
                memory.step_powers[component.order_index] * self._defects[component.order_index],
            )
            ratio = error * self._anderson.weights[offset]
            total.value += ratio * ratio
        return self.code.emit_instruction("sqrt", total.value / workspace.layout.total_size)

    def _emit_alignment(self) -> Value:
        """Return the product of the step and its first iterate: see `is_minimal_step`."""
        workspace = self.workspace
        anderson = self._anderson
        total = self.code.declare_variable(0.0)
        for component in self.memory.iterate_components(workspace.layout.total_size):
            offset = component.offset
            state = workspace.state[offset]
            weight = anderson.weights[offset]
            first = self._first_trial_state[offset]
            final = workspace.trial_state[offset]
            total.value += (weight * (first - state)) * (weight * (final - state))
        return total.value
