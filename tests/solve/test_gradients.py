"""Gradients of the solution, against closed forms, finite differences and the other engine."""

import math
import tracemalloc

import pytest
import torch
from torch import nn

from rnn_track import InputError, Solver, UnsupportedError, ddeint
from rnn_track.solve.native import gradient

TIGHT_TOLERANCES = {"rtol": 1e-11, "atol": 1e-11}


def make_leaf_tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("lag", [1.0, 0.1])
def test_lag_and_history_gradients_match_closed_form(lag, engine):
    tau = make_leaf_tensor(lag)
    history = make_leaf_tensor(1.0)
    end = 1.6 * lag
    x = ddeint(lambda t, x, past: -past(tau), history, [0, end], engine=engine, **TIGHT_TOLERANCES)[
        -1
    ]
    lag_gradient, history_gradient = torch.autograd.grad(x, (tau, history))
    assert lag_gradient.item() == pytest.approx(lag - end, abs=1e-9)
    assert history_gradient.item() == pytest.approx(1 - end + (end - lag) ** 2 / 2, abs=1e-9)


@pytest.mark.parametrize("lag", [0.1, 0.003])
def test_short_lag_gradients_match_series_solution(lag, engine):
    gain = make_leaf_tensor(1.0)
    tau = make_leaf_tensor(lag)
    end = 1.0 + lag / 2
    terms = range(min(math.ceil(end / lag), 30) + 1)
    exact = sum((-gain * (end - (k - 1) * tau)) ** k / float(math.factorial(k)) for k in terms)
    x = ddeint(
        lambda t, x, past: -gain * past(tau), 1.0, [0, end], engine=engine, **TIGHT_TOLERANCES
    )[-1]
    for actual, expected in zip(
        *(torch.autograd.grad(y, (gain, tau)) for y in (x, exact)), strict=True
    ):
        assert actual.item() == pytest.approx(expected.item(), abs=1e-7)


def test_zero_lag_has_gradient(engine):
    # To first order ẋ = −x/(1 − τ), but the constant history delays that by τ.
    tau = make_leaf_tensor(0.0)
    x = ddeint(lambda t, x, past: -past(tau), 1.0, [0, 1], engine=engine, **TIGHT_TOLERANCES)[-1]
    assert torch.autograd.grad(x, tau)[0].item() == pytest.approx(-1 / math.e, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"method": "euler", "step_size": 0.03}])
def test_lag_gradient_includes_jump_sensitivity(options, engine):
    # With a history of 0 and x(0) = a, x = a(1 − (t − τ)) on τ < t < 2τ.
    tau = make_leaf_tensor(1.0)
    a = make_leaf_tensor(3.0)
    options = {"x0": a, "engine": engine, **options}
    x = ddeint(lambda t, x, past: past(tau) - 2 * past(tau * 1), 0.0, [0, 1.5], **options)[-1]
    assert [g.item() for g in torch.autograd.grad(x, (tau, a))] == pytest.approx([3.0, 0.5])


@pytest.mark.parametrize(
    ("lags", "jumps", "reason"),
    [
        (lambda t, tau: tau + t / 9, (), "variable lag"),
        (lambda t, tau: tau, (), "coincide"),
        (lambda t, tau: tau[:1], [1.0], "jump of the field"),
    ],
)
def test_unsupported_jump_gradient_is_rejected(lags, jumps, reason, engine):
    tau = make_leaf_tensor([1.0, 1.0])
    solver = Solver(lambda t, x, past: -past(lags(t, tau)).sum(), jumps=jumps, engine=engine)
    with pytest.raises(InputError, match=reason):
        solver(0.0, [0, 2], x0=1.0)


def test_steep_history_is_not_detected_as_jump():
    a = make_leaf_tensor(1.0)
    xs = ddeint(
        lambda t, x, past: -a * x - past(1 + x * x) / 9, lambda t: (10 * t).sin(), [0, 2000]
    )
    assert torch.autograd.grad(xs[-1], a)[0].abs() < 1e-6


def test_gradient_supports_in_place_operations(engine):
    stiffness = make_leaf_tensor(4.0)

    def evaluate_field(t, x, past):
        matrix = torch.zeros(2, 2)
        rate = torch.zeros_like(x)
        matrix[1, 0] = -stiffness
        rate[0] = x[1]
        rate[1:] += (matrix @ x)[1:]
        return rate

    x = ddeint(evaluate_field, [1.0, 0.0], [0, 1], engine=engine, **TIGHT_TOLERANCES)[
        -1, 0
    ]  # cos √k
    assert torch.autograd.grad(x, stiffness)[0].item() == pytest.approx(-math.sin(2) / 4)


def test_forward_mode_is_rejected():
    with pytest.raises(InputError, match="forward-mode"):
        torch.func.jacfwd(lambda a: ddeint(lambda t, x, past: -a * x, 1.0, [0, 1]))(
            make_leaf_tensor(1.0)
        )


def make_constant_lag_field(w, tau):
    return lambda t, x, past: -x + torch.tanh(past(tau[0]) @ w)


def make_time_varying_lag_field(w, tau):
    return lambda t, x, past: -x + torch.sin(past(tau[0] + tau[1] / 3 * torch.sin(t)) @ w)


def make_state_dependent_lag_field(w, tau):
    return lambda t, x, past: -x + past(tau[0] + tau[1] * torch.sigmoid(x.sum()) / 3) @ w


def make_per_connection_lag_field(w, tau):
    lags = torch.stack([tau, tau * 0.77 + 0.06])
    return lambda t, x, past: -x + (w * past(lags, index=[0, 1]).tanh()).sum(1)


def make_nested_lag_field(w, tau):
    return lambda t, x, past: -x + past(tau[0] + past(tau[1])[0] ** 2 / 9) @ w


def make_short_lag_field(w, tau):
    return lambda t, x, past: -past(0.0) + torch.tanh(past(tau[1] / 40) @ w)


def make_linear_algebra_field(w, tau):
    def evaluate_field(t, x, past):
        mass = torch.eye(2) + torch.outer(x, x)
        return torch.linalg.solve(mass, torch.matrix_exp(w) @ past(tau[0]) - 2 * x) / x.norm()

    return evaluate_field


FIELD_FACTORIES = [
    make_constant_lag_field,
    make_time_varying_lag_field,
    make_state_dependent_lag_field,
    make_per_connection_lag_field,
    make_nested_lag_field,
    make_short_lag_field,
]


def make_problem(make_field, **options):
    solver = Solver(lambda t, x, past: None, **options)

    def solve_equation(w, tau, start):
        solver.func = make_field(w, tau)
        return solver(lambda t: start * torch.cos(t + 0.3), [0, 0.4, 1.3, 2.0])

    return solve_equation, (
        make_leaf_tensor([[0.5, -1.0], [0.8, 0.3]]),
        make_leaf_tensor([0.73, 0.41]),
        make_leaf_tensor([0.9, -0.5]),
    )


@pytest.mark.parametrize("make_field", [*FIELD_FACTORIES, make_linear_algebra_field])
def test_native_engine_passes_gradcheck(make_field):
    options = {"rtol": 1e-12, "atol": 1e-12}
    if make_field is make_linear_algebra_field:  # dopri5 would select its steps on torchdiffeq
        options = {"method": "rk4", "step_size": 0.002}
    solve_equation, inputs = make_problem(make_field, engine="native", **options)
    assert torch.autograd.gradcheck(solve_equation, inputs, eps=1e-4, atol=1e-6, rtol=0)


@pytest.mark.parametrize("make_field", FIELD_FACTORIES)
@pytest.mark.parametrize("options", [{"rtol": 1e-9}, {"method": "rk4", "step_size": 0.02}])
def test_gradients_match_between_engines(make_field, options):
    gradients = []
    for engine in ("native", "torchdiffeq"):
        solve_equation, inputs = make_problem(make_field, engine=engine, **options)
        gradients.append(torch.autograd.grad(solve_equation(*inputs).sin().sum(), inputs))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


class NeuralDelayField(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3))
        self.log_lag = nn.Parameter(torch.tensor(-0.7))

    def forward(self, t, x, past):
        features = torch.cat([x["y"], past(self.log_lag.exp())["y"]], -1)
        return {"y": self.net(features), "cost": x["y"].square().mean()}


def test_batched_float32_observer_gradients_match_between_engines():
    torch.manual_seed(0)
    model = NeuralDelayField()
    history = {"y": torch.randn(33, 3, requires_grad=True), "cost": torch.zeros(())}

    def observe_scaled_past(t, x, past):
        return x["cost"] * past(0.3)["y"]

    gradients = []
    for engine in ("native", "torchdiffeq"):
        outputs = ddeint(
            model, history, torch.linspace(0, 2, 9), observe=observe_scaled_past, engine=engine
        )
        gradients.append(torch.autograd.grad(outputs.mean(), [history["y"], *model.parameters()]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "make_field", [make_constant_lag_field, make_state_dependent_lag_field, make_short_lag_field]
)
@pytest.mark.parametrize("options", [{"max_delay": 1.0}, {"method": "rk4", "step_size": 0.02}])
def test_checkpointing_preserves_gradients(make_field, options, monkeypatch):
    def compute_gradients():
        solve_equation, inputs = make_problem(make_field, engine="native", **options)
        xs = solve_equation(*inputs)
        before = xs.detach().clone()
        first = torch.autograd.grad(xs.sum(), inputs, retain_graph=True)
        assert torch.equal(xs, before)
        return first, torch.autograd.grad(xs.sum(), inputs)

    expected, _ = compute_gradients()
    monkeypatch.setattr(gradient, "MIN_SEGMENT_BYTES", 1)
    for actual in compute_gradients():
        torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)


def test_memory_grows_with_square_root_of_step_count(monkeypatch):
    monkeypatch.setattr(gradient, "MIN_SEGMENT_BYTES", 1)
    start = make_leaf_tensor([1.0] * 50)
    solver = Solver(lambda t, x, past: -past(0.1), method="rk4", step_size=0.01, engine="native")
    peaks = []
    for end in (1, 10, 1000):  # the first call compiles
        tracemalloc.start()
        solver(start, [0, end]).sum().backward()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 12 * peaks[1]


def test_custom_backward_falls_back_to_torchdiffeq():
    class StraightThroughRound(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, seed: seed)

    gain = make_leaf_tensor(2.2)
    solver = Solver(lambda t, x, past: StraightThroughRound.apply(gain + 0 * x))
    solver(0.0, [0, 1])[-1].backward()
    assert (solver.engine, gain.grad.item()) == ("torchdiffeq", pytest.approx(1.0))


def test_detach_stops_gradient(engine):
    gain = make_leaf_tensor(1.0)
    x = ddeint(
        lambda t, x, past: -gain * x.detach(), 1.0, [0, 1], engine=engine, **TIGHT_TOLERANCES
    )[-1]
    assert torch.autograd.grad(x, gain)[0].item() == pytest.approx(1 / math.e - 1)


def test_native_double_backward_error_suggests_torchdiffeq():
    gain = make_leaf_tensor(1.0)
    x = ddeint(lambda t, x, past: -gain * x, 1.0, [0, 1], engine="native")[-1]
    with pytest.raises(UnsupportedError, match="torchdiffeq"):
        torch.autograd.grad(x, gain, create_graph=True)


@pytest.mark.parametrize("batch", [(), (11,)])
def test_wide_layer_gradients_match_autograd(batch):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(130, 600), torch.nn.Tanh(), torch.nn.Linear(600, 130))
    x = torch.randn(*batch, 130, dtype=torch.float64, requires_grad=True)
    leaves = [x, *net.double().parameters()]
    options = {"method": "euler", "step_size": 1.0}
    stepped = ddeint(lambda t, x, past: net(x), x, [0, 1], engine="native", **options)[-1]
    actual, expected = (torch.autograd.grad(y.sin().sum(), leaves) for y in (stepped, x + net(x)))
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


def test_gradient_supports_stride_dependent_view():
    def evaluate_field(t, x, past):
        return (weight.T * x).T.reshape(-1)[1:4]

    weight = torch.arange(9.0, dtype=torch.float64).reshape(3, 3).requires_grad_()
    start = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    end = ddeint(evaluate_field, start, [0, 1], method="euler", step_size=1, engine="native")[-1]
    actual, expected = (
        torch.autograd.grad(x.sum(), weight) for x in (end, evaluate_field(0, start, None))
    )
    torch.testing.assert_close(actual, expected)
