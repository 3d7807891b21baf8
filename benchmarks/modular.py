"""The modular search with default settings, on plants whose blocks are known and on a real piezo.

    python -m benchmarks.modular [--cases motor hysteresis random piezo] [--seeds N] [--piezo DIR]

The default run, ten motors and three hysteresis systems, takes about a minute on two cores.
The search was developed on plants numbered 100 and up; these count from 0.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from benchmarks import block_plants as plants
from rnn_track.sysid import Log, Model, fit_modular, fit_narx, fit_rbf, predict
from rnn_track.sysid.io.datasets import read_split
from rnn_track.sysid.modular.diagram import format_structure, iterate_nodes

HYSTERESIS_BLOCKS = ["backlash", "stop", "first_order", "second_order"]


def time_fit(fit: Callable[..., Any], log: Log, **settings: Any) -> tuple[Any, str]:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    model = fit(log, **settings)
    times = f"{time.perf_counter() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} s CPU"
    return model, f"{model.summary['searches'][0]['generations']} generations, {times}"


def compute_rmse(model: Model, test: Log) -> float:
    return float(np.sqrt(np.nanmean(predict(model, test)[0].residual ** 2)))


def print_row(model: Any, *cells: Any) -> None:
    row = *cells, f"{model.parameter_count} parameters", format_structure(model.get_diagram())
    print(*row, sep="; ", flush=True)


def run_motor_case(seed: int) -> bool:
    """Check for one time constant within 2 %, and a steady state within 2 % of full scale."""
    plant = plants.make_dc_motor(seed)
    model, timing = time_fit(fit_modular, plant.train, seed=seed)
    time_constants = [
        node.parameters["time"]
        for node in iterate_nodes(model.get_diagram())
        if node.kind == "first_order"
    ]
    levels = np.linspace(-12, 12, 49)
    steady = model.simulate(np.repeat(levels, 100), [np.nan])[99::100, 0]
    curve_error = np.abs(steady - plants.compute_motor_steady_state(levels)).max() / (0.89 * 6.5)
    ratio = compute_rmse(model, plant.test) / plant.noise_rms
    print_row(
        model,
        seed,
        f"{ratio:.3f} × noise",
        f"T {np.round(time_constants, 4)}",
        f"curve {curve_error:.1%}",
        timing,
    )
    is_recovered = (
        len(time_constants) == 1
        and abs(time_constants[0] / 0.15 - 1) <= 0.02
        and curve_error <= 0.02
    )
    return is_recovered and model.parameter_count <= 6 and ratio <= 1.2


def run_hysteresis_case(seed: int) -> bool:
    plant = plants.make_hysteresis_plant(seed)
    model, timing = time_fit(fit_modular, plant.train, seed=seed)
    parameter_count = model.parameter_count
    samples = plant.test.samples - 20
    fpe = (
        compute_rmse(model, plant.test) ** 2
        * (samples + parameter_count)
        / (samples - parameter_count)
    )
    print_row(model, seed, f"FPE {fpe:.2e}", timing)
    return fpe < 3.5e-3 and parameter_count <= 22


def run_random_case(seed: int) -> bool:
    plant = plants.make_random_plant(seed)
    model, timing = time_fit(fit_modular, plant.train, seed=seed)
    models = {"modular": model, "narx": fit_narx(plant.train), "rbf": fit_rbf(plant.train)}
    ratios = {
        name: compute_rmse(fitted, plant.test) / plant.noise_rms for name, fitted in models.items()
    }
    cells = (f"{name} {ratios[name]:.2f} ({m.parameter_count})" for name, m in models.items())
    print_row(model, seed, plant.name, *cells, timing)
    return ratios["modular"] <= 1.2


def run_piezo_case(seed: int, data_directory: Path, blocks: list[str] | None) -> bool:
    files = {"root": data_directory, "path": "Model_Vi_Do.dat", "test_path": "Test_Vi_Do_Di.dat"}
    train, test = read_split(files | {"input": 0, "output": 4, "dt": 0.005})
    assert test is not None
    model, timing = time_fit(fit_modular, train, seed=seed, blocks=blocks)
    error = compute_rmse(model, test)
    print_row(
        model, seed, f"training {compute_rmse(model, train):.3f} µm", f"test {error:.3f} µm", timing
    )
    print("   ", "; ".join(model.equations()))
    return error <= 0.883 / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["motor", "hysteresis", "random", "piezo"]
    parser.add_argument("--cases", nargs="+", default=names[:2], choices=names)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--piezo", type=Path, help="the directory of the piezo's two files")
    options = parser.parse_args()
    if "piezo" in options.cases and not options.piezo:
        parser.error("the piezo needs --piezo DIR")
    cases: dict[str, tuple[Callable[[int], bool], int]] = {
        "motor": (run_motor_case, 10),
        "hysteresis": (run_hysteresis_case, 3),
        "random": (run_random_case, 20),
        "piezo": (lambda seed: run_piezo_case(seed, options.piezo, None), 3),
        "piezo with prior knowledge": (
            lambda seed: run_piezo_case(seed, options.piezo, HYSTERESIS_BLOCKS),
            3,
        ),
    }
    for name in (
        name for requested in options.cases for name in cases if name.startswith(requested)
    ):
        case, seed_count = cases[name]
        results = [case(seed) for seed in range(options.seeds or seed_count)]
        print(f"{name}: the target is met in {sum(results)} of {len(results)}\n", flush=True)


if __name__ == "__main__":
    main()
