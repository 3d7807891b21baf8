"""Running the ensemble that a config describes, and writing its run directory."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rnn_track.config.sweeps import SweepDesign
from rnn_track.experiment.members import Members
from rnn_track.report.directory import ENSEMBLE_NAMES, claim_run_directory
from rnn_track.report.ensemble import EnsembleStatistics, draw_ensemble_figures
from rnn_track.report.files import write_metrics
from rnn_track.report.tensorboard import TensorBoardWriter
from rnn_track.typing import Config
from rnn_track.validation import check_path


def run_ensemble(config: Config, folder: str | Path, progress: bool = True) -> dict[str, Any]:
    """Run every member of an ensemble. After an error or interrupt, the finished ones are saved.

    Args:
        config: A resolved config of `train`, which may contain grids and distributions.
        folder: The run directory, which must not contain another run.
        progress: Whether to show a progress bar.

    Returns:
        The content of metrics.json.
    """
    directory = check_path("folder", folder)
    claim_run_directory(directory, ENSEMBLE_NAMES)
    members = Members(config)
    design = SweepDesign(config)
    members.analyze_ranges({name: axis.bounds for name, axis in design.axes.items()})
    statistics = EnsembleStatistics(members.times.numpy(), list(design.axes), design.member_count)

    def save_results(**status: str) -> dict[str, Any]:
        metrics = {
            **status,
            "engine": ", ".join(sorted(members.engines)),
            "device": members.config.device,
            "compiles": members.compile_count,
            **asdict(members.timings),
            **statistics.compute_metrics(),
        }
        statistics.save_files(directory)
        write_metrics(directory, metrics)
        paths = _draw_figures(statistics, design, directory) if members.config.figures else []
        with closing(TensorBoardWriter(directory, len(statistics.times))) as board:
            board.add_results(paths, config, metrics)
        return metrics

    outcomes = members.run(design)
    try:
        for outcome in tqdm(
            outcomes, "Members", design.member_count, unit=" members", disable=not progress
        ):
            statistics.add_member(outcome)
    except (Exception, KeyboardInterrupt) as error:
        if statistics.member_count:
            save_results(
                status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed",
                reason=str(error) or type(error).__name__,
            )
            error.add_note(
                f"The {statistics.member_count:,} members that had finished are in {directory}"
            )
        raise
    return save_results(status="finished")


def _draw_figures(
    statistics: EnsembleStatistics, design: SweepDesign, directory: Path
) -> list[Path]:
    scales = {
        name: "log" if axis.is_logarithmic else "linear"
        for name, axis in design.axes.items()
        if axis.bounds[0] < axis.bounds[1]
    }
    random_names = {name for name, axis in design.axes.items() if axis.is_random}
    return draw_ensemble_figures(statistics, scales, random_names, directory / "figures")
