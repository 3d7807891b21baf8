"""The experiments with resets, switches, stiffness or Caputo derivatives, through the commands."""

import numpy as np
import pytest

from rnn_track import InputError, SampledController, compute_delay_margin
from rnn_track.report.update_savings import PERIOD_TOLERANCE, find_longest_period

NO_FIGURES = "figures=false"
TRIGGERED = "experiment=event_triggered", "duration=16", "diagnose=false", NO_FIGURES


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=impulsive_synchronization start=1",
        "experiment=switched_network plant.history=2",
        "experiment=memristive_network",
        "experiment=reaction_diffusion coupling.points=13",
        "experiment=fractional_network",
    ],
    ids=lambda overrides: overrides.split()[0].removeprefix("experiment="),
)
def test_experiment_reduces_the_error(overrides, run_command, monkeypatch):
    # The 156 states of the reaction–diffusion loop then compile only with a banded Jacobian.
    monkeypatch.setattr("rnn_track.solve.native.jacobian.MAX_JACOBIAN_ENTRIES", 156**2 - 1)
    run = run_command(*overrides.split(), "duration=8", "engine=native", NO_FIGURES)
    assert run.metrics["status"] == "finished"
    assert run.metrics["rms_error"] < 0.1 * run.trajectory["error"][0]
    assert run.load_curves()["error/total"]


def test_periodic_baseline_is_the_slowest_with_the_same_error(run_command):
    run = run_command(*TRIGGERED)
    updates = run.metrics["updates"]
    counts = run.trajectory["update_count"]
    assert (updates["total"], updates["last_quarter"]) == (counts[-1], counts[-1] - counts[1200])
    assert f"{updates['saved_fraction']:.0%} saved" in run.out

    def run_periodic_loop(period, directory):
        intervals = f"trigger.min_interval={period}", f"trigger.max_interval={period}"
        return run_command(
            *TRIGGERED, *intervals, "trigger.baseline=false", directory=directory
        ).metrics

    baseline = run_periodic_loop(updates["periodic_interval"], "baseline")
    slower = run_periodic_loop(1.05 * updates["periodic_interval"], "slower")
    assert baseline["rms_error"] <= 1.05 * run.metrics["rms_error"] < slower["rms_error"]
    expected_fraction = 1 - updates["last_quarter"] / baseline["updates"]["last_quarter"]
    assert updates["saved_fraction"] == pytest.approx(expected_fraction, abs=0.02)
    assert "saved_fraction" not in baseline["updates"]


@pytest.mark.parametrize("initial", [0.001, 0.3, 100.0])
@pytest.mark.parametrize("critical_period", [0.01, 0.37, 100.0])
def test_period_search_finds_the_critical_period_within_its_bounds(critical_period, initial):
    period = find_longest_period(lambda h: h <= critical_period, initial, 0.01, 10.0)
    expected = min(critical_period, 10.0)
    assert expected / (1 + PERIOD_TOLERANCE) <= period <= expected
    assert find_longest_period(lambda h: h < 0.01, initial, 0.01, 10.0) is None


@pytest.mark.parametrize(
    ("experiment", "key", "values"),
    [
        ("impulsive_synchronization", "controller.interval", [0.1, 0.3]),
        ("event_triggered", "trigger.threshold", [0.01, 0.05]),
        ("fractional_network", "plant.fractional_order", [0.7, 0.8]),
    ],
)
def test_second_ensemble_member_equals_single_run(
    experiment, key, values, run_command, build_experiment
):
    common = f"experiment={experiment} start=0 duration=1 diagnose=false {NO_FIGURES}"
    sweep = f"{key}={{linspace:[{values[0]},{values[1]},2]}}"
    ensemble = run_command(*common.split(), sweep)
    assert ensemble.status == 0, ensemble.err
    members = np.genfromtxt(ensemble.directory / "members.csv", delimiter=",", names=True)
    run = build_experiment(f"{common} {key}={values[1]}").simulate(np.arange(101) / 100)
    errors = (run["plant"] - run["reference"])[75:].norm(dim=1)
    assert members["rms_error"][1] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-3)


FEATURES = {
    "impulsive_synchronization": "controller=impulsive",
    "event_triggered": "event-triggered control",
    "fractional_network": "a plant with a fractional_order",
}


@pytest.mark.parametrize("experiment", FEATURES)
@pytest.mark.parametrize(
    ("command", "overrides", "name"),
    [
        ("train", ["sampling.dt=0.001"], "sampled control"),
        ("export", ["dt=0.001"], "export"),
        ("compare", [], "compare"),
    ],
)
def test_unsupported_command_names_both_features(experiment, command, overrides, name, run_command):
    run = run_command(f"experiment={experiment}", *overrides, name=command)
    assert run.status == 1
    assert f"{name} does not support {FEATURES[experiment]}" in run.err


@pytest.mark.parametrize("experiment", FEATURES)
def test_sampled_controller_and_delay_margin_are_refused(experiment, build_experiment):
    loop = build_experiment(f"experiment={experiment}")
    with pytest.raises(InputError, match="sampled control does not support"):
        SampledController(loop.tracker, 0.001)
    margin = compute_delay_margin(loop)
    assert margin.value is None
    assert FEATURES[experiment] in margin.reason


def test_offline_fit_refuses_a_fractional_plant(run_command):
    run = run_command("experiment=fractional_network", "trainer=offline")
    assert "trainer=offline does not support a system with a fractional_order" in run.err
