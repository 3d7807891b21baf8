"""Run a user's torch code in float64, whatever the dtype of its parameters.

Torch's default dtype is process-wide, so it is left unchanged. A `TorchFunctionMode` applies only
to the thread that enters it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnn_track.compiler.torch_internals import disable_function_modes
from rnn_track.errors import ArgumentError
from rnn_track.mappings import iterate_leaves, map_leaves

_PROMOTED_DTYPES = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}


def _find_functions(owner: Any, names: str) -> set[Callable[..., Any]]:
    return {getattr(owner, name) for name in names.split()}


_FLOAT_FACTORIES = _find_functions(torch, "zeros ones empty empty_strided eye rand randn normal")
# These infer the dtype from their arguments, or have no other reason to return float32.
_OTHER_FACTORIES = (
    _find_functions(torch, "tensor as_tensor asarray scalar_tensor full sparse_coo_tensor")
    | _find_functions(torch, "sparse_csr_tensor arange range linspace logspace bartlett_window")
    | _find_functions(torch, "blackman_window hamming_window hann_window kaiser_window")
    | _find_functions(torch.fft, "fftfreq rfftfreq")
)
_COMPARISONS = "eq ne lt le gt ge not_equal less less_equal greater greater_equal"
# These round a Python float to the default dtype, which a Boolean or integer result would conceal.
# `where` is here because its only tensor may be the condition, which must remain Boolean.
_SCALAR_ROUNDING_FUNCTIONS = (
    _find_functions(torch, f"{_COMPARISONS} where searchsorted bucketize isin")
    | _find_functions(Tensor, f"{_COMPARISONS} where")
    | _find_functions(Tensor, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__")
)
_PLAIN_TYPES = {int, float, bool, slice, type(None), type(...)}
_EXPLICIT_CASTS = _find_functions(Tensor, "float half bfloat16 cfloat type")


class DefaultFloat64(TorchFunctionMode):
    """Gives each call the result that it would have with float64 as torch's default dtype.

    This covers factories, such as `torch.tensor(0.1)`, and float results of integer or Boolean
    operands, such as `0.1 * mask`. A call whose result shows that it used the default dtype is
    repeated in float64, so no list of all such operations is needed.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_with_default_float64(func, args, kwargs or {})


class Float64Promotion(TorchFunctionMode):
    """`DefaultFloat64` that also promotes float32 operands, since `omega * t` would round t."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_in_place = _is_in_place(getattr(func, "__name__", ""))
        if not kwargs and not is_in_place and _is_float64_call(func, args):
            return func(*args)
        if args and is_in_place:
            _check_write_target(args[0])
            args = (args[0], *map(_promote_value, args[1:]))  # a write must reach its target
        else:
            args = (*map(_promote_value, args),)
        keywords = {}
        if kwargs:
            keywords = {k: v if k == "out" else _promote_value(v) for k, v in kwargs.items()}
        return _call_with_default_float64(func, args, keywords)


def _is_float64_call(func: Callable[..., Any], args: Any) -> bool:
    """Return whether all operands are float64 tensors or plain numbers, the most common case."""
    has_tensor = False
    with disable_function_modes():
        for value in args:
            if type(value) not in _PLAIN_TYPES:
                if not isinstance(value, Tensor) or value.dtype is not torch.float64:
                    return False
                has_tensor = True
    return has_tensor and func not in _FLOAT_FACTORIES and func not in _OTHER_FACTORIES


@lru_cache(maxsize=1024)
def _is_in_place(function_name: str) -> bool:
    has_suffix = function_name.endswith("_") and not function_name.endswith("__")
    return has_suffix or function_name in ("__setitem__", "__set__")


def _check_write_target(target: Any) -> None:
    with disable_function_modes():
        base = getattr(target, "_base", None)
    if hasattr(base, "is_promoted_copy"):
        raise ArgumentError(
            "func",
            "writes through a view of a float32 tensor. It runs in float64, so the "
            "write would be lost: convert that tensor or its module with .double()",
        )


def _get_dtype(tensor: Tensor) -> torch.dtype:
    with disable_function_modes():  # an enclosing mode would triple its work
        return tensor.dtype


def _promote_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        if (dtype := _PROMOTED_DTYPES.get(_get_dtype(value))) is not None:
            value = value.to(dtype)
            value.is_promoted_copy = True
    elif isinstance(value, torch.dtype):
        value = _PROMOTED_DTYPES.get(value, value)
    elif type(value) in (list, tuple):
        value = type(value)(map(_promote_value, value))
    return value


def _call_with_default_float64(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _FLOAT_FACTORIES or func in _OTHER_FACTORIES:
        return _call_factory(func, args, kwargs)
    if func in _SCALAR_ROUNDING_FUNCTIONS and not _has_float_operand(args, kwargs):
        args, kwargs = map_leaves(_make_scalar_tensor, (args, kwargs), float)
    result = func(*args, **kwargs)
    if (
        _find_promoted_dtype(result) is None
        or func in _EXPLICIT_CASTS
        or _has_float_operand(args, kwargs)
    ):
        return result
    args, kwargs = map_leaves(Tensor.double, (args, kwargs), Tensor)
    return func(*args, **kwargs)


def _call_factory(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    has_tensor = any(isinstance(value, Tensor) for value in values)
    if (
        kwargs.get("dtype") is not None
        or kwargs.get("out") is not None
        or (func is torch.normal and has_tensor)
    ):
        return func(*args, **kwargs)
    # No trial call for these: it would advance a random generator, or overflow float32.
    value_types = {*map(type, values)}
    if func in _FLOAT_FACTORIES or (float in value_types and complex not in value_types):
        return func(*args, **kwargs | {"dtype": torch.float64})
    result = func(*args, **kwargs)
    dtype = _find_promoted_dtype(result)
    if dtype is None or any(map(_find_promoted_dtype, filter(torch.is_tensor, values))):
        return result
    return func(*args, **kwargs | {"dtype": dtype})


def _find_promoted_dtype(result: Any) -> torch.dtype | None:
    """Return the dtype that replaces that of `result`, or None if it is not of low precision."""
    if type(result) is tuple and result:
        result = result[0]
    return _PROMOTED_DTYPES.get(_get_dtype(result)) if isinstance(result, Tensor) else None


def _has_float_operand(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a float or complex tensor, or an explicit dtype, sets the precision."""
    for value in iterate_leaves((args, kwargs)):
        dtype = _get_dtype(value) if isinstance(value, Tensor) else value
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
            return True
    return False


def _make_scalar_tensor(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64)
