"""A random vector field, or one that updates running statistics, is rejected before any step."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import InputError, Solver, ddeint

TORCH_GENERATOR = torch.Generator().manual_seed(0)
NUMPY_GENERATOR = np.random.default_rng(0)


class LayerField(nn.Module):
    """ẋ = −layer(x)."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, t, x, past):
        return -self.layer(x)


RANDOM_FIELDS = {
    "dropout": LayerField(nn.Dropout(0.1)),
    "rrelu": LayerField(nn.Sequential(nn.Threshold(9, -1), nn.RReLU())),
    "randn": lambda t, x, past: -x + 0.01 * torch.randn(1),
    "rand": lambda t, x, past: -x * torch.rand(1, generator=TORCH_GENERATOR),
    "the random module": lambda t, x, past: -x + random.random(),
    "numpy.random": lambda t, x, past: -x + np.random.rand(),  # noqa: NPY002
    "NUMPY_GENERATOR": lambda t, x, past: -x + NUMPY_GENERATOR.normal(),
}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("source", RANDOM_FIELDS)
@pytest.mark.parametrize("engine", ["auto", "native", "torchdiffeq"])
def test_adaptive_method_rejects_random_field(source, engine, caplog):
    with pytest.raises(InputError, match=rf"func draws random numbers \({source}\).*\.eval\(\)"):
        ddeint(RANDOM_FIELDS[source], [0.0], [0, 1], engine=engine, max_steps=100)
    assert not caplog.records


def test_reused_solver_rejects_dropout_only_in_training_mode(engine):
    field = LayerField(nn.Dropout(0.5)).eval()
    solver = Solver(field, engine=engine, max_steps=100)
    assert solver([1.0], [0, 1])[-1].item() == pytest.approx(math.exp(-1))
    field.train()
    with pytest.raises(InputError, match="dropout"):
        solver([1.0], [0, 1])


def test_fixed_step_method_accepts_dropout():
    xs = ddeint(LayerField(nn.Dropout(0.5)), [1.0] * 20, [0, 0.25], method="euler", step_size=0.25)
    assert set(xs[-1].tolist()) == {0.5, 1.0}


def test_adaptive_method_accepts_noise_below_rtol():
    xs = ddeint(lambda t, x, past: -x + 1e-10 * torch.randn(()), 1.0, [0, 1], engine="torchdiffeq")
    assert xs[-1].item() == pytest.approx(math.exp(-1))


@pytest.mark.parametrize("layer_class", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_running_statistics_are_rejected_and_unchanged(layer_class, dtype, engine):
    layer = layer_class(2, track_running_stats=True, dtype=dtype)
    with pytest.raises(InputError, match=r"BatchNorm .* training mode.*\.eval\(\)"):
        ddeint(LayerField(layer), torch.rand(3, 2, 4), [0, 1], engine=engine)
    assert layer.running_mean.tolist() == [0, 0]


def test_batch_norm_without_updates_is_solved():
    """In evaluation mode ẋ = −x. With batch statistics, ẋ = ∓1 for two different rows."""
    history = torch.tensor([[4.0], [0.0]], dtype=torch.float64)
    for layer, expected in [
        (nn.BatchNorm1d(1, eps=1e-12).eval(), [4 / math.e, 0]),
        (nn.BatchNorm1d(1, eps=1e-12, track_running_stats=False), [3, 1]),
    ]:
        xs = ddeint(LayerField(layer), history, [0, 1], engine="torchdiffeq")
        assert xs[-1].flatten().tolist() == pytest.approx(expected)
