"""The actuator's part of the inverse model a = c·y + τ·d − Sφ, fitted for each output."""

import torch
from torch import Tensor

MIN_INVERSE_GAIN = 0.25
MAX_INVERSE_GAIN = 4.0
# First-order lags are in units of 1/ω, the time constant of the feedback loop.
PRIOR_LAG = 0.4
MAX_LAG = 4.0
LAG_RIDGE_RATIO = 0.15

TINY = 1e-30  # guards 0/0, and is a normal number in single precision too


def fit_actuator(gram_matrix: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Minimise ‖ã − c·ỹ − τ·d̃‖² + ridge·‖ã − ỹ‖²·((c − 1)² + 0.15 (τ − 0.4)²), and clamp.

    ỹ, ã and d̃ are the parts of the rate, the input and the input's derivative that the features do
    not explain. By the Frisch–Waugh theorem this is the joint least-squares fit with S.

    The input is the regressand because feedback correlates it with every disturbance, while the
    rate follows the reference. Sensor noise then biases c downwards, towards less feedforward.

    Args:
        gram_matrix: The inner products of (ỹ, ã, d̃), shape (..., 3, 3, n).
        ridge: The weight of the prior, relative to the residual of an ideal actuator.

    Returns:
        The inverse gain c and the lag τ, each of shape (..., n).
    """
    total = (gram_matrix[..., 0, 0, :] + gram_matrix[..., 1, 1, :]).abs() + TINY
    rate_row, input_row, slope_row = (gram_matrix / total[..., None, None, :]).unbind(-3)
    rate_power, rate_input, rate_slope = rate_row.unbind(-2)
    _, input_power, input_slope = input_row.unbind(-2)
    slope_power = slope_row[..., 2, :]

    gain_ridge = ridge * (rate_power + input_power - 2 * rate_input).abs() + 1e-6
    lag_ridge = LAG_RIDGE_RATIO * gain_ridge
    gain_curvature = rate_power.abs() + gain_ridge
    lag_curvature = slope_power.abs() + lag_ridge
    gain_gradient = rate_input + gain_ridge
    lag_gradient = input_slope + lag_ridge * PRIOR_LAG
    determinant = torch.maximum(
        gain_curvature * lag_curvature - rate_slope**2, gain_ridge * lag_ridge
    )
    lag = (gain_curvature * lag_gradient - rate_slope * gain_gradient) / determinant
    lag = lag.clamp(0, MAX_LAG)
    inverse_gain = (gain_gradient - rate_slope * lag) / gain_curvature
    return inverse_gain.clamp(MIN_INVERSE_GAIN, MAX_INVERSE_GAIN), lag
