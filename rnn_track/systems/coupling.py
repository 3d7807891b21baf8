"""Diffusive coupling on a graph."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.delays import Delay, Point, convert_to_delay
from rnn_track.systems.derived import derived_attribute
from rnn_track.typing import TensorLike
from rnn_track.validation import (
    check_argument_types,
    check_choice,
    check_float,
    check_integer,
    check_square_matrix,
    check_tensor,
    make_buffer,
    make_index_buffer,
)

MAX_DENSE_NODES = 12  # up to this size, a dense product is faster than a gather over the edges
MAX_NODES = 1_000_000


class PerEdge(Delay):
    """A random constant delay for each edge of a `Coupling`, equal in both directions.

    Args:
        shortest: The minimum delay.
        longest: The maximum delay.
        levels: The number of evenly spaced values to draw from. None draws from the continuous
            uniform distribution, which is slower, because steps end at each distinct delay.
        seed: The seed of the draw.
    """

    def __init__(
        self, shortest: float = 0.0, longest: float = 1.0, levels: int | None = 8, seed: int = 0
    ) -> None:
        super().__init__()
        shortest = check_float("shortest", shortest, minimum=0)
        self._interval = shortest, check_float("longest", longest, minimum=shortest)
        self.levels = None if levels is None else check_integer("levels", levels, minimum=2)
        self.seed = check_integer("seed", seed, minimum=0)
        self.unique_lags = nn.Buffer(torch.empty(0, dtype=torch.float64), persistent=False)

    @derived_attribute
    def shortest(self) -> float:
        return min([*self._interval, *self.unique_lags.tolist()])

    @derived_attribute
    def longest(self) -> float:
        return max([*self._interval, *self.unique_lags.tolist()])

    def draw_lags(self, edge_ids: Tensor, node_count: int) -> None:
        """Draw one delay per distinct value of `edge_ids`, which has an entry per directed edge."""
        unique_ids, edge_indices = edge_ids.unique(return_inverse=True)
        generator = torch.Generator().manual_seed(self.seed)
        fractions = torch.rand(len(unique_ids), generator=generator, dtype=torch.float64)
        fractions = fractions[edge_indices]
        if self.levels is not None:
            fractions = (fractions * self.levels).floor() / (self.levels - 1)
        shortest, longest = self._interval
        lags = (shortest + (longest - shortest) * fractions).clamp(max=longest)
        unique_lags, lag_indices = lags.unique(return_inverse=True)
        self.unique_lags = nn.Buffer(unique_lags, persistent=False)
        self.lag_indices = make_index_buffer(lag_indices)
        # A SIMD read of full states is faster than a lookup per edge, if enough rows are used.
        self.reads_full_states = 0 < len(unique_lags) * node_count <= 4 * len(edge_ids)

    @property
    def lags(self) -> Tensor:
        """The delay of each directed edge."""
        return self.unique_lags[self.lag_indices]

    def forward(self, *_: Any, **__: Any) -> Tensor:
        raise InputError("PerEdge is valid only as the delay of a Coupling")


class Coupling(nn.Module):
    """Diffusive coupling: node i receives Σⱼ cᵢⱼ Γ (xⱼ − xᵢ), for x of shape (..., nodes, n).

    Exactly one of `edges`, `matrix` and `graph` defines the graph.

    Args:
        edges: Rows [i, j] or [i, j, weight], with zero-based node indices.
        matrix: cᵢⱼ, the weight from node j to node i, shape (nodes, nodes). The diagonal is
            ignored.
        graph: A networkx graph, whose edges may have a "weight".
        nodes: The number of nodes, if it exceeds that of the graph.
        directed: Whether a row of `edges` acts only from i to j.
        strength: A factor on every cᵢⱼ.
        inner: The inner coupling matrix Γ, shape (n, n). None is the identity.
        delay: The delay of xⱼ. `PerConnection` stores a nodes × nodes matrix, whereas `PerEdge`
            stores one delay per edge and suits large graphs.
        delay_own: Whether xᵢ is delayed too.

    Attributes:
        has_zero_row_sums: Whether the coupling vanishes where all nodes have the same state.
    """

    has_zero_row_sums = True

    @check_argument_types
    def __init__(
        self,
        edges: TensorLike = None,
        matrix: TensorLike = None,
        graph: Any = None,
        nodes: int | None = None,
        directed: bool = False,
        strength: float = 1.0,
        inner: TensorLike = None,
        delay: Delay | float | None = None,
        delay_own: bool = False,
    ) -> None:
        super().__init__()
        if sum(source is not None for source in (edges, matrix, graph)) != 1:
            raise ArgumentError("edges", "or matrix or graph must be given, and only one of them")
        if matrix is not None:
            node_count, links = _read_matrix_edges(matrix)
        elif graph is not None:
            node_count, links = _read_networkx_edges(graph)
        else:
            node_count, links = _read_edge_list(edges, directed)
        self.nodes = check_integer(
            "nodes", node_count if nodes is None else nodes, node_count, MAX_NODES
        )
        links = links[links[:, 0] != links[:, 1]]
        self.sources = make_index_buffer(links[:, 0])
        self.targets = make_index_buffer(links[:, 1])
        self.strengths = nn.Buffer(links[:, 2].clone(), persistent=False)
        self.strength = make_buffer("strength", strength)
        self.inner = None if inner is None else check_square_matrix("inner", inner)
        self.delay = None if delay is None else convert_to_delay(delay, connections=self.nodes)
        self.delay_own = delay_own
        if self.delay and self.delay.connections and not isinstance(self.delay, Point):
            raise ArgumentError("delay", "cannot be a mixture with one delay per edge")
        if isinstance(self.delay, PerEdge):
            low, high = torch.stack([self.sources, self.targets]).aminmax(dim=0)
            self.delay.draw_lags(low * self.nodes + high, self.nodes)

    def build_matrix(self) -> Tensor:
        """Return the dense coupling matrix C, with cᵢⱼ off the diagonal and −degreeᵢ on it."""
        return self._build_adjacency() - torch.diag(self._compute_degrees())

    def is_dissipative(self) -> bool:
        """Return whether eᵀ coupling(e) ≤ 0 for every e, by a sparse sufficient condition.

        The condition is: no delay, all cᵢⱼ ≥ 0, C symmetric, and Γ + Γᵀ ⪰ 0.
        """
        return self.delay is None and bool(self.evaluate_dissipativity())

    def evaluate_dissipativity(self) -> Tensor:
        """Return the condition of `is_dissipative` on C and Γ, as a traceable Boolean scalar."""
        forward_ids = self.targets * self.nodes + self.sources
        backward_ids = self.sources * self.nodes + self.targets
        edge_ids = torch.cat([forward_ids, backward_ids])
        # `unique` would have a data-dependent shape.
        edge_indices = torch.searchsorted(edge_ids.sort().values, edge_ids)
        signed_strengths = torch.cat([self.strengths, -self.strengths])
        zeros = signed_strengths.new_zeros(len(edge_ids))
        asymmetry = zeros.index_add(0, edge_indices, signed_strengths)
        condition = (asymmetry.abs() < 1e-12).all() & (self.strength * self.strengths >= 0).all()
        if self.inner is None:
            return condition
        return condition & (torch.linalg.eigvalsh(self.inner + self.inner.T)[0] >= -1e-12)

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        if self.delay is not None and (self.delay.connections or isinstance(self.delay, PerEdge)):
            total = self._sum_edge_delayed_differences(t, x, past)
        else:
            source_states = x if self.delay is None else self.delay(t, x, past)
            total = self._sum_differences(source_states, source_states if self.delay_own else x)
        return total if self.inner is None else matvec(self.inner, total)

    def _sum_differences(self, source_states: Tensor, target_states: Tensor) -> Tensor:
        if self.nodes > MAX_DENSE_NODES or not len(self.sources):
            received = self._sum_over_edges(
                source_states.index_select(-2, self.sources), target_states
            )
        elif source_states is target_states:
            return self.build_matrix() @ source_states
        else:
            received = self._build_adjacency() @ source_states
        return received - self._compute_degrees()[:, None] * target_states

    def _sum_edge_delayed_differences(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        if isinstance(self.delay, PerEdge):
            lags = self.delay.lags
        else:
            assert isinstance(self.delay, Point)
            lags = self.delay.compute_lag(t, x)[self.targets, self.sources]

        def read_delayed_states(nodes: Tensor) -> Tensor:
            if isinstance(self.delay, PerEdge) and self.delay.reads_full_states:
                states = past(self.delay.unique_lags).movedim(0, -3).flatten(-3, -2)
                return states.index_select(-2, self.delay.lag_indices * self.nodes + nodes)
            if x.ndim == 2:
                return past(lags, index=nodes)
            return past(lags).index_select(-2, nodes).diagonal(dim1=0, dim2=-2).mT

        source_states = read_delayed_states(self.sources)
        if self.delay_own:
            return self._sum_over_edges(source_states - read_delayed_states(self.targets), x)
        return self._sum_over_edges(source_states, x) - self._compute_degrees()[:, None] * x

    def _sum_over_edges(self, edge_values: Tensor, x: Tensor) -> Tensor:
        weighted = (self.strength * self.strengths)[:, None] * edge_values
        return torch.zeros_like(x).index_add(-2, self.targets, weighted)

    def _build_adjacency(self) -> Tensor:
        flat = self.strengths.new_zeros(self.nodes**2)
        flat = flat.index_add(0, self.targets * self.nodes + self.sources, self.strengths)
        return self.strength * flat.reshape(self.nodes, self.nodes)

    def _compute_degrees(self) -> Tensor:
        zeros = self.strengths.new_zeros(self.nodes)
        return self.strength * zeros.index_add(0, self.targets, self.strengths)


def select_pinned_nodes(
    coupling: Coupling,
    nodes: TensorLike = None,
    fraction: float | None = None,
    by: str = "degree",
    seed: int = 0,
) -> Tensor:
    """Return the pinned nodes: `nodes`, or a `fraction` of all, by out-degree or at random."""
    if nodes is not None:
        if fraction is not None:
            raise ArgumentError("nodes", "and fraction are both set: make one of them null")
        return check_tensor("nodes", nodes, minimum=0, maximum=coupling.nodes - 1)
    pinned_count = math.ceil(
        check_float("fraction", fraction, exclusive_minimum=0, maximum=1) * coupling.nodes - 1e-9
    )
    order = torch.randperm(coupling.nodes, generator=torch.Generator().manual_seed(seed))
    if check_choice("by", by, ("degree", "random")) == "degree":
        degrees = torch.bincount(coupling.sources, minlength=coupling.nodes)
        order = order[degrees[order].argsort(descending=True, stable=True)]  # random tie-breaking
    return order[: max(pinned_count, 1)]


# Each reader returns the node count, and the directed edges as rows (source, target, strength).


def _read_matrix_edges(matrix: TensorLike) -> tuple[int, Tensor]:
    matrix = check_square_matrix("matrix", matrix)
    targets, sources = matrix.nonzero(as_tuple=True)
    return len(matrix), torch.stack([sources, targets, matrix[targets, sources]], -1)


def _read_edge_list(edges: TensorLike, directed: bool) -> tuple[int, Tensor]:
    links = check_tensor("edges", edges)
    if links.ndim != 2 or links.shape[1] not in (2, 3):
        raise ArgumentError(
            "edges", f"must be rows [i, j] or [i, j, c], got shape {tuple(links.shape)}"
        )
    endpoints = links[:, :2]
    if (endpoints < 0).any() or (endpoints != endpoints.round()).any():
        raise ArgumentError("edges", "must contain non-negative integer node indices")
    pairs = endpoints if directed else endpoints.sort(-1).values
    if len(pairs.unique(dim=0)) < len(pairs):
        hint = "" if directed else ". Each edge acts both ways unless directed is true"
        raise ArgumentError("edges", f"lists a link twice{hint}")
    if links.shape[1] == 2:
        links = torch.cat([endpoints, torch.ones_like(endpoints[:, :1])], -1)
    return int(endpoints.max()) + 1, links if directed else torch.cat([links, links[:, [1, 0, 2]]])


def _read_networkx_edges(graph: Any) -> tuple[int, Tensor]:
    import networkx

    if not isinstance(graph, networkx.Graph) or not len(graph):
        raise ArgumentError("graph", f"must be a networkx graph with nodes, got {graph!r}")
    links = networkx.to_scipy_sparse_array(graph, dtype=float, format="coo")
    columns = [torch.as_tensor(part).double() for part in (links.row, links.col, links.data)]
    return len(graph), torch.stack(columns, -1)
