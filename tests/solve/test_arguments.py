"""Each invalid argument of the solver raises an error with a short message that names it."""

import math

import numpy as np
import pytest
import torch

from rnn_track import Ensemble, InputError, Solver, ddeint
from rnn_track.errors import ArgumentError
from rnn_track.solve import check_solver_options


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(1.0, dtype=torch.float64))

    def forward(self, t, x, past):
        return -self.gain * past(1.0)


NON_NUMERIC = [
    *("1e-3", b"1", "x" * 10**6, ["a"] * 10**5, 10**400, 1j, {1, 2}, object(), Decay, lambda: 0),
    *([[1], [1, 2]], [torch.ones(1), torch.ones(2)], {"a": {"b": 1}}, {}, iter([1])),
    *(torch.ones(2, device="meta"), torch.ones(2).to_sparse()),
    *(range(10**12), torch.zeros(1).expand(10**12), np.broadcast_to(0.0, 10**12)),
]
ALWAYS_INVALID = [*NON_NUMERIC, math.nan, math.inf, -math.inf]
INVALID_SCALARS = [*ALWAYS_INVALID, -1, [], torch.ones(2, 2), np.ones(2)]
SUBNORMAL_STEP_SIZE = 1e-320
INVALID_VALUES = {
    "func": [*INVALID_SCALARS, None, lambda t, x: x, torch.nn.Linear(1, 1)],
    "observe": [*INVALID_SCALARS, 0, lambda x: x],
    "history": [*ALWAYS_INVALID, None, [], lambda t, x: x, torch.zeros(1).expand(10**8)],
    "x0": [*ALWAYS_INVALID, [], torch.zeros(1).expand(10**8)],
    "t": [
        *ALWAYS_INVALID,
        None,
        1.0,
        [],
        [1, 0],
        torch.ones(2, 2),
        [-1e308, 1e308],
        [1e15, 1e15 + 1],
    ],
    "jumps": [*ALWAYS_INVALID, None],
    "method": [*INVALID_SCALARS, None],
    "engine": [*INVALID_SCALARS, None],
    "rtol": [*INVALID_SCALARS, None, True],
    "atol": [*ALWAYS_INVALID, -1, [], [1, -1], True, 0],
    "max_step": [*NON_NUMERIC, math.nan, -math.inf, -1, [1, 2], True, 0],
    "step_size": [*INVALID_SCALARS, None, True, 0, SUBNORMAL_STEP_SIZE],
    "max_delay": [*INVALID_SCALARS, True],
    "max_steps": [*INVALID_SCALARS, True, 0],
    "events": [None, 1.0, [print]],
    "fractional_order": [0, 1.5, math.nan, "half", True],
    "seed": [*INVALID_SCALARS, None, 0.5, 2**63],
    "ensemble": [*INVALID_SCALARS, 8],
}
SOLVER_OPTIONS = list(Solver.__init__.__kwdefaults__)
VALID_ARGUMENTS = {"func": Decay(), "history": 1.0, "t": [0, 2], "engine": "torchdiffeq"}


def assert_values_rejected(name, call, values):
    for value in values:
        with pytest.raises(InputError, match=rf"\b{name}\b") as exception_info:
            call(value)
        assert len(str(exception_info.value)) < 250


@pytest.mark.parametrize("name", INVALID_VALUES)
def test_ddeint_rejects_invalid_argument(name):
    options = {"method": "rk4"} if name == "step_size" else {}
    assert_values_rejected(
        name,
        lambda value: ddeint(**VALID_ARGUMENTS | options | {name: value}),
        INVALID_VALUES[name],
    )


@pytest.mark.parametrize("name", SOLVER_OPTIONS)
def test_check_solver_options_names_invalid_option(name):
    options = {"method": "rk4"} if name == "step_size" else {}
    for value in INVALID_VALUES[name]:
        if value is SUBNORMAL_STEP_SIZE:  # only the output times make it invalid
            continue
        with pytest.raises(ArgumentError) as exception_info:
            check_solver_options(**options | {name: value})
        assert exception_info.value.argument.split("[")[0] == name


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"step_size": 0.1}, "step_size"),
        ({"method": "euler"}, "step_size"),
        ({"jumps": "steps"}, "jumps"),
        ({"rtoll": 1e-3}, "rtoll"),
    ],
)
def test_check_solver_options_rejects_conflicting_or_unknown_option(options, name):
    with pytest.raises(ArgumentError) as exception_info:
        check_solver_options(**options)
    assert exception_info.value.argument == name


@pytest.mark.parametrize(
    "value",
    [
        1e-300,
        1e300,
        2,
        np.float32(0.5),
        [0.5],
        torch.tensor([0.5]),
        torch.ones((), requires_grad=True),
    ],
)
def test_float_options_accept_any_positive_scalar(value):
    names = "rtol", "atol", "step_size", "max_delay", "max_steps"
    check_solver_options(method="rk4", **dict.fromkeys(names, value))


def test_check_solver_options_accepts_defaults_and_zero_bounds():
    check_solver_options()
    check_solver_options(rtol=0, max_delay=0.0, seed=np.int64(0))


@pytest.mark.parametrize("name", ["histories", "parameters", "seeds", "device", "threads"])
def test_ensemble_rejects_invalid_argument(name):
    def solve_ensemble(value):
        ddeint(
            **VALID_ARGUMENTS,
            ensemble=Ensemble(**{"parameters": {"gain": [1.0, 2.0]}, name: value}),
        )

    values = [value for value in INVALID_SCALARS if not isinstance(value, dict)]
    assert_values_rejected(name, solve_ensemble, values)


def test_ensemble_rejects_invalid_parameter_values():
    def solve_ensemble(gains):
        ddeint(**VALID_ARGUMENTS, ensemble=Ensemble(parameters={"gain": gains}))

    assert_values_rejected("gain", solve_ensemble, [*ALWAYS_INVALID, None, torch.ones(2, 2)])


def test_integration_rejects_invalid_argument(engine):
    solver = Solver(Decay(), engine=engine)
    assert_values_rejected(
        "start", lambda start: solver.start(1.0, start, 2), [*ALWAYS_INVALID, None, 2, [0, 1]]
    )
    assert_values_rejected(
        "end", lambda end: solver.start(1.0, 0, end), [*INVALID_SCALARS, None, 0]
    )
    run = solver.start(1.0, 0, 2)
    assert_values_rejected("times", run.advance, [*INVALID_SCALARS, None, [3.0], [-1.0]])
    assert_values_rejected("x0", run.restart, [*INVALID_SCALARS[:-4], None, np.ones(2)])
    assert run.advance([2.0]).item() == pytest.approx(-0.5)  # the errors left the run intact


def test_past_rejects_invalid_argument(engine):
    def solve_with_lookup(*arguments):
        ddeint(lambda t, x, past: past(*arguments).sum() * x, [1.0, 1.0], [0, 1], engine=engine)

    assert_values_rejected("lag", solve_with_lookup, [*ALWAYS_INVALID, None, -1])
    assert_values_rejected(
        "index", lambda index: solve_with_lookup(1.0, index), [*ALWAYS_INVALID, 0.5, True, 2, -3]
    )


@pytest.mark.parametrize("ensemble", [None, Ensemble(parameters={"gain": torch.ones(1000)})])
def test_ddeint_rejects_oversized_outputs(ensemble):
    times = torch.linspace(0, 1, 10**3 if ensemble else 10**6, dtype=torch.float64)
    with pytest.raises(InputError, match=r"outputs.*10,000,000,000 elements"):
        ddeint(Decay(), torch.ones(10**4), times, ensemble=ensemble)
