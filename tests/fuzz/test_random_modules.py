"""Random delay equations: both engines agree, and no lag or index causes an invalid access."""

import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import DivergenceError, Ensemble, InputError, Solver
from rnn_track.solve.gradients import planner
from rnn_track.solve.native.kernel import MEMBER_MAJOR_BUFFERS
from rnn_track.solve.native.memory import KernelBuffers
from rnn_track.solve.native.workspace import IntegratorStatus

from .memory_checkers import call_with_guard_pages, call_with_sanitizers, pad_allocations
from .programs import RandomProgram, get_seeds
from .templates import INDEXING, SMOOTH

TIMES = [0, 0.17, 0.171, 0.6]
# Expressions for the lag. `lags` is a parameter of a random shape.
LAGS = [
    *("lags", "lags", "lags.detach()", "lags * 0", "lags / 50", "lags + 1e9"),
    *("lags * (1 + torch.sin(9 * t) / 2)", "lags * t", "lags * (1 + x.mean().tanh() / 2)"),
    "lags * (1 + read_past(0.11).mean().tanh() / 2)",
]
# These switch on at `onset`, so that the validation at the start time cannot reject them.
SWITCHED_LAG = "torch.where(t > onset, extreme_lag, lags * (1 + x.mean().tanh() / 2))"
SWITCHED_INDEX = "torch.where(t > onset, extreme_index, 0)"
EXTREME_LAGS = [math.nan, math.inf, -math.inf, -1e-3, -1e300, 1e300, 1e18, 5e-324, 1e-14, 0.0, 0.05]
EXTREME_INDICES = [-(2**63), 2**63 - 1, 2**32, -(2**31), 131, -132, -1, 0]


class RandomDelayEquation(nn.Module):
    """ẋ = a random program of x, its past, the time and some parameters."""

    def __init__(self, seed, extreme):
        super().__init__()
        program = self.program = RandomProgram(seed, allow_empty=False)
        choice = program.random.choice
        shape = ()
        while not 0 < math.prod(shape := program.sample_shape()) <= 300:
            pass
        self.initial_state = program.sample_normal(shape)
        self.has_named_state = choice([False, True])
        is_indexed = bool(shape) and choice([False, True])
        lag_shape = choice([(), (1,), (3,), (2, 2), (9,)])
        self.lags = nn.Parameter(0.06 + 0.2 * program.sample_normal(lag_shape).abs())
        self.register_buffer("index", torch.arange(math.prod(lag_shape)).view(lag_shape) % 2 - 1)
        for name, value in {"onset": 0.3, "extreme_lag": 0.1, "extreme_index": 0}.items():
            self.register_buffer(name, torch.tensor(value, dtype=type(value)))

        index = f"index + {SWITCHED_INDEX}" if extreme else "index"
        lag = choice([SWITCHED_LAG, "lags"] if extreme else LAGS)
        self.lookup_source = f"read_past({lag}, {index if is_indexed else None})"
        delayed = program.sample_normal((*lag_shape, *shape[is_indexed:]))
        program.values |= {"x": self.initial_state, "delayed": delayed}
        for template in program.random.sample(SMOOTH + 2 * INDEXING, choice([1, 2, 4])):
            program.add_statement(template)
        self.weights = nn.ParameterDict(
            {name: v for name, v in program.inputs.items() if name not in program.index_bounds}
        )
        for name in program.index_bounds:
            self.register_buffer(name, program.inputs[name])

    def __str__(self):
        header = f"x {list(self.initial_state.shape)}, lags {self.lags}"
        return f"{header}\n{self.lookup_source}\n{self.program}"

    def make_history(self, start, is_time_varying):
        def make_state(value):
            return {"other": value.sum().expand(3), "x": value} if self.has_named_state else value

        return (lambda t: make_state(start * t.cos())) if is_time_varying else make_state(start)

    def forward(self, t, state, past):
        def read_past(*arguments):
            return past(*arguments)["x"] if self.has_named_state else past(*arguments)

        x = state["x"] if self.has_named_state else state
        namespace = dict(
            self.named_buffers(), t=t, x=x, read_past=read_past, lags=self.lags, torch=torch
        )
        namespace["delayed"] = eval(self.lookup_source, namespace)
        values = self.program.evaluate_statements(namespace | dict(self.weights))
        rate = -x
        for name in ["delayed", *self.program.output_names]:
            elements = torch.cat([values[name].flatten(), t[None]]).sin()
            indices = torch.arange(x.numel()) % len(elements)
            rate = rate + elements.mean() + elements[indices].view(x.shape)
        return {"other": x.mean() - state["other"], "x": rate} if self.has_named_state else rate

    def observe(self, t, state, past):
        rates = self(t, state, past)
        return torch.stack([rates["x"], state["x"]] if self.has_named_state else [rates, state])


def flatten_outputs(outputs):
    parts = outputs.values() if isinstance(outputs, dict) else [outputs]
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


def install_memory_checker(monkeypatch, choice, checker):
    """Route every later call of the integrator's generated code through `checker`."""
    align_end = choice([False, True])
    if checker is call_with_sanitizers or choice([False, True]):
        pad_allocations(monkeypatch, align_end)

    def call_function_with_checker(memory, name):
        return IntegratorStatus(
            checker(memory._library, name, list(memory.arrays.values()), align_end)
        )

    def launch_kernel_with_checker(simd_batch, status):
        arrays = [
            array.base if name in MEMBER_MAJOR_BUFFERS else array
            for name, array in simd_batch.arrays.items()
        ]
        lengths = np.array([simd_batch.arrays[name].base.shape[1] for name in MEMBER_MAJOR_BUFFERS])
        checker(
            simd_batch.batch.kernel.masked_library,
            "integrate",
            [*arrays, lengths, status],
            align_end,
        )

    monkeypatch.setattr(
        "rnn_track.solve.native.ensemble_cpu._SimdBatch._launch_kernel", launch_kernel_with_checker
    )
    monkeypatch.setattr(KernelBuffers, "call_function", call_function_with_checker)
    # A small tape limit forces checkpointing.
    monkeypatch.setattr(
        "rnn_track.solve.native.gradient.MIN_SEGMENT_BYTES", choice([9_000, 300_000])
    )


@pytest.mark.parametrize("seed", get_seeds(8))
def test_engines_agree_on_outputs_gradients_and_ensembles(seed, monkeypatch):
    model = RandomDelayEquation(seed, extreme=False)
    choice = model.program.random.choice
    start = model.initial_state.clone().requires_grad_()
    install_memory_checker(monkeypatch, choice, call_with_guard_pages)
    # A random switch may chatter. The solver rejects that gradient, but the adjoints must agree.
    monkeypatch.setattr(planner, "_reject_backward", lambda outputs, *_: outputs)
    # With Euler's method, both engines take identical steps.
    options = {"method": "euler", "step_size": 0.05, "observe": choice([None, None, model.observe])}
    solvers = [Solver(model, engine=engine, **options) for engine in ("native", "torchdiffeq")]
    is_time_varying = choice([False, True])
    leaves = [start, *model.parameters()]
    print(model, options["observe"] is None, is_time_varying)

    for _ in range(2):  # the second pass reuses the machine code with new values
        results = []
        for solver in solvers:
            xs = flatten_outputs(solver(model.make_history(start, is_time_varying), TIMES))
            gradients = torch.autograd.grad(xs.sin().sum(), leaves, materialize_grads=True)
            results.append([xs, *gradients])
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)
        for leaf in leaves:
            leaf.data *= 0.8

    if seed % 2:
        name = choice([name for name, _ in model.named_parameters()])
        values = torch.stack([model.get_parameter(name).data * (1 + n / 9) for n in range(11)])
        history = model.make_history(start.detach(), is_time_varying)
        members = solvers[0](
            history, TIMES, ensemble=Ensemble(parameters={name: values}, threads=1)
        )
        model.get_parameter(name).data = values[9]
        member = {k: v[9] for k, v in members.items()} if isinstance(members, dict) else members[9]
        torch.testing.assert_close(
            flatten_outputs(member), flatten_outputs(solvers[1](history, TIMES))
        )


def check_extreme_lookups(seed, monkeypatch, checker, round_count):
    """Solve repeatedly under `checker`, with lags and indices that are out of range."""
    model = RandomDelayEquation(seed, extreme=True)
    choice = model.program.random.choice
    install_memory_checker(monkeypatch, choice, checker)
    options = choice([{"rtol": 1e-3, "max_steps": 300}, {"method": "rk4", "step_size": 0.011}])
    options |= {"max_delay": choice([None, 2.0]), "jumps": choice([(), [0.3]])}
    solver = Solver(model, engine="native", observe=choice([None, model.observe]), **options)
    history = model.make_history(model.initial_state, choice([False, True]))
    differentiate = choice([False, True])
    print(model, options)

    success_count = 0
    for index in range(round_count):
        with torch.set_grad_enabled(differentiate), suppress(InputError, DivergenceError):
            xs = flatten_outputs(solver(history, TIMES))
            if differentiate:
                xs.sum().backward()
            success_count += 1
        model.extreme_lag.fill_(choice(EXTREME_LAGS))
        model.extreme_index.fill_(choice(EXTREME_INDICES) * (index % 2))
        model.onset.fill_(choice([0.0, 0.02, 0.3]))
        if "where(t > onset, extreme_lag" not in model.lookup_source:
            model.lags.data.view(-1)[0] = choice([*EXTREME_LAGS, 0.022, 0.0221, 0.033, 0.3])
    assert success_count

    if checker is call_with_guard_pages:
        model.lags.data.fill_(0.1)
        lags = [choice(EXTREME_LAGS) if index % 5 == 4 else 0.1 for index in range(11)]
        constant_lags = choice([[0.1] * 11, [choice([0, 1e-14, 0.004, 0.3, 1e18]) for _ in lags]])
        indices = [choice(EXTREME_INDICES) if index == 7 else 0 for index in range(11)]
        member_values = {"lags": constant_lags, "extreme_lag": lags, "extreme_index": indices}
        ensemble = Ensemble(parameters=member_values, threads=1)
        with suppress(InputError):
            solver(history, TIMES, ensemble=ensemble)


@pytest.mark.parametrize("seed", get_seeds(4))
def test_machine_code_is_memory_safe_for_extreme_lookups(seed, monkeypatch):
    check_extreme_lookups(seed, monkeypatch, call_with_guard_pages, round_count=8)


@pytest.mark.parametrize("seed", get_seeds(1))
def test_c_is_memory_safe_for_extreme_lookups(seed, monkeypatch):
    check_extreme_lookups(seed, monkeypatch, call_with_sanitizers, round_count=8)
