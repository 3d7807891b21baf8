"""`export` takes the sampling settings of its run, and refuses a run that did not finish."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from rnn_track.config import ExportConfig
from rnn_track.control.sampled import StepStatus
from rnn_track.experiment.deployment import build_deployed_tracker
from rnn_track.training.checkpoints import read_checkpoint, write_checkpoint

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "formats" / "version_1"
PLANT_SOURCE = """
import torch

class LoadedIntegrator(torch.nn.Module):
    history = (0.0,)

    def forward(self, t, x, past, u):
        return 2.0 + u
"""
SETTINGS = [
    "experiment=custom",
    "plant._target_=loaded_integrator.py:LoadedIntegrator",
    "network=linear",
    "controller=direct",
    "law=gradient",
    "figures=false",
    "survey=1",
]


@pytest.fixture
def export_run(run_command):
    """Return a function that exports into the directory `firmware`."""
    return lambda *overrides: run_command(*overrides, "out=firmware", name="export", directory=None)


def read_exported_dt():
    return float(re.search(r"_DT (\S+)", Path("firmware/controller.h").read_text())[1])


def test_export_of_sampled_run_learns_at_its_sample_time(run_command, export_run, compile_export):
    Path("loaded_integrator.py").write_text(PLANT_SOURCE)
    assert run_command(*SETTINGS, "duration=0.02", "sampling.dt=0.01", directory="run").status == 0
    result = export_run(*SETTINGS, "run=run")
    assert result.status == 0, result.err
    assert read_exported_dt() == 0.01

    device = compile_export(Path("firmware").resolve(), (1,))
    x = np.zeros(1)
    for t in np.arange(3000) / 100:
        x = x + 0.01 * (2 + device.step(t, x, [0.0], [0.0]))
        assert device.status == StepStatus.OK
    assert abs(x[0]) < 1e-6  # without adaptation, the load leaves an offset of 2 / gain

    for override, expected in (("dt=0.002", 0.002), ("sampling.dt=0.005", 0.005)):
        assert export_run(*SETTINGS, "run=run", override).status == 0
        assert read_exported_dt() == expected


def test_export_takes_sampling_settings_of_run(run_command, export_run):
    overrides = "experiment=unknown_hopfield network=hopfield controller=direct law=gradient"
    sampling = "sampling.dt=0.01 sampling.max_delay=3 sampling.sensor_range=[-9,9]"
    arguments = f"{overrides} {sampling} duration=0.02 survey=1 figures=false".split()
    assert run_command(*arguments, directory="run").status == 0
    assert export_run("run=run").status == 0
    actual = Path("firmware/controller.c").read_text()
    assert export_run(*arguments, "run=run", "dt=0.01", "max_delay=3").status == 0
    assert actual == Path("firmware/controller.c").read_text()

    checkpoint = read_checkpoint("run")
    write_checkpoint(Path("python.pt"), checkpoint | {"config": {}})  # as a run from Python has
    assert export_run(*overrides.split(), "survey=1", "run=python.pt").status == 0
    assert read_exported_dt() == 0.01


def test_export_of_frozen_run_does_not_adapt(compose_config, run_command):
    overrides = "experiment=unknown_hopfield network=static controller=direct law=leakage"
    overrides += " +trainer.freeze=true duration=0.02 survey=1 figures=false"
    assert run_command(*overrides.split(), directory="run").status == 0
    config = ExportConfig.from_mapping(compose_config(overrides, "run=run", command="export"))
    controller = build_deployed_tracker(config, ["law"])
    assert controller.dt == 0.001  # the run's control was continuous
    inputs = [controller.step(t, [1, 1], [0, 0], [0, 0]) for t in np.arange(50) / 1000]
    np.testing.assert_allclose(inputs[-1], inputs[0], rtol=1e-12)


def test_diverged_run_is_refused(run_command, export_run):
    Path("loaded_integrator.py").write_text(PLANT_SOURCE)
    unstable = [*SETTINGS, "sampling.dt=0.01", "sampling.latency=0.5", "duration=200"]
    assert run_command(*unstable, directory="run").metrics["status"] == "diverged"
    for source in ("run", "run/checkpoint.pt"):
        result = export_run(*unstable, f"run={source}")
        assert result.status == 1 and "has status diverged" in result.err
    assert not Path("firmware").exists()


@pytest.mark.parametrize(("name", "status"), [("killed", "unfinished"), ("sampled", "interrupted")])
def test_unfinished_run_is_refused(name, status, export_run):
    shutil.copytree(SAMPLE_DIRECTORY / name, "run")
    result = export_run("run=run")
    assert result.status == 1 and f"run is {status}" in result.err and "resume=run" in result.err
    assert not Path("firmware").exists()
