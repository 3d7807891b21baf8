"""Composite adaptation, driven by the tracking and prediction errors. See docs/laws.md."""

import torch
from torch import Tensor

from rnn_track.control.inputs import AdaptationSignals, StateDict
from rnn_track.control.inverse_model import TINY
from rnn_track.control.laws import (
    Law,
    check_covariance_size,
    is_within_radius,
    make_optional_buffer,
)
from rnn_track.control.supervision import compute_power
from rnn_track.networks import Model
from rnn_track.systems.algebra import (
    compute_inverse_quadratic_form,
    compute_squared_norm,
    matvec,
    outer,
)
from rnn_track.systems.derived import derived_attribute
from rnn_track.validation import make_buffer

AUTO_FORGETTING = 0.5
MAX_AUTO_FORGETTING_FEATURES = 32
AVERAGING_TIME = 200  # of the ridge's running means, in units of 1/bandwidth
REMOVED_OFFSET_FRACTION = 0.9


class Composite(Law):
    """Ŵ = S + F, where S is a least-squares estimate and F a gradient term with leakage.

        y = ω(x − x_f) − g_f      x_f, g_f, φ_f are x, f₀ + Gu, φ low-pass filtered at ω
        ε = Sφ_f − y
        Ṡ = (e φᵀ − ρ ε φ_fᵀ − leakage terms) P
        Ṗ = q(p₀I − P) + α(P − P²/p₀) − ρ P φ_f φ_fᵀ P,      P(0) = p₀I
        Ḟ = γ e φᵀ − σF

    S converges to the plant's weights, and F compensates what the features cannot represent.

    Args:
        gain: γ. With 0, there is no F.
        leakage: σ.
        trust: ρ, the weight of the prediction error ε.
        covariance: p₀, the initial value and upper bound of P.
        forgetting: α. It costs m³ operations for m features, and keeps its convergence rate under
            weak excitation. "auto" is 0.5 for up to 32 features that are not redundant, else 0.
        drift: q. Like α, it raises P so that S follows a time-varying plant, at m² operations.
        bandwidth: ω in rad/s.
        ridge: With redundant features or noisy measurements, S leaks towards S(0) at this rate
            times the fraction of y that the model does not explain.
        radius: S leaks towards 0 once ‖S‖ exceeds this. None disables that term.
    """

    monotone = True
    supports_fractional_order = False  # its regression filters an ordinary derivative
    filters = ("filtered output", "filtered model", "filtered features", "offset", "power")

    def __init__(
        self,
        gain: float = 10.0,
        leakage: float = 0.5,
        trust: float = 100.0,
        covariance: float = 1.0,
        forgetting: float | str = "auto",
        drift: float = 0.001,
        bandwidth: float = 20.0,
        ridge: float = 0.002,
        radius: float | None = 1e6,
    ) -> None:
        super().__init__()
        self.gain = make_optional_buffer("gain", gain)
        self.leakage = make_buffer("leakage", leakage, minimum=0)
        self.trust = make_buffer("trust", trust, exclusive_minimum=0)
        self.covariance = make_buffer("covariance", covariance, exclusive_minimum=0)
        self.has_auto_forgetting = forgetting == "auto"
        self.forgetting = make_optional_buffer(
            "forgetting", AUTO_FORGETTING if self.has_auto_forgetting else forgetting
        )
        self.drift = make_optional_buffer("drift", drift)
        self.bandwidth = make_buffer("bandwidth", bandwidth, exclusive_minimum=0)
        self.ridge = make_optional_buffer("ridge", ridge)
        self.radius = None if radius is None else make_buffer("radius", radius, exclusive_minimum=0)
        self.applies_ridge = False

    @derived_attribute
    def robust(self) -> bool:
        has_leakage = self.radius and (self.leakage or not self.gain)
        return bool(has_leakage and (self.forgetting or self.drift))

    def configure_for_network(self, network: Model, noisy: bool) -> None:
        check_covariance_size("composite", network)
        self.applies_ridge = self.ridge is not None and (noisy or network.is_redundant)
        is_large = network.count > MAX_AUTO_FORGETTING_FEATURES
        if self.has_auto_forgetting and (network.is_redundant or is_large):
            self.forgetting = None

    def initial(self, weights: Tensor, output: Tensor) -> StateDict:
        *nodes, _, feature_count = weights.shape
        state = {
            "slow weights": weights,
            "covariance": self._make_prior_covariance(feature_count).expand(*nodes, -1, -1).clone(),
            "filtered output": output,
            "filtered model": torch.zeros_like(output),
            "filtered features": weights.new_zeros(*nodes, feature_count),
        }
        if self.applies_ridge:
            state["offset"] = torch.zeros_like(output)
            state["power"] = torch.zeros_like(output[..., :1])
        if self.gain is not None:
            state["fast weights"] = torch.zeros_like(weights)
        return state

    def estimate(self, state: StateDict, initial: Tensor) -> Tensor:
        slow_weights = state["slow weights"]
        return slow_weights if self.gain is None else slow_weights + state["fast weights"]

    def get_plant_weights(self, state: StateDict, initial: Tensor) -> Tensor:
        return state["slow weights"]

    def rates(self, state: StateDict, signals: AdaptationSignals) -> StateDict:
        error = signals.error
        features = signals.features
        slow_weights = state["slow weights"]
        covariance = state["covariance"]
        regressor = state["filtered features"]
        rates = {
            "filtered output": self.bandwidth * (signals.output - state["filtered output"]),
            "filtered model": self.bandwidth * (signals.explained - state["filtered model"]),
            "filtered features": self.bandwidth * (features - regressor),
        }
        regressand = rates["filtered output"] - state["filtered model"]
        residual = matvec(slow_weights, regressor) - regressand
        update = outer(error, features) - outer(self.trust * residual, regressor)
        if self.radius is not None:
            excess = (compute_squared_norm(slow_weights) / self.radius**2 - 1).clamp(min=0)
            update = update - excess / self.covariance * slow_weights
        if self.applies_ridge and self.ridge is not None:
            # Most of a constant offset is removed, or it would disable the ridge at a set point.
            signal_power = compute_power(regressand - REMOVED_OFFSET_FRACTION * state["offset"])
            averaging_rate = self.bandwidth / AVERAGING_TIME
            rates["offset"] = averaging_rate * (regressand - state["offset"])
            rates["power"] = averaging_rate * (signal_power - state["power"])
            residual_power = compute_power(residual)
            residual_fraction = residual_power / (residual_power + state["power"].abs() + 1e-30)
            ridge_rate = (self.trust * self.ridge * residual_fraction).unsqueeze(-2)
            update = update - ridge_rate * (slow_weights - signals.prior)
        direction = matvec(covariance, regressor)
        rates["slow weights"] = update @ covariance
        growth = self._compute_covariance_growth(covariance)
        rates["covariance"] = growth - outer(self.trust * direction, direction)
        if self.gain is not None:
            decay = self.leakage * state["fast weights"]
            rates["fast weights"] = outer(self.gain * error, features) - decay
        return rates

    def _compute_covariance_growth(self, covariance: Tensor) -> Tensor | float:
        """Return q(p₀I − P) + α(P − P²/p₀)."""
        rate: Tensor | float = 0.0
        if self.drift is not None:
            rate = self.drift * (self._make_prior_covariance(covariance.shape[-1]) - covariance)
        if self.forgetting is not None:
            # Forgetting would amplify any asymmetry that rounding leaves in P.
            symmetric = (covariance + covariance.mT) / 2
            rate = rate + self.forgetting * (symmetric - symmetric @ symmetric / self.covariance)
        return rate

    def _make_prior_covariance(self, feature_count: int) -> Tensor:
        return self.covariance * torch.eye(feature_count, dtype=torch.float64)

    def compute_lyapunov_term(self, state: StateDict, ideal_weights: Tensor) -> Tensor:
        weight_error = state["slow weights"] - ideal_weights
        slow_term = compute_inverse_quadratic_form(state["covariance"], weight_error.mT) / 2
        if self.gain is None:
            return slow_term
        return slow_term + state["fast weights"].square().sum() / (2 * self.gain.clamp(min=TINY))

    def is_monotone_for(self, ideal_weights: Tensor, initial: Tensor) -> bool:
        has_ridge = self.applies_ridge and self.ridge
        return is_within_radius(ideal_weights, self.radius) and not has_ridge
