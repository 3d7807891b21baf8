"""Exponential integration of τ ẏ = v − y over Runge–Kutta steps h, stable for any z = h/τ."""

import torch
from torch import Tensor

# Below this z the closed forms of the moments cancel, and Simpson's rule errs by under 1e-8.
_MIN_CLOSED_FORM_RATIO = 3e-3


def compute_decay_moments(ratio: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return mₖ = ∫₀¹ sᵏ exp(−z s) ds for k = 0, 1, 2, where `ratio` is z ≥ 0."""
    midpoint_decay = torch.exp(-ratio / 2)
    end_decay = torch.exp(-ratio)
    divisor = ratio.clamp(min=_MIN_CLOSED_FORM_RATIO)
    zeroth = (1 - end_decay) / divisor
    first = (zeroth - end_decay) / divisor
    second = (2 * first - end_decay) / divisor
    is_small = ratio < _MIN_CLOSED_FORM_RATIO
    return (
        torch.where(is_small, (1 + 4 * midpoint_decay + end_decay) / 6, zeroth),
        torch.where(is_small, (2 * midpoint_decay + end_decay) / 6, first),
        torch.where(is_small, (midpoint_decay + end_decay) / 6, second),
    )


def evaluate_decay(
    t: Tensor, delay: Tensor, time_constant: Tensor, dt: float, substeps: int
) -> Tensor:
    """Return a substitute for exp(−s/τ), where s = (t − delay) mod dt, that RK4 integrates exactly.

    Point values would give the initial value the weight h/6 even if τ ≪ h. On each step, the
    substitute is the quadratic with the exact mean, first moment and final value.

    Args:
        t: The time of a stage, a scalar. At the end of a step it must lie just inside it.
        delay: The time from a sample until its command arrives, which splits a step.
        time_constant: τ.
        dt: The sample time.
        substeps: The number of steps per sample.
    """
    step_size = dt / substeps
    offset = (-delay).remainder(step_size) - step_size
    edges = (offset + step_size * torch.arange(substeps + 2, dtype=torch.float64)).clamp(0, dt)
    spans = edges.diff()
    ratio = spans / time_constant
    zeroth, first, _ = compute_decay_moments(ratio)
    end = torch.exp(-ratio)
    midpoint = 3 * first - end / 2
    start = 6 * zeroth - 4 * midpoint - end
    coefficients = torch.stack(
        [start, 4 * midpoint - 3 * start - end, 2 * (start + end) - 4 * midpoint]
    )
    coefficients = coefficients * torch.exp(-edges[:-1] / time_constant)
    table = torch.cat([coefficients, edges[None, :-1], 1 / spans[None].clamp(min=1e-12 * dt)]).T

    elapsed = t - delay - dt * ((t - delay) * (1 / dt)).floor()
    step_index = ((elapsed - offset) * (1 / step_size)).clamp(0, substeps).long()
    constant, slope, curvature, step_start, inverse_span = table[step_index[None]][0]
    fraction = (elapsed - step_start) * inverse_span
    return constant + fraction * (slope + fraction * curvature)


def make_filter_quadrature(
    delay: Tensor, input_delay: Tensor, time_constant: Tensor, dt: float, substeps: int
) -> tuple[Tensor, Tensor]:
    """Return lags σᵢ and weights wᵢ for y(t − d) = y₀ + Σ wᵢ (v(t − σᵢ) − y₀), y₀ = y(t − d − dt).

    The rule is exact if v is quadratic on each step of the solver. t is a sample time.

    Args:
        delay: d.
        input_delay: The time from a sample until its command arrives, which splits a step.
        time_constant: τ.
        dt: The sample time.
        substeps: The number of steps per sample.

    Returns:
        The lags and the weights, each of shape (2 substeps + 5,).
    """
    step_size = dt / substeps
    grid = (-delay).remainder(step_size) + step_size * torch.arange(substeps, dtype=torch.float64)
    arrival = (-delay - input_delay).remainder(dt)
    edges = torch.cat([torch.tensor([0, dt], dtype=torch.float64), grid, arrival[None]]).sort()[0]
    spans = edges.diff()
    ratio = spans / time_constant
    zeroth, first, second = compute_decay_moments(ratio)
    scale = ratio * torch.exp(-edges[:-1] / time_constant)
    newer_weights = scale * (zeroth - 3 * first + 2 * second)
    older_weights = scale * (2 * second - first)
    pad = torch.nn.functional.pad
    edge_weights = pad(newer_weights, (0, 1)) + pad(older_weights, (1, 0))
    lags = delay + torch.cat([edges, edges[:-1] + spans / 2])
    return lags, torch.cat([edge_weights, 4 * scale * (first - second)])
