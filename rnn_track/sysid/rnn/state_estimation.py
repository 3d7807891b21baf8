"""Estimation of a network's initial state from the warm-up samples of a run."""

import numpy as np

from rnn_track.sysid.least_squares import LevenbergMarquardt
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.records import Record
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.simulation import simulate_sensitivity, simulate_window
from rnn_track.sysid.rnn.windows import FitWindow
from rnn_track.typing import Array


def estimate_initial_state(network: StateSpaceNetwork, window: FitWindow) -> Array:
    """Return the maximum a posteriori state at the start of `window`, given its outputs.

    The prior is the Gaussian of the training states, conditioned on the input. The output error is
    modelled as the AR(1) process of the training residual. If that was a slow drift, the slope of
    the output therefore weighs more than its offset.
    """
    n = network.shape.order
    weights = network.get_weights()
    prior_mean, prior_factor = _compute_state_prior(network, window)
    noise_std, noise_correlation = as_numpy(network.noise)

    def whiten_rows(values: Array) -> Array:
        """Map shape (samples, outputs, …) to one row of unit variance for each observation."""
        blocks = []
        for j, rho in enumerate(noise_correlation):
            observed = np.flatnonzero(~np.isnan(window.y[:, j]))
            rows = values[observed, j].T / noise_std[j]
            decay = rho ** np.diff(observed)
            innovations = (rows[..., 1:] - decay * rows[..., :-1]) / np.sqrt(1 - decay**2)
            blocks += [rows[..., :1], innovations]
        return np.concatenate(blocks, axis=-1).T

    # The unknown w has a standard normal prior: x₀ = prior_mean + prior_factor w.
    def compute_residual(w: Array) -> Array:
        y = simulate_window(network, weights, window, prior_mean + prior_factor @ w).y
        return whiten_rows(y - window.y)

    def linearize_residual(w: Array) -> tuple[Array, Array]:
        y, jacobian = simulate_sensitivity(network, weights, window, prior_mean + prior_factor @ w)
        return whiten_rows(y - window.y), whiten_rows(jacobian[..., -n:]) @ prior_factor

    def make_optimizer(w: Array) -> LevenbergMarquardt:
        return LevenbergMarquardt(
            compute_residual, linearize_residual, w, np.ones(n), np.zeros(n), damping=1e-6
        )

    def compute_cost(w: Array) -> float:
        return make_optimizer(w).compute_cost(w, compute_residual(w))

    initial_guesses = [np.zeros(n)]
    if network.shape.units or network.shape.readout_units:  # the cost may have several minima
        typical = np.linalg.solve(prior_factor, (as_numpy(network.typical) - prior_mean).T).T
        initial_guesses += sorted(typical, key=compute_cost)[:3]
    optimizers = [make_optimizer(initial_guess) for initial_guess in initial_guesses]
    for optimizer in optimizers:
        optimizer.minimize_cost(15, 1e-3)
    best = min((optimizer.w for optimizer in optimizers), key=compute_cost)
    return prior_mean + prior_factor @ best


def simulate_from_warmup(network: StateSpaceNetwork, u: Array, y_start: Array) -> Array:
    """Return the outputs for every row of `u`, from the state that `y_start` implies.

    The simulation starts after the longest delay, so that no delay reads before the record, but
    early enough to leave samples for the state estimate. Outputs before it are copied from
    `y_start`.
    """
    warmup = len(y_start)
    record = Record(u, y_start)
    first_observed = int((~np.isnan(y_start)).any(axis=1).argmax())
    latest_start = warmup - max((warmup - first_observed) // 7, network.shape.order + 1)
    start = max(min(int(np.ceil(network.max_delay - 0.05)), latest_start), first_observed)
    x0 = estimate_initial_state(network, FitWindow(record, start, warmup))
    y = simulate_window(network, network.get_weights(), FitWindow(record, start, len(u)), x0).y
    return np.concatenate([y_start[:start], y])


def _compute_state_prior(network: StateSpaceNetwork, window: FitWindow) -> tuple[Array, Array]:
    """Return the mean and a square root of the covariance of x, given the first delayed input."""
    n = network.shape.order
    mean = as_numpy(network.mean)
    covariance = as_numpy(network.covariance)
    gain = covariance[:n, n:] @ np.linalg.pinv(covariance[n:, n:], hermitian=True)
    rows = (window.start - as_numpy(network.dead_time)).round().clip(0).astype(int)
    v = window.record.u[rows, range(len(rows))]
    variances, axes = np.linalg.eigh(covariance[:n, :n] - gain @ covariance[n:, :n])
    return mean[:n] + gain @ (v - mean[n:]), axes * np.sqrt(variances.clip(0) + 1e-4)
