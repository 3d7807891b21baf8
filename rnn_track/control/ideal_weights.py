"""The ideal weights W* of a plant in a network's features. Only diagnostics read them."""

from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.actuator import Actuator
from rnn_track.control.reference import StatelessChains
from rnn_track.networks import Model
from rnn_track.systems.past import PastView
from rnn_track.systems.plant import evaluate_dynamics

MAX_FITTED_FEATURES = 64  # larger sets are approximators, whose individual weights are arbitrary
RESIDUAL_TOLERANCE = 1e-11


@torch.no_grad()
def fit_ideal_weights(
    plant: nn.Module, network: Model, actuator: Actuator, shape: tuple[int, ...]
) -> Tensor | None:
    """Return the unique W* with plant = f₀ + W*φ + G u, or None if there is none.

    W* is fitted by least squares at random times, states, histories and inputs of many magnitudes,
    and accepted only if the residual is rounding error. `shape` is that of the plant's state.
    """
    if network.count > MAX_FITTED_FEATURES:
        return None
    generator = torch.Generator().manual_seed(0)
    features = []
    targets = []
    for magnitude in torch.logspace(-1, 1.5, 2 * network.count + 8).tolist():
        amplitude = magnitude * network.scale
        t, x, past = _draw_random_trajectory(network.centre, amplitude, shape, generator)
        u = torch.randn(actuator.inputs, generator=generator, dtype=x.dtype)
        rate = network.select_outputs(evaluate_dynamics(plant, t, x, past, u))
        unforced_rate = rate - actuator.compute_effect(x, u)
        targets.append(unforced_rate - network.compute_known_dynamics(t, x, past))
        features.append(network.compute_features(t, x, past))
    regressors = torch.stack(features, -2)
    regressands = torch.stack(targets, -2)
    if not (regressors.isfinite().all() and regressands.isfinite().all()):
        return None
    row_scales = 1 + regressors.norm(dim=-1, keepdim=True)  # or large states would dominate
    regressors = regressors / row_scales
    regressands = regressands / row_scales
    fit = torch.linalg.lstsq(regressors, regressands, rcond=1e-6, driver="gelsd")
    residual = (regressors @ fit.solution - regressands).abs().max()
    is_unique = (fit.rank == network.count).all()
    if not is_unique or residual > RESIDUAL_TOLERANCE * (1 + regressands.abs().max()):
        return None
    return fit.solution.mT.contiguous()


def _draw_random_trajectory(
    centre: Tensor, amplitude: Tensor, shape: tuple[int, ...], generator: torch.Generator
) -> tuple[Tensor, Tensor, PastView]:
    """Return (t, x, past), with a history so oscillatory that different delays are uncorrelated."""
    t, frequency, phase = (
        1000 * torch.rand(sample_shape, generator=generator, dtype=torch.float64)
        for sample_shape in ((), shape, shape)
    )

    def read_past(lag: Any, index: Tensor | None) -> Tensor:
        lag = torch.as_tensor(lag, dtype=torch.float64)
        rows = slice(None) if index is None else index
        state_axis_count = len(shape) - (index is not None)
        lag = lag.reshape((*lag.shape, *[1] * state_axis_count))
        wave = torch.sin(phase[rows] - frequency[rows] * lag)
        return centre.expand(shape)[rows] + amplitude.expand(shape)[rows] * wave

    return t, read_past(0.0, None), PastView(read_past, "", StatelessChains({}))
