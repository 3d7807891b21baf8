"""Decompositions: torch functions that express an operation through ones with lowering rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnn_track.compiler.torch_internals import load_private_name

aten = torch.ops.aten

MAX_SOLVE_SIZE = 16  # the elimination is unrolled over the columns
MAX_DETERMINANT_SIZE = 4


def _solve_gauss_jordan(matrix: Tensor, right: Tensor) -> Tensor:
    """Return matrix⁻¹ right, by Gauss–Jordan elimination with partial pivoting."""
    size = matrix.shape[-1]
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    augmented = torch.cat([part.expand(*batch, size, -1) for part in (matrix, right)], -1)
    rows = torch.arange(size)[:, None]
    for column in range(size):
        pivot_row = augmented[..., column : column + 1, :]
        if column < size - 1:
            pivot_index = (
                augmented[..., column:, :1].detach().abs().argmax(-2, keepdim=True) + column
            )
            displaced_row = pivot_row
            pivot_row = torch.where(rows == pivot_index, augmented, 0.0).sum(-2, keepdim=True)
            augmented = torch.where(rows == pivot_index, displaced_row, augmented)
        normalized_row = pivot_row[..., 1:] / pivot_row[..., :1]
        augmented = torch.where(
            rows == column, normalized_row, augmented[..., 1:] - augmented[..., :1] * normalized_row
        )
    return augmented


def _make_unused_output(matrix: Tensor, *trailing_shape: int) -> Tensor:
    """Return a placeholder for the pivots or the status that torch returns with a result."""
    return torch.zeros((*matrix.shape[:-2], *trailing_shape), dtype=torch.int32)


def _decompose_solve(
    matrix: Tensor, right: Tensor, left: bool = True, check_errors: bool = False
) -> Any:
    size = matrix.shape[-1]
    if size > MAX_SOLVE_SIZE or not left:
        return NotImplemented
    is_vector = right.ndim == 1 or right.shape == matrix.shape[:-1]
    solution = _solve_gauss_jordan(matrix, right[..., None] if is_vector else right)
    solution = solution[..., 0] if is_vector else solution
    return (
        solution,
        torch.zeros_like(matrix),
        _make_unused_output(matrix, size),
        _make_unused_output(matrix),
    )


def _decompose_inverse(matrix: Tensor, check_errors: bool = False) -> Any:
    if matrix.shape[-1] > MAX_SOLVE_SIZE:
        return NotImplemented
    return _solve_gauss_jordan(
        matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    ), _make_unused_output(matrix)


def _decompose_determinant(matrix: Tensor) -> Any:
    """Use cofactor expansion, which has no division and so also handles a singular matrix."""
    size = matrix.shape[-1]
    if size > MAX_DETERMINANT_SIZE:
        return NotImplemented

    def compute_minor(row: int, columns: list[int]) -> Tensor:
        if len(columns) == 1:
            return matrix[..., row, columns[0]]
        terms = [
            (-1) ** i * matrix[..., row, c] * compute_minor(row + 1, [o for o in columns if o != c])
            for i, c in enumerate(columns)
        ]
        return sum(terms[1:], terms[0])

    return (
        compute_minor(0, list(range(size))),
        torch.zeros_like(matrix),
        _make_unused_output(matrix, size),
    )


def _decompose_copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).contiguous()


def load_trace_time_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return those applied before differentiation, since torch's derivatives would not compile."""
    return {
        load_private_name("torch:ops.aten._linalg_solve_ex.default"): _decompose_solve,
        aten.linalg_inv_ex.default: _decompose_inverse,
        load_private_name("torch:ops.aten._linalg_det.default"): _decompose_determinant,
        aten.copy.default: _decompose_copy,
    }


def _decompose_arg_extremum(
    extremum: Any, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    """Return the index of the first extremum, or of the first NaN."""
    if dim is None or x.ndim == 0:
        index = _decompose_arg_extremum(extremum, x.reshape(-1), 0)
        return index.reshape([1] * x.ndim) if keepdim else index
    size = x.shape[dim]
    indices = torch.arange(size).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    is_extremum = (x == extremum(x, dim, keepdim=True)) | (x != x)
    return torch.where(is_extremum, indices, size - 1).amin(dim, keepdim=keepdim)


def _decompose_extremum_with_index(
    extremum: Any, x: Tensor, dim: int, keepdim: bool = False
) -> Any:
    return extremum(x, dim, keepdim=keepdim), _decompose_arg_extremum(extremum, x, dim, keepdim)


def _decompose_masked_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if len(indices) != 1 or values.numel() != 1:
        return NotImplemented
    mask = indices[0].reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
    return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)


def _decompose_addmm(
    bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    return alpha * (a @ b) + (beta * bias if beta else 0)


def _decompose_variance(
    x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    count = x.numel() // max(total.numel(), 1)
    return total / max(count - (1 if correction is None else correction), 0)


def _decompose_repeat(x: Tensor, counts: list[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    interleaved = x.reshape([n for size in shape for n in (1, size)])
    pairs = list(zip(counts, shape, strict=True))
    return interleaved.expand([n for pair in pairs for n in pair]).reshape(
        [c * s for c, s in pairs]
    )


_CUSTOM_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.argmax.default: partial(_decompose_arg_extremum, torch.amax),
    aten.argmin.default: partial(_decompose_arg_extremum, torch.amin),
    aten.max.dim: partial(_decompose_extremum_with_index, torch.amax),
    aten.min.dim: partial(_decompose_extremum_with_index, torch.amin),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.index_put.default: _decompose_masked_put,
    aten.addmm.default: _decompose_addmm,
    aten.addmv.default: _decompose_addmm,
    aten.baddbmm.default: _decompose_addmm,
    aten.var.correction: _decompose_variance,
    aten.var_mean.correction: lambda x, dim=None, correction=1, keepdim=False: (
        x.var(dim, correction=correction, keepdim=keepdim),
        x.mean(dim, keepdim=keepdim),
    ),
    aten.softshrink_backward.default: lambda cotangent, x, threshold: cotangent.where(
        ~(x.abs() <= threshold), 0
    ),
    aten.repeat.default: _decompose_repeat,
    aten.trace.default: lambda x: x.diagonal().sum(),
}


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    """Return the decomposition of an ATen overload, or None."""
    if op in _CUSTOM_DECOMPOSITIONS:
        return _CUSTOM_DECOMPOSITIONS[op]
    return load_private_name("torch._decomp:decomposition_table").get(op)
