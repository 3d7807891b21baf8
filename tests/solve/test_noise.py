"""Itô equations and the counter-based random number generator."""

import math

import pytest
import torch
from scipy import stats

from rnn_track import InputError, ddeint
from rnn_track.solve import noise


class Geometric(torch.nn.Module):
    """dx = −x dt + x dW/2, whose moments are exp(−t) and exp(−7t/4)."""

    def forward(self, t, x, past):
        return -past(0.0)

    def diffusion(self, t, x, past):
        return x / 2


def sample_paths(engine, path_count=20_000, seed=0):
    history = torch.ones(path_count, dtype=torch.float64)
    return ddeint(
        Geometric(), history, [0, 1], method="euler", step_size=0.005, seed=seed, engine=engine
    )


def test_moments_match_ito_solution(engine):
    x = sample_paths(engine)[-1]
    for values, exact in ((x, math.exp(-1)), (x**2, math.exp(-7 / 4))):
        assert values.mean().item() == pytest.approx(
            exact, abs=4 * values.std().item() / len(x) ** 0.5
        )


def test_seed_gives_same_path_on_both_engines():
    torch.testing.assert_close(
        sample_paths("native", 3), sample_paths("torchdiffeq", 3), rtol=1e-10, atol=0
    )
    assert not torch.allclose(sample_paths("native", 3), sample_paths("native", 3, seed=1))


def test_diffusion_requires_euler_method():
    with pytest.raises(InputError, match="method=euler"):
        ddeint(Geometric(), 1.0, [0, 1])


def test_samples_are_normal_and_uncorrelated():
    samples = torch.cat(
        [noise.sample_normal(seed, torch.arange(-5, 20_000), (2,)) for seed in (0, 1)], 1
    )
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    correlation = torch.corrcoef(torch.cat([samples[1:], samples[:-1]], 1).T)
    assert (correlation - torch.eye(8)).abs().max() < 4 / len(samples) ** 0.5
