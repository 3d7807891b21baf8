"""The passivity degree of a node, on which the V-stability test of a coupled network rests."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track import networks
from rnn_track.errors import ArgumentError, InputError
from rnn_track.stability.arrays import check_array, convert_to_array
from rnn_track.stability.conversion import as_system
from rnn_track.stability.families import linear
from rnn_track.stability.knots import Criterion, SectorBuilder
from rnn_track.stability.lmi import Array, LMIProblem, StackedVector
from rnn_track.stability.solvers import solve_inequalities
from rnn_track.stability.system import System
from rnn_track.systems import Chen, Lorenz
from rnn_track.systems.fractional import check_ordinary_system
from rnn_track.systems.plant import evaluate_dynamics, resolve_initial_state
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_float

SAMPLE_COUNT = 3000
MAX_NEURONS = 200
_DELAYED_NODE_MESSAGE = "V-stability needs nodes without delays"


class Degree(NamedTuple):
    """A passivity degree.

    Attributes:
        value: θ, or −∞ if no value satisfies the inequality.
        proved: Whether the inequality is proved at `value`. Otherwise it is a sampled estimate.
    """

    value: float
    proved: bool


@check_argument_types
def passivity_degree(
    node: nn.Module,
    equilibrium: TensorLike = 0.0,
    metric: TensorLike = None,
    inner: TensorLike = None,
    radius: float = 100.0,
) -> Degree:
    """Compute the passivity degree of an undelayed node about its equilibrium.

        θ = sup {θ : eᵀQ(f(x̄ + e) + θΓe) < 0 for all e ≠ 0}

    It is proved for Lorenz, Chen, Hopfield and static nodes. For any other node it is estimated
    from samples, which can only overestimate it.

    Args:
        node: The vector field f.
        equilibrium: x̄, a number or shape (n,).
        metric: Q, symmetric positive definite, shape (n, n). None is the identity.
        inner: The inner coupling matrix Γ, shape (n, n). None is the identity.
        radius: The largest |e| of the samples.

    Returns:
        The degree, and whether it is proved.
    """
    check_ordinary_system(node, "V-stability")
    history = None if hasattr(node, "history") else equilibrium
    size = len(resolve_initial_state(node, history, "equilibrium"))
    Q, inner = check_metric(size, metric, inner)
    radius = check_float("radius", radius, exclusive_minimum=0)
    centre = torch.tensor(check_array("equilibrium", equilibrium, (size,)))

    def evaluate_field(x: Tensor, t: float = 0.0) -> Tensor:
        def read_history(lag: TensorLike, index: TensorLike = None) -> Tensor:
            if torch.as_tensor(lag).any() or index is not None:
                raise InputError(_DELAYED_NODE_MESSAGE)
            return x

        return evaluate_dynamics(node, x.new_tensor(t), x, read_history, torch.zeros_like(x))

    jacobian = convert_to_array(torch.autograd.functional.jacobian(evaluate_field, centre))
    residual = convert_to_array(evaluate_field(centre))
    if np.abs(residual).max() > 1e-12 * np.abs(jacobian).max() * (1 + centre.abs().max()):
        raise ArgumentError(
            "equilibrium", f"must be a zero of {type(node).__name__}, but there ẋ = {residual}"
        )
    if type(node) in (Lorenz, Chen):
        # The quadratic terms add e₁(0, −e₃, e₂) to Je. Unless Q cancels them, no θ exists.
        if not np.array_equal(Q, np.diag(Q[[0, 1, 1], [0, 1, 1]])):
            return Degree(-math.inf, True)
        return Degree(_bisect_degree(linear(jacobian), Q, inner), True)
    if type(node) in (networks.Hopfield, networks.Static):
        system = as_system(node)
        if system.delayed:
            raise InputError(_DELAYED_NODE_MESSAGE)
        if system.neuron_count > MAX_NEURONS:
            raise ArgumentError(
                "node", f"must have at most {MAX_NEURONS} neurons, got {system.neuron_count}"
            )
        return Degree(_bisect_degree(system, Q, inner), True)
    return Degree(_estimate_degree(evaluate_field, centre, radius, Q, inner), False)


def check_metric(size: int, metric: TensorLike, inner: TensorLike) -> tuple[Array, Array]:
    """Return Q and Γ, which must satisfy Q ≻ 0 and QΓ + ΓᵀQ ⪰ 0."""
    Q = np.eye(size) if metric is None else check_array("metric", metric)
    inner = np.eye(size) if inner is None else check_array("inner", inner)
    for name, matrix in ("metric", Q), ("inner", inner):
        if matrix.shape != (size, size):
            raise ArgumentError(name, f"must have shape {(size, size)}, got {matrix.shape}")
    if not np.array_equal(Q, Q.T) or np.linalg.eigvalsh(Q)[0] <= 1e-12 * np.abs(Q).max():
        raise ArgumentError("metric", "must be symmetric and positive definite")
    product = Q @ inner
    if np.linalg.eigvalsh(product + product.T)[0] < -1e-15 * size * np.abs(product).max():
        raise ArgumentError("metric", "must satisfy QΓ + ΓᵀQ ⪰ 0, where Γ is inner")
    return Q, inner


def _estimate_degree(
    field: Callable[[Tensor, float], Tensor], centre: Tensor, radius: float, Q: Array, inner: Array
) -> float:
    """Return the largest θ that satisfies the inequality at random errors e and random times."""
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(SAMPLE_COUNT, len(centre)))
    norms = radius * np.geomspace(1e-4, 1, SAMPLE_COUNT)
    errors *= (norms / np.linalg.norm(errors, axis=1))[:, None]
    times = rng.uniform(0, 100, SAMPLE_COUNT)
    with torch.no_grad():
        points = zip(centre + torch.tensor(errors), times, strict=True)
        rates = np.array([convert_to_array(field(x, t)) for x, t in points])
    field_terms = (errors @ Q * rates).sum(axis=1)
    coupling_terms = (errors @ Q * (errors @ inner.T)).sum(axis=1)
    with np.errstate(divide="ignore"):
        return float((-field_terms / np.abs(coupling_terms)).min())


def _bisect_degree(system: System, Q: Array, inner: Array) -> float:
    """Return the largest θ that an LMI proves for every member of `system`."""

    def is_feasible(degree: float) -> bool:
        problem = LMIProblem()
        xi = StackedVector()
        sectors = SectorBuilder(problem, system.readout, Criterion(0, False, False))
        pair = sectors.allocate_pair(xi)
        rate = system.linear @ pair.x + system.weight @ pair.compute_activation(system)
        rate += degree * (inner @ pair.x)
        form = problem.declare_multiplier("scale", 1)(Q @ pair.x, rate)
        form += sectors.build_sector_term("slopes", pair)
        problem.add_inequality("passive", -form, xi)
        if system.neuron_count:
            return solve_inequalities(problem) is not None
        return problem.compute_margin({"scale": np.ones((1, 1))}) > 0

    scale = np.abs(system.compute_coupling_bounds()).max() / (np.abs(inner).max() or 1.0) or 1.0
    magnitudes = [scale * 4.0**k for k in range(9)]
    feasible = next((-value for value in magnitudes if is_feasible(-value)), None)
    if feasible is None:
        return -math.inf
    infeasible = next((value for value in magnitudes if not is_feasible(value)), magnitudes[-1])
    while infeasible - feasible > 1e-7 * max(scale, abs(feasible)):
        middle = (feasible + infeasible) / 2
        if is_feasible(middle):
            feasible = middle
        else:
            infeasible = middle
    return float(feasible - 1e-9 * scale)  # covers the rounding error of the equilibrium
