"""`resume=DIRECTORY`, for every kind of run."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from rnn_track.control import ClosedLoop, Direct, Gradient
from rnn_track.errors import InputError
from rnn_track.networks import Linear, Model
from rnn_track.report.run import Run
from rnn_track.report.tensorboard import TensorBoardWriter
from rnn_track.runtime import seed_global_generators
from rnn_track.systems import Sines
from rnn_track.train import resume
from rnn_track.training.online import Simulation

SMALL = "experiment=unknown_mackey_glass law=gradient lag=0.2 duration=2 figures=false"
RK4 = "solver=rk4 solver.step_size=0.01"
TANK = "duration=30 figures=false"
OVERRIDES_BY_KIND = {
    "distributed delay, noise and changes": f"{SMALL} {RK4} delay=distributed noise.percent=2 "
    "failure.at=1.5 change.at=0.5 change.plant.gain=0.3 save_weights=false",
    "adaptive, state-dependent delay": f"{SMALL} delay=state_dependent lag=1",
    "Itô": "experiment=hes1_langevin duration=1 solver.step_size=0.001 figures=false",
    "torchdiffeq": f"{SMALL} {RK4} engine=torchdiffeq solver.step_size=0.02 duration=0.5",
    "event-triggered": f"{SMALL} trigger.threshold=0.01",
    "impulsive": "experiment=impulsive_synchronization start=0.1 duration=2 figures=false",
    "fractional": "experiment=fractional_network duration=2 figures=false",
    "sampled": f"{SMALL} sampling.dt=0.005 sampling.latency=0.012 noise.std=0.01",
    "dead time, predictive": f"experiment=dead_time {TANK} +trial.model._target_="
    "rnn_track.systems.tank.Tank +trial.model.dead_time=1.0",
    "dead time, PID": f"experiment=dead_time_pid {TANK} ~trial.pid.kd ~trial.pid.filter_time "
    "trial.pid.kp=[0.3,0.31] trial.pid.ki=[0.2,0.21]",
}

PLANT_SOURCE = """
import pathlib, torch

pathlib.Path("imported").touch()

class Leak(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return u - {rate} * x
"""


@pytest.fixture
def call_with_interrupt(monkeypatch):
    """Call a function, and send SIGINT in the first chunk that passes the time `after`."""
    monkeypatch.setattr("rnn_track.training.backend._MAX_CHUNK_BYTES", 3000)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    add_curves = TensorBoardWriter.add_curves

    def call_function(function, *arguments, after=0.3, **keywords):
        def add_curves_and_interrupt(writer, chunk):
            add_curves(writer, chunk)
            if chunk["t"][-1] > after:
                signal.raise_signal(signal.SIGINT)

        with monkeypatch.context() as patch:
            patch.setattr(TensorBoardWriter, "add_curves", add_curves_and_interrupt)
            return function(*arguments, **keywords)

    yield call_function
    signal.signal(signal.SIGINT, handler)


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", OVERRIDES_BY_KIND)
def test_resumed_run_equals_uninterrupted_run(kind, run_command, call_with_interrupt):
    expected = run_command(*OVERRIDES_BY_KIND[kind].split(), directory="expected")
    interrupted = call_with_interrupt(run_command, *OVERRIDES_BY_KIND[kind].split())
    assert interrupted.status == 130, interrupted.err
    assert " -m rnn_track.train resume=out" in interrupted.err
    assert interrupted.metrics["status"] == "interrupted"
    assert 0.3 < interrupted.trajectory["t"][-1] < expected.trajectory["t"][-1]

    resumed = run_command("resume=out", directory=None)
    assert resumed.status == 0, resumed.err
    interrupted.assert_identical(expected)
    assert not list(Path("runs").iterdir())


def test_resume_extends_duration_from_python(run_command):
    settings = f"{SMALL} {RK4} failure.at=0.2".split()
    expected = run_command(*settings, directory="expected")
    extended = run_command(*settings, "duration=0.555")
    # The shorter run ended within a step, which is now taken in two parts.
    metrics = resume("out", duration=2.0, progress=False)
    for name, expected_signal in expected.trajectory.items():
        np.testing.assert_allclose(extended.trajectory[name], expected_signal, atol=1e-6)
    assert metrics["rms_error"] == pytest.approx(expected.metrics["rms_error"], rel=1e-5)
    np.testing.assert_allclose(
        *(run.load_curves()["error/total"] for run in (extended, expected)), atol=1e-6
    )


def test_resume_rejects_changed_config(run_command, call_with_interrupt):
    call_with_interrupt(run_command, *SMALL.split())
    files_before = read_all_files("out")
    for overrides, message in [
        ("law.gain=7", "but law.gain was"),
        (f"{SMALL} seed=1", "seed was 0, and is now 1"),
        ("duration=1", "duration was 2"),
    ]:
        result = run_command("resume=out", *overrides.split(), directory=None)
        assert result.status == 1 and message in result.err, result.err
    assert "already holds a run" in run_command(*SMALL.split()).err
    assert "resume" in run_command("resume=out", name="compare", directory=None).err
    assert "nowhere holds no" in run_command("resume=nowhere", directory=None).err
    assert read_all_files("out") == files_before and not Path("nowhere").exists()

    # A job script repeats the original command, including its run directory.
    assert run_command(*SMALL.split(), "resume=out").metrics["status"] == "finished"


def test_resume_requires_user_class_to_be_named_and_unchanged(run_command, call_with_interrupt):
    overrides_text = (
        "experiment=custom plant._target_=plant.py:Leak network=linear duration=2 figures=false"
    )
    Path("plant.py").write_text(PLANT_SOURCE.format(rate=1.0))
    resume_arguments = call_with_interrupt(run_command, *overrides_text.split()).err.partition(
        "-m rnn_track.train"
    )[2]

    def edit_plant(rate):
        Path("plant.py").write_text(PLANT_SOURCE.format(rate=rate))
        os.utime("plant.py", (0, time.time() + 10 * rate))
        Path("imported").unlink()

    edit_plant(1.01)
    assert "plant._target_='plant.py:Leak'" in run_command("resume=out", directory=None).err
    with pytest.raises(InputError, match="not in the allowlist"):
        resume("out")
    assert not Path("imported").exists()
    assert "equation for plant" in run_command(*overrides_text.split(), "resume=out").err
    edit_plant(1.0)
    assert run_command(*shlex.split(resume_arguments), directory=None).status == 0


@pytest.mark.parametrize("name", ["checkpoint.pt", "trajectory.npz"])
def test_resume_rejects_corrupt_file(name, run_command, call_with_interrupt):
    call_with_interrupt(run_command, *SMALL.split(), after=1.0)
    content = bytearray(Path("out", name).read_bytes())
    content[content.index(np.float64(0.2).tobytes() if "npz" in name else b"solve_seconds")] ^= 1
    Path("out", name).write_bytes(content)
    assert f"{name} is corrupt" in run_command("resume=out", directory=None).err


def test_resume_restores_global_random_state(tmp_path, call_with_interrupt, load_run):
    class RandomlyForcedPlant(torch.nn.Module):
        history = (0.0,)

        def forward(self, t, x, past, u):
            return u + torch.randn(1) + np.random.rand() + random.random()  # noqa: NPY002

    def execute_run(name, seed, resume=False):
        loop = ClosedLoop(
            RandomlyForcedPlant(), Sines(1), Model(Linear(1)), Direct(), Gradient(), diagnose=False
        )
        simulation = Simulation(
            loop, 1.0, 0.002, method="euler", step_size=0.01, engine="torchdiffeq"
        )
        with seed_global_generators(seed):
            Run(simulation, tmp_path / name, figures=False, resume=resume).execute(False)

    execute_run("expected", 1)
    with pytest.raises(KeyboardInterrupt):
        call_with_interrupt(execute_run, "stopped", 1)
    execute_run("stopped", 2, resume=True)
    load_run(tmp_path / "stopped").assert_identical(load_run(tmp_path / "expected"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
def test_command_resumes_after_kill_full_disk_and_interrupt(run_command, load_run):
    import resource

    settings = f"{SMALL} solver=rk4 solver.step_size=5e-5 duration=100 checkpoint_every=0".split()
    partial_path = Path("stopped/trajectory.partial/t.npy")

    def start_command(*overrides, max_file_bytes=resource.RLIM_INFINITY):
        def configure_child():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

        command = [sys.executable, "-m", "rnn_track.train", *overrides]
        return subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=configure_child
        )

    def wait_for_samples(process, sample_count):
        while not partial_path.exists() or partial_path.stat().st_size < 8 * sample_count:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)

    expected = run_command(*settings, directory="expected")
    with start_command(*settings, "hydra.run.dir=stopped") as process:
        wait_for_samples(process, 300)
        process.send_signal(signal.SIGSTOP)
        concurrent = run_command("resume=stopped", directory=None)
        process.kill()
    assert "stopped is in use" in concurrent.err
    np.load(partial_path)

    with start_command("resume=stopped", max_file_bytes=100_000) as process:
        stderr = process.communicate()[1]
    message = stderr[stderr.index("Error: ") :]
    assert process.returncode == 1 and "Traceback" not in stderr
    assert "resume=stopped" in message and len(message) < 200 + len(sys.executable)

    stored_count = len(np.load(partial_path))
    with start_command("resume=stopped") as process:
        wait_for_samples(process, stored_count + 1500)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in stderr

    assert run_command("resume=stopped", directory=None).status == 0
    load_run("stopped").assert_identical(expected)
