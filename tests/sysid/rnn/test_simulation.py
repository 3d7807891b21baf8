"""The compiled simulation of a network, and its sensitivities."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from rnn_track.sysid import (
    Record,
)
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.rnn.network import NetworkShape, StateSpaceNetwork
from rnn_track.sysid.rnn.simulation import simulate_sensitivity, simulate_window
from rnn_track.sysid.rnn.windows import FitWindow


def make_random_problem(shape):
    rng = np.random.default_rng(0)
    network = StateSpaceNetwork(shape)
    weights = 0.15 * rng.normal(size=len(network.get_weights()))
    views = network.unflatten_weights(weights)
    views["field.linear"][:, : shape.order] -= np.eye(shape.order)
    views["dead_time"][:] = 2.3
    views["lag"][:] = [7.4, 3.2][: shape.taps]
    as_numpy(network.rate)[:] = 0.3
    as_numpy(network.field.ramp)[::2] = 1
    t = np.arange(80)[:, None]
    record = Record(np.sin(t / (3 + np.arange(shape.inputs))), np.cos(t / 9 + range(shape.outputs)))
    return network, weights, FitWindow(record, 10, 80), rng.normal(size=shape.order)


@pytest.mark.parametrize(
    "shape", [NetworkShape(3, 2, 2, 4, 2), NetworkShape(1, 1, 1, 8, 0, taps=2)]
)
def test_sensitivities_match_finite_differences(shape):
    network, weights, window, x0 = make_random_problem(shape)
    x0[0] = window.y[0, 0]  # a network with feedback continues its measured history
    unknowns = np.append(weights, x0)
    count = len(weights)

    def simulate_output(values):
        return simulate_window(network, values[:count], window, values[count:]).y

    differences = [
        simulate_output(unknowns + step) - simulate_output(unknowns - step)
        for step in 1e-6 * np.eye(len(unknowns))
    ]
    expected = np.stack(differences, axis=-1) / 2e-6
    actual = simulate_sensitivity(network, weights, window, x0).jacobian
    if shape.taps:  # ẏ(t − τ) is a difference over one sample, which smooths discontinuities
        delay_columns = np.s_[..., 1:3]
        error = np.linalg.norm(actual[delay_columns] - expected[delay_columns])
        assert error < 0.3 * np.linalg.norm(actual[delay_columns])
        actual[delay_columns] = expected[delay_columns]
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_simulation_matches_solve_ivp_under_zero_order_hold():
    network, weights, window, x = make_random_problem(NetworkShape(3, 2, 2, 4, 2))
    views = network.unflatten_weights(weights)
    views["dead_time"][:] = 2
    actual = simulate_window(network, weights, window, x).x

    def compute_derivative(t, x, u):
        z = np.concatenate([x, u, [1]])
        a = z @ views["field.inner"]
        hidden = np.where([1, 0, 1, 0], np.hypot(1, a) - 1, np.tanh(a))
        return 0.3 * (views["field.linear"] @ z + views["field.outer"] @ hidden)

    for k in range(20):
        np.testing.assert_allclose(actual[k], x, atol=3e-4)
        x = solve_ivp(compute_derivative, (0, 1), x, args=(window.record.u[8 + k],), rtol=1e-9).y[
            :, -1
        ]


def test_diverging_simulation_is_padded_with_nan():
    network = StateSpaceNetwork(NetworkShape(1, 1, 1))
    as_numpy(network.field.linear)[0, 0] = 2
    as_numpy(network.readout.linear)[0, 0] = 1
    window = FitWindow(Record(np.zeros((500, 1)), np.zeros((500, 1))), 0, 500)
    y = simulate_window(network, network.get_weights(), window, np.ones(1)).y
    assert y.shape == (500, 1) and y[1] == pytest.approx(7) and np.isnan(y[-1])
