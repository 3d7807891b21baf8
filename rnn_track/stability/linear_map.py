"""The linear map F from a problem's scalar variables y to its matrices, kept in factored form.

Each matrix is Σ LᵀXR over a few terms. An interior-point step needs Mᵢⱼ = ⟨Fᵢ, W Fⱼ W⟩, and the
factors give each entry of M in a few operations. A general solver, which has only the expanded Fᵢ,
needs thousands.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnn_track.stability.lmi import (
    Array,
    LMIProblem,
    MatrixInequality,
    MatrixVariable,
    VariableValues,
)


class FactoredInequality:
    """One inequality: Σ LₜᵀXRₜ for each full variable, and Σ yᵣ sym(lᵣ rᵣᵀ) for the multipliers.

    Attributes:
        factors: L and R of each full variable, both of shape (terms, variable.size, size).
        left: The rows lᵣ.
        right: The rows rᵣ.
        row_indices: For each of those rows, the index of its multiplier in y.
        multiplier_indices: The distinct `row_indices`.
        incidence: The 0/1 matrix that sums the rows of each multiplier.
    """

    def __init__(self, inequality: MatrixInequality, slices: dict[MatrixVariable, slice]) -> None:
        self.size = size = inequality.size
        pairs: dict[MatrixVariable, list] = defaultdict(list)
        left_rows = [np.zeros((0, size))]
        right_rows = [np.zeros((0, size))]
        row_indices = [np.arange(0)]
        for factor, variable, left, right in inequality.form.terms:
            L = factor * left.pad_columns(size).matrix
            R = right.pad_columns(size).matrix
            if variable.is_diagonal:
                left_rows.append(L)
                right_rows.append(R)
                row_indices.append(slices[variable].start + variable.rows)
            else:  # listing both orders makes the sum symmetric
                pairs[variable] += [(L, R)] if left is right else [(L / 2, R), (R, L / 2)]
        self.factors = {
            variable: tuple(np.array(pairs[variable]).swapaxes(0, 1))
            for variable in slices
            if variable in pairs
        }
        self.left = np.vstack(left_rows)
        self.right = np.vstack(right_rows)
        self.row_indices = np.concatenate(row_indices)
        self.multiplier_indices = np.unique(self.row_indices)
        self.incidence = (self.row_indices[:, None] == self.multiplier_indices).astype(float)


class LMIOperator:
    """F, its adjoint, and its normal matrix under a scaling. The multipliers come last in y."""

    def __init__(self, problem: LMIProblem) -> None:
        self.slices: dict[MatrixVariable, slice] = {}
        self.scalar_count = 0
        self.multiplier_offset = 0
        for variable in sorted(problem.variables.values(), key=lambda v: (v.is_diagonal, -v.size)):
            start = self.scalar_count
            self.scalar_count += len(variable.rows)
            self.slices[variable] = slice(start, self.scalar_count)
            if not variable.is_diagonal:
                self.multiplier_offset = self.scalar_count
        self.blocks = [
            FactoredInequality(inequality, self.slices) for inequality in problem.inequalities
        ]

    def unpack_values(self, y: Array) -> VariableValues:
        """Return the variables by name. A full one is U + Uᵀ, where y fills the triangle U."""
        values = {}
        for variable, entries in self.slices.items():
            upper = np.zeros((variable.size, variable.size))
            upper[variable.rows, variable.columns] = y[entries]
            values[variable.name] = upper if variable.is_diagonal else upper + upper.T
        return values

    def __call__(self, y: Array) -> list[Array]:
        values = self.unpack_values(y)
        matrices = []
        for block in self.blocks:
            total = block.left.T @ (y[block.row_indices, None] * block.right)
            for variable, (left, right) in block.factors.items():
                product = values[variable.name] @ right
                total += left.reshape(-1, block.size).T @ product.reshape(-1, block.size)
            matrices.append((total + total.T) / 2)
        return matrices

    def expand_blocks(self) -> Iterator[tuple[int, Any]]:
        """Yield each block's size, and the sparse map from y to its flattened matrix."""
        from scipy import sparse

        for block in self.blocks:
            column_blocks = []
            for variable, entries in self.slices.items():
                columns = sparse.csc_array((block.size**2, len(variable.rows)))
                for L, R in zip(*block.factors.get(variable, ((), ())), strict=True):
                    product = sparse.kron(sparse.csc_array(L.T), sparse.csc_array(R.T), "csc")
                    for indices in _flatten_indices(variable):
                        columns += product[:, indices]
                offsets = block.row_indices - entries.start
                for i in np.flatnonzero((offsets >= 0) & (offsets < len(variable.rows))):
                    selector = np.eye(1, len(variable.rows), offsets[i])
                    outer = sparse.csc_array(np.outer(block.left[i], block.right[i]).reshape(-1, 1))
                    columns += outer @ sparse.csc_array(selector)
                column_blocks.append(columns)
            yield block.size, sparse.hstack(column_blocks, "csr")

    def apply_adjoint(self, matrices: list[Array]) -> Array:
        y = np.zeros(self.scalar_count)
        for block, matrix in zip(self.blocks, matrices, strict=True):
            row_products = (block.left @ matrix * block.right).sum(axis=1)
            y[block.multiplier_indices] += row_products @ block.incidence
            for variable, (left, right) in block.factors.items():
                product = (left @ matrix @ right.mT).sum(axis=0)
                y[self.slices[variable]] += 2 * product[variable.rows, variable.columns]
        return y

    def build_normal_matrix(self, scalings: list[Array]) -> Array:
        """Return the upper triangle of ⟨Fᵢ, W Fⱼ W⟩, summed over blocks, with W = GGᵀ for each."""
        normal = np.zeros((self.scalar_count, self.scalar_count))
        products_by_pair = defaultdict(list)
        for block, G in zip(self.blocks, scalings, strict=True):
            factors = [(u, L @ G, R @ G) for u, (L, R) in block.factors.items()]
            for i, (u, Lu, Ru) in enumerate(factors):
                for v, Lv, Rv in factors[i:]:
                    products = _multiply_term_pairs(Lu, Lv), _multiply_term_pairs(Ru, Rv)
                    products_by_pair[u, v].append(products)
            indices = block.multiplier_indices
            if not len(indices):
                continue
            left = block.left @ G
            right = block.right @ G
            mixed = left @ right.T
            rows = (left @ left.T) * (right @ right.T) + mixed * mixed.T
            normal[np.ix_(indices, indices)] += block.incidence.T @ rows @ block.incidence / 2
            for u, L, R in factors:
                full = (L @ left.T).transpose(2, 1, 0) @ (R @ right.T).transpose(2, 0, 1)
                rows = full[:, u.rows, u.columns] + full[:, u.columns, u.rows]
                normal[self.slices[u], indices] += rows.T @ block.incidence
        for (u, v), pairs in products_by_pair.items():
            lefts, rights = (np.concatenate(side, axis=1) for side in zip(*pairs, strict=True))
            target = normal[self.slices[u], self.slices[v]]
            upper, lower = _flatten_indices(v)
            chunk_size = max(1, 50_000 // v.size**2)  # so that a chunk stays in the CPU cache
            for start in range(0, len(u.rows), chunk_size):
                chunk = slice(start, start + chunk_size)
                full = (2 * lefts[u.rows[chunk]]).mT @ rights[u.columns[chunk]]
                full = full.reshape(len(full), -1)
                np.add(full.take(upper, axis=1), full.take(lower, axis=1), out=target[chunk])
        return normal


def _flatten_indices(variable: MatrixVariable) -> tuple[Array, Array]:
    """Return the row-major indices of the free entries, and of their transposes."""
    upper = variable.rows * variable.size + variable.columns
    lower = variable.columns * variable.size + variable.rows
    return upper, lower


def _multiply_term_pairs(a: Array, b: Array) -> Array:
    """Return aₛ bₜᵀ for all pairs of terms, with shape (rows of a, pairs, rows of b)."""
    width = a.shape[2]
    product = a.swapaxes(0, 1).reshape(-1, width) @ b.reshape(-1, width).T
    return product.reshape(a.shape[1], -1, b.shape[1])
