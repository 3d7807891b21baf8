"""The figures of an ensemble: quantile bands over time, and the error over one or two settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnn_track.report.plots.bands import plot_quantile_bands
from rnn_track.report.style import COLORS, open_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIVERGED_STYLE: dict[str, Any] = {
    "label": "diverged",
    "marker": "x",
    "color": COLORS[1],
    "linewidths": 0.8,
    "s": 14,
}
_ERROR_LABEL = "RMS error, last quarter"


class SettingAxis(NamedTuple):
    """A varied setting: its value for each member, and its scale, `log` or `linear`."""

    label: str
    values: np.ndarray
    scale: str
    is_grid: bool


def draw_ensemble_bands(
    path: Path,
    t: np.ndarray,
    error_quantiles: np.ndarray,
    effort_quantiles: np.ndarray,
    has_diverged: np.ndarray,
) -> None:
    """Draw the quantiles of the RMS in each time bin. `has_diverged` gives the title's counts."""
    diverged_count = int(has_diverged.sum())
    title = f"{len(has_diverged) - diverged_count:,} members"
    if diverged_count:
        title += f", without {diverged_count:,} that diverged"
    with open_figure(path, height=4.0) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        plot_quantile_bands(top, t, error_quantiles)
        plot_quantile_bands(bottom, t, effort_quantiles)
        top.set(ylabel="RMS tracking error |e|", title=title)
        top.legend(loc="upper right", ncols=4)
        bottom.set(xlabel="time t", ylabel="RMS effort |u|")
        figure.align_ylabels()


def draw_error_map(
    path: Path, settings: Sequence[SettingAxis], errors: np.ndarray, has_diverged: np.ndarray
) -> None:
    """Draw each member's RMS error against one setting, or as a colour over two."""
    x = settings[0]
    with open_figure(path, height=3.8, width=5.5) as figure:
        axes = figure.subplots()
        if len(settings) == 1:
            _plot_errors_1d(axes, x.values, errors, has_diverged)
        else:
            y = settings[1]
            _plot_errors_2d(axes, x, y, errors, has_diverged)
            axes.set_yscale(y.scale)
            axes.set_ylabel(y.label, parse_math=False)
        axes.set_xscale(x.scale)
        axes.set_xlabel(x.label, parse_math=False)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=2)


def _plot_errors_1d(
    axes: Axes, x: np.ndarray, errors: np.ndarray, has_diverged: np.ndarray
) -> None:
    axes.scatter(x[~has_diverged], errors[~has_diverged], s=8, linewidths=0, label="member")
    if has_diverged.any():
        top_edge = np.full(has_diverged.sum(), 0.98)
        transform = axes.get_xaxis_transform()
        axes.scatter(x[has_diverged], top_edge, transform=transform, **_DIVERGED_STYLE)
        # Markers in axes coordinates do not extend the limits.
        axes.update_datalim(np.column_stack([x, np.ones_like(x)]), updatey=False)
        axes.autoscale(axis="x")
    axes.set(ylabel=_ERROR_LABEL, xmargin=0.03, yscale="log" if (errors > 0).any() else "linear")


def _plot_errors_2d(
    axes: Axes, x: SettingAxis, y: SettingAxis, errors: np.ndarray, has_diverged: np.ndarray
) -> None:
    """Plot a grid cell as the median of its members, with a cross if any of them diverged."""
    from matplotlib.colors import LogNorm

    errors = np.maximum(errors, 1e-20)
    finished = ~has_diverged
    if finished.any():
        norm = LogNorm(np.nanmin(errors), 1.001 * np.nanmax(errors))
        mappable: Any
        if x.is_grid and y.is_grid:
            xs, columns = np.unique(x.values, return_inverse=True)
            ys, rows = np.unique(y.values, return_inverse=True)
            cells = rows * len(xs) + columns
            medians = _compute_cell_medians(cells[finished], errors[finished], len(xs) * len(ys))
            edges = _compute_cell_edges(xs, x.scale), _compute_cell_edges(ys, y.scale)
            mappable = axes.pcolormesh(*edges, medians.reshape(len(ys), -1), norm=norm)
            axes.grid(False)
        else:
            mappable = axes.scatter(
                x.values[finished], y.values[finished], c=errors[finished], s=14, lw=0, norm=norm
            )
        axes.figure.colorbar(mappable, label=_ERROR_LABEL)
    if has_diverged.any():
        axes.scatter(x.values[has_diverged], y.values[has_diverged], **_DIVERGED_STYLE)
    axes.set_xmargin(0.03)


def _compute_cell_medians(cells: np.ndarray, values: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the median of the `values` with each cell index, or NaN for an empty cell."""
    order = np.argsort(cells)
    occupied_cells, starts = np.unique(cells[order], return_index=True)
    medians = np.full(cell_count, np.nan)
    medians[occupied_cells] = [np.median(group) for group in np.split(values[order], starts[1:])]
    return medians


def _compute_cell_edges(centres: np.ndarray, scale: str) -> np.ndarray:
    if scale == "log":
        return np.exp(_compute_cell_edges(np.log(centres), "linear"))
    half_widths = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    inner_edges = (centres[1:] + centres[:-1]) / 2
    return np.array([centres[0] - half_widths[0], *inner_edges, centres[-1] + half_widths[-1]])
