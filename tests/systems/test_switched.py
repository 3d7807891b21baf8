"""`Switched` against a product of matrix exponentials, and against SciPy."""

import numpy as np
import pytest
import torch
from scipy.linalg import expm

from rnn_track import (
    ArgumentError,
    Coupling,
    Event,
    FractionalHopfield,
    Graph,
    Helicopter,
    Hopfield,
    InputError,
    Lorenz,
    OpenLoop,
    Solver,
    Switched,
    ddeint,
)

# Each is stable, and switching between them is not.
MATRICES = np.array([[[-0.1, 1.0], [-4.0, -0.1]], [[-0.1, 4.0], [-1.0, -0.1]]])


def make_linear_modes():
    return [Hopfield(0.0, matrix, activation="linear") for matrix in MATRICES]


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_linear_modes_give_product_of_matrix_exponentials(engine):
    network = Switched(make_linear_modes(), dwell_time=0.7, sequence=[1, 0, 0])
    monodromy = expm(1.4 * MATRICES[0]) @ expm(0.7 * MATRICES[1])
    x0 = torch.tensor([1.0, -0.5], dtype=torch.float64)
    x = ddeint(network, x0, [0.0, 2.1, 4.2], engine=engine, rtol=1e-9)
    expected = [np.linalg.matrix_power(monodromy, count) @ x0.numpy() for count in range(3)]
    np.testing.assert_allclose(x, expected, atol=1e-7)


def test_short_mode_is_never_skipped_and_costs_one_step_per_dwell_time():
    modes = [Hopfield(0.0, [[0.0]], bias=bias) for bias in (0.0, 1.0)]
    network = Switched(modes, dwell_time=0.003, sequence=[0] * 99 + [1])
    integration = Solver(network).start(torch.zeros(1, dtype=torch.float64), 0.0, 30.0)
    x = integration.advance([30.0])
    assert x.item() == pytest.approx(0.3, rel=1e-9)
    assert integration.steps < 1.05 * 30 / 0.003


def test_delayed_network_matches_scipy(compose_config, build_experiment, make_reference_solver):
    overrides = "experiment=switched_network plant.dwell_time=0.25 lag=0.5"
    modes = compose_config(overrides)["plant"]["modes"]
    reference = make_reference_solver([0.5, 0.5], lag=0.5)
    for index in range(12):
        mode = modes[index % 2]

        def compute_rate(t, x, delayed, mode=mode):
            return -x + mode["weight"] @ np.tanh(x) + mode["delayed_weight"] @ np.tanh(delayed)

        reference.advance(compute_rate, 0.25 * (index + 1))
    t = torch.linspace(0, 3, 31, dtype=torch.float64)
    field = OpenLoop(build_experiment(overrides).plant)
    x = ddeint(field, field.history(), t, rtol=1e-9)["plant"]
    np.testing.assert_allclose(x, reference.sample_states(t), atol=1e-6)


def test_graph_and_loop_list_each_switching_period_once(build_experiment):
    nodes = [Switched(make_linear_modes(), dwell_time) for dwell_time in (0.5, 0.5, 0.2)]
    graph = Graph(nodes, Coupling(edges=[[0, 1], [1, 2]]))
    assert [event.period for event in graph.events] == [0.5, 0.2]
    loop = build_experiment("experiment=switched_network reference=switched_hopfield")
    assert [event.period for event in loop.events] == [5.0]


def test_plant_with_a_reset_is_refused_within_a_loop():
    plant = Lorenz()
    plant.events = [Event(lambda t, x, past: -x, period=1.0)]
    field = OpenLoop(plant)
    with pytest.raises(InputError, match=r"Lorenz.events must contain only"):
        ddeint(field, field.history(), [0.0, 1.0])


@pytest.mark.parametrize(
    ("make_modes", "message"),
    [
        (lambda: [Lorenz(), *make_linear_modes()], "modes.1 must have the state shape"),
        (lambda: [Helicopter()], "modes.0 has input_matrix"),
        (lambda: [FractionalHopfield(weight=[[1.0]])], "modes.0 has a fractional_order"),
    ],
)
def test_incompatible_mode_is_refused(make_modes, message):
    with pytest.raises(ArgumentError, match=message):
        Switched(make_modes())
