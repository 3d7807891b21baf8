"""Code generation for Anderson acceleration, which solves X = G(X) without a Jacobian."""

from collections.abc import Iterator

from rnn_track.compiler.ir import Buffer, Pointer, Value
from rnn_track.solve.fractional.collocation import (
    ANDERSON_DEPTH,
    ANDERSON_RANK_TOLERANCE,
    BACKTRACK_FACTOR,
)
from rnn_track.solve.fractional.native_memory import LANES


class AndersonEmitter:
    """Emits the update of `fractional.eager_anderson`, by modified Gram–Schmidt.

    Attributes:
        iterate: X. It and the next two arrays are padded with zeros to whole SIMD vectors.
        image: G(X).
        weights: The reciprocal of each entry's tolerance.
    """

    def __init__(self, buffer: Buffer, size: int) -> None:
        self.code = buffer.code
        self._size = size = size + -size % LANES
        self.iterate = buffer.allocate_elements(size)
        self.image = buffer.allocate_elements(size)
        self.weights = buffer.allocate_elements(size)
        self._residual = buffer.allocate_elements(size)  # weighted
        self._previous_iterate = buffer.allocate_elements(size)
        # Two ring buffers of the earlier iterations.
        self._residuals = buffer.allocate_elements(ANDERSON_DEPTH * size)
        self._images = buffer.allocate_elements(ANDERSON_DEPTH * size)
        # Orthonormal differences of weighted residuals, and the same combinations of the images.
        self._basis = buffer.allocate_elements(ANDERSON_DEPTH * size)
        self._directions = buffer.allocate_elements(ANDERSON_DEPTH * size)

    def emit_squared_residual_norm(self) -> Value:
        """Return the sum of squares of the weighted residual G(X) − X."""
        for index in self._iterate_offsets():
            residual = self.image.load(index, LANES) - self.iterate.load(index, LANES)
            self._residual[index] = residual * self.weights.load(index, LANES)
        return self._emit_dot_product(self._residual, self._residual)

    def emit_backtrack(self) -> None:
        """Move `iterate` back towards the one that the last `emit_update` replaced."""
        for index in self._iterate_offsets():
            previous = self._previous_iterate.load(index, LANES)
            move = self.iterate.load(index, LANES) - previous
            self.iterate[index] = previous + BACKTRACK_FACTOR * move

    def emit_update(self, iteration: Value) -> None:
        """Replace `iterate` with the next one, after `emit_squared_residual_norm`."""
        code = self.code
        size = self._size
        slot = code.declare_variable(iteration)
        with code.emit_loop():
            code.emit_break_if(slot.value < ANDERSON_DEPTH)
            slot.value -= ANDERSON_DEPTH
        newest = slot.value * size
        for index in self._iterate_offsets():
            image = self.image.load(index, LANES)
            self._previous_iterate[index] = iterate = self.iterate.load(index, LANES)
            self._residuals[newest + index] = image - iterate
            self.iterate[index] = self._images[newest + index] = image
        for column in code.emit_range(iteration.clamp_max(ANDERSON_DEPTH - 1)):
            newer = slot.value * size
            slot.value = code.where(slot.value > 0, slot.value, ANDERSON_DEPTH) - 1
            self._emit_projection(column, newer, slot.value * size)

    def _iterate_offsets(self) -> Iterator[Value | int]:
        """Emit a loop over the SIMD vectors of an array."""
        return self.code.emit_range(self._size, LANES)

    def _emit_projection(self, column: Value | int, newer: Value, older: Value) -> None:
        """Apply the difference of two iterations, or exit the loop if it is linearly dependent."""
        code = self.code
        basis = self._basis + column * self._size
        direction = self._directions + column * self._size
        for index in self._iterate_offsets():
            residuals, images = (
                ring.load(newer + index, LANES) - ring.load(older + index, LANES)
                for ring in (self._residuals, self._images)
            )
            basis[index] = residuals * self.weights.load(index, LANES)
            direction[index] = images
        original_norm = self._emit_dot_product(basis, basis)
        for earlier in code.emit_range(column):
            offset = earlier * self._size
            overlap = self._emit_dot_product(self._basis + offset, basis)
            self._emit_subtraction(basis, overlap, self._basis + offset)
            self._emit_subtraction(direction, overlap, self._directions + offset)
        remaining_norm = self._emit_dot_product(basis, basis)
        code.emit_break_if(~(remaining_norm > ANDERSON_RANK_TOLERANCE**2 * original_norm))
        scale = 1.0 / code.emit_instruction("sqrt", remaining_norm)
        for index in self._iterate_offsets():
            basis[index] = scale * basis.load(index, LANES)
            direction[index] = scale * direction.load(index, LANES)
        self._emit_subtraction(
            self.iterate, self._emit_dot_product(basis, self._residual), direction
        )

    def _emit_dot_product(self, left: Pointer, right: Pointer) -> Value:
        total = self.code.declare_variable(self.code.as_value(0.0).broadcast_lanes(LANES))
        for index in self._iterate_offsets():
            total.value += left.load(index, LANES) * right.load(index, LANES)
        return total.value.reduce_lanes(Value.__add__)

    def _emit_subtraction(self, target: Pointer, factor: Value, source: Pointer) -> None:
        for index in self._iterate_offsets():
            target[index] = target.load(index, LANES) - factor * source.load(index, LANES)
