"""The tracking error of several methods over time."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnn_track.report.plots.annotations import mark_time
from rnn_track.report.style import COLORS, open_figure


class MethodErrors(NamedTuple):
    """One method's RMS error curves, one for each seed that did not diverge."""

    label: str
    curves: Sequence[np.ndarray]
    line_style: str


def draw_comparison(
    path: Path, t: np.ndarray, methods: Sequence[MethodErrors], change_time: float | None
) -> None:
    """Draw each method's median error over the seeds, within a band of its range."""
    with open_figure(path, height=3.4) as figure:
        axes = figure.subplots()
        for method, color in zip(methods, itertools.cycle(COLORS)):
            if method.curves:
                low, median, high = np.quantile(method.curves, [0, 0.5, 1], axis=0)
                axes.fill_between(t, low, high, color=color, alpha=0.2, linewidth=0)
                axes.semilogy(t, median, method.line_style, color=color, label=method.label)
        if change_time is not None:
            mark_time([axes], change_time, "plant changes")
        axes.set(xlabel="time t", ylabel="RMS tracking error")
        if any(method.curves for method in methods):
            figure.legend(loc="outside lower center", ncols=3)
