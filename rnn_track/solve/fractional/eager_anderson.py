"""Anderson acceleration for tensors, and the gradient of the fixed point that it finds."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.solve.fractional.collocation import (
    ANDERSON_DEPTH,
    ANDERSON_RANK_TOLERANCE,
    BACKTRACK_FACTOR,
    ITERATION_TOLERANCE,
    MAX_BACKTRACKS,
    MAX_ITERATIONS,
)

_ADJOINT_RTOL = 1e-9  # of each component's cotangent
_ADJOINT_ROUNDING_ERROR = 1e-13  # of the largest cotangent


class FixedPoint(NamedTuple):
    """The result of `find_fixed_point`. `first_image` is G at the initial guess."""

    solution: Tensor
    first_image: Tensor
    iteration_count: int
    has_converged: bool


def find_fixed_point(
    compute_image: Callable[[Tensor], tuple[Tensor, Tensor]], guess: Tensor
) -> FixedPoint:
    """Solve X = G(X). Each iterate combines the latest images to minimize the weighted residual.

    Args:
        compute_image: Maps X to G(X), and to each entry's tolerance, which broadcasts to X.
        guess: The first iterate.
    """
    iterate = previous_iterate = first_image = guess
    images = deque[Tensor](maxlen=ANDERSON_DEPTH)  # the newest comes first
    residuals = deque[Tensor](maxlen=ANDERSON_DEPTH)
    norm = math.inf
    iteration_count = backtrack_count = 0
    while not norm <= ITERATION_TOLERANCE and iteration_count < MAX_ITERATIONS:
        image, scale = compute_image(iterate)
        norm = ((image - iterate) / scale).square().mean().sqrt().item()
        if not math.isfinite(norm):
            if not iteration_count or backtrack_count == MAX_BACKTRACKS:
                return FixedPoint(image, first_image, iteration_count, has_converged=False)
            iterate = previous_iterate.lerp(iterate, BACKTRACK_FACTOR)
            backtrack_count += 1
            continue
        first_image = first_image if iteration_count else image
        iteration_count += 1
        images.appendleft(image)
        residuals.appendleft(image - iterate)
        weighted = (torch.stack([*residuals]) / scale).flatten(1)
        previous_iterate = iterate
        iterate = image - _compute_correction(weighted, torch.stack([*images]))
    return FixedPoint(iterate, first_image, iteration_count, norm <= ITERATION_TOLERANCE)


def _compute_correction(residuals: Tensor, images: Tensor) -> Tensor:
    """Return the combination of image differences whose residual differences fit the newest."""
    differences = residuals.diff(dim=0).T
    basis, triangle = torch.linalg.qr(differences)
    diagonal = triangle.diagonal().abs()
    is_independent = diagonal > ANDERSON_RANK_TOLERANCE * differences.norm(dim=0)[: len(diagonal)]
    rank = int(is_independent.cumprod(0).sum())
    projection = basis[:, :rank].T @ residuals[0, :, None]
    coefficients = torch.linalg.solve_triangular(triangle[:rank, :rank], projection, upper=True)
    return torch.tensordot(coefficients[:, 0], images.diff(dim=0)[:rank], 1)


class ImplicitGradient(torch.autograd.Function):
    """The identity on F = Φ(F, θ), whose backward pass solves u = cotangent + (∂Φ/∂F)ᵀu.

    Differentiating the iterations would be wrong wherever they converge sooner than their
    derivative does, as at rest.
    """

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, compute_vjp: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.compute_vjp = compute_vjp
        return slopes.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise InputError("fractional_order cannot be combined with create_graph=True.")

        def compute_image(iterate: Tensor) -> tuple[Tensor, Tensor]:
            image = cotangent + ctx.compute_vjp(iterate)
            magnitude = torch.cat([image, iterate, cotangent]).abs().amax(0)
            floor = _ADJOINT_ROUNDING_ERROR * magnitude.max() + torch.finfo(image.dtype).tiny
            return image, _ADJOINT_RTOL * magnitude + floor

        result = find_fixed_point(compute_image, cotangent)
        if not result.has_converged and result.iteration_count:  # or else it is not finite
            raise InputError(
                "The solution has no reliable gradient: the adjoint of a step did not converge "
                "with fractional_order. Pass a smaller max_step or step_size."
            )
        return result.solution, None
