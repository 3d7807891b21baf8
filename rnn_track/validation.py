"""Argument validators. Each returns the checked value or raises `ArgumentError` with its name."""

import functools
import inspect
import math
import os
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.typing import TensorLike, get_signature

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

MAX_MAGNITUDE = 1e50  # a product of a few settings, or of their inverses, stays finite
MAX_COMPONENTS = 10_000  # of one node's state or signal
MAX_ENTRIES = 50_000_000  # of a tensor whose size follows from settings

# pydantic's error types that mean "wrong type", and the description of the expected one.
_EXPECTED_TYPES = {
    "bool_type": "true or false",
    "callable_type": "a function",
    "dict_type": "a mapping",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": "a list",
    "mapping_type": "a mapping",
    "model_type": "a mapping",
    "path_type": "a path",
    "sequence_str": "a list",
    "string_type": "a string",
    "tuple_type": "a list",
}
_EXPECTED_CLASSES = {
    "Mapping": "a mapping",
    "Path": "a path",
    "PathLike": "a path",
    "Sequence": "a list",
    "ndarray": "an array",
}


def check_tensor(
    name: str,
    value: TensorLike,
    shape: tuple[int, ...] | None = None,
    *,
    exclusive_minimum: float | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
) -> Tensor:
    """Return `value` as a new finite float64 tensor.

    Args:
        name: The argument's name in error messages.
        value: A number, nested lists, an array or a tensor.
        shape: The result's shape. `value` may omit leading axes. None accepts any shape.
        exclusive_minimum: Every entry must be greater than this.
        minimum: Every entry must be at least this.
        maximum: Every entry must be at most this.
    """

    def make_error(rule: str) -> ArgumentError:
        return ArgumentError(name, f"must {rule}, got {reprlib.repr(value)}")

    type_rule = "be a number" if shape == () else "be a number or a regular list of numbers"
    try:
        source = float(value) if type(value) is int else value  # NumPy integers have 64 bits
        tensor = source if isinstance(source, Tensor) else torch.as_tensor(np.array(source))
    except TypeError, ValueError, RuntimeError, OverflowError:
        raise make_error(type_rule) from None
    is_real = tensor.dtype != torch.bool and not tensor.is_complex()
    if not is_real or tensor.numel() == 0 or (shape == () and tensor.ndim):
        raise make_error(type_rule)
    tensor = tensor.detach().to(torch.float64)
    low, high = map(float, tensor.aminmax())
    if not math.isfinite(low) or not math.isfinite(high):
        raise make_error("be finite")
    if max(-low, high) > MAX_MAGNITUDE:
        raise make_error(f"lie within ±{MAX_MAGNITUDE:g}")
    if 0 in (exclusive_minimum, minimum) and shape == () and 0 < low < 1 / MAX_MAGNITUDE:
        raise make_error(f"not lie between 0 and {1 / MAX_MAGNITUDE:g}")
    if exclusive_minimum is not None and low <= exclusive_minimum:
        raise make_error(f"be above {exclusive_minimum:g}")
    if minimum is not None and low < minimum:
        raise make_error(f"be at least {minimum:g}")
    if maximum is not None and high > maximum:
        raise make_error(f"be at most {maximum:g}")
    if shape is None:
        return tensor.clone()
    # Only leading axes broadcast: a list of the wrong length is an error.
    if tensor.ndim > len(shape) or tensor.shape != shape[len(shape) - tensor.ndim :]:
        raise ArgumentError(name, f"must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    return tensor.expand(shape).clone()


def make_buffer(
    name: str, value: TensorLike, shape: tuple[int, ...] | None = (), **bounds: float
) -> Tensor:
    """Return a setting as a checked buffer, so that a new value needs no recompilation.

    The buffer is not persistent, since a `state_dict` holds only learned values. An
    `nn.Parameter` is returned unchanged. The arguments are those of `check_tensor`.
    """
    tensor = check_tensor(name, value, shape, **bounds)
    return value if isinstance(value, nn.Parameter) else nn.Buffer(tensor, persistent=False)


def make_index_buffer(values: TensorLike) -> Tensor:
    """Return `values` as a non-persistent integer buffer."""
    return nn.Buffer(torch.as_tensor(values, dtype=torch.long), persistent=False)


def check_float(name: str, value: TensorLike, **bounds: float) -> float:
    """Return `value` as a finite float within the `bounds` of `check_tensor`."""
    return check_tensor(name, value, (), **bounds).item()


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int from `minimum` to `maximum`. A bool is not an integer."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentError(name, f"must be an integer, got {reprlib.repr(value)}")
    if value < minimum or (maximum is not None and value > maximum):
        bound = f"at least {minimum}" if value < minimum else f"at most {maximum:,}"
        raise ArgumentError(name, f"must be {bound}, got {reprlib.repr(int(value))}")
    return int(value)


def check_seed(seed: Any) -> int:
    """Return the argument `seed` as an int that every generator accepts."""
    return check_integer("seed", seed, minimum=0, maximum=2**63 - 1)


def check_component_count(size: Any) -> int:
    """Return the argument `size` as an int from 1 to `MAX_COMPONENTS`."""
    return check_integer("size", size, maximum=MAX_COMPONENTS)


def check_shape(name: str, shape: Iterable[int]) -> tuple[int, ...]:
    """Return the shape of a tensor to allocate, if it has at most `MAX_ENTRIES` entries."""
    shape = tuple(check_integer(name, length) for length in shape)
    if math.prod(shape) > MAX_ENTRIES:
        size = " × ".join(f"{length:,}" for length in shape)
        raise ArgumentError(name, f"would need {size} numbers, and the limit is {MAX_ENTRIES:,}")
    return shape


def check_interval(name: str, pair: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return `pair` = (low, high) as two buffers of `shape`, with low < high in every entry."""
    pair = pair.tolist() if isinstance(pair, Tensor | np.ndarray) else pair
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ArgumentError(name, f"must be a pair (low, high), got {reprlib.repr(pair)}")
    low, high = (make_buffer(name, bound, shape) for bound in pair)
    if (low >= high).any():
        raise ArgumentError(name, f"must have low below high, got {reprlib.repr(pair)}")
    return low, high


def check_square_matrix(name: str, value: TensorLike, **bounds: float) -> Tensor:
    """Return `value` as a buffer of shape (n, n), as `make_buffer` does."""
    matrix = make_buffer(name, value, None, **bounds)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ArgumentError(name, f"must be a square matrix, got shape {tuple(matrix.shape)}")
    return matrix


def check_choice(name: str, value: Any, options: Iterable[str]) -> str:
    """Return `value` if it is one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(name, f"must be one of {', '.join(options)}, got {reprlib.repr(value)}")
    return value


def check_path(name: str, value: Any) -> Path:
    """Return `value` as a path with `~` expanded. Hydra parses out=2 as an int, so ints pass."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ArgumentError(name, f"must be a path, got {reprlib.repr(value)}")
    return Path(str(value)).expanduser()


def check_type(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` unchanged if it matches `annotation` in pydantic's strict mode.

    NumPy and torch scalars count as numbers, and arrays, tuples and `nn.ModuleList` as lists.
    """
    if annotation is Any or type(value) is annotation:
        return value
    from pydantic import ValidationError  # here, so that `import rnn_track.solve` stays fast

    adapter = _get_type_adapter(annotation)
    for convert in (lambda unchanged: unchanged, _convert_to_builtin):
        try:
            adapter.validate_python((convert(value),))
        except ValidationError as error:
            details = error.errors()
        else:
            return value
    raise ArgumentError(name, f"must be {describe_types(details)}, got {reprlib.repr(value)}")


def check_argument_types[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` so that `check_type` is applied to each annotated argument."""
    signature = get_signature(function)

    @functools.wraps(function)
    def call_with_type_checks(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
                check_type(name, value, _get_type_hints(function).get(name, Any))
        return function(*args, **kwargs)

    return call_with_type_checks


def check_field_types(record: Any) -> None:
    """Apply `check_type` to each field of a dataclass instance."""
    for name, annotation in _get_type_hints(type(record)).items():
        check_type(name, getattr(record, name), annotation)


def describe_types(details: Iterable[ErrorDetails]) -> str:
    """Return what pydantic's errors for one value expected, such as `a number or a list`."""
    descriptions = []
    for detail in details:
        class_name = detail.get("ctx", {}).get("class") or detail.get("ctx", {}).get("class_name")
        description = _EXPECTED_TYPES.get(detail["type"]) or _EXPECTED_CLASSES.get(class_name or "")
        if description is None:
            description = f"of type {class_name}" if class_name else f"valid ({detail['msg']})"
        if any(isinstance(part, int) for part in detail["loc"][1:]):
            description = f"a list in which each entry is {description}"
        descriptions.append(description)
    return " or ".join(dict.fromkeys(descriptions))


_get_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


@functools.cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    from pydantic import ConfigDict, TypeAdapter

    # Inside a tuple, because pydantic accepts no config for a dataclass at the top level.
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    return TypeAdapter(tuple[annotation], config=config)


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | nn.ModuleList):
        return [_convert_to_builtin(item) for item in value]
    return value
