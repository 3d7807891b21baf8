"""The table and the figure of the compare command: several methods over several seeds."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rnn_track.report.directory import FIGURES_NAME
from rnn_track.report.files import write_metrics
from rnn_track.report.plots.comparison import MethodErrors, draw_comparison
from rnn_track.report.reductions import StoredSignals, TimeBins
from rnn_track.report.summary import pad_columns
from rnn_track.serialization import atomic_write

_MAX_TIME_BINS = 100
# Tuned baselines can coincide, so each has a different dash pattern.
_LINE_STYLES = {"pid": "-.", "adrc": "--", "l1": ":"}
_STEADY_HEADINGS = {"rms_error": "RMS error", "control_effort": "Effort"}
_CHANGE_HEADINGS = {
    "rms_error_before": "Error before",
    "peak_error": "Peak",
    "rms_error_after": "Error after",
    "control_effort_before": "Effort before",
    "control_effort_after": "Effort after",
}
_COMMON_HEADINGS = {
    "delay_margin": "Delay margin (ms)",
    "data_seconds": "Prior data (s)",
    "wall_seconds": "Wall time (s)",
}


class Comparison:
    """Accumulates the runs of several methods.

    Args:
        labels: The label of each method, by its name.
        change_time: The time of the plant change, or None if there is none.
        note: Text to append to the table.

    Attributes:
        tuned_gains: The gains of each tuned baseline, by method and config key.
        condition_errors: The RMS error by method and condition, or inf if the run diverged.
    """

    def __init__(self, labels: Mapping[str, str], change_time: float | None, note: str) -> None:
        self.labels = labels
        self.change_time = change_time
        self.note = note
        self.rows: dict[str, list[dict[str, Any]]] = {method: [] for method in labels}
        self.tuned_gains: dict[str, dict[str, Any]] = {}
        self.condition_errors: dict[str, dict[str, float]] = {}
        self._headings = _STEADY_HEADINGS if change_time is None else _CHANGE_HEADINGS
        self._error_curves: dict[str, list[np.ndarray]] = {method: [] for method in labels}
        self._times = np.empty(0)

    def add_run(
        self, method: str, seed: int, metrics: Mapping[str, Any], curves: StoredSignals | None
    ) -> None:
        """Add a run. A diverged one has no `curves`, and its missing metrics count as inf."""
        fit = metrics.get("offline", {})
        change = metrics.get("changes", {}).get("plant changes", {})
        results = metrics if self.change_time is None else change
        self.rows[method].append(
            {
                "seed": seed,
                "status": metrics["status"],
                **{key: results.get(key, math.inf) for key in self._headings},
                "delay_margin": metrics.get("delay_margin"),
                "data_seconds": fit.get("data_seconds", 0.0),
                "wall_seconds": fit.get("seconds", 0.0) + metrics.get("solve_seconds", math.inf),
            }
        )
        if curves is not None:
            t = curves["t"][:-1]
            time_bins = TimeBins(len(t), _MAX_TIME_BINS)
            self._times = time_bins.compute_means(t)
            self._error_curves[method].append(time_bins.compute_rms(curves["error"][:-1]))

    def format_table(self) -> str:
        """Return the results as Markdown, padded so that it is also legible in a terminal."""
        headings = self._headings | _COMMON_HEADINGS
        table = [["Method", *headings.values()]]
        for method, rows in self.rows.items():
            cells = (_format_statistic(key, [row[key] for row in rows]) for key in headings)
            table.append([self.labels[method], *cells])
        seed_count = len(next(iter(self.rows.values())))
        seeds = "1 seed" if seed_count == 1 else f"{seed_count} seeds"
        interval = "run"
        if self.change_time is not None:
            interval = f"time before and after t = {self.change_time:g} s"
        note = f"\n{self.note}\n" if self.note else ""
        return (
            f"{_format_markdown(table)}\nMedian (worst) of {seeds}. Error and effort are RMS "
            f"values over the last quarter of the {interval}.\n{self._format_conditions()}{note}"
        )

    def save_files(self, output_directory: Path) -> None:
        """Write `metrics.json`, `comparison.md` and the figure."""
        metrics = {
            "change_time": self.change_time,
            "note": self.note,
            "methods": self.rows,
            "tuned_gains": self.tuned_gains,
            "conditions": self.condition_errors,
        }
        write_metrics(output_directory, metrics)
        with atomic_write(output_directory / "comparison.md") as file:
            file.write(self.format_table().encode())
        methods = [
            MethodErrors(self.labels[method], curves, _LINE_STYLES.get(method, "-"))
            for method, curves in self._error_curves.items()
        ]
        path = output_directory / FIGURES_NAME / "comparison.png"
        draw_comparison(path, self._times, methods, self.change_time)

    def _format_conditions(self) -> str:
        if not self.condition_errors:
            return ""
        conditions = list(next(iter(self.condition_errors.values())))
        table = [["Method", *conditions, "Geometric mean"]]
        for method, label in self.labels.items():
            if method in self.condition_errors:
                errors = list(self.condition_errors[method].values())
                errors.append(statistics.geometric_mean(errors))
                table.append([label, *(_format_number(error, ".1e") for error in errors)])
        caption = "RMS error over the last quarter under each condition, for the first seed."
        return f"\n{_format_markdown(table)}\n{caption}\n"


def _format_markdown(table: list[list[str]]) -> str:
    header, *rows = pad_columns(table)
    separator = ["-" * len(cell) for cell in header]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def _format_statistic(key: str, values: list[Any]) -> str:
    """Return the median over the seeds, and for an RMS error also the maximum."""
    if key == "delay_margin":
        margins = [value for value in values if value is not None]
        return _format_number(1000 * statistics.median(margins), ".3g") if margins else "n/a"
    median = statistics.median(values)
    if key.startswith("rms_error"):
        return f"{_format_number(median, '.1e')} ({_format_number(max(values), '.1e')})"
    if key == "wall_seconds":
        return _format_number(median, ".2g" if median < 10 else ".0f")
    return _format_number(median, ".1e" if key == "peak_error" else ".4g")


def _format_number(value: float, format_spec: str) -> str:
    return format(value, format_spec) if math.isfinite(value) else "diverged"
