"""Config options give the same result on both engines, and an invalid setting is named."""

import re

import pytest
import torch

from rnn_track.errors import InputError

SMALL = "experiment=unknown_hopfield network=hopfield"


@pytest.mark.parametrize(
    "overrides",
    [
        "start=0.1 controller=pid input.limit=50 delay=gamma",
        "start=0 law=dead_zone law.gain=1 law.leakage=1 law.e_modification=1 law.radius=1 "
        "delay=per_connection",
        "experiment=helicopter noise.percent=1 change.at=0.1 failure.at=0.15 input.gain=1.3",
        "experiment=arm network=[hidden,radial] network.features.hidden.gain=10 reference=spline",
        "experiment=unknown_mackey_glass network=lag_bank delay=mixture disturbance=sines",
        "experiment=unknown_chua network=linear reference=steps reference.times=[0,0.05,5,9,20]",
        f"{SMALL} coupling=small_world coupling.delay=0.05 delay=state_dependent noise.std=0.01 "
        "controller=direct law=composite",
        "experiment=custom network=linear plant=pendulum coupling=ring "
        "coupling.inner=[[0,0],[1,0]]",
    ],
)
def test_native_engine_matches_torchdiffeq(overrides, build_experiment, simulate_loop):
    loop = build_experiment(overrides)
    solver_options = {"method": "euler", "step_size": 0.0005}
    _, native = simulate_loop(loop, 0.2, engine="native", **solver_options)
    _, eager = simulate_loop(loop, 0.2, engine="torchdiffeq", **solver_options)
    torch.testing.assert_close(native, eager, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("law.gain=-1", "law.gain must be above 0"),
        ("law.gain=fast", "law.gain must be a number"),
        ("law.gain=nan", "law.gain must be finite"),
        ("+law.gian=1", "Did you mean law.gain?"),
        ("controller.beta=0.5", "controller.beta must be at least 1"),
        ("delay.lag=-1", "delay.lag must be at least 0"),
        ("lag=-1", "lag must be at least 0"),
        ("start=-1", "start must be at least 0"),
        ("plant.history=[1,2]", "plant.history must have shape (4, 3), got (2,)"),
        ("plant.delayed_weight=[[1,2],[3]]", "plant.delayed_weight must be a number or a regular"),
        ("plant.activation=swish", "plant.activation must be one of tanh"),
        ("plant=custom", "plant._target_ must name a class"),
        ("plant._target_=nowhere.py:Tank", "plant._target_: cannot load"),
        ("plant._target_=nowhere.Tank", "plant._target_: cannot load"),
        ("network.weights=[[1,2]]", "network.weights must have shape (4, 3, 3)"),
        ("network=hidden network.features.hidden.units=2.5", "network.features.hidden.units must"),
        (
            "network=polynomial network.features.polynomial.degree=50",
            "polynomial.degree must be at",
        ),
        ("reference=hes1", "reference has a state of shape (4, 2)"),
        ("reference.layout=[lorenz,chua]", "reference.layout must be one of lorenz, chen"),
        ("reference=spline reference.times=[3,1]", "reference.times must be"),
        ("reference=steps reference.values=[1,2]", "reference.values must have shape"),
        ("coupling.edges=[[0,1],[1,0]]", "coupling.edges lists a link twice"),
        ("coupling.inner=[[1]]", "coupling.inner must be 3 × 3"),
        ("coupling=small_world coupling.graph.k=99", "coupling.graph: "),
        ("experiment=unknown_hopfield delay=per_connection", "plant.delay has 3 × 3 delays"),
        ("input.limit=[1,2]", "input.limit must have shape"),
        ("input.gain=0", "input.gain must be above 0"),
        ("+input.gian=1", "Did you mean input.gain?"),
        ("noise.std=-1", "noise.std must be at least 0"),
        ("failure.at=1 failure.fraction=2", "failure.fraction must be at most 1"),
        ("change.at=1 +change.plant.rho=1", "change.plant.rho is not a setting"),
        ("experiment=custom plant=lorenz change.at=1", "change.plant must say what changes"),
    ],
)
def test_error_message_identifies_invalid_setting(overrides, message, build_experiment):
    with pytest.raises(InputError, match=re.escape(message)):
        build_experiment(overrides)


def test_error_message_identifies_invalid_plant_attribute(build_experiment):
    class InvalidPlant(torch.nn.Module):
        def forward(self, t, x, past, u):
            return x[0]

    plant = InvalidPlant()
    with pytest.raises(InputError, match=r"plant\.history is missing"):
        build_experiment("experiment=custom", plant)
    plant.history = [1.0, 2.0]
    with pytest.raises(InputError, match=r"shape \(2,\), got shape \(\)"):
        build_experiment("experiment=custom", plant)
    plant.forward = lambda t, x, past, u: x + u
    plant.input_matrix = [[0.0], [1.0]]
    with pytest.raises(InputError, match="order = 2"):
        build_experiment("experiment=custom", plant)
    plant.forward = lambda t, x, past: x
    with pytest.raises(InputError, match=r"forward\(self, t, x, past, u\)"):
        build_experiment("experiment=custom", plant)


def test_float32_plant_is_identified_on_a_graph(build_experiment, simulate_loop):
    class Float32Plant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.history = torch.ones(2)
            self.input_matrix = 2 * torch.eye(2)
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, t, x, past, u):
            return self.layer(x) + u @ self.input_matrix

    plant = Float32Plant()
    loop = build_experiment(
        "experiment=custom network=linear network.scale=1 coupling=edges "
        "controller=direct law=composite_high_gain",
        plant,
    )
    _, run = simulate_loop(loop, 30.0, 1.0)
    ideal_weights = torch.cat([plant.layer.bias[:, None], plant.layer.weight], -1).double()
    torch.testing.assert_close(run["weights"][-1], ideal_weights.expand(4, 2, 3), atol=1e-5, rtol=0)


def test_seed_determines_random_features(build_experiment):
    first, repeated, other = (
        build_experiment(
            f"experiment=unknown_chua network=gaussian_bumps seed={seed}"
        ).network.state_dict()
        for seed in (1, 1, 2)
    )
    assert all(torch.equal(first[key], repeated[key]) for key in first)
    assert not all(torch.equal(first[key], other[key]) for key in first)


@pytest.mark.parametrize("input_matrix", [None, [[1.0], [-1.0]]])
def test_an_underactuated_second_order_plant_is_not_told_to_set_its_order(
    build_experiment, input_matrix
):
    class CartPole(torch.nn.Module):
        order = 2
        history = (0.0, 0.1, 0.0, 0.0)

        def forward(self, t, x, past, u):
            return torch.cat([x[2:], torch.stack([u[0], torch.sin(x[1]) - u[0]])])

    plant = CartPole()
    plant.input_matrix = input_matrix
    with pytest.raises(InputError, match="Each q̈ needs an independent input") as error:
        build_experiment("experiment=custom", plant)
    assert "order = 2" not in str(error.value)
