"""Running statistics of the least-squares law, and the factors that reduce it to PI control.

Every state is a first-order filter. Rates are per unit of ωt, where ω is the loop's bandwidth.
"""

import torch
from torch import Tensor

from rnn_track.control.inputs import StateDict
from rnn_track.control.inverse_model import TINY

AVERAGING_RATE = 0.05
OSCILLATION_CUTOFF = 0.35  # error above this frequency is near the loop's crossover
INTEGRAL_CUTOFF = 0.25  # a disturbance below this frequency is left to the integrator
LARGE_ERROR = 0.1  # relative to the network's scale
CONFIDENCE_HEADROOM = 1.1  # so that a good model is applied in full

_PER_OUTPUT = (
    "mean effect",
    "slow error",
    "slow mismatch",
    "slow prediction",
    "prediction correlation",
    "prediction power",
)
_PER_NODE = ("residual power", "effect power", "error power", "oscillation power")


def initialize_statistics(output: Tensor) -> StateDict:
    """Return the initial statistics, for an output of shape (..., n)."""
    state = {name: torch.zeros_like(output) for name in _PER_OUTPUT}
    return state | {name: torch.zeros_like(output[..., :1]) for name in _PER_NODE}


def compute_statistics_rates(
    state: StateDict,
    error: Tensor,
    effect: Tensor,
    residual: Tensor,
    mismatch: Tensor,
    prediction: Tensor,
) -> StateDict:
    """Return the rates of the statistics. All signals have shape (..., n).

    Args:
        state: The law's states.
        error: The tracking error e, or s for a second-order plant.
        effect: The filtered input a = Q[Gu].
        residual: The innovation of the least-squares fit.
        mismatch: a − y, the input that a controller with no model lacks.
        prediction: The applied model's prediction of `mismatch`.
    """
    fast_mismatch = mismatch - state["slow mismatch"]
    fast_prediction = prediction - state["slow prediction"]
    averaged = {
        "mean effect": effect,
        "residual power": compute_power(residual),
        "effect power": compute_power(effect - state["mean effect"]),
        "error power": compute_power(error),
        "oscillation power": compute_power(error - state["slow error"]),
        "prediction correlation": fast_mismatch * fast_prediction,
        "prediction power": fast_prediction.square(),
    }
    rates = {name: AVERAGING_RATE * (value - state[name]) for name, value in averaged.items()}
    rates["slow error"] = OSCILLATION_CUTOFF * (error - state["slow error"])
    rates["slow mismatch"] = INTEGRAL_CUTOFF * fast_mismatch
    rates["slow prediction"] = INTEGRAL_CUTOFF * fast_prediction
    return rates


def compute_residual_fraction(state: StateDict) -> Tensor:
    """Return the fraction of the input's variance that is residual, shape (..., 1)."""
    residual_power = state["residual power"].abs()
    return residual_power / (residual_power + state["effect power"].abs() + TINY)


def compute_oscillation_fraction(state: StateDict) -> Tensor:
    """Return the fraction of the error's power that is near crossover or above, shape (..., 1)."""
    return (state["oscillation power"].abs() / (state["error power"].abs() + TINY)).clamp(max=2)


def compute_learning_gate(relative_error: Tensor) -> Tensor:
    """Return γ = 1/(1 + (RMS of `relative_error` / 0.1)⁴), shape (..., 1).

    An undeclared actuator limit looks like a disturbance, which the fit would integrate. This is
    conditional integration: it stops that windup once the error is large.
    """
    power = (relative_error / LARGE_ERROR).square().mean(-1, keepdim=True)
    return 1 / (1 + power.square())


def compute_confidence(state: StateDict) -> Tensor:
    """Return α in [0, 1]: the regression coefficient of the mismatch on its prediction."""
    ratio = (state["prediction correlation"] + TINY) / (state["prediction power"].abs() + TINY)
    return (CONFIDENCE_HEADROOM * ratio).clamp(0, 1)


def compute_power(signal: Tensor) -> Tensor:
    """Return |signal|², shape (..., 1)."""
    return signal.square().sum(-1, keepdim=True)
