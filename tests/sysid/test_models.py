"""The behaviour that the recurrent, linear and NARX models share."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rnn_track.errors import InputError
from rnn_track.sysid import (
    Log,
    fit_linear,
    fit_narx,
    fit_rbf,
    fit_rnn,
    load_model,
    predict,
)

from .helpers import (
    compute_rmse,
    make_noise,
    make_steps,
    simulate_lag,
)


@pytest.fixture(scope="module")
def saturating_logs():
    """A saturation, three samples of dead time and a first-order lag, with noise of 0.02."""
    u = make_steps(1000, 1, -3, 3, max_duration=15)
    return Log.from_arrays(u, simulate_lag(np.tanh(u), 2, 5, 3) + make_noise(1000, 0.02)).split(0.3)


@pytest.fixture(scope="module")
def models(saturating_logs):
    train = saturating_logs[0]
    return {
        "rnn": fit_rnn(train, order=1, units=8, effort=0.3),
        "linear": fit_linear(train, order=1),
        "narx": fit_narx(train, lags=4),
        "rbf": fit_rbf(train, lags=4),
    }


def test_nonlinear_models_outperform_linear_on_a_saturating_plant(models, saturating_logs):
    errors = {name: compute_rmse(model, saturating_logs[1]) for name, model in models.items()}
    assert errors["rnn"] < 0.024
    assert models["rnn"].dead_time == pytest.approx([3], abs=0.1)
    assert max(errors["narx"], errors["rbf"]) < errors["linear"] / 2


def test_same_seed_gives_identical_weights(models, saturating_logs):
    refitted = fit_rnn(saturating_logs[0], order=1, units=8, effort=0.3).state_dict()
    assert all(
        torch.equal(refitted[key], value) for key, value in models["rnn"].state_dict().items()
    )


@pytest.mark.parametrize("name", ["rnn", "linear", "narx", "rbf"])
def test_prediction_reads_only_the_warmup_outputs(models, saturating_logs, name):
    test = saturating_logs[1]
    y = test.y.copy()
    y[20:] = 0
    masked = replace(test, records=[replace(test.records[0], y=y)])
    np.testing.assert_array_equal(*(predict(models[name], log)[0].y for log in (test, masked)))


@pytest.mark.parametrize("name", ["rnn", "linear", "narx", "rbf"])
def test_loaded_model_simulates_identically(models, saturating_logs, name, tmp_path):
    models[name].save(tmp_path / "model.pt")
    loaded = load_model(tmp_path / "model.pt")
    test = saturating_logs[1]
    assert isinstance(loaded, torch.nn.Module) and loaded.summary["model"] == name
    actual = loaded(torch.from_numpy(test.u), test.y[:20])
    np.testing.assert_array_equal(actual, models[name].simulate(test.u, test.y[:20]))


@pytest.mark.parametrize("fit", [fit_rnn, fit_narx])
def test_fit_rejects_constant_signals_and_short_logs(fit):
    ramp = np.arange(100.0)
    for u, y, message in (0 * ramp, ramp, "does not excite"), (ramp, 0 * ramp, "y0 is constant"):
        with pytest.raises(InputError, match=message):
            fit(Log.from_arrays(u, y))
    with pytest.raises(InputError, match="30 samples"):
        fit(Log.from_arrays(ramp[:30], ramp[:30]))
