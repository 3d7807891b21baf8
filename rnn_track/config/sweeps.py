"""Sweeps: grids and distributions that replace numbers in a config, such as {grid: [1, 2]}."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.typing import Config
from rnn_track.validation import check_float, check_integer

MAX_SWEEP_POINTS = 100_000  # the loop of each is built in Python
MAX_MEMBERS = 1_000_000

# The arguments of each kind of sweep.
GRIDS = {"grid": "value, …", "linspace": "first, last, count", "geomspace": "first, last, count"}
DISTRIBUTIONS = {"uniform": "low, high", "loguniform": "low, high", "normal": "mean, deviation"}
_KINDS = GRIDS | DISTRIBUTIONS
_UNSWEEPABLE_KEYS = ("duration", "sample_time", "ensemble", "trainer", "engine", "device")


class SweepPoint(NamedTuple):
    """One value for each swept setting, and the indices of the copies that run with them."""

    values: Mapping[str, float]
    copies: range


@dataclass(frozen=True)
class SweepAxis:
    """The values of a grid, or one draw of a distribution for each copy."""

    values: list[float]
    is_random: bool
    is_logarithmic: bool

    @property
    def bounds(self) -> tuple[float, float]:
        return min(self.values), max(self.values)


class SweepDesign:
    """The Cartesian product of a config's grids, with `size` copies at each point.

    Each distribution is sampled once per copy.

    Args:
        config: A resolved config, which may contain sweeps.
        size: The number of copies. None reads ensemble.size.
    """

    def __init__(self, config: Config, size: int | None = None) -> None:
        specifications: dict[str, Config] = {}
        for key, sweep in find_sweeps(config):
            name = str(sweep.get("name", key))
            if key.partition(".")[0] in _UNSWEEPABLE_KEYS:
                raise ArgumentError(
                    name, "must be the same for all members. To vary it, use --multirun"
                )
            if specifications.setdefault(name, sweep) != sweep:
                raise ArgumentError(key, f"has the name {name}, like another sweep that differs")
        size = _get_ensemble_size(config) if size is None else size
        self.size = check_integer("ensemble.size", size, maximum=MAX_MEMBERS)
        seed = config.get("seed", 0)
        seed = 0 if is_sweep(seed) else check_integer("seed", seed, minimum=0)
        self.axes = {
            name: _make_axis(name, specification, self.size, seed)
            for name, specification in specifications.items()
        }

        self._grids = {name: axis.values for name, axis in self.axes.items() if not axis.is_random}
        self._draws = {name: axis.values for name, axis in self.axes.items() if axis.is_random}
        grid_size = math.prod(map(len, self._grids.values()))
        self.member_count = grid_size * self.size
        point_count = self.member_count if self._draws else grid_size
        if point_count > MAX_SWEEP_POINTS or self.member_count > MAX_MEMBERS:
            raise InputError(
                f"This ensemble has {self.member_count:,} members with {point_count:,} different "
                f"settings, and the limits are {MAX_MEMBERS:,} and {MAX_SWEEP_POINTS:,}"
            )

    def __iter__(self) -> Iterator[SweepPoint]:
        """Yield the points. The copy index varies fastest, and then the last grid."""
        for combination in itertools.product(*self._grids.values()):
            values = dict(zip(self._grids, combination, strict=True))
            if not self._draws:
                yield SweepPoint(values, range(self.size))
                continue
            for copy in range(self.size):
                random_values = {name: draws[copy] for name, draws in self._draws.items()}
                yield SweepPoint(values | random_values, range(copy, copy + 1))


def is_sweep(value: Any) -> bool:
    """Return whether `value` is a grid or a distribution."""
    if not isinstance(value, Mapping):
        return False
    kinds = value.keys() - {"name"}
    return len(kinds) == 1 and kinds <= _KINDS.keys()


def is_ensemble(config: Config) -> bool:
    """Return whether `config` describes more than one run."""
    return _get_ensemble_size(config) != 1 or any(find_sweeps(config))


def find_sweeps(config: Any, key: str = "") -> Iterator[tuple[str, Config]]:
    """Yield each grid or distribution with its dotted key."""
    if is_sweep(config):
        yield key, config
    elif isinstance(config, Mapping | list):
        for name, value in config.items() if isinstance(config, Mapping) else enumerate(config):
            yield from find_sweeps(value, f"{key}.{name}" if key else str(name))


def substitute_sweeps(config: Any, values: Mapping[str, float], key: str = "") -> Any:
    """Return `config` with each sweep replaced by a value, one value per sweep `name`."""
    if is_sweep(config):
        return values[str(config.get("name", key))]
    prefix = f"{key}." if key else ""
    if isinstance(config, Mapping):
        return {
            name: substitute_sweeps(item, values, f"{prefix}{name}")
            for name, item in config.items()
        }
    if isinstance(config, list):
        return [
            substitute_sweeps(item, values, f"{prefix}{index}") for index, item in enumerate(config)
        ]
    return config


def expand_first_point(config: Config) -> dict[str, Any]:
    """Return the config of the first member. Its unswept settings are those of every member."""
    size = _get_ensemble_size(config)
    # A distribution needs two draws. `tune` adds a held-out copy, so there size may be 1.
    design = SweepDesign(config, 2 if size == 1 else size)
    return substitute_sweeps(config, next(iter(design)).values)


def format_sweep_values(values: Mapping[str, float]) -> str:
    """Return the values of one point as command-line arguments."""
    return " ".join(f"{name}={value:.6g}" for name, value in values.items())


def _get_ensemble_size(config: Config) -> Any:
    section = config.get("ensemble")
    return section.get("size", 1) if isinstance(section, Mapping) else 1


def _make_axis(name: str, specification: Config, size: int, seed: int) -> SweepAxis:
    (kind,) = specification.keys() - {"name"}
    arguments = specification[kind]
    key = f"{name}.{kind}"
    length = len(arguments) if isinstance(arguments, list) else 0
    if not length or (kind != "grid" and length != len(_KINDS[kind].split(","))):
        raise ArgumentError(name, f"must read {{{kind}: [{_KINDS[kind]}]}}, got {arguments!r}")
    is_logarithmic = kind in ("geomspace", "loguniform")
    for value in arguments:
        check_float(key, value, **({"exclusive_minimum": 0} if is_logarithmic else {}))
    if kind == "grid":
        low, median, high = np.quantile(arguments, [0, 0.5, 1])
        return SweepAxis(list(arguments), False, bool(low > 0 and high > 5 * median))
    if kind in GRIDS:
        count = check_integer(f"{key}: the count", arguments[2], maximum=MAX_SWEEP_POINTS)
        grid = getattr(np, kind)(*arguments[:2], count)
        return SweepAxis([float(f"{value:.15g}") for value in grid], False, is_logarithmic)

    if size == 1:
        raise ArgumentError(name, "is a distribution: set ensemble.size to the number of draws")
    minimum = 0 if kind == "normal" else arguments[0]
    check_float(f"{key}: the second number", arguments[1], minimum=minimum)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if is_logarithmic:
        low, high = np.log(arguments)
        return SweepAxis(np.exp(generator.uniform(low, high, size)).tolist(), True, True)
    return SweepAxis(getattr(generator, kind)(*arguments, size).tolist(), True, False)
