"""Gaussian priors on a network's weights, with precisions set by MacKay's evidence framework."""

import numpy as np

from rnn_track.sysid.correlation import compute_autocorrelation
from rnn_track.sysid.least_squares import LevenbergMarquardt
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.typing import Array

# Steps before the first evidence update, which would prune the units that are not yet in use.
BURN_IN_STEPS = 10
WEAK_PRECISION = 0.1  # of the prior that keeps the other weights near their initial values


class EvidencePrior:
    """Automatic relevance determination for the weights of the hidden units.

    The weights from one signal to the units share a precision, as do those from the units to one
    state. The nonlinearity is thereby pruned from signals and states that do not need it.

    Args:
        network: The network to fit.
        free_indices: The indices of the fitted weights.
        state_count: The number of initial-state entries, which follow the weights in the unknowns.
        outputs: The measured outputs of each window.
        is_structured: Whether each unit has a fixed role. Its weights then get the weak prior.

    Attributes:
        groups: The group of each unknown. Group 0 has a fixed precision.
        is_hidden: Whether each unknown has an adaptive precision.
        fixed_precision: The precision of each unknown in group 0.
    """

    def __init__(
        self,
        network: StateSpaceNetwork,
        free_indices: np.ndarray,
        state_count: int,
        outputs: list[Array],
        is_structured: bool,
    ):
        groups = network.make_mask()
        is_inner_group = [False]
        for name, view in network.unflatten_weights(groups).items():
            if name.endswith(("inner", "outer")) and not is_structured:
                view[:] = len(is_inner_group) + np.arange(len(view))[:, None]
                is_inner_group += [name.endswith("inner")] * len(view)
        self.groups = np.append(groups[free_indices], np.zeros(state_count)).astype(int)
        self.is_hidden = self.groups > 0
        self.is_inner_group = np.array(is_inner_group)[: self.groups.max() + 1]
        self.fixed_precision = np.full(len(self.groups), WEAK_PRECISION * bool(network.shape.units))
        self.outputs = outputs
        self.output_correlation = np.empty(0)
        self.step_count = 0

    def advance_schedule(self) -> bool:
        """Count one optimiser step, and return whether `update_precision` is due before it."""
        self.step_count += 1
        return self.step_count % 3 == 1 and bool(self.fixed_precision.any())

    def update_precision(
        self, optimizer: LevenbergMarquardt, residuals: list[Array], gram: Array
    ) -> None:
        """Set `optimizer.precision` from the residual of each window and from JᵀJ."""
        residual = np.concatenate(residuals)
        count = np.count_nonzero(~np.isnan(residual))
        correlation_length = self._estimate_correlation_length(residuals)
        noise_variance = correlation_length * np.nansum(residual**2) / count
        if self.step_count < BURN_IN_STEPS or not self.is_hidden.any():
            hidden_precision = 0.3 * noise_variance
        else:
            hessian = gram + np.diag(optimizer.precision + 1e-11 * gram.diagonal())
            # MacKay's γ: the degree to which the data determine each unknown.
            gamma = (1 - optimizer.precision * np.linalg.inv(hessian).diagonal()).clip(0, 1)
            variance = noise_variance / max(1 - correlation_length * gamma.sum() / count, 0.3)
            # One pseudo-weight of typical magnitude keeps a group from collapsing. Inner weights
            # get a wider prior than the rule gives, since a sharp nonlinearity needs large ones.
            pseudo_square = np.where(self.is_inner_group, 1.0, 0.01)
            squared_norm = np.bincount(self.groups, optimizer.w**2) + pseudo_square
            factor = np.where(self.is_inner_group, 0.2, 2.0)
            alpha = (np.bincount(self.groups, gamma) + 1) / squared_norm * factor
            # The geometric mean with the current precision damps the update.
            hidden_precision = np.sqrt(variance * alpha[self.groups] * optimizer.precision)
        fixed_precision = noise_variance * self.fixed_precision
        optimizer.precision = np.where(self.is_hidden, hidden_precision, fixed_precision) + 1e-10

    def _estimate_correlation_length(self, residuals: list[Array]) -> float:
        """Return the number of residual samples that are equivalent to one independent sample.

        A free-run residual is strongly autocorrelated. The sensitivities vary about as slowly as
        the output, so the correlation within that time scale inflates the variance of the weights.
        """
        max_lag = min(max(map(len, residuals)) // 4, 2000)
        if not self.output_correlation.size:
            self.output_correlation = compute_autocorrelation(self.outputs, max_lag)
        product = compute_autocorrelation(residuals, max_lag) * self.output_correlation
        overlap = product.mean(axis=1)
        return max(2 * overlap[np.cumprod(overlap > 0) > 0].sum() - 1, 1.0)
