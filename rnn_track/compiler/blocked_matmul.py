"""Cache-blocked matrix products with packed panels, for operands that exceed the L2 cache."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rnn_track.compiler.ir import Chunk, Pointer
from rnn_track.compiler.loops import LoopEmitter, map_elementwise, round_down_to_power_of_two
from rnn_track.compiler.tensors import MemoryStorage, StridedTensor

L2_CACHE_ELEMENTS = 2**16  # leaves space in the cache for other data
_PANEL_DEPTH = 256
_TILE_ROWS = 4
_PREFETCH_STREAMS = 8  # the rows that a processor prefetches concurrently
_MAX_UNPACKED_ROWS = 8  # of a, for which b is read only once and is not worth packing


def accumulate_matmul(
    loops: LoopEmitter, c: StridedTensor, a: StridedTensor, b: StridedTensor
) -> None:
    """Emit c (m, n) += a (m, k) @ b (k, n). The rows of c must be contiguous and in memory."""
    m, k = a.shape
    n = b.shape[1]
    code = loops.code
    a = _ensure_in_memory(loops, a)
    b = _ensure_in_memory(loops, b)
    if m <= _MAX_UNPACKED_ROWS and b.strides[1] == 1:
        tile_columns = round_down_to_power_of_two(min(loops.accumulator_lanes // m, 64))
        for inner in code.iterate_chunks(k, _PREFETCH_STREAMS):
            left = _slice_block(a, (0, m), inner)
            right = _slice_block(b, inner, (0, n))
            _accumulate_tiles(loops, c, left, right, m, tile_columns)
        return

    tile_columns = loops.accumulator_lanes // _TILE_ROWS
    max_depth = min(k, _PANEL_DEPTH)
    panel_count = min(L2_CACHE_ELEMENTS // 2 // max_depth // tile_columns, -(-n // tile_columns))
    max_columns = panel_count * tile_columns
    packed_b = loops.materialize_in_memory(
        loops.allocate_tensor((max_depth * max_columns,), b.kind)
    )
    packed_a = loops.allocate_tensor((max_depth, _TILE_ROWS), a.kind).permute(1, 0)
    for inner in code.iterate_chunks(k, max_depth):
        _, depth = inner
        for columns in code.iterate_chunks(n, max_columns):
            column_start, column_count = columns
            panels = partial(_iterate_panels, loops, packed_b, depth, column_count, tile_columns)
            # Pack each panel of b in the order in which it will be read.
            for row in code.emit_range(depth):
                for (start, width), panel in panels():
                    source = _slice_block(_slice_block(b, inner, columns), (row, 1), (start, width))
                    loops.write_tensor(_slice_block(panel, (row, 1), (0, width)), source)
            for rows in code.iterate_chunks(m, _TILE_ROWS):
                left = _slice_block(a, rows, inner)
                if a.strides[1] != 1:
                    packed = _slice_block(packed_a, (0, left.shape[0]), (0, depth))
                    loops.write_tensor(packed.permute(1, 0), left.permute(1, 0))
                    left = packed
                for (start, width), panel in panels():
                    target = _slice_block(c, rows, (column_start + start, width))
                    _accumulate_tiles(loops, target, left, panel, _TILE_ROWS, tile_columns)


def _iterate_panels(
    loops: LoopEmitter, packed: Pointer, depth: int, column_count: int, panel_width: int
) -> Iterator[tuple[Chunk, StridedTensor]]:
    """Emit a loop over the packed panels, and yield each one's columns and its tensor."""
    kind = packed.buffer.kind
    for start, width in loops.code.iterate_chunks(column_count, panel_width):
        panel = StridedTensor.from_pointer(packed + start * depth, (depth, width), kind)
        yield (start, width), panel


def _accumulate_tiles(
    loops: LoopEmitter,
    c: StridedTensor,
    a: StridedTensor,
    b: StridedTensor,
    rows: int,
    columns: int,
) -> None:
    """Emit c += a @ b as a sum of outer products, with a `rows` × `columns` tile in registers."""
    shape = (b.shape[0], *c.shape)
    left = a.permute(1, 0).unsqueeze(2).expand(shape)
    right = b.unsqueeze(1).expand(shape)
    terms = map_elementwise(operator.mul, shape, c.kind, left, right)
    loops.emit_reduction(terms, [0], operator.add, 0, (1, rows, columns), accumulate_into=c)


def _ensure_in_memory(loops: LoopEmitter, x: StridedTensor) -> StridedTensor:
    if x.is_in_memory:
        return x
    return StridedTensor.from_pointer(loops.materialize_in_memory(x), x.shape, x.kind)


def _slice_block(x: StridedTensor, *chunks: Chunk) -> StridedTensor:
    """Return the view of `x` with one chunk of each axis. The starts may be run-time values."""
    assert isinstance(x.storage, MemoryStorage)
    offset = sum(start * stride for (start, _), stride in zip(chunks, x.strides, strict=True))
    storage = MemoryStorage(x.storage.pointer + offset, x.kind)
    return replace(x, storage=storage, shape=tuple(extent for _, extent in chunks))
