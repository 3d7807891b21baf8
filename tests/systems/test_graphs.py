"""`Coupling` and `Graph`, against explicit sums over the edges."""

import math

import networkx
import pytest
import torch

from rnn_track.systems import Chen, Coupling, Graph, Lorenz
from rnn_track.systems.delays import PerConnection

T = torch.tensor(1.0, dtype=torch.float64)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("nodes", [4, 20], ids=["dense", "sparse"])
@pytest.mark.parametrize("delay", ["none", "sender", "both", "edges", "edges both"])
def test_coupling_matches_explicit_sum(delay, nodes, batch, draw_uniform, make_exponential_past):
    strengths = draw_uniform(nodes, nodes) * (draw_uniform(nodes, nodes).T > 0.4)
    inner = draw_uniform(2, 2)
    x = draw_uniform(*batch, nodes, 2)
    lags = draw_uniform(nodes, nodes)
    if "edges" not in delay:
        lags = torch.full_like(lags, 0.0 if delay == "none" else 0.3)
    coupling_delay = PerConnection(lags) if "edges" in delay else None if delay == "none" else 0.3
    coupling = Coupling(
        matrix=strengths, strength=2.0, inner=inner, delay=coupling_delay, delay_own="both" in delay
    )
    expected = torch.zeros_like(x)
    for i in range(nodes):
        for j in set(range(nodes)) - {i}:
            decay = math.exp(-lags[i, j])
            difference = decay * x[..., j, :] - (decay if "both" in delay else 1) * x[..., i, :]
            expected[..., i, :] += 2 * strengths[i, j] * difference @ inner.T
    torch.testing.assert_close(coupling(T, x, make_exponential_past(x)), expected)


def test_edges_matrices_and_networkx_describe_the_same_graph():
    expected = torch.tensor([[0.0, 0, 0], [2, -2, 0], [0, 1, -1]], dtype=torch.float64)
    graph = networkx.DiGraph([(0, 1, {"weight": 2}), (1, 2)])
    for coupling in (
        Coupling(edges=[[0, 1, 2], [1, 2, 1]], directed=True),
        Coupling(matrix=expected),
        Coupling(graph=graph),
    ):
        torch.testing.assert_close(coupling.build_matrix(), expected)
    undirected = Coupling(edges=[[0, 1], [1, 2]]).build_matrix()
    torch.testing.assert_close(undirected, Coupling(graph=networkx.path_graph(3)).build_matrix())


def test_only_symmetric_undelayed_positive_coupling_is_dissipative():
    edges = [[0, 1], [1, 2]]
    assert Coupling(edges, inner=[[1, 1], [-1, 0]]).is_dissipative()
    for change in (
        {"directed": True},
        {"delay": 0.1},
        {"strength": -1},
        {"inner": [[0, 0], [1, 0]]},
    ):
        assert not Coupling(edges, **change).is_dissipative()


class UnbatchedNode(torch.nn.Module):
    """With three such nodes, a batched call would return a wrong result without an error."""

    history = (1.0, 2.0, 3.0)

    def forward(self, t, x, past, u):
        a, b, c = x
        return torch.stack([b, c * past(0.5)[0], a]) + u


def test_graph_matches_per_node_evaluation(draw_uniform, make_exponential_past):
    lorenz = Lorenz()
    chen = Chen()
    unbatched = UnbatchedNode()
    nodes = [chen, unbatched, lorenz, chen, unbatched, unbatched, chen]
    coupling = Coupling(graph=networkx.cycle_graph(7))
    graph = Graph(nodes, coupling)
    (x, u) = draw_uniform(2, 7, 3)
    expected = torch.stack(
        [node(T, x[i], make_exponential_past(x[i]), u[i]) for i, node in enumerate(nodes)]
    )
    torch.testing.assert_close(
        graph(T, x, make_exponential_past(x), u), expected + coupling.build_matrix() @ x
    )
    assert len(graph.groups) == 5  # the three Chen nodes share a call
    assert graph.history[2].tolist() == [10, 0, 10]
