"""Fixtures for signals whose history is known in closed form."""

import pytest
import torch


@pytest.fixture(scope="session")
def make_exponential_past():
    """Return a function from the current value x to the `past` of a signal proportional to eᵗ."""

    def make_past(x):
        def read_past(lag, index=None):
            lag = torch.as_tensor(lag, dtype=torch.float64)
            lag = lag.reshape((*lag.shape, *[1] * (x.ndim - (index is not None))))
            return (x if index is None else x[index]) * torch.exp(-lag)

        return read_past

    return make_past


@pytest.fixture(scope="session")
def draw_uniform():
    """Return a function from a shape to a reproducible tensor with entries in [0, 1)."""
    return lambda *shape: torch.rand(
        shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
