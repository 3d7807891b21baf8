"""The columns of a file: lookup by name or index, and conversion to numbers on demand."""

import re
import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io import times
from rnn_track.sysid.io.cells import parse_numbers
from rnn_track.sysid.records import MAX_SIGNAL_MAGNITUDE
from rnn_track.typing import Array

type Column = str | int

_SEPARATOR_NAMES = {
    "\\t": "\t",
    "tab": "\t",
    "space": " ",
    "whitespace": " ",
    "\\s+": " ",
    "comma": ",",
    "semicolon": ";",
    "bar": "|",
    "pipe": "|",
}
_MAX_NAME_LENGTH = 200
_UNIT_PATTERN = re.compile(r"\(.*?\)|\[.*?\]")


@dataclass
class TableFormat:
    """The format options of `read_log`. None means detection, and an error if that is ambiguous."""

    separator: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    empty_rows: str | None = None
    sheet: str | int | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        if isinstance(separator := self.separator, str):
            self.separator = _SEPARATOR_NAMES.get(separator.lower(), separator.strip() or separator)
        self._check_option("separator", r"[^\w\r\n\"'.+-]", "a character such as ';', tab or space")
        self._check_option("decimal", r"[.,]", "'.' or ','")
        self._check_option("time_format", r"days|number|.*%.+", "days, number or such as '%M:%S'")
        self._check_option("empty_rows", r"skip|missing", "skip or missing")
        if type(self.sheet) is not int:
            self._check_option("sheet", r".+", "a name or a 0-based index")
        try:
            "".encode(self.encoding)
        except LookupError, TypeError, ValueError:
            raise ArgumentError(
                "encoding", f"must be a codec such as utf-16, got {reprlib.repr(self.encoding)}"
            ) from None

    def _check_option(self, name: str, pattern: str, expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, str) and re.fullmatch(pattern, value)):
            raise ArgumentError(name, f"must be {expected}, got {reprlib.repr(value)}")


class RowGap(NamedTuple):
    """Rows without numbers among the data. Only a time column shows whether they are samples.

    Attributes:
        row: The index of the data row that follows the gap.
        line: The 1-based line number at which the gap starts.
        size: The number of samples that the gap would stand for.
        problem: The predicate of an error message about `line`.
        is_ambiguous: False for lines without separators, which no logger writes for a lost sample.
    """

    row: int
    line: int
    size: int
    problem: str
    is_ambiguous: bool = True


@dataclass
class Table:
    """The data rows of a file. Columns are parsed on demand, so unused ones may contain anything.

    Attributes:
        path: The file.
        headers: The rows that may name the columns, the most probable first.
        column_count: The number of columns.
        get_cells: Returns a column by index, as a list of strings or as an array.
        format: The format options.
        line_numbers: The 1-based line number of each data row, or None for a binary array.
        decimal_marks: The decimal marks that occur in the file.
        notes: Messages about the lines that were skipped.
        gaps: The rows without numbers among the data.
    """

    path: Path
    headers: list[list[str]]
    column_count: int
    get_cells: Callable[[int], Any]
    format: TableFormat
    line_numbers: Sequence[int] | None = None
    decimal_marks: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    gaps: list[RowGap] = field(default_factory=list)

    def find_column(self, column: Column, argument: str) -> int:
        """Return the index of `column`, a name or an index. An error names `argument`."""
        for header in self.headers if isinstance(column, str) else ():
            indices = match_column_name(header, str(column))
            if len(indices) > 1:
                raise ArgumentError(
                    argument,
                    f"is ambiguous: columns {indices[:10]} of {self.path} all match {column!r}. "
                    "Use the index.",
                )
            if indices:
                return indices[0]
        if re.fullmatch(r"[0-9]{1,9}", str(column)) and int(column) < self.column_count:
            return int(column)
        if self.headers:
            listed_indices = range(min(self.column_count, 40))
            available = ", ".join(f"{i}: {self.get_column_name(i)[:40]}" for i in listed_indices)
        else:
            available = f"numbered 0 to {self.column_count - 1}, since no header matches the rows"
        raise ArgumentError(
            argument,
            f"is not found: {self.path} has no column {reprlib.repr(column)}. "
            f"Its columns are {available}.",
        )

    def get_column_name(self, index: int) -> str:
        """Return the name of a column on one line and without terminal control characters."""
        name = self.headers[0][index][:_MAX_NAME_LENGTH] if self.headers else ""
        name = "".join(character if character.isprintable() else " " for character in name)
        return " ".join(name.split()) or f"column {index}"

    def format_location(self, row: int) -> str:
        """Return the path and the line of a data row, for messages."""
        row_label = f"line {self.line_numbers[row]}" if self.line_numbers else f"row {row}"
        return f"{self.path}, {row_label}"

    def parse_column(self, index: int, is_time: bool = False) -> Array:
        """Return a column as numbers. If `is_time`, dates and clock times become seconds."""
        cells = self.get_cells(index)
        name = self.get_column_name(index)
        time_format = self.format.time_format

        def describe_cell(row: int) -> str:
            return f"{self.format_location(row)}: {str(cells[row])[:40]!r} in {name}"

        if isinstance(cells, np.ndarray):
            if is_time and cells.dtype.kind in "mM":
                return (cells - cells[0]) / np.timedelta64(1, "s")
            if cells.dtype.kind not in "biuf":
                raise InputError(f"{describe_cell(0)} is not a real number")
            with np.errstate(all="ignore"):
                values = cells.astype(np.float64)
        elif (
            is_time
            and time_format not in times.NUMERIC_TIME_FORMATS
            and (time_format or times.has_timestamps(cells))
        ):
            return times.parse_timestamps(cells, describe_cell, time_format)
        else:
            values = parse_numbers(cells, describe_cell, self.format.decimal, self.decimal_marks)
        if (is_too_large := np.abs(values) > MAX_SIGNAL_MAGNITUDE).any():
            raise InputError(
                f"{describe_cell(int(is_too_large.argmax()))} is not finite, or exceeds "
                f"{MAX_SIGNAL_MAGNITUDE:g}"
            )
        if is_time:
            return times.convert_numeric_times(values, name, describe_cell, time_format)
        return values

    def has_counter_column(self) -> bool:
        """Return whether one of the first columns has uniform steps, so that no sample is lost."""
        for index in range(min(self.column_count, 3)):
            with suppress(InputError):
                steps = np.diff(self.parse_column(index, is_time=True))
                if len(steps) > 2 and np.ptp(steps) < 0.25 * np.abs(steps).min():
                    return True
        return False


def match_column_name(header: Sequence[str], column: str) -> list[int]:
    """Return the indices in `header` that match `column`, under the strictest rule that finds any.

    The rules compare the exact text, the case-folded text, the letters and digits, and these
    without the unit. `heater1` matches `Heater 1 (%)`, and `theta` matches `$\\theta$`. If both
    names have a unit, the units must be equal.
    """
    names = [name.strip()[:_MAX_NAME_LENGTH] for name in header]
    column = column.strip()
    for key in (str, _fold_case, _strip_punctuation):
        if indices := [i for i, name in enumerate(names) if key(name) == key(column) != ""]:
            return indices
    return [
        i
        for i, name in enumerate(names)
        if normalize_column_name(name) == normalize_column_name(column) != ""
        and not have_different_units(name, column)
    ]


def normalize_column_name(name: str) -> str:
    """Return the case-folded letters and digits of a column name, outside brackets."""
    return _strip_punctuation(_UNIT_PATTERN.sub("", name[:_MAX_NAME_LENGTH]))


def have_different_units(name: str, other_name: str) -> bool:
    """Return whether both column names have a unit in brackets, and the units differ."""
    units = _extract_units(name)
    other_units = _extract_units(other_name)
    return bool(units and other_units and units != other_units)


def _extract_units(name: str) -> list[str]:
    return [_fold_case(unit[1:-1]) for unit in _UNIT_PATTERN.findall(name[:_MAX_NAME_LENGTH])]


def _fold_case(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _strip_punctuation(name: str) -> str:
    return re.sub(r"\W", "", _fold_case(name))
