"""`fit_linear` and `fit_rnn` on simulated plants with known parameters."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rnn_track import ddeint
from rnn_track.errors import InputError
from rnn_track.sysid import (
    Log,
    fit_linear,
    fit_narx,
    fit_rnn,
    validate,
)

from ..helpers import (
    compute_rmse,
    make_noise,
    make_steps,
    simulate_lag,
)


def test_linear_fit_recovers_order_pole_gain_and_dead_time(linear_logs):
    model = fit_linear(linear_logs[0])
    assert model.poles() == pytest.approx([-1 / 6], rel=0.01)
    assert model.dead_time == pytest.approx([3.5], abs=0.05)
    assert model.simulate(np.ones(200), [22.0])[-1] == pytest.approx(22, abs=0.02)
    assert compute_rmse(model, linear_logs[1]) < 0.022


def test_fit_rnn_returns_a_linear_model_for_a_linear_plant(linear_logs):
    assert fit_rnn(linear_logs[0], order=1, effort=0.2).summary["model"] == "linear"


def test_linear_fit_recovers_dead_time_longer_than_warmup():
    u = make_steps(1200, 2)
    train, test = Log.from_arrays(u, simulate_lag(u, -1, 30, 60) + make_noise(1200, 0.01)).split(
        0.3
    )
    model = fit_linear(train)
    assert model.dead_time == pytest.approx([60], abs=0.3)
    assert compute_rmse(model, test) < 0.012


def test_linear_fit_handles_several_inputs_records_and_missing_outputs():
    logs = []
    for seed in range(3):
        u = np.column_stack([make_steps(300, seed), make_steps(300, seed + 10)])
        y = (
            simulate_lag(u[:, 0], 1, 8, 2)
            + simulate_lag(u[:, 1], -2, 8, 9)
            + make_noise(300, 0.01, seed)
        )
        y[5::7] = y[100:130] = np.nan
        logs.append(Log.from_arrays(u, y))
    model = fit_linear(replace(logs[0], records=logs[0].records + logs[1].records), order=1)
    assert model.dead_time == pytest.approx([2, 9], abs=0.1)
    assert compute_rmse(model, logs[2]) < 0.012


def test_linear_fit_handles_a_long_oversampled_step_test():
    u = 1.0 * (np.arange(60_000) >= 5000)
    model = fit_linear(
        Log.from_arrays(u, simulate_lag(u, 3, 6000, 2000) + make_noise(60_000, 0.05)), order=1
    )
    assert model.dead_time == pytest.approx([2000], rel=0.01)
    assert model.poles() == pytest.approx([-1 / 6000], rel=0.01)


def test_spikes_are_excluded_from_the_fit(linear_logs):
    y = linear_logs[0].y
    y[[100, 300, 301]] = -127
    model = fit_linear(Log.from_arrays(linear_logs[0].u, y, dt=0.5), order=1)
    assert model.summary["spikes_ignored"] == 3
    assert compute_rmse(model, linear_logs[1]) < 0.022


def test_fit_rnn_identifies_an_even_nonlinearity():
    u = make_steps(900, 4, max_duration=8)
    train, test = Log.from_arrays(u, simulate_lag(u**2, 3, 4, 12) + make_noise(900, 0.02)).split(
        0.3
    )
    model = fit_rnn(train, order=1, units=8, effort=0.2)
    assert model.dead_time == pytest.approx([12], abs=0.2)
    assert compute_rmse(model, test) < 0.03


def test_few_input_steps_determine_every_static_gain():
    u = np.repeat(
        [[0, 0], [1, 0], [1, 0.5], [0.1, 0.5], [0.1, 0.9]], [20, 90, 100, 100, 90], axis=0
    )
    gains = np.array([[4, 0.6], [1, 2.0]])
    time_constants = [[60, 90], [100, 50]]
    y = make_noise((400, 2), 0.01)
    for i, j in np.ndindex(2, 2):
        y[:, i] += simulate_lag(
            simulate_lag(u[:, j], gains[i, j], time_constants[i][j], 0), 1, 15, 0
        )
    model = fit_linear(Log.from_arrays(u, y), order=8)
    for j, step in enumerate(np.eye(2)):
        final_outputs = [
            model.simulate(np.tile(level, (3000, 1)), y[:20])[-1] for level in (step, 0 * step)
        ]
        np.testing.assert_allclose(final_outputs[0] - final_outputs[1], gains[:, j], atol=0.2)


def test_pole_decay_is_constrained_unless_the_plant_integrates():
    u = make_steps(600, 5)
    drifting = (
        simulate_lag(u, 1, 150, 0) + 0.03 * np.sin(np.arange(600) / 200) + make_noise(600, 0.002)
    )
    assert fit_linear(Log.from_arrays(u, drifting), order=1).poles().real < -1.9 / 600
    integrating = np.cumsum(u) - u + make_noise(600, 0.1)
    assert abs(fit_linear(Log.from_arrays(u, integrating), order=1).poles()) < 0.1 / 600


def test_explicit_dead_time_is_not_fitted(linear_logs):
    assert fit_linear(linear_logs[0], order=1, dead_time=2.0).dead_time == [2.0]


def test_plant_step_response_is_in_physical_units(linear_logs):
    model = fit_linear(linear_logs[0], order=1)
    with pytest.raises(InputError, match="member"):
        model.plant(1)
    plant = model.plant()

    def simulate_step(level, x):
        u = torch.tensor([level]).double()
        with torch.no_grad():
            states = ddeint(
                lambda t, x, past: plant(t, x, past, u), x, [0, 6, 100], engine="torchdiffeq"
            )
            return states[-1], plant.output(states, u.expand(3, 1))[:, 0]

    equilibrium, _ = simulate_step(0.0, torch.zeros(plant.size).double())
    assert simulate_step(1.0, equilibrium)[1].tolist() == pytest.approx(
        [20, 22 - 2 / np.e, 22], abs=0.02
    )


def test_fit_rnn_forecasts_mackey_glass_and_recovers_its_delay():
    x = np.full(13_000, 1.2)
    for k in range(170, len(x) - 1):  # Mackey–Glass with τ = 17, by Euler steps of 0.1
        x[k + 1] = x[k] + 0.1 * (0.2 * x[k - 170] / (1 + x[k - 170] ** 10) - 0.1 * x[k])
    train, test = Log.from_arrays(None, x[3000::10]).split(0.3)
    model = fit_rnn(train, order=1, units=8, effort=0.25, warmup=30)
    assert min(abs(lag - 17) for lag in model.summary["feedback_lags"]) < 0.5
    assert np.abs(model.forecast(test.y[:30], 84) - test.y[30:114]).max() < 0.05 * np.ptp(x)
    baseline = validate(fit_narx(train, lags=20), train, test, horizon=20)
    assert baseline.metrics["test_fit_percent"][0] > 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 0}, "order"),
        ({"order": 1.5}, "order"),
        ({"units": 1000}, "units"),
        ({"effort": -1}, "effort"),
        ({"dead_time": -1}, "dead_time"),
        ({"dead_time": [1, 2]}, "dead_time"),
        ({"seed": -1}, "seed"),
        ({"effort": True}, "effort"),
        ({"dead_time": "1"}, "dead_time"),
        ({"progress": None}, "progress"),
    ],
)
def test_fit_rnn_error_names_invalid_argument(linear_logs, options, message):
    with pytest.raises(InputError, match=message):
        fit_rnn(linear_logs[0], **options)
