"""Memory layouts of a vectorized ensemble, with their loads and stores.

A value is a list of its elements. Each element has one lane per member, or one lane for all.
`active` is the mask of the lanes that execute, or None for all lanes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.errors import UnsupportedError

ROW_PADDING = 72
"""The elements after each member's row, which inactive lanes read and write. It is not a multiple
of the page size, so that the rows do not map to the same cache sets."""


@dataclass
class MemberRows:
    """A value as it was loaded, with one row per member.

    Iterating emits the transposition, so that it can be deferred until after arithmetic has
    combined several such values.
    """

    rows: list[Value]

    def __iter__(self) -> Iterator[Value]:
        return iter(_transpose_rows(self.rows))


@dataclass
class CommonLayout:
    """One buffer for all members."""

    pointer: Pointer
    lanes: int

    def emit_load(self, index: Value, width: int, active: Value | None) -> Iterable[Value]:
        if index.width == 1:
            return [self.pointer[index + element] for element in range(width)]
        addresses = _split_index(index, active)
        return _transpose_rows([self.pointer.load(address, width) for address in addresses])

    def emit_store(self, index: Value, elements: list[Value], active: Value | None) -> None:
        if active is not None or any(value.width > 1 for value in (index, *elements)):
            raise UnsupportedError("the ensemble members store different values to a common buffer")
        for element, value in enumerate(elements):
            self.pointer[index + element] = value


class InterleavedLayout(CommonLayout):
    """Shape (size, lanes), which is fastest if all members use the same index."""

    def emit_load(self, index: Value, width: int, active: Value | None) -> Iterable[Value]:
        lanes = self.lanes
        offsets = range(0, width * lanes, lanes)
        if index.width == 1:
            return [self.pointer.load(index * lanes + offset, lanes) for offset in offsets]
        addresses = self._compute_addresses(index, active)
        return [
            index.code.concatenate_lanes([self.pointer[address + offset] for address in addresses])
            for offset in offsets
        ]

    def emit_store(self, index: Value, elements: list[Value], active: Value | None) -> None:
        lanes = self.lanes
        if active is not None:
            pairs = zip(elements, self.emit_load(index, len(elements), active), strict=True)
            elements = [index.code.where(active, new, old) for new, old in pairs]
        addresses = self._compute_addresses(index, active) if index.width > 1 else []
        for element, value in enumerate(elements):
            value = value.broadcast_lanes(lanes)
            if not addresses:
                self.pointer[index * lanes + element * lanes] = value
            for lane, address in enumerate(addresses):
                self.pointer[address + element * lanes] = value.take_lanes(lane)

    def _compute_addresses(self, index: Value, active: Value | None) -> list[Value]:
        indices = _split_index(index, active)
        return [row * self.lanes + lane for lane, row in enumerate(indices)]


@dataclass
class RowMajorLayout(CommonLayout):
    """Shape (lanes, row_length), which is fastest if each member reads a different range.

    `row_length` includes `ROW_PADDING`.
    """

    row_length: Pointer

    def emit_load(self, index: Value, width: int, active: Value | None) -> Iterable[Value]:
        addresses = self._compute_addresses(index, active)
        return MemberRows([self.pointer.load(address, width) for address in addresses])

    def emit_store(self, index: Value, elements: list[Value], active: Value | None) -> None:
        rows = _transpose_columns([value.broadcast_lanes(self.lanes) for value in elements])
        for address, row in zip(self._compute_addresses(index, active), rows, strict=True):
            self.pointer[address] = row

    def _compute_addresses(self, index: Value, active: Value | None) -> list[Value]:
        code = index.code
        length = self.row_length.value
        column = index if active is None else code.where(active, index, length - ROW_PADDING)
        return _split_index(column + length * code.make_constant(np.arange(self.lanes)), None)


def _split_index(index: Value, active: Value | None) -> list[Value]:
    """Return a scalar index for each lane. Inactive lanes get 0."""
    masked = index if active is None else index.code.where(active, index, 0)
    return [masked.take_lanes(lane) for lane in range(masked.width)]


def _transpose_rows(rows: list[Value]) -> list[Value]:
    """Return the columns. Rows merge in pairs, so that each shuffle reads only two registers."""
    code = rows[0].code
    width = rows[0].width
    lanes = len(rows)
    if width == 1:
        return [code.concatenate_lanes(rows)]
    while len(rows) > 1:
        order = np.arange(2 * rows[0].width).reshape(2, width, -1).swapaxes(0, 1)
        rows = [
            code.concatenate_lanes(rows[i : i + 2]).take_lanes(order)
            for i in range(0, len(rows), 2)
        ]
    return [
        rows[0].take_lanes(range(start, start + lanes)) for start in range(0, width * lanes, lanes)
    ]


def _transpose_columns(columns: list[Value]) -> list[Value]:
    """Return the rows: the inverse of `_transpose_rows`."""
    blocks = [columns[0].code.concatenate_lanes(columns)]
    width = len(columns)
    while blocks[0].width > width:
        halves = np.arange(blocks[0].width).reshape(width, 2, -1).swapaxes(0, 1)
        blocks = [block.take_lanes(half) for block in blocks for half in halves]
    return blocks
