"""Workbooks, MATLAB and NumPy files, and the size limits."""

from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

from rnn_track.errors import InputError
from rnn_track.sysid import (
    read_log,
)
from rnn_track.sysid.io import formats

from .example_log import (
    CLEAN,
    T,
    U,
    Y,
    assert_equals_example,
)


def test_binary_formats_match_reference_log(tmp_path):
    columns = {"time": T, "pump": U, "level": Y}
    pd.DataFrame(columns).to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    savemat(tmp_path / "a.mat", columns | {"gain": 3.0})
    savemat(tmp_path / "struct.mat", {"run": columns})
    np.savez(tmp_path / "a.npz", **columns)
    np.save(tmp_path / "a.npy", np.column_stack([T, U, Y]))
    for name in "a.xlsx", "a.mat", "struct.mat", "a.npz":
        assert_equals_example(read_log(tmp_path / name, "Pump", "level", time="time"))
    assert_equals_example(read_log(tmp_path / "a.npy", 1, 2, time=0))


def test_workbook_cells_keep_their_types(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Run")
    for k, level in enumerate([990, 1.015, "#N/A", 2.125]):
        sheet.append([timedelta(hours=12 * k), k == 1, level, "#DIV/0!"])
    workbook.save(tmp_path / "a.xlsx")
    for name in None, "run", 1:
        log = read_log(tmp_path / "a.xlsx", 1, 2, time=0, sheet=name)
        assert (log.dt, log.u[:, 0].tolist()) == (43200, [0, 1, 0, 0])
        np.testing.assert_array_equal(log.y[:, 0], [990, 1.015, np.nan, 2.125])
    with pytest.raises(InputError, match=r"line 1: '#DIV/0!'"):
        read_log(tmp_path / "a.xlsx", 1, 3, time=0)
    with pytest.raises(InputError, match=r"sheet 'x' is not in.*Run"):
        read_log(tmp_path / "a.xlsx", 1, 2, time=0, sheet="x")


def test_pickled_corrupt_absent_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    np.save(tmp_path / "pickle.npy", np.array([{}, {}]), allow_pickle=True)
    (tmp_path / "broken.xlsx").write_text(CLEAN)
    for name, message in (
        ("pickle.npy", "pickle"),
        ("broken.xlsx", "cannot be read"),
        ("x", "no file"),
    ):
        with pytest.raises(InputError, match=message):
            read_log(tmp_path / name, 0, 1, dt=1)
    monkeypatch.setattr(formats, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="more than 10 bytes"):
        read_log(tmp_path / "broken.xlsx", 0, 1, dt=1)


def test_matlab_file_that_crashes_scipy_is_rejected(tmp_path):
    savemat(tmp_path / "a.mat", {"y": Y})
    content = bytearray((tmp_path / "a.mat").read_bytes())
    content[176:178] = b"\xff\x7f"  # the type of the numbers
    (tmp_path / "a.mat").write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_log(tmp_path / "a.mat", None, "y", dt=1)


def test_uncompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 20_000)
    np.savez_compressed(tmp_path / "a.npz", y=np.zeros(10_000))
    savemat(tmp_path / "a.mat", {"y": np.zeros(10_000)}, do_compression=True)
    workbook = openpyxl.Workbook()
    workbook.active["XFD1"] = 1
    for k in range(2, 40):
        workbook.active[f"A{k}"] = k
    workbook.save(tmp_path / "a.xlsx")
    for name in "a.npz", "a.mat":
        with pytest.raises(InputError, match="more than 20,000 bytes"):
            read_log(tmp_path / name, None, 0, dt=1)
    monkeypatch.undo()
    monkeypatch.setattr(formats, "MAX_CELLS", 100_000)
    with pytest.raises(InputError, match="more than 100,000 cells"):
        read_log(tmp_path / "a.xlsx", None, 0, dt=1)
