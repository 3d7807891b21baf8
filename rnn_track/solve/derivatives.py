"""Derivatives of functions of one scalar, in forms that the compiler can trace or emit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def compute_derivative(
    function: Callable[[Tensor], list[Tensor]], like: Tensor, create_graph: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Return function(0) and its derivative, by two reverse passes. Forward mode is global."""
    with torch.inference_mode(False), torch.enable_grad():
        epsilon = torch.zeros_like(like).requires_grad_()
        values = function(epsilon)
        cotangents = [torch.zeros_like(value).requires_grad_() for value in values]
        pairs = zip(values, cotangents, strict=True)
        product: Any = sum((value * cotangent).sum() for value, cotangent in pairs)
        (pullback,) = torch.autograd.grad(product, epsilon, create_graph=True, allow_unused=True)
        if pullback is None or not pullback.requires_grad:
            tangents: Sequence[Tensor] = [torch.zeros_like(value) for value in values]
        else:
            tangents = torch.autograd.grad(
                pullback, cotangents, create_graph=create_graph, materialize_grads=True
            )
    return values, list(tangents)


def differentiate_polynomial(coefficients: Sequence[Any]) -> list[Any]:
    """Return the coefficients of the derivative, in ascending powers."""
    return [power * coefficient for power, coefficient in enumerate(coefficients) if power]
