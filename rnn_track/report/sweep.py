"""The status record of each job of a Hydra sweep, and the table of all jobs.

Each job writes a separate record file, so jobs need no lock and can run on different machines.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnn_track.report.directory import METRICS_NAME, check_outputs_absent
from rnn_track.report.files import write_table
from rnn_track.report.summary import format_rows
from rnn_track.serialization import SWEEP_JOB_FORMAT, VERSION_FIELD

TABLE_NAME = "runs.csv"
_HYDRA_CONFIG_NAME = "multirun.yaml"
_RECORDS_NAME = ".jobs"
_PRINTED_METRICS = ("rms_error", "control_effort", "delay_margin", "solve_seconds")


def claim_sweep_directory(sweep_directory: Path, resume: bool) -> None:
    """Raise `InputError`, and change nothing, if a sweep would overwrite a file.

    Args:
        sweep_directory: The output directory, which need not exist.
        resume: Whether the jobs resume their runs, so that an earlier sweep is accepted.
    """
    if not (resume and (sweep_directory / _RECORDS_NAME).is_dir()):
        check_outputs_absent(sweep_directory, (TABLE_NAME, _HYDRA_CONFIG_NAME, _RECORDS_NAME))


class JobRecord:
    """A job's status file. It says `unfinished` until the job ends, and so also after a kill."""

    def __init__(
        self, sweep_directory: Path, job_index: int, run_directory: Path, overrides: Sequence[str]
    ) -> None:
        self._sweep_directory = sweep_directory
        self._path = sweep_directory / _RECORDS_NAME / f"{job_index}.json"
        self._content = {
            "job": job_index,
            "overrides": list(overrides),
            "folder": os.path.relpath(run_directory, sweep_directory),
        }
        # A resumed job updates its record, but the record of a different job is never overwritten.
        self._is_writable = not self._path.exists() or (
            _parse_settings(SWEEP_JOB_FORMAT.load_json(self._path)["overrides"])
            == _parse_settings(overrides)
        )
        self.write_status("unfinished")

    def write_status(self, status: str, reason: str = "") -> None:
        """Replace the status and reason, and update the table in case the whole sweep is killed."""
        if self._is_writable:
            content = {**self._content, "status": status, "reason": reason}
            SWEEP_JOB_FORMAT.save_json(self._path, content)
            _write_sweep_table(self._sweep_directory)


def finish_sweep(sweep_directory: Path) -> str:
    """Write `runs.csv`, and return its main columns as text, or "" if no job has started."""
    if not any((sweep_directory / _RECORDS_NAME).glob("*.json")):
        # Without this file, the corrected command can use the same directory.
        (sweep_directory / _HYDRA_CONFIG_NAME).unlink(missing_ok=True)
        return ""
    return _write_sweep_table(sweep_directory)


def _write_sweep_table(sweep_directory: Path) -> str:
    record_paths = (sweep_directory / _RECORDS_NAME).glob("*.json")
    records = sorted(
        map(SWEEP_JOB_FORMAT.load_json, record_paths), key=lambda record: record["job"]
    )
    job_overrides = [_parse_overrides(record["overrides"]) for record in records]
    keys = dict.fromkeys(key for overrides in job_overrides for key in overrides)
    swept_keys = [key for key in keys if len({job.get(key) for job in job_overrides}) > 1]
    leading_columns = ["job", *swept_keys, "status"]

    rows = []
    metric_names: dict[str, None] = {}
    for record, overrides in zip(records, job_overrides, strict=True):
        metrics = _read_job_metrics(sweep_directory / record["folder"], record["status"])
        scalars = {
            name: value
            for name, value in metrics.items()
            if isinstance(value, int | float) and name not in (*leading_columns, VERSION_FIELD)
        }
        metric_names |= dict.fromkeys(scalars)
        rows.append(
            {
                "job": record["job"],
                **{key: overrides.get(key) for key in swept_keys},
                "status": "diverged" if metrics.get("status") == "diverged" else record["status"],
                **scalars,
                "folder": record["folder"],
                "reason": record["reason"],
            }
        )
    columns = [*leading_columns, *metric_names, "folder", "reason"]
    write_table(sweep_directory / TABLE_NAME, rows, columns)

    main_metrics = [name for name in _PRINTED_METRICS if name in metric_names]
    header = leading_columns + (main_metrics or list(metric_names)[: len(_PRINTED_METRICS)])
    cells = [[_format_cell(row.get(name)) for name in header] for row in rows]
    return format_rows([header, *cells])


def _read_job_metrics(run_directory: Path, status: str) -> dict[str, Any]:
    """Return the metrics of a job that has ended, or none if another run wrote them."""
    path = run_directory / METRICS_NAME
    if status == "unfinished" or not path.exists():
        return {}
    # Plain JSON, since a user's command may write a file without a format version.
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError:
        return {}
    is_consistent = isinstance(metrics, dict) and (
        status == "finished" or metrics.get("status", "finished") != "finished"
    )
    return metrics if is_consistent else {}


def _parse_settings(overrides: Sequence[str]) -> dict[str, str]:
    return {key: value for key, value in _parse_overrides(overrides).items() if key != "resume"}


def _parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    parts = (override.lstrip("+").partition("=") for override in overrides)
    return {key: value for key, _, value in parts}


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
