"""The model-free baselines PID, ADRC and L1, tuned for stability under a list of conditions."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from rnn_track.config import FROZEN_LAW
from rnn_track.config.commands import MAX_ROUNDS
from rnn_track.control import ADRC, L1, Linear
from rnn_track.experiment.case_runner import parse_case_config
from rnn_track.experiment.gain_ranges import list_structures
from rnn_track.experiment.robust_tuning import (
    DEFAULT_ROUNDS,
    RobustTuningResult,
    tune_under_conditions,
)
from rnn_track.experiment.tuning import DEFAULT_POPULATION
from rnn_track.typing import Config, get_signature
from rnn_track.validation import check_argument_types, check_choice, check_integer

BASELINES = {"pid": Linear, "adrc": ADRC, "l1": L1}
PID_ROUND_FACTOR = 2  # its four gains are strongly coupled, so its search converges more slowly
# Near 0, ki and kd have no effect, and a search that reaches such a plateau can stay on it.
_PID_INITIAL_GAINS = [
    {"controller.kp": 20.0, "controller.ki": 100.0, "controller.kd": 0.2},
    {"controller.kp": 35.0, "controller.ki": 300.0, "controller.kd": 0.3},
]

# A loop needs a network for its shapes. This one needs no survey, and keeps no history.
_MINIMAL_NETWORK = {
    "_target_": "rnn_track.networks.Model",
    "features": {"bias": {"_target_": "rnn_track.networks.Bias"}},
}


def make_baseline_config(name: str, config: Config) -> dict[str, Any]:
    """Return the same experiment under the baseline `name`, at that controller's default gains."""
    controller = BASELINES[check_choice("name", name, BASELINES)]
    parameters = get_signature(controller).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    return {
        **config,
        "controller": {"_target_": f"rnn_track.control.{controller.__name__}", **defaults},
        "law": dict(FROZEN_LAW),
        "network": copy.deepcopy(_MINIMAL_NETWORK),
        "pretrained": None,
        "trainer": {"mode": "online"},
    }


@check_argument_types
def tune_baseline(
    name: str,
    config: Config,
    conditions: Any = "hardware",
    *,
    plant: nn.Module | None = None,
    references: Sequence[Config] | None = None,
    window: float = 0.25,
    rounds: int = DEFAULT_ROUNDS,
    population: int = DEFAULT_POPULATION,
    on_round: Callable[[], object] = lambda: None,
) -> RobustTuningResult:
    """Tune a model-free baseline on the experiment that `config` describes.

    The search covers every gain, `surface` for a second-order plant, and the observer or filter
    order.

    >>> result = tune_baseline("adrc", config)
    >>> result.gains, result.errors["latency"], result.error, result.feasible

    Args:
        name: "pid", "adrc" or "l1".
        config: A resolved config of `train`. Its controller, law and network are replaced.
        conditions: The conditions, in any form that `parse_conditions` accepts.
        plant: Replaces the config's plant, as in `build_loop`.
        references: Configs with a `_target_`, each of which replaces the reference in turn.
        window: The final fraction of a run over which the RMS error is taken.
        rounds: The number of generations. "pid" runs twice as many.
        population: The number of trials in each generation, for each order or initial point.
        on_round: Called after each generation.

    Returns:
        The result of `tune_under_conditions`.
    """
    baseline = make_baseline_config(name, config)
    rounds = check_integer("rounds", rounds, maximum=MAX_ROUNDS)
    structures = list_structures(parse_case_config(baseline))
    if name == "pid":
        structures = _PID_INITIAL_GAINS
        rounds = min(PID_ROUND_FACTOR * rounds, MAX_ROUNDS)
    return tune_under_conditions(
        baseline,
        conditions=conditions,
        plant=plant,
        references=references,
        structures=structures,
        window=window,
        rounds=rounds,
        population=population,
        on_round=on_round,
    )
