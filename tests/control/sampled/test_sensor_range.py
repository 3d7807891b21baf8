"""A measurement outside the sensor range is a missed sample, in Python and in C."""

import numpy as np
import pytest

from rnn_track.config import ExportConfig
from rnn_track.control import Actuator, Composite, Direct, Tracker
from rnn_track.control.sampled import (
    PIDController,
    PredictiveController,
    SampledController,
    Trial,
    write_c,
)
from rnn_track.errors import InputError
from rnn_track.experiment.deployment import build_deployed_tracker
from rnn_track.networks import Bias, Linear, Model
from rnn_track.systems.tank import Tank

ERROR_CODE = 32767.0


def make_controller(sensor_range=None):
    tracker = Tracker(
        Model([Bias(1), Linear(1)]), Direct(10.0), Composite(), Actuator((1,), limit=6)
    )
    return SampledController(tracker, 0.01, sensor_range=sensor_range)


def simulate_unstable_plant(controller, outlier):
    """Return rows of (x, missed) for ẋ = 2x + u, which |u| ≤ 6 stabilizes only for |x| < 3."""
    x = np.array([0.5])
    rows = []
    for k, t in enumerate(np.arange(800) * 0.01):
        u = controller.step(t, [outlier] if k in (300, 301) else x, [np.sin(t)], [np.cos(t)])
        x = x + 0.01 * (2 * x + u)
        rows.append([x[0], controller.missed])
    return np.array(rows)


def test_sensor_range_prevents_outlier_from_destabilizing_loop(compile_export, tmp_path):
    unguarded = make_controller()
    guarded = make_controller((-5, 5))
    assert abs(simulate_unstable_plant(unguarded, ERROR_CODE)[-1, 0]) > 3
    unguarded.reset()
    expected = simulate_unstable_plant(unguarded, np.nan)
    assert expected[-1, 0] == pytest.approx(np.sin(8), abs=0.01)
    assert expected[299:303, 1].tolist() == [0, 1, 2, 0]
    assert (simulate_unstable_plant(guarded, ERROR_CODE) == expected).all()
    write_c(guarded, tmp_path, "float")
    actual = simulate_unstable_plant(compile_export(tmp_path, (1,), "float"), -ERROR_CODE)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_predictive_controller_counts_missed_samples_in_python_and_c(compile_export, tmp_path):
    controller = PredictiveController(Tank(), 0.1, (0, 1), 0.5, sensor_range=(0, 2))
    write_c(controller, tmp_path)

    def replay_measurements(implementation, measurements):
        level = np.ones((len(controller.preview), 1))
        return [
            (implementation.step(0.1 * k, [y], level)[0], implementation.missed)
            for k, y in enumerate(measurements)
        ]

    measurements = [0.7, 2.001, -1e-9, np.nan, 2.0, 0.0]  # the bounds are inclusive
    python_rows = replay_measurements(controller, measurements)
    c_rows = replay_measurements(compile_export(tmp_path, (1,)), measurements)
    assert [missed for _, missed in c_rows] == [0, 1, 2, 3, 0, 0]
    np.testing.assert_allclose(c_rows, python_rows, atol=1e-9)
    controller.reset()
    assert replay_measurements(controller, [0.7, np.nan, np.nan, np.nan, 2.0, 0.0]) == python_rows


def test_export_accepts_sensor_range_per_component(compose_config):
    config = compose_config(
        "experiment=unknown_hopfield network=linear sampling.sensor_range=[-1,[1,9]]"
    )
    config |= {
        "run": None,
        "out": None,
        "real": "double",
        "name": "controller",
        "dt": 0.01,
        "max_delay": None,
    }
    controller = build_deployed_tracker(ExportConfig.from_mapping(config))
    counts = []
    for t, measurement in enumerate([[0.5, 5], [5, 0.5], [0, -2], [1, 9]]):
        controller.step(t, measurement, [0, 0])
        counts.append(controller.missed)
    assert counts == [0, 1, 2, 0]


def test_invalid_signals_and_missing_file_raise_input_error(tmp_path):
    controller = PIDController(0.1, (0, 1))
    for reference in ([[1.0], [1.0, 2.0]], "high", lambda t: [[1.0], []], np.array([["high"]])):
        with pytest.raises(InputError, match="reference must be a regular array"):
            controller.step(0.0, 0.5, reference)
    with pytest.raises(InputError, match="t must be a number"):
        controller.step("now", 0.5, np.sin)
    with pytest.raises(InputError, match=r"nowhere\.npz cannot be read"):
        controller.load(tmp_path / "nowhere.npz")
    with pytest.raises(InputError, match="reference must give 1 values for each of 10 times"):
        Trial(Tank(), 0.1, (0, 1)).run(controller, lambda t: t[:2], 5)
    with pytest.raises(InputError, match="sensor_range must have low below high"):
        PIDController(0.1, (0, 1), sensor_range=(1, 0))
