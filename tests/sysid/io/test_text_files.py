"""Delimited text: dialects, headers, decimal marks, and errors that name their line."""

import numpy as np
import pandas as pd
import pytest

from rnn_track.errors import InputError

from .example_log import (
    CLEAN,
    DIALECTS,
    ROWS,
    U,
    Y,
    assert_equals_example,
    replace_row,
)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_match_reference_log(read_text, dialect):
    assert_equals_example(read_text(DIALECTS[dialect]))


def test_columns_are_selected_by_index_without_a_header(read_text):
    assert_equals_example(read_text("\n".join(ROWS), 1, 2, time=0))


@pytest.mark.parametrize("separator", ["\t", r"\t", "tab", "TAB", "whitespace"])
def test_separator_accepts_names_for_tab(read_text, separator):
    assert_equals_example(read_text(DIALECTS["tabs"], time="time", separator=separator))


@pytest.mark.parametrize("index", [False, True])
def test_pandas_index_header_is_not_a_sample(read_text, index):
    text = pd.DataFrame(np.column_stack([U, Y])).to_csv(index=index)
    assert_equals_example(read_text(text, 0 + index, 1 + index, dt=0.5))


def test_r_header_without_row_number_column_is_rejected(read_text):
    rows = (f"{k + 1},{row},ok" for k, row in enumerate(ROWS))
    with pytest.raises(InputError, match="no header matches"):
        read_text("\n".join(["time,pump,level,note", *rows]))


@pytest.mark.parametrize("text", ["ERR,ERR,ERR", "time,pump,level", "# a,b,c"])
def test_text_after_the_first_sample_is_not_a_header(read_text, text):
    log = read_text(replace_row(1, f"{text}\n{ROWS[1]}"))
    assert_equals_example(log)
    assert log.outputs == ["level"]


def test_numbers_above_a_header_require_column_names(read_text):
    with pytest.raises(InputError, match=r"line 2 may be a sample.*line 3"):
        read_text(replace_row(1, f"ERR,ERR,ERR\n{ROWS[1]}"), 1, 2, time=0)
    assert_equals_example(read_text("count,rate,gain\n12,2,1\n" + CLEAN))


def test_explicit_decimal_comma_is_not_a_separator(read_text):
    log = read_text("1,5\n2,25\n3,5\n", None, 0, dt=1, decimal=",")
    assert log.y[:, 0].tolist() == [1.5, 2.25, 3.5]


def test_ambiguous_comma_requires_decimal_option(read_text):
    text = "u;y\n1,500;1\n2,250;2\n1,000;3\n"
    with pytest.raises(InputError, match=r"line 2.*decimal or a thousands"):
        read_text(text, "u", "y", dt=1)
    assert read_text(text, "u", "y", dt=1, decimal=",").u[0, 0] == 1.5
    assert read_text(text, "u", "y", dt=1, decimal=".").u[0, 0] == 1500


def test_integer_pairs_require_separator_option(read_text):
    text = "".join(f"{whole},25\n" for whole in range(12))
    with pytest.raises(InputError, match="decimal comma"):
        read_text(text, [], 0, dt=0.5)
    log = read_text(text, [], 0, dt=0.5, separator=";")
    np.testing.assert_array_equal(log.y[:, 0], np.arange(12) + 0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (replace_row(4, "2.0,2O,0.5"), r"line 6: '2O' in pump is not a number"),
        (replace_row(0, "0.0,0,oops"), r"line 2: 'oops' in level"),
        (replace_row(0, "#DIV/0!,0,1"), r"line 2: '#DIV/0!' in time"),
        (replace_row(4, "2.0,20,inf"), r"line 6.*not finite"),
        (replace_row(4, "2.0,20"), r"line 6 has 2 cells"),
        (replace_row(4, "2.0,20,0,5"), r"line 6 has 4 cells"),
        (replace_row(4, "1.5,20,0.5"), r"line 6: the time does not increase"),
        (replace_row(4, ",20,0.5"), r"line 6: the time is empty"),
        (CLEAN.replace("level", "height"), r"no column 'level'.*2: height"),
        (CLEAN.replace("time,pump", "level,pump"), r"all match 'level'"),
        (CLEAN.encode("utf-16"), r"^encoding .* line 1, .* zero byte"),
        ("time,pump,level\n", r"no rows of numbers"),
    ],
    ids=lambda value: value[:30] if len(value) < 50 else "",
)
def test_invalid_cell_error_names_its_line(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Peak,1,2\n", "line 14 has text"),
        (CLEAN.replace("level\n", "level\nGain,1,2\n"), "line 2 has text"),
        (replace_row(4, "ERR,ERR,ERR"), "line 6 has text"),
        (replace_row(4, "time,level,pump"), "line 6 reorders"),
        ("time;pump;level\n0;0;990\n1;1;1.010\n2;0;1.020\n", "line 3.*thousands"),
        ("u,y\n0,5,1,25\n1,5,2,25\n2,5,3,25\n", "line 2.*both separator and decimal"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_ambiguous_row_error_names_its_line(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text, 1, 2, dt=0.5)


@pytest.mark.parametrize(
    "setting", [{"rows": [0, 0.5]}, {"rows": 0.5}, {"time": [0, 1]}, {"time_format": 5}]
)
def test_wrong_type_error_names_argument(read_text, setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} "):
        read_text(CLEAN, **{"time": "time"} | setting)
