"""Recurrent networks with fixed weights, feature maps, and the adaptive model."""

from rnn_track.networks.chebyshev import Chebyshev
from rnn_track.networks.features import (
    Activations,
    Additive,
    Bias,
    Features,
    Hidden,
    Linear,
    Polynomial,
    Radial,
    universal,
)
from rnn_track.networks.memristive import MemristiveHopfield
from rnn_track.networks.model import CohenGrossbergModel, Model
from rnn_track.networks.recurrent import CohenGrossberg, FractionalHopfield, Hopfield, Static

__all__ = [
    "Activations",
    "Additive",
    "Bias",
    "Chebyshev",
    "CohenGrossberg",
    "CohenGrossbergModel",
    "Features",
    "FractionalHopfield",
    "Hidden",
    "Hopfield",
    "Linear",
    "MemristiveHopfield",
    "Model",
    "Polynomial",
    "Radial",
    "Static",
    "universal",
]
