"""The examples, which run against third-party simulators."""

import runpy
from pathlib import Path

import numpy as np
from rotorpy.wind.default_winds import ConstantWind

from rnn_track.control import Frozen, LeastSquares
from rnn_track.control.sampled import PredictiveController

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))


def test_heater_error_is_below_a_tenth_of_the_quantization_step():
    example = load_example("tclab_tutorial")
    model = example["identify_heater"]()
    controller = PredictiveController(model, example["DT"], **example["SETTINGS"])
    rows, error = example["simulate_tracking"](controller)
    assert error < example["QUANTUM"] / 10
    assert np.diff(rows[300:, 1]).std() < 2


def test_adaptation_reduces_pendulum_error_within_torque_limit():
    simulate_tracking = load_example("gymnasium_pendulum")["simulate_tracking"]
    _, reference, adaptive_angle, torque = simulate_tracking(LeastSquares()).T
    _, _, frozen_angle, _ = simulate_tracking(Frozen()).T
    adaptive_error = abs(adaptive_angle - reference)[-200:].max()
    assert adaptive_error < 0.005
    assert abs(frozen_angle - reference)[-200:].max() > 10 * adaptive_error
    assert abs(torque).max() <= 2


def test_quadrotor_error_in_wind_is_below_5_cm():
    example = load_example("rotorpy_quadrotor")
    controller = example["make_default_controller"]()
    errors = example["simulate_flight"](controller, ConstantWind(5.0, 0.0, 0.0), duration=15.0)
    assert len(errors) == 1500
    assert np.sqrt(np.mean(np.sum(errors[-500:] ** 2, axis=1))) < 0.05
