"""The stages `tune` and `measure` for one plant, which a process pool runs."""

import argparse
import json
from pathlib import Path

from benchmarks.robustness.cases import REFERENCES, compose_config, make_reference
from benchmarks.robustness.measurement import count_outputs, measure_controller
from rnn_track.config.overrides import apply_overrides
from rnn_track.experiment.baselines import BASELINES, make_baseline_config, tune_baseline

GAINS_PATH = Path(__file__).with_name("tuned_gains.json")
CONTROLLERS = ("default", "pi", *BASELINES)
TUNING_SEED = 0
# A linear controller has nothing to learn, so a shorter run with a longer window is equivalent.
TUNING_OPTIONS = {"window": 0.75, "rounds": 20, "population": 10}
TUNING_DURATION = 30.0


def tune_baselines_for_plant(plant: str) -> dict[str, dict]:
    """Return the tuned gains of each baseline."""
    config = compose_config(plant, f"duration={TUNING_DURATION}")
    size = count_outputs(config)
    references = [make_reference(kind, config, size, TUNING_SEED) for kind in REFERENCES]
    gains = {}
    for name in BASELINES:
        result = tune_baseline(name, config, references=references, **TUNING_OPTIONS)
        print(f"{plant} {name}: error {result.error:.3g}, {result.gains}", flush=True)
        gains[name] = result.gains
    return gains


def measure_controllers_on_plant(plant: str, arguments: argparse.Namespace) -> None:
    """Write the results of each of `arguments.controllers` to the results directory."""
    config = compose_config(plant, arguments.overrides)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.controllers:
        if name == "default":
            controller_config = config
        elif name == "pi":
            controller_config = make_baseline_config("pid", config)
        else:
            gains = json.loads(GAINS_PATH.read_text())[plant][name]
            controller_config = apply_overrides(make_baseline_config(name, config), gains)
        results = measure_controller(controller_config, seeds)
        (arguments.results / f"{plant}.{name}.json").write_text(json.dumps(results))
    print(f"{plant}: measured", flush=True)
