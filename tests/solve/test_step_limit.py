"""Steps do not pass over a pulse that the outputs could show."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from torch import nn

from rnn_track import Ensemble, InputError, Solver, ddeint
from rnn_track.solve.native import gradient

# The fine intervals follow an output that a long step would pass.
IRREGULAR_TIMES = np.r_[0, 10, 20, np.linspace(30.3, 30.8, 51), 100]


class Pulse(nn.Module):
    """A unit pulse, plus a delayed term that keeps the stored past in use."""

    def __init__(self, start, width, feedback=0.0):
        super().__init__()
        self.start = nn.Buffer(torch.tensor(start, dtype=torch.float64))
        self.width = width
        self.feedback = feedback
        self.height = nn.Parameter(torch.ones((), dtype=torch.float64), requires_grad=False)

    def forward(self, t, x, past):
        is_active = (t > self.start) & (t < self.start + self.width)
        return self.height * is_active - self.feedback * past(7.0)


def test_smooth_pulse_from_rest_matches_quadrature():
    def compute_input(s):
        return math.exp(-((s - 50) ** 2))

    def convolve(function, t):
        return quad(lambda s: math.exp(s - t) * function(s), 40, t)[0]

    def compute_response(t, depth=7):
        """The method of steps in closed form: Σ (−0.2)ᵏ (t − k − s)ᵏ/k! e^(−(t − k − s)) ∗ u."""
        return sum(
            (-0.2) ** k
            / math.factorial(k)
            * convolve(lambda s, k=k: (t - k - s) ** k * compute_input(s), t - k)
            for k in range(depth)
        )

    def compute_rate(t, x, past):
        return -x - 0.2 * past(1.0) + torch.exp(-((t - 50) ** 2))

    for atol in (None, 1e-9):
        xs = ddeint(compute_rate, 0.0, np.linspace(0, 100, 1001), atol=atol)
        assert xs[505].item() == pytest.approx(compute_response(50.5), abs=1e-6)


def test_pulse_of_one_output_interval_is_found_at_any_time():
    starts = torch.from_numpy(np.random.default_rng(0).uniform(1, 99, 64))
    ensemble = Ensemble(parameters={"start": starts})
    xs = ddeint(Pulse(0.0, 0.1), 1.0, np.linspace(0, 100, 1001), ensemble=ensemble)
    np.testing.assert_allclose(xs[:, -1], 1.1, atol=1e-4)


def test_pulse_is_found_between_two_outputs(engine):
    assert ddeint(Pulse(30.0, 2.0), 0.0, [0, 100], engine=engine)[-1] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("start", [30.32, 30.55])
def test_pulse_is_found_where_outputs_become_dense(start, engine):
    xs = ddeint(Pulse(start, 0.011), 0.0, IRREGULAR_TIMES, engine=engine)
    assert xs[-1].item() == pytest.approx(0.011, rel=1e-3)


def test_chunks_and_snapshots_equal_one_call(engine):
    solver = Solver(Pulse(30.32, 0.011, feedback=0.01), engine=engine, rtol=1e-5)
    times = np.delete(IRREGULAR_TIMES, np.s_[12:-1])
    expected = solver(1.0, times)
    snapshot = solver.start(1.0, 0, 100).get_snapshot()
    chunks = []
    for first, last in pairwise([0, 2, 4, 5, 9, len(times)]):
        run = solver.start(1.0, 0, 100)
        run.restore_snapshot(snapshot)
        chunks.append(run.advance(times[first:last]))
        snapshot = run.get_snapshot()
    assert torch.equal(torch.cat(chunks), expected)


@pytest.mark.parametrize("segment_bytes", [1, 30_000_000])
def test_gradient_is_correct_after_undone_steps(segment_bytes, monkeypatch):
    monkeypatch.setattr(gradient, "MIN_SEGMENT_BYTES", segment_bytes)
    times = torch.from_numpy(np.r_[0, np.sort(np.random.default_rng(1).uniform(0, 1, 200) ** 3)])
    rate = torch.tensor(-0.5, dtype=torch.float64, requires_grad=True)
    ddeint(lambda t, x, past: rate * x, 1.0, times).sum().backward()
    assert rate.grad.item() == pytest.approx((times * (-0.5 * times).exp()).sum().item(), rel=1e-7)


def test_explicit_max_step_replaces_default(engine):
    def count_steps(max_step):
        run = Solver(lambda t, x, past: 0 * x, max_step=max_step, engine=engine).start(1.0, 0, 1)
        run.advance(np.linspace(0, 1, 201))
        return run.steps

    assert count_steps(math.inf) < 10
    assert 25 <= count_steps(0.04) < 35
    assert count_steps(None) > 100


@pytest.mark.parametrize(
    "options",
    [{"max_step": 0}, {"max_step": math.nan}, {"max_step": 1, "method": "rk4", "step_size": 0.1}],
)
def test_invalid_max_step_is_rejected(options):
    with pytest.raises(InputError, match="max_step must"):
        Solver(Pulse(0.0, 1.0), **options)
