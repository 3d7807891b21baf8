"""Reduce an ensemble's members as they finish: a table row for each, and quantiles over time."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnn_track.report.files import write_table
from rnn_track.report.metrics import Metrics, compute_tracking_metrics
from rnn_track.report.plots.bands import QUANTILES
from rnn_track.report.plots.ensemble import SettingAxis, draw_ensemble_bands, draw_error_map
from rnn_track.report.reductions import TimeBins
from rnn_track.serialization import BANDS_FORMAT
from rnn_track.training.samples import Signals

MEMBER_METRICS = ("rms_error", "max_error", "control_effort", "peak_control", "control_energy")

_MAX_TIME_BINS = 400
_BINS_PER_DECADE = 50
_MIN_EXPONENT = -20
_MAX_EXPONENT = 20


class MemberResult(NamedTuple):
    """The result of one ensemble member.

    Attributes:
        member_index: Its index in the ensemble.
        values: Its value of each varied setting, by config key.
        copy: Its index among the members with the same values.
        curves: `t` and the norms `error`, `effort` and `weight_norm`.
        start_time: The time at which control is switched on.
        diverged_at: The time of divergence, or None.
        transients: Rows (t, |u|) at times between the samples, as in a single run.
    """

    member_index: int
    values: Mapping[str, float]
    copy: int
    curves: Signals
    start_time: float
    diverged_at: float | None
    transients: np.ndarray

    def compute_metrics(self) -> dict[str, float]:
        """Return the `MEMBER_METRICS` as for a single run, or NaN if the member diverged."""
        if self.diverged_at is not None:
            return dict.fromkeys(MEMBER_METRICS, math.nan)
        metrics = compute_tracking_metrics(self.curves, self.start_time, {}, self.transients)
        return {name: float(metrics[name]) for name in MEMBER_METRICS}


class QuantileHistogram:
    """Quantiles over members of a curve's RMS in each time bin, to 2.4 %, from log histograms."""

    def __init__(self, sample_count: int) -> None:
        self.time_bins = TimeBins(sample_count, _MAX_TIME_BINS)
        time_bin_count = len(self.time_bins.start_indices)
        value_bin_count = (_MAX_EXPONENT - _MIN_EXPONENT) * _BINS_PER_DECADE
        self._counts = np.zeros((time_bin_count, value_bin_count), np.int32)
        self._minimum = np.full(time_bin_count, np.inf)
        self._maximum = np.zeros(time_bin_count)

    def add_curve(self, curve: np.ndarray) -> None:
        """Add one member's curve, shape (samples,)."""
        rms = self.time_bins.compute_rms(curve)
        self._minimum = np.minimum(self._minimum, rms)
        self._maximum = np.maximum(self._maximum, rms)
        fractional_bins = (np.log10(rms + 10.0**_MIN_EXPONENT) - _MIN_EXPONENT) * _BINS_PER_DECADE
        value_bins = fractional_bins.astype(int).clip(0, self._counts.shape[1] - 1)
        self._counts[np.arange(len(rms)), value_bins] += 1

    def compute_quantiles(self) -> np.ndarray:
        """Return the `QUANTILES`, shape (quantiles, time bins). The two extremes are exact."""
        cumulative = self._counts.cumsum(1)
        if not (curve_count := cumulative[0, -1]):
            return np.full((len(QUANTILES), len(cumulative)), np.nan)
        value_bins = np.array([(cumulative < q * curve_count).sum(1) for q in QUANTILES[1:-1]])
        centres = 10.0 ** ((value_bins + 0.5) / _BINS_PER_DECADE + _MIN_EXPONENT)
        return np.stack([self._minimum, *centres.clip(self._minimum, self._maximum), self._maximum])


class EnsembleStatistics:
    """Accumulates members, in memory that grows with their number and not with their samples.

    Args:
        times: The sample times, shape (samples,).
        setting_keys: The config keys of the varied settings.
        size: The number of members of the whole ensemble.
    """

    def __init__(self, times: np.ndarray, setting_keys: list[str], size: int) -> None:
        self._histograms = {name: QuantileHistogram(len(times)) for name in ("error", "effort")}
        self.times = times[self._histograms["error"].time_bins.start_indices]
        self._setting_keys = setting_keys
        self._is_finished = np.zeros(size, bool)
        names = ["member", *setting_keys, "copy", "diverged_at", *MEMBER_METRICS]
        self._columns = {name: np.full(size, np.nan) for name in names}

    @property
    def member_count(self) -> int:
        """The number of members added so far."""
        return int(self._is_finished.sum())

    def add_member(self, result: MemberResult) -> None:
        """Add a row for `result`, and unless it diverged, add its curves to the histograms."""
        row = {"member": result.member_index, **result.values, "copy": result.copy}
        if result.diverged_at is None:
            for name, histogram in self._histograms.items():
                histogram.add_curve(result.curves[name])
        else:
            row["diverged_at"] = result.diverged_at
        for name, value in (row | result.compute_metrics()).items():
            self._columns[name][result.member_index] = value
        self._is_finished[result.member_index] = True

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of `members.csv`, with NaN for an empty cell."""
        return {name: column[self._is_finished] for name, column in self._columns.items()}

    def compute_bands(self) -> dict[str, np.ndarray]:
        """Return the quantiles of `error` and `effort`, each of shape (quantiles, times)."""
        return {name: histogram.compute_quantiles() for name, histogram in self._histograms.items()}

    def compute_metrics(self) -> Metrics:
        """Return the medians and the best and worst of the members that did not diverge."""
        columns = self.get_columns()
        (rows,) = np.nonzero(np.isnan(columns["diverged_at"]))
        metrics: Metrics = {"members": self.member_count, "diverged": self.member_count - len(rows)}
        if len(rows):
            metrics |= {name: float(np.median(columns[name][rows])) for name in MEMBER_METRICS}
            errors = columns["rms_error"][rows]
            for label, row in (("best", rows[errors.argmin()]), ("worst", rows[errors.argmax()])):
                metrics[label] = {
                    "member": int(columns["member"][row]),
                    "rms_error": float(columns["rms_error"][row]),
                    "settings": {key: float(columns[key][row]) for key in self._setting_keys},
                }
        return metrics

    def save_files(self, output_directory: Path) -> None:
        """Write `members.csv` and `bands.npz`."""
        columns = self.get_columns()
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        write_table(output_directory / "members.csv", rows, list(columns))
        arrays = {"t": self.times, "quantiles": QUANTILES, **self.compute_bands()}
        BANDS_FORMAT.save_npz(output_directory / "bands.npz", arrays)


def draw_ensemble_figures(
    statistics: EnsembleStatistics,
    scales: Mapping[str, str],
    random_keys: Collection[str],
    output_directory: Path,
) -> list[Path]:
    """Draw an ensemble's figures, and return their paths.

    Args:
        statistics: The accumulated members.
        scales: `log` or `linear`, by the config key of each varied setting.
        random_keys: The keys of the settings that are drawn from a distribution, not a grid.
        output_directory: The directory of the figures.
    """
    columns = statistics.get_columns()
    has_diverged = np.isfinite(columns["diverged_at"])
    paths = []
    if not has_diverged.all():
        paths.append(output_directory / "bands.png")
        bands = statistics.compute_bands()
        draw_ensemble_bands(
            paths[-1], statistics.times, bands["error"], bands["effort"], has_diverged
        )
    if scales:
        paths.append(output_directory / "map.png")
        keys = sorted(scales, key=lambda key: key in random_keys)[:2]  # grids first
        settings = [
            SettingAxis(key, columns[key], scales[key], is_grid=key not in random_keys)
            for key in keys
        ]
        draw_error_map(paths[-1], settings, columns["rms_error"], has_diverged)
    return paths
