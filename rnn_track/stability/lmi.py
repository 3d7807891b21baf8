"""Linear matrix inequalities (LMIs) as quadratic forms, and their check under rounding errors.

An expression is a linear function of one stacked vector ξ. A form is a sum of terms aᵀXb, with
expressions a and b and a symmetric matrix variable X. An inequality states that a form is positive
for every ξ ≠ 0. All inequalities are strict and homogeneous in the variables.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]  # of float64
type VariableValues = Mapping[str, Array]

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class LinearExpression:
    """The vector `matrix @ ξ`. Entries of ξ beyond the last column have zero coefficients.

    `magnitude` repeats every operation on absolute values, which bounds the rounding error of
    `matrix`.
    """

    matrix: Array
    magnitude: Array

    __array_ufunc__ = None  # makes NumPy defer to `__rmul__` and `__rmatmul__`

    def __len__(self) -> int:
        return len(self.matrix)

    def __add__(self, other: LinearExpression) -> LinearExpression:
        width = max(self.width, other.width)
        left = self.pad_columns(width)
        right = other.pad_columns(width)
        return LinearExpression(left.matrix + right.matrix, left.magnitude + right.magnitude)

    def __sub__(self, other: LinearExpression) -> LinearExpression:
        return self + -1.0 * other

    def __rmul__(self, factor: float | Array) -> LinearExpression:
        column = np.reshape(factor, (-1, 1))
        return LinearExpression(column * self.matrix, np.abs(column) * self.magnitude)

    def __rmatmul__(self, matrix: Array) -> LinearExpression:
        return LinearExpression(matrix @ self.matrix, np.abs(matrix) @ self.magnitude)

    def __getitem__(self, rows: slice) -> LinearExpression:
        return LinearExpression(self.matrix[rows], self.magnitude[rows])

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def pad_columns(self, width: int) -> LinearExpression:
        """Return the same expression with zero columns appended, up to `width`."""
        if width == self.width:
            return self
        zeros = np.zeros((len(self), width - self.width))
        return LinearExpression(np.hstack([self.matrix, zeros]), np.hstack([self.magnitude, zeros]))


def make_zero_expression(size: int) -> LinearExpression:
    return LinearExpression(np.zeros((size, 0)), np.zeros((size, 0)))


def stack_expressions(expressions: Iterable[LinearExpression]) -> LinearExpression:
    """Concatenate the vectors `expressions`, of which there may be none."""
    parts = [make_zero_expression(0), *expressions]
    width = max(part.width for part in parts)
    parts = [part.pad_columns(width) for part in parts]
    return LinearExpression(
        np.vstack([part.matrix for part in parts]), np.vstack([part.magnitude for part in parts])
    )


class StackedVector:
    """An allocator of the entries of one vector ξ."""

    def __init__(self) -> None:
        self.size = 0

    def allocate_entries(self, size: int) -> LinearExpression:
        """Append `size` entries to ξ, and return the expression that selects them."""
        selector = np.eye(size, self.size + size, k=self.size)
        self.size += size
        return LinearExpression(selector, selector)


@dataclass(frozen=True, eq=False)
class MatrixVariable:
    """A symmetric matrix with free entries (`rows`, `columns`), or a nonnegative diagonal."""

    name: str
    size: int
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    is_diagonal: bool = False

    def __call__(
        self, left: LinearExpression, right: LinearExpression | None = None
    ) -> QuadraticForm:
        """Return the form leftᵀ X right, or leftᵀ X left. An X of size 1 acts as a scalar."""
        right = left if right is None else right
        if self.size == 1 and len(left) > 1:
            return sum_forms(self(left[i : i + 1], right[i : i + 1]) for i in range(len(left)))
        return QuadraticForm((QuadraticTerm(1.0, self, left, right),) if self.size else ())


class QuadraticTerm(NamedTuple):
    """The term factor · leftᵀ variable right."""

    factor: float
    variable: MatrixVariable
    left: LinearExpression
    right: LinearExpression


@dataclass(frozen=True)
class QuadraticForm:
    """A quadratic form of ξ that is linear in the matrix variables."""

    terms: tuple[QuadraticTerm, ...] = ()

    __array_ufunc__ = None

    def __add__(self, other: QuadraticForm) -> QuadraticForm:
        return QuadraticForm(self.terms + other.terms)

    def __sub__(self, other: QuadraticForm) -> QuadraticForm:
        return self + -other

    def __neg__(self) -> QuadraticForm:
        return -1.0 * self

    def __rmul__(self, factor: float) -> QuadraticForm:
        if factor == 0:
            return QuadraticForm()
        terms = (term._replace(factor=factor * term.factor) for term in self.terms)
        return QuadraticForm(tuple(terms))

    def evaluate_matrix(self, values: VariableValues, size: int) -> tuple[Array, Array]:
        """Return the form's symmetric matrix, and the same sum taken over absolute values."""
        matrix, magnitude = np.zeros((2, size, size))
        for factor, variable, left, right in self.terms:
            value = values[variable.name]
            block = slice(left.width), slice(right.width)
            matrix[block] += factor * (left.matrix.T @ value @ right.matrix)
            magnitude[block] += abs(factor) * (left.magnitude.T @ np.abs(value) @ right.magnitude)
        return (matrix + matrix.T) / 2, (magnitude + magnitude.T) / 2


def sum_forms(forms: Iterable[QuadraticForm]) -> QuadraticForm:
    return sum(forms, QuadraticForm())


class MatrixInequality(NamedTuple):
    """The constraint that `form` is positive definite on vectors of `size` entries."""

    name: str
    form: QuadraticForm
    size: int

    def compute_margin(self, values: VariableValues) -> float:
        """Return the minimum eigenvalue, at unit scale, minus a bound on all rounding errors.

        A sum of products that is k operations deep has an error of at most k·ε times its magnitude.
        The eigenvalue is only an estimate: a Cholesky factorization has to confirm its sign.
        """
        matrix, magnitude = self.form.evaluate_matrix(values, self.size)
        if not (np.isfinite(magnitude).all() and (np.diag(magnitude) > 1e-200).all()):
            return -np.inf
        scale = 2.0 ** -np.round(np.log2(np.diag(magnitude)) / 2)  # powers of two scale exactly
        matrix = scale * matrix * scale[:, None]
        magnitude = scale * magnitude * scale[:, None]
        max_dimension = max(self.size, *(term.variable.size for term in self.form.terms))
        depth = 10 * max_dimension + len(self.form.terms) + 500
        assembly_error = depth * magnitude.sum(axis=1).max()
        factorization_error = (self.size + 2) * np.trace(magnitude)
        shifted = matrix - EPSILON * (assembly_error + factorization_error) * np.eye(self.size)
        margin = float(np.linalg.eigvalsh(shifted)[0])
        try:
            np.linalg.cholesky(shifted)
        except np.linalg.LinAlgError:
            return min(margin, 0.0)
        return margin


@dataclass
class LMIProblem:
    """Named matrix variables, and the inequalities that they must satisfy."""

    variables: dict[str, MatrixVariable] = field(default_factory=dict)
    inequalities: list[MatrixInequality] = field(default_factory=list)

    def declare_symmetric_matrix(
        self, name: str, size: int, zero_block: slice = slice(0)
    ) -> MatrixVariable:
        """Return the symmetric variable `name`, which is created on first use."""
        if name not in self.variables:
            is_free = np.triu(np.ones((size, size), dtype=bool))
            is_free[zero_block, zero_block] = False
            rows, columns = np.nonzero(is_free)
            self.variables[name] = MatrixVariable(name, size, rows, columns)
        return self.variables[name]

    def declare_multiplier(self, name: str, size: int) -> MatrixVariable:
        """Return the nonnegative diagonal variable `name`, which is created on first use."""
        indices = np.arange(size)
        variable = MatrixVariable(name, size, indices, indices, is_diagonal=True)
        return self.variables.setdefault(name, variable)

    def add_inequality(self, name: str, form: QuadraticForm, xi: StackedVector) -> None:
        """Require that `form` is positive definite in `xi`."""
        if xi.size:
            self.inequalities.append(MatrixInequality(name, form, xi.size))

    @property
    def scalar_count(self) -> int:
        """The number of scalar decision variables."""
        return sum(len(variable.rows) for variable in self.variables.values())

    def compute_margin(self, values: VariableValues) -> float:
        """Return a number that is positive only if `values` is feasible in exact arithmetic."""
        for name, variable in self.variables.items():
            value = values.get(name)
            if value is None or value.shape != (variable.size, variable.size):
                return -np.inf
            structured = np.zeros_like(value)
            entries = value[variable.rows, variable.columns]
            structured[variable.rows, variable.columns] = entries
            structured[variable.columns, variable.rows] = entries
            has_wrong_sign = variable.is_diagonal and (entries < 0).any()
            if has_wrong_sign or not np.array_equal(value, structured):
                return -np.inf
        return min(inequality.compute_margin(values) for inequality in self.inequalities)
