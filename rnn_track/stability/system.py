"""The class of systems that a certificate covers, and the claims that it can prove."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rnn_track.errors import ArgumentError
from rnn_track.stability.lmi import Array
from rnn_track.validation import check_field_types

HORIZON_TIME_CONSTANTS = 1000  # the longest delay searched, relative to the slowest state


class DelayedTerm(NamedTuple):
    """linear·x + weight·f at the delay `lag`, or its mean over the delays `start` to `lag`."""

    linear: Array
    weight: Array
    lag: float = 1.0
    start: float | None = None


@dataclass(frozen=True, eq=False)
class System:
    """A class of delayed systems whose nonlinearities are known only by their slope bounds.

        ẋ = d(x) ⊙ [linear·x + weight·f + Σₖ delayedₖ − c(x) + b],    f = σ(readout·x + b′)

    Its members are all such systems in which σᵢ has slopes in [lowᵢ, highᵢ], b and b′ are constant,
    and dᵢ(xᵢ) is continuous and within its bounds.

    Args:
        linear: The undelayed state matrix, shape (n, n).
        weight: The undelayed activation weights, shape (n, m).
        readout: The map from states to neuron inputs, shape (m, n).
        low: The minimum slopes, shape (m,).
        high: The maximum slopes, shape (m,).
        delayed: The delayed terms. Their delays fix only proportions: a claim scales the longest
            to h.
        amplification: The lower and upper bounds of d, shape (2, n). None means d = 1.
        damped: Whether each cᵢ(xᵢ) is an arbitrary nondecreasing function. Otherwise c = 0.
        delay: The longest delay of the original network, if it has one.
        rate: The bound on |τ̇| of the original network.
    """

    linear: Array
    weight: Array
    readout: Array
    low: Array
    high: Array
    delayed: tuple[DelayedTerm, ...] = ()
    amplification: Array | None = None
    damped: bool = False
    delay: float | None = None
    rate: float = 0.0

    def __post_init__(self) -> None:
        check_field_types(self)
        self._check_matrices()
        if (self.low > self.high).any():
            raise ArgumentError("low", f"must not exceed high={self.high}, got {self.low}")
        lower, upper = self.amplification_bounds
        if not ((lower > 0) & (lower <= upper)).all():
            raise ArgumentError("amplification", "must be [low, high] with 0 < low ≤ high")
        identity = np.eye(self.neuron_count, self.size)
        if self.is_cohen_grossberg and not np.array_equal(self.readout, identity):
            raise ArgumentError("readout", "must be the identity if amplification or damped is set")
        for name, value in ("delay", self.delay or 0), ("rate", self.rate):
            if not value >= 0:
                raise ArgumentError(name, f"must be at least 0, got {value}")
        for term in self.delayed:
            if not (0 < term.lag < math.inf and 0 <= (term.start or 0) < term.lag):
                raise ArgumentError(
                    "delayed",
                    f"must have 0 ≤ start < lag < ∞, got start={term.start}, lag={term.lag}",
                )

    def _check_matrices(self) -> None:
        n = self.size
        m = self.neuron_count
        expected_shapes = [
            ("linear", self.linear, (n, n)),
            ("weight", self.weight, (n, m)),
            ("readout", self.readout, (m, n)),
            ("low", self.low, (m,)),
            ("high", self.high, (m,)),
            ("amplification", self.amplification_bounds, (2, n)),
        ]
        for i, term in enumerate(self.delayed):
            expected_shapes.append((f"delayed.{i}.linear", term.linear, (n, n)))
            expected_shapes.append((f"delayed.{i}.weight", term.weight, (n, m)))
        for name, value, shape in expected_shapes:
            if value.shape != shape:
                raise ArgumentError(name, f"must have shape {shape}, got {value.shape}")
            if not (np.abs(value) < np.float64(1e100)).all():  # a Python float would be cast down
                raise ArgumentError(name, "must be finite, and below 1e100 in magnitude")

    @property
    def size(self) -> int:
        """The number of states, n."""
        return len(self.linear)

    @property
    def neuron_count(self) -> int:
        """The number of activations, m."""
        return len(self.readout)

    @property
    def is_cohen_grossberg(self) -> bool:
        """Whether the system has amplification or damping."""
        return self.damped or self.amplification is not None

    @property
    def amplification_bounds(self) -> Array:
        """The lower and upper bounds of d, shape (2, n)."""
        return np.ones((2, self.size)) if self.amplification is None else self.amplification

    @property
    def max_lag(self) -> float:
        """The largest `lag` of the delayed terms, or 0."""
        return max((term.lag for term in self.delayed), default=0.0)

    @property
    def has_distributed_delay(self) -> bool:
        """Whether a delayed term is a mean over a window."""
        return any(term.start is not None for term in self.delayed)

    def compute_coupling_bounds(self) -> Array:
        """Return bounds on the gain from each state to each derivative, shape (n, n)."""
        max_slopes = np.maximum(np.abs(self.low), np.abs(self.high))
        activation_gains = max_slopes[:, None] * np.abs(self.readout)
        terms = [DelayedTerm(self.linear, self.weight), *self.delayed]
        bounds = sum(np.abs(term.linear) + np.abs(term.weight) @ activation_gains for term in terms)
        return self.amplification_bounds[1][:, None] * bounds

    def compute_units(self) -> Units:
        """Return units in which the system's entries are of order one."""
        from scipy.linalg import matrix_balance

        bounds = self.compute_coupling_bounds()
        balanced, (state_units, _) = matrix_balance(bounds, permute=False, separate=True)
        return Units(float(1 / _round_to_power_of_two(balanced.sum(axis=1).mean())), state_units)

    def compute_search_horizon(self) -> float:
        """Return the default end of a search, which reports use for a delay-independent proof."""
        rates = self.compute_coupling_bounds().sum(axis=1)
        slowest_rate = rates[rates > 0].min(initial=1 / self.compute_units().time)
        nominal_delay = self.delay if self.delay and self.delay < math.inf else 0.0
        return float(max(HORIZON_TIME_CONSTANTS / slowest_rate, 2 * nominal_delay))

    def convert_units(self, units: Units) -> System:
        """Return the same system in `units`. They are powers of two, so nothing is rounded."""
        input_units = _round_to_power_of_two(np.abs(self.readout * units.states).max(axis=1))
        row_scale = units.time / units.states[:, None]
        delayed = (
            term._replace(
                linear=row_scale * term.linear * units.states,
                weight=row_scale * term.weight * input_units,
            )
            for term in self.delayed
        )
        return replace(
            self,
            linear=row_scale * self.linear * units.states,
            weight=row_scale * self.weight * input_units,
            readout=self.readout * units.states / input_units[:, None],
            delayed=tuple(delayed),
        )


class Units(NamedTuple):
    """The unit of time and the unit of each state, all powers of two."""

    time: float
    states: Array


@dataclass(frozen=True)
class Claim:
    """The statement that every member of a `System` is globally asymptotically stable.

    If `rate` is 0, it covers each constant longest delay h in [shortest, longest]. Otherwise each
    delay varies independently, within its proportion of that range.

    Args:
        longest: The upper end of the range of delays. It may be infinite.
        shortest: The lower end of the range.
        rate: The bound on |τ̇|. It may be infinite.
        decay: α, such that the distance to the equilibrium x* is O(exp(−αt)).
        gain: γ, such that from rest a disturbance w added to ẋ obeys ∫|x − x*|² ≤ γ² ∫|w|².
    """

    longest: float
    shortest: float = 0.0
    rate: float = 0.0
    decay: float = 0.0
    gain: float | None = None

    def __post_init__(self) -> None:
        check_field_types(self)
        if not self.longest >= 0:
            raise ArgumentError("longest", f"must be at least 0, got {self.longest}")
        if not (0 <= self.shortest <= self.longest and math.isfinite(self.shortest)):
            raise ArgumentError(
                "shortest",
                f"must be finite and from 0 to the longest delay, {self.longest}, "
                f"got {self.shortest}",
            )
        if not self.rate >= 0:
            raise ArgumentError("rate", f"must be at least 0, since it bounds |τ̇|, got {self.rate}")
        if not 0 <= self.decay < math.inf:
            raise ArgumentError("decay", f"must be finite and at least 0, got {self.decay}")
        if self.decay and math.isinf(self.longest):
            raise ArgumentError("decay", "must be 0 if longest=inf: no rate holds for all delays")
        if self.gain is not None and not 0 < self.gain < math.inf:
            raise ArgumentError("gain", f"must be positive and finite, got {self.gain}")

    def make_delay_independent(self) -> Claim:
        """Return the same claim for delays of any length."""
        return replace(self, shortest=0.0, longest=math.inf)

    def convert_units(self, units: Units) -> Claim:
        """Return the same claim in the time unit of `units`."""
        time = units.time
        gain = None if self.gain is None else self.gain / time
        return Claim(self.longest / time, self.shortest / time, self.rate, self.decay * time, gain)


def _round_to_power_of_two(value: Array) -> Array:
    return 2.0 ** np.round(np.log2(np.where(value > 0, value, 1.0)))
