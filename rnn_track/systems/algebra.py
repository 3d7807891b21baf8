"""Matrix products that broadcast over nodes and batches."""

import torch
from torch import Tensor

SOLVE_BLOCK_SIZE = 8


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply a matrix (..., n, m) by a vector (..., m). The result has shape (..., n)."""
    if matrix.ndim == 2 and vector.ndim > 1:
        return vector @ matrix.mT
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def outer(left: Tensor, right: Tensor) -> Tensor:
    """Return the outer product of `left` (..., n) and `right` (..., m), shape (..., n, m)."""
    return left.unsqueeze(-1) * right.unsqueeze(-2)


def compute_squared_norm(matrix: Tensor) -> Tensor:
    """Return the squared Frobenius norm of `matrix` (..., n, m), shape (..., 1, 1)."""
    return matrix.square().sum((-2, -1), keepdim=True)


def compute_inverse_quadratic_form(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return tr(columnsᵀ matrix⁻¹ columns) for a positive definite matrix, summed over the batch.

    Uses block elimination by Schur complements, because the native engine solves only small
    linear systems.
    """
    k = SOLVE_BLOCK_SIZE
    pivot_block = matrix[..., :k, :k]
    off_diagonal_block = matrix[..., :k, k:]
    top_rows = columns[..., :k, :]
    solution = torch.linalg.solve(pivot_block, top_rows)
    total = (top_rows * solution).sum()
    if matrix.shape[-1] <= k:
        return total
    correction = off_diagonal_block.mT @ torch.linalg.solve(pivot_block, off_diagonal_block)
    schur_complement = matrix[..., k:, k:] - correction
    reduced_columns = columns[..., k:, :] - off_diagonal_block.mT @ solution
    return total + compute_inverse_quadratic_form(schur_complement, reduced_columns)
