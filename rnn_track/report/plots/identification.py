"""The free runs and the residual correlations of an identified model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnn_track.report.plots.annotations import shorten_name
from rnn_track.report.reductions import select_extreme_rows
from rnn_track.report.style import COLORS, EVENT_STYLE, RESULT_STYLE, TARGET_STYLE, open_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_OUTPUT_PANELS = 6
_MAX_LEGEND_ENTRIES = 6
_MAX_TIME_BINS = 10_000


class FreeRunColumn(NamedTuple):
    """A record and the model's free run on it. Time is axis 0, and the signals are axis 1."""

    title: str
    t: np.ndarray
    inputs: np.ndarray
    measured: np.ndarray
    simulated: np.ndarray
    warmup_samples: int


class CorrelationPanel(NamedTuple):
    """A residual's correlation with `signal_name`, and the half-width of its confidence band."""

    signal_name: str
    lags: np.ndarray
    correlations: np.ndarray
    bound: float


def draw_free_runs(
    path: Path,
    columns: Sequence[FreeRunColumn],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> None:
    """Draw the measured and simulated outputs, the residuals and the inputs of each record."""
    output_names = output_names[:MAX_OUTPUT_PANELS]
    residual_row = len(output_names)
    heights = [2] * len(output_names) + ([1, 1] if input_names else [1])
    low = np.nanmin([np.nanmin(column.measured, axis=0) for column in columns], axis=0)
    high = np.nanmax([np.nanmax(column.measured, axis=0) for column in columns], axis=0)
    with open_figure(path, height=0.8 + 0.85 * sum(heights)) as figure:
        grid = figure.subplots(
            len(heights),
            len(columns),
            sharex="col",
            sharey="row",
            squeeze=False,
            height_ratios=heights,
        )
        for panels, column in zip(grid.T, columns, strict=True):
            t = column.t
            # Mask a diverging run, which would otherwise flatten the measurement.
            is_in_range = np.abs(column.simulated - (low + high) / 2) <= 2 * (high - low)
            simulated = np.where(is_in_range, column.simulated, np.nan)
            simulated[: column.warmup_samples] = np.nan
            for index, axes in enumerate(panels[:residual_row]):
                measured = column.measured[:, index]
                _plot_measurements(axes, t, measured, label="measured", **TARGET_STYLE)
                rows = select_extreme_rows(simulated[:, index], _MAX_TIME_BINS)
                axes.plot(t[rows], simulated[rows, index], label="free run", **RESULT_STYLE)
                axes.axvline(t[column.warmup_samples], **EVENT_STYLE)
                residual = measured - simulated[:, index]
                _plot_measurements(panels[residual_row], t, residual, linewidth=0.6)
            if input_names:
                rows = select_extreme_rows(column.inputs, _MAX_TIME_BINS)
                panels[-1].step(t[rows], column.inputs[rows], where="post", linewidth=0.6)
            panels[0].set_title(shorten_name(column.title), parse_math=False)
            panels[-1].set_xlabel("time")
            panels[-1].locator_params(axis="x", nbins=10 // len(columns) + 1)
        labels = [*output_names, "residual", input_names[0] if len(input_names) == 1 else "inputs"]
        for axes, label in zip(grid[:, 0], labels, strict=False):
            axes.set_ylabel(shorten_name(label), parse_math=False)
        for row, names in (residual_row, output_names), (-1, input_names):
            if len(names) > 1:
                _add_side_legend(grid[row, -1], names)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)


def draw_correlations(
    path: Path, rows: Sequence[Sequence[CorrelationPanel]], output_names: Sequence[str]
) -> None:
    """Draw a row of correlations for each output's residual, over their 99 % confidence bands."""
    with open_figure(path, height=0.6 + 1.6 * len(rows)) as figure:
        grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
        for axes_row, panels, name in zip(grid, rows, output_names, strict=True):
            for axes, panel in zip(axes_row, panels, strict=True):
                _plot_correlation(axes, panel)
            axes_row[0].set_ylabel(f"residual of\n{shorten_name(name)}", parse_math=False)
        for axes, panel in zip(grid[0], rows[0], strict=True):
            axes.set_title(f"correlation with\n{shorten_name(panel.signal_name)}", parse_math=False)
        figure.supxlabel("lag in samples; 99 % confidence band for zero correlation", fontsize=9)


def _plot_correlation(axes: Axes, panel: CorrelationPanel) -> None:
    if np.isfinite(panel.bound):
        half_width = min(panel.bound, 1)
        axes.axhspan(-half_width, half_width, color="0.88", linewidth=0)
    colors = np.where(np.abs(panel.correlations) > panel.bound, COLORS[1], COLORS[0])
    axes.vlines(panel.lags, 0, panel.correlations, colors=colors.tolist(), linewidth=1.2)
    if not np.nan_to_num(panel.correlations).any():
        axes.text(0.5, 0.5, "nothing to test", ha="center", transform=axes.transAxes)
    axes.set_xlim(panel.lags[0] - 1, panel.lags[-1] + 1)


def _plot_measurements(axes: Axes, t: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Plot a line, or markers if most values lie between NaNs, as those of a slower sensor do."""
    is_valid = ~np.isnan(values)
    if 2 * (is_valid[1:] & is_valid[:-1]).sum() < is_valid.sum():
        t = t[is_valid]
        values = values[is_valid]
        style |= {"linestyle": "none", "marker": ".", "markersize": 1.5 + 2 * style["linewidth"]}
    rows = select_extreme_rows(values, _MAX_TIME_BINS)
    axes.plot(t[rows], values[rows], **style)


def _add_side_legend(axes: Axes, names: Sequence[str]) -> None:
    entry_count = min(len(names), _MAX_LEGEND_ENTRIES)
    legend = axes.legend(
        axes.lines[:entry_count],
        [""] * entry_count,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        handlelength=1,
        labelspacing=0,
    )
    for text, name in zip(legend.get_texts(), names, strict=False):
        text.set(text=shorten_name(name, 20), parse_math=False)
