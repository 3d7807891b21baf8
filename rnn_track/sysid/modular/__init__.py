"""Identification of block diagrams from data, by genetic programming."""

from rnn_track.sysid.modular.blocks import BLOCKS
from rnn_track.sysid.modular.fit import fit_modular
from rnn_track.sysid.modular.model import ModularModel
from rnn_track.sysid.modular.program import Diagram

__all__ = ["BLOCKS", "Diagram", "ModularModel", "fit_modular"]
