"""A user's module may modify its arguments in place without affecting the rest of the loop."""

import pytest
import torch

from rnn_track import ddeint
from rnn_track.control import ClosedLoop, Direct, Law
from rnn_track.networks import Features, Model
from rnn_track.systems import Coupling, Graph, OpenLoop, Signal

TIMES = torch.linspace(0, 0.03, 4, dtype=torch.float64)
SOLVER_OPTIONS = {"method": "euler", "step_size": 0.01}


def multiply_by_two(value, in_place):
    return value.mul_(2) if in_place else 2 * value


class MutatingPlant(torch.nn.Module):
    history = (0.3, 0.4)

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, t, x, past, u):
        return u - multiply_by_two(past(0.02), self.in_place) + multiply_by_two(t, self.in_place)

    def input_matrix(self, x):
        return torch.diag(2 + multiply_by_two(x, self.in_place).sin())

    def diffusion(self, t, x, past):
        return multiply_by_two(x, self.in_place)


class MutatingRamp(Signal):
    size = 2

    def forward(self, t, derivative=0):
        return torch.stack([multiply_by_two(t, self.in_place)] * 2, -1)


class MutatingFeatures(Features):
    count = 2

    def forward(self, t, x, past):
        return multiply_by_two(x, self.in_place)


class MutatingLaw(Law):
    def forward(self, weights, error, features):
        return multiply_by_two(error, self.in_place)[..., None] - multiply_by_two(
            weights, self.in_place
        )


def make_loop(in_place, coupling=None):
    plant = MutatingPlant(in_place)
    ramp = MutatingRamp()
    features = MutatingFeatures(2)
    law = MutatingLaw()
    for module in (ramp, features, law):
        module.in_place = in_place
    network = Model(features, weights=0.5, coupling=coupling)
    if coupling is None:
        return ClosedLoop(plant, MutatingPlant(in_place), network, Direct(), law, disturbance=ramp)
    return ClosedLoop(Graph([plant], coupling), ramp, network, Direct(), law)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
@pytest.mark.parametrize("coupling", [None, Coupling(edges=[[0, 1]])], ids=["alone", "graph"])
def test_in_place_modification_does_not_affect_closed_loop(engine, coupling):
    expected = make_loop(False, coupling).simulate(TIMES, engine="torchdiffeq", **SOLVER_OPTIONS)
    torch.testing.assert_close(
        make_loop(True, coupling).simulate(TIMES, engine=engine, **SOLVER_OPTIONS), expected
    )


def test_in_place_modification_does_not_affect_open_loop():
    fields = OpenLoop(MutatingPlant(True)), OpenLoop(MutatingPlant(False))
    runs = (
        ddeint(field, field.history(), TIMES, engine="torchdiffeq", **SOLVER_OPTIONS)
        for field in fields
    )
    torch.testing.assert_close(*runs)
