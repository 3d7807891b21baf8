"""Plants that switch between modes at fixed times."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.solve import Event, Past
from rnn_track.systems.fractional import is_fractional
from rnn_track.systems.plant import (
    Input,
    Plant,
    check_plant,
    collect_switching_events,
    evaluate_dynamics,
    resolve_initial_state,
    supports_batching,
)
from rnn_track.validation import (
    check_argument_types,
    check_integer,
    make_buffer,
    make_index_buffer,
)

# A controller reads these as constants of the plant, and is not notified of a switch.
_UNSUPPORTED_MODE_ATTRIBUTES = "input_matrix", "input_limit", "diffusion"


class Switched(Plant):
    """ẋ = f_s(t)(t, x, past, u): a plant whose mode s(t) follows a periodic schedule.

    s(t) = sequence[⌊t/dwell_time⌋ mod len(sequence)]. The state and its history are continuous
    across a switch. With `Hopfield` modes, this is a switched Hopfield network.

    Args:
        modes: The plants f₀, f₁, …, which have the same state size and order. The first one
            supplies the default history.
        dwell_time: The duration of each entry of `sequence`.
        sequence: The mode indices of one cycle. A repeated index lengthens that mode. None is
            0, 1, …, len(modes) − 1.
    """

    @check_argument_types
    def __init__(
        self,
        modes: Sequence[nn.Module],
        dwell_time: float = 1.0,
        sequence: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not len(modes):
            raise ArgumentError("modes", "must list at least one plant")
        self.modes: Any = nn.ModuleList(modes)
        self.history = resolve_initial_state(modes[0], name="modes.0.history")
        self.order = getattr(modes[0], "order", 1)
        self.labels = getattr(modes[0], "labels", None)
        self.batched = all(map(supports_batching, modes))
        for index, mode in enumerate(modes):
            self._check_mode(mode, f"modes.{index}")
        self.dwell_time = make_buffer("dwell_time", dwell_time, exclusive_minimum=0)
        indices: Iterable[int] = range(len(modes)) if sequence is None else sequence
        indices = [check_integer("sequence", index, 0, len(modes) - 1) for index in indices]
        if not indices:
            raise ArgumentError("sequence", "must list at least one mode index")
        self.sequence = make_index_buffer(indices)

    @property
    def events(self) -> list[Event]:
        """Events without a reset, which end a solver step at each switch."""
        own_event = Event(None, period=self.dwell_time.item())
        return [own_event, *collect_switching_events(self.modes)]

    def compute_mode_index(self, t: Tensor) -> Tensor:
        """Return s(t), in the shape of `t`."""
        position = torch.floor(t / self.dwell_time).remainder(len(self.sequence))
        is_current = position.unsqueeze(-1) == torch.arange(len(self.sequence), device=t.device)
        return (is_current * self.sequence).sum(-1)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        mode_index = self.compute_mode_index(t)
        rate, *other_rates = (evaluate_dynamics(mode, t, x, past, u) for mode in self.modes)
        for index, other_rate in enumerate(other_rates, 1):
            rate = torch.where(mode_index == index, other_rate, rate)
        return rate

    def _check_mode(self, mode: nn.Module, name: str) -> None:
        shape = resolve_initial_state(mode, name=f"{name}.history").shape
        order = getattr(mode, "order", 1)
        if (shape, order) != (self.history.shape, self.order):
            raise ArgumentError(
                name,
                f"must have the state shape {tuple(self.history.shape)} and order {self.order} "
                f"of the first mode, got {tuple(shape)} and {order}",
            )
        for attribute in _UNSUPPORTED_MODE_ATTRIBUTES:
            if getattr(mode, attribute, None) is not None:
                raise ArgumentError(name, f"has {attribute}, which Switched does not support")
        if is_fractional(mode):
            raise ArgumentError(name, "has a fractional_order, which Switched does not support")
        check_plant(mode, self.history, name)
