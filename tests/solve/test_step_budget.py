"""A run that would exceed `max_steps` stops early, and Ctrl-C interrupts native code."""

import math
import signal
import threading

import pytest
import torch

from rnn_track import DivergenceError, InputError, Solver, ddeint
from rnn_track.solve.native.memory import KernelBuffers

INTRACTABLE_FIELDS = {
    "stiff": lambda t, x, past: -1e10 * (x - torch.cos(t)) + past(1.0),
    "fast": lambda t, x, past: 1e9 * torch.stack([x[1], -x[0]]),
    "chattering": lambda t, x, past: -1e4 * x.sign(),
    "stiff later": lambda t, x, past: -(1 + 1e13 * (t - 3).clamp(0, 1e-3)) * (x - torch.cos(t)),
}


@pytest.mark.parametrize("name", INTRACTABLE_FIELDS)
def test_intractable_run_stops_long_before_max_steps(name, engine):
    run = Solver(INTRACTABLE_FIELDS[name], engine=engine).start([1.0, 1.0], 0, 100)
    with pytest.raises(
        DivergenceError, match=r"projected step count.*stiff.*raise max_steps"
    ) as exception_info:
        run.advance([0.0, 100.0])
    assert run.steps < run.max_steps / 100
    assert exception_info.value.partial.tolist() == [[1, 1]]


def test_fast_transient_does_not_exceed_step_budget(engine):
    # The first hundreds of steps are so short that the run would need 1e15 of them.
    xs = ddeint(lambda t, x, past: -(x**2), 1.0, [0, 1e11], rtol=1e-11, atol=1e-30, engine=engine)
    assert xs[-1].item() == pytest.approx(1e-11, rel=1e-6, abs=0)


def test_max_steps_applies_to_short_run(engine):
    def solve_with_limit(max_steps):
        return ddeint(lambda t, x, past: t.cos(), 0.0, [0, 10], max_steps=max_steps, engine=engine)

    assert solve_with_limit(200)[-1].item() == pytest.approx(math.sin(10), abs=1e-5)
    with pytest.raises(DivergenceError, match="max_steps=10"):
        solve_with_limit(10)


def test_default_max_steps_decreases_with_field_size():
    weights = torch.eye(500).double()
    options = {"method": "euler", "step_size": 1e-8}
    Solver(lambda t, x, past: -x, **options).start(1.0, 0, 4)
    with pytest.raises(InputError, match="Increase step_size"):
        Solver(lambda t, x, past: -weights @ x, **options).start(torch.ones(500), 0, 4)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_fixed_step_instability_error_names_step_size(method, engine):
    with pytest.raises(DivergenceError, match="step_size is too large"):
        ddeint(
            INTRACTABLE_FIELDS["stiff"], 1.0, [0, 10], method=method, step_size=1e-3, engine=engine
        )


@pytest.mark.parametrize("phase", ["steps", "outputs", "gradient"])
def test_sigint_interrupts_native_code(phase, monkeypatch):
    """Python handles a signal only when machine code returns, so that code must pause early."""
    weights = torch.eye(600, dtype=torch.float64).requires_grad_(phase == "gradient")
    solver = Solver(
        lambda t, x, past: -(weights @ x.expand(600)).mean(),
        observe=lambda t, x, past: (weights @ x.expand(600)).mean(),
        method="euler",
        step_size=1.0 if phase == "outputs" else 1e-3,
    )
    call_function = KernelBuffers.call_function
    statuses = []

    def call_and_interrupt(buffers, function):
        statuses.append(call_function(buffers, function))
        if buffers[buffers.workspace.step_count] and (function == "backpropagate") == (
            phase == "gradient"
        ):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return statuses[-1]

    monkeypatch.setattr(KernelBuffers, "call_function", call_and_interrupt)
    monkeypatch.setattr("rnn_track.solve.native.engine._TIME_SLICE_SECONDS", 1e-3)
    with pytest.raises(KeyboardInterrupt):
        solver(1.0, torch.linspace(0, 1, 1000 if phase == "outputs" else 2))[-1].backward()
    assert statuses[-1].name == "PAUSED"
