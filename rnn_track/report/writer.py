"""Write a simulation to its run directory, so that it can be resumed after any failure.

A checkpoint is written only after the samples that it counts are on disk, and resuming deletes any
later samples. Metrics, figures and TensorBoard curves are computed from the stored samples alone,
so they are idempotent and do not depend on how often a run was interrupted.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rnn_track.errors import DivergenceError, InputError
from rnn_track.report.curves import compute_curves
from rnn_track.report.directory import (
    FIGURES_NAME,
    METRICS_NAME,
    RESULT_NAMES,
    RUN_FIGURE_NAMES,
    check_outputs_absent,
    claim_run_directory,
)
from rnn_track.report.files import write_metrics
from rnn_track.report.interrupts import defer_interrupt
from rnn_track.report.metrics import Metrics
from rnn_track.report.reductions import StoredSignals
from rnn_track.report.tensorboard import TensorBoardWriter
from rnn_track.report.trajectory import TrajectoryWriter, open_trajectory
from rnn_track.serialization import CHECKPOINT_FORMAT, lock_directory, remove_temporary_files
from rnn_track.training.checkpoints import (
    CHECKPOINT_NAME,
    convert_to_numpy,
    read_resumable_checkpoint,
    write_checkpoint,
)
from rnn_track.training.online import Simulation
from rnn_track.training.resume_checks import check_config_unchanged
from rnn_track.training.samples import Signals
from rnn_track.validation import check_argument_types, check_float

DEFAULT_CHECKPOINT_SECONDS = 30.0
_PROGRESS_FORMAT = (
    "{desc} {percentage:3.0f}%|{bar}| t = {n:.4g} of {total:g} s [{elapsed}<{remaining}{postfix}]"
)


class RunWriter(ABC):
    """Runs a simulation and writes its trajectory, checkpoint, metrics, figures and events.

    A subclass supplies the metrics and the figures of its kind of loop.

    Args:
        simulation: The simulation, before its first chunk.
        directory: The run directory.
        config: Plain values that are stored in the checkpoint and logged as hyperparameters.
            Resuming requires the same ones.
        notes: Plain values that are added to the metrics.
        figures: Whether to draw the figures.
        checkpoint_every: The wall time between checkpoints, in seconds.
        resume: Whether to continue from the checkpoint in `directory`, if there is one.
    """

    @check_argument_types
    def __init__(
        self,
        simulation: Simulation,
        directory: str | Path,
        config: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        figures: bool = True,
        *,
        checkpoint_every: float = DEFAULT_CHECKPOINT_SECONDS,
        resume: bool = False,
    ) -> None:
        self.simulation = simulation
        self.directory = Path(directory)
        self.config = {key: value for key, value in (config or {}).items() if key != "resume"}
        self.notes = dict(notes or {})
        self.figures = figures
        self.resume = resume
        self.checkpoint_every = check_float("checkpoint_every", checkpoint_every, minimum=0)
        self._trajectory = TrajectoryWriter(self.directory, simulation.sample_count)
        self._checkpoint_path = self.directory / CHECKPOINT_NAME
        self._metrics_path = self.directory / METRICS_NAME
        self._is_consistent = True  # the trajectory ends exactly at the simulation's state

    def execute(self, progress: bool = True) -> Metrics:
        """Run to the end. A run that fails or is interrupted saves its output before raising.

        Args:
            progress: Whether to show a progress bar.

        Returns:
            The content of `metrics.json`.
        """
        self._check_directory()  # first, since the lock creates a file
        with lock_directory(self.directory):
            self._check_directory()  # another process may have held the lock meanwhile
            # Before any step or restore, so that a stateful module gives the same values each time.
            self.simulation.get_fingerprint()
            if self.resume:
                self._resume_from_checkpoint()
            sample_count = self.simulation.sample_count
            try:
                log = TensorBoardWriter(
                    self.directory, sample_count, self.resume, self._get_transients
                )
                with closing(log):
                    return self._run_simulation(log, progress)
            except (Exception, KeyboardInterrupt) as error:
                self._report_failure(error)
                raise

    # The methods that subclasses define or extend.

    @abstractmethod
    def _compute_results(self, signals: StoredSignals) -> Metrics:
        """Return the metrics that only a finished run has."""

    @abstractmethod
    def _draw_figures(self, signals: StoredSignals, output_directory: Path) -> list[Path]:
        """Draw the figures, and return their paths."""

    def _prepare_chunk(self, chunk: Signals) -> Signals:
        """Return the signals of `chunk` to store, including its curves."""
        return chunk | compute_curves(chunk)

    def _get_transients(self) -> np.ndarray:
        """Return the rows (t, |u|) so far at times between the samples, shape (rows, 2)."""
        return np.empty((0, 2))

    def _get_statistics(self) -> Metrics:
        """Return the metrics that a run has whether or not it finished."""
        return {}

    def _diagnose_run(
        self, signals: StoredSignals, error: BaseException | None
    ) -> BaseException | None:
        """Return the error that ends the run. One that reached its end may still have diverged."""
        return error

    def _make_network_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint entries that other commands read."""
        return {}

    def _make_resume_state(self) -> dict[str, Any]:
        return self.simulation.get_snapshot() | {"notes": self.notes}

    def _load_resume_state(self, state: Mapping[str, Any]) -> None:
        self.simulation.restore_snapshot(state)
        self.notes = state["notes"] | self.notes

    # The crash-safe sequence of writes.

    def _check_directory(self) -> None:
        """Refuse a directory with output files, unless they belong to the run to resume."""
        figure_names = RUN_FIGURE_NAMES if self.figures else ()
        if not self.resume:
            claim_run_directory(self.directory, figure_names)
        elif not self._checkpoint_path.exists():
            check_outputs_absent(self.directory, (*RESULT_NAMES, *figure_names))

    def _resume_from_checkpoint(self) -> None:
        remove_temporary_files(self.directory)
        if not self._checkpoint_path.exists():
            self._trajectory.remove_partial_files()  # the run stopped within its first chunk
            return
        checkpoint = read_resumable_checkpoint(self.directory)
        if self.config and checkpoint["config"]:
            check_config_unchanged(checkpoint["config"], self.config)
        try:
            self._load_resume_state(convert_to_numpy(checkpoint["resume"]))
        except InputError as error:
            raise InputError(f"Cannot resume {self.directory}: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise CHECKPOINT_FORMAT.make_corruption_error(self._checkpoint_path) from error
        simulation = self.simulation
        self._trajectory.check_resume_preconditions(simulation.sample_index)
        self._metrics_path.unlink(missing_ok=True)
        if simulation.sample_index < simulation.sample_count:
            for name in RUN_FIGURE_NAMES:
                (self.directory / name).unlink(missing_ok=True)
        if simulation.duration != checkpoint["resume"]["duration"]:
            self._save_checkpoint()  # first: the old one may count a sample deleted below
        self._trajectory.reopen_files(simulation.sample_index)

    def _run_simulation(self, log: TensorBoardWriter, progress: bool) -> Metrics:
        if self._trajectory.sample_count:
            log.replay_curves(open_trajectory(self.directory))
        try:
            self._write_chunks(log, progress)
        except OSError:
            raise  # packing would need even more disk space
        except (Exception, KeyboardInterrupt) as error:
            # After Ctrl-C within the first chunk, a resumed run must restart from t = 0.
            has_resume_state = self._is_consistent or self._checkpoint_path.exists()
            must_restart = isinstance(error, KeyboardInterrupt) and not has_resume_state
            if self._trajectory.sample_count and not must_restart:
                with suppress(OSError):
                    self._write_results(log, error)
            raise
        return self._write_results(log, None)

    def _write_chunks(self, log: TensorBoardWriter, progress: bool) -> None:
        simulation = self.simulation
        last_checkpoint_time = -math.inf
        progress_bar = tqdm(
            desc="Tracking",
            total=simulation.duration,
            initial=min(simulation.sample_index * simulation.sample_time, simulation.duration),
            bar_format=_PROGRESS_FORMAT,
            disable=not progress,
        )
        with progress_bar, defer_interrupt() as raise_pending_interrupt:
            self._is_consistent = False
            for chunk in simulation:
                chunk = self._prepare_chunk(chunk)
                self._trajectory.append_chunk(chunk)
                log.add_curves(chunk)
                progress_bar.set_postfix_str(f"error {chunk['error'][-1]:.1e}", refresh=False)
                progress_bar.update(min(chunk["t"][-1], simulation.duration) - progress_bar.n)
                # The partial chunk before a divergence does not advance `sample_index`.
                self._is_consistent = simulation.sample_index == self._trajectory.sample_count
                raise_pending_interrupt()
                is_due = time.monotonic() - last_checkpoint_time >= self.checkpoint_every
                if self._is_consistent and is_due:
                    self._save_checkpoint()
                    last_checkpoint_time = time.monotonic()
                self._is_consistent = False
            self._is_consistent = True

    def _save_checkpoint(self) -> None:
        """Write the checkpoint. After a stop within a chunk, keep the previous resume state."""
        self._trajectory.sync_files()
        content = {"config": self.config, **self._make_network_checkpoint()}
        if self._is_consistent:
            content["resume"] = self._make_resume_state()
        elif self._checkpoint_path.exists():
            with suppress(InputError):
                content["resume"] = read_resumable_checkpoint(self.directory)["resume"]
        write_checkpoint(self._checkpoint_path, content)

    def _write_results(self, log: TensorBoardWriter, error: BaseException | None) -> Metrics:
        self._save_checkpoint()
        self._trajectory.pack_files()
        signals = open_trajectory(self.directory)
        diagnosed_error = self._diagnose_run(signals, error)
        metrics = self._make_metrics(signals, diagnosed_error)
        try:
            figure_paths = []
            if self.figures and len(signals["t"]) > 1:
                figure_paths = self._draw_figures(signals, self.directory / FIGURES_NAME)
            log.add_results(figure_paths, self.config, metrics)
        finally:
            write_metrics(self.directory, metrics)
        if error is None and diagnosed_error is not None:
            raise diagnosed_error
        return metrics

    def _make_metrics(self, signals: StoredSignals, error: BaseException | None) -> Metrics:
        metrics = {
            "status": _get_status(error),
            "time": signals["t"][-1],
            **self._get_statistics(),
            "solve_seconds": self.simulation.solve_seconds,
            **self.notes,
        }
        if error is None:
            return metrics | self._compute_results(signals)
        return metrics | {"reason": str(error) or type(error).__name__}

    def _report_failure(self, error: BaseException) -> None:
        """Write the status to `metrics.json` if possible, and add the directory to `error`."""
        if self._checkpoint_path.exists() and not self._metrics_path.exists():
            with suppress(OSError, InputError):  # neither may replace `error`
                metrics = self._make_metrics(open_trajectory(self.directory), error)
                write_metrics(self.directory, metrics)
        if self._trajectory.sample_count:
            error.add_note(f"The output up to that time is in {self.directory}")
        if isinstance(error, OSError | KeyboardInterrupt) and not self.config:
            error.add_note("Pass resume=True to continue the run.")


def _get_status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, DivergenceError):
        return "diverged"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
