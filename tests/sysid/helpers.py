"""Signal generators and small functions that the identification tests share."""

import numpy as np
from scipy.signal import lfilter

from rnn_track.sysid import predict

FIRST_ORDER_DIAGRAM = [
    {"kind": "input", "channel": 0, "direct": False},
    {"kind": "first_order", "time": 4.0},
]


def make_steps(sample_count, seed, low=-1.0, high=1.0, max_duration=30):
    """Return a piecewise constant signal with random levels and durations."""
    rng = np.random.default_rng(seed)
    levels = rng.uniform(low, high, sample_count)
    durations = rng.integers(3, max_duration, sample_count)
    return np.repeat(levels, durations)[:sample_count]


def simulate_lag(u, gain, time_constant, dead_time):
    """Return the exact zero-order-hold response of a first-order lag with an integer dead time."""
    pole = np.exp(-1 / time_constant)
    return lfilter([0] * (dead_time + 1) + [gain * (1 - pole)], [1, -pole], u)


def make_noise(shape, std, seed=0):
    return std * np.random.default_rng(1000 + seed).normal(size=shape)


def compute_rmse(model, log):
    return np.sqrt(np.nanmean([run.residual**2 for run in predict(model, log)]))
