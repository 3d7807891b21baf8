"""Reading the training log and the test log that the settings of `conf/data` describe."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io.logs import (
    FORMAT_KEYS,
    check_same_signals,
    concatenate_logs,
    convert_to_list,
    read_log,
)
from rnn_track.sysid.records import Log, is_number_in_range
from rnn_track.typing import Config
from rnn_track.validation import check_path

DEFAULT_TEST_FRACTION = 0.3
READ_LOG_KEYS = ("path", "input", "output", "time", "dt", "rows", *FORMAT_KEYS)
_SPLIT_KEYS = ("root", "test_path", "test_fraction", "train", "test")
DATA_KEYS = (*READ_LOG_KEYS, *_SPLIT_KEYS, "warmup", "horizon")


def read_split(data: Config) -> tuple[Log, Log | None]:
    """Read the training log and the test log.

    Args:
        data: The arguments of `read_log`, with paths relative to `root`, and the split. That is
            `test_path`, or the lists `train` and `test`, whose entries override those arguments,
            or else `test_fraction`.

    Returns:
        The training log, and the test log or None if `test_fraction` is 0.
    """
    test_fraction = data.get("test_fraction")
    test_entries = _get_split_overrides(data, "test")
    test_paths = convert_to_list(data.get("test_path"))
    if test_entries and test_paths:
        raise ArgumentError("test_path", "cannot be combined with data.test. Set one to null.")
    test_entries = test_entries or [{"path": check_path("test_path", path)} for path in test_paths]
    if test_entries and test_fraction is not None:
        raise ArgumentError("test_fraction", "cannot be combined with test_path or test")
    train = _read_logs_with_overrides(data, _get_split_overrides(data, "train") or [{}], None)
    if test_entries:
        test = _read_logs_with_overrides(data, test_entries, train.dt)
        _check_signal_counts(train, test)
        if test_paths:
            check_same_signals(train, test)
        return train, replace(test, notes=test.notes + _get_leakage_notes(train, test))
    if is_number_in_range(test_fraction, 0, 0):
        return train, None
    try:
        return train.split(DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction)
    except ArgumentError as error:
        raise ArgumentError("test_fraction", error.problem) from None


def _get_split_overrides(data: Config, key: str) -> list[Config]:
    """Return the checked entries of the list `train` or `test`."""
    entries = convert_to_list(data.get(key))
    for entry in entries:
        if not isinstance(entry, Mapping) or not set(entry) <= {*READ_LOG_KEYS, "name"}:
            raise ArgumentError(
                key,
                f"must contain mappings with the keys name, {', '.join(READ_LOG_KEYS)}, "
                f"got {reprlib.repr(entry)}",
            )
    return entries


def _read_logs_with_overrides(data: Config, entries: list[Config], dt: float | None) -> Log:
    """Read `data` under the overrides of each entry, at `dt` or else at the first entry's step."""
    logs = []
    root = check_path("root", "." if data.get("root") is None else data["root"])
    for entry in entries:
        settings = {key: entry.get(key, data.get(key)) for key in READ_LOG_KEYS}
        paths = [root / check_path("path", path) for path in convert_to_list(settings["path"])]
        if dt is not None and settings["time"] is None and settings["dt"] not in (None, dt):
            raise ArgumentError("dt", f"is {settings['dt']!r} in one entry and {dt:g} in another")
        log = read_log(
            paths,
            settings["input"],
            settings["output"],
            time=settings["time"],
            dt=dt or settings["dt"],
            rows=settings["rows"],
            **{key: settings[key] for key in FORMAT_KEYS if settings[key] is not None},
        )
        records = [
            replace(record, name=str(entry.get("name", record.name))) for record in log.records
        ]
        logs.append(replace(log, records=records))
        _check_signal_counts(logs[0], log)
        dt = log.dt
    return concatenate_logs(logs)


def _check_signal_counts(log: Log, other: Log) -> None:
    if (len(other.inputs), len(other.outputs)) != (len(log.inputs), len(log.outputs)):
        raise InputError(
            f"{other.records[0].name} has the signals {other.inputs} -> {other.outputs}, expected "
            f"{len(log.inputs)} inputs and {len(log.outputs)} outputs as in the first record"
        )


def _get_leakage_notes(train: Log, test: Log) -> list[str]:
    """Return a note for each test record whose outputs equal those of a training record."""
    train_outputs = {record.y.tobytes() for record in train.records}
    return [
        f"The test record {record.name} is also training data, so its score is not a validation."
        for record in test.records
        if record.y.tobytes() in train_outputs
    ]
