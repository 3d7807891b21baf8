"""Hopfield networks ẋ = −Ax + Wσ(x) + b as associative memories."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from rnn_track.errors import ArgumentError, InputError
from rnn_track.networks import Hopfield
from rnn_track.networks.activations import Activation
from rnn_track.validation import check_argument_types, check_tensor

TOLERANCE = 1e-9

# ∫σ, from a point at which σ = 0
_ANTIDERIVATIVES = {
    "tanh": lambda x: torch.logaddexp(x, -x) - torch.log(x.new_tensor(2.0)),
    "sigmoid": lambda x: softplus(x, beta=4, threshold=40),
    "saturation": lambda x: huber_loss(x, torch.zeros_like(x), reduction="none"),
    "relu": lambda x: torch.relu(x).square() / 2,
    "linear": lambda x: x.square() / 2,
}


class PatternReport(NamedTuple):
    """The local stability of one pattern.

    Attributes:
        verdict: "stable", "unstable", "undecided" or "not an equilibrium".
        growth: The largest real part of the Jacobian's eigenvalues.
        residual: max |ẋ| at the pattern.
    """

    verdict: str
    growth: float
    residual: float


@check_argument_types
def store_patterns(
    patterns: Any,
    decay: Any = 1.0,
    activation: str = "tanh",
    slope: Any = 1.0,
    symmetric: bool | None = None,
) -> Hopfield:
    """Build a Hopfield network that has each pattern as an equilibrium, by the pseudoinverse rule.

        W = AXY⁺,    Y = σ(X), with the patterns as the columns of X

    If YᵀAX is symmetric, W + Wᵀ(I − YY⁺) is a symmetric solution, and so has an energy function.

    Args:
        patterns: One pattern per row, shape (count, n).
        decay: The diagonal of A, a positive number or shape (n,).
        activation: The name of σ.
        slope: The maximum slope of σ, a number or shape (n,).
        symmetric: True requires the symmetric solution, False never uses it, and None uses it if
            it exists.

    Returns:
        The network, without delays or bias.
    """
    rows = _check_patterns(patterns)
    decay = check_tensor("decay", decay, rows.shape[1:], exclusive_minimum=0)
    targets = (decay * rows).T
    outputs = Activation(rows.shape[1], activation, slope)(rows).T
    pseudoinverse = torch.linalg.pinv(outputs, rtol=1e-12)
    weight = targets @ pseudoinverse
    if not _is_within_tolerance(weight @ outputs, targets):
        raise ArgumentError(
            "patterns",
            f"cannot all be stored: the activations of {len(rows)} patterns span only "
            f"{torch.linalg.matrix_rank(outputs, rtol=1e-9)} dimensions",
        )
    symmetric_weight = weight + weight.T @ (torch.eye(len(weight)) - outputs @ pseudoinverse)
    symmetric_weight = (symmetric_weight + symmetric_weight.T) / 2
    if symmetric is not False and _is_within_tolerance(symmetric_weight @ outputs, targets):
        weight = symmetric_weight
    elif symmetric:
        raise InputError("no symmetric weights store these patterns, since YᵀAX is not symmetric")
    return Hopfield(decay, weight, activation=activation, slope=slope)


@torch.no_grad()
def pattern_stability(network: Hopfield, patterns: Any) -> list[PatternReport]:
    """Test the local stability of each pattern, by the Jacobian −A + W diag σ′(x).

    Args:
        network: A Hopfield network without delays.
        patterns: One pattern per row, shape (count, n).

    Returns:
        One report for each pattern.
    """
    weight = _check_undelayed_weight(network)
    activation = network.activation
    rows = _check_patterns(patterns)
    if rows.shape[1] != network.size:
        raise ArgumentError(
            "patterns", f"must have shape (count, {network.size}), got {tuple(rows.shape)}"
        )
    reports = []
    for x in rows:
        residual = network(x.new_zeros(()), x, None).abs().max().item()
        slopes, left_slopes, right_slopes = (
            activation.function.slope(x + step) for step in (0, -1e-9, 1e-9)
        )
        jacobian = weight * (activation.slope * slopes) - torch.diag(network.decay)
        growth = torch.linalg.eigvals(jacobian).real.max().item()
        scale = (weight.abs() @ activation(x).abs() + (network.decay * x).abs()).max().item()
        if residual > 100 * TOLERANCE * scale:
            verdict = "not an equilibrium"
        elif (right_slopes - left_slopes).abs().max() > 0.5 or abs(
            growth
        ) <= 1e-7 * jacobian.abs().max():
            verdict = "undecided"  # σ is not differentiable, or an eigenvalue is imaginary
        else:
            verdict = "stable" if growth < 0 else "unstable"
        reports.append(PatternReport(verdict, growth, residual))
    return reports


def energy(network: Hopfield, x: Any) -> Tensor:
    """Evaluate the energy function of a Hopfield network.

        E = −½yᵀWy − bᵀy + Σᵢ aᵢ∫₀^{yᵢ} σ⁻¹,    y = σ(x)

    Along a solution Ė = −Σᵢ σᵢ′ ẋᵢ², so E never increases.

    Args:
        network: A Hopfield network with symmetric weights and without delays.
        x: States, shape (..., n).

    Returns:
        E, shape (...).
    """
    weight = _check_undelayed_weight(network)
    activation = network.activation
    if not _is_within_tolerance(weight, weight.T):
        raise ArgumentError("network", "must have symmetric weights to have an energy function")
    x = x.double() if isinstance(x, Tensor) else check_tensor("x", x)
    if x.shape[-1:] != (network.size,):
        raise ArgumentError("x", f"must have shape (..., {network.size}), got {tuple(x.shape)}")
    y = activation(x)
    inverse_integral = x * y - activation.slope * _ANTIDERIVATIVES[activation.name](x)
    bias = 0.0 if network.bias is None else network.bias
    return (network.decay * inverse_integral - y * (y @ weight / 2 + bias)).sum(-1)


def _check_undelayed_weight(network: Hopfield) -> Tensor:
    if type(network) is not Hopfield or network.weight is None or len(network.delays):
        raise ArgumentError("network", "must be a Hopfield network without delays")
    return network.weight


def _check_patterns(patterns: Any) -> Tensor:
    rows = torch.atleast_2d(check_tensor("patterns", patterns))
    if rows.ndim != 2:
        raise ArgumentError("patterns", f"must have shape (count, n), got {tuple(rows.shape)}")
    return rows


def _is_within_tolerance(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())
