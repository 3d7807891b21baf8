"""The search for a worst-case linear member of a class, which limits what any proof can show."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rnn_track.stability.lmi import Array
from rnn_track.stability.roots import LinearMember
from rnn_track.stability.system import System

MAX_SEARCH_STATES = 60  # above this the search is skipped
MAX_EXHAUSTIVE_DIMENSION = 6  # up to this many slopes and amplifications, every vertex is tried


class Witness(NamedTuple):
    """A linear member of a class that is unstable: it grows like exp(root·t).

    Attributes:
        delay: The longest delay at which it does so.
        slopes: The constant slope of each activation, shape (m,).
        gates: The constant amplification of each state, shape (n,).
        root: The characteristic root or, under a sawtooth delay, the simulated growth rate.
        sawtooth: None for a constant delay. Otherwise (shortest, rise, dwell, fall): the delay
            rises from `shortest` to `delay`, stays there and falls back, in those three times.
    """

    delay: float
    slopes: Array
    gates: Array
    root: complex
    sawtooth: tuple[float, ...] | None = None


def _list_vertex_members(system: System) -> list[LinearMember]:
    """Return every vertex of the box of slopes and amplifications, or a seeded sample of them."""
    dimension = system.neuron_count + system.size * system.is_cohen_grossberg
    if dimension <= MAX_EXHAUSTIVE_DIMENSION:
        vertices = [np.array(vertex) for vertex in product((1.0, 0.0), repeat=dimension)]
    else:
        sample = 1.0 * (np.random.default_rng(0).random((6, dimension)) < 0.7)
        vertices = [np.ones(dimension), np.zeros(dimension), *sample]
    return [LinearMember(system, box_coordinates) for box_coordinates in vertices]


def _minimize_over_members(
    system: System, objective: Callable[[LinearMember], Any]
) -> tuple[Any, LinearMember]:
    """Return the minimum of `objective` and its member, by coordinate search from a vertex."""
    scored = [(objective(member), member) for member in _list_vertex_members(system)]
    minimum, member = min(scored, key=lambda pair: pair[0])
    dimension = len(member.box_coordinates)
    levels = (0.0, 0.25, 0.5, 0.75, 1.0) if dimension <= MAX_EXHAUSTIVE_DIMENSION else (0.0, 1.0)
    coordinate_count = min(dimension, 4000 // system.size**2 + 20)
    for i, level in product(range(coordinate_count), levels):
        if member.box_coordinates[i] != level:
            box_coordinates = np.where(np.arange(dimension) == i, level, member.box_coordinates)
            candidate = LinearMember(system, box_coordinates)
            if (value := objective(candidate)) < minimum:
                minimum = value
                member = candidate
    return minimum, member


def find_rightmost_root(system: System, delay: float) -> tuple[complex | None, LinearMember]:
    """Return the rightmost root found among the members at a constant `delay`, and its member."""

    def compute_decay_rate(member: LinearMember) -> float:
        root = member.find_rightmost_root(delay)
        return math.inf if root is None else -root.real

    _, member = _minimize_over_members(system, compute_decay_rate)
    return member.find_rightmost_root(delay), member


def confirm_instability(member: LinearMember, delay: float, root: complex | None) -> Witness | None:
    """Return a witness if the real part of `root` is positive by far more than its error."""
    if root is None or not root.real > 1e-10 * member.root_bound:
        return None
    tolerance = 1e-6 * member.root_bound
    if root.real < tolerance:  # a multiple root moves by the square root of the rounding error
        distances = np.abs(np.linalg.eigvals(member.evaluate_matrix(root * delay)) - root)
        if (distances < tolerance).sum() > 1:
            return None
    return Witness(delay, member.slopes, member.amplification, root)


def find_first_instability(
    system: System, min_delay: float
) -> tuple[Witness | None, LinearMember | None]:
    """Return the shortest unstable constant delay found from `min_delay` on, and its member."""
    if system.size > MAX_SEARCH_STATES:
        return None, None
    root, member = find_rightmost_root(system, min_delay)
    if (witness := confirm_instability(member, min_delay, root)) or not system.delayed:
        return witness, member

    def compute_member_sort_key(member: LinearMember) -> tuple[float, float]:
        # While no member crosses the imaginary axis, the distance to it guides the search.
        witness = _find_unstable_crossing(member, min_delay)
        return witness.delay if witness else math.inf, -member.phase_sweep.real_parts.max()

    _, member = _minimize_over_members(system, compute_member_sort_key)
    return _find_unstable_crossing(member, min_delay), member


def _find_unstable_crossing(member: LinearMember, min_delay: float) -> Witness | None:
    for crossing in member.find_crossings(min_delay):
        for relative_offset in (1e-6, 1e-4, 1e-2):
            delay = crossing.delay * (1 + relative_offset)
            root = member.refine_root(1j * crossing.frequency, delay)
            if witness := confirm_instability(member, delay, root):
                return witness
    return None


def find_peak_gain(system: System, delay: float) -> float:
    """Return the highest peak found in a member's frequency response to the disturbance."""

    def compute_inverse_peak(member: LinearMember) -> float:
        omega = member.root_bound * np.concatenate([[0.0], np.geomspace(1e-4, 2, 200)])
        for _ in range(3):  # each pass refines the grid around the peak
            s = 1j * omega
            inverse = s[:, None, None] * np.eye(system.size) - member.evaluate_matrix(s * delay)
            min_singular_values = np.linalg.svdvals(inverse)[:, -1]
            peak = int(min_singular_values.argmin())
            omega = np.linspace(omega[max(peak - 1, 0)], omega[min(peak + 1, len(omega) - 1)], 21)
        return float(min_singular_values[peak])

    inverse_peak, _ = _minimize_over_members(system, compute_inverse_peak)
    return 1 / inverse_peak if inverse_peak else math.inf
