"""A primal-dual interior-point method that finds a strictly feasible point of an LMI problem.

    maximize t   subject to   S = F(y) − tI ⪰ 0   and   tr F(y) = tr I

The dual is X ⪰ 0, tr X = 1, F*(X) = ν F*(I), and ν tr I bounds t from above. Both problems have an
obvious interior point. Steps use Nesterov–Todd scaling with Mehrotra's predictor-corrector. The
solver is not trusted: the caller checks every candidate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from rnn_track.stability.linear_map import LMIOperator
from rnn_track.stability.lmi import Array, LMIProblem, VariableValues

MAX_STEPS = 60
MIN_DUALITY_GAP = 1e-10


def generate_candidates(problem: LMIProblem) -> Iterator[VariableValues]:
    """Yield the iterates with t > 0, until the dual bound is negative or progress stops."""
    iterate = _PrimalDualIterate(LMIOperator(problem))
    for _ in range(MAX_STEPS):
        try:
            step_length = iterate.take_step()
        except np.linalg.LinAlgError:
            return
        if iterate.t > 0:
            yield iterate.operator.unpack_values(iterate.y)
        if not (iterate.nu > 0 and iterate.gap > MIN_DUALITY_GAP and step_length > 1e-3):
            return


class _NewtonDirection(NamedTuple):
    """A search direction, with dX and dS in the scaled basis, and its maximum step lengths."""

    dy: Array
    dt: float
    dnu: float
    dX: list[Array]
    dx: Array
    dS: list[Array]
    ds: Array
    max_dual_step: float
    max_primal_step: float


class _PrimalDualIterate:
    """An iterate. The multipliers' signs form one diagonal block, with slack s and dual x."""

    def __init__(self, operator: LMIOperator) -> None:
        self.operator = operator
        self.multipliers = slice(operator.multiplier_offset, None)
        self.identities = [np.eye(block.size) for block in operator.blocks]
        ones = np.ones(operator.scalar_count - operator.multiplier_offset)
        self.dimension = sum(map(len, self.identities)) + len(ones)
        self.trace = self.apply_adjoint(self.identities, ones)
        self.y = self.dimension * self.trace / (self.trace @ self.trace)
        spectra = map(np.linalg.eigvalsh, operator(self.y))
        eigenvalues = np.concatenate([*spectra, self.y[self.multipliers]])
        self.t = eigenvalues.min() - np.abs(eigenvalues).max()
        self.nu = 1 / self.dimension
        self.X = [self.nu * identity for identity in self.identities]
        self.x = self.nu * ones
        self.gap = np.inf

    def apply_adjoint(self, matrices: list[Array], diagonal: Array) -> Array:
        y = self.operator.apply_adjoint(matrices)
        y[self.multipliers] += diagonal
        return y

    def compute_slack(self, y: Array, t: float) -> tuple[list[Array], Array]:
        blocks = zip(self.operator(y), self.identities, strict=True)
        return [matrix - t * identity for matrix, identity in blocks], y[self.multipliers] - t

    def take_step(self) -> float:
        """Take one predictor-corrector step, and return its fraction of the full Newton step."""
        system = _NewtonSystem(self)
        spectra = system.spectra
        s = system.s
        self.gap = float(sum(lam @ lam for lam in spectra) + self.x @ s)

        predictor = system.solve_direction([-np.diag(lam) for lam in spectra], -self.x)
        dual_step = min(predictor.max_dual_step, 1.0)
        primal_step = min(predictor.max_primal_step, 1.0)
        blocks = list(zip(spectra, predictor.dX, predictor.dS, strict=True))
        predicted_gap = (self.x + dual_step * predictor.dx) @ (s + primal_step * predictor.ds)
        predicted_gap += sum(
            np.vdot(np.diag(lam) + dual_step * dX, np.diag(lam) + primal_step * dS)
            for lam, dX, dS in blocks
        )

        mu = (predicted_gap / self.gap) ** 2 * self.gap / self.dimension
        targets = [
            np.diag(mu / lam - lam) - (dX @ dS + dS @ dX) / (lam + lam[:, None])
            for lam, dX, dS in blocks
        ]
        corrector = system.solve_direction(targets, (mu - predictor.dx * predictor.ds) / s - self.x)
        boundary_fraction = 0.9 + 0.09 * min(dual_step, primal_step)
        dual_step = min(boundary_fraction * corrector.max_dual_step, 1.0)
        primal_step = min(boundary_fraction * corrector.max_primal_step, 1.0)

        updates = [G @ dX @ G.T for G, dX in zip(system.scalings, corrector.dX, strict=True)]
        self.X = [X + dual_step / 2 * (dX + dX.T) for X, dX in zip(self.X, updates, strict=True)]
        self.x = self.x + dual_step * corrector.dx
        self.nu = self.nu + dual_step * corrector.dnu
        self.y = self.y + primal_step * corrector.dy
        self.t = self.t + primal_step * corrector.dt
        return max(dual_step, primal_step)


class _NewtonSystem:
    """The factorized Newton equations at an iterate, bordered by the equations of t and ν."""

    def __init__(self, iterate: _PrimalDualIterate) -> None:
        self.iterate = iterate
        S, self.s = iterate.compute_slack(iterate.y, iterate.t)
        # In the basis G, both X and S become the same diagonal matrix Λ.
        scalings = map(_compute_nesterov_todd_scaling, iterate.X, S, strict=False)
        self.scalings, self.spectra = zip(*scalings, strict=True)
        self.ratio = iterate.x / self.s

        normal = iterate.operator.build_normal_matrix(list(self.scalings))
        diagonal = np.einsum("ii->i", normal)
        diagonal[iterate.multipliers] += self.ratio
        # Some variables are redundant, which makes the matrix singular without regularization.
        diagonal[:] = diagonal * (1 + 1e-12) + 1e-30
        self.factor = cho_factor(normal.T, lower=True, overwrite_a=True, check_finite=False)
        squares = [G @ (G.T @ G) @ G.T for G in self.scalings]
        self.border = np.stack([-iterate.apply_adjoint(squares, self.ratio), iterate.trace], axis=1)
        self.solved_border = cho_solve(self.factor, self.border, check_finite=False)
        corner = np.diag([sum(map(np.trace, squares)) + self.ratio.sum(), 0.0])
        self.schur_complement = corner - self.border.T @ self.solved_border

    def solve_direction(self, targets: list[Array], diagonal_target: Array) -> _NewtonDirection:
        """Solve ΔX + ΔS = target in the scaled basis, together with the dual equations."""
        iterate = self.iterate
        blocks = zip(iterate.X, self.scalings, targets, strict=True)
        shifted_X = [X + G @ target @ G.T for X, G, target in blocks]
        shifted_x = iterate.x + diagonal_target
        residual = iterate.apply_adjoint(shifted_X, shifted_x) - iterate.nu * iterate.trace
        trace_residual = sum(map(np.trace, shifted_X)) + shifted_x.sum() - 1
        dy = cho_solve(self.factor, residual, check_finite=False)
        border_residual = [-trace_residual, 0.0] - self.border.T @ dy
        dt, dnu = np.linalg.solve(self.schur_complement, border_residual)
        dy -= self.solved_border @ [dt, dnu]
        dS, ds = iterate.compute_slack(dy, dt)
        dS = [G.T @ block @ G for G, block in zip(self.scalings, dS, strict=True)]
        dX = [target - block for target, block in zip(targets, dS, strict=True)]
        dx = diagonal_target - self.ratio * ds
        max_dual_step = _compute_max_step(self.spectra, dX, dx / iterate.x)
        max_primal_step = _compute_max_step(self.spectra, dS, ds / self.s)
        return _NewtonDirection(dy, dt, dnu, dX, dx, dS, ds, max_dual_step, max_primal_step)


def _compute_nesterov_todd_scaling(X: Array, S: Array) -> tuple[Array, Array]:
    """Return G and λ with GᵀSG = G⁻¹XG⁻ᵀ = diag(λ)."""
    lower = np.linalg.cholesky(X)
    squares, vectors = np.linalg.eigh(lower.T @ S @ lower)
    if not squares[0] > 0:
        raise np.linalg.LinAlgError("the slack matrix lost positive definiteness by rounding")
    return lower @ vectors * squares**-0.25, np.sqrt(squares)


def _compute_max_step(
    spectra: tuple[Array, ...], directions: list[Array], relative_diagonal: Array
) -> float:
    """Return the longest step along `directions` that keeps every block positive definite."""
    minimum = relative_diagonal.min(initial=-1e-9)
    for lam, direction in zip(spectra, directions, strict=True):
        minimum = min(minimum, np.linalg.eigvalsh(direction / np.sqrt(lam * lam[:, None]))[0])
    return -1 / minimum
