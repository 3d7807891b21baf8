"""`MemristiveHopfield` against Filippov's solution in closed form, and against SciPy."""

import math

import numpy as np
import pytest
import torch

from rnn_track import ArgumentError, InputError, MemristiveHopfield, certify_delay, ddeint


def compute_filippov_solution(t):
    """Solve ẋ = −x + w(x) x(t − 1) from 0.5, with w = 4 for |x| < 1 and 1.25 for |x| > 1.

    x reaches 1 at ln 1.5, slides there, and leaves at 1 + ln 1.25. It is valid until 1 + ln 1.5.
    """
    if t < 1 + math.log(1.25):
        return min(2 - 1.5 * math.exp(-t), 1.0)
    time_since_exit = t - 1 - math.log(1.25)
    return 2.5 - 1.5 * (1 + time_since_exit) * math.exp(-time_since_exit)


@pytest.mark.parametrize("sign", [1, -1])
def test_sliding_mode_converges_to_filippov_solution_with_first_order(sign):
    t = torch.linspace(0, 1.4, 29, dtype=torch.float64)
    expected = sign * np.array([compute_filippov_solution(time) for time in t.tolist()])
    errors = []
    for width in (1e-3, 1e-4):
        network = MemristiveHopfield(
            delayed_weight=[[4.0]], outer_delayed_weight=[[1.25]], activation="linear", width=width
        )
        x = ddeint(network, torch.tensor([0.5 * sign], dtype=torch.float64), t, rtol=1e-9)
        errors.append(np.abs(x[:, 0].numpy() - expected).max())
        assert errors[-1] < width / 2
    assert math.log10(errors[0] / errors[1]) == pytest.approx(1, abs=0.1)


def test_network_matches_scipy_with_ideal_switches(compose_config, make_reference_solver):
    settings = compose_config("experiment=memristive_network")["plant"]
    names = "weight", "outer_weight", "delayed_weight", "outer_delayed_weight", "threshold"
    arguments = {name: np.array(settings[name]) for name in names}

    def compute_rate(t, x, delayed):
        is_outer = (np.abs(x) > arguments["threshold"])[:, None]
        weight, delayed_weight = (
            np.where(is_outer, arguments[f"outer_{name}"], arguments[name])
            for name in ("weight", "delayed_weight")
        )
        return -x + weight @ np.tanh(x) + delayed_weight @ np.tanh(delayed)

    reference = make_reference_solver([-1.0, 2.0], lag=1.0)
    for end_time in (1, 2, 3):
        reference.advance(compute_rate, end_time, method="RK45", rtol=1e-8, atol=1e-8)
    t = torch.linspace(0, 3, 31, dtype=torch.float64)
    expected = reference.sample_states(t)
    assert np.diff(np.abs(expected) > arguments["threshold"], axis=0).sum() >= 2
    x = ddeint(MemristiveHopfield(**arguments), torch.tensor([-1.0, 2.0]).double(), t)
    np.testing.assert_allclose(x, expected, atol=1e-3)


def test_outer_weight_requires_inner_weight_of_same_shape():
    with pytest.raises(ArgumentError, match="outer_weight needs weight"):
        MemristiveHopfield(delayed_weight=[[1.0]], outer_weight=[[1.0]])
    with pytest.raises(ArgumentError, match=r"outer_weight must have the shape \(2, 2\)"):
        MemristiveHopfield(weight=np.eye(2), outer_weight=[1.0, 2.0])


def test_certificate_is_refused():
    with pytest.raises(InputError, match="cannot certify a MemristiveHopfield"):
        certify_delay(MemristiveHopfield(delayed_weight=[[0.5]]))
