"""The distance of each node of a pinned network from its equilibrium."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from rnn_track.report.style import open_figure

_MAX_LEGEND_ENTRIES = 8


def draw_node_distances(
    path: Path, t: np.ndarray, distances: np.ndarray, pinned_nodes: Collection[int]
) -> None:
    """Draw `distances`, shape (times, nodes), with solid lines for the pinned nodes."""
    with open_figure(path) as figure:
        axes = figure.subplots()
        for node, distance in enumerate(distances.T):
            if node in pinned_nodes:
                axes.semilogy(t, distance, "-", label=f"node {node}, pinned")
            else:
                axes.semilogy(t, distance, "--", label=f"node {node}")
        axes.set(xlabel="time", ylabel="distance to the equilibrium")
        if distances.shape[1] <= _MAX_LEGEND_ENTRIES:
            axes.legend()
