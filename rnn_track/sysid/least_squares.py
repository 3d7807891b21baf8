"""Levenberg–Marquardt with a Gaussian prior, bounds and geodesic acceleration."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnn_track.typing import Array

_INITIAL_DAMPING = 1e-3


@dataclass
class LevenbergMarquardt:
    """Minimises |r(w)|² + Σ precision (w − prior_mean)² over lower ≤ w ≤ upper.

    The damping persists between calls of `minimize_cost`, so the prior can change between them.

    Attributes:
        compute_residual: Returns r(w), which may be non-finite.
        linearize_residual: Returns r(w) and the Jacobian ∂r/∂w.
        w: The current iterate.
        precision: The inverse prior variance of each unknown.
        prior_mean: The prior mean of each unknown.
        lower: The lower bounds.
        upper: The upper bounds.
        breakpoint_density: r is not differentiable where breakpoint_density · w is an integer.
        damping: Relative to the typical curvature.
    """

    compute_residual: Callable[[Array], Array]
    linearize_residual: Callable[[Array], tuple[Array, Array]]
    w: Array
    precision: Array
    prior_mean: Array
    lower: Array | float = -np.inf
    upper: Array | float = np.inf
    breakpoint_density: Array | float = 0.0
    damping: float = _INITIAL_DAMPING

    def compute_cost(self, w: Array, residual: Array) -> float:
        """Return the objective at `w`, or infinity if it is not finite."""
        with np.errstate(all="ignore"):
            cost = residual @ residual + self.precision @ (w - self.prior_mean) ** 2
        return float(cost) if np.isfinite(cost) else np.inf

    def minimize_cost(
        self,
        iterations: int,
        tolerance: float = 1e-4,
        update_prior: Callable[[Array, Array], None] | None = None,
    ) -> None:
        """Update `w` by at most `iterations` steps.

        Args:
            iterations: The maximum number of steps.
            tolerance: Stop after three consecutive steps with a smaller relative cost reduction.
            update_prior: Called with r and JᵀJ before each step. It may change the prior.
        """
        small_step_count = 0
        for _ in range(iterations):
            residual, jacobian = self.linearize_residual(self.w)
            with np.errstate(all="ignore"):
                gram = jacobian.T @ jacobian
            if not (np.isfinite(gram).all() and np.isfinite(residual).all()):
                return
            if update_prior:
                update_prior(residual, gram)
            with np.errstate(all="ignore"):
                reduction = self._take_step(residual, jacobian, gram)
            small_step_count = small_step_count + 1 if reduction < tolerance else 0
            if reduction == 0 or small_step_count == 3:
                return

    def _take_step(self, residual: Array, jacobian: Array, gram: Array) -> float:
        """Take one descent step, and return the relative cost reduction."""
        from scipy.linalg.lapack import dpotrf, dpotrs

        w = self.w
        cost = self.compute_cost(w, residual)
        gradient = jacobian.T @ residual + self.precision * (w - self.prior_mean)
        frozen = ((w <= self.lower) & (gradient > 0)) | ((w >= self.upper) & (gradient < 0))
        curvature = max(float(np.mean(np.sqrt(gram.diagonal()))) ** 2, 1e-12)
        for attempt in range(10):
            diagonal = self.precision + np.where(frozen, 1e20, self.damping) * curvature
            cholesky, failed = dpotrf(gram + np.diag(diagonal))
            if not failed:
                step = self._clip_to_bounds(w - dpotrs(cholesky, gradient)[0]) - w
                linear_change = jacobian @ step
                trial = w + step
                predicted_reduction = cost - self.compute_cost(trial, residual + linear_change)
                trial_residual = self.compute_residual(trial)
                trial_cost = self.compute_cost(trial, trial_residual)
                if cost - trial_cost < 0.75 * predicted_reduction and trial_cost < np.inf:
                    # Geodesic acceleration, with the second derivative estimated from the trial.
                    nonlinear_change = trial_residual - residual - linear_change
                    acceleration = -dpotrs(cholesky, jacobian.T @ nonlinear_change)[0]
                    if acceleration @ acceleration < step @ step:
                        second = self._clip_to_bounds(trial + acceleration)
                        second_cost = self.compute_cost(second, self.compute_residual(second))
                        if second_cost < trial_cost:
                            trial = second
                            trial_cost = second_cost
                density = self.breakpoint_density
                crossed = np.floor(density * w) != np.floor(density * trial)
                if cost - trial_cost < 0.5 * predicted_reduction and (crossed & ~frozen).any():
                    # A minimum at a breakpoint would raise the damping until no unknown moves.
                    frozen |= crossed
                    continue
                if trial_cost < cost:
                    gain_ratio = min((cost - trial_cost) / max(predicted_reduction, 1e-300), 1.0)
                    factor = max(0.2, 1 - (2 * gain_ratio - 1) ** 3)
                    self.damping = max(self.damping * factor, 1e-15)
                    self.w = trial
                    return 1 - trial_cost / cost
            self.damping *= 3 + 2 * attempt
        self.damping = _INITIAL_DAMPING
        return 0.0

    def _clip_to_bounds(self, w: Array) -> Array:
        return np.clip(w, self.lower, self.upper)


def compute_rms(values: Array) -> float:
    """Return the root mean square, or infinity if any value is not finite."""
    with np.errstate(all="ignore"):
        rms = float(np.sqrt(np.mean(values**2)))
    return rms if np.isfinite(rms) else np.inf
