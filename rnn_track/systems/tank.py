"""A nonlinear process with a dead time and an unmeasured state."""

import torch
from torch import Tensor, nn

from rnn_track.solve import Past
from rnn_track.validation import make_buffer


class Tank(nn.Module):
    """A draining tank, filled by an equal-percentage valve through a long pipe.

        T q̇ = ½ · 3^u(t − θ) − q        ḣ = 2 (q − √h)        y = h

    The state is (flow q, level h), and the tank's time constant is √h. The static gain changes
    by a factor of 9 over 0 ≤ u ≤ 1.

    Args:
        dead_time: θ.
        valve_time: T, the valve's time constant.
    """

    history = (0.75**0.5, 0.75)  # the equilibrium for u = ½

    def __init__(self, dead_time: float = 1.0, valve_time: float = 0.2) -> None:
        super().__init__()
        self.dead_time = make_buffer("dead_time", dead_time, (1,), minimum=0)
        self.valve_time = make_buffer("valve_time", valve_time, exclusive_minimum=0)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        """Return ẋ. `u` is the input after the dead time, shape (..., 1)."""
        flow, level = x.unbind(-1)
        flow_rate = (0.5 * 3 ** u[..., 0] - flow) / self.valve_time
        return torch.stack([flow_rate, 2 * (flow - level.clamp(min=0).sqrt())], -1)

    def output(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the level, shape (..., 1)."""
        return x[..., 1:]
