"""Signals with known growth, and stable ones that resemble them."""

import tracemalloc

import numpy as np
import pytest

from rnn_track.analysis import detect_divergence
from rnn_track.errors import InputError

T = np.linspace(0, 40, 4001)
UNITS = (1e-6, 1.0, 1e6)
SINE = np.sin(T)
ZERO = np.zeros_like(T)
SQUARE = np.where(T % 4 < 2, 1.0, -1.0)
NOISE = np.random.default_rng(0).standard_normal(len(T))


def make_signals(reference, error, control=None):
    control = 1 - 20 * error if control is None else control
    columns = {"plant": reference + error, "reference": reference, "control": control}
    return {"t": T} | {name: column[:, None] for name, column in columns.items()}


def make_damped_oscillation(elapsed, decay_rate):
    return (elapsed >= 0) * np.exp(-decay_rate * np.abs(elapsed)) * np.cos(25 * elapsed)


DIVERGED = {
    "exponential": (SINE, 1e-3 * np.exp(0.3 * T), "without bound"),
    "linear drift": (SINE, T, "without bound"),
    "late exponential": (SINE, np.exp(2 * (T - 38)), "without bound"),
    "growing oscillation": (SINE, np.exp(0.5 * T) * np.sin(30 * T), "without bound"),
    "overflow": (SINE, np.where(T < 30, 0, np.inf), "non-finite at t=30"),
    "limit cycle": (SINE, 0.4 * np.sin(30 * T), "oscillation"),
    "limit cycle at an offset": (300 + ZERO, 10 * np.sin(30 * T), "oscillation"),
    "small reference": (0.01 * SINE, 0.01 * np.sin(30 * T), "oscillation"),
    "limit cycle under steps": (SQUARE, np.sin(30 * T), "oscillation"),
    "late limit cycle": (SINE, (T > 36) * np.sin(30 * T), "oscillation"),
    "broadband oscillation": (SINE, 5 * np.sin(5 * T + T**2), "oscillation"),
    "bursts": (SINE, (T % 8 < 2) * (3 - T / 20) * np.sin(60 * T), "oscillation"),
}
STABLE = {
    "poor tracking": (SINE, 0.5 * np.cos(T) + 0.2 * np.sin(3 * T)),
    "noise": (SINE, 0.3 * NOISE),
    "noise at a zero reference": (ZERO, 0.1 * (T > 0) * NOISE),
    "quantisation": (SINE, 0.02 * np.sign(np.sin(40 * T))),
    "ringing after steps": (SQUARE, -2 * SQUARE * make_damped_oscillation(T % 2, 3.0)),
    "large initial error": (0.01 * SINE, 0.5 * np.exp(-5 * T)),
    "initial transient": (ZERO, make_damped_oscillation(T, 0.05)),
    "saturation": (10 * SINE, np.clip(10 * SINE, -1, 1) - 10 * SINE),
    "convergence to an offset": (0.01 * SINE, 1 - np.exp(-T / 20)),
    "late change": (SINE, 2 * make_damped_oscillation(T - 38.5, 2.0)),
    "exact tracking": (ZERO, ZERO),
}


@pytest.mark.parametrize("name", DIVERGED)
def test_divergence_is_detected_in_any_unit(name):
    reference, error, expected = DIVERGED[name]
    for unit in UNITS:
        assert expected in detect_divergence(make_signals(unit * reference, unit * error))


@pytest.mark.parametrize("name", STABLE)
def test_stable_run_is_not_flagged_in_any_unit(name):
    reference, error = STABLE[name]
    for unit in UNITS:
        assert detect_divergence(make_signals(unit * reference, unit * error)) is None


def test_oscillation_is_detected_only_at_actuated_nodes():
    free = make_signals(SINE, np.sin(30 * T), control=ZERO)
    tracking = make_signals(SINE, 0.01 * SINE)
    graph = {name: np.stack([free[name], tracking[name]], 1) for name in free} | {"t": T}
    assert detect_divergence(graph) is None
    graph["control"][:, 0] = 1.0
    assert "oscillation" in detect_divergence(graph)


@pytest.mark.parametrize("sample_count", [0, 1, 2, 40])
def test_short_run_is_not_flagged(sample_count):
    signals = make_signals(SINE, 5 * np.exp(-T))
    assert detect_divergence({name: x[:sample_count] for name, x in signals.items()}) is None


def test_detect_divergence_uses_bounded_memory():
    column = np.broadcast_to(1.0, (4_000_000, 1))
    tracemalloc.start()
    detect_divergence({"t": column[:, 0], "plant": column, "reference": column, "control": column})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(column) / 2


def test_error_message_identifies_invalid_signal():
    with pytest.raises(InputError, match="key 'plant'"):
        detect_divergence({"t": T})
    with pytest.raises(InputError, match=r"signals\['control'\] must have 4001 samples"):
        detect_divergence(make_signals(SINE, ZERO) | {"control": ZERO[:5]})


def test_large_broadband_error_is_detected_as_divergence():
    t = np.linspace(0, 100, 2001)
    reference = np.sin(t)[:, None]
    # The second half is smaller than the first, so it looks neither growing nor sustained.
    error = np.random.default_rng(0).normal(size=(2001, 1)) * np.where(t < 75, 100, 50)[:, None]
    error[0] = 0
    signals = {"t": t, "reference": reference, "plant": reference + error, "control": 1 + 0 * error}
    assert "stays at up to" in detect_divergence(signals)
