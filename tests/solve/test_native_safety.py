"""The native engine matches the eager function or falls back, and never uses a stale value."""

import copy
import logging
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import Ensemble, Solver, UnsupportedError, ddeint
from rnn_track.compiler import jit
from rnn_track.compiler.ops import RULES
from rnn_track.solve.native.programs import EquationPrograms


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.register_buffer("order", torch.tensor([0, 1]))
        self.lag = 1.0
        self.stop = 9.0

    def forward(self, t, x, past):
        return -self.gain * past(self.lag)[self.order] * (t < self.stop)


class CallCounter(Decay):
    calls = 0

    def forward(self, t, x, past):
        self.calls += 1
        return -x * (self.calls < 50)


class StatefulField(Decay):
    previous = 0.0

    def forward(self, t, x, past):
        rate = -self.previous
        self.previous = x
        return rate + 0 * x


class BufferMutator(Decay):
    def forward(self, t, x, past):
        self.order += 0
        return -x


def modify_dynamic_view(t, x, past):
    rates = -x
    rates[t.long().clamp(max=1)].mul_(1 + (t > 0.9))  # later than every probe point
    return rates


def modify_base_of_dynamic_view(t, x, past):
    rates = -x
    row = rates[t.long().clamp(max=1)]
    rates *= 1 + (t > 0.9)
    return row.expand(2)


SPARSE = torch.eye(2, dtype=torch.float64).to_sparse()
GENERATOR = np.random.default_rng(0)

UNSUPPORTED_FIELDS = {
    "branch": (lambda t, x, past: -x if t < 0.5 else x * 0, "value into Python"),
    "item": (lambda t, x, past: -x * t.item(), "value into Python"),
    "math": (lambda t, x, past: -x * math.cos(t), "value into Python"),
    "numpy": (lambda t, x, past: -x * float(np.sin(t.numpy())), "value into Python"),
    "interp": (lambda t, x, past: -x * np.interp(t, [0, 1], [1, 2]), "value into Python"),
    "tolist": (lambda t, x, past: -x * x.tolist()[0], "value into Python"),
    "rebuilt": (lambda t, x, past: torch.tensor([x[1], -x[0]]), "value into Python"),
    "mask": (lambda t, x, past: -x * x[x > 0].sum(), "mask"),
    "torch random": (lambda t, x, past: -x + 1e-12 * torch.randn(2), "random numbers"),
    "random": (lambda t, x, past: -x * (random.random() < 0.999), "the random module"),
    "generator": (lambda t, x, past: -x + 1e-12 * GENERATOR.random(), "GENERATOR"),
    "counter": (CallCounter(), "calls"),
    "memory": (StatefulField(), "previous"),
    "mutation": (BufferMutator(), "order"),
    "edited view": (modify_dynamic_view, "view at a computed index"),
    "outdated view": (modify_base_of_dynamic_view, "view at a computed index"),
    "sparse": (lambda t, x, past: -(SPARSE @ x), "sparse"),
    "no rule": (lambda t, x, past: -x.sort().values, "sort"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FIELDS)
def test_unsupported_field_falls_back_with_one_warning(name, caplog):
    func, reason = UNSUPPORTED_FIELDS[name]
    history = torch.ones(2, dtype=torch.float64)
    options = {"method": "rk4", "step_size": 0.5}
    with pytest.raises(UnsupportedError, match=reason):
        ddeint(func, history, [0, 1], engine="native", **options)
    solver = Solver(func, **options)
    with caplog.at_level(logging.WARNING):
        solver(history, [0, 1])
        solver(history, [0, 1])
    (line,) = [record.message for record in caplog.records if record.name == "rnn_track"]
    assert solver.engine == "torchdiffeq"
    assert reason in line
    assert "\n" not in line


def compute_final_state(solver):
    with torch.no_grad():
        return solver(torch.tensor([1.0, 2.0], dtype=torch.float64), [0, 1])[-1].tolist()


@pytest.mark.parametrize(
    ("change", "expected", "trace_count"),
    [
        (lambda m: m.gain.data.mul_(2), [-1, -2], 0),
        (lambda m: setattr(m.gain, "data", 2 * m.gain.data), [-1, -2], 0),
        (lambda m: setattr(m, "gain", nn.Parameter(3 * m.gain.data)), [-2, -4], 0),
        (lambda m: m.order.copy_(torch.tensor([1, 0])), [-1, 1], 0),
        (lambda m: setattr(m, "lag", 0.5), [1 / 8, 1 / 4], 1),
        (lambda m: setattr(m, "stop", 0.5), [0.5, 1], 1),
    ],
)
def test_reused_solver_detects_module_changes(change, expected, trace_count, monkeypatch):
    model = Decay()
    calls = []
    trace_equation = EquationPrograms.from_equation
    solver = Solver(model, jumps=[0.5], engine="native", observe=lambda t, x, past: x * 1)
    assert compute_final_state(solver) == pytest.approx([0, 0])
    monkeypatch.setattr(
        EquationPrograms,
        "from_equation",
        lambda equation: calls.append(1) or trace_equation(equation),
    )
    change(model)
    assert compute_final_state(solver) == pytest.approx(expected)
    assert len(calls) == trace_count


@pytest.mark.parametrize(
    "wrap", [torch.from_numpy, torch.as_tensor, torch.tensor, lambda a: torch.from_numpy(a * 1)]
)
def test_reused_solver_detects_numpy_array_change(wrap):
    rates = np.ones(2)
    solver = Solver(lambda t, x, past: wrap(rates) + 0 * x, engine="native")
    assert compute_final_state(solver) == pytest.approx([2, 3])
    rates *= 2
    assert compute_final_state(solver) == pytest.approx([3, 4])


@pytest.mark.parametrize(
    "read",
    [
        float,
        lambda top: [0.0, 1.0, 2.0, 3.0][top],
        lambda top: torch.tensor([top, top]),
        lambda top: torch.Tensor([top, top]),
        lambda top: torch.full((2,), top),
        lambda top: torch.full((2,), 9.0).clamp(0, top),
        lambda top: torch.ones(9)[:top].sum(),
    ],
)
def test_tensor_converted_to_scalar_is_not_stale(read):
    class ConstantRate(nn.Module):
        def forward(self, t, x, past):
            return 0 * x + read(self.top)

    model = ConstantRate()
    model.top = nn.Buffer(torch.tensor(2))
    solver = Solver(model, method="euler", step_size=1)
    assert compute_final_state(solver) == [3, 4]
    model.top.fill_(3)
    assert compute_final_state(solver) == [4, 5]
    members = solver([1.0, 2.0], [0, 1], ensemble=Ensemble(parameters={"top": [2, 3]}))
    assert members[:, -1].tolist() == [[3, 4], [4, 5]]


def test_compiled_solver_supports_deepcopy():
    solver = Solver(Decay(), engine="native")
    assert compute_final_state(solver) == compute_final_state(copy.deepcopy(solver))


def test_verification_detects_miscompiled_field(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    with pytest.raises(UnsupportedError, match="disagrees"):
        ddeint(lambda t, x, past: torch.sin(x), 0.0, [0, 1], x0=0.5, engine="native")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNN_TRACK_CACHE", str(tmp_path / "cache"))
    compilations = []
    compile_ir = jit.compile_llvm
    monkeypatch.setattr(
        jit, "compile_llvm", lambda *arguments: compilations.append(1) or compile_ir(*arguments)
    )

    def count_cold_start_compilations():
        jit.load_machine_code.cache_clear()
        compilations.clear()
        assert compute_final_state(Solver(Decay(), engine="native")) == pytest.approx([0, 0])
        return len(compilations)

    return tmp_path / "cache", count_cold_start_compilations


def test_cache_reuses_valid_entry_and_recompiles_truncated_entry(cache):
    directory, count_compilations = cache
    assert [count_compilations(), count_compilations()] == [1, 0]
    (entry,) = directory.glob("*.o")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_world_writable_cache_is_ignored(cache):
    directory, count_compilations = cache
    count_compilations()
    directory.chmod(0o777)
    assert count_compilations() == 1


def test_unwritable_cache_falls_back_to_compiling(cache):
    directory, count_compilations = cache
    directory.write_text("a file instead of the directory")
    assert [count_compilations(), count_compilations()] == [1, 1]
