"""The gradients of Caputo equations against closed forms, and those that are refused."""

import math

import pytest
import torch
from scipy.special import erfcx

from rnn_track import InputError, Solver, UnsupportedError, ddeint

QUICK = {"fractional_order": 0.5, "step_size": 0.5}


def make_parameter(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("x0_value", [1.0, 0.0], ids=["decaying", "at rest"])
def test_relaxation_gradient_matches_closed_form(x0_value):
    """x(1) = x0·erfcx(k). At k = 5, a plain fixed-point iteration would diverge."""
    rate = make_parameter(5.0)
    x0 = make_parameter(x0_value)
    solver = Solver(
        lambda t, x, past: -rate * x, fractional_order=0.5, rtol=1e-4, max_step=math.inf
    )
    solver(x0, [0, 1])[-1].backward()
    assert solver.engine == "torchdiffeq"
    assert x0.grad == pytest.approx(erfcx(5), rel=1e-4)
    assert rate.grad == pytest.approx(x0_value * (10 * erfcx(5) - 2 / math.sqrt(math.pi)), rel=1e-4)


def test_history_gradient_matches_closed_form_with_mixed_orders():
    """For Dᵅx = −g·x(t − 1), x(1.5) = x0 − g·h·(1.5ᵅ − 0.5ᵅ)/Γ(1 + α) − g·Iᵅ[x](0.5)."""
    orders = torch.tensor([0.7, 1.0], dtype=torch.float64)
    gain, history, x0 = parameters = [make_parameter([value] * 2) for value in (0.8, 0.3, 1.0)]
    options = {"fractional_order": orders, "rtol": 1e-4, "max_step": math.inf}
    xs = ddeint(lambda t, x, past: -gain * past(1.0), lambda t: history, [0, 1.5], x0=x0, **options)

    def integrate_constant(duration, order):
        return duration**order / torch.lgamma(1 + order).exp()

    expected = x0 - gain * history * integrate_constant(1.5, orders)
    expected = expected - gain * (x0 - history) * integrate_constant(0.5, orders)
    expected = expected + gain**2 * history * integrate_constant(0.5, 2 * orders)
    gradients = [torch.autograd.grad(x.sum(), parameters) for x in (xs[-1], expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


def test_gradient_passes_through_lag_shorter_than_step():
    def solve_equation(weights):
        def evaluate_field(t, x, past):
            return weights @ past(0.05).tanh() - x

        options = {"engine": "torchdiffeq", "rtol": 1e-11, **QUICK}
        return ddeint(evaluate_field, [1.0, -0.5], [0, 0.12, 0.9], **options)[1:].sum()

    weights = make_parameter([[-2.0, 1.0], [-3.0, 0.5]])
    direction = torch.tensor([[1.0, -0.3], [0.7, 0.2]], dtype=torch.float64)
    solve_equation(weights).backward()
    with torch.no_grad():
        upper, lower = (solve_equation(weights + step * direction) for step in (1e-4, -1e-4))
    assert (weights.grad * direction).sum() == pytest.approx(float(upper - lower) / 2e-4, rel=1e-5)


@pytest.mark.parametrize(
    ("make_field", "message"),
    [
        (lambda p: lambda t, x, past: -past(p), "fractional_order .* a lag"),
        (lambda p: lambda t, x, past: -p * past(1 + x**2), "fractional_order .* a lag"),
        (lambda p: lambda t, x, past: (t > p) * 1.0 - p * x, "fractional_order .* a switch"),
    ],
)
def test_unreliable_gradient_is_refused(make_field, message):
    xs = ddeint(make_field(make_parameter(0.7)), 1.0, [0, 1], **QUICK)
    with pytest.raises(InputError, match=message):
        xs[-1].backward()


def test_second_derivative_is_refused():
    x0 = make_parameter(1.0)
    xs = ddeint(lambda t, x, past: -(x**2), x0, [0, 1], **QUICK)
    with pytest.raises(InputError, match=r"fractional_order .* create_graph"):
        torch.autograd.grad(xs[-1], x0, create_graph=True)


def test_native_engine_refuses_gradient():
    with pytest.raises(UnsupportedError, match="no adjoint for a fractional_order"):
        ddeint(lambda t, x, past: -x, make_parameter(1.0), [0, 1], engine="native", **QUICK)
