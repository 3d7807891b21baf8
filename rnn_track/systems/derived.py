"""Attributes that follow a module's parameters and buffers, which may change after construction."""

from collections.abc import Callable
from typing import Any, cast


class _DerivedAttribute:
    def __init__(self, compute_value: Callable[[Any], Any]) -> None:
        self._compute_value = compute_value
        self.__doc__ = compute_value.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._compute_value(instance)


def derived_attribute[Value](compute_value: Callable[[Any], Value]) -> Value:
    """Like `property`, for an attribute that the base class lets any subclass assign."""
    return cast(Value, _DerivedAttribute(compute_value))
