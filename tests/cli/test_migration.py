"""Tests that commands apply the defaults of release 0.1.0 to runs stored by that release.

The samples in tests/formats/version_1 were written by 0.1.0. `user_class` is a run of the default
controller on the plant in user_class/plant.py. `defaults.json` is the parsed conf/ of 0.1.0.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from rnn_track.config.migration import CONF, DEFAULTS_VERSION, list_archive_directories
from rnn_track.training.checkpoints import read_checkpoint, write_checkpoint

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "formats" / "version_1"
GLOBAL_FILES = ("train.yaml", "loop/default.yaml", "ensemble/default.yaml")


def load_yaml(path):
    return yaml.safe_load(Path(path).read_bytes())


def copy_sample_run(name):
    """Copy a sample to the working directory as `job`, and return its original overrides."""
    shutil.copytree(SAMPLE_DIRECTORY / name, "job")
    shutil.copy(SAMPLE_DIRECTORY / "user_class" / "plant.py", ".")
    return load_yaml("job/.hydra/overrides.yaml")


def select_keys(config, template):
    """Return `config` without the keys that `template` lacks, at any depth."""
    if not (isinstance(config, dict) and isinstance(template, dict)):
        return config
    return {key: select_keys(config[key], template[key]) for key in template if key in config}


def test_every_changed_default_is_archived():
    directories = [*list_archive_directories(1), CONF]
    archived_global_defaults = load_yaml(directories[0] / "version.yaml")
    for name, expected in json.loads((SAMPLE_DIRECTORY / "defaults.json").read_text()).items():
        actual = load_yaml(
            next(directory / name for directory in directories if (directory / name).exists())
        )
        if name in GLOBAL_FILES:  # later versions may add keys to these files
            expected.pop("defaults", None)
            actual = select_keys(actual | archived_global_defaults, expected)
        assert actual == expected, f"conf/{name} changed: archive it, see docs/stored-runs.md"
    assert load_yaml(CONF / "version.yaml") == {"defaults_version": DEFAULTS_VERSION}


@pytest.mark.parametrize("name", ["user_class", "sampled"])
def test_original_command_resumes_run(name, run_command):
    overrides = copy_sample_run(name)
    stored_config = load_yaml("job/.hydra/config.yaml") | {"duration": 2}
    del stored_config["resume"]  # a checkpoint does not store `resume`
    result = run_command(*overrides, "duration=2", "resume=job", directory="job")
    assert result.status == 0, result.err
    assert "defaults_version=1" in result.err
    assert result.trajectory["t"][-1] == 2
    assert select_keys(read_checkpoint("job")["config"], stored_config) == stored_config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("law.gain=7", "law.gain was 50, and is now 7"),
        ("input.lag=0.01", "input.lag was 0.0, and is now 0.01"),
        ("law=gradient", "law._target_ was"),
    ],
)
def test_resume_rejects_changed_override(override, message, run_command):
    overrides = copy_sample_run("user_class")
    result = run_command(*overrides, override, "resume=job", directory="job")
    assert result.status == 1 and message in result.err, result.err


def test_disallowed_stored_target_is_not_instantiated(run_command):
    overrides = copy_sample_run("user_class")
    checkpoint = read_checkpoint("job")
    checkpoint["config"]["controller"] = {"_target_": "os.mkdir", "path": "created"}
    write_checkpoint(Path("job/checkpoint.pt"), checkpoint)
    for arguments in ([], overrides):
        assert run_command(*arguments, "resume=job", directory=None).status == 1
    assert run_command("run=job", name="export").status == 1
    run_command(*overrides, "run=job", name="export")  # builds the command's controller
    assert not Path("created").exists()


def test_exported_source_is_identical_with_and_without_overrides(run_command):
    overrides = copy_sample_run("finished")
    for directory, arguments in (("without_overrides", []), ("with_overrides", overrides)):
        result = run_command(*arguments, "run=job", "dt=0.01", name="export", directory=directory)
        assert result.status == 0, result.err
    expected_source = Path("with_overrides/controller.c").read_text()
    assert Path("without_overrides/controller.c").read_text() == expected_source


def test_export_accepts_user_class_given_original_overrides(run_command):
    result = run_command(*copy_sample_run("user_class"), "run=job", name="export")
    assert result.status == 0, result.err


def test_pretrained_run_inherits_defaults_version_and_resumes(run_command):
    overrides = [*copy_sample_run("user_class"), "pretrained=job/checkpoint.pt"]
    result = run_command(*overrides)
    assert result.status == 0, result.err
    expected = read_checkpoint("job")
    np.testing.assert_array_equal(result.trajectory["weights"][0], expected["network"]["weights"])
    assert read_checkpoint("out")["config"]["law"] == expected["config"]["law"]
    assert run_command(*overrides, "resume=out", "duration=0.6").status == 0


def test_new_run_uses_current_defaults_version_unless_overridden(run_command):
    overrides = ["experiment=unknown_mackey_glass", "duration=0.02", "figures=false"]
    overrides.append("network.features.universal.lags=[]")
    assert "defaults_version" not in run_command(*overrides, "resume=new", directory="new").err
    assert read_checkpoint("new")["config"]["defaults_version"] == DEFAULTS_VERSION

    assert run_command(*overrides, "defaults_version=1").status == 0
    version_1_defaults = json.loads((SAMPLE_DIRECTORY / "defaults.json").read_text())
    assert read_checkpoint("out")["config"]["law"] == version_1_defaults["law/composite.yaml"]


@pytest.mark.parametrize("value", ["0", "1.5", "old", "true", "null", str(DEFAULTS_VERSION + 1)])
def test_invalid_defaults_version_is_named_in_error(value, run_command):
    result = run_command(f"defaults_version={value}")
    assert result.status == 1 and "defaults_version" in result.err


def test_run_with_newer_defaults_version_is_rejected(run_command):
    copy_sample_run("finished")
    checkpoint = read_checkpoint("job")
    checkpoint["config"]["defaults_version"] = DEFAULTS_VERSION + 1
    write_checkpoint(Path("job/checkpoint.pt"), checkpoint)
    assert "newer rnn_track" in run_command("resume=job", directory=None).err
    assert "newer rnn_track" in run_command("run=job", name="export").err
