"""Parsing text cells as numbers. An ambiguous decimal mark is an error and is never guessed."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.typing import Array

# Maps a row index to the file, line and text of its cell, for error messages.
type CellDescriber = Callable[[int], str]

NUMBER_PATTERN = re.compile(r"[-+−]?(\d[\d.,']*|[.,]\d+)(?<![',])([eEdD][-+−]?\d+)?")
TIMESTAMP_PATTERN = re.compile(
    r"\d+:\d\d|\d+[-/.]\d+[-/.]\d+|\d+[- ][A-Za-z]{3,9}[- ]\d+|[a-z] \d+, \d{4}"
)
_MISSING_MARKERS = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat", "-", "--"}
_BOOLEAN_VALUES = {"true": "1", "false": "0", "on": "1", "off": "0"}
_CHARACTER_MAP = str.maketrans({"−": "-", "d": "e", "'": "", "\xa0": "", "\u202f": ""})


def is_number_or_timestamp(cell: str) -> bool:
    """Return whether `cell` contains a number or a timestamp."""
    return bool(NUMBER_PATTERN.fullmatch(cell.strip()) or TIMESTAMP_PATTERN.search(cell[:30]))


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty or marks a missing value, such as `NaN` or `#N/A`."""
    return cell.strip().lower() in _MISSING_MARKERS


def detect_decimal_marks(cells: Sequence[str]) -> set[str]:
    """Return the marks that some cell uses unambiguously as decimal: 1,5 does, 1,500 does not."""
    marks = set()
    for cell in filter(NUMBER_PATTERN.fullmatch, map(str.strip, cells)):
        index = max(cell.rfind("."), cell.rfind(","))
        if (
            index >= 0
            and not _has_thousands_separators(cell, cell[index])
            and cell.count(cell[index]) == 1
        ):
            marks.add(cell[index])
    return marks


def parse_numbers(
    cells: Sequence[str],
    describe_cell: CellDescriber,
    decimal: str | None,
    file_decimal_marks: set[str],
) -> Array:
    """Return the cells of a column as numbers, with NaN for missing values.

    Args:
        cells: The text of the column.
        describe_cell: Names a cell in error messages.
        decimal: The decimal mark, or None to infer it.
        file_decimal_marks: The result of `detect_decimal_marks` for the whole file.
    """
    if decimal is None and "." not in file_decimal_marks:
        _reject_ambiguous_decimal_points(cells, describe_cell)
    if decimal != "," and "," not in file_decimal_marks and not any("_" in cell for cell in cells):
        try:
            return np.array(cells, dtype=np.float64)
        except ValueError:
            pass
    cells = [cell.strip().lower() for cell in cells]
    cells = [
        "nan"
        if cell in _MISSING_MARKERS
        else _BOOLEAN_VALUES.get(cell, cell).translate(_CHARACTER_MAP)
        for cell in cells
    ]
    decimal = decimal or _infer_decimal_mark(cells, describe_cell, file_decimal_marks)
    thousands_separator = "." if decimal == "," else ","
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        integer_part, mark, fraction_part = cell.partition(decimal)
        if _has_thousands_separators(
            integer_part, thousands_separator
        ) or _has_thousands_separators(integer_part, " "):
            integer_part = integer_part.replace(thousands_separator, "").replace(" ", "")
        try:
            if thousands_separator in integer_part or "_" in cell:
                raise ValueError
            values[row] = float(f"{integer_part}.{fraction_part}" if mark else integer_part)
        except ValueError:
            raise InputError(
                f"{describe_cell(row)} is not a number with the decimal mark {decimal!r}. "
                "Correct or clear that cell."
            ) from None
    return values


def _has_thousands_separators(cell: str, mark: str) -> bool:
    """Return whether `cell` is a valid integer with `mark` as the thousands separator."""
    return mark in cell and bool(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+", cell))


def _reject_ambiguous_decimal_points(cells: Sequence[str], describe_cell: CellDescriber) -> None:
    """Reject a column such as 990, 1.010, where the point is probably a thousands separator."""
    rows = [row for row, cell in enumerate(cells) if "." in cell]
    all_have_separators = rows and all(
        _has_thousands_separators(cells[row].strip(), ".") for row in rows
    )
    if all_have_separators and any(re.fullmatch(r"\s*-?\d{3}\s*", cell) for cell in cells):
        raise _make_ambiguous_mark_error(describe_cell(rows[0]))


def _infer_decimal_mark(
    cells: Sequence[str], describe_cell: CellDescriber, file_decimal_marks: set[str]
) -> str:
    column_decimal_marks = detect_decimal_marks(cells)
    if len(column_decimal_marks) == 1:
        return column_decimal_marks.pop()
    if (
        column_decimal_marks
    ):  # both marks occur, and a cell with the rarer one is reported as invalid
        return max(".,", key=lambda mark: sum(mark in cell for cell in cells))
    for row, cell in enumerate(cells):
        has_ambiguous_comma = _has_thousands_separators(cell, ",") and file_decimal_marks != {","}
        if has_ambiguous_comma or (
            _has_thousands_separators(cell, ".") and "," in file_decimal_marks
        ):
            raise _make_ambiguous_mark_error(describe_cell(row))
    return "," if file_decimal_marks == {","} else "."


def _make_ambiguous_mark_error(cell_description: str) -> ArgumentError:
    return ArgumentError(
        "decimal",
        f"must be set to ',' or '.': {cell_description} may have a decimal or a thousands mark",
    )
