"""Derivative-free global minimization. SciPy is imported on first use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rnn_track.typing import Array

_SEED_MODULUS = 2**32  # SciPy's `seed` argument has 32 bits


def run_differential_evolution(
    objective: Callable[[Array], Any],
    bounds: Sequence[Sequence[float]],
    *,
    population: int | Array,
    generation_count: int,
    seed: int,
    tolerance: float | None = None,
    vectorized: bool = False,
) -> Array:
    """Minimize `objective` by SciPy's differential evolution, without a final local search.

    Args:
        objective: Maps a point, shape (dimensions,), to its cost.
        bounds: (low, high) for each dimension.
        population: The number of points for each dimension, or the initial points, shape
            (points, dimensions).
        generation_count: The maximum number of generations after the initial one.
        seed: A non-negative integer.
        tolerance: The search stops once the standard deviation of the population's costs is at
            most this fraction of their mean. None runs every generation.
        vectorized: Whether `objective` maps a whole generation, shape (points, dimensions), to
            its costs, shape (points,). The population is then updated once per generation.

    Returns:
        The point with the lowest cost, shape (dimensions,).
    """
    from scipy.optimize import differential_evolution

    options: dict[str, Any] = {"popsize" if isinstance(population, int) else "init": population}
    options |= {"atol": -math.inf} if tolerance is None else {"tol": tolerance}
    result = differential_evolution(
        (lambda columns: objective(columns.T)) if vectorized else objective,
        bounds,
        maxiter=generation_count,
        seed=seed % _SEED_MODULUS,
        polish=False,
        updating="deferred" if vectorized else "immediate",
        vectorized=vectorized,
        **options,
    )
    return result.x


def sample_latin_hypercube(point_count: int, dimension_count: int, seed: int) -> Array:
    """Return stratified random points of the unit cube, shape (point_count, dimension_count)."""
    from scipy.stats.qmc import LatinHypercube

    return LatinHypercube(dimension_count, seed=seed % _SEED_MODULUS).random(point_count)
