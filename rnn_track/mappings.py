"""Nested containers: dotted keys, and traversal of their leaves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def flatten_mapping(
    mapping: Mapping[str, Any], is_leaf: Callable[[Mapping[str, Any]], bool] = lambda _: False
) -> dict[str, Any]:
    """Return the leaves by dotted key: `{"a": {"b": 1}}` gives `{"a.b": 1}`.

    Lists are leaves, and so is a nested mapping for which `is_leaf` is true. An empty mapping has
    no leaves.
    """
    leaves: dict[str, Any] = {}
    for name, value in mapping.items():
        if isinstance(value, Mapping) and not is_leaf(value):
            nested = flatten_mapping(value, is_leaf)
            leaves |= {f"{name}.{key}": leaf for key, leaf in nested.items()}
        else:
            leaves[str(name)] = value
    return leaves


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the items of nested dicts, lists and tuples that are none of these, depth first."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any, leaf_type: type = object) -> Any:
    """Copy nested dicts, lists and tuples, applying `function` to each leaf of `leaf_type`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item, leaf_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item, leaf_type) for item in value]
        return getattr(value, "_make", type(value))(items)  # `_make` builds a named tuple
    return function(value) if isinstance(value, leaf_type) else value
