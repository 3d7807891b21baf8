"""V-stability of a coupled network, and the pinning control that achieves it.

With passivity degrees Θ, coupling matrix C and feedback −kᵢΓ(xᵢ − x̄), every node converges to x̄
if −Θ + C − K ≺ 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve import Past
from rnn_track.stability.arrays import check_array, convert_to_array
from rnn_track.stability.lmi import EPSILON, Array
from rnn_track.stability.passivity import check_metric, passivity_degree
from rnn_track.systems import Graph
from rnn_track.systems.fractional import check_ordinary_system
from rnn_track.typing import TensorLike
from rnn_track.validation import (
    check_argument_types,
    check_float,
    check_integer,
    check_type,
    make_buffer,
)

MAX_NODES = 2000
MAX_EXHAUSTIVE_NODES = 12  # up to this many nodes, every set of pinned nodes is tried
MAX_OPTIMIZED_GAINS = 40  # up to this many pinned nodes, the sum of the gains is minimized


@dataclass(frozen=True)
class Pinning:
    """The result of a V-stability test.

    Attributes:
        degrees: The passivity degree of each node, shape (nodes,).
        gains: The pinning gain of each node, shape (nodes,).
        margin: −λmax(−Θ + C − K) minus its rounding error. With Γ = I it is a convergence rate.
        estimated: Whether a degree is a sampled estimate, so that the test proves nothing.
    """

    degrees: Array
    gains: Array
    margin: float
    estimated: bool

    @property
    def nodes(self) -> list[int]:
        """The indices of the pinned nodes."""
        return np.flatnonzero(self.gains).tolist()

    @property
    def certified(self) -> bool:
        """Whether the convergence of every node is proved."""
        return self.margin > 0 and not self.estimated


class Pinned(nn.Module):
    """A graph under the pinning feedback −kᵢΓ(xᵢ − x̄), as a vector field for `ddeint`.

    Args:
        graph: The coupled network. Γ is the inner matrix of its coupling.
        gains: The kᵢ, a number or shape (nodes,).
        equilibrium: x̄, a number or shape (n,).
    """

    @check_argument_types
    def __init__(self, graph: Graph, gains: TensorLike, equilibrium: TensorLike = 0.0) -> None:
        super().__init__()
        check_ordinary_system(graph, "Pinned")
        node_count, size = graph.history.shape
        self.graph = graph
        self.gains = make_buffer("gains", gains, (node_count,))
        self.equilibrium = make_buffer("equilibrium", equilibrium, (size,))

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        feedback = self.gains[:, None] * (x - self.equilibrium)
        inner = self.graph.coupling.inner
        return self.graph(t, x, past) - (feedback if inner is None else feedback @ inner.T)


class _PassivityAnalysis(NamedTuple):
    """The part of the test that does not depend on the gains."""

    degrees: Array
    coupling: Array  # the symmetric part of C
    is_estimated: bool

    def evaluate_gains(self, gains: Array) -> Pinning:
        margin = -np.inf
        if not np.isinf(self.degrees).any():
            magnitude = (np.abs(self.degrees) + gains + np.abs(self.coupling).sum(axis=1)).max()
            min_eigenvalue = np.linalg.eigvalsh(np.diag(self.degrees + gains) - self.coupling)[0]
            margin = float(min_eigenvalue - 10 * (len(gains) + 10) ** 2 * EPSILON * magnitude)
        return Pinning(self.degrees, gains, margin, self.is_estimated)


def v_stability(
    graph: Graph, gains: TensorLike = 0.0, equilibrium: TensorLike = 0.0, metric: TensorLike = None
) -> Pinning:
    """Test whether −Θ + C − K ≺ 0 for the given pinning gains.

    Args:
        graph: A coupled network without delays.
        gains: The diagonal of K, a nonnegative number or shape (nodes,).
        equilibrium: The nodes' common equilibrium x̄, a number or shape (n,).
        metric: Q of the Lyapunov function, shape (n, n). None is the identity.

    Returns:
        The passivity degrees and the margin of the test.
    """
    analysis = _analyze_passivity(graph, equilibrium, metric)
    return analysis.evaluate_gains(check_array("gains", gains, analysis.degrees.shape, minimum=0))


def pin(
    graph: Graph,
    equilibrium: TensorLike = 0.0,
    metric: TensorLike = None,
    margin: float = 0.1,
    nodes: Sequence[int] | int | None = None,
) -> Pinning:
    """Select few nodes to pin, and small gains with which the V-stability test passes.

    Args:
        graph: A coupled network without delays.
        equilibrium: The nodes' common equilibrium x̄, a number or shape (n,).
        metric: Q of the Lyapunov function, shape (n, n). None is the identity.
        margin: The required value of −λmax(−Θ + C − K).
        nodes: The indices of the nodes to pin. None selects them.

    Returns:
        The gains, with the result of the test.
    """
    analysis = _analyze_passivity(graph, equilibrium, metric)
    degrees = analysis.degrees
    margin = check_float("margin", margin, exclusive_minimum=0)
    if indices := np.flatnonzero(np.isinf(degrees)).tolist():
        raise ArgumentError(
            "nodes", f"{indices} have no passivity degree with this metric and coupling"
        )
    test_matrix = analysis.coupling + np.diag(margin - degrees)  # K must dominate it
    if nodes is None:
        pinned = _select_pinned_nodes(test_matrix)
    else:
        requested = nodes if isinstance(nodes, Iterable) else [nodes]
        pinned = sorted({check_integer("nodes", i, 0, len(degrees) - 1) for i in requested})
    complement = _compute_schur_complement(test_matrix, pinned)
    if complement is None:
        raise InputError(
            f"no gains on nodes {pinned} pass the test: the unpinned nodes alone fail it"
        )
    gains = np.zeros(len(degrees))
    if pinned:
        gains[pinned] = _minimize_gains(complement)
    return analysis.evaluate_gains(gains)


def _analyze_passivity(
    graph: Graph, equilibrium: TensorLike, metric: TensorLike
) -> _PassivityAnalysis:
    if type(check_type("graph", graph, Graph)) is not Graph or graph.coupling.delay is not None:
        raise InputError("V-stability needs a Graph whose coupling has no delay")
    if not graph.coupling.has_zero_row_sums:
        raise InputError("V-stability does not support coupling.boundary=dirichlet")
    if len(graph.nodes) > MAX_NODES:
        raise InputError(f"V-stability supports at most {MAX_NODES} nodes, got {len(graph.nodes)}")
    size = graph.history.shape[1]
    Q, inner = check_metric(size, metric, graph.coupling.inner)
    coupling = convert_to_array(graph.coupling.build_matrix())
    if not (np.array_equal(coupling, coupling.T) or np.array_equal(Q @ inner, inner.T @ Q)):
        raise InputError("directed coupling can be tested only if QΓ is symmetric")
    centre = check_array("equilibrium", equilibrium, (size,))
    degree_by_node = {node: passivity_degree(node, centre, Q, inner) for node in set(graph.nodes)}
    return _PassivityAnalysis(
        degrees=np.array([degree_by_node[node].value for node in graph.nodes]),
        coupling=(coupling + coupling.T) / 2,
        is_estimated=not all(degree.proved for degree in degree_by_node.values()),
    )


def _compute_schur_complement(test_matrix: Array, pinned: Sequence[int]) -> Array | None:
    """Return the matrix that the gains of `pinned` must dominate, or None if no gains suffice."""
    is_pinned = np.isin(np.arange(len(test_matrix)), pinned)
    unpinned_rows = test_matrix[~is_pinned]
    try:
        factor = np.linalg.cholesky(-unpinned_rows[:, ~is_pinned])
    except np.linalg.LinAlgError:
        return None
    solved = np.linalg.solve(factor, unpinned_rows[:, is_pinned])
    return test_matrix[is_pinned][:, is_pinned] + solved.T @ solved


def _select_pinned_nodes(test_matrix: Array) -> list[int]:
    """Return a minimum set of nodes for a small graph, and an irreducible one for a large graph."""
    nodes = range(len(test_matrix))
    if len(nodes) <= MAX_EXHAUSTIVE_NODES:
        for count in range(len(nodes) + 1):
            traces = {
                subset: np.trace(complement)
                for subset in combinations(nodes, count)
                if (complement := _compute_schur_complement(test_matrix, subset)) is not None
            }
            if traces:
                return list(min(traces, key=traces.__getitem__))
    # Pivoted Cholesky: unpin the node with the largest pivot, while that is positive.
    pivots = -np.diag(test_matrix).copy()
    factor = np.zeros_like(test_matrix)
    pinned = set(nodes)
    for step in nodes:
        node = int(pivots.argmax())
        if pivots[node] <= 1e-9 * np.abs(test_matrix[node]).max():
            break
        row = test_matrix[node] + factor[:step, node] @ factor[:step]
        factor[step] = -row / np.sqrt(pivots[node])
        pivots -= factor[step] ** 2
        pivots[node] = -np.inf
        pinned.remove(node)
    return sorted(pinned)


def _minimize_gains(complement: Array) -> Array:
    """Return a diagonal K ⪰ `complement` with a small trace."""
    candidates = [np.zeros(len(complement)), np.diag(complement)]
    if 1 < len(complement) <= MAX_OPTIMIZED_GAINS:
        import cvxpy as cp

        scale = np.abs(complement).max() or 1.0
        gains = cp.Variable(len(complement), nonneg=True)
        problem = cp.Problem(cp.Minimize(cp.sum(gains)), [cp.diag(gains) >> complement / scale])
        problem.solve(solver="CLARABEL")
        if gains.value is not None:
            candidates.append(scale * np.asarray(gains.value))
    # The shift makes every candidate feasible, whatever the solver's accuracy.
    shifted = [k + np.linalg.eigvalsh(complement - np.diag(k))[-1] for k in candidates]
    return min((np.maximum(k, 0) for k in shifted), key=np.sum)
