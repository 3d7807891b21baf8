"""Large networks: python -m benchmarks.networks.

The experiment small_world, with control on from the start, by RK4 on one core.
Compile time is for tracing and compiling with an empty cache. Memory counts only solver arrays.
"""

import os
import tempfile
import time
import tracemalloc

from benchmarks.timing import (
    SpeedupTable,
    measure_best_time,
    pin_to_one_core,
    print_table_header,
    print_table_row,
)

pin_to_one_core()

import numpy as np
import torch

from benchmarks.peers.jax_network import make_pinned_network_runner
from benchmarks.tracking import build_experiment
from rnn_track import Solver

STEP_SIZE = 1e-3
DURATION = 1.0
NODE_COUNTS = (1000, 10_000, 30_000)  # the state of the last exceeds every CPU cache


def benchmark_network(table, node_count, duration=DURATION):
    """Add the comparison with JAX to `table`, and return the cells of the scaling table."""
    loop = build_experiment(f"experiment=small_world nodes={node_count} start=0")[0]
    history = loop.history()
    solver = Solver(loop, method="rk4", step_size=STEP_SIZE, engine="native")
    start = time.process_time()
    solver.start(history, 0.0, duration)
    compile_seconds = time.process_time() - start

    def run_native_solver():
        return solver(history, [0.0, duration])["plant"][-1]

    run_jax = make_pinned_network_runner(loop, STEP_SIZE, duration)
    np.testing.assert_allclose(run_native_solver(), run_jax(), rtol=0, atol=1e-4)
    seconds = measure_best_time(run_native_solver, 3)
    table.add_row(f"{node_count:,} nodes", "JAX, sparse", measure_best_time(run_jax, 2), seconds, 2)

    tracemalloc.start()
    run_native_solver()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One cubic for each step within the longest delay, for the two delayed states.
    delay_steps = loop.plant.coupling.delay.longest / STEP_SIZE
    history_bytes = 4 * delay_steps * 2 * history["plant"].nbytes
    node_step_nanoseconds = 1e9 * seconds / (node_count * duration / STEP_SIZE)
    return [
        f"{node_count:,}",
        f"{node_step_nanoseconds:.0f}",
        f"{compile_seconds:.1f}",
        f"{peak_bytes / 1e6:.0f}",
        f"{peak_bytes / history_bytes:.1f}",
    ]


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["RNN_TRACK_CACHE"] = cache_directory
        table = SpeedupTable()
        rows = [benchmark_network(table, node_count) for node_count in NODE_COUNTS]
    print()
    print_table_header(
        "Nodes", "ns per node-step", "Compile, s (target 5)", "MB", "× history (target 3)"
    )
    for row in rows:
        print_table_row(*row)


if __name__ == "__main__":
    main()
