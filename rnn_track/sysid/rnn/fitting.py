"""The output-error fit of one network to windows of data, by multiple shooting."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rnn_track.sysid.least_squares import LevenbergMarquardt, compute_rms
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.preprocessing import delay_columns
from rnn_track.sysid.records import Record
from rnn_track.sysid.rnn.cross_validation import CrossValidationScore, cross_validate
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.priors import EvidencePrior
from rnn_track.sysid.rnn.simulation import (
    MAX_FEEDBACK_DELAY,
    WindowResponse,
    simulate_sensitivity,
    simulate_window,
)
from rnn_track.sysid.rnn.state_estimation import estimate_initial_state
from rnn_track.sysid.rnn.windows import FitWindow, split_rows_by_window
from rnn_track.typing import Array

WARMUP_SAMPLES = 20  # of a window, which determine its initial state and are never held out
UNSTABLE_MODEL_PENALTY = 5  # multiplies the cross-validation residuals


class _WeightPrior(NamedTuple):
    mean: Array
    mask: Array
    precision: float


class NetworkFit:
    """Minimises the free-run error over a network's free weights and each window's initial state.

    The unknowns w are the free weights followed by the initial states. Delays are divided by the
    network's time scale, so that all unknowns have similar magnitudes.

    Args:
        network: The initial network, which is copied.
        windows: The data, in scaled signals.
        initial_states: Shape (windows, n). By default they are estimated.
        free_mask: Nonzero for each fitted weight, in the layout of `get_weights`. By default all.
        is_structured: Whether the states have a physical meaning that must be preserved.
    """

    def __init__(
        self,
        network: StateSpaceNetwork,
        windows: list[FitWindow],
        initial_states: Array | None = None,
        free_mask: Array | None = None,
        is_structured: bool = False,
    ):
        self.network = network.copy()
        self.windows = windows
        if initial_states is None:
            warmups = [
                window._replace(stop=min(window.start + 50, window.stop)) for window in windows
            ]
            initial_states = np.array(
                [estimate_initial_state(network, warmup) for warmup in warmups]
            )
        self.weights = network.get_weights()
        self.initial_states = initial_states.copy()
        self.free_mask = np.ones(len(self.weights)) if free_mask is None else free_mask
        self.free_indices = np.flatnonzero(self.free_mask)
        self.target = np.concatenate([window.y for window in windows])
        self.is_observed = ~np.isnan(self.target)
        self.weight_priors: list[_WeightPrior] = []
        self.is_structured = is_structured

        def fill_unknowns(dead_time: float, feedback_delay: float, default: float) -> Array:
            values = np.full(len(self.weights), default)
            views = network.unflatten_weights(values)
            views["dead_time"][:] = dead_time
            views["lag"][:] = feedback_delay
            return np.append(values[self.free_indices], np.full(initial_states.size, default))

        time_scale = max(1 / as_numpy(network.rate).max(), 1.0)
        self.scale = fill_unknowns(time_scale, time_scale, 1.0)
        max_delay = max(len(window.record) for window in windows) / 2
        w = np.append(self.weights[self.free_indices], initial_states) / self.scale
        outputs = [window.y for window in windows]
        self.prior = EvidencePrior(
            network, self.free_indices, initial_states.size, outputs, is_structured
        )
        self.optimizer = LevenbergMarquardt(
            self.compute_residual,
            self.linearize_residual,
            w,
            precision=np.where(self.prior.is_hidden, 1e-3, 1e-8),
            prior_mean=np.where(self.prior.is_hidden, 0.0, w),
            lower=fill_unknowns(0, 2, -np.inf) / self.scale,
            upper=fill_unknowns(max_delay, min(max_delay, MAX_FEEDBACK_DELAY), np.inf) / self.scale,
            # For a slow plant, the breakpoints at integer dead times are negligible.
            breakpoint_density=fill_unknowns(time_scale * (time_scale < 8), 0, 0),
        )

    @property
    def dead_time_mask(self) -> Array:
        """Nonzero for each input whose dead time is fitted, shape (m,)."""
        return self.network.unflatten_weights(self.free_mask)["dead_time"]

    def optimize_weights(self, iterations: int, tolerance: float = 1e-4) -> NetworkFit:
        """Take at most `iterations` Levenberg–Marquardt steps, and return this fit."""

        def update_prior(residual: Array, gram: Array) -> None:
            if self.prior.advance_schedule():
                self.prior.update_precision(self.optimizer, self._split_residual(residual), gram)

        self.optimizer.minimize_cost(iterations, tolerance, update_prior)
        self.set_unknowns(self.optimizer.w)
        return self

    def set_unknowns(self, w: Array) -> None:
        """Make `w` the current iterate, in the optimiser and in the network."""
        self.optimizer.w = w
        self.weights, self.initial_states = self.unpack_unknowns(w)
        self.network.set_weights(self.weights)
        for cached_name in "cross_validation_score", "rmse":
            vars(self).pop(cached_name, None)

    def add_weight_prior(self, mean: Array, mask: Array, precision: float) -> NetworkFit:
        """Regularise the weights in `mask` towards `mean`, and return this fit."""
        indices = np.flatnonzero(mask[self.free_indices])
        self.weight_priors.append(_WeightPrior(mean, mask, precision))
        self.prior.fixed_precision[indices] = precision
        self.optimizer.prior_mean[indices] = mean[self.free_indices][indices]
        return self

    def add_state_prior(self, precision: float) -> NetworkFit:
        """Regularise the initial states towards their starting values, and return this fit."""
        self.prior.fixed_precision[len(self.free_indices) :] = precision
        return self

    def warm_start(
        self, windows: list[FitWindow] | None = None, sample_rate_factor: float = 1.0
    ) -> NetworkFit:
        """Return a new fit from this one, optionally on `windows` with another sample rate."""
        network = (self.finalize_network() if windows else self.network).copy()
        network.scale_sample_rate(sample_rate_factor)
        initial_states = None if windows else self.initial_states
        fit = NetworkFit(
            network, windows or self.windows, initial_states, self.free_mask, self.is_structured
        )
        weight_count = len(self.free_indices)
        fit.prior.step_count = self.prior.step_count
        fit.optimizer.precision[:weight_count] = self.optimizer.precision[:weight_count]
        if network.shape.units:
            for weight_prior in self.weight_priors:
                fit.add_weight_prior(*weight_prior)
        return fit

    def compute_residual(self, w: Array) -> Array:
        """Return simulated minus measured outputs, for the observed entries."""
        y = np.concatenate([response.y for response in self._simulate_windows(w)])
        return (y - self.target)[self.is_observed]

    def linearize_residual(
        self, w: Array, windows: list[FitWindow] | None = None
    ) -> tuple[Array, Array]:
        """Return the residual and its Jacobian, optionally under the inputs of other `windows`."""
        weights, initial_states = self.unpack_unknowns(w)
        n = initial_states.shape[1]
        weight_count = len(self.free_indices)
        outputs = []
        jacobian = np.zeros((self.is_observed.size, len(w)))
        offset = 0
        for i, (window, x0) in enumerate(zip(windows or self.windows, initial_states, strict=True)):
            sensitivity = simulate_sensitivity(self.network, weights, window, x0)
            block = sensitivity.jacobian.reshape(-1, len(weights) + n)
            rows = jacobian[offset : offset + len(block)]
            rows[:, :weight_count] = block.take(self.free_indices, axis=1)
            rows[:, weight_count + i * n : weight_count + (i + 1) * n] = block[:, -n:]
            outputs.append(sensitivity.y)
            offset += len(block)
        delay_indices = np.flatnonzero(self.scale != 1)
        jacobian[:, delay_indices] *= self.scale[delay_indices]
        if not self.is_observed.all():
            jacobian = jacobian[self.is_observed.ravel()]
        return (np.concatenate(outputs) - self.target)[self.is_observed], jacobian

    @cached_property
    def rmse(self) -> float:
        """The RMS of the scaled training residual."""
        return compute_rms(self.compute_residual(self.optimizer.w))

    @cached_property
    def cross_validation_score(self) -> CrossValidationScore:
        """The estimate of the test error, with a penalty if `has_undamped_mode`."""
        w = self.optimizer.w
        lengths = [len(window.y) for window in self.windows]
        is_warmup = np.concatenate(
            [np.arange(length) < min(WARMUP_SAMPLES, length // 3) for length in lengths]
        )
        warmup_mask = np.broadcast_to(is_warmup[:, None], self.is_observed.shape)
        rows = np.flatnonzero(~warmup_mask[self.is_observed])
        surrogate_jacobian = None
        if self.network.shape.inputs:
            surrogates = [_make_surrogate_window(window) for window in self.windows]
            _, surrogate_jacobian = self.linearize_residual(w, surrogates)
        residual, jacobian = self.linearize_residual(w)
        score = cross_validate(
            residual, jacobian, self.optimizer.precision, rows, surrogate_jacobian
        )
        if self.has_undamped_mode:
            return score._replace(residuals=UNSTABLE_MODEL_PENALTY * score.residuals)
        return score

    @property
    def score(self) -> float:
        """The value of `cross_validation_score`. Lower is better."""
        return self.cross_validation_score.value

    @property
    def has_undamped_mode(self) -> bool:
        """Whether a linear model with inputs has a mode that grows or oscillates to the end.

        Such a mode usually fits a disturbance of the training record through the initial state.
        """
        shape = self.network.shape
        if shape.units or not shape.inputs:
            return False
        poles = self.network.compute_poles() * max(len(window.y) for window in self.windows)
        return bool(((poles.real > 0.2) | ((poles.real > -2) & (abs(poles.imag) > 3))).any())

    def compute_window_residuals(self) -> list[Array]:
        """Return the residual of each window, shape (samples, p), with NaN for missing outputs."""
        return self._split_residual(self.compute_residual(self.optimizer.w))

    def simulate_states(self) -> Array:
        """Return the states in all windows, shape (samples, n)."""
        return np.concatenate([response.x for response in self._simulate_windows(self.optimizer.w)])

    def finalize_network(self) -> StateSpaceNetwork:
        """Store the statistics for `estimate_initial_state` in the network, and return it."""
        network = self.network
        x = np.nan_to_num(self.simulate_states()).clip(-1e6, 1e6)
        dead_time = as_numpy(network.dead_time)
        v = np.concatenate(
            [delay_columns(record.u, dead_time)[start:stop] for record, start, stop in self.windows]
        )
        signals = np.hstack([x, v])
        typical_rows = np.linspace(0, len(x) - 1, len(network.typical)).astype(int)
        as_numpy(network.typical)[:] = x[typical_rows]
        as_numpy(network.mean)[:] = signals.mean(axis=0)
        as_numpy(network.covariance)[:] = np.cov(signals.T)
        residuals = [residual.clip(-1e6, 1e6) for residual in self.compute_window_residuals()]
        differences = [np.diff(residual, axis=0) for residual in residuals]
        variance = _compute_mean_square(np.concatenate(residuals)) + 1e-16
        difference_variance = _compute_mean_square(np.concatenate(differences))
        correlation = np.where(difference_variance > 0, 1 - difference_variance / (2 * variance), 0)
        as_numpy(network.noise)[:] = np.sqrt(variance), correlation.clip(0, 1 - 1e-9)
        return network

    def unpack_unknowns(self, w: Array) -> tuple[Array, Array]:
        """Return all weights, and the initial states of shape (windows, n)."""
        values = w * self.scale
        weight_count = len(self.free_indices)
        weights = self.weights.copy()
        weights[self.free_indices] = values[:weight_count]
        return weights, values[weight_count:].reshape(self.initial_states.shape)

    def _simulate_windows(self, w: Array) -> list[WindowResponse]:
        weights, initial_states = self.unpack_unknowns(w)
        return [
            simulate_window(self.network, weights, window, x0)
            for window, x0 in zip(self.windows, initial_states, strict=True)
        ]

    def _split_residual(self, residual: Array) -> list[Array]:
        table = np.full(self.is_observed.shape, np.nan)
        table[self.is_observed] = residual
        return split_rows_by_window(table, self.windows)


def _compute_mean_square(values: Array) -> Array:
    return np.nansum(values**2, axis=0) / (~np.isnan(values)).sum(axis=0).clip(1)


def _make_surrogate_window(window: FitWindow) -> FitWindow:
    """Return new inputs with the same spectra: reversed in time, and shifted against each other."""
    u = window.record.u[window.start : window.stop][::-1].copy()
    for j in range(1, u.shape[1]):
        u[:, j] = np.roll(u[:, j], j * len(u) // u.shape[1])
    return FitWindow(Record(u, window.y), 0, len(u))
