"""The metrics of a finished run, as docs/runs.md defines them, computed in bounded memory."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnn_track.report.curves import MAX_NODE_CURVES
from rnn_track.report.reductions import (
    StoredSignals,
    compute_max,
    compute_rms,
    iterate_blocks,
    iterate_overlapping_blocks,
)

type Metrics = dict[str, Any]


def compute_tracking_metrics(
    curves: StoredSignals,
    start_time: float,
    changes: Mapping[str, float],
    transients: np.ndarray | None = None,
) -> Metrics:
    """Return the metrics of error, effort and weights of a closed loop's run.

    Args:
        curves: `t` and the results of `compute_curves`.
        start_time: The time at which control is switched on.
        changes: The time of each plant change or fault, by its label.
        transients: Rows (t, |u|) at times between the samples, shape (rows, 2).
    """
    t = curves["t"]
    effort = curves["effort"]
    end_time = t[-1]
    steady_rows = find_last_quarter_rows(t)
    transients = np.empty((0, 2)) if transients is None else transients
    metrics: Metrics = _compute_error_metrics(curves["error"], steady_rows) | {
        "control_effort": compute_rms(effort, steady_rows),
        "peak_control": transients[:, 1].max(initial=compute_max(effort)),
        "control_energy": _compute_energy(t, effort, transients),
        "weight_norm": curves["weight_norm"][-1],
        "max_weight_norm": compute_max(curves["weight_norm"]),
    }
    if "node_error" in curves:
        metrics["node_rms_error"] = compute_rms(curves["node_error"], steady_rows)
    if "weight_error" in curves:
        metrics["weight_error"] = curves["weight_error"][-1]
    if "lyapunov" in curves and start_time < end_time:  # V may increase while control is off
        blocks = iterate_overlapping_blocks(t, _find_rows(t, start_time, math.inf))
        increases = [np.diff(curves["lyapunov"][block]).max(initial=0.0) for block in blocks]
        metrics["lyapunov_max_increase"] = np.max(increases)

    changes = {label: time for label, time in changes.items() if 0 < time < end_time}
    boundaries = [0.0, *sorted(set(changes.values())), math.inf]
    for label, time in sorted(changes.items(), key=lambda item: item[1]):
        index = boundaries.index(time)
        recovery = _compute_recovery(curves, boundaries[index - 1], time, boundaries[index + 1])
        metrics.setdefault("changes", {})[label] = recovery
    return metrics


def compute_node_metrics(signals: StoredSignals, pinned: np.ndarray | None) -> Metrics:
    """Return statistics of the nodes' RMS errors, for a graph with too many nodes to list.

    `pinned` is the mask of the controlled nodes, or None if all are controlled.
    """
    plant = signals["plant"]
    if len(plant.shape) != 3 or plant.shape[1] <= MAX_NODE_CURVES:
        return {}
    steady_rows = find_last_quarter_rows(signals["t"])
    squared_errors = np.zeros(plant.shape[1])
    for block in iterate_blocks(plant, steady_rows):
        error = plant[block] - signals["reference"][block]
        squared_errors += np.einsum("tnk,tnk->n", error, error)
    rms_errors = np.sqrt(squared_errors / len(steady_rows))
    statistics = {
        "count": len(rms_errors),
        "median_rms_error": np.median(rms_errors),
        "worst_rms_error": rms_errors.max(),
        "worst": rms_errors.argmax(),
        "pinned": len(rms_errors) if pinned is None else pinned.sum(),
    }
    return {"nodes": statistics}


def compute_trial_metrics(signals: StoredSignals) -> Metrics:
    """Return the error of the true output, and the input's increments, after the first quarter."""
    control = signals["control"]
    steady_rows = range(len(control) // 4, len(control))
    increment_rows = range(max(steady_rows.start - 1, 0), len(control) - 1)
    squared_increments = sum(
        np.square(np.diff(control[block], axis=0)).sum()
        for block in iterate_overlapping_blocks(control, increment_rows)
    )
    metrics = _compute_error_metrics(signals["error"], steady_rows)
    return metrics | {"rms_input_change": np.sqrt(squared_increments / len(increment_rows))}


def _compute_error_metrics(error: Any, rows: range) -> Metrics:
    return {"rms_error": compute_rms(error, rows), "max_error": compute_max(error, rows)}


def find_last_quarter_rows(t: Any) -> range:
    return _find_rows(t, 0.75 * t[-1], math.inf)


def _find_rows(t: Any, start_time: float, stop_time: float) -> range:
    """Return the rows with start_time ≤ t < stop_time."""
    return range(bisect.bisect_left(t, start_time), bisect.bisect_left(t, stop_time))


def _compute_energy(t: Any, effort: Any, transients: np.ndarray) -> float:
    """Return ∫|u|² dt by the trapezoidal rule, over the samples and the transient times."""
    energy = 0.0
    for block in iterate_overlapping_blocks(t):
        times = t[block]
        efforts = effort[block]
        inside = transients[(transients[:, 0] > times[0]) & (transients[:, 0] < times[-1])]
        if len(inside):
            indices = times.searchsorted(inside[:, 0])
            times, efforts = np.insert([times, efforts], indices, inside.T, axis=1)
        energy += np.trapezoid(efforts**2, times)
    return energy


def _compute_recovery(
    curves: StoredSignals, previous_time: float, change_time: float, next_time: float
) -> Metrics:
    """Return the response to the change at `change_time`, between its neighbouring changes."""
    t = curves["t"]
    error = curves["error"]
    effort = curves["effort"]
    rows_before = _find_rows(t, previous_time, change_time)
    rows_after = _find_rows(t, change_time, next_time)
    if not rows_before or not rows_after:  # two changes within one sample interval
        return {"time": change_time}
    steady_before = rows_before[3 * len(rows_before) // 4 :]
    steady_after = rows_after[3 * len(rows_after) // 4 :]
    threshold = 2 * compute_max(error, steady_before)
    recovery_time: float | None = 0.0
    for block in iterate_blocks(error, rows_after):
        exceeding = block.start + np.flatnonzero(error[block] > threshold)
        if len(exceeding):
            has_recovered = exceeding[-1] < steady_after[0]
            recovery_time = t[exceeding[-1] + 1] - change_time if has_recovered else None
    return {
        "time": change_time,
        "rms_error_before": compute_rms(error, steady_before),
        "rms_error_after": compute_rms(error, steady_after),
        "control_effort_before": compute_rms(effort, steady_before),
        "control_effort_after": compute_rms(effort, steady_after),
        "peak_error": compute_max(error, rows_after),
        "recovery_time": recovery_time,
    }
