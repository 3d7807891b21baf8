"""Each block against its closed form, or against SciPy."""

import numpy as np
import pytest
import torch
from scipy.signal import lsim

from rnn_track.errors import InputError
from rnn_track.sysid.modular import BLOCKS, Diagram
from rnn_track.sysid.modular.diagram import make_block, make_gain, make_input, make_parallel

INPUT = [0, 0.4, 1, 2, 1.7, 0.8, -0.2, -1, -2]


def simulate_block(kind, x, options=(), **values):
    x = torch.tensor(x, dtype=torch.float64)
    return BLOCKS[kind](**values)(x, **dict(options)).detach().numpy()


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("gain", {"gain": -2}, [0, -0.8, -2, -4, -3.4, -1.6, 0.4, 2, 4]),
        ("offset", {"offset": 1}, [1, 1.4, 2, 3, 2.7, 1.8, 0.8, 0, -1]),
        ("threshold", {"centre": 0.9}, [0, 0, 1, 1, 1, 0, 0, 0, 0]),
        ("window", {"width": 0.5, "centre": 0.6}, [0, 1, 1, 0, 0, 1, 0, 0, 0]),
        ("saturation", {"limit": 1, "centre": 0.5}, [0, 0.4, 1, 1.5, 1.5, 0.8, -0.2, -0.5, -0.5]),
        ("dead_zone", {"width": 0.5}, [0, 0, 0.5, 1.5, 1.2, 0.3, 0, -0.5, -1.5]),
        ("friction", {"coulomb": 1}, [0, 1.4, 2, 3, 2.7, 1.8, -1.2, -2, -3]),
        ("tanh", {"limit": 2}, 2 * np.tanh(np.divide(INPUT, 2))),
        ("relay", {"width": 0.5}, [0, 0, 1, 1, 1, 1, 1, -1, -1]),
        ("relay", {}, np.sign(INPUT)),
        ("backlash", {"width": 0.5}, [0, 0, 0.5, 1.5, 1.5, 1.3, 0.3, -0.5, -1.5]),
        ("stop", {"width": 0.5}, [0, 0.4, 0.5, 0.5, 0.2, -0.5, -0.5, -0.5, -0.5]),
        ("rate_limiter", {"rate": 1}, [0, 0.4, 0.9, 1.4, 1.7, 1.2, 0.7, 0.2, -0.3]),
        ("dead_time", {"delay": 1.2}, np.interp(np.arange(9) - 2.4, np.arange(9), INPUT)),
        ("integrator", {}, 0.5 * np.cumsum(INPUT)),
    ],
)
def test_block_matches_definition(kind, values, expected):
    assert simulate_block(kind, INPUT, {"dt": 0.5}, **values) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(
    ("kind", "values", "denominator"),
    [
        ("first_order", {"time": 0.3}, [0.3, 1]),
        ("second_order", {"time": 0.2, "damping": 0.1, "lead": -0.3}, [0.04, 0.04, 1]),
        ("second_order", {"time": 50, "damping": 1}, [2500, 100, 1]),
        ("second_order", {"time": 0.05, "damping": 15}, [0.0025, 1.5, 1]),
        ("third_order", {"time": 1, "damping": 1, "lag": 1, "lead": 0.5}, [1, 3, 3, 1]),
    ],
)
def test_linear_blocks_are_exact_for_zero_and_first_order_hold(kind, values, denominator, smooth):
    x = np.append(0, np.random.default_rng(0).normal(size=60))
    system = np.trim_zeros([values.get("lead", 0), 1], "f"), denominator
    expected = lsim(system, x if smooth else np.roll(x, -1), 0.1 * np.arange(61), interp=smooth)[1]
    actual = simulate_block(kind, x, {"dt": 0.1, "smooth": smooth}, **values)
    assert actual == pytest.approx(expected, abs=1e-6 * np.abs(expected).max())


def test_lead_term_has_direct_feedthrough():
    expected = 1 + (3 / 2 - 1) * np.exp(-np.arange(1, 6) / 2)
    assert simulate_block("first_order", [0] + [1] * 5, time=2, lead=3)[1:] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    "table", [[0, 0, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0]], ids=["and", "or", "not"]
)
def test_threshold_unit_learns_logic_by_backpropagation(table):
    u = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], dtype=torch.float64)
    weighted = make_parallel(*([make_input(j, direct=True), make_gain(0.0)] for j in range(2)))
    unit = Diagram((weighted, make_block("threshold", centre=0.01)))
    expected = torch.tensor(table)
    assert unit(u).tolist() != table
    optimizer = torch.optim.SGD(unit.parameters(), lr=0.5)
    for _ in range(30):
        optimizer.zero_grad()
        ((unit(u, softness=1.0) - expected) ** 2).sum().backward()
        optimizer.step()
    assert unit(u).tolist() == table


def test_unknown_parameter_error_lists_valid_names():
    with pytest.raises(InputError, match=r"Saturation takes \['limit', 'centre'\]"):
        BLOCKS["saturation"](width=1)
