"""Saving and loading models: the stored format, and corrupt files."""

import errno
import os
from random import Random

import numpy as np
import pytest
import torch

from rnn_track.errors import InputError
from rnn_track.sysid import (
    fit_narx,
    load_model,
)

from .helpers import (
    FIRST_ORDER_DIAGRAM,
)


def test_model_with_numpy_settings_loads(linear_logs, tmp_path):
    fit_narx(linear_logs[0], lags=np.int64(2)).save(tmp_path / "model.pt")
    assert load_model(tmp_path / "model.pt").lags == 2


def test_format_version_1_is_readable(tmp_path):
    """ẋ = (u − x)/2 per sample and y = 10 + 3x, written out as the file stores it."""
    network = {
        "dead_time": [1.0],
        "lag": [],
        "rate": [0.5],
        "typical": [[0.0]] * 32,
        "mean": [0.0, 0.0],
        "covariance": [[1.0, 0.0], [0.0, 1.0]],
        "noise": [[1e-6], [0.0]],
    }
    for layer, linear in ("field", [-1.0, 1.0, 0.0]), ("readout", [1.0, 0.0, 0.0]):
        values = {"linear": [linear], "inner": [[]] * 3, "outer": [[]], "ramp": []}
        network |= {f"{layer}.{key}": value for key, value in values.items()}
    state = {f"networks.0.{key}": value for key, value in network.items()}
    state |= {"u_mean": [0.0], "u_scale": [1.0], "y_mean": [10.0], "y_scale": [3.0]}
    shape = {"order": 1, "inputs": 1, "outputs": 1, "units": 0, "readout_units": 0}
    shapes = [shape | {"taps": 0, "substeps": 1}]
    content = {
        "format_version": 1,
        "kind": "rnn",
        "settings": {"dt": 2.0, "inputs": ["u"], "outputs": ["y"], "shapes": shapes},
        "summary": {},
        "state": {key: torch.tensor(value) for key, value in state.items()},
    }
    torch.save(content, tmp_path / "model.pt")
    y = load_model(tmp_path / "model.pt").simulate(np.ones(10), [10.0])
    np.testing.assert_allclose(y[:, 0], 13 - 3 * np.exp(-np.arange(10) / 2), atol=2e-3)


class CodeExecutingObject:
    def __reduce__(self):
        return pytest.fail, ("loading executed code",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CodeExecutingObject(), "not a fitted model"),
        ({"format_version": 99}, "newer"),
        ([1], "not a fitted model"),
    ],
)
def test_load_rejects_unknown_formats_and_newer_versions(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.pt")


def test_corrupt_model_is_rejected_or_loads_unchanged(first_order_log, first_order_model, tmp_path):
    first_order_model.y_scale[:] = 3.25
    first_order_model.save(path := tmp_path / "model.pt")
    original = path.read_bytes()
    expected = first_order_model.simulate(first_order_log.u, first_order_log.y[:5])
    rng = Random(0)
    weight_offset = original.index(np.float64(3.25).tobytes()) + 5
    for offset in [weight_offset, *rng.sample(range(len(original)), 40)]:
        flipped = (
            original[:offset] + bytes([original[offset] ^ 1 << offset % 8]) + original[offset + 1 :]
        )
        for content in flipped, original[:offset]:
            path.write_bytes(content)
            try:
                loaded = load_model(path)
            except InputError as error:
                assert "corrupt" in str(error)
            else:
                np.testing.assert_array_equal(
                    loaded.simulate(first_order_log.u, first_order_log.y[:5]), expected
                )


@pytest.mark.parametrize(
    "change",
    [
        {"diagrams": [[FIRST_ORDER_DIAGRAM[0] | {"channel": 7}]]},
        {"diagrams": [[FIRST_ORDER_DIAGRAM[0], {"kind": "dead_time", "delay": 1e12}]]},
        {"diagrams": [[FIRST_ORDER_DIAGRAM[0], {"kind": "first_order"}]]},
        {"diagrams": [[FIRST_ORDER_DIAGRAM[0], {"kind": "first_order", "time": -1.0}]]},
        {"diagrams": []},
        {"dt": float("nan")},
        {"outputs": ["y", "z"], "diagrams": [FIRST_ORDER_DIAGRAM, FIRST_ORDER_DIAGRAM]},
    ],
)
def test_load_rejects_invalid_settings(first_order_model, tmp_path, change):
    first_order_model.save(path := tmp_path / "model.pt")
    content = torch.load(path)
    torch.save(content | {"settings": content["settings"] | change}, path)
    with pytest.raises(InputError, match="corrupt"):
        load_model(path)


def test_load_rejects_oversized_settings_before_allocation(first_order_model, tmp_path):
    first_order_model.save(path := tmp_path / "model.pt")
    settings = {"dt": 1.0, "inputs": ["u"], "outputs": ["y"], "lags": 10**6, "units": 10**6}
    torch.save(torch.load(path) | {"kind": "narx", "settings": settings}, path)
    with pytest.raises(InputError, match="corrupt") as exception_info:
        load_model(path)
    assert "exceeds every dimension" in str(exception_info.value.__cause__)


def test_failed_save_keeps_the_previous_file(first_order_model, tmp_path, monkeypatch):
    def raise_disk_full_error(file):
        raise OSError(errno.ENOSPC, "No space")

    first_order_model.save(tmp_path / "model.pt")
    first_order_model.y_scale[:] = 2
    monkeypatch.setattr(os, "fsync", raise_disk_full_error)
    with pytest.raises(OSError, match="No space"):
        first_order_model.save(tmp_path / "model.pt")
    assert load_model(tmp_path / "model.pt").y_scale == 1
