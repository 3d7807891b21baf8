"""The `System` that `as_system` returns must have the converted module as a member."""

import math

import numpy as np
import pytest
import torch

from rnn_track import InputError, networks, stability
from rnn_track.networks.activations import ACTIVATION_FUNCTIONS
from rnn_track.systems import Coupling, Lorenz, delays

RNG = np.random.default_rng(0)
W0, W1, W2 = RNG.normal(size=(3, 2, 2))


def compute_module_response(network, shape, s, epsilon=1e-7):
    """Return the module's linear response to a history Re(v·exp(s·t)), as a matrix on v."""
    basis = epsilon * torch.eye(math.prod(shape), dtype=torch.float64).reshape(-1, *shape)

    def evaluate_rate(v):
        def read_history(lag, index=None):
            factor = torch.exp(-s * torch.as_tensor(lag, dtype=torch.float64))
            if index is None:
                return factor.reshape(*factor.shape, *[1] * v.ndim) * v
            return factor.reshape(*factor.shape, *[1] * (v.ndim - 1)) * v[index]

        return network(v.new_zeros(()), v, read_history).detach().flatten()

    return torch.stack(
        [(evaluate_rate(v) - evaluate_rate(-v)) / (2 * epsilon) for v in basis], -1
    ).numpy()


def compute_member_response(system, s):
    """Return the same for the member with the maximum slopes and amplifications, as at x = 0."""
    box_coordinates = np.ones(system.neuron_count + system.size * system.is_cohen_grossberg)
    return (
        stability.roots.LinearMember(system, box_coordinates)
        .evaluate_matrix(s * system.max_lag)
        .real
    )


@pytest.mark.parametrize(
    "network",
    [
        networks.Hopfield([1, 2], W0, [W1, W2], [0.5, 1.5], slope=[0.4, 2.0]),
        networks.Hopfield(1, W0, W1, 0.0, activation="sigmoid"),
        networks.Hopfield(1, None, W1, delays.PerConnection([[0.0, 1.0], [0.3, 1.0]])),
        networks.Hopfield(1, W0, W1, delays.Mixture([0.7, delays.Window(0.2, 1.1)], [1, 3])),
        networks.Hopfield(1, W0, W1, delays.Sum([0.2, 0.3]), activation="linear"),
        networks.CohenGrossberg(1, W0, W1, 0.8, amplification=(0.5, 3.0), cubic=1.0),
        networks.Static([1, 2], W1, 0.6, slope=[0.4, 2.0]),
    ],
)
def test_network_is_member_of_converted_system(network):
    system = stability.as_system(network)
    np.testing.assert_allclose(
        compute_member_response(system, 0.7), compute_module_response(network, (2,), 0.7), atol=1e-6
    )


@pytest.mark.parametrize("nodes", [(), (3,)])
@pytest.mark.parametrize("order", [1, 2])
def test_learned_model_is_member_of_converted_system(nodes, order):
    hidden = networks.Hidden(2, 3, delay=0.4)
    hidden.weight.data[:, -1] = 0
    features = [
        networks.Bias(2),
        networks.Activations(2, [1.0, 0.0, 0.5]),
        networks.Linear(2, 0.5),
        hidden,
    ]
    if not nodes:
        features.append(networks.Activations(2, delays.PerConnection([[0.1, 0.2], [0.3, 0.1]])))
    coupling = Coupling([[0, 1, 2.0], [1, 2, 0.5]], strength=3.0, inner=W2) if nodes else None
    model = networks.Model(features, 0.7, scale=[2.0, 0.5], coupling=coupling, order=order)
    model.weights.data = torch.tensor(RNG.normal(size=model.weights.shape))
    actual = compute_member_response(stability.as_system(model), 0.7).reshape(
        -1, 2, 2 * math.prod(nodes)
    )
    expected = compute_module_response(model, (*nodes, 2), 0.7)
    np.testing.assert_allclose(actual[:, order - 1 :].reshape(expected.shape), expected, atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATION_FUNCTIONS)
def test_activation_slopes_are_between_zero_and_one(name):
    slopes = (
        ACTIVATION_FUNCTIONS[name].value(torch.linspace(-5, 5, 1001, dtype=torch.float64)).diff()
        / 0.01
    )
    assert slopes.min() >= 0 and slopes.max() <= 1 + 1e-9


@pytest.mark.parametrize(("weight", "is_stable"), [(-7.9, True), (-8.1, False)])
def test_gamma_kernel_is_converted_to_filter_states(weight, is_stable):
    """(s + 1)³ = weight has a root on the axis at weight = −8."""
    network = networks.Hopfield(1, None, [[weight]], delays.Gamma(2.0, 2), activation="linear")
    bracket = stability.certify_delay(network)
    assert (bracket.certificate is not None, bracket.witness is None) == (is_stable, is_stable)


def test_claim_defaults_to_network_delay_and_rate():
    def make_network(delay):
        return networks.Hopfield(1, None, [[-2.0]], delay)

    claim = stability.certify(make_network(delays.Varying(0.5, 0.25, 2.0))).claim
    assert claim == stability.Claim(0.75, rate=0.5)
    assert stability.certify(make_network(delays.StateDependent(0.1, 0.6))).claim.rate == math.inf
    assert stability.certify(make_network(delays.Proportional(0.5))) is None
    learned = make_network(delays.Constant(torch.nn.Parameter(torch.tensor(1.0))))
    assert stability.certify(learned)
    learned.delays[0].lag.data.fill_(1.3)  # past the limit of 1.2092
    assert stability.certify(learned) is None


def test_varying_offset_window_is_not_certified_above_constant_margin():
    network = networks.Hopfield(0, None, [[-1.0]], delays.Window(0.5, 1.0), activation="linear")
    limit = np.pi**2 / 4.5  # ωh = 2π/3 and ω = sinc(π/6)
    assert stability.certify_delay(network).certified_delay == pytest.approx(limit, rel=1e-3)
    assert stability.certify(network, 0.5, rate=0.1, order=1)
    assert stability.certify(network, 1.01 * limit, rate=0.1, order=1) is None


def test_unsupported_networks_are_rejected():
    class HopfieldSubclass(networks.Hopfield):
        pass

    for network in (
        Lorenz(),
        HopfieldSubclass(1, W0),
        networks.Model(networks.Polynomial(2)),
        networks.Model(networks.Hidden(2, delay=[0.0, 1.0])),
        networks.Static(1, W0, delays.Window()),
    ):
        with pytest.raises(InputError, match="certif"):
            stability.certify(network)
