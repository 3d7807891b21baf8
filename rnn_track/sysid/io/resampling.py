"""Resampling of logged rows to a uniform time grid."""

from typing import NamedTuple

import numpy as np

from rnn_track.typing import Array


class UniformSamples(NamedTuple):
    """Signals on a uniform grid, and whether they differ from the logged rows."""

    u: Array
    y: Array
    is_resampled: bool


def forward_fill(u: Array) -> Array:
    """Replace each NaN by the previous value, which is what a logger of changes means by it."""
    valid = ~np.isnan(u)
    rows = np.where(valid, np.arange(len(u))[:, None], valid.argmax(axis=0))
    return np.take_along_axis(u, np.maximum.accumulate(rows, axis=0), axis=0)


def estimate_sample_time(steps: Array) -> float:
    """Return the mean time step, counting a step over dropped samples as several."""
    counts = np.maximum(np.floor(steps / np.median(steps) + 0.25), 1)
    return float(f"{steps.sum() / counts.sum():.9g}")


def resample_uniformly(row_times: Array, u: Array, y: Array) -> UniformSamples:
    """Resample rows at `row_times`, in sample times from the first row, to the integers."""
    nearest = np.round(row_times).astype(int)
    grid = np.arange(nearest[-1] + 1)
    if np.array_equal(nearest, grid):
        return UniformSamples(u, y, False)
    if np.abs(row_times - nearest).max() < 0.25 and np.diff(nearest).all():  # dropped samples
        grid_y = np.full((len(grid), y.shape[1]), np.nan)
        grid_y[nearest] = y
        return UniformSamples(u[np.searchsorted(nearest, grid, side="right") - 1], grid_y, True)
    return UniformSamples(
        _average_inputs(row_times, grid, u), _interpolate_outputs(row_times, grid, y), True
    )


def _average_inputs(row_times: Array, grid: np.ndarray, u: Array) -> Array:
    """Return the mean of the zero-order hold over each step, which preserves switching times."""
    knots = np.append(row_times, len(grid) + 1)
    integral = np.cumsum(np.vstack([0 * u[:1], (u - u[0]) * np.diff(knots)[:, None]]), axis=0)
    means = np.empty((len(grid), u.shape[1]))
    for j in range(u.shape[1]):
        means[:, j] = u[0, j] + np.diff(np.interp(np.arange(len(grid) + 1), knots, integral[:, j]))
    held = u[np.searchsorted(row_times, grid, side="right") - 1]
    is_rounding_error = np.abs(means - held) <= 1e-7 * np.ptp(u, axis=0)
    return np.where(is_rounding_error, held, means)


def _interpolate_outputs(row_times: Array, grid: np.ndarray, y: Array) -> Array:
    """Interpolate linearly, with NaN at the grid points more than one step from any row."""
    nearest = np.round(row_times).astype(int)
    grid_y = np.empty((len(grid), y.shape[1]))
    for j in range(y.shape[1]):
        grid_y[:, j] = np.interp(grid, row_times, y[:, j])
        # A value between empty cells, as from a slower sensor, goes to the nearest grid point.
        valid = ~np.isnan(y[:, j])
        isolated = nearest[valid][np.isnan(grid_y[nearest[valid], j])]
        if len(isolated):
            grid_y[isolated, j] = np.interp(isolated, row_times[valid], y[valid, j])
    nearest_rows = np.round(np.interp(grid, row_times, range(len(y)))).astype(int)
    grid_y[np.abs(grid - row_times[nearest_rows]) > 1] = np.nan
    return grid_y
