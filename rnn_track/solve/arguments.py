"""Validators for the kinds of argument that the solver and its events share."""

import math
import reprlib
from typing import Any

import numpy as np
import torch
from torch import nn

from rnn_track.compiler.torch_internals import is_function_transform_active
from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve.state import Vector, convert_to_tensor
from rnn_track.typing import get_signature
from rnn_track.validation import check_float


def check_callable(name: str, function: Any, *parameter_names: str) -> None:
    """Raise `ArgumentError` unless `function` accepts one positional argument per name."""
    rule = f"must be callable as ({', '.join(parameter_names)})"
    if not callable(function):
        raise ArgumentError(name, f"{rule}, got {reprlib.repr(function)}")
    if isinstance(function, type):
        raise ArgumentError(name, f"{rule}, got a class: pass an instance")
    target = function.forward if isinstance(function, nn.Module) else function
    try:
        signature = get_signature(target, follow_wrapped=False)
    except ValueError:  # a built-in function may have no signature
        return
    try:
        signature.bind(*parameter_names)
    except TypeError:
        actual = ", ".join(signature.parameters)
        raise ArgumentError(name, f"{rule}, but it takes ({actual})") from None


def convert_times(name: str, values: Any) -> Vector:
    """Return `values` as a finite float64 array of any shape."""
    if is_function_transform_active():
        raise InputError(
            "The solver cannot run under forward-mode AD or a torch.func transform. "
            "Use backward or torch.autograd, and `ensemble` instead of vmap."
        )
    tensor = convert_to_tensor(values, name)
    if tensor.dtype == torch.bool:
        raise ArgumentError(name, f"must be times, got {reprlib.repr(values)}")
    if tensor.requires_grad:
        raise ArgumentError(name, "must not require a gradient, as the solver has none: detach it")
    array = tensor.double().cpu().numpy()
    if not np.isfinite(array).all():
        raise ArgumentError(name, f"must be finite, got {array[~np.isfinite(array)][0]}")
    return array


def check_float_option(name: str, value: Any, **bounds: float) -> float:
    """Apply `check_float`, but accept any one-element tensor and any positive magnitude.

    Tolerances and limits such as atol=1e-300 or max_delay=1e300 are meaningful.
    """
    if type(value) is not float:
        tensor = convert_to_tensor(value, name)
        value = tensor.item() if tensor.numel() == 1 else value
    if type(value) in (int, float) and 0 < value < math.inf:
        return float(value)
    return check_float(name, value, **bounds)


def is_float32(values: Any) -> bool:
    """Return whether `values` is a float32 tensor or array."""
    return str(getattr(values, "dtype", "")).endswith("float32")
