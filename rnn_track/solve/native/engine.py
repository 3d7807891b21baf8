"""The Python driver of a kernel: it initializes the buffers and handles each returned status."""

import math
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import Error, InputError
from rnn_track.solve import failures
from rnn_track.solve.equation import Equation
from rnn_track.solve.event_schedule import EventSchedule
from rnn_track.solve.integration import Integration, select_initial_step
from rnn_track.solve.native.event_buffers import NativeEventRecord
from rnn_track.solve.native.kernel import KernelInputs, SolverKernel
from rnn_track.solve.native.memory import KernelBuffers
from rnn_track.solve.native.programs import ProgramTensors
from rnn_track.solve.native.workspace import IntegratorStatus
from rnn_track.solve.snapshot import (
    Snapshot,
    StoredSteps,
    concatenate_parts,
    split_into_named_parts,
)
from rnn_track.solve.state import Vector, flatten_parts
from rnn_track.solve.tolerance import ToleranceState

MAX_HISTORY_BYTES = 2**33
_TIME_SLICE_SECONDS = 0.05  # the target time between returns to Python
_STEP_LOG_SIZE = 1 << 12
_SECONDS_PER_OPERATION = 2e-11  # an estimate for one scalar operation in generated code
_SNAPSHOT_SCALARS = {  # snapshot key → attribute of `Workspace`
    "time": "time",
    "steps": "step_count",
    "step": "step_size",
    "log2_last_error": "log2_previous_error",
    "grid_points_passed": "grid_index",
    "whole_steps_since": "uniform_since",
    "had_zero_lag": "has_zero_lag",
    "last_step_start": "dense_start",
    "last_step_rate": "dense_rate",
}


def adapt_budget(budget: int, elapsed_seconds: float) -> int:
    """Return the iterations that fill a time slice, if `budget` of them took `elapsed_seconds`."""
    return math.ceil(budget * (_TIME_SLICE_SECONDS / max(elapsed_seconds, _TIME_SLICE_SECONDS / 8)))


class NativeIntegration(Integration):
    """An integration in machine code, of one equation or of `lane_count` members in lockstep."""

    engine = "native"

    def __init__(
        self,
        equation: Equation,
        kernel: SolverKernel,
        kernel_inputs: KernelInputs,
        constants: ProgramTensors = (),
        lane_count: int = 1,
    ) -> None:
        functions = kernel.code.functions
        (function,) = (function for function in functions if function.name == "integrate")
        super().__init__(equation, _SECONDS_PER_OPERATION * function.operation_count)
        self.kernel = kernel
        self.workspace = kernel.workspace
        self.buffers = KernelBuffers(kernel, lane_count)
        self.constants = constants
        self._lane_count = lane_count
        self._iterations_per_slice = math.ceil(_TIME_SLICE_SECONDS / 8 / self._seconds_per_step)
        self._get_schedule = lru_cache(maxsize=8)(  # for `restart`
            lambda lags: EventSchedule(equation, np.array(lags), kernel.event_structure)
        )
        self._initialize_buffers(kernel_inputs)

    @property
    def time(self) -> float:
        return self.buffers[self.workspace.time]

    @property
    def steps(self) -> int:
        return self.buffers[self.workspace.step_count]

    @property
    def may_record_gradients(self) -> bool:
        return self.kernel.tape is not None

    def add_stops(self, times: Vector) -> None:
        super().add_stops(times)
        self.load_breakpoints()

    def set_state(self, time: float, state: Tensor) -> None:
        """Set the current time and the flattened state."""
        workspace = self.workspace
        self.buffers[workspace.time] = time
        for vector in (workspace.state, workspace.dense_coefficients[0]):
            self.buffers.write_vector(vector, state.detach().numpy())
        self._set_tolerance(self.equation.initialize_tolerance(state.detach().numpy()))
        self.load_breakpoints()

    def set_output_times(self, times: Vector) -> None:
        """Allocate `outputs` for `times`, which `run_kernel` then fills."""
        buffers = self.buffers
        array = buffers.allocate_buffer(
            "outputs", len(times) * self.equation.output_layout.total_size
        )
        self.outputs = torch.from_numpy(array.reshape(len(times), -1, *array.shape[1:]))
        buffers.set_buffer("times", times.copy())
        buffers[self.workspace.output_index] = 0
        buffers[self.workspace.output_count] = len(times)

    def load_breakpoints(self) -> None:
        """Copy the current breakpoints to the kernel's buffers."""
        buffers = self.buffers
        workspace = self.workspace
        stops = self.breakpoints.stops
        discontinuities = self.breakpoints.discontinuities
        buffers.set_buffer("stops", stops)
        buffers.set_buffer("discontinuities", np.append(discontinuities, math.inf))
        buffers[workspace.next_stop_index] = int(stops[:-1].searchsorted(self.time, "right"))
        buffers[workspace.discontinuity_count] = len(discontinuities)

    def run_kernel(self) -> IntegratorStatus:
        """Integrate until all outputs are written or the tape is full."""
        buffers = self.buffers
        workspace = self.workspace
        while True:
            # An adaptive run first evaluates its slope, from which the initial step follows.
            has_step_size = buffers[workspace.step_size] > 0
            budget = int(min(self._iterations_per_slice, max(self.max_steps - self.steps, 0) + 1))
            if self._step_times is not None:
                budget = min(budget, _STEP_LOG_SIZE)
            buffers[workspace.iteration_budget] = budget if has_step_size else 0
            start_time = perf_counter()
            status = self._call_integrator()
            if status is IntegratorStatus.PAUSED and not has_step_size:
                vectors = self._get_step_vectors()
                step_size = select_initial_step(self.equation, vectors.state, vectors.slope)
                buffers[workspace.step_size] = step_size
            elif status is IntegratorStatus.PAUSED:
                self._iterations_per_slice = adapt_budget(budget, perf_counter() - start_time)
            elif status is IntegratorStatus.RING_FULL:
                self._reserve_ring_slots(2 * buffers.ring_capacity)
            elif status is IntegratorStatus.EVENT_LOG_FULL and self.event_record:
                self.event_record.set_log(self.event_record.get_log())
            elif status is IntegratorStatus.DISCONTINUITY_CROSSED:
                self._split_step()
            elif status is IntegratorStatus.FAILED:
                raise self._diagnose_failure()
            else:
                return status
            self._check_step_budget()

    def evaluate_slope_and_outputs(self) -> tuple[Vector, Vector] | None:
        """Return both at the current time and state, or None if a lag or index is invalid."""
        if self.event_record:
            self.event_record.state.next_stop.value = math.inf
        self.set_output_times(np.array([self.time, math.inf]))
        if self.buffers.call_function("integrate") is not IntegratorStatus.PAUSED:
            return None
        return self.buffers.read_vector(self.workspace.slopes[0]), self.outputs[0].numpy()

    def evaluate_event(self, event_index: int) -> tuple[Vector, Vector] | None:
        """Fire one event now. Return the new state and its conditions, or None if that fails."""
        assert self.event_record is not None
        state = self.event_record.state
        for index, cell in state.next_times.items():
            cell.value = self.time if index == event_index else math.inf
        state.is_pending[event_index].value = state.scan_length.value = 1.0
        self.set_output_times(np.array([self.time]))
        if self.buffers.call_function("integrate") is not IntegratorStatus.DONE:
            return None
        levels = [float(condition.level.value) for condition in state.conditions.values()]
        return self.buffers.read_vector(self.workspace.state), np.array(levels)

    def _call_integrator(self) -> IntegratorStatus:
        """Run the generated code until it returns, and record its steps if that is requested."""
        buffers = self.buffers
        if self._step_times is None:
            return buffers.call_function("integrate")
        step_log = buffers.allocate_buffer("step_log", _STEP_LOG_SIZE)
        step_log[:] = math.nan
        buffers[self.workspace.step_log_mask] = _STEP_LOG_SIZE - 1
        status = buffers.call_function("integrate")
        self._step_times.append(step_log[~np.isnan(step_log)])
        return status

    def _initialize_run(self) -> None:
        kernel = self.kernel
        kernel_inputs = kernel.pack_inputs(kernel.programs.prepare_inputs(self.constants))
        if not kernel.is_valid_for(kernel_inputs):
            raise InputError(
                "restart cannot apply a change of integer tensors, or of the Jacobian's sparsity: "
                "call start again"
            )
        self.buffers.clear_run_state()
        self._initialize_buffers(kernel_inputs)

    def _initialize_buffers(self, kernel_inputs: KernelInputs) -> None:
        equation = self.equation
        kernel = self.kernel
        buffers = self.buffers
        workspace = self.workspace
        settings = equation.settings
        self.kernel_inputs = kernel_inputs
        buffers.arrays["float_inputs"][:] = kernel_inputs.floats.detach().numpy()
        buffers.arrays["int_inputs"][:] = kernel_inputs.ints.numpy()
        lags = self._check_lags(kernel_inputs.field_lags)
        output_lags = self._check_lags(kernel_inputs.output_lags)
        parts = kernel.constant_lookup_parts
        condition_lags = output_lags[len(output_lags) + len(lags) - len(parts) :]
        tracked_lags = np.append(lags, condition_lags)
        self._schedule_breakpoints(tracked_lags, parts, kernel.variable_lookup_parts)
        if kernel.events:
            schedule = self._get_schedule(tuple(tracked_lags.tolist()))
            self.event_record = NativeEventRecord(equation, schedule, kernel.events, buffers)
        max_lag = max(lags.max(initial=0), output_lags.max(initial=0))
        self.history_window = settings.max_delay if kernel.has_variable_lags else max_lag
        self.history_window += 4 * equation.resolution
        for scalar, value in {
            workspace.start_time: equation.start,
            workspace.uniform_since: equation.start,
            workspace.resolution: equation.resolution,
            workspace.rtol: settings.rtol,
            workspace.short_step: equation.short_step,
            workspace.max_step: equation.step_limit.max_step,
            workspace.intervals_per_step: equation.step_limit.intervals_per_step,
            workspace.previous_time: equation.start,
            workspace.previous_output_time: equation.start,
            workspace.max_delay: settings.max_delay,
            workspace.history_window: self.history_window,
            workspace.min_lag: float(lags[lags > equation.resolution].min(initial=math.inf)),
            workspace.has_zero_lag: bool((lags <= equation.resolution).any()),
            workspace.step_size: settings.step_size,
            workspace.log2_previous_error: -10.0,
            workspace.pinned_time: math.inf,
            workspace.newest_step: -1,
            workspace.ring_mask: buffers.ring_capacity - 1,
        }.items():
            buffers[scalar] = value
        if self._lane_count == 1:
            self.set_state(equation.start, flatten_parts(equation.initial_state))
        self._reserve_ring_slots(max(buffers.ring_capacity, 16))

    def _get_engine_snapshot(self) -> Snapshot:
        buffers = self.buffers
        workspace = self.workspace
        layout = self.equation.layout
        radau = self.kernel.radau
        slope = buffers.read_vector(workspace.slopes[0])
        interpolant = np.stack([*map(buffers.read_vector, workspace.dense_coefficients)])
        return {
            **{key: buffers[getattr(workspace, name)] for key, name in _SNAPSHOT_SCALARS.items()},
            "state": split_into_named_parts(layout, buffers.read_vector(workspace.state)),
            "slope": split_into_named_parts(layout, slope)
            if buffers[workspace.has_first_slope]
            else None,
            "previous_time": buffers[workspace.previous_time],
            "previous_output": buffers[workspace.previous_output_time],
            "last_step": split_into_named_parts(layout, interpolant),
            "past": self._export_past(),
            "lookup_times": self._get_first_lookup_times().copy(),
            "steps_last_read": buffers.arrays["cursors"].copy(),
            **({"newton": radau.export_state(buffers.arrays["vectors"])} if radau else {}),
        }

    def _export_past(self) -> StoredSteps | None:
        earliest_time = min(self.time, self._last_output_time)
        if self.workspace.tableau.is_adaptive:  # the last step may be undone
            earliest_time = min(earliest_time, self.buffers[self.workspace.previous_time])
        min_end_time = earliest_time - self.history_window
        return self.buffers.export_steps(min_end_time)

    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        buffers = self.buffers
        workspace = self.workspace
        layout = self.equation.layout
        past = snapshot["past"]
        if past is not None:
            self._reserve_ring_slots(max(buffers.ring_capacity, len(past["end"])))
        for key, name in _SNAPSHOT_SCALARS.items():
            buffers[getattr(workspace, name)] = snapshot[key]
        buffers[workspace.newest_step] = self.steps - 1
        # Snapshots of release 0.1.0 lack these entries, and the past that undoing a step needs.
        buffers[workspace.previous_time] = snapshot.get("previous_time", self.time)
        previous_output: Any = snapshot.get("previous_output", snapshot["last_output"])
        buffers[workspace.previous_output_time] = previous_output
        buffers[workspace.is_crossing_resolved] = buffers[workspace.has_overlap] = 0
        if past is not None:
            buffers.load_steps(past)
        buffers.write_vector(workspace.state, concatenate_parts(layout, snapshot["state"]))
        interpolant = concatenate_parts(layout, snapshot["last_step"])
        for vector, values in zip(workspace.dense_coefficients, interpolant, strict=True):
            buffers.write_vector(vector, values)
        # A kernel with different lookups evaluates the slope again, which changes its rounding.
        lookup_times = self._get_first_lookup_times()
        has_same_lookups = len(snapshot["lookup_times"]) == len(lookup_times)
        has_first_slope = snapshot["slope"] is not None and has_same_lookups
        buffers[workspace.has_first_slope] = has_first_slope
        if has_first_slope:
            buffers.write_vector(workspace.slopes[0], concatenate_parts(layout, snapshot["slope"]))
            lookup_times[:] = snapshot["lookup_times"]
        if self.kernel.radau:
            self.kernel.radau.load_state(buffers.arrays["vectors"], snapshot["newton"])
        # The cursors only decide which of two steps a lookup on their common knot reads.
        cursors = buffers.arrays["cursors"]
        saved_cursors = snapshot["steps_last_read"]
        cursors[:] = saved_cursors if len(saved_cursors) == len(cursors) else 0
        self.load_breakpoints()

    def _compute_outputs(self, times: Vector) -> Tensor:
        self.set_output_times(times)
        self.run_kernel()
        return self.outputs

    def _get_completed_outputs(self) -> Tensor:
        return self.outputs[: self.buffers[self.workspace.output_index]]

    def _get_step_vectors(self) -> failures.StepVectors:
        workspace = self.workspace
        vectors = workspace.state, workspace.slopes[0], workspace.trial_state
        return failures.StepVectors(*map(self.buffers.read_vector, vectors))

    def _get_tolerance(self) -> ToleranceState:
        vectors = self.workspace.atol, self.workspace.phase
        return ToleranceState(*map(self.buffers.read_vector, vectors))

    def _set_tolerance(self, tolerance: ToleranceState) -> None:
        workspace = self.workspace
        self.buffers.write_vector(workspace.atol, tolerance.atol)
        self.buffers.write_vector(workspace.phase, tolerance.phase)
        self.buffers[workspace.probe_perturbation] = self._get_probe_perturbation(tolerance)

    def _get_first_lookup_times(self) -> Vector:
        """Return a view of the variable lookups' delayed times at the step's first stage."""
        functions = self.kernel.functions
        return self.buffers.get_view(functions.first_lookup_times)[
            : functions.variable_lookup_count
        ]

    def _estimate_step_count(self, duration: float) -> float:
        """Return an approximate upper bound for `duration`, or infinity if there is none."""
        equation = self.equation
        step_size = 0.0 if equation.settings.events else equation.settings.step_size
        duration = min(duration, equation.end - equation.start)
        return duration // step_size + len(self.breakpoints.stops) + 3 if step_size else math.inf

    def _reserve_ring_slots(self, min_slots: int, extra_steps: int = 0) -> None:
        """Grow the ring buffer to `min_slots`, or to the history window plus `extra_steps`."""
        ring = self.buffers.ring
        if not ring.is_used:
            return
        window_steps = self._estimate_step_count(self.history_window) + extra_steps
        required = min(window_steps, self._estimate_step_count(math.inf))
        slot_count = max(
            min_slots, int(required) if math.isfinite(required) else 2**13 // ring.stride
        )
        slot_count = 1 << (slot_count - 1).bit_length()
        if 8 * slot_count * ring.stride > MAX_HISTORY_BYTES:
            raise InputError(
                f"At t={self.time:.6g}, the stored past needs more than {MAX_HISTORY_BYTES >> 30} "
                "GiB. Bound variable lags with max_delay, or use larger steps."
            )
        if slot_count > self.buffers.ring_capacity:
            self.buffers.grow_ring(slot_count)

    def _split_step(self) -> None:
        """Handle a trial step in which a lookup crossed a discontinuity."""
        buffers = self.buffers
        functions = self.kernel.functions
        initial_times = self._get_first_lookup_times()
        final_times = buffers.get_view(functions.penultimate_lookup_times)[: 2 * len(initial_times)]
        end = buffers[self.workspace.trial_end_time]
        was_split = self.breakpoints.split_step(self.time, end, initial_times, final_times)
        buffers[self.workspace.is_crossing_resolved] = not was_split
        self.load_breakpoints()

    def _diagnose_failure(self) -> Exception:
        """Return the error for the status FAILED."""
        buffers = self.buffers
        workspace = self.workspace
        if self._lane_count > 1:
            return Error("one of the members in lockstep failed")
        event_error = self.event_record and self.event_record.find_error(self.time)
        if event_error and not buffers[self.kernel.functions.loops.fault]:
            return event_error
        error = self._make_step_failure_error(buffers[workspace.step_size])
        if failures.has_diverged(self.equation, buffers.read_vector(workspace.state)):
            return error
        if buffers[workspace.has_invalid_lag]:
            return failures.make_invalid_lag_error(
                self.equation, buffers[workspace.invalid_lag_time], buffers[workspace.invalid_lag]
            )
        if buffers[self.kernel.functions.loops.fault]:
            return InputError(
                f"At t={self.time:.6g}, an index is out of range, or an integer is divided by 0."
            )
        return error
