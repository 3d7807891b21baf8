"""Time columns: dates, clock times and serial date numbers."""

import numpy as np
import pandas as pd
import pytest

from rnn_track.errors import InputError

from .example_log import (
    U,
    Y,
    assert_equals_example,
)


def format_timestamped_log(time_format, start="2024-03-11 23:59:50", step="2s"):
    times = pd.date_range(start, periods=12, freq=step).strftime(time_format)
    return "time,pump,level\n" + "\n".join(map("{},{},{}".format, times, U, Y, strict=False))


def format_serial_date_log(name, first=45362.9):
    rows = map("{:.8f},{},{}".format, first + np.arange(12) / 48, U, Y, strict=False)
    return "\n".join([f"{name},pump,level", *rows])


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%Y/%m/%d %H:%M:%S",
        "%d %b %Y %H:%M:%S",
        "%H:%M:%S",
        "%M:%S.0",
        "%Y%m%d%H%M%S",
    ],
)
def test_timestamps_are_parsed_across_midnight(read_text, time_format):
    assert_equals_example(read_text(format_timestamped_log(time_format)), dt=2)


def test_ambiguous_date_requires_time_format(read_text):
    text = format_timestamped_log("%d/%m/%Y %H:%M:%S")
    with pytest.raises(InputError, match=r"line 7.*day or the month"):
        read_text(text)
    assert_equals_example(read_text(text, time="time", time_format="%d/%m/%Y %H:%M:%S"), dt=2)


def test_two_digit_year_is_ambiguous(read_text):
    with pytest.raises(InputError, match=r"line 7.*the year"):
        read_text(format_timestamped_log("%y-%m-%d %H:%M:%S"))


@pytest.mark.parametrize("first", [45362.9, 739322.9], ids=["spreadsheet", "MATLAB"])
def test_serial_dates_require_time_format_or_a_date_header(read_text, first):
    with pytest.raises(InputError, match=r"^time_format .*line 2.*count of days"):
        read_text(format_serial_date_log("update", first), time=0)
    for log in (
        read_text(format_serial_date_log("t", first), time=0, time_format="days"),
        read_text(format_serial_date_log("Date"), time=0),
    ):
        assert_equals_example(log, dt=pytest.approx(1800))
    for log in (
        read_text(format_serial_date_log("t"), time=0, time_format="number"),
        read_text(format_serial_date_log("t (s)"), time=0),
    ):
        assert_equals_example(log, dt=pytest.approx(1 / 48))


def test_compact_dotted_and_date_only_timestamps_are_parsed(read_text):
    assert_equals_example(read_text(format_timestamped_log("%Y%m%d", "2024-03-25", "1D")), dt=86400)
    assert_equals_example(read_text(format_timestamped_log("%d.%m.%Y %H:%M:%S")), dt=2)
    assert_equals_example(
        read_text(format_timestamped_log("%d %b %Y %H:%M:%S").replace(" 00:00:00", "")), dt=2
    )
