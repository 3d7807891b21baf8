"""The tiled loop nests to which all tensor operations are lowered: write, reduce and scatter."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from rnn_track.compiler.ir import Chunk, CodeBuilder, Pointer, ScalarKind, Value
from rnn_track.compiler.tensors import (
    Coordinates,
    IRTensor,
    LazyTensor,
    MemoryStorage,
    RegisterStorage,
    Shape,
    StridedTensor,
    VectorIndex,
)

type BinaryOperator = Callable[[Value, Value], Value]
type CoordinateMap = Callable[[Coordinates], Coordinates]
type Tile = Sequence[Chunk]  # one chunk of each axis

_MAX_SHUFFLE_ROUNDS = 8  # a scatter in registers needs one for each duplicate of an index


class ScatterUpdate(NamedTuple):
    """One source of a scatter.

    Attributes:
        source: The values to write.
        destination: Maps coordinates in `source` to coordinates in the result.
        tile_shape: The lanes of one tile must have distinct destinations, at compile-time
            offsets from that of the first lane.
    """

    source: IRTensor
    destination: CoordinateMap
    tile_shape: Shape


class LoopEmitter:
    """Emits tensor operations into `code`.

    Attributes:
        accumulator_lanes: The number of lanes that a matrix product may keep in registers.
        fault: A flag that the generated code sets if an index is out of range.
    """

    def __init__(self, code: CodeBuilder, accumulator_lanes: int) -> None:
        self.code = code
        self.accumulator_lanes = accumulator_lanes
        self._float_scratch = code.add_shared_buffer("float_scratch", "float")
        self._int_scratch = code.add_shared_buffer("int_scratch", "int")
        self.fault = self._int_scratch.allocate_elements(1)

    def allocate_tensor(self, shape: Shape, kind: ScalarKind) -> StridedTensor:
        """Allocate scratch memory, which outlives the function that is being emitted."""
        buffer = self._float_scratch if kind == "float" else self._int_scratch
        return StridedTensor.from_pointer(buffer.allocate_elements(math.prod(shape)), shape, kind)

    def fits_in_registers(self, shape: Shape) -> bool:
        return math.prod(shape) <= self.code.width

    def materialize_tensor(self, tensor: IRTensor) -> StridedTensor:
        """Evaluate a lazy tensor. A strided tensor is returned unchanged."""
        return tensor if isinstance(tensor, StridedTensor) else self.copy_tensor(tensor)

    def make_contiguous(self, tensor: IRTensor) -> StridedTensor:
        """Return `tensor` if it is contiguous, and a copy otherwise."""
        if isinstance(tensor, StridedTensor) and tensor.is_contiguous:
            return tensor
        return self.copy_tensor(tensor)

    def copy_tensor(self, tensor: IRTensor) -> StridedTensor:
        """Return a contiguous copy, in registers if it fits."""
        size = math.prod(tensor.shape)
        if size and self.fits_in_registers(tensor.shape):
            storage = RegisterStorage(_read_all_elements(tensor, tensor.kind))
            return StridedTensor.from_storage(storage, tensor.shape)
        return self._copy_to_memory(tensor)

    def write_tensor(
        self, target: StridedTensor, source: IRTensor, combine: BinaryOperator | None = None
    ) -> None:
        """Emit target = source, or target = combine(target, source), for a target in memory."""
        tile_shape = self._choose_write_tile(source)
        update = ScatterUpdate(source, lambda coordinates: coordinates, tile_shape)
        self.emit_scatter_into(target, update, combine)

    def materialize_in_memory(self, tensor: IRTensor) -> Pointer:
        """Return a pointer to the contiguous elements of `tensor`, copying them if necessary."""
        if not (isinstance(tensor, StridedTensor) and tensor.is_contiguous and tensor.is_in_memory):
            tensor = self._copy_to_memory(tensor)
        assert isinstance(tensor.storage, MemoryStorage)
        return tensor.storage.pointer + tensor.offset

    def export_tensor(self, tensor: IRTensor) -> StridedTensor:
        """Return `tensor` as a constant or in memory, so that other functions can read it."""
        tensor = self.materialize_tensor(tensor)
        storage = tensor.storage
        if isinstance(storage, MemoryStorage) or storage.value.constant is not None:
            return tensor
        all_lanes = StridedTensor.from_storage(storage, (storage.value.width,))
        pointer = self.materialize_in_memory(all_lanes)
        return replace(tensor, storage=MemoryStorage(pointer, tensor.kind))

    def choose_tile(self, shape: Shape, max_lanes: int = 0) -> Shape:
        """Return a tile shape of whole trailing axes, and a power of two along the next axis."""
        available_lanes = max_lanes or self.code.width
        tile_shape = [1] * len(shape)
        for axis in reversed(range(len(shape))):
            if shape[axis] > available_lanes:
                tile_shape[axis] = round_down_to_power_of_two(available_lanes // 2)
                break
            tile_shape[axis] = max(shape[axis], 1)
            available_lanes //= tile_shape[axis]
        return tuple(tile_shape)

    def iterate_tiles(self, shape: Shape, tile_shape: Shape) -> Iterator[Tile]:
        """Emit the loop nest over `shape`, and yield the tile of each loop body."""
        if not shape:
            yield ()
            return
        for chunk in self.code.iterate_chunks(shape[0], tile_shape[0]):
            for inner_chunks in self.iterate_tiles(shape[1:], tile_shape[1:]):
                yield (chunk, *inner_chunks)

    def emit_reduction(
        self,
        source: IRTensor,
        axes: Sequence[int],
        combine: BinaryOperator,
        identity: float,
        tile_shape: Shape = (),
        accumulate_into: StridedTensor | None = None,
    ) -> StridedTensor:
        """Reduce `source` over `axes`, which are dropped from the shape.

        Args:
            source: The tensor to reduce.
            axes: The non-negative axes to reduce over.
            combine: An associative and commutative operator.
            identity: The identity element of `combine`.
            tile_shape: The tile of `source` that one loop body reads. By default it is chosen here.
            accumulate_into: A tensor in memory with which the result is combined in place.
        """
        shape = source.shape
        axes = sorted(axes)
        kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
        tile_shape = tile_shape or self._choose_reduction_tile(shape, axes)
        inner_shape = tuple(shape[axis] for axis in axes)
        inner_tile_shape = tuple(tile_shape[axis] for axis in axes)
        outer_shape = tuple(shape[axis] for axis in kept_axes)
        outer_tile_shape = tuple(tile_shape[axis] for axis in kept_axes)
        initial = self.code.as_value(identity).to(source.kind)

        def merge_tiles(outer: Tile, inner: Tile) -> Tile:
            chunks = dict(zip([*kept_axes, *axes], [*outer, *inner], strict=True))
            return [chunks[axis] for axis in range(len(shape))]

        def reduce_tile(outer: Tile) -> Value:
            output_count = math.prod(extent for _, extent in outer)
            # Full tiles and remainders differ in width, so there is one accumulator per shape.
            accumulators = {
                extents: self.code.declare_variable(
                    initial.broadcast_lanes(output_count * math.prod(extents))
                )
                for extents in product(
                    *map(_list_chunk_extents, inner_shape, inner_tile_shape, strict=True)
                )
            }
            is_single_tile = inner_shape == inner_tile_shape
            for inner in self.iterate_tiles(inner_shape, inner_tile_shape):
                accumulator = accumulators[tuple(extent for _, extent in inner)]
                term = source.read_elements(_make_tile_coordinates(merge_tiles(outer, inner)))
                accumulator.value = term if is_single_tile else combine(accumulator.value, term)

            total = None
            for extents, accumulator in accumulators.items():
                tile = merge_tiles(outer, [(0, extent) for extent in extents])
                lane_shape = [extent for _, extent in tile]
                subtotal = accumulator.value
                for axis in axes:
                    subtotal = subtotal.reduce_lanes(combine, tuple(lane_shape), axis)
                    lane_shape[axis] = 1
                total = subtotal if total is None else combine(total, subtotal)
            return initial.broadcast_lanes(output_count) if total is None else total

        is_one_value = outer_shape == outer_tile_shape and self.fits_in_registers(outer_shape)
        if accumulate_into is None and is_one_value:
            value = reduce_tile([(0, size) for size in outer_shape])
            return StridedTensor.from_storage(RegisterStorage(value), outer_shape)
        target = accumulate_into or self.allocate_tensor(outer_shape, source.kind)
        assert isinstance(target.storage, MemoryStorage)
        for outer in self.iterate_tiles(outer_shape, outer_tile_shape):
            index = target.compute_index(_make_tile_coordinates(outer))
            value = reduce_tile(outer)
            if accumulate_into:
                value = combine(target.storage.read_lanes(index), value)
            target.storage.write_lanes(index, value)
        return target

    def emit_scatter(
        self,
        base: IRTensor,
        updates: Sequence[ScatterUpdate],
        combine: BinaryOperator | None = None,
    ) -> StridedTensor:
        """Return a copy of `base` in which `updates` replace elements, or combine with them."""
        tensors = [base, *(update.source for update in updates)]
        if all(self.fits_in_registers(tensor.shape) for tensor in tensors):
            result = self._scatter_in_registers(self.copy_tensor(base), updates, combine)
            if result is not None:
                return result
        result = self._copy_to_memory(base)
        for update in updates:
            self.emit_scatter_into(result, update, combine)
        return result

    def emit_scatter_into(
        self, target: StridedTensor, update: ScatterUpdate, combine: BinaryOperator | None
    ) -> None:
        """Apply `update` in place to a `target` in memory."""
        assert isinstance(target.storage, MemoryStorage)
        for tile in self.iterate_tiles(update.source.shape, update.tile_shape):
            coordinates = _make_tile_coordinates(tile)
            index = target.compute_index(update.destination(coordinates))
            value = update.source.read_elements(coordinates).to(target.kind)
            if combine is not None:
                value = combine(target.storage.read_lanes(index), value)
            target.storage.write_lanes(index, value)

    def check_index(self, index: Value, size: int, *, allow_negative: bool = True) -> VectorIndex:
        """Return `index` within [0, size). One that is out of range sets `fault` and becomes 0."""
        if index.constant is not None:
            offsets = index.constant + size * (allow_negative & (index.constant < 0))
            if ((offsets >= 0) & (offsets < size)).all():
                return VectorIndex(offsets)
        if allow_negative:
            index = self.code.where(index < 0, index + size, index)
        out_of_range = (index < 0) | (index >= size)
        self.set_fault_if(out_of_range)
        return VectorIndex.from_value(self.code.where(out_of_range, 0, index))

    def set_fault_if(self, condition: Value) -> None:
        """Set `fault` if any lane of `condition` is true."""
        with self.code.emit_if(condition.any()):
            self.fault.value = 1

    def _copy_to_memory(self, tensor: IRTensor) -> StridedTensor:
        result = self.allocate_tensor(tensor.shape, tensor.kind)
        self.write_tensor(result, tensor)
        return result

    def _scatter_in_registers(
        self,
        base: StridedTensor,
        updates: Sequence[ScatterUpdate],
        combine: BinaryOperator | None,
    ) -> StridedTensor | None:
        """Scatter by shuffles. Return None for run-time destinations or too many duplicates."""
        if not isinstance(base.storage, RegisterStorage):  # it is empty
            return base
        value = base.storage.value
        for source, destination, _ in updates:
            size = math.prod(source.shape)
            if not size:
                continue
            index = base.compute_index(destination(make_full_coordinates(source.shape)))
            offsets = np.broadcast_to(index.offsets, size)
            if index.base is not None or np.bincount(offsets).max() > _MAX_SHUFFLE_ROUNDS:
                return None
            source_value = _read_all_elements(source, base.kind)
            pending = np.arange(size)
            while len(pending):
                targets, first_occurrences = np.unique(offsets[pending], return_index=True)
                lanes = np.zeros(value.width, int)
                lanes[targets] = pending[first_occurrences]
                shuffled = source_value.take_lanes(lanes)
                updated = shuffled if combine is None else combine(value, shuffled)
                is_target = self.code.make_constant(np.isin(np.arange(value.width), targets))
                value = self.code.where(is_target, updated, value)
                pending = np.delete(pending, first_occurrences)
        return StridedTensor.from_storage(RegisterStorage(value), base.shape)

    def _choose_write_tile(self, source: IRTensor) -> Shape:
        """Halve a full-width tile of a lazy tensor, whose temporaries also need registers."""
        shape = source.shape
        half_width = self.code.width // 2
        if (
            isinstance(source, LazyTensor)
            and shape[-1:] == (self.code.width,)
            and math.prod(shape) > 2 * half_width > 0
        ):
            return (*[1] * (len(shape) - 1), half_width)
        return self.choose_tile(shape)

    def _choose_reduction_tile(self, shape: Shape, axes: Sequence[int]) -> Shape:
        width = self.code.width
        if math.prod(shape) <= 2 * width and 0 not in shape and width > 1:
            return shape
        last_axis = len(shape) - 1
        row_count = math.prod(shape[:last_axis])
        if last_axis in axes and shape[last_axis] > width // 2 >= 32 and row_count > 1:
            # Independent rows hide the latency of the additions.
            return (*self.choose_tile(shape[:last_axis], 8), 16)
        return self.choose_tile(shape)


def make_full_coordinates(shape: Shape) -> Coordinates:
    """Return the coordinates of all elements of `shape`, in row-major order."""
    return _make_tile_coordinates([(0, size) for size in shape])


def map_elementwise(
    function: Callable[..., Value], shape: Shape, kind: ScalarKind, *operands: IRTensor
) -> LazyTensor:
    """Return `function` applied lazily to the elements of `operands`, which all have `shape`."""

    def read_elements(coordinates: Coordinates) -> Value:
        return function(*(operand.read_elements(coordinates) for operand in operands)).to(kind)

    return LazyTensor(shape, kind, read_elements)


def round_down_to_power_of_two(number: int) -> int:
    """Return the largest power of two that is at most `number`, and 1 for 0."""
    return 1 << max(number.bit_length() - 1, 0)


def _make_tile_coordinates(tile: Tile) -> Coordinates:
    grids = np.indices([extent for _, extent in tile])
    return [
        VectorIndex.from_value(start) + VectorIndex(grid.ravel())
        for (start, _), grid in zip(tile, grids, strict=True)
    ]


def _read_all_elements(tensor: IRTensor, kind: ScalarKind) -> Value:
    value = tensor.read_elements(make_full_coordinates(tensor.shape))
    return value.to(kind).broadcast_lanes(math.prod(tensor.shape))


def _list_chunk_extents(size: int, chunk_size: int) -> list[int]:
    """Return the distinct lengths that `CodeBuilder.iterate_chunks` yields."""
    full = [chunk_size] if size >= chunk_size else []
    remainder = size % chunk_size
    return [*full, remainder] if remainder else full
