"""Code generation for the matrix M of `solve.radau`: its assembly, factorization and solution."""

from collections.abc import Sequence

import numpy as np

from rnn_track.compiler.band_lu import CHUNK_SIZE, BandMatrix
from rnn_track.compiler.ir import Buffer, Pointer, Value
from rnn_track.solve import radau
from rnn_track.solve.native.jacobian import JacobianEmitter
from rnn_track.solve.native.workspace import emit_weighted_sum
from rnn_track.solve.radau import STAGE_COUNT

# The real and imaginary parts of the eigenvector basis, in which M decouples.
_TO_EIGENBASIS = np.stack(
    [
        radau.INVERSE_EIGENVECTORS[0].real,
        radau.INVERSE_EIGENVECTORS[1].real,
        radau.INVERSE_EIGENVECTORS[1].imag,
    ]
)
_FROM_EIGENBASIS = np.linalg.inv(_TO_EIGENBASIS)
_MEAN_REUSE_COUNT = 4  # an estimate of the steps for each factorization


class NewtonMatrixEmitter:
    """Emits the operations on M, which has one of two forms in the same memory.

    The decoupled form holds J, and the factors of a real and a complex system. If a lookup falls
    inside the step, the coupled form holds the factors of all of M, with the stages interleaved so
    that it stays a band. Its ∂F/∂Z is exact for any lags, but depends on the step size.

    Attributes:
        is_coupled: A scalar of the generated code, 1 for the coupled form and otherwise 0.
        factored_length: A scalar that holds the step size of the factors.
        storage: The memory of both forms. It follows the two scalars, and ends the allocations.
    """

    def __init__(self, jacobian: JacobianEmitter) -> None:
        self.jacobian = jacobian
        workspace = self.workspace = jacobian.workspace
        code = self.code = workspace.code
        size = jacobian.size
        bands = jacobian.structure.lower, jacobian.structure.upper
        self._real = BandMatrix(code, size, *bands)
        self._complex = BandMatrix(code, size, *bands, is_complex=True)
        packing = Buffer(code, "", "float")
        sizes = self._real.real_size, self._real.storage_size, self._complex.storage_size
        offsets = [packing.allocate_elements(count).offset for count in sizes]
        self._coupled = None
        if jacobian.coefficient_gradients:
            lower, upper = (STAGE_COUNT * (band + 1) - 1 for band in bands)
            self._coupled = BandMatrix(code, STAGE_COUNT * size, lower, upper)
            packing.size = max(packing.size, self._coupled.storage_size)
        padded_size = size + CHUNK_SIZE
        right_side = workspace.vectors.allocate_elements(CHUNK_SIZE + STAGE_COUNT * padded_size)
        self._right_side = right_side + CHUNK_SIZE
        self._planes = [self._right_side + index * padded_size for index in range(STAGE_COUNT)]
        self.is_coupled = workspace.vectors.allocate_elements(1)
        self.factored_length = workspace.vectors.allocate_elements(1)
        self.storage = workspace.vectors.allocate_elements(packing.size)
        self._jacobian_storage, self._real_storage, self._complex_storage = (
            self.storage + offset for offset in offsets
        )
        self._define_functions()

    def _define_functions(self) -> None:
        """Define the operations that have several callers."""
        code = self.code
        with code.define_function("update_jacobian", "float") as self._update_jacobian:
            self._emit_jacobian_update(*self._update_jacobian.parameters)
        with code.define_function("factor_decoupled", "float") as self._factor_decoupled:
            self._emit_decoupled_factorization(*self._factor_decoupled.parameters)
        # The count of operations sets the time slices, and omits loops of a run-time length.
        self._factor_decoupled.operation_count += self._complex.operation_count // _MEAN_REUSE_COUNT
        with code.define_function("solve_real") as self._solve_real:
            self._real.emit_solution(self._real_storage, self._planes[:1])
        with code.define_function("solve_coupled") as self._solve_coupled:
            if self._coupled:
                self._coupled.emit_solution(self.storage, [self._right_side])

    def emit_decoupled_update(self, time: Value, length: Value, is_stale: Value) -> None:
        """Factor the decoupled form. If `is_stale`, evaluate J at `workspace.stage_state` first."""
        with self.code.emit_if(is_stale):
            self.code.emit_call(self._update_jacobian, time)
        self.code.emit_call(self._factor_decoupled, length)
        self.is_coupled.value = 0.0
        self.factored_length.value = length

    def _emit_jacobian_update(self, time: Value) -> None:
        jacobian = self.jacobian
        self._emit_zero_fill(self._jacobian_storage, self._real.real_size)
        # A state-dependent lag that is 0 reads the interpolant here, and not the state.
        gradients = [jacobian.state_gradient, *jacobian.coefficient_gradients[:1]]
        for row, column, offset in jacobian.iterate_entries(time):
            terms = [gradient[offset] for gradient in gradients]
            (entry,) = self._real.get_entry(self._jacobian_storage, row, column)
            entry.value = _replace_non_finite(sum(terms[1:], terms[0]))

    def _emit_decoupled_factorization(self, length: Value) -> None:
        """Factor λ/h − J for the real and the complex eigenvalue λ of A⁻¹."""
        code = self.code
        eigenvalue = radau.COMPLEX_EIGENVALUE
        for matrix, storage, shift in (
            (self._real, self._real_storage, [radau.REAL_EIGENVALUE]),
            (self._complex, self._complex_storage, [eigenvalue.real, eigenvalue.imag]),
        ):
            for offset, width in code.iterate_chunks(matrix.real_size, CHUNK_SIZE):
                storage[offset] = -self._jacobian_storage.load(offset, width)
            self._emit_zero_fill(storage + matrix.real_size, matrix.storage_size - matrix.real_size)
            rates = [part / length for part in shift]
            for row in code.emit_range(matrix.size):
                for entry, rate in zip(matrix.get_entry(storage, row, row), rates, strict=True):
                    entry.value += rate
            matrix.emit_factorization(storage)

    def _emit_zero_fill(self, array: Pointer, size: int) -> None:
        for offset, width in self.code.iterate_chunks(size, CHUNK_SIZE):
            array[offset] = self.code.as_value(0.0).broadcast_lanes(width)

    def emit_coupled_reset(self, length: Value) -> None:
        """Set the coupled form to A⁻¹/h ⊗ I."""
        assert self._coupled
        self._emit_zero_fill(self.storage, self._coupled.storage_size)
        self.is_coupled.value = 1.0
        rate = 1.0 / length
        for row in self.code.emit_range(self.jacobian.size):
            for stage, weights in enumerate(radau.INVERSE_MATRIX):
                entry = self._get_coupled_entry(row, stage, row)
                entry[0] = self.code.make_constant(weights) * rate
        self.factored_length.value = length

    def emit_coupled_stage(self, stage: Value | int, time: Value) -> None:
        """Subtract the rows of ∂F/∂Z for `stage`, whose state is in `workspace.stage_state`."""
        code = self.code
        jacobian = self.jacobian
        is_same_stage = code.make_constant(np.arange(STAGE_COUNT)).eq(stage)
        weights = [code.make_constant(row) for row in radau.COEFFICIENT_WEIGHTS]
        for row, column, offset in jacobian.iterate_entries(time):
            terms = [gradient[offset] for gradient in jacobian.coefficient_gradients[1:]]
            current = code.where(is_same_stage, jacobian.state_gradient[offset], 0.0)
            derivatives = _replace_non_finite(current + emit_weighted_sum(weights, terms))
            entry = self._get_coupled_entry(row, stage, column)
            entry[0] = entry.load(0, STAGE_COUNT) - derivatives

    def emit_coupled_factorization(self) -> None:
        assert self._coupled
        self._coupled.emit_factorization(self.storage)

    def emit_solution(self, sources: Sequence[Pointer], targets: Sequence[Pointer]) -> None:
        """Emit targets = M⁻¹ sources, with one state vector for each stage."""
        code = self.code
        with code.emit_if(self.is_coupled.value.eq(0.0)):
            self._emit_gather(sources, _TO_EIGENBASIS, is_interleaved=False)
            code.emit_call(self._solve_real)
            self._complex.emit_solution(self._complex_storage, self._planes[1:])
            self._emit_scatter(targets, _FROM_EIGENBASIS, is_interleaved=False)
        if self._coupled:
            with code.emit_else():
                self._emit_gather(sources, np.eye(STAGE_COUNT), is_interleaved=True)
                code.emit_call(self._solve_coupled)
                self._emit_scatter(targets, np.eye(STAGE_COUNT), is_interleaved=True)

    def emit_filter(self, vector: Pointer) -> None:
        """Multiply `vector` by (γ/h − J)⁻¹, which is M⁻¹ along the real eigenvector of A⁻¹."""
        code = self.code
        with code.emit_if(self.is_coupled.value.eq(0.0)):
            self._emit_gather([vector], np.eye(1), is_interleaved=False)
            code.emit_call(self._solve_real)
            self._emit_scatter([vector], np.eye(1), is_interleaved=False)
        if self._coupled:
            with code.emit_else():
                self._emit_gather([vector], radau.EIGENVECTORS[:, :1].real, is_interleaved=True)
                code.emit_call(self._solve_coupled)
                self._emit_scatter([vector], np.eye(STAGE_COUNT)[-1:], is_interleaved=True)

    def _get_coupled_entry(
        self, row: Value | int, stage: Value | int, column: Value | int
    ) -> Pointer:
        """Return the derivatives of one stage's component by all stages of another."""
        assert self._coupled
        return self._coupled.get_entry(
            self.storage, STAGE_COUNT * row + stage, STAGE_COUNT * column
        )[0]

    def _get_unknown(self, row: Value | int, index: int, is_interleaved: bool) -> Pointer:
        if is_interleaved:
            return self._right_side + (STAGE_COUNT * row + index)
        return self._planes[index] + row

    def _emit_gather(
        self, sources: Sequence[Pointer], weights: np.ndarray, is_interleaved: bool
    ) -> None:
        """Set the right side, in the band's order, to `weights` times the state vectors."""
        for row in self.code.emit_range(self.jacobian.size):
            offset = self.jacobian.get_offset(row)
            values = [source[offset] for source in sources]
            for index, weight_row in enumerate(weights.tolist()):
                unknown = self._get_unknown(row, index, is_interleaved)
                unknown.value = emit_weighted_sum(weight_row, values)

    def _emit_scatter(
        self, targets: Sequence[Pointer], weights: np.ndarray, is_interleaved: bool
    ) -> None:
        """Set the state vectors to `weights` times the solution."""
        for row in self.code.emit_range(self.jacobian.size):
            offset = self.jacobian.get_offset(row)
            indices = range(weights.shape[1])
            values = [self._get_unknown(row, index, is_interleaved).value for index in indices]
            for target, weight_row in zip(targets, weights.tolist(), strict=True):
                target[offset] = emit_weighted_sum(weight_row, values)


def _replace_non_finite(derivative: Value) -> Value:
    """Return 0 for a singular derivative, such as that of √x at 0, so that the iteration runs."""
    return derivative.code.where(abs(derivative) < np.inf, derivative, 0.0)
