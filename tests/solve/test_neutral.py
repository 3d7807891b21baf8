"""`past.derivative` against closed forms, on both engines."""

import math

import numpy as np
import pytest
import torch

from rnn_track import (
    Activations,
    ClosedLoop,
    Direct,
    Ensemble,
    Event,
    Gradient,
    InputError,
    Model,
    Solver,
    ddeint,
)


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def growth_with_neutral_term(t, x, past):
    return x + past.derivative(1.0)


def compute_growth(t):
    """Return Σₖ yₖ(t − k), the inverse Laplace transform of (1 − e⁻ˢ)/(s(1 − e⁻ˢ) − 1)."""
    total = math.exp(t)
    for k in range(1, math.ceil(t)):
        terms = (
            math.comb(k - 1, j - 1) * (t - k) ** j / math.factorial(j) for j in range(1, k + 1)
        )
        total += math.exp(t - k) * sum(terms)
    return total


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.3}])
def test_the_history_has_a_slope(engine, options):
    x = ddeint(
        lambda t, x, past: past.derivative(1.0) / 2,
        lambda t: t,
        [0, 1, 2],
        engine=engine,
        **options,
    )
    assert x.tolist() == pytest.approx([0, 0.5, 0.75], abs=1e-12)


def test_the_jump_repeats_at_every_multiple_of_the_lag(engine):
    t = [0, 1, 2, 8.5]
    x = ddeint(growth_with_neutral_term, make_tensor(1.0), t, engine=engine)
    assert compute_growth(2) == pytest.approx(math.e**2 + math.e)
    assert x.tolist() == pytest.approx([compute_growth(time) for time in t], rel=3e-6)


def test_a_state_dependent_lag(engine):
    t = np.linspace(0, 1, 5)
    x = ddeint(lambda t, x, past: -past.derivative(x**2 / 4), lambda t: 1 - t, t, engine=engine)
    np.testing.assert_allclose(x, 1 + t, rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 1.37}])
def test_a_varying_lag_repeats_the_jump(engine, options):
    """The delayed time is t/2 − 1, so ẋ halves at t = 2, 6, 14, …"""

    def field(t, x, past):
        return past.derivative(1 + t / 2) / 2

    x = ddeint(field, lambda t: t, [0, 2, 6, 14, 62], engine=engine, **options)
    assert x.tolist() == pytest.approx([0, 1, 2, 3, 5], abs=1e-8)


def test_a_vanishing_lag(engine):
    """x = eᵗ solves ẋ = x + (ẋ(t/2) − x(t/2))/2."""

    def field(t, x, past):
        return x + (past.derivative(t / 2) - past(t / 2)) / 2

    x = ddeint(field, torch.exp, [0, 2], engine=engine)
    assert float(x[-1]) == pytest.approx(math.exp(2), rel=1e-6)


def test_named_parts_and_an_index(engine):
    def field(t, x, past):
        delayed = past.derivative(make_tensor([1.0, 0.5]), torch.tensor([1, 0]))["a"]
        return {"a": torch.zeros(2), "b": delayed}

    def history(t):
        return {"a": make_tensor([2.0, 3.0]) * t, "b": torch.zeros(2).double()}

    x = ddeint(field, history, [0, 2], engine=engine)
    assert x["b"][-1].tolist() == pytest.approx([3, 1])


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_measured_order(method, order):
    errors = []
    for step_size in (0.02, 0.01):
        options = {"method": method, "step_size": step_size}
        x = ddeint(growth_with_neutral_term, make_tensor(1.0), [0, 4], **options)
        errors.append(abs(x[-1] - compute_growth(4)))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.2)


def test_an_event_starts_a_chain_of_jumps(engine):
    def field(t, x, past):
        return {"x": x["u"] + past.derivative(1.0)["x"], "u": torch.zeros_like(x["u"])}

    step = Event(lambda t, x, past: {"u": 1.0}, condition=lambda t, x, past: t - 0.3)
    history = {"x": make_tensor(0.0), "u": make_tensor(0.0)}
    x = ddeint(
        field,
        history,
        [0, 90.3 if engine == "native" else 9.3],
        events=[step],
        method="rk4",
        step_size=0.4,
        engine=engine,
    )
    assert float(x["x"][-1]) == pytest.approx(4095 if engine == "native" else 45, rel=1e-10)


def test_gradients_of_a_gain_and_of_the_history(engine):
    gain = make_tensor(0.5).requires_grad_()
    slope = make_tensor(2.0).requires_grad_(engine == "torchdiffeq")
    x = ddeint(
        lambda t, x, past: gain * past.derivative(1.0),
        lambda t: torch.exp(slope * t),
        [0, 3],
        engine=engine,
    )
    x[-1].backward()  # x(3) = 1 + (c + c² + c³)(1 − exp(−slope))
    assert float(gain.grad) == pytest.approx(2.75 * (1 - math.exp(-2)), rel=1e-6)
    if slope.requires_grad:
        assert float(slope.grad) == pytest.approx(0.875 * math.exp(-2), rel=1e-6)


def test_the_gradient_of_a_neutral_lag_is_refused(engine):
    lag = make_tensor(1.0).requires_grad_()
    x = ddeint(lambda t, x, past: past.derivative(lag) / 2, lambda t: t, [0, 1.5], engine=engine)
    assert float(x[-1].detach()) == pytest.approx(0.625)
    with pytest.raises(InputError, match=r"lag of past\.derivative"):
        x[-1].backward()


def test_ensemble_and_resume():
    histories = torch.arange(1.0, 10.0).double()
    solver = Solver(growth_with_neutral_term, engine="native")
    x = solver(histories, [0, 1.5, 3], ensemble=Ensemble(histories=True))
    np.testing.assert_allclose(x[:, -1], histories * compute_growth(3), rtol=1e-6)
    first, second = (solver.start(make_tensor(1.0), 0, 3) for _ in range(2))
    first.advance([0, 1.5])
    second.restore_snapshot(first.get_snapshot())
    assert torch.equal(first.advance([3]), second.advance([3]))


def test_a_history_outside_autograd_needs_its_derivative(engine):
    def history(t):
        return make_tensor(math.sin(t.detach()))

    def field(t, x, past):
        return past.derivative(1.0)

    with pytest.raises(InputError, match="autograd cannot compute"):
        ddeint(field, history, [0, 1], engine="auto" if engine == "native" else engine)
    history.derivative = torch.cos
    assert float(ddeint(field, history, [0, 1])[-1]) == pytest.approx(math.sin(1))


def test_a_zero_lag_is_refused(engine):
    with pytest.raises(InputError, match="lag of 0"):
        ddeint(lambda t, x, past: past.derivative(0.0), make_tensor(1.0), [0, 1], engine=engine)


def test_a_neutral_plant_in_a_closed_loop_is_refused():
    class NeutralPlant(torch.nn.Module):
        history = (1.0,)

        def forward(self, t, x, past, u):
            return past.derivative(1.0) / 2 + u

    network = Model(Activations(1, delay=1.0))
    with pytest.raises(InputError, match=r"past\.derivative is not supported inside a closed loop"):
        ClosedLoop(NeutralPlant(), torch.sin, network, Direct(), Gradient()).simulate([0, 1])
