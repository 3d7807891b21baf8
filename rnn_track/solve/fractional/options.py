"""Validation of the option `fractional_order`, and of the options that it is combined with."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rnn_track.errors import ArgumentError
from rnn_track.solve.fractional.collocation import CollocationTableau
from rnn_track.solve.state import convert_to_tensor, format_part_name

OPTION = "fractional_order"


def check_fractional_order(order: Any) -> Any:
    """Return None, or `order` as plain values, which a snapshot stores and compares."""
    if order is None:
        return None
    if not isinstance(order, Mapping):
        return _check_orders(OPTION, order)
    return {name: _check_orders(format_part_name(OPTION, name), order[name]) for name in order}


def select_collocation(order: Any, method: str, step_size: Any) -> CollocationTableau | None:
    """Return the tableau for a validated `order`, or None if the equation is an ordinary one."""
    parts = order.values() if isinstance(order, dict) else [1.0 if order is None else order]
    min_order = min((float(np.min(part)) for part in parts), default=1.0)
    if min_order == 1:
        return None
    if method not in ("dopri5", "rk4"):
        raise make_combination_error(f"method={method}", "Omit method")
    is_adaptive = method == "dopri5" and step_size is None
    return CollocationTableau.from_order(min_order, is_adaptive)


def make_combination_error(feature: str, advice: str) -> ArgumentError:
    """Return the error for a `feature` that a fractional equation does not support."""
    return ArgumentError(OPTION, f"below 1 cannot be combined with {feature}. {advice}.")


def _check_orders(name: str, values: Any) -> Any:
    tensor = convert_to_tensor(values, name)
    if tensor.requires_grad:
        raise ArgumentError(name, "must not require a gradient, as the solver has none: detach it")
    is_valid = tensor.numel() > 0 and bool(((tensor > 0) & (tensor <= 1)).all())
    if tensor.dtype == torch.bool or not is_valid:
        raise ArgumentError(name, f"must lie in (0, 1], got {reprlib.repr(values)}")
    return tensor.double().tolist()
