"""A plant with a closed-form solution, and readers of configs and CSV files."""

import csv

import pytest

PLANT_SOURCE = '''
import os, signal, time, torch

class LinearDecay(torch.nn.Module):
    """ẋ = −rate·x + drift + u, where `rate` is a Python number and `drift` a plain tensor."""

    history = (1.0,)

    def __init__(self, rate=1.0, drift=0.0, step=0.0, unused=0.0):
        super().__init__()
        if rate == 13:
            raise type("UnpicklableError", (Exception,), {})("rate must not be 13")
        if rate == 14:
            raise SystemExit(3)
        if rate == 15:
            signal.raise_signal(signal.SIGKILL)
        if rate == 16:
            signal.raise_signal(signal.SIGTERM)
        if rate == 17:  # terminates the sweep, which must forward the signal
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(60)
        self.rate = rate
        self.step = step
        self.drift = torch.tensor(float(drift), dtype=torch.float64)

    def forward(self, t, x, past, u):
        return -self.rate * x + self.drift + u

class UntracedStep(LinearDecay):
    """Adds `step` after t = 0.5, so that no torch call at t = 0 contains it."""

    def forward(self, t, x, past, u):
        return super().forward(t, x, past, u) + (self.step if float(t) > 0.5 else 0.0)
'''


@pytest.fixture
def decay_overrides(tmp_path):
    """Overrides for `LinearDecay` under u = −kp·x, so that x = exp(−(rate + kp) t)."""
    path = tmp_path / "decay.py"
    path.write_text(PLANT_SOURCE, "utf-8")
    return [
        "experiment=custom",
        f"plant._target_='{path}:LinearDecay'",
        *("amplitude=0", "network=linear", "network.scale=1", "law=frozen", "controller=linear"),
        *("controller.ki=0", "controller.kp=1", "duration=1", "figures=false"),
        *("solver.rtol=1e-9", "solver.atol=1e-11"),
    ]


@pytest.fixture
def read_table():
    """Return a function that reads the rows of the only CSV file in a directory."""

    def read_rows(directory):
        (path,) = directory.glob("*.csv")
        return list(csv.DictReader(path.read_text("utf-8").splitlines()))

    return read_rows


@pytest.fixture
def read_column(read_table):
    """Return a function that reads a numeric column of a command's CSV file. Empty is NaN."""
    return lambda result, name: [float(row[name] or "nan") for row in read_table(result.directory)]
