"""Uniformly sampled measurements, to which every model is fitted and on which it is scored."""

import reprlib
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnn_track.errors import ArgumentError
from rnn_track.typing import Array

MAX_SIGNAL_MAGNITUDE = 1e100  # so that sums of squares stay finite
MIN_SAMPLE_TIME = 1e-30
MAX_SAMPLE_TIME = 1 / MIN_SAMPLE_TIME


@dataclass(frozen=True)
class Record:
    """The inputs and outputs of one uninterrupted experiment.

    Attributes:
        u: Inputs, shape (samples, m), under a zero-order hold: u[k] applies from sample k to
            sample k + 1. A time series has m = 0.
        y: Outputs, shape (samples, p). NaN marks a missing value, which is neither fitted nor
            scored.
        name: The record's name in messages and metrics.
        start: The time of the first sample.
        earlier: The inputs before the first sample, shape (earlier samples, m), if known. A
            model with dead time reads them.
    """

    u: Array
    y: Array
    name: str = ""
    start: float = 0.0
    earlier: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def get_slice(self, start: int, stop: int | None, dt: float = 0.0) -> Record:
        """Return the samples [start, stop) as a record, with u[:start] as its `earlier` inputs.

        Args:
            start: The index of the first sample.
            stop: The index after the last sample, or None for the end.
            dt: The sample time, from which the start time of the result is computed.
        """
        u = self.u[start:stop]
        y = self.y[start:stop]
        return Record(u, y, self.name, self.start + start * dt, self.u[:start])


@dataclass(frozen=True)
class Log:
    """Records of the same signals at the same sample time.

    Attributes:
        records: The experiments.
        dt: The sample time.
        inputs: The names of the m inputs.
        outputs: The names of the p outputs.
        rows_read: The number of data rows in the files, before resampling.
        notes: One message for each change that reading made to the data.
    """

    records: list[Record]
    dt: float
    inputs: list[str]
    outputs: list[str]
    rows_read: int = 0
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def from_arrays(u: ArrayLike | None, y: ArrayLike, dt: float = 1.0) -> Log:
        """Create a log of one record.

        Args:
            u: Inputs, shape (samples,) or (samples, m), or None for a time series.
            y: Outputs, shape (samples,) or (samples, p). NaN marks a missing value.
            dt: The sample time.

        Returns:
            A log whose signals are named `u0`, `u1`, … and `y0`, `y1`, ….
        """
        outputs = convert_to_columns("y", y)
        inputs = outputs[:, :0] if u is None else convert_to_columns("u", u)
        if outputs.shape[1] > len(outputs) or not outputs.size:
            raise ArgumentError("y", f"must have shape (samples, signals), got {outputs.shape}")
        check_signals(inputs, outputs)
        check_sample_time(dt)
        input_names = [f"u{i}" for i in range(inputs.shape[1])]
        output_names = [f"y{i}" for i in range(outputs.shape[1])]
        return Log([Record(inputs, outputs)], float(dt), input_names, output_names, len(outputs))

    @property
    def samples(self) -> int:
        """The number of samples in all records."""
        return sum(map(len, self.records))

    @property
    def u(self) -> Array:
        """The inputs of all records, concatenated to shape (samples, m)."""
        return np.concatenate([record.u for record in self.records])

    @property
    def y(self) -> Array:
        """The outputs of all records, concatenated to shape (samples, p)."""
        return np.concatenate([record.y for record in self.records])

    def split(self, fraction: float) -> tuple[Log, Log]:
        """Split every record into a training part and a test part.

        Args:
            fraction: The fraction at the end of each record that is held out, between 0 and 1.

        Returns:
            The training log and the test log.
        """
        if not is_number_in_range(fraction, 0, 1) or fraction in (0, 1):
            raise ArgumentError(
                "fraction", f"must lie between 0 and 1, got {reprlib.repr(fraction)}"
            )
        train = []
        test = []
        for record in self.records:
            index = round(len(record) * (1 - fraction))
            if index > 0:
                train.append(record.get_slice(0, index))
            if index < len(record):
                test.append(record.get_slice(index, None, self.dt))
        return replace(self, records=train), replace(self, records=test, rows_read=0, notes=[])


def convert_to_columns(name: str, values: ArrayLike, max_samples: int | None = None) -> Array:
    """Return a float64 copy of shape (samples, signals), limited to the last `max_samples`."""
    try:
        source = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        if source.dtype.kind not in "biufO" or values is None:
            raise TypeError
        if max_samples is not None and source.ndim:
            source = source[max(len(source) - max_samples, 0) :]
        array = source.astype(np.float64, order="C")
    except TypeError, ValueError, OverflowError:
        raise ArgumentError(
            name, f"must contain real numbers, got {reprlib.repr(values)}"
        ) from None
    if array.ndim not in (1, 2):
        raise ArgumentError(name, f"must have shape (samples, signals), got {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def check_signals(u: Array, y: Array) -> None:
    """Check that `u` and `y` have equal lengths and bounded values. Only `y` may contain NaN."""
    if len(u) != len(y):
        raise ArgumentError("u", f"must have the {len(y)} samples of y, got {len(u)} samples")
    limit = np.float64(MAX_SIGNAL_MAGNITUDE)  # a Python float would be cast to the arrays' dtype
    if not (np.abs(u) <= limit).all():
        raise ArgumentError("u", f"must be finite, with magnitude up to {limit:g}")
    if (np.abs(y) > limit).any():
        raise ArgumentError("y", f"must be NaN (missing) or have magnitude up to {limit:g}")


def check_names(name: str, value: Any) -> None:
    """Check that the argument `name` is a list of signal names."""
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise ArgumentError(name, f"must be a list of strings, got {reprlib.repr(value)}")


def is_number_in_range(value: Any, low: float, high: float) -> bool:
    """Return whether `value` is a real number in [low, high]. A bool or NaN is not."""
    value = value.item() if isinstance(value, np.generic) else value
    is_real: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(low <= value <= high)


def check_sample_time(dt: float) -> None:
    """Check that the argument `dt` is a number from `MIN_SAMPLE_TIME` to `MAX_SAMPLE_TIME`."""
    if not is_number_in_range(dt, MIN_SAMPLE_TIME, MAX_SAMPLE_TIME):
        raise ArgumentError(
            "dt",
            f"must be a number from {MIN_SAMPLE_TIME:g} to {MAX_SAMPLE_TIME:g}, "
            f"got {reprlib.repr(dt)}",
        )
