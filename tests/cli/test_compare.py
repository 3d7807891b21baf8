"""Tests of `python -m rnn_track.compare` and of its table of results."""

import json
import math

import pytest
import torch

from rnn_track.report.comparison import Comparison

BASE_OVERRIDES = ["experiment=unknown_hopfield", "network=hopfield", "duration=40", "survey=20"]


def load_stored_config(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)["config"]


def test_compare_reports_errors_before_and_after_plant_change(run_command):
    methods = "pi,offline,offline_integral,online_gradient,online_composite,offline_then_online"
    gains = "controller=direct", "law=composite", "controller.kp=15", "law.gain=50"
    options = f"methods=[{methods}]", "conditions=null", "seeds=1", "seed=3"
    result = run_command(*BASE_OVERRIDES, *gains, *options, name="compare")
    assert result.status == 0
    rows = {name: row for name, (row,) in result.metrics["methods"].items()}
    assert len(rows) == 6

    configs = {}
    for name, row in rows.items():
        run_directory = result.directory / name / "seed_3"
        change = json.loads((run_directory / "metrics.json").read_text())["changes"][
            "plant changes"
        ]
        assert (change["time"], change["rms_error_after"]) == (20, row["rms_error_after"])
        assert result.load_events(f"{name}/seed_3").Scalars("error/total")
        assert row["data_seconds"] == (20 if name.startswith("offline") else 0)
        configs[name] = load_stored_config(run_directory)
        assert not configs[name].keys() & {"methods", "seeds", "conditions", "rounds", "population"}
    assert {config["controller"]["kp"] for config in configs.values()} == {15}
    assert {config["law"].get("gain") for config in configs.values()} == {None, 50}
    # φ is tanh of two sines, at t and t − 1, each with a mean square of about 0.3.
    assert configs["pi"]["controller"]["ki"] == pytest.approx(50 * 4 * 0.33, rel=0.15)

    # These features span the plant, so a frozen fit is nearly exact until the plant changes.
    assert rows["offline"]["rms_error_before"] < 1e-3 * rows["pi"]["rms_error_before"]
    assert rows["offline"]["rms_error_after"] > 100 * rows["offline"]["rms_error_before"]
    assert rows["offline_then_online"]["rms_error_after"] < rows["offline"]["rms_error_after"] / 10
    assert (result.directory / "comparison.md").read_text("utf-8") in result.out
    assert (result.directory / "figures" / "comparison.png").exists()


def test_compare_evaluates_every_method_under_conditions(run_command):
    methods = "methods=[pid,online_gradient,online_least_squares]"
    conditions = 'conditions=["sampling.dt=0.01 sampling.latency=0.02"]'
    options = "duration=10", "seeds=1", "rounds=2", "population=8"
    result = run_command(*BASE_OVERRIDES[:2], methods, conditions, *options, name="compare")
    assert result.status == 0 and "Delay margin (ms)" in result.out
    metrics = result.metrics
    configs = {
        name: load_stored_config(result.directory / name / "seed_0") for name in metrics["methods"]
    }
    controllers = [config["controller"]["_target_"].split(".")[-1] for config in configs.values()]
    assert controllers == ["Linear", "Direct", "Feedforward"]
    assert configs["pid"]["controller"]["ki"] == metrics["tuned_gains"]["pid"]["controller.ki"]
    assert metrics["conditions"].keys() == metrics["methods"].keys()
    assert all(row["delay_margin"] > 0.02 for (row,) in metrics["methods"].values())


def test_table_reports_median_and_diverged_worst_case():
    comparison = Comparison({"a": "A"}, None, "")
    for seed, error in enumerate([0.1, 0.3, math.inf]):
        finished_metrics = {"rms_error": error, "control_effort": 1.0, "solve_seconds": 2.0}
        comparison.add_run(
            "a", seed, {"status": "any"} | (finished_metrics if error < 1 else {}), None
        )
    assert "| 3.0e-01 (diverged) |" in comparison.format_table()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seeds=0", "seeds"),
        ("+effort_limit=1", "effort_limit is not a setting"),
        ("methods=[magic]", "methods"),
        ("change.at=500", "change.at"),
        ("conditions=null", "conditions"),
        ("conditions=[hardwar]", "conditions"),
        ("experiment=identify_lorenz", "controller"),
    ],
)
def test_invalid_override_is_named_in_error(run_command, override, message):
    result = run_command(override, name="compare")
    assert result.status == 1
    assert message in result.err
    assert not result.directory.exists()
