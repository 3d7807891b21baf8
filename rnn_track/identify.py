"""python -m rnn_track.identify: fit a model to a measured log, and validate it."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import entry_point, format_relative_path, parse_composed_config
from rnn_track.config import IdentifyConfig
from rnn_track.report.directory import MODEL_NAME, make_figure_names

_OUTPUTS = (
    MODEL_NAME,
    "prediction.npz",
    "search.json",
    *make_figure_names("fit", "residuals", "diagram", "front"),
)


@entry_point("identify", IdentifyConfig, _OUTPUTS)
def main(cfg: DictConfig, directory: Path) -> None:
    config = parse_composed_config(IdentifyConfig, cfg)

    # Imported here, so that --help and an invalid config do not wait for SciPy.
    from rnn_track.experiment.identification import run_identification

    summary = run_identification(config, directory)
    print(*summary, f"Directory  {format_relative_path(directory)}", sep="\n")


if __name__ == "__main__":
    main()
