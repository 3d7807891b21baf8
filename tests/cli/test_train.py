"""End-to-end tests of `python -m rnn_track.train`: output files, errors and sweeps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import signal

FIGURE_NAMES = {"tracking", "error", "phase", "weights"}
SHORT_RUN_OVERRIDES = [
    "experiment=unknown_mackey_glass",
    "law=gradient",
    "duration=1",
    "figures=false",
]

PLANT_SOURCE = """
import torch

class Drift(torch.nn.Module):
    history = (0.0,)

    def __init__(self, rate=2.0):
        super().__init__()
        self.rate = rate

    def forward(self, t, x, past, u):
        return self.rate + u

class Runaway(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return x**2 + u
"""


@pytest.fixture
def plant_file(tmp_path):
    (tmp_path / "plants.py").write_text(PLANT_SOURCE)


def assert_figures_exist(directory):
    assert {path.stem for path in (directory / "figures").iterdir()} == FIGURE_NAMES
    for path in (directory / "figures").iterdir():
        pixels = np.asarray(Image.open(path).convert("RGB")).astype(int)
        assert (np.ptp(pixels, axis=-1) > 50).any() or path.stem == "error", path  # coloured lines


def test_default_run_writes_documented_files(run_command):
    result = run_command()
    assert result.status == 0
    trajectory = result.trajectory
    metrics = result.metrics

    np.testing.assert_array_equal(trajectory["t"], np.arange(4001) / 100)
    assert (
        trajectory["reference"].shape
        == trajectory["plant"].shape
        == trajectory["control"].shape
        == (4001, 4, 3)
    )
    assert trajectory["weights"].shape == (4001, 4, 3, 3)
    assert trajectory["format_version"] == metrics["format_version"] == 1

    squared_errors = ((trajectory["plant"] - trajectory["reference"])[3000:] ** 2).sum((1, 2))
    assert metrics["rms_error"] == pytest.approx(squared_errors.mean() ** 0.5)
    assert 1e-3 < metrics["rms_error"] < 5e-2  # SciPy gives 7e-3
    effort = (trajectory["control"][3000:] ** 2).sum((1, 2)).mean() ** 0.5
    assert metrics["control_effort"] == pytest.approx(effort)
    true_weights = np.array([[1, 2, 0], [-3, 4, 0], [0, 2, 3]])
    assert metrics["weight_error"] == pytest.approx(
        np.abs(trajectory["weights"][-1] - true_weights).max()
    )
    assert metrics["lyapunov_max_increase"] < 1e-6
    assert (metrics["engine"], metrics["status"]) == ("native", "finished")
    assert metrics["solve_seconds"] > 0

    checkpoint = torch.load(result.directory / "checkpoint.pt", weights_only=True)
    np.testing.assert_allclose(
        checkpoint["network"]["weights"], trajectory["weights"][-1], atol=1e-12
    )
    assert (checkpoint["time"], checkpoint["config"]["law"]["gain"]) == (40, 100)
    assert_figures_exist(result.directory)
    assert not list(result.directory.rglob("*partial*"))

    events = result.load_events()
    node_tags = {f"error/node_{node}" for node in (1, 2, 3, 4)}
    expected_tags = {
        "error/total",
        "lyapunov/V",
        "weights/norm",
        "control/effort",
        "result/rms_error",
    }
    assert expected_tags | node_tags <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {f"figures/{name}" for name in FIGURE_NAMES}
    last_point = events.Scalars("weights/norm")[-1]
    assert (last_point.step, last_point.value) == (
        40_000,
        pytest.approx(np.linalg.norm(trajectory["weights"][-1])),
    )
    assert b"law.gain" in b"".join(events.PluginTagToContent("hparams").values())

    assert "100%" in result.err
    for text in (f"{metrics['rms_error']:.3g}", "native", " --logdir out"):
        assert text in result.out


def test_errors_before_and_after_plant_change_match_closed_form(run_command, plant_file):
    # Under P control, ė = rate − 20e. Raising rate from 2 to 6 raises e from 0.1 to 0.3.
    result = run_command(
        *("experiment=custom", "plant._target_=plants.py:Drift", "network=linear", "duration=8"),
        *("controller=linear", "controller.ki=0", "law=frozen", "figures=false"),
        *("change.at=4", "+change.plant.rate=6"),
    )
    change = result.metrics["changes"]["plant changes"]
    assert change["rms_error_before"] == pytest.approx(0.1, rel=1e-4)
    assert change["rms_error_after"] == pytest.approx(0.3, rel=1e-4)
    assert change["recovery_time"] is None
    assert "not recovered" in result.out


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=helicopter", "law=leakage", "failure.at=4", "change.at=8", "duration=12"],
        ["experiment=identify_lorenz", "duration=0.005"],
        ["experiment=unknown_mackey_glass", "law=gradient", "duration=1", "engine=torchdiffeq"],
    ],
    ids=["second order", "identifier", "one state"],
)
def test_figures_are_drawn_for_each_loop_type(run_command, overrides):
    result = run_command(*overrides, "save_weights=false")
    assert result.status == 0
    assert_figures_exist(result.directory)
    assert "weights" not in result.trajectory
    assert result.metrics["engine"] == ("torchdiffeq" if "engine" in overrides[-1] else "native")


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ("duration=-1", "duration"),
        ("duration=1e12", "duration"),
        ("duration=${nothing}", "nothing"),
        ("durration=1", "durration"),
        ("experiment=nothing", "experiment/nothing"),
        ("plant.history=[1,2]", "plant.history"),
        ("solver.rtol=-1", "solver.rtol"),
        ("+solver.rtoll=1", "solver.rtoll"),
        ("delay=2", "delay must be one of constant"),
        ("engine=fast", "engine"),
        ("figures=maybe", "figures"),
        ("pretrained=nowhere", "pretrained"),
        ("+trainer.max_epochs=3", "trainer=offline"),
        ("checkpoint_every=-1", "checkpoint_every"),
        ("sampling.sensor_range=[0,1]", "sampling.sensor_range needs sampling.dt"),
        ("trainer=offline trainer.max_epochs=0.5", "trainer.max_epochs"),
        ("trainer=offline trainer.fit.patience=0", "trainer.fit.patience"),
        ("trainer=offline trainer.data.band=[1]", "trainer.data.band"),
        ("trainer=offline +trainer.fit.stepps=1", "trainer.fit.stepps"),
    ],
)
def test_invalid_override_prints_short_error_and_writes_no_files(
    run_command, overrides, expected_text
):
    result = run_command(*overrides.split())
    assert result.status == 1
    assert expected_text in result.err
    assert "Traceback" not in result.err
    assert len(result.err) < 700
    assert not result.directory.exists()


def test_diverged_run_reports_time_and_keeps_samples(run_command, plant_file):
    # With control off, x = 1 / (1 − t).
    result = run_command(
        "experiment=custom",
        "plant._target_=plants.py:Runaway",
        "start=5",
        "law=frozen",
        "network=linear",
    )
    assert result.status == 1
    assert "t=1 (plant" in result.err
    assert "is in out" in result.err
    trajectory = result.trajectory
    np.testing.assert_allclose(
        trajectory["plant"][:100, 0], 1 / (1 - np.arange(100) / 100), rtol=1e-4
    )
    assert result.metrics["status"] == "diverged"
    assert "rms_error" not in result.metrics
    assert_figures_exist(result.directory)


def test_existing_run_directory_is_not_overwritten(run_command):
    for _ in range(2):
        run_command(*SHORT_RUN_OVERRIDES, directory=None)
    first_directory, _ = sorted(Path("runs").iterdir())
    original_files = {
        path: path.read_bytes() for path in first_directory.rglob("*") if path.is_file()
    }

    second_result = run_command(*SHORT_RUN_OVERRIDES, "seed=1", directory=first_directory)
    assert second_result.status == 1
    assert "already holds a run" in second_result.err
    assert original_files == {
        path: path.read_bytes() for path in first_directory.rglob("*") if path.is_file()
    }


def test_failed_sweep_job_does_not_stop_other_jobs(run_command):
    result = run_command("--multirun", *SHORT_RUN_OVERRIDES, "law.gain=-1,10", directory=None)
    assert result.status == 1
    assert "law.gain" in result.err
    assert [path.parent.name for path in result.directory.rglob("metrics.json")] == ["1"]


LOADED_PLANT_SOURCE = """
import torch

class Loaded(torch.nn.Module):
    history = (0.0,)

    def forward(self, t, x, past, u):
        return -x + u + torch.where((t > 30) & (t < 32), 5.0, 0.0)
"""


def test_load_after_rest_is_simulated_without_declared_jumps(run_command):
    """Under PI, u is the step response of −5(kp s + ki)/(s² + (1 + kp)s + ki), up to t = 32."""
    Path("loaded.py").write_text(LOADED_PLANT_SOURCE)
    result = run_command(
        *("experiment=custom", "plant._target_=loaded.py:Loaded", "figures=false", "duration=60"),
        *(
            "controller=linear",
            "controller.kp=4",
            "controller.ki=20",
            "controller.kd=0",
            "law=frozen",
        ),
        *("reference=sines", "reference.amplitude=0"),
    )
    assert result.status == 0, result.err
    _, response = signal.step(([20, 100], [1, 5, 20]), T=np.linspace(0, 2, 201))
    assert result.metrics["peak_control"] == pytest.approx(response.max(), rel=1e-3)
