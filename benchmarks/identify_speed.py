"""The time and memory of identification.

    python -m benchmarks.identify_speed DIRECTORY [--peer PYTHON] [--samples 10000 100000 1000000]

It measures the whole command on Cascaded Tanks and on simulated logs of the given lengths, and the
time until one network reaches the training error of jax-sysid. See benchmarks.identify for
DIRECTORY and PYTHON.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.identify import DATASETS, load_dataset, run_peer
from benchmarks.timing import SpeedupTable

# isort: split
import numpy as np
from scipy.signal import lfilter

from rnn_track.sysid import Log, Model
from rnn_track.sysid.rnn.initialization import initialize_from_linear_fit
from rnn_track.sysid.rnn.linear import fit_linear_models
from rnn_track.sysid.rnn.windows import FitWindow


def measure_command(*overrides: str) -> str:
    """Run the command as a process with an empty compiler cache, and return its table cells."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = [
            "-m",
            "rnn_track.identify",
            f"hydra.run.dir={temporary_directory}/run",
            *overrides,
        ]
        discard_output = [
            (os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)
        ]
        environment = os.environ | {"RNN_TRACK_CACHE": f"{temporary_directory}/cache"}
        pid = os.posix_spawn(
            sys.executable, [sys.executable, *arguments], environment, file_actions=discard_output
        )
        usage = os.wait4(pid, 0)[2]
        rmse = json.loads(Path(temporary_directory, "run/metrics.json").read_text())["test_rmse"]
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1e3:,.0f} | {rmse:.4g} |"


def measure_time_to_rmse(train: Log, target_rmse: float, seed: int) -> float:
    """Return the seconds until a network of the peer's size fits, including the linear fit."""
    start_time = time.process_time()
    records = Model(train.dt, train.inputs, train.outputs).fit_scaling(train)
    windows = [FitWindow(record, 0, len(record)) for record in records]
    linear_fit = fit_linear_models(windows, [3], None, refine_step=False)[0]
    fit = initialize_from_linear_fit(linear_fit, 8, 8, np.random.default_rng(seed))
    for _ in range(40):
        if fit.optimize_weights(5).rmse <= target_rmse:
            return time.process_time() - start_time
    return np.inf


def write_log(path: Path, samples: int) -> None:
    """Write a log of a saturation, a dead time and a resonance in series, with noise of 0.02."""
    rng = np.random.default_rng(0)
    u = np.repeat(rng.uniform(-2, 2, samples // 8 + 1), 8)[:samples]
    y = lfilter([0, 0, 0, 0, 0.05, 0.05], [1, -1.7, 0.8], np.tanh(u))
    np.savetxt(path, np.column_stack([u, y + rng.normal(0, 0.02, samples)]), "%.5f", ",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--samples", nargs="*", type=int, default=[])
    options = parser.parse_args()

    if options.peer:
        table = SpeedupTable()
        for name in "cascaded_tanks", "hair_dryer", "ced":
            train, test, warmup = load_dataset(name, options.directory)
            runs = run_peer(options.peer, train, test, warmup, 3)
            rmse = np.median([run["scaled_training"] for run in runs])
            times = [measure_time_to_rmse(train, rmse, seed) for seed in (0, 0, 1, 2)]
            if name == "cascaded_tanks":  # the first fit of each process also compiles
                table.add_row(f"{name}, first fit", "jax-sysid", runs[0]["seconds"], times[0], 2)
            peer_seconds = float(np.median([run["seconds"] for run in runs]))
            table.add_row(name, "jax-sysid", peer_seconds, float(np.median(times[1:])), 2)

    print("\n| Log | Seconds | Peak MB | Test RMSE |\n|---|---|---|---|")
    root = options.directory / DATASETS["cascaded_tanks"].subdirectory
    print(
        "| cascaded_tanks |",
        measure_command("data=cascaded_tanks", f"data.root={root}"),
        flush=True,
    )
    for samples in options.samples:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_log(log := Path(temporary_directory, "log.csv"), samples)
            cells = measure_command(
                f"data.path={log}", "data.input=0", "data.output=1", "data.dt=1"
            )
        print(f"| {samples:,} samples |", cells, flush=True)


if __name__ == "__main__":
    main()
