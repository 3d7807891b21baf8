"""The run directory of a trial: output feedback on a plant with dead time."""

from pathlib import Path

from rnn_track.report.metrics import Metrics, compute_trial_metrics
from rnn_track.report.plots.output_tracking import draw_output_tracking
from rnn_track.report.reductions import StoredSignals
from rnn_track.report.writer import RunWriter


class TrialRun(RunWriter):
    """The run of a `Simulation` of a `TrialField`. The arguments are those of `RunWriter`."""

    def _compute_results(self, signals: StoredSignals) -> Metrics:
        return compute_trial_metrics(signals)

    def _draw_figures(self, signals: StoredSignals, output_directory: Path) -> list[Path]:
        path = output_directory / "tracking.png"
        draw_output_tracking(path, signals)
        return [path]
