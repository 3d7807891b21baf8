"""Time and peak memory of the default run as a whole process, including its figures.

python -m benchmarks.process
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import print_table_header, print_table_row

# The targets of a run with a warm cache
TARGET_SECONDS = 8.0
TARGET_MEGABYTES = 600.0


class ProcessCost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_process(*arguments: str, **environment: str) -> ProcessCost:
    """Run Python with `arguments`, and return the cost from its start to its exit."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=output, stderr=output, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ProcessCost(wall_seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measure_train_command(*overrides: str, **environment: str) -> tuple[ProcessCost, dict]:
    """Return the cost and the metrics of `python -m rnn_track.train`."""
    with tempfile.TemporaryDirectory() as run_directory:
        command = "-m", "rnn_track.train", f"hydra.run.dir='{run_directory}'", *overrides
        cost = measure_process(*command, **environment)
        return cost, json.loads(Path(run_directory, "metrics.json").read_text())


def main() -> None:
    with tempfile.TemporaryDirectory() as cache_directory:

        def measure_fastest_run(*overrides: str, repeats: int = 1) -> ProcessCost:
            runs = [
                measure_train_command(*overrides, RNN_TRACK_CACHE=cache_directory)
                for _ in range(repeats)
            ]
            return min(cost for cost, _ in runs)

        import_cost = min(measure_process("-c", "import torch") for _ in range(3))
        costs = {
            "`import torch` alone": import_cost,
            "default run, cold cache": measure_fastest_run(),
        }
        costs["default run, warm cache"] = warm_cache_cost = measure_fastest_run(repeats=3)
        costs["`figures=false`"] = measure_fastest_run("figures=false", repeats=2)
        costs["`duration=400`"] = long_run_cost = measure_fastest_run("duration=400")
        costs["`duration=4000`"] = measure_fastest_run("duration=4000")

    print_table_header("Process", "Wall, s", "CPU, s", "Peak, MB", "Wall / `import torch`")
    for name, cost in costs.items():
        print_table_row(
            name,
            f"{cost.wall_seconds:.1f}",
            f"{cost.cpu_seconds:.1f}",
            f"{cost.peak_megabytes:.0f}",
            f"{cost.wall_seconds / import_cost.wall_seconds:.1f}",
        )
    meets_targets = (
        warm_cache_cost.wall_seconds < TARGET_SECONDS
        and warm_cache_cost.peak_megabytes < TARGET_MEGABYTES
    )
    status = "met" if meets_targets else "missed"
    print(f"\nWarm, under {TARGET_SECONDS:g} s and {TARGET_MEGABYTES:g} MB: {status}.")
    memory_ratio = long_run_cost.peak_megabytes / warm_cache_cost.peak_megabytes
    print(f"Ten times the duration takes {memory_ratio:.2f}x the memory.")


if __name__ == "__main__":
    main()
