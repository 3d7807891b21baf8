"""python -m benchmarks.robustness {tune,measure,report} [--plants NAME ...] [--seeds N]

tune      searches the gains of PID, ADRC and L1 for each plant, and stores them in tuned_gains.json
measure   runs every controller on every case, and stores the errors in the results directory
report    prints the tables of docs/robustness.md, and draws its figure
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.robustness.cases import OVERRIDES
from benchmarks.robustness.report import draw_figure, print_report
from benchmarks.robustness.stages import (
    CONTROLLERS,
    GAINS_PATH,
    measure_controllers_on_plant,
    tune_baselines_for_plant,
)

FIRST_SEED = 1000  # lower seeds were used to choose the defaults and to tune the baselines


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("stage", choices=("tune", "measure", "report"))
    parser.add_argument("--plants", nargs="+", choices=OVERRIDES, default=list(OVERRIDES))
    parser.add_argument("--controllers", nargs="+", choices=CONTROLLERS, default=CONTROLLERS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--overrides", default="", help="further overrides of train")
    parser.add_argument("--results", type=Path, default=Path("runs/robustness"))
    parser.add_argument("--figure", type=Path, help="the image file that report writes")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    arguments = parser.parse_args()
    if arguments.stage == "report":
        print_report(arguments.results, arguments.plants, arguments.controllers)
        if arguments.figure:
            draw_figure(arguments.results, arguments.plants, arguments.figure)
        return
    with ProcessPoolExecutor(arguments.jobs) as pool:
        if arguments.stage == "measure":
            arguments.results.mkdir(parents=True, exist_ok=True)
            list(
                pool.map(
                    partial(measure_controllers_on_plant, arguments=arguments), arguments.plants
                )
            )
            return
        for plant, gains in zip(
            arguments.plants, pool.map(tune_baselines_for_plant, arguments.plants), strict=True
        ):
            stored = json.loads(GAINS_PATH.read_text()) if GAINS_PATH.exists() else {}
            GAINS_PATH.write_text(json.dumps(stored | {plant: gains}, indent=1) + "\n")


if __name__ == "__main__":
    main()
