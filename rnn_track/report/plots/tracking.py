"""The figures of a closed loop's run: tracking, error, phase portraits and weights."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnn_track.report.plots.annotations import mark_events
from rnn_track.report.reductions import StoredSignals, compute_envelope
from rnn_track.report.style import COLORS, FIGURE_WIDTH, RESULT_STYLE, TARGET_STYLE, open_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS = 4  # nodes, or components of a single plant, that get a panel
_MAX_COMPONENTS = 3  # of each node
_MAX_WINDOW_SAMPLES = 2000
_MAX_PHASE_SAMPLES = 4000
_CURVE_NAMES = ("error", "effort", "lyapunov", "node_error", "weight_error", "weight_norm")
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class _Series(NamedTuple):
    signal_name: str
    label: str


class _PhasePortrait(NamedTuple):
    title: str
    x_label: str
    y_label: str
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class TrackingPlotData:
    """The data of a run's figures.

    Attributes:
        signals: The stored signals and curves.
        transients: Rows (t, |u|) at times between the samples, shape (rows, 2).
        weight_curves: The times and values of each of the largest weights.
        weight_count: The number of weights of the whole network.
        events: The time of each event to mark, by its label.
        changes: The events that get a time window in the tracking figure.
        labels: The names of a state's components, or None for x₁, x₂, ...
        is_identifier: Whether the signal `reference` is an estimate of the plant.
    """

    signals: StoredSignals
    transients: np.ndarray
    weight_curves: Sequence[tuple[np.ndarray, np.ndarray]]
    weight_count: int
    events: Mapping[str, float]
    changes: Mapping[str, float]
    labels: Sequence[str] | None = None
    is_identifier: bool = False

    @cached_property
    def envelopes(self) -> dict[str, np.ndarray]:
        """The envelope of each curve, and their times `t`."""
        envelopes = {}
        for name in self.signals.keys() & set(_CURVE_NAMES):
            envelopes["t"], envelopes[name] = compute_envelope(
                self.signals["t"], self.signals[name]
            )
        times, efforts = self.transients.T
        bins = envelopes["t"].searchsorted(times, side="right") - 1
        np.fmax.at(envelopes["effort"], bins, efforts)
        return envelopes

    @property
    def target_and_result(self) -> tuple[_Series, _Series]:
        """The series that is tracked, and the one that tracks it."""
        if self.is_identifier:
            return _Series("plant", "plant"), _Series("reference", "estimate")
        return _Series("reference", "reference"), _Series("plant", "plant")

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.signals["plant"].shape[1:]

    @property
    def is_graph(self) -> bool:
        return len(self.state_shape) == 2

    @property
    def has_input(self) -> bool:
        return bool(self.envelopes["effort"].any())

    def get_label(self, component: int) -> str:
        if self.labels:
            return self.labels[component].replace("$", r"\$")
        return "x" if self.state_shape[-1] == 1 else f"x{component + 1}".translate(_SUBSCRIPTS)


def draw_tracking_figures(output_directory: Path, data: TrackingPlotData) -> list[Path]:
    """Draw the four figures, and return their paths."""
    figures = {
        output_directory / "tracking.png": _draw_states,
        output_directory / "error.png": _draw_error,
        output_directory / "phase.png": _draw_phase_portraits,
        output_directory / "weights.png": _draw_weights,
    }
    for path, draw_figure in figures.items():
        draw_figure(path, data)
    return list(figures)


def _draw_states(path: Path, data: TrackingPlotData) -> None:
    """Draw the reference, the plant and the input: at the start, at each change and at the end."""
    signals = data.signals
    target, result = data.target_and_result
    state_row_count = min(data.state_shape[0], _MAX_ROWS)
    row_count = state_row_count + data.has_input
    windows = _select_windows(data)
    input_node = signals["control"][-1].any(-1).argmax()  # the first with a nonzero input
    linewidth = RESULT_STYLE["linewidth"]
    with open_figure(path, height=1.05 * row_count + 0.65) as figure:
        grid = figure.subplots(row_count, len(windows), sharex="col", squeeze=False)
        for column, window in zip(grid.T, windows, strict=True):
            t = signals["t"][window]
            target_states = signals[target.signal_name][window]
            result_states = signals[result.signal_name][window]
            for row, axes in enumerate(column[:state_row_count]):
                selection = np.s_[:, row, :_MAX_COMPONENTS] if data.is_graph else np.s_[:, row]
                target_lines = axes.plot(t, target_states[selection], **TARGET_STYLE)
                result_lines = axes.plot(t, result_states[selection], linewidth=linewidth)
            if data.has_input:
                u = signals["control"][window]
                inputs = u[:, input_node, :_MAX_COMPONENTS] if data.is_graph else u[:, :_MAX_ROWS]
                column[-1].plot(t, inputs, linewidth=linewidth)
            column[-1].locator_params("x", steps=[1, 2, 5, 10])
            column[-1].set_xlabel("time t")
            mark_events(list(column), data.events, t)
        for row, panels in enumerate(grid[:state_row_count]):
            panels[0].set_ylabel(f"node {row + 1}" if data.is_graph else data.get_label(row))
            _equalize_y_limits(list(panels))
        if data.has_input:
            grid[-1, 0].set_ylabel(f"input, node {input_node + 1}" if data.is_graph else "input")
        labels = [target.label, result.label]
        if data.is_graph:
            labels[1:] = [f"{result.label} {data.get_label(i)}" for i in range(len(result_lines))]
        handles = [target_lines[0], *result_lines]
        figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))
        figure.align_ylabels()


def _draw_error(path: Path, data: TrackingPlotData) -> None:
    """Draw the error on a log scale, above the control effort and the Lyapunov functional."""
    curves = data.envelopes
    t = curves["t"]
    labels = {"error": "estimation error |e|" if data.is_identifier else "tracking error |e|"}
    for name, label in ("effort", "effort |u|"), ("lyapunov", "functional V"):
        if name in curves and curves[name].any():
            labels[name] = label
    with open_figure(path, height=1.7 + 1.1 * len(labels)) as figure:
        heights = [2, 1, 1][: len(labels)]
        grid = figure.subplots(len(labels), sharex=True, height_ratios=heights, squeeze=False)
        column = list(grid[:, 0])
        for axes, (name, label) in zip(column, labels.items(), strict=True):
            _plot_norm(
                axes, t, curves[name], force_log=name == "error", color="black", lw=0.8, zorder=3
            )
            axes.set_ylabel(label)
        if "node_error" in curves:
            axes = column[0]
            axes.lines[0].set_label("all nodes")
            for node, error in enumerate(curves["node_error"].T[:_MAX_ROWS], start=1):
                _plot_norm(axes, t, error, force_log=True, lw=0.5, alpha=0.7, label=f"node {node}")
            axes.legend(loc="upper right", ncols=_MAX_ROWS + 1, columnspacing=1.0)
        column[-1].set_xlabel("time t")
        mark_events(column, data.events, t)
        figure.align_ylabels()


def _draw_phase_portraits(path: Path, data: TrackingPlotData) -> None:
    """Draw phase portraits of the end of the run."""
    signals = data.signals
    target, result = data.target_and_result
    sample_count = min(len(signals["t"]) // 2, _MAX_PHASE_SAMPLES) + 1
    t = signals["t"][-sample_count:]
    targets = _make_phase_portraits(data, t, signals[target.signal_name][-sample_count:])
    results = _make_phase_portraits(data, t, signals[result.signal_name][-sample_count:])
    with open_figure(path, height=2.5, width=min(FIGURE_WIDTH, 0.8 + 2.4 * len(targets))) as figure:
        row = figure.subplots(1, len(targets), squeeze=False)[0]
        for axes, desired, actual in zip(row, targets, results, strict=True):
            lines = axes.plot(desired.x, desired.y, **(TARGET_STYLE | {"linewidth": 1.6}))
            lines += axes.plot(actual.x, actual.y, **(RESULT_STYLE | {"linewidth": 0.5}))
            axes.set(title=actual.title, xlabel=actual.x_label, ylabel=actual.y_label, xmargin=0.05)
        labels = [target.label, f"{result.label}, t ≥ {t[0]:g}"]
        figure.legend(lines, labels, loc="outside upper center", ncols=2)


def _draw_weights(path: Path, data: TrackingPlotData) -> None:
    """Draw the largest weights, above their error if the ideal weights are known, or their norm."""
    curves = data.envelopes
    drawn_count = len(data.weight_curves)
    label = "weights Ŵ"
    if drawn_count != data.weight_count:
        label += f" (largest {drawn_count} of {data.weight_count})"
    with open_figure(path, height=3.8) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        for times, values in data.weight_curves:
            top.plot(times, values, linewidth=0.7)
        top.set_ylabel(label)
        if "weight_error" in curves:
            _plot_norm(bottom, curves["t"], curves["weight_error"], color="black")
            bottom.set_ylabel("max |Ŵ − W*|")
        else:
            _plot_norm(bottom, curves["t"], curves["weight_norm"], color="black")
            bottom.set_ylabel("norm ‖Ŵ‖")
        bottom.set_xlabel("time t")
        mark_events([top, bottom], data.events, curves["t"])
        figure.align_ylabels()


def _select_windows(data: TrackingPlotData) -> list[slice]:
    """Return the rows of each column of the tracking figure. A short run has one column."""
    t = data.signals["t"]
    is_before_events = min(data.events.values(), default=0.0) >= t[-1]
    if len(t) <= (_MAX_WINDOW_SAMPLES if is_before_events else _MAX_WINDOW_SAMPLES // 2):
        return [slice(None)]
    length = min(len(t) // 5, _MAX_WINDOW_SAMPLES)
    change_times = sorted({time for time in data.changes.values() if time < t[-1]})
    change_starts = [max(bisect.bisect_left(t, time) - length // 4, 0) for time in change_times]
    return [slice(start, start + length + 1) for start in (0, *change_starts, len(t) - length - 1)]


def _make_phase_portraits(
    data: TrackingPlotData, t: np.ndarray, states: np.ndarray
) -> list[_PhasePortrait]:
    """Pair components, or pair each with its derivative for a scalar or second-order plant."""
    size = data.state_shape[-1]
    labels = [data.get_label(component) for component in range(min(size, _MAX_COMPONENTS))]
    portraits = []
    if data.is_graph:
        for node in range(min(data.state_shape[0], _MAX_ROWS)):
            x = states[:, node, 0]
            y = np.gradient(x, t) if size == 1 else states[:, node, -1]
            y_label = "rate" if size == 1 else data.get_label(size - 1)
            portraits.append(_PhasePortrait(f"node {node + 1}", labels[0], y_label, x, y))
    elif size == 1 or "velocity" in data.signals:
        for label, x in zip(labels, states.T, strict=False):
            portraits.append(_PhasePortrait("", label, f"rate of {label}", x, np.gradient(x, t)))
    else:
        for i, j in itertools.combinations(range(len(labels)), 2):
            portraits.append(_PhasePortrait("", labels[i], labels[j], states[:, i], states[:, j]))
    return portraits


def _plot_norm(
    axes: Axes, t: np.ndarray, norm: np.ndarray, force_log: bool = False, **style: Any
) -> None:
    """Plot a nonnegative curve, on a log scale if it has a wide range or `force_log` is set."""
    norm = np.where(norm < 1e100, norm, np.nan)  # a diverging run
    positive = norm[norm > 0]
    if len(positive) and (force_log or positive.max() > 30 * np.quantile(positive, 0.25)):
        axes.set_yscale("log")
        norm = np.where(norm > 0, norm, np.nan)
    style.setdefault("color", COLORS[(len(axes.lines) - 1) % len(COLORS)])
    axes.plot(t, norm, **style)


def _equalize_y_limits(row: Sequence[Axes]) -> None:
    limits = [axes.get_ylim() for axes in row]
    for axes in row:
        axes.set_ylim(np.min(limits), np.max(limits))
        axes.tick_params(labelleft=axes is row[0])
