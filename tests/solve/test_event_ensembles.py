"""Events in ensembles: lockstep lanes, masked lanes and CUDA."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import Ensemble, Event, Solver

MEMBER_COUNT = 11


class SampledIntegrator(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Buffer(torch.tensor(1.0, dtype=torch.float64))
        self.latency = nn.Buffer(torch.tensor(0.03, dtype=torch.float64))

    def forward(self, t, x, past):
        return {"x": past(self.latency)["u"], "u": torch.zeros_like(x["u"])}

    def update_input(self, t, x, past):
        return {"u": -self.gain * x["x"]}


class Neuron(nn.Module):
    """v fires at 1, and `charge` integrates its delayed value."""

    def __init__(self):
        super().__init__()
        self.drive = nn.Buffer(torch.tensor(1.0, dtype=torch.float64))

    def forward(self, t, x, past):
        return {"v": self.drive, "charge": past(0.31)["v"]}


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.05}])
@pytest.mark.parametrize("varies_latency", [False, True])
def test_sampled_members(options, varies_latency):
    gains = np.linspace(0.5, 3, MEMBER_COUNT)
    latencies = np.linspace(0, 0.25, MEMBER_COUNT) if varies_latency else np.full_like(gains, 0.03)
    loop = SampledIntegrator()
    solver = Solver(loop, events=[Event(loop.update_input, period=0.1)], engine="native", **options)
    ensemble = Ensemble(parameters={"gain": gains, "latency": latencies})
    x = solver({"x": 1.0, "u": 0.0}, np.linspace(0, 2, 21), ensemble=ensemble)["x"]
    for member, gain, latency in zip(x, gains, latencies, strict=True):
        expected = []
        for index in range(21):
            durations = np.clip(0.1 * (index - np.arange(index)) - latency, 0, 0.1)
            expected.append(1 - gain * durations @ expected)
        np.testing.assert_allclose(member, expected, atol=1e-12)
    kernel = solver.start({"x": 1.0, "u": 0.0}, 0, 2).kernel
    assert kernel.workspace.held_parts == [1]
    assert kernel.lockstep_library if options and not varies_latency else kernel.masked_library


def test_members_fire_at_their_own_times(device):
    drives = np.linspace(0.53, 20.11, MEMBER_COUNT)
    spike = Event(lambda t, x, past: {"v": 0.0}, condition=lambda t, x, past: x["v"] - 1)
    solver = Solver(Neuron(), events=[spike], engine="native")
    x = solver(
        {"v": 0.0, "charge": 0.0},
        [0, 10.31],
        ensemble=Ensemble(parameters={"drive": drives}, device=device),
    )
    counts, phases = np.divmod(10 * drives, 1)
    np.testing.assert_allclose(x["charge"][:, -1], (counts + phases**2) / (2 * drives), rtol=1e-9)


def test_members_terminate_or_fail_separately():
    events = [
        Event(lambda t, x, past: torch.stack([x[0], -x[1] / 2]), condition=lambda t, x, past: x[0]),
        Event(None, condition=lambda t, x, past: x[0] - 2, terminal=True),
    ]
    solver = Solver(lambda t, x, past: torch.stack([x[1], -torch.ones_like(t)]), events=events)
    speeds = np.linspace(0.5, 3, MEMBER_COUNT)
    histories = torch.tensor(np.stack([np.ones_like(speeds), speeds], 1))
    for member in solver.members(histories, [0, 20], Ensemble(histories=True)):
        speed = speeds[member.number]
        if speed**2 > 2:
            assert member.outputs[-1].tolist() == pytest.approx([2, math.sqrt(speed**2 - 2)])
        else:
            assert "accumulate" in str(member.error)
            assert member.error.time == pytest.approx(speed + 3 * math.sqrt(speed**2 + 2))
