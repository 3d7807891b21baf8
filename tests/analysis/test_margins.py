"""Delay margins of linear loops, whose gain crossover has a closed form."""

import math

import pytest
import torch

from rnn_track.analysis import compute_delay_margin
from rnn_track.control import ClosedLoop, Direct, Frozen, Gradient, Identifier, Linear
from rnn_track.networks import Model, Polynomial
from rnn_track.systems import Sines
from rnn_track.systems.delays import Gamma

KP = 20.0


class FirstOrderPlant(torch.nn.Module):
    """ẋ = a x + b x(t − delay) + u. The branch on x prevents tracing and vmap."""

    def __init__(self, a=0.0, b=0.0, delay=1.0, size=1):
        super().__init__()
        self.a = a
        self.b = b
        self.delay = delay
        self.history = [0.0] * size

    def forward(self, t, x, past, u):
        if x[0].item() > 1e6:
            raise ValueError("x is out of range")
        return self.a * x + self.b * past(self.delay) + u


class DoubleIntegrator(torch.nn.Module):
    history = (0.0, 0.0)
    order = 2

    def forward(self, t, x, past, u):
        return torch.cat([x[1:], u])


def make_loop(plant, controller=None, law=None, **options):
    size = len(plant.history)
    order = getattr(plant, "order", 1)
    network = Model(Polynomial(size, degree=1), order=order)
    reference = Sines(size // order)
    controller = controller or Linear(KP, ki=0.0)
    return ClosedLoop(plant, reference, network, controller, law or Frozen(), **options)


def compute_pi_margin(kp, ki):
    """Return the delay margin of L(s) = (kp s + ki)/s²."""
    crossover = math.sqrt((kp**2 + math.sqrt(kp**4 + 4 * ki**2)) / 2)
    return math.atan(kp * crossover / ki) / crossover


def assert_delay_margin(loop, expected, **options):
    assert compute_delay_margin(loop, **options).value == pytest.approx(expected, rel=2e-3)


def test_gamma_kernel_is_linearized_as_a_point_delay_at_its_mean():
    class GammaPlant(FirstOrderPlant):
        kernel = Gamma(mean=0.1)

        def forward(self, t, x, past, u):
            return self.b * self.kernel(t, x, past) + u

    expected = compute_delay_margin(make_loop(FirstOrderPlant(b=-8.0, delay=0.1))).value
    assert expected != pytest.approx(math.pi / (2 * KP), rel=0.05)  # the margin without that term
    assert_delay_margin(make_loop(GammaPlant(b=-8.0)), expected)


def test_integrator_margin_under_p_control_matches_closed_form():
    assert_delay_margin(make_loop(FirstOrderPlant()), math.pi / (2 * KP))
    assert_delay_margin(make_loop(FirstOrderPlant()), math.pi / (2 * KP) - 0.005, dt=0.01)
    assert_delay_margin(
        make_loop(FirstOrderPlant(size=2), input_gain=[1.0, 3.0]), math.pi / (6 * KP)
    )


def test_integrator_margin_under_pi_control_matches_closed_form():
    assert_delay_margin(
        make_loop(FirstOrderPlant(), Linear(KP, 100.0)), compute_pi_margin(KP, 100.0)
    )


@pytest.mark.parametrize("a", [-10.0, 10.0])
def test_first_order_plant_margin_matches_closed_form(a):
    expected = math.acos(a / KP) / math.sqrt(KP**2 - a**2)
    assert_delay_margin(make_loop(FirstOrderPlant(a)), expected)
    assert_delay_margin(make_loop(FirstOrderPlant(b=a, delay=1e-6)), expected)


def test_second_order_plant_margin_matches_closed_form():
    """u = −Λ q̇ − kp (q̇ + Λ q), with Λ = 5."""
    assert_delay_margin(make_loop(DoubleIntegrator()), compute_pi_margin(KP + 5, 5 * KP))


@pytest.mark.parametrize("keyword", ["input_lag", "sensor_filter"])
def test_margin_includes_first_order_lag(keyword):
    lag = 0.04
    crossover = math.sqrt((math.sqrt(1 + 4 * (KP * lag) ** 2) - 1) / 2) / lag
    expected = (math.pi / 2 - math.atan(lag * crossover)) / crossover
    assert_delay_margin(make_loop(FirstOrderPlant(), **{keyword: lag}), expected)


def test_gradient_law_has_margin_of_integral_control():
    """With φ = x at x = 2, ki = γ φ² = 300."""
    loop = make_loop(FirstOrderPlant(), Direct(KP), Gradient(75.0))
    signals = {
        "t": torch.arange(4.0),
        "plant": torch.full((4, 1), 2.0),
        "control": torch.zeros(4, 1),
    }
    assert_delay_margin(loop, compute_pi_margin(KP, 300.0), signals=signals)


def test_unstable_loop_has_zero_margin():
    margin = compute_delay_margin(make_loop(FirstOrderPlant(a=30.0)))
    assert margin.value == 0 and "even with no latency, lag or sampling" in margin.reason
    margin = compute_delay_margin(make_loop(FirstOrderPlant(), Linear(KP, 1000.0), input_lag=0.1))
    assert margin.value == 0 and margin.reason.startswith("lag or sampling")


def test_undefined_margin_reports_reason():
    for loop, expected in (
        (make_loop(FirstOrderPlant(), Identifier(), Gradient()), "identifier"),
        (make_loop(FirstOrderPlant(size=25)), "25 states"),
        (make_loop(FirstOrderPlant(a=-30.0)), "never crosses 1"),
    ):
        margin = compute_delay_margin(loop)
        assert margin.value is None and expected in margin.reason
