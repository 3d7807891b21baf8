"""Faults that a simulation injects: measurement noise, neuron failure and a plant change."""

import math

import torch
from torch import Tensor, nn

from rnn_track.networks.features import MAX_FEATURES
from rnn_track.solve.noise import sample_normal
from rnn_track.typing import TensorLike
from rnn_track.validation import (
    check_argument_types,
    check_float,
    check_integer,
    check_seed,
    check_shape,
    make_buffer,
    make_index_buffer,
)

SEED_OFFSET = 2**40  # makes the noise independent of an Itô equation's with the same seed


class Noise(nn.Module):
    """Gaussian measurement noise, as a seeded function of time.

    Independent samples are interpolated by a smooth rotation, so the variance is constant and the
    solver meets no discontinuity in the derivative.

    Args:
        shape: The shape of the plant's state.
        std: The standard deviation, a number or one for each component.
        interval: The time between independent samples.
        seed: The seed of the samples.
    """

    @check_argument_types
    def __init__(
        self, shape: tuple[int, ...], std: TensorLike, interval: float = 0.01, seed: int = 0
    ) -> None:
        super().__init__()
        self.shape = check_shape("shape", shape)
        self.std = make_buffer("std", std, self.shape, minimum=0)
        self.interval = make_buffer("interval", interval, exclusive_minimum=0)
        self.seed = make_index_buffer(check_integer("seed", seed, minimum=0, maximum=2**62))

    def forward(self, t: Tensor) -> Tensor:
        """Return the noise at the times `t`, shape (*t.shape, *shape)."""
        knot_coordinate = t / self.interval
        knot = knot_coordinate.floor()
        fraction = (knot_coordinate - knot).reshape((*t.shape, *[1] * len(self.shape)))
        angle = math.pi / 2 * fraction**3 * (10 + fraction * (6 * fraction - 15))
        seed = self.seed + SEED_OFFSET
        left_sample = sample_normal(seed, knot.long(), self.shape)
        right_sample = sample_normal(seed, knot.long() + 1, self.shape)
        return self.std * (angle.cos() * left_sample + angle.sin() * right_sample)


class Failure(nn.Module):
    """Sets a random subset of the network's features to 0 from a given time.

    Args:
        neurons: The network's feature count.
        at: The time of the failure.
        fraction: The fraction of the features that fail, in (0, 1]. At least one does.
        seed: The seed of the subset.
    """

    def __init__(self, neurons: int, at: float, fraction: float = 0.3, seed: int = 0) -> None:
        super().__init__()
        self.at = make_buffer("at", at, minimum=0)
        neurons = check_integer("neurons", neurons, maximum=MAX_FEATURES)
        fraction = check_float("fraction", fraction, exclusive_minimum=0, maximum=1)
        failed_count = max(1, round(fraction * neurons))
        generator = torch.Generator().manual_seed(check_seed(seed))
        is_active = torch.randperm(neurons, generator=generator) >= failed_count
        self.active_mask = nn.Buffer(is_active.double(), persistent=False)

    def forward(self, t: Tensor, values: Tensor) -> Tensor:
        """Return `values`, shape (..., neurons), with the failed entries at 0 if t ≥ `at`."""
        return values * torch.where(t >= self.at, self.active_mask, 1.0)


class Change(nn.Module):
    """Replaces the loop's plant at a given time, without notice to the controller.

    Args:
        plant: The plant from then on. It has the same state, inputs and `input_limit`.
        at: The time of the change.
    """

    @check_argument_types
    def __init__(self, plant: nn.Module, at: float) -> None:
        super().__init__()
        self.plant = plant
        self.at = make_buffer("at", at, minimum=0)
