"""The margin and the divergence status, through the command. The plant is ẋ = a x + u."""

import math

import pytest

PLANT = """
import torch

class Scalar(torch.nn.Module):
    history = [0.0]

    def __init__(self, a=0.0):
        super().__init__()
        self.a = a

    def forward(self, t, x, past, u):
        return self.a * x + u
"""
OVERRIDES = [
    "experiment=custom",
    "plant._target_=scalar.py:Scalar",
    "network=linear",
    "controller=linear",
    "law=frozen",
    "controller.kp=20",
    "controller.ki=0",
    "duration=5",
    "figures=false",
]


@pytest.fixture(autouse=True)
def write_plant_module(tmp_path):
    (tmp_path / "scalar.py").write_text(PLANT)


def test_finished_run_reports_delay_margin(run_command):
    result = run_command(*OVERRIDES, "input.delay=0.03")
    assert result.status == 0
    assert result.metrics["delay_margin"] == pytest.approx(math.pi / 40, rel=2e-3)
    assert "0.079 s of total latency (now 0.03 s)" in result.out


def test_limit_cycle_error_names_latency(run_command):
    """The margin is π/40 − dt/2 = 0.074, and the limit keeps the oscillation bounded."""
    result = run_command(*OVERRIDES, "sampling.dt=0.01", "sampling.latency=0.1", "input.limit=10")
    assert result.status == 1
    assert "sampling.latency=0.1 exceeds the loop's delay margin of 0.074" in result.err
    assert result.metrics["status"] == "diverged"
    assert "large oscillation" in result.metrics["reason"]
    assert result.trajectory["t"][-1] == 5


def test_unbounded_growth_error_names_gain(run_command):
    result = run_command(*OVERRIDES, "+plant.a=22")
    assert result.status == 1
    assert "grows without bound" in result.err
    assert "too low for this unstable plant (controller.kp=20)" in result.err


def test_ensemble_detects_slow_divergence(run_command):
    """Growth as exp(t) stays below ensemble.blow_up."""
    result = run_command(*OVERRIDES, "+plant.a={grid:[0,21]}", "ensemble.blow_up=1e9")
    assert result.metrics["members"] == 2 and result.metrics["diverged"] == 1
