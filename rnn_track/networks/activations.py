"""Activation functions, each scaled so that its slope lies in [0, 1]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.typing import TensorLike
from rnn_track.validation import check_choice, make_buffer


class ActivationFunction(NamedTuple):
    """An elementwise function, its derivative, and whether its range is bounded."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    is_bounded: bool


def apply_sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(4 * x)


def apply_saturation(x: Tensor) -> Tensor:
    return x.clamp(-1, 1)


ACTIVATION_FUNCTIONS = {
    "tanh": ActivationFunction(torch.tanh, lambda x: 1 - torch.tanh(x).square(), True),
    "sigmoid": ActivationFunction(
        apply_sigmoid, lambda x: 4 * apply_sigmoid(x) * (1 - apply_sigmoid(x)), True
    ),
    "saturation": ActivationFunction(apply_saturation, lambda x: (x.abs() < 1).to(x.dtype), True),
    "relu": ActivationFunction(torch.relu, lambda x: (x > 0).to(x.dtype), False),
    "linear": ActivationFunction(lambda x: x, torch.ones_like, False),
}


class Activation(nn.Module):
    """σᵢ(x) = slopeᵢ · f(x) for the function f called `name`, so that σᵢ′ lies in [0, slopeᵢ]."""

    def __init__(self, size: int, name: str = "tanh", slope: TensorLike = 1.0) -> None:
        super().__init__()
        self.name = check_choice("activation", name, ACTIVATION_FUNCTIONS)
        self.slope = make_buffer("slope", slope, (size,), exclusive_minimum=0)

    @property
    def function(self) -> ActivationFunction:
        return ACTIVATION_FUNCTIONS[self.name]

    def forward(self, x: Tensor) -> Tensor:
        return self.slope * self.function.value(x)
