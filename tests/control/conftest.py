"""Fixtures that simulate a closed loop and score its signals."""

import pytest
import torch


@pytest.fixture(scope="session")
def simulate_loop():
    """Return a function that gives the times and a loop's signals, with the tracking error."""

    def run_simulation(loop, duration, step=0.01, tolerance=1e-9, **options):
        t = torch.linspace(0, duration, round(duration / step) + 1, dtype=torch.float64)
        run = dict(loop.simulate(t, rtol=tolerance, atol=tolerance, **options))
        return t, run | {"error": run["plant"] - run["reference"]}

    return run_simulation


@pytest.fixture(scope="session")
def compute_final_rms():
    """Return a function that gives the RMS of a signal's norm over its last quarter."""
    return lambda v: v[3 * len(v) // 4 :].flatten(1).square().sum(1).mean().sqrt().item()
