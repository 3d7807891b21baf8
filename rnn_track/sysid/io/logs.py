"""`read_log`: selects columns and rows from files, and converts them to a `Log`."""

import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import pairwise
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io.formats import read_table
from rnn_track.sysid.io.resampling import estimate_sample_time, forward_fill, resample_uniformly
from rnn_track.sysid.io.tables import (
    Column,
    Table,
    TableFormat,
    have_different_units,
    normalize_column_name,
)
from rnn_track.sysid.records import MAX_SAMPLE_TIME, MIN_SAMPLE_TIME, Log, Record, check_sample_time
from rnn_track.typing import Array

type FilePath = str | PathLike[str]
type Columns = Column | Sequence[Column] | None

MAX_PAUSE_STEPS = 20  # a longer pause starts a new record
FORMAT_KEYS = tuple(field.name for field in fields(TableFormat))


def read_log(
    path: FilePath | Sequence[FilePath],
    input: Columns,
    output: Columns,
    *,
    time: Column | None = None,
    dt: float | None = None,
    rows: Sequence[int | None] | None = None,
    **format: Any,
) -> Log:
    """Read measurements from text, xlsx, MATLAB or NumPy files.

    A column is selected by its name or by its 0-based index.

    Args:
        path: A file, or a list of files with the same signals.
        input: The input column or columns. None for a time series.
        output: The output column or columns.
        time: The time column. Numbers keep their unit. Dates and clock times become seconds.
        dt: The sample time, required without `time`. With `time`, the log is resampled to it.
        rows: The 0-based slice [start, stop) of the data rows. Either bound may be None.
        format: `separator`, `decimal`, `time_format`, `empty_rows`, `sheet` and `encoding`. They
            are needed only if the file is ambiguous, and an error then names the one to set.

    Returns:
        Uniformly sampled records, at least one for each file.
    """
    paths = _check_list_argument("path", path, str | PathLike, "a file or a list of files")
    inputs = _check_columns("input", input)
    outputs = _check_columns("output", output)
    time_columns = _check_columns("time", time)
    if len(time_columns) > 1:
        raise ArgumentError(
            "time", f"must be one column, got {time_columns[:5]}. A clock time needs no date."
        )
    if not time_columns and dt is None:
        raise ArgumentError("time", "must name the time column, unless dt gives the sample time")
    if dt is not None:
        check_sample_time(dt)
    if not paths:
        raise ArgumentError("path", "must name at least one file")
    if not outputs:
        raise ArgumentError("output", "must name at least one column")
    row_slice = _parse_row_slice(rows)
    for name in format.keys() - FORMAT_KEYS:
        raise ArgumentError(name, f"is not one of the format options {', '.join(FORMAT_KEYS)}")
    table_format = TableFormat(**format)
    logs = []
    for file in paths:
        table = read_table(Path(file), table_format, inputs + outputs + time_columns)
        logs.append(_convert_table(table, inputs, outputs, time_columns, dt, row_slice))
        check_same_signals(logs[0], logs[-1])
        dt = logs[0].dt
    return concatenate_logs(logs)


def check_same_signals(log: Log, other: Log) -> None:
    """Check that two logs have their signals in the same order and units, as indices may not."""
    names = log.inputs + log.outputs
    for name, other_name in zip(names, other.inputs + other.outputs, strict=True):
        is_same_signal = normalize_column_name(name) == normalize_column_name(other_name)
        if have_different_units(name, other_name) if is_same_signal else other_name in names:
            raise InputError(
                f"{other.records[0].name} has {other_name} where {log.records[0].name} has {name}. "
                "Select the columns by name, and use the same units."
            )


def concatenate_logs(logs: Sequence[Log]) -> Log:
    """Return the records of all `logs`, with the sample time and signal names of the first."""
    return replace(
        logs[0],
        records=[record for log in logs for record in log.records],
        rows_read=sum(log.rows_read for log in logs),
        notes=[note for log in logs for note in log.notes],
    )


def convert_to_list(value: Any) -> list[Any]:
    """Return a sequence or an array as a list, None as [], and any other value as [value]."""
    if value is None:
        return []
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return list(value) if is_sequence else [value]


def _check_list_argument(name: str, value: Any, entry_type: Any, expected: str) -> list[Any]:
    entries = convert_to_list(value)
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, entry_type):
            raise ArgumentError(name, f"must be {expected}, got {reprlib.repr(entry)}")
    return entries


def _check_columns(name: str, value: Any) -> list[Column]:
    return _check_list_argument(name, value, str | Integral, "column names or 0-based indices")


def _parse_row_slice(rows: Any) -> slice:
    if rows is None:
        return slice(None)
    expected = "a pair [start, stop] of integers"
    bounds = _check_list_argument("rows", rows, Integral | None, expected)
    if len(bounds) != 2:
        raise ArgumentError("rows", f"must be {expected}, got {reprlib.repr(rows)}")
    return slice(*bounds)


def _convert_table(
    table: Table,
    inputs: list[Column],
    outputs: list[Column],
    time_columns: list[Column],
    dt: float | None,
    row_slice: slice,
) -> Log:
    """Return the selected columns and rows of `table` as a log."""
    selection = {"input": inputs, "output": outputs, "time": time_columns}
    names, values = _parse_columns(table, selection)
    row_count = len(values)
    row_indices = np.arange(row_count)[row_slice]
    values = values[row_slice]
    if row_count < 2:
        raise InputError(f"{table.path} has {row_count} data rows, and at least 2 are required")
    if len(values) < 2:
        raise ArgumentError(
            "rows", f"must select at least 2 of the {row_count} data rows of {table.path}"
        )
    input_count = len(inputs)
    signal_count = input_count + len(outputs)
    notes = list(table.notes)
    for j, name in enumerate(names[:signal_count]):
        is_empty = np.isnan(values[:, j])
        if is_empty.all():
            raise InputError(f"{table.path}: {name} is empty")
        if is_empty.any():
            effect = "repeat the previous value" if j < input_count else "are not fitted or scored"
            location = table.format_location(row_indices[is_empty.argmax()])
            notes.append(
                f"{location}: {is_empty.sum()} empty cells of {name}, from here, {effect}."
            )

    if time_columns:
        if (np.diff(values[:, -1]) < 0).all():  # the newest row is first
            values = values[::-1]
            row_indices = row_indices[::-1]
        t = values[:, -1]
        _check_increasing_time(table, t, row_indices)
    else:
        assert dt is not None
        t = _compute_sample_indices(table, row_indices, notes) * float(dt)
    u = forward_fill(values[:, :input_count])
    y = values[:, input_count:signal_count]

    steps = np.diff(t)
    pauses = np.flatnonzero(steps > MAX_PAUSE_STEPS * np.quantile(steps, 0.9, method="lower"))
    if len(pauses):
        location = table.format_location(row_indices[pauses[0] + 1])
        notes.append(f"{location}: {len(pauses)} long pauses, from here, each start a new record.")
    dt = _choose_sample_time(table, np.delete(steps, pauses), dt, len(t))
    records = []
    is_resampled = False
    for start, stop in pairwise([0, *(pauses + 1), len(t)]):
        samples = resample_uniformly((t[start:stop] - t[start]) / dt, u[start:stop], y[start:stop])
        records.append(Record(samples.u, samples.y, table.path.name, float(t[start])))
        is_resampled |= samples.is_resampled
    if is_resampled:
        step_range = f"{steps.min():.4g} to {steps.max():.4g}"
        notes.append(f"{table.path}: time steps of {step_range} were resampled to dt={dt:.6g}.")
    return Log(records, dt, names[:input_count], names[input_count:signal_count], len(t), notes)


def _parse_columns(table: Table, selection: dict[str, list[Column]]) -> tuple[list[str], Array]:
    """Return the names and values, shape (rows, columns), of the columns of each argument."""
    arguments = [argument for argument, columns in selection.items() for _ in columns]
    indices = [
        table.find_column(column, argument)
        for argument, columns in selection.items()
        for column in columns
    ]
    if len(set(indices)) < len(indices):
        duplicate = table.get_column_name(Counter(indices).most_common(1)[0][0])
        raise InputError(f"{table.path}: {duplicate} occurs twice among input, output and time")
    names = [table.get_column_name(index) for index in indices]
    values = [
        table.parse_column(index, is_time=argument == "time")
        for index, argument in zip(indices, arguments, strict=True)
    ]
    if len({len(column) for column in values}) > 1:
        lengths = {name: len(column) for name, column in zip(names, values, strict=True)}
        raise InputError(f"{table.path}: the columns differ in length: {lengths}")
    return names, np.stack(values, axis=1)


def _check_increasing_time(table: Table, t: Array, row_indices: np.ndarray) -> None:
    if (is_invalid := ~(np.diff(t, prepend=-np.inf) > 0)).any():
        row = int(is_invalid.argmax())
        problem = "is empty" if np.isnan(t[row]) else "does not increase"
        raise InputError(
            f"{table.format_location(row_indices[row])}: the time {problem}. Correct it, select "
            "one experiment with rows, or set dt instead of time."
        )


def _choose_sample_time(table: Table, steps: Array, dt: float | None, row_count: int) -> float:
    """Return `dt` or the typical step, unless resampling to it would inflate the log."""
    dt = float(dt or estimate_sample_time(steps))
    if not MIN_SAMPLE_TIME <= dt <= MAX_SAMPLE_TIME:
        raise InputError(
            f"{table.path}: the sample time {dt:g} is out of range. Check the time column."
        )
    if steps.sum() / dt > 10 * row_count + 1000:
        raise ArgumentError(
            "dt", f"must be longer than {dt:g}, which is far below the mean step of {table.path}"
        )
    return dt


def _compute_sample_indices(table: Table, row_indices: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return the sample index of each data row of a table without a time column."""
    gaps = [gap for gap in table.gaps if row_indices[0] < gap.row <= row_indices[-1]]
    if gaps and table.format.empty_rows == "missing":
        missing_counts = np.bincount(
            [gap.row for gap in gaps], [gap.size for gap in gaps], row_indices[-1] + 1
        )
        return row_indices + np.cumsum(missing_counts)[row_indices]
    if gaps and table.format.empty_rows is None and not table.has_counter_column():
        for gap in gaps:
            if gap.is_ambiguous:
                raise ArgumentError(
                    "empty_rows",
                    f"must be set: {table.path}, line {gap.line} {gap.problem}, and may or may not "
                    "be a sample. Use 'missing' if such rows are samples, or else 'skip'.",
                )
        notes.append(
            f"{table.path}, line {gaps[0].line}: blank lines, from here, were not counted as "
            "samples. Set empty_rows to 'missing' if they are samples."
        )
    return row_indices
