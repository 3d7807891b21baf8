"""python -m tests.formats.samples [runs] [models]: write a sample of each stored format.

The samples of a released version are never regenerated: they represent users' files. A new format
version gets a new directory. Release 0.1.0 also wrote `user_class` (see its .hydra/overrides.yaml)
and `defaults.json`, for tests/cli/test_migration.py, and the sampled runs in `extended`, each with
the trajectory of a longer run as expected.npz.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from rnn_track import sysid, train
from rnn_track.control import ClosedLoop, Direct, Gradient
from rnn_track.control.sampled import SampledController
from rnn_track.networks import Activations, Model
from rnn_track.report.tensorboard import TensorBoardWriter
from rnn_track.systems import MackeyGlass, Sines
from rnn_track.training.module import ShootingModule

SAMPLE_DIRECTORY = Path(__file__).resolve().parent / "version_1"
# A long survey of a chaotic plant would differ between processors.
SMALL = (
    "experiment=unknown_mackey_glass law=gradient duration=2 sample_time=0.02 figures=false "
    "survey=3 network.features.universal={lags:[0.5,2],present_units:3,past_units:4}"
)
RK4 = "lag=0.2 solver=rk4 solver.step_size=0.02"
INTERRUPTED_RUNS = {
    "killed": f"{SMALL} delay=state_dependent checkpoint_every=0",
    "torchdiffeq": f"{SMALL} {RK4} engine=torchdiffeq duration=0.8",
    "sampled": f"{SMALL} lag=0.2 sampling.dt=0.01 sampling.latency=0.015 noise.std=0.01",
    "dead_time": "experiment=dead_time_pid duration=10 figures=false ~trial.pid.kd "
    "~trial.pid.filter_time trial.pid.kp=[0.3,0.3001] trial.pid.ki=[0.2,0.2001]",
    "offline": f"{SMALL} {RK4} trainer=offline trainer.max_epochs=3 "
    "trainer.fit.adam_epochs=2 trainer.enable_progress_bar=false",
}


def write_run_samples():
    overrides_by_name = INTERRUPTED_RUNS | {
        "finished": f"{SMALL} {RK4}",
        "ensemble": f"{SMALL} {RK4} law.gain={{grid:[10,100]}}",
    }
    for name, overrides in overrides_by_name.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            command = [sys.executable, __file__, "train", name, *overrides.split()]
            subprocess.run(command, cwd=temporary_directory, check=False)
            shutil.rmtree(SAMPLE_DIRECTORY / name, ignore_errors=True)
            shutil.copytree(
                Path(temporary_directory, name),
                SAMPLE_DIRECTORY / name,
                ignore=shutil.ignore_patterns(".lock"),
            )

    loop = ClosedLoop(MackeyGlass(), Sines(1), Model(Activations(1, 0.2)), Direct(), Gradient())
    controller = SampledController(loop.tracker, dt=0.01)
    for t in np.arange(50) / 100:
        controller.step(t, np.cos(t), np.sin(t))
    controller.save(SAMPLE_DIRECTORY / "controller.npz")


def train_until_interrupt(name, *overrides):
    add_curves = TensorBoardWriter.add_curves
    on_train_epoch_end = ShootingModule.on_train_epoch_end

    def add_curves_and_interrupt(writer, chunk):
        add_curves(writer, chunk)
        if name in INTERRUPTED_RUNS and chunk["t"][-1] > (1.2 if name == "killed" else 0.4):
            os.kill(os.getpid(), signal.SIGKILL if name == "killed" else signal.SIGINT)

    def interrupt_second_epoch(module):
        if module.epochs == 1:
            raise KeyboardInterrupt
        on_train_epoch_end(module)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        patch.object(TensorBoardWriter, "add_curves", add_curves_and_interrupt),
        patch.object(ShootingModule, "on_train_epoch_end", interrupt_second_epoch),
        patch("rnn_track.training.backend._MAX_CHUNK_BYTES", 1000),
        patch("sys.argv", ["train", *overrides, f"hydra.run.dir={name}"]),
    ):
        train.main()


def write_model_samples():
    """Fit each kind of model to y[k + 1] = 0.8 y[k] + 0.2 u[k], with measurement noise."""
    generator = np.random.default_rng(0)
    y = np.zeros(400)
    u = np.repeat(generator.uniform(-1, 1, 50), 8)
    for k in range(len(y) - 1):
        y[k + 1] = 0.8 * y[k] + 0.2 * u[k]
    table = np.column_stack([u, y + 0.003 * generator.normal(size=len(y))])
    (model_directory := SAMPLE_DIRECTORY / "models").mkdir(parents=True, exist_ok=True)
    np.savetxt(model_directory / "log.txt", table, "%.4f")
    log = sysid.Log.from_arrays(*np.loadtxt(model_directory / "log.txt").T)
    models_by_name = {
        "linear": sysid.fit_linear(log, order=1),
        "rnn": sysid.fit_rnn(log, order=1, units=2, members=2, effort=0.2),
        "narx": sysid.fit_narx(log, lags=2, units=2),
        "rbf": sysid.fit_rbf(log, lags=2, units=4),
        "modular": sysid.fit_modular(
            log, generations=2, max_parameters=3, checkpoint=model_directory / "search.json"
        ),
    }
    for name, model in models_by_name.items():
        model.save(model_directory / f"{name}.pt")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train_until_interrupt(*sys.argv[2:])
    else:
        for group in sys.argv[1:] or ("runs", "models"):
            {"runs": write_run_samples, "models": write_model_samples}[group]()
