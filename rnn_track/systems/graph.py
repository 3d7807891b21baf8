"""A plant that consists of heterogeneous nodes, coupled on a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.solve import Event, Past
from rnn_track.systems.coupling import Coupling
from rnn_track.systems.fractional import convert_to_order_option, get_fractional_order
from rnn_track.systems.past import PastView, make_derived_past
from rnn_track.systems.plant import (
    Input,
    Plant,
    call_with_cloned_arguments,
    check_plant,
    collect_switching_events,
    evaluate_diffusion,
    evaluate_dynamics,
    get_input_shape,
    resolve_initial_state,
    supports_batching,
)
from rnn_track.validation import (
    MAX_MAGNITUDE,
    check_argument_types,
    check_choice,
    check_tensor,
)


class Graph(Plant):
    """Coupled plants: ẋᵢ = nodeᵢ(t, xᵢ, past, uᵢ) + Σⱼ cᵢⱼ Γ (xⱼ − xᵢ), with x of shape (nodes, n).

    Nodes that are the same object are evaluated in one batch, if they are built in or set
    `batched`.

    Args:
        nodes: A list of plants, or a mapping from names to plants. A list that is shorter than
            the graph repeats.
        coupling: The graph and its coupling term.
        layout: The name of each node's plant, if `nodes` is a mapping. None is the mapping's order.
    """

    @check_argument_types
    def __init__(
        self,
        nodes: Sequence[nn.Module] | Mapping[str, nn.Module],
        coupling: Coupling | None,
        layout: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if coupling is None:
            raise ArgumentError("nodes", "require a graph: choose a coupling")
        if isinstance(nodes, Mapping):
            nodes = [nodes[check_choice("layout", name, nodes)] for name in layout or nodes]
        elif layout is not None:
            raise ArgumentError("layout", "requires nodes to be a mapping from names to plants")
        if not 0 < len(nodes) <= coupling.nodes:
            raise ArgumentError(
                "nodes", f"must list 1 to {coupling.nodes} plants for this graph, got {len(nodes)}"
            )
        self.nodes = [nodes[index % len(nodes)] for index in range(coupling.nodes)]
        self.coupling = coupling

        rows_by_node: dict[nn.Module, list[int]] = {}
        for row, node in enumerate(self.nodes):
            rows_by_node.setdefault(node, []).append(row)
        initial_states = {node: resolve_initial_state(node) for node in rows_by_node}
        self._merge_node_attributes(initial_states)
        self.history = torch.stack([initial_states[node] for node in self.nodes])
        groups: list[NodeGroup] = []
        for node, rows in rows_by_node.items():
            if supports_batching(node):
                groups.append(NodeGroup(node, rows))
            else:
                groups.extend(NodeGroup(node, [row]) for row in rows)
        self.batched = all(supports_batching(node) for node in rows_by_node)
        self.groups: Any = nn.ModuleList(groups)
        permutation = torch.tensor([row for group in groups for row in group.rows])
        is_sorted = (permutation.diff() > 0).all()
        self._inverse_permutation = None if is_sorted else permutation.argsort()

    @property
    def events(self) -> list[Event]:
        """The switches of the nodes."""
        return collect_switching_events(group.node for group in self.groups)

    def _merge_node_attributes(self, initial_states: dict[nn.Module, Tensor]) -> None:
        """Set this plant's optional attributes from those of the nodes, which must agree."""
        for node, x in initial_states.items():
            check_plant(node, x, "nodes")
        signatures = {
            (x.shape, get_input_shape(node, x), getattr(node, "order", 1))
            for node, x in initial_states.items()
        }
        state_shape, input_shape, self.order = signatures.pop()
        if signatures or len(state_shape) != 1:
            raise ArgumentError("nodes", "must have the same state size, input size and order")
        self._check_inner_coupling(state_shape[0])
        self.labels = getattr(self.nodes[0], "labels", None)
        orders = {node: get_fractional_order(node, state_shape, "nodes") for node in initial_states}
        self.fractional_order = convert_to_order_option(
            torch.stack([orders[node] for node in self.nodes])
        )
        limits = [getattr(node, "input_limit", None) for node in self.nodes]
        if any(limit is not None for limit in limits):
            rows = [
                check_tensor("input_limit", MAX_MAGNITUDE if limit is None else limit, input_shape)
                for limit in limits
            ]
            self.input_limit = torch.stack(rows)
        if any(getattr(node, "input_matrix", None) is not None for node in initial_states):
            self.input_matrix = self._compute_input_matrix
        if any(hasattr(node, "diffusion") for node in initial_states):
            self.diffusion = self._compute_diffusion

    def _check_inner_coupling(self, state_size: int) -> None:
        inner = self.coupling.inner
        if inner is not None and len(inner) != state_size:
            raise ArgumentError(
                "coupling.inner",
                f"must be {state_size} × {state_size} to match the nodes' state, "
                f"got {len(inner)} × {len(inner)}",
            )
        if self.order == 2 and (inner is None or inner[: state_size // 2].any()):
            raise ArgumentError(
                "coupling.inner",
                "must not act on the positions of second-order nodes: its upper half must be "
                "zero, as in [[0, 0], [1, 0]]",
            )

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        def evaluate_group(group: NodeGroup) -> Tensor:
            group_input = group.select_rows(u) if isinstance(u, Tensor) else u
            group_past = group.select_past(past, x)
            return evaluate_dynamics(group.node, t, group.select_rows(x), group_past, group_input)

        return self._evaluate_node_groups(evaluate_group) + self.coupling(t, x, past)

    def _compute_diffusion(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        def evaluate_group(group: NodeGroup) -> Tensor:
            group_past = group.select_past(past, x)
            return evaluate_diffusion(group.node, t, group.select_rows(x), group_past)

        return self._evaluate_node_groups(evaluate_group)

    def _compute_input_matrix(self, x: Tensor) -> Tensor:
        row_count = x.shape[-1] // self.order

        def evaluate_group(group: NodeGroup) -> Tensor:
            group_state = group.select_rows(x)
            matrix: Any = getattr(group.node, "input_matrix", None)
            if callable(matrix):
                matrix = call_with_cloned_arguments(matrix, group_state)
            elif matrix is None:
                matrix = torch.eye(row_count, dtype=x.dtype, device=x.device)
            else:
                matrix = torch.as_tensor(matrix, dtype=x.dtype, device=x.device)
            return matrix.expand(*group_state.shape[:-1], row_count, -1).flatten(-2)

        return self._evaluate_node_groups(evaluate_group).unflatten(-1, (row_count, -1))

    def _evaluate_node_groups(self, evaluate_group: Callable[[NodeGroup], Tensor]) -> Tensor:
        """Evaluate each group, and concatenate the results in node order."""
        results = [
            evaluate_group(group).unsqueeze(-2) if group.is_single else evaluate_group(group)
            for group in self.groups
        ]
        result = results[0] if len(results) == 1 else torch.cat(results, -2)
        if self._inverse_permutation is None:
            return result
        return result.index_select(-2, self._inverse_permutation.to(result.device))


class NodeGroup(nn.Module):
    """The rows of a graph's state that one module evaluates. A single row has no node axis.

    The rows determine the graph's structure, so they are not a buffer.
    """

    def __init__(self, node: nn.Module, rows: list[int]) -> None:
        super().__init__()
        self.node: Any = node
        self.rows = tuple(rows)
        self._row_indices = torch.tensor(rows)
        self.first_row = rows[0]
        self.last_row = rows[-1]
        self.is_single = len(rows) == 1

    def select_rows(self, x: Tensor) -> Tensor:
        """Return this group's rows of `x`, which has shape (..., nodes, n)."""
        if self.is_single:
            return x[..., self.first_row, :]
        if len(self.rows) == x.shape[-2]:
            return x
        if len(self.rows) == self.last_row - self.first_row + 1:
            return x[..., self.first_row : self.last_row + 1, :]
        return x.index_select(-2, self._row_indices.to(x.device))

    def select_past(self, past: Past, x: Tensor) -> PastView:
        """Return the past of this group's rows of `x`."""

        def read_rows(lag: Any, index: Tensor | None) -> Tensor:
            if index is None or x.ndim > 2:  # `index` selects along the batch axis, if there is one
                return self.select_rows(past(lag, index=index))
            if not self.is_single:
                return past(lag, index=self._row_indices.to(x.device)[index])
            lag, index = torch.broadcast_tensors(torch.as_tensor(lag, dtype=x.dtype), index)
            return self.select_rows(past(lag)).gather(-1, index.unsqueeze(-1)).squeeze(-1)

        return make_derived_past(past, f"node {self.first_row}", read_rows)
