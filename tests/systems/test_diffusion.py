"""Reaction–diffusion networks against a separable solution, and against SciPy."""

import math

import numpy as np
import pytest
import torch

from rnn_track import Activations, Diffusion, Graph, Hopfield, InputError, Model, ddeint, stability

MODE_SHAPES = {"dirichlet": torch.sin, "neumann": torch.cos}


def compute_amplitude(rate):
    """Return a(2) for ȧ = −rate · a − a(t − 1) with history 1, by the method of steps."""
    factor = 1 + 1 / rate
    amplitude_at_1 = factor * math.exp(-rate) - 1 / rate
    return rate**-2 + (amplitude_at_1 - rate**-2 - factor) * math.exp(-rate)


def solve_linear_equation(points, boundary):
    """Return u(2, z) and its history, for uₜ = u_zz − u(t − 1) on (0, π)."""
    diffusion = Diffusion(points, math.pi, boundary=boundary)
    network = Graph([Hopfield(0.0, delayed_weight=[[-1.0]], activation="linear")], diffusion)
    history = MODE_SHAPES[boundary](diffusion.positions)[:, None]
    return ddeint(network, history, [0.0, 2.0], rtol=1e-10)[-1], history


@pytest.mark.parametrize("boundary", MODE_SHAPES)
def test_separable_solution_is_matched_with_second_order_in_space(boundary):
    spacings = []
    errors = []
    for points in (20, 40):
        u, history = solve_linear_equation(points, boundary)
        spacing = math.pi / (points + (boundary == "dirichlet"))
        discrete_rate = 2 * (1 - math.cos(spacing)) / spacing**2
        torch.testing.assert_close(u, compute_amplitude(discrete_rate) * history, rtol=0, atol=1e-7)
        spacings.append(spacing)
        errors.append((u - compute_amplitude(1.0) * history).abs().max().item())
    order = math.log(errors[0] / errors[1]) / math.log(spacings[0] / spacings[1])
    assert order == pytest.approx(2, abs=0.05)


def test_nonlinear_network_matches_scipy(make_reference_solver):
    weight = np.array([[2.0, -0.1], [-5.0, 3.0]])
    delayed_weight = np.array([[-1.5, -0.1], [-0.2, -2.5]])
    diffusivities = np.array([0.1, 1.0])
    history = np.linspace([-1.0, 2.0], [0.5, 0.0], 14)

    def compute_rate(t, x, delayed):
        x = x.reshape(-1, 2)
        curvature = np.diff(np.pad(x, [(1, 1), (0, 0)]), 2, axis=0) * 15**2
        reaction = np.tanh(x) @ weight.T + np.tanh(delayed.reshape(-1, 2)) @ delayed_weight.T - x
        return (diffusivities * curvature + reaction).ravel()

    reference = make_reference_solver(history.ravel(), lag=0.5)
    for end_time in (0.5, 1.0, 1.5):
        reference.advance(compute_rate, end_time, method="LSODA")
    node = Hopfield(weight=weight, delayed_weight=delayed_weight, delay=0.5)
    network = Graph([node], Diffusion(14, inner=np.diag(diffusivities)))
    t = torch.linspace(0, 1.5, 7, dtype=torch.float64)
    x = ddeint(network, torch.from_numpy(history), t, method="radau")
    np.testing.assert_allclose(x.flatten(1), reference.sample_states(t), atol=1e-6)


def test_lyapunov_function_decreases_on_a_grid(build_experiment):
    loop = build_experiment("experiment=reaction_diffusion coupling.points=3 diagnose=true start=0")
    assert loop.simulate(np.linspace(0, 2, 21))["lyapunov"].diff().max() < 0


def test_certificates_refuse_a_dirichlet_boundary():
    with pytest.raises(InputError, match="boundary=dirichlet"):
        stability.pin(Graph([Hopfield(weight=[[2.0]])], Diffusion(3)))
    with pytest.raises(InputError, match="boundary=dirichlet"):
        stability.as_system(Model(Activations(1), coupling=Diffusion(3)))
