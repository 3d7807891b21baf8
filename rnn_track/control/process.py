"""The simulated plant with its actuator, sensor, disturbance and noise."""

from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.faults import Change, Noise
from rnn_track.control.inputs import DelayedSignal, StateDict
from rnn_track.control.laws import make_optional_buffer
from rnn_track.errors import ArgumentError
from rnn_track.solve import Past
from rnn_track.systems import Signal
from rnn_track.systems.past import (
    GammaChains,
    evaluate_delayed_function,
    make_derived_past,
    select_past_entry,
)
from rnn_track.systems.plant import (
    call_with_cloned_arguments,
    check_plant,
    evaluate_diffusion,
    evaluate_dynamics,
    get_input_shape,
)
from rnn_track.typing import TensorLike
from rnn_track.validation import check_tensor, make_buffer


class Process(nn.Module):
    """The plant between its actuator and its sensor.

        input_lag · ȧ = u(t − input_delay) − a                     the state "actuator"
        ẋ = plant(t, x, past, input_gain · a) + disturbance(t)
        sensor_filter · ṡ = x + noise(t) − s                       the state "sensor"
        y = s(t − sensor_delay)

    Each of the four times is a scalar buffer, or None if it is 0. A time constant of 0 has no
    state. The loop applies `input_delay`, since only the loop knows the past of u.
    """

    def __init__(
        self,
        plant: nn.Module,
        x: Tensor,
        input_gain: TensorLike = None,
        disturbance: Signal | None = None,
        noise: Noise | None = None,
        change: Change | None = None,
        *,
        input_lag: float = 0.0,
        input_delay: float = 0.0,
        sensor_delay: float = 0.0,
        sensor_filter: float = 0.0,
    ) -> None:
        super().__init__()
        self.plant = plant
        self.change = change
        self.noise = noise
        self.disturbance = disturbance
        check_plant(plant, x, "plant")
        if change is not None:
            check_plant(change.plant, x, "change.plant")
            _check_same_limit(plant, change.plant, get_input_shape(plant, x))
        self.order = getattr(plant, "order", 1)
        output_count = x.shape[-1] // self.order
        if disturbance is not None and getattr(disturbance, "size", None) != output_count:
            raise ArgumentError("disturbance", f"must be a signal with {output_count} components")
        if noise is not None and noise.shape != x.shape:
            raise ArgumentError(
                "noise",
                f"must have the state's shape {tuple(x.shape)}, got {noise.shape}",
            )
        if input_gain is not None:
            input_gain = make_buffer(
                "input.gain",
                input_gain,
                get_input_shape(plant, x),
                exclusive_minimum=0,
            )
        self.input_gain = input_gain
        self.input_shape = get_input_shape(plant, x)
        self.input_lag = make_optional_buffer("input.lag", input_lag)
        self.input_delay = make_optional_buffer("input.delay", input_delay)
        self.sensor_delay = make_optional_buffer("sensor.delay", sensor_delay)
        self.sensor_filter = make_optional_buffer("sensor.filter", sensor_filter)
        self.is_stochastic = hasattr(plant, "diffusion") or hasattr(self.last_plant, "diffusion")

    @property
    def last_plant(self) -> nn.Module:
        """The plant after any change."""
        return self.plant if self.change is None else self.change.plant

    @property
    def is_ideal(self) -> bool:
        """Whether the plant is unperturbed, and its input and measurement are exact."""
        perturbations = self.change, self.noise, self.disturbance, self.input_gain
        is_exact = all(perturbation is None for perturbation in perturbations)
        return (
            is_exact
            and not self.is_stochastic
            and not any(self.get_delays_and_time_constants().values())
        )

    def get_delays_and_time_constants(self) -> dict[str, float]:
        """Return the delays and time constants as keywords of `ClosedLoop`, with 0 for None."""
        names = "input_lag", "input_delay", "sensor_delay", "sensor_filter"
        buffers = {name: getattr(self, name) for name in names}
        return {name: 0.0 if time is None else time.item() for name, time in buffers.items()}

    def check_time_constants(self) -> None:
        """Raise `ArgumentError` if a time constant that has a state was changed to 0 or less."""
        for name in "input_lag", "sensor_filter":
            if (time := getattr(self, name)) is not None and time <= 0:
                raise ArgumentError(
                    name,
                    f"must stay above 0, got {time.item():g}. To remove its state, construct the "
                    f"loop with {name}=0",
                )

    def make_initial_state(self, t: Tensor, x: Tensor) -> StateDict:
        """Return the plant at x, the actuator at 0, and the sensor filter in steady state."""
        state = {"plant": x}
        if self.input_lag is not None:
            state["actuator"] = x.new_zeros(self.input_shape)
        if self.sensor_filter is not None:
            state["sensor"] = self.add_noise(t, x)
        return state

    def compute_rates(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains, u: Tensor
    ) -> StateDict:
        """Return the rates of the states of `make_initial_state`, for `u` = u(t − input_delay)."""
        rates = {}
        if self.input_lag is not None:
            rates["actuator"] = (u - state["actuator"]) / self.input_lag
            u = state["actuator"]
        if self.sensor_filter is not None:
            noisy = self.add_noise(t, state["plant"])
            rates["sensor"] = (noisy - state["sensor"]) / self.sensor_filter
        return {
            "plant": self(t, state["plant"], select_past_entry(past, "plant", chains), u)
        } | rates

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        """Return ẋ, where `u` is the actuator's output."""
        u = u if self.input_gain is None else self.input_gain * u
        rate = evaluate_dynamics(self.plant, t, x, past, u)
        if self.change is not None:
            rate = torch.where(
                t >= self.change.at, evaluate_dynamics(self.change.plant, t, x, past, u), rate
            )
        if self.disturbance is None:
            return rate
        disturbance = call_with_cloned_arguments(self.disturbance, t)
        return rate + (
            disturbance
            if self.order == 1
            else torch.cat([torch.zeros_like(disturbance), disturbance])
        )

    def compute_diffusion(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return h in dx = ẋ dt + h dW."""
        before, after = (
            evaluate_diffusion(plant, t, x, past) for plant in (self.plant, self.last_plant)
        )
        return before if self.change is None else torch.where(t >= self.change.at, after, before)

    def add_noise(self, t: Tensor, x: Tensor) -> Tensor:
        """Return x + noise(t), the input of the sensor filter."""
        return x if self.noise is None else x + self.noise(t)

    def measure_state(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains | None = None
    ) -> DelayedSignal:
        """Return the measurement y and its history, from the loop's named state and its history."""
        if self.sensor_filter is None:
            undelayed = self._add_noise_to_state_and_history(
                t, state["plant"], select_past_entry(past, "plant", chains)
            )
        else:
            undelayed = DelayedSignal(state["sensor"], select_past_entry(past, "sensor", chains))
        if (delay := self.sensor_delay) is None:
            return undelayed
        undelayed_past: Any = undelayed.past
        delayed = make_derived_past(
            undelayed_past, "delayed", lambda lag, index: undelayed_past(delay + lag, index)
        )
        return DelayedSignal(undelayed_past(delay), delayed)

    def _add_noise_to_state_and_history(self, t: Tensor, x: Tensor, past: Past) -> DelayedSignal:
        """Add noise to x, and to its history the noise of the time of each past measurement."""
        if (noise := self.noise) is None:
            return DelayedSignal(x, past)
        noisy = make_derived_past(
            past,
            "noisy",
            lambda lag, index: (
                past(lag, index=index) + evaluate_delayed_function(noise, t, lag, index)
            ),
        )
        return DelayedSignal(x + noise(t), noisy)


def _check_same_limit(plant: nn.Module, changed_plant: nn.Module, shape: tuple[int, ...]) -> None:
    """Reject a changed plant that declares an `input_limit` other than the plant's."""
    limit = getattr(plant, "input_limit", None)
    changed_limit = getattr(changed_plant, "input_limit", None)
    if changed_limit is None:
        return
    if limit is None or not torch.equal(
        check_tensor("input_limit", limit, shape), check_tensor("input_limit", changed_limit, shape)
    ):
        raise ArgumentError(
            "change.plant",
            "cannot have another input_limit: the controller applies that limit, and is not "
            "notified of a change. To model an actuator fault, clamp u in the plant's forward",
        )
