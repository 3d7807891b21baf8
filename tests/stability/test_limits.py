"""Certified bounds against limits known in closed form or from the characteristic roots."""

from math import acos, inf, pi, sqrt

import numpy as np
import pytest
from scipy.special import lambertw

from rnn_track import stability
from rnn_track.stability import certify, certify_delay, decay_rate, disturbance_gain, linear
from rnn_track.stability.knots import Criterion
from rnn_track.stability.prover import Prover


def assert_bracket_is_tight(bracket, limit, tolerance=1e-3):
    assert limit * (1 - tolerance) < bracket.certified_delay < limit
    assert bracket.unstable_delay == pytest.approx(limit, rel=3e-5)
    assert bracket.certificate.check() > 0
    assert bracket.certificate.claim.shortest == 0


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("linear_scalar", pi / 2),
        ("linear_two", acos(-0.9) / sqrt(0.19)),
        ("four_neurons", 4.81236),
        ("static_three", 1.93662),
    ],
)
def test_constant_delay_bracket_is_tight(make_system, name, limit):
    assert_bracket_is_tight(certify_delay(make_system(name)), limit)


@pytest.mark.parametrize(
    ("system", "limit"),
    [
        (linear(distributed_matrix=-1), pi**2 / 2),
        (linear(0, [[[-1]], [[-1]]], delay=[1, 2]), 2 * pi / sqrt(27)),
        (stability.hopfield(1, None, -2), acos(-0.5) / sqrt(3)),
        (stability.cohen_grossberg(1, None, -2, amplification=(1, 2)), acos(-0.5) / sqrt(12)),
        (linear(0, -1e4), pi / 2e4),
        (linear(0, -1e-5), pi / 2e-5),
        (linear([[-2, 0], [0, -0.9]], [[-1, 0], [-1e4, -1]]), acos(-0.9) / sqrt(0.19)),
    ],
    ids=["window", "two delays", "hopfield", "amplified", "fast", "slow", "badly scaled"],
)
def test_bracket_matches_closed_form_delay_margin(system, limit):
    assert_bracket_is_tight(certify_delay(system), limit)


def test_stable_delay_window_excludes_zero_delay(make_system):
    system = make_system("linear_window")
    bracket = certify_delay(system)
    assert (bracket.certified_delay, bracket.unstable_delay) == (None, 0)
    low, high = bracket.window
    assert 0.100168 < low < 0.100168 * 1.001
    assert 1.71785 * 0.999 < high < 1.71785
    assert certify(system, 1.0) is None
    assert certify(system, 1.0, shortest=0.2).check() > 0
    later = certify_delay(system, shortest=0.5)
    assert 1.71785 * 0.999 < later.certified_delay < 1.71785 < later.unstable_delay < 1.7179


@pytest.mark.parametrize(
    ("name", "delay"), [("linear_scalar", 1.5709), ("linear_two", 6.173), ("four_neurons", 4.813)]
)
def test_no_criterion_certifies_above_delay_margin(make_system, name, delay):
    prover = Prover(make_system(name))
    for criterion in [None, Criterion(0, False, False), Criterion(4, True, True)]:
        assert prover.prove_with_criterion(stability.Claim(delay, delay), criterion) is None


def test_higher_orders_improve_on_jensen_bound(make_system):
    certified_delays = [
        certify_delay(make_system("linear_two"), order=order, functional="plain").certified_delay
        for order in range(3)
    ]
    assert certified_delays == pytest.approx([sqrt(20), 6.0593, 6.1664], rel=1e-3)


@pytest.mark.parametrize(("rate", "delay"), [(0.1, 4.55), (0.5, 4.05), (0.9, 3.7)])
def test_four_neuron_system_is_certified_under_varying_delay(make_system, rate, delay):
    assert certify(make_system("four_neurons"), delay, rate).check() > 0


def test_arbitrary_rate_bracket_contains_myshkis_limit():
    """Myshkis: ẋ = −x(t − τ(t)) is stable for every τ ≤ h exactly if h < 3/2."""
    bracket = certify_delay(linear(0, -1), rate=inf)
    assert 1.35 < bracket.certified_delay < 1.5 < bracket.unstable_delay < 1.56
    assert bracket.witness.sawtooth is not None
    assert certify(linear(0, -1), 1.52, rate=30.0) is None


def test_two_neuron_system_has_delay_independent_certificate(make_system):
    bracket = certify_delay(make_system("two_neurons"), rate=0.8, longest=50)
    assert (bracket.delay_independent, bracket.certified_delay) == (True, 50)
    assert bracket.certificate.method == "M-matrix"
    claim = stability.Claim(3 * 1.6832, rate=0.8)
    assert Prover(make_system("two_neurons")).prove_with_criterion(claim, Criterion(1, True, False))


@pytest.mark.parametrize(
    ("gain", "is_proved", "is_unstable"), [(1.7, 1, 0), (1.996, 1, 0), (2, 0, 0), (2.001, 0, 1)]
)
def test_undelayed_static_network_is_certified_below_critical_gain(
    make_system, gain, is_proved, is_unstable
):
    bracket = certify_delay(make_system("static_two", gain=gain))
    assert (bracket.certificate is not None, bracket.witness is not None) == (
        is_proved,
        is_unstable,
    )


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_lmi_certifies_rotation_system_where_m_matrix_test_fails(rate):
    rotation = np.array([[1, 1], [-1, 1]]) * sqrt((1 - rate) / 2)
    assert certify(linear(-np.eye(2), 0.99 * rotation), inf, rate).check() > 0
    assert certify(linear(-np.eye(2), 1.01 * rotation / sqrt(1 - rate)), inf, rate) is None
    if not rate:
        assert certify(linear(-np.eye(2), 0.99 * rotation), inf, functional="m_matrix") is None


@pytest.mark.parametrize("damped", [False, True])
def test_delay_independent_proof_supports_amplification_and_distributed_delay(damped):
    def make_network(gain):
        skew_weight = [[0, 3], [-3, 0]]
        distributed_weight = gain * np.eye(2)
        return stability.cohen_grossberg(
            1, skew_weight, distributed_weight=distributed_weight, least_slope=1, damped=damped
        )

    assert certify(make_network(0.98), inf).method != "M-matrix"
    assert certify(make_network(1.01), inf) is None
    assert certify(make_network(0.98), 1.0).check() > 0


def test_damped_network_gain_is_certified_at_finite_delay():
    network = stability.cohen_grossberg(2, None, 1, amplification=(1, 1), damped=True)
    assert 1 < disturbance_gain(network, 1.0).certified < 1.01  # ẋ = −2x + x(t − 1) + w at rest


@pytest.mark.parametrize(("weight", "is_proved"), [(0.999, True), (1.0, False), (-1.001, False)])
def test_m_matrix_test_is_sharp_for_one_neuron(weight, is_proved):
    network = stability.hopfield(1, -5, weight)
    assert bool(certify(network, inf, inf, functional="m_matrix")) == is_proved


def test_decay_rate_matches_rightmost_root():
    exact = -lambertw(-1).real
    constant, varying = (decay_rate(linear(0, -1), 1.0, rate, order=2) for rate in (0, 0.3))
    assert 0.998 * exact < constant.certified < exact
    assert constant.attained == pytest.approx(exact)
    assert 0.8 * exact < varying.certified < exact
    assert decay_rate(linear(0, -1), 1.6).certified is None


def test_m_matrix_decay_rate_solves_halanay_equation():
    exact = 2 - lambertw(np.exp(2)).real  # α = 2 − e^α
    bound = decay_rate(stability.hopfield(2, None, 1), 1.0, inf, functional="m_matrix")
    assert 0.999 * exact < bound.certified < exact


@pytest.mark.parametrize("speed", [1.0, 50.0])
def test_gain_matches_frequency_response_peak(speed):
    s = 1j * np.linspace(0, 3, 30001)
    exact = np.abs(1 / (s + np.exp(-s))).max() / speed
    bound = disturbance_gain(linear(0, -speed), 1 / speed)
    assert exact < bound.certified < 1.002 * exact
    assert bound.attained == pytest.approx(exact, rel=1e-4)
    assert disturbance_gain(linear(0, -speed), 1.6 / speed).certified is None


def test_gain_accounts_for_state_units_and_amplification():
    matrix = np.array([[-1, 100], [0.001, -2]])
    exact = np.linalg.norm(np.linalg.inv(matrix), 2)
    assert exact < disturbance_gain(linear(matrix)).certified < 1.002 * exact
    network = stability.cohen_grossberg(2, 1, amplification=(0.5, 3))  # slowest: ẋ = −x/2 + w
    assert 2 < disturbance_gain(network).certified < 2.01
    assert 0.499 < decay_rate(network).certified < 0.5
