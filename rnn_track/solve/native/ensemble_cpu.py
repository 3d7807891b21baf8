"""Ensembles on the CPU: one member per SIMD lane, on a thread pool.

Members with a fixed step and equal constant lags run in lockstep, which is fastest. Others take
independent steps in masked lanes. With variable lags or a large field, each thread runs one member.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rnn_track.compiler.jit import get_register_width
from rnn_track.compiler.lane_layouts import ROW_PADDING
from rnn_track.errors import Error
from rnn_track.solve.ensemble import MemberResults, run_member
from rnn_track.solve.native.batches import MemberBatch
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.native.kernel import MEMBER_MAJOR_BUFFERS
from rnn_track.solve.native.masked_batch import MaskedBatch
from rnn_track.solve.native.memory import allocate_aligned_array
from rnn_track.solve.state import Vector

_BATCH_BYTES = 2**26  # of the kernel inputs


def compute_batch_size(run: NativeIntegration, thread_count: int) -> int:
    """Return the number of members like `run` whose kernel inputs are computed together."""
    return max(_BATCH_BYTES // (run.kernel_inputs.floats.nbytes + 1024), 8 * thread_count)


def solve_batch(batch: MemberBatch, times: Vector, thread_count: int) -> Iterator[MemberResults]:
    """Yield the results of all members of `batch`. Closing the iterator cancels the rest."""
    with ThreadPoolExecutor(thread_count) as pool:
        pending = deque[Future[list[MemberResults]]]()
        try:
            for job in _generate_jobs(batch, times):
                pending.append(pool.submit(job))
                if len(pending) > thread_count:  # only pending jobs hold outputs in memory
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            batch.cancel_event.set()
            pool.shutdown(cancel_futures=True)


def _generate_jobs(
    batch: MemberBatch, times: Vector
) -> Iterator[Callable[[], list[MemberResults]]]:
    """Yield jobs that cover the batch, with the fastest strategy that applies."""
    lane_count = get_register_width()
    kernel = batch.kernel
    indices = list(range(len(batch.initial_states)))
    can_vectorize = len(indices) >= lane_count and not kernel.has_variable_lags
    groups = batch.group_by_lags(indices)
    has_large_groups = len(indices) >= len(groups) * lane_count / 2
    can_use_lockstep = has_large_groups and not kernel.workspace.tableau.is_adaptive
    if can_vectorize and can_use_lockstep and kernel.lockstep_library is not None:
        for group in groups:
            for chunk in batched(group, lane_count, strict=False):
                yield partial(_solve_in_lockstep, batch, times, chunk)
    elif can_vectorize and kernel.masked_library is not None:
        # Each job starts with the largest ring buffer so far, since a lane that waits for a
        # larger one falls behind the others.
        ring_capacity = 0

        def solve_in_masked_lanes(chunk: Sequence[int]) -> list[MemberResults]:
            nonlocal ring_capacity
            lanes = _SimdBatch(batch, _pad_to_lane_count(chunk), times, ring_capacity)
            results = list(lanes.solve_members(len(chunk)))
            ring_capacity = max(ring_capacity, lanes.ring_capacity)
            return results

        for chunk in batched(indices, lane_count, strict=False):
            yield partial(solve_in_masked_lanes, chunk)
    else:
        yield from (partial(_solve_single_member, batch, times, index) for index in indices)


def _solve_single_member(batch: MemberBatch, times: Vector, index: int) -> list[MemberResults]:
    def solve_member() -> Any:
        return batch.create_integration(index).solve(times)

    return [run_member(batch.first_index + index, solve_member, len(times))]


def _solve_in_lockstep(
    batch: MemberBatch, times: Vector, indices: Sequence[int]
) -> list[MemberResults]:
    """Solve members with common steps. Each one that fails is solved again alone, for its error."""
    if not indices:
        return []
    run = None
    try:
        run = batch.create_lockstep_integration(_pad_to_lane_count(indices))
        run.set_output_times(times)
        run.run_kernel()
    except Error:
        has_failed = np.zeros(len(indices), bool)
        if run is not None:
            trial_states = run.buffers.read_vector(run.workspace.trial_state)
            has_failed = ~np.isfinite(trial_states.sum(0)[: len(indices)])
        has_failed |= not has_failed.any()  # an invalid lag or index does not identify its lane
        results = []
        for index in np.compress(has_failed, indices).tolist():
            results += _solve_single_member(batch, times, index)
        remaining = np.compress(~has_failed, indices).tolist()
        return results + _solve_in_lockstep(batch, times, remaining)
    rows = np.ascontiguousarray(run.outputs.numpy().transpose(2, 0, 1)[: len(indices)])
    outputs = batch.equation.unflatten_outputs(torch.from_numpy(rows))
    return [MemberResults([batch.first_index + index for index in indices], outputs)]


def _pad_to_lane_count(indices: Sequence[int]) -> list[int]:
    """Repeat `indices` until every SIMD lane has a member."""
    return np.resize(indices, get_register_width()).tolist()


class _SimdBatch(MaskedBatch):
    xp = np

    def _allocate_zeros(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if name in MEMBER_MAJOR_BUFFERS:
            size, member_count = shape
            return np.zeros((member_count, size + ROW_PADDING), dtype)[:, :size].T
        return allocate_aligned_array(np.zeros, math.prod(shape), dtype).reshape(shape)

    def _copy_to_host(self, array: Any) -> NDArray[Any]:
        return array

    def _launch_kernel(self, status: Any) -> None:
        row_sizes = [len(self.arrays[name]) + ROW_PADDING for name in MEMBER_MAJOR_BUFFERS]
        arguments = *self.arrays.values(), np.array(row_sizes, np.int64), status
        library: Any = self.batch.kernel.masked_library
        library["integrate"](*(array.ctypes.data for array in arguments))
