"""The solver's speed on one core, in float64: python -m benchmarks.solver [CASE ...].

Our times are of one call of a reused `Solver`. The peers are also compiled in advance. An error is
the maximum over the first outputs, before chaos amplifies it, against RK4 in JAX at an eighth of
the step size. "Equal error" uses our loosest tolerance, in half decades, that is as accurate.
"""

from benchmarks.timing import (
    SpeedupTable,
    measure_best_time,
    pin_to_one_core,
    print_table_header,
    print_table_row,
)

pin_to_one_core()

import os
import sys
import tempfile
import time
from itertools import product
from unittest import mock

import numpy as np
import torch

from benchmarks.peers import jax_scans, jitcdde_systems
from benchmarks.tracking import build_experiment
from rnn_track import Solver
from rnn_track.solve.native.kernel import SolverKernel

COMPOSITE_OVERRIDES = "law=composite_high_gain network=gaussian_bumps diagnose=false"


class MackeyGlassField(torch.nn.Module):
    def forward(self, t, x, past):
        y = past(17.0)
        return 0.2 * y / (1 + y**10) - 0.1 * x


def make_solver(func, engine="native", **options):
    return Solver(func, jumps=getattr(func, "jumps", ()), engine=engine, **options)


def make_native_runner(func, history, times, **options):
    """Return a function that solves natively, and returns the plant state at `times`."""
    solver = make_solver(func, **options)

    def run_solver():
        xs = solver(history, np.append(0.0, times))
        return (xs["plant"] if isinstance(xs, dict) else xs)[1:].numpy()

    return run_solver


def compare_with_peers(table, name, func, history, lag, step_size, delay_count, checked_count):
    """Solve for `delay_count` delays. Errors are measured over the first `checked_count`."""
    make_jax_runner = getattr(jax_scans, f"make_{name}_runner")
    run_jitcdde = getattr(jitcdde_systems, f"make_{name}_runner")(1e-9)
    times = lag * np.arange(1.0, delay_count + 1)
    reference = np.asarray(make_jax_runner(step_size / 8, checked_count)())

    def compute_error(runner):
        return np.abs(np.asarray(runner())[:checked_count] - reference).max()

    def compare_at_equal_error(run_peer, label, target_ratio):
        peer_error = compute_error(run_peer)
        for tolerance in 10 ** -np.arange(4, 14, 0.5):
            run_native_solver = make_native_runner(
                func, history, times, rtol=tolerance, atol=tolerance
            )
            if compute_error(run_native_solver) <= peer_error:
                case = f"{name}, equal error ({peer_error:.0e}; tolerance {tolerance:.0e})"
                seconds = measure_best_time(run_peer, 3), measure_best_time(run_native_solver)
                table.add_row(case, label, *seconds, target_ratio)
                return
        raise AssertionError(f"no tolerance reaches the error of {label}")

    run_jax = make_jax_runner(step_size, delay_count)
    run_rk4 = make_native_runner(func, history, times, method="rk4", step_size=step_size)
    errors = f"{compute_error(run_jax):.0e} and {compute_error(run_rk4):.0e}"
    case = f"{name}, RK4 at {step_size:g} (errors {errors})"
    table.add_row(case, "JAX scan", measure_best_time(run_jax), measure_best_time(run_rk4), 2)
    compare_at_equal_error(run_jax, "JAX scan", 5)
    compare_at_equal_error(lambda: run_jitcdde(times), "JiTCDDE", 20)
    compare_engines(table, name, func, history, times[checked_count - 1], times[-1])


def compare_engines(table, name, func, history, short_end, end):
    """Run torchdiffeq only to `short_end`, and scale its time by the ratio of the step counts."""
    native = make_solver(func)
    eager = make_solver(func, engine="torchdiffeq")

    def count_steps(end_time):
        run = native.start(history, 0, end_time)
        run.advance([end_time])
        return run.steps

    step_ratio = count_steps(end) / count_steps(short_end)
    eager_seconds = step_ratio * measure_best_time(lambda: eager(history, [0, short_end]), 1)
    native_seconds = measure_best_time(lambda: native(history, [0, end]))
    table.add_row(f"{name}, defaults", "torchdiffeq engine", eager_seconds, native_seconds, 300)


def benchmark_mackey_glass(table):
    history = torch.tensor(1.2, dtype=torch.float64)
    options = {"lag": 17.0, "step_size": 0.1, "delay_count": 6000, "checked_count": 20}
    compare_with_peers(table, "mackey_glass", MackeyGlassField(), history, **options)


def benchmark_chaotic_network(table):
    loop, _ = build_experiment("experiment=chaotic_network diagnose=false")
    options = {"lag": 1.0, "step_size": 1e-3, "delay_count": 40, "checked_count": 5}
    compare_with_peers(table, "chaotic_network", loop, loop.history(), **options)


def benchmark_composite_law(table):
    step_size = 5e-4
    delay_count = 8
    times = 0.5 * np.arange(1, delay_count + 1)
    for (name, controller), lags in product(
        (("unknown_lorenz", "direct"), ("helicopter", "pid")),
        ("", "network.features.universal.lags=[]"),
    ):
        loop, _ = build_experiment(
            f"experiment={name} {COMPOSITE_OVERRIDES} controller={controller} {lags}"
        )
        run_jax = getattr(jax_scans, f"make_{name}_runner")(loop, step_size, delay_count)
        run_rk4 = make_native_runner(loop, loop.history(), times, method="rk4", step_size=step_size)
        difference = np.abs(run_rk4() - np.asarray(run_jax())).max()
        assert difference < 1e-4, f"the two solutions differ by {difference}"
        case = f"{name}, {loop.network.count} features, RK4 at {step_size:g}"
        seconds = measure_best_time(run_jax, 3), measure_best_time(run_rk4, 3)
        table.add_row(case, "JAX scan", *seconds, 2)


def benchmark_compile_times(_):
    build_kernel = SolverKernel.__init__
    seconds = []

    def time_kernel_build(*arguments):
        start = time.process_time()
        build_kernel(*arguments)
        seconds.append(time.process_time() - start)

    print()
    print_table_header("Experiment, with its observer", "Compile after tracing, s (target 1)")
    for name in ("chaotic_network", "unknown_lorenz", "helicopter"):
        loop, duration = build_experiment(f"experiment={name}")
        with mock.patch.object(SolverKernel, "__init__", time_kernel_build):
            Solver(loop, observe=loop.observe, engine="native").start(loop.history(), 0, duration)
        print_table_row(name, f"{seconds[-1]:.2f}")


CASES = {
    "chaotic_network": benchmark_chaotic_network,
    "mackey_glass": benchmark_mackey_glass,
    "composite": benchmark_composite_law,
    "compile_times": benchmark_compile_times,
}


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["RNN_TRACK_CACHE"] = cache_directory
        table = SpeedupTable()
        for name in sys.argv[1:] or CASES:
            CASES[name](table)


if __name__ == "__main__":
    main()
