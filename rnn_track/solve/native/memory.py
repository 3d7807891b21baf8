"""The buffers of one run of a kernel, as NumPy arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnn_track.compiler.ir import NUMPY_DTYPES, Pointer
from rnn_track.solve.native.kernel import PER_MEMBER_BUFFERS, SolverKernel
from rnn_track.solve.native.ring import END, RATE, START
from rnn_track.solve.native.workspace import IntegratorStatus
from rnn_track.solve.snapshot import StoredSteps, get_part_names
from rnn_track.solve.state import Vector

SCALAR_BUFFERS = ("float_scalars", "int_scalars")
# With the ring buffer, the complete state of a run. "int_scratch" holds the fault flag.
RUN_STATE_BUFFERS = (*SCALAR_BUFFERS, "vectors", "cursors", "int_scratch")


def allocate_aligned_array(
    allocator: Callable[..., NDArray[Any]], size: int, dtype: Any = np.float64
) -> NDArray[Any]:
    """Return an array that starts on a cache line, as the generated code's layout assumes."""
    padded = allocator(size + 8, dtype)
    start = -padded.ctypes.data % 64 // 8
    return padded[start : start + size]


class KernelBuffers:
    """The arguments of a kernel's functions. `buffers[scalar]` accesses a workspace scalar.

    If `lane_count` is above 1, each of `PER_MEMBER_BUFFERS` has a last axis of that length.

    Attributes:
        state_offsets: The offset of each state component within a padded state vector.
    """

    def __init__(self, kernel: SolverKernel, lane_count: int) -> None:
        self.workspace = kernel.workspace
        self.ring = kernel.functions.ring
        self._lane_count = lane_count
        self._library: Any = kernel.library if lane_count == 1 else kernel.lockstep_library
        self.arrays: dict[str, NDArray[Any]] = {}
        self._addresses: dict[str, int] = {}
        for buffer in kernel.code.shared_buffers:
            self.allocate_buffer(buffer.name, buffer.size, np.zeros, NUMPY_DTYPES[buffer.kind])
        pairs = zip(self.workspace.offsets, self.workspace.layout.sizes, strict=True)
        ranges = [np.arange(start, start + size) for start, size in pairs]
        self.state_offsets = np.concatenate(ranges)

    def __getitem__(self, scalar: Pointer) -> Any:
        return self.arrays[scalar.buffer.name][scalar.offset].item()  # type: ignore[index]

    def __setitem__(self, scalar: Pointer, value: float) -> None:
        self.arrays[scalar.buffer.name][scalar.offset] = value  # type: ignore[index]

    @property
    def ring_capacity(self) -> int:
        """The number of slots in the ring buffer."""
        return len(self.arrays["ring"]) // self.ring.stride

    def allocate_buffer(
        self, name: str, size: int, allocator: Any = np.empty, dtype: Any = np.float64
    ) -> NDArray[Any]:
        """Replace the buffer `name` with a new array of `size` elements per member."""
        lane_count = self._lane_count if name in PER_MEMBER_BUFFERS else 1
        array = allocate_aligned_array(allocator, size * lane_count, dtype)
        self.set_buffer(name, array if lane_count == 1 else array.reshape(size, lane_count))
        return self.arrays[name]

    def set_buffer(self, name: str, array: NDArray[Any]) -> None:
        """Use `array` as the buffer `name`, without copying it."""
        self.arrays[name] = array
        self._addresses[name] = array.ctypes.data

    def clear_run_state(self) -> None:
        for name in RUN_STATE_BUFFERS:
            self.arrays[name][:] = 0

    def call_function(self, name: str) -> IntegratorStatus:
        """Call an exported function of the kernel on these buffers."""
        return IntegratorStatus(self._library[name](*self._addresses.values()))

    def get_view(self, array: Pointer) -> NDArray[Any]:
        """Return the elements from `array` to the end of its buffer."""
        return self.arrays[array.buffer.name][array.offset :]

    def read_vector(self, vector: Pointer) -> Vector:
        """Return a copy of a state-shaped vector, flattened and without padding."""
        return self.get_view(vector)[self.state_offsets]

    def write_vector(self, vector: Pointer, values: Vector) -> None:
        self.get_view(vector)[self.state_offsets] = values

    def grow_ring(self, capacity: int) -> None:
        """Enlarge the ring buffer. Tiling the slots keeps each step valid under the new mask."""
        old_ring = self.arrays["ring"]
        new_ring = self.allocate_buffer("ring", capacity * self.ring.stride)
        if self[self.workspace.step_count]:
            new_ring.reshape(-1, *old_ring.shape)[:] = old_ring
        self[self.workspace.ring_mask] = capacity - 1

    def export_steps(self, min_end_time: float) -> StoredSteps:
        """Return the ring buffer's steps that end at or after `min_end_time`, in order."""
        workspace = self.workspace
        slots = self._get_slots()
        rows = np.empty(0, int)
        if self.ring.is_used:
            step_indices = np.arange(self[workspace.oldest_step], self[workspace.step_count])
            rows = step_indices % self.ring_capacity
            rows = rows[slots[rows, END] >= min_end_time]
        terms = {
            name: slots[rows[:, None, None], columns] for name, columns in self._iterate_columns()
        }
        return StoredSteps(
            start=slots[rows, START], end=slots[rows, END], rate=slots[rows, RATE], terms=terms
        )

    def load_steps(self, steps: StoredSteps) -> None:
        """Replace the ring buffer's contents with `steps`, which are the latest ones, in order."""
        if not self.ring.is_used:
            return
        slots = self._get_slots()
        step_count = len(steps["end"])
        oldest_step = self[self.workspace.step_count] - step_count
        self[self.workspace.oldest_step] = oldest_step
        rows = (oldest_step + np.arange(step_count)) % self.ring_capacity
        slots[rows] = 0
        slots[rows, START] = steps["start"]
        slots[rows, END] = steps["end"]
        slots[rows, RATE] = steps["rate"]
        for name, columns in self._iterate_columns():
            slots[rows[:, None, None], columns] = steps["terms"][name]

    def _get_slots(self) -> Vector:
        stride = self.ring.stride
        return self.arrays["ring"][: self.ring_capacity * stride].reshape(-1, stride)

    def _iterate_columns(self) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """Yield each stored part's name and its offsets in a slot, shape (coefficients, size)."""
        layout = self.workspace.layout
        for part, offsets in self.ring.coefficient_offsets.items():
            columns = np.add.outer(np.array(offsets), np.arange(layout.sizes[part]))
            yield get_part_names(layout)[part], columns
