"""The wall time of each command and its Python API: python -m benchmarks.interfaces [JOB ...].

Each job runs at its base size and at ten times that. It runs as a process with a cold and a warm
compile cache, and from Python: a first call with a cold cache, imports included, and then a second.
Use an idle machine. No default was tuned to these inputs.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.process import measure_process


class BenchmarkJob(NamedTuple):
    """A command at a variable size. `make_overrides` maps a size in `unit` to its command line."""

    command: str
    unit: str
    base_size: int
    make_overrides: Callable[[int], str]


def write_motor_log(sample_count):
    """Log a saturating second-order drive with dead time and noise, and return its overrides."""
    from scipy.signal import lfilter

    generator = np.random.default_rng(7)
    u = np.repeat(generator.uniform(-2, 2, sample_count // 20), 20)
    y = lfilter([0, 0, 0, 0.03, 0.02], [1, -1.6, 0.65], u.clip(-1.2, 1.5))
    y += generator.normal(0, 0.01, sample_count)
    rows = np.column_stack([0.01 * np.arange(sample_count), u, y])
    np.savetxt("log.csv", rows, "%.5f", ",", header="t,u,y", comments="")
    return "data.path=log.csv data.time=t data.input=u data.output=y"


def make_ring_overrides(neuron_count):
    weights = -1.5 * np.eye(neuron_count) + 0.3 * np.roll(np.eye(neuron_count), 1, 0)
    return f"system=hopfield system.delayed_weight={weights.tolist()}".replace(", ", ",")


def make_export_overrides(unit_count):
    size = f"network.features.universal.present_units={unit_count}"
    return f"experiment=unknown_chua {BUMPS} law=gradient {size}"


BUMPS = "network=gaussian_bumps controller=direct"
OFFLINE = f"experiment=arm {BUMPS} law=composite_high_gain trainer=offline"
MODULAR = "model=modular model.checkpoint=null"  # its default needs a running command

JOBS = {
    "online": BenchmarkJob("train", "seconds", 100, "experiment=repressilator duration={}".format),
    "network": BenchmarkJob("train", "nodes", 100, "experiment=scale_free nodes={}".format),
    "ensemble": BenchmarkJob("train", "gains", 100, "law.gain={{geomspace:[3,300,{}]}}".format),
    "sampled": BenchmarkJob("train", "seconds", 40, "sampling.dt=0.0005 duration={}".format),
    "offline": BenchmarkJob("train", "seconds logged", 20, f"{OFFLINE} survey={{}}".format),
    "tune": BenchmarkJob(
        "tune", "copies", 1, "experiment=chaotic_network_pid ensemble.size={}".format
    ),
    "compare": BenchmarkJob(
        "compare", "seconds", 10, "experiment=unknown_chua seeds=1 duration={}".format
    ),
    "identify": BenchmarkJob("identify", "samples", 1000, write_motor_log),
    "modular": BenchmarkJob(
        "identify", "samples", 1000, lambda n: f"{MODULAR} {write_motor_log(n)}"
    ),
    "certify": BenchmarkJob("certify", "neurons", 1, make_ring_overrides),
    "export": BenchmarkJob("export", "units", 30, make_export_overrides),
}


def call_python_api(command, config, directory):
    """Call the Python counterpart of `command`. Each branch imports only what it needs."""
    if command == "train":
        from benchmarks.members import run_train_config

        return run_train_config(config, directory)
    if command == "tune":
        from rnn_track.experiment.tuning_run import run_tuning

        return run_tuning(config, directory)
    if command == "compare":
        from rnn_track.config import CompareConfig
        from rnn_track.experiment.comparison import run_comparison

        return run_comparison(CompareConfig.from_mapping(config), directory)
    if command == "identify":
        from rnn_track import sysid

        train, test = sysid.read_log("log.csv", "u", "y", time="t").split(0.3)
        fit = sysid.fit_modular if "modular" in config["model"]["_target_"] else sysid.fit_rnn
        return sysid.validate(fit(train), train, test)
    if command == "certify":
        from rnn_track import stability

        weights = config["system"]["delayed_weight"]
        return stability.certify_delay(stability.hopfield(decay=1.0, delayed_weight=weights))
    from rnn_track.config import ExportConfig
    from rnn_track.control.sampled import write_c
    from rnn_track.experiment.deployment import build_deployed_tracker

    return write_c(build_deployed_tracker(ExportConfig.from_mapping(config)), directory)


def time_python_calls(command, *overrides):
    """Write the wall times of two calls to seconds.json. The first includes the imports."""
    start_time = time.perf_counter()
    seconds = []
    import hydra

    from rnn_track.cli import CONF, plain

    with hydra.initialize_config_dir(str(CONF)):
        config = plain(hydra.compose(command, list(overrides)))
    for _ in range(2):
        call_python_api(command, config, Path(tempfile.mkdtemp(dir=".")))
        seconds.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
    Path("seconds.json").write_text(json.dumps(seconds))


def measure_job(command, overrides):
    """Return the four wall times and the peak memory, as cells of a Markdown row."""
    script = "import sys, benchmarks.interfaces as b; b.time_python_calls(*sys.argv[1:])"
    cold, warm = (
        measure_process("-m", f"rnn_track.{command}", *overrides, RNN_TRACK_CACHE="cache")
        for _ in range(2)
    )
    root = str(Path(__file__).parents[1])
    measure_process("-c", script, command, *overrides, RNN_TRACK_CACHE="empty", PYTHONPATH=root)
    seconds = cold.wall_seconds, warm.wall_seconds, *json.loads(Path("seconds.json").read_text())
    return " | ".join([*(f"{value:.1f}" for value in seconds), f"{warm.peak_megabytes:.0f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    print("| Job | Size | CLI, cold | CLI, warm | Python, first | Python, second | Warm CLI, MB |")
    print("|---" * 7 + "|")
    for name in parser.parse_args().jobs:
        job = JOBS[name]
        for size in (job.base_size, 10 * job.base_size):
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                cells = measure_job(job.command, job.make_overrides(size).split())
            print(f"| {name} | {size:,} {job.unit} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
