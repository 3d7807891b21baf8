"""Code generation for the LU factorization of a real or complex band matrix.

There is no pivoting, so the result does not depend on the units of the unknowns, and one that is
exactly 0 by the matrix's structure stays so. A small pivot costs accuracy. The factors therefore
suit an iteration that measures its convergence, on a matrix whose diagonal it can enlarge.
"""

from collections.abc import Iterator, Sequence

from rnn_track.compiler.ir import Buffer, Chunk, CodeBuilder, Pointer, Value

type Number = Sequence[Value]
"""The real part, and for a complex matrix also the imaginary part."""

type Index = Value | int

CHUNK_SIZE = 8
"""A loop overruns its range by up to this many elements, so a vector needs them on both sides."""


class BandMatrix:
    """A square matrix in memory, which `emit_factorization` overwrites with its factors.

    A side with fewer than `CHUNK_SIZE` diagonals is unrolled into scalar code. A wider one is
    processed in SIMD chunks. Both overrun into a padding of zeros, so no loop has a remainder.

    Args:
        code: The program.
        size: The number of rows.
        lower: The number of diagonals below the main one.
        upper: The number above it.
        is_complex: Whether the entries are complex.

    Attributes:
        storage_size: The number of elements that the argument `storage` of each method must hold.
            Those that are not entries must be 0.
        real_size: The number of leading elements that hold the real parts.
        operation_count: The approximate number of scalar operations of a factorization.
    """

    def __init__(
        self, code: CodeBuilder, size: int, lower: int, upper: int, is_complex: bool = False
    ) -> None:
        self.code = code
        self.size = size
        self._lower = lower
        self._upper = upper
        padding = CHUNK_SIZE if max(lower, upper) >= CHUNK_SIZE else 0
        row_length = lower + 1 + upper + padding
        self._row_stride = row_length - 1
        self._origin = padding + lower
        if padding and size + padding < row_length:  # full rows are shorter
            self._row_stride = row_length = size + padding
            self._origin = padding
        self.real_size = padding + (size + min(lower, CHUNK_SIZE)) * row_length
        packing = Buffer(code, "", "float")
        self._planes = [
            packing.allocate_elements(self.real_size).offset for _ in range(1 + is_complex)
        ]
        self.storage_size = packing.size
        self.operation_count = size * (lower + 1) * (upper + 1) * (1 + 3 * is_complex)

    def get_entry(self, storage: Pointer, row: Index, column: Index) -> list[Pointer]:
        """Return the address of each part of an entry inside the band."""
        offset = row * self._row_stride + column + self._origin
        return [storage + plane + offset for plane in self._planes]

    def emit_factorization(self, storage: Pointer) -> None:
        """Factor the matrix in place. A zero pivot gives solutions that are not finite.

        Each row is divided by its pivot, which leaves one product in a solution's dependency chain.
        """
        for row in self.code.emit_range(self.size):
            diagonal = self.get_entry(storage, row, row)
            reciprocal = _compute_reciprocal(_load_number(diagonal))
            _store_number(diagonal, 0, reciprocal)
            for direction in (-1, 1):
                for offset, width in self._iterate_side(row, direction):
                    entries = _load_number(diagonal, offset, width)
                    _store_number(diagonal, offset, _multiply_numbers(entries, reciprocal))
            for distance in self._iterate_distances(self._lower, self.size - 1 - row, 1):
                target = self.get_entry(storage, row + 1 + distance, row)
                multiplier = _load_number(target)
                for offset, width in self._iterate_side(row, 1):
                    term = _multiply_numbers(multiplier, _load_number(diagonal, offset, width))
                    entries = _load_number(target, offset, width)
                    _store_number(target, offset, _subtract_numbers(entries, term))

    def emit_solution(self, storage: Pointer, vector: Sequence[Pointer]) -> None:
        """Overwrite `vector`, with one array for each part, by the inverse matrix times it."""
        zeros = [self.code.as_value(0.0).broadcast_lanes(CHUNK_SIZE)] * len(vector)
        for offset in (-CHUNK_SIZE, self.size):
            _store_number(vector, offset, zeros)
        for direction in (-1, 1):
            self._emit_substitution(storage, vector, direction)

    def _emit_substitution(
        self, storage: Pointer, vector: Sequence[Pointer], direction: int
    ) -> None:
        """Solve with the lower factor if `direction` is −1, and with the upper one if it is 1."""
        code = self.code
        count = self._lower if direction < 0 else self._upper
        # The latest unknowns of a narrow side stay in variables, and the newest is subtracted last.
        window = [
            [code.declare_variable(0.0) for _ in vector]
            for _ in range(count if count < CHUNK_SIZE else 0)
        ]
        for index in code.emit_range(self.size):
            row = index if direction < 0 else self.size - 1 - index
            diagonal = self.get_entry(storage, row, row)
            unknown = _load_number(vector, row)
            if direction < 0:
                unknown = _multiply_numbers(unknown, _load_number(diagonal))
            if count >= CHUNK_SIZE:
                total = self._emit_row_product(diagonal, vector, row, direction)
                unknown = _subtract_numbers(unknown, total)
            latest = [[variable.value for variable in number] for number in window]
            for distance in range(len(window), 0, -1):
                entry = _load_number(diagonal, direction * distance)
                unknown = _subtract_numbers(unknown, _multiply_numbers(entry, latest[distance - 1]))
            _store_number(vector, row, unknown)
            for variables, number in zip(window, [unknown, *latest], strict=False):
                for variable, part in zip(variables, number, strict=True):
                    variable.value = part

    def _emit_row_product(
        self, diagonal: Sequence[Pointer], vector: Sequence[Pointer], row: Index, direction: int
    ) -> Number:
        """Return the product of `vector` and one side of a row."""
        code = self.code
        zeros = code.as_value(0.0).broadcast_lanes(CHUNK_SIZE)
        totals = [code.declare_variable(zeros) for _ in vector]
        for offset, width in self._iterate_side(row, direction):
            known = _load_number(vector, row + offset, width)
            term = _multiply_numbers(_load_number(diagonal, offset, width), known)
            for total, part in zip(totals, term, strict=True):
                total.value += part
        return [total.value.reduce_lanes(Value.__add__) for total in totals]

    def _iterate_side(self, row: Index, direction: int) -> Iterator[Chunk]:
        """Yield chunks of the entries left or right of a row's diagonal, as offsets from it."""
        count = self._lower if direction < 0 else self._upper
        available = row if direction < 0 else self.size - 1 - row
        width = CHUNK_SIZE if count >= CHUNK_SIZE else 1
        for distance in self._iterate_distances(count, available, width):
            yield (-width - distance if direction < 0 else 1 + distance), width

    def _iterate_distances(self, count: int, available: Index, step: int) -> Iterator[Index]:
        """Cover `count` diagonals. A loop stops at the `available` ones inside the matrix."""
        if count < CHUNK_SIZE:
            return iter(range(count))
        return self.code.emit_range(self.code.as_value(available).clamp_max(count), step)


def _load_number(parts: Sequence[Pointer], offset: Index = 0, width: int = 1) -> Number:
    return [part.load(offset, width) for part in parts]


def _store_number(parts: Sequence[Pointer], offset: Index, number: Number) -> None:
    for part, value in zip(parts, number, strict=True):
        part[offset] = value


def _subtract_numbers(left: Number, right: Number) -> Number:
    return [*map(Value.__sub__, left, right, strict=True)]


def _multiply_numbers(left: Number, right: Number) -> Number:
    if len(left) == 1:
        return [left[0] * right[0]]
    return [left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]]


def _compute_reciprocal(number: Number) -> Number:
    if len(number) == 1:
        return [1.0 / number[0]]
    real, imaginary = number
    scale = 1.0 / (real * real + imaginary * imaginary)
    return [real * scale, -imaginary * scale]
