"""The states of a user's controller are integrated and recorded."""

import numpy as np
import pytest
import torch

from rnn_track.analysis import compute_delay_margin
from rnn_track.control import ClosedLoop, Controller, Frozen, Linear
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import ArgumentError
from rnn_track.networks import Bias, Model
from rnn_track.systems import Sines

KP = 4.0
KI = 3.0


class OffsetPlant(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return 2 + u


class CustomPI(Controller):
    """`Linear`, with the integral as a custom state."""

    uses_model = False

    def __init__(self):
        super().__init__(KP)

    def initialize_state(self, output):
        return {"integral": torch.zeros_like(output)}

    def compute_state_rates(self, inputs, error):
        return {"integral": error}

    def forward(self, inputs):
        return inputs.reference_rate - self.kp * inputs.error - KI * inputs.get_state("integral")


def make_loop(controller, **options):
    reference = Sines(1, amplitude=0.0)
    return ClosedLoop(OffsetPlant(), reference, Model(Bias(1)), controller, Frozen(), **options)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_recorded_state_matches_closed_form(engine, simulate_loop):
    """z̈ + 4ż + 3z = 2, with z(0) = 0 and ż(0) = 1."""
    t, run = simulate_loop(make_loop(CustomPI()), 2.0, engine=engine)
    expected = 2 / 3 - torch.exp(-t) / 2 - torch.exp(-3 * t) / 6
    torch.testing.assert_close(run["controller_integral"][:, 0], expected, atol=1e-7, rtol=0)


def test_custom_state_matches_builtin_integral(simulate_loop):
    options = {"start": 0.2, "input_limit": 3.0, "input_delay": 0.03}
    custom = make_loop(CustomPI(), **options)
    builtin = make_loop(Linear(KP, KI), **options)
    actual, expected = (simulate_loop(loop, 3.0)[1]["control"] for loop in (custom, builtin))
    assert expected.min() == -3
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)

    custom_sampled, builtin_sampled = (SampledLoop(loop, 0.01) for loop in (custom, builtin))
    custom_run = custom_sampled.run(300)
    np.testing.assert_allclose(custom_run["plant"], builtin_sampled.run(300)["plant"])
    np.testing.assert_allclose(
        custom_run["controller_integral"][-1],
        builtin_sampled.controller_state["integral"],
    )


def test_delay_margin_includes_custom_state():
    expected = compute_delay_margin(make_loop(Linear(KP, KI))).value
    assert compute_delay_margin(make_loop(CustomPI())).value == pytest.approx(expected, rel=1e-4)


def test_trajectory_file_contains_custom_state(run_command):
    result = run_command(
        "experiment=custom",
        f"plant._target_={__file__}:OffsetPlant",
        "network=linear",
        "~controller",
        f"+controller._target_={__file__}:CustomPI",
        "amplitude=0",
        "duration=20",
        "figures=false",
    )
    assert result.status == 0, result.err
    assert result.trajectory["controller_integral"][-1, 0] == pytest.approx(2 / KI, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("initialize_state", None, "must be a mapping"),
        ("initialize_state", {"integral": 0.0}, "must map identifiers to tensors"),
        ("compute_state_rates", {}, r"shapes \{'integral': \(1,\)\}, got \{\}"),
        ("compute_state_rates", {"integral": torch.zeros(2)}, r"got \{'integral': \(2,\)\}"),
    ],
)
def test_invalid_state_is_rejected(method, result, message):
    controller = CustomPI()
    setattr(controller, method, lambda *arguments: result)
    with pytest.raises(ArgumentError, match=rf"^controller\.{method}.*{message}"):
        make_loop(controller).history()
