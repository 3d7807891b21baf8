"""The delay margin of a closed loop along a run. docs/margins.md gives the method."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.analysis.frequency_response import LinearLoop, compute_frozen_margins
from rnn_track.analysis.linearization import OperatingPoints, linearize_plant, linearize_tracker
from rnn_track.control import ClosedLoop
from rnn_track.control.sampled.gains import compute_implicit_step_gains
from rnn_track.errors import UnsupportedError
from rnn_track.systems.plant import enter_solver_context
from rnn_track.validation import check_argument_types, check_float

MAX_STATE_SIZE = 24
MAX_TRACKER_SIZE = 200_000  # entries of the tracker's state
MAX_POINT_COUNT = 16
MIN_POINT_COUNT = 3
MAX_TOTAL_STATE_SIZE = 48  # points × plant states, to which the cost is roughly proportional
MAX_PATH_SAMPLES = 4096
PATH_BLOCK_LENGTH = 16  # path samples read at a time
INITIAL_COVARIANCE_FRACTION = 0.3  # calibrated on benchmarks/margins.py
MARGIN_QUANTILE = 0.25

INSUFFICIENT_GAIN = "the linearized loop is unstable even with no latency, lag or sampling"
EXCESSIVE_GAIN = "lag or sampling makes the linearized loop unstable even with no latency"


class DelayMargin(NamedTuple):
    """The result of `compute_delay_margin`.

    Attributes:
        value: The total loop latency at which the loop becomes unstable, or None if undefined.
        reason: Why `value` is None or 0.
    """

    value: float | None
    reason: str | None = None


@check_argument_types
def compute_delay_margin(
    loop: ClosedLoop,
    signals: Mapping[str, Any] | None = None,
    state: Mapping[str, Tensor] | None = None,
    dt: float | None = None,
) -> DelayMargin:
    """Estimate the total latency at which `loop` becomes unstable, in the plant's time unit.

    The total is sampling.latency + input.delay + sensor.delay. The loop is linearized at several
    operating points, and the result is the lower quartile of their delay margins.

    Args:
        loop: The closed loop. It is not modified.
        signals: A run's `t`, `plant`, `control` and, for a second-order plant, `velocity`, with
            time as the first axis. The operating points are from its second half. By default
            they lie on the reference, with u = 0.
        state: The loop's named state, for the learned weights, such as `Simulation.state` at the
            end of the run. The default is the initial state.
        dt: The controller's sample time, or None in continuous time.

    Returns:
        The margin, or the reason why there is none.
    """
    dt = 0.0 if dt is None else check_float("dt", dt, exclusive_minimum=0)
    if loop.source is None:
        return DelayMargin(None, "controller=identifier closes no feedback loop")
    if hybrid_feature := loop.tracker.describe_hybrid_feature():
        return DelayMargin(None, f"the linearization does not support {hybrid_feature}")
    if (state_size := loop.plant_history.numel()) > MAX_STATE_SIZE:
        return DelayMargin(
            None, f"the plant has {state_size:,} states, and the limit is {MAX_STATE_SIZE}"
        )
    if signals is not None and signals["t"][-1] <= loop.start:
        return DelayMargin(None, f"control is off until start={loop.start:g}")
    point_count = min(max(MAX_TOTAL_STATE_SIZE // state_size, MIN_POINT_COUNT), MAX_POINT_COUNT)
    if signals is None:
        points = _select_reference_points(loop, point_count)
    else:
        points = _select_run_points(loop, signals, point_count)
    try:
        with enter_solver_context():
            linear_loop = _linearize_loop(loop, points, state, dt)
    except UnsupportedError as error:
        return DelayMargin(None, str(error))
    return _estimate_margin(linear_loop)


def _linearize_loop(
    loop: ClosedLoop, points: OperatingPoints, state: Mapping[str, Tensor] | None, dt: float
) -> LinearLoop:
    """Linearize the plant and the tracker. Raises `UnsupportedError` if that is not possible."""
    tracker = loop.tracker
    initial = tracker.make_initial_state(loop.plant_history)
    tracker_size = sum(value.numel() for value in initial.values())
    if tracker_size > MAX_TRACKER_SIZE and tracker.law.adds_feedback:
        raise UnsupportedError(
            f"the controller has {tracker_size:,} states, and the limit is {MAX_TRACKER_SIZE:,}"
        )
    tracker_state = {name: (state or initial)[name].cpu() for name in initial}
    if "covariance" in initial:  # it is a feedback gain, and is largest at the start
        tracker_state["covariance"] = tracker_state["covariance"].lerp(
            initial["covariance"], INITIAL_COVARIANCE_FRACTION
        )
    if dt:
        tracker = compute_implicit_step_gains(tracker, tracker_state, torch.tensor(dt), dt)
    plant_model = linearize_plant(loop, points)
    tracker_model = linearize_tracker(loop, tracker, tracker_state, points)
    if not all(np.isfinite(matrix).all() for matrix in (*plant_model, *tracker_model)):
        raise UnsupportedError("the loop's Jacobian is non-finite at an operating point")
    times = loop.process.get_delays_and_time_constants()
    time_constants = tuple(filter(None, (times["input_lag"], times["sensor_filter"])))
    return LinearLoop(plant_model, tracker_model, time_constants, dt)


def _has_unstable_majority(margins: np.ndarray) -> bool:
    """Return whether over half the points are unstable. Isolated ones do not cause a failure."""
    return bool(np.mean(margins == 0) > 0.5)


def _estimate_margin(loop: LinearLoop) -> DelayMargin:
    margins = compute_frozen_margins(loop)
    if _has_unstable_majority(margins):
        ideal_margins = compute_frozen_margins(loop._replace(time_constants=(), dt=0.0))
        reason = INSUFFICIENT_GAIN if _has_unstable_majority(ideal_margins) else EXCESSIVE_GAIN
        return DelayMargin(0.0, reason)
    finite = margins[(margins > 0) & np.isfinite(margins)]
    if not len(finite):
        return DelayMargin(None, "the loop gain never crosses 1: the input is saturated or weak")
    return DelayMargin(float(np.quantile(finite, MARGIN_QUANTILE)))


def _select_rows_along_path(states: Any, start: int, count: int) -> np.ndarray:
    """Select rows from `start` on, spread evenly along the path of `states`.

    Spread over time, most would lie at rest between steps, where static friction hides the margin
    of the moves. The sequence is low-discrepancy, since equal spacing can alias with a period.
    """
    stride = math.ceil((len(states) - start) / MAX_PATH_SAMPLES)
    rows = np.arange(len(states) - 1, start - 1, -stride)
    blocks = range(start, len(states), stride * PATH_BLOCK_LENGTH)
    offset = rows[-1] - start
    path = np.concatenate(
        [
            np.asarray(states[first : first + stride * PATH_BLOCK_LENGTH])[offset::stride].copy()
            for first in blocks
        ]
    )
    increments = np.diff(path.reshape(len(rows), -1)[::-1], axis=0)
    lengths = np.append(0.0, np.linalg.norm(increments, axis=1).cumsum(dtype=float))
    if not 0 < lengths[-1] < math.inf:
        lengths = np.arange(len(rows), dtype=float)
    fractions = np.arange(count) * (np.sqrt(5) - 1) / 2 % 1
    return np.unique(rows[lengths.searchsorted(fractions * lengths[-1])])


def _select_run_points(loop: ClosedLoop, signals: Mapping[str, Any], count: int) -> OperatingPoints:
    """Select operating points from the second half of a run, after its last event."""
    t = np.asarray(signals["t"])
    last_event = int(t.searchsorted(max(loop.event_times.values(), default=0.0)))
    start = min(max(len(t) // 2, last_event), len(t) - 1)
    rows = _select_rows_along_path(signals["plant"], start, count)

    def read_rows(name: str) -> Tensor:
        return torch.from_numpy(np.array([np.asarray(signals[name][row]) for row in rows], float))

    names = ("plant", "velocity")[: loop.order]
    x = torch.cat([read_rows(name) for name in names], -1)
    return OperatingPoints(read_rows("t"), x, read_rows("control"))


def _select_reference_points(loop: ClosedLoop, count: int) -> OperatingPoints:
    """Select operating points on the reference, with u = 0."""
    times, states = loop.sample_operating_region()
    rows = _select_rows_along_path(states.numpy(), len(times) // 2, count)
    return OperatingPoints(
        times[rows], states[rows], states.new_zeros(len(rows), *loop.actuator.inputs)
    )
