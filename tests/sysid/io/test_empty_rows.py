"""Rows without numbers in a log that has no time column."""

import numpy as np
import pandas as pd
import pytest

from rnn_track.errors import InputError
from rnn_track.sysid import (
    read_log,
)

from .example_log import (
    CLEAN,
    ROWS,
    U,
    Y,
    assert_equals_example,
    replace_row,
)

UNTIMED_ROWS = [row.partition(",")[2] for row in ROWS]


def format_log_without_time_column(rows):
    return "\n".join(["pump,level", *rows]) + "\n"


@pytest.mark.parametrize("row", [",", '"",""', "timeout", "ERR,ERR"])
def test_row_without_numbers_requires_empty_rows_option(read_text, row):
    text = format_log_without_time_column([*UNTIMED_ROWS[:5], row, *UNTIMED_ROWS[6:]])
    with pytest.raises(InputError, match=r"^empty_rows .*line 7 .*may not be a sample"):
        read_text(text, dt=0.5)
    with_gap = read_text(text, dt=0.5, empty_rows="missing")
    np.testing.assert_array_equal(with_gap.y[:, 0], np.where(np.arange(12) == 5, np.nan, Y))
    skipped = read_text(text, dt=0.5, empty_rows="skip")
    np.testing.assert_array_equal(skipped.y[:, 0], np.delete(Y, 5))
    np.testing.assert_array_equal(read_text(text, dt=0.5, rows=[5, None]).y[:, 0], Y[6:])


def test_blank_row_in_series_or_sheet_requires_empty_rows_option(read_text, tmp_path):
    with pytest.raises(InputError, match="line 4 is empty"):
        read_text("level\n1.5\n2.5\n\n0.5\n3.5\n", None, dt=1)
    frame = pd.DataFrame({"pump": U, "level": Y})
    frame.iloc[5] = np.nan
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(InputError, match="line 7 is empty"):
        read_log(tmp_path / "a.xlsx", "pump", "level", dt=1)


@pytest.mark.parametrize(
    "text",
    [
        format_log_without_time_column(UNTIMED_ROWS).replace("\n", "\n\n"),
        format_log_without_time_column(UNTIMED_ROWS).replace("\n", "\r\r\n"),
        "\n\n" + format_log_without_time_column(["", ",", *UNTIMED_ROWS, ",", ""]),
        format_log_without_time_column([*UNTIMED_ROWS[:5], "", "# paused", *UNTIMED_ROWS[5:]]),
        replace_row(5, ",,\n" + ROWS[5]),  # a column that steps evenly settles it
        CLEAN + "Mean,1,2\nTotal,12,24\n",
    ],
    ids=range(6),
)
def test_unambiguous_non_data_rows_are_skipped(read_text, text):
    assert_equals_example(read_text(text, dt=0.5))


def test_blank_line_is_skipped_with_a_note(read_text):
    text = format_log_without_time_column([*UNTIMED_ROWS[:5], "", *UNTIMED_ROWS[5:]])
    assert_equals_example(log := read_text(text, dt=0.5))
    assert "line 7: blank lines" in log.notes[0]
    assert np.isnan(read_text(text, dt=0.5, empty_rows="missing").y[5, 0])


def test_missing_sample_is_detected_among_double_spaced_rows(read_text):
    text = format_log_without_time_column([*UNTIMED_ROWS[:5], ",", *UNTIMED_ROWS[6:]]).replace(
        "\n", "\n\n"
    )
    with pytest.raises(InputError, match="line 13 is empty"):
        read_text(text, dt=0.5)
    assert np.isnan(read_text(text, dt=0.5, empty_rows="missing").y[:, 0]).nonzero()[
        0
    ].tolist() == [5]
