"""Linear active disturbance rejection control. docs/baselines.md gives the transfer functions."""

import torch
from torch import Tensor

from rnn_track.control.controllers import ModelFreeController
from rnn_track.control.inputs import ControllerInput, StateDict
from rnn_track.control.integrator_chain import (
    compute_chain_gains,
    compute_chain_increments,
    discretize_bandwidth,
)
from rnn_track.errors import ArgumentError
from rnn_track.validation import check_float, check_integer, make_buffer

MAX_EXTENDED_STATES = 3


class ADRC(ModelFreeController):
    """G u = (ṙ − K_p e − f̂)/b₀, where an extended state observer estimates f in ẏ = f + b₀ G u.

    y is x for a first-order plant. For a second-order plant it is the measured q̇, and e and ṙ
    are replaced by s = ė + Λe and r̈ − Λė. Each component has one observer, which is driven
    by the input after saturation, so there is no windup.

    Args:
        kp: K_p, the controller bandwidth in rad/s.
        bandwidth: ω in rad/s. All observer poles are at −ω, or at exp(−ω dt) when sampled.
        input_gain: b₀, the assumed ratio of the plant's input gain to the nominal G.
        extended_states: m, from 1 to 3. The observer estimates f and its first m − 1 derivatives,
            so a disturbance that is a polynomial of degree m − 1 is rejected exactly.
        reduced_order: If true, the feedback uses the measured y, which has less phase lag. If
            false, the observer also estimates y and the feedback uses ŷ, which has less noise.
    """

    supports_fractional_order = False  # it predicts the output with an ordinary derivative

    def __init__(
        self,
        kp: float = 10.0,
        bandwidth: float = 5.0,
        input_gain: float = 1.0,
        extended_states: int = 2,
        reduced_order: bool = True,
    ) -> None:
        super().__init__(check_float("kp", kp, exclusive_minimum=0), filter_time=1.0)
        self.bandwidth = make_buffer("bandwidth", bandwidth, exclusive_minimum=0)
        self.input_gain = make_buffer("input_gain", input_gain, exclusive_minimum=0)
        state_count = check_integer("extended_states", extended_states, maximum=MAX_EXTENDED_STATES)
        if not isinstance(reduced_order, bool):
            raise ArgumentError("reduced_order", f"must be true or false, got {reduced_order!r}")
        self.reduced_order = reduced_order
        names = tuple(f"disturbance {index}" for index in range(state_count))
        self.observer_states = names if reduced_order else ("output estimate", *names)

    def forward(self, inputs: ControllerInput) -> Tensor:
        output = inputs.network.select_outputs(inputs.measured.value)
        estimates = self._get_estimates(inputs.state, output)
        if self.reduced_order:
            return (inputs.reference_rate - self.kp * inputs.error - estimates[0]) / self.input_gain
        return (
            inputs.reference_rate - self.kp * (inputs.error + estimates[0]) - estimates[1]
        ) / self.input_gain

    def initialize_observer(self, output: Tensor) -> StateDict:
        return self._make_observer_state(
            [torch.zeros_like(output)] * len(self.observer_states), output
        )

    def compute_observer_rates(self, state: StateDict, output: Tensor, effect: Tensor) -> StateDict:
        estimates = self._get_estimates(state, output)
        gains = compute_chain_gains(self.bandwidth, len(estimates))
        if self.reduced_order:
            # The innovation is ẏ − b₀ G u − f̂. The change of coordinates absorbs its term ẏ.
            innovation = -self.input_gain * effect - estimates[0]
            rates = compute_chain_increments(estimates, gains, innovation)
        else:
            rates = compute_chain_increments(estimates, gains, -estimates[0])
            rates[0] = rates[0] + self.input_gain * effect
        return dict(zip(self.observer_states, rates, strict=True))

    def update_observer(
        self, state: StateDict, previous: Tensor, output: Tensor, effect: Tensor, interval: Tensor
    ) -> StateDict:
        estimates = self._get_estimates(state, previous)
        gains = compute_chain_gains(discretize_bandwidth(self.bandwidth, interval), len(estimates))
        # The integral of f over the interval, which is exact under a zero-order hold.
        integral = torch.where(interval > 0, output - previous, 0.0)
        integral = integral - interval * self.input_gain * effect
        if self.reduced_order:
            innovation = integral - interval * estimates[0]
            increments = compute_chain_increments(estimates, gains, innovation, interval)
        else:
            # A current observer: predict, then correct with the gains A⁻¹L of the predictor form.
            innovation = integral - interval * estimates[1] - estimates[0]
            gains = [interval * gain for gain in gains]
            for index in reversed(range(len(gains) - 1)):
                gains[index] = gains[index] - interval * gains[index + 1]
            increments = compute_chain_increments(estimates, gains, innovation, interval)
            increments[0] = increments[0] - integral
        updated = [value + change for value, change in zip(estimates, increments, strict=True)]
        return self._make_observer_state(updated, output)

    def _compute_offsets(self, output: Tensor) -> list[Tensor]:
        """Return the estimates minus the states: L y at reduced order, and else (−y, 0, …)."""
        state_count = len(self.observer_states)
        if self.reduced_order:
            return [gain * output for gain in compute_chain_gains(self.bandwidth, state_count)]
        return [-output, *[torch.zeros_like(output)] * (state_count - 1)]

    def _get_estimates(self, state: StateDict, output: Tensor) -> list[Tensor]:
        """Return f̂ and its derivatives, preceded by ŷ − y at full order."""
        pairs = zip(self.observer_states, self._compute_offsets(output), strict=True)
        return [state[name] + offset for name, offset in pairs]

    def _make_observer_state(self, estimates: list[Tensor], output: Tensor) -> StateDict:
        """Invert `_get_estimates`."""
        triples = zip(self.observer_states, estimates, self._compute_offsets(output), strict=True)
        return {name: estimate - offset for name, estimate, offset in triples}
