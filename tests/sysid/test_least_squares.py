"""The Levenberg–Marquardt optimiser."""

import numpy as np
import pytest
from scipy.optimize import rosen

from rnn_track.sysid.least_squares import LevenbergMarquardt


@pytest.mark.parametrize(("upper", "expected"), [(np.inf, [1, 1]), (0.5, [0.5, 0.25])])
def test_optimizer_minimizes_rosenbrock_within_bounds(upper, expected):
    def compute_residual(w):
        return np.array([10 * (w[1] - w[0] ** 2), 1 - w[0]])

    def linearize_residual(w):
        return compute_residual(w), np.array([[-20 * w[0], 10], [-1, 0]])

    zero = np.zeros(2)
    optimizer = LevenbergMarquardt(
        compute_residual, linearize_residual, np.array([-1.2, 0.4]), zero, zero, upper=upper
    )
    optimizer.minimize_cost(30, 1e-9)
    assert rosen(optimizer.w) == pytest.approx(rosen(np.array(expected)), abs=1e-9)
