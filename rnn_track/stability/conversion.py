"""Conversion of a network module, or its stored description, to the `System` that contains it."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rnn_track import networks
from rnn_track.errors import ArgumentError, InputError
from rnn_track.stability.arrays import convert_to_array
from rnn_track.stability.description import (
    Description,
    check_point_delay,
    describe_delay,
    describe_model,
)
from rnn_track.stability.lmi import Array
from rnn_track.stability.system import DelayedTerm, System
from rnn_track.validation import MAX_ENTRIES


class _DelayKey(NamedTuple):
    """The delay of one term. Time-varying delays are distinguished by their `identity`."""

    max_delay: float = 0.0
    start: float | None = None
    rate: float = 0.0
    identity: Hashable = None


class _ColumnRange(NamedTuple):
    """Consecutive states, or neurons, from index `offset` on."""

    offset: int
    is_neuron: bool = False


class _NeuronLayer(NamedTuple):
    state_offset: int
    readout: Array
    slope_bounds: Array  # shape (2, neurons)


class _MatrixBlock(NamedTuple):
    delay: _DelayKey
    row_offset: int
    columns: _ColumnRange
    matrix: Array


_UNDELAYED = _DelayKey()


def as_system(network: Any) -> System:
    """Return the class of systems that contains a network.

    Args:
        network: A `Hopfield`, `CohenGrossberg`, `Static` or `Model` network, or a `System`. A
            subclass is rejected, since it may have another equation.

    Returns:
        The `System`, whose `delay` and `rate` are those of the network.
    """
    if isinstance(network, System):
        return network
    if type(network) in (networks.Hopfield, networks.CohenGrossberg):
        return _convert_hopfield_network(network)
    if type(network) is networks.Static:
        return _convert_static_network(network)
    if type(network) is networks.Model:
        return convert_model_description(describe_model(network))
    raise InputError(
        f"cannot certify a {type(network).__name__}: pass a Hopfield, CohenGrossberg, Static or "
        "Model network, or matrices through rnn_track.stability.hopfield, static or linear"
    )


class _SystemBuilder:
    """Collects the matrix blocks of a system whose numbers of states and neurons still grow."""

    def __init__(self, size: int) -> None:
        if size**2 > MAX_ENTRIES:
            raise InputError(f"{size} states exceed the limit of {MAX_ENTRIES:,} matrix entries")
        self.size = size
        self.neuron_count = 0
        self.layers: list[_NeuronLayer] = []
        self.blocks: list[_MatrixBlock] = []

    def add_layer(
        self, state_offset: int, readout: Array, slope: Array | float, activation: str
    ) -> _ColumnRange:
        """Add neurons that read the states from `state_offset` on, and return their columns."""
        high = slope * np.ones(len(readout))
        low = high * (activation == "linear")
        self.layers.append(_NeuronLayer(state_offset, readout, np.stack([low, high])))
        columns = _ColumnRange(self.neuron_count, is_neuron=True)
        self.neuron_count += len(readout)
        return columns

    def add_block(
        self, row_offset: int, columns: _ColumnRange, matrix: Array, delay: _DelayKey = _UNDELAYED
    ) -> None:
        if matrix.any():
            self.blocks.append(_MatrixBlock(delay, row_offset, columns, matrix))

    def add_delayed_block(
        self, row_offset: int, columns: _ColumnRange, weights: Array, delay: Description
    ) -> None:
        """Add `weights`: (rows, k), or (rows, i, k) for signal k at the delay of link i ← k."""
        width = weights.shape[-1]
        for fraction, component in _decompose_delay(delay):
            matrix = weights * fraction if weights.ndim == 2 else (weights * fraction).sum(axis=1)
            if isinstance(component, _DelayKey):
                if component.rate == math.inf:  # a state-dependent delay differs between nodes
                    component = component._replace(identity=(component.identity, row_offset))
                self.add_block(row_offset, columns, matrix, component)
                continue
            # A gamma kernel is a cascade of first-order filters.
            stage = columns
            pole = component["order"] / component["mean"] * np.eye(width)
            for _ in range(component["order"]):
                self.add_block(self.size, stage, pole)
                stage = _ColumnRange(self.size)
                self.add_block(self.size, stage, -pole)
                self.size += width
            self.add_block(row_offset, stage, matrix)

    def build_system(self) -> System:
        n = self.size
        m = self.neuron_count
        keys = list(dict.fromkeys([_UNDELAYED, *(block.delay for block in self.blocks)]))
        if len(keys) * n * (n + m) > MAX_ENTRIES:
            raise InputError(
                f"{n} states with {len(keys) - 1} distinct delays exceed the limit of "
                f"{MAX_ENTRIES:,} matrix entries"
            )
        linear = {key: np.zeros((n, n)) for key in keys}
        weight = {key: np.zeros((n, m)) for key in keys}
        for key, row, columns, matrix in self.blocks:
            target = weight[key] if columns.is_neuron else linear[key]
            height, width = matrix.shape
            target[row : row + height, columns.offset : columns.offset + width] += matrix
        readouts = [
            np.pad(readout, ((0, 0), (offset, n - offset - readout.shape[1])))
            for offset, readout, _ in self.layers
        ]
        low, high = np.hstack([np.zeros((2, 0)), *(layer.slope_bounds for layer in self.layers)])
        delayed_keys = keys[1:]
        finite_delays = (key.max_delay for key in delayed_keys if key.max_delay < math.inf)
        max_finite_delay = max(finite_delays, default=1.0)
        delayed = tuple(
            DelayedTerm(linear[key], weight[key], min(key.max_delay, max_finite_delay), key.start)
            for key in delayed_keys
        )
        return System(
            linear=linear[_UNDELAYED],
            weight=weight[_UNDELAYED],
            readout=np.vstack([np.zeros((0, n)), *readouts]),
            low=low,
            high=high,
            delayed=delayed,
            delay=max(key.max_delay for key in keys),
            rate=max(key.rate for key in keys),
        )


def _decompose_delay(delay: Description) -> Iterator[tuple[Any, _DelayKey | Description]]:
    """Yield (fraction, delay key or gamma kernel). A fraction is a number or an (n, n) mask."""
    if delay["kind"] == "mixture":
        for part_fraction, part in zip(delay["shares"], delay["parts"], strict=True):
            for fraction, component in _decompose_delay(part):
                yield part_fraction * fraction, component
    elif delay["kind"] == "gamma":
        yield 1.0, delay
    elif delay["kind"] == "window":
        yield 1.0, _DelayKey(delay["longest"], delay["start"])
    else:
        max_delays = np.array(delay["longest"])
        values = np.unique(max_delays).tolist()
        if len(values) * max_delays.size > MAX_ENTRIES:
            raise InputError(
                f"{len(values)} distinct delays exceed the limit of {MAX_ENTRIES:,} matrix entries"
            )
        for value in values:
            key = _DelayKey(value)
            if delay["rate"] > 0 and value > 0:
                key = _DelayKey(value, rate=delay["rate"], identity=delay["number"])
            yield 1.0 * (max_delays == value), key


def _add_leaky_neurons(builder: _SystemBuilder, network: Any, readout: Array) -> _ColumnRange:
    """Add the activations and the term −Ax of `network`, and return the neurons' columns."""
    activation = network.activation
    neurons = builder.add_layer(0, readout, convert_to_array(activation.slope), activation.name)
    builder.add_block(0, _ColumnRange(0), -np.diag(convert_to_array(network.decay)))
    return neurons


def _convert_hopfield_network(network: Any) -> System:
    size = network.size
    builder = _SystemBuilder(size)
    neurons = _add_leaky_neurons(builder, network, np.eye(size))
    if network.weight is not None:
        builder.add_block(0, neurons, convert_to_array(network.weight))
    if network.delayed_weight is not None:
        weights = convert_to_array(network.delayed_weight).reshape(-1, size, size)
        delay_indices: dict[int, int] = {}
        for weight, delay in zip(weights, network.delays, strict=True):
            builder.add_delayed_block(0, neurons, weight, describe_delay(delay, delay_indices))
    system = builder.build_system()
    if type(network) is networks.Hopfield:
        return system
    cubic = network.cubic.item()
    if cubic < 0:
        raise ArgumentError("cubic", f"must not be negative, got {cubic:g}")
    amplification = np.ones((2, system.size))
    amplification[:, :size] = convert_to_array(network.amplification)[:, None]
    return replace(system, amplification=amplification, damped=cubic > 0)


def _convert_static_network(network: Any) -> System:
    builder = _SystemBuilder(network.size)
    neurons = _add_leaky_neurons(builder, network, convert_to_array(network.weight))
    delay = describe_delay(check_point_delay(network.delays[0], "a static network"), {})
    builder.add_delayed_block(0, neurons, np.eye(network.size), delay)
    return builder.build_system()


def convert_model_description(description: Description) -> System:
    """Return the class of the autonomous model ẋ = f̂(x), with the nodes' states concatenated."""
    if "refusal" in description:
        raise InputError(description["refusal"])
    size = len(description["scale"])
    weights = convert_to_array(description["weights"])
    weights = weights.reshape(-1, *weights.shape[-2:])
    node_count, output_count, _ = weights.shape
    builder = _SystemBuilder(node_count * size)
    for node, node_weights in enumerate(weights):
        _add_model_node(builder, description, node, node_weights)
    if coupling := description.get("coupling"):
        adjacency = np.zeros((node_count, node_count))
        edges = coupling["targets"].numpy(), coupling["sources"].numpy()
        np.add.at(adjacency, edges, convert_to_array(coupling["strengths"]))
        inner = np.eye(size) if coupling["inner"] is None else np.array(coupling["inner"])
        inner[: size - output_count] = 0
        diffusion = adjacency - np.diag(adjacency.sum(axis=1))
        builder.add_block(0, _ColumnRange(0), np.kron(diffusion, inner))
    return builder.build_system()


def _add_model_node(
    builder: _SystemBuilder, description: Description, node: int, weights: Array
) -> None:
    """Add the uncoupled equation of one node, with `weights` of shape (outputs, features)."""
    size = len(description["scale"])
    output_count = len(weights)
    position_count = size - output_count  # the states q of a second-order model
    inverse_scale = np.diag(1 / np.array(description["scale"]))
    states = _ColumnRange(node * size)
    row = states.offset + position_count
    builder.add_block(states.offset, states, np.eye(position_count, size, k=output_count))
    leakage = -np.diag(description["decay"]) @ np.eye(output_count, size, k=position_count)
    builder.add_block(row, states, leakage)
    layers = {"linear": states}
    boundaries = np.cumsum([features["count"] for features in description["maps"]])[:-1]
    for features, matrix in zip(description["maps"], np.hsplit(weights, boundaries), strict=True):
        activation: Any = features.get("activation")
        if features["kind"] == "activations":
            if activation not in layers:
                layer = builder.add_layer(states.offset, inverse_scale, 1.0, activation)
                layers[activation] = layer
            blocks = np.hsplit(matrix, np.cumsum(features["widths"])[:-1])
            for delay, block in zip(features["delays"], blocks, strict=True):
                taps = block.reshape(output_count, -1, size)
                taps = taps @ inverse_scale if activation == "linear" else taps
                builder.add_delayed_block(row, layers[activation], taps, delay)
        elif features["kind"] == "hidden":
            hidden = convert_to_array(features["weight"])
            readout = (hidden[node] if hidden.ndim == 3 else hidden)[:, :-1] @ inverse_scale
            neurons = builder.add_layer(states.offset, readout, 1.0, activation)
            builder.add_delayed_block(row, neurons, matrix, features["delay"])
