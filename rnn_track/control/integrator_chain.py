"""A chain of integrators with output injection, whose poles all lie at one bandwidth."""

import math

import torch
from torch import Tensor

MIN_INTERVAL = 1e-12  # seconds; keeps a quotient finite at an interval of 0, also in float32


def compute_chain_gains(bandwidth: Tensor, state_count: int) -> list[Tensor]:
    """Return Lᵢ = C(n, i) ωⁱ for i = 1 … n, which give the characteristic polynomial (s + ω)ⁿ."""
    return [math.comb(state_count, i) * bandwidth**i for i in range(1, state_count + 1)]


def compute_chain_increments(
    states: list[Tensor], gains: list[Tensor], innovation: Tensor, interval: Tensor | float = 1.0
) -> list[Tensor]:
    """Return interval · zᵢ₊₁ + Lᵢ · innovation for each state zᵢ, with zₙ₊₁ = 0.

    Args:
        states: z₁ … zₙ, each of shape (..., outputs).
        gains: L₁ … Lₙ, scalars.
        innovation: Shape (..., outputs).
        interval: The length of a discrete step. With the default, the result is the rates.
    """
    increments = [gain * innovation for gain in gains]
    for index, derivative in enumerate(states[1:]):
        increments[index] = increments[index] + interval * derivative
    return increments


def discretize_bandwidth(bandwidth: Tensor, interval: Tensor) -> Tensor:
    """Return (1 − exp(−ωh))/h, the bandwidth whose Euler step of length h has poles exp(−ωh)."""
    interval = interval.clamp(min=MIN_INTERVAL)
    return -torch.expm1(-bandwidth * interval) / interval
