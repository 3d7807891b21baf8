"""The driver for members that run in parallel with independent steps, in SIMD lanes or on a GPU."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rnn_track.compiler.ir import Pointer
from rnn_track.errors import DivergenceError
from rnn_track.solve.ensemble import MemberResults, annotate_member_error, run_member
from rnn_track.solve.integration import select_initial_step
from rnn_track.solve.native.batches import MemberBatch
from rnn_track.solve.native.engine import MAX_HISTORY_BYTES
from rnn_track.solve.native.memory import RUN_STATE_BUFFERS, SCALAR_BUFFERS
from rnn_track.solve.native.workspace import IntegratorStatus
from rnn_track.solve.state import State, Vector

_RUNNABLE = -1  # instead of an `IntegratorStatus`: the next launch runs this member
_TABLE_BUFFERS = {"stops", "event_table"}  # their lengths depend on the lags
_MAX_STEPS_PER_LAUNCH = 20_000  # so that Python can handle Ctrl-C
_MAX_ELEMENTS_PER_TRANSFER = 2**22  # of the outputs, from the device to the host


class MaskedBatch(ABC):
    """The buffers of the members `indices` of `batch`, with a status that masks each member.

    Every buffer except the output times has shape (size, members). Members with equal lags are
    initialized from one ordinary integration.
    """

    xp: Any  # the array module: NumPy or CuPy

    def __init__(
        self, batch: MemberBatch, indices: Sequence[int], times: Vector, ring_capacity: int = 0
    ) -> None:
        self.batch = batch
        self._indices = indices
        self._times = times
        workspace = self._workspace = batch.kernel.workspace
        self._ring_stride = batch.kernel.functions.ring.stride
        member_count = len(indices)
        host_arrays: dict[str, Any] = {}
        group_tables = defaultdict(list)
        for columns in batch.group_by_lags(indices):
            with annotate_member_error(batch.first_index + indices[columns[0]]):
                run = batch.create_integration(indices[columns[0]])
            run.buffers[workspace.output_count] = len(times)
            # The error control alone handles the discontinuities that variable lags propagate.
            run.buffers[workspace.discontinuity_count] = 0
            for name in SCALAR_BUFFERS:
                array = run.buffers.arrays[name]
                host_arrays.setdefault(name, np.empty((len(array), member_count), array.dtype))
                host_arrays[name][:, columns] = array[:, None]
            for name in _TABLE_BUFFERS & run.buffers.arrays.keys():
                group_tables[name].append((columns, run.buffers.arrays[name]))
            ring_capacity = max(ring_capacity, run.buffers.ring_capacity)
        self._max_steps = run.max_steps

        for name, tables in group_tables.items():
            host_arrays[name] = np.zeros((max(len(table) for _, table in tables), member_count))
            for columns, table in tables:
                host_arrays[name][: len(table), columns] = table[:, None]
        host_arrays["discontinuities"] = np.full((1, member_count), math.inf)
        host_arrays["times"] = times
        host_arrays["float_inputs"] = batch.kernel_inputs.floats.numpy()[indices].T
        host_arrays["int_inputs"] = batch.kernel_inputs.ints.numpy()[indices].T
        sizes = {
            "ring": ring_capacity * self._ring_stride,
            "outputs": len(times) * batch.equation.output_layout.total_size,
        }
        self.arrays = {}
        for name, array in run.buffers.arrays.items():
            if name in host_arrays:
                self.arrays[name] = self._allocate_zeros(name, host_arrays[name].shape, array.dtype)
                self.arrays[name][:] = self.xp.asarray(host_arrays[name])
            else:
                shape = sizes.get(name, len(array)), member_count
                self.arrays[name] = self._allocate_zeros(name, shape, array.dtype)
        self._state_offsets = self.xp.asarray(run.buffers.state_offsets)
        self._initial_states = batch.initial_states.numpy()[indices].T
        tolerance = batch.equation.initialize_tolerance(self._initial_states)
        for vector, values in (
            (workspace.state, self._initial_states),
            (workspace.dense_coefficients[0], self._initial_states),
            (workspace.atol, tolerance.atol),
            (workspace.phase, tolerance.phase),
        ):
            self.arrays["vectors"][self._state_offsets + vector.offset] = self.xp.asarray(values)

    @property
    def ring_capacity(self) -> int:
        return len(self.arrays["ring"]) // self._ring_stride

    def solve_members(self, member_count: int | None = None) -> Iterator[MemberResults]:
        """Yield the results of the first `member_count` members. Any others only pad the lanes."""
        is_done = self._run_members()[:member_count] == IntegratorStatus.DONE
        outputs = self.arrays["outputs"][:, :member_count]
        time_count = len(self._times)
        ensemble_indices = self.batch.first_index + np.array(self._indices)
        chunk_size = max(_MAX_ELEMENTS_PER_TRANSFER // len(outputs), 1)

        def fetch_outputs(columns: Any) -> torch.Tensor:
            flat = self._copy_to_host(outputs.T[self.xp.asarray(columns)])
            return torch.from_numpy(flat).unflatten(1, (time_count, -1))

        (done_columns,) = is_done.nonzero()
        for start in range(0, len(done_columns), chunk_size):
            columns = done_columns[start : start + chunk_size]
            results = self.batch.equation.unflatten_outputs(fetch_outputs(columns))
            yield MemberResults(ensemble_indices[columns].tolist(), results)
        for column in (~is_done).nonzero()[0].tolist():
            resume = partial(self._resume_member, column, fetch_outputs([column])[0])
            yield run_member(int(ensemble_indices[column]), resume, time_count)

    @abstractmethod
    def _allocate_zeros(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a buffer in the memory layout that the generated code expects."""

    @abstractmethod
    def _copy_to_host(self, array: Any) -> NDArray[Any]:
        """Return `array` as a NumPy array."""

    @abstractmethod
    def _launch_kernel(self, status: Any) -> None:
        """Run `integrate` for each member whose `status` is negative, and update that status."""

    def _get_max_ring_bytes(self) -> int:
        return MAX_HISTORY_BYTES

    def _run_members(self) -> NDArray[Any]:
        """Return each member's status, once it is done or cannot continue in the batch."""
        xp = self.xp
        workspace = self._workspace
        equation = self.batch.equation
        status = xp.full(len(self._indices), _RUNNABLE, np.int64)
        steps_per_launch = int(min(_MAX_STEPS_PER_LAUNCH, self._max_steps))
        # An adaptive run first evaluates its slope, from which the initial step follows.
        budget = 0 if workspace.tableau.is_adaptive else steps_per_launch
        while bool((status == _RUNNABLE).any()):
            self.batch.raise_if_cancelled()
            self._get_scalars(workspace.iteration_budget)[:] = budget
            self._get_scalars(workspace.ring_mask)[:] = self.ring_capacity - 1
            self._launch_kernel(status)
            if not budget:
                rows = self._state_offsets + workspace.slopes[0].offset
                slopes = self._copy_to_host(self.arrays["vectors"][rows])
                step_sizes = select_initial_step(equation, self._initial_states, slopes)
                self._get_scalars(workspace.step_size)[:] = xp.asarray(step_sizes)
            budget = steps_per_launch

            can_continue = status == int(IntegratorStatus.PAUSED)
            is_ring_full = status == int(IntegratorStatus.RING_FULL)
            if bool(is_ring_full.any()) and self._try_grow_buffer("ring"):
                can_continue |= is_ring_full
            is_log_full = status == int(IntegratorStatus.EVENT_LOG_FULL)
            if bool(is_log_full.any()) and self._try_grow_buffer("event_log"):
                assert self.batch.kernel.events is not None
                self._get_scalars(self.batch.kernel.events.log_capacity)[:] *= 2
                can_continue |= is_log_full
            step_counts = self._get_scalars(workspace.step_count)
            elapsed = self._get_scalars(workspace.time) - equation.start
            is_slow = step_counts * (equation.end - equation.start) > self._max_steps * elapsed
            status[can_continue & ~(is_slow & (step_counts > steps_per_launch // 2))] = _RUNNABLE
        return self._copy_to_host(status)

    def _try_grow_buffer(self, name: str) -> bool:
        """Double a buffer as `KernelBuffers.grow_ring` does, if the memory allows."""
        old_array = self.arrays[name]
        if 2 * old_array.nbytes > self._get_max_ring_bytes():
            return False
        size, member_count = old_array.shape
        new_array = self._allocate_zeros(name, (2 * size, member_count), old_array.dtype)
        new_array[:size] = new_array[size:] = old_array
        self.arrays[name] = new_array
        return True

    def _resume_member(self, column: int, outputs: torch.Tensor) -> State:
        """Continue a failed or slow member as an ordinary integration, which diagnoses errors."""
        workspace = self._workspace
        run = self.batch.create_integration(self._indices[column])
        buffers = run.buffers
        growing_buffers = {"ring", "event_log"} & self.arrays.keys()
        for name in growing_buffers:
            buffers.allocate_buffer(name, len(self.arrays[name]))
        for name in (*RUN_STATE_BUFFERS, *growing_buffers):
            array = buffers.arrays[name]  # a GPU's scratch buffer may be longer
            array[:] = self._copy_to_host(self.arrays[name][: len(array), column])
        buffers[workspace.ring_mask] = self.ring_capacity - 1
        run.load_breakpoints()
        output_index = buffers[workspace.output_index]
        run.set_output_times(self._times)
        run.outputs[:output_index] = outputs[:output_index]
        buffers[workspace.output_index] = output_index
        try:
            run.run_kernel()
        except DivergenceError as error:
            completed_outputs = run.outputs[: buffers[workspace.output_index]]
            error.partial = run.equation.unflatten_outputs(completed_outputs)
            raise
        return run.equation.unflatten_outputs(run.outputs)

    def _get_scalars(self, scalar: Pointer) -> Any:
        """Return a view of a workspace scalar for all members, shape (members,)."""
        return self.arrays[scalar.buffer.name][scalar.offset]
