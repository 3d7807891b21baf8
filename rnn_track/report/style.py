"""The style of all figures. Matplotlib is imported when the first figure is drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnn_track.serialization import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The Okabe–Ito palette, which readers with colour blindness can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
FIGURE_WIDTH = 7.0  # inches: both columns of a journal page

# A target (a reference or a measurement) is a wide grey line under the thin line of the result.
TARGET_STYLE: dict[str, Any] = {"color": "0.72", "linewidth": 2.2}
RESULT_STYLE: dict[str, Any] = {"color": COLORS[0], "linewidth": 0.8}
EVENT_STYLE: dict[str, Any] = {"color": "0.3", "linewidth": 0.7, "linestyle": ":"}

_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.xmargin": 0.0,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.0,
    "figure.dpi": 200,
    "savefig.dpi": "figure",
}


@contextmanager
def open_figure(path: Path, height: float = 3.0, width: float = FIGURE_WIDTH) -> Iterator[Figure]:
    """Yield a figure in the common style, and save it atomically at the end of the block.

    Pass `parse_math=False` with any user-supplied label, so that a `$` in it is literal.

    Args:
        path: The destination. Its suffix selects the format.
        height: The height in inches.
        width: The width in inches.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        # `savefig` would render the figure one more time to compute the layout.
        if layout_engine := figure.get_layout_engine():
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:])
