"""A solve changes nothing that another thread can observe, at any evaluation of its field."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from rnn_track import ddeint
from rnn_track.control.function_signal import FunctionSignal

TIMEOUT_SECONDS = 60


def solve_with_callback(callback, engine):
    """Solve ẋ = −0.1x(t − 1) and its adjoint. Each evaluation of the field calls `callback`."""

    class Field(nn.Module):
        def forward(self, t, x, past):
            callback()  # not reachable from the module's attributes, so the field compiles
            return -torch.tensor(0.1) * past(1.0)

    history = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    xs = ddeint(Field(), history, [0, 1], engine=engine, method="euler", step_size=0.5)
    xs[-1].backward()
    assert [xs[-1].item(), history.grad.item()] == pytest.approx([0.9, 0.9], rel=1e-14)


def get_global_state():
    layer = nn.Linear(2, 1)
    output = layer(torch.ones(2, dtype=torch.float32))
    return {
        "dtype": (output.dtype, torch.get_default_dtype()),
        "autograd": (output.requires_grad, type(output)),
        "thread_count": torch.get_num_threads(),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "warning_filter": warnings.filters[0],
    }


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    """Force a trace. Importing the tracer adds warning filters, so it is imported beforehand."""
    ddeint(lambda t, x, past: -x, 1.0, [0, 1], method="euler", step_size=0.5)
    monkeypatch.setenv("RNN_TRACK_CACHE", str(tmp_path / "cache"))


def test_other_thread_observes_unchanged_global_state(engine):
    states = []
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(get_global_state).result()
        solve_with_callback(
            lambda: states.append(pool.submit(get_global_state).result(TIMEOUT_SECONDS)), engine
        )
    assert expected["dtype"] == (torch.float32, torch.float32)
    assert len(states) > 3
    assert states == [expected] * len(states)


def test_other_thread_draws_uninterrupted_random_sequence(engine):
    draws = []
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        solve_with_callback(
            lambda: draws.append(pool.submit(lambda: torch.rand(()).item()).result()), engine
        )
    torch.manual_seed(0)
    assert draws == [torch.rand(()).item() for _ in draws]


@pytest.mark.parametrize("inner_engine", ["native", "torchdiffeq"])
def test_two_solves_overlap(engine, inner_engine):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def solve_after_barrier(engine):
        pending_waits = [barrier.wait]
        solve_with_callback(lambda: pending_waits and pending_waits.pop()(), engine)
        return not pending_waits

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(solve_after_barrier, [engine, inner_engine]))


def test_solve_starts_while_other_thread_differentiates_reference():
    """Torch's forward-mode level is process-wide, and a solve refuses to start inside one."""
    is_differentiating = threading.Event()
    has_solved = threading.Event()
    pending_waits = []

    def evaluate_reference(t):
        if pending_waits:
            is_differentiating.set()
            has_solved.wait(pending_waits.pop())  # times out, since the solve waits for this call
        return t.sin()

    signal = FunctionSignal(evaluate_reference, size=1, order=1)
    pending_waits.append(0.2)
    with ThreadPoolExecutor(1) as pool:
        derivative = pool.submit(signal, torch.zeros((), dtype=torch.float64), 1)
        assert is_differentiating.wait(TIMEOUT_SECONDS)
        solve_with_callback(has_solved.set, "torchdiffeq")
    assert derivative.result().item() == 1
