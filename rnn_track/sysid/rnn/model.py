"""The default model, a committee of continuous-time recurrent networks, and its fit functions."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.sysid.checks import check_fit_arguments
from rnn_track.sysid.model import Model
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.preprocessing import mask_spikes
from rnn_track.sysid.records import Log
from rnn_track.sysid.rnn.hysteresis import has_play_operators
from rnn_track.sysid.rnn.network import NetworkShape, StateSpaceNetwork
from rnn_track.sysid.rnn.search import NetworkSearch
from rnn_track.sysid.rnn.state_estimation import simulate_from_warmup
from rnn_track.typing import Array
from rnn_track.validation import check_float, check_integer


class RecurrentModel(Model):
    """A committee of recurrent networks, best first, whose output is the median of theirs.

    `fit_rnn` and `fit_linear` return it. A linear model is one network without hidden units.

    Args:
        dt: The sample time.
        inputs: The names of the m inputs.
        outputs: The names of the p outputs.
        shapes: The fields of a `NetworkShape` for each network.
    """

    kind = "rnn"

    def __init__(
        self, dt: float, inputs: list[str], outputs: list[str], shapes: list[dict[str, Any]]
    ):
        super().__init__(dt, inputs, outputs, shapes=shapes)
        self.networks: Any = nn.ModuleList(
            StateSpaceNetwork(NetworkShape(**shape)) for shape in shapes
        )

    def free_run(self, u: Array, y_start: Array) -> Array:
        outputs = np.array([simulate_from_warmup(network, u, y_start) for network in self.networks])
        # The median rejects a diverged member like any other outlier.
        median = np.median(np.where(np.isfinite(outputs), outputs, np.inf), axis=0)
        return np.where(np.isfinite(median), median, np.nan)

    @property
    def dead_time(self) -> Array:
        dead_times = [as_numpy(network.dead_time) for network in self.networks]
        return self.dt * np.median(dead_times, axis=0)

    @property
    def memory(self) -> int:
        dead_times = (as_numpy(network.dead_time).max(initial=0) for network in self.networks)
        return int(np.ceil(max(dead_times)))

    def poles(self) -> np.ndarray | None:
        network = self.networks[0]
        return None if network.shape.units else network.compute_poles() / self.dt

    def plant(self, member: int = 0) -> IdentifiedPlant:
        """Return one network as a differential equation in the log's units.

        Args:
            member: The network's index in the committee. The best is 0.

        Returns:
            A module for `ddeint`, which shares the network's parameters.
        """
        check_integer("member", member, minimum=0, maximum=len(self.networks) - 1)
        return IdentifiedPlant(self, self.networks[member])


class IdentifiedPlant(nn.Module):
    """One network of a model as a plant for `ddeint`, in the log's units of signal and time.

    `forward` and `output` take the delayed input u(t − dead_time).

    Args:
        model: Provides the sample time and the scaling.
        network: One of the model's networks.

    Attributes:
        size: The number of states, n.
    """

    u_mean: Tensor
    u_scale: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, model: Model, network: StateSpaceNetwork):
        super().__init__()
        self.network = network
        self.dt = model.dt
        self.size = network.shape.order
        for name, buffer in model.named_buffers(recurse=False):
            self.register_buffer(name, buffer)

    @property
    def dead_time(self) -> Tensor:
        """The dead time of each input in the log's unit of time, shape (m,)."""
        return self.dt * self.network.dead_time

    @property
    def working_input(self) -> Tensor:
        """The input at which to linearise: the mean, or one that engages every play operator."""
        return self.u_mean + 1e3 * has_play_operators(self.network) * self.u_scale

    def forward(self, t: Tensor, x: Tensor, past: Any, u: Tensor | None = None) -> Tensor:
        """Evaluate the state equation.

        Args:
            t: The time.
            x: The state, shape (..., n).
            past: The history of the state, as `ddeint` passes it.
            u: The delayed input, shape (..., m), or None for a time series.

        Returns:
            ẋ, shape (..., n).
        """
        shape = self.network.shape
        feedback = None
        if shape.taps:
            delayed_outputs = past(self.dt * self.network.lag)[..., : shape.outputs]
            feedback = delayed_outputs.movedim(0, -2).flatten(-2)
        return self.network(x, self._scale_input(u), feedback) / self.dt

    def output(self, x: Tensor, u: Tensor | None = None) -> Tensor:
        """Evaluate the output equation.

        Args:
            x: The state, shape (..., n).
            u: The delayed input, shape (..., m), or None for a time series.

        Returns:
            y, shape (..., p).
        """
        return self.y_mean + self.y_scale * self.network.compute_output(x, self._scale_input(u))

    def _scale_input(self, u: Tensor | None) -> Tensor | None:
        return None if u is None else (u - self.u_mean) / self.u_scale


def fit_rnn(
    log: Log,
    *,
    order: int | None = None,
    units: int | None = None,
    dead_time: float | Sequence[float] | None = None,
    members: int = 7,
    effort: float = 1.0,
    warmup: int = 20,
    seed: int = 0,
    progress: Callable[[str], None] = lambda message: None,
) -> RecurrentModel:
    """Fit continuous-time recurrent networks with dead time, by their free-run error.

        ẋ = f(x, v, y(t − τ₁), …),  y = g(x, v),  v(t) = u(t − θ)

    Args:
        log: The training data.
        order: The number of states, at most 16. None selects it.
        units: The number of hidden units of f, at most 64. None selects it, and 0 is linear.
        dead_time: θ in the log's unit of time, a number or shape (m,). None fits it.
        members: The maximum number of networks in the committee.
        effort: A factor, at most 30, on the number of initialisations and growth stages, and on
            the iterations and samples of the final refit.
        warmup: The number of samples that will set the initial state of a run. It bounds the
            feedback delays τ of a time series.
        seed: The seed of the random initialisations.
        progress: Called with a description of each stage.

    Returns:
        The networks, or a linear model unless their cross-validation is significantly better.
    """
    if order is not None:
        check_integer("order", order, maximum=16)
    if units is not None:
        check_integer("units", units, minimum=0, maximum=64)
    check_integer("members", members, maximum=32)
    effort = check_float("effort", effort, exclusive_minimum=0, maximum=30)
    check_fit_arguments(log, warmup, seed, progress)
    log, spike_count = mask_spikes(log)
    dead_samples = None if dead_time is None else _check_dead_time(dead_time, log) / log.dt

    model = RecurrentModel(log.dt, log.inputs, log.outputs, [])
    rng = np.random.default_rng(seed)
    search = NetworkSearch(order, units, dead_samples, members, effort, warmup, rng, progress)
    with torch.no_grad():
        networks, scores = search.select_networks(model.fit_scaling(log))
    model.networks.extend(networks)
    model.settings["shapes"] = [network.shape._asdict() for network in networks]
    model.summary = {
        "model": "rnn" if networks[0].shape.units else "linear",
        "order": [network.shape.order for network in networks],
        "feedback_lags": (log.dt * as_numpy(networks[0].lag)).tolist(),
        "spikes_ignored": spike_count,
        "cross_validation": scores,
    }
    return model


def fit_linear(
    log: Log,
    *,
    order: int | None = None,
    dead_time: float | Sequence[float] | None = None,
    warmup: int = 20,
    seed: int = 0,
    progress: Callable[[str], None] = lambda message: None,
) -> RecurrentModel:
    """Fit a continuous-time state-space model with dead time, by its free-run error.

        ẋ = A x + B u(t − θ) + b,  y = C x + D u(t − θ) + d

    Args:
        log: The training data.
        order: The number of states, at most 16. None selects it.
        dead_time: θ in the log's unit of time, a number or shape (m,). None fits it.
        warmup: The number of samples that will set the initial state of a run.
        seed: Has no effect, since this fit is deterministic. Every fitting function takes it.
        progress: Called with a description of each stage.

    Returns:
        A model of one network without hidden units.
    """
    return fit_rnn(
        log, order=order, units=0, dead_time=dead_time, warmup=warmup, seed=seed, progress=progress
    )


def _check_dead_time(dead_time: float | Sequence[float], log: Log) -> Array:
    """Return `dead_time` with shape (m,), if it is at most half of the longest record."""
    maximum = max(map(len, log.records)) * log.dt / 2
    try:
        values = np.broadcast_to(np.array(dead_time), len(log.inputs))
        if values.dtype.kind in "iuf" and ((values >= 0) & (values <= maximum)).all():
            return values
    except TypeError, ValueError:
        pass
    raise ArgumentError(
        "dead_time",
        f"must be a number from 0 to {maximum:g} (half of the longest record), or one for each "
        f"input, got {reprlib.repr(dead_time)}",
    )
