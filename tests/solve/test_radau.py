"""The implicit method against closed forms and SciPy, on both engines."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.stats import poisson
from torch import nn

from rnn_track import DivergenceError, Event, InputError, Solver, UnsupportedError, ddeint

TIMES = np.linspace(0, 10, 501)


class StiffTracking(nn.Module):
    """ė = −damping·e + gain·e(t − lag) for e = x − cos t, so x = cos t from that history."""

    def __init__(self, damping, gain, lag):
        super().__init__()
        self.damping = nn.Buffer(torch.tensor(damping, dtype=torch.float64))
        self.gain = nn.Buffer(torch.tensor(gain, dtype=torch.float64))
        self.lag = nn.Buffer(torch.tensor(lag, dtype=torch.float64))

    def forward(self, t, x, past):
        delayed_error = past(self.lag) - torch.cos(t - self.lag)
        return -self.damping * (x - torch.cos(t)) - torch.sin(t) + self.gain * delayed_error


def solve_with_radau(func, history, times, x0=None, **options):
    """Return the outputs and the step count, with no limit on the step size."""
    solver = Solver(func, method="radau", **{"max_step": math.inf} | options)
    run = solver.start(history, times[0], times[-1], x0)
    return run.advance(times).numpy(), run.steps


def make_state(*values):
    return torch.tensor(values, dtype=torch.float64)


def compute_robertson_rates(t, x, past=None):
    slow, medium, fast = 0.04 * x[0], 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
    return [medium - slow, slow - medium - fast, fast]


def compute_van_der_pol_rates(t, x, past=None):
    return [x[1], 1e6 * ((1 - x[0] ** 2) * x[1] - x[0])]


def test_outputs_between_long_steps_meet_tolerance():
    xs, step_count = solve_with_radau(StiffTracking(1e6, 1.0, 1.0), torch.cos, TIMES)
    assert np.abs(xs - np.cos(TIMES)).max() < 2e-7
    assert step_count < 150


@pytest.mark.parametrize(
    ("damping", "gain", "lag", "engine"),
    [
        *((1e6, 9e5, lag, "native") for lag in (0.0, 1e-7, 1e-3, 0.02, 1.0)),
        (1e6, 0.999e6, 1e-4, "native"),
        (0.0, -1e6, 1e-7, "native"),
        (1e6, 9e5, 0.02, "torchdiffeq"),
        (0.0, -1e6, 0.0, "torchdiffeq"),
    ],
)
def test_stiff_delayed_term_allows_steps_beyond_its_lag(damping, gain, lag, engine):
    rtol = 1e-7 if engine == "native" else 1e-4
    func = StiffTracking(damping, gain, lag)
    xs, step_count = solve_with_radau(func, torch.cos, TIMES, engine=engine, rtol=rtol)
    assert np.abs(xs - np.cos(TIMES)).max() < 5 * rtol
    assert step_count < 200


def test_stiff_state_dependent_lag_matches_closed_form(engine):
    def compute_rate(t, x, past):
        delayed_error = past(0.01 * (1.5 + x)) - torch.cos(t - 0.01 * (1.5 + torch.cos(t)))
        return -1e6 * (x - torch.cos(t)) - torch.sin(t) + 5e5 * delayed_error

    xs, step_count = solve_with_radau(compute_rate, torch.cos, TIMES, engine=engine, rtol=1e-5)
    assert np.abs(xs - np.cos(TIMES)).max() < 5e-5
    assert step_count < 200


def test_repeated_pulses_are_not_stepped_over():
    """From a unit jump, ẋ = λ(x(t − 1) − x) gives x(k + s) = (λs)ᵏ exp(−λs) / k!."""
    counts = np.arange(1, 10)
    times = np.append(0.0, counts * (1 + 1e-6))
    xs, _ = solve_with_radau(lambda t, x, past: 1e6 * (past(1.0) - x), 0.0, times, make_state(1.0))
    np.testing.assert_allclose(xs[1:, 0], poisson.pmf(counts, counts), rtol=1e-6)


@pytest.mark.parametrize(("compute_lag", "speed"), [(lambda t: 1.0, 1), (lambda t: 2 - t, 2)])
def test_lookup_does_not_step_over_pulse_between_breakpoints(compute_lag, speed, engine):
    """x₀ rises to 1 at t = 0.3, and x₁ integrates the delayed pulse λx₀(1 − x₀), of area 1/2."""

    def compute_rates(t, x, past):
        delayed = past(compute_lag(t))[0]
        return 1e4 * torch.stack([(t > 0.3) * (1 - x[0]), delayed * (1 - delayed)])

    options = {"engine": engine, "rtol": 1e-3, "atol": 1e-3}
    xs, _ = solve_with_radau(compute_rates, make_state(0, 0), [0, 1.4], **options)
    assert xs[-1, 1] == pytest.approx(0.5 / speed, abs=5e-3)


@pytest.mark.parametrize(
    ("compute_rates", "x0", "times", "engine", "rtol"),
    [
        (compute_robertson_rates, [1.0, 0.0, 0.0], [0, 1e-3, 1, 40, 1e5], "native", 1e-7),
        (compute_robertson_rates, [1.0, 0.0, 0.0], [0, 1e-3, 1, 40], "torchdiffeq", 1e-4),
        (compute_van_der_pol_rates, [2.0, 0.0], [0, 0.5, 1.0], "native", 1e-7),
    ],
)
def test_classic_stiff_problems_match_scipy(compute_rates, x0, times, engine, rtol):
    options = {"method": "LSODA", "rtol": 1e-11, "atol": 1e-16, "t_eval": times}
    expected = solve_ivp(compute_rates, (0, times[-1]), x0, **options).y.T
    xs, step_count = solve_with_radau(
        lambda t, x, past: torch.stack(compute_rates(t, x)),
        make_state(*x0),
        times,
        engine=engine,
        rtol=rtol,
    )
    np.testing.assert_allclose(xs, expected, rtol=20 * rtol)
    assert step_count < 1000


def test_automatic_atol_follows_each_component():
    units = make_state(1e-15, 1e6)
    xs, _ = solve_with_radau(lambda t, x, past: -20 * x + 19 * past(1.0), units, [0, 30])
    np.testing.assert_allclose(xs[-1] / units.numpy(), 0.226038, atol=1e-6)


def test_component_of_roundoff_noise_does_not_limit_steps():
    def compute_rates(t, x, past):
        tracking = -1e6 * (x[0] - torch.cos(t)) - torch.sin(t)
        return torch.stack([tracking, (x[0] + 0.1) * 3 - 3 * x[0] - 0.3])

    xs, step_count = solve_with_radau(compute_rates, make_state(1.0, 0.0), TIMES)
    assert np.abs(xs - np.outer(np.cos(TIMES), [1, 0])).max() < 2e-7
    assert step_count < 400


@pytest.mark.parametrize(("engine", "rtol"), [("native", 1e-7), ("torchdiffeq", 1e-4)])
def test_outdated_jacobian_does_not_freeze_component(engine, rtol):
    """The stiffness of x₀ ends at t = 1, and x₁ dominates the norm of Newton's corrections."""

    def compute_rates(t, x, past):
        return torch.stack([torch.where(t < 1, 1e12 * (1 - x[0]), 1.0), torch.cos(t)])

    xs, _ = solve_with_radau(compute_rates, make_state(1.0, 0.0), [0, 2], engine=engine, rtol=rtol)
    np.testing.assert_allclose(xs[-1], [2, math.sin(2)], rtol=20 * rtol)


def measure_order(func, history, engine, stride):
    """Return the order for x₀ = cos t, at the steps' ends if `stride` is 2, or also between."""
    errors = []
    for step_count in (12, 24):
        times = np.linspace(0, 2 * math.pi, 2 * step_count + 1)
        # The tolerance is so loose that `jumps` sets the steps.
        options = {"rtol": 0.1, "atol": 0.1, "jumps": times[::2], "engine": engine}
        xs, _ = solve_with_radau(func, history, times, **options)
        errors.append(np.abs(xs[:, 0] - np.cos(times))[::stride].max())
    return math.log2(errors[0] / errors[1])


def test_measured_order_is_five_at_steps_and_four_between(engine):
    def rotate_state(t, x, past):
        return torch.stack([x[1], -x[0]])

    def delay_state(t, x, past):
        return -past(math.pi / 2)

    assert measure_order(rotate_state, make_state(1, 0), engine, 2) == pytest.approx(5, abs=0.2)
    assert measure_order(delay_state, lambda t: t.cos()[None], engine, 1) == pytest.approx(
        4, abs=0.3
    )


def test_component_at_zero_stays_exactly_zero(engine):
    """x₀ is unstable and drives x₁ strongly, so roundoff from x₁ would grow."""

    def compute_rates(t, x, past):
        return torch.stack([x[0] * (50 + x[1]), 1e7 * x[0] - 1e3 * (x[1] - t.cos()) - t.sin()])

    xs, step_count = solve_with_radau(
        compute_rates, make_state(0, 1), [0, 3], engine=engine, rtol=1e-4
    )
    assert xs[-1, 0] == 0
    assert xs[-1, 1] == pytest.approx(math.cos(3), rel=1e-4)
    assert step_count < 30


def test_neutral_equation_matches_closed_form(engine):
    xs, _ = solve_with_radau(
        lambda t, x, past: x + past.derivative(1.0), 1.0, [0, 1, 2], engine=engine, rtol=1e-5
    )
    assert xs == pytest.approx([1, math.e, math.e**2 + math.e], rel=1e-5)


def test_neutral_lag_may_be_shorter_than_steps():
    def compute_rate(t, x, past):
        return -t.sin() - 2 * (x - t.cos()) + 0.9 * (past.derivative(0.01) + (t - 0.01).sin())

    xs, _ = solve_with_radau(compute_rate, torch.cos, TIMES)
    assert np.abs(xs - np.cos(TIMES)).max() < 1e-6


def test_timed_event_passes_down_delay(engine):
    events = [Event(lambda t, x, past: x / 2, times=[0.5])]
    xs, _ = solve_with_radau(
        lambda t, x, past: -past(1.0), 1.0, [0, 1, 2], events=events, engine=engine
    )
    assert xs == pytest.approx([1, -0.25, -0.625])


def test_stiff_component_follows_held_samples(engine):
    """ẏ = −w, and w samples y every 0.25. The fast x follows w, and lags it by 1e-5."""

    def compute_rates(t, x, past):
        return {"x": 1e5 * (x["w"] - x["x"]), "y": -x["w"], "w": torch.zeros_like(x["w"])}

    events = [Event(lambda t, x, past: {"w": x["y"]}, period=0.25)]
    options = {"events": events, "engine": engine, "rtol": 1e-4, "max_step": 1.0}
    history = dict.fromkeys("xyw", 1.0)
    xs = ddeint(compute_rates, history, [0, 0.50001, 0.6], method="radau", **options)
    assert xs["w"][-1] == pytest.approx(0.75**2)
    expected = [1, 0.75**2 + (0.75 - 0.75**2) / math.e, 0.75**2]
    assert xs["x"].tolist() == pytest.approx(expected, rel=1e-4)


def test_state_event_is_located_inside_long_stiff_step(engine):
    def compute_rates(t, x, past):
        return torch.stack([-1e6 * (x[0] - t.cos()) - t.sin(), torch.ones_like(t)])

    events = [Event(None, condition=lambda t, x, past: x[0] - 0.5, terminal=True)]
    options = {"events": events, "engine": engine, "rtol": 1e-6}
    xs, _ = solve_with_radau(compute_rates, make_state(1, 0), [0, 3], **options)
    assert xs[-1] == pytest.approx([0.5, math.pi / 3], rel=2e-6)


@pytest.mark.parametrize("lag", [0.01, 0.7])
def test_restored_run_is_bitwise_equal(lag, engine):
    def compute_rates(t, x, past):
        return {"x": 1e4 * (torch.cos(t) - x["x"] ** 3 - 0.5 * past(lag)["x"]), "y": x["x"].sum()}

    history = {"x": make_state(0.8, 0.83), "y": 0.0}
    solver = Solver(compute_rates, method="radau", engine=engine, rtol=1e-3, max_step=0.1)
    uninterrupted = solver.start(history, 0, 1)
    snapshot = None
    for times in np.split(np.linspace(0, 1, 41), [1, 2, 9, 10, 30]):
        run = solver.start(history, 0, 1)
        if snapshot is not None:
            run.restore_snapshot(pickle.loads(snapshot))
        torch.testing.assert_close(run.advance(times), uninterrupted.advance(times), rtol=0, atol=0)
        snapshot = pickle.dumps(run.get_snapshot())


def test_function_outside_autograd_runs_on_torchdiffeq():
    def compute_rate(t, x, past):
        return torch.tensor(-1e6 * (x.numpy() - math.cos(t)) - math.sin(t))

    xs, step_count = solve_with_radau(compute_rate, make_state(1.0), TIMES, rtol=1e-4)
    assert np.abs(xs[:, 0] - np.cos(TIMES)).max() < 2e-4
    assert step_count < 50


@pytest.mark.parametrize("lag_value", [0.4, 0.01])
def test_gradients_match_closed_form(lag_value):
    """ẋ = −λ(x − a·t) + b·x(t − τ), where λ is large, tends to the ramp p·t + q."""
    values = 1e3, 2.0, 100.0, lag_value
    parameters = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    damping, rate, gain, lag = parameters
    slope = damping * rate / (damping - gain)
    offset = -slope * (1 + gain * lag) / (damping - gain)
    xs = ddeint(
        lambda t, x, past: -damping * (x - rate * t) + gain * past(lag),
        lambda t: slope * t + offset,
        [0.0, 0.6],
        method="radau",
        rtol=1e-2,
        max_step=0.3,
    )
    gradients = torch.autograd.grad(xs[-1], parameters, retain_graph=True)
    torch.testing.assert_close(gradients, torch.autograd.grad(0.6 * slope + offset, parameters))


def test_gradient_of_nonlinear_transient_matches_closed_form():
    """ẋ = −k·x² has the solution x₀ / (1 + k·x₀·t)."""
    gain, x0 = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (5, 2))
    x = ddeint(lambda t, x, past: -gain * x**2, x0, [0, 1], method="radau", rtol=1e-4, max_step=1)
    gradients = torch.autograd.grad(x[-1], (gain, x0), retain_graph=True)
    assert [*map(float, gradients)] == pytest.approx([-4 / 121, 1 / 121], rel=1e-4)
    with pytest.raises(InputError, match=r"create_graph=True .* method=.radau"):
        torch.autograd.grad(x[-1], gain, create_graph=True)


def test_infinite_derivative_does_not_affect_differentiable_outputs():
    """ẋ = −k·√x has the solution (√x₀ − k·t/2)², and ∂ẋ/∂x is infinite in the component at 0."""
    gain = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    x0 = torch.tensor([0.0, 1.0], dtype=torch.float64)
    options = {"method": "radau", "rtol": 1e-4, "max_step": 1.0}
    xs = ddeint(lambda t, x, past: -gain * x.sqrt(), x0, [0, 1], **options)
    assert xs[-1].tolist() == pytest.approx([0.0, 0.25], rel=1e-4)


def test_gradient_of_lag_includes_jump_from_x0():
    """ẋ = −x(t − τ) with history 1 and x₀ = 2 has x(3/2) = 2 − τ − 2s + s²/2 for s = 3/2 − τ."""
    lag = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    options = {"method": "radau", "x0": 2.0, "max_step": 1.0}
    ddeint(lambda t, x, past: -past(lag), 1.0, [0, 1.5], **options)[-1].backward()
    assert lag.grad.item() == pytest.approx(0.5)


def test_unsupported_gradients_are_refused_by_name():
    rate = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    options = {"method": "radau", "rtol": 1e-2, "max_step": 1.0}
    with pytest.raises(UnsupportedError, match=r"native engine.*radau.*gradients"):
        ddeint(lambda t, x, past: -rate * x, 1.0, [0, 1], engine="native", **options)
    xs = ddeint(lambda t, x, past: torch.where(x < 1, rate, 1.0), 0.5, [0, 1], **options)
    with pytest.raises(InputError, match=r"radau.*time of a switch"):
        xs[-1].backward()
    events = [Event(lambda t, x, past: x / 2, condition=lambda t, x, past: x - 1)]
    xs = ddeint(lambda t, x, past: rate + 0 * x, 0.5, [0, 0.3], events=events, **options)
    with pytest.raises(InputError, match=r"time of an event.*radau"):
        xs[-1].backward()


def test_gradient_passes_through_timed_event():
    """ẋ = −k·x(t − 1), and x is halved at t = 0.5, so x(1) = 1/2 − 3k/4."""
    gain = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    events = [Event(lambda t, x, past: x / 2, times=[0.5])]
    options = {"method": "radau", "events": events, "max_step": 1.0}
    ddeint(lambda t, x, past: -gain * past(1.0), 1.0, [0, 1], **options)[-1].backward()
    assert gain.grad.item() == pytest.approx(-0.75)


def test_stiff_explicit_run_advises_radau():
    func = StiffTracking(1e10, 1.0, 1.0)
    with pytest.raises(DivergenceError, match='use method="radau"'):
        ddeint(func, torch.cos, [0, 10], max_steps=1000)
    with pytest.raises(DivergenceError, match='use method="radau"'):
        ddeint(func, torch.cos, [0, 10], method="rk4", step_size=0.01)
    assert ddeint(func, torch.cos, [0, 10], method="radau")[-1] == pytest.approx(math.cos(10))


@pytest.mark.parametrize(
    ("func", "error", "message"),
    [
        (lambda t, x, past: x**2, DivergenceError, "diverged at t=1"),
        (lambda t, x, past: -past(0.5 - t), InputError, "Lags must be at least 0"),
        (lambda t, x, past: 0.5 - 2 * x.sign(), DivergenceError, "chatters"),
    ],
)
def test_failure_names_its_cause(func, error, message):
    with pytest.raises(error, match=message) as failure:
        ddeint(func, 1.0, [0, 2], method="radau", max_steps=1e4)
    assert "radau" not in str(failure.value)


def test_train_command_matches_dopri5_and_resumes(run_command):
    overrides = "experiment=hes1", "figures=false"
    expected = run_command(*overrides, "duration=1", "solver.rtol=1e-10", directory="explicit")
    assert run_command(*overrides, "duration=0.5", "solver.method=radau").status == 0
    result = run_command("resume=out", "duration=1", directory=None)
    assert result.status == 0, result.err
    with np.load("out/trajectory.npz") as trajectory:
        np.testing.assert_allclose(trajectory["plant"], expected.trajectory["plant"], rtol=1e-6)
