"""The partition of the history into segments at the delays, and the vertices of its range.

A chain is a list of knots that starts at the present time. The knots' positions depend on a delay d
and its rate ḋ. Every inequality is affine in each of the two, so it need only hold at the vertices.
"""

import math
from enum import Enum, auto
from itertools import pairwise, product
from typing import NamedTuple

from rnn_track.stability.system import Claim, System


class ChainKind(Enum):
    """How the knots of a chain move."""

    CONSTANT = auto()  # the knots are all delays of the system, and are fixed
    BOUNDED_RATE = auto()  # the knots are 0, d(t) and h, and |ḋ| has a bound below 1
    ARBITRARY_RATE = auto()  # no such bound, so the functional must not depend on the middle knot
    UNBOUNDED_DELAY = auto()  # the knots are 0 and an unbounded d(t); the lengths are not used
    UNBOUNDED_WINDOW = auto()  # the same, but the second knot represents the mean over a window


class ChainVertex(NamedTuple):
    """The geometry of a chain at one vertex of the box of d and ḋ."""

    delays: tuple[float, ...]  # of each knot
    distances_to_end: tuple[float, ...]  # from each knot to the last
    speeds: tuple[float, ...]  # of each knot's time t − delay
    lengths: tuple[float, ...]  # of each segment
    length_rates: tuple[float, ...]  # the time derivative of each length


class KnotChain(NamedTuple):
    """One partition of the history."""

    kind: ChainKind
    vertices: list[ChainVertex]

    @property
    def segment_count(self) -> int:
        return len(self.vertices[0].lengths)


class DelayTap(NamedTuple):
    """A summand of a delayed term: `weight` times a knot, or the mean of the segment before it."""

    chain_index: int
    knot_index: int
    weight: float = 1.0
    is_mean: bool = False


class DelayPartition(NamedTuple):
    """The chains of a system, and the taps of each of its delayed terms."""

    chains: list[KnotChain]
    taps: list[list[DelayTap]]


def partition_history(system: System, claim: Claim) -> DelayPartition:
    """Return the chains and taps that represent the delays of `claim`."""
    if claim.longest == 0 or not system.delayed:
        return DelayPartition([], [[] for _ in system.delayed])
    if math.isinf(claim.longest):
        chains = [
            _make_unbounded_chain(claim.rate, term.start is not None) for term in system.delayed
        ]
        return DelayPartition(chains, [[DelayTap(i, 1)] for i in range(len(chains))])
    if claim.rate == 0:
        return _partition_constant_delays(system, claim)
    return _partition_varying_delays(system, claim)


def _partition_constant_delays(system: System, claim: Claim) -> DelayPartition:
    """Return one chain with a knot at every delay and at every start of a window."""
    delays = sorted({0.0}.union(*({term.lag, term.start or 0.0} for term in system.delayed)))
    lengths = [older - newer for newer, older in pairwise(delays)]
    scales = [h / delays[-1] for h in sorted({claim.shortest, claim.longest})]
    vertices = [
        ChainVertex(
            delays=tuple(delay * scale for delay in delays),
            distances_to_end=tuple((delays[-1] - delay) * scale for delay in delays),
            speeds=(1.0,) * len(delays),
            lengths=tuple(length * scale for length in lengths),
            length_rates=(0.0,) * len(lengths),
        )
        for scale in scales
    ]
    taps = []
    for term in system.delayed:
        knot_index = delays.index(term.lag)
        if term.start is None:
            taps.append([DelayTap(0, knot_index)])
        else:
            width = term.lag - term.start
            segments = range(delays.index(term.start), knot_index)
            taps.append([DelayTap(0, j + 1, lengths[j] / width, is_mean=True) for j in segments])
    return DelayPartition([KnotChain(ChainKind.CONSTANT, vertices)], taps)


def _partition_varying_delays(system: System, claim: Claim) -> DelayPartition:
    """Return a chain for every delay and for every nonzero start of a window."""
    chains: list[KnotChain] = []
    taps = []
    for term in system.delayed:
        weighted_delays = [(term.lag, 1.0)]
        if term.start:  # a window that starts in the past is the difference of two that start now
            width = term.lag - term.start
            weighted_delays = [(term.lag, term.lag / width), (term.start, -term.start / width)]
        term_taps = []
        for delay, weight in weighted_delays:
            term_taps.append(DelayTap(len(chains), 1, weight, is_mean=term.start is not None))
            chains.append(_make_varying_chain(claim, delay / system.max_lag))
        taps.append(term_taps)
    return DelayPartition(chains, taps)


def _make_varying_chain(claim: Claim, fraction: float) -> KnotChain:
    """Return the chain of a delay whose range is `fraction` of the claim's."""
    # From a rate of 1 on, the middle knot may be stationary, so no history need pass through it.
    is_arbitrary = claim.rate >= 1
    rates = [0.0] if is_arbitrary else [-claim.rate, claim.rate]
    end = fraction * claim.longest
    vertices = []
    for h, rate in product(sorted({claim.shortest, claim.longest}), rates):
        delay = fraction * h
        remainder = fraction * (claim.longest - h)
        vertex = ChainVertex(
            delays=(0.0, delay, end),
            distances_to_end=(end, remainder, 0.0),
            speeds=(1.0, 1 - rate, 1.0),
            lengths=(delay, remainder),
            length_rates=(rate, -rate),
        )
        vertices.append(vertex)
    return KnotChain(ChainKind.ARBITRARY_RATE if is_arbitrary else ChainKind.BOUNDED_RATE, vertices)


def _make_unbounded_chain(max_rate: float, is_window: bool) -> KnotChain:
    rates = [max_rate] if is_window else sorted({-max_rate, max_rate})
    vertices = [
        ChainVertex((0.0, 0.0), (0.0, 0.0), (1.0, 1 - rate), (0.0,), (rate,)) for rate in rates
    ]
    kind = ChainKind.UNBOUNDED_WINDOW if is_window else ChainKind.UNBOUNDED_DELAY
    return KnotChain(kind, vertices)
