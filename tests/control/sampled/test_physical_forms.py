"""Hysteresis and friction, end to end: identification, a saved model, control and exported C."""

import numpy as np
import pytest
from scipy.signal import lfilter

from rnn_track.control.sampled import PredictiveController, write_c
from rnn_track.sysid import Log, fit_rnn, load_model, predict
from rnn_track.sysid.model import Model
from rnn_track.sysid.rnn import hysteresis, mechanics
from rnn_track.sysid.rnn.linear import fit_linear_models
from rnn_track.sysid.rnn.windows import FitWindow

SAMPLE_INDICES = np.arange(1000)


class HystereticActuator:
    """Three play operators, with widths unlike the model's, and a first-order lag of 3 samples."""

    widths = np.array([0, 0.15, 0.35, 0.7])
    weights = np.array([0.5, 0.3, 0.3, 0.2])

    def __init__(self):
        self.plays = np.zeros(4)
        self.y = 0.0

    def advance_sample(self, u):
        self.plays = self.plays.clip(u - self.widths, u + self.widths)
        self.y += (1 - np.exp(-1 / 3)) * (self.weights @ self.plays - self.y)


class CoulombFrictionMass:
    """ÿ = 0.002 (u − 20 ẏ − 0.3 sign ẏ), with a smoothed sign function."""

    def __init__(self):
        self.y = self.velocity = 0.0

    def advance_sample(self, u):
        for _ in range(10):
            self.velocity += 2e-4 * (u - 20 * self.velocity - 0.3 * np.tanh(self.velocity / 1e-3))
            self.y += self.velocity / 10


def simulate_plant(plant, compute_input, samples):
    """Return the inputs and outputs under u = compute_input(k, y)."""
    rows = []
    for k in range(samples):
        rows.append((compute_input(k, plant.y), plant.y))
        plant.advance_sample(rows[-1][0])
    return np.array(rows).T


def record_log(plant, u, noise=0.0):
    y = simulate_plant(plant, lambda k, y: u[k], len(u))[1]
    return Log.from_arrays(u, y + noise * np.random.default_rng(0).normal(size=len(u)))


def apply_first_order_lag(u, time_constant):
    return lfilter([0, 1 - np.exp(-1 / time_constant)], [1, -np.exp(-1 / time_constant)], u)


def make_force_steps(seed):
    return apply_first_order_lag(
        np.repeat(np.random.default_rng(seed).uniform(-1.2, 1.2, 25), 40), 5
    )


def compute_rmse(model, log):
    return np.sqrt(np.nanmean(predict(model, log)[0].residual ** 2))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A fitted model for each plant class, saved and reloaded."""
    path = tmp_path_factory.mktemp("forms") / "model.pt"
    models_by_plant = {}
    for plant, u in (
        (HystereticActuator, np.sin(2 * np.pi * SAMPLE_INDICES / 200)),
        (CoulombFrictionMass, make_force_steps(0)),
    ):
        fit_rnn(record_log(plant(), u, 0.003), effort=0.03).save(path)
        models_by_plant[plant] = load_model(path)
    return models_by_plant


def test_model_fitted_to_major_hysteresis_loop_predicts_minor_loops(models):
    test_log = record_log(
        HystereticActuator(),
        np.sin(2 * np.pi * SAMPLE_INDICES / 150) * (0.55 + 0.4 * np.cos(SAMPLE_INDICES / 170)),
    )
    assert hysteresis.has_play_operators(models[HystereticActuator].networks[0])
    linear = fit_rnn(
        record_log(HystereticActuator(), np.sin(2 * np.pi * SAMPLE_INDICES / 200), 0.003),
        order=1,
        units=0,
    )
    assert compute_rmse(models[HystereticActuator], test_log) < min(
        0.07 * test_log.y.std(), compute_rmse(linear, test_log) / 2
    )


@pytest.mark.parametrize("force", [-0.9, 0.6, 1.1])
def test_terminal_velocity_extrapolates_beyond_logged_positions(models, force):
    y = models[CoulombFrictionMass].simulate(np.full(3000, force), [0.0])[:, 0]
    assert y[-1] - y[-2] == pytest.approx((force - 0.3 * np.sign(force)) / 20, rel=0.03)


def test_hammerstein_plant_gets_no_hysteresis_or_friction_candidate():
    u = np.random.default_rng(0).uniform(-2, 2, 100).repeat(5)
    log = Log.from_arrays(u, apply_first_order_lag(np.tanh(u), 4))
    record = Model(1.0, log.inputs, log.outputs).fit_scaling(log)[0]
    linear = fit_linear_models([FitWindow(record, 0, len(u))], [1], None)[0]
    assert not hysteresis.make_initial_fits(linear) and not mechanics.make_initial_fits(linear)


@pytest.mark.parametrize(
    ("plant", "horizon"), [(HystereticActuator, None), (CoulombFrictionMass, 40)]
)
def test_controller_tracks_true_plant_and_matches_export(
    models, plant, horizon, compile_export, tmp_path
):
    controller = PredictiveController(models[plant], 1.0, (-1, 1), horizon=horizon)
    reference = np.repeat([0.4, -0.2], 500)
    u, y = simulate_plant(
        plant(), lambda k, y: controller.step(k, y, reference[k])[0], len(SAMPLE_INDICES)
    )
    assert abs(y - reference)[np.r_[450:500, 950:1000]].max() < 0.005

    write_c(controller, tmp_path)
    device = compile_export(tmp_path, (1,))
    preview_count = len(controller.preview)
    exported_inputs = [
        device.step(k, y[k], np.full(preview_count, reference[k]))[0] for k in range(100)
    ]
    np.testing.assert_allclose(exported_inputs, u[:100], atol=1e-6)
