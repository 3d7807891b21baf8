"""The tracking errors of all nodes of a graph of any size, in one figure."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rnn_track.report.plots.annotations import mark_events
from rnn_track.report.plots.bands import QUANTILES, plot_quantile_bands
from rnn_track.report.reductions import StoredSignals, iterate_blocks
from rnn_track.report.style import COLORS, open_figure

_MAX_HEATMAP_COLUMNS = 400
_MAX_HEATMAP_ROWS = 200


def draw_node_errors(
    path: Path, signals: StoredSignals, pinned: np.ndarray | None, events: Mapping[str, float]
) -> None:
    """Draw quantile bands of the nodes' errors above a heatmap. `pinned` is a mask of the nodes."""
    from matplotlib.colors import LogNorm

    t, errors = _compute_node_envelopes(signals)
    groups = {"nodes": errors}
    if pinned is not None and not pinned.all():
        groups = {"free nodes": errors[:, ~pinned], "pinned nodes": errors[:, pinned]}

    with open_figure(path, height=5.0) as figure:
        top, bottom = figure.subplots(2, sharex=True)
        for color, (name, group) in zip(COLORS, groups.items(), strict=False):
            plot_quantile_bands(top, t, np.quantile(group, QUANTILES, axis=1), color)
            top.lines[-1].set_label(f"{group.shape[1]:,} {name}")
        medians = list(top.lines)
        title = "The median, with bands for 50%, 90% and all of"
        figure.legend(
            handles=medians, loc="outside upper center", ncols=2, title=title, title_fontsize=8
        )
        top.set_ylabel("error of a node |eᵢ|")

        sorted_errors = np.hstack([_sort_by_final_error(group) for group in groups.values()])
        node_count = sorted_errors.shape[1]
        row_starts = np.arange(0, node_count, math.ceil(node_count / _MAX_HEATMAP_ROWS))
        row_maxima = np.maximum.reduceat(sorted_errors, row_starts, axis=1)
        if (positive := row_maxima[row_maxima > 0]).size:
            lower_limit = np.quantile(positive, 0.01)
            norm = LogNorm(lower_limit, 1.001 * positive.max())
            mesh = bottom.pcolormesh(t, row_starts, row_maxima.T.clip(lower_limit), norm=norm)
            figure.colorbar(mesh, label="largest |eᵢ| in the row")
        label = "nodes, by final error"
        if len(groups) > 1:
            bottom.axhline(groups["free nodes"].shape[1] - 0.5, color="white", linewidth=0.6)
            label += " (pinned on top)"
        bottom.set(xlabel="time t", ylabel=label, xlim=(t[0], t[-1]))
        bottom.grid(False)
        mark_events([top], events, t)
        figure.align_ylabels()


@np.errstate(over="ignore", invalid="ignore")  # a diverging run
def _compute_node_envelopes(signals: StoredSignals) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of each time bin, and each node's largest error in it: (bins, nodes)."""
    plant = signals["plant"]
    sample_count = len(plant)
    bin_length = math.ceil(sample_count / _MAX_HEATMAP_COLUMNS)
    bin_starts = np.arange(0, sample_count, bin_length)
    errors = np.zeros((len(bin_starts), plant.shape[1]))
    for block in iterate_blocks(plant):
        norms = np.linalg.norm(plant[block] - signals["reference"][block], axis=-1)
        np.maximum.at(errors, np.arange(block.start, block.stop) // bin_length, norms)
    return signals["t"][bin_starts], np.nan_to_num(errors, nan=1e100).clip(max=1e100)


def _sort_by_final_error(errors: np.ndarray) -> np.ndarray:
    """Sort the columns of `errors`, shape (times, nodes), by their mean over the last quarter."""
    return errors[:, errors[-len(errors) // 4 :].mean(0).argsort()]
