"""Log a run to TensorBoard: curves while it runs, and figures and hyperparameters at its end."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard.summary import hparams

from rnn_track.mappings import flatten_mapping
from rnn_track.report.reductions import StoredSignals, compute_rms, iterate_blocks
from rnn_track.training.event_file import EventFile
from rnn_track.training.samples import Signals
from rnn_track.typing import Config

_MAX_POINTS = 400
_MAX_HYPERPARAMETER_LENGTH = 100
_RESULT_METRICS = ("rms_error", "control_effort", "weight_error", "solve_seconds")
_TAGS = {
    "error": "error/total",
    "peak_error": "error/peak",
    "node_error": "error/node_{}",
    "effort": "control/effort",
    "peak_effort": "control/peak",
    "lyapunov": "lyapunov/V",
    "weight_norm": "weights/norm",
    "node_weight_norm": "weights/norm_node_{}",
    "weight_error": "weights/error",
}
_RMS_CURVES = ("error", "node_error", "effort")  # they oscillate, so a point is its bin's RMS


class TensorBoardWriter:
    """Writes a point for each bin of samples. A step is 1 ms of plant time, so that runs align.

    Args:
        run_directory: The directory of the event file.
        sample_count: The number of samples of the whole run.
        replace: Whether to supersede the events of an earlier run.
        get_transients: Returns the rows (t, |u|) so far at times between the samples.
    """

    def __init__(
        self,
        run_directory: Path,
        sample_count: int,
        replace: bool = False,
        get_transients: Callable[[], np.ndarray] = lambda: np.empty((0, 2)),
    ) -> None:
        self._event_file = EventFile(run_directory, replace)
        self._bin_length = math.ceil(sample_count / _MAX_POINTS)
        self._pending: Signals = {}  # the samples of the incomplete last bin
        self._get_transients = get_transients
        self._time = -math.inf  # of the last point
        self._step = 0

    def add_curves(self, chunk: Signals) -> None:
        """Write the points that `chunk` completes, and flush."""
        curves = {name: chunk[name] for name in ("t", *_TAGS) if name in chunk}
        if self._pending:
            curves = {name: np.concatenate([self._pending[name], curves[name]]) for name in curves}
        length = self._bin_length
        stop = len(curves["t"]) // length * length
        for start in range(0, stop, length):
            self._add_point({name: curve[start : start + length] for name, curve in curves.items()})
        self._pending = {name: curve[stop:].copy() for name, curve in curves.items()}
        self._event_file.flush()

    def replay_curves(self, signals: StoredSignals) -> None:
        """Write the curves that a run stored before it was resumed."""
        for block in iterate_blocks(signals.get("node_error", signals["t"])):
            self.add_curves({name: signal[block] for name, signal in signals.items()})

    def add_results(
        self, figure_paths: Iterable[Path], config: Config, metrics: Mapping[str, Any]
    ) -> None:
        """Write the last point, the figures, the hyperparameters and the main metrics."""
        if len(self._pending.get("t", ())):
            self._add_point(self._pending)
        for path in figure_paths:
            self._event_file.add_image(f"figures/{path.stem}", path.read_bytes(), self._step)
        results = {f"result/{name}": metrics[name] for name in _RESULT_METRICS if name in metrics}
        # TensorBoard takes its columns from one experiment summary if any run has one, and
        # otherwise from all runs.
        _, session_start, session_success = hparams(_make_hyperparameters(config), results)
        self._event_file.add_summary(session_start)
        if metrics.get("status") == "finished":
            self._event_file.add_summary(session_success)
        self._event_file.add_scalars(results, self._step)

    def close(self) -> None:
        self._event_file.close()

    def _add_point(self, curves: Signals) -> None:
        end_time = curves["t"][-1]
        times, efforts = self._get_transients().T
        transient_efforts = efforts[(times > self._time) & (times <= end_time)]
        curves = curves | {
            "peak_error": curves["error"].max(keepdims=True),
            "peak_effort": np.append(curves["effort"], transient_efforts).max(keepdims=True),
        }
        self._time = end_time
        scalars = {}
        for name in _TAGS.keys() & curves.keys():
            with np.errstate(over="ignore"):
                values = compute_rms(curves[name]) if name in _RMS_CURVES else curves[name][-1]
            for node, value in enumerate(np.atleast_1d(values), start=1):
                scalars[_TAGS[name].format(node)] = value
        self._step = round(1000 * end_time)
        self._event_file.add_scalars(scalars, self._step)


def _make_hyperparameters(config: Config) -> dict[str, str | int | float]:
    hyperparameters = {}
    for key, value in flatten_mapping(config).items():
        if isinstance(value, str | int | float):
            hyperparameters[key] = value
        elif value is not None:
            hyperparameters[key] = json.dumps(value, default=str)[:_MAX_HYPERPARAMETER_LENGTH]
    return hyperparameters
