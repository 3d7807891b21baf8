"""Impulsive control. docs/impulsive.md has the condition for synchronization."""

import torch
from torch import Tensor

from rnn_track.control.controllers import ModelFreeController
from rnn_track.control.inputs import CONTROLLER_STATE_PREFIX, ControllerInput, StateDict
from rnn_track.validation import check_float, make_buffer

IMPULSE_STATE = CONTROLLER_STATE_PREFIX + "impulse"


class Impulsive(ModelFreeController):
    """x ← x − μe at each multiple of h, with u = 0 in between: impulsive synchronization.

    e is the measured error. A run records the last impulse −μe as `controller_impulse`, and its
    mean over the interval, −μe/h, as `control`.

    Args:
        gain: μ, a number between 0 and 2. An impulse multiplies the error by 1 − μ.
        interval: h, the time between impulses.
    """

    filters = (IMPULSE_STATE,)

    def __init__(self, gain: float = 0.8, interval: float = 0.1) -> None:
        super().__init__(kp=0.0)
        self.gain = make_buffer("gain", gain, exclusive_minimum=0, maximum=2)
        self._interval = check_float("interval", interval, exclusive_minimum=0)

    @property
    def interval(self) -> float:
        """h. It is read-only, since a `Solver` copies the period of an event."""
        return self._interval

    def initialize_state(self, output: Tensor) -> StateDict:
        return {"impulse": torch.zeros_like(output)}

    def compute_state_rates(self, inputs: ControllerInput, error: Tensor) -> StateDict:
        return {"impulse": torch.zeros_like(error)}

    def forward(self, inputs: ControllerInput) -> Tensor:
        return torch.zeros_like(inputs.error)

    def compute_impulse(self, error: Tensor) -> Tensor:
        """Return the jump of x for the measured `error`, shape (..., n)."""
        return -self.gain * error
