"""The directory of a --multirun sweep, and the table that ends the sweep."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from rnn_track.cli.hydra_job import format_relative_path
from rnn_track.errors import InputError
from rnn_track.report.sweep import TABLE_NAME, claim_sweep_directory, finish_sweep


class SweepTable(Callback):
    """Claims the sweep directory before Hydra writes to it, and prints the table afterwards."""

    directory: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        directory = Path(config.hydra.sweep.dir).absolute()
        is_resuming = "resume" in config and (
            OmegaConf.is_interpolation(config, "resume") or config.resume is not None
        )
        try:
            claim_sweep_directory(format_relative_path(directory), is_resuming)
        except InputError as error:  # Hydra would reduce a callback's exception to a warning
            sys.exit(f"Error: hydra.sweep.dir: {error}")
        SweepTable.directory = directory

    @classmethod
    @contextmanager
    def print_table_on_exit(cls) -> Iterator[None]:
        """Write and print the table on exit, if a sweep started inside the context."""
        cls.directory = None
        try:
            yield
        finally:
            if cls.directory is not None and (table := finish_sweep(cls.directory)):
                print(f"\n{table}\n\nTable  {format_relative_path(cls.directory / TABLE_NAME)}")
