"""The file names of a run directory, and the check that a new run overwrites no existing file."""

from collections.abc import Iterable
from pathlib import Path

from rnn_track.errors import InputError
from rnn_track.training.checkpoints import CHECKPOINT_NAME

METRICS_NAME = "metrics.json"
MODEL_NAME = "model.pt"
ARCHIVE_NAME = "trajectory.npz"
PARTIAL_NAME = "trajectory.partial"
FIGURES_NAME = "figures"
RESULT_NAMES = (METRICS_NAME, CHECKPOINT_NAME, ARCHIVE_NAME)


def make_figure_names(*stems: str) -> tuple[str, ...]:
    """Return the paths, relative to a run directory, of the figures with these `stems`."""
    return tuple(f"{FIGURES_NAME}/{stem}.png" for stem in stems)


RUN_FIGURE_NAMES = make_figure_names("tracking", "error", "phase", "weights", "nodes")
ENSEMBLE_NAMES = ("members.csv", "bands.npz", *make_figure_names("bands", "map"))


def check_outputs_absent(directory: Path, patterns: Iterable[str]) -> None:
    """Raise `InputError` if a path in `directory` matches one of the glob `patterns`."""
    for pattern in patterns:
        for path in directory.glob(pattern):
            raise _make_conflict_error(directory, path)


def claim_run_directory(
    run_directory: Path, patterns: Iterable[str] = (), marker: str | None = None
) -> None:
    """Raise `InputError`, and change nothing, if `run_directory` holds a run or an output file.

    Args:
        run_directory: The output directory, which need not exist.
        patterns: Glob patterns of the caller's output files, besides those of every run.
        marker: The name of a subdirectory to create, which must not exist yet. Creating it is
            atomic, so only one of several concurrent callers succeeds.
    """
    check_outputs_absent(run_directory, (*RESULT_NAMES, PARTIAL_NAME, *patterns))
    if marker is not None:
        try:
            (run_directory / marker).mkdir(parents=True)
        except FileExistsError:
            raise _make_conflict_error(run_directory, run_directory / marker) from None


def _make_conflict_error(directory: Path, path: Path) -> InputError:
    return InputError(
        f"{directory} already holds a run, or a file with the name of an output: "
        f"{path.relative_to(directory)}. Choose another directory."
    )
