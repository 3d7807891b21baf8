"""Test RMSE on public data sets with default settings, compared with jax-sysid.

    python -m benchmarks.identify DIRECTORY [--sets cascaded_tanks ...] [--seeds 5] [--peer PYTHON]

DIRECTORY has one subdirectory for each data set. PYTHON is an interpreter with jax-sysid, which
pins an old JAX and needs a separate environment. The default run takes about two minutes, and
`--sets all --seeds 5` about twenty.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import pin_to_one_core

pin_to_one_core()

import hydra
import numpy as np
from omegaconf import OmegaConf

from rnn_track import sysid
from rnn_track.cli import CONF
from rnn_track.sysid.io.datasets import read_split


class Dataset(NamedTuple):
    """A public data set.

    Attributes:
        subdirectory: The location of its files under DIRECTORY.
        unit: The unit in which the RMSE is reported.
        unit_scale: The size of `unit` in the log's unit.
        target_rmse: For each test record or output, the best black-box result of arXiv 2405.10779,
            or else the best of jax-sysid and SysIdentPy, selected on the test data.
    """

    subdirectory: str
    unit: str
    unit_scale: float
    target_rmse: list[float]


DATASETS = {
    "cascaded_tanks": Dataset("cascaded_tanks", "V", 1, [0.306]),
    "hair_dryer": Dataset("daisy_hair_dryer", "V", 1, [0.116]),
    "tclab": Dataset("tclab", "°C", 1, [0.85, 1.14]),
    "ced": Dataset("ced", "ticks/s", 1, [0.096, 0.074]),
    "piezo": Dataset("piezo_aye", "µm", 1, [0.883]),
    "emps": Dataset("emps", "mm", 1e-3, [2.64]),
    "silverbox": Dataset("silverbox", "mV", 1e-3, [0.301, 0.26, 0.259]),
    "wiener_hammerstein": Dataset("wiener_hammerstein", "mV", 1e-3, [0.241]),
}


def load_dataset(name: str, directory: Path) -> tuple[sysid.Log, sysid.Log, int]:
    with hydra.initialize_config_dir(str(CONF)):
        config = hydra.compose("identify", [f"data={name}"])
    config.data.root = str(directory / DATASETS[name].subdirectory)
    data: Any = OmegaConf.to_container(config.data)
    train, test = read_split(data)
    assert test is not None
    return train, test, data["warmup"]


def run_rnn_track(
    train: sysid.Log, test: sysid.Log, warmup: int, seed: int, model_name: str
) -> dict[str, Any]:
    start_time = time.process_time()
    model = getattr(sysid, f"fit_{model_name}")(train, warmup=warmup, seed=seed)
    seconds = time.process_time() - start_time
    runs = sysid.predict(model, test, warmup)
    errors = np.concatenate([np.sqrt(np.nanmean(run.residual**2, axis=0)) for run in runs])
    properties = {"dead_time": model.dead_time.tolist(), "parameters": model.parameter_count}
    return {"test": errors.tolist(), "seconds": seconds} | properties | model.summary


def run_peer(
    python: str, train: sysid.Log, test: sysid.Log, warmup: int, seed_count: int
) -> list[dict]:
    """Return the results of jax-sysid for each seed."""
    job: dict[str, Any] = {"warmup": warmup, "seeds": seed_count}
    for name, log in ("train", train), ("test", test):
        job[name] = [[record.u.tolist(), record.y.tolist()] for record in log.records]
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = Path(temporary_directory, "job.json")
        file.write_text(json.dumps(job))
        script = Path(__file__).with_name("identify_peer.py")
        subprocess.run([python, "-P", script, file], check=True, stdout=subprocess.DEVNULL)
        return json.loads(file.read_text())


def format_cells(runs: list[dict], unit_scale: float) -> list[str]:
    errors = np.nan_to_num([run["test"] for run in runs], nan=np.inf, posinf=np.inf) / unit_scale
    median, worst = (" / ".join(f"{v:.3g}" for v in f(errors, axis=0)) for f in (np.median, np.max))
    return [median, worst, f"{np.median([run['seconds'] for run in runs]):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(DATASETS)[:4], choices=[*DATASETS, "all"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--model", default="rnn", choices=["rnn", "linear", "narx", "rbf"])
    parser.add_argument("--peer")
    parser.add_argument("--verbose", action="store_true", help="print every run")
    options = parser.parse_args()
    print("| Data | Target | Median | Worst | Seconds | Peer's median | Worst | Seconds |")
    print("|---" * 8 + "|")
    for name in DATASETS if "all" in options.sets else options.sets:
        dataset = DATASETS[name]
        data = load_dataset(name, options.directory)
        runs = [run_rnn_track(*data, seed, options.model) for seed in range(options.seeds)]
        peer_runs = run_peer(options.peer, *data, options.seeds) if options.peer else []
        if options.verbose:
            print(*runs, *peer_runs, sep="\n")
        row = [f"{name}, {dataset.unit}", " / ".join(map(str, dataset.target_rmse))]
        row += format_cells(runs, dataset.unit_scale)
        row += format_cells(peer_runs, dataset.unit_scale) if peer_runs else [""] * 3
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
