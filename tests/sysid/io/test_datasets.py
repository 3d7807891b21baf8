"""Several files, and the split into training and test data."""

import numpy as np
import pytest

from rnn_track.errors import InputError
from rnn_track.sysid import read_log
from rnn_track.sysid.io.datasets import read_split

from .example_log import CLEAN, DIALECTS, Y, assert_equals_example


def test_read_split_applies_each_split_setting(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(CLEAN)
    data = {"root": tmp_path, "path": "a", "input": 1, "output": 2, "time": 0}
    train, test = read_split(data | {"path": ["a", "b"], "test_fraction": 0.25})
    assert [len(record) for record in train.records + test.records] == [9, 9, 3, 3]
    np.testing.assert_array_equal(test.records[0].y[:, 0], Y[9:])
    assert read_split(data | {"test_fraction": 0})[1] is None
    assert_equals_example(read_split(data | {"test_path": "b"})[1])
    assert "also training data" in read_split(data | {"test_path": "a"})[1].notes[0]
    assert not read_split(data | {"rows": [0, 6], "test": [{"rows": [6, None]}]})[1].notes
    assert read_split(data | {"test": [{"rows": [4, None], "output": 1, "input": 2}]})[1].y[0] == 20
    with pytest.raises(InputError, match="cannot be combined"):
        read_split(data | {"test_path": "b", "test_fraction": 0.5})


def test_files_must_match_in_column_order_unit_and_sample_time(read_text, tmp_path):
    with pytest.raises(InputError, match="no column 'level"):
        read_text(DIALECTS["case and units"], output="level (m)")
    (tmp_path / "metres").write_text(DIALECTS["case and units"].replace("cm", "m"))
    with pytest.raises(InputError, match=r"metres has Level \(m\) where log.csv has Level \(cm\)"):
        read_log([tmp_path / "log.csv", tmp_path / "metres"], "pump", "level", time=0)
    (tmp_path / "a").write_text(CLEAN)
    (tmp_path / "b").write_text(CLEAN.replace("pump,level", "level,pump"))
    data = {"root": tmp_path, "path": "a", "input": 1, "output": 2, "dt": 1}
    with pytest.raises(InputError, match="b has level where a has pump"):
        read_split(data | {"test_path": "b"})
    with pytest.raises(InputError, match="dt is 2 in one entry and 1 in another"):
        read_split(data | {"test": [{"dt": 2}]})
