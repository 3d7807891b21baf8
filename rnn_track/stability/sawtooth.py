"""The search for a time-varying delay that destabilizes a member below the constant-delay limit.

A waveform is a row (h, depth, dwell, rise rate, fall rate). In units of h, the delay rises from
1 − depth to 1, stays there for the time `dwell`, and falls back.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import DivergenceError
from rnn_track.solve import Past, Solver
from rnn_track.stability.lmi import Array
from rnn_track.stability.roots import LinearMember
from rnn_track.stability.system import Claim
from rnn_track.stability.witness import Witness

MAX_STATES = 12
MAX_STIFFNESS = 100  # delay × root bound, which sets the number of steps
JUMP_RATE = 20.0  # the finite rate that approximates a jump
DEPTHS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)  # as fractions of the range of delays
DWELL_TIMES = (0.0, 0.15, 0.35, 0.6, 1.0)
DELAYS_PER_BATCH = 6
PERTURBATION_SCALES = (0.3, 0.15, 0.08, 0.0)  # of the next batch, around each batch's best shape
MIN_GROWTH_FACTOR = 100.0  # in each of the last two quarters of the confirming simulation


class SawtoothDelaySystem(nn.Module):
    """One copy of `member` for each row of `waveforms`, in time units of that copy's delay h."""

    def __init__(self, member: LinearMember, waveforms: Array) -> None:
        super().__init__()
        self.undelayed = nn.Buffer(torch.tensor(member.undelayed))
        self.delayed = nn.Buffer(torch.tensor(member.delayed))
        self.fractions = nn.Buffer(torch.tensor(member.end_fractions))
        self.waveforms = nn.Buffer(torch.tensor(waveforms.T))

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        h, depth, dwell, rise_rate, fall_rate = self.waveforms
        period = depth / rise_rate + dwell + depth / fall_rate
        phase = t - period * torch.floor(t / period)
        triangle = torch.minimum(rise_rate * phase, fall_rate * (period - phase))
        delay = 1 - depth + torch.minimum(triangle, depth)
        rate = x @ self.undelayed.T
        for fraction, matrix in zip(self.fractions, self.delayed, strict=True):
            rate = rate + past(fraction * delay.clamp(0, 1), index=torch.arange(len(x))) @ matrix.T
        return h[:, None] * rate


class _WaveformCandidate(NamedTuple):
    waveform: Array
    growth_rate: float  # estimated by a short fixed-step simulation


def find_sawtooth_witness(
    member: LinearMember, claim: Claim, certified_delay: float
) -> Witness | None:
    """Return the shortest delay from `certified_delay` to `claim.longest` that diverges."""
    system = member.system
    max_delay = min(claim.longest, 4 * certified_delay, MAX_STIFFNESS / member.root_bound)
    is_supported = not system.has_distributed_delay and system.size <= MAX_STATES
    if not is_supported or not 0 < certified_delay < max_delay:
        return None
    if min(DEPTHS) / claim.rate > 10:  # too slow to complete a period within the simulation
        return None
    candidates = _find_unstable_waveforms(member, claim, certified_delay, max_delay)
    for waveform, estimate in sorted(candidates, key=lambda candidate: candidate.waveform[0]):
        duration = min(max(8 * math.log(MIN_GROWTH_FACTOR) / estimate, 80.0), 8000.0)
        growth_rates = _measure_growth_rates(member, waveform[None], duration, is_adaptive=True)[
            :, 0
        ]
        if (growth_rates * duration / 4 > math.log(MIN_GROWTH_FACTOR)).all():
            h, depth, dwell, rise_rate, fall_rate = map(float, waveform)
            shape = h * np.array([1 - depth, depth / rise_rate, dwell, depth / fall_rate])
            root = complex(growth_rates[-1] / h)
            return Witness(h, member.slopes, member.amplification, root, tuple(shape.tolist()))
    return None


def _find_unstable_waveforms(
    member: LinearMember, claim: Claim, min_delay: float, max_delay: float
) -> list[_WaveformCandidate]:
    """Return the waveforms that appear unstable, from a grid and its random refinements."""
    rise_rate = min(claim.rate, 1.0)  # at a rate of 1, the delayed value is constant
    fall_rate = min(claim.rate, JUMP_RATE)
    rates = sorted({(0.8 * rise_rate,) * 2, (rise_rate,) * 2, (rise_rate, fall_rate)})
    grid = product(DEPTHS, DWELL_TIMES, rates)
    shapes = np.array([(depth, dwell, *pair) for depth, dwell, pair in grid])
    rng = np.random.default_rng(0)
    lower = min_delay
    upper = max_delay
    candidates = []
    for scale in PERTURBATION_SCALES:
        delays = np.linspace(lower, upper, DELAYS_PER_BATCH + 1)[1:]
        waveforms = np.array(
            [
                (h, depth * (1 - claim.shortest / h), *rest)
                for h in delays
                for depth, *rest in shapes
            ]
        )
        growth_rates = _measure_growth_rates(member, waveforms, 80.0, is_adaptive=False)[-1]
        growth_rates = growth_rates.reshape(DELAYS_PER_BATCH, -1)
        unstable_indices = np.flatnonzero(growth_rates.max(axis=1) > 0.005)
        for i in unstable_indices[:2]:
            waveform = waveforms[i * len(shapes) + growth_rates[i].argmax()]
            candidates.append(_WaveformCandidate(waveform, growth_rates[i].max()))
        # A resonance is narrower than the grid, so refine around the best shape, at shorter delays.
        first = unstable_indices[0] if len(unstable_indices) else DELAYS_PER_BATCH - 1
        factors = np.exp(scale * rng.normal(size=shapes.shape))
        factors[0] = 1
        best_shape = shapes[growth_rates[first].argmax()]
        shapes = np.minimum(best_shape * factors, (1, np.inf, *rates[-1]))
        lower = max(min_delay, delays[first] - (upper - lower) / 2)
        upper = delays[first]
    return candidates


def _measure_growth_rates(
    member: LinearMember, waveforms: Array, duration: float, is_adaptive: bool
) -> Array:
    """Return the growth rate of max |x| into the third and the last quarter, shape (2, batch)."""
    field = SawtoothDelaySystem(member, waveforms)
    step_size = 1 / max(16, math.ceil(waveforms[:, 0].max() * member.root_bound))
    solver = Solver(field) if is_adaptive else Solver(field, method="rk4", step_size=step_size)
    initial_state = np.random.default_rng(0).normal(size=member.system.size)
    history = initial_state * np.ones((len(waveforms), 1))
    t = torch.linspace(0, duration, 800, dtype=torch.float64)
    try:
        with torch.no_grad():
            xs = solver(torch.tensor(history), t)
    except DivergenceError:  # an overflow gives no rate to report
        return np.zeros((2, len(waveforms)))
    peaks = np.abs(xs.numpy()).reshape(4, -1, *history.shape).max(axis=(1, 3))
    return np.diff(np.log(np.maximum(peaks[1:], 1e-300)), axis=0) / (duration / 4)
