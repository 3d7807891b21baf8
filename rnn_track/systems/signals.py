"""Functions of time with analytic derivatives: references, disturbances and excitations."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.systems.derived import derived_attribute
from rnn_track.typing import TensorLike
from rnn_track.validation import (
    check_component_count,
    check_float,
    check_shape,
    check_tensor,
    make_buffer,
)

CONTINUITY_TOLERANCE = 1e-9  # relative to the sum of the magnitudes of a polynomial's terms


class Signal(nn.Module):
    """Base class of known functions of time.

    `signal(t, derivative)` has shape (*t.shape, size), for the derivative order 0, 1 or 2.

    Attributes:
        size: The number of components.
        jumps: The times at which the value or a derivative may be discontinuous.
        continuous: Whether the value and the first derivative are continuous.
        span: A duration within which the signal covers its full range, or None.
    """

    size: int
    jumps: tuple[float, ...] = ()
    continuous = True
    span: float | None = None


class Sines(Signal):
    """A sum of sinusoids: rᵢ = offsetᵢ + amplitudeᵢ Σₖ sharesₖ sin(ratiosₖ frequencyᵢ t + phasesₖ).

    Args:
        size: The number of components.
        amplitude: A number or shape (size,).
        frequency: The angular frequency of each component. A short list repeats, 11 % higher
            each time, so that no two components are equal.
        offset: A number or shape (size,).
        ratios: The frequency ratio of each term, shape (k,).
        shares: The relative amplitude of each term, shape (k,).
        phases: The phase of each term in radians, shape (k,).
    """

    def __init__(
        self,
        size: int,
        amplitude: TensorLike = 1.0,
        frequency: TensorLike = (1.0, 1.7, 2.3),
        offset: TensorLike = 0.0,
        ratios: TensorLike = (1.0, 0.37),
        shares: TensorLike = (1.0, 0.5),
        phases: TensorLike = (0.0, 1.0),
    ) -> None:
        super().__init__()
        self.size = check_component_count(size)
        base_frequencies = check_tensor("frequency", frequency, minimum=0).flatten()
        index = torch.arange(size)
        frequency = (
            base_frequencies[index % len(base_frequencies)]
            * 1.11 ** (index // len(base_frequencies)).double()
        )
        ratios = check_tensor("ratios", ratios, minimum=0).flatten()
        shares = check_tensor("shares", shares, ratios.shape)
        amplitude = check_tensor("amplitude", amplitude, (size,))
        self.frequencies = make_buffer("frequency", ratios[:, None] * frequency, None)
        self.amplitudes = make_buffer("amplitude", shares[:, None] * amplitude, None)
        self.phases = make_buffer("phases", phases, ratios.shape)
        self.offset = make_buffer("offset", offset, (size,))

    @derived_attribute
    def span(self) -> float | None:
        nonzero_frequencies = self.frequencies[self.frequencies != 0].abs()
        return 12 * math.pi / nonzero_frequencies.min().item() if len(nonzero_frequencies) else None

    def forward(self, t: Tensor, derivative: int = 0) -> Tensor:
        angle = self.frequencies * t[..., None, None] + self.phases[:, None]
        if derivative == 0:
            return self.offset + (self.amplitudes * angle.sin()).sum(-2)
        if derivative == 1:
            return (self.amplitudes * self.frequencies * angle.cos()).sum(-2)
        return (-self.amplitudes * self.frequencies**2 * angle.sin()).sum(-2)


class Piecewise(Signal):
    """A piecewise polynomial: Σₚ coefficients[i, p] (t − starts[i])ᵖ on segment i.

    Segment 0 also covers the times before `starts[0]`.
    """

    def __init__(self, starts: Tensor, coefficients: Tensor) -> None:
        super().__init__()
        self.size = coefficients.shape[-1]
        self.starts = make_buffer("times", starts, None)
        self.coefficients = make_buffer("values", coefficients, None)

    @derived_attribute
    def span(self) -> float | None:
        return 1.2 * self.starts[-1].item() if self.starts[-1] > 0 else None

    @derived_attribute
    def jumps(self) -> tuple[float, ...]:
        return tuple(self.starts[1:].tolist())

    @derived_attribute
    def continuous(self) -> bool:
        return not self._find_discontinuities().any()

    def _find_discontinuities(self) -> Tensor:
        """Return whether the value or the first derivative jumps at each of `starts[1:]`."""
        powers = torch.arange(self.coefficients.shape[1], device=self.starts.device)[:, None]
        lengths = self.starts.diff()[:, None, None]
        value_terms = self.coefficients[:-1] * lengths**powers
        slope_terms = powers * self.coefficients[:-1] * lengths ** (powers - 1).clamp(min=0)
        terms = torch.stack([value_terms, slope_terms], 1)
        steps = terms.sum(2) - self.coefficients[1:, :2]
        # The maximum over all segments, since a spline's rounding errors are global.
        magnitudes = terms.abs().sum(2)
        scale = magnitudes.amax(0) if len(magnitudes) else 0.0
        return (steps.abs() > CONTINUITY_TOLERANCE * scale).flatten(1).any(1)

    def forward(self, t: Tensor, derivative: int = 0) -> Tensor:
        times = t.reshape(-1)
        segment = (torch.searchsorted(self.starts, times.contiguous(), right=True) - 1).clamp(min=0)
        elapsed = (times - self.starts[segment])[:, None]
        coefficients = self.coefficients[segment]
        value = torch.zeros_like(coefficients[:, 0])
        for power in reversed(range(derivative, coefficients.shape[1])):
            value = value * elapsed + math.perm(power, derivative) * coefficients[:, power]
        return value.reshape(*t.shape, self.size)


class Steps(Piecewise):
    """A sequence of set points, joined by minimum-jerk transitions.

    Args:
        size: The number of components.
        times: Increasing times, shape (k,). The transition to `values[i]` starts at `times[i]`.
        values: The set points, shape (k,) or (k, size). The signal starts at `values[0]`.
        rise: The duration of each transition. 0 gives a discontinuity.
    """

    def __init__(self, size: int, times: TensorLike, values: TensorLike, rise: float = 1.0) -> None:
        times, values = _check_waypoints(size, times, values, min_count=1)
        rise = check_float("rise", rise, minimum=0)
        if len(times) > 2 and rise > times[1:].diff().min():
            raise ArgumentError("rise", f"must not exceed the time between steps, got {rise:g}")
        constant_term = torch.tensor([1.0, 0, 0, 0, 0, 0], dtype=torch.float64)[:, None]
        segments = {times[0].item(): constant_term * values[0]}
        for time, start_value, end_value in zip(
            times[1:].tolist(), values, values[1:], strict=False
        ):
            if rise:
                minimum_jerk = constant_term.new_tensor(
                    [0, 0, 0, 10 / rise**3, -15 / rise**4, 6 / rise**5]
                )
                segments[time] = constant_term * start_value + minimum_jerk[:, None] * (
                    end_value - start_value
                )
            segments[time + rise] = constant_term * end_value
        super().__init__(
            check_tensor("times", list(segments)), torch.stack(list(segments.values()))
        )


class Spline(Piecewise):
    """A clamped cubic spline, with zero slope at both ends and a constant value outside them.

    Args:
        size: The number of components.
        times: At least two increasing knot times, shape (k,).
        values: The values at the knots, shape (k,) or (k, size).
    """

    def __init__(self, size: int, times: TensorLike, values: TensorLike) -> None:
        from scipy.interpolate import CubicSpline

        times, values = _check_waypoints(size, times, values, min_count=2)
        spline = CubicSpline(times.numpy(), values.numpy(), bc_type="clamped")
        coefficients = np.pad(spline.c[::-1].transpose(1, 0, 2), [(1, 1), (0, 0), (0, 0)])
        coefficients[0, 0] = values[0].numpy()
        coefficients[-1, 0] = values[-1].numpy()
        super().__init__(torch.cat([times[:1] - 1, times]), torch.from_numpy(coefficients))

    @derived_attribute
    def jumps(self) -> tuple[float, ...]:
        is_jump = self._find_discontinuities()
        is_jump[[0, -1]] = True  # the second derivative jumps at both ends
        return tuple(self.starts[1:][is_jump].tolist())


def _check_waypoints(
    size: int, times: TensorLike, values: TensorLike, min_count: int
) -> tuple[Tensor, Tensor]:
    """Return increasing `times` (k,), and `values` broadcast to (k, size)."""
    size = check_component_count(size)
    times = check_tensor("times", times)
    values = check_tensor("values", values)
    if times.ndim != 1 or len(times) < min_count or (times.diff() <= 0).any():
        raise ArgumentError("times", f"must be a list of at least {min_count} increasing times")
    if values.shape == times.shape:
        values = values[:, None].expand(check_shape("values", (len(times), size)))
    if values.shape != (len(times), size):
        raise ArgumentError(
            "values",
            f"must have shape ({len(times)},) or ({len(times)}, {size}), a row for each "
            f"time, got {tuple(values.shape)}",
        )
    return times, values
