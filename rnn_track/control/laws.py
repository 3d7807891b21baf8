"""Adaptation laws. Each cancels the term −eᵀW̃φ of V̇; docs/laws.md has the proofs.

Shapes: weights (..., n, m), error (..., n), features (..., m). Nodes adapt independently.
"""

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import AdaptationSignals, StateDict
from rnn_track.control.inverse_model import TINY
from rnn_track.errors import InputError
from rnn_track.networks import Model
from rnn_track.systems.algebra import compute_squared_norm, outer
from rnn_track.systems.derived import derived_attribute
from rnn_track.systems.plant import call_with_cloned_arguments
from rnn_track.typing import TensorLike
from rnn_track.validation import make_buffer

MAX_COVARIANCE_ENTRIES = 4_000_000
PROJECTION_BOUNDARY = 1.1  # relative to the radius


class Law(nn.Module):
    """Base class of the adaptation laws.

    A law whose only state is Ŵ defines `forward(weights, error, features)`, which returns dŴ/dt.
    A law with other states overrides `initial`, `rates` and `estimate`.

    Attributes:
        monotone: Whether V is non-increasing, if W* exists and there is no disturbance.
        robust: Whether the weights stay bounded under a bounded disturbance.
        requires_memoryless_error: Whether the proof needs ė = −ke − W̃φ, with no other terms.
        compensates: Whether it also models the actuator, through `compute_compensation`.
        adds_feedback: Whether its states are part of the feedback loop at the crossover frequency.
            If not, the delay margin is computed with them held constant.
        filters: The states that also evolve before `start`.
        supports_fractional_order: Whether its design holds in a loop with Caputo derivatives.
    """

    monotone = False
    robust = False
    requires_memoryless_error = False
    compensates = False
    adds_feedback = True
    filters: tuple[str, ...] = ()
    supports_fractional_order = True

    def configure_for_network(self, network: Model, noisy: bool) -> None:
        """Called once by the tracker, with its network and whether the measurements are noisy."""

    def initial(self, weights: Tensor, output: Tensor) -> StateDict:
        """Return the law's initial states.

        Args:
            weights: The network's weights, shape (..., n, m).
            output: The first measurement of x, or of q̇ for a second-order plant, shape (..., n).
        """
        return {"weights": weights}

    def estimate(self, state: StateDict, initial: Tensor) -> Tensor:
        """Return the Ŵ that the controller uses, from the states and the `initial` weights."""
        return state["weights"]

    def rates(self, state: StateDict, signals: AdaptationSignals) -> StateDict:
        """Return the time derivative of each state of `initial`."""
        return {
            "weights": call_with_cloned_arguments(
                self, state["weights"], signals.error, signals.features
            )
        }

    def get_state_orders(self) -> dict[str, float]:
        """Return the order of the Caputo derivative of each state that has one, by its key."""
        return {}

    def get_plant_weights(self, state: StateDict, initial: Tensor) -> Tensor:
        """Return the law's best estimate of W*, which `ClosedLoop.adopt` stores."""
        return self.estimate(state, initial)

    def get_feedback_gains(self) -> dict[str, Tensor | float | None]:
        """Return the settings that act as loop gains, by name, for a divergence message."""
        names = ("gain", "covariance") if self.adds_feedback else ()
        return {name: getattr(self, name, None) for name in names}

    def initialize_compensation(self, output: Tensor) -> StateDict:
        """Return the states of `compute_compensation`, for an output of shape (..., n)."""
        return {}

    def compute_compensation(
        self, state: StateDict, demand: Tensor, learned_dynamics: Tensor, kp: Tensor
    ) -> tuple[Tensor, StateDict]:
        """Return a term to add to the controller's G u, and the rates of its states.

        Args:
            state: The tracker's states.
            demand: ṙ − f₀(r), or r̈ − f₀(r), shape (..., n).
            learned_dynamics: Ŵφ(r), shape (..., n).
            kp: The controller's proportional gain.
        """
        raise NotImplementedError

    def compute_lyapunov_term(self, state: StateDict, ideal_weights: Tensor) -> Tensor:
        """Return V_law for W* = `ideal_weights`. Required if the law is monotone."""
        raise NotImplementedError

    def is_monotone_for(self, ideal_weights: Tensor, initial: Tensor) -> bool:
        """Return whether W* meets the assumptions of the proof that V is non-increasing."""
        return self.monotone


class Frozen(Law):
    """dŴ/dt = 0, for a known or pretrained model."""

    robust = True

    def initial(self, weights: Tensor, output: Tensor) -> StateDict:
        return {}

    def estimate(self, state: StateDict, initial: Tensor) -> Tensor:
        return initial

    def rates(self, state: StateDict, signals: AdaptationSignals) -> StateDict:
        return {}

    def compute_lyapunov_term(self, state: StateDict, ideal_weights: Tensor) -> Tensor:
        return ideal_weights.new_zeros(())

    def is_monotone_for(self, ideal_weights: Tensor, initial: Tensor) -> bool:
        return torch.allclose(initial, ideal_weights, rtol=1e-10, atol=1e-10)


class Gradient(Law):
    """dŴ/dt = γ e φᵀ, with four robust modifications that can be combined.

    Args:
        gain: The adaptation gain γ.
        leakage: σ of the σ-modification, which adds −σŴ.
        e_modification: ν of the e-modification, which adds −ν|e|Ŵ.
        radius: Projection keeps ‖Ŵ‖ below 1.1 · radius. None disables it.
        dead_zone: δ. Only the part of |e| that exceeds δ drives the weights.
    """

    def __init__(
        self,
        gain: float = 100.0,
        leakage: float = 0.0,
        e_modification: float = 0.0,
        radius: float | None = None,
        dead_zone: float = 0.0,
    ) -> None:
        super().__init__()
        self.gain = make_buffer("gain", gain, exclusive_minimum=0)
        self.leakage = make_optional_buffer("leakage", leakage)
        self.e_modification = make_optional_buffer("e_modification", e_modification)
        self.dead_zone = make_optional_buffer("dead_zone", dead_zone)
        self.radius = None if radius is None else make_buffer("radius", radius, exclusive_minimum=0)

    @derived_attribute
    def monotone(self) -> bool:
        return not (self.leakage or self.e_modification or self.dead_zone)

    @derived_attribute
    def robust(self) -> bool:
        return bool(self.leakage or self.e_modification or self.radius)

    @derived_attribute
    def requires_memoryless_error(self) -> bool:
        return bool(self.dead_zone) and not self.robust

    @derived_attribute
    def supports_fractional_order(self) -> bool:
        return not self.dead_zone

    def forward(self, weights: Tensor, error: Tensor, features: Tensor) -> Tensor:
        if self.dead_zone is not None:
            clamped_norm = torch.maximum(_compute_norm(error), self.dead_zone).clamp(min=TINY)
            error = error * (1 - self.dead_zone / clamped_norm)
        rate = outer(self.gain * error, features)
        if self.leakage is not None:
            rate = rate - self.leakage * weights
        if self.e_modification is not None:
            rate = rate - self.e_modification * _compute_norm(error).unsqueeze(-1) * weights
        return rate if self.radius is None else project_rate(rate, weights, self.radius)

    def compute_lyapunov_term(self, state: StateDict, ideal_weights: Tensor) -> Tensor:
        return (state["weights"] - ideal_weights).square().sum() / (2 * self.gain)

    def is_monotone_for(self, ideal_weights: Tensor, initial: Tensor) -> bool:
        return self.monotone and is_within_radius(ideal_weights, self.radius)


def project_rate(rate: Tensor, weights: Tensor, radius: Tensor) -> Tensor:
    """Smoothly remove the outward part of `rate` as ‖weights‖ goes from 1 to 1.1 times `radius`."""
    norm_squared = compute_squared_norm(weights)
    depth = ((norm_squared / radius**2 - 1) / (PROJECTION_BOUNDARY**2 - 1)).clamp(min=0)
    outward_rate = (weights * rate).sum((-2, -1), keepdim=True).clamp(min=0)
    return rate - depth * outward_rate / torch.maximum(norm_squared, radius**2) * weights


def check_covariance_size(law_name: str, network: Model) -> None:
    """Reject a network whose covariance matrices would exceed `MAX_COVARIANCE_ENTRIES`."""
    entry_count = network.weights[..., 0, :].numel() * network.count
    if entry_count > MAX_COVARIANCE_ENTRIES:
        raise InputError(
            f"law={law_name} needs {entry_count:,} covariance entries for network.features "
            f"({network.count}² per node), and the limit is {MAX_COVARIANCE_ENTRIES:,}. "
            "Use fewer features, or law=gradient"
        )


def make_optional_buffer(name: str, value: TensorLike) -> Tensor | None:
    """Return a non-negative scalar buffer, or None for 0 so that its term is omitted.

    An `nn.Parameter` is returned even if it is 0, since training changes it.
    """
    buffer = make_buffer(name, value, minimum=0)
    return buffer if isinstance(buffer, nn.Parameter) or buffer > 0 else None


def is_within_radius(weights: Tensor, radius: Tensor | None) -> bool:
    """Return whether ‖weights‖ ≤ radius at every node. None is an infinite radius."""
    return radius is None or bool((compute_squared_norm(weights) <= radius**2).all())


def _compute_norm(error: Tensor) -> Tensor:
    return torch.linalg.vector_norm(error, dim=-1, keepdim=True)
