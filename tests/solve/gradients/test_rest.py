"""Gradients of solutions that rest, where the state's own error does not limit the steps."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rnn_track import InputError, Solver, ddeint


def make_leaf_tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def compute_central_difference(function, value, step=1e-5):
    with torch.no_grad():
        return (function(value + step) - function(value - step)).item() / (2 * step)


@pytest.mark.parametrize(("offset", "gain"), [(0.0, 1.0), (1e6, 1e-12)])
def test_gradient_of_zero_forcing_matches_closed_form(offset, gain):
    b = make_leaf_tensor(0.0)
    ddeint(lambda t, x, past: offset - x + gain * b * torch.sin(5 * t), offset, [0, 10])[
        -1
    ].backward()
    expected = (math.sin(50) - 5 * math.cos(50) + 5 * math.exp(-10)) / 26
    assert b.grad.item() / gain == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"max_step": math.inf, "atol": 1e-9}])
def test_gradient_of_fast_mode_at_rest_matches_closed_form(options, engine):
    """The default limit on the steps alone would leave them at 4 time constants."""
    b = make_leaf_tensor(0.0)
    ddeint(lambda t, x, past: 200 * (b - x), 0.0, [0, 1], engine=engine, **options)[-1].backward()
    assert b.grad.item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("amplitude", [0.0, 1e-8, 1e-4])
def test_small_parameter_is_not_concealed_by_large_one(amplitude):
    values = make_leaf_tensor([1.0, amplitude])

    def compute_rate(t, x, past):
        return 1 - values[0] * x + values[1] * torch.sin(200 * t)

    ddeint(compute_rate, 0.0, [0, 10])[-1].backward()
    expected = (math.sin(2000) - 200 * math.cos(2000) + 200 * math.exp(-10)) / 40001
    assert values.grad[1].item() == pytest.approx(expected, rel=1e-3)


def test_gradient_of_zero_output_layer_matches_finite_difference():
    t = torch.linspace(0, 50, 501, dtype=torch.float64)

    def compute_loss(w, **options):
        xs = ddeint(lambda t, x, past: -x + w * torch.tanh(past(1.0) + t.sin()), 0.0, t, **options)
        return (xs - t.sin()).square().mean()

    w = make_leaf_tensor(0.0)
    compute_loss(w).backward()
    expected = compute_central_difference(
        lambda w: compute_loss(w, method="rk4", step_size=0.005), w
    )
    assert w.grad.item() == pytest.approx(expected, abs=1e-6)
    assert expected == pytest.approx(-0.4152, abs=1e-4)


@pytest.mark.parametrize("as_function", [False, True])
def test_history_gradient_at_equilibrium_matches_method_of_steps(as_function, engine):
    """The linearization is v̇ = −1.2 v(t − 1), whose solution is a finite series."""
    level = make_leaf_tensor(1.0)
    history = (lambda t: level + 0 * t) if as_function else level
    end = 200 if engine == "native" else 5
    xs = ddeint(
        lambda t, x, past: 1.2 * x * (1 - past(1.0)), history, [0, 5, end + 1], engine=engine
    )
    xs[1].backward()
    expected = sum((-1.2 * (6 - k)) ** k / math.factorial(k) for k in range(6))
    assert level.grad.item() == pytest.approx(expected, abs=1e-6)


class Network(nn.Module):
    """ẋ = −rate·y + W tanh(y(t − τ)) + b sin 3t with y = x − center, which rests at the center."""

    def __init__(self):
        super().__init__()
        self.rate = nn.Buffer(torch.ones(2, dtype=torch.float64))
        self.center = nn.Buffer(torch.zeros(2, dtype=torch.float64))
        self.values = torch.zeros(9, dtype=torch.float64)  # W, b, τ and the history's offset

    def forward(self, t, x, past):
        weights, bias, lag, _ = self.values.split([4, 2, 1, 2])
        feedback = weights.reshape(2, 2) @ torch.tanh(past(lag[0]) - self.center)
        return self.rate * (self.center - x) + feedback + bias * torch.sin(3 * t)


NETWORK = Network()
SOLVER = Solver(NETWORK, engine="native")
REFERENCE_SOLVER = Solver(NETWORK, method="rk4", step_size=0.001, engine="native")


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sampled_from([2, 7, 200]))
def test_gradients_at_rest_match_finite_differences(seed, zero_weights, zero_history, time_count):
    random = np.random.default_rng(seed)
    NETWORK.rate[:] = torch.from_numpy(10 ** random.uniform(-0.3, 2, 2))
    NETWORK.center[:] = torch.from_numpy(random.normal(size=2)) * (not zero_history)
    weights = random.uniform(-0.5, 0.5, 4) * (not zero_weights)
    values = make_leaf_tensor([*weights, 0, 0, random.uniform(0.3, 2), 0, 0])
    t = np.linspace(0, 20, time_count)
    cotangent = torch.from_numpy(random.normal(size=(time_count, 2)))
    direction = torch.from_numpy(random.normal(size=9))

    def compute_loss(solver, values):
        NETWORK.values = values
        return (solver(NETWORK.center + values[-2:], t) * cotangent).sum()

    compute_loss(SOLVER, values).backward()
    expected = compute_central_difference(
        lambda step: compute_loss(REFERENCE_SOLVER, values + step * direction), 0.0
    )
    assert (values.grad @ direction).item() == pytest.approx(expected, rel=1e-4, abs=2e-5)


def test_gradient_is_rejected_if_sensitivities_cannot_be_solved():
    """The equilibrium is unstable, so its sensitivity e¹⁰⁰⁰ overflows."""
    x0 = make_leaf_tensor(0.0)
    xs = ddeint(lambda t, x, past: x, x0, [0, 1000])
    assert xs[-1] == 0
    with pytest.raises(InputError, match="solving for its sensitivities failed"):
        xs[-1].backward()
