"""A log in the closed loop: as the reference, or as a plant replayed for the online identifier."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import ArgumentError
from rnn_track.solve import Past
from rnn_track.sysid.io.logs import read_log
from rnn_track.sysid.preprocessing import delay_columns, interpolate_missing
from rnn_track.sysid.records import Log
from rnn_track.systems import Signal, Spline
from rnn_track.systems.derived import derived_attribute
from rnn_track.systems.plant import Plant
from rnn_track.typing import Array
from rnn_track.validation import check_float


def log_reference(size: int, smoothing: float = 0.0, **reading: Any) -> Spline:
    """Create a reference signal from the `output` columns of a log.

    Args:
        size: The number of tracked components. A single column is used for all of them.
        smoothing: The standard deviation, in the log's unit of time, of a Gaussian filter that
            keeps noise out of ṙ.
        reading: The arguments of `read_log`, except `input`.

    Returns:
        The cubic spline through the samples, from t = 0. It is constant after the last sample.
    """
    log = read_log(input=None, **reading)
    if len(log.outputs) not in (1, size):
        raise ArgumentError(
            "output",
            f"must name 1 column or {size}, one for each tracked component, got {len(log.outputs)}",
        )
    y = _stack_signals(log)
    if sigma := check_float("smoothing", smoothing, minimum=0) / log.dt:
        y = _apply_gaussian_filter(y, min(sigma, len(y)))
    return Spline(size, log.dt * np.arange(len(y)), y[:, 0] if y.shape[1] == 1 else y)


class Replay(Plant):
    """A plant whose state (y, u) follows a log.

    The logged inputs u are states so that the network's features depend on them, since their effect
    is unknown. Their derivatives are known: the input matrix is G = (0, I), driven by
    `input_rates`. The identifier therefore has nothing to learn in those rows, and learns
    ẏ = f̂(y, u) in the others.

    Args:
        duration: The simulation time onto which the whole log is mapped.
        reading: The arguments of `read_log`.
    """

    def __init__(self, duration: float, **reading: Any):
        super().__init__()
        log = read_log(**reading)
        m = len(log.inputs)
        p = len(log.outputs)
        values = _stack_signals(log)
        values[:, p:] = delay_columns(values[:, p:], 0.5)  # the mean delay of a zero-order hold
        times = np.linspace(0, check_float("duration", duration, exclusive_minimum=0), len(values))
        self.path = Spline(p + m, times, values)
        self.labels = log.outputs + log.inputs
        self.input_matrix = np.eye(p + m)[:, p:].tolist() if m else None

    @derived_attribute
    def history(self) -> list[float]:
        return self.path(self.path.starts.new_zeros(())).tolist()

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        return self.path(t, 1) + torch.zeros_like(x)


class _InputRates(Signal):
    """The time derivative of the last `size` components of a spline."""

    def __init__(self, path: Spline, size: int):
        super().__init__()
        self.path = path
        self.size = size

    def forward(self, t: Tensor, derivative: int = 0) -> Tensor:
        return self.path(t, derivative + 1)[..., -self.size :]


def input_rates(plant: Replay) -> Signal | None:
    """Create the identifier's `excitation` for a replayed log.

    Args:
        plant: The replayed log.

    Returns:
        The time derivatives of the logged inputs, or None if the log has no inputs.
    """
    return _InputRates(plant.path, len(plant.input_matrix[0])) if plant.input_matrix else None


def _apply_gaussian_filter(y: Array, sigma: float) -> Array:
    """Convolve by FFT, since the cost of a direct filter is the row count times `sigma`."""
    from scipy.signal import fftconvolve

    radius = int(4 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)[:, None]
    padded = np.pad(y, ((radius, radius), (0, 0)), mode="edge")
    return fftconvolve(padded, kernel / kernel.sum(), mode="valid", axes=0)


def _stack_signals(log: Log) -> Array:
    """Return the columns (y, u) of a log that has one record, with missing values interpolated."""
    if len(log.records) > 1:
        raise ArgumentError("rows", f"must select one uninterrupted record, got {len(log.records)}")
    if log.samples < 2:
        raise ArgumentError("dt", f"must be shorter than the log, got {log.dt:g}")
    return np.hstack([interpolate_missing(log.y), log.u])
