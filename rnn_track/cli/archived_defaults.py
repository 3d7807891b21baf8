"""Compose a command that names a stored run under the defaults that the run was made with.

The version is selected before Hydra composes, because an override such as `law.gain=50` may name
a key that only the earlier defaults have. The stored run supplies one integer and nothing else.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin

from rnn_track.config.migration import (
    CONF,
    DEFAULTS_VERSION,
    VERSION_KEY,
    get_defaults_version,
    list_archive_directories,
)
from rnn_track.errors import InputError
from rnn_track.experiment.stored_runs import read_defaults_version

_RUN_KEYS = ("resume", "run", "pretrained")  # in order of precedence


class _ArchiveSearchPath(SearchPathPlugin):
    """Inserts the archived files before conf/. A custom --config-path is not affected."""

    version: ClassVar[int] = DEFAULTS_VERSION

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if any(element.path == str(CONF) for element in search_path.get_path()):
            for directory in list_archive_directories(self.version):
                search_path.prepend("main", str(directory), SearchPathQuery("main", str(CONF)))


@contextmanager
def use_defaults_version(version: int) -> Iterator[None]:
    """Make a Hydra that is initialized in this context compose under the defaults of `version`."""
    previous_version = _ArchiveSearchPath.version
    _ArchiveSearchPath.version = get_defaults_version({VERSION_KEY: version})
    Plugins.instance().register(_ArchiveSearchPath)
    try:
        yield
    finally:
        _ArchiveSearchPath.version = previous_version


def select_defaults_version(arguments: Sequence[str]) -> int:
    """Return the version that the command line sets, or else that of the run that it names.

    Args:
        arguments: The command line, without the program name.
    """
    if versions := _parse_values(VERSION_KEY, arguments):
        if len(versions) > 1:
            raise InputError(f"{VERSION_KEY} cannot be swept: run one command for each version")
        return get_defaults_version({VERSION_KEY: versions[0]})
    for key in _RUN_KEYS:
        versions = []
        for source in _parse_values(key, arguments):
            # The command reports an unreadable run itself, and a restartable job has none yet.
            with suppress(InputError, OSError, RuntimeError):
                versions.append(read_defaults_version(Path(str(source)).expanduser()))
        if not versions:
            continue
        if (version := min(versions)) < DEFAULTS_VERSION:
            print(
                f"{key}: using the defaults of that run, {VERSION_KEY}={version}.", file=sys.stderr
            )
        return version
    return DEFAULTS_VERSION


def _parse_values(key: str, arguments: Sequence[str]) -> list[Any]:
    """Return the values of the last override of `key`: several for a sweep, and none for null."""
    matches = [argument for argument in arguments if argument.lstrip("+").startswith(f"{key}=")]
    if not matches:
        return []
    values: list[Any]
    try:
        (override,) = OverridesParser.create().parse_overrides(matches[-1:])
        if override.is_sweep_override():
            values = list(override.sweep_iterator(Transformer.encode))
        else:
            values = [override.value()]
    except HydraException:  # Hydra reports it when it parses the whole command line
        return []
    return [value for value in values if value is not None]
