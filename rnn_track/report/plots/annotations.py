"""Labels and event markers that several figures use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rnn_track.report.style import EVENT_STYLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def shorten_name(name: str, max_length: int = 24) -> str:
    """Elide the middle of a long name, since names often differ only at their ends."""
    return name if len(name) <= max_length else f"{name[: max_length - 9]}…{name[-8:]}"


def mark_events(column: Sequence[Axes], events: Mapping[str, float], t: np.ndarray) -> None:
    """Draw a line through `column` at each event within the range of `t`, with its label on top."""
    labels_by_time: dict[float, list[str]] = {}
    for label, time in events.items():
        if t[0] < time < t[-1]:
            labels_by_time.setdefault(time, []).append(label)
    for time, labels in labels_by_time.items():
        mark_time(column, time, ", ".join(labels))


def mark_time(column: Sequence[Axes], time: float, label: str) -> None:
    """Draw a vertical line through the panels of `column`, with `label` above the first."""
    for axes in column:
        axes.axvline(time, **EVENT_STYLE)
    transform = column[0].get_xaxis_transform()
    column[0].text(time, 1.02, label, transform=transform, ha="center", fontsize=8)
