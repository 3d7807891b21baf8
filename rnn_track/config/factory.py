"""Instantiation of config sections, with errors that name the dotted key.

A mapping with a `_target_` is a call, as in Hydra. A target is `package.module.Name`, or
`path/to/file.py:Name`. Instantiating it executes code, so a stored config must first pass
`check_allowed_targets`.
"""

import functools
import importlib.util
import inspect
import math
import pkgutil
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from rnn_track.config.migration import CONF, list_archive_directories
from rnn_track.config.section import make_unknown_key_error
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.runtime import seed_global_generators
from rnn_track.systems.coupling import MAX_NODES
from rnn_track.typing import Config, get_signature
from rnn_track.validation import check_integer, check_tensor

MAX_EDGES = 10_000_000  # of a generated graph, which networkx holds as Python objects
# In other generators, m or k is a number of edges per node.
_EDGE_COUNT_ARGUMENTS = {
    "gnm_random_graph": "m",
    "dense_gnm_random_graph": "m",
    "gnmk_random_graph": "k",
}

# The targets of these groups only compute. Those of other commands can write files.
_ALLOWED_GROUPS = (
    "plant",
    "reference",
    "network",
    "controller",
    "law",
    "delay",
    "coupling",
    "disturbance",
    "experiment",
)


def instantiate_targets(
    config: Any, key: str, inherited: Mapping[str, Any], **top_level: Any
) -> Any:
    """Call every `_target_` in a config value, innermost first.

    Args:
        config: A section, a list or a plain value.
        key: The dotted key of `config`. An offered `seed` is hashed with it, so seeds differ.
        inherited: Arguments offered to the targets at any depth. A target receives one if its
            signature has that name and the config does not set it.
        top_level: Arguments offered likewise to the outermost target only.
    """
    if isinstance(config, list):
        return [
            instantiate_targets(item, f"{key}.{index}", inherited)
            for index, item in enumerate(config)
        ]
    if not isinstance(config, Mapping):
        return config
    arguments = {
        name: instantiate_targets(value, f"{key}.{name}", inherited)
        for name, value in config.items()
        if name != "_target_"
    }
    if "_target_" not in config:
        return arguments
    target = import_target(config["_target_"], f"{key}._target_")
    offered = {**inherited, **top_level}
    if "seed" in offered:
        offered["seed"] = zlib.crc32(f"{key} {offered['seed']}".encode())
    parameters = get_signature(target).parameters
    accepted = {name: value for name, value in offered.items() if name in parameters}
    return call_target(target, key, accepted | arguments)


def call_target(target: Callable[..., Any], key: str, arguments: Mapping[str, Any]) -> Any:
    """Return `target(**arguments)`, naming an unknown, missing or bad argument under `key`."""
    parameters = get_signature(target).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    accepts_any = any(p.kind is p.VAR_KEYWORD for p in parameters) and not _is_bare_module(target)
    for name in arguments:
        if name not in named and not accepts_any:
            raise make_unknown_key_error(key, name, named)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ArgumentError(f"{key}.{name}", f"is missing: add +{key}.{name}=VALUE")
    with prefix_errors(key, *named):
        if str(getattr(target, "__module__", "")).startswith("networkx"):
            return _call_graph_generator(target, arguments)
        return target(**arguments)  # any other exception in a user's class keeps its traceback


def import_target(name: Any, key: str) -> Callable[..., Any]:
    """Return the class or function that the `_target_` at `key` names."""
    type_error = ArgumentError(key, f"must name a class, such as my_plant.py:Tank, got {name!r}")
    if not isinstance(name, str) or name == "???":
        raise type_error
    file, _, attribute = name.rpartition(":")
    try:
        if file.endswith(".py"):
            path = Path(file).expanduser().resolve()
            target = getattr(_import_file(path, path.stat().st_mtime_ns), attribute)
        else:
            target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{key}: cannot load {name}: {error}") from None
    try:
        get_signature(target)
    except TypeError, ValueError:  # it is not callable, or is built into Python
        raise type_error from None
    return target


def seed_generators_from_name(name: str) -> AbstractContextManager[None]:
    """Return a context in which the global generators are seeded from the string `name`."""
    return seed_global_generators(zlib.crc32(name.encode()))


def check_allowed_targets(
    config: Config, advice: str = "Add resume to the run's whole command."
) -> None:
    """Refuse a stored config with a `_target_` that no shipped option uses.

    Args:
        config: A config that was read from a run directory.
        advice: The last sentence of the error message.
    """
    roots = [CONF, *list_archive_directories(1)]
    directories = [root / group for root in roots for group in _ALLOWED_GROUPS]
    paths = [path for directory in directories for path in directory.glob("*.yaml")]
    allowlist = re.findall(r"_target_: ([\w.]+)", "\n".join(p.read_text("utf-8") for p in paths))
    for key, target in _find_targets(config):
        if target not in allowlist:
            raise InputError(
                f"{key}={target!r:.100} is not in the allowlist for stored configs. {advice}"
            )


def _find_targets(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(config, list | tuple):
        config = dict(enumerate(config))
    for name, value in config.items() if isinstance(config, Mapping) else ():
        if name == "_target_":
            yield f"{prefix}{name}", value
        else:
            yield from _find_targets(value, f"{prefix}{name}.")


@functools.cache
def _import_file(path: Path, modification_time: int) -> ModuleType:
    """Import a file once for each `modification_time`."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path))}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with seed_generators_from_name("import"):  # random draws at import must not alter the plant
        spec.loader.exec_module(module)
    return module


def _call_graph_generator(generator: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a networkx generator, which validates little: `cycle_graph` accepts any string."""
    edge_argument = _EDGE_COUNT_ARGUMENTS.get(generator.__name__, "")
    sizes = {
        name: check_integer(name, arguments[name], 0, None if name == edge_argument else MAX_NODES)
        for name in ("n", "m", "k")
        if name in arguments
    }
    if "p" in arguments:
        check_tensor("p", arguments["p"], minimum=0)
    if (edge_count := sizes.get(edge_argument, math.prod(sizes.values()))) > MAX_EDGES:
        raise InputError(
            f"the graph would have about {edge_count:,} edges; the limit is {MAX_EDGES:,}"
        )
    try:
        return generator(**arguments)
    except Exception as error:
        raise InputError(str(error)) from None


def _is_bare_module(target: Any) -> bool:
    """Detect a class that inherits `nn.Module.__init__`, whose `**kwargs` accept nothing."""
    return inspect.isclass(target) and target.__init__.__qualname__ == "Module.__init__"
