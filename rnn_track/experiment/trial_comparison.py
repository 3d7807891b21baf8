"""The work of `compare` on a dead-time experiment: predictive control against a tuned PID."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rnn_track.config import CompareConfig, TrainConfig
from rnn_track.config.overrides import apply_overrides, format_overrides
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.experiment.conditions import annotate_condition_error, parse_conditions
from rnn_track.experiment.dead_time import DeadTimeExperiment, prepare_dead_time_run
from rnn_track.report.comparison import Comparison
from rnn_track.report.curves import compute_curves
from rnn_track.report.directory import MODEL_NAME
from rnn_track.report.metrics import find_last_quarter_rows
from rnn_track.report.reductions import StoredSignals, compute_rms
from rnn_track.report.trajectory import open_trajectory
from rnn_track.training.online import Simulation
from rnn_track.typing import Config

TRIAL_METHOD_LABELS = {"pid": "PID, tuned", "predictive": "predictive"}


def run_trial_comparison(config: CompareConfig, base_source: Config, directory: Path) -> Comparison:
    """Run each of `config.methods` with each seed, and the first seed's under each condition.

    Args:
        config: The config of `compare`.
        base_source: Its settings of `train`.
        directory: The output directory. Each run is in its <method>/seed_<n>.
    """
    if not config.methods or not set(config.methods) <= TRIAL_METHOD_LABELS.keys():
        raise ArgumentError(
            "methods",
            "must be among pid and predictive in a dead-time experiment: add "
            "'methods=[pid,predictive]', and conditions=null or the trial's own conditions",
        )
    source = {**base_source, "trainer": {"mode": "online"}}
    experiment = DeadTimeExperiment(source)
    conditions = {} if config.conditions is None else parse_conditions(config.conditions)
    for name, overrides in conditions.items():
        with annotate_condition_error(name):
            DeadTimeExperiment(apply_overrides(source, overrides))

    labels = {name: label for name, label in TRIAL_METHOD_LABELS.items() if name in config.methods}
    comparison = Comparison(labels, None, "")
    seeds = range(config.seed, config.seed + config.seeds)
    for seed, method in tqdm([(seed, method) for seed in seeds for method in labels], unit="run"):
        run_source = apply_overrides(source, {"trial.control": method, "seed": seed})
        run = prepare_dead_time_run(run_source, directory / method / f"seed_{seed}")
        try:
            metrics = run.execute(progress=False)
        except DivergenceError:
            comparison.add_run(method, seed, {"status": "diverged"}, None)
        else:
            signals = open_trajectory(run.directory)
            metrics = metrics | _compute_steady_metrics(signals)
            if method == "predictive" and experiment.settings.model is None:
                step_test_seconds = experiment.settings.step_test.samples * experiment.dt
                metrics["offline"] = {"data_seconds": step_test_seconds}
            comparison.add_run(method, seed, metrics, signals)
        if seed != config.seed:
            continue
        if method == "pid":
            comparison.tuned_gains[method] = gains = run.notes["gains"]
            comparison.note = f"- {labels[method]}: {format_overrides(gains)}"
            design: dict[str, Any] = {"trial.gains": gains}
        else:
            design = {"trial.model": experiment.settings.model or str(run.directory / MODEL_NAME)}
        if conditions:
            comparison.condition_errors[method] = {
                name: _compute_error(apply_overrides(run_source, design | overrides))
                for name, overrides in conditions.items()
            }
    comparison.save_files(directory)
    return comparison


def _compute_steady_metrics(curves: StoredSignals) -> dict[str, float]:
    rows = find_last_quarter_rows(curves["t"])
    return {
        "rms_error": compute_rms(curves["error"], rows),
        "control_effort": compute_rms(curves["effort"], rows),
    }


def _compute_error(source: Config) -> float:
    """Return the RMS error over the last quarter, or ∞ if the run diverges."""
    config = TrainConfig.from_mapping(source)
    experiment = DeadTimeExperiment(config)
    field = experiment.build_field(experiment.design_controller())
    simulation = Simulation(field, config.duration, field.dt, **config.sampled_solver_options)
    try:
        chunks = [{"t": chunk["t"], **compute_curves(chunk)} for chunk in simulation]
    except DivergenceError:
        return math.inf
    curves = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    return _compute_steady_metrics(curves)["rms_error"]
