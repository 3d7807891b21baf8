"""The equations of `jax_scans` in JiTCDDE, which compiles them to C and uses adaptive steps."""

import tempfile
import warnings
from contextlib import chdir

import numpy as np
import symengine
from jitcdde import jitcdde, t, y

from benchmarks.peers.jax_scans import EDGE_WEIGHTS, PLANT_HISTORY, REFERENCE_HISTORY, TRUE_WEIGHTS

warnings.filterwarnings("ignore", module="jitc")


def compile_system(equations, max_delay, **options):
    system = jitcdde(equations, max_delay=max_delay, verbose=False, **options)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):  # setuptools reads the cwd
        system.compile_C(simplify=False, do_cse=False, chunk_size=0)
    return system


def reset_system(system, history, tolerance):
    system.purge_past()
    system.constant_past(history)
    system.set_integration_parameters(
        rtol=tolerance, atol=tolerance, first_step=1e-3, min_step=1e-15
    )


def make_mackey_glass_runner(tolerance):
    system = compile_system([0.2 * y(0, t - 17) / (1 + y(0, t - 17) ** 10) - 0.1 * y(0)], 17.0)

    def run_solver(times):
        reset_system(system, [1.2], tolerance)
        first = system.step_on_discontinuities(propagations=1)
        return np.array([first, *map(system.integrate, times[1:])])[:, 0]

    return run_solver


def make_chaotic_network_runner(tolerance):
    state = np.array([y(i) for i in range(60)])
    x = state[:12].reshape(4, 3)
    r = state[12:24].reshape(4, 3)
    w = state[24:].reshape(4, 3, 3)
    helpers = [(symengine.Symbol(f"s{i}"), symengine.tanh(y(i, t - 1))) for i in range(24)]
    plant_activations, reference_activations = np.array([symbol for symbol, _ in helpers]).reshape(
        2, 4, 3
    )
    coupling = np.zeros((4, 4))
    is_enabled = symengine.Symbol("on")
    for (i, j), strength in EDGE_WEIGHTS.items():
        coupling[[i, j, i, j], [j, i, i, j]] += [strength, strength, -strength, -strength]
    rate = np.array(
        [[10 * (b - a), 28 * a - b - a * c, a * b - 8 / 3 * c] for a, b, c in r[:1]]
        + [[35 * (b - a), -7 * a + 28 * b - a * c, a * b - 3 * c] for a, b, c in r[1:]]
    )
    gains = [symengine.Symbol(f"gain{node}") for node in range(4)]
    helpers += list(zip(gains, 1 + (w * w).sum((1, 2)), strict=True))
    u = rate + r - (w * reference_activations[:, None]).sum(2) - np.array(gains)[:, None] * (x - r)
    plant = -x + plant_activations @ np.array(TRUE_WEIGHTS).T + coupling @ x + u * is_enabled
    weight_rates = (x - r)[:, :, None] * plant_activations[:, None] * (100 * is_enabled)
    equations = [*plant.ravel(), *(rate + coupling @ r).ravel(), *weight_rates.ravel()]
    system = compile_system(
        equations, 1.0, helpers=helpers, control_pars=[is_enabled], delays=[1.0]
    )

    def run_solver(times):
        reset_system(
            system,
            np.concatenate([np.ravel(PLANT_HISTORY), np.ravel(REFERENCE_HISTORY), np.zeros(36)]),
            tolerance,
        )
        system.set_parameters(0.0)
        rows = [system.step_on_discontinuities(propagations=1)]
        rows.append(system.step_on_discontinuities(propagations=1))  # ends on the switch at t = 2
        system.set_parameters(1.0)
        system.adjust_diff(shift_ratio=1e-6)
        return np.array([*rows, *map(system.integrate, times[2:])])[:, :12].reshape(-1, 4, 3)

    return run_solver
