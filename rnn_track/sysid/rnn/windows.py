"""Selection of the samples for a fit: decimation, and windows for multiple shooting."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.preprocessing import interpolate_missing
from rnn_track.sysid.records import Record
from rnn_track.typing import Array

MIN_WINDOW_LENGTH = 15  # samples
MAX_WINDOWS = 40  # since each adds its initial state to the unknowns


class FitWindow(NamedTuple):
    """The samples [start, stop) of a record. Earlier samples are the history of the delays."""

    record: Record
    start: int
    stop: int

    @property
    def y(self) -> Array:
        return self.record.y[self.start : self.stop]


def extract_records(windows: list[FitWindow]) -> list[Record]:
    """Return the samples of each window as a record."""
    return [record.get_slice(start, stop) for record, start, stop in windows]


def split_rows_by_window(rows: Array, windows: list[FitWindow]) -> list[Array]:
    """Split an array with one row for each sample of `windows` into one array per window."""
    return np.split(rows, np.cumsum([len(window.y) for window in windows])[:-1])


def choose_decimation_factor(records: list[Record], min_samples: int) -> int:
    """Return a factor that keeps `min_samples` and loses under 1 % of the scaled variance."""
    factor = min(sum(map(len, records)) // min_samples, estimate_time_scale(records) // 20)
    while factor > 1:
        errors = []
        for record in records:
            approximation = np.repeat(_compute_block_means(record.y, factor), factor, axis=0)
            errors.append(approximation - record.y[: len(approximation)])
        if np.nanmean(np.concatenate(errors) ** 2, axis=0).max() < 0.01:
            break
        factor //= 2
    return max(factor, 1)


def decimate_record(record: Record, factor: int) -> Record:
    """Average `factor` samples: of the input after each new instant, of the output around it."""
    padding = np.full((factor // 2, record.y.shape[1]), np.nan)
    u = _compute_block_means(record.u, factor)
    y = _compute_block_means(np.concatenate([padding, record.y]), factor)
    return Record(u, y[: len(u)])


def select_windows(
    records: list[Record], max_samples: int, skip_count: int = 0, max_length: int | None = None
) -> list[FitWindow]:
    """Return windows from all parts of the log.

    Args:
        records: The data.
        max_samples: The approximate limit on the total length of the windows.
        skip_count: The number of initial samples of each record that serve only as history.
        max_length: The limit on the length of one window. By default it follows `max_samples`.
    """
    if max_length is None:
        max_length = max_samples if sum(map(len, records)) <= max_samples else max_samples // 3
    windows = []
    for record in records:
        offset = min(skip_count, len(record) // 4)
        window_count = -(-(len(record) - offset) // max_length)
        edges = np.linspace(offset, len(record), window_count + 1).astype(int)
        windows += [FitWindow(record, int(start), int(stop)) for start, stop in pairwise(edges)]
    windows = [
        window for window in windows if (~np.isnan(window.y)).any(axis=1).sum() >= MIN_WINDOW_LENGTH
    ]
    if not windows:
        return []
    fraction = max_samples / sum(len(window.y) for window in windows)
    count = min(max(round(len(windows) * fraction), 1), len(windows), MAX_WINDOWS)
    groups = np.array_split(np.arange(len(windows)), count)
    return [max((windows[i] for i in group), key=_compute_output_variance) for group in groups]


def prepend_equilibrium(record: Record) -> Record:
    """Extend a record that starts at rest into the past, or return any other record unchanged.

    A plant whose output was constant until its input first changed was in equilibrium. A few
    repeated output values impose that. Otherwise a fit may attribute a slow response to the initial
    state.
    """
    rest_length = int((record.u != record.u[0]).any(axis=1).argmax())
    y = record.y[:rest_length]
    if rest_length < 5 or np.isnan(y).mean(axis=0).max() > 0.5:
        return record
    middle = rest_length // 2
    drift = np.abs(np.nanmean(y[:middle], axis=0) - np.nanmean(y[middle:], axis=0))
    noise = np.nanstd(np.diff(interpolate_missing(y), axis=0), axis=0) * np.sqrt(2 / rest_length)
    typical_change = np.nanstd(record.y[rest_length:] - record.y[:-rest_length], axis=0)
    if (drift > 0.1 * typical_change + 2 * noise).any() or (np.nanstd(y, axis=0) > 0.1).any():
        return record
    count = min(len(record) // 4, 3 * estimate_time_scale([record])) - rest_length
    if count < MIN_WINDOW_LENGTH:
        return record
    u_prefix = np.tile(record.u[0], (count, 1))
    y_prefix = np.full((count, y.shape[1]), np.nan)
    y_prefix[:: max(count // 20, 1)] = np.nanmean(y, axis=0)
    return Record(np.vstack([u_prefix, record.u]), np.vstack([y_prefix, record.y]))


def _compute_output_variance(window: FitWindow) -> float:
    columns = (y[~np.isnan(y)] for y in window.y.T)
    return sum(float(np.var(y)) for y in columns if len(y))


def _compute_block_means(values: Array, block_size: int) -> Array:
    count = len(values) // block_size
    blocks = values[: count * block_size].reshape(count, block_size, values.shape[1])
    with np.errstate(invalid="ignore"):
        return np.nansum(blocks, axis=1) / (~np.isnan(blocks)).sum(axis=1)
