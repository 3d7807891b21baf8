"""Logs of simulated first-order plants, and a model that needs no fit."""

import numpy as np
import pytest

from rnn_track.sysid import Log, ModularModel

from .helpers import FIRST_ORDER_DIAGRAM, make_noise, make_steps, simulate_lag


@pytest.fixture(scope="session")
def linear_logs():
    """Training and test logs of y = 20 + 2 exp(−3.5 s) / (6 s + 1) u, with noise of 0.02."""
    u = make_steps(900, 0)
    y = 20 + simulate_lag(u, 2, 12, 7) + make_noise(900, 0.02)
    return Log.from_arrays(u, y, dt=0.5).split(1 / 3)


@pytest.fixture
def log_path(tmp_path):
    """A CSV file of ẏ = (3u − y)/2, sampled every 0.1 s without noise."""
    u = make_steps(1001, 3, max_duration=60)
    columns = np.column_stack([np.arange(1001) / 10, u, simulate_lag(u, 3, 20, 0), np.ones(1001)])
    path = tmp_path / "log.csv"
    np.savetxt(path, columns, delimiter=",", header=r"t,u,$\y,constant", comments="")
    return path


@pytest.fixture
def first_order_log():
    """300 noisy samples of the plant of `first_order_model`."""
    u = make_steps(300, 0)
    return Log.from_arrays(u, simulate_lag(u, 1, 4, 0) + make_noise(300, 0.01))


@pytest.fixture
def first_order_model():
    return ModularModel(1.0, ["u0"], ["y0"], [FIRST_ORDER_DIAGRAM])
