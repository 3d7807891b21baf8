"""Gradients through switches whose times move, against closed forms."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rnn_track import InputError, ddeint


def compute_gradient(solve, value):
    leaf = torch.tensor(value, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(solve(leaf).sum(), leaf)[0].numpy()


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-4), ({"method": "rk4", "step_size": 0.013}, 0.01)]
)
def test_gradient_through_delayed_switch(options, tolerance, engine):
    """The input ends at t* = 0.5 + ln(p/(p − 1)), and x(1.5) = p(exp t* − 1)/exp 1.5."""

    def solve(p):
        def compute_rate(t, x, past):
            return -x + torch.where(past(0.5) < 1, p, 0)

        return ddeint(compute_rate, 0.0, [0, 1.5], engine=engine, **options)[-1]

    assert compute_gradient(solve, 2.0) == pytest.approx(-math.exp(-1.5), abs=tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"jumps": [1.0]}, {"method": "euler", "step_size": 1e-5}], ids=str
)
@pytest.mark.parametrize("x0", [1.0, 0.0])
def test_gradient_of_switching_time(options, x0):
    def solve(p):
        return ddeint(lambda t, x, past: -x + torch.where(t > p, 1, 0), x0, [0, 2], **options)[-1]

    assert compute_gradient(solve, 1.0) == pytest.approx(-1 / math.e, abs=1e-5)


STEP_FUNCTIONS = {  # each jumps from 0 to 1 at s = 0, and has no other jump in (−0.4, 0.6)
    "mask": lambda s: 1.0 * (s >= 0),
    "sign": lambda s: (1 + s.sign()) / 2,
    "repeated": lambda s: torch.tanh(1.0 * (s > 0) + (s > 0)) / math.tanh(2),
    "floor": lambda s: s.floor() + 1,
    "round": lambda s: (s + 0.5).round(),
    "long": lambda s: (s + 1).long().double(),
    "remainder": lambda s: s + 1 - s % 1,
    "in place": lambda s: s + 1 - s.clone().remainder_(1),
    "threshold": lambda s: F.threshold(s, 0.0, -1.0) - s.relu() + 1,
    "searchsorted": lambda s: torch.searchsorted(torch.tensor([-3.0, 0, 5]), s[None])[0] - 1.0,
    "argmax": lambda s: torch.stack([-s, s - 9, s]).argmax() / 2,
    "max": lambda s: torch.stack([-s, s]).max(0).indices.double(),
    "signbit": lambda s: 1.0 - s.signbit().double(),
    "quotient": lambda s: (1 + s / s.abs()) / 2,
    "atan2": lambda s: (torch.atan2(s, -torch.ones(())) + s.atan()) / (2 * math.pi) + 0.5,
    "python branch": lambda s: 1.0 + 0 * s if s > 0 else 0 * s,
}


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
def test_gradient_through_each_kind_of_switch(name):
    """x(1) = 1 − p. The torchdiffeq engine avoids a compilation for each kind."""

    def solve(p):
        options = {"method": "euler", "step_size": 0.15, "engine": "torchdiffeq"}
        return ddeint(lambda t, x, past: STEP_FUNCTIONS[name](t - p), 0.0, [0, 0.95], **options)[-1]

    assert compute_gradient(solve, 0.4) == pytest.approx(-1, abs=1e-5)


def test_simultaneous_crossings_keep_their_own_gradients():
    """The speed triples at x = 0, and so does a perturbation."""
    gradient = compute_gradient(
        lambda x0: ddeint(lambda t, x, past: 2 + x.sign(), x0, [0, 2])[-1], [-1, -1, -0.5, -3, 1]
    )
    np.testing.assert_allclose(gradient, [3, 3, 3, 1, 1], atol=1e-6)


def test_gradient_through_switch_that_reads_earlier_crossing():
    """x crosses 0 at t* = −x₀, and x(3) = 2 + 5(3 − t* − 1)."""

    def compute_rate(t, x, past):
        return 1.0 + (x > 0) + 3.0 * (past(1.0) > 0)

    gradient = compute_gradient(lambda x0: ddeint(compute_rate, x0, [0, 3])[-1], -0.7)
    assert gradient == pytest.approx(5, abs=1e-5)


def test_relay_oscillator_gradient_accumulates_over_crossings():
    """ẋ = −sign x(t − τ) from 1 is a triangle wave. After n turns, ∂x/∂τ = −2n·ẋ."""

    def solve(lag):
        return ddeint(lambda t, x, past: -past(lag).sign(), 1.0, [0, 40.5])[-1]

    assert compute_gradient(solve, 1.0) == pytest.approx(40, abs=1e-3)


def test_continuous_switch_keeps_discrete_gradient(engine):
    def solve(activation, x0):
        options = {"method": "rk4", "step_size": 0.11, "engine": engine}
        return ddeint(lambda t, x, past: 1 + activation(x), x0, [0, 2], **options)[-1]

    x0 = [-1.0, -0.3]
    expected = compute_gradient(lambda x0: solve(torch.relu, x0), x0)
    actual = compute_gradient(lambda x0: solve(lambda x: torch.where(x > 0, x, 0), x0), x0)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        pytest.param(lambda x: 2 + x.detach().sign(), 1, id="operand"),
        pytest.param(lambda x: 2 + x.sign().detach(), 1, id="result"),
        pytest.param(
            lambda x: -x - (x.round() - x).detach() + 1, math.exp(-2), id="straight-through"
        ),
    ],
)
def test_detached_switch_has_no_saltation_term(rate, expected):
    def solve(x0):
        return ddeint(lambda t, x, past: rate(x), x0, [0, 2])[-1]

    assert compute_gradient(solve, -1.0) == pytest.approx(expected, abs=1e-5)


def test_lag_propagates_jump_of_sensitivity():
    """The sensitivity starts at −1 at t = d, and then obeys v̇ = −v(t − 1) with no earlier past."""

    def solve(d):
        return ddeint(lambda t, x, past: (t > d) * 1.0 - past(1.0), 1.0, [0, 10])[-1]

    expected = -sum((k - 9.27) ** k / math.factorial(k) for k in range(10))
    assert compute_gradient(solve, 0.73) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("jump", [-1.0, 1e-5, 5.0])
def test_gradient_of_threshold_is_accurate_for_any_jump(jump):
    """x = eᵗ − 1 reaches q at t* = ln(1 + q), and then has the constant rate (1 + jump)(1 + q₀)."""

    def solve(q):
        def compute_rate(t, x, past):
            return torch.where(x < q, 1 + x, 2.5 * (1 + jump))

        return ddeint(compute_rate, 0.0, [0, 2])[-1]

    assert compute_gradient(solve, 1.5) == pytest.approx(-jump, rel=2e-3)


class NoisyRelay:
    def __call__(self, t, x, past):
        return -x.sign()

    def diffusion(self, t, x, past):
        return torch.ones_like(x)


@pytest.mark.parametrize(
    ("make_problem", "message"),
    [
        (lambda p: (lambda t, x, past: 0.3 - x.sign(), p), "chatters"),
        (lambda p: (lambda t, x, past: torch.stack([x, t]).argsort()[0] * 1.0, p), "argsort"),
        (lambda p: (NoisyRelay(), p), "noise drives it"),
        (lambda p: (lambda t, x, past: past(1.0 + (t > p)), 1.0), "makes a lag jump"),
        (lambda p: (lambda t, x, past: past(1.0), lambda t: 1.0 * (t > -p) + p), "in the history"),
        (lambda p: (lambda t, x, past: x.sign() if t > 0.5 else -x, p), "Python branch"),
    ],
)
def test_unavailable_gradient_is_rejected(make_problem, message):
    p = torch.tensor(0.25, dtype=torch.float64, requires_grad=True)
    func, history = make_problem(p)
    x0 = p if "lag" in message else None
    xs = ddeint(func, history, [0, 1], x0=x0, method="euler", step_size=0.04, engine="torchdiffeq")
    with pytest.raises(InputError, match=message):
        xs[-1].backward()


def test_second_derivative_through_switch_is_rejected():
    p = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    options = {"method": "euler", "step_size": 0.15, "engine": "torchdiffeq"}
    x = ddeint(lambda t, x, past: 1.0 * (t > p), 0.0, [0, 1], **options)[-1]
    with pytest.raises(InputError, match="create_graph"):
        torch.autograd.grad(x, p, create_graph=True)
