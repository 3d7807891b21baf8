"""Approximate block cross-validation, which estimates a fit's test error from its training data."""

from typing import NamedTuple

import numpy as np

from rnn_track.sysid.least_squares import compute_rms
from rnn_track.typing import Array

FOLD_COUNT = 12
# A fold keeps 3 % of its weight. Without it, a log with one input step would be unidentifiable.
HOLDOUT_WEIGHT = 0.97


class CrossValidationScore(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        residuals: The residual of each sample under the refit that holds out its fold.
        uncertainty: The jackknife estimate of the RMS prediction error under a new input.
    """

    residuals: Array
    uncertainty: float

    @property
    def value(self) -> float:
        """The combined score. Lower is better."""
        return float(np.hypot(compute_rms(self.residuals), self.uncertainty / 2))

    def is_significantly_better(self, other: CrossValidationScore) -> bool:
        """Return whether it is lower by 30 %, or by 2 % and half the folds' standard error."""
        if not self.value < 0.98 * other.value:
            return False
        if self.value < 0.7 * other.value:
            return True
        differences = other.residuals**2 - self.residuals**2
        folds = np.array_split(differences, min(FOLD_COUNT, len(differences)))
        half_standard_error = np.std([np.mean(fold) for fold in folds]) / np.sqrt(4 * len(folds))
        return bool(other.value**2 - self.value**2 > half_standard_error)


def cross_validate(
    residual: Array,
    jacobian: Array,
    precision: Array,
    rows: np.ndarray,
    surrogate_jacobian: Array | None,
) -> CrossValidationScore:
    """Hold out each contiguous fold in turn, approximating the refit by one Gauss–Newton step.

    Args:
        residual: The residual at the optimum, shape (observations,).
        jacobian: Its Jacobian, shape (observations, unknowns).
        precision: The inverse prior variances, shape (unknowns,).
        rows: The indices of the observations that may be held out.
        surrogate_jacobian: The Jacobian under another input, or None for a time series. The
            variation of the refits under it gives the uncertainty.
    """
    from scipy.linalg.lapack import dposv

    weight = 1.0 if surrogate_jacobian is None else HOLDOUT_WEIGHT
    failure = CrossValidationScore(np.full(len(rows), np.inf), np.inf)
    with np.errstate(all="ignore"):
        hessian = jacobian.T @ jacobian + np.diag(precision)
        hessian += np.diag(1e-11 * hessian.diagonal())
        if not (np.isfinite(hessian).all() and np.isfinite(residual).all()):
            return failure
        holdout_residuals = []
        steps = []
        for fold in np.array_split(rows, FOLD_COUNT):
            block = jacobian[fold]
            _, step, is_singular = dposv(
                hessian - weight * block.T @ block, weight * block.T @ residual[fold]
            )
            if is_singular:
                return failure
            steps.append(step)
            holdout_residuals.append(residual[fold] + block @ step)
        if surrogate_jacobian is None:
            # The linearisation of a chaotic series is unbounded, but a real forecast error is
            # bounded by the range of the series.
            return CrossValidationScore(np.concatenate(holdout_residuals).clip(-2, 2), 0.0)
        uncertainty = compute_rms(surrogate_jacobian @ np.transpose(steps)) * np.sqrt(FOLD_COUNT)
    return CrossValidationScore(np.concatenate(holdout_residuals), uncertainty)


def compute_median_score(scores: list[CrossValidationScore]) -> CrossValidationScore:
    """Return the score of a committee whose output is the median of its members' outputs."""
    residuals = np.median([score.residuals for score in scores], axis=0)
    uncertainty = float(np.median([score.uncertainty for score in scores]))
    return CrossValidationScore(residuals, uncertainty)
