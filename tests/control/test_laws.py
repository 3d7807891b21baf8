"""Each law against a closed form, mostly on ẋ = θ + u with φ = 1 and r = 0."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad_vec, solve_ivp
from scipy.linalg import expm

from rnn_track import Ensemble, ddeint
from rnn_track.control import ClosedLoop, Composite, Direct, Frozen, Gradient, Identifier, Law
from rnn_track.control.inner_law import InnerLaw
from rnn_track.control.inputs import AdaptationSignals
from rnn_track.control.laws import project_rate
from rnn_track.networks import Bias, Hidden, Linear, Model
from rnn_track.systems import Sines
from rnn_track.systems.algebra import compute_inverse_quadratic_form, outer

THETA = 3.0
K = 2.0
GAMMA = 5.0


class OffsetPlant(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return THETA + u


def make_offset_loop(law, controller=None, weights=0.0, **options):
    network = Model(Bias(1), weights=weights)
    controller = controller or Direct(K)
    return ClosedLoop(OffsetPlant(), Sines(1, amplitude=0.0), network, controller, law, **options)


def solve_damped_oscillator(t, error, rate):
    """Solve ë + kė + γe = 0, which for k = 2 and γ = 5 has the roots −1 ± 2i."""
    return torch.exp(-t) * (error * torch.cos(2 * t) + (rate + error) / 2 * torch.sin(2 * t))


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_gradient_law_error_matches_damped_oscillator(engine, simulate_loop):
    t, run = simulate_loop(make_offset_loop(Gradient(GAMMA)), 3.0, engine=engine)
    torch.testing.assert_close(
        run["error"][:, 0], solve_damped_oscillator(t, 1.0, THETA - K), atol=1e-7, rtol=0
    )
    energy = run["error"][:, 0] ** 2 / 2 + (run["weights"][:, 0, 0] - THETA) ** 2 / (2 * GAMMA)
    torch.testing.assert_close(run["lyapunov"], energy)


def test_identifier_error_matches_damped_oscillator(simulate_loop):
    t, run = simulate_loop(make_offset_loop(Gradient(GAMMA), Identifier(K, Sines(1))), 3.0)
    torch.testing.assert_close(
        run["error"][:, 0], solve_damped_oscillator(t, 0.0, THETA), atol=1e-7, rtol=0
    )
    torch.testing.assert_close(run["control"], Sines(1)(t))


def test_known_weights_give_exponential_decay(simulate_loop):
    t, run = simulate_loop(make_offset_loop(Frozen(), weights=THETA), 3.0)
    torch.testing.assert_close(run["error"][:, 0], torch.exp(-K * t), atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("law", "error"),
    [
        (Gradient(GAMMA, leakage=0.5), THETA / (K + GAMMA / 0.5)),
        (Gradient(GAMMA, e_modification=2.5), (THETA - GAMMA / 2.5) / K),  # Ŵ settles at γ/ν
        (Gradient(GAMMA, radius=1.0), (THETA - 1.1) / K),  # Ŵ rests on the outer boundary
    ],
    ids=["leakage", "e_modification", "projection"],
)
def test_modified_laws_reach_analytic_steady_state(law, error, simulate_loop):
    _, run = simulate_loop(make_offset_loop(law), 30.0)
    assert run["error"][-1].item() == pytest.approx(error, abs=1e-7)
    assert "lyapunov" not in run
    if law.radius is not None:
        assert run["weights"].max() <= 1.1 + 1e-7


def test_dead_zone_offsets_error_and_stops_adaptation_below_threshold(simulate_loop):
    t, run = simulate_loop(make_offset_loop(Gradient(GAMMA, dead_zone=0.4)), 4.0)
    error = run["error"][:, 0]
    weights = run["weights"][:, 0, 0]
    outside = (error > 0.4).cummin(0).values
    expected = 0.4 + solve_damped_oscillator(t, 0.6, THETA - K)
    torch.testing.assert_close(error[outside], expected[outside], atol=1e-7, rtol=0)
    inside = (error[1:].abs() < 0.39) & (error[:-1].abs() < 0.39)
    assert outside.sum() > 50 and inside.sum() > 50
    assert weights.diff()[inside].abs().max() < 1e-7


def test_projection_does_not_increase_lyapunov_function():
    generator = torch.Generator().manual_seed(0)
    rate, weights, ideal_weights = torch.randn(
        3, 500, 2, 3, generator=generator, dtype=torch.float64
    )
    ideal_weights = 2 * ideal_weights / ideal_weights.norm(dim=(-2, -1), keepdim=True)
    change = project_rate(rate, weights, torch.tensor(2.0)) - rate
    assert ((weights - ideal_weights) * change).sum((-2, -1)).max() <= 0
    assert change.any(-1).any(-1).sum() > 50


class RampPlant(torch.nn.Module):
    history = (0.0,)

    def forward(self, t, x, past, u):
        return torch.ones_like(x)


def test_composite_covariance_equals_inverse_information_matrix():
    # x = t, so φ = (1, t), and its filtered form is known.
    law = Composite(trust=3.0, covariance=7.0, forgetting=0.0, drift=0.0, bandwidth=2.0)
    loop = ClosedLoop(RampPlant(), None, Model([Bias(1), Linear(1)]), Identifier(), law)
    t = torch.tensor([0.0, 4.0], dtype=torch.float64)
    actual = ddeint(loop, loop.history(), t, rtol=1e-11, atol=1e-12)["covariance"][-1]

    def compute_filtered_features(s):
        return np.array([1 - np.exp(-2 * s), s - (1 - np.exp(-2 * s)) / 2])

    information = (
        np.eye(2) / 7
        + 3
        * quad_vec(
            lambda s: np.outer(compute_filtered_features(s), compute_filtered_features(s)), 0, 4
        )[0]
    )
    np.testing.assert_allclose(np.linalg.inv(actual.detach()), information, rtol=1e-7)


@pytest.mark.parametrize(
    ("settings", "steady_covariance"),
    [
        ({"forgetting": 0.5, "drift": 0.0}, 0.5 / (3 + 0.5 / 7)),  # α(1 − P/p₀) = ρP
        ({"forgetting": 0.0, "drift": 0.5}, (-0.5 + (0.25 + 42) ** 0.5) / 6),  # q(p₀ − P) = ρP²
    ],
)
def test_composite_covariance_and_weight_converge(settings, steady_covariance):
    loop = make_offset_loop(Composite(GAMMA, trust=3.0, covariance=7.0, **settings))
    run = ddeint(loop, loop.history(), torch.linspace(0, 60, 61), rtol=1e-10, atol=1e-12)
    assert run["covariance"].max() <= 7.0
    assert run["covariance"][-1].item() == pytest.approx(steady_covariance, rel=1e-7)
    assert run["slow weights"][-1].item() == pytest.approx(THETA, abs=1e-4)


def test_composite_law_matches_its_equations_integrated_by_scipy(simulate_loop):
    def compute_rates(t, state):
        x, xf, gf, pf, s, p, f = state
        u = -(s + f) - K * x
        residual = s * pf - (4 * (x - xf) - gf)
        excess = max(0, s**2 / 2.0**2 - 1)
        return [
            *(THETA + u, 4 * (x - xf), 4 * (u - gf), 4 * (1 - pf)),
            (x - 3 * residual * pf - excess * s / 7) * p,
            0.2 * (p - p**2 / 7) + 0.1 * (7 - p) - 3 * (p * pf) ** 2,
            GAMMA * x - 0.5 * f,
        ]

    law = Composite(GAMMA, 0.5, 3.0, 7.0, forgetting=0.2, drift=0.1, bandwidth=4.0, radius=2.0)
    t, run = simulate_loop(make_offset_loop(law), 3.0)
    expected = solve_ivp(
        compute_rates, (0, 3), [1, 1, 0, 0, 0, 7, 0], t_eval=t, rtol=1e-11, atol=1e-12
    ).y
    np.testing.assert_allclose(run["error"][:, 0], expected[0], atol=1e-6)
    np.testing.assert_allclose(run["weights"][:, 0, 0], expected[4] + expected[6], atol=1e-6)


def test_ridge_is_proportional_to_residual_fraction():
    law = Composite(gain=0.0, trust=3.0, covariance=1.0, bandwidth=1.0, ridge=0.5)
    law.configure_for_network(Model(Bias(1)), noisy=True)
    zero = torch.zeros(1, dtype=torch.float64)
    state = law.initial(zero[None] + 7, zero) | {"power": zero + 12}
    rates = law.rates(state, AdaptationSignals(zero, zero, zero + 2, zero))  # y = 2 and ε = −2
    assert rates["slow weights"].item() == -3 * 0.5 * 4 / (4 + 12) * 7
    pretrained = law.rates(state, AdaptationSignals(zero, zero, zero + 2, zero, prior=zero + 5))
    assert pretrained["slow weights"].item() == -3 * 0.5 * 4 / (4 + 12) * (7 - 5)


def test_inverse_quadratic_form_matches_direct_solve():
    generator = torch.Generator().manual_seed(0)
    root = torch.randn(2, 21, 30, generator=generator, dtype=torch.float64)
    matrix = root @ root.mT
    columns = root[..., :3]
    expected = (columns * torch.linalg.solve(matrix, columns)).sum()
    torch.testing.assert_close(compute_inverse_quadratic_form(matrix, columns), expected)


def test_custom_law_needs_only_forward(simulate_loop):
    class LeakyGradientLaw(Law):
        def forward(self, weights, error, features):
            return 2 * outer(error, features) - weights

    _, run = simulate_loop(make_offset_loop(LeakyGradientLaw()), 1.0, step=1.0)
    matrix = np.array([[-K, -1, THETA], [2, -1, 0], [0, 0, 0]])
    assert run["error"][-1].item() == pytest.approx((expm(matrix) @ [1, 0, 1])[0], abs=1e-7)


def test_inner_law_matches_gradient_of_model_output():
    network = Model([Bias(2), Hidden(2, 5, gain=3.0)], centre=[1.0, -1.0], scale=[2.0, 0.5])
    generator = torch.Generator().manual_seed(1)
    x, error = torch.randn(2, 2, generator=generator, dtype=torch.float64)
    weights = torch.randn(2, 6, generator=generator, dtype=torch.float64)
    inner_weights = (network.adaptive_layer.weight.detach() + 0.1).requires_grad_()
    (gradient,) = torch.autograd.grad(
        error @ weights @ network.compute_features(0, x, None, inner_weights), inner_weights
    )
    rate = InnerLaw(network)(network, 0, x, None, inner_weights, weights, error)
    torch.testing.assert_close(rate, 3.0 * gradient)


def test_inner_weights_converge_and_stay_within_projection_radius(
    build_experiment, simulate_loop, compute_final_rms
):
    base = "experiment=custom plant=static network=static controller=direct law=frozen"
    _, fixed = simulate_loop(build_experiment(f"{base} network.features.static.gain=0"), 200.0, 0.1)
    _, run = simulate_loop(build_experiment(base), 200.0, 0.1)
    assert compute_final_rms(run["error"]) < compute_final_rms(fixed["error"]) / 100
    ideal_weights = torch.tensor([[1.0, -2.0, 0.0], [2.29, 0.5, 0.0]], dtype=torch.float64)
    torch.testing.assert_close(run["inner_weights"][-1], ideal_weights, atol=0.01, rtol=0)

    _, run = simulate_loop(
        build_experiment(f"{base} network.features.static.radius=0.5"), 20.0, 0.1
    )
    displacement = (run["inner_weights"] - run["inner_weights"][0]).norm(dim=(-2, -1))
    assert 0.5 < displacement.max() <= 0.55 + 1e-6


def test_weight_error_is_nan_for_member_with_another_plant():
    class AdjustablePlant(OffsetPlant):
        def __init__(self):
            super().__init__()
            self.offset = torch.nn.Buffer(torch.tensor(THETA, dtype=torch.float64))

        def forward(self, t, x, past, u):
            return self.offset + u

    loop = ClosedLoop(AdjustablePlant(), Sines(1), Model(Bias(1)), Direct(K), Frozen())
    ensemble = Ensemble(parameters={"process.plant.offset": torch.tensor([THETA, 7.0])})
    errors = loop.simulate(torch.tensor([0.0, 1.0]), ensemble=ensemble)["weight_error"][:, -1]
    np.testing.assert_allclose(errors, [THETA, np.nan])
