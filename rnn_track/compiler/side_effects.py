"""Detect a function's side effects on Python state, which compiled code would not reproduce."""

import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from rnn_track.compiler.torch_internals import get_tensor_version

_MAX_OBJECTS = 20_000
_MAX_ITEMS_PER_CONTAINER = 200  # changes to the items after this limit are not detected
_MAX_DEPTH = 12
_GENERATOR_TYPES = np.random.Generator, np.random.RandomState, random.Random


def snapshot_python_state(*roots: Any) -> dict[tuple[str, ...], Any]:
    """Return a comparable summary of the global RNG states and each object reachable from `roots`.

    Each key is the path of attribute, item, closure variable and global names from a root.
    """
    return _snapshot_objects(roots, object)


def snapshot_generators(*roots: Any) -> dict[tuple[str, ...], Any]:
    """Return the entries of `snapshot_python_state` that are states of random generators."""
    return _snapshot_objects(roots, _GENERATOR_TYPES)


def find_first_change(
    before: Mapping[tuple[str, ...], Any], after: Mapping[Any, Any]
) -> str | None:
    """Return the name of the first value that differs between two snapshots, or None."""
    return next((path[-1] for path, value in after.items() if before.get(path) != value), None)


def _snapshot_objects(roots: tuple[Any, ...], object_types: Any) -> dict[tuple[str, ...], Any]:
    state: dict[tuple[str, ...], Any] = {
        ("the random module",): random.getstate(),
        ("numpy.random",): pickle.dumps(np.random.get_state()),  # noqa: NPY002
    }
    for path, value in islice(_iterate_reachable_objects(roots), _MAX_OBJECTS):
        if isinstance(value, object_types):
            state[path] = _summarize_value(value)
    return state


def _iterate_reachable_objects(roots: tuple[Any, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each object that is reachable from `roots`, breadth first."""
    queue = deque[tuple[tuple[str, ...], Any]](((str(i),), root) for i, root in enumerate(roots))
    visited_ids = set[int]()
    while queue:
        path, value = queue.popleft()
        yield path, value
        if id(value) not in visited_ids and len(path) < _MAX_DEPTH:
            visited_ids.add(id(value))
            queue.extend(((*path, name), item) for name, item in _iterate_references(value))


def _summarize_value(value: Any) -> Any:
    """Return a comparable value that changes if `value` is mutated."""
    if isinstance(value, Tensor):
        return _IdentityKey(value), get_tensor_version(value)
    if isinstance(value, np.ndarray):
        return value.flat[:_MAX_ITEMS_PER_CONTAINER].tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, list | dict | set | deque):
        return len(value)
    return repr(value) if isinstance(value, int | float | str | np.number | None) else type(value)


class _IdentityKey:
    """Compares by identity, and keeps its object alive so that the id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value


def _iterate_references(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each object that `value` refers to directly."""
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents
        names = value.__code__.co_names
        yield from ((name, value.__globals__[name]) for name in names if name in value.__globals__)
        if value.__defaults__:
            yield "a default argument", (value.__defaults__,)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), ("method", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, dict):
        yield from (
            (str(key), item) for key, item in islice(value.items(), _MAX_ITEMS_PER_CONTAINER)
        )
    elif isinstance(value, list | tuple):
        yield from ((f"item {i}", item) for i, item in enumerate(value[:_MAX_ITEMS_PER_CONTAINER]))
    elif not isinstance(value, types.ModuleType | type | Tensor):
        yield from getattr(value, "__dict__", {}).items()
