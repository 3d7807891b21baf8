"""python -m rnn_track.export run=DIRECTORY out=DIRECTORY: the controller as C."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import entry_point, format_relative_path, get_override_keys, plain
from rnn_track.config import ExportConfig
from rnn_track.control.sampled import write_c
from rnn_track.experiment.deployment import merge_run_settings
from rnn_track.experiment.kinds import make_experiment_builder
from rnn_track.report.summary import format_rows


@entry_point("export", ExportConfig)
def main(cfg: DictConfig, directory: Path) -> None:
    override_keys = get_override_keys()
    config = merge_run_settings(ExportConfig.from_mapping(plain(cfg)), override_keys)
    controller = make_experiment_builder(config).build_deployed_controller(config, override_keys)
    output_directory = directory if config.out is None else Path(config.out).expanduser()
    paths = write_c(controller, output_directory, config.real, config.name)
    origin = config.run or (config.trial and config.trial.model) or "untrained weights"
    lines = [
        ("Controller", f"every {controller.dt:g} s, in {config.real}, from {origin}"),
        ("Files", ", ".join(str(format_relative_path(path)) for path in paths)),
    ]
    print(format_rows(lines))


if __name__ == "__main__":
    main()
