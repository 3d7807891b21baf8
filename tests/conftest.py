"""Fixtures for all tests: process isolation, composed configs, and commands run in process."""

import bisect
import copy
import functools
import gc
import importlib
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from scipy.integrate import solve_ivp

from rnn_track.config import CONF
from rnn_track.experiment import build_loop
from rnn_track.report.directory import PARTIAL_NAME, RESULT_NAMES
from rnn_track.training.checkpoints import read_checkpoint

os.environ["OMP_NUM_THREADS"] = "1"  # for the workers and for the commands that they start


@pytest.fixture(scope="session", autouse=True)
def _isolate_process(tmp_path_factory):
    """Use a private compile cache and one thread, since tests run in parallel."""
    os.environ["RNN_TRACK_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)
    gc.freeze()  # otherwise each collection scans the libraries' objects
    gc.set_threshold(20_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C


@dataclass
class CommandResult:
    """A run directory, with the exit status, stdout and stderr of the command that wrote it."""

    directory: Path
    status: int = 0
    out: str = ""
    err: str = ""

    @property
    def metrics(self):
        return json.loads((self.directory / "metrics.json").read_text())

    @property
    def trajectory(self):
        with np.load(self.directory / "trajectory.npz") as archive:
            return dict(archive)

    @property
    def figures(self):
        return {path.name: path.read_bytes() for path in self.directory.glob("figures/*")}

    def load_events(self, subdirectory=""):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        return EventAccumulator(str(self.directory / subdirectory)).Reload()

    def load_curves(self, subdirectory=""):
        """Return every scalar in the event files, including those that TensorBoard would purge."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        points = {}
        for path in sorted((self.directory / subdirectory).glob("events.out.*")):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    if value.HasField("simple_value") and "seconds" not in value.tag:
                        points.setdefault(value.tag, []).append((event.step, value.simple_value))
        return points

    def assert_identical(self, other):
        """Assert that two runs are bitwise equal, apart from wall times."""
        assert self.metrics["status"] == "finished"
        assert remove_timing_metrics(self.metrics) == remove_timing_metrics(other.metrics)
        np.testing.assert_equal(self.trajectory, other.trajectory)
        assert self.figures == other.figures
        assert self.load_curves() == other.load_curves()
        assert self.load_curves()["error/total"]
        assert self.load_curves("offline") == other.load_curves("offline")
        networks = [read_checkpoint(run.directory).get("network") for run in (self, other)]
        torch.testing.assert_close(*networks, rtol=0, atol=0)
        assert not [*self.directory.rglob("*.draft"), *self.directory.rglob("*.partial")]


def remove_timing_metrics(metrics):
    filtered_metrics = {key: value for key, value in metrics.items() if not key.endswith("seconds")}
    if "offline" in filtered_metrics:
        filtered_metrics["offline"] = remove_timing_metrics(filtered_metrics["offline"])
    return filtered_metrics


@functools.cache
def compose_cached_config(command, overrides):
    with hydra.initialize_config_dir(str(CONF)):
        return OmegaConf.to_container(hydra.compose(command, overrides.split()), resolve=True)


@pytest.fixture(scope="session")
def compose_config():
    """Return a function from command-line overrides to a new plain config of a command."""
    return lambda *overrides, command="train": copy.deepcopy(
        compose_cached_config(command, " ".join(overrides))
    )


@pytest.fixture(scope="session")
def build_experiment(compose_config):
    """Return a function from command-line overrides, and optionally a plant, to a loop."""
    return lambda overrides="", plant=None: build_loop(compose_config(overrides), plant)


class MethodOfSteps:
    """An independent solver of ẋ = f(t, x, x(t − lag)) with a constant history, built on SciPy."""

    def __init__(self, history, lag):
        self.history = np.array(history, float)
        self.lag = lag
        self.time = 0.0
        self.state = self.history
        self._start_times = []
        self._solutions = []

    def advance(self, compute_rate, end_time, **options):
        """Integrate from `time` and `state` for at most one lag, or until a terminal event."""
        start_time = self.time

        def evaluate_field(t, x):
            # At the interval's ends, the delayed state is the limit from within the interval.
            inner_time = np.clip(t, start_time + 1e-13, end_time - 1e-13)
            return compute_rate(t, x, self.evaluate_state(inner_time - self.lag))

        options = {"method": "DOP853", "rtol": 1e-10, "atol": 1e-12} | options
        result = solve_ivp(
            evaluate_field, (start_time, end_time), self.state, dense_output=True, **options
        )
        assert result.success
        self._start_times.append(start_time)
        self._solutions.append(result.sol)
        self.time = result.t[-1]
        self.state = result.y[:, -1]

    def evaluate_state(self, t):
        """Return x(t), which is right-continuous."""
        index = bisect.bisect_right(self._start_times, t) - 1
        return self.history if index < 0 else self._solutions[index](t)

    def sample_states(self, times):
        return np.array([self.evaluate_state(float(t)) for t in times])


@pytest.fixture(scope="session")
def make_reference_solver():
    """Return a function from a constant history and a lag to a `MethodOfSteps`."""
    return MethodOfSteps


@pytest.fixture
def load_run():
    """Return a function that opens an existing run directory."""
    return lambda directory: CommandResult(Path(directory))


def assert_outputs_are_declared(directory, patterns):
    """Assert that a command would refuse a directory with any of the files that it wrote."""
    patterns = (*patterns, *RESULT_NAMES, PARTIAL_NAME, ".hydra", "**/events.out.*")
    declared_paths = {path for pattern in patterns for path in directory.glob(pattern)}
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert [path for path in files if declared_paths.isdisjoint([path, *path.parents])] == []


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run `python -m rnn_track.<name>` in this process, which has already imported torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def run_module(*overrides, name="train", directory="out"):
        directory_override = [f"hydra.run.dir='{directory}'"] if directory else []
        monkeypatch.setattr(sys, "argv", [name, *overrides, *directory_override])
        status = 0
        message = ""
        module = importlib.import_module(f"rnn_track.{name}")
        is_new_directory = directory and not Path(directory).exists()
        try:
            module.main()
        except SystemExit as exit_error:
            status, message = (
                (1, exit_error.code) if isinstance(exit_error.code, str) else (exit_error.code, "")
            )
        if is_new_directory and status == 0 and name != "export":  # write_c has its own check
            assert_outputs_are_declared(Path(directory), module._OUTPUTS)
        out, err = capsys.readouterr()
        return CommandResult(Path(directory or "runs"), status, out, err + message)

    return run_module
