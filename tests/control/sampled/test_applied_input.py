"""`step` with the input that the plant received in place of the commanded one."""

import ctypes

import numpy as np
import pytest

from rnn_track.control import ADRC, Actuator, Composite, Direct, Frozen, Linear, Tracker
from rnn_track.control.sampled import SampledController, write_c
from rnn_track.errors import InputError
from rnn_track.networks import Bias, Model

DT = 0.01
KP = 10.0
DISTURBANCE = 0.5
INPUT_MATRIX = 2.0


def make_sampled_controller(controller, law=None, limit=None):
    actuator = Actuator((1,), [[INPUT_MATRIX]], limit)
    return SampledController(Tracker(Model(Bias(1)), controller, law or Frozen(), actuator), DT)


def simulate_clipped_plant(step, report_applied, disturbance=DISTURBANCE, sample_count=300):
    """Regulate ẋ = disturbance + 2 clip(u, −1, 1) from 6 to 0. Return states and commands."""
    x = 6.0
    applied = 0.0
    rows = []
    for index in range(sample_count):
        command = step(index * DT, x, 0.0, 0.0, applied if report_applied else None).item()
        rows.append((x, command))
        applied = np.clip(command, -1, 1)
        x += DT * (disturbance + INPUT_MATRIX * applied)
    return np.array(rows).T


@pytest.fixture(scope="module")
def compiled_adrc():
    return make_sampled_controller(ADRC(KP, 20.0))


@pytest.fixture
def adrc(compiled_adrc):
    compiled_adrc.reset()
    return compiled_adrc


def test_observer_estimates_disturbance_from_applied_input(adrc):
    states, commands = simulate_clipped_plant(adrc.step, report_applied=True)
    assert -INPUT_MATRIX * commands[-1] - KP * states[-1] == pytest.approx(DISTURBANCE)
    adrc.reset()
    states, commands = simulate_clipped_plant(adrc.step, report_applied=False)
    assert -INPUT_MATRIX * commands[-1] - KP * states[-1] > 100 * DISTURBANCE


def test_law_learns_weight_from_applied_input():
    controller = make_sampled_controller(
        Direct(KP), Composite(gain=1e-6, trust=100.0, covariance=1000.0)
    )
    simulate_clipped_plant(controller.step, report_applied=True, sample_count=800)
    assert controller.weights.item() == pytest.approx(DISTURBANCE, rel=0.02)


def test_integrator_does_not_wind_up_below_the_declared_limit():
    """The state e − e_Δ follows the unsaturated loop, so the integrals of the two agree."""
    controller = make_sampled_controller(Linear(KP, 25.0), limit=1e3)
    simulate_clipped_plant(controller.step, report_applied=True, disturbance=0.0, sample_count=50)
    x = 6.0
    integral = 0.0
    for _ in range(49):
        x -= DT * (KP * x + 25.0 * integral)
        integral += DT * x
    assert controller.state["integral"].item() == pytest.approx(integral)


def test_applied_input_is_used_for_one_call_and_defaults_to_command(adrc):
    def collect_commands(select_applied):
        adrc.reset()
        commands = [np.zeros(1)]
        for index in range(6):
            applied = select_applied(index, commands[-1])
            commands.append(adrc.step(index * DT, np.cos(index), 0.0, 0.0, applied))
        return np.array(commands)

    expected = collect_commands(lambda index, command: None)
    for select_applied in (
        lambda index, command: command if index % 2 else None,
        lambda index, command: np.nan,
    ):
        np.testing.assert_array_equal(collect_commands(select_applied), expected)
    with pytest.raises(InputError, match=r"applied must have shape \(1,\)"):
        adrc.step(1.0, 0.0, 0.0, applied=[1.0, 2.0])


def test_c_entry_point_matches_python(adrc, compile_export, tmp_path):
    write_c(adrc, tmp_path)
    device = compile_export(tmp_path, (1,))

    def step_device(t, measurement, reference, rate, applied):
        if round(t / DT) % 3 == 0:
            return device.step(t, measurement, reference, rate)
        arrays = [np.array([value], float) for value in (measurement, reference, rate, applied, 0)]
        pointers = [array.ctypes for array in arrays]
        status = device.library.controller_step_applied(device.state, ctypes.c_double(t), *pointers)
        assert status == 0
        return arrays[-1]

    def step_python(t, measurement, reference, rate, applied):
        return adrc.step(t, measurement, reference, rate, applied if round(t / DT) % 3 else None)

    expected = simulate_clipped_plant(step_python, report_applied=True)
    np.testing.assert_allclose(simulate_clipped_plant(step_device, True), expected, rtol=1e-10)
