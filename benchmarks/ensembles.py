"""Ensembles of the experiment chaotic_network: python -m benchmarks.ensembles [cuda].

Members differ in the plant's history and run for 10 s, in float64. Times are for one member.
JAX runs `vmap` of the scan in `peers/jax_scans.py`, with the same method and step, on one core.
"""

import sys
import time
from functools import partial

import numpy as np
import torch

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core
from benchmarks.tracking import build_experiment
from rnn_track import Ensemble, Solver
from rnn_track.runtime import get_cpu_count

RK4_OPTIONS = {"method": "rk4", "step_size": 1e-3}
TIMES = np.arange(11.0)


def sample_histories(loop, member_count):
    stacked = {
        name: part.expand(member_count, *part.shape).clone()
        for name, part in loop.history().items()
    }
    stacked["plant"] += torch.randn(stacked["plant"].shape, generator=torch.manual_seed(0))
    return stacked


def time_per_member(loop, member_count, options, **ensemble_options):
    solver = Solver(loop, jumps=loop.jumps, engine="native", **options)
    histories = sample_histories(loop, member_count)
    ensemble = Ensemble(histories=True, **ensemble_options)
    solve = partial(solver, histories, TIMES, ensemble=ensemble)
    return measure_best_time(solve, 3, clock=time.perf_counter) / member_count


def compare_with_jax(table, loop, member_count, our_seconds, case):
    from benchmarks.peers import jax_scans

    plant_histories = sample_histories(loop, member_count)["plant"].numpy()
    run_jax = jax_scans.make_chaotic_network_runner(1e-3, 10, plant_histories)
    jax_seconds = measure_best_time(run_jax, 2, clock=time.perf_counter) / member_count
    table.add_row(case, "JAX vmap", jax_seconds, our_seconds, 5)


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    loop, _ = build_experiment("experiment=chaotic_network diagnose=false")
    table = SpeedupTable()
    if sys.argv[1:] == ["cuda"]:
        gpu_seconds = time_per_member(loop, 16_384, RK4_OPTIONS, device="cuda")
        compare_with_jax(table, loop, 16_384, gpu_seconds, "16,384 members on the GPU")
        return
    core_count = min(get_cpu_count(), 2)
    history = loop.history()
    for name, options in (("dopri5", {}), ("RK4", RK4_OPTIONS)):
        solver = Solver(loop, jumps=loop.jumps, **options)
        single_run_seconds = measure_best_time(partial(solver, history, TIMES))
        one_core_seconds = time_per_member(loop, 128, options, threads=1)
        multicore_seconds = time_per_member(loop, 128, options, threads=core_count)
        case = f"128 members, {name}, {core_count} cores"
        table.add_row(case, "one core", one_core_seconds, multicore_seconds, 1.8)
        table.add_row(case, "a single run", single_run_seconds, multicore_seconds, 3.5)
    pin_to_one_core()
    compare_with_jax(table, loop, 128, one_core_seconds, "128 members, RK4, one core")


if __name__ == "__main__":
    main()
