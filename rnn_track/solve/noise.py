"""A counter-based random number generator.

A field may be evaluated twice at one time, on either engine, and again for its gradient. Noise
that is a pure function of a seed and a counter is the same in every evaluation, and it compiles.
"""

import math

import torch
from torch import Tensor

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's increment, as a signed integer


def sample_normal(seed: Tensor | int, counter: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Return independent standard normal samples by the Box–Muller transform.

    Args:
        seed: An integer.
        counter: An integer tensor. Equal entries give equal samples.
        shape: The shape of the sample for each entry of `counter`.

    Returns:
        A float64 tensor of shape (*counter.shape, *shape).
    """
    streams = torch.arange(math.prod(shape), device=counter.device).reshape(shape)
    seed_key = _mix_bits(torch.as_tensor(seed) * _GOLDEN_GAMMA + 1)
    stream_keys = _mix_bits(seed_key + streams * _GOLDEN_GAMMA)
    counter = counter.reshape((*counter.shape, *[1] * len(shape)))
    bits = _mix_bits(_mix_bits(counter * _GOLDEN_GAMMA) + stream_keys)
    uniform_radius = (_shift_right_unsigned(bits, 32).double() + 0.5) / 2**32
    uniform_angle = (bits & (2**32 - 1)).double() / 2**32
    return torch.sqrt(-2 * torch.log(uniform_radius)) * torch.cos(2 * math.pi * uniform_angle)


def _mix_bits(z: Tensor) -> Tensor:
    """Apply the SplitMix64 finalizer to signed integers, which wrap on overflow."""
    z = (z ^ _shift_right_unsigned(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shift_right_unsigned(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shift_right_unsigned(z, 31)


def _shift_right_unsigned(z: Tensor, bit_count: int) -> Tensor:
    return (z >> bit_count) & (2 ** (64 - bit_count) - 1)
