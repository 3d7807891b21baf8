"""The work of `tune`: a search for the configured controller and one for PI, and their report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from rnn_track.config import TrainConfig, TuneConfig
from rnn_track.config.overrides import format_overrides
from rnn_track.config.sweeps import expand_first_point, find_sweeps
from rnn_track.errors import ArgumentError
from rnn_track.experiment import robust_tuning, tuning
from rnn_track.experiment.baselines import make_baseline_config
from rnn_track.experiment.case_runner import parse_case_config
from rnn_track.experiment.gain_ranges import (
    Ranges,
    check_ranges,
    get_controller_name,
    list_structures,
    resolve_auto_ranges,
)
from rnn_track.experiment.kinds import make_experiment_builder
from rnn_track.experiment.members import parse_first_point
from rnn_track.experiment.robust_tuning import (
    RobustTuningResult,
    resolve_ranges,
    tune_under_conditions,
)
from rnn_track.experiment.tuning import TuningResult, tune
from rnn_track.report.files import write_metrics, write_table
from rnn_track.report.plots.tuning import TrialSeries, draw_trials
from rnn_track.typing import Config

_TUNE_KEYS = set(TuneConfig.list_keys()) - set(TrainConfig.list_keys())
_DEFAULT_ENSEMBLE_SIZE = 2  # of conf/tune.yaml
_FIGURE_LABELS = {"tuned": "this controller", "pi": "PI"}
_SUMMARY_LABELS = {"tuned": "Tuned", "pi": "PI"}


class _SearchProblem(NamedTuple):
    config: Config
    ranges: Ranges


@dataclass
class TuningReport:
    """The results of the searches, under the names "tuned" and "pi"."""

    effort: str
    effort_limit: float | None
    results: dict[str, TuningResult | RobustTuningResult] = field(default_factory=dict)

    def save_results(self, directory: Path) -> None:
        """Write metrics.json and trials.csv."""
        tuned = self.results["tuned"]
        metrics = {
            "effort": self.effort,
            "effort_limit": self.effort_limit,
            "rms_error": tuned.test.error if isinstance(tuned, TuningResult) else tuned.error,
            **{name: _get_search_metrics(result) for name, result in self.results.items()},
        }
        rows = [
            {"search": name, "error": trial.error, "effort": trial.effort, **trial.gains}
            for name, result in self.results.items()
            for trial in result.trials
        ]
        write_metrics(directory, metrics)
        write_table(directory / "trials.csv", rows)

    def save_figure(self, directory: Path) -> None:
        """Write figures/tuning.png, unless every trial failed."""
        searches = [
            TrialSeries(
                _FIGURE_LABELS[name],
                np.array([trial.effort for trial in result.trials]),
                np.array([trial.error for trial in result.trials]),
                result.best.effort,
                result.best.error,
            )
            for name, result in self.results.items()
        ]
        if any(math.isfinite(series.best_error) for series in searches):
            draw_trials(searches, self.effort, self.effort_limit, directory / "figures/tuning.png")

    def format_summary(self) -> list[tuple[str, str]]:
        """Return the label and the text of each line that the command prints."""
        lines = []
        if self.effort_limit is not None:
            lines.append(("Limit", f"{self.effort} ≤ {self.effort_limit:.6g}"))
        for name, result in self.results.items():
            lines.append((_SUMMARY_LABELS[name], format_overrides(result.best.gains)))
            lines += [("", text) for text in _format_search_result(result)]
        return lines


def run_tuning(config: Config, directory: Path) -> TuningReport:
    """Tune the config's controller and PI, with the same effort limit, budget and runs.

    A trial runs the `conditions` if there are any, and otherwise the ensemble. A sampled loop
    with no sweep and the default ensemble.size is its own single condition.

    Args:
        config: A resolved config of `tune`. The settings of `train` may contain sweeps.
        directory: The output directory, which is updated after each search.

    Returns:
        The results of both searches.
    """
    source = {key: value for key, value in config.items() if key not in _TUNE_KEYS}
    settings = TuneConfig.from_mapping({**config, **expand_first_point(source)})
    if get_controller_name(settings) == "Identifier":
        raise ArgumentError(
            "controller", "must track a reference: an identifier has no effort to limit"
        )
    has_members = settings.ensemble.size > _DEFAULT_ENSEMBLE_SIZE or any(find_sweeps(source))
    if settings.conditions is not None or (settings.sampling.dt is not None and not has_members):
        report = _tune_gains_under_conditions(source, settings, directory)
    elif settings.search_orders:
        raise ArgumentError("search_orders", "needs conditions, such as conditions=hardware")
    else:
        report = _tune_gains_on_ensemble(source, settings, directory)
    if settings.figures:
        report.save_figure(directory)
    return report


def _tune_gains_under_conditions(
    source: Config, settings: TuneConfig, directory: Path
) -> TuningReport:
    if settings.ensemble.size > _DEFAULT_ENSEMBLE_SIZE:
        raise ArgumentError("ensemble.size", "has no effect under conditions: each is a single run")
    problems = {"tuned": _SearchProblem(source, resolve_ranges(source, settings.gains))}
    if settings.pi_gains is not None:
        pi_config = make_baseline_config("pid", source)
        pi_ranges = resolve_ranges(pi_config, settings.pi_gains, name="pi_gains")
        problems["pi"] = _SearchProblem(pi_config, pi_ranges)
    rounds = settings.rounds or robust_tuning.DEFAULT_ROUNDS
    report = TuningReport(settings.effort, settings.effort_limit)
    with tqdm(desc="Tuning", total=len(problems) * rounds) as progress_bar:
        for name, (config, ranges) in problems.items():
            structures = list_structures(parse_case_config(config))
            report.results[name] = tune_under_conditions(
                config,
                ranges,
                [{}] if settings.conditions is None else settings.conditions,
                structures=structures if settings.search_orders else [{}],
                effort=settings.effort,
                effort_limit=settings.effort_limit,
                rounds=rounds,
                population=settings.population or tuning.DEFAULT_POPULATION,
                on_round=progress_bar.update,
            )
            report.save_results(directory)
    return report


def _tune_gains_on_ensemble(source: Config, settings: TuneConfig, directory: Path) -> TuningReport:
    builder = make_experiment_builder(settings)

    def make_problem(config: Config, gains: Config | None, name: str) -> _SearchProblem:
        gains = resolve_auto_ranges(gains, builder.get_default_ranges(parse_first_point(config)))
        return _SearchProblem(config, check_ranges(config, gains, name))

    problems = {"tuned": make_problem(builder.fill_gains(source), settings.gains, "gains")}
    if settings.pi_gains is not None:
        pi_config = builder.make_pi_config(source)
        pi_gains = dict(settings.pi_gains)
        if pi_config.get("controller") is None:  # the PI gains of a trial are in trial.gains
            pi_gains.pop("controller", None)
        problems["pi"] = make_problem(pi_config, pi_gains, "pi_gains")
    rounds = settings.rounds or tuning.DEFAULT_ROUNDS
    report = TuningReport(settings.effort, settings.effort_limit)
    with tqdm(desc="Tuning", total=len(problems) * rounds) as progress_bar:
        for name, (config, ranges) in problems.items():
            result = tune(
                config,
                ranges,
                effort=settings.effort,
                effort_limit=report.effort_limit,
                rounds=rounds,
                population=settings.population or tuning.DEFAULT_POPULATION,
                on_round=progress_bar.update,
            )
            report.results[name] = result
            report.effort_limit = result.effort_limit  # PI gets the limit of the first search
            report.save_results(directory)
    return report


def _get_search_metrics(result: TuningResult | RobustTuningResult) -> dict[str, Any]:
    details: Mapping[str, Any]
    if isinstance(result, TuningResult):
        details = {"test_error": result.test.error, "test_effort": result.test.effort}
    else:
        details = {"errors": result.errors, "failures": result.failures}
    return {
        **result.best._asdict(),
        **details,
        "feasible": result.feasible,
        "at_edge": result.at_edge,
        "trials": len(result.trials),
    }


def _format_search_result(result: TuningResult | RobustTuningResult) -> list[str]:
    best = result.best
    lines = []
    failures = {}
    if isinstance(result, TuningResult):
        lines.append(
            f"error {result.test.error:.3g} and effort {result.test.effort:.4g} on held-out "
            f"members ({best.error:.3g} and {best.effort:.4g} in the search)"
        )
    else:
        failures = result.failures
        if not failures:
            lines.append(
                f"error {best.error:.3g} (geometric mean) and effort {best.effort:.4g} (maximum)"
            )
        for condition, error in result.errors.items():
            lines.append(f"  {condition}: {failures.get(condition, f'{error:.3g}')}")
    if failures:
        lines.append("No trial passed every condition. This one has the fewest failures")
    elif not result.feasible:
        lines.append("No trial is within effort_limit. This one has the smallest violation")
    if result.at_edge:
        lines.append(f"At a bound of its range: {', '.join(result.at_edge)}")
    return lines
