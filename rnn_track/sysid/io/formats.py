"""Readers for delimited text, workbooks, and MATLAB and NumPy files, with their size limits."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io.cells import NUMBER_PATTERN, is_number_or_timestamp
from rnn_track.sysid.io.layout import Row, TableParser, is_blank_row, subsample_lines
from rnn_track.sysid.io.matlab import load_matlab_variables
from rnn_track.sysid.io.tables import Column, Table, TableFormat

MAX_BYTES = 500_000_000  # of a file, both compressed and uncompressed
MAX_LINES = 10_000_000
MAX_LINE_LENGTH = 100_000  # characters
MAX_CELLS = 20_000_000  # of a sheet
MAX_COLUMNS = 20_000  # of arrays

_MAX_SHEET_ROWS = 2**20
_MAX_QUOTED_LINES = 20  # that one row may span
_SEPARATORS = ("\t", ";", "|", ",", " ")
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d+(\.\d{3})*,\d+([eE][-+]?\d+)?")


def read_table(path: Path, format: TableFormat, columns: Sequence[Column] = ()) -> Table:
    """Read a file by its suffix. The names among the requested `columns` identify the header."""
    try:
        path = path.expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {path}")
        _check_file_size(path, path.stat().st_size, MAX_BYTES, "bytes")
        with warnings.catch_warnings(action="ignore"):  # about styles and other unused parts
            match path.suffix.lower():
                case ".mat":
                    return _convert_arrays_to_table(
                        path, load_matlab_variables(path, MAX_BYTES), format
                    )
                case ".npy" | ".npz":
                    return _convert_arrays_to_table(path, _load_numpy_variables(path), format)
                case ".xlsx" | ".xlsm":
                    return _read_workbook(path, format, columns)
                case _:
                    return _read_text(path, format, columns)
    except InputError:
        raise
    except Exception as error:  # the exception type for a corrupt file depends on the library
        raise InputError(f"{str(path)[:300]} cannot be read: {str(error)[:200]}") from error


def _check_file_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{path} has more than {limit:,} {unit}. Truncate or decimate it first.")


def _check_uncompressed_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    _check_file_size(path, size, MAX_BYTES, "bytes")


def _read_text(path: Path, format: TableFormat, columns: Sequence[Column]) -> Table:
    lines = _read_lines(path, format.encoding)
    nonblank = [line for line in lines if not is_blank_row(line)]
    balanced = [line for line in nonblank if not line.count('"') % 2]  # no multi-line cell
    sample = subsample_lines(balanced if 3 * len(balanced) > len(nonblank) else nonblank)
    separator = format.separator or _detect_separator(sample, format.decimal)
    split_line = partial(_split_line, separator=separator)
    lengths = Counter(len(split_line(line)) for line in sample).most_common(1)
    _join_quoted_lines(lines, split_line, lengths[0][0] if lengths else 0)
    return TableParser(path, lines, split_line, format, columns).parse_table()


def _read_lines(path: Path, encoding: str) -> list[Any]:
    text = path.read_text(encoding, errors="replace")
    if (offset := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, offset) + 1
        raise ArgumentError(
            "encoding",
            f"{encoding} does not decode {path}, line {line_number}, which has a zero byte. Use "
            "another, such as utf-16. If the file is corrupt or binary, save it as CSV, xlsx, "
            "MATLAB or NumPy.",
        )
    _check_file_size(path, text.count("\n"), MAX_LINES, "lines")
    lines = text.split("\n")
    _check_file_size(path, max(map(len, lines)), MAX_LINE_LENGTH, "characters in one line")
    return lines


def _split_line(line: str, separator: str) -> Row:
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    line = " ".join(line.split()) if separator == " " else line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _detect_separator(lines: Sequence[str], decimal: str | None) -> str:
    """Return the first separator that splits half of the lines into cells with a number."""

    def is_separator(separator: str) -> bool:
        if separator == "," == decimal and not any('"' in line for line in lines):
            return False
        rows = [
            [cell.strip() for cell in _split_line(line, separator)]
            for line in lines
            if separator != "," or not _has_spaced_decimal_commas(line)
        ]
        count = sum(len(row) > 1 and any(map(NUMBER_PATTERN.fullmatch, row)) for row in rows)
        return 2 * count >= max(len(lines), 1)

    return next(filter(is_separator, _SEPARATORS), "\t")


def _has_spaced_decimal_commas(line: str) -> bool:
    """Return whether `line` is like "1,5 2,5", which is two numbers."""
    words = re.sub(r'"[^"]*"', "text", line).split()
    return len(words) > 1 and all(
        _DECIMAL_COMMA_PATTERN.fullmatch(word) for word in words if "," in word
    )


def _join_quoted_lines(
    lines: list[Any], split_line: Callable[[str], Row], column_count: int
) -> None:
    """Move each row with line breaks in a quoted cell to its first line, and set the rest to None.

    Lines that are complete rows are not joined, since a stray quote would then remove samples.
    """
    unbalanced = [index for index, line in enumerate(lines) if line.count('"') % 2]
    for first, last in pairwise(unbalanced):
        if lines[first] is None or last - first > _MAX_QUOTED_LINES:
            continue
        parts = lines[first : last + 1]
        unquoted = ["".join(parts[0].rsplit('"', 1)), *parts[1:-1], parts[-1].replace('"', "", 1)]
        complete_count = sum(len(split_line(part)) >= column_count for part in unquoted)
        if complete_count <= 1 and len(split_line(joined := " ".join(parts))) == column_count:
            lines[first : last + 1] = [joined, *[None] * (last - first)]


def _read_workbook(path: Path, format: TableFormat, columns: Sequence[Column]) -> Table:
    import openpyxl

    _check_uncompressed_size(path)
    with (
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
    ):
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        names = list(sheets)
        if format.sheet is not None:
            names = [_find_sheet(path, names, format.sheet)]
        data_sheets = {}
        for name in names:
            rows = _read_sheet_rows(path, sheets[name])
            if sum(any(map(is_number_or_timestamp, row)) for row in rows) > 2 or len(names) == 1:
                data_sheets[name] = rows
            if len(data_sheets) > 1:
                raise ArgumentError(
                    "sheet", f"must be set: {path} has data on the sheets {list(data_sheets)}"
                )
    rows = next(iter(data_sheets.values()), [])
    return TableParser(path, rows, list, format, columns).parse_table()


def _find_sheet(path: Path, names: list[str], sheet: str | int) -> str:
    for name in names:
        if name.casefold() == str(sheet).casefold():
            return name
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        return names[sheet]
    raise ArgumentError("sheet", f"{sheet!r} is not in {path}, which has {names}")


def _read_sheet_rows(path: Path, sheet: Any) -> list[Row]:
    """Return the cells as text, with every nonempty row padded to the same length."""
    sheet.reset_dimensions()  # some programs store a wrong size
    rows = []
    column_count = 0
    cell_count = 0
    for values in sheet.iter_rows(values_only=True):
        row = [_format_cell(value) for value in values]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
        column_count = max(column_count, len(row))
        cell_count += len(values)
        _check_file_size(path, len(rows), _MAX_SHEET_ROWS, "rows in a sheet")
        _check_file_size(path, cell_count, MAX_CELLS, "cells")
    _check_file_size(path, column_count * sum(map(bool, rows)), MAX_CELLS, "cells")
    return [row and row + [""] * (column_count - len(row)) for row in rows]


def _format_cell(value: Any) -> str:
    """Return a cell as text. A float gets an exponent, so that 1.015 cannot be parsed as 1015."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and "e" not in repr(value):
        return f"{value!r}e0"
    return "" if value is None else str(value)


def _load_numpy_variables(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"": content}
        _check_uncompressed_size(path)
        return dict(content)


def _convert_arrays_to_table(path: Path, variables: dict[str, Any], format: TableFormat) -> Table:
    """Make a column of each vector, `name.0`, … of a matrix, and `name.field` of a struct."""
    columns: dict[str, np.ndarray] = {}

    def add_columns(name: str, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype.names:
            value = {key: value[key] for key in value.dtype.names}
        if isinstance(value, np.ndarray) and (value := value.squeeze()).ndim == 2:
            _check_file_size(path, len(columns) + min(value.shape), MAX_COLUMNS, "columns")
            value = dict(enumerate(value if len(value) < value.shape[1] else value.T))
        if isinstance(value, dict):
            for key, item in value.items():
                add_columns(f"{name}.{key}".lstrip("."), item)
        elif isinstance(value, np.ndarray) and value.ndim == 1 and len(value) > 1:
            columns[name] = value

    add_columns("", variables)
    if not columns:
        raise InputError(
            f"{path} contains no numeric vector or matrix. Save the signals as arrays, not as a "
            "table or another object."
        )
    headers = [list(columns), [name.rpartition(".")[2] for name in columns]]
    return Table(path, headers, len(columns), list(columns.values()).__getitem__, format)
