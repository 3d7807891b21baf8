"""Log, identify and control the `tclab` package's simulated heater. See docs/tutorial.md."""

import contextlib
import io
import random

import numpy as np
from tclab import TCLabModel

from rnn_track.control.sampled import PredictiveController
from rnn_track.sysid import Log, fit_linear

DT = 2.0  # seconds
SETTINGS = {"limits": (0, 100), "horizon": 20.0, "response": 100.0}
QUANTUM = 0.3223  # °C; the sensor rounds down to a multiple of this


def simulate_heater(compute_input, seconds, seed=0):
    """Return rows of (t, heater in %, measurement in °C, ideal measurement in °C).

    The heater input is `compute_input(t, measurement)`. The ideal measurement is used only for
    scoring: it is the true temperature minus the mean quantization error.
    """
    random.seed(seed)  # of the simulator's sensor noise
    with contextlib.redirect_stdout(io.StringIO()):
        lab = TCLabModel(synced=False)  # simulated time, not real time
    lab.tlast = 0.0
    rows = []
    for t in np.arange(0, seconds, DT):
        lab.update(t)
        temperature = lab.T1
        heater = lab.Q1(float(compute_input(t, temperature)))
        rows.append((t, heater, temperature, lab._T1 - QUANTUM / 2))
    return np.array(rows)


def identify_heater():
    """Return a second-order linear model, fitted to a step test."""
    levels = np.random.default_rng(0).uniform(0, 100, 30)
    _, heater, temperature, _ = simulate_heater(lambda t, _: levels[int(t // 100)], 3000, seed=1).T
    return fit_linear(Log.from_arrays(heater, temperature, DT), order=2)


def compute_setpoint(t):
    return 50 + 6 * np.sin(t / 100) + 3 * np.sin(t / 45)


def simulate_tracking(controller, reference=compute_setpoint, seconds=2400, seed=0):
    """Return the rows of a run, and the RMS error of the ideal measurement after the warm-up."""
    controller.reset()
    rows = simulate_heater(lambda t, y: controller.step(t, y, reference)[0], seconds, seed)
    t, *_, temperature = rows[len(rows) // 4 :].T
    return rows, np.sqrt(np.mean((temperature - reference(t)) ** 2))


if __name__ == "__main__":
    _, error = simulate_tracking(PredictiveController(identify_heater(), DT, **SETTINGS))
    print(f"RMS error {error:.2f} °C")
