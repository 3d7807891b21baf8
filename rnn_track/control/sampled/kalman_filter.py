"""Joint estimation of a model's state and of the weights that correct its input."""

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.state_space import DeadTimeModel, make_model_buffer
from rnn_track.errors import ArgumentError
from rnn_track.systems.algebra import matvec

FINITE_DIFFERENCE_STEP = 1e-3  # in scaled units; float32 can still resolve it
_MAX_WEIGHT = 0.5  # so that the sign of an input's effect cannot change
_MAX_BIAS = 2.0


def make_perturbations(variable_count: int) -> Tensor:
    """Return forward-difference offsets (count + 1, count). Row 0 is zero."""
    return FINITE_DIFFERENCE_STEP * torch.eye(variable_count + 1, dtype=torch.float64)[:, 1:]


def update_kalman_filter(
    covariance: Tensor, output_jacobian: Tensor, innovation: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply one measurement update.

    Args:
        covariance: P, shape (n, n).
        output_jacobian: H, shape (p, n), scaled so that R = I.
        innovation: y − ŷ, shape (p,).

    Returns:
        The state correction, shape (n,), and the posterior covariance.
    """
    cross_covariance = covariance @ output_jacobian.T
    innovation_covariance = output_jacobian @ cross_covariance + torch.eye(len(innovation))
    kalman_gain = torch.linalg.solve(innovation_covariance, cross_covariance.T).T
    return matvec(kalman_gain, innovation), covariance - kalman_gain @ cross_covariance.T


class ExtendedKalmanFilter(nn.Module):
    """Estimates (x, Ŵ) of a plant that behaves as the model does under the input v + Ŵφ.

    The features φ = (1, v, x) are scaled, and Ŵ is a random walk. Its first column is the bias.
    The other weights correct the model's gain and poles.

    Args:
        model: The nominal model.
        dt: The sample time.
        response: The approximate time in which the bias converges to a load disturbance.
        learning: The process noise amplitude of the other weights, relative to that of the bias.
    """

    def __init__(self, model: DeadTimeModel, dt: float, response: float, learning: float) -> None:
        super().__init__()
        self.model = model
        self.state_size = len(model.state_center)
        self.weight_shape = (model.input_count, 1 + model.input_count + self.state_size)
        step_response = model.compute_step_response(response)
        rank = int(torch.linalg.matrix_rank(step_response))
        if rank < model.output_count:
            raise ArgumentError(
                "model",
                f"has a step-response matrix of rank {rank}, below its {model.output_count} "
                "outputs, so the inputs cannot control them independently",
            )
        self.output_scale = make_model_buffer(step_response.norm(dim=1))
        self.propagator = make_model_buffer(model.compute_propagator(dt))

        bias_mask = torch.eye(1, self.weight_shape[1], dtype=torch.float64).expand(
            self.weight_shape
        )
        relative_noise = bias_mask + (1 - bias_mask) * learning
        input_gain = (step_response / self.output_scale[:, None]).norm(dim=0).clamp(min=0.1)
        weight_noise = (relative_noise * dt / response / input_gain[:, None]).square().flatten()
        weight_variance = 10 * response / dt * weight_noise
        inverse_max_variance = (1 - bias_mask.flatten()) / (10 * weight_variance + 1e-30)
        zeros = torch.zeros_like(model.state_scale)
        self.process_noise = make_model_buffer(torch.cat([zeros, weight_noise]).diag())
        self.initial_covariance = make_model_buffer(torch.cat([zeros + 1, weight_variance]).diag())
        self.inverse_max_variance = make_model_buffer(torch.cat([zeros, inverse_max_variance]))
        self.weight_limit = make_model_buffer(_MAX_WEIGHT + (_MAX_BIAS - _MAX_WEIGHT) * bias_mask)
        self.perturbations = make_model_buffer(make_perturbations(len(self.process_noise)))

    def make_initial_state(self) -> StateDict:
        equilibrium = self.model.equilibrium
        return {
            "estimate": equilibrium,
            "weights": equilibrium.new_zeros(self.weight_shape),
            "covariance": self.initial_covariance,
        }

    def correct_input(self, x: Tensor, v: Tensor, weights: Tensor) -> Tensor:
        """Return v + Ŵφ, over leading batch axes."""
        model = self.model
        features = [
            torch.ones_like(x[..., :1]),
            (v - model.input_midpoint) / model.input_half_range,
            (x - model.state_center) / model.state_scale,
        ]
        return v + model.input_half_range * matvec(weights, torch.cat(features, -1))

    def forward(
        self, state: StateDict, v: Tensor, elapsed_samples: Tensor, measurement: Tensor
    ) -> StateDict:
        """Advance by `elapsed_samples` · dt under `v`. NaN components get no measurement update."""
        model = self.model
        n = self.state_size
        # Row 0 is the estimate, and each other row perturbs one variable.
        x = state["estimate"] + self.perturbations[:, :n] * model.state_scale
        weights = state["weights"] + self.perturbations[:, n:].reshape(-1, *self.weight_shape)
        v = v.expand(len(x), -1)
        rate = model.compute_rate(x, self.correct_input(x, v, weights))
        x = x + elapsed_samples * matvec(self.propagator, rate)
        y = model.compute_output(x, self.correct_input(x, v, weights)) / self.output_scale
        differences = [(x[1:] - x[0]) / model.state_scale, self.perturbations[1:, n:]]
        state_jacobian = torch.cat(differences, -1).T / FINITE_DIFFERENCE_STEP
        is_valid = measurement.isfinite()
        output_jacobian = torch.where(is_valid, (y[1:] - y[0]) / FINITE_DIFFERENCE_STEP, 0.0).T
        innovation = torch.where(is_valid, measurement / self.output_scale - y[0], 0.0)

        # At a set point most weights are unobservable, so the noise fades to prevent windup of P.
        noise_factor = (1 - state["covariance"].diagonal() * self.inverse_max_variance).clamp(min=0)
        prior_covariance = state["covariance"] + elapsed_samples * noise_factor * self.process_noise
        correction, covariance = update_kalman_filter(prior_covariance, output_jacobian, innovation)
        # Both Jacobians are with respect to the previous state, so the update is propagated.
        correction = matvec(state_jacobian, correction)
        covariance = state_jacobian @ covariance @ state_jacobian.T
        new_weights = state["weights"] + correction[n:].reshape(self.weight_shape)
        limit = self.weight_limit
        return {
            "estimate": x[0] + model.state_scale * correction[:n],
            "weights": torch.minimum(torch.maximum(new_weights, -limit), limit),
            "covariance": (covariance + covariance.T) / 2,
        }
