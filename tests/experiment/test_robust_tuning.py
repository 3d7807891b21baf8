"""Tuning under conditions, on ẋ = 1 + g u, whose errors and stability limits have closed forms."""

import math

import numpy as np
import pytest
import torch

from rnn_track import InputError
from rnn_track.experiment import shared_loop
from rnn_track.experiment.baselines import tune_baseline
from rnn_track.experiment.conditions import parse_conditions
from rnn_track.experiment.evolution import DifferentialEvolution
from rnn_track.experiment.robust_tuning import evaluate_conditions, tune_under_conditions

DT = 0.01
KP_RANGE = {"controller.kp": (0.1, 1000)}
CONDITIONS = {"latency": "sampling.latency=0.03", "low_gain": {"input": {"gain": 0.5}}}


class BiasedIntegrator(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return 1 + u


@pytest.fixture
def proportional_overrides():
    """Overrides for u = −kp·x, whose static error is 1/(g·kp)."""
    return [
        *("experiment=custom", f"plant._target_='{__file__}:BiasedIntegrator'", "amplitude=0"),
        *("network=linear", "network.scale=1", "controller=linear", "controller.ki=0"),
        *("controller.kp=10", "duration=20", f"sampling.dt={DT}", "figures=false"),
    ]


@pytest.fixture
def compilations(monkeypatch):
    """A list that records each sampled loop that is compiled."""
    loops = []
    compile_loop = shared_loop.SampledLoop

    def record_compilation(loop, **options):
        loops.append(loop)
        return compile_loop(loop, **options)

    monkeypatch.setattr(shared_loop, "SampledLoop", record_compilation)
    return loops


def test_best_gain_approaches_stability_limit(compose_config, proportional_overrides, compilations):
    """x⁺ = x − kp·dt·x(k − n) is stable for kp·dt < 2 sin(π/(4n + 2))."""
    result = tune_under_conditions(
        compose_config(*proportional_overrides), KP_RANGE, CONDITIONS, rounds=10, population=6
    )
    kp = result.gains["controller.kp"]
    limit = 2 * math.sin(math.pi / 14) / DT
    assert 0.9 * limit < kp < limit
    assert result.feasible and not result.failures and len(result.trials) == 60
    assert result.errors == pytest.approx({"latency": 1 / kp, "low_gain": 2 / kp}, rel=0.05)
    assert result.error == pytest.approx(math.sqrt(2) / kp, rel=0.02)
    assert len(compilations) == 1


def test_shared_loop_resets_hardware_between_cases(
    compose_config, proportional_overrides, compilations
):
    """The sine's error is that of the continuous loop, with the hold as a delay of dt/2."""
    config = compose_config(*proportional_overrides, "amplitude=50", "reference.shares=[1,0]")
    config["duration"] = 8 * math.pi  # the last quarter is one period
    conditions = ["input.lag=0.04", "input.gain=2", "noise.std=2", "sampling.latency=0.02", ""]
    errors = list(evaluate_conditions(config, conditions).errors.values())

    def compute_expected_error(gain=1.0, lag=0.0, latency=0.0):
        actuator = gain * np.exp(-1j * (latency + DT / 2)) / (1 + 1j * lag)
        amplitude = 50 * abs(1j * (actuator - 1) / (1j + 10 * actuator))
        return math.hypot(1 / (10 * gain), amplitude / math.sqrt(2))

    expected = [compute_expected_error(lag=0.04), compute_expected_error(gain=2.0)]
    expected += [compute_expected_error(latency=0.02), compute_expected_error()]
    assert errors.pop(2) > 1.2 * expected[-1]
    assert errors == pytest.approx(expected, rel=3e-3)
    assert len(compilations) == 1


def test_continuous_conditions_respect_the_effort_limit(compose_config, proportional_overrides):
    """The peak of u = −kp·x is kp·x(0)."""
    config = compose_config(*proportional_overrides, "sampling.dt=null", "duration=8")
    result = tune_under_conditions(
        config,
        {"controller.kp": (1, 20)},
        ["input.gain=2"],
        effort_limit=5,
        rounds=6,
        population=5,
    )
    kp = result.gains["controller.kp"]
    assert 4.5 < kp <= 5 and result.effort == pytest.approx(kp)
    assert result.error == pytest.approx(1 / (2 * kp), rel=1e-4)


def test_baseline_averages_errors_over_references(compose_config):
    config = compose_config("experiment=custom", "duration=10", f"sampling.dt={DT}")
    references = [config["reference"] | {"amplitude": amplitude} for amplitude in (1.0, 4.0)]
    options = {"plant": BiasedIntegrator(), "references": references}
    result = tune_baseline("pid", config, ["input.gain=2"], rounds=2, population=8, **options)
    small, large = (case.rms_error for case in result.results["input.gain=2"])
    assert large == pytest.approx(4 * small, rel=0.05)  # the loop is linear, and rejects the bias
    assert result.error == pytest.approx(math.sqrt(small * large))
    assert result.config["controller"]["kd"] == result.gains["controller.kd"]


def test_command_reports_infeasible_condition(run_command, proportional_overrides):
    overrides = (
        "controller=l1",
        "gains.controller.kp=[50,100]",
        "gains.controller.input_gain=null",
        "pi_gains=null",
    )
    proportional_overrides.remove("controller.ki=0")
    proportional_overrides.remove("controller=linear")
    conditions = "conditions={ideal:{},slow:{sampling:{latency:0.2}}}"
    result = run_command(
        *proportional_overrides, *overrides, conditions, "rounds=1", "population=5", name="tune"
    )
    tuned = result.metrics["tuned"]
    assert not tuned["feasible"] and list(tuned["failures"]) == ["slow"]
    assert "controller.bandwidth" in tuned["gains"] and "law.gain" not in tuned["gains"]
    assert "No trial passed every condition" in result.out


def test_evolution_finds_optimum_on_constraint_boundary():
    """The point of the half-plane x + y ≤ 1 that is nearest to (0.9, 0.7) is (0.6, 0.4)."""

    def compute_rank(point, parent):
        return float(point.sum() > 1), float(np.hypot(*(point - [0.9, 0.7])))

    search = DifferentialEvolution(compute_rank, np.zeros(2), population=16, seed=0)
    for _ in range(30):
        search.run_generation()
    assert search.best_rank == pytest.approx((0, 0.3 * math.sqrt(2)), abs=1e-3)


def test_conditions_accept_sets_strings_and_mappings():
    parsed = parse_conditions(["hardware", "sensor.delay=0.02 input.gain=2", {"input": {"lag": 1}}])
    assert list(parsed)[:6] == ["ideal", "latency", "lag", "low_gain", "high_gain", "mixed"]
    assert list(parsed.values())[6:] == [{"sensor.delay": 0.02, "input.gain": 2}, {"input.lag": 1}]


@pytest.mark.parametrize(
    ("gains", "conditions", "message"),
    [
        (KP_RANGE, "hardwar", "conditions.0 must be overrides"),
        (KP_RANGE, [], "conditions must be"),
        (KP_RANGE, ["input.gian=2"], "Did you mean input.gain"),
        (KP_RANGE, ["inptu.gain=2"], "Did you mean input"),
        (KP_RANGE, ["input.lag=-1"], "input.lag must be"),
        (KP_RANGE, ["amplitude=2"], "reference.amplitude"),
        (KP_RANGE, ["controller.kp=2"], "controller.kp is set by conditions"),
        (KP_RANGE, ["sampling.dt=null sampling.latency=0.1"], "needs sampling.dt"),
        ({"input.gain": (1, 2)}, [{}], "input.gain has no effect on the controller"),
    ],
)
def test_invalid_gain_or_condition_is_named_in_error(
    compose_config, proportional_overrides, gains, conditions, message
):
    with pytest.raises(InputError, match=message):
        tune_under_conditions(
            compose_config(*proportional_overrides), gains, conditions, rounds=1, population=5
        )
