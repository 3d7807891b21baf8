"""The Gauss–Newton approximation of block cross-validation."""

import numpy as np

from rnn_track.sysid.rnn.cross_validation import FOLD_COUNT, HOLDOUT_WEIGHT, cross_validate


def test_cross_validation_of_a_linear_problem_equals_refitting():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(120, 5))
    b = rng.normal(size=120)
    residual = a @ np.linalg.lstsq(a, b)[0] - b
    holdout_residuals = cross_validate(residual, a, np.zeros(5), np.arange(120), a).residuals
    for fold in np.split(np.arange(120), FOLD_COUNT):
        weight = np.where(np.isin(range(120), fold), np.sqrt(1 - HOLDOUT_WEIGHT), 1)
        refit = np.linalg.lstsq(a * weight[:, None], b * weight)[0]
        np.testing.assert_allclose(holdout_residuals[fold], a[fold] @ refit - b[fold], atol=1e-8)
