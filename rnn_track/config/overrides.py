"""Reading and replacing the values of a config mapping by dotted key."""

from collections.abc import Mapping
from typing import Any

from rnn_track.config.section import make_unknown_key_error
from rnn_track.errors import InputError
from rnn_track.typing import Config

type Overrides = dict[str, Any]
"""Config values by dotted key."""

# Other keys copy these when Hydra composes the config, so a later override would have no effect.
_INTERPOLATED_KEYS = {
    "amplitude": "reference.amplitude",
    "lag": "plant.delay",
    "delay": "plant.delay",
}


def get_setting(config: Config, key: str) -> Any:
    """Return the value at the dotted `key`. An error names the unknown part."""
    value: Any = config
    path = key.split(".")
    for depth, name in enumerate(path):
        section = value if isinstance(value, Mapping) else {}
        if name not in section:
            names = [name for name in section if name != "_target_"]
            raise make_unknown_key_error(".".join(path[:depth]), name, names)
        value = section[name]
    return value


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the overrides. Sections without an override are shared, not copied."""
    result = dict(config)
    for key, value in overrides.items():
        if key in _INTERPOLATED_KEYS:
            raise InputError(
                f"{key} is copied into other keys when the config is composed. Override those, "
                f"such as {_INTERPOLATED_KEYS[key]}"
            )
        *path, name = key.split(".")
        section = result
        for depth, part in enumerate(path):
            if not isinstance(section.get(part), Mapping):
                names = [name for name, item in section.items() if isinstance(item, Mapping)]
                raise make_unknown_key_error(".".join(path[:depth]), part, names)
            section[part] = dict(section[part])
            section = section[part]
        # A `_target_` may accept arguments that `section` omits. `call_target` validates them.
        if name not in section and "_target_" not in section and path != ["change", "plant"]:
            raise make_unknown_key_error(".".join(path), name, section)
        section[name] = value
    return result


def merge_arguments(base: Any, changes: Any) -> Any:
    """Return `base` with `changes` at any depth. A new `_target_` replaces its section."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)) or "_target_" in changes:
        return changes
    merged = {name: merge_arguments(base.get(name), value) for name, value in changes.items()}
    return {**base, **merged}


def format_overrides(overrides: Mapping[str, Any]) -> str:
    """Return the overrides as command-line arguments."""
    return " ".join(f"{key}={_format_value(value)}" for key, value in overrides.items())


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
