"""Tuning over an ensemble under an effort limit, on a plant with a closed-form solution."""

import math

import pytest

from rnn_track import InputError
from rnn_track.experiment.tuning import tune

GAINS = {"controller.kp": (0.1, 100)}


def test_best_gain_reaches_effort_limit(compose_config, decay_overrides):
    """The error falls with kp, and the peak of u = −kp·x is kp·x(0)."""
    result = tune(
        compose_config(*decay_overrides, "+plant.history=[2]"), GAINS, 10, rounds=10, population=6
    )
    kp = result.best.gains["controller.kp"]
    assert 4.8 < kp <= 5 and result.feasible and not result.at_edge
    assert result.best.effort == pytest.approx(2 * kp) and len(result.trials) == 60
    assert result.test.effort != pytest.approx(2 * kp, rel=1e-3)  # from a held-out history


def test_effort_limit_applies_to_every_member(compose_config, decay_overrides):
    config = compose_config(*decay_overrides, "+plant.history=[1]")
    config["plant"]["history"] = [{"grid": [1, 4]}]
    result = tune(config, GAINS, 10, rounds=6, population=6)
    assert 2.2 < result.best.gains["controller.kp"] <= 2.5


def test_effort_includes_peak_between_samples(compose_config, decay_overrides):
    """ẍ + kp·ẋ + ki·x = 0 is lightly damped, so u = ẋ peaks near √ki. It decays by t = 0.01."""
    config = compose_config(
        *decay_overrides, "+plant.rate=0", "controller.kp=2000", "controller.ki=1e9", "duration=0.1"
    )
    result = tune(config, {"controller.ki": (1e9, 1.0001e9)}, 1, rounds=1, population=5)
    assert result.best.effort == pytest.approx(1e9**0.5, rel=0.06)


def test_unreachable_effort_limit_is_infeasible(compose_config, decay_overrides):
    result = tune(
        compose_config(*decay_overrides),
        {"controller": {"kp": [1, 100]}},
        0.5,
        rounds=2,
        population=5,
    )
    assert not result.feasible and result.at_edge == ["controller.kp"]


def test_diverged_trials_rank_last(compose_config, decay_overrides):
    result = tune(
        compose_config(*decay_overrides, "+plant.rate=-30"), GAINS, 60, rounds=3, population=6
    )
    assert any(math.isinf(trial.error) for trial in result.trials)
    assert 30 < result.best.gains["controller.kp"] <= 60


def test_pi_search_uses_same_limit_and_budget(run_command, decay_overrides, read_table):
    overrides = "gains.law=null", "controller.kp=3", "rounds=2", "population=5", "figures=true"
    result = run_command(*decay_overrides, *overrides, "ensemble.size=1", name="tune")
    metrics = result.metrics
    assert metrics["effort_limit"] == pytest.approx(3)
    assert (
        metrics["tuned"]["trials"]
        == metrics["pi"]["trials"]
        == 10
        == len(read_table(result.directory)) / 2
    )
    assert set(metrics["pi"]["gains"]) == {"controller.kp", "controller.ki"}
    assert f"controller.ki={metrics['pi']['gains']['controller.ki']:.6g}" in result.out
    assert (result.directory / "figures/tuning.png").exists()


@pytest.mark.parametrize(
    ("gains", "message"),
    [
        ({"controller.kq": (1, 2)}, "controller.kq is not a setting"),
        ({"controller.kp": (2, 1)}, r"must be \[low, high\]"),
        ({"controller.kp": (0, 1)}, "must be above 0"),
        ({"controller.filter_time": (1, 2)}, "has no effect"),
        ({}, "at least one setting"),
    ],
)
def test_invalid_gain_range_is_named_in_error(compose_config, decay_overrides, gains, message):
    with pytest.raises(InputError, match=message):
        tune(compose_config(*decay_overrides), gains, 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+ronuds=2", "Did you mean rounds"),
        ("+methods=[pi]", "methods is not a setting"),
        ("rounds={grid:[1,2]}", "rounds must be an integer"),
        ("search_orders=true", "search_orders needs conditions"),
    ],
)
def test_command_rejects_invalid_setting(run_command, override, message):
    result = run_command(override, name="tune")
    assert result.status == 1
    assert message in result.err
    assert not result.directory.exists()
