"""Adapters for `past(lag, index)`, and the filter states of gamma kernels."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.solve import Past

type PastReader = Callable[[Any, Tensor | None], Tensor]


class GammaChains:
    """The chains of first-order filters that implement gamma kernels, for one field evaluation.

    A kernel can be anywhere in a plant or network, so a dry run discovers the states: if `state`
    is None, each new kernel gets an entry in `names` and its initial value in `initial`.
    """

    def __init__(self, names: dict[Hashable, str], state: dict[str, Tensor] | None = None) -> None:
        self.names = names
        self.state = state
        self.initial: dict[str, Tensor] = {}
        self.rates: dict[str, Tensor] = {}

    def apply_filter(
        self, key: Hashable, value: Tensor, rate: Tensor, initialize_stages: Callable[[], Tensor]
    ) -> Tensor:
        """Return the last stage of żⱼ = rate · (zⱼ₋₁ − zⱼ) with z₀ = `value`, and record ż."""
        if self.state is None:
            name = self.names.setdefault(key, f"kernel {len(self.names) + 1}")
            stages = self.initial[name] = initialize_stages().detach().clone()
        else:
            name = self.names[key]
            stages = self.state[name]
        self.rates[name] = rate * (torch.cat([value[None], stages[:-1]]) - stages)
        return stages[-1]


class PastView:
    """A `past` that calls `read(lag, index)`. `name` distinguishes its gamma kernels."""

    def __init__(self, read: PastReader, name: str = "", chains: GammaChains | None = None) -> None:
        self.read = read
        self.name = name
        self.chains = chains

    def __call__(self, lag: Any, index: Tensor | None = None) -> Tensor:
        return self.read(lag, index)

    def derivative(self, lag: Any, index: Tensor | None = None) -> Tensor:
        raise InputError(
            "past.derivative is not supported inside a closed loop or a graph, whose laws and "
            "delay margins assume a retarded equation. Solve a neutral equation with ddeint."
        )


def make_derived_past(past: Past, name: str, read: PastReader) -> PastView:
    """Return the past of a signal that `read` computes from `past`."""
    return PastView(read, f"{getattr(past, 'name', '')}/{name}", getattr(past, "chains", None))


def select_past_entry(past: Past, name: str, chains: GammaChains | None = None) -> PastView:
    """Return the past of the entry `name` of a named state."""
    return PastView(lambda lag, index: past(lag, index=index)[name], name, chains)


def evaluate_delayed_function(
    function: Callable[[Tensor], Tensor], t: Tensor, lag: Any, index: Tensor | None
) -> Tensor:
    """Return `past(lag, index)` of a known function of time, which is constant before t = 0."""
    times = (t - lag).clamp(min=0)
    if index is None:
        return function(times)
    times, index = torch.broadcast_tensors(times, index)
    values = function(times.flatten())[torch.arange(times.numel()), index.flatten()]
    return values.reshape((*times.shape, *values.shape[1:]))


def make_constant_reader(value: Tensor) -> PastReader:
    """Return the reader of a signal whose entire history equals `value`."""

    def read_constant(lag: Any, index: Tensor | None) -> Tensor:
        shape = torch.as_tensor(lag).shape
        if index is None:
            return value.expand((*shape, *value.shape)).clone()  # the caller may modify it in place
        return value[index.expand(torch.broadcast_shapes(shape, index.shape))]

    return read_constant


class ConstantStatePast:
    """The result of `past(lag, index)` for a named state with a constant history."""

    def __init__(self, state: dict[str, Tensor], lag: Any, index: Tensor | None = None) -> None:
        self.state = state
        self.lag = lag
        self.index = index

    def __getitem__(self, name: str) -> Tensor:
        return make_constant_reader(self.state[name])(self.lag, self.index)
