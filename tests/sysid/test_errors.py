"""Invalid settings and arguments, and interrupted runs, give a short message."""

import errno
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from rnn_track import identify
from rnn_track.cli import CONF
from rnn_track.errors import InputError
from rnn_track.sysid import (
    Log,
    Record,
    fit_modular,
    load_model,
    predict,
    validate,
)
from rnn_track.sysid.modular import BLOCKS

ALWAYS_INVALID = [float("nan"), float("inf"), -0.5, [[1]], {"a": 1}]


INVALID_BY_KEY = {
    "seed": [-1, 10**30, "a", True, None],
    "data.input": [-1, "a", True],
    "data.output": [9, [], None],
    "data.time": [-1, [0, 1], None],
    "data.dt": [0, 1e300, "1", True],
    "data.rows": [5, [0], [0, 0.5], [7, 3]],
    "data.test_fraction": [1, False, "half"],
    "data.warmup": [0, 10**9, 250, None],
    "data.horizon": [0, 10**30],
    "data.separator": ["", "ab", "."],
    "data.time_format": ["seconds"],
    "data.empty_rows": ["keep", True],
    "data.encoding": ["klingon", "hex"],
    "model.order": [0, 10**9, True],
    "model.units": [-1, 10**9],
    "model.lags": [0, 10**9],
    "model.members": [0, 10**9, None],
    "model.effort": [0, 1e9],
    "model.dead_time": [1e9, [1, 2]],
    "model.time_constants": [[0], 1e300],
    "model.generations": [0, 10**30],
    "model.seconds": [0, "soon"],
    "model.samples": [1, 10**9],
    "model.workers": [0, 10**9],
    "model.checkpoint": [True, "", "."],
    "model.resume": [True, "nowhere"],
}


MODELS = sorted(path.stem for path in CONF.glob("model/*.yaml"))


def load_config_group(name):
    return OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))


@pytest.fixture
def log(first_order_log, tmp_path, monkeypatch):
    """`first_order_log`, also written to test.csv in the working directory."""
    monkeypatch.chdir(tmp_path)
    columns = np.c_[np.arange(300), first_order_log.u, first_order_log.y]
    np.savetxt("test.csv", columns, header="t u y")
    return first_order_log


@pytest.fixture
def run_identify(log, run_command):
    common = "data.path=test.csv data.input=u data.output=y data.time=t"
    return lambda overrides: run_command(*f"{common} {overrides}".split(), name="identify")


KEYS = [("linear", key) for key in ("seed", "data.typo", "model.seed")]
KEYS += [("linear", f"data.{key}") for key in load_config_group("data/log")]
KEYS += [(name, f"model.{key}") for name in MODELS for key in load_config_group(f"model/{name}")]


@pytest.mark.parametrize(("name", "key"), KEYS)
def test_invalid_value_error_names_setting(log, tmp_path, name, key):
    data = load_config_group("data/log") | {
        "path": "test.csv",
        "input": "u",
        "output": "y",
        "time": "t",
    }
    settings = load_config_group(f"model/{name}") | (
        {"checkpoint": None} if name == "modular" else {}
    )
    for value in ALWAYS_INVALID + INVALID_BY_KEY.get(key, []):
        config = OmegaConf.create({"seed": 0, "figures": False, "data": data, "model": settings})
        OmegaConf.update(config, key, value, merge=False)
        with pytest.raises(InputError, match=key.rpartition(".")[2]) as exception_info:
            identify.main.__wrapped__(config, tmp_path)
        assert len(str(exception_info.value)) < 400


@pytest.mark.parametrize(
    ("overrides", "prefix"),
    [
        ("figures=maybe", "figures must"),
        ("data.decimal=x", "data.decimal must"),
        ("data.output=z", "data.output is not found: test.csv has no column"),
        ("data.rows=[5,5]", "data.rows must select at least 2 of the 300 data rows of test.csv"),
        ("data.test_fraction=1", "data.test_fraction must"),
        # The file's name starts like the key data.test, and must not get the prefix itself.
        ("data.input=y", "data: test.csv: y occurs twice"),
    ],
)
def test_command_error_starts_with_the_dotted_key(run_identify, overrides, prefix):
    result = run_identify(overrides)
    assert result.status == 1
    assert result.err.startswith(f"Error: {prefix}")


def test_ambiguous_file_error_names_the_key_to_set(run_identify, tmp_path):
    (tmp_path / "test.csv").write_text("t;u;y\n0;1,500;1\n1;2,250;2\n2;1,000;3\n")
    assert run_identify("").err.startswith("Error: data.decimal must be set")


def test_invalid_argument_error_names_argument(log, first_order_model):
    u = log.u
    y = log.y
    for call, message in [
        (lambda: Log.from_arrays("u", y), "u must contain real"),
        (lambda: Log.from_arrays(u, y * 1j), "y must contain real"),
        (lambda: Log.from_arrays(None, y.T), "y must have shape"),
        (lambda: Log.from_arrays(u, y * 1e300), "up to 1e"),
        (lambda: log.split(True), "fraction must"),
        (lambda: fit_modular(y), "log must be a Log"),
        (lambda: fit_modular(log, progress=None), "progress"),
        (lambda: fit_modular(replace(log, records=[Record(u[:, 0], y)])), "shape"),
        (lambda: fit_modular(replace(log, records=[Record(u[1:], y)])), "299 samples"),
        (lambda: validate(first_order_model, log, y), "test must be a Log"),
        (lambda: predict("model.pt", log), "model must"),
        (lambda: predict(first_order_model, Log.from_arrays(None, y)), "signals"),
        (lambda: first_order_model.simulate(u, y[:5], earlier=3), "earlier"),
        (lambda: first_order_model.forecast(y, 10**12), "steps"),
        (lambda: first_order_model.forecast(y, 5), "for a series"),
        (lambda: first_order_model.module(1), "output"),
        (lambda: first_order_model.module()(torch.ones(5)), "shape"),
        (lambda: first_order_model.save(None), "file"),
        (lambda: load_model(None), "path"),
        (lambda: BLOCKS["first_order"](time=0), "time of first_order"),
        (lambda: BLOCKS["dead_time"](delay=1e12)(torch.ones(3)), "delay"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_resume_rejects_a_corrupt_search_file(log, tmp_path):
    fit_modular(log, generations=1, workers=1, checkpoint=(path := tmp_path / "search.json"))
    original = path.read_text()
    modified = original.replace('"error": 0.', '"error": 0.0', 1)
    assert modified != original
    for text in modified, original[: len(original) // 2], "", "[]", "[" * 100_000:
        path.write_text(text)
        with pytest.raises(InputError, match=r"resume .* is corrupt"):
            fit_modular(log, resume=path)


@pytest.mark.parametrize(
    ("exception", "status", "file_count"),
    [(KeyboardInterrupt(), 130, 2), *((OSError(errno.ENOSPC, "No space"), 1, n) for n in (1, 3))],
)
def test_interrupted_write_leaves_only_readable_files(
    run_identify, tmp_path, monkeypatch, exception, status, file_count
):
    def raise_fsync_error(file):
        if len(list((tmp_path / "out").glob("[a-z]*.*"))) >= file_count:
            os.ftruncate(file, 10)
            raise exception

    monkeypatch.setattr(os, "fsync", raise_fsync_error)
    result = run_identify("model=narx model.lags=2 model.units=1")
    assert result.status == status
    assert "Traceback" not in result.err
    loaders = {".pt": load_model, ".json": lambda p: json.loads(p.read_text()), ".npz": np.load}
    remaining_paths = [
        p for p in (tmp_path / "out").rglob("*") if p.is_file() and ".hydra" not in p.parts
    ]
    assert len([loaders[path.suffix](path) for path in remaining_paths]) == file_count
