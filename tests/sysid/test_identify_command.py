"""The command `python -m rnn_track.identify`."""

import numpy as np
import pytest
import torch

from rnn_track.cli import CONF
from rnn_track.sysid import (
    load_model,
)
from rnn_track.sysid.io.datasets import READ_LOG_KEYS

from .helpers import (
    make_steps,
    simulate_lag,
)


@pytest.fixture
def run_identify(run_command):
    def run_identify_command(overrides, directory="out"):
        return run_command(*overrides.split(), name="identify", directory=directory)

    return run_identify_command


@pytest.fixture
def identify_log(log_path, run_identify):
    """Run the command on the output column of `log_path`."""
    common = f"data.path={log_path} data.output=[y] data.time=t"
    return lambda overrides: run_identify(f"{common} {overrides}")


def load_prediction(result):
    assert result.status == 0, result.err
    with np.load(result.directory / "prediction.npz") as archive:
        return dict(archive)


def test_command_writes_metrics_figures_and_model(identify_log):
    result = identify_log("data.input=[U] model.order=1 model.effort=0.1")
    prediction = load_prediction(result)
    metrics = result.metrics
    assert (metrics["rows_read"], metrics["test_samples"]) == (1001, 300)
    assert metrics["test_rmse"] < 1e-4 and metrics["dead_time"] < 1e-3
    assert metrics["parameters"] == load_model(result.directory / "model.pt").parameter_count
    error = (prediction["measured"] - prediction["model"])[20:]
    assert metrics["test_rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    assert result.figures.keys() == {"fit.png", "residuals.png"}
    assert "1,001 rows, step 0.1" in result.out


@pytest.mark.parametrize("model", ["linear model.order=1", "narx model.lags=4", "rbf model.lags=4"])
def test_command_fits_each_baseline_model(identify_log, model):
    assert (
        identify_log(f"data.input=u figures=false model={model}").metrics["test_fit_percent"] > 99
    )


def test_constant_input_fails_after_data_metrics_are_written(identify_log):
    result = identify_log("data.input=[constant]")
    assert result.status == 1
    assert "cannot be identified" in result.err
    assert (result.metrics["rows_read"], result.metrics["test_rmse"]) == (1001, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("model.order=99", "model.order must"), ("data.warmup=500", "warm-up"), ("data.dt=0", "dt")],
)
def test_invalid_setting_exits_with_a_message(identify_log, overrides, message):
    result = identify_log(f"data.input=u {overrides}")
    assert result.status == 1
    assert message in result.err


@pytest.mark.parametrize("name", sorted({p.stem for p in CONF.glob("data/*.yaml")} - {"log"}))
def test_named_data_set_requires_only_root(compose_config, name):
    data = compose_config(f"data={name} data.root=directory", command="identify")["data"]
    assert "???" not in data.values() and (data["test"] or data["test_path"])
    assert all(
        set(entry) <= {*READ_LOG_KEYS, "name"}
        for entry in (data["train"] or []) + (data["test"] or [])
    )


@pytest.mark.parametrize(
    "model",
    [
        "rnn model.order=1 model.effort=0.05 model.members=1",
        "narx model.lags=2 model.units=1",
        "modular model.generations=1",
    ],
)
def test_held_out_outputs_after_warmup_do_not_leak_into_model_or_prediction(
    log_path, run_identify, model
):
    table = np.loadtxt(log_path, delimiter=",", skiprows=1)[:400]
    data = f"data.path={log_path} data.input=1 data.output=2 data.time=0 figures=false"
    np.savetxt(log_path, table, delimiter=",")
    original = run_identify(f"{data} model={model}", "original")
    table[280 + 20 :, 2] = 50 * np.cos(np.arange(100))
    np.savetxt(log_path, table, delimiter=",")
    corrupted = run_identify(f"{data} model={model}", "corrupted")
    results = original, corrupted
    np.testing.assert_array_equal(*(load_prediction(result)["model"] for result in results))
    assert original.metrics["test_rmse"] < 0.3 < 30 < corrupted.metrics["test_rmse"]
    torch.testing.assert_close(
        *(load_model(result.directory / "model.pt").state_dict() for result in results)
    )


def test_command_handles_several_files_and_markup_in_signal_names(tmp_path, run_identify):
    names = [r"$\bad{$", "_<b>&amp;", "${oops} %s {0}", "a\\b $x^$"]
    for seed, file in enumerate("abc"):
        u = np.column_stack([make_steps(200, seed), make_steps(200, seed + 9)])
        y = np.column_stack([simulate_lag(u[:, 0], 2, 4, 0), simulate_lag(u[:, 1], 1, 3, 0)])
        y[1::2, 1] = np.nan
        np.savetxt(tmp_path / f"{file}$^$", np.c_[u, y], delimiter="|", header="|".join(names))
    data = "data.path=['a$^$'] data.test_path=['b$^$','c$^$'] data.input=[0,1] data.output=[2,3]"
    search = "model=modular model.generations=2 model.blocks=[first_order]"
    result = run_identify(f"{data} data.dt=0.5 {search}")
    prediction = load_prediction(result)
    metrics = result.metrics
    assert metrics["inputs"] + metrics["outputs"] == names
    assert [record["name"] for record in metrics["test_records"]] == ["b$^$", "c$^$"]
    assert metrics["rows_read"] == 600 and metrics["dead_time"] == [0, 0]
    assert max(metrics["test_rmse"]) < 0.01
    assert prediction["scored"].sum(axis=0).tolist() == [360, 180]
    assert metrics["residual_white"] is None  # the residual is only rounding error
    assert len(result.figures) == 4


def test_command_forecasts_a_series_over_a_horizon(tmp_path, run_identify):
    np.savetxt(tmp_path / "series.txt", np.sin(np.arange(400) / 3))
    data = f"data.path={tmp_path}/series.txt data.output=0 data.dt=1 data.horizon=10"
    result = run_identify(f"{data} model=narx model.lags=2")
    assert result.status == 0, result.err
    metrics = result.metrics
    assert metrics["test_rmse"] < 0.01 and metrics["dead_time"] is None
    assert metrics["residual_independent_of_input"] is None
