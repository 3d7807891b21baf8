"""Reductions along time, computed in blocks so that a signal on disk needs bounded memory."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_BLOCK_ENTRIES = 1 << 17  # 1 MiB of float64
_ENVELOPE_POINTS = 4000

type StoredSignals = Mapping[str, Any]
"""Arrays or `MappedArray`s by name, with time as axis 0."""


def iterate_blocks(signal: Any, rows: range | None = None, multiple: int = 1) -> Iterator[slice]:
    """Yield slices of about 1 MiB that cover `rows`, with lengths that `multiple` divides.

    The last slice may be shorter. `rows` defaults to all rows of `signal`.
    """
    rows = range(len(signal)) if rows is None else rows
    length = multiple * max(_BLOCK_ENTRIES // (multiple * math.prod(signal.shape[1:])), 1)
    for start in rows[::length]:
        yield slice(start, min(start + length, rows.stop))


def iterate_overlapping_blocks(signal: Any, rows: range | None = None) -> Iterator[slice]:
    """Yield each block with one more row, for differences across block boundaries."""
    for block in iterate_blocks(signal, rows):
        yield slice(block.start, block.stop + 1)


def compute_rms(signal: Any, rows: range | None = None) -> Any:
    """Return the root mean square along time."""
    total = sum(np.square(signal[block]).sum(0) for block in iterate_blocks(signal, rows))
    return np.sqrt(total / len(signal if rows is None else rows))


def compute_max(signal: Any, rows: range | None = None) -> Any:
    """Return the largest entry."""
    return np.max([signal[block].max() for block in iterate_blocks(signal, rows)])


def compute_envelope(
    t: Any, signal: Any, max_points: int = _ENVELOPE_POINTS
) -> tuple[np.ndarray, np.ndarray]:
    """Downsample to the start time and the maximum of each bin, so that no peak is lost."""
    bin_length = math.ceil(len(t) / max_points)
    times = []
    peaks = []
    for block in iterate_blocks(signal, multiple=bin_length):
        bin_starts = np.arange(0, block.stop - block.start, bin_length)
        times.append(t[block][bin_starts])
        peaks.append(np.maximum.reduceat(signal[block], bin_starts))
    return np.concatenate(times), np.concatenate(peaks)


def select_extreme_rows(signal: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the first and last row, and those of each column's minimum and maximum in each bin."""
    row_count = len(signal)
    bin_length = math.ceil(row_count / max_bins)
    if bin_length <= 2:
        return np.arange(row_count)
    columns = signal.reshape(row_count, -1)
    padded = np.pad(columns, ((0, -row_count % bin_length), (0, 0)), mode="edge")
    bins = padded.reshape(-1, bin_length, columns.shape[1])
    bin_starts = np.arange(0, row_count, bin_length)[:, None]
    minima = bin_starts + np.nan_to_num(bins, nan=np.inf).argmin(1)
    maxima = bin_starts + np.nan_to_num(bins, nan=-np.inf).argmax(1)
    return np.union1d(np.append(minima, maxima), [0, row_count - 1])


class TimeBins:
    """At most `max_count` bins of consecutive samples, for signals in memory."""

    def __init__(self, sample_count: int, max_count: int) -> None:
        self.start_indices = np.arange(0, sample_count, math.ceil(sample_count / max_count))
        self._lengths = np.diff(self.start_indices, append=sample_count)

    def compute_means(self, signal: np.ndarray) -> np.ndarray:
        return np.add.reduceat(signal, self.start_indices) / self._lengths

    def compute_rms(self, signal: np.ndarray) -> np.ndarray:
        return np.sqrt(self.compute_means(signal**2))
