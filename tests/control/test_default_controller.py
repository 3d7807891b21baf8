"""The default controller against its PI loop, with unmodelled actuator dynamics and latency."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rnn_track.analysis import detect_divergence
from rnn_track.control.sampled import SampledLoop

PI = "controller=linear law=frozen"
README = Path(__file__).parents[2] / "README.md"


def measure_errors(loop, latency, sample_count=6000):
    """Return the RMS of |e| over the last quarter, and its peak over the whole run."""
    run = SampledLoop(loop, 0.01, latency).run(sample_count)
    assert detect_divergence(run) is None
    error = np.linalg.norm(run["plant"] - run["reference"], axis=-1)
    return math.sqrt(np.mean(error[3 * sample_count // 4 :] ** 2)), error.max()


@pytest.mark.parametrize(
    ("overrides", "latency", "min_ratio"),
    [
        ("experiment=unknown_lorenz", 0.03, 30),
        ("experiment=unknown_hopfield input.lag=0.04", 0.0, 30),
        ("experiment=unknown_hopfield input.gain=2", 0.01, 30),
        ("experiment=unknown_hopfield amplitude=0.01", 0.03, 30),
        ("experiment=unknown_hopfield amplitude=10", 0.03, 2),
        ("experiment=unknown_hopfield reference=steps noise.percent=1", 0.03, 1 / 1.2),
        ("experiment=arm", 0.03, 10),
        ("experiment=unknown_lorenz law=composite", 0.03, 3),
        ("experiment=unknown_lorenz law=composite controller=direct", 0.03, 3),
    ],
)
def test_default_controller_has_lower_error_than_pi(
    overrides, latency, min_ratio, build_experiment
):
    rms_error, peak_error = measure_errors(build_experiment(overrides), latency)
    pi_rms_error, pi_peak_error = measure_errors(build_experiment(f"{overrides} {PI}"), latency)
    assert rms_error < pi_rms_error / min_ratio
    assert peak_error < 1.5 * pi_peak_error


def test_default_controller_keeps_delay_margin_of_pi(build_experiment):
    # On an integrator, |kp·jω + ki| = ω² at crossover, and the zero-order hold delays by dt/2.
    crossover = math.sqrt(200 + math.sqrt(200**2 + 100**2))
    margin = math.atan(crossover / 5) / crossover - 0.005
    loop = build_experiment("experiment=unknown_mackey_glass")
    assert measure_errors(loop, 0.9 * margin)[0] < 0.02


def test_readme_pendulum_tracks_under_latency(tmp_path):
    source = re.search(r"```python\n(# my_plant.py\n.*?)```", README.read_text("utf-8"), re.DOTALL)
    (tmp_path / "my_plant.py").write_text(source[1], "utf-8")
    overrides = (
        "experiment=custom plant._target_=my_plant.py:Pendulum sampling.dt=0.01 "
        "sampling.latency=0.02 figures=false hydra.run.dir=out"
    )
    command = [sys.executable, "-m", "rnn_track.train", *overrides.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["status"] == "finished"
    assert metrics["rms_error"] < 0.012 / 30  # PI's RMS error is 0.012
    assert 0.03 < metrics["delay_margin"] < 0.06
