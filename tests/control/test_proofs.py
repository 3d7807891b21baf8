"""The claims of the proofs: a non-increasing V, no windup, and inverse optimality."""

import numpy as np
import pytest
import torch
from scipy.integrate import simpson

from rnn_track.control import ClosedLoop, Frozen, Lyapunov
from rnn_track.errors import InputError
from rnn_track.networks import Activations, Hopfield, Model
from rnn_track.systems import Sines

HOPFIELD = "experiment=unknown_hopfield network=hopfield controller=direct law=composite_high_gain"
LYAPUNOV = f"{HOPFIELD} controller=lyapunov law=gradient"
EDGE_LAGS = [[0, 0.3, 0.5, 0.7], [0.2, 0, 1, 0.4], [0.6, 1, 0, 0.8], [0.9, 0.35, 0.45, 0]]
EDGE_DELAY = (
    f"{{_target_:rnn_track.systems.delays.PerConnection,lags:{str(EDGE_LAGS).replace(' ', '')}}}"
)


@pytest.mark.parametrize(
    "overrides",
    [
        f"{HOPFIELD} controller.ki=30 controller.kd=0.5",
        f"{HOPFIELD} law.forgetting=0.3 law.drift=0 delay=state_dependent",
        f"{HOPFIELD} law=projection law.radius=8 delay=varying delay.frequency=6",
        f"{HOPFIELD} controller=identifier",
        f"{HOPFIELD} controller=pid input.limit=3",
        f"{HOPFIELD} plant=cohen_grossberg network=cohen_grossberg law=gradient",
        f"{LYAPUNOV} delay=per_connection delay.lags=[[1,0.3],[0.7,1.2]]",
        *(f"{LYAPUNOV} delay={kind}" for kind in ("sum", "proportional", "gamma", "mixture")),
        f"{LYAPUNOV} coupling=edges coupling.directed=true",
        f"{LYAPUNOV} coupling=edges coupling.delay={EDGE_DELAY} coupling.delay_own=true",
        "experiment=custom plant=duffing plant.amplitude=0 network=polynomial controller=pid "
        "law=composite network.features.polynomial.degree=3 reference=van_der_pol survey=20",
    ],
)
def test_lyapunov_function_is_non_increasing(overrides, build_experiment, simulate_loop):
    _, run = simulate_loop(build_experiment(overrides), 5.0, tolerance=1e-10)
    value = run["lyapunov"]
    assert value.diff().max() < 1e-8 * value[0]
    assert value[-1] < 0.999 * value[0]


@pytest.mark.parametrize(("overrides", "duration"), [(LYAPUNOV, 0.2), (HOPFIELD, 0.01)])
def test_lyapunov_function_increases_with_negated_law(
    overrides, duration, build_experiment, simulate_loop
):
    loop = build_experiment(overrides)
    assert simulate_loop(loop, duration, step=0.001)[1]["lyapunov"].diff().max() < 0
    rates = loop.law.rates
    loop.law.rates = lambda state, signals: {
        name: -rate if "weights" in name else rate for name, rate in rates(state, signals).items()
    }
    _, run = simulate_loop(loop, duration, step=0.001)
    assert run["lyapunov"].diff().max() > 1e-6


@pytest.mark.parametrize(
    ("delay", "expected"),
    [
        ("constant", lambda t, integrate_squared_error: integrate_squared_error(t, 1.0) / 2),
        (
            "varying",
            lambda t, integrate_squared_error: (
                integrate_squared_error(t, 1 + np.sin(t) / 2) / (2 * (1 - 0.5))
            ),
        ),
        (
            "proportional",
            lambda t, integrate_squared_error: integrate_squared_error(t, t / 2) / (2 * (1 - 0.5)),
        ),
    ],
)
def test_recorded_lyapunov_function_matches_quadrature(
    delay, expected, build_experiment, simulate_loop
):
    t, run = simulate_loop(build_experiment(f"{LYAPUNOV} delay={delay}"), 3.0, step=0.0005)
    squares = run["error"].square().sum(-1).numpy()

    def integrate_squared_error(end, length):  # the error is constant before t = 0
        s = np.linspace(end - length, end, 20001)
        return simpson(np.interp(s, t, squares), x=s)

    ideal_weights = torch.tensor([[2, -0.1, -1.5, -0.1], [-5, 3, -0.2, -2.5]], dtype=torch.float64)
    for i in (0, 700, 5000):
        value = squares[i] / 2 + (run["weights"][i] - ideal_weights).square().sum().item() / 200
        assert run["lyapunov"][i].item() == pytest.approx(
            value + expected(t[i].item(), integrate_squared_error), 1e-5
        )


@pytest.mark.parametrize("controller", ["direct", "lyapunov", "pid"])
def test_ideal_weights_stay_constant_under_saturation(controller, build_experiment, simulate_loop):
    ideal_weights = [[2, -0.1, -1.5, -0.1], [-5, 3, -0.2, -2.5]]
    loop = build_experiment(
        f"{HOPFIELD} controller={controller} law=gradient input.limit=1 "
        f"plant.history={np.sin(1) / 2} "  # on the reference, so only saturation causes error
        f"network.weights={str(ideal_weights).replace(' ', '')}"
    )
    _, run = simulate_loop(loop, 6.0)
    assert run["control"].abs().max() == 1 and run["error"].abs().max() > 0.5
    assert run["weight_error"].max() < 1e-7


def test_integrator_does_not_wind_up(build_experiment, simulate_loop):
    # Full input takes 2 s to make this step. A wound-up integrator would overshoot by most of it.
    class Integrator(torch.nn.Module):
        history = (0.0,)

        def forward(self, t, x, past, u):
            return u

    loop = build_experiment(
        "experiment=custom controller=linear law=frozen network=linear input.limit=1 "
        "reference=steps reference.times=[0,1] reference.values=[0,2] reference.rise=0.1",
        Integrator(),
    )
    _, run = simulate_loop(loop, 6.0)
    assert run["plant"].max().item() == pytest.approx(2.0, abs=1e-6)


def compute_cost_and_bound(simulate_loop, factor):
    """Return ∫ (l + R|v|²) dt under v = −factor · κe, and 2βV(0), with known weights."""
    beta = 2.0
    decay = 1.0
    weight = torch.tensor([[0.5, -1.0], [1.0, 0.5]], dtype=torch.float64)
    kappa = beta / 2 * (1 + weight.square().sum().item())
    controller = Lyapunov(beta)
    network = Model(Activations(2, delay=1.0), decay=decay, weights=weight)
    plant = Hopfield(decay, delayed_weight=weight)
    loop = ClosedLoop(plant, Sines(2), network, controller, Frozen(), plant_history=[2.0, -1.0])
    controller.kp.fill_((factor - 1) * kappa)
    t, run = simulate_loop(loop, 20.0, step=0.001)

    x = run["plant"]
    r = run["reference"]
    e = run["error"]
    delayed_indices = (torch.arange(len(t)) - 1000).clamp(min=0)
    squares = e.square().sum(-1)
    mismatch = (x[delayed_indices].tanh() - r[delayed_indices].tanh()) @ weight.T
    unforced = -decay * squares + (e * mismatch).sum(-1) + (squares - squares[delayed_indices]) / 2
    penalty = -2 * beta * unforced + beta * kappa * squares
    assert penalty.min() >= 0
    effort = beta / kappa * (factor * kappa) ** 2 * squares
    return simpson(penalty + effort, x=t), 2 * beta * run["lyapunov"][0].item()


def test_feedback_is_inverse_optimal(simulate_loop):
    cost, bound = compute_cost_and_bound(simulate_loop, 1.0)
    assert cost == pytest.approx(bound, rel=1e-6)
    assert compute_cost_and_bound(simulate_loop, 0.8)[0] > 1.001 * bound
    assert compute_cost_and_bound(simulate_loop, 1.25)[0] > 1.001 * bound


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("delay=varying delay.frequency=2", "τ̇ < 1"),
        ("controller=pid delay=state_dependent", "state-dependent"),
        ("network=polynomial network.scale=1", "Lipschitz"),
        ("experiment=helicopter controller=lyapunov", "second-order"),
        ("network=static law=frozen", "inner weights"),
        ("network=static controller=direct", "a law that bounds"),
        ("law=dead_zone law.radius=null", "law.dead_zone"),
        ("network.decay=-1", "negative network.decay"),
    ],
)
def test_config_without_stability_proof_is_rejected(overrides, reason, build_experiment):
    with pytest.raises(InputError, match=reason):
        build_experiment(overrides)
