"""Impulsive synchronization against closed forms, and against SciPy."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy.special import lambertw

from rnn_track import Bias, ClosedLoop, Frozen, Hopfield, Impulsive, InputError, Model
from rnn_track.systems.past import ConstantStatePast

GAIN = 0.6


def simulate_linear_error(interval, growth_rate, delayed_rate, impulse_count, **options):
    """Return e after each impulse, for ė = growth_rate · e + delayed_rate · e(t − interval)."""
    plant = Hopfield(
        -growth_rate, delayed_weight=[[delayed_rate]], delay=interval, activation="linear"
    )
    loop = ClosedLoop(
        plant,
        plant,
        Model(Bias(1)),
        Impulsive(GAIN, interval),
        Frozen(),
        plant_history=1.0,
        reference_history=0.0,
    )
    t = interval * torch.arange(impulse_count, dtype=torch.float64)
    return loop.simulate(t, rtol=1e-10, **options)["plant"][:, 0].numpy()


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_error_decays_geometrically_without_delay(engine):
    error = simulate_linear_error(0.25, 2.0, 0.0, 6, engine=engine)
    expected = (1 - GAIN) * ((1 - GAIN) * math.exp(2.0 * 0.25)) ** np.arange(6)
    np.testing.assert_allclose(error, expected, rtol=1e-7)


@pytest.mark.parametrize("fraction", [0.5, 0.99, 1.01])
def test_error_decays_exactly_below_the_critical_interval(fraction):
    """The multiplier m solves m = (1 − μ) exp((a + b/m)h), and is 1 at h = −ln(1 − μ)/(a + b)."""
    growth_rate = 1.0
    delayed_rate = 0.5
    interval = fraction * -math.log(1 - GAIN) / (growth_rate + delayed_rate)
    undelayed_multiplier = (1 - GAIN) * math.exp(growth_rate * interval)
    product = delayed_rate * interval
    expected = product / lambertw(product / undelayed_multiplier).real
    error = simulate_linear_error(interval, growth_rate, delayed_rate, 16)
    assert error[-1] / error[-2] == pytest.approx(expected, rel=1e-6)
    assert (error[-1] < error[-2]) == (fraction < 1)


def test_chaotic_networks_match_scipy(build_experiment, make_reference_solver):
    loop = build_experiment(
        "experiment=impulsive_synchronization start=0.9 controller.interval=0.3 lag=0.6"
    )
    weight = np.array([[2.0, -0.1], [-5.0, 3.0]])
    delayed_weight = np.array([[-1.5, -0.1], [-0.2, -2.5]])

    def compute_rate(t, x, delayed):
        synaptic_input = np.tanh(x.reshape(2, 2)) @ weight.T
        return (synaptic_input + np.tanh(delayed.reshape(2, 2)) @ delayed_weight.T).ravel() - x

    reference = make_reference_solver([-1.0, 2.0, 0.5, 0.5], lag=0.6)
    for index in range(10):
        if index >= 3:  # 3 · 0.3 rounds to below 0.9
            x, r = np.split(reference.state, 2)
            reference.state = np.concatenate([x - 0.8 * (x - r), r])
        reference.advance(compute_rate, 0.3 * (index + 1))
    t = np.append(0, np.arange(0.05, 3, 0.1))
    run = loop.simulate(t, rtol=1e-9)
    states = torch.cat([run["plant"], run["reference"]], 1)
    np.testing.assert_allclose(states, reference.sample_states(t), atol=1e-6)
    torch.testing.assert_close(run["control"], run["controller_impulse"] / 0.3)


def test_impulse_uses_the_measurement_and_only_pinned_nodes(build_experiment):
    loop = build_experiment(
        "experiment=impulsive_synchronization start=0 coupling=edges pinning.nodes=[2] "
        "noise.std=0.1"
    )
    (event,) = loop.events
    state = loop.history()
    t = torch.tensor(0.0, dtype=torch.float64)
    reset_state = event.reset(t, state, functools.partial(ConstantStatePast, state))
    measurement = loop.plant_history + loop.process.noise(t)
    expected = loop.plant_history.clone()
    expected[2] -= 0.8 * (measurement[2] - 0.5)
    torch.testing.assert_close(reset_state["plant"], expected)


@pytest.mark.parametrize(
    "override", ["input.gain=2", "input.limit=2", "input.lag=0.1", "input.delay=0.1"]
)
def test_actuator_settings_are_refused(override, build_experiment):
    with pytest.raises(InputError, match=f"controller=impulsive .* {override.split('=')[0]}"):
        build_experiment(f"experiment=impulsive_synchronization {override}")
