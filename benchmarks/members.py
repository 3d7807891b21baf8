"""The speed of the train command's ensembles against its single run: python -m benchmarks.members.

It compares `solve_seconds` per member. That is wall time on all cores, so use an idle machine.
"""

import tempfile
from pathlib import Path

import hydra

from benchmarks.timing import SpeedupTable
from rnn_track.cli import CONF, plain
from rnn_track.config.sweeps import is_ensemble
from rnn_track.experiment.ensemble import run_ensemble
from rnn_track.experiment.single_run import prepare_run

MEMBER_COUNT = 128
TARGET_SPEEDUP = 3.5


def run_train_config(config, directory):
    """Run a config of `train` from Python, and return its metrics."""
    if is_ensemble(config):
        return run_ensemble(config, directory, progress=False)
    return prepare_run(config, directory).execute(progress=False)


def measure_min_seconds(overrides, repeat_count, metric="solve_seconds"):
    """Return the minimum of `metric` over `repeat_count` runs."""
    with hydra.initialize_config_dir(str(CONF)):
        config = plain(hydra.compose("train", [*overrides.split(), "figures=false"]))
    seconds = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as directory:
            seconds.append(run_train_config(config, Path(directory))[metric])
    return min(seconds)


def main():
    table = SpeedupTable()
    for solver in ("dopri5", "rk4"):
        single_seconds = measure_min_seconds(f"solver={solver}", 5)
        ensemble_seconds = measure_min_seconds(f"solver={solver} ensemble.size={MEMBER_COUNT}", 3)
        member_seconds = ensemble_seconds / MEMBER_COUNT
        label = f"{MEMBER_COUNT} members, {solver}"
        table.add_row(label, "a single run", single_seconds, member_seconds, TARGET_SPEEDUP)
    sweep = f"law.gain={{geomspace:[10,100,{MEMBER_COUNT}]}} duration=3"
    build_seconds = measure_min_seconds(sweep, 1, "build_seconds") / MEMBER_COUNT
    print(f"\nBuilding the loop of one sweep point takes {1e3 * build_seconds:.0f} ms.")


if __name__ == "__main__":
    main()
