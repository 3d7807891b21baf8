"""The subset of a long log on which the search runs, and its held-out samples."""

import math

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.preprocessing import interpolate_missing
from rnn_track.sysid.records import Record

_SEGMENT_COUNT = 15  # of the measured samples; every third is held out
_MIN_RECORDS = 4


def compute_decimation_factor(records: list[Record], sample_count: int) -> int:
    """Return the stride that meets `sample_count`, limited so that the dynamics stay resolved."""
    return max(
        min(estimate_time_scale(records) // 25, math.ceil(sum(map(len, records)) / sample_count)), 1
    )


def subsample_records(records: list[Record], sample_count: int, stride: int = 1) -> list[Record]:
    """Return about `sample_count` samples, as high-variance windows of the longest records."""
    selected: list[Record] = []
    for record in sorted(records, key=len, reverse=True):
        if len(selected) >= _MIN_RECORDS and sum(map(len, selected)) >= sample_count:
            break
        if length := len(record) // stride:
            u = record.u[: length * stride].reshape(length, stride, -1).mean(axis=1)
            selected.append(Record(u, record.y[: length * stride : stride]))
    fraction = min(sample_count / sum(map(len, selected)), 1.0)
    return [
        _select_max_variance_window(record, math.ceil(fraction * len(record)))
        for record in selected
    ]


def make_holdout_mask(records: list[Record]) -> np.ndarray:
    """Mark segments from the whole log, so that both parts contain steps even if there are few."""
    is_measured = np.concatenate([~np.isnan(record.y[:, 0]) for record in records])
    return (np.cumsum(is_measured) - 1) * _SEGMENT_COUNT // max(int(is_measured.sum()), 1) % 3 == 2


def _select_max_variance_window(record: Record, length: int) -> Record:
    """Return the earliest window whose output deviation is within 20 % of the maximum."""
    starts = np.linspace(0, len(record) - length, 16).astype(int)
    windows = [slice(start, start + length) for start in starts]
    y = interpolate_missing(record.y)
    is_measured = ~np.isnan(record.y)
    scores = np.array([y[window].std() * is_measured[window].mean() for window in windows])
    varying_input_counts = np.array(
        [np.count_nonzero(np.ptp(record.u[window], axis=0)) for window in windows]
    )
    scores *= varying_input_counts == varying_input_counts.max()
    start = int(starts[(scores >= 0.8 * scores.max()).argmax()])
    return record.get_slice(start, start + length)
