"""Simulate a control loop in chunks, so that memory use does not grow with the duration."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from rnn_track.control import ClosedLoop
from rnn_track.control.sampled import SampledLoop
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.training.backend import Backend, SampledBackend, Stopwatch
from rnn_track.training.resume_checks import (
    Fingerprint,
    check_argument_unchanged,
    check_fingerprint,
    compute_loop_fingerprint,
    compute_trial_fingerprint,
)
from rnn_track.training.samples import SampleGrid, Signals


class Simulation:
    """A control loop from t = 0 to `duration`, as an iterable of consecutive chunks of samples.

    A chunk maps `t`, `reference`, `plant`, `control` and any other observed signal to an array
    with time as axis 0. If the loop diverges, the samples up to the failure are yielded before
    `DivergenceError` is raised.

    Args:
        loop: A `ClosedLoop` in continuous time, a `SampledLoop`, or a `TrialField`.
        duration: The end time.
        sample_time: The spacing of the samples. It must be a multiple of a `SampledLoop`'s or a
            trial's `dt`. A `ClosedLoop`'s last sample is at `duration`.
        device: `cpu`, or `cuda` for a `ClosedLoop`.
        **solver: Keywords of `rnn_track.Solver`. A sampled loop takes only `engine`, `seed` and
            `max_steps`.

    Attributes:
        sample_count: The number of samples of the whole run.
        sample_index: The number of samples in the complete chunks so far.
        compile_seconds: The wall time of tracing and compiling.
        loop: The argument `loop`.
        backend: The `Backend` that integrates it.
    """

    def __init__(
        self,
        loop: ClosedLoop | SampledLoop | TrialField,
        duration: float,
        sample_time: float = 0.01,
        device: str = "cpu",
        **solver: Any,
    ) -> None:
        start_time = time.perf_counter()
        self.loop = loop
        self.backend = _make_backend(loop, duration, sample_time, device, solver)
        grid = self.backend.grid
        self.duration = grid.duration
        self.sample_time = grid.sample_time
        self.sample_count = grid.sample_count
        self.sample_index = 0
        self.compile_seconds = time.perf_counter() - start_time
        self._stopwatch = Stopwatch()
        self._fingerprint: Fingerprint | None = None

    @property
    def engine(self) -> str:
        """`native` or `torchdiffeq`."""
        return self.backend.engine

    @property
    def steps(self) -> int:
        """The number of accepted solver steps."""
        return self.backend.step_count

    @property
    def state(self) -> Mapping[str, Tensor]:
        """The loop's named state after the last complete chunk, or a sampled controller's."""
        return self.backend.state

    @property
    def solve_seconds(self) -> float:
        """The wall time spent in the solver."""
        return self._stopwatch.total_seconds

    def __iter__(self) -> Iterator[Signals]:
        while self.sample_index < self.sample_count:
            try:
                chunk = self.backend.compute_chunk(self.sample_index, self._stopwatch)
            except DivergenceError as error:
                if error.partial and len(error.partial["t"]):
                    yield error.partial
                raise
            if length := len(chunk["t"]):
                self.sample_index += length
                yield chunk

    def get_fingerprint(self) -> Fingerprint:
        """Return numbers that change if the loop's equations do. The first call computes them."""
        if self._fingerprint is None:
            self._fingerprint = self._compute_fingerprint()
        return self._fingerprint

    def get_snapshot(self) -> dict[str, Any]:
        """Return the state after the last chunk, as arrays and plain values, for `restore`."""
        return {
            "duration": self.duration,
            "sample_time": self.sample_time,
            "samples": self.sample_index,
            "solve_seconds": self.solve_seconds,
            "signature": self.get_fingerprint(),
            "simulation": self.backend.get_snapshot(),
        }

    def restore_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        """Continue from a `snapshot` of the same loop.

        Raises:
            InputError: `sample_time` or the equations differ, or `duration` is shorter.
        """
        check_argument_unchanged("sample_time", snapshot["sample_time"], self.sample_time)
        if self.duration < snapshot["duration"]:
            raise ArgumentError(
                "duration", f"was {snapshot['duration']:g}, and cannot shrink to {self.duration:g}"
            )
        check_fingerprint(snapshot["signature"], self.get_fingerprint())
        self.sample_index = self.backend.restore_snapshot(
            snapshot["simulation"], snapshot["samples"]
        )
        self._stopwatch.total_seconds = snapshot["solve_seconds"]

    def _compute_fingerprint(self) -> Fingerprint:
        if isinstance(self.loop, TrialField):
            return compute_trial_fingerprint(self.loop)
        if isinstance(self.loop, SampledLoop):
            return compute_loop_fingerprint(self.loop.loop, self.loop.loop.history())
        return compute_loop_fingerprint(self.loop, self.backend.initial_state)


def _make_backend(
    loop: object, duration: float, sample_time: float, device: str, options: Mapping[str, Any]
) -> Backend:
    if isinstance(loop, ClosedLoop):
        return Backend(loop, SampleGrid(duration, sample_time), device, options)
    if not isinstance(loop, SampledLoop | TrialField):
        raise ArgumentError(
            "loop", f"must be a ClosedLoop, SampledLoop or TrialField, got {type(loop).__name__}"
        )
    field = loop.field if isinstance(loop, SampledLoop) else loop
    return SampledBackend(field, SampleGrid(duration, sample_time, field.dt), device, options)
