"""Trace `x[i]` for a 0-dim tensor `i`, which torch would convert to a Python int.

In torch the result is a view. Here it is a copy, so a function that could observe the difference
is rejected.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnn_track.compiler.torch_internals import get_private_attribute, get_tensor_version
from rnn_track.errors import UnsupportedError
from rnn_track.mappings import iterate_leaves


class _ViewCopy(NamedTuple):
    """A copy that replaces a view of `source`, and the version of `source` when it was made."""

    tensor: Tensor
    source: Tensor
    source_version: int


class TensorSubscriptMode(TorchFunctionMode):
    """Rewrites subscripts with a 0-dim tensor as advanced indexing, and detects aliased writes."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, _ViewCopy] = {}
        self._modified_copy: Tensor | None = None  # `x[i] += v` modifies a copy, then stores it

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = iterate_leaves((args, kwargs) if self._copies else ())
        base_ids = [id(_get_base_tensor(leaf)) for leaf in leaves if isinstance(leaf, Tensor)]
        copies = [self._copies[base_id] for base_id in base_ids if base_id in self._copies]
        is_write_back = func is Tensor.__setitem__ and args[2] is self._modified_copy
        is_stale = any(get_tensor_version(copy.source) != copy.source_version for copy in copies)
        if is_stale or (self._modified_copy is not None and not is_write_back):
            raise UnsupportedError(
                "it modifies a view at a computed index, or the base of such a view; "
                "x[i] = value and x[i].clone() would compile"
            )
        versions_before = [get_tensor_version(copy.tensor) for copy in copies]
        result = self._dispatch_call(func, args, kwargs or {})
        was_modified = versions_before != [get_tensor_version(copy.tensor) for copy in copies]
        self._modified_copy = args[0] if was_modified else None
        return result

    def _dispatch_call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func is not Tensor.__getitem__ and func is not Tensor.__setitem__:
            return func(*args, **kwargs)
        source, subscript, *value = args
        items = list(subscript) if isinstance(subscript, tuple) else [subscript]
        is_view = all(_is_scalar_index(item) or _is_basic_index(item) for item in items)
        if not any(map(_is_scalar_index, items)) or (value and not is_view):
            return func(*args)
        if value:
            return _write_subscript(source, items, *value)
        result = _read_subscript(source, items)
        if is_view:
            self._copies[id(_get_base_tensor(result))] = _ViewCopy(
                result, source, get_tensor_version(source)
            )
        return result


def _read_subscript(source: Tensor, items: list[Any]) -> Tensor:
    if all(map(_is_scalar_index, items)):
        return torch.ops.aten.index(source, items)
    axis = 0
    for item_index, item in enumerate(items):
        if _is_scalar_index(item):
            source = torch.ops.aten.index(source, [*[None] * axis, item.reshape(1)])
            items[item_index] = 0
        axis += _count_ellipsis_axes(source, items) if item is ... else _count_indexed_axes(item)
    return source[tuple(items)]


def _write_subscript(source: Tensor, items: list[Any], value: Any) -> None:
    view = source[tuple(slice(None) if _is_scalar_index(item) else item for item in items)]
    axis = 0
    scalar_indices = {}
    for item in items:
        if _is_scalar_index(item):
            scalar_indices[axis] = item.reshape(1)
        if item is ...:
            axis += _count_ellipsis_axes(source, items)
        elif type(item) is not int:  # an int has removed its axis from `view`
            axis += 1
    moved = view.movedim(list(scalar_indices), list(range(len(scalar_indices))))
    moved.index_put_(tuple(scalar_indices.values()), torch.as_tensor(value, dtype=source.dtype))


def _is_scalar_index(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 0 and item.dtype != torch.bool


def _is_basic_index(item: Any) -> bool:
    return item is None or item is ... or type(item) in (int, slice)


def _count_indexed_axes(item: Any) -> int:
    """Return the number of source axes that one subscript item consumes."""
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _count_ellipsis_axes(source: Tensor, items: list[Any]) -> int:
    return source.ndim - sum(map(_count_indexed_axes, items))


def _get_base_tensor(tensor: Tensor) -> Tensor:
    base = get_private_attribute(tensor, "_base")
    return tensor if base is None else base
