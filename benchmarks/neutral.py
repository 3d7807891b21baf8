"""Neutral equations against JiTCDDE, on one core: python -m benchmarks.neutral.

Both solvers are compiled in advance. The error is the maximum over ten delays, against a SciPy
solution by the method of steps. We use our loosest tolerance, in half decades, that is as accurate.
"""

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core

pin_to_one_core()

import jitcdde
import numpy as np
import symengine
import torch
from scipy.integrate import solve_ivp

from benchmarks.peers.jitcdde_systems import compile_system, reset_system
from rnn_track import Solver

LAG = 1.0
DELAY_COUNT = 100
NEUTRAL_GAIN = 0.4


def compute_rate(t, x, delayed, delayed_rate, weights, library):
    """A driven Hopfield network with a neutral term, for NumPy, torch or SymEngine."""
    return -x + weights @ library.tanh(delayed) + NEUTRAL_GAIN * delayed_rate + library.sin(3 * t)


class SymbolicFunctions:
    tanh = np.vectorize(symengine.tanh)
    sin = symengine.sin


def solve_reference(weights, history):
    """Solve all intervals as one system, in which each reads the previous one exactly."""
    states = [history]
    for count in range(1, 11):

        def compute_rates(s, y, count=count):
            delayed, rates = history, [0 * history]
            for index, x in enumerate(y.reshape(count, -1)):
                rates.append(compute_rate(s + index * LAG, x, delayed, rates[-1], weights, np))
                delayed = x
            return np.concatenate(rates[1:])

        options = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-13}
        result = solve_ivp(compute_rates, (0, LAG), np.concatenate(states), **options)
        states.append(result.y[-len(history) :, -1])
    return np.array(states[1:])


def make_jitcdde_runner(weights, history, times, tolerance):
    t = jitcdde.t
    indices = range(len(history))
    x, delayed = (np.array([jitcdde.y(i, time) for i in indices]) for time in (t, t - LAG))
    delayed_rate = np.array([jitcdde.dy(i, t - LAG) for i in indices])
    rates = compute_rate(t, x, delayed, delayed_rate, weights, SymbolicFunctions)
    system = compile_system(list(rates), LAG, delays=[LAG])

    def run_jitcdde():
        reset_system(system, history, tolerance)
        system.adjust_diff(shift_ratio=1e-9)
        return np.array([system.integrate(time) for time in times])

    return run_jitcdde


def compare_at_equal_error(table, size, peer_tolerance):
    generator = np.random.default_rng(size)
    weights = generator.normal(size=(size, size)) / np.sqrt(size)
    history = generator.normal(size=size)
    times = LAG * np.arange(1, DELAY_COUNT + 1)
    reference = solve_reference(weights, history)
    run_peer = make_jitcdde_runner(weights, history, times, peer_tolerance)
    peer_error = np.abs(run_peer()[: len(reference)] - reference).max()
    matrix = torch.tensor(weights)

    def field(t, x, past):
        return compute_rate(t, x, past(LAG), past.derivative(LAG), matrix, torch)

    for tolerance in 10 ** -np.arange(3, 14, 0.5):
        solver = Solver(field, rtol=tolerance, atol=tolerance, engine="native")

        def run_solver(solver=solver):
            return solver(history, np.append(0, times))[1:].numpy()

        if np.abs(run_solver()[: len(reference)] - reference).max() <= peer_error:
            case = f"{size} neurons, error {peer_error:.0e}"
            peer_seconds = measure_best_time(run_peer, 3)
            table.add_row(case, "JiTCDDE", peer_seconds, measure_best_time(run_solver), 20)
            return
    raise AssertionError("no tolerance reaches the error of JiTCDDE")


def main():
    table = SpeedupTable()
    for size in (2, 20):
        for peer_tolerance in (1e-6, 1e-9):
            compare_at_equal_error(table, size, peer_tolerance)


if __name__ == "__main__":
    main()
