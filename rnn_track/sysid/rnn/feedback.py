"""Initial fits with delayed output feedback, for plants with a recycle loop and for time series."""

from typing import NamedTuple

import numpy as np
import torch

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.least_squares import compute_rms
from rnn_track.sysid.perceptron import as_numpy, concat_with_bias
from rnn_track.sysid.preprocessing import delay_columns, interpolate_missing
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.initialization import randomize_hidden_units
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.windows import FitWindow, extract_records
from rnn_track.typing import Array


class _DerivativeData(NamedTuple):
    """ẏ, y, v and y at each feedback delay, at the midpoint of each step and equally smoothed."""

    derivative: Array
    y: Array
    v: Array
    delayed_outputs: list[Array]


def make_initial_fits(
    linear_fit: NetworkFit,
    order: int | None,
    units: int,
    max_delay: int,
    count: int,
    rng: np.random.Generator,
) -> list[NetworkFit]:
    """Return `count` fits with feedback delays up to `max_delay`, or none if no delay is evident.

    Each has the delay that best explains ẏ. For a time series, every other fit also has two short
    delays, which replace hidden states by a delay embedding.
    """
    p = linear_fit.network.shape.outputs
    if max_delay < 3 or (order or p) < p:
        return []
    dead_time = as_numpy(linear_fit.network.dead_time)
    delay, residual_fraction = _find_best_delay(linear_fit.windows, dead_time, max_delay)
    if linear_fit.network.shape.inputs:
        if not (delay > 3 and residual_fraction < 0.6):
            return []
        return [
            _make_initial_fit(linear_fit, order or p + i % 2, units, [delay], rng)
            for i in range(count)
        ]
    time_scale = estimate_time_scale(extract_records(linear_fit.windows))
    short_delays = np.clip(time_scale * np.array([0.4, 0.8]), [2, 4], max_delay)
    embedding = [*short_delays, max(delay, min(1.5 * short_delays[1], max_delay))]
    return [
        _make_initial_fit(linear_fit, order or p, units, [delay] if i % 2 else embedding, rng)
        for i in range(count)
    ]


def _make_initial_fit(
    linear_fit: NetworkFit, n: int, units: int, delays: list[float], rng: np.random.Generator
) -> NetworkFit:
    """Fit the first p states to ẏ by regression. The others are first-order lags without effect."""
    windows = linear_fit.windows
    shape = linear_fit.network.shape._replace(order=n, units=units, taps=len(delays))
    p = shape.outputs
    network = StateSpaceNetwork(shape)
    dead_time = as_numpy(linear_fit.network.dead_time)
    as_numpy(network.dead_time)[:] = dead_time
    as_numpy(network.lag)[:] = delays
    data = _build_derivative_data(windows, dead_time, delays, 4 if shape.inputs else 8)
    rate = float(np.clip(compute_rms(data.derivative), 1e-4, 0.5))
    as_numpy(network.rate)[:] = rate
    randomize_hidden_units(network.field, rng)
    regressors = np.hstack([data.y, np.zeros((len(data.y), n - p)), data.v, *data.delayed_outputs])
    target = np.pad(data.derivative / rate, [(0, 0), (0, n - p)])
    network.field.fit_weights(
        concat_with_bias(torch.from_numpy(regressors)), target, 1e-3, 0.01, 60
    )
    linear = as_numpy(network.field.linear)
    linear[p:, :-1] = rng.normal(size=linear[p:, :-1].shape) / np.sqrt(linear.shape[1])
    linear[p:, p:n] = -np.eye(n - p)
    as_numpy(network.readout.linear)[:, :p] = np.eye(p)
    free_mask = network.make_mask(1)
    network.unflatten_weights(free_mask)["readout.linear"][:] = 0
    network.unflatten_weights(free_mask)["dead_time"][:] = linear_fit.dead_time_mask
    initial_states = np.zeros((len(windows), n))
    initial_states[:, :p] = [interpolate_missing(window.y)[0] for window in windows]
    return NetworkFit(network, windows, initial_states, free_mask)


def _find_best_delay(
    windows: list[FitWindow], dead_time: Array, max_delay: int
) -> tuple[float, float]:
    """Return the delay τ at which y(t − τ) best explains ẏ, and the fraction of the error left."""
    delays = np.unique(np.geomspace(3, max_delay, 60).round()).tolist()
    derivative, y, v, delayed_outputs = _build_derivative_data(windows, dead_time, delays, 4)
    base_regressors = np.column_stack([y, v, np.tanh(2 * y), np.tanh(2 * v), np.ones(len(y))])

    def compute_squared_error(*extra_regressors: Array) -> float:
        regressors = np.hstack([base_regressors, *extra_regressors])
        coefficients = np.linalg.lstsq(regressors, derivative)[0]
        return float(np.sum((derivative - regressors @ coefficients) ** 2))

    errors = [compute_squared_error(z, z**2, np.tanh(2 * z)) for z in delayed_outputs]
    return delays[int(np.argmin(errors))], min(errors) / (compute_squared_error() + 1e-300)


def _build_derivative_data(
    windows: list[FitWindow], dead_time: Array, delays: list[float], smoothing_divisor: int
) -> _DerivativeData:
    """Return the signals under a moving average over the time scale / `smoothing_divisor`."""
    from scipy.ndimage import uniform_filter1d

    filter_length = estimate_time_scale(extract_records(windows)) // smoothing_divisor + 1
    tables = []
    for record, start, stop in windows:
        history_start = max(start - int(max(delays) + dead_time.max(initial=0)) - 2, 0)
        y = interpolate_missing(record.y[history_start:stop])
        u = record.u[history_start:stop]
        columns = [y - delay_columns(y, 1), delay_columns(y, 0.5), delay_columns(u, dead_time + 1)]
        columns += [delay_columns(y, delay + 0.5) for delay in delays]
        table = uniform_filter1d(np.hstack(columns), filter_length, axis=0)
        tables.append(table[start - history_start + 1 :])
    m = u.shape[1]
    p = y.shape[1]
    derivative, y, v, delayed_outputs = np.hsplit(np.concatenate(tables), [p, 2 * p, 2 * p + m])
    return _DerivativeData(derivative, y, v, np.hsplit(delayed_outputs, len(delays)))
