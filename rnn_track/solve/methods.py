"""Butcher tableaus of the Runge–Kutta methods, and their dense output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

# A lookup inside the current step makes the step implicit. It is then solved by fixed-point
# iteration on the step's interpolant.
FIXED_STEP_ITERATIONS = 4  # each iteration gains one order
MAX_ITERATIONS = 8  # after which an adaptive step is retried with a smaller size
ITERATION_TOLERANCE = 0.2  # on the change between iterates, in units of the error tolerance
MAX_EXTRAPOLATION = 4.0  # the largest θ at which the first iterate reads the previous interpolant


@dataclass(frozen=True)
class ButcherTableau:
    """A Runge–Kutta method: kᵢ = f(t + cᵢh, x + h Σⱼ aᵢⱼ kⱼ).

    Every tableau is in FSAL (first same as last) form: the last row of `a` holds the solution
    weights b, so the last stage of a step is the first stage of the next.

    Attributes:
        name: The value of the option `method`.
        order: The order of the solution.
        a: The rows of the Runge–Kutta matrix, strictly lower triangular for an explicit method.
        c: The nodes.
        b_error: The weights of the embedded error estimate, or None for a fixed-step method.
        b_midpoint: The weights of x(t + h/2), which make the interpolant a quartic, or None.
    """

    name: str
    order: int
    a: tuple[tuple[float, ...], ...]
    c: tuple[float, ...]
    b_error: tuple[float, ...] | None = None
    b_midpoint: tuple[float, ...] | None = None
    is_implicit: ClassVar[bool] = False

    @property
    def is_adaptive(self) -> bool:
        return self.b_error is not None

    @property
    def dense_weights(self) -> NDArray[np.float64]:
        """D, shape (degree, stages), such that x(t + θh) = x + h Σₚ θᵖ⁺¹ (Dk)ₚ."""
        first_slope, *_, last_slope = np.eye(len(self.c))
        return self.compute_hermite_weights(np.append(self.a[-1], 0.0), first_slope, last_slope)

    def compute_hermite_weights(
        self, mean: NDArray[np.float64], first: NDArray[np.float64], last: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return D from the stage weights of the step's mean, first and last slopes."""
        if self.order == 1:
            return mean[None]
        cubic = np.stack([first, 3 * mean - 2 * first - last, first + last - 2 * mean])
        if self.b_midpoint is None:
            return cubic
        midpoint_residual = np.array(self.b_midpoint) - np.array([1 / 2, 1 / 4, 1 / 8]) @ cubic
        # 16θ²(1 − θ)² is 1 at the midpoint, and has zero value and slope at both ends.
        correction = np.outer([0, 16, -32, 16], midpoint_residual)
        return np.vstack([cubic, np.zeros_like(first)]) + correction


class ImplicitTableau(ButcherTableau):
    """An implicit method, whose interpolant u satisfies the equation at each node after c₀ = 0.

    The rows of `a` are full. The first stage has the weight 0, and only serves the error estimate:
    `b_error` gives the defect k₀ − u̇(t).
    """

    is_implicit = True

    @staticmethod
    def from_nodes(name: str, order: int, nodes: Sequence[float]) -> ImplicitTableau:
        """Return the method that collocates at `nodes`, of which the last must be 1."""
        weights = _integrate_lagrange_basis(nodes)
        a = np.vander(nodes, len(nodes) + 1, increasing=True)[:, 1:] @ weights
        rows = tuple((0.0, *row) for row in a.tolist())
        b_error = (1.0, *(-weights[0]).tolist())
        return ImplicitTableau(name, order, ((), *rows), (0.0, *nodes), b_error)

    @cached_property
    def dense_weights(self) -> NDArray[np.float64]:
        return np.pad(_integrate_lagrange_basis(self.c[1:]), ((0, 0), (1, 0)))


def _integrate_lagrange_basis(nodes: Sequence[float]) -> NDArray[np.float64]:
    """Return the coefficient of θᵖ⁺¹ in the integral of each node's Lagrange polynomial."""
    powers = np.arange(1, len(nodes) + 1)
    return np.linalg.inv(np.vander(nodes, increasing=True)) / powers[:, None]


def evaluate_polynomial[Operand](theta: Any, coefficients: Sequence[Operand]) -> Operand:
    """Return Σₚ θᵖ coefficients[p] by Horner's rule, for tensors or values of generated code."""
    value: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = value * theta + coefficient
    return value


EULER = ButcherTableau("euler", 1, a=((), (1.0,)), c=(0.0, 1.0))

RK4 = ButcherTableau(
    "rk4",
    4,
    a=((), (1 / 2,), (0.0, 1 / 2), (0.0, 0.0, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    c=(0.0, 1 / 2, 1 / 2, 1.0, 1.0),
)

# The Dormand–Prince 5(4) pair, with Shampine's midpoint weights for dense output.
DOPRI5 = ButcherTableau(
    "dopri5",
    5,
    a=(
        (),
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
    c=(0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0),
    b_error=(71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
    b_midpoint=(
        6025192743 / 60171106304,
        0.0,
        51252292925 / 130801643196,
        -2691868925 / 90256659456,
        187940372067 / 3189068634112,
        -1776094331 / 39487288512,
        11237099 / 470086768,
    ),
)

# Radau IIA with three stages, which is L-stable. `solve.radau` solves for its stages.
RADAU = ImplicitTableau.from_nodes(
    "radau", 5, ((4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1.0)
)

TABLEAUS = {tableau.name: tableau for tableau in (DOPRI5, RADAU, RK4, EULER)}
