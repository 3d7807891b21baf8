"""An in-place change of a tensor that the solver hands out never changes a result silently."""

import math

import numpy as np
import pytest
import torch

from rnn_track import InputError, Solver, ddeint


def test_changing_time_in_place_does_not_move_lookups(engine):
    def compute_rate(t, x, past):
        t %= 1.0
        return t - past(1.0)

    x = ddeint(compute_rate, 1.0, [0, 2], jumps=[1], engine=engine)[-1]
    assert x.item() == pytest.approx(1 / 3, abs=1e-9)


def test_changing_state_in_place_does_not_change_zero_lag_lookup(engine):
    def compute_rate(t, x, past):
        x *= 2
        return past(0.0) - x

    x = ddeint(compute_rate, 1.0, [0, 1], engine=engine)[-1]
    assert x.item() == pytest.approx(1 / math.e, abs=1e-7)


def test_changing_lag_in_place_keeps_both_breakpoints(engine):
    """ẋ = −x(t − 1) − x(t − 1.5) is piecewise linear up to t = 2, so rk4 is exact."""

    def compute_rate(t, x, past):
        lag = torch.ones(())
        first = past(lag)
        lag += 0.5
        return -first - past(lag)

    x = ddeint(compute_rate, 1.0, [0, 2], method="rk4", step_size=0.4, engine=engine)[-1]
    assert x.item() == pytest.approx(1 - 4 + 1 + 0.25, abs=1e-12)


@pytest.mark.parametrize(
    "modify", [lambda state: state["x"].mul_(0.5), lambda state: state.update(x=torch.tensor(3.0))]
)
def test_modified_state_is_rejected(modify, engine):
    run = Solver(lambda t, x, past: {"x": -x["x"]}, engine=engine).start({"x": 1.0}, 0, 1)
    run.advance([0.1])
    modify(run.state)
    with pytest.raises(InputError, match="`state` was modified"):
        run.advance([0.2])
    assert run.advance([0.2])["x"].item() == pytest.approx(math.exp(-0.2), abs=1e-7)


@pytest.mark.parametrize(("jumps", "tolerance"), [((), 5e-3), (np.arange(1, 5) / 10, 1e-9)])
def test_sample_and_hold_lookup_is_solved(jumps, tolerance, engine):
    options = {"method": "rk4", "step_size": 0.01, "jumps": jumps, "engine": engine}
    x = ddeint(lambda t, x, past: -past(t % 0.1), 1.0, [0, 0.5], **options)[-1]
    assert x.item() == pytest.approx(0.9**5, abs=tolerance)
