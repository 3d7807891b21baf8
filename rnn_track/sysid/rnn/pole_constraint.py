"""A constraint that keeps a linear model's modes from being slower than its log can show."""

from dataclasses import replace

import numpy as np

from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.typing import Array

MIN_TIME_CONSTANTS = 2  # of every mode within the longest window
# The accepted increase of the mean squared error, relative to its part that is not white noise.
MAX_ERROR_INCREASE = 3
FINITE_DIFFERENCE_STEP = 1e-7


def constrain_pole_decay(fit: NetworkFit) -> NetworkFit:
    """Return a refit whose modes all decay within the log, unless it fits much worse than `fit`.

    On a short log, a near-integrator can absorb drift or a slight nonlinearity, which gives
    implausible static gains. If the plant does integrate or is slow, the refit is much worse.
    """
    network = fit.network
    n = network.shape.order
    min_decay_rate = MIN_TIME_CONSTANTS / max(len(window.y) for window in fit.windows)
    if not network.shape.inputs or network.compute_poles().real.max() < -min_decay_rate:
        return fit
    refit = fit.warm_start()
    penalty_weight = 10 * fit.rmse * np.sqrt(fit.is_observed.sum())

    def compute_penalty(w: Array) -> Array:
        weights, _ = refit.unpack_unknowns(w)
        linear = network.unflatten_weights(weights)["field.linear"][:, :n]
        growth_rates = np.sort(np.linalg.eigvals(as_numpy(network.rate)[:, None] * linear).real)
        return penalty_weight * (growth_rates / min_decay_rate + 1).clip(0)

    def compute_residual(w: Array) -> Array:
        return np.append(refit.compute_residual(w), compute_penalty(w))

    def linearize_residual(w: Array) -> tuple[Array, Array]:
        residual, jacobian = refit.linearize_residual(w)
        penalty = compute_penalty(w)
        steps = FINITE_DIFFERENCE_STEP * np.eye(len(w))
        differences = np.transpose([compute_penalty(w + step) - penalty for step in steps])
        penalty_jacobian = differences / FINITE_DIFFERENCE_STEP
        return np.append(residual, penalty), np.vstack([jacobian, penalty_jacobian])

    optimizer = replace(
        refit.optimizer,
        compute_residual=compute_residual,
        linearize_residual=linearize_residual,
        prior_mean=fit.optimizer.prior_mean,
    )
    optimizer.minimize_cost(100)
    refit.set_unknowns(optimizer.w)
    residuals = fit.compute_window_residuals()
    increments = np.concatenate([np.diff(residual, axis=0) for residual in residuals]).ravel()
    white_variance = np.nansum(increments**2) / max(2 * int(np.isfinite(increments).sum()), 1)
    tolerance = MAX_ERROR_INCREASE * max(fit.rmse**2 - white_variance, 0)
    return refit if refit.rmse**2 - fit.rmse**2 <= tolerance else fit
