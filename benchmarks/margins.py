"""The reported delay margin against the latency at which a simulation fails, as a Markdown table.

    python -m benchmarks.margins [--plants NAME ...] [--controllers NAME ...] [--duration SECONDS]

The controller runs at 100 Hz. The failure latency is found by bisection, with `detect_divergence`.
"""

import argparse
import time

import numpy as np

from benchmarks.tracking import build_experiment
from rnn_track.analysis import compute_delay_margin, detect_divergence
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import DivergenceError
from rnn_track.training.online import Simulation

DT = 0.01
MAX_LATENCY = 0.256
BISECTION_COUNT = 9
PLANTS = {
    "lorenz": "experiment=unknown_lorenz",
    "chua": "experiment=unknown_chua",
    "hopfield": "experiment=unknown_hopfield",
    "mackey_glass": "experiment=unknown_mackey_glass",
    "arm": "experiment=arm",
    "pendulum": "experiment=custom plant=pendulum",
    "chaotic_network": "experiment=chaotic_network",
}
CONTROLLERS = {
    "default": "",
    "pi": "controller=linear law=frozen",
    "gradient": "controller=direct law=gradient",
    "composite": "controller=direct law=composite",
    "adrc": "controller=adrc law=frozen",
    "l1": "controller=l1 law=frozen",
    "pid": "controller=pid law=gradient",
}


def has_diverged(sampled: SampledLoop, latency: float, duration: float) -> bool:
    sampled.reset(latency=latency)
    try:
        return detect_divergence(sampled.run(round(duration / DT) + 1)) is not None
    except DivergenceError:
        return True


def find_failure_latency(sampled: SampledLoop, duration: float) -> float:
    low = 0.0
    high = MAX_LATENCY
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        if has_diverged(sampled, middle, duration):
            high = middle
        else:
            low = middle
    return (low + high) / 2


def measure_margin(overrides: str, duration: float) -> str:
    """Return one loop's table cells. The run's time covers building, compiling and solving."""
    start_time = time.perf_counter()
    loop, _ = build_experiment(overrides)
    sampled = SampledLoop(loop, DT)
    simulation = Simulation(sampled, duration, DT)
    try:
        chunks = list(simulation)
    except DivergenceError:
        return "diverges without latency | | | |"
    signals = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    if detect_divergence(signals):
        return "diverges without latency | | | |"
    margin_start_time = time.perf_counter()
    margin = compute_delay_margin(loop, signals, simulation.state, DT).value or 0.0
    end_time = time.perf_counter()
    failure = find_failure_latency(sampled, duration)
    margin_seconds = end_time - margin_start_time
    return (
        f"{1000 * margin:.1f} | {1000 * failure:.1f} | {margin / failure:.2f} | "
        f"{margin_seconds:.3f} | {margin_seconds / (end_time - start_time):.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--controllers", nargs="+", choices=CONTROLLERS, default=list(CONTROLLERS))
    parser.add_argument("--duration", type=float, default=40.0)
    arguments = parser.parse_args()
    print("| Plant | Controller | Margin, ms | Fails at, ms | Ratio | Cost, s | Of the run |")
    print("|---|---|---|---|---|---|---|")
    for plant in arguments.plants:
        for controller in arguments.controllers:
            if (controller == "pid") != (plant == "chaotic_network"):
                continue
            cells = measure_margin(f"{PLANTS[plant]} {CONTROLLERS[controller]}", arguments.duration)
            print(f"| {plant} | {controller} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
