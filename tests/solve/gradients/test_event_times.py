"""Gradients through resets and event times, against closed forms and finite differences."""

import math

import numpy as np
import pytest
import torch

from rnn_track import Event, InputError, Solver, ddeint
from rnn_track.solve.native import gradient


def make_leaves(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def compute_gradients(output, leaves):
    return [float(value) for value in torch.autograd.grad(output, leaves, materialize_grads=True)]


def compute_differences(solve, leaves, step=1e-5):
    """Return central differences of the forward solution, which the closed forms verify."""
    differences = []
    with torch.no_grad():
        for leaf in leaves:
            values = []
            for change in (step, -2 * step):
                leaf += change
                values.append(float(solve()))
            leaf += step
            differences.append((values[0] - values[1]) / (2 * step))
    return differences


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.3}])
def test_a_mode_switch_at_a_threshold(engine, options):
    """x(2) = c + b(2 − c/a)."""
    a, b, c = leaves = make_leaves(2.0, 3.0, 1.0)

    def field(t, x, past):
        return {"x": a + (b - a) * x["mode"], "mode": torch.zeros_like(x["mode"])}

    switch = Event(lambda t, x, past: {"mode": 1.0}, condition=lambda t, x, past: x["x"] - c)
    history = {"x": 0.0, "mode": 0.0}
    x = ddeint(field, history, [0, 2], events=[switch], engine=engine, **options)
    assert compute_gradients(x["x"][-1], leaves) == pytest.approx([0.75, 1.5, -0.5], rel=1e-6)


@pytest.mark.parametrize("threshold", [0.5, 1.0], ids=["separate", "coincident"])
def test_an_event_beside_a_switch_of_the_field(threshold):
    a, b = leaves = make_leaves(2.0, 3.0)
    event = Event(None, condition=lambda t, x, past: x - threshold)
    x = ddeint(lambda t, x, past: torch.where(x < 1, a, b), 0.0, [0, 2], events=[event])
    assert compute_gradients(x[-1], leaves) == pytest.approx([0.75, 1.5], rel=1e-5)


def test_periodic_resets(engine):
    """x(1) = (r·exp(−k/4))⁴·r·x0, and x(0) = r·x0."""
    k, r, x0 = leaves = make_leaves(0.7, 1.5, 2.0)
    events = [Event(lambda t, x, past: r * x, period=0.25)]
    x = ddeint(lambda t, x, past: -k * x, x0, [0, 0.6, 1], events=events, engine=engine)
    expected = x0 * (r + r**3 * torch.exp(-0.6 * k) + r**5 * torch.exp(-k))
    assert compute_gradients(x.sum(), leaves) == pytest.approx(compute_gradients(expected, leaves))


def test_time_and_state_of_a_terminal_event(engine):
    gravity, height, restitution = leaves = make_leaves(9.81, 1.0, 0.8)

    def bounce(t, x, past):
        return torch.stack([x[0], -restitution * x[1]])

    events = [
        Event(bounce, condition=lambda t, x, past: x[0], direction=-1),
        Event(None, condition=lambda t, x, past: x[1], direction=-1, terminal=True),
        Event(None, condition=lambda t, x, past: x[1], direction=-1),
    ]
    solver = Solver(
        lambda t, x, past: torch.stack([x[1], -gravity]),
        events=events,
        observe=lambda t, x, past: t + x[0],
        engine=engine,
    )
    output = solver(torch.stack([height, 0 * height]), [0, 2, 3e3])[1:].mean()
    expected = (1 + restitution) * (2 * height / gravity).sqrt() + restitution**2 * height
    assert compute_gradients(output, leaves) == pytest.approx(compute_gradients(expected, leaves))
    assert solver.event_times[0].tolist() == pytest.approx([math.sqrt(2 / 9.81)])


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_lag_delivers_a_moving_jump(engine, is_timed):
    """u steps to `height` at s = 1/rate, so y(3) = height·(3 − s − lag)."""
    rate, height, lag = leaves = make_leaves(2.0, 1.5, 0.7)

    def field(t, x, past):
        return {"clock": rate, "u": torch.zeros_like(x["u"]), "y": past(lag)["u"]}

    trigger = {"times": [0.5]} if is_timed else {"condition": lambda t, x, past: x["clock"] - 1}
    events = [Event(lambda t, x, past: {"u": height}, **trigger)]
    x = ddeint(field, dict.fromkeys(("clock", "u", "y"), 0.0), [0, 3], events=events, engine=engine)
    expected = [0 if is_timed else 1.5 / 4, 1.8, -1.5]
    assert compute_gradients(x["y"][-1], leaves) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("segment_bytes", [30_000_000, 1], ids=["one segment", "recomputed"])
def test_a_delayed_neuron_matches_differences(monkeypatch, segment_bytes):
    monkeypatch.setattr(gradient, "MIN_SEGMENT_BYTES", segment_bytes)
    drive, weight, lag, threshold = leaves = make_leaves(2.0, 0.4, 0.83, 1.0)
    events = [
        Event(
            lambda t, x, past: 0.2 * past(0.1) + 0.05 * torch.sin(t),
            condition=lambda t, x, past: x + 0.1 * past(0.05) - threshold,
            direction=1,
        ),
        Event(lambda t, x, past: x * (1 - 0.1 * weight), period=1.1),
    ]
    solver = Solver(
        lambda t, x, past: drive - x - weight * past(lag).tanh(), events=events, rtol=1e-10
    )

    def solve():
        return solver(lambda t: 0.1 * torch.cos(t), np.linspace(0, 4.4, 9)).square().sum()

    actual = compute_gradients(solve(), leaves)
    assert solver.engine == "native"
    assert len(solver.event_times[0]) > 4
    assert actual == pytest.approx(compute_differences(solve, leaves), rel=1e-4)


def test_the_gradient_of_a_tie_is_refused():
    (rates,) = make_leaves([1.0, 1.0])
    spike = Event(lambda t, x, past: x - (x > 1).double(), condition=lambda t, x, past: x.max() - 1)
    x = ddeint(lambda t, x, past: rates, [0.0, 0.0], [0, 1.5], events=[spike], engine="torchdiffeq")
    with pytest.raises(InputError, match="tie"):
        x[-1, 0].backward()


def test_a_condition_that_a_delayed_jump_triggers():
    """The second event fires at 1/rate + lag, and stores that time."""
    rate, lag = leaves = make_leaves(2.0, 0.7)

    def field(t, x, past):
        return {"clock": rate, "spikes": 0 * x["spikes"], "time": 0 * x["time"]}

    events = [
        Event(lambda t, x, past: {"spikes": 1.0}, condition=lambda t, x, past: x["clock"] - 1),
        Event(
            lambda t, x, past: {"time": t}, condition=lambda t, x, past: past(lag)["spikes"] - 0.5
        ),
    ]
    x = ddeint(field, dict.fromkeys(("clock", "spikes", "time"), 0.0), [0, 3], events=events)
    assert compute_gradients(x["time"][-1], leaves) == pytest.approx([-0.25, 1], rel=1e-6)


@pytest.mark.parametrize(
    ("field", "condition", "message"),
    [
        (lambda t, x, past: 1 + 0 * x, lambda t, x, past: (x - 1).sign(), "jumps across zero"),
        (lambda t, x, past: 1 + past(1 + t / 9), lambda t, x, past: x - 1, "variable lag"),
        (lambda t, x, past: 1 + past.derivative(1.0), lambda t, x, past: x - 1, "past.derivative"),
    ],
)
def test_unsupported_gradients_are_refused(field, condition, message):
    (x0,) = make_leaves(0.2)
    x = ddeint(field, x0, [0, 1.5], events=[Event(lambda t, x, past: x + 1, condition=condition)])
    with pytest.raises(InputError, match=message):
        x[-1].backward()


def test_a_refusal_reaches_a_parameter_that_only_moves_a_time():
    (threshold,) = make_leaves(1.0)
    event = Event(lambda t, x, past: 2 * x, condition=lambda t, x, past: x - threshold)
    options = {"method": "radau", "engine": "torchdiffeq", "max_step": math.inf}
    x = ddeint(lambda t, x, past: torch.ones_like(x), 0.5, [0, 1], events=[event], **options)
    with pytest.raises(InputError, match="radau"):
        torch.autograd.grad(x[-1] + threshold**2, threshold)
