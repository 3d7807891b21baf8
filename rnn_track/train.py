"""python -m rnn_track.train [experiment=NAME] [overrides]: one run or one ensemble."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import (
    entry_point,
    format_relative_path,
    get_override_keys,
    get_overrides,
    is_parallel_launch,
    plain,
)
from rnn_track.cli.override_quoting import format_text_override
from rnn_track.config import TrainConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.factory import check_allowed_targets
from rnn_track.config.sweeps import expand_first_point, is_ensemble
from rnn_track.errors import InputError, prefix_errors
from rnn_track.experiment.ensemble import run_ensemble
from rnn_track.experiment.kinds import make_experiment_builder
from rnn_track.experiment.stored_runs import read_stored_config, select_resume_config
from rnn_track.report.directory import ENSEMBLE_NAMES, MODEL_NAME, PARTIAL_NAME, RUN_FIGURE_NAMES
from rnn_track.report.summary import (
    format_command,
    format_ensemble_summary,
)
from rnn_track.training.checkpoints import CHECKPOINT_NAME
from rnn_track.typing import Config

_OUTPUTS = (*RUN_FIGURE_NAMES, *ENSEMBLE_NAMES, MODEL_NAME, "offline/last.ckpt", ".lock")


def resume(folder: str | Path, duration: float | None = None, progress: bool = True) -> Config:
    """Resume a run that the command `train` started.

    Args:
        folder: The run directory.
        duration: A later end time. None keeps the stored duration.
        progress: Whether to show a progress bar.

    Returns:
        The content of metrics.json.
    """
    directory = Path(folder).expanduser()
    source = read_stored_config(directory) | {"resume": str(directory)}
    check_allowed_targets(source)
    if duration is not None:
        source["duration"] = duration
    config = parse_config(TrainConfig, source)
    return make_experiment_builder(config).prepare_run(config, directory).execute(progress)


def _format_resume_command(config: TrainConfig, directory: Path) -> str:
    overrides = []
    try:
        check_allowed_targets(config.source)
    except InputError:  # a user's class is instantiated only if the command line names it
        overrides = [override for override in get_overrides() if not override.startswith("resume=")]
    overrides.append(format_text_override("resume", str(directory)))
    return format_command("python", "-m", "rnn_track.train", *overrides)


@entry_point("train", TrainConfig, _OUTPUTS)
def main(cfg: DictConfig, directory: Path) -> None:
    source = plain(cfg)
    config = TrainConfig.from_mapping(expand_first_point(source))
    directory = format_relative_path(directory)
    progress = not is_parallel_launch()
    if config.resume is not None:
        with prefix_errors("resume"):
            resume_source = select_resume_config(source, directory, get_override_keys())
            if is_ensemble(resume_source):
                raise InputError("an ensemble cannot be resumed, only a single run")
            config = parse_config(TrainConfig, resume_source)
    elif is_ensemble(source):
        print(format_ensemble_summary(run_ensemble(source, directory, progress), directory))
        return
    builder = make_experiment_builder(config)
    try:
        metrics = builder.prepare_run(config, directory).execute(progress)
    except (OSError, KeyboardInterrupt) as error:
        if any((directory / name).exists() for name in (CHECKPOINT_NAME, PARTIAL_NAME, "offline")):
            error.add_note(f"To resume: {_format_resume_command(config, directory)}")
        raise
    print(builder.format_summary(metrics, directory))


if __name__ == "__main__":
    main()
