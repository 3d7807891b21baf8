"""Compiled simulation of a network under a recorded input, with forward sensitivities."""

import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import DivergenceError
from rnn_track.solve import Past, Solver
from rnn_track.sysid.perceptron import as_numpy, concat_with_bias
from rnn_track.sysid.preprocessing import interpolate_missing
from rnn_track.sysid.rnn.network import NetworkShape, StateSpaceNetwork
from rnn_track.sysid.rnn.windows import FitWindow
from rnn_track.typing import Array

MAX_FEEDBACK_DELAY = 2000  # samples


class WindowResponse(NamedTuple):
    """States (samples, n) and outputs (samples, p), with NaN after a divergence."""

    x: Array
    y: Array


class WindowSensitivity(NamedTuple):
    """Outputs (samples, p) and ∂y/∂(weights, x₀), shape (samples, p, weights + n)."""

    y: Array
    jacobian: Array


class _ForcedField(nn.Module):
    """The network's vector field under a table of delayed inputs with a zero-order hold."""

    inputs: Tensor  # v
    input_derivatives: Tensor  # ∂v/∂θ
    history: Tensor  # measured outputs, backwards in time from the start

    def __init__(self, shape: NetworkShape, capacity: int):
        super().__init__()
        self.network = StateSpaceNetwork(shape)
        for name in ("inputs", "input_derivatives"):
            self.register_buffer(name, torch.zeros(capacity, shape.inputs, dtype=torch.float64))
        length = MAX_FEEDBACK_DELAY + 3 if shape.taps else 0
        self.register_buffer("history", torch.zeros(length, shape.outputs, dtype=torch.float64))

    def forward(self, t: Tensor, state: Any, past: Past) -> Any:
        v = self.get_input_row(self.inputs, t)
        return {"x": self.network(state["x"], v, self.get_feedback(t, past))}

    def observe(self, t: Tensor, state: Any, past: Past) -> Any:
        v = self.get_input_row(self.inputs, t)
        return {"x": state["x"], "y": self.network.compute_output(state["x"], v)}

    def get_input_row(self, table: Tensor, t: Tensor) -> Any:
        """Return the row of an input table at time `t`, or None if there are no inputs."""
        return table[t.floor().long()] if self.network.shape.inputs else None

    def get_feedback(self, t: Tensor, past: Any, extra_delay: float = 0.0) -> Tensor | None:
        """Return y(t − τ − extra_delay): measured before the start, and simulated after it."""
        if not self.network.shape.taps:
            return None
        delay = self.network.lag + extra_delay
        fractional_index = (delay - t).clamp(min=0)
        row = fractional_index.floor().long()
        measured = torch.lerp(
            self.history[row], self.history[row + 1], (fractional_index - row)[:, None]
        )
        simulated = past(delay)["x"][:, : measured.shape[1]]
        return torch.where((t < delay)[:, None], measured, simulated).flatten()


class _SensitivityField(_ForcedField):
    """Adds S = ∂x/∂(θ, τ, weights of f, x₀), with Ṡ = ∂f/∂x S + ∂f/∂(θ, τ, weights of f)."""

    def forward(self, t: Tensor, state: Any, past: Any) -> Any:
        network = self.network
        n = network.shape.order
        m = network.shape.inputs
        p = network.shape.outputs
        x = state["x"]
        sensitivity = state["s"]
        v = self.get_input_row(self.inputs, t)
        feedback = self.get_feedback(t, past)
        signal_jacobian, blocks = network.field.compute_jacobians(concat_with_bias(x, v, feedback))
        propagated = signal_jacobian[:, :n] @ sensitivity
        if feedback is not None:
            feedback_jacobian = signal_jacobian[:, n + m : -1]
            delayed_sensitivity = past(network.lag)["s"][:, :p] * (t >= network.lag)[:, None, None]
            propagated = propagated + feedback_jacobian @ delayed_sensitivity.flatten(0, 1)
            # ∂y(t − τ)/∂τ, as a central difference over one sample.
            upper = self.get_feedback(t, past, 0.5)
            lower = self.get_feedback(t, past, -0.5)
            assert upper is not None and lower is not None
            blocks.insert(0, (feedback_jacobian * (upper - lower)).view(n, -1, p).sum(-1))
        if m:
            input_derivative = self.get_input_row(self.input_derivatives, t)
            blocks.insert(0, signal_jacobian[:, n : n + m] * input_derivative)
        forcing = torch.cat([*blocks, sensitivity.new_zeros(n, n)], dim=1)
        return {"x": network(x, v, feedback), "s": network.rate[:, None] * (propagated + forcing)}

    def observe(self, t: Tensor, state: Any, past: Past) -> Any:
        """Return y and ∂y/∂(weights, x₀)."""
        network = self.network
        n = network.shape.order
        m = network.shape.inputs
        x = state["x"]
        v = self.get_input_row(self.inputs, t)
        signal_jacobian, readout_blocks = network.readout.compute_jacobians(concat_with_bias(x, v))
        propagated = signal_jacobian[:, :n] @ state["s"]
        blocks = [propagated[:, m:-n], *readout_blocks, propagated[:, -n:]]
        if m:
            input_derivative = self.get_input_row(self.input_derivatives, t)
            blocks.insert(0, propagated[:, :m] + signal_jacobian[:, n : n + m] * input_derivative)
        return {"y": network.compute_output(x, v), "jacobian": torch.cat(blocks, dim=1)}


class _WindowSimulator:
    """A compiled vector field, which simulates any network of its shape."""

    def __init__(self, field_class: type[_ForcedField], shape: NetworkShape, capacity: int):
        self.field = field_class(shape, capacity).requires_grad_(False)
        network = self.field.network
        self.weights = network.get_weights()  # the parameters become views of this vector
        views = network.unflatten_weights(self.weights).values()
        for parameter, view in zip(network.parameters(), views, strict=True):
            parameter.data = torch.from_numpy(view)
        self.times = torch.arange(capacity, dtype=torch.float64)
        n = shape.order
        self.initial_state = {"x": torch.zeros(n, dtype=torch.float64)}
        if field_class is _SensitivityField:
            readout_size = sum(parameter.numel() for parameter in network.readout.parameters())
            zeros = torch.zeros(n, len(self.weights) - readout_size)
            self.initial_state["s"] = torch.cat([zeros, torch.eye(n)], dim=1).double()
        solver = Solver(
            self.field,
            method="rk4",
            step_size=1 / shape.substeps,
            jumps="steps",
            max_delay=MAX_FEEDBACK_DELAY + 1.0 if shape.taps else None,
            observe=self.field.observe,
        )
        self.integration = solver.start(self.initial_state, 0, capacity - 1)

    def simulate(
        self, network: StateSpaceNetwork, weights: Array, window: FitWindow, x0: Array
    ) -> dict[str, Array]:
        """Return the result of `observe` at each sample, with NaN once the state is not finite."""
        self._load_network(network, weights)
        self._load_window(window)
        self.initial_state["x"].numpy()[:] = np.nan_to_num(x0)
        sample_count = window.stop - window.start
        self.integration.restart(self.initial_state)
        try:
            observations: Any = self.integration.advance(self.times[:sample_count])
        except DivergenceError as error:
            observations = {}
            for name, rows in error.partial.items():
                padding = rows.new_full((sample_count - len(rows), *rows.shape[1:]), np.nan)
                observations[name] = torch.cat([rows, padding])
        return {name: rows.numpy() for name, rows in observations.items()}

    def _load_network(self, network: StateSpaceNetwork, weights: Array) -> None:
        self.weights[:] = weights
        compiled = self.field.network
        compiled.rate.copy_(network.rate)
        compiled.field.ramp.copy_(network.field.ramp)
        compiled.readout.ramp.copy_(network.readout.ramp)

    def _load_window(self, window: FitWindow) -> None:
        field = self.field
        record, start, stop = window
        for j, dead_time in enumerate(as_numpy(field.network.dead_time)):
            # The mean of the delayed zero-order hold over a step interpolates two samples.
            integer_delay, fraction = divmod(dead_time, 1)
            u = record.u[:, j].take(np.arange(start - 1, stop) - int(integer_delay), mode="clip")
            derivative = u[:-1] - u[1:]
            field.inputs.numpy()[: stop - start, j] = u[1:] + fraction * derivative
            field.input_derivatives.numpy()[: stop - start, j] = derivative
        if field.network.shape.taps:
            length = min(int(field.network.lag.max()) + 4, len(field.history))
            rows = (start - np.arange(length)).clip(0)
            field.history.numpy()[:length] = interpolate_missing(record.y[rows])


def simulate_window(
    network: StateSpaceNetwork, weights: Array, window: FitWindow, x0: Array
) -> WindowResponse:
    """Simulate `network` with the parameter vector `weights` over `window`, from the state `x0`."""
    capacity = round_up_capacity(window.stop - window.start)
    simulator = _get_simulator(_ForcedField, network.shape, capacity, threading.get_ident())
    return WindowResponse(**simulator.simulate(network, weights, window, x0))


def simulate_sensitivity(
    network: StateSpaceNetwork, weights: Array, window: FitWindow, x0: Array
) -> WindowSensitivity:
    """Return the outputs of `simulate_window` and their Jacobian."""
    capacity = round_up_capacity(window.stop - window.start)
    simulator = _get_simulator(_SensitivityField, network.shape, capacity, threading.get_ident())
    return WindowSensitivity(**simulator.simulate(network, weights, window, x0))


def round_up_capacity(sample_count: int) -> int:
    """Return a table length above `sample_count`. There are few, since each needs a compilation."""
    capacity = 2**13
    while capacity <= sample_count:
        capacity *= 16 if capacity < 2**17 else 4
    return capacity


@lru_cache(maxsize=64)
def _get_simulator(
    field_class: type[_ForcedField], shape: NetworkShape, capacity: int, thread_id: int
) -> _WindowSimulator:
    """Return a cached simulator. It is mutable, so `thread_id` is part of the cache key."""
    return _WindowSimulator(field_class, shape, capacity)
