"""Event-triggered control against closed forms, and against SciPy's event location."""

import math

import numpy as np
import pytest
import torch

from rnn_track import (
    Activations,
    ArgumentError,
    Bias,
    ClosedLoop,
    Direct,
    Frozen,
    Gradient,
    Hopfield,
    Model,
    Sines,
    Steps,
    Trigger,
)
from rnn_track.control import Linear

KP = 4.0


def make_integrator_loop(trigger, reference=None, **options):
    """Return ẋ = u from x = 1, with the command −KP · e."""
    return ClosedLoop(
        Hopfield(0.0, [[0.0]]),
        reference or Sines(1, amplitude=0.0),
        Model(Bias(1)),
        Linear(KP, ki=0.0),
        Frozen(),
        trigger=trigger,
        **{"plant_history": 1.0} | options,
    )


def assert_updates_match(loop, update_times, errors, **options):
    """Check u and the count just before and after each update, given its time and its error."""
    t = np.add.outer(update_times, [-1e-6, 1e-6]).ravel()
    run = loop.simulate(np.append(0, t[t > 0]), rtol=1e-10, **options)
    sample_count = np.count_nonzero(t > 0)
    counts = np.repeat(np.arange(len(errors) + 1), 2)[1:-1][-sample_count:]
    np.testing.assert_equal(run["update_count"][1:].numpy(), counts)
    np.testing.assert_allclose(run["control"][1:, 0], -KP * np.append(0, errors)[counts], atol=1e-7)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_updates_follow_the_closed_form(engine):
    """e is linear between updates, so eₖ₊₁ = (eₖ − δ)/(1 + σ)."""
    errors = [1.0]
    update_times = [0.5]
    for _ in range(6):
        errors.append((errors[-1] - 0.05) / 1.2)
        update_times.append(update_times[-1] + (1 - errors[-1] / errors[-2]) / KP)
    loop = make_integrator_loop(Trigger(0.05, 0.2), start=0.5)
    assert_updates_match(loop, update_times, errors, engine=engine)


@pytest.mark.parametrize(
    "trigger_arguments",
    [(1e-30, 0.0, 0.05, 1.0), (1e30, 0.0, 0.001, 0.05), (0.1, 0.0, 0.05, 0.05)],
    ids=["min_interval excludes Zeno behaviour", "max_interval", "both"],
)
def test_interval_limits_give_periodic_updates(trigger_arguments):
    indices = np.arange(20)
    loop = make_integrator_loop(Trigger(*trigger_arguments))
    assert_updates_match(loop, 0.05 * indices, (1 - KP * 0.05) ** indices)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_a_jump_of_the_reference_triggers_an_update(engine):
    reference = Steps(1, [0.0, 0.3], [0.0, -1.0], rise=0)
    loop = make_integrator_loop(Trigger(0.25), reference, plant_history=0.0)
    update_times = [0.0, 0.3, 0.3 + 0.25 / KP]
    assert_updates_match(loop, update_times, [0.0, 1.0, 0.75], engine=engine)


def test_input_delay_shifts_the_held_input():
    """x(t) = 1 − KP (t − 0.1) from 0.1, until the update at 0.225 arrives at 0.325."""
    run = make_integrator_loop(Trigger(0.5), input_delay=0.1).simulate([0, 0.1, 0.325, 0.35])
    np.testing.assert_allclose(run["plant"][:, 0], [1, 1, 0.1, 0.05], atol=1e-7)


def test_adaptive_loop_matches_scipy_and_its_lyapunov_function_decreases(make_reference_solver):
    weight = np.array([[-1.5, -0.1], [-0.2, -2.5]])
    frequency = np.array([1.0, 1.7])

    def compute_command(t, state, delayed):
        """The state is (x, e_Δ, Ŵ)."""
        estimate = state[4:].reshape(2, 2) @ np.tanh(delayed[:2]) - state[:2]
        return frequency * np.cos(frequency * t) - estimate - KP * compute_error(t, state)

    def compute_error(t, state):
        return state[:2] - np.sin(frequency * t)

    def compute_rate(t, state, delayed):
        features = np.tanh(delayed[:2])
        deficit = held_input - compute_command(t, state, delayed)
        weight_rate = 10.0 * np.outer(compute_error(t, state) - state[2:4], features)
        plant_rate = weight @ features - state[:2] + held_input
        return np.concatenate([plant_rate, deficit - KP * state[2:4], weight_rate.ravel()])

    def compute_condition(t, state):
        return np.linalg.norm(compute_error(t, state) - held_error) - 0.1

    compute_condition.terminal = True
    reference = make_reference_solver([0.5, 0.5, *[0.0] * 6], lag=0.5)
    update_count = 0
    while reference.time < 2:
        time = reference.time
        if time == 0 or time % 0.5:
            held_error = compute_error(time, reference.state)
            delayed = reference.evaluate_state(time - 0.5)
            held_input = compute_command(time, reference.state, delayed)
            update_count += 1
        end_time = 0.5 * (math.floor(time / 0.5) + 1)
        reference.advance(compute_rate, end_time, events=compute_condition, max_step=0.02)

    loop = ClosedLoop(
        Hopfield(delayed_weight=weight, delay=0.5),
        Sines(2, ratios=[1.0], shares=[1.0], phases=[0.0]),
        Model(Activations(2, 0.5), decay=1.0),
        Direct(KP),
        Gradient(10.0),
        trigger=Trigger(0.1),
    )
    t = torch.linspace(0, 2, 41, dtype=torch.float64)
    run = loop.simulate(t, rtol=1e-10)
    expected = reference.sample_states(t)
    assert run["update_count"][-1] == update_count > 10
    np.testing.assert_allclose(run["plant"], expected[:, :2], atol=1e-6)
    np.testing.assert_allclose(run["weights"].flatten(1), expected[:, 4:], atol=1e-6)
    assert run["lyapunov"].diff().max() < 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trigger.min_interval=0.1", "trigger.min_interval needs trigger.threshold"),
        ("trigger.threshold=1 trigger.min_interval=2", "trigger.max_interval must be at least 2"),
        ("trigger.threshold=1 controller=identifier", "does not support controller=identifier"),
        ("trigger.threshold=1 controller=impulsive", "does not support controller=impulsive"),
    ],
)
def test_invalid_settings_are_refused(overrides, message, build_experiment):
    with pytest.raises(ArgumentError, match=message):
        build_experiment(overrides)
