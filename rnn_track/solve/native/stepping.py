"""Code generation for the Runge–Kutta loop: stages, step size control and outputs."""

import math
from contextlib import AbstractContextManager, nullcontext

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.solve.methods import (
    FIXED_STEP_ITERATIONS,
    ITERATION_TOLERANCE,
    MAX_ITERATIONS,
)
from rnn_track.solve.native.error_norm import ErrorNormEmitter
from rnn_track.solve.native.events import EventEmitter
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.tape import Tape
from rnn_track.solve.native.workspace import IntegratorStatus, StepInterval, emit_weighted_sum
from rnn_track.solve.step_limit import StepLimit
from rnn_track.solve.tolerance import PROBE_INTERVAL, PROBE_MIN_ERROR_RATIO

# The PI step size controller, with Hairer's gains, which damp oscillation at the stability limit:
# factor = SAFETY · error_ratio^(−ERROR_EXPONENT) · previous_error_ratio^PREVIOUS_ERROR_EXPONENT
SAFETY = 0.9
FACTOR_MIN = 0.2
FACTOR_MAX = 10.0
ERROR_EXPONENT = 0.17
PREVIOUS_ERROR_EXPONENT = 0.04

_BITS_OF_ONE = 1023 << 52  # the bit pattern of the float64 1.0


class IntegratorEmitter:
    """Emits `integrate`, which runs until all outputs are written or it needs Python.

    Attributes:
        events: The emitter of the equation's events, if it has any.
    """

    events: EventEmitter | None = None

    def __init__(self, functions: EquationEmitter, tape: Tape | None, is_sampled: bool) -> None:
        self.functions = functions
        self.tape = tape
        self.is_sampled = is_sampled
        self.workspace = functions.workspace
        self.ring = functions.ring
        self.fault = functions.loops.fault
        self.code = self.workspace.code
        self.tableau = self.workspace.tableau
        self.error_norm = ErrorNormEmitter(functions)

    def emit_integration_loop(self) -> None:
        workspace = self.workspace
        code = self.code
        has_fast_path = self.functions.has_uniform_field and not self.tape and not self.is_sampled
        with code.define_function("integrate", exported=True), self._emit_main_loop():
            if has_fast_path:
                self._emit_fixed_step_loop()
            self._emit_outputs_and_events()
            with code.emit_if(workspace.has_first_slope.value.eq(0)):
                self._emit_first_stage()
            with code.emit_if(workspace.iteration_budget.value <= 0):
                code.emit_return(IntegratorStatus.PAUSED)
            step = self._emit_step_selection()
            with code.emit_if(
                ~self._is_uniform_step(step) if has_fast_path else code.as_value(True)
            ):
                self._emit_reservations()
                has_converged = self._emit_trial_step(step)
                if self.tableau.is_adaptive:
                    self._emit_error_control(step, has_converged)
                else:
                    self._emit_fixed_step_acceptance(step)

    def emit_stage_time(self, step: StepInterval, stage: int) -> Value:
        """Return the time of a stage. At a stop, it lies just inside the step."""
        if self.tableau.c[stage] < 1:
            return step.start + self.tableau.c[stage] * step.length
        resolution = self.workspace.resolution.value
        return self.code.where(step.ends_at_stop, step.end - resolution, step.end)

    def emit_dense_output(self, step: StepInterval) -> None:
        """Store the interpolant of `step` in `workspace.dense_coefficients`."""
        workspace = self.workspace
        workspace.dense_start.value = step.start
        workspace.dense_rate.value = 1.0 / step.length
        for offset, width in workspace.iterate_chunks(workspace.dense_parts):
            values = workspace.emit_coefficients(offset, width, step.length)
            for coefficient, value in zip(workspace.dense_coefficients, values, strict=True):
                coefficient[offset] = value

    def emit_interpolation(self, time: Value) -> Value:
        """Store the state at `time` in `workspace.stage_state`, and return θ."""
        workspace = self.workspace
        return workspace.emit_interpolation(workspace.stage_state, time, workspace.dense_parts)

    def emit_state_time(self, output_time: Value) -> Value:
        """Return the time of the state that an output returns."""
        if self.events is None:
            return output_time
        return output_time.clamp_max(self.events.state.termination_time.value)

    def _emit_main_loop(self) -> AbstractContextManager[None]:
        """Return the loop over the steps, after copying the held parts that stages never write."""
        workspace = self.workspace
        workspace.emit_copy(workspace.trial_state, workspace.state, workspace.held_parts)
        return self.code.emit_loop()

    def _emit_outputs_and_events(self) -> None:
        """Write the outputs before the current time, fire its events, and write those at it."""
        if self.events is None:
            self._emit_outputs()
            return
        with self.code.emit_loop():
            self.events.emit_failure_check()
            self._emit_outputs()
            self.code.emit_break_if(~self.events.dispatcher.is_due(self.workspace.time.value))
            self.events.emit_firing()

    def _emit_fixed_step_loop(self) -> None:
        """Emit the fast path: uniform steps between outputs and stops, with no ring search."""
        workspace = self.workspace
        code = self.code
        with code.emit_loop():
            step = self._emit_step_selection()
            code.emit_break_if(~self._is_uniform_step(step) | workspace.has_first_slope.value.eq(0))
            must_pause = workspace.iteration_budget.value <= 0
            code.emit_break_if(must_pause | (self._emit_next_output_time() <= step.start))
            end = self._emit_next_grid_time()
            step = StepInterval(step.start, end, code.as_value(False), workspace.step_size.value)
            self._emit_reservations()
            self._emit_stages(step, is_uniform=True)
            self.ring.emit_step_store(step.end, step.length)
            self._emit_fixed_step_acceptance(step)

    def _is_uniform_step(self, step: StepInterval) -> Value:
        """Return whether `step` has the full size, and its lookups read only earlier such steps."""
        workspace = self.workspace
        margin = 2.0 * workspace.step_size.value
        has_long_lags = (workspace.min_lag.value > margin) & workspace.has_zero_lag.value.eq(0)
        is_candidate = has_long_lags & ~step.ends_at_stop
        earliest_start = workspace.uniform_since.value + workspace.history_window.value + margin
        return is_candidate & (step.start > earliest_start)

    def _emit_reservations(self) -> None:
        """Reserve one iteration, one tape entry and one ring buffer slot for the next step."""
        self.workspace.iteration_budget.value -= 1
        if self.tape:
            self.tape.emit_capacity_check()
        if self.ring.is_used:
            self.ring.emit_slot_reservation()

    def _emit_outputs(self) -> None:
        """Write each remaining output up to the current time."""
        workspace = self.workspace
        code = self.code
        with code.emit_loop():
            output_time = self._emit_next_output_time()
            if self.tableau.is_adaptive:
                self._emit_step_undo(output_time)
            time = self.emit_state_time(output_time)
            code.emit_break_if(time > workspace.time.value)
            if self.events:
                is_current = time >= workspace.time.value - workspace.resolution.value
                code.emit_break_if(is_current & self.events.dispatcher.is_due(workspace.time.value))
            workspace.previous_output_time.value = output_time
            self.emit_interpolation(time)
            self.functions.emit_observer_call(time, workspace.output_index.value)
            self._emit_fault_check()
            workspace.output_index.value += 1
            with code.emit_if(workspace.output_index.value >= workspace.output_count.value):
                code.emit_return(IntegratorStatus.DONE)
            workspace.iteration_budget.value -= 1
            with code.emit_if(
                workspace.iteration_budget.value < -1
            ):  # the first output never pauses
                code.emit_return(IntegratorStatus.PAUSED)

    def _load_step_limit(self) -> StepLimit:
        workspace = self.workspace
        return StepLimit(
            workspace.max_step.value, workspace.intervals_per_step.value, workspace.resolution.value
        )

    def _emit_step_undo(self, output_time: Value) -> None:
        """Undo the last step if it is too long for the interval before `output_time`."""
        workspace = self.workspace
        code = self.code
        start = workspace.previous_time.value
        end = workspace.time.value
        previous_output = workspace.previous_output_time.value
        limit = self._load_step_limit()
        with code.emit_if(
            limit.must_undo_step(code.where, start, end, previous_output, output_time)
        ):
            # The step contains an output, so its interpolant is stored.
            initial_state = workspace.dense_coefficients[0]
            workspace.emit_copy(workspace.state, initial_state, workspace.dense_parts)
            workspace.time.value = start
            workspace.step_count.value -= 1
            workspace.newest_step.value -= 1
            workspace.has_first_slope.value = 0
            previous_stop_index = (workspace.next_stop_index.value - 1).clamp_min(0)
            with code.emit_if(workspace.stops[previous_stop_index] > start):
                workspace.next_stop_index.value = previous_stop_index
            if self.tape:
                self.tape.emit_entry_removal()
            if self.events:
                self.events.emit_step_undo()

    def _emit_first_stage(self) -> None:
        """Evaluate the first stage after a stop, as the limit from the right."""
        workspace = self.workspace
        time = workspace.time.value + workspace.resolution.value
        self.functions.emit_field_call(time, 0, workspace.state)
        self._emit_fault_check()
        self._emit_lookup_time_copy(self.functions.first_lookup_times)
        workspace.has_first_slope.value = 1

    def _emit_fault_check(self) -> None:
        with self.code.emit_if(self.fault.value.ne(0).any()):
            self.code.emit_return(IntegratorStatus.FAILED)

    def _emit_step_selection(self) -> StepInterval:
        """Return the next step: the proposed one, or one that ends at the next stop."""
        workspace = self.workspace
        code = self.code
        start = workspace.time.value
        length = workspace.step_size.value
        stop = workspace.stops[workspace.next_stop_index.value]
        if self.events:
            stop = self.events.dispatcher.merge_stop(stop)
        if self.tableau.is_adaptive:
            max_length = self._load_step_limit().compute_max_length(
                code.where,
                start,
                workspace.previous_output_time.value,
                self._emit_next_output_time(),
            )
            length = length.clamp_max(max_length)
            # Steps as long as the lag cost less than iterating a slightly longer one.
            lag = workspace.min_lag.value
            length = code.where((length > lag) & (length < 3.0 * lag), lag, length)
            end = start + length
            tolerance = (0.01 * length).clamp_max(max_length - length + workspace.resolution.value)
        else:
            end = self._emit_next_grid_time()
            tolerance = workspace.resolution.value
        ends_at_stop = end + tolerance >= stop
        end = code.where(ends_at_stop, stop, end)
        return StepInterval(start, end, ends_at_stop | self.is_sampled, end - start)

    def _emit_next_grid_time(self) -> Value:
        workspace = self.workspace
        start = workspace.start_time.value
        return start + (workspace.grid_index.value + 1) * workspace.step_size.value

    def _emit_next_output_time(self) -> Value:
        return self.workspace.output_times[self.workspace.output_index.value]

    def _emit_trial_step(self, step: StepInterval) -> Value:
        """Compute the stages, iterating if a lookup falls inside `step`.

        Returns:
            False if the fixed-point iteration did not converge.
        """
        workspace = self.workspace
        code = self.code
        if not self.ring.is_used:
            self._emit_stages(step)
            return code.as_value(True)

        def emit_iterate_change(offset: Value | int, width: int) -> Value:
            trial = workspace.trial_state.load(offset, width)
            return trial - workspace.previous_iterate.load(offset, width)

        iteration_count = code.declare_variable(0)
        has_converged = code.declare_variable(True)
        workspace.has_overlap.value = 0
        with code.emit_loop():
            self._emit_stages(step)
            self.ring.emit_step_store(step.end, step.length)
            code.emit_break_if(workspace.has_overlap.value.eq(0))
            iteration_count.value += 1
            if self.tableau.is_adaptive:
                change = self.error_norm.emit_squared_error_ratio(emit_iterate_change, step.length)
                is_repeated = iteration_count.value > 1
                has_converged.value = is_repeated & (change <= ITERATION_TOLERANCE**2)
                code.emit_break_if(has_converged.value | iteration_count.value.eq(MAX_ITERATIONS))
                workspace.emit_copy(workspace.previous_iterate, workspace.trial_state)
            else:
                code.emit_break_if(iteration_count.value.eq(FIXED_STEP_ITERATIONS))
            workspace.newest_step.value = workspace.step_count.value
        workspace.newest_step.value = workspace.step_count.value - 1
        return has_converged.value

    def _emit_stages(self, step: StepInterval, is_uniform: bool = False) -> None:
        """Evaluate every stage but the first, which leaves the step's result in `trial_state`."""
        workspace = self.workspace
        tableau = self.tableau
        for stage in range(1, len(tableau.c)):
            if stage == len(tableau.c) - 1:
                self._emit_lookup_time_copy(self.functions.penultimate_lookup_times)
            workspace.emit_stage_state(
                workspace.trial_state, tableau.a[stage], step.length, workspace.moving_parts
            )
            time = self.emit_stage_time(step, stage)
            is_needed = self._needs_last_slope(step) if stage == len(tableau.c) - 1 else None
            with nullcontext() if is_needed is None else self.code.emit_if(is_needed):
                self.functions.emit_field_call(time, stage, workspace.trial_state, is_uniform)

    def _emit_error_control(self, step: StepInterval, has_converged: Value) -> None:
        """Accept or reject an adaptive step, and adapt the step size."""
        workspace = self.workspace
        code = self.code

        def emit_error_estimate(offset: Value | int, width: int) -> Value:
            slopes = [slope.load(offset, width) for slope in workspace.slopes]
            return step.length * emit_weighted_sum(self.tableau.b_error or (), slopes)

        squared_ratio = self.error_norm.emit_squared_error_ratio(emit_error_estimate, step.length)
        is_valid = has_converged & self.fault.value.eq(0)
        clamped_ratio = code.where(is_valid & (squared_ratio < 1e30), squared_ratio, 1e30) + 1e-30
        log2_error = 0.5 * _approximate_log2(clamped_ratio)
        must_probe = code.declare_variable(step.length <= workspace.short_step.value)
        with code.emit_if(is_valid & (squared_ratio <= 1.0)):
            self._emit_step_acceptance(step)
            is_due = (workspace.step_count.value & (PROBE_INTERVAL - 1)).eq(0)
            must_probe.value = is_due & (squared_ratio > PROBE_MIN_ERROR_RATIO**2)
            previous_term = PREVIOUS_ERROR_EXPONENT * workspace.log2_previous_error.value
            factor = SAFETY * _approximate_exp2(previous_term - ERROR_EXPONENT * log2_error)
            # A step that a stop or the limit shortened a lot says little about the next step size.
            with code.emit_if(4.0 * step.length > workspace.step_size.value):
                workspace.step_size.value = step.length * factor.clamp_max(FACTOR_MAX)
                workspace.log2_previous_error.value = log2_error.clamp_min(math.log2(1e-4))
        with code.emit_else():
            with code.emit_if(is_valid & (squared_ratio < math.inf)):
                self.error_norm.emit_prediction(emit_error_estimate)
            factor = SAFETY * _approximate_exp2(-ERROR_EXPONENT * log2_error)
            workspace.step_size.value = step.length * factor.clamp_min(FACTOR_MIN)
        with code.emit_if(~(workspace.step_size.value >= 0.25 * workspace.resolution.value)):
            code.emit_return(IntegratorStatus.FAILED)
        with code.emit_if(must_probe.value & (workspace.probe_perturbation.value > 0.0)):
            self.error_norm.emit_probe(step.length)
        # An overlong step can give an invalid stage, so a fault only rejects the step.
        self.fault.value = workspace.has_invalid_lag.value = 0

    def _emit_fixed_step_acceptance(self, step: StepInterval) -> None:
        """Accept a fixed step, or return FAILED if it faulted or its result is not finite."""
        has_failed = ~self._is_finite_vector(self.workspace.trial_state) | self.fault.value.ne(0)
        with self.code.emit_if(has_failed.any()):
            self.code.emit_return(IntegratorStatus.FAILED)
        self._emit_step_acceptance(step)

    def _emit_step_acceptance(self, step: StepInterval) -> None:
        """Advance the time, the state and the counters to the end of `step`."""
        workspace = self.workspace
        code = self.code
        if self.functions.variable_lookup_count:
            self._emit_crossing_check(step)
        whole_step = step
        event_time = code.as_value(math.inf)
        if self.events and self.events.state.conditions:
            self.emit_dense_output(step)
            step, event_time = self.events.emit_step_truncation(step)
        else:
            with code.emit_if(self._needs_dense_output(step)):
                self.emit_dense_output(step)
        if self.tape:
            self.tape.emit_entry_store(whole_step, event_time)
        if self.tableau.is_adaptive:
            self.error_norm.emit_tolerance_update(step.length)
            workspace.previous_time.value = step.start
            workspace.step_log[workspace.step_count.value & workspace.step_log_mask.value] = (
                step.end
            )
        workspace.emit_copy(workspace.state, workspace.trial_state, workspace.moving_parts)
        workspace.emit_copy(
            workspace.slopes[0], workspace.slopes[-1], workspace.moving_parts
        )  # FSAL
        self._emit_lookup_time_copy(self.functions.first_lookup_times)
        workspace.time.value = step.end
        workspace.newest_step.value = workspace.step_count.value
        workspace.step_count.value += 1
        with code.emit_if(step.ends_at_stop):
            stop_index = workspace.next_stop_index
            stop_index.value += step.end.eq(workspace.stops[stop_index.value])
            workspace.has_first_slope.value = 0
            if not self.tableau.is_adaptive:
                is_off_grid = self._emit_next_grid_time() > step.end + workspace.resolution.value
                workspace.grid_index.value -= is_off_grid.to("int")
                with code.emit_if(is_off_grid):
                    workspace.uniform_since.value = step.end + workspace.step_size.value
        if not self.tableau.is_adaptive:
            workspace.grid_index.value += 1

    def _needs_dense_output(self, step: StepInterval) -> Value:
        output_time = self._emit_next_output_time()
        if self.events is None or self.tableau.is_adaptive:  # which may have to undo the step
            return output_time <= step.end
        is_at_end = output_time >= step.end - self.workspace.resolution.value
        return (output_time <= step.end) & ~(is_at_end & self.events.dispatcher.is_due(step.end))

    def _needs_last_slope(self, step: StepInterval) -> Value | None:
        """Return whether the slope at the end of `step` is read, or None if it always is."""
        if (
            self.events is None
            or self.events.state.conditions
            or self.tableau.is_adaptive
            or self.tape
            or self.functions.variable_lookup_count
            or self.ring.coefficient_offsets.keys() & set(self.workspace.moving_parts)
        ):
            return None
        return ~step.ends_at_stop | self._needs_dense_output(step)

    def _emit_crossing_check(self, step: StepInterval) -> None:
        """Return to Python if a variable lookup's time crosses a discontinuity during `step`."""
        workspace = self.workspace
        code = self.code
        functions = self.functions
        with code.emit_if(workspace.is_crossing_resolved.value.eq(0)):
            for lookup in code.emit_range(functions.variable_lookup_count):
                first = functions.first_lookup_times[lookup]
                penultimate = functions.penultimate_lookup_times[lookup]
                last = functions.last_lookup_times[lookup]
                earliest = first.clamp_max(penultimate).clamp_max(last)
                discontinuity = self._emit_discontinuity_search(earliest)
                latest = first.clamp_min(penultimate).clamp_min(last)
                has_moved = latest - earliest > workspace.resolution.value  # more than by rounding
                with code.emit_if(has_moved & (discontinuity < latest)):
                    workspace.trial_end_time.value = step.end
                    code.emit_return(IntegratorStatus.DISCONTINUITY_CROSSED)
        workspace.is_crossing_resolved.value = 0

    def _emit_discontinuity_search(self, time: Value) -> Value:
        """Return the first discontinuity at or after `time`, or infinity, by binary search."""
        workspace = self.workspace
        code = self.code
        low = code.declare_variable(0)
        high = code.declare_variable(workspace.discontinuity_count.value)
        with code.emit_loop():
            code.emit_break_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            is_before = workspace.discontinuities[middle] < time
            low.value = code.where(is_before, middle + 1, low.value)
            high.value = code.where(is_before, high.value, middle)
        return workspace.discontinuities[low.value]

    def _emit_lookup_time_copy(self, target: Pointer) -> None:
        """Copy the variable lookups' times in the most recent stage to `target`."""
        for offset, width in self.code.iterate_chunks(self.functions.variable_lookup_count, 8):
            target[offset] = self.functions.last_lookup_times.load(offset, width)

    def _is_finite_vector(self, vector: Pointer) -> Value:
        total = self.workspace.emit_state_sum(
            lambda offset, width: vector.load(offset, width) * 0.0, self.workspace.moving_parts
        )
        return total.eq(0.0)


def _approximate_log2(x: Value) -> Value:
    """Return log₂ x within 0.09, from its bits. Step control needs no more, and pow is slow."""
    return (x.bitcast("int") - _BITS_OF_ONE) * 2.0**-52


def _approximate_exp2(x: Value) -> Value:
    """Invert `_approximate_log2`."""
    return ((x * 2.0**52).to("int") + _BITS_OF_ONE).bitcast("float")
