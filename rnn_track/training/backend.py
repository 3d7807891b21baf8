"""Advance the loop of a `Simulation` with a `Solver`, one chunk of samples at a time."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
from torch import Tensor

from rnn_track.control import ClosedLoop
from rnn_track.control.sampled.sampled_field import SampledField, annotate_divergence
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.runtime import get_random_state, set_random_state
from rnn_track.solve import Solver
from rnn_track.training.device import DeviceField, check_device
from rnn_track.training.resume_checks import check_argument_unchanged
from rnn_track.training.samples import SampleGrid, Signals
from rnn_track.training.snapshot_migration import MigratedHistory

_TARGET_CHUNK_SECONDS = 0.2  # wall time between progress updates and checks for SIGINT
_MAX_CHUNK_BYTES = 4 << 20
_MAX_CHUNK_GROWTH = 4.0


@dataclass
class Stopwatch:
    """Wall time in seconds: the sum of all measured intervals, and the last one."""

    total_seconds: float = 0.0
    last_seconds: float = 0.0

    @contextmanager
    def measure_interval(self) -> Iterator[None]:
        """Add the duration of the block, even if it raises."""
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.last_seconds = time.perf_counter() - start_time
            self.total_seconds += self.last_seconds


class Backend:
    """Integrates a loop along a `SampleGrid`, in chunks of bounded wall time and memory.

    Attributes:
        engine: The name of the engine that runs.
        state: The loop's named state after the last complete chunk.
        state_time: The time of `state`.
        transients: Rows (t, |u|) at the transient times passed so far, shape (rows, 2). An input
            can peak and decay between two samples.
    """

    def __init__(
        self,
        field: ClosedLoop | SampledField,
        grid: SampleGrid,
        device: str,
        solver_options: Mapping[str, Any],
    ) -> None:
        self.field = field
        self.grid = grid
        self.solver_options = {"device": device, **solver_options}
        self.initial_state = field.history()
        self.state: Mapping[str, Tensor] = self.initial_state
        self.state_time = 0.0
        self.transients: np.ndarray = np.empty((0, 2))
        torch_device = check_device(device)
        func: Any = field if torch_device.type == "cpu" else DeviceField(field, torch_device)  # type: ignore[arg-type]
        history = {name: value.to(torch_device) for name, value in self.state.items()}
        self._solver = Solver(
            func, observe=func.observe, **func.get_solver_options(**solver_options)
        )
        self._integration = self._solver.start(history, 0.0, grid.end_time)
        self._transient_times = grid.make_transient_times(field.jumps)
        self._chunk_length = 2
        self.engine = self._integration.engine

    @property
    def step_count(self) -> int:
        """The number of accepted steps."""
        return self._integration.steps

    def compute_chunk(self, start_index: int, stopwatch: Stopwatch) -> Signals:
        """Return zero or more samples from `start_index`, and time the solve with `stopwatch`.

        Raises:
            DivergenceError: Its `partial` is the chunk's samples before the failure, or None.
        """
        sample_times, output_times = self._select_times(start_index)
        try:
            with stopwatch.measure_interval():
                outputs = self._integration.advance(output_times)
        except DivergenceError as error:
            if error.partial:
                error.partial = self._extract_samples(error.partial, output_times, sample_times)
            raise
        self._read_state()
        growth = min(
            _MAX_CHUNK_GROWTH,
            _TARGET_CHUNK_SECONDS / max(stopwatch.last_seconds, 1e-6),
            _MAX_CHUNK_BYTES / sum(output.nbytes for output in outputs.values()),
        )
        self._chunk_length = math.ceil(len(output_times) * growth)
        return self._extract_samples(outputs, output_times, sample_times)

    def get_snapshot(self) -> dict[str, Any]:
        """Return the state after the last chunk, as arrays and plain values."""
        snapshot = {"solver": self._integration.get_snapshot(), "transients": self.transients}
        if self.engine != "native":  # an eager module may draw from the global generators
            snapshot["random"] = get_random_state()
        return snapshot

    def restore_snapshot(self, snapshot: Mapping[str, Any], sample_index: int) -> int:
        """Load a snapshot taken after `sample_index` samples, and return the next one's index."""
        self._integration.restore_snapshot(snapshot["solver"])
        self._read_state()
        self.transients = snapshot["transients"]
        if "random" in snapshot:
            set_random_state(snapshot["random"])
        # A shorter run's last sample was at its duration, which may be off this run's grid.
        (last_sample_time,) = self.grid.make_times(sample_index - 1, 1)
        is_off_grid = last_sample_time > self._integration.last_output_time
        return sample_index - 1 if is_off_grid else sample_index

    def _select_times(self, start_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the next chunk's sample times, and their union with its transient times."""
        sample_times = self.grid.make_times(start_index, self._chunk_length)
        transient_times = self._transient_times
        is_pending = transient_times > self._integration.last_output_time
        transient_times = transient_times[is_pending & (transient_times < sample_times[-1])]
        # Limit `transient_times` to `_chunk_length` too, to bound the first chunk's memory.
        if len(transient_times) > self._chunk_length:
            transient_times = transient_times[: self._chunk_length]
            sample_times = sample_times[sample_times <= transient_times[-1]]
        return sample_times, np.union1d(sample_times, transient_times)

    def _read_state(self) -> None:
        self.state = self._integration.state  # which rejects a later change of it
        self.state_time = float(self._integration.time)

    def _extract_samples(
        self, outputs: Mapping[str, Tensor], output_times: np.ndarray, sample_times: np.ndarray
    ) -> Signals:
        """Return the outputs at `sample_times`, and append the others to `transients`."""
        signals = {name: output.detach().cpu().numpy() for name, output in outputs.items()}
        signals = {"t": output_times[: len(signals["plant"])], **signals}
        if len(output_times) == len(sample_times):
            return signals
        is_sample = np.isin(signals["t"], sample_times)
        with np.errstate(over="ignore"):  # the last outputs of a diverging run
            efforts = [np.linalg.norm(u) for u in signals["control"][~is_sample]]
        rows = np.column_stack([signals["t"][~is_sample], efforts])
        self.transients = np.vstack([self.transients, rows])
        return {name: signal[is_sample] for name, signal in signals.items()}


class SampledBackend(Backend):
    """The backend of a `SampledField`. Its `state` is the controller's, under its own names.

    A run that release 0.1.0 began restarts the solver from a `MigratedHistory`. Its later snapshots
    keep that release's as "origin", because the solver may still read that history.
    """

    field: SampledField

    def __init__(
        self, field: SampledField, grid: SampleGrid, device: str, solver_options: Mapping[str, Any]
    ) -> None:
        if device != "cpu":
            raise ArgumentError("device", f"must be cpu for a single sampled run, got {device!r}")
        super().__init__(field, grid, device, solver_options)
        self.state = field.select_controller_state(self.state)
        self._origin: Mapping[str, Any] | None = None
        self._origin_step_count = 0

    @property
    @override
    def step_count(self) -> int:
        return self._origin_step_count + super().step_count

    @override
    def compute_chunk(self, start_index: int, stopwatch: Stopwatch) -> Signals:
        with annotate_divergence():
            return super().compute_chunk(start_index, stopwatch)

    @override
    def get_snapshot(self) -> dict[str, Any]:
        return super().get_snapshot() | {
            "origin": self._origin,
            "controller": {
                "dt": self.field.dt
            },  # `export` reads it in the snapshots of any release
            "input_delay": self.field.compute_input_delay().tolist(),
        }

    @override
    def restore_snapshot(self, snapshot: Mapping[str, Any], sample_index: int) -> int:
        check_argument_unchanged("dt", snapshot["controller"]["dt"], self.field.dt)
        if "rig" in snapshot:
            self._restart_from_origin({key: snapshot[key] for key in ("controller", "rig")})
            self.transients = snapshot.get("transients", self.transients)
            return sample_index
        input_delay = self.field.compute_input_delay().tolist()
        check_argument_unchanged("latency", snapshot["input_delay"], input_delay)
        if snapshot["origin"] is not None:
            self._restart_from_origin(snapshot["origin"])
        super().restore_snapshot(snapshot, sample_index)
        return sample_index

    @override
    def _read_state(self) -> None:
        super()._read_state()
        self.state = self.field.select_controller_state(self.state)

    def _restart_from_origin(self, origin: Mapping[str, Any]) -> None:
        history = MigratedHistory(self.field, origin)
        settings = self._solver.settings
        jumps = tuple(sorted({*settings.jumps, *history.jumps}))
        self._solver.settings = replace(settings, jumps=jumps)
        end_time = max(self.grid.end_time, history.start_time + self.field.dt)
        self._integration = self._solver.start(history, history.start_time, end_time)
        self._origin = origin
        self._origin_step_count = history.sample_index * self.field.substeps
        self._read_state()
