"""The curves of a run's largest weights, in memory that does not grow with its duration."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_CURVES = 40
_MAX_COLUMNS = 128  # more than the curves, so that a weight is recorded before it is among them
_MAX_ROWS = 1024


class WeightSubsample:
    """At every `stride`-th sample, the weights with the largest peak |w| up to that sample.

    The figure needs it because the trajectory may omit the weights. The stride is a power of two,
    so a lengthened run needs a subset of the shorter run's rows.

    Args:
        sample_count: The number of samples of the whole run.
        weight_count: The number of weights of the network.
    """

    def __init__(self, sample_count: int, weight_count: int) -> None:
        self.stride = 1 << ((sample_count - 1) // _MAX_ROWS).bit_length()
        shape = math.ceil(sample_count / self.stride), min(weight_count, _MAX_COLUMNS)
        self._rows = np.zeros(shape, np.float32)
        self._weight_indices = np.full(shape, -1, np.int32)  # of each entry of `_rows`
        self._peaks = np.zeros(weight_count)  # with their signs
        self._peak_samples = np.zeros(weight_count, np.int64)
        self._sample_count = 0

    @np.errstate(over="ignore")  # a diverging run exceeds float32
    def append_weights(self, start_index: int, weights: np.ndarray) -> None:
        """Add the weights of a chunk that starts at sample `start_index`."""
        weights = weights.reshape(len(weights), -1)
        column_count = self._rows.shape[1]
        start = 0
        for offset in range(-start_index % self.stride, len(weights), self.stride):
            self._update_peaks(start_index + start, weights[start : offset + 1])
            start = offset + 1
            indices = np.argpartition(np.abs(self._peaks), -column_count)[-column_count:]
            row = (start_index + offset) // self.stride
            self._rows[row] = weights[offset, indices]
            self._weight_indices[row] = indices
        if start < len(weights):
            self._update_peaks(start_index + start, weights[start:])
        self._sample_count = start_index + len(weights)

    def make_curves(self, t: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the times and values of the largest weights, each with the sample of its peak.

        Args:
            t: The times of the stored samples, which may be fewer than those added.
        """
        curves = []
        for index in np.argsort(-np.abs(self._peaks), kind="stable")[:_MAX_CURVES]:
            rows, columns = np.nonzero(self._weight_indices == index)
            samples = np.append(self._peak_samples[index], rows * self.stride)
            values = np.append(self._peaks[index], self._rows[rows, columns])
            samples, order = np.unique(samples, return_index=True)
            is_stored = samples < len(t)
            curves.append((t[samples[is_stored]], values[order][is_stored]))
        return curves

    def get_snapshot(self) -> dict[str, Any]:
        """Return the state, as arrays and plain values."""
        row_count = math.ceil(self._sample_count / self.stride)
        return {
            "stride": self.stride,
            "rows": self._rows[:row_count].copy(),
            "weight_indices": self._weight_indices[:row_count].copy(),
            "peaks": self._peaks.copy(),
            "peak_samples": self._peak_samples.copy(),
        }

    def restore_snapshot(self, snapshot: Mapping[str, Any], sample_count: int) -> None:
        """Start from the first `sample_count` samples of a run that was at most as long."""
        selection = slice(0, math.ceil(sample_count / self.stride))
        step = self.stride // snapshot["stride"]
        rows = snapshot["rows"][::step][selection]
        self._rows[: len(rows), : rows.shape[1]] = rows
        self._sample_count = sample_count
        if "weight_indices" in snapshot:
            self._weight_indices[: len(rows)] = snapshot["weight_indices"][::step][selection]
            self._peaks[:] = snapshot["peaks"]
            self._peak_samples[:] = snapshot["peak_samples"]
            return
        # A checkpoint of release 0.1.0 has up to 40 evenly spaced weights.
        indices = np.arange(0, len(self._peaks), math.ceil(len(self._peaks) / 40))
        self._weight_indices[: len(rows), : len(indices)] = indices
        peak_rows = np.abs(rows).argmax(0)
        self._peaks[indices] = rows[peak_rows, np.arange(len(indices))]
        self._peak_samples[indices] = peak_rows * self.stride

    def _update_peaks(self, start_index: int, weights: np.ndarray) -> None:
        magnitudes = np.abs(weights)
        (indices,) = np.nonzero(np.fmax.reduce(magnitudes) > np.abs(self._peaks))
        offsets = np.nan_to_num(magnitudes[:, indices]).argmax(0)
        self._peaks[indices] = weights[offsets, indices]
        self._peak_samples[indices] = start_index + offsets
