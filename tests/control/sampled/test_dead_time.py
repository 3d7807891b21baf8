"""Output feedback with a dead time: the predictive controller, PID and Smith predictor."""

import json
import sys

import numpy as np
import pytest
import torch
from scipy.signal import step as step_response

from rnn_track import train
from rnn_track.control.sampled import PIDController, PredictiveController, Trial
from rnn_track.errors import InputError
from rnn_track.experiment.dead_time import DeadTimeExperiment
from rnn_track.sysid import load_model
from rnn_track.systems import Steps
from rnn_track.systems.tank import Tank


class LinearDeadTimePlant(torch.nn.Module):
    def __init__(self, a, b, c, dead_time):
        super().__init__()
        self.a, self.b, self.c = (torch.tensor(m, dtype=torch.float64) for m in (a, b, c))
        self.dead_time = dead_time
        self.history = [0.0] * len(a)

    def forward(self, t, x, past, u):
        return x @ self.a.T + u @ self.b.T

    def output(self, x, u):
        return x @ self.c.T


SECOND_ORDER_MATRICES = [[-2.0, 0.0], [1.0, -1.0]], [[2.0], [0.0]], [[0.0, 1.0]]


def make_constant_reference(*values):
    return lambda t: np.tile(values, (len(t), 1))


def replay_run(controller, run, amplitude, frequency):
    """Return the commands of `step` for the measurements of `run`, with a sinusoidal reference."""
    return [
        controller.step(t, y, 1 + amplitude * np.sin(frequency * (t + controller.preview)))
        for t, y in zip(run["t"], run["measurement"], strict=True)
    ]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Run both experiments once. `run_command` has function scope, and so cannot be used here."""
    directory = tmp_path_factory.mktemp("trials")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("dead_time", "dead_time_pid"):
            overrides = [f"experiment={name}", "duration=60", f"hydra.run.dir={directory / name}"]
            patch.setattr(sys, "argv", ["train", *overrides])
            train.main()
    return directory


@pytest.fixture(scope="module")
def identified_model(runs_directory):
    return load_model(runs_directory / "dead_time/model.pt")


@pytest.fixture(scope="module")
def controller(identified_model):
    return PredictiveController(identified_model, 0.1, (0, 1), idle=0.5)


def test_trial_delays_input_by_dead_time():
    pid = PIDController(0.1, (0, 1), kp=1e9)  # so u is 1 throughout
    run = Trial(LinearDeadTimePlant(*SECOND_ORDER_MATRICES, 0.7), 0.1, (0, 1)).run(
        pid, make_constant_reference(5.0), 50
    )
    _, expected = step_response((*SECOND_ORDER_MATRICES, [[0.0]]), T=run["t"][:43])
    np.testing.assert_allclose(run["plant"][:, 0], [*[0] * 7, *expected], atol=1e-6)


def test_dead_time_between_samples_is_exact_with_direct_feedthrough():
    """For ẋ = v − x and y = x + v, a unit step gives y = 2 − exp(θ − t) after θ."""
    plant = LinearDeadTimePlant([[-1.0]], [[1.0]], [[1.0]], 0.73)
    plant.output = lambda x, u: x + u
    pid = PIDController(0.1, (0, 1), kp=1e9)
    run = Trial(plant, 0.1, (0, 1)).run(pid, make_constant_reference(5.0), 30)
    expected = np.where(run["t"] > 0.73, 2 - np.exp(0.73 - run["t"]), 0)
    np.testing.assert_allclose(run["plant"][:, 0], expected, atol=1e-7)


def test_trial_rejects_controller_that_it_cannot_run():
    class PythonController(PIDController):
        def step(self, t, measurement, reference):
            return np.zeros(1)

    trial = Trial(Tank(), 0.1, (0, 1))
    with pytest.raises(InputError, match="controller must not override step"):
        trial.run(PythonController(0.1, (0, 1)), np.cos, 5)
    with pytest.raises(InputError, match=r"controller must have the trial's dt=0\.1, got 0\.2"):
        trial.run(PIDController(0.2, (0, 1)), np.cos, 5)
    with pytest.raises(InputError, match=r"reference must be finite, but is not at t=0\.3"):
        trial.run(PIDController(0.1, (0, 1)), lambda t: np.where(t < 0.25, 1, np.nan), 5)


def test_exact_smith_predictor_matches_delay_free_response():
    runs = []
    for dead_time in (0.0, 1.0):
        plant = LinearDeadTimePlant(*SECOND_ORDER_MATRICES, dead_time)
        pid = PIDController(0.1, (-9, 9), model=plant, kp=3.0, ki=2.0)
        runs.append(Trial(plant, 0.1, (-9, 9)).run(pid, make_constant_reference(1.0), 100)["plant"])
    np.testing.assert_allclose(runs[1][10:], runs[0][:-10], atol=1e-5)
    assert runs[1][-1] == pytest.approx(1, abs=1e-2)


def test_predictive_error_is_below_a_third_of_tuned_pid(runs_directory):
    predictive, pid = (
        json.loads((runs_directory / name / "metrics.json").read_text())
        for name in ("dead_time", "dead_time_pid")
    )
    assert 3 * predictive["rms_error"] < pid["rms_error"] < 0.1
    assert predictive["model_dead_time"] == pytest.approx([1.0], abs=0.05)
    assert (runs_directory / "dead_time/figures/tracking.png").exists()


@pytest.mark.parametrize("dead_time", [0.8, 1.2])
def test_steady_state_error_is_zero_under_load_and_dead_time_mismatch(dead_time, controller):
    load = Steps(1, [0, 20], [0.0, 0.15])
    trial = Trial(Tank(dead_time), 0.1, (0, 1), idle=0.5, load=load)
    for level in (0.5, 1.8):
        run = trial.run(controller, make_constant_reference(level), 1500)
        assert abs(run["plant"][-100:] - level).max() < 1e-6
        assert run["control"].min() >= 0 and run["control"].max() <= 1


def test_unreachable_reference_causes_no_windup(controller):
    run = Trial(Tank(), 0.1, (0, 1), 0.5).run(controller, lambda t: np.where(t < 50, 4.0, 1.0), 600)
    assert (run["control"][100:450] == 1).all()
    assert abs(run["plant"][540:] - 1).max() < 0.05


def test_covariance_does_not_wind_up_at_noisy_set_point(controller):
    trial = Trial(Tank(1.1), 0.1, (0, 1), idle=0.5, noise=0.01)
    errors = []
    for hold_time in (60, 6000):

        def compute_reference(t, hold_time=hold_time):
            return 0.8 + 0.4 * (1 - np.cos(0.3 * np.maximum(t - hold_time, 0)))

        run = trial.run(controller, compute_reference, 10 * hold_time + 400)
        errors.append(abs(run["plant"] - run["reference"])[-400:].max())
    assert errors[1] < 1.5 * errors[0]


def test_predictive_controller_tracks_through_missing_measurements(identified_model):
    """The sensor range hides the upper half of each period of the reference."""
    limited = PredictiveController(identified_model, 0.1, (0, 1), 0.5, sensor_range=(0, 1))
    trial = Trial(identified_model, 0.1, (0, 1), idle=0.5)
    run = trial.run(limited, lambda t: 1 + 0.3 * np.sin(0.3 * t), 600)
    assert abs(run["plant"] - run["reference"])[300:].max() < 0.01
    np.testing.assert_allclose(replay_run(limited, run, 0.3, 0.3), run["control"], atol=1e-9)
    assert np.mean(run["measurement"] > 1) > 0.4


@pytest.mark.parametrize(
    ("matrices", "dead_time", "options"),
    [
        (([[0.3]], [[1.0]], [[1.0]]), 0.5, {"horizon": 1.0}),  # unstable
        (([[0.0]], [[1.0]], [[1.0]]), 0.55, {"horizon": 1.0}),  # integrating
        ((*SECOND_ORDER_MATRICES[:2], [[-1.0, 2.0]]), 0.0, {"horizon": 3.0}),  # inverse response
        (([[-1.0, 0], [0, -0.5]], [[1, 0.4], [0.2, 0.5]], np.eye(2)), [0.4, 1.0], {}),
    ],
)
def test_linear_plants_converge_under_load(matrices, dead_time, options):
    plant = LinearDeadTimePlant(*matrices, dead_time)
    levels = (0.5, -0.2)[: len(matrices[2])]
    load = Steps(len(levels), [0, 20], [0.0, 0.2])
    controller = PredictiveController(plant, 0.1, (-3, 3), **options)
    run = Trial(plant, 0.1, (-3, 3), load=load).run(
        controller, make_constant_reference(*levels), 1500
    )
    assert abs(run["plant"][-100:] - levels).max() < 1e-6


def test_exported_predictive_controller_matches_python(
    runs_directory, controller, compile_export, run_command, tmp_path
):
    result = run_command(f"run={runs_directory / 'dead_time'}", "out=c", name="export")
    assert result.status == 0, result.err
    device = compile_export(tmp_path / "c", (1,))
    device.preview = controller.preview
    trial = Trial(Tank(), 0.1, (0, 1), idle=0.5, noise=0.01)
    run = trial.run(controller, lambda t: 1 + 0.5 * np.sin(t), 500)
    np.testing.assert_allclose(replay_run(device, run, 0.5, 1.0), run["control"], atol=1e-9, rtol=0)


def test_non_finite_measurement_increments_missed_count():
    controller = PredictiveController(Tank(), 0.1, (0, 1), idle=0.5)
    counts = []
    for k, measurement in enumerate([0.7, np.nan, np.inf, 0.7]):
        controller.step(k / 10, measurement, 1.0)
        counts.append(controller.missed)
    assert counts == [0, 1, 2, 0]


def test_pid_validates_limits_and_bounds_integration_across_gap():
    with pytest.raises(InputError, match="low below high"):
        PIDController(0.1, (1, 0))
    with pytest.raises(InputError, match="idle"):
        PIDController(0.1, (0, 1), idle=5.0)
    pid = PIDController(0.1, (0, 100), kp=1.0, ki=1.0)
    pid.step(0.0, 0.0, 0.0)
    assert pid.step(50.0, 0.0, 1.0) == pytest.approx(1 + 4.5 * 0.1)


def test_invalid_dead_time_settings_raise_input_error(compose_config):
    with pytest.raises(InputError, match="low below high"):
        PredictiveController(Tank(), 0.1, (1, 0))
    with pytest.raises(InputError, match="horizon is required"):
        PredictiveController(LinearDeadTimePlant([[0.0]], [[1.0]], [[1.0]], 1.0), 0.1, (0, 1))
    with pytest.raises(InputError, match="rank 1, below its 2 outputs"):
        PredictiveController(
            LinearDeadTimePlant(*SECOND_ORDER_MATRICES[:2], np.eye(2), 1.0), 0.1, (0, 1)
        )
    with pytest.raises(InputError, match=r"change.at does not apply"):
        DeadTimeExperiment(compose_config("experiment=dead_time change.at=3"))
