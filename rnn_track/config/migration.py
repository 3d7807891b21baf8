"""Versions of the shipped defaults, and the migration of a config stored under an earlier one.

`archived_conf/version_N` holds version N of each file of conf/ that version N + 1 changed.
docs/stored-runs.md describes how to add a version.
"""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from rnn_track.config.commands import find_setting_keys
from rnn_track.errors import InputError
from rnn_track.typing import Config
from rnn_track.validation import check_integer

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

DEFAULTS_VERSION = 2
VERSION_KEY = "defaults_version"
_TRAIN_KEYS = {"duration", "sample_time", "trainer"}


def is_train_config(config: Any) -> TypeGuard[Config]:
    """Return whether `config` was composed from conf/train.yaml."""
    return isinstance(config, Mapping) and config.keys() >= _TRAIN_KEYS


def get_defaults_version(config: Config) -> int:
    """Return the version that `config` was composed under. Version 1 did not record it."""
    version = check_integer(VERSION_KEY, config.get(VERSION_KEY, 1))
    if version > DEFAULTS_VERSION:
        raise InputError(
            f"{VERSION_KEY}={version} requires a newer rnn_track: this one supports 1 to "
            f"{DEFAULTS_VERSION}"
        )
    return version


def list_archive_directories(version: int) -> list[Path]:
    """Return the directories that take precedence over conf/ for `version`, in search order."""
    return [_PACKAGE / "archived_conf" / f"version_{n}" for n in range(version, DEFAULTS_VERSION)]


def migrate_config(config: Config) -> dict[str, Any]:
    """Return a copy of a stored config, with the settings that were added after it was stored.

    No stored setting changes, and no `_target_` is added. Top-level interpolation variables are
    dropped, since their values are already copied. A config of a command other than train, or a
    dict that Hydra did not compose, is returned unchanged.
    """
    if not is_train_config(config):
        return dict(config)
    setting_keys = find_setting_keys(config)
    settings = {key: value for key, value in config.items() if key in setting_keys}
    return _fill_missing_keys(settings, _load_global_defaults(get_defaults_version(config)))


@functools.cache
def _load_global_defaults(version: int) -> dict[str, Any]:
    """Return the defaults of `version` for the settings that belong to no group option."""
    directories = [*list_archive_directories(version), CONF]
    defaults: dict[str, Any] = {}
    sections = [_load_yaml(directory / "version.yaml") for directory in directories]
    sections.append(_load_yaml(CONF / "train.yaml"))
    sections.append(_load_yaml(CONF / "loop" / "default.yaml"))
    sections.append({"ensemble": _load_yaml(CONF / "ensemble" / "default.yaml")})
    for section in sections:
        defaults = _fill_missing_keys(defaults, section)
    return {key: value for key, value in defaults.items() if key not in ("defaults", "hydra")}


def _load_yaml(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_bytes())


def _fill_missing_keys(config: Config, defaults: Config) -> dict[str, Any]:
    filled = dict(config)
    for key, default in defaults.items():
        if key not in filled:
            filled[key] = copy.deepcopy(default)
        elif isinstance(filled[key], Mapping) and isinstance(default, Mapping):
            filled[key] = _fill_missing_keys(filled[key], default)
    return filled
