"""Equations with closed forms, or with values from SciPy's DOP853 by the method of steps."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from rnn_track import Solver, ddeint


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def make_decay_field(lag):
    return lambda t, x, past: -past(lag)


def evaluate_uniform_kernel(t, x, past):
    nodes, weights = np.polynomial.legendre.leggauss(12)
    return -(make_tensor(weights * math.pi / 2) @ past((nodes + 1) * math.pi / 2)) / 2


def evaluate_gamma_kernel(t, x, past):
    return {"x": -x["x"] - 2 * x["mean"], "mean": 2 * (x["x"] - x["mean"])}


def evaluate_mackey_glass(t, x, past):
    y = past(17.0)
    return 0.2 * y / (1 + y**10) - 0.1 * x


def evaluate_hopfield(t, x, past):
    undelayed = make_tensor([[2, -0.1], [-5, 3]])
    delayed = make_tensor([[-1.5, -0.1], [-0.2, -2.5]])
    return -x + undelayed @ torch.tanh(x) + delayed @ torch.tanh(past(1.0))


def evaluate_hes1(t, x, past):
    return torch.stack([1 / (1 + (past(18.5)[1] / 100) ** 5) - 0.03 * x[0], x[0] - 0.03 * x[1]])


@dataclass
class ReferenceProblem:
    func: object
    history: object
    reference_values: dict
    start: float = 0.0
    max_error: float = 1e-7
    options: dict = field(default_factory=dict)

    def compute_error(self, engine, **options):
        times = [self.start, *self.reference_values]
        xs = ddeint(self.func, self.history, times, engine=engine, **self.options, **options)
        xs = xs["x"] if isinstance(xs, dict) else xs
        expected = make_tensor(list(self.reference_values.values()))
        return ((xs[1:] - expected).abs() / (1 + expected.abs())).max().item()


def tabulate_solution(function, *times):
    return {time: function(time) for time in times}


CASES = {
    "unit lag": ReferenceProblem(
        make_decay_field(1.0), 1.0, {2: -1 / 2, 3: -1 / 6, 5: 19 / 120, 10: 0.020241126543209878}
    ),
    "long lag": ReferenceProblem(make_decay_field(10.0), 1.0, {10: -9, 20: 31}),
    "short lag": ReferenceProblem(make_decay_field(0.01), 1.0, {2: 0.1326217651804082}),
    "sine": ReferenceProblem(
        make_decay_field(math.pi / 2), torch.sin, tabulate_solution(math.sin, 1, 4, 10)
    ),
    "vanishing lag": ReferenceProblem(
        lambda t, x, past: -past(t / 2), 1.0, {1: 0.229809612603507, 5: 0.02795797829047956}
    ),
    "zero lag": ReferenceProblem(
        make_decay_field(0.0), 1.0, tabulate_solution(lambda t: math.exp(-t), 1, 3)
    ),
    "tiny lag": ReferenceProblem(
        make_decay_field(1e-30), 1.0, tabulate_solution(lambda t: math.exp(-t), 1, 3)
    ),
    "state-dependent lag": ReferenceProblem(
        lambda t, x, past: torch.cos(t) * past(t - x + 2),
        1.0,
        tabulate_solution(lambda t: 1 + math.sin(t), 1, 2, 7),
    ),
    "state-dependent lag into the solution": ReferenceProblem(
        lambda t, x, past: x * past(t - torch.log(x)) / t,
        1.0,
        {math.e: math.e, math.e**2: math.e**math.e},
        start=1.0,
    ),
    "window": ReferenceProblem(
        evaluate_uniform_kernel, torch.cos, tabulate_solution(math.cos, 1, 5)
    ),
    "gamma kernel": ReferenceProblem(
        evaluate_gamma_kernel, {"x": 1.0, "mean": 1.0}, {5: -4.2564646e-4}
    ),
    "jump at the start": ReferenceProblem(
        make_decay_field(1.0), 0.0, {1: 1, 2: 0, 3: -1 / 2}, options={"x0": 1.0}
    ),
    "Mackey-Glass": ReferenceProblem(evaluate_mackey_glass, 1.2, {170: 0.65564047}, max_error=1e-6),
    "Hopfield": ReferenceProblem(
        evaluate_hopfield, [0.4, 0.6], {10: [-0.09756512, 1.90436626]}, max_error=1e-6
    ),
    "Hes1": ReferenceProblem(evaluate_hes1, [3, 100], {370: [3.68753646, 118.43230266]}),
}


@pytest.mark.parametrize("name", CASES)
def test_solution_matches_reference(name, engine):
    case = CASES[name]
    assert case.compute_error(engine, rtol=1e-10, atol=1e-10) < case.max_error


@pytest.mark.parametrize("name", ["sine", "vanishing lag", "zero lag", "Mackey-Glass", "Hopfield"])
def test_error_decreases_with_tolerance(name, engine):
    loose, tight = (
        CASES[name].compute_error(engine, rtol=tolerance, atol=tolerance, max_step=math.inf)
        for tolerance in (1e-5, 1e-9)
    )
    assert tight < loose / 30


def test_perturbed_lag_exceeds_error_bound(engine):
    case = ReferenceProblem(make_decay_field(1.0001), 1.0, CASES["unit lag"].reference_values)
    assert case.compute_error(engine, rtol=1e-10, atol=1e-10) > 100 * case.max_error


@pytest.mark.parametrize(
    ("name", "method", "step", "order"),
    [
        ("sine", "rk4", 0.11, 4),
        ("sine", "euler", 0.03, 1),
        ("unit lag", "rk4", 0.13, 4),  # the breakpoints lie off the grid
        ("vanishing lag", "rk4", 0.2, 4),
        ("state-dependent lag into the solution", "rk4", 0.11, 4),
    ],
)
def test_fixed_step_methods_converge_at_their_order(name, method, step, order, engine):
    steps = step / np.array([1, 2, 4, 8])
    errors = [CASES[name].compute_error(engine, method=method, step_size=h) for h in steps]
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(order, abs=0.4)


def test_dopri5_converges_at_order_five(engine):
    times = torch.linspace(0, 20, 801, dtype=torch.float64)
    steps = []
    errors = []
    for tolerance in (1e-8, 1e-9, 1e-10, 1e-11, 1e-12):
        options = {"rtol": 0, "atol": tolerance, "max_step": math.inf, "engine": engine}
        solver = Solver(make_decay_field(math.pi / 2), **options)
        run = solver.start(torch.sin, 0, 20)
        errors.append((run.advance(times) - times.sin()).abs().max().item())
        steps.append(run.steps)
    # Its fifth-order error term is so small that the sixth is still significant.
    assert 4.8 < -np.polyfit(np.log(steps), np.log(errors), 1)[0] < 6


def test_step_longer_than_lag_is_accurate(engine):
    assert CASES["short lag"].compute_error(engine, method="rk4", step_size=0.05) < 1e-7
