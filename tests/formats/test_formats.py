"""Files of format version 1 still load, and files of a newer version are rejected.

samples.py wrote the files. A failure here means that users' files no longer load.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from rnn_track.control import ClosedLoop, Direct, Gradient
from rnn_track.control.sampled import SampledController
from rnn_track.errors import InputError
from rnn_track.experiment import build_loop
from rnn_track.experiment.dead_time import prepare_dead_time_run
from rnn_track.experiment.single_run import prepare_run
from rnn_track.networks import Activations, Model
from rnn_track.report.trajectory import open_trajectory
from rnn_track.sysid import Log, fit_modular, load_model
from rnn_track.sysid.model import MODEL_CLASSES
from rnn_track.systems import MackeyGlass, Sines
from rnn_track.train import resume
from rnn_track.training.checkpoints import load_network, read_checkpoint

MODELS = ["linear", "rnn", "narx", "rbf", "modular"]


@pytest.fixture
def sample_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "samples")


def load_config(directory):
    return yaml.safe_load((directory / ".hydra/config.yaml").read_text())


def make_controller():
    loop = ClosedLoop(MackeyGlass(), Sines(1), Model(Activations(1, 0.2)), Direct(), Gradient())
    return SampledController(loop.tracker, dt=0.01)


def resume_search(directory, generations):
    log = Log.from_arrays(*np.loadtxt(directory / "log.txt").T)
    return fit_modular(log, generations=generations, max_parameters=3, resume=directory)


def assert_step_response(model):
    """The logged plant is y[k + 1] = 0.8 y[k] + 0.2 u[k]."""
    k = np.arange(60)
    y = model.simulate(0.5 * (k >= 30)[:, None], np.zeros((20, 1)))
    np.testing.assert_allclose(y[:, 0], 0.5 * (1 - 0.8 ** (k - 30).clip(0)), atol=0.02)


def test_finished_run_loads(sample_directory):
    directory = sample_directory / "finished"
    run = open_trajectory(directory)
    metrics = json.loads((directory / "metrics.json").read_text())
    t = np.arange(101) / 50
    np.testing.assert_array_equal(run["t"], t)
    np.testing.assert_allclose(run["reference"][:, 0], np.sin(t) + 0.5 * np.sin(0.37 * t + 1))
    with np.load(directory / "trajectory.npz") as archive:
        for name in {*archive, *run} - {"format_version"}:
            np.testing.assert_array_equal(run[name], archive[name])
    error = run["plant"][75:] - run["reference"][75:]
    assert metrics["rms_error"] == pytest.approx(np.sqrt(np.mean(error**2)))

    network = build_loop(read_checkpoint(directory)["config"]).network
    load_network(network, directory)
    np.testing.assert_allclose(network.weights.detach(), run["weights"][-1], atol=1e-12)


@pytest.mark.parametrize("name", ["killed", "torchdiffeq", "sampled", "dead_time", "offline"])
def test_interrupted_run_resumes_to_uninterrupted_result(name, sample_directory, tmp_path):
    directory = sample_directory / name
    config = load_config(sample_directory / name)
    if name != "offline":
        assert read_checkpoint(directory)["resume"]["samples"] * config["sample_time"] > 0.4
        assert open_trajectory(directory)["t"][-1] < config["duration"]
    assert resume(directory, progress=False)["status"] == "finished"
    (prepare_dead_time_run if "trial" in config else prepare_run)(
        config, tmp_path / "expected"
    ).execute(False)
    resumed = open_trajectory(directory)
    expected = open_trajectory(tmp_path / "expected")
    for signal in ("t", "plant", "control"):  # not bitwise: another processor started the run
        np.testing.assert_allclose(resumed[signal], expected[signal], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("sensor_range", 1e-5), ("gamma_kernel", 1e-5), ("predictive", 1e-9)]
)
def test_extended_sampled_run_matches_the_release(name, tolerance, sample_directory):
    """expected.npz is the release's longer run. The first extension is shorter than the delays."""
    directory = sample_directory / "extended" / name
    expected = np.load(directory / "expected.npz")
    stored_count = len(open_trajectory(directory)["t"])
    for duration in (None, *expected["t"][[stored_count + 2, -1]].tolist()):
        assert resume(directory, duration, progress=False)["status"] == "finished"
    for signal, values in expected.items():
        actual = open_trajectory(directory)[signal]
        np.testing.assert_allclose(actual, values, atol=tolerance * abs(values).max(), rtol=0)


def test_ensemble_loads(sample_directory):
    directory = sample_directory / "ensemble"
    with (directory / "members.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    metrics = json.loads((directory / "metrics.json").read_text())
    errors = [float(row["rms_error"]) for row in rows]
    assert [row["law.gain"] for row in rows] == ["10", "100"]
    assert metrics["format_version"] == 1 and metrics["rms_error"] == np.median(errors)
    with np.load(directory / "bands.npz") as bands:
        assert bands["format_version"] == 1
        assert (
            bands["error"].shape
            == bands["effort"].shape
            == (len(bands["quantiles"]), len(bands["t"]))
        )


def test_controller_resumes_from_saved_state(sample_directory):
    loaded = make_controller()
    uninterrupted = make_controller()
    loaded.load(sample_directory / "controller.npz")
    for t in np.arange(80) / 100:
        u = uninterrupted.step(t, np.cos(t), np.sin(t))
        if t >= 0.5:
            np.testing.assert_allclose(loaded.step(t, np.cos(t), np.sin(t)), u, rtol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_saved_model_reproduces_step_response(name, sample_directory):
    assert_step_response(load_model(sample_directory / f"models/{name}.pt"))


def test_every_model_kind_has_sample(sample_directory):
    built_in_kinds = {
        kind for kind, cls in MODEL_CLASSES.items() if cls.__module__.startswith("rnn_track.")
    }
    assert {
        load_model(sample_directory / f"models/{name}.pt").kind for name in MODELS
    } == built_in_kinds


def test_saved_search_resumes(sample_directory):
    assert_step_response(resume_search(sample_directory / "models", generations=3))


def increment_format_version(path):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    elif path.suffix == ".npy":
        np.save(path, 2)
    elif path.suffix == ".npz":
        with np.load(path) as archive:
            content = dict(archive)
        np.savez(path, **content | {"format_version": 2})
    else:
        torch.save(torch.load(path, weights_only=True) | {"format_version": 2}, path)


READERS = {
    "finished/trajectory.npz": lambda path: open_trajectory(path.parent),
    "finished/checkpoint.pt": lambda path: load_network(Model(Activations(1)), path),
    "killed/checkpoint.pt": lambda path: resume(path.parent),
    "killed/trajectory.partial/format_version.npy": lambda path: resume(path.parents[1]),
    "offline/offline/last.ckpt": lambda path: resume(path.parents[1]),
    "controller.npz": lambda path: make_controller().load(path),
    "models/rnn.pt": load_model,
    "models/search.json": lambda path: resume_search(path.parent, 3),
}


@pytest.mark.parametrize("name", READERS)
def test_file_of_newer_version_is_rejected_and_not_modified(name, sample_directory):
    increment_format_version(path := sample_directory / name)
    original_content = path.read_bytes()
    with pytest.raises(InputError, match=r"(newer|later) rnn_track"):
        READERS[name](path)
    assert path.read_bytes() == original_content
