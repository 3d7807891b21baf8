"""The config of a stored run, and its combination with a command that resumes the run."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from rnn_track.config import FROZEN_LAW
from rnn_track.config.factory import check_allowed_targets
from rnn_track.config.migration import (
    VERSION_KEY,
    get_defaults_version,
    is_train_config,
    migrate_config,
)
from rnn_track.config.overrides import apply_overrides, get_setting
from rnn_track.errors import InputError
from rnn_track.mappings import flatten_mapping
from rnn_track.report.directory import METRICS_NAME
from rnn_track.training.checkpoints import (
    CHECKPOINT_NAME,
    read_checkpoint,
    read_resumable_checkpoint,
)
from rnn_track.training.resume_checks import MUTABLE_KEYS, check_config_unchanged
from rnn_track.typing import Config


def read_stored_config(directory: Path) -> dict[str, Any]:
    """Return a run's migrated config, from its checkpoint or else from .hydra/config.yaml."""
    config_path = directory / ".hydra" / "config.yaml"
    if (directory / CHECKPOINT_NAME).exists():
        config = read_resumable_checkpoint(directory)["config"]
        if not config:
            raise InputError(f"{directory} was run from Python: build it again, with resume=True")
    elif any(directory.rglob(METRICS_NAME)) or not config_path.is_file():
        raise InputError(f"{directory} holds no single run of train that can be resumed")
    else:
        try:
            config = yaml.safe_load(config_path.read_bytes())
        except yaml.YAMLError:
            config = None
    if not is_train_config(config):
        raise InputError(f"the config in {directory} is corrupt, or is not a config of train")
    return migrate_config(config)


def read_defaults_version(source: Path) -> int:
    """Return the version of the defaults of a run directory or a checkpoint file."""
    if source.is_dir() and not (source / CHECKPOINT_NAME).exists():
        return get_defaults_version(read_stored_config(source))
    content = read_checkpoint(source)
    config = content.get("config")
    return get_defaults_version(config if is_train_config(config) else content)


def select_resume_config(config: Config, directory: Path, override_keys: Collection[str]) -> Config:
    """Return the config under which a command resumes the run in `directory`.

    The result is the stored config if all `override_keys` are in `MUTABLE_KEYS`. Otherwise it is
    `config`, whose other settings must equal the stored ones.

    Args:
        config: The command's config.
        directory: The run directory.
        override_keys: The keys that the command line sets.
    """
    stored_config = read_stored_config(directory)
    keys = set(override_keys) - {VERSION_KEY}
    if not keys <= set(MUTABLE_KEYS):
        check_config_unchanged(
            _replace_unused_law(stored_config), _replace_unused_law(config), keys
        )
        return config
    check_allowed_targets(stored_config)
    overrides = {key: get_setting(config, key) for key in {*keys, "resume"}}
    return apply_overrides(stored_config, overrides)


def _replace_unused_law(config: Config) -> Config:
    """Return `config` with law=frozen if trainer.freeze is set, as such a run stores it."""
    is_frozen = flatten_mapping(config).get("trainer.freeze")
    return {**config, "law": FROZEN_LAW} if is_frozen else config
