"""Tensors in the IR, which are read one tile of elements at a time.

A small tensor is one vector value, and reading it is a shuffle. A large one is in memory, or is a
lazy expression that fuses into the loop that reads it. A view changes only the strides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnn_track.compiler.ir import CodeBuilder, Pointer, ScalarKind, Value

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class VectorIndex:
    """An integer for each lane: the compile-time `offsets` plus an optional run-time `base`."""

    offsets: NDArray[np.int64]
    base: Value | None = None

    @staticmethod
    def from_value(value: Value | int) -> VectorIndex:
        if isinstance(value, int):
            return VectorIndex(np.array([value]))
        if value.constant is None:
            return VectorIndex(np.array([0]), value)
        return VectorIndex(value.constant)

    def __add__(self, other: VectorIndex | int) -> VectorIndex:
        other = VectorIndex.from_value(other) if isinstance(other, int) else other
        offsets = self.offsets + other.offsets
        if self.base is None or other.base is None:
            return VectorIndex(offsets, other.base if self.base is None else self.base)
        return VectorIndex(offsets, self.base + other.base)

    def __mul__(self, factor: int) -> VectorIndex:
        if factor == 0:
            return VectorIndex.from_value(0)
        return VectorIndex(self.offsets * factor, None if self.base is None else self.base * factor)

    def to_value(self, code: CodeBuilder) -> Value:
        offsets = code.make_constant(self.offsets)
        return offsets if self.base is None else self.base + offsets


type Coordinates = Sequence[VectorIndex]  # one index for each axis


class MemoryStorage:
    """Elements of `kind` in memory, starting at `pointer`."""

    def __init__(self, pointer: Pointer, kind: ScalarKind) -> None:
        self.pointer = pointer
        self.kind = kind

    def read_lanes(self, index: VectorIndex) -> Value:
        """Gather the elements at `index` with few loads. Equal indices give a single lane."""
        code = self.pointer.buffer.code
        offsets = index.offsets
        base = index.base
        if base is not None and base.width > 1:
            addresses = index.to_value(code)
            loads = [self.pointer[addresses.take_lanes(lane)] for lane in range(base.width)]
            return code.concatenate_lanes(loads).to(self.kind)

        pointer = self.pointer if base is None else self.pointer + base
        if (offsets == offsets[0]).all():
            return pointer[int(offsets[0])].to(self.kind)
        start = int(offsets.min())
        extent = int(np.ptp(offsets)) + 1
        step = int(offsets[1] != offsets[0])  # runs are consecutive, or repeat one element
        runs = np.split(offsets, np.nonzero(np.diff(offsets) != step)[0] + 1)
        if extent <= 2 * max(len(offsets), 8) and len(runs) > max(1, len(offsets) // 8):
            return pointer.load(start, extent).take_lanes(offsets - start).to(self.kind)
        loads = [
            pointer.load(int(run[0]), len(run) if step else 1).broadcast_lanes(len(run))
            for run in runs
        ]
        return code.concatenate_lanes(loads).to(self.kind)

    def write_lanes(self, index: VectorIndex, value: Value) -> None:
        """Scatter `value` to `index`, with one store for each run of consecutive offsets."""
        pointer = self.pointer if index.base is None else self.pointer + index.base
        value = value.broadcast_lanes(len(index.offsets))
        order = index.offsets.argsort()
        for run in np.split(order, np.nonzero(np.diff(index.offsets[order]) != 1)[0] + 1):
            pointer[int(index.offsets[run[0]])] = value.take_lanes(run)


class RegisterStorage:
    """Elements in the lanes of one value."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.kind = value.kind
        self._defining_block = value.code.block
        self._spilled: MemoryStorage | None = None

    def read_lanes(self, index: VectorIndex) -> Value:
        """Return the lanes at `index`. A run-time index spills the value to memory."""
        if self.value.width == 1:
            return self.value
        if index.base is None:
            is_uniform = (index.offsets == index.offsets[0]).all()
            return self.value.take_lanes(index.offsets[:1] if is_uniform else index.offsets)
        if self._spilled is None:
            self._spilled = MemoryStorage(self._spill_to_memory(), self.kind)
        return self._spilled.read_lanes(index)

    def _spill_to_memory(self) -> Pointer:
        code = self.value.code
        if self.value.constant is not None:
            return code.add_constant_table(self.value.constant)
        pointer = code.allocate_stack_array(self.kind, self.value.width)
        with code.use_block(self._defining_block):  # once, before any loop that is being emitted
            pointer[0] = self.value
        return pointer


@dataclass(frozen=True)
class LazyTensor:
    """An unevaluated tensor. `read_elements` emits the elements, or one lane if all are equal."""

    shape: Shape
    kind: ScalarKind
    read_elements: Callable[[Coordinates], Value]


@dataclass(frozen=True)
class StridedTensor:
    """A strided view of memory or of registers."""

    storage: MemoryStorage | RegisterStorage
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def from_storage(storage: MemoryStorage | RegisterStorage, shape: Shape) -> StridedTensor:
        """Return a contiguous tensor over `storage`."""
        return StridedTensor(storage, tuple(shape), compute_contiguous_strides(shape))

    @staticmethod
    def from_pointer(pointer: Pointer, shape: Shape, kind: ScalarKind = "float") -> StridedTensor:
        """Return a contiguous tensor in memory."""
        return StridedTensor.from_storage(MemoryStorage(pointer, kind), shape)

    @staticmethod
    def from_scalar(value: Value, shape: Shape = ()) -> StridedTensor:
        """Return a tensor in which every element is `value`."""
        return StridedTensor(RegisterStorage(value), tuple(shape), (0,) * len(shape))

    @staticmethod
    def from_numpy(code: CodeBuilder, array: NDArray[Any]) -> StridedTensor:
        """Return a compile-time constant tensor."""
        return StridedTensor.from_storage(RegisterStorage(code.make_constant(array)), array.shape)

    @property
    def kind(self) -> ScalarKind:
        return self.storage.kind

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, compute_contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in axes)

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.storage, MemoryStorage)

    def compute_index(self, coordinates: Coordinates) -> VectorIndex:
        """Return the index into `storage` of the elements at `coordinates`."""
        index = VectorIndex.from_value(self.offset)
        for coordinate, size, stride in zip(coordinates, self.shape, self.strides, strict=True):
            index = index + coordinate * (stride if size > 1 else 0)
        return index

    def read_elements(self, coordinates: Coordinates) -> Value:
        return self.storage.read_lanes(self.compute_index(coordinates))

    def read_flat_element(self, flat_index: Value | int) -> Value:
        """Read one element of a contiguous tensor by its row-major index."""
        return self.storage.read_lanes(VectorIndex.from_value(flat_index) + self.offset)

    def permute(self, *order: int) -> StridedTensor:
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return replace(self, shape=shape, strides=strides)

    def expand(self, shape: Shape) -> StridedTensor:
        axes = zip(self.shape, self.strides, strict=True)
        trailing_strides = tuple(stride if size > 1 else 0 for size, stride in axes)
        leading_strides = (0,) * (len(shape) - len(self.shape))
        return replace(self, shape=tuple(shape), strides=leading_strides + trailing_strides)

    def unsqueeze(self, axis: int) -> StridedTensor:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return replace(self, shape=shape, strides=(*self.strides[:axis], 0, *self.strides[axis:]))


IRTensor = StridedTensor | LazyTensor  # no `type` statement, so that `isinstance` accepts it


def compute_contiguous_strides(shape: Shape) -> Shape:
    """Return the row-major strides of `shape`, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
