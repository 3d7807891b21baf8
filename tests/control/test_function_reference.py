"""A Python function of time as the reference, against `Sines` and closed forms."""

import math

import numpy as np
import pytest
import torch

from rnn_track.analysis import compute_delay_margin
from rnn_track.control import ClosedLoop, Direct, Feedforward, Frozen, Gradient, Linear
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import ArgumentError
from rnn_track.networks import Activations, Bias, Model
from rnn_track.systems import Sines

FREQUENCIES = torch.tensor([1.0, 1.7], dtype=torch.float64)
ENGINES = ["native", "torchdiffeq"]


class IntegratorPlant(torch.nn.Module):
    """ẋ = u, or q̈ = u, with two outputs."""

    def __init__(self, order=1):
        super().__init__()
        self.order = order
        self.history = (0.5,) * (2 * order)

    def forward(self, t, x, past, u):
        return torch.cat([x[2:], u])


def make_pi_loop(reference, order=1):
    network = Model(Bias(2 * order), order=order)
    return ClosedLoop(IntegratorPlant(order), reference, network, Linear(4.0, 0.0), Frozen())


def make_equivalent_loops(order):
    """Return loops with a function and with the equal `Sines`, which read r at three delays."""
    sines = Sines(2, frequency=FREQUENCIES, ratios=1.0, shares=1.0, phases=0.0)
    loops = []
    for reference in (lambda t: torch.sin(FREQUENCIES * t), sines):
        features = Activations(2 * order, delay=[0.0, 0.1, 0.2])
        network = Model(features, weights=0.3, scale=1.0, order=order)
        parts = IntegratorPlant(order), reference, network, Feedforward(), Gradient(1.0)
        loops.append(ClosedLoop(*parts))
    return loops


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("order", [1, 2])
def test_function_reference_matches_sines(order, engine, simulate_loop):
    options = {"engine": engine, "method": "euler", "step_size": 0.01}
    actual, expected = (
        simulate_loop(loop, 0.4, **options)[1] for loop in make_equivalent_loops(order)
    )
    torch.testing.assert_close(actual, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("order", [1, 2])
def test_function_reference_matches_sines_in_sampled_loop(order):
    actual, expected = (SampledLoop(loop, 0.01).run(200) for loop in make_equivalent_loops(order))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-10)


@pytest.mark.parametrize("engine", ENGINES)
def test_scalar_function_gives_exponential_error_decay(engine, simulate_loop):
    """With the exact ṙ as feedforward, ė = −4e."""
    t, run = simulate_loop(make_pi_loop(lambda t: torch.sin(3 * t)), 1.0, engine=engine)
    expected = torch.sin(3 * t) + 0.5 * torch.exp(-4 * t)
    torch.testing.assert_close(run["plant"], expected[:, None].expand(-1, 2), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("function", "value", "rate", "acceleration"),
    [
        (lambda t: 2, [2, 2], [0, 0], [0, 0]),
        (lambda t: np.array([1.0, 3.0]), [1, 3], [0, 0], [0, 0]),
        (lambda t: t, [2, 2], [1, 1], [0, 0]),
        (lambda t: [t**3, 0.1], [8, 0.1], [12, 0], [12, 0]),
        (lambda t: torch.stack([t * t, -t]), [4, -2], [4, -1], [2, 0]),
        (lambda t: t.mul_(3), [6, 6], [3, 3], [0, 0]),
        (lambda t: torch.where(t < 1, 0.0, t * t), [4, 4], [4, 4], [2, 2]),
    ],
    ids=["number", "array", "identity", "list", "stack", "in_place", "discontinuous"],
)
def test_derivatives_match_closed_form(function, value, rate, acceleration, simulate_loop):
    loop = make_pi_loop(function, order=2)
    t = torch.tensor(2.0, dtype=torch.float64)
    for derivative, expected in enumerate((value, rate, acceleration)):
        assert loop.reference(t, derivative).tolist() == expected
        assert loop.reference(t.repeat(3), derivative).tolist() == [expected] * 3
    _, run = simulate_loop(loop, 6.0, step=2.0, engine="native", jumps=[1.0])
    assert run["reference"][1].tolist() == pytest.approx(value)
    assert run["error"][-1].abs().max() < 1e-6


@pytest.mark.parametrize("make_value", [float, torch.tensor], ids=["float", "tensor"])
def test_native_engine_reads_changed_closure(make_value, simulate_loop):
    settings = {"frequency": make_value(1.0)}
    loop = make_pi_loop(lambda t: torch.sin(settings["frequency"] * t))
    for frequency in (1.0, 2.0, 3.0):
        settings["frequency"] *= frequency / float(settings["frequency"])
        t, run = simulate_loop(loop, 1.0, engine="native")
        expected = torch.sin(frequency * t) + 0.5 * torch.exp(-4 * t)
        torch.testing.assert_close(run["plant"][:, 0], expected, atol=1e-7, rtol=0)


def test_function_reference_supports_scale_calibration_and_delay_margin():
    network = Model(Activations(2), scale="auto")
    parts = IntegratorPlant(), lambda t: 3 + torch.sin(t), network, Direct(), Frozen()
    loop = ClosedLoop(*parts, survey=20 * math.pi)
    assert network.centre.tolist() == pytest.approx([3, 3], abs=0.01)
    assert network.scale.tolist() == pytest.approx([0.5**0.5] * 2, abs=0.01)
    assert compute_delay_margin(loop).value == pytest.approx(math.pi / 40, rel=2e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (math.sin, "only torch operations"),
        (lambda t: t + math.sin(t), "only torch operations"),
        (np.sin, "only torch operations"),
        (lambda t: torch.tensor([t, 2 * t]), "only torch operations"),
        (lambda t: t if t < 1000 else math.sin(t), "only torch operations"),
        (lambda t: t + torch.rand(()), "only torch operations"),
        (lambda: 1.0, "one tensor t"),
        (lambda t: t.detach().sin(), "be differentiable"),
        (lambda t: t.sqrt(), "finite at t=0"),
        (lambda t: t.expand(3), r"scalar or shape \(2,\), got shape \(3,\)"),
        (lambda t: t.expand(2, 1), r"scalar or shape \(2,\), got shape \(2, 1\)"),
        (lambda t: None, "real numbers"),
        (None, "a function of time"),
    ],
)
def test_invalid_function_is_rejected(function, message):
    with pytest.raises(ArgumentError, match=f"^reference must.*{message}"):
        make_pi_loop(function)
