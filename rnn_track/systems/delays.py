"""Delays as linear operators on a signal: D[y](t) = ∫ y(t − s) dK(s), with ∫ dK = 1.

The class and buffer names are stored in checkpoints, as part of a network's description.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.derived import derived_attribute
from rnn_track.typing import TensorLike
from rnn_track.validation import (
    check_float,
    check_integer,
    check_square_matrix,
    check_tensor,
    make_buffer,
)

type PointwiseFunction = Callable[[Tensor], Tensor]

MAX_STAGES = 100  # quadrature points of a window, or filter states of a gamma kernel


def identity(x: Tensor) -> Tensor:
    """Return `x`. This is the default `fn` of a delay."""
    return x


class Delay(nn.Module):
    """Base class of delay operators.

    `delay(t, x, past, fn)` returns D[fn(x)]. Its shape is that of x, (..., n), or (..., n, n) if
    each connection has a separate delay. The bounds of a built-in delay follow its buffers.

    Attributes:
        shortest: A lower bound on the delay τ.
        longest: An upper bound on τ.
        rate: An upper bound on τ̇.
        connections: n, if each of n × n connections has a separate delay. Otherwise None.
    """

    shortest = 0.0
    longest = math.inf
    rate = 0.0
    connections: int | None = None

    def compute_rate_bound(self) -> Tensor | float:
        """Return `rate` for use in a vector field: as a tensor, if it depends on one."""
        return self.rate

    def apply_weights(
        self, weight: Tensor, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity
    ) -> Tensor:
        """Compute Σⱼ Wᵢⱼ Dᵢⱼ[fn(xⱼ)].

        Args:
            weight: W, shape (m, n).
            t: The time.
            x: The current state, shape (..., n).
            past: The history of `x`.
            fn: A pointwise function, applied before the delay.

        Returns:
            The weighted sum, shape (..., m).
        """
        delayed = self(t, x, past, fn)
        return (weight * delayed).sum(-1) if self.connections else matvec(weight, delayed)


class Point(Delay):
    """Base class of point delays, x(t − τ). A subclass implements `compute_lag`."""

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        """Return τ: a scalar, one value per leading index of `x`, or shape (n, n)."""
        raise NotImplementedError

    def forward(self, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity) -> Tensor:
        lag = self.compute_lag(t, x)
        if self.connections and x.ndim == 1:
            return fn(past(lag, index=torch.arange(self.connections)))
        if self.connections:
            return fn(past(lag).diagonal(dim1=1, dim2=-1).movedim(0, -2))
        if lag.ndim == 0:
            return fn(past(lag))
        rows = past(lag, index=torch.arange(len(x)).reshape(-1, *[1] * (lag.ndim - 1)))
        return fn(rows if lag.ndim == 1 else rows.diagonal(dim1=1, dim2=2).mT)


class Constant(Point):
    """A constant delay.

    Args:
        lag: τ. An `nn.Parameter` makes it trainable.
    """

    def __init__(self, lag: TensorLike = 1.0) -> None:
        super().__init__()
        self.lag = make_buffer("lag", lag, minimum=0)

    @derived_attribute
    def shortest(self) -> float:
        return self.lag.item()

    @derived_attribute
    def longest(self) -> float:
        return self.lag.item()

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        return self.lag


class PerConnection(Point):
    """A constant delay for each connection: neuron or node i receives xⱼ(t − lags[i][j]).

    Args:
        lags: The delays, shape (n, n).
    """

    def __init__(self, lags: TensorLike) -> None:
        super().__init__()
        self.lags = check_square_matrix("lags", lags, minimum=0)
        self.connections = len(self.lags)

    @derived_attribute
    def shortest(self) -> float:
        return self.lags.min().item()

    @derived_attribute
    def longest(self) -> float:
        return self.lags.max().item()

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        return self.lags


class Varying(Point):
    """A time-varying delay: τ = mean + amplitude · sin(frequency · t).

    Args:
        mean: The mean delay.
        amplitude: At most `mean`.
        frequency: The angular frequency.
    """

    def __init__(self, mean: float = 1.0, amplitude: float = 0.5, frequency: float = 1.0) -> None:
        super().__init__()
        self.mean = make_buffer("mean", mean, minimum=0)
        self.amplitude = make_buffer("amplitude", amplitude, minimum=0, maximum=self.mean.item())
        self.frequency = make_buffer("frequency", frequency, minimum=0)

    @derived_attribute
    def shortest(self) -> float:
        return (self.mean - self.amplitude.abs()).item()

    @derived_attribute
    def longest(self) -> float:
        return (self.mean + self.amplitude.abs()).item()

    @derived_attribute
    def rate(self) -> float:
        return self.compute_rate_bound().item()

    def compute_rate_bound(self) -> Tensor:
        return (self.amplitude * self.frequency).abs()

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        return self.mean + self.amplitude * torch.sin(self.frequency * t)


class Proportional(Point):
    """The pantograph delay: x(ratio · t).

    Args:
        ratio: In (0, 1].
    """

    def __init__(self, ratio: float = 0.5) -> None:
        super().__init__()
        self.ratio = make_buffer("ratio", ratio, exclusive_minimum=0, maximum=1)

    @derived_attribute
    def rate(self) -> float:
        return self.compute_rate_bound().item()

    def compute_rate_bound(self) -> Tensor:
        return 1 - self.ratio

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        return (1 - self.ratio) * t


class StateDependent(Point):
    """A state-dependent delay of each node: τ = shortest + (longest − shortest) |x|²/(s² + |x|²).

    Args:
        shortest: τ at x = 0.
        longest: The limit of τ for large |x|.
        scale: s, the norm at which τ is halfway between them.
    """

    rate = math.inf

    def __init__(self, shortest: float = 0.5, longest: float = 1.0, scale: float = 1.0) -> None:
        super().__init__()
        self.base = make_buffer("shortest", shortest, minimum=0)
        self._initial_longest = check_float("longest", longest, minimum=self.base.item())
        self.span = make_buffer("longest", self._initial_longest - self.base.item())
        self.scale = make_buffer("scale", scale, exclusive_minimum=0)

    @derived_attribute
    def shortest(self) -> float:
        return (self.base + self.span.clamp(max=0)).item()

    @derived_attribute
    def longest(self) -> float:
        # Rounding in base + span could add a row to a sampled history, whose shape is stored.
        if 0 <= self.span == self._initial_longest - self.base:
            return self._initial_longest
        return (self.base + self.span.clamp(min=0)).item()

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        squared_norm = x.square().sum(-1)
        return self.base + self.span * squared_norm / (self.scale.square() + squared_norm)


class Sum(Point):
    """Point delays in series, such as a sensor's and a network's: τ = τ₁ + τ₂ + …

    Args:
        parts: Point delays. A number is a constant delay.
    """

    def __init__(self, parts: Sequence[Point | float]) -> None:
        super().__init__()
        delays = _convert_to_delays(parts)
        if not all(isinstance(part, Point) for part in delays):
            raise ArgumentError("parts", "must be point delays: mix distributed ones with Mixture")
        self.parts: Any = nn.ModuleList(delays)
        self.connections = _get_connection_count(delays)
        if self.connections and math.isinf(self.rate):
            raise ArgumentError(
                "parts", "cannot add a state-dependent delay to per-connection delays"
            )

    @derived_attribute
    def shortest(self) -> float:
        return sum(part.shortest for part in self.parts)

    @derived_attribute
    def longest(self) -> float:
        return sum(part.longest for part in self.parts)

    @derived_attribute
    def rate(self) -> float:
        return sum(part.rate for part in self.parts)

    def compute_rate_bound(self) -> Tensor | float:
        return sum(part.compute_rate_bound() for part in self.parts)

    def compute_lag(self, t: Tensor, x: Tensor) -> Tensor:
        first, *rest = (part.compute_lag(t, x) for part in self.parts)
        return sum(rest, first)


class Window(Delay):
    """A uniformly distributed delay, by Gauss–Legendre quadrature.

    Args:
        shortest: The minimum delay.
        longest: The maximum delay.
        points: The number of quadrature points.
    """

    def __init__(self, shortest: float = 0.0, longest: float = 1.0, points: int = 8) -> None:
        super().__init__()
        shortest = check_float("shortest", shortest, minimum=0)
        longest = check_float("longest", longest, exclusive_minimum=shortest)
        nodes, weights = np.polynomial.legendre.leggauss(
            check_integer("points", points, maximum=MAX_STAGES)
        )
        self.lags = make_buffer("lags", shortest + (longest - shortest) * (nodes + 1) / 2, None)
        self.shares = make_buffer("shares", weights / 2, None)
        self._interval = shortest, longest
        self._quadrature = self.lags.tolist(), self.shares.tolist()

    @property
    def is_uniform(self) -> bool:
        """Whether `lags` and `shares` are still the quadrature of the constructor's interval."""
        return (self.lags.tolist(), self.shares.tolist()) == self._quadrature

    @derived_attribute
    def shortest(self) -> float:
        return self._interval[0] if self.is_uniform else self.lags.min().item()

    @derived_attribute
    def longest(self) -> float:
        return self._interval[1] if self.is_uniform else self.lags.max().item()

    def forward(self, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity) -> Tensor:
        return (self.shares.reshape(-1, *[1] * x.ndim) * fn(past(self.lags))).sum(0)


class Gamma(Delay):
    """A gamma-distributed delay over the entire past: K′(s) = aᵖ sᵖ⁻¹ exp(−as) / (p − 1)!.

    The linear chain trick represents it exactly by p first-order filter states, which
    `OpenLoop` and `ClosedLoop` integrate.

    Args:
        mean: The mean delay, p/a.
        order: p.
    """

    def __init__(self, mean: float = 1.0, order: int = 2) -> None:
        super().__init__()
        self.mean = make_buffer("mean", mean, exclusive_minimum=0)
        self.order = check_integer("order", order, maximum=MAX_STAGES)

    def forward(self, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity) -> Tensor:
        chains = getattr(past, "chains", None)
        if chains is None:
            raise InputError(
                "A gamma kernel needs filter states: wrap the system in OpenLoop or ClosedLoop"
            )
        rate = self.order / self.mean

        def initialize_stages() -> Tensor:
            # Each stage starts at its mean delay, which is exact for a constant or linear history.
            return fn(past(torch.arange(1, self.order + 1) / rate))

        return chains.apply_filter(
            (getattr(past, "name", ""), self, fn), fn(x), rate, initialize_stages
        )


class Mixture(Delay):
    """A convex combination of point and distributed delays: Σₖ sharesₖ Dₖ.

    Args:
        parts: The delays Dₖ. A number is a constant delay.
        shares: Positive weights, one per part. They are normalized to sum to 1.
    """

    def __init__(self, parts: Sequence[Delay | float], shares: TensorLike = 1.0) -> None:
        super().__init__()
        delays = _convert_to_delays(parts)
        self.parts: Any = nn.ModuleList(delays)
        shares = check_tensor("shares", shares, (len(delays),), exclusive_minimum=0)
        self.shares = make_buffer("shares", shares / shares.sum(), None)
        self.connections = _get_connection_count(delays)

    @derived_attribute
    def shortest(self) -> float:
        return min(part.shortest for part in self.parts)

    @derived_attribute
    def longest(self) -> float:
        return max(part.longest for part in self.parts)

    @derived_attribute
    def rate(self) -> float:
        return max(part.rate for part in self.parts)

    def compute_rate_bound(self) -> Tensor:
        zero = self.shares.new_zeros(())
        rates = [zero + part.compute_rate_bound() for part in self.parts]
        return functools.reduce(torch.maximum, rates)

    def normalize_shares(self) -> Tensor:
        """Return `shares` with a sum of 1, also after they were changed."""
        return self.shares / self.shares.sum()

    def forward(self, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity) -> Tensor:
        terms = []
        for weight, part in zip(self.normalize_shares(), self.parts, strict=True):
            term = weight * part(t, x, past, fn)
            terms.append(term.unsqueeze(-2) if self.connections and not part.connections else term)
        return sum(terms[1:], terms[0])


def convert_to_delay(
    value: Delay | TensorLike, name: str = "delay", connections: int | None = None
) -> Delay:
    """Return `value` as a `Delay`. A number becomes a `Constant`.

    Args:
        value: A delay or a number.
        name: The argument's name in error messages.
        connections: n, if the caller accepts one delay for each of n × n connections.
    """
    if not isinstance(value, Delay):
        check_float(name, value, minimum=0)
        return Constant(value)
    if value.connections and connections is None:
        raise ArgumentError(name, "cannot have one delay per connection: it acts on one signal")
    if value.connections and value.connections != connections:
        raise ArgumentError(
            name,
            f"has {value.connections} × {value.connections} delays, "
            f"but there are {connections} × {connections} connections",
        )
    return value


def _convert_to_delays(parts: Sequence[Delay | float]) -> list[Delay]:
    if not isinstance(parts, list | tuple) or not parts:
        raise ArgumentError("parts", f"must be a list of delays, got {parts!r}")
    return [part if isinstance(part, Delay) else convert_to_delay(part, "parts") for part in parts]


def _get_connection_count(parts: Sequence[Delay]) -> int | None:
    sizes = {part.connections for part in parts if part.connections}
    if len(sizes) > 1:
        raise ArgumentError("parts", f"have delay matrices of different sizes: {sorted(sizes)}")
    return sizes.pop() if sizes else None
