"""Write a command's metrics and tables atomically: each file is complete or absent."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rnn_track.report.directory import METRICS_NAME
from rnn_track.serialization import METRICS_FORMAT, atomic_write


def write_metrics(output_directory: Path, metrics: Mapping[str, Any]) -> None:
    """Write `metrics.json` as strict JSON, with its `format_version`.

    Args:
        output_directory: The directory of the file. It is created if necessary.
        metrics: The values by name. Arrays become lists, and NaN and infinity null.
    """
    METRICS_FORMAT.save_json(output_directory / METRICS_NAME, metrics, indent=2)


def write_table(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None
) -> None:
    """Write a CSV file.

    Args:
        path: The destination.
        rows: The values of each row by column name. A missing value or NaN is an empty cell.
        columns: The column names in order. None selects all keys of `rows`.
    """
    if columns is None:
        rows = list(rows)
        columns = list(dict.fromkeys(name for row in rows for name in row))
    with atomic_write(path) as file:
        text_file = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.DictWriter(text_file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: _format_cell(value) for name, value in row.items()})
        text_file.detach()


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value)).removesuffix(".0")
    return value
