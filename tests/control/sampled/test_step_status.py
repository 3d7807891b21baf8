"""Every controller reports a wrong call rate and a dead sensor, in Python and in compiled C."""

import warnings

import numpy as np
import pytest

from rnn_track.control import Actuator, Direct, Gradient, Tracker
from rnn_track.control.sampled import (
    PIDController,
    PredictiveController,
    SampledController,
    StepStatus,
    write_c,
)
from rnn_track.errors import InputError
from rnn_track.networks import Bias, Model
from rnn_track.systems.tank import Tank

DT = 0.1


def build_controller(kind):
    if kind == "predictive":
        return PredictiveController(Tank(dead_time=0.1), DT, (0, 1), 0.5, sensor_range=(0, 2))
    if kind == "pid":
        return PIDController(DT, (0, 1), sensor_range=(0, 2), ki=1.0)
    tracker = Tracker(Model(Bias(1)), Direct(1.0), Gradient(1.0), Actuator((1,)))
    return SampledController(tracker, DT, sensor_range=(0, 2))


@pytest.fixture(
    scope="module", params=[("adaptive", "double"), ("pid", "float"), ("predictive", "double")]
)
def implementations(request, compile_export, tmp_path_factory):
    """Return a controller and its compiled export."""
    kind, real = request.param
    controller = build_controller(kind)
    output_directory = tmp_path_factory.mktemp(kind)
    write_c(controller, output_directory, real)
    return controller, compile_export(output_directory, (1,), real)


def replay_calls(implementations, times, measurements=0.75):
    """Return the status of each call after a reset, which must be equal in Python and in C."""
    controller, device = implementations
    controller.reset()
    device.library.controller_init(device.state)
    reference = np.ones(controller.get_port("reference").shape)
    optional_inputs = [None] if isinstance(controller, SampledController) else []
    statuses = []
    for t, measurement in np.broadcast(times, measurements):
        controller.step(t, [measurement], reference)
        device.step(t, [measurement], reference, *optional_inputs)
        assert device.status == controller.status
        statuses.append(device.status)
    return np.array(statuses)


@pytest.mark.parametrize(
    ("interval_ratio", "first_index"),
    # The smallest k with min(|ratio − 1|, 3.5) (1 − (31/32)ᵏ) above 1/3, or 1/4 if ratio < 1.
    [(1000, 4), (10, 4), (2, 13), (1.5, 35), (0.5, 22), (0.1, 11)],
)
def test_wrong_call_rate_is_reported(implementations, interval_ratio, first_index):
    with pytest.warns(RuntimeWarning, match="every dt=0.1"):
        statuses = replay_calls(implementations, np.arange(100) * DT * interval_ratio)
    assert (statuses[:first_index] == StepStatus.OK).all()
    assert (statuses[first_index:] == StepStatus.WRONG_RATE).all()


def test_jitter_dropped_calls_and_one_gap_are_not_reported(implementations):
    generator = np.random.default_rng(0)
    times = 1e6 + DT * (np.arange(2000) + generator.uniform(-0.4, 0.4, 2000))
    times[1000:] += 50
    statuses = replay_calls(implementations, times[generator.random(2000) > 0.1])
    assert (statuses == StepStatus.OK).all()


def test_status_is_ok_again_at_nominal_rate(implementations):
    with warnings.catch_warnings(action="ignore"):
        statuses = replay_calls(implementations, np.cumsum([10 * DT] * 50 + [DT] * 80))
    assert statuses[49] == StepStatus.WRONG_RATE
    assert statuses[-1] == StepStatus.OK


@pytest.mark.parametrize(("reading", "count"), [(np.nan, 10_000), (32767.0, 10)])
def test_dead_sensor_is_reported(implementations, reading, count):
    is_predictive = isinstance(implementations[0], PredictiveController)
    expected = StepStatus.NO_MEASUREMENT if is_predictive else StepStatus.SKIPPED
    measurements = [0.75, *[reading] * count, 0.75]
    statuses = replay_calls(implementations, np.arange(count + 2) * DT, measurements)
    assert statuses.tolist() == [StepStatus.OK, *[expected] * count, StepStatus.OK]


def test_load_clears_status_and_repeated_time_sets_it(tmp_path):
    controller = build_controller("pid")
    controller.step(0.0, 0.75, 1.0)
    controller.save(tmp_path / "state.npz")
    with pytest.warns(RuntimeWarning):
        for t in range(1, 20):
            controller.step(t, 0.75, 1.0)
    controller.load(tmp_path / "state.npz")
    assert controller.status is StepStatus.OK
    controller.step(DT, 0.75, 1.0)
    assert controller.status is StepStatus.OK
    with pytest.raises(InputError, match="t must be finite and increase"):
        controller.step(DT, 0.75, 1.0)
    assert controller.status is StepStatus.BAD_TIME
