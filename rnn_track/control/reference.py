"""A common interface to reference signals and reference systems."""

from typing import Any, override

import torch
from torch import Tensor, nn

from rnn_track.control.function_signal import FunctionSignal, TimeFunction
from rnn_track.control.inputs import ReferenceSample, StateDict
from rnn_track.errors import ArgumentError
from rnn_track.solve import Past, ddeint
from rnn_track.systems import OpenLoop, Signal
from rnn_track.systems.past import (
    GammaChains,
    PastView,
    evaluate_delayed_function,
    select_past_entry,
)
from rnn_track.systems.plant import (
    call_with_cloned_arguments,
    check_plant,
    evaluate_dynamics,
    get_input_shape,
    resolve_initial_state,
)
from rnn_track.typing import TensorLike

SURVEY_SAMPLE_COUNT = 4001
BATCH_STRIDE = 8  # survey samples per batch entry


class SignalReference(nn.Module):
    """A known function of time, the same for every node. Before t = 0 it equals r(0)."""

    def __init__(self, signal: Signal, shape: tuple[int, ...], order: int) -> None:
        super().__init__()
        if signal.size * order != shape[-1]:
            raise ArgumentError(
                "reference",
                f"has {signal.size} components, but the plant tracks {shape[-1] // order}",
            )
        self.signal = signal
        self.shape = shape
        self.order = order

    def make_initial_state(self) -> StateDict:
        return {}

    def forward(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains
    ) -> ReferenceSample:
        def read_past(lag: Any, index: Tensor | None) -> Tensor:
            return evaluate_delayed_function(self._compute_value, t, lag, index)

        value = self._compute_value(t)
        rate = call_with_cloned_arguments(self.signal, t, self.order)
        return ReferenceSample(value, PastView(read_past, "reference", chains), rate, {})

    def sample_trajectory(self, duration: float) -> tuple[Tensor, Tensor]:
        """Return times and values over the signal's `span`, or over `duration` if it has none."""
        end_time = self.signal.span or duration
        times = torch.linspace(0, end_time, SURVEY_SAMPLE_COUNT, dtype=torch.float64)
        return times, self._compute_value(times)

    def _compute_value(self, t: Tensor) -> Tensor:
        """Return r, or (r, ṙ) for a second-order plant, shape (*t.shape, *shape)."""
        value = call_with_cloned_arguments(self.signal, t)
        if self.order == 2:
            value = torch.cat([value, call_with_cloned_arguments(self.signal, t, 1)], -1)
        if len(self.shape) == 1:
            return value
        return value.unsqueeze(-2).expand(*t.shape, *self.shape)


class SystemReference(nn.Module):
    """A system that is integrated with u = 0 beside the plant, as the state "reference"."""

    def __init__(
        self, system: nn.Module, history: TensorLike, shape: tuple[int, ...], order: int
    ) -> None:
        super().__init__()
        self.system = system
        self.order = order
        self.start = resolve_initial_state(system, history, "reference.history")
        if self.start.shape != shape:
            raise ArgumentError(
                "reference",
                f"has a state of shape {tuple(self.start.shape)}, but the plant's is {shape}. "
                "Choose a plant and a reference of the same size",
            )
        check_plant(system, self.start, "reference")
        if order == 2 and getattr(system, "order", 1) != 2:
            raise ArgumentError(
                "reference", "must be a signal or a second-order system, like the plant"
            )
        self.input_shape = get_input_shape(system, self.start)

    def make_initial_state(self) -> StateDict:
        return {"reference": self.start}

    def forward(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains
    ) -> ReferenceSample:
        value = state["reference"]
        reference_past = select_past_entry(past, "reference", chains)
        rate = evaluate_dynamics(
            self.system, t, value, reference_past, value.new_zeros(self.input_shape)
        )
        output_rate = rate if self.order == 1 else rate.chunk(2, -1)[1]
        return ReferenceSample(value, reference_past, output_rate, {"reference": rate})

    def sample_trajectory(self, duration: float) -> tuple[Tensor, Tensor]:
        """Return times and states over `duration`."""
        return simulate_open_loop(OpenLoop(self.system, history=self.start), duration)


def make_reference_source(
    reference: nn.Module | TimeFunction | None,
    history: TensorLike,
    shape: tuple[int, ...],
    order: int,
) -> SignalReference | SystemReference:
    """Wrap the `reference` of a `ClosedLoop`, for a plant with this state `shape` and `order`."""
    if reference is None:
        raise ArgumentError(
            "reference", "must be a signal, a system or a function of time, got None"
        )
    if not isinstance(reference, nn.Module):
        reference = FunctionSignal(reference, shape[-1] // order, order)
    if not isinstance(reference, Signal):
        return SystemReference(reference, history, shape, order)
    if history is not None:
        raise ArgumentError("reference_history", "is for a system: a signal has no state")
    return SignalReference(reference, shape, order)


def simulate_open_loop(open_loop: OpenLoop, duration: float) -> tuple[Tensor, Tensor]:
    """Return the times and states of a run without the diffusion term."""
    times = torch.linspace(0, duration, SURVEY_SAMPLE_COUNT, dtype=torch.float64)
    vars(open_loop).pop("diffusion", None)
    with torch.no_grad():
        states: Any = ddeint(open_loop, open_loop.history(), times, rtol=1e-6, atol=1e-8)
    return times, states["plant"]


class StatelessChains(GammaChains):
    """Approximates a gamma kernel, where its states are unavailable, by the mean of its stages."""

    @override
    def apply_filter(self, key: Any, value: Tensor, rate: Tensor, initialize_stages: Any) -> Tensor:
        return torch.cat([value[None], initialize_stages()]).mean(0)


def make_batch_arguments(times: Tensor, states: Tensor) -> tuple[Tensor, Tensor, PastView]:
    """Return (t, x, past) for a uniformly sampled trajectory, with time as the batch axis."""
    rows = torch.arange(0, len(times), BATCH_STRIDE)

    def read_past(lag: Any, index: Tensor | None) -> Tensor:
        offset = (torch.as_tensor(lag) / times[1]).round().long()
        past_rows = rows - offset[..., None] if index is None else rows[index] - offset
        return states[past_rows.clamp(min=0)]

    return times[-1] / 4, states[rows], PastView(read_past, "", StatelessChains({}))
