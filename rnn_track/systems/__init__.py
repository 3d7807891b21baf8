"""Plants, signals, delays and graph coupling."""

from rnn_track.systems import delays
from rnn_track.systems.chaotic import Chen, Chua, Lorenz, MackeyGlass, Rossler
from rnn_track.systems.coupling import Coupling
from rnn_track.systems.diffusion import Diffusion
from rnn_track.systems.genes import GeneNetwork, Hes1, Repressilator
from rnn_track.systems.graph import Graph
from rnn_track.systems.mechanical import Arm, Duffing, Helicopter, Pendulum, VanDerPol
from rnn_track.systems.plant import OpenLoop, Plant
from rnn_track.systems.signals import Signal, Sines, Spline, Steps
from rnn_track.systems.switching import Switched

__all__ = [
    "Arm",
    "Chen",
    "Chua",
    "Coupling",
    "Diffusion",
    "Duffing",
    "GeneNetwork",
    "Graph",
    "Helicopter",
    "Hes1",
    "Lorenz",
    "MackeyGlass",
    "OpenLoop",
    "Pendulum",
    "Plant",
    "Repressilator",
    "Rossler",
    "Signal",
    "Sines",
    "Spline",
    "Steps",
    "Switched",
    "VanDerPol",
    "delays",
]
