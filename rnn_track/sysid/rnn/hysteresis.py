"""Networks structured as Prandtl–Ishlinskii hysteresis followed by a first-order lag.

A play operator of radius r is constant until the input v is more than r away, and then follows it:
ẋ = e − clip(e, −r, r) with e = v − x. Two sharp ramp units approximate the clip. A weighted sum of
play operators has nested loops, so the major loop also determines the minor loops.
"""

from typing import NamedTuple

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.preprocessing import apply_first_order_lag, delay_columns, interpolate_missing
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.windows import extract_records
from rnn_track.typing import Array

RELATIVE_RADII = np.array([0.08, 0.22, 0.4, 0.6, 0.8])  # r, as fractions of half the input range
RAMP_GAIN = 200.0  # a play operator leaks at a rate of about 1 / 2(RAMP_GAIN r)² per sample
PLAY_WEIGHT_STD = 0.05  # of the prior on the play operators' weights, about their mean
MAX_RMSE_RATIO = 0.8  # to the best Hammerstein or Wiener model, at which hysteresis is tried


class _LagRegression(NamedTuple):
    """A linear regression of the output on signals filtered by a lag of `time_constant`."""

    rmse: float
    coefficients: Array  # the last is the offset
    time_constant: float


def make_initial_fits(linear_fit: NetworkFit) -> list[NetworkFit]:
    """Return one fit if the plant is SISO and hysteresis beats a static nonlinearity, or none."""
    shape = linear_fit.network.shape
    if shape.inputs != 1 or shape.outputs != 1:
        return []
    records = extract_records(linear_fit.windows)
    dead_time = as_numpy(linear_fit.network.dead_time) * (1 - linear_fit.dead_time_mask)
    radii = RELATIVE_RADII * np.ptp(np.concatenate([record.u for record in records])) / 2
    inputs = [delay_columns(record.u, dead_time) for record in records]
    outputs = [interpolate_missing(record.y) for record in records]
    features = [np.hstack([_apply_play_operators(u, radii), u, u**2]) for u in inputs]
    powers = np.arange(1, len(radii) + 2)
    regressions = []
    static_rmse = np.inf
    for time_constant in np.geomspace(0.5, max(estimate_time_scale(records), 1), 40):
        filtered = [apply_first_order_lag(values, time_constant) for values in features]
        regressions.append(_regress_outputs(filtered, outputs, time_constant))
        hammerstein = [apply_first_order_lag(u**powers, time_constant) for u in inputs]
        wiener = [apply_first_order_lag(u, time_constant) ** powers for u in inputs]
        for regressors in hammerstein, wiener:
            static_rmse = min(
                static_rmse, _regress_outputs(regressors, outputs, time_constant).rmse
            )
    best = min(regressions, key=lambda regression: regression.rmse)
    if not best.rmse < min(MAX_RMSE_RATIO * static_rmse, linear_fit.rmse):
        return []
    coefficients = np.delete(best.coefficients, -2)  # that of u², which the readout unit replaces
    return [_make_initial_fit(linear_fit, dead_time, radii, coefficients, best.time_constant)]


def has_play_operators(network: StateSpaceNetwork) -> bool:
    """Return whether `network` has this structure, which its fixed `RAMP_GAIN` identifies."""
    return bool(network.shape.units and as_numpy(network.field.inner)[0, 0] == -RAMP_GAIN)


def _apply_play_operators(u: Array, radii: Array) -> Array:
    """Return the outputs, shape (samples, radii), for the input `u` of shape (samples, 1)."""
    rows = []
    x = np.full(len(radii), u[0, 0])
    for low, high in zip(u - radii, u + radii, strict=True):
        x = np.minimum(np.maximum(x, low), high)
        rows.append(x)
    return np.array(rows)


def _regress_outputs(
    regressors: list[Array], outputs: list[Array], time_constant: float
) -> _LagRegression:
    """Fit the outputs with an offset, omitting the transient in the first fifth of each record."""
    pairs = zip(regressors, outputs, strict=True)
    table = np.concatenate([np.hstack([x, np.ones_like(y), y])[len(y) // 5 :] for x, y in pairs])
    coefficients = np.linalg.lstsq(table[:, :-1], table[:, -1], rcond=1e-4)[0]
    rmse = float(np.std(table[:, :-1] @ coefficients - table[:, -1]))
    return _LagRegression(rmse, coefficients, time_constant)


def _make_initial_fit(
    linear_fit: NetworkFit,
    dead_time: Array,
    radii: Array,
    coefficients: Array,
    time_constant: float,
) -> NetworkFit:
    """Build the network. Its states are the play operators and the lag; one ramp shapes y."""
    play_count = len(radii)
    plays = np.arange(play_count)
    lag_index = play_count
    input_index = play_count + 1
    shape = linear_fit.network.shape._replace(
        order=play_count + 1, units=2 * play_count, readout_units=1, substeps=1
    )
    network = StateSpaceNetwork(shape)
    linear = as_numpy(network.field.linear)
    inner = as_numpy(network.field.inner)
    outer = as_numpy(network.field.outer)
    as_numpy(network.dead_time)[:] = dead_time
    as_numpy(network.field.ramp)[:] = 1
    as_numpy(network.rate)[:] = [*[1.5] * play_count, 1 / time_constant]
    linear[plays, plays] = -1
    linear[plays, input_index] = 1
    for sign, units in (1, plays), (-1, play_count + plays):
        inner[plays, units] = -RAMP_GAIN
        inner[input_index, units] = RAMP_GAIN
        inner[-1, units] = -sign * RAMP_GAIN * radii
        outer[plays, units] = sign / (2 * RAMP_GAIN)
    linear[lag_index, [*plays, input_index, -1]] = coefficients
    linear[lag_index, lag_index] = -1
    as_numpy(network.readout.linear)[0, lag_index] = 1
    as_numpy(network.readout.inner)[lag_index] = 1
    as_numpy(network.readout.ramp)[:] = 1

    free_mask = network.make_mask()
    masks = network.unflatten_weights(free_mask)
    masks["dead_time"][:] = linear_fit.dead_time_mask
    masks["field.linear"][lag_index] = 1
    masks["readout.outer"][:] = 1
    windows = linear_fit.windows
    initial_states = np.empty((len(windows), shape.order))
    for x0, window in zip(initial_states, windows, strict=True):
        x0[plays] = window.record.u[window.start, 0]
        x0[lag_index] = interpolate_missing(window.y)[0, 0]
    fit = NetworkFit(network, windows, initial_states, free_mask, is_structured=True)
    # A single loop barely determines the individual weights of the play operators.
    prior_mean = network.get_weights()
    prior_mask = network.make_mask()
    network.unflatten_weights(prior_mean)["field.linear"][lag_index, plays] = coefficients[
        plays
    ].mean()
    network.unflatten_weights(prior_mask)["field.linear"][lag_index, plays] = 1
    return fit.add_state_prior(1.0).add_weight_prior(prior_mean, prior_mask, PLAY_WEIGHT_STD**-2)
