"""method="radau" against SciPy's Radau by the method of steps: python -m benchmarks.stiff.

Each solver uses its fastest setting whose largest error at the outputs is within `MAX_ERROR`. SciPy
gets the exact Jacobian, sparse where it is, and a choice of max_step, since it does not control the
error of its dense output. Our times are of one call of a reused `Solver`.
"""

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core

pin_to_one_core()

import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.stats import ortho_group

from rnn_track import Solver

MAX_ERROR = 1e-6
TARGET_RATIO = 10
TOLERANCES = 10.0 ** np.arange(-3, -10.1, -0.5)
TIMES = np.linspace(0, 10, 101)
POINT_COUNT = 200
SPACING = math.pi / (POINT_COUNT + 1)


class Problem(NamedTuple):
    """An equation with the lag 1, in the form of each solver."""

    name: str
    func: Callable
    history: Any
    peer_field: Callable  # of t, x and x(t − 1)
    peer_history: Callable
    jacobian: Any
    expected: np.ndarray
    peer_max_steps: tuple[float, ...] = (math.inf,)


def solve_by_steps(field, history, **options):
    """Return the outputs at `TIMES`, from one call of `solve_ivp` for each lag."""
    rows = [history(0.0)[None]]
    for start in range(round(TIMES[-1])):
        history = solve_ivp(
            lambda t, x, previous=history: field(t, x, previous(t - 1)),
            (start, start + 1),
            history(float(start)),
            dense_output=True,
            **options,
        ).sol
        rows.append(history(TIMES[(start < TIMES) & (start + 1 >= TIMES)]).T)
    return np.concatenate(rows)


def make_scalar_problem():
    def compute_rate(library, t, x, delayed):
        return -1e6 * (x - library.cos(t)) - library.sin(t) + delayed - library.cos(t - 1)

    return Problem(
        "scalar, rate 10⁶",
        lambda t, x, past: compute_rate(torch, t, x, past(1.0)),
        lambda t: t.cos()[None],
        partial(compute_rate, math),
        lambda t: np.array([math.cos(t)]),
        np.array([[-1e6]]),
        np.cos(TIMES)[:, None],
        (math.inf, 0.25, 0.2, 0.15, 0.1),
    )


def make_heat_problems():
    """Yield uₜ = uₓₓ − u(t − 1), and the same in a random basis, which makes its Jacobian dense."""
    profile = np.sin(SPACING * np.arange(1, POINT_COUNT + 1))
    shape = POINT_COUNT, POINT_COUNT
    laplacian = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=shape) / SPACING**2
    rate = 2 * (1 - math.cos(SPACING)) / SPACING**2
    amplitudes = solve_by_steps(
        lambda t, a, delayed: -rate * a - delayed, lambda t: np.ones(1), rtol=1e-11, atol=1e-13
    )

    def make_problem(name, func, matrix, start):
        return Problem(
            f"heat equation, {POINT_COUNT} points, {name}",
            func,
            torch.tensor(start),
            lambda t, u, delayed: matrix @ u - delayed,
            lambda t: start,
            matrix,
            amplitudes * start,
        )

    def compute_stencil_rates(t, u, past):
        padded = torch.nn.functional.pad(u, (1, 1))
        return (padded[2:] - 2 * u + padded[:-2]) / SPACING**2 - past(1.0)

    yield make_problem("tridiagonal", compute_stencil_rates, laplacian.tocsc(), profile)
    basis = ortho_group.rvs(POINT_COUNT, random_state=0)
    matrix = basis @ laplacian @ basis.T
    weights = torch.tensor(matrix)
    yield make_problem("dense", lambda t, u, past: weights @ u - past(1.0), matrix, basis @ profile)


def measure_at_max_error(make_runner, expected, tolerances=TOLERANCES):
    """Return the time at the loosest of `tolerances` that is accurate enough, or infinity."""
    for rtol in tolerances:
        run_solver = make_runner(rtol)
        if np.abs(np.asarray(run_solver()) - expected).max() <= MAX_ERROR:
            return measure_best_time(run_solver, repeats=3)
    return math.inf


def make_native_runner(problem, rtol):
    solver = Solver(problem.func, method="radau", engine="native", rtol=rtol)
    return partial(solver, problem.history, TIMES)


def make_peer_runner(problem, max_step, rtol):
    options = {"rtol": rtol, "atol": rtol / 100, "max_step": max_step, "jac": problem.jacobian}
    return partial(
        solve_by_steps, problem.peer_field, problem.peer_history, method="Radau", **options
    )


def main():
    table = SpeedupTable()
    compile_seconds = {}
    for problem in (make_scalar_problem(), *make_heat_problems()):
        start = time.process_time()
        make_native_runner(problem, 1e-3)()
        compile_seconds[problem.name] = time.process_time() - start
        ours = measure_at_max_error(partial(make_native_runner, problem), problem.expected)
        peer = min(
            measure_at_max_error(partial(make_peer_runner, problem, max_step), problem.expected)
            for max_step in problem.peer_max_steps
        )
        table.add_row(problem.name, "SciPy Radau", peer, ours, TARGET_RATIO)
    print("\nThe first call, with an empty cache. The first of them also imports the tracer.")
    for name, seconds in compile_seconds.items():
        print(f"{name}: {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["RNN_TRACK_CACHE"] = cache_directory
        main()
