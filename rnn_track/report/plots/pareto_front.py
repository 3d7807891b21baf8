"""The Pareto front of error against parameter count of a structure search."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnn_track.report.plots.annotations import shorten_name
from rnn_track.report.style import COLORS, open_figure

_FRONT_STYLE: dict[str, Any] = {"drawstyle": "steps-post", "markersize": 4}
_CHOSEN_STYLE: dict[str, Any] = {"markersize": 11, "fillstyle": "none", "color": COLORS[1]}
_FINAL_STYLE: dict[str, Any] = {"markersize": 9, "color": COLORS[2]}


class ParetoPanel(NamedTuple):
    """One output's front, and the final model after simplification and a fit to all the data."""

    output_name: str
    parameter_counts: np.ndarray
    held_out_rmse: np.ndarray
    fitted_rmse: np.ndarray
    is_chosen: np.ndarray
    final_parameter_count: int
    final_rmse: float


def draw_pareto_fronts(path: Path, panels: Sequence[ParetoPanel]) -> None:
    """Draw the panels one below the other."""
    with open_figure(path, height=0.4 + 2.4 * len(panels), width=5) as figure:
        column = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, panel in zip(column, panels, strict=True):
            counts = panel.parameter_counts
            chosen = counts[panel.is_chosen], panel.held_out_rmse[panel.is_chosen]
            final = panel.final_parameter_count, panel.final_rmse
            axes.plot(counts, panel.held_out_rmse, "o-", label="held out", **_FRONT_STYLE)
            axes.plot(counts, panel.fitted_rmse, "x", color="0.5", markersize=4, label="fitted")
            axes.plot(*chosen, "o", label="chosen", **_CHOSEN_STYLE)
            axes.plot(*final, "*", label="simplified, all data", **_FINAL_STYLE)
            axes.set_yscale("log")
            axes.set_ylabel(f"RMSE of {shorten_name(panel.output_name)}", parse_math=False)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.margins(0.06, 0.08)
        column[0].legend()
        column[-1].set_xlabel("parameters")
