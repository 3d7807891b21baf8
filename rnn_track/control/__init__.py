"""Controllers, adaptation laws and the closed loop."""

from rnn_track.control.actuator import Actuator, LearnedPlant
from rnn_track.control.adrc import ADRC
from rnn_track.control.composite import Composite
from rnn_track.control.controllers import (
    Controller,
    Direct,
    Feedforward,
    Identifier,
    Linear,
    Lyapunov,
    pid,
)
from rnn_track.control.faults import Change, Failure, Noise
from rnn_track.control.fractional import FractionalGradient, FractionalPID
from rnn_track.control.impulsive import Impulsive
from rnn_track.control.l1 import L1
from rnn_track.control.laws import Frozen, Gradient, Law
from rnn_track.control.least_squares import LeastSquares
from rnn_track.control.loop import ClosedLoop
from rnn_track.control.tracker import Tracker
from rnn_track.control.trigger import Trigger

__all__ = [
    "ADRC",
    "L1",
    "Actuator",
    "Change",
    "ClosedLoop",
    "Composite",
    "Controller",
    "Direct",
    "Failure",
    "Feedforward",
    "FractionalGradient",
    "FractionalPID",
    "Frozen",
    "Gradient",
    "Identifier",
    "Impulsive",
    "Law",
    "LearnedPlant",
    "LeastSquares",
    "Linear",
    "Lyapunov",
    "Noise",
    "Tracker",
    "Trigger",
    "pid",
]
