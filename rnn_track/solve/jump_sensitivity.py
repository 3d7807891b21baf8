"""The term of a lag's gradient that comes from a jump discontinuity of the state.

If the state jumps at b, the field jumps at b + τ, a time that depends on τ. Shifting that time by
dτ adds (f⁻ − f⁺)·dτ to the state. Differentiating only the lookups would omit this term.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.solve.equation import Equation
from rnn_track.solve.state import Vector, flatten_parts


class DelayedJumps(NamedTuple):
    """The times b + τ, and for each a tensor entry of value 0 with the gradient of τ."""

    times: Vector
    time_shifts: Tensor


def find_delayed_jumps(
    equation: Equation, constant_lags: Tensor, variable_lags_require_grad: bool
) -> DelayedJumps:
    """Return the jumps of the field whose times depend on a lag that requires a gradient.

    Raises:
        InputError: If the gradient would be wrong, as when two such jumps coincide.
    """
    no_jumps = DelayedJumps(np.empty(0), constant_lags.new_empty(0))
    requires_grad = constant_lags.requires_grad or variable_lags_require_grad
    if not requires_grad or not torch.is_grad_enabled():
        return no_jumps
    jumps = find_state_jumps(equation)
    if not jumps or equation.is_neutral:  # the planner rejects the gradient of the latter
        return no_jumps
    if variable_lags_require_grad:
        raise _make_gradient_error(jumps[0], "a variable lag requires a gradient")

    if has_independent_equal_lags(constant_lags):
        reason = "two independent lags are equal, so their delayed jumps coincide"
        raise _make_gradient_error(jumps[0], reason)
    lags, shifts, _ = _group_equal_lags(constant_lags)
    times = np.add.outer(jumps, lags).ravel()
    shifts = shifts.repeat(len(jumps))
    if _has_nonzero_gradient(shifts[torch.as_tensor(_is_at_field_jump(equation, times))]):
        raise _make_gradient_error(jumps[0], "a lag delays that jump onto a jump of the field")
    return DelayedJumps(times, shifts)


def find_state_jumps(equation: Equation) -> list[float]:
    """Return the times up to the start at which the state is discontinuous."""
    history_jumps = [time for time in equation.settings.jumps if time < equation.start]
    return [time for time in (*history_jumps, equation.start) if _has_state_jump(equation, time)]


def has_independent_equal_lags(lags: Tensor) -> bool:
    """Return whether two equal entries of `lags` have different gradients."""
    if not lags.requires_grad:
        return False
    distinct_lags, _, deviations = _group_equal_lags(lags)
    return len(distinct_lags) < len(lags) and _has_nonzero_gradient(deviations)


def _group_equal_lags(lags: Tensor) -> tuple[Vector, Tensor, Tensor]:
    """Return the distinct lags, the mean perturbation of each, and each lag's deviation from it."""
    distinct_lags, inverse = np.unique(lags.detach().cpu().numpy(), return_inverse=True)
    weights = torch.as_tensor(1 / np.bincount(inverse)[inverse], device=lags.device)
    groups = torch.as_tensor(inverse, device=lags.device)
    perturbations = lags - lags.detach()
    shifts = perturbations.new_zeros(len(distinct_lags))
    shifts = shifts.index_add(0, groups, perturbations * weights)
    return distinct_lags, shifts, perturbations - shifts[groups]


def _make_gradient_error(time: float, reason: str) -> InputError:
    return InputError(
        f"The state jumps at t={time:.6g}, and {reason}. That gradient is not available: "
        "change the lags, start from the history's final value, or solve under torch.no_grad()."
    )


def _has_state_jump(equation: Equation, time: float) -> bool:
    """Return whether the state changes across `time` by much more than it does just before."""

    def sample_history(offset: int) -> Tensor:
        t = equation.make_time_tensor(time + offset * equation.resolution)
        return flatten_parts(equation.evaluate_history(t))

    with torch.no_grad():
        before = sample_history(-1)
        after = (
            sample_history(1) if time < equation.start else flatten_parts(equation.initial_state)
        )
        smooth_change = (before - sample_history(-2)).abs()
        return bool(((after - before).abs() > 10 * smooth_change + 1e-8 * after.abs()).any())


def _is_at_field_jump(equation: Equation, times: Vector) -> NDArray[np.bool_]:
    """Return which of `times` coincide with a declared jump inside the integration interval."""
    settings = equation.settings
    resolution = equation.resolution
    if settings.is_sampled:
        coincides = (times - equation.start + resolution) % settings.step_size <= 2 * resolution
    else:
        distances = np.abs(np.subtract.outer(times, settings.jumps))
        coincides = distances.min(1, initial=np.inf) <= resolution
    for event in settings.events:
        if event.period is not None:
            coincides |= (times - equation.start + resolution) % event.period <= 2 * resolution
        elif event.times is not None:
            distances = np.abs(np.subtract.outer(times, event.times))
            coincides |= distances.min(1, initial=np.inf) <= resolution
    return coincides & (times > equation.start + resolution) & (times < equation.end)


def _has_nonzero_gradient(values: Tensor) -> bool:
    """Return whether any of `values` has a nonzero gradient with respect to any leaf tensor."""
    if not values.numel():
        return False
    stack: list[Any] = [values.grad_fn]
    visited = set()
    leaves = []
    while stack:
        node = stack.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        stack += [operand for operand, _ in node.next_functions]
    weights = torch.arange(1, len(values) + 1).to(values).sqrt()
    gradients = torch.autograd.grad(values, leaves, weights, retain_graph=True, allow_unused=True)
    return any(gradient is not None and bool(gradient.abs().max() > 1e-9) for gradient in gradients)
