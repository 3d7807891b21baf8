"""The figure of `tune`: the error and effort of every trial."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rnn_track.report.style import EVENT_STYLE, open_figure
from rnn_track.typing import Array


class TrialSeries(NamedTuple):
    """The trials of one search. `efforts` and `errors` have shape (trials,)."""

    label: str
    efforts: Array
    errors: Array
    best_effort: float
    best_error: float


def draw_trials(
    searches: Sequence[TrialSeries], effort_name: str, effort_limit: float | None, path: Path
) -> None:
    """Save a scatter plot of error against effort, with a star on each search's best trial.

    Args:
        searches: One series for each search. Trials with infinite values are not drawn.
        effort_name: The metric on the horizontal axis, such as `peak_control`.
        effort_limit: The effort at which to draw a vertical line, or None for no line.
        path: The image file.
    """
    with open_figure(path, height=3.6, width=5.5) as drawing:
        axes = drawing.subplots()
        for index, series in enumerate(searches):
            color = f"C{index}"
            axes.scatter(
                series.efforts, series.errors, s=9, c=color, alpha=0.6, lw=0, label=series.label
            )
            axes.plot(series.best_effort, series.best_error, f"{color}*", ms=11, mec="k", mew=0.5)
        if effort_limit is not None:
            axes.axvline(effort_limit, label="limit", **EVENT_STYLE)
        axes.set(xscale="log", yscale="log", xmargin=0.04, xlabel=effort_name.replace("_", " "))
        axes.set_ylabel("RMS error, last quarter")
        drawing.legend(loc="outside upper center", ncols=3)
