"""The wrapper of SciPy's differential evolution."""

import numpy as np
import pytest

from rnn_track.optimization import run_differential_evolution, sample_latin_hypercube

BOUNDS = [(0, 1), (0, 1)]
MINIMUM = [0.3, 0.8]


def compute_cost(points):
    return 1 + np.square(points - MINIMUM).sum(-1)


def test_scalar_objective_converges_to_minimum():
    point = run_differential_evolution(
        compute_cost, BOUNDS, population=6, generation_count=100, seed=2**40, tolerance=1e-6
    )
    assert point == pytest.approx(MINIMUM, abs=0.01)


def test_vectorized_search_without_tolerance_runs_every_generation():
    shapes = []

    def record_generation(points):
        shapes.append(points.shape)
        return np.ones(len(points))

    population = sample_latin_hypercube(5, 2, seed=0)
    run_differential_evolution(
        record_generation,
        BOUNDS,
        population=population,
        generation_count=3,
        seed=0,
        vectorized=True,
    )
    assert shapes == [(5, 2)] * 4
