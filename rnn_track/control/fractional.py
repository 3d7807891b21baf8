"""Control with Caputo derivatives. docs/fractional-control.md has the proof."""

from typing import override

import torch
from torch import Tensor, nn

from rnn_track.control.controllers import Direct
from rnn_track.control.inputs import ReferenceSample, StateDict
from rnn_track.control.laws import Gradient
from rnn_track.errors import ArgumentError
from rnn_track.systems.fractional import check_fractional_order

REFERENCE_RATE_STATE = "reference rate"


class FractionalPID(Direct):
    """G u = Dᵅr − f̂(x) − K_p e − K_i z − K_d (e − w)/T_f: `Direct` with fractional PID terms.

    With Caputo derivatives, D^λ z = e and D^μ w = (e − w)/T_f. The transfer function of the
    feedback is K_p + K_i/s^λ + K_d s^μ/(T_f s^μ + 1). α is the plant's `fractional_order`, or 1.

    Args:
        kp: The proportional gain K_p, above 0.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: T_f, in units of time to the power μ.
        integral_order: λ, in (0, 1].
        derivative_order: μ, in (0, 1].
    """

    def __init__(
        self,
        kp: float = 10.0,
        ki: float = 10.0,
        kd: float = 0.5,
        filter_time: float = 0.1,
        integral_order: float = 0.9,
        derivative_order: float = 0.9,
    ) -> None:
        super().__init__(kp, ki, kd, filter_time)
        self._orders = {
            "integral": check_fractional_order("integral_order", integral_order).item(),
            "filtered error": check_fractional_order("derivative_order", derivative_order).item(),
        }

    @override
    def get_state_orders(self) -> dict[str, float]:
        return {name: self._orders[name] for name in self.initialize_pid_state(self.kp)}


class FractionalGradient(Gradient):
    """D^β Ŵ = γ e φᵀ: the gradient law with a Caputo derivative.

    Args:
        gain: The adaptation gain γ.
        fractional_order: β, in (0, 1].
    """

    def __init__(self, gain: float = 20.0, fractional_order: float = 0.9) -> None:
        super().__init__(gain)
        self._order = check_fractional_order("fractional_order", fractional_order).item()

    @override
    def get_state_orders(self) -> dict[str, float]:
        return {"weights": self._order}


class FractionalReferenceRate(nn.Module):
    """Dᵅr for the plant's order α, from the rate Dᵝr of a reference of order β ≥ α.

    Dᵅr is the fractional integral of Dᵝr of order β − α. That is the state q of
    D^(β − α) q = Dᵝr with q(0) = 0, so the solver computes it.

    Args:
        plant_order: α, in the shape of the plant's state.
        reference_order: β, in the same shape. It is 1 for a signal.
    """

    def __init__(self, plant_order: Tensor, reference_order: Tensor) -> None:
        super().__init__()
        if (reference_order < plant_order).any():
            raise ArgumentError(
                "reference.fractional_order",
                "must be at least plant.fractional_order in every component, or else the input "
                "that tracks it is unbounded at t = 0",
            )
        self._is_integrated = reference_order > plant_order
        self.state_order = torch.where(self._is_integrated, reference_order - plant_order, 1.0)

    def make_initial_state(self) -> StateDict:
        return {REFERENCE_RATE_STATE: torch.zeros_like(self.state_order)}

    def forward(self, state: StateDict, reference: ReferenceSample) -> ReferenceSample:
        """Return `reference` with the rate Dᵅr, and with the rate of q among its `rates`."""
        integral = state[REFERENCE_RATE_STATE]
        return reference._replace(
            rate=torch.where(self._is_integrated, integral, reference.rate),
            rates=reference.rates | {REFERENCE_RATE_STATE: reference.rate.expand_as(integral)},
        )
