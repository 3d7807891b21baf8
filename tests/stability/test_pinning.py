"""Passivity degrees and pinning control, against closed forms and simulations."""

import networkx
import numpy as np
import pytest
import torch

from rnn_track import InputError, ddeint, networks
from rnn_track.stability import Pinned, passivity_degree, pin, v_stability
from rnn_track.systems import Chen, Coupling, Graph, Lorenz, MackeyGlass

LORENZ_DEGREE = 5.5 - np.hypot(4.5, 19)
CHEN_DEGREE = 3.5 - np.hypot(31.5, 14)


def simulate_node_distances(graph, gains, duration):
    t = torch.linspace(0, duration, 21, dtype=torch.float64)
    xs = ddeint(Pinned(graph, gains), graph.history, t, rtol=1e-6)
    return t.numpy(), xs.flatten(1).norm(dim=1).numpy()


@pytest.mark.parametrize(
    ("node", "exact"),
    [
        (Lorenz(), LORENZ_DEGREE),
        (Chen(), CHEN_DEGREE),
        (networks.Hopfield(1.0, [[3.0]], slope=0.5), -0.5),
        (networks.Hopfield(1.0, [[-3.0]]), 1.0),
        (networks.Static(2.0, [[3.0]], delay=0.0), -1.0),
    ],
)
def test_proved_degree_is_tight_lower_bound(node, exact):
    value, proved = passivity_degree(node)
    assert proved
    assert exact - 1e-4 < value < exact


def test_degree_requires_metric_that_cancels_quadratic_terms():
    degree = passivity_degree(Lorenz(), metric=np.diag([2.8, 1, 1])).value
    assert degree == pytest.approx(5.5 - np.hypot(4.5, np.sqrt(280)), abs=1e-4)
    assert passivity_degree(Lorenz(), metric=np.diag([1, 1, 2])).value == -np.inf


def test_sampled_degree_is_not_certified():
    class LorenzSubclass(Lorenz):
        pass

    value, proved = passivity_degree(LorenzSubclass())
    assert not proved
    assert LORENZ_DEGREE < value < LORENZ_DEGREE + 0.2
    pinning = pin(Graph([LorenzSubclass()], Coupling([[0, 1]])))
    assert pinning.margin > 0 and pinning.estimated and not pinning.certified


def test_pinned_lorenz_chen_network_converges_at_certified_rate(make_system):
    graph = make_system("lorenz_chen")
    pinning = pin(graph, margin=1.0)
    assert pinning.certified and pinning.nodes == [0, 1, 2, 3]
    # Along (1, 1, 1, 1) the coupling term is zero, so no smaller sum passes.
    assert pinning.gains.sum() == pytest.approx(4 - LORENZ_DEGREE - 3 * CHEN_DEGREE, rel=1e-4)
    t, distance = simulate_node_distances(graph, pinning.gains, 2.0)
    assert (distance <= distance[0] * np.exp(-t) * (1 + 1e-9)).all()
    assert not v_stability(graph, 0.9 * pinning.gains).certified
    assert simulate_node_distances(graph, 0.0, 2.0)[1][-1] > 10


def test_strongly_coupled_star_pins_only_hub():
    graph = Graph([Lorenz()], Coupling([[2, 0], [2, 1], [2, 3]], strength=20.0))
    pinning = pin(graph, margin=1.0)
    required_degree = 1 - LORENZ_DEGREE
    assert pinning.nodes == [2]
    assert pinning.gains[2] == pytest.approx(
        required_degree - 60 + 1200 / (20 - required_degree), rel=1e-4
    )
    t, distance = simulate_node_distances(graph, pinning.gains, 1.0)
    assert (distance <= distance[0] * np.exp(-t) * (1 + 1e-9)).all()
    with pytest.raises(InputError, match="no gains on nodes"):
        pin(graph, nodes=[0])


def test_pinned_set_of_large_graph_is_irreducible():
    topology = networkx.barabasi_albert_graph(150, 2, seed=0)
    pinning = pin(Graph([Lorenz()], Coupling(graph=topology, strength=10.0)))
    test_matrix = -LORENZ_DEGREE * np.eye(150) - 10 * networkx.laplacian_matrix(topology).toarray()
    assert pinning.certified and len(pinning.nodes) < 75
    assert np.linalg.eigvalsh(test_matrix - np.diag(pinning.gains))[-1] == pytest.approx(
        -0.1, abs=1e-3
    )
    for node in pinning.nodes:
        unpinned = [i for i in range(150) if i == node or i not in pinning.nodes]
        assert np.linalg.eigvalsh(test_matrix[np.ix_(unpinned, unpinned)])[-1] > -0.1001


def test_violated_assumptions_raise_input_error():
    skew = np.eye(3) + np.eye(3, k=1)
    for call, message in [
        (lambda: passivity_degree(Lorenz(), [1, 2, 3]), "equilibrium must be a zero"),
        (lambda: passivity_degree(MackeyGlass()), "without delays"),
        (lambda: passivity_degree(Lorenz(), inner=-np.eye(3)), "QΓ"),
        (lambda: pin(Graph([Lorenz()], Coupling([[0, 1]], delay=0.1))), "no delay"),
        (lambda: pin(Graph([Lorenz()], Coupling([[0, 1]], directed=True, inner=skew))), "directed"),
        (
            lambda: pin(Graph([Lorenz()], Coupling([[0, 1]], inner=np.diag([0, 0, 1])))),
            "no passivity",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()
