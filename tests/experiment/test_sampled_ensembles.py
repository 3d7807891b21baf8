"""Ensembles, `tune` and `compare` on sampled loops and dead-time loops."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter

from rnn_track.config.sweeps import SweepDesign
from rnn_track.experiment.dead_time import DeadTimeExperiment
from rnn_track.experiment.members import Members
from rnn_track.experiment.tuning import tune

INTEGRATOR = "+plant.rate=0", "sampling.dt=0.01", "controller.kp=50", "duration=4"
PID = "experiment=dead_time_pid", "trial.gains.kp=0.3", "trial.gains.ki=0.2", "figures=false"
TANK_MODEL = "+trial.model._target_=rnn_track.systems.tank.Tank"


def solve_delayed_recurrence(gain, latency_samples, sample_count):
    """x[k + 1] = x[k] − gain ((1 − f) x[k − n] + f x[k − n − 1]), for a latency of n + f."""
    whole, fraction = divmod(round(latency_samples, 9), 1)
    denominator = np.zeros(int(whole) + 3)
    denominator[:2] = 1, -1
    denominator[-2:] += gain * np.array([1 - fraction, fraction])
    return lfilter([1], denominator, np.arange(sample_count) == 0)


def test_latency_map_matches_recurrence(run_command, decay_overrides, read_column):
    """With kp·dt = 0.5, the loop is stable for 2.5 samples of latency and unstable for 3."""
    sweep = "sampling.latency={linspace:[0,0.06,13]}"
    result = run_command(*decay_overrides, *INTEGRATOR, sweep)
    assert result.status == 0, result.err
    assert result.metrics["compiles"] == 1 and result.metrics["engine"] == "native"
    states = [solve_delayed_recurrence(0.5, index / 2, 401) for index in range(13)]
    is_stable = [abs(x[300:]).max() < 1 for x in states]
    assert is_stable == [True] * 6 + [False] * 7
    assert np.isnan(read_column(result, "diverged_at")).tolist() == is_stable
    expected = [abs(x[300:]).max() for x in states[:6]]
    assert read_column(result, "max_error")[:6] == pytest.approx(expected, rel=1e-6, abs=1e-14)


def test_sweep_varies_sample_time_and_history(compose_config, decay_overrides):
    sweep = "sampling.dt={grid:[0.01,0.005]}"
    config = compose_config(*decay_overrides, *INTEGRATOR, sweep, "duration=0.1", "ensemble.size=3")
    results = list(Members(config).run(SweepDesign(config)))
    assert len({result.curves["error"][0] for result in results}) == 3
    for result in results:
        dt = result.values["sampling.dt"]
        expected = (1 - 50 * dt) ** (result.curves["t"] / dt)
        np.testing.assert_allclose(result.curves["error"] / result.curves["error"][0], expected)


def test_tuning_over_latencies_stays_below_stability_limit(compose_config, decay_overrides):
    """The range reaches gains that the sampled controller refuses."""
    config = compose_config(*decay_overrides, *INTEGRATOR, "sampling.latency={grid:[0,0.03]}")
    result = tune(config, {"controller.kp": (1, 1000)}, 1e6, rounds=2, population=6)
    limit = 2 * math.sin(math.pi / 14) / 0.01
    assert result.feasible and result.best.gains["controller.kp"] < limit
    too_high = [trial for trial in result.trials if trial.gains["controller.kp"] > 150]
    assert too_high and all(math.isinf(trial.error) for trial in too_high)


def test_dead_time_members_match_single_runs(compose_config):
    config = compose_config(*PID, "duration=20", "trial.plant.dead_time={linspace:[0.5,1.45,9]}")
    members = Members(config)
    results = sorted(members.run(SweepDesign(config)), key=lambda result: result.member_index)
    assert members.compile_count == 1
    for result in results[::4]:
        dead_time = result.values["trial.plant.dead_time"]
        experiment = DeadTimeExperiment(
            compose_config(*PID, "duration=20", f"trial.plant.dead_time={dead_time}")
        )
        controller = experiment.build_pid()
        controller.set_gains(kp=0.3, ki=0.2)
        run = experiment.run_controller(controller)
        expected = abs(run["plant"] - run["reference"])[:, 0]
        np.testing.assert_allclose(result.curves["error"], expected, atol=1e-12)


def test_tune_command_searches_gains_of_dead_time_loop(run_command):
    search = "duration=30", "rounds=2", "population=5", "effort_limit=2"
    result = run_command(*PID, *search, name="tune")
    assert result.status == 0, result.err
    for name in ("tuned", "pi"):
        assert result.metrics[name]["gains"].keys() == {"trial.gains.kp", "trial.gains.ki"}
        assert result.metrics[name]["feasible"] and result.metrics[name]["trials"] == 10


def test_compare_command_tests_fixed_controllers_under_another_dead_time(run_command):
    overrides = "experiment=dead_time", TANK_MODEL, *PID[1:], "duration=40", "seeds=1"
    refused = run_command(*overrides, name="compare", directory="refused")
    assert "methods must be among pid and predictive" in refused.err
    conditions = 'conditions=["","trial.plant.dead_time=1.3"]'
    result = run_command(*overrides, "methods=[pid,predictive]", conditions, name="compare")
    assert result.status == 0, result.err
    errors = {name: rows[0]["rms_error"] for name, rows in result.metrics["methods"].items()}
    assert 3 * errors["predictive"] < errors["pid"]
    for method, error in errors.items():
        nominal, mismatched = result.metrics["conditions"][method].values()
        assert nominal == pytest.approx(error) and mismatched > nominal
