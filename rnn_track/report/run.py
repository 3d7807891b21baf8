"""The run directory of a closed loop: its learned network, metrics, delay margin and figures."""

import copy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rnn_track.analysis import DelayMargin, compute_delay_margin, detect_divergence
from rnn_track.analysis.causes import describe_likely_cause
from rnn_track.control import ClosedLoop, Identifier
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.report.curves import MAX_NODE_CURVES
from rnn_track.report.metrics import Metrics, compute_node_metrics, compute_tracking_metrics
from rnn_track.report.plots.nodes import draw_node_errors
from rnn_track.report.plots.tracking import TrackingPlotData, draw_tracking_figures
from rnn_track.report.reductions import StoredSignals
from rnn_track.report.update_savings import compute_update_metrics
from rnn_track.report.weight_subsample import WeightSubsample
from rnn_track.report.writer import RunWriter
from rnn_track.runtime import seed_global_generators
from rnn_track.training.checkpoints import get_initial_state, make_checkpoint
from rnn_track.training.online import Simulation
from rnn_track.training.resume_checks import check_argument_unchanged
from rnn_track.training.samples import Signals
from rnn_track.validation import check_argument_types


class Run(RunWriter):
    """A closed loop's run. `execute` runs it, writes the run directory and returns the metrics.

    Args:
        simulation: A simulation of a `ClosedLoop` or a `SampledLoop`, before its first chunk.
        directory: The run directory.
        config: Plain values that are stored in the checkpoint and logged as hyperparameters.
            Resuming requires the same ones.
        notes: Plain values that are added to the metrics.
        figures: Whether to draw the figures.
        save_weights: Whether the trajectory includes the weights.
        **options: `checkpoint_every`, the wall time between checkpoints in seconds, and `resume`,
            whether to continue from the checkpoint in `directory`.
    """

    @check_argument_types
    def __init__(
        self,
        simulation: Simulation,
        directory: str | Path,
        config: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        figures: bool = True,
        save_weights: bool = True,
        **options: Any,
    ) -> None:
        loop = simulation.loop
        if not isinstance(loop, ClosedLoop | SampledLoop):
            raise ArgumentError("simulation", "must be of a closed loop. Use TrialRun for a trial")
        super().__init__(simulation, directory, config, notes, figures, **options)
        self.save_weights = save_weights
        self._backend = simulation.backend
        self._loop = loop.loop if isinstance(loop, SampledLoop) else loop
        self._sampling_latency = loop.latency if isinstance(loop, SampledLoop) else 0.0
        self._weight_subsample = WeightSubsample(
            simulation.sample_count, self._loop.network.weights.numel()
        )
        events = self._loop.event_times
        self._changes = {label: events[label] for label in events if label != "control on"}
        pinned = self._loop.tracker.pinned
        self._pinned = None if pinned is None else pinned.flatten().bool().numpy()
        self._margin_metrics: Metrics = {}

    def _prepare_chunk(self, chunk: Signals) -> Signals:
        self._weight_subsample.append_weights(self._trajectory.sample_count, chunk["weights"])
        signals = super()._prepare_chunk(chunk)
        return {
            name: x for name, x in signals.items() if self.save_weights or "weights" not in name
        }

    def _get_transients(self) -> np.ndarray:
        return self._backend.transients

    def _get_statistics(self) -> Metrics:
        return {
            "engine": self.simulation.engine,
            "steps": self.simulation.steps,
            "compile_seconds": self.simulation.compile_seconds,
            **self._margin_metrics,
        }

    def _diagnose_run(
        self, signals: StoredSignals, error: BaseException | None
    ) -> BaseException | None:
        end_time = float(signals["t"][-1])
        if error is None and (reason := detect_divergence(signals, self._loop)):
            error = DivergenceError(reason)
            error.time = end_time
            error.name = "plant"
            error.index = ()
            error.partial = None
        if error is not None and not isinstance(error, DivergenceError):
            return error
        start_time = time.perf_counter()
        margin = self._compute_margin(signals, has_diverged=error is not None)
        hardware_times = self._loop.process.get_delays_and_time_constants()
        latencies = {
            "sampling.latency": self._sampling_latency,
            "input.delay": hardware_times["input_delay"],
            "sensor.delay": hardware_times["sensor_delay"],
        }
        self._margin_metrics = {
            "latency": sum(latencies.values()),
            "delay_margin": margin.value,
            **({"delay_margin_reason": margin.reason} if margin.reason else {}),
            "margin_seconds": time.perf_counter() - start_time,
        }
        if error is not None:
            dt = self._backend.grid.dt
            cause = describe_likely_cause(self._loop, margin, latencies, dt, end_time)
            error.args = (f"{error} {cause}".rstrip(),)
        return error

    def _compute_margin(self, signals: StoredSignals, has_diverged: bool) -> DelayMargin:
        # The samples and weights of a diverged run are far from the intended operating points.
        samples = None if has_diverged else signals
        state = None if has_diverged else self.simulation.state
        try:
            with seed_global_generators():
                return compute_delay_margin(self._loop, samples, state, self._backend.grid.dt)
        except Exception as error:  # a user's module may reject a perturbed state
            return DelayMargin(None, f"the linearization raised {type(error).__name__}: {error}")

    def _compute_results(self, signals: StoredSignals) -> Metrics:
        transients = self._get_transients()
        metrics = compute_tracking_metrics(signals, self._loop.start, self._changes, transients)
        if self._loop.tracker.trigger is not None:
            metrics["updates"] = compute_update_metrics(
                self._loop,
                signals,
                self._backend.grid,
                self._backend.solver_options,
                self.simulation.steps,
            )
        return metrics | compute_node_metrics(signals, self._pinned)

    def _draw_figures(self, signals: StoredSignals, output_directory: Path) -> list[Path]:
        loop = self._loop
        data = TrackingPlotData(
            signals,
            transients=self._get_transients(),
            weight_curves=self._weight_subsample.make_curves(signals["t"]),
            weight_count=loop.network.weights.numel(),
            events=loop.event_times,
            changes=self._changes,
            labels=loop.labels,
            is_identifier=isinstance(loop.controller, Identifier),
        )
        paths = draw_tracking_figures(output_directory, data)
        if data.is_graph and data.state_shape[0] > MAX_NODE_CURVES:
            paths.append(output_directory / "nodes.png")
            draw_node_errors(paths[-1], signals, self._pinned, loop.event_times)
        return paths

    def _make_network_checkpoint(self) -> dict[str, Any]:
        # The solver still reads the original network. A user's classes need not be copyable.
        loop = self._loop
        shared_modules = loop.process, loop.source, loop.actuator, loop.controller
        loop = copy.deepcopy(loop, {id(module): module for module in shared_modules})
        loop.adopt(dict(self.simulation.state))
        return make_checkpoint(loop.network, self._backend.state_time, self.config)

    def _make_resume_state(self) -> dict[str, Any]:
        return super()._make_resume_state() | {
            "start": get_initial_state(self._loop),
            "save_weights": self.save_weights,
            "few_weights": self._weight_subsample.get_snapshot(),
        }

    def _load_resume_state(self, state: Mapping[str, Any]) -> None:
        check_argument_unchanged("save_weights", state["save_weights"], self.save_weights)
        super()._load_resume_state(state)
        self._weight_subsample.restore_snapshot(state["few_weights"], self.simulation.sample_index)
