"""Nested quantile bands around a median."""

from typing import TYPE_CHECKING

import numpy as np

from rnn_track.report.style import COLORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

QUANTILES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)
_BAND_OPACITIES = {"all": 0.12, "90%": 0.2, "50%": 0.3}  # by label, from the outermost


def plot_quantile_bands(
    axes: Axes, t: np.ndarray, quantiles: np.ndarray, color: str = COLORS[0]
) -> None:
    """Plot `quantiles`, with a row for each of `QUANTILES`, on a log scale if any is positive."""
    if (quantiles > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    for index, (label, alpha) in enumerate(_BAND_OPACITIES.items()):
        low = quantiles[index]
        high = quantiles[-1 - index]
        axes.fill_between(t, low, high, high > 0, color=color, alpha=alpha, lw=0, label=label)
    axes.plot(t, quantiles[QUANTILES.index(0.5)], color=color, linewidth=0.8, label="median")
