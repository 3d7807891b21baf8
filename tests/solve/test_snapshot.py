"""An integration restored from a snapshot is bitwise equal to an uninterrupted one."""

import pickle

import numpy as np
import pytest
import torch

from rnn_track.errors import InputError
from rnn_track.solve import Solver

RK4 = {"method": "rk4", "step_size": 0.05}
NAMED_HISTORY = {"x": torch.tensor([1.0, 0.5]).double(), "unread": torch.zeros(3).double()}


def evaluate_grid_aligned_field(t, x, past):
    return torch.sin(3 * t) - past(0.5)


def evaluate_short_lag_field(t, x, past):
    return -past(0.02) - 0.3 * past(0.33) + (t > 1.234)


def evaluate_state_dependent_field(t, x, past):
    lag = 0.6 + 0.4 * torch.sin(4 * t + x["x"][0])
    return {"x": -past(lag)["x"], "unread": x["x"].sum() - x["unread"]}


def evaluate_proportional_lag_field(t, x, past):
    return -past(t / 2) + torch.cos(t)


def evaluate_undelayed_field(t, x, past):
    return torch.cos(t) - x


class NoisyDelayedDecay(torch.nn.Module):
    def forward(self, t, x, past):
        return -past(0.5)

    def diffusion(self, t, x, past):
        return 0.3 * x


def observe_delayed_state(t, x, past):
    return torch.stack([x, past(0.9)])


UNIT_HISTORY = torch.tensor(1.0).double()
CASES = {
    "on the grid": (
        evaluate_grid_aligned_field,
        torch.cos,
        RK4 | {"observe": observe_delayed_state},
    ),
    "short lag and a jump": (evaluate_short_lag_field, UNIT_HISTORY, RK4 | {"jumps": [1.234]}),
    "state-dependent, fixed": (
        evaluate_state_dependent_field,
        NAMED_HISTORY,
        RK4 | {"max_delay": 1.0},
    ),
    "state-dependent, adaptive": (
        evaluate_state_dependent_field,
        NAMED_HISTORY,
        {"max_delay": 1.0, "rtol": 1e-4},
    ),
    "growing lag": (evaluate_proportional_lag_field, UNIT_HISTORY, {"rtol": 1e-5}),
    "no delay": (evaluate_undelayed_field, UNIT_HISTORY, {"rtol": 1e-5}),
    "Itô": (NoisyDelayedDecay(), UNIT_HISTORY, {"method": "euler", "step_size": 0.05, "seed": 3}),
}


def concatenate_outputs(outputs):
    return torch.cat(list(outputs.values()), 1) if isinstance(outputs, dict) else outputs


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
@pytest.mark.parametrize("case", CASES)
def test_restored_run_is_bitwise_equal(case, engine):
    func, history, options = CASES[case]
    solver = Solver(func, engine=engine, **options)
    chunks = np.split(np.linspace(0, 3, 241), [1, 2, 3, 41, 99, 100, 170])
    uninterrupted = solver.start(history, 0, 3)
    snapshot = None
    for times in chunks:
        run = solver.start(history, 0, 3)
        if snapshot is not None:
            run.restore_snapshot(pickle.loads(snapshot))
        assert torch.equal(
            concatenate_outputs(run.advance(times)),
            concatenate_outputs(uninterrupted.advance(times)),
        )
        assert run.steps == uninterrupted.steps
        snapshot = pickle.dumps(run.get_snapshot())


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
@pytest.mark.parametrize("options", [RK4, {}], ids=["fixed", "adaptive"])
@pytest.mark.parametrize("end", [0.73, 1.0])
def test_restored_run_supports_later_end_time(end, options, engine):
    solver = Solver(lambda t, x, past: -past(1.0), engine=engine, **options)
    short_run = solver.start(UNIT_HISTORY, 0, end)
    long_run = solver.start(UNIT_HISTORY, 0, 3)
    short_run.advance([0, end])
    long_run.restore_snapshot(short_run.get_snapshot())
    assert long_run.advance([2.0, 3.0]).tolist() == pytest.approx([-1 / 2, -1 / 6], abs=1e-7)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_snapshot_stores_past_as_polynomials(engine):
    run = Solver(lambda t, x, past: -past(1.0), engine=engine, **RK4).start(UNIT_HISTORY, 0, 3)
    run.advance([2.0])
    past = run.get_snapshot()["past"]
    assert past["start"][0] <= 1 and past["end"][-1] == pytest.approx(2)
    is_second_interval = past["start"] > 0.99
    t = (past["start"] + 0.3 / past["rate"])[is_second_interval]
    values = past["terms"]["x"][is_second_interval, :, 0] @ 0.3 ** np.arange(4)
    np.testing.assert_allclose(values, 1 - t + (t - 1) ** 2 / 2, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step_size": 0.1}, "step_size was 0.05"),
        ({"engine": "torchdiffeq"}, "engine"),
        ({"history": torch.ones(2)}, "state"),
        ({"end": 1.0}, "after the end time"),
    ],
)
def test_restore_rejects_incompatible_snapshot(changes, message):
    def start_run(history=UNIT_HISTORY, end=3.0, **options):
        return Solver(evaluate_grid_aligned_field, **(RK4 | options)).start(history, 0, end)

    run = start_run()
    run.advance([2.0])
    with pytest.raises(InputError, match=message):
        start_run(**changes).restore_snapshot(run.get_snapshot())
