"""The attribute `fractional_order` of a system, which makes its left side a Caputo derivative."""

from typing import Any

import torch
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.typing import TensorLike
from rnn_track.validation import check_tensor


def check_fractional_order(name: str, order: TensorLike, shape: tuple[int, ...] = ()) -> Tensor:
    """Return `order` as a tensor of `shape`, with entries in (0, 1]."""
    return check_tensor(name, order, shape, exclusive_minimum=0, maximum=1)


def get_fractional_order(system: object, shape: tuple[int, ...], name: str) -> Tensor:
    """Return the order of each state of the argument `name`. It is 1 for an ordinary system."""
    order = getattr(system, "fractional_order", None)
    return check_fractional_order(f"{name}.fractional_order", 1 if order is None else order, shape)


def is_fractional(system: object) -> bool:
    """Return whether `system` declares an order below 1 for any component."""
    order = getattr(system, "fractional_order", None)
    return order is not None and bool((check_tensor("fractional_order", order) != 1).any())


def check_ordinary_system(system: object, feature: str) -> None:
    """Raise `InputError` if `system` is fractional. `feature` names what cannot use it."""
    if is_fractional(system):
        raise InputError(f"{feature} does not support a system with a fractional_order below 1")


def convert_to_order_option(orders: Tensor) -> Any:
    """Return `orders` as the solver's option: None if all are 1, a number, or nested lists."""
    if (orders == 1).all():
        return None
    return orders.max().item() if len(torch.unique(orders)) == 1 else orders.tolist()
