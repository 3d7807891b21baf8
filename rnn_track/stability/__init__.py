"""Stability certificates for delayed networks, and the delays at which they become unstable."""

from rnn_track.stability.certificate import Certificate
from rnn_track.stability.conversion import as_system
from rnn_track.stability.families import cohen_grossberg, hopfield, linear, static
from rnn_track.stability.passivity import Degree, passivity_degree
from rnn_track.stability.patterns import PatternReport, energy, pattern_stability, store_patterns
from rnn_track.stability.pinning import Pinned, Pinning, pin, v_stability
from rnn_track.stability.search import (
    Bound,
    Bracket,
    certify,
    certify_delay,
    decay_rate,
    disturbance_gain,
)
from rnn_track.stability.system import Claim, System
from rnn_track.stability.witness import Witness

__all__ = [
    "Bound",
    "Bracket",
    "Certificate",
    "Claim",
    "Degree",
    "PatternReport",
    "Pinned",
    "Pinning",
    "System",
    "Witness",
    "as_system",
    "certify",
    "certify_delay",
    "cohen_grossberg",
    "decay_rate",
    "disturbance_gain",
    "energy",
    "hopfield",
    "linear",
    "passivity_degree",
    "pattern_stability",
    "pin",
    "static",
    "store_patterns",
    "v_stability",
]
