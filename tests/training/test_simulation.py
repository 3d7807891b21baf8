"""`Simulation` has the same interface for continuous, sampled and dead-time loops."""

import numpy as np
import pytest

from rnn_track.control import ClosedLoop, Direct, Gradient
from rnn_track.control.sampled import SampledLoop, Trial
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.control.sampled.pid import PIDSystem
from rnn_track.errors import ArgumentError
from rnn_track.networks import Activations, Model
from rnn_track.report.run import Run
from rnn_track.systems import MackeyGlass, Sines
from rnn_track.systems.tank import Tank
from rnn_track.training.online import Simulation


def make_closed_loop():
    return ClosedLoop(MackeyGlass(), Sines(1), Model(Activations(1, 0.5)), Direct(), Gradient())


def make_sampled_loop():
    return SampledLoop(make_closed_loop(), 0.01)


def make_trial_loop():
    return TrialField(Trial(Tank(), 0.1, (0, 1)), PIDSystem(0.1, (0, 1)), Sines(1))


@pytest.mark.parametrize("make_loop", [make_closed_loop, make_sampled_loop, make_trial_loop])
def test_chunks_cover_sample_grid(make_loop):
    simulation = Simulation(make_loop(), 2.0, 0.1)
    times = np.concatenate([chunk["t"] for chunk in simulation])
    np.testing.assert_allclose(times, np.arange(21) / 10)
    assert simulation.sample_index == simulation.sample_count == 21
    assert simulation.solve_seconds > 0 and simulation.steps > 0


@pytest.mark.parametrize(
    ("make_loop", "options", "argument"),
    [
        (MackeyGlass, {}, "loop"),
        (make_sampled_loop, {"sample_time": 0.015}, "sample_time"),
        (make_sampled_loop, {"rtol": 1e-6}, "rtol"),
        (make_sampled_loop, {"device": "cuda"}, "device"),
        (make_trial_loop, {"sample_time": 0.25}, "sample_time"),
    ],
)
def test_invalid_argument_is_named_in_error(make_loop, options, argument):
    with pytest.raises(ArgumentError) as raised:
        Simulation(make_loop(), 1.0, **options)
    assert raised.value.argument == argument


def test_run_rejects_trial_simulation(tmp_path):
    with pytest.raises(ArgumentError, match="TrialRun"):
        Run(Simulation(make_trial_loop(), 1.0, 0.1), tmp_path)
