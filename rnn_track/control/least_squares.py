"""The default law: least squares on the plant's inverse. docs/feedforward.md derives it."""

import copy

import torch
from torch import Tensor

from rnn_track.control import supervision
from rnn_track.control.inputs import AdaptationSignals, StateDict
from rnn_track.control.inverse_model import fit_actuator
from rnn_track.control.laws import Law, check_covariance_size
from rnn_track.networks import Model
from rnn_track.systems.algebra import matvec, outer
from rnn_track.validation import make_buffer

DEFAULT_BANDWIDTH = 20.0  # for a controller with kp = 0
MAX_BANDWIDTH_PER_SAMPLE = 0.5
# Rates and times below are in units of the bandwidth ω.
MAX_LEARNING_RATE = 2.0
MIN_NOISE_VARIANCE = 1e-6
OFFSET_PROCESS_NOISE = 0.75
OFFSET_DECAY = 0.01
ACTUATOR_FORGETTING = 0.001
DERIVATIVE_FILTER_TIME = 0.1


class LeastSquares(Law):
    """Fit a = c·y + τ·d − Sψ at the measured state, and invert the plant along the reference.

        y = Q[ẋ − f₀],  a = Q[Gu],  ψ = (Q[φ(x)], 1),  d = s a/(1 + (τ + T)s),  Q = (ω/(s + ω))²
        Ẇ = ω [g (Y − Wψ)(Pψ)ᵀ − (W − W(0))Λ],       Y = (y, a, d),  g = γ/(R + ψᵀPψ/2)
        Ṗ = ω [N − ΛP − PΛ − g PψψᵀP]

    This is a Kalman filter whose prediction error decays no faster than 2ω. R is the fraction of
    the input left unexplained, and γ falls from 1 to 0 when the tracking error is large. The
    last entry of ψ carries an offset that follows disturbances.
    `fit_actuator` gives the inverse input gain c and the lag τ from the innovations Y − Wψ. The
    applied (S, c, τ) follow the fit at the rate ω/(1 + backoff·ρ²), where ρ is the fraction of the
    tracking error that oscillates. Ŵ = S/c. The tracking error drives no weight.

    Args:
        gain: P(0) for each feature. A lower value keeps the weights nearer to their initial values.
        drift: The variance that a weight gains in the time 1/ω, relative to `gain`.
        ridge: The weight of the prior on c and τ.
        backoff: How much an oscillating error slows the applied model.
        bandwidth: ω. None is the controller's kp, so that the law scales with the feedback loop.
        radius: The bound on each entry of S.
    """

    robust = True
    compensates = True
    supports_fractional_order = False  # its regression filters an ordinary derivative
    adds_feedback = False  # the applied model stops changing while the loop oscillates
    filters = (
        "filtered output",
        "filtered signals",
        "regressand",
        "filtered features",
        "regressor",
    )

    # A sampled controller sets these on a copy: see `make_discrete_law`.
    sample_time = 0.0
    interval: Tensor | float = 0.0
    time_since_output: Tensor | float = 0.0
    min_drift: Tensor | float = 0.0

    def __init__(
        self,
        gain: float = 50.0,
        drift: float = 5e-8,
        ridge: float = 0.2,
        backoff: float = 100.0,
        bandwidth: float | None = None,
        radius: float = 1e9,
    ) -> None:
        super().__init__()
        self.gain = make_buffer("gain", gain, exclusive_minimum=0)
        self.drift = make_buffer("drift", drift, minimum=0, maximum=0.1)
        self.ridge = make_buffer("ridge", ridge, minimum=0)
        self.backoff = make_buffer("backoff", backoff, minimum=0)
        self.bandwidth = (
            None if bandwidth is None else make_buffer("bandwidth", bandwidth, exclusive_minimum=0)
        )
        self.radius = make_buffer("radius", radius, exclusive_minimum=0)

    def configure_for_network(self, network: Model, noisy: bool) -> None:
        check_covariance_size("least_squares", network)

    def make_discrete_law(
        self, sample_time: float, elapsed: Tensor, epsilon: Tensor
    ) -> LeastSquares:
        """Return the law whose Euler step over its `interval` is an implicit step of this one.

        Args:
            sample_time: The nominal time between calls. The zero-order hold delays u by half.
            elapsed: The time since the last output, over which the feedforward is differentiated.
            epsilon: The machine epsilon of the arithmetic.
        """
        law = copy.copy(self)
        law.sample_time = sample_time
        law.interval = sample_time
        law.time_since_output = elapsed
        # With less process noise than rounding error, P would lose its positive definiteness.
        law.min_drift = 4 * epsilon / sample_time
        return law

    def compute_bandwidth(self, kp: Tensor | float) -> Tensor:
        """Return ω, for a controller with the proportional gain `kp`."""
        bandwidth = self.bandwidth
        if bandwidth is None:
            kp = torch.as_tensor(kp)
            bandwidth = torch.where(kp > 0, kp, DEFAULT_BANDWIDTH)
        if not self.sample_time:
            return bandwidth
        return bandwidth.clamp(max=MAX_BANDWIDTH_PER_SAMPLE / self.sample_time)

    def initial(self, weights: Tensor, output: Tensor) -> StateDict:
        *nodes, output_count, feature_count = weights.shape
        variances = _append_constant(self.gain.expand(feature_count), 0.0)
        return supervision.initialize_statistics(output) | {
            "filtered output": output,
            "filtered signals": output.new_zeros(*nodes, 2, output_count),
            "regressand": output.new_zeros(*nodes, 2, output_count),
            "filtered features": output.new_zeros(*nodes, feature_count),
            "regressor": output.new_zeros(*nodes, feature_count),
            "lagged effect": torch.zeros_like(output),
            "regression weights": _make_prior_mean(weights),
            "covariance": _make_diagonal(variances).expand(*nodes, -1, -1).clone(),
            "gram matrix": output.new_zeros(*nodes, 3, 3, output_count),
            "applied weights": _append_constant(weights, 0.0),
            "inverse gain": torch.ones_like(output),
            "actuator lag": torch.zeros_like(output),
        }

    def estimate(self, state: StateDict, initial: Tensor) -> Tensor:
        return state["applied weights"][..., :-1] / state["inverse gain"][..., None]

    def rates(self, state: StateDict, signals: AdaptationSignals) -> StateDict:
        bandwidth = self.compute_bandwidth(signals.kp)
        rate, effect = state["regressand"].unbind(-2)
        lag = bandwidth * state["actuator lag"]
        lag_time = lag + DERIVATIVE_FILTER_TIME + bandwidth * self.interval
        slope = (effect - state["lagged effect"]) / lag_time
        regressor = _append_constant(state["regressor"], 1.0)
        regressands = torch.stack([rate, effect, slope], -2)
        weights = state["regression weights"]
        innovations = regressands - (weights * regressor[..., None, None, :]).sum(-1)

        rates = self._compute_filter_rates(state, signals, bandwidth)
        rates |= self._compute_kalman_rates(state, regressor, innovations, signals, bandwidth)
        rates["lagged effect"] = slope

        fitted_gain, fitted_lag = fit_actuator(state["gram matrix"], self.ridge)
        # The coefficients of (y, a, d) in the model's residual.
        coefficients = torch.stack([fitted_gain, -torch.ones_like(fitted_gain), fitted_lag], -2)
        fitted_weights = (coefficients[..., None] * weights).sum(-3)
        fitted_weights = torch.minimum(torch.maximum(fitted_weights, -self.radius), self.radius)
        oscillation = supervision.compute_oscillation_fraction(state)
        update_rate = 1 / (1 + self.backoff * oscillation.square())
        rates["applied weights"] = update_rate[..., None] * (
            fitted_weights - state["applied weights"]
        )
        rates["inverse gain"] = update_rate * (fitted_gain - state["inverse gain"])
        rates["actuator lag"] = update_rate * (fitted_lag - lag) / bandwidth

        prediction = (state["inverse gain"] - 1) * rate + lag * slope
        prediction = prediction - matvec(state["applied weights"], regressor)
        residual = (coefficients * innovations).sum(-2)
        rates |= supervision.compute_statistics_rates(
            state, signals.error, effect, residual, effect - rate, prediction
        )
        return {name: bandwidth * value for name, value in rates.items()}

    def initialize_compensation(self, output: Tensor) -> StateDict:
        return {name: torch.zeros_like(output) for name in ("inverse input", "slow feedforward")}

    def compute_compensation(
        self, state: StateDict, demand: Tensor, learned_dynamics: Tensor, kp: Tensor
    ) -> tuple[Tensor, StateDict]:
        """Apply the feedforward F = v + τv̇ − demand, with v = c·(demand − Ŵφ(r)) − offset.

        Only F minus its running mean is scaled by the confidence α, so a constant load is kept.
        """
        bandwidth = self.compute_bandwidth(kp)
        inverse = (
            state["inverse gain"] * (demand - learned_dynamics) - state["applied weights"][..., -1]
        )
        filter_time = DERIVATIVE_FILTER_TIME / bandwidth + self.time_since_output
        inverse_rate = (inverse - state["inverse input"]) / filter_time
        lead = state["actuator lag"] + self.sample_time / 2
        feedforward = inverse + lead * inverse_rate - demand

        high_pass = feedforward - state["slow feedforward"]
        averaging_time = 1 / (supervision.AVERAGING_RATE * bandwidth) + self.time_since_output
        rates = {"inverse input": inverse_rate, "slow feedforward": high_pass / averaging_time}
        applied = state["slow feedforward"] + supervision.compute_confidence(state) * high_pass
        return applied + learned_dynamics, rates

    def _compute_filter_rates(
        self, state: StateDict, signals: AdaptationSignals, bandwidth: Tensor
    ) -> StateDict:
        """Return the rates of Q's two stages. ω(x − x_f) is the filtered ẋ of the first."""
        applied_effect = signals.explained - signals.known_dynamics
        filter_input = torch.stack(
            [torch.zeros_like(applied_effect) + signals.known_dynamics, applied_effect], -2
        )
        filtered_known_dynamics, filtered_effect = state["filtered signals"].unbind(-2)
        output_change = signals.output - state["filtered output"]
        first_stage = torch.stack(
            [bandwidth * output_change - filtered_known_dynamics, filtered_effect], -2
        )
        return {
            "filtered output": output_change,
            "filtered signals": filter_input - state["filtered signals"],
            "regressand": first_stage - state["regressand"],
            "filtered features": signals.features - state["filtered features"],
            "regressor": state["filtered features"] - state["regressor"],
        }

    def _compute_kalman_rates(
        self,
        state: StateDict,
        regressor: Tensor,
        innovations: Tensor,
        signals: AdaptationSignals,
        bandwidth: Tensor,
    ) -> StateDict:
        """Return the rates of W, of P and of the innovations' Gram matrix."""
        covariance = state["covariance"]
        direction = matvec(covariance, regressor)
        predicted_variance = (regressor * direction).sum(-1, keepdim=True).abs()
        noise_variance = MIN_NOISE_VARIANCE + supervision.compute_residual_fraction(state)
        horizon = 1 / MAX_LEARNING_RATE + bandwidth * self.interval
        gate = supervision.compute_learning_gate(signals.error / signals.error_scale)
        sample_weight = gate / (noise_variance + horizon * predicted_variance)

        is_offset = _append_constant(torch.zeros_like(state["regressor"]), 1.0) > 0
        drift = self.drift + self.min_drift / bandwidth
        decay = torch.where(is_offset, OFFSET_DECAY, drift / 2)
        process_noise = torch.where(
            is_offset, OFFSET_PROCESS_NOISE * gate * noise_variance, drift * self.gain
        )
        # Equal factors keep P symmetric under rounding.
        scaled_direction = sample_weight.sqrt() * direction
        covariance_rate = (
            _make_diagonal(process_noise)
            - (decay[..., :, None] + decay[..., None, :]) * covariance
            - outer(scaled_direction, scaled_direction)
        )
        weighted = sample_weight[..., None] * innovations
        deviation = state["regression weights"] - _make_prior_mean(torch.as_tensor(signals.prior))
        products = weighted[..., :, None, :] * innovations[..., None, :, :]
        return {
            "covariance": covariance_rate,
            "regression weights": weighted[..., None] * direction[..., None, None, :]
            - decay[..., None, None, :] * deviation,
            "gram matrix": products - ACTUATOR_FORGETTING * state["gram matrix"],
        }


def _append_constant(values: Tensor, constant: float) -> Tensor:
    """Append one entry with the value `constant` to the last axis."""
    return torch.cat([values, torch.full_like(values[..., :1], constant)], -1)


def _make_diagonal(values: Tensor) -> Tensor:
    index = torch.arange(values.shape[-1], device=values.device)
    return torch.where(index[:, None] == index, values[..., None, :], 0.0)


def _make_prior_mean(weights: Tensor) -> Tensor:
    """Return W(0), shape (..., 3, n, m + 1), for which Ŵ = `weights` whatever c and τ are."""
    extended = _append_constant(weights, 0.0)
    return torch.stack([extended, torch.zeros_like(extended), torch.zeros_like(extended)], -3)
