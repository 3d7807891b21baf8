"""Operations on sampled signals: interpolation, delay, low-pass filtering and spike removal."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rnn_track.sysid.records import Log
from rnn_track.typing import Array


def interpolate_missing(values: Array) -> Array:
    """Replace the NaNs of each column by linear interpolation. An all-NaN column becomes zero."""
    result = values.copy()
    index = np.arange(len(values))
    for column in result.T:
        valid = ~np.isnan(column)
        if not valid.all():
            column[:] = np.interp(index, index[valid], column[valid]) if valid.any() else 0.0
    return result


def delay_columns(values: Array, delays: ArrayLike) -> Array:
    """Return column j interpolated at k − delays[j], and at its first value before the start."""
    result = np.empty_like(values)
    index = np.arange(len(values), dtype=np.float64)
    for j, delay in enumerate(np.broadcast_to(np.asarray(delays), values.shape[1:])):
        result[:, j] = np.interp(index - delay, index, values[:, j])
    return result


def apply_first_order_lag(values: Array, time_constant: float) -> Array:
    """Filter each column by 1 / (time_constant s + 1), in samples and under a zero-order hold."""
    from scipy.signal import lfilter

    pole = np.exp(-1 / time_constant)
    return lfilter([0, 1 - pole], [1, -pole], values, axis=0)


def mask_spikes(log: Log) -> tuple[Log, int]:
    """Return `log` with the spikes of its outputs replaced by NaN, and the number of spikes.

    A spike lasts at most two samples, and far exceeds both the output's standard deviation and its
    usual deviation from a median filter. If an input has spikes too, those of the outputs may be
    real responses, and are kept.
    """
    if any(mask.any() for mask in _detect_spikes([record.u for record in log.records])):
        return log, 0
    masks = _detect_spikes([record.y for record in log.records])
    records = [
        replace(record, y=np.where(mask, np.nan, record.y))
        for record, mask in zip(log.records, masks, strict=True)
    ]
    return replace(log, records=records), int(sum(mask.sum() for mask in masks))


def _detect_spikes(segments: list[Array]) -> list[np.ndarray]:
    """Return a boolean mask of the spikes in each segment."""
    from scipy.ndimage import median_filter

    medians = [
        median_filter(interpolate_missing(segment), (5, 1), mode="mirror") for segment in segments
    ]
    deviations = [
        np.nan_to_num(np.abs(segment - median))
        for segment, median in zip(segments, medians, strict=True)
    ]
    std = np.concatenate(medians).std(axis=0)
    threshold = np.maximum(3 * std, 10 * np.quantile(np.concatenate(deviations), 0.95, axis=0))
    return [deviation > np.where(std > 0, threshold, np.inf) for deviation in deviations]
