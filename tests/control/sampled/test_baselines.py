"""ADRC and L1 against their transfer functions, against pyadrc, and as exported C."""

import math
from itertools import pairwise

import numpy as np
import pyadrc
import pytest
import torch

from rnn_track.control import ADRC, L1, Actuator, ClosedLoop, Frozen, Tracker
from rnn_track.control.sampled import SampledController, write_c
from rnn_track.errors import InputError
from rnn_track.networks import Bias, Model
from rnn_track.systems import Sines

DT = 0.01
KP = 8.0
BANDWIDTH = 12.0
FREQUENCY = 3.0
SURFACE = 5.0


class DisturbedIntegrator(torch.nn.Module):
    """The highest derivative of the state equals sin(FREQUENCY t) + u."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        self.history = (0.5,) * order

    def forward(self, t, x, past, u):
        return torch.cat([x[..., 1:], torch.sin(FREQUENCY * t) + u], -1)


def make_sampled_controller(controller, order=1, limit=None):
    network = Model(Bias(order), order=order)
    tracker = Tracker(network, controller, Frozen(), Actuator((1,), limit=limit), surface=SURFACE)
    return SampledController(tracker, DT)


def simulate_integrator(controller, disturbance_integral, times, initial=0.0):
    """Regulate ẋ = d(t) + u, solved exactly, to 0. Return the states and the inputs."""
    states = [initial]
    inputs = []
    for start, end in pairwise(times):
        inputs.append(controller.step(start, states[-1], 0.0, 0.0).item())
        change = disturbance_integral(end) - disturbance_integral(start)
        states.append(states[-1] + change + (end - start) * inputs[-1])
    return np.array(states), np.array(inputs)


def compute_reduced_order_adrc_response(s, state_count):
    return (s / (s + BANDWIDTH)) ** state_count / (s + KP)


def compute_full_order_adrc_response(s, state_count):
    output_error = s**state_count / (s + BANDWIDTH) ** (state_count + 1)
    return output_error * (1 + (state_count + 1) * BANDWIDTH / (s + KP))


def compute_l1_response(s, state_count):
    adaptation_gain = 2.0 / math.expm1(2.0 * 0.02)
    low_pass = 1 - (s / (s + BANDWIDTH)) ** state_count
    return (1 - low_pass * adaptation_gain / (s + 2.0 + adaptation_gain)) / (s + KP)


@pytest.mark.parametrize(
    ("controller", "response", "state_count", "order"),
    [
        (ADRC(KP, BANDWIDTH, 1.0, 3), compute_reduced_order_adrc_response, 3, 1),
        (ADRC(KP, BANDWIDTH, 1.0, 2, reduced_order=False), compute_full_order_adrc_response, 2, 2),
        (L1(KP, BANDWIDTH, 1.0, 2, 2.0, 0.02), compute_l1_response, 2, 1),
    ],
)
def test_continuous_error_matches_the_transfer_function(controller, response, state_count, order):
    network = Model(Bias(order), order=order)
    plant = DisturbedIntegrator(order)
    loop = ClosedLoop(plant, Sines(1), network, controller, Frozen(), surface=SURFACE)
    times = torch.linspace(0, 8, 81, dtype=torch.float64)
    run = loop.simulate(times, rtol=1e-10, atol=1e-10)
    s = 1j * FREQUENCY
    gain = response(s, state_count) / (s + SURFACE) ** (order - 1)
    expected = (gain * np.exp(s * times.numpy())).imag
    error = (run["plant"] - run["reference"])[:, 0]
    np.testing.assert_allclose(error[50:], expected[50:], atol=1e-5 * abs(gain))


@pytest.mark.parametrize("order", [1, 2])
def test_adrc_matches_pyadrc_under_saturation(order):
    """A second-order plant is compared through its velocity loop, whose reference is −Λ(q − r)."""
    input_gain = 1.5
    limit = 3.0
    adrc = ADRC(KP, BANDWIDTH, input_gain, extended_states=1, reduced_order=False)
    controller = make_sampled_controller(adrc, order, limit)
    peer = pyadrc.StateSpace(1, DT, input_gain, KP, BANDWIDTH / KP, m_lim=(-limit, limit))
    position = velocity = expected = 0.0
    inputs = []
    for index in range(400):
        target = 1.0 if index < 200 else -0.5
        if order == 1:
            expected = peer(velocity, expected, target)
            actual = controller.step(index * DT, velocity, target, 0.0)
        else:
            # pyadrc has no feedforward argument, so the term −Λq̇ enters through its reference.
            velocity_target = -SURFACE * (position - target + velocity / KP)
            expected = peer(velocity, expected, velocity_target)
            actual = controller.step(index * DT, [position, velocity], [target, 0.0], 0.0)
        inputs.append((actual.item(), expected))
        position += DT * velocity
        velocity += DT * (1 - math.sin(velocity) + 2 * expected)
    actual, expected = np.array(inputs).T
    assert 0 < (abs(expected) == limit).sum() < 200
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("controller", "degree"),
    [
        (ADRC(KP, BANDWIDTH, 1.0, 3), 2),
        (ADRC(KP, BANDWIDTH, 1.0, 2, reduced_order=False), 1),
        (ADRC(KP, 1e6, 1.0, 2), 1),  # a deadbeat observer: an Euler step would diverge
        (L1(KP, BANDWIDTH, 1.0, 2, predictor_gain=1e-9), 1),
    ],
)
def test_sampled_loop_rejects_a_polynomial_disturbance(controller, degree):
    sampled = make_sampled_controller(controller)
    times = DT * np.arange(500)
    states, _ = simulate_integrator(sampled, lambda t: t ** (degree + 1), times)
    assert abs(states[-1]) < 1e-9
    sampled.reset()
    states, _ = simulate_integrator(sampled, lambda t: t ** (degree + 2), times)
    assert abs(states[-1]) > 1e-6


def test_l1_has_the_static_error_of_piecewise_constant_adaptation():
    controller = make_sampled_controller(L1(KP, BANDWIDTH, predictor_gain=10.0))
    states, _ = simulate_integrator(controller, lambda t: 2 * t, DT * np.arange(500))
    assert states[-1] == pytest.approx(2 * (1 - math.exp(-10.0 * DT)) / KP)


@pytest.mark.parametrize("baseline", [ADRC, L1])
def test_saturation_jitter_and_a_gap_do_not_bias_the_observer(baseline):
    """With no disturbance f̂ stays 0, so the input is exactly the saturated proportional term."""
    intervals = DT * np.random.default_rng(0).uniform(0.5, 1.5, 500)
    intervals[100] = 0.5
    controller = make_sampled_controller(baseline(KP, BANDWIDTH), limit=1.0)
    states, inputs = simulate_integrator(controller, lambda t: 0.0, intervals.cumsum(), 3.0)
    np.testing.assert_allclose(inputs, np.clip(-KP * states[:-1], -1, 1), atol=1e-10)


@pytest.mark.parametrize(
    ("baseline", "real", "tolerance"), [(ADRC, "float", 1e-4), (L1, "double", 1e-11)]
)
def test_exported_c_controller_matches_python(baseline, real, tolerance, compile_export, tmp_path):
    controller = make_sampled_controller(baseline(), limit=4.0)
    write_c(controller, tmp_path, real)
    expected, actual = (
        simulate_integrator(implementation, math.sin, DT * np.arange(300), 1.0)[1]
        for implementation in (controller, compile_export(tmp_path, (1,), real))
    )
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_reset_rereads_changed_gains():
    adrc = ADRC(KP, BANDWIDTH, extended_states=1)
    controller = make_sampled_controller(adrc)
    adrc.bandwidth.fill_(30.0)
    adrc.input_gain.fill_(2.0)
    controller.reset()
    controller.step(0.0, 0.0, 0.0, 0.0)
    disturbance = (1 - math.exp(-30.0 * DT)) * 0.1 / DT
    assert controller.step(DT, 0.1, 0.0, 0.0) == pytest.approx(-(KP * 0.1 + disturbance) / 2)


@pytest.mark.parametrize("name", ["linear", "adrc", "l1"])
def test_config_selects_frozen_law_for_baselines(name, build_experiment):
    loop = build_experiment(f"experiment=unknown_lorenz network=linear controller={name}")
    assert isinstance(loop.law, Frozen)


def test_tracker_rejects_adaptive_law_with_adrc(build_experiment):
    loop = build_experiment(
        "experiment=unknown_lorenz network=linear controller=direct law=gradient"
    )
    with pytest.raises(InputError, match=r"controller=adrc .* law=frozen"):
        Tracker(loop.network, ADRC(), loop.law, loop.actuator)
