"""L1 adaptive control. docs/baselines.md gives the transfer functions."""

import torch
from torch import Tensor

from rnn_track.control.controllers import ModelFreeController
from rnn_track.control.inputs import ControllerInput, StateDict
from rnn_track.control.integrator_chain import (
    compute_chain_gains,
    compute_chain_increments,
    discretize_bandwidth,
)
from rnn_track.validation import check_float, check_integer, make_buffer

MAX_FILTER_ORDER = 3


class L1(ModelFreeController):
    """G u = (ṙ − K_p e − C(s) σ̂)/b₀, with a state predictor and piecewise-constant adaptation.

        dŷ/dt = b₀ G u + σ̂ − a (ŷ − y)
        σ̂ = −a (ŷ − y)/(exp(a T) − 1)
        C(s) = 1 − (s/(s + ω))ᵐ

    y is x for a first-order plant. For a second-order plant it is the measured q̇, and e and ṙ
    are replaced by s = ė + Λe and r̈ − Λė. The predictor is driven by the input after saturation,
    so there is no windup.

    Args:
        kp: K_p, the bandwidth of the reference model in rad/s.
        bandwidth: ω of the low-pass filter C, in rad/s.
        input_gain: b₀, the assumed ratio of the plant's input gain to the nominal G.
        filter_order: m, from 1 to 3. With 1, C(s) = ω/(s + ω).
        predictor_gain: a in rad/s. σ̂ converges to exp(−a T) times a constant disturbance.
        adaptation_time: T in a continuous loop, where σ̂ follows the same formula without being
            held. A sampled controller holds σ̂ between samples, and T is its sample interval.
    """

    supports_fractional_order = False  # it predicts the output with an ordinary derivative

    def __init__(
        self,
        kp: float = 10.0,
        bandwidth: float = 10.0,
        input_gain: float = 1.0,
        filter_order: int = 1,
        predictor_gain: float = 0.1,
        adaptation_time: float = 0.005,
    ) -> None:
        super().__init__(check_float("kp", kp, exclusive_minimum=0), filter_time=1.0)
        self.bandwidth = make_buffer("bandwidth", bandwidth, exclusive_minimum=0)
        self.input_gain = make_buffer("input_gain", input_gain, exclusive_minimum=0)
        self.predictor_gain = make_buffer("predictor_gain", predictor_gain, exclusive_minimum=0)
        self.adaptation_time = make_buffer("adaptation_time", adaptation_time, exclusive_minimum=0)
        state_count = check_integer("filter_order", filter_order, maximum=MAX_FILTER_ORDER)
        self.filter_states = tuple(f"disturbance {index}" for index in range(state_count))
        self.observer_states = ("output estimate", *self.filter_states)

    def forward(self, inputs: ControllerInput) -> Tensor:
        return (
            inputs.reference_rate - self.kp * inputs.error - inputs.state["disturbance 0"]
        ) / self.input_gain

    def initialize_observer(self, output: Tensor) -> StateDict:
        filtered = {name: torch.zeros_like(output) for name in self.filter_states}
        return {"output estimate": output} | filtered

    def compute_observer_rates(self, state: StateDict, output: Tensor, effect: Tensor) -> StateDict:
        correction = self.predictor_gain * (output - state["output estimate"])
        disturbance = correction / torch.expm1(self.predictor_gain * self.adaptation_time)
        filtered = [state[name] for name in self.filter_states]
        gains = compute_chain_gains(self.bandwidth, len(filtered))
        filter_rates = compute_chain_increments(filtered, gains, disturbance - filtered[0])
        predictor_rate = self.input_gain * effect + disturbance + correction
        return dict(zip(self.observer_states, [predictor_rate, *filter_rates], strict=True))

    def update_observer(
        self, state: StateDict, previous: Tensor, output: Tensor, effect: Tensor, interval: Tensor
    ) -> StateDict:
        # The held σ̂ cancels the previous ŷ − y exactly, so with y interpolated linearly the
        # predictor's solution depends only on the integral of the disturbance over this interval.
        integral = torch.where(interval > 0, output - previous, 0.0)
        integral = integral - interval * self.input_gain * effect
        attenuation = discretize_bandwidth(self.predictor_gain, interval) / self.predictor_gain
        updated = {"output estimate": output - attenuation * integral}

        filtered = [state[name] for name in self.filter_states]
        gains = compute_chain_gains(discretize_bandwidth(self.bandwidth, interval), len(filtered))
        # interval · (σ̂ − C σ̂)
        innovation = torch.exp(-self.predictor_gain * interval) * integral - interval * filtered[0]
        increments = compute_chain_increments(filtered, gains, innovation, interval)
        for name, increment in zip(self.filter_states, increments, strict=True):
            updated[name] = state[name] + increment
        return updated
