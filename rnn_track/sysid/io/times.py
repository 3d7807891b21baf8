"""Conversion of a column of timestamps or date numbers to seconds. Ambiguity is an error."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io.cells import TIMESTAMP_PATTERN, CellDescriber, is_missing_value
from rnn_track.typing import Array

NUMERIC_TIME_FORMATS = ("days", "number")
_SECONDS_PER_DAY = 86400
_COMPACT_PATTERN = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([T_]?[0-2]\d[0-5]\d([0-5]\d)?)?")
_CLOCK_SUFFIX_PATTERN = re.compile(r" +\d+:\d\d(:\d\d(\.\d+)?)?$")
_TIME_UNIT_PATTERN = re.compile(
    r"(?<![a-z])([mnuµ]?s|m?secs?|\w*seconds?|mins?|minutes?|h|hours?|millis)\b"
)
_DATE_NAME_PATTERN = re.compile(r"(?<![a-z])dat(e|um)")
# The serial date numbers of 1990 to 2059, in a spreadsheet and in MATLAB.
_SERIAL_DATE_RANGES = ((32_874, 58_441), (726_834, 752_401))


def has_timestamps(cells: Sequence[str]) -> bool:
    """Return whether a time column contains dates or clock times, such as 20240311235950."""
    sample = [
        cell.strip()[:40] for cell in (*cells[:20], *cells[-20:]) if not is_missing_value(cell)
    ]
    if not sample:
        return False
    return bool(TIMESTAMP_PATTERN.search(sample[0])) or all(map(_COMPACT_PATTERN.fullmatch, sample))


def convert_numeric_times(
    values: Array, column_name: str, describe_cell: CellDescriber, time_format: str | None
) -> Array:
    """Return serial dates as seconds since the first row, and any other numbers unchanged."""
    if time_format is None and _is_serial_date_candidate(values, column_name.casefold()):
        if not _DATE_NAME_PATTERN.search(column_name.casefold()):
            raise ArgumentError(
                "time_format",
                f"must be set to 'days' or 'number': {describe_cell(0)} may be a date that a "
                "spreadsheet or MATLAB wrote as a count of days",
            )
        time_format = "days"
    if time_format == "days":
        return np.round((values - values[0]) * _SECONDS_PER_DAY, 4)
    return values


def _is_serial_date_candidate(values: Array, column_name: str) -> bool:
    is_in_range = any(
        ((low <= values) & (values < high)).all() for low, high in _SERIAL_DATE_RANGES
    )
    if not is_in_range or len(values) < 2 or _TIME_UNIT_PATTERN.search(column_name):
        return False
    step = np.median(np.abs(np.diff(values)))
    # A decimal step such as 0.1 is usual in seconds, but not in days, except for 6 and 12 hours.
    decimal_steps = np.outer([0.1, 0.01, 0.001], [1, 2, 2.5, 5]).ravel()
    implausible_steps = decimal_steps[~np.isin(decimal_steps, [0.25, 0.5])]
    is_plausible = step <= 1 and not np.isclose(step, implausible_steps, rtol=0.02).any()
    return bool(is_plausible or _DATE_NAME_PATTERN.search(column_name))


def parse_timestamps(
    cells: Sequence[str], describe_cell: CellDescriber, time_format: str | None
) -> Array:
    """Return dates or clock times as seconds since the first row."""
    import pandas as pd

    text = pd.Series([cell.strip()[:100] for cell in cells], dtype=object)
    text = text.str.replace(r"(:\d\d),(\d+)", r"\1.\2", regex=True)
    if time_format is None and re.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d+)?", text[0]):
        return _parse_clock_times(text, describe_cell)
    candidates = _parse_date_candidates(text, time_format)
    valid_candidates = [seconds for seconds in candidates if not np.isnan(seconds).any()]
    if not valid_candidates:
        best = max(candidates, key=lambda seconds: np.isnan(seconds).argmax())
        raise _make_invalid_time_error(describe_cell, best)
    if (is_ambiguous := np.ptp(valid_candidates, axis=0) > 0).any():
        raise ArgumentError(
            "time_format",
            "must be set, for example to '%d/%m/%Y %H:%M:%S': "
            f"{describe_cell(int(is_ambiguous.argmax()))} may have the year, the day or the month "
            "first",
        )
    return valid_candidates[0]


def _parse_clock_times(text: Any, describe_cell: CellDescriber) -> Array:
    """Parse h:mm:ss, or a spreadsheet's mm:ss.0. Either may wrap around to zero."""
    has_hours = text[0].count(":") == 2
    if not has_hours and not text.str.contains(".", regex=False).any():
        raise ArgumentError(
            "time_format",
            f"must be set, for example to '%M:%S': {describe_cell(0)} may start with hours or "
            "with minutes",
        )
    middle_field = r"([0-5][0-9]):" if has_hours else ""
    pattern = rf"^([0-9]+):{middle_field}([0-5][0-9](?:\.[0-9]+)?)$"
    fields = text.str.extract(pattern).to_numpy(dtype=np.float64)
    seconds = fields @ ([3600, 60, 1] if has_hours else [60, 1])
    if np.isnan(seconds).any():
        raise _make_invalid_time_error(describe_cell, seconds)
    period = _SECONDS_PER_DAY if has_hours else 3600
    wrap_count = np.cumsum(np.diff(seconds, prepend=seconds[0]) < -period / 2)
    return seconds + period * wrap_count - seconds[0]


def _parse_date_candidates(text: Any, time_format: str | None) -> list[Array]:
    """Return the seconds under each order of day, month and year that the first row allows."""
    import pandas as pd

    def parse_seconds(**options: object) -> Array:
        # pandas warns of the ambiguity that the caller checks.
        with warnings.catch_warnings(action="ignore"):
            timestamps = pd.to_datetime(text, errors="coerce", utc=True, **options)
        return (timestamps - timestamps[0]).dt.total_seconds().to_numpy(dtype=np.float64)

    text = text.where(text.str.contains(r"\d"), "")  # pandas would parse "now" as the current time
    has_clock = text.str.contains(":", regex=False)
    if has_clock.any() and (clock := _CLOCK_SUFFIX_PATTERN.search(text[has_clock.argmax()])):
        text = text.where(has_clock, text + re.sub(r"\d", "0", clock[0]))  # a bare date is midnight
    if _COMPACT_PATTERN.fullmatch(text[0]) and time_format is None:
        text = text.str.replace(r"[T_]", "", regex=True).str.ljust(14, "0")
        time_format = "%Y%m%d%H%M%S"
    try:
        seconds = parse_seconds(format=time_format or "ISO8601")
    except (ValueError, re.error) as error:
        raise ArgumentError("time_format", f"{time_format!r} is not valid: {error}") from None
    if time_format or not np.isnan(seconds).any() or re.match(r"\d{4}-", text[0]):
        return [seconds]
    if re.match(r"\d\d?\.\d\d?\.\d{4}\b", text[0]):  # a date with points has the day first
        return [parse_seconds(dayfirst=True)]
    candidates = [parse_seconds(dayfirst=not text[0][:4].isdigit()), parse_seconds(dayfirst=False)]
    if re.match(r"\d\d[-/]\d\d[-/]\d\d\b", text[0]):
        candidates.append(parse_seconds(yearfirst=True))
    return candidates


def _make_invalid_time_error(describe_cell: CellDescriber, seconds: Array) -> InputError:
    row = int(np.isnan(seconds).argmax())
    return InputError(
        f"{describe_cell(row)} does not match the time format of the other rows. "
        "Correct it, or set time_format."
    )
