"""Discrete-time controllers: called from Python, simulated in a loop, or exported as C."""

from rnn_track.control.sampled.c_export import write_c
from rnn_track.control.sampled.kernel import StepStatus
from rnn_track.control.sampled.model_in_the_loop import Trial
from rnn_track.control.sampled.pid import PIDController
from rnn_track.control.sampled.predictive import PredictiveController
from rnn_track.control.sampled.simulation import SampledLoop
from rnn_track.control.sampled.tracking import SampledController

__all__ = [
    "PIDController",
    "PredictiveController",
    "SampledController",
    "SampledLoop",
    "StepStatus",
    "Trial",
    "write_c",
]
