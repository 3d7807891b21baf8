"""What the commands share: Hydra, run directories, error messages and exit statuses."""

from rnn_track.cli.garbage_collection import pause_garbage_collection

with pause_garbage_collection():
    from rnn_track.cli.command import entry_point
    from rnn_track.cli.hydra_job import (
        format_relative_path,
        get_override_keys,
        get_overrides,
        is_parallel_launch,
        parse_composed_config,
        plain,
    )
    from rnn_track.cli.sweep_table import SweepTable
    from rnn_track.config import CONF

__all__ = [
    "CONF",
    "SweepTable",
    "entry_point",
    "format_relative_path",
    "get_override_keys",
    "get_overrides",
    "is_parallel_launch",
    "parse_composed_config",
    "plain",
]
