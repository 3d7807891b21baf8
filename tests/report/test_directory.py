"""Claiming a run directory, writing files in it, and the command that its summary prints."""

import json
import shlex
import shutil
import sys
import sysconfig

import numpy as np
import pytest

from rnn_track.errors import InputError
from rnn_track.report.directory import claim_run_directory
from rnn_track.report.files import write_metrics
from rnn_track.report.summary import format_command, quote_argument
from rnn_track.serialization import atomic_write


@pytest.mark.parametrize(
    "name", ["metrics.json", "checkpoint.pt", "trajectory.npz", "trajectory.partial"]
)
def test_claim_run_directory_rejects_existing_output(tmp_path, name):
    (tmp_path / "notes.txt").touch()
    claim_run_directory(tmp_path)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="already holds a run"):
        claim_run_directory(tmp_path, marker=".marker")
    assert not (tmp_path / ".marker").exists()


def test_claim_run_directory_with_marker_succeeds_only_once(tmp_path):
    claim_run_directory(tmp_path / "run", marker=".marker")
    with pytest.raises(InputError, match="already holds a run"):
        claim_run_directory(tmp_path / "run", marker=".marker")


def test_failed_write_preserves_previous_metrics(tmp_path):
    write_metrics(tmp_path, {"a": np.array([1.0, np.nan]), "b": {"c": np.float64("inf")}})
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "metrics.json") as file:
        file.write(b"{")
        raise OSError("full")
    (path,) = tmp_path.iterdir()
    assert json.loads(path.read_text()) == {"format_version": 1, "a": [1, None], "b": {"c": None}}


def test_format_command_uses_full_path_if_environment_is_inactive(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"))
    assert format_command("tensorboard", "--logdir", "a b") == "tensorboard --logdir 'a b'"
    monkeypatch.setenv("PATH", "")
    (program,) = shlex.split(format_command("tensorboard"))
    assert shutil.which(program)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"runs\2027_arm", r"runs\2027_arm"),
        (r"C:\My runs\arm", r'"C:\My runs\arm"'),
        ("methods=[pi,pid]", '"methods=[pi,pid]"'),
        ("resume='R&D'", "\"resume='R&D'\""),
    ],
)
def test_quote_argument_uses_double_quotes_on_windows(argument, expected, monkeypatch):
    assert shlex.split(quote_argument(argument)) == [argument]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        quoted_argument = quote_argument(argument)
    assert quoted_argument == expected
