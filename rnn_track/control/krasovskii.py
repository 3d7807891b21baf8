"""The integral terms of the Lyapunov–Krasovskii functional."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.solve import Past
from rnn_track.systems.delays import Delay, Gamma
from rnn_track.systems.past import make_derived_past


class KrasovskiiFunctional(nn.Module):
    """Σₖ 1/(2(1 − μₖ)) ∫ |e|² ds over the last τₖ time units, for any kind of delay.

    With the running integral E = ∫₀ᵗ |e|² ds as a state, each term is E − Dₖ[E], which has the
    solver's accuracy. E is a scalar, or one value per component if a delay is per connection.

    Args:
        delays: The delays Dₖ of the features.
        initial_error: e(0), which is also the error before t = 0, shape (..., n).
    """

    def __init__(self, delays: Sequence[Delay], initial_error: Tensor) -> None:
        super().__init__()
        self.delays: Any = nn.ModuleList(delays)
        self.is_per_component = any(delay.connections for delay in delays)
        self.has_kernels = any(isinstance(module, Gamma) for module in self.delays.modules())
        self.initial_rate = nn.Buffer(self.compute_rate(initial_error), persistent=False)

    def compute_rate(self, error: Tensor) -> Tensor:
        """Return Ė."""
        squares = error.square()
        if self.is_per_component:
            return squares.reshape(-1, error.shape[-1]).sum(0)
        return squares.sum().unsqueeze(0)

    def forward(self, t: Tensor, integral: Tensor, past: Past) -> Tensor:
        def read_integral(lag: Any, index: Tensor | None) -> Tensor:
            # E is stored as 0 before t = 0, although the error there is the constant e(0).
            time_before_start = (t - lag).clamp(max=0)
            if index is None:
                return past(lag) + time_before_start.unsqueeze(-1) * self.initial_rate
            return past(lag, index=index) + time_before_start * self.initial_rate[index]

        extended_past = make_derived_past(past, "whole", read_integral)
        terms = [
            (integral - delay(t, integral, extended_past)).sum()
            / (2 * (1 - delay.compute_rate_bound()))
            for delay in self.delays
        ]
        return torch.stack(terms).sum()
