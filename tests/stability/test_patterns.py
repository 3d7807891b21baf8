"""Pattern storage, local stability and the energy function of Hopfield networks."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from rnn_track import InputError, ddeint, networks
from rnn_track.networks.activations import ACTIVATION_FUNCTIONS
from rnn_track.stability import energy, pattern_stability, store_patterns

PATTERNS = 2.0 * np.array([[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1], [1, 1, -1, 1, 1, -1]])


def test_stored_pattern_is_recalled_with_decreasing_energy():
    network = store_patterns(PATTERNS)
    assert [report.verdict for report in pattern_stability(network, PATTERNS)] == ["stable"] * 3
    initial_state = torch.tensor(PATTERNS[0] + [-1.5, 0.5, -1, 1, 0, 1.2])
    xs = ddeint(network, initial_state, torch.linspace(0, 25, 100, dtype=torch.float64))
    np.testing.assert_allclose(xs[-1], PATTERNS[0], atol=1e-5)
    assert energy(network, xs).diff().max() < 1e-10


def test_verdicts_match_jacobian_eigenvalues():
    network = store_patterns([[2.0]])
    weight = 2 / np.tanh(2)
    stored, origin, non_equilibrium = pattern_stability(network, [[2.0], [0.0], [1.0]])
    assert stored[:2] == ("stable", pytest.approx(weight / np.cosh(2) ** 2 - 1))
    assert origin[:2] == ("unstable", pytest.approx(weight - 1))
    assert non_equilibrium.verdict == "not an equilibrium"
    nonsmooth = store_patterns([[1.0]], activation="saturation")
    assert pattern_stability(nonsmooth, [[1.0]])[0].verdict == "undecided"


def test_stored_pattern_can_be_unstable():
    patterns = [[2.0, 0.0], [0.0, 2.0]]
    reports = pattern_stability(store_patterns(patterns), patterns)
    assert [report.verdict for report in reports] == ["unstable"] * 2


def test_weights_are_symmetric_only_if_symmetric_solution_exists():
    single_pattern = [[2.0, 0.5, -1.0]]
    two_patterns = [[2.0, 0.5, -1.0], [0.1, 3.0, 1.0]]
    assert torch.equal(
        store_patterns(single_pattern).weight, store_patterns(single_pattern).weight.T
    )
    for patterns in (single_pattern, two_patterns):
        reports = pattern_stability(store_patterns(patterns, decay=[1, 2, 3]), patterns)
        assert max(report.residual for report in reports) < 1e-12
    with pytest.raises(InputError, match="no symmetric"):
        store_patterns(two_patterns, symmetric=True)
    with pytest.raises(InputError, match="symmetric weights"):
        energy(store_patterns(two_patterns), two_patterns)
    with pytest.raises(InputError, match="span only 1"):
        store_patterns([[1.0], [2.0]])


@pytest.mark.parametrize("name", ACTIVATION_FUNCTIONS)
def test_energy_gradient_matches_closed_form(name):
    network = networks.Hopfield(
        [1, 2], [[1, -2], [-2, 0.5]], bias=[0.3, 1], activation=name, slope=[2, 0.5]
    )
    x = torch.tensor([0.4, -1.3], dtype=torch.float64, requires_grad=True)
    rate = network(0, x, None)
    (gradient,) = torch.autograd.grad(energy(network, x), x)
    slopes = network.activation.slope * ACTIVATION_FUNCTIONS[name].slope(x)
    torch.testing.assert_close(gradient, -slopes * rate)


def test_energy_matches_quadrature_of_inverse_activation():
    y = np.tanh(0.8)
    expected = -1.5 * y**2 + 2 * quad(np.arctanh, 0, y)[0]
    assert energy(networks.Hopfield(2, [[3.0]]), [0.8]).item() == pytest.approx(expected)
