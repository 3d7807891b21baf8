"""The default law against the identities and closed forms of docs/feedforward.md."""

import math

import numpy as np
import pytest
import torch
from numpy.polynomial import chebyshev

from rnn_track import ddeint
from rnn_track.control import (
    Actuator,
    ClosedLoop,
    Feedforward,
    Frozen,
    LeastSquares,
    Linear,
    Tracker,
)
from rnn_track.control.inputs import AdaptationSignals
from rnn_track.control.inverse_model import fit_actuator
from rnn_track.control.sampled import SampledController, SampledLoop
from rnn_track.networks import Bias, Chebyshev, Model
from rnn_track.networks import Linear as LinearFeatures
from rnn_track.systems import Sines, Steps

KP = torch.tensor(20.0, dtype=torch.float64)


class AffinePlant(torch.nn.Module):
    """ẋ = speed·(offset + slope·x) + u."""

    def __init__(self, offset=1.0, slope=-2.0, speed=1.0, start=0.0):
        super().__init__()
        self.coefficients = torch.nn.Buffer(speed * torch.tensor([offset, slope]).double())
        self.history = (start,)

    def forward(self, t, x, past, u):
        return self.coefficients[0] + self.coefficients[1] * x + u


def make_network(weights=0.0, scale=1.0):
    return Model([Bias(1), LinearFeatures(1)], weights=weights, scale=scale)


def make_reference(amplitude=1.0, frequency=1.0):
    return Sines(1, amplitude, frequency, ratios=(0.6, 1.7, 3.1), shares=0.5, phases=0.0)


def make_times(duration, count=401):
    return torch.linspace(0, duration, count, dtype=torch.float64)


def compute_final_rms(run):
    error = np.asarray(run["plant"] - run["reference"])
    return math.sqrt(np.mean(error[3 * len(error) // 4 :] ** 2))


def make_random_state(law, feature_count=4):
    """Return a state with a dense covariance, and signals that do not affect the fit."""
    generator = torch.Generator().manual_seed(0)

    def draw_normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    prior = torch.zeros(1, feature_count, dtype=torch.float64)
    state = law.initial(prior, draw_normal(1))
    for name in ("regressand", "regressor", "lagged effect", "regression weights"):
        state[name] = draw_normal(*state[name].shape)
    factor = draw_normal(feature_count + 1, feature_count + 1)
    state["covariance"] = factor @ factor.T
    state["residual power"] = state["effect power"] = draw_normal(1).abs()  # so that R = 1/2
    return state, AdaptationSignals(
        0 * draw_normal(1),
        draw_normal(feature_count),
        draw_normal(1),
        draw_normal(1),
        prior,
        draw_normal(1),
        KP,
    )


def test_lyapunov_function_decreases_by_weighted_prediction_error():
    law = LeastSquares(drift=0.0)
    state, signals = make_random_state(law)
    rates = law.rates(state, signals)
    covariance = state["covariance"]
    regressor = torch.cat([state["regressor"], torch.ones(1)])
    ideal_weights = torch.tensor([0.3, -1.0, 2.0, 0.5, 0.0], dtype=torch.float64)
    weights = state["regression weights"][0, 0]

    def compute_lyapunov_function(weights, covariance):
        return (weights - ideal_weights) @ torch.linalg.solve(covariance, weights - ideal_weights)

    tangents = rates["regression weights"][0, 0], rates["covariance"]
    _, actual = torch.autograd.functional.jvp(
        compute_lyapunov_function, (weights, covariance), tangents
    )
    target = state["regressand"][0, 0]
    noise_variance = 0.5 + 1e-6
    sample_weight = 1 / (noise_variance + regressor @ covariance @ regressor / 2)
    offset_term = torch.linalg.solve(covariance, weights - ideal_weights)[-1] ** 2
    squares = (target - ideal_weights @ regressor) ** 2 - (target - weights @ regressor) ** 2
    expected = KP * (sample_weight * squares - 0.75 * noise_variance * offset_term)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-9)


def test_prediction_error_decays_at_twice_the_bandwidth_for_an_infinite_covariance():
    law = LeastSquares(drift=0.0)
    state, signals = make_random_state(law)
    state["covariance"] = 1e12 * state["covariance"]
    state["regression weights"][..., -1] = 0
    regressor = torch.cat([state["regressor"], torch.ones(1)])
    error = state["regressand"][0, 0] - state["regression weights"][0, 0] @ regressor
    change = law.rates(state, signals)["regression weights"][0, 0] @ regressor
    assert (change / error).item() == pytest.approx(40.0, rel=1e-9)


def test_actuator_fit_is_ridge_regression():
    generator = np.random.default_rng(0)
    rate, slope, noise = generator.normal(size=(3, 200))
    slope += 0.5 * rate
    effect = 1.6 * rate + 0.9 * slope + 0.3 * noise
    signals = np.stack([rate, effect, slope])
    prior = np.sqrt(0.2 * np.sum((effect - rate) ** 2) * np.array([1, 0.15]))
    design = np.vstack([np.column_stack([rate, slope]), np.diag(prior)])
    expected = np.linalg.lstsq(design, np.append(effect, prior * [1, 0.4]))[0]
    actual = fit_actuator(torch.from_numpy(signals @ signals.T)[..., None], torch.tensor(0.2))
    np.testing.assert_allclose(torch.cat(actual), expected, rtol=1e-5)


def test_feedforward_has_the_frequency_response_of_the_inverse_actuator():
    law = LeastSquares()
    zero = torch.zeros(1, dtype=torch.float64)
    learned_state = law.initial(zero[None], zero) | {
        "inverse gain": zero + 2,
        "actuator lag": zero + 0.03,
    }

    def compute_correction(t, state):
        return law.compute_compensation(
            learned_state | dict(state), torch.sin(7 * t) + zero, zero, KP
        )

    t = make_times(2.0, 21)
    correction = ddeint(
        lambda t, state, past: compute_correction(t, state)[1],
        law.initialize_compensation(zero),
        t,
        observe=lambda t, state, past: compute_correction(t, state)[0],
    )
    response = 2 * (1 + 0.03 * 7j / (1 + 0.005 * 7j)) - 1
    expected = (response * np.exp(7j * t.numpy())).imag
    np.testing.assert_allclose(correction[5:, 0], expected[5:], atol=1e-5)


def test_ideal_weights_give_linear_error_dynamics():
    # ë + (20 + 2)ė + 100e = 0, with e(0) = 1 and ė(0) = −22.
    network = make_network([[1.0, -2.0]])
    loop = ClosedLoop(AffinePlant(start=1.0), make_reference(), network, Feedforward(), Frozen())
    t = make_times(1.0, 21)
    run = loop.simulate(t, rtol=1e-10, atol=1e-12)
    fast = -11 - math.sqrt(21)
    slow = -11 + math.sqrt(21)
    expected = (fast * torch.exp(fast * t) - slow * torch.exp(slow * t)) / (fast - slow)
    torch.testing.assert_close((run["plant"] - run["reference"])[:, 0], expected)
    assert "lyapunov" not in run


@pytest.mark.parametrize(("input_gain", "input_lag"), [(0.5, 0.04), (2.0, 0.02)])
def test_law_identifies_input_gain_and_actuator_lag(input_gain, input_lag):
    hardware = {"input_gain": input_gain, "input_lag": input_lag}
    law = LeastSquares(ridge=0.0)
    loop = ClosedLoop(
        AffinePlant(), make_reference(), make_network(), Feedforward(), law, **hardware
    )
    with torch.no_grad():
        state = {k: v[-1] for k, v in ddeint(loop, loop.history(), [0.0, 80.0]).items()}
    assert state["inverse gain"].item() == pytest.approx(1 / input_gain, rel=0.02)
    assert state["actuator lag"].item() == pytest.approx(input_lag, rel=0.15)
    loop.adopt(state)
    np.testing.assert_allclose(loop.network.weights.detach(), [[1.0, -2.0]], atol=0.05)


def test_sampled_law_learns_the_latency():
    loop = ClosedLoop(
        AffinePlant(), make_reference(), make_network(), Feedforward(), LeastSquares()
    )
    sampled = SampledLoop(loop, 0.01, latency=0.03)
    sampled.run(6000)
    assert sampled.controller_state["actuator lag"].item() == pytest.approx(0.03, abs=0.005)


@pytest.mark.parametrize(("input_lag", "is_stable"), [(0.17, True), (0.21, False)])
def test_integrator_is_stable_up_to_the_routh_bound_on_the_lag(input_lag, is_stable):
    # μs³ + s² + kp·s + ki is Hurwitz for μ < kp/ki = 0.2.
    plant = AffinePlant(0.0, 0.0, start=1.0)
    parts = make_reference(), make_network(), Feedforward(), LeastSquares()
    run = ClosedLoop(plant, *parts, input_lag=input_lag).simulate(make_times(60.0))
    assert (compute_final_rms(run) < 0.1) == is_stable


def test_result_is_invariant_under_a_change_of_units():
    def compute_scaled_error(size, speed):
        plant = AffinePlant(offset=size, speed=speed)
        controller = Feedforward(20 * speed, 100 * speed**2)
        parts = make_reference(size, speed), make_network(scale=size), controller, LeastSquares()
        run = SampledLoop(ClosedLoop(plant, *parts), 0.01 / speed, 0.02 / speed).run(1000)
        return (run["plant"] - run["reference"]) / size

    np.testing.assert_allclose(
        compute_scaled_error(1024.0, 1 / 64), compute_scaled_error(1.0, 1.0), atol=1e-8
    )


def test_confidence_factor_attenuates_inaccurate_model():
    """The weights are wrong and cannot adapt. At full confidence, they multiply PI's error."""
    wrong_weights = [[0.0, 10.0]]
    reference = Sines(1, frequency=12.0, ratios=1.0, shares=1.0, phases=0.0)

    def measure_error(controller, law):
        loop = ClosedLoop(AffinePlant(), reference, make_network(wrong_weights), controller, law)
        return compute_final_rms(SampledLoop(loop, 0.002).run(10_000))

    linear_error = measure_error(Linear(), Frozen())
    assert measure_error(Feedforward(), Frozen()) > 4 * linear_error
    assert measure_error(Feedforward(), LeastSquares(gain=1e-12)) < 1.5 * linear_error


def test_undeclared_input_limit_causes_no_windup():
    class LimitedMotor(torch.nn.Module):
        history = (0.0, 0.0)
        order = 2

        def forward(self, t, x, past, u):
            return torch.stack([x[1], u[0].clamp(-1.5, 1.5) - 2 * x[1]])

    steps = Steps(1, [0, 5, 15, 25, 35], [0, 0.5, -0.3, 0.3, 0], rise=2.0)
    network = Model(Chebyshev(2), scale="auto", order=2)
    loop = ClosedLoop(LimitedMotor(), steps, network, Feedforward(), LeastSquares())
    assert compute_final_rms(SampledLoop(loop, 0.01).run(6000)) < 1e-4


def test_a_set_point_jump_without_a_rate_is_not_differentiated():
    tracker = Tracker(make_network(), Feedforward(), LeastSquares(), Actuator((1,)))
    controller = SampledController(tracker, 0.01)
    inputs = [controller.step(k / 100, 0.0, float(k == 50))[0] for k in range(51)]
    assert inputs[-1] == pytest.approx(20 + 100 * 0.01)  # kp·e + ki·e·dt


def test_chebyshev_features_match_numpy():
    features = Chebyshev(1, lags=[0.5], present_units=3, past_units=3, width=2.0)
    x = 40.0
    delayed = -0.7
    actual = features(0.0, torch.tensor([x]).double(), lambda lag: torch.tensor([delayed]).double())
    now, past = (chebyshev.chebvander(z / math.hypot(z, 2), 3)[0] for z in (x, np.float32(delayed)))
    costs = np.array([2, 3, 4, 6, 9])
    curves = (2 / costs) ** 1.5 * np.append(now[1:], past[1:3])
    expected = [1, 0.5 * x, 0.5 * 3**-1.5 * delayed, 0.3 * x**2, *curves]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_chebyshev_products_approximate_a_coupled_function_outside_the_reference_range():
    features = Chebyshev(2, lags=[], present_units=200)
    x = 6 * torch.rand(4000, 2, generator=torch.Generator().manual_seed(0)).double() - 3
    design = features(0.0, x, None)
    target = torch.tanh(x[:, 0]) * torch.sin(x[:, 1])
    weights = torch.linalg.lstsq(design[:3000], target[:3000, None], driver="gelsd").solution
    assert ((design @ weights)[3000:, 0] - target[3000:]).std() < 0.01 * target.std()


def test_chebyshev_features_read_each_lag_exactly():
    features = Chebyshev(1, lags=[0.25, 1.5])
    now = torch.zeros(1, dtype=torch.float64)
    actual = features(0.0, now, lambda lag: -lag[:, None])  # the ramp x(t) = t
    np.testing.assert_allclose(actual[2:4], 0.5 * 3**-1.5 * np.array([-0.25, -1.5]), rtol=1e-12)
