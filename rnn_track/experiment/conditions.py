"""Conditions: named sets of config overrides, under all of which a closed loop must stay stable."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rnn_track.config.overrides import Overrides, format_overrides
from rnn_track.errors import ArgumentError, InputError
from rnn_track.mappings import flatten_mapping

MAX_CONDITIONS = 100

_HARDWARE_DEVIATIONS: dict[str, Overrides] = {
    "ideal": {},
    "latency": {"sampling.latency": 0.03},
    "lag": {"input.lag": 0.04},
    "low_gain": {"sampling.latency": 0.01, "input.gain": 0.5},
    "high_gain": {"sampling.latency": 0.01, "input.gain": 2.0},
    "mixed": {
        "sampling.latency": 0.015,
        "input.lag": 0.01,
        "input.gain": 1.3,
        "noise.percent": 1.0,
        "noise.std": None,
    },
}
HARDWARE_CONDITIONS: dict[str, Overrides] = {
    name: {"sampling.dt": 0.01, **overrides} for name, overrides in _HARDWARE_DEVIATIONS.items()
}
CONDITION_SETS = {"hardware": HARDWARE_CONDITIONS}


def parse_conditions(conditions: Any) -> dict[str, Overrides]:
    """Return the overrides of each condition by its name.

    Args:
        conditions: The name of a set in `CONDITION_SETS`, a mapping from names to conditions, or
            a list of conditions and set names. A condition is a mapping with dotted or nested
            keys, or a string such as "sampling.latency=0.02 input.gain=2". In a list, a condition
            is named after its overrides.
    """
    parsed: dict[str, Overrides] = {}
    if isinstance(conditions, Mapping):
        for name, condition in conditions.items():
            parsed[str(name)] = _parse_condition(condition, f"conditions.{name}")
    elif isinstance(conditions, str | list | tuple):
        entries = [conditions] if isinstance(conditions, str) else conditions
        for index, entry in enumerate(entries):
            if isinstance(entry, str) and entry in CONDITION_SETS:
                parsed |= copy.deepcopy(CONDITION_SETS[entry])
            else:
                overrides = _parse_condition(entry, f"conditions.{index}")
                parsed[format_overrides(overrides) or "nominal"] = overrides
    if not 0 < len(parsed) <= MAX_CONDITIONS:
        raise ArgumentError(
            "conditions",
            f"must be {' or '.join(CONDITION_SETS)}, or a list or mapping of 1 to "
            f"{MAX_CONDITIONS} sets of overrides, got {conditions!r:.80}",
        )
    return parsed


@contextmanager
def annotate_condition_error(name: str) -> Iterator[None]:
    """Add the name of the condition to any `InputError`."""
    try:
        yield
    except InputError as error:
        error.add_note(f"Raised for the entry {name!r:.80} of conditions.")
        raise


def _parse_condition(condition: Any, key: str) -> Overrides:
    if isinstance(condition, str) and all("=" in word for word in condition.split()):
        words = [word.lstrip("+") for word in condition.split()]
        try:
            condition = OmegaConf.to_container(OmegaConf.from_dotlist(words))
        except (OmegaConfBaseException, YAMLError) as error:
            raise ArgumentError(key, f"cannot be parsed: {error!s:.200}") from None
    if not isinstance(condition, Mapping):
        raise ArgumentError(
            key,
            "must be overrides such as 'sampling.latency=0.02 input.gain=2', or the name of a set "
            f"({', '.join(CONDITION_SETS)}), got {condition!r:.80}",
        )
    # A mapping with a `_target_` replaces its section as a whole.
    return flatten_mapping(condition, is_leaf=lambda section: "_target_" in section)
