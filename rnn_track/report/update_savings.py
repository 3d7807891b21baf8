"""The input updates that event-triggered control saves, relative to periodic control.

The baseline is the same loop with periodic updates, at the longest period for which its RMS error
is within 5 % of the event-triggered run's. Errors and counts both cover the last quarter.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rnn_track.control import ClosedLoop
from rnn_track.control.inputs import StateDict
from rnn_track.errors import DivergenceError
from rnn_track.report.metrics import Metrics, find_last_quarter_rows
from rnn_track.report.reductions import StoredSignals, compute_rms
from rnn_track.solve import Past, Solver
from rnn_track.training.samples import SampleGrid

PERIOD_TOLERANCE = 0.02  # relative
# Where the updates hardly affect the error, an exact match would need an arbitrarily short period.
ERROR_TOLERANCE = 0.05
MAX_STEP_RATIO = 20  # a periodic run that needs this many times the run's steps has failed


def compute_update_metrics(
    loop: ClosedLoop,
    signals: StoredSignals,
    grid: SampleGrid,
    solver_options: Mapping[str, Any],
    step_count: int,
) -> Metrics:
    """Return the update counts of a finished run, and of its periodic baseline.

    Args:
        loop: The loop that ran, which has a trigger. It is not modified.
        signals: The run's `t`, `error` and `update_count`.
        grid: The run's sample times.
        solver_options: The run's keywords of `Solver`.
        step_count: The run's number of solver steps.
    """
    trigger = loop.tracker.trigger
    assert trigger is not None
    rows = find_last_quarter_rows(signals["t"])
    window_start = float(signals["t"][rows.start])
    window_length = grid.duration - window_start
    total_count = int(signals["update_count"][-1])
    count = total_count - int(signals["update_count"][rows.start])
    metrics: Metrics = {"total": total_count, "last_quarter": count}
    if not trigger.baseline or not count or loop.start > window_start:
        return metrics

    solver_options = {**solver_options, "max_steps": MAX_STEP_RATIO * step_count}
    compute_error = _make_periodic_error_function(loop, grid, rows, solver_options)
    max_error = (1 + ERROR_TOLERANCE) * compute_rms(signals["error"], rows)
    period = find_longest_period(
        lambda period: compute_error(period) <= max_error,
        window_length / count,
        trigger.min_interval.item(),
        window_length,
    )
    if period is None:
        return metrics
    periodic_count = window_length / period
    return metrics | {
        "periodic_interval": period,
        "periodic_last_quarter": round(periodic_count),
        "saved_fraction": 1 - count / periodic_count,
    }


def find_longest_period(
    is_accurate: Callable[[float], bool], initial: float, minimum: float, maximum: float
) -> float | None:
    """Bracket and bisect the period at which `is_accurate` becomes false, from `initial`.

    The result lies from `minimum` to `maximum`. It is None if even `minimum` is not accurate.
    """
    low = 0.0
    high = math.inf
    period = min(max(initial, minimum), maximum)
    while True:
        if is_accurate(period):
            low = period
        else:
            high = period
        if low >= maximum or high <= max(minimum, (1 + PERIOD_TOLERANCE) * low):
            return low or None
        if math.isinf(high):
            period = min(2 * low, maximum)
        else:
            period = math.sqrt(low * high) if low else max(high / 2, minimum)


def _make_periodic_error_function(
    loop: ClosedLoop, grid: SampleGrid, rows: range, solver_options: Mapping[str, Any]
) -> Callable[[float], float]:
    """Return a function from a period to the RMS error over `rows`, or ∞ if the loop diverges."""
    # A user's classes need not be copyable, and only the trigger is modified.
    shared_modules = set(loop.modules()) - {loop, loop.tracker, loop.tracker.trigger}
    loop = copy.deepcopy(loop, {id(module): module for module in shared_modules})
    trigger: Any = loop.tracker.trigger
    times = grid.make_times(0, grid.sample_count)
    history = loop.history()

    def observe_error(t: Tensor, state: StateDict, past: Past) -> Tensor:
        signals = loop.observe(t, state, past)
        return torch.linalg.vector_norm(signals["plant"] - signals["reference"])

    options = loop.get_solver_options(**solver_options)
    options.pop("device", None)
    solver = Solver(loop, observe=observe_error, **options)

    @torch.no_grad()
    def compute_error(period: float) -> float:
        trigger.min_interval.fill_(period)
        trigger.max_interval.fill_(period)
        try:
            errors: Any = solver(history, times)
        except DivergenceError:
            return math.inf
        return errors[rows.start :].square().mean().sqrt().item()

    return compute_error
