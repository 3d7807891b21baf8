"""The conservatism of the certificates, and the solver's time against cvxpy.

python -m benchmarks.stability
"""

import math
import time

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core

pin_to_one_core()

import numpy as np
from hydra import compose, initialize_config_dir

from rnn_track import stability
from rnn_track.cli import CONF, plain
from rnn_track.config.factory import instantiate_targets
from rnn_track.stability.criteria import build_inequalities
from rnn_track.stability.knots import Criterion
from rnn_track.stability.solvers import solve_inequalities

# system, bound on |τ̇|, the minimum acceptable certified delay
CASES = [
    ("linear_scalar", 0, 0.999 * math.pi / 2),
    ("linear_two", 0, 0.999 * 6.17258),
    ("linear_window", 0, 0.999 * 1.71785),
    ("static_three", 0, 0.95 * 1.9366),
    ("four_neurons", 0, 0.95 * 4.8124),
    ("four_neurons", 0.1, 4.54),
    ("four_neurons", 0.5, 3.93),
    ("four_neurons", 0.9, 3.48),
    ("four_neurons", math.inf, 1.5444),
    ("two_neurons", 0.8, 3 * 1.6832),
]


def load_system(name: str, *overrides: str) -> stability.System:
    with initialize_config_dir(str(CONF)):
        config = plain(compose("certify", [f"system={name}", *overrides]))
    return instantiate_targets(config["system"], "system", {})


def report_delay_brackets() -> None:
    print("| System | Rate | Certified | Unstable | Target | Seconds |\n|---|---|---|---|---|---|")
    for name, rate, target in CASES:
        system = load_system(name)
        start_time = time.process_time()
        bracket = stability.certify_delay(system, rate)
        seconds = time.process_time() - start_time
        max_delay = bracket.window[1] if bracket.window else bracket.certified_delay or 0.0
        start = f"{bracket.window[0]:.5f} to " if bracket.window else ""
        certified = "every delay" if bracket.delay_independent else f"{start}{max_delay:.5f}"
        unstable = "none" if bracket.witness is None else f"{bracket.unstable_delay:.5f}"
        verdict = f"{target:.4f}" + ("" if max_delay >= target else ", missed")
        print(
            f"| {name} | {rate} | {certified} | {unstable} | {verdict} | {seconds:.1f} |",
            flush=True,
        )


def report_max_certified_gain() -> None:
    lower = 1.0
    upper = 2.1
    while upper - lower > 5e-5:
        gain = (lower + upper) / 2
        if stability.certify(load_system("static_two", f"system.gain={gain}")):
            lower = gain
        else:
            upper = gain
    print(f"\nstatic_two is certified up to a gain of {lower:.4f}; the exact limit is 2.")


def benchmark_large_network_certification() -> None:
    weight, delayed = 0.3 * np.random.default_rng(0).normal(size=(2, 20, 20)) / math.sqrt(20)
    system = stability.hopfield(1, weight, delayed - 1.5 * np.eye(20))
    for delay, rate in [(1.15, 0), (0.5, 0.5), (3.0, 0.5)]:
        start_time = time.process_time()
        verdict = "certified" if stability.certify(system, delay, rate) else "not certified"
        seconds = time.process_time() - start_time
        print(f"20 neurons, h = {delay}, rate {rate}: {verdict} in {seconds:.1f} s")
    print()


def compare_solvers() -> None:
    """Time each solver on the same inequalities, until a point passes the same check."""
    system = load_system("four_neurons")
    table = SpeedupTable()
    for criterion, delay in [(Criterion(0, False, False), 2.7), (Criterion(2, True, False), 4.05)]:
        problem = build_inequalities(
            system, stability.Claim(delay, rate=0.5), criterion, system.compute_units()
        )
        structured_seconds = measure_best_time(
            lambda problem=problem: solve_inequalities(problem), repeats=2
        )
        is_small = problem.scalar_count < 500
        for peer in ("clarabel", "scs") if is_small else ("clarabel",):  # SCS would take minutes
            if is_small:
                solve_inequalities(problem, peer)  # loads cvxpy
            start_time = time.process_time()
            label = peer if solve_inequalities(problem, peer) else f"{peer} (no proof)"
            table.add_row(
                f"{problem.scalar_count} variables",
                label,
                time.process_time() - start_time,
                structured_seconds,
                2,
            )


if __name__ == "__main__":
    report_delay_brackets()
    report_max_certified_gain()
    benchmark_large_network_certification()
    compare_solvers()
