"""python -m rnn_track.compare [experiment=NAME]: compare baselines and adaptation laws."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import entry_point, format_relative_path, get_override_keys, plain
from rnn_track.config import CompareConfig
from rnn_track.experiment.comparison import run_comparison
from rnn_track.experiment.comparison_methods import METHOD_LABELS
from rnn_track.experiment.trial_comparison import TRIAL_METHOD_LABELS
from rnn_track.report.directory import make_figure_names
from rnn_track.report.summary import format_rows, make_directory_rows

_OUTPUTS = (
    "comparison.md",
    *make_figure_names("comparison"),
    *(f"{method}/seed_*" for method in METHOD_LABELS | TRIAL_METHOD_LABELS),
)


@entry_point("compare", CompareConfig, _OUTPUTS)
def main(cfg: DictConfig, directory: Path) -> None:
    config = CompareConfig.from_mapping(plain(cfg))
    directory = format_relative_path(directory)
    keep_controller = "controller" in get_override_keys()
    comparison = run_comparison(config, directory, keep_controller)
    print(comparison.format_table(), format_rows(make_directory_rows(directory)), sep="\n")


if __name__ == "__main__":
    main()
