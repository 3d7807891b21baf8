"""Networks structured as masses with friction.

The outputs are positions, and the other states are their velocities. No term depends on a position,
so each mass is an exact integrator and its dynamics are translation-invariant.
"""

from typing import NamedTuple

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.preprocessing import delay_columns, interpolate_missing
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.windows import FitWindow, extract_records
from rnn_track.typing import Array

# The hidden units of one mass: Coulomb friction, its variation with speed, and asymmetric drag.
UNIT_IS_RAMP = (0, 0, 1)
UNIT_GAINS = np.array([20.0, 3.0, 5.0])
MAX_RESIDUAL_FRACTION = 0.4  # of the acceleration's RMS, at which this structure is tried


class _AccelerationRegression(NamedTuple):
    """Newton's second law, from a regression of the smoothed acceleration.

    Attributes:
        residual_fraction: The largest fraction of an acceleration's RMS that is not explained.
        dead_time: In samples, shape (m,).
        velocity_scale: The RMS of each velocity, which is its unit, shape (p,).
        acceleration_scale: The RMS of each scaled acceleration, shape (p,).
        coefficients: Of the velocities, the inputs, 1 and the hidden units, one row for each mass.
    """

    residual_fraction: float
    dead_time: Array
    velocity_scale: Array
    acceleration_scale: Array
    coefficients: Array


def make_initial_fits(linear_fit: NetworkFit) -> list[NetworkFit]:
    """Return one fit if Newton's second law approximately explains the data, or none."""
    windows = linear_fit.windows
    fitted_dead_time = as_numpy(linear_fit.network.dead_time)
    time_scale = estimate_time_scale(extract_records(windows))
    regressions = [
        _regress_acceleration(windows, dead_time, max(time_scale / divisor, 0.6))
        for dead_time in (fitted_dead_time, fitted_dead_time * (1 - linear_fit.dead_time_mask))
        for divisor in (40, 15, 6)
    ]
    best = min(regressions, key=lambda regression: regression.residual_fraction)
    if best.residual_fraction < MAX_RESIDUAL_FRACTION:
        return [_make_initial_fit(linear_fit, best)]
    return []


def _regress_acceleration(
    windows: list[FitWindow], dead_time: Array, sigma: float
) -> _AccelerationRegression:
    """Regress with both sides smoothed by the same Gaussian of `sigma` samples."""
    from scipy.ndimage import gaussian_filter1d

    positions = [interpolate_missing(window.y) for window in windows]
    velocities = [np.gradient(gaussian_filter1d(y, sigma / 2, axis=0), axis=0) for y in positions]
    velocity_scale = np.concatenate(velocities).std(axis=0) + 1e-12
    mass_count = len(velocity_scale)
    tables = []
    for (record, start, stop), y, velocity in zip(windows, positions, velocities, strict=True):
        v = delay_columns(record.u[:stop], dead_time + 0.5)[start:]
        scaled_velocity = velocity / velocity_scale
        activations = [
            np.hypot(1, gain * scaled_velocity) - 1 if is_ramp else np.tanh(gain * scaled_velocity)
            for gain, is_ramp in zip(UNIT_GAINS, UNIT_IS_RAMP, strict=True)
        ]
        regressors = np.hstack([scaled_velocity, v, np.ones((len(y), 1)), *activations])[1:-1]
        table = np.hstack([np.diff(y, 2, axis=0) / velocity_scale, regressors])
        tables.append(gaussian_filter1d(table, sigma, axis=0))
    acceleration, regressors = np.hsplit(np.concatenate(tables), [mass_count])
    coefficients = np.zeros((mass_count, regressors.shape[1]))
    for i, mask in enumerate(_make_regressor_mask(*coefficients.shape)):
        solution = np.linalg.lstsq(regressors[:, mask], acceleration[:, i], rcond=1e-4)
        coefficients[i, mask] = solution[0]
    acceleration_scale = acceleration.std(axis=0) + 1e-300
    fractions = (acceleration - regressors @ coefficients.T).std(axis=0) / acceleration_scale
    return _AccelerationRegression(
        float(fractions.max()),
        dead_time,
        velocity_scale,
        acceleration_scale,
        coefficients / acceleration_scale[:, None],
    )


def _make_regressor_mask(mass_count: int, regressor_count: int) -> np.ndarray:
    """Return which regressors act on each mass: all linear ones, and that mass's hidden units."""
    mask = np.ones((mass_count, regressor_count), dtype=bool)
    mask[:, -len(UNIT_GAINS) * mass_count :] = np.tile(np.eye(mass_count), len(UNIT_GAINS))
    return mask


def _make_initial_fit(linear_fit: NetworkFit, regression: _AccelerationRegression) -> NetworkFit:
    p = len(regression.velocity_scale)
    units = len(UNIT_GAINS) * p
    network = StateSpaceNetwork(linear_fit.network.shape._replace(order=2 * p, units=units))
    field = network.field
    as_numpy(network.dead_time)[:] = regression.dead_time
    as_numpy(network.rate)[:] = np.append(regression.velocity_scale, regression.acceleration_scale)
    as_numpy(network.readout.linear)[:, :p] = np.eye(p)
    as_numpy(field.linear)[:p, p : 2 * p] = np.eye(p)
    as_numpy(field.linear)[p:, p:] = regression.coefficients[:, :-units]
    as_numpy(field.outer)[p:] = regression.coefficients[:, -units:]
    as_numpy(field.ramp)[:] = np.repeat(UNIT_IS_RAMP, p)
    as_numpy(field.inner)[p : 2 * p] = np.kron(UNIT_GAINS, np.eye(p))

    free_mask = network.make_mask()
    masks = network.unflatten_weights(free_mask)
    regressor_mask = _make_regressor_mask(*regression.coefficients.shape)
    masks["dead_time"][:] = linear_fit.dead_time_mask
    masks["field.linear"][p:, p:] = regressor_mask[:, :-units]
    masks["field.outer"][p:] = regressor_mask[:, -units:]
    masks["field.inner"][:] = as_numpy(field.inner) != 0
    positions = [interpolate_missing(window.y) for window in linear_fit.windows]
    initial_states = np.array(
        [np.append(y[0], (y[2] - y[0]) / (2 * regression.velocity_scale)) for y in positions]
    )
    return NetworkFit(network, linear_fit.windows, initial_states, free_mask, is_structured=True)
