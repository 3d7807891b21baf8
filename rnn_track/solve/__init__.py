"""Solvers for delay differential equations, with a native engine and a torchdiffeq engine."""

from rnn_track.solve.ensemble import Ensemble, Member
from rnn_track.solve.events import Event
from rnn_track.solve.integration import Integration
from rnn_track.solve.past import Past
from rnn_track.solve.solver import Solver, check_solver_options, ddeint
from rnn_track.solve.state import State

__all__ = [
    "Ensemble",
    "Event",
    "Integration",
    "Member",
    "Past",
    "Solver",
    "State",
    "check_solver_options",
    "ddeint",
]
