"""Each delay on a signal whose past is known in closed form."""

import math

import pytest
import torch

from rnn_track import ddeint
from rnn_track.errors import InputError
from rnn_track.networks import Hopfield
from rnn_track.systems import OpenLoop
from rnn_track.systems.delays import (
    Constant,
    Gamma,
    Mixture,
    PerConnection,
    Proportional,
    StateDependent,
    Sum,
    Varying,
    Window,
)

T = torch.tensor(2.0, dtype=torch.float64)
LAGS = torch.tensor([[0.1, 0.2], [0.3, 0.4]], dtype=torch.float64)


SHAPES = pytest.mark.parametrize("shape", [(2,), (3, 2), (4, 3, 2)], ids=["one", "graph", "batch"])


@SHAPES
@pytest.mark.parametrize(
    ("delay", "factor"),
    [
        (Constant(0.7), math.exp(-0.7)),
        (Varying(1.0, 0.5, 3.0), math.exp(-1 - 0.5 * math.sin(6))),
        (Proportional(0.25), math.exp(-1.5)),
        (Sum([0.2, Proportional(0.5)]), math.exp(-1.2)),
        (Window(0.5, 2.0), (math.exp(-0.5) - math.exp(-2)) / 1.5),
        (Mixture([1.0, Window(0, 1)], [3, 1]), 0.75 * math.exp(-1) + 0.25 * (1 - math.exp(-1))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_delay_scales_an_exponential_by_its_laplace_transform(
    delay, factor, shape, draw_uniform, make_exponential_past
):
    x = draw_uniform(*shape)
    torch.testing.assert_close(delay(T, x, make_exponential_past(x)), factor * x)


@SHAPES
def test_sum_and_mixture_support_per_connection_delays(shape, draw_uniform, make_exponential_past):
    x = draw_uniform(*shape)
    weight = draw_uniform(2, 2)
    actual = Sum([PerConnection(LAGS), 1.0]).apply_weights(weight, T, x, make_exponential_past(x))
    torch.testing.assert_close(actual, x @ (weight * torch.exp(-LAGS - 1)).T)
    actual = Mixture([PerConnection(LAGS), 1.0]).apply_weights(
        weight, T, x, make_exponential_past(x)
    )
    torch.testing.assert_close(actual, x @ (weight * (torch.exp(-LAGS) + math.exp(-1)) / 2).T)


@SHAPES
def test_state_dependent_delay_is_evaluated_per_node(shape, draw_uniform, make_exponential_past):
    x = draw_uniform(*shape)
    squared_norm = x.square().sum(-1, keepdim=True)
    expected = x * torch.exp(-0.5 - squared_norm / (4 + squared_norm))
    torch.testing.assert_close(
        StateDependent(0.5, 1.5, 2.0)(T, x, make_exponential_past(x)), expected
    )


def test_window_applies_function_before_averaging(draw_uniform, make_exponential_past):
    x = draw_uniform(2)
    actual = Window(0, 1)(T, x, make_exponential_past(x), torch.square)
    torch.testing.assert_close(actual, x**2 * (1 - math.exp(-2)) / 2)


def test_rate_attribute_is_upper_bound_of_delay_derivative():
    assert Sum([Varying(1, 0.5, 0.4), Proportional(0.9)]).rate == pytest.approx(0.3)
    assert Mixture([Varying(1, 0.5, 0.4), Gamma()]).rate == pytest.approx(0.2)
    assert StateDependent().rate == math.inf


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_gamma_kernel_matches_linear_chain(engine, make_exponential_past):
    plant = Hopfield(0.5, delayed_weight=[[-1.0]], delay=Gamma(0.5, 2), activation="linear")
    field = OpenLoop(plant, history=1.0)
    t = torch.linspace(0, 3, 4, dtype=torch.float64)
    actual = ddeint(field, field.history(), t, rtol=1e-10, atol=1e-10, engine=engine)["plant"]
    chain = t.new_tensor([[-0.5, 0, -1], [4, -4, 0], [0, 4, -4]])
    torch.testing.assert_close(
        actual[:, 0], torch.matrix_exp(t[:, None, None] * chain)[:, 0].sum(-1)
    )
    with pytest.raises(InputError, match="OpenLoop"):
        plant(T, actual[0], make_exponential_past(actual[0]))
