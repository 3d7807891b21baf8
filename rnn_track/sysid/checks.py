"""Validation of the arguments that all fitting and scoring functions share."""

import reprlib
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.excitation import check_excitation
from rnn_track.sysid.records import (
    MAX_SIGNAL_MAGNITUDE,
    Log,
    Record,
    check_names,
    check_sample_time,
    check_signals,
)
from rnn_track.validation import check_integer, check_seed

MIN_SAMPLES = 40
MAX_SIGNALS = 12  # inputs plus outputs
MAX_WARMUP = 100_000
MAX_HORIZON = 10**9


def check_log(name: str, log: Any) -> None:
    """Check the types and shapes in the argument `name`, which a user may have constructed."""
    if not isinstance(log, Log):
        raise ArgumentError(
            name, f"must be a Log, from read_log or Log.from_arrays, got {type(log).__name__}"
        )
    check_sample_time(log.dt)
    check_names(f"{name}.inputs", log.inputs)
    check_names(f"{name}.outputs", log.outputs)
    if not log.outputs or not isinstance(log.records, list):
        raise ArgumentError(name, "must have at least one output, and a list of records")
    for record in log.records:
        if not isinstance(record, Record):
            raise ArgumentError(name, f"must contain Records, got {type(record).__name__}")
        for values, names in (record.u, log.inputs), (record.y, log.outputs):
            has_columns = isinstance(values, np.ndarray) and values.shape[1:] == (len(names),)
            if not has_columns or not len(values) or values.dtype.kind not in "iuf":
                raise ArgumentError(
                    name,
                    f"must have a real array of shape (samples, {len(names)}) for {names} in "
                    f"every record, got {reprlib.repr(values)}",
                )
        check_signals(record.u, record.y)
        if record.earlier is not None and np.shape(record.earlier)[1:] != record.u.shape[1:]:
            raise ArgumentError(
                name,
                f"must have earlier inputs of shape (samples, {len(log.inputs)}), "
                f"got {np.shape(record.earlier)}",
            )


def check_fit_arguments(log: Log, warmup: int, seed: int, progress: Any = print) -> None:
    """Check the common arguments of a fitting function, and that `log` has enough data."""
    check_log("log", log)
    if not callable(progress):
        raise ArgumentError(
            "progress", f"must be a function such as print, got {reprlib.repr(progress)}"
        )
    check_integer("warmup", warmup, maximum=MAX_WARMUP)
    check_seed(seed)
    if (signal_count := len(log.inputs) + len(log.outputs)) > MAX_SIGNALS:
        raise InputError(
            f"The log has {signal_count} inputs and outputs, and a fit takes at most {MAX_SIGNALS}"
        )
    sample_count = (~np.isnan(log.y)).sum(axis=0).min() if log.records else 0
    if sample_count < MIN_SAMPLES:
        raise InputError(
            f"The training data have {sample_count} samples, and a fit needs {MIN_SAMPLES}"
        )
    check_excitation(log)
    min_range = 1 / MAX_SIGNAL_MAGNITUDE
    for name, y in zip(log.outputs, log.y.T, strict=True):
        if np.nanmax(y) - np.nanmin(y) < min_range:
            raise InputError(f"Output {name} is constant in the training data. Check the column.")
    for name, input_range in zip(log.inputs, np.ptp(log.u, axis=0), strict=True):
        if 0 < input_range < min_range:
            raise InputError(
                f"Input {name} has a range of only {input_range:g}. Use a smaller unit."
            )
    if (max_length := max(map(len, log.records))) <= warmup:
        raise ArgumentError(
            "warmup", f"must be below the {max_length} samples of the longest record, got {warmup}"
        )


def check_scoring_arguments(log: Log, warmup: int, horizon: int | None) -> None:
    """Check the arguments of `predict`, and that `log` has outputs to score after `warmup`."""
    check_log("log", log)
    check_integer("warmup", warmup, maximum=MAX_WARMUP)
    if horizon is not None:
        check_integer("horizon", horizon, maximum=MAX_HORIZON)
    if all(np.isnan(record.y[warmup:]).all() for record in log.records):
        raise ArgumentError(
            "warmup",
            f"leaves nothing to score: no record has an output after the warm-up of {warmup} "
            "samples. Lower it, or provide more data.",
        )
