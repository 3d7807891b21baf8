"""python -m rnn_track.tune [experiment=NAME]: minimize the error under constraints."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import entry_point, format_relative_path, plain
from rnn_track.config import TuneConfig
from rnn_track.experiment.tuning_run import run_tuning
from rnn_track.report.directory import make_figure_names
from rnn_track.report.summary import format_rows

_OUTPUTS = ("trials.csv", *make_figure_names("tuning"))


@entry_point("tune", TuneConfig, _OUTPUTS)
def main(cfg: DictConfig, directory: Path) -> None:
    directory = format_relative_path(directory)
    report = run_tuning(plain(cfg), directory)
    print(format_rows([*report.format_summary(), ("Directory", str(directory))]))


if __name__ == "__main__":
    main()
