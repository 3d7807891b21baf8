"""The controller's model of the plant's input: the nominal matrix G and the saturation limit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.networks import Model
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.plant import (
    Plant,
    call_with_cloned_arguments,
    describe_actuation_remedy,
    enter_solver_context,
    supports_batching,
)
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_shape, make_buffer


class Actuator(nn.Module):
    """The nominal input matrix G and the saturation limit of u.

    Args:
        inputs: The shape of u: (inputs,), or (nodes, inputs) on a graph.
        matrix: G, shape (n, inputs), or a function of x that returns it. None is the identity.
        limit: The bound on |u|, a number or one for each input. None means no saturation.
    """

    @check_argument_types
    def __init__(
        self,
        inputs: tuple[int, ...],
        matrix: Callable[[Tensor], Tensor] | TensorLike = None,
        limit: TensorLike = None,
    ) -> None:
        super().__init__()
        self.inputs = check_shape("inputs", inputs)
        is_constant = matrix is not None and not callable(matrix)
        self.matrix = make_buffer("plant.input_matrix", matrix, None) if is_constant else matrix
        self.batched = not callable(matrix) or supports_batching(
            getattr(matrix, "__self__", matrix)
        )
        self.limit = (
            None
            if limit is None
            else make_buffer("input.limit", limit, self.inputs, exclusive_minimum=0)
        )

    def share_plant_buffers(self, plant: nn.Module, sources: Mapping[str, Any]) -> None:
        """Replace the copy `matrix` or `limit` by its source, if that is a buffer of `plant`."""
        for name, source in sources.items():
            if any(source is buffer for buffer in plant.buffers()):
                self.register_buffer(name, source, persistent=False)

    def compute_matrix(self, x: Tensor) -> Tensor:
        """Return G at the state x, shape (..., n, inputs). `matrix` must not be None."""
        if not callable(self.matrix):
            return self.matrix.to(x.dtype)
        if self.batched or x.ndim <= len(self.inputs):
            return call_with_cloned_arguments(self.matrix, x)
        try:
            return torch.vmap(self.compute_matrix)(x)
        except RuntimeError:  # `matrix` branches on x, or converts it to Python numbers
            return torch.stack([self.compute_matrix(state) for state in x])

    def compute_effect(self, x: Tensor, u: Tensor) -> Tensor:
        """Return G u, shape (..., n)."""
        return u if self.matrix is None else matvec(self.compute_matrix(x), u)

    def compute_input(self, x: Tensor, effect: Tensor) -> Tensor:
        """Return G⁺ effect, the minimum-norm u with G u = effect, shape (..., inputs)."""
        if self.matrix is None:
            return effect
        matrix = self.compute_matrix(x)
        if not callable(self.matrix):
            return matvec(torch.linalg.pinv(matrix), effect)
        if matrix.shape[-2] == matrix.shape[-1]:
            return _solve_linear_system(matrix, effect)
        return matvec(matrix.mT, _solve_linear_system(matrix @ matrix.mT, effect))

    @enter_solver_context()
    def check_invertible(self, x: Tensor) -> None:
        """Raise `ArgumentError` unless G has full row rank at the initial state x."""
        if self.matrix is None:
            return
        matrix = self.compute_matrix(x)
        rank = int(torch.linalg.matrix_rank(matrix).min())
        if rank < matrix.shape[-2]:
            order = x.shape[-1] // matrix.shape[-2]
            raise ArgumentError(
                "plant.input_matrix",
                f"has rank {rank} at the initial state, below the {matrix.shape[-2]} tracked "
                f"components. {describe_actuation_remedy(order)}",
            )


def _solve_linear_system(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.linalg.solve(matrix, vector.unsqueeze(-1)).squeeze(-1)


class LearnedPlant(Plant):
    """ẋ = f̂(x) + G u, or q̈ = f̂(x) + G u: a model as a plant, for simulation or fitting.

    Args:
        network: The model f̂.
        actuator: The source of G.
    """

    @check_argument_types
    def __init__(self, network: Model, actuator: Actuator) -> None:
        super().__init__()
        self.network = network
        self.actuator = actuator
        self.order = network.size // network.outputs
        self.input_matrix = None if actuator.matrix is None else actuator.compute_matrix

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        rate = self.network(t, x, past) + self.actuator.compute_effect(x, u)
        return rate if self.order == 1 else torch.cat([self.network.select_outputs(x), rate], -1)
