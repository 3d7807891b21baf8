"""The fractional loop against closed forms, a predictor–corrector, and the bounds of its proof."""

import numpy as np
import pytest
import torch
from scipy.integrate import cumulative_trapezoid
from scipy.special import erfcx, gamma

from rnn_track import (
    Activations,
    ClosedLoop,
    Coupling,
    Direct,
    FractionalGradient,
    FractionalHopfield,
    FractionalPID,
    Frozen,
    Graph,
    Hopfield,
    InputError,
    Model,
    ddeint,
    stability,
)

WEIGHT = np.array([[-1.5, 2.0], [-0.2, -2.5]])
KP = 2.0
KI = 3.0
KD = 0.2
FILTER_TIME = 0.25
ADAPTATION_GAIN = 10.0
LAG = 0.5
PLANT_HISTORY = np.array([-1.0, 2.0])
REFERENCE_HISTORY = np.array([0.5, 0.5])
ORDERS = {"equal": (0.8, 0.8, 0.8, 0.8), "mixed": (0.7, 0.9, 0.6, 1.0)}  # α, λ, μ and β


def make_loop(orders, law_class=FractionalGradient):
    plant_order, integral_order, derivative_order, law_order = orders
    plant = FractionalHopfield(delayed_weight=WEIGHT, delay=LAG, fractional_order=plant_order)
    return ClosedLoop(
        plant,
        plant,
        Model(Activations(2, LAG), decay=1.0),
        FractionalPID(KP, KI, KD, FILTER_TIME, integral_order, derivative_order),
        law_class(ADAPTATION_GAIN, law_order),
        plant_history=PLANT_HISTORY,
        reference_history=REFERENCE_HISTORY,
    )


def compute_trapezoid_weights(count, orders, step):
    """Return the weights of f(0), …, f(count · step) in Iᵅf, exact for a piecewise linear f."""
    ages = np.arange(count, -1, -1.0)[:, None]
    power = np.asarray(orders) + 1
    weights = (ages + 1) ** power - 2 * ages**power + np.abs(ages - 1) ** power
    weights[0] = (count - 1) ** power - (count - power) * count ** (power - 1)
    weights[-1] = 1
    return weights * step ** (power - 1) / gamma(power + 1)


def solve_by_predictor_corrector(compute_rate, history, orders, step, step_count):
    """Solve Dᵅx = compute_rate(x, x(t − LAG)) by the fractional trapezoidal rule."""
    lag_steps = round(LAG / step)
    states = np.tile(history, (step_count + 1, 1))
    rates = np.tile(compute_rate(history, history), (step_count + 1, 1))
    for index in range(1, step_count + 1):
        weights = compute_trapezoid_weights(index, orders, step)
        memory = history + (weights[:-1] * rates[:index]).sum(0)
        rates[index] = rates[index - 1]
        for _ in range(3):
            states[index] = memory + weights[-1] * rates[index]
            rates[index] = compute_rate(states[index], states[max(index - lag_steps, 0)])
    return states


def test_network_matches_the_series_solution():
    orders = [0.6, 0.9]
    network = FractionalHopfield(
        0.0, delayed_weight=-np.eye(2), activation="linear", fractional_order=orders
    )
    t = np.linspace(0, 3, 13)
    x = ddeint(network, torch.ones(2, dtype=torch.float64), t)
    k = np.arange(1, 5)[:, None, None]
    terms = (-1.0) ** k * np.maximum(t[:, None] - k + 1, 0) ** (k * orders) / gamma(k * orders + 1)
    np.testing.assert_allclose(x, 1 + terms.sum(0), atol=1e-5)


@pytest.mark.parametrize("reference_order", [0.5, [0.5, 0.8], None], ids=str)
def test_known_weights_give_mittag_leffler_decay_for_any_reference(reference_order):
    """D^½ e = −KP · e holds only if the feedforward is the derivative of r of order ½."""
    plant = FractionalHopfield(delayed_weight=WEIGHT, delay=LAG, fractional_order=0.5)
    reference = torch.cos
    if reference_order is not None:
        reference = FractionalHopfield(weight=WEIGHT, fractional_order=reference_order)
    network = Model(Activations(2, LAG), decay=1.0, weights=WEIGHT)
    loop = ClosedLoop(plant, reference, network, Direct(KP), Frozen(), plant_history=PLANT_HISTORY)
    t = np.linspace(0, 3, 13)
    run = loop.simulate(t)
    error = (run["plant"] - run["reference"]).numpy()
    np.testing.assert_allclose(error, erfcx(KP * np.sqrt(t))[:, None] * error[0], atol=2e-5)


@pytest.mark.parametrize("name", ORDERS)
def test_adaptive_loop_matches_predictor_corrector(name):
    def compute_rate(state, delayed):
        x, r, integral, filtered_error, estimate = np.split(state, [2, 4, 6, 8])
        features = np.tanh(delayed[:2])
        reference_rate = WEIGHT @ np.tanh(delayed[2:4]) - r
        derivative = (x - r - filtered_error) / FILTER_TIME
        u = reference_rate + x - estimate.reshape(2, 2) @ features
        u -= KP * (x - r) + KI * integral + KD * derivative
        weight_rate = ADAPTATION_GAIN * np.outer(x - r, features).ravel()
        plant_rate = WEIGHT @ features - x + u
        return np.concatenate([plant_rate, reference_rate, x - r, derivative, weight_rate])

    history = np.concatenate([PLANT_HISTORY, REFERENCE_HISTORY, np.zeros(8)])
    orders = np.repeat(ORDERS[name], [4, 2, 2, 4])
    expected = solve_by_predictor_corrector(compute_rate, history, orders, 0.0025, 600)[::100]
    run = make_loop(ORDERS[name]).simulate(np.linspace(0, 1.5, 7))
    np.testing.assert_allclose(run["plant"], expected[:, :2], atol=1e-3)
    np.testing.assert_allclose(run["weights"].flatten(1), expected[:, 8:], atol=1e-3)
    assert "lyapunov" not in run


class ReversedGradient(FractionalGradient):
    def forward(self, weights, error, features):
        return -super().forward(weights, error, features)


def compute_proof_terms(loop, t):
    """Return the four parts of V, shape (samples, 4), and the dissipation rate."""
    states = {name: x.numpy() for name, x in ddeint(loop, loop.history(), t).items()}
    error = states["plant"] - states["reference"]

    def compute_squares(values):
        return np.square(values).reshape(len(t), -1).sum(1)

    parts = [
        compute_squares(error),
        KI * compute_squares(states["integral"]),
        KD * compute_squares(states["filtered error"]),
        compute_squares(states["weights"] - WEIGHT) / ADAPTATION_GAIN,
    ]
    filter_term = KD / FILTER_TIME * compute_squares(error - states["filtered error"])
    return np.stack(parts, 1) / 2, KP * compute_squares(error) + filter_term


@torch.no_grad()
@pytest.mark.parametrize("law_class", [FractionalGradient, ReversedGradient])
@pytest.mark.parametrize("name", ORDERS)
def test_inequalities_of_the_proof_hold_only_with_the_correct_sign(name, law_class):
    """Σᵢ D^αᵢ Vᵢ ≤ −dissipation, as its integral over each 0.25 s, and the two consequences."""
    step = 0.005
    t = step * np.arange(2001)
    parts, dissipation = compute_proof_terms(make_loop(ORDERS[name], law_class), t)
    dissipated = cumulative_trapezoid(dissipation, t, initial=0)
    residuals = [0.0]
    for index in range(50, len(t), 50):
        weights = compute_trapezoid_weights(index, 1 - np.array(ORDERS[name]), step)
        residuals.append((weights * (parts[: index + 1] - parts[0])).sum() + dissipated[index])
    is_correct = law_class is FractionalGradient
    assert (np.diff(residuals).max() < 0) == is_correct
    if is_correct:
        orders = np.array(ORDERS[name])
        assert (dissipated <= t[:, None] ** (1 - orders) / gamma(2 - orders) @ parts[0]).all()
    if is_correct and name == "equal":
        assert parts[1:].sum(1).max() < parts[0].sum()


def test_graph_has_the_order_of_each_node():
    nodes = [FractionalHopfield(weight=WEIGHT, fractional_order=0.7), Hopfield(weight=WEIGHT)]
    graph = Graph(nodes, Coupling(edges=[[0, 1]]))
    assert graph.fractional_order == [[0.7, 0.7], [1.0, 1.0]]
    with pytest.raises(InputError, match=r"V-stability does not support .* fractional_order"):
        stability.pin(graph)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("controller=lyapunov", "controller Lyapunov has no proof for a fractional_order"),
        ("controller=adrc", "controller ADRC has no proof"),
        ("controller=l1", "controller L1 has no proof"),
        ("law=composite", "law Composite has no proof"),
        ("law=least_squares", "law LeastSquares has no proof"),
        ("law=dead_zone", "law Gradient has no proof"),
        ("law=leakage network=static", "law of the inner weights has no proof"),
        ("controller=impulsive", "fractional_order does not support controller=impulsive"),
        ("trigger.threshold=0.1", "fractional_order does not support event-triggered control"),
        ("reference.fractional_order=0.5", "must be at least plant.fractional_order"),
        ("change.at=1 +change.plant.fractional_order=0.5", "must have the plant's fractional"),
    ],
)
def test_unsupported_combination_is_refused(overrides, message, build_experiment):
    with pytest.raises(InputError, match=message):
        build_experiment(f"experiment=fractional_network {overrides}")
