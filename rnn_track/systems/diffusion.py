"""Spatial diffusion as a coupling, which makes any plant a reaction–diffusion system."""

from typing import override

import torch
from torch import Tensor, nn

from rnn_track.systems.coupling import MAX_NODES, Coupling
from rnn_track.typing import TensorLike
from rnn_track.validation import check_choice, check_float, check_integer


class Diffusion(Coupling):
    """The term D Γ ∂²x/∂z² on 0 < z < `length`, by central differences of second order.

    Each grid point is a node, so `Graph([reaction], Diffusion())` is the equation
    ∂x/∂t = D Γ ∂²x/∂z² + reaction(t, x, past, u). Its fastest rate is 4D/h² for the grid spacing
    h, so a fine grid needs method="radau".

    Args:
        points: The number of grid points.
        length: The length of the domain.
        diffusivity: D, at least 0. It is the coupling's `strength`.
        boundary: dirichlet for x = 0 at both ends, or neumann for ∂x/∂z = 0.
        inner: Γ, shape (n, n). A diagonal one scales D for each component. None is the identity.

    Attributes:
        positions: z of each grid point, shape (points,). They are the interior points of a uniform
            grid for dirichlet, and the cell centres for neumann.
    """

    def __init__(
        self,
        points: int = 32,
        length: float = 1.0,
        diffusivity: float = 1.0,
        boundary: str = "dirichlet",
        inner: TensorLike = None,
    ) -> None:
        points = check_integer("points", points, minimum=2, maximum=MAX_NODES)
        length = check_float("length", length, minimum=1e-12, maximum=1e12)
        is_dirichlet = check_choice("boundary", boundary, ("dirichlet", "neumann")) == "dirichlet"
        spacing = length / (points + is_dirichlet)
        indices = torch.arange(points, dtype=torch.float64)
        weights = torch.full_like(indices, spacing**-2)
        super().__init__(
            edges=torch.stack([indices, indices + 1, weights], -1)[:-1],
            strength=check_float("diffusivity", diffusivity, minimum=0),
            inner=inner,
        )
        self.has_zero_row_sums = not is_dirichlet
        self.positions = nn.Buffer(
            spacing * (indices + (1 if is_dirichlet else 0.5)), persistent=False
        )
        # Each end point has a further edge, to a boundary node whose state is 0.
        is_grounded = ((indices == 0) | (indices == points - 1)) & is_dirichlet
        self.boundary_strengths = nn.Buffer(is_grounded * weights, persistent=False)

    @override
    def _compute_degrees(self) -> Tensor:
        return super()._compute_degrees() + self.strength * self.boundary_strengths
