"""Access to the current Hydra job: its config as plain data, and its command line."""

import re
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rnn_track.config.commands import find_setting_keys
from rnn_track.config.migration import is_train_config
from rnn_track.config.section import RootConfig


def plain(cfg: DictConfig) -> dict[str, Any]:
    """Return a composed config as dicts, lists and numbers, with its interpolations resolved.

    From a config of `train`, a top-level key that is no setting, and that another key refers to
    as in `duration: ${span}`, is dropped after use.

    Args:
        cfg: The config that Hydra composed.
    """
    config = cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True))
    if not is_train_config(config):
        return config
    variables = find_referenced_names(cfg) - find_setting_keys(config)
    return {key: value for key, value in config.items() if key not in variables}


def parse_composed_config[Schema: RootConfig](schema: type[Schema], cfg: DictConfig) -> Schema:
    """Validate a config without sweeps, ignoring its interpolation variables and refusing `???`."""
    config = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    return schema.from_mapping(cast(dict[str, Any], config), find_referenced_names(cfg))


def find_referenced_names(cfg: DictConfig) -> set[str]:
    """Return the first component of each dotted key inside an interpolation `${...}` of `cfg`."""
    interpolations = re.findall(r"\$\{[^}]*", str(OmegaConf.to_container(cfg)))
    return set(re.findall(r"(?<![\w.])\.*(\w+)", " ".join(interpolations)))


def get_overrides() -> list[str]:
    """Return the overrides of the command line, with their interpolations unresolved."""
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))


def get_override_keys() -> list[str]:
    """Return the keys that the command line sets, adds or deletes."""
    return [override.lstrip("+~").partition("=")[0] for override in get_overrides()]


def is_parallel_launch() -> bool:
    """Return whether other jobs may write to the same terminal, so that progress bars collide."""
    job = HydraConfig.get()
    return job.mode == RunMode.MULTIRUN and job.runtime.choices["hydra/launcher"] != "basic"


def format_relative_path(path: Path) -> Path:
    """Return `path` relative to the working directory, if it lies below it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
