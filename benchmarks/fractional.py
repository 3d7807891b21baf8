"""The fractional Lorenz system against pycaputo, on one core: python -m benchmarks.fractional.

pycaputo takes 8,000 steps with each of its second-order methods. We return the same 8,001 outputs
from one call of a reused `Solver`, at our loosest tolerance, in half decades, that is as accurate.
An error is the maximum over all outputs, against our solution at rtol=1e-12.
"""

from benchmarks.timing import (
    SpeedupTable,
    measure_best_time,
    pin_to_one_core,
    print_table_header,
    print_table_row,
)

pin_to_one_core()

import math
import time
from functools import partial

import numpy as np
import torch
from pycaputo.controller import make_fixed_controller
from pycaputo.derivatives import CaputoDerivative
from pycaputo.fode import caputo
from pycaputo.fode.gallery import Lorenz
from pycaputo.stepping import evolve

from rnn_track import Solver

ORDER = 0.995
STEP_SIZE = 1e-3
STEP_COUNT = 8000
TIMES = STEP_SIZE * np.arange(STEP_COUNT + 1)
INITIAL_STATE = np.array([-2.0, 1.0, -1.0])
LORENZ = Lorenz(sigma=10.0, rho=28.0, beta=8 / 3)
PEER_METHODS = {
    "PECE": partial(caputo.PECE, corrector_iterations=1),
    "ModifiedPECE": partial(caputo.ModifiedPECE, corrector_iterations=1),
    "ExplicitTrapezoidal": caputo.ExplicitTrapezoidal,
    "Trapezoidal": partial(caputo.Trapezoidal, source_jac=LORENZ.source_jac),
}


def evaluate_lorenz(t, state, past):
    x, y, z = state
    return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def make_runner(times=TIMES, **options):
    solver = Solver(evaluate_lorenz, fractional_order=ORDER, engine="native", **options)
    return lambda: solver(INITIAL_STATE, times).numpy()


def run_peer(make_method):
    """Return pycaputo's states at `TIMES`, and its CPU time."""
    method = make_method(
        ds=(CaputoDerivative(ORDER),) * 3,
        control=make_fixed_controller(STEP_SIZE, tstart=0.0, nsteps=STEP_COUNT),
        source=LORENZ.source,
        y0=(INITIAL_STATE,),
    )
    start = time.process_time()
    states = [event.y for event in evolve(method, dtinit=STEP_SIZE)]
    return np.array(states), time.process_time() - start


def compare_with_peer():
    expected = make_runner(rtol=1e-12, max_step=math.inf)()
    table = SpeedupTable()
    peers = []
    for name, make_method in PEER_METHODS.items():
        states, peer_seconds = run_peer(make_method)
        peer_error = np.abs(states - expected).max()
        for rtol in np.logspace(-2, -10, 17):
            run_solver = make_runner(rtol=rtol, max_step=math.inf)
            if (error := np.abs(run_solver() - expected).max()) <= peer_error:
                break
        peer = f"pycaputo {name}, error {peer_error:.1e}"
        peers.append((peer_seconds, peer))
        case = f"Lorenz, rtol={rtol:.0e}, error {error:.1e}"
        table.add_row(case, peer, peer_seconds, measure_best_time(run_solver), 100)
    peer_seconds, peer = min(peers)
    for case, options in {"default options": {}, "8,000 steps": {"step_size": STEP_SIZE}}.items():
        run_solver = make_runner(**options)
        case = f"Lorenz, {case}, error {np.abs(run_solver() - expected).max():.1e}"
        table.add_row(case, peer, peer_seconds, measure_best_time(run_solver), 100)


def measure_scaling():
    print_table_header("Steps", "Time, ms", "Ratio to the previous row (target: at most 12)")
    previous_seconds = None
    for step_count in (STEP_COUNT, 10 * STEP_COUNT, 100 * STEP_COUNT):
        run_solver = make_runner([0, step_count * STEP_SIZE], step_size=STEP_SIZE)
        seconds = measure_best_time(run_solver, repeats=2)
        ratio = f"{seconds / previous_seconds:.1f}" if previous_seconds else ""
        print_table_row(f"{step_count:,}", f"{1e3 * seconds:,.1f}", ratio)
        previous_seconds = seconds


if __name__ == "__main__":
    compare_with_peer()
    print()
    measure_scaling()
