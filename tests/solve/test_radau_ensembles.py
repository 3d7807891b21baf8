"""The implicit method in ensembles: masked SIMD lanes, an emulated GPU and a real one."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import Ensemble, Event, Solver
from rnn_track.solve.native import ensemble_gpu
from rnn_track.solve.native.masked_batch import MaskedBatch

MEMBER_COUNT = 11


class CoupledTracking(nn.Module):
    """The errors from (cos t, sin t) decay through a delayed term, so they stay 0."""

    def __init__(self):
        super().__init__()
        self.damping = nn.Buffer(torch.tensor(1e6, dtype=torch.float64))
        self.lag = nn.Buffer(torch.tensor(1.0, dtype=torch.float64))

    def forward(self, t, x, past):
        error = x - compute_reference(t)
        delayed_error = past(self.lag) - compute_reference(t - self.lag)
        feedback = error + error**3 - 0.5 * delayed_error.flip(0)
        return compute_reference(t + math.pi / 2) - self.damping * feedback


def compute_reference(t):
    return torch.stack([t.cos(), t.sin()], -1)


def test_members_with_different_stiffness_and_lags(device, monkeypatch):
    batches = []
    run_members = MaskedBatch._run_members
    monkeypatch.setattr(
        MaskedBatch, "_run_members", lambda batch: batches.append(run_members(batch)) or batches[-1]
    )
    parameters = {
        "damping": np.logspace(0, 8, MEMBER_COUNT),
        "lag": np.resize([1.0, 0.0, 1e-6, 0.03], MEMBER_COUNT),
    }
    times = torch.linspace(0, 3, 31, dtype=torch.float64)
    solver = Solver(CoupledTracking(), method="radau", engine="native")
    xs = solver(compute_reference, times, ensemble=Ensemble(parameters=parameters, device=device))
    torch.testing.assert_close(xs, compute_reference(times).expand_as(xs), rtol=0, atol=3e-7)
    assert batches and not np.concatenate(batches).any()  # every member finished in its batch


def test_members_with_events_match_closed_form(device):
    """x decays at the rate 1e5 for 1e-5 after its last reset, to `level` = 2·x₀."""

    def compute_rates(t, x, past):
        return {"x": -1e5 * x["x"], "level": torch.zeros_like(x["level"])}

    events = [Event(lambda t, x, past: {"x": x["level"]}, period=0.25)]
    levels = torch.linspace(1, 2, MEMBER_COUNT, dtype=torch.float64)
    solver = Solver(compute_rates, method="radau", events=events, engine="native")
    ensemble = Ensemble(histories=True, device=device)
    xs = solver({"x": levels / 2, "level": levels}, [0, 0.50001], ensemble=ensemble)
    torch.testing.assert_close(xs["x"][:, -1], levels / math.e, rtol=1e-6, atol=0)


def test_generated_cuda_source_compiles():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    run = Solver(CoupledTracking(), method="radau").start(compute_reference, 0, 1)
    source = ensemble_gpu.generate_cuda_program(run.kernel, run.equation).source
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (nvrtc.nvrtcResult.NVRTC_SUCCESS,)
