"""Correlation functions of sampled signals, and estimates of the time scale and the dead time."""

import numpy as np

from rnn_track.sysid.preprocessing import apply_first_order_lag, delay_columns, interpolate_missing
from rnn_track.sysid.records import Record
from rnn_track.typing import Array


def compute_cross_correlation(a: Array, b: Array, max_lag: int) -> Array:
    """Return Σₖ a[k] b[k − ℓ] for ℓ = 0 … max_lag, along the first axis. NaN counts as zero."""
    size = 1 << (len(a) + max_lag).bit_length()
    a_spectrum = np.fft.rfft(np.nan_to_num(a), size, axis=0)
    b_spectrum = np.fft.rfft(np.nan_to_num(b), size, axis=0)
    return np.fft.irfft(a_spectrum * b_spectrum.conj(), size, axis=0)[: max_lag + 1]


def compute_autocorrelation(segments: list[Array], max_lag: int) -> Array:
    """Return the uncentred autocorrelation over all `segments`, shape (max_lag + 1, columns)."""
    products = np.sum(
        [compute_cross_correlation(segment, segment, max_lag) for segment in segments], axis=0
    )
    return products / np.maximum(products[0], 1e-300)


def estimate_time_scale(records: list[Record]) -> int:
    """Return the lag, in samples, at which the fastest output's autocorrelation has halved."""
    max_lag = max(map(len, records))
    outputs = [interpolate_missing(record.y) for record in records]
    correlation = compute_autocorrelation([y - y.mean(axis=0) for y in outputs], max_lag)
    initial_value = correlation[min(1, max_lag)].clip(0)  # at lag 1, which excludes white noise
    varies = correlation[0] > 0
    return max(int((correlation < initial_value / 2)[:, varies].any(axis=1).argmax()), 1)


def estimate_dead_times(records: list[Record]) -> list[Array]:
    """Return up to three distinct candidates for the inputs' dead times, from scaled records.

    The candidates are zero, an estimate by one-step prediction, which suits broadband inputs, and
    an estimate from the best first- or second-order lag, which suits steps and noisy outputs.
    Each has shape (m,) and is in samples.
    """
    records = [
        Record(record.u, interpolate_missing(record.y))
        for record in sorted(records, key=len)[-4:]
        if len(record) > 12
    ]
    input_count = records[0].u.shape[1] if records else 0
    if not input_count:
        return []
    max_delay = len(records[-1]) // 3
    time_scale = estimate_time_scale(records)
    candidates = np.zeros((3, input_count))
    for channel in range(input_count):
        candidates[1, channel] = _estimate_arx_delay(records, channel, max_delay)
        candidates[2, channel] = _estimate_lag_model_delay(records, channel, max_delay, time_scale)
    return list(np.unique(candidates, axis=0))


def _estimate_arx_delay(records: list[Record], channel: int, max_delay: int) -> int:
    """Return the delay of input `channel` that best improves a fourth-order ARX prediction."""
    cost = np.zeros(max_delay + 1)
    for record in records:
        other_inputs = np.delete(record.u, channel, axis=1)
        regressors = [
            delay_columns(values, lag) for values in (record.y, other_inputs) for lag in range(1, 5)
        ]
        cost += _compute_delay_costs(
            record.y, record.u[:, channel], np.hstack(regressors), max_delay
        )
    return max(int(cost.argmin()) - 2, 0)  # the largest tap comes after the first nonzero one


def _estimate_lag_model_delay(
    records: list[Record], channel: int, max_delay: int, time_scale: int
) -> int:
    """Return the delay of input `channel` in the best model of one or two equal lags."""
    best_cost = np.inf
    best_delay = 0
    for time_constant in time_scale * 2.0 ** np.arange(-5, 3):
        pole = np.exp(-1 / time_constant)
        filtered_inputs = [record.u - record.u[0] for record in records]
        for _ in range(2):
            filtered_inputs = [apply_first_order_lag(u, time_constant) for u in filtered_inputs]
            cost = np.zeros(max_delay + 1)
            for record, u in zip(records, filtered_inputs, strict=True):
                transient = pole ** np.arange(len(u))[:, None]
                regressors = np.hstack([np.delete(u, channel, axis=1), transient])
                cost += _compute_delay_costs(record.y, u[:, channel], regressors, max_delay)
            cost += 0.3 * np.arange(max_delay + 1) / max_delay  # a periodic input fits many delays
            if cost.min() < best_cost:
                best_cost = cost.min()
                best_delay = int(cost.argmin())
    return best_delay


def _compute_delay_costs(y: Array, u: Array, regressors: Array, max_delay: int) -> Array:
    """Return ln of the squared residual of `y` on `regressors` and u[k − ℓ], for each delay ℓ."""
    design_matrix = np.column_stack([regressors, np.ones(len(y))])
    basis, singular_values, _ = np.linalg.svd(design_matrix, full_matrices=False)
    basis = basis[:, singular_values > 1e-9 * singular_values[0]]
    residual = y - basis @ (basis.T @ y)
    deviation = (u - u[0])[:, None]  # so that holding the first value equals zero padding
    energy = np.append(np.cumsum(deviation**2)[::-1], np.zeros(max_delay))[: max_delay + 1]
    orthogonal_energy = energy - (compute_cross_correlation(basis, deviation, max_delay) ** 2).sum(
        axis=1
    )
    denominator = (orthogonal_energy.clip(0) + 1e-9 * len(y))[:, None]
    reduction = compute_cross_correlation(residual, deviation, max_delay) ** 2 / denominator
    total = (residual**2).sum(axis=0) + 1e-12
    return np.log(np.maximum(total - reduction, 1e-9 * total)).mean(axis=1)
