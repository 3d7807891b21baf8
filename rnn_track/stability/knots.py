"""The state and the activations at one instant, and the sector conditions that relate them."""

from dataclasses import dataclass
from typing import NamedTuple

from rnn_track.stability.lmi import (
    Array,
    LinearExpression,
    LMIProblem,
    QuadraticForm,
    StackedVector,
    make_zero_expression,
    stack_expressions,
)
from rnn_track.stability.system import System

# The fields `has_knot_states` and `has_activation_history` of each named functional.
FUNCTIONALS = {"plain": (False, False), "knots": (True, False), "full": (True, True)}


class Criterion(NamedTuple):
    """The structure of a functional. Certificates store the fields in this order.

    Attributes:
        order: The number of Legendre moments per segment. 0 gives Jensen's inequality, and 1
            Wirtinger's.
        has_knot_states: Whether the functional contains the delayed states, so that their
            derivatives enter the inequalities.
        has_activation_history: Whether f has moments and derivatives, as x does.
    """

    order: int
    has_knot_states: bool
    has_activation_history: bool

    def __str__(self) -> str:
        names = {flags: name for name, flags in FUNCTIONALS.items()}
        name = names.get((self.has_knot_states, self.has_activation_history), "plain")
        return f"{name} functional of order {self.order}"


class SectorPair(NamedTuple):
    """A state x and a normalized activation f, whose slope against z = readout·x lies in [0, 1].

    Deviations from the equilibrium, differences between two instants and derivatives are all such
    pairs.
    """

    x: LinearExpression
    f: LinearExpression

    def __sub__(self, other: SectorPair) -> SectorPair:
        return SectorPair(self.x - other.x, self.f - other.f)

    def compute_activation(self, system: System) -> LinearExpression:
        """Return the activation σ, whose slopes lie between `system.low` and `system.high`."""
        return system.low * (system.readout @ self.x) + (system.high - system.low) * self.f


class Knot(NamedTuple):
    """The pairs (x, f) and (ẋ, ḟ) at one delay."""

    value: SectorPair
    rate: SectorPair


@dataclass
class SectorBuilder:
    """Allocates the sector pairs of one functional, and builds their S-procedure terms."""

    problem: LMIProblem
    readout: Array
    criterion: Criterion

    def allocate_pair(self, xi: StackedVector) -> SectorPair:
        neuron_count, size = self.readout.shape
        return SectorPair(xi.allocate_entries(size), xi.allocate_entries(neuron_count))

    def allocate_projected_pair(self, xi: StackedVector, is_needed: bool = True) -> SectorPair:
        """Return a new pair in which the parts outside the projected signal are empty."""
        neuron_count, size = self.readout.shape
        empty = make_zero_expression(0)
        if not is_needed:
            return SectorPair(empty, empty)
        x = xi.allocate_entries(size)
        f = xi.allocate_entries(neuron_count) if self.criterion.has_activation_history else empty
        return SectorPair(x, f)

    def select_projected_signal(self, pair: SectorPair) -> LinearExpression:
        """Return the signal s, x or (x, f), whose history is projected on Legendre polynomials."""
        return stack_expressions(pair) if self.criterion.has_activation_history else pair.x

    def build_sector_term(self, name: str, pair: SectorPair) -> QuadraticForm:
        """Return Σᵢ λᵢ fᵢ(zᵢ − fᵢ), which the slope bounds make nonnegative."""
        if not len(pair.f):
            return QuadraticForm()
        multiplier = self.problem.declare_multiplier(name, len(pair.f))
        return multiplier(pair.f, self.readout @ pair.x - pair.f)
