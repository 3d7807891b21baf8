"""Tuning of gains for the minimum error, subject to stability under every condition.

The error of a trial is the geometric mean of the RMS errors of its cases, and a case is one
condition with one reference. Differential evolution searches the logarithms of the gains.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rnn_track.config.overrides import apply_overrides, get_setting
from rnn_track.errors import ArgumentError
from rnn_track.experiment.builder import build_loop
from rnn_track.experiment.case_runner import Case, CaseResult, CaseRunner, parse_case_config
from rnn_track.experiment.conditions import parse_conditions
from rnn_track.experiment.evolution import DifferentialEvolution
from rnn_track.experiment.gain_ranges import (
    AUTO,
    GainSpace,
    Ranges,
    check_ranges,
    get_default_ranges,
    resolve_auto_ranges,
)
from rnn_track.experiment.tuning import DEFAULT_POPULATION, TuningTrial, check_search_options
from rnn_track.typing import Config
from rnn_track.validation import check_argument_types, check_float

DEFAULT_ROUNDS = 30
MIN_ERROR = 1e-12  # smaller errors are rounding, and would dominate a geometric mean
MAX_EXCESS_LOG_ERROR = 0.1  # summed over the cases run so far; a trial with more is pruned
HALVING_POINTS = (0.35, 0.65)  # fractions of the rounds; the worse half of the structures stops


@dataclass(frozen=True)
class ConditionEvaluation:
    """The runs of one config under several conditions.

    Attributes:
        results: `results[condition][i]` is the run under that condition with the i-th reference.
    """

    results: dict[str, list[CaseResult]]

    @property
    def errors(self) -> dict[str, float]:
        """The geometric mean over the references, by condition. It is inf after a failure."""
        return {name: _average_errors(results) for name, results in self.results.items()}

    @property
    def error(self) -> float:
        """The geometric mean over all cases. It is inf if any failed."""
        return _average_errors(list(itertools.chain(*self.results.values())))

    @property
    def failures(self) -> dict[str, str]:
        """The reason of each condition that failed."""
        return {
            name: result.failure
            for name, results in self.results.items()
            for result in results
            if result.failure
        }


@dataclass(frozen=True)
class RobustTuningResult(ConditionEvaluation):
    """The best gains of `tune_under_conditions`, with their `ConditionEvaluation`.

    Attributes:
        gains: The values by dotted key, including those of the selected structure.
        config: The tuned config, without the overrides of any condition.
        effort: The maximum over the cases.
        feasible: Whether every case passed, within the limit on effort.
        at_edge: The gains that ended within 2 % of a bound of their range, on its log scale.
        trials: All trials. The error and effort of a failed or pruned one are inf.
    """

    gains: dict[str, Any]
    config: dict[str, Any]
    effort: float
    feasible: bool
    at_edge: list[str]
    trials: list[TuningTrial]

    @property
    def best(self) -> TuningTrial:
        """The best trial."""
        return TuningTrial(self.gains, self.error, self.effort)


@check_argument_types
def evaluate_conditions(
    config: Config,
    conditions: Any = "hardware",
    *,
    plant: nn.Module | None = None,
    references: Sequence[Config] | None = None,
    window: float = 0.25,
) -> ConditionEvaluation:
    """Run `config` with its configured gains under every condition.

    Args:
        config: A resolved config of `train`, without sweeps.
        conditions: The conditions, in any form that `parse_conditions` accepts.
        plant: Replaces the config's plant, as in `build_loop`.
        references: Configs with a `_target_`, each of which replaces the reference in turn.
        window: The final fraction of a run over which the RMS error is taken.

    Returns:
        The metrics of each run, and their geometric means.
    """
    cases = _list_cases(conditions, references)
    runner = CaseRunner(config, cases, plant, window)
    results = [runner.run_case(index, {}) for index in range(len(cases))]
    return ConditionEvaluation(_group_results(cases, results))


@check_argument_types
def tune_under_conditions(
    config: Config,
    gains: Mapping[str, Any] | str = AUTO,
    conditions: Any = "hardware",
    *,
    plant: nn.Module | None = None,
    references: Sequence[Config] | None = None,
    structures: Sequence[Mapping[str, Any]] = ({},),
    window: float = 0.25,
    effort: str = "peak_control",
    effort_limit: float | None = None,
    rounds: int = DEFAULT_ROUNDS,
    population: int = DEFAULT_POPULATION,
    on_round: Callable[[], object] = lambda: None,
) -> RobustTuningResult:
    """Minimize the geometric mean of the RMS errors, subject to passing every case.

    A case passes if `detect_divergence` accepts its run. If no trial passes them all, the
    result is the trial with the fewest failures, and is not `feasible`.

    Args:
        config: A resolved config of `train`, without sweeps. Its seed also seeds the search.
        gains: (low, high) by dotted key. "auto", for all or for one key, selects the defaults.
        conditions: The conditions, in any form that `parse_conditions` accepts.
        plant: Replaces the config's plant, as in `build_loop`.
        references: Configs with a `_target_`, each of which replaces the reference in turn.
        structures: Alternative overrides of settings that are not continuous. Each has a separate
            search, and successive halving stops the worse ones early. An override of a tuned
            gain sets the search's initial value.
        window: The final fraction of a run over which the RMS error is taken.
        effort: The metric that `effort_limit` bounds in every case.
        effort_limit: The upper bound on `effort`. None is no limit.
        rounds: The number of generations.
        population: The number of trials in each generation, for each structure.
        on_round: Called after each generation.

    Returns:
        The best gains, the tuned config, and its errors under each condition.
    """
    check_search_options(effort, rounds, population)
    limit = math.inf
    if effort_limit is not None:
        limit = check_float("effort_limit", effort_limit, exclusive_minimum=0)
    if not structures:
        raise ArgumentError("structures", "must have at least one entry; {} overrides nothing")
    cases = _list_cases(conditions, references)
    ranges = resolve_ranges(config, gains, plant)
    for key in ranges.keys() & {key for case in cases for key in case.overrides}:
        raise ArgumentError(key, "is set by conditions, so it cannot also be in gains")

    seed = parse_case_config(config).seed
    objectives = [
        _ConditionObjective(config, structure, ranges, cases, plant, window, effort, limit)
        for structure in structures
    ]
    searches = [
        DifferentialEvolution(objective, objective.initial_point, population, seed)
        for objective in objectives
    ]
    halving_rounds = {math.ceil(fraction * rounds) for fraction in HALVING_POINTS}
    for round_number in range(1, rounds + 1):
        for search in searches:
            search.run_generation()
        if round_number in halving_rounds:
            searches.sort(key=lambda search: search.best_rank)
            del searches[math.ceil(len(searches) / 2) :]
        on_round()

    best = min(objectives, key=lambda objective: objective.best_rank)
    tuned_gains = best.structure | best.space.decode_point(best.best_point)
    results = best.best_results
    return RobustTuningResult(
        results=_group_results(cases, results),
        gains=tuned_gains,
        config=apply_overrides(config, tuned_gains),
        effort=max(getattr(result, effort) for result in results),
        feasible=best.best_rank.is_feasible,
        at_edge=best.space.list_edge_keys(best.best_point),
        trials=[trial for objective in objectives for trial in objective.trials],
    )


def check_conditions(config: Config, conditions: Any) -> None:
    """Raise `InputError` unless the loop can be built under every condition. Nothing is run."""
    CaseRunner(config, _list_cases(conditions, None))


def resolve_ranges(
    config: Config, gains: Any, plant: nn.Module | None = None, name: str = "gains"
) -> Ranges:
    """Return the validated ranges by dotted key, with the defaults in place of "auto"."""
    settings = parse_case_config(config)
    defaults = get_default_ranges(settings, build_loop(settings, plant).order)
    return check_ranges(config, resolve_auto_ranges(gains, defaults), name)


class _TrialRank(NamedTuple):
    """Compared lexicographically, and lower is better."""

    failure_count: float
    excess_effort: float  # as a fraction of the limit
    error: float  # over the cases that passed

    @property
    def is_feasible(self) -> bool:
        return self.failure_count == 0 and self.excess_effort == 0


class _ConditionObjective:
    """Ranks the gains of one structure, and records every trial and the best one."""

    def __init__(
        self,
        config: Config,
        structure: Mapping[str, Any],
        ranges: Ranges,
        cases: list[Case],
        plant: nn.Module | None,
        window: float,
        effort: str,
        effort_limit: float,
    ) -> None:
        self.structure = dict(structure)
        self.space = GainSpace(ranges)
        self._effort = effort
        self._effort_limit = effort_limit
        config = apply_overrides(config, self.structure)
        initial_gains = {key: get_setting(config, key) for key in ranges}
        self.initial_point = self.space.encode_gains(initial_gains)
        # A gain of 0 has no buffer, so the compiled loop starts from gains inside the ranges.
        config = apply_overrides(config, self.space.decode_point(self.initial_point))
        self._runner = CaseRunner(config, cases, plant, window)
        self._runner.check_gains_are_tunable(ranges)
        self._failure_counts = [0] * len(cases)
        self._feasible_results: dict[bytes, list[CaseResult]] = {}  # by point
        self.trials: list[TuningTrial] = []
        self.best_rank = _TrialRank(math.inf, 0, 0)
        self.best_point = self.initial_point
        self.best_results: list[CaseResult] = []

    def __call__(self, point: np.ndarray, parent: np.ndarray | None) -> _TrialRank:
        gains = self.space.decode_point(point)
        parent_results = None if parent is None else self._feasible_results.get(parent.tobytes())
        results = self._run_cases(gains, parent_results)
        passed = [result for result in results if result.failure is None]
        effort = max(getattr(result, self._effort) for result in results)
        excess_effort = max(effort / self._effort_limit - 1, 0) if math.isfinite(effort) else 0
        rank = _TrialRank(len(results) - len(passed), excess_effort, _average_errors(passed))
        self.trials.append(TuningTrial(self.structure | gains, _average_errors(results), effort))
        if rank.is_feasible:
            self._feasible_results[point.tobytes()] = results
        if rank < self.best_rank:
            self.best_rank = rank
            self.best_point = point.copy()
            self.best_results = results
        return rank

    def _run_cases(
        self, gains: Mapping[str, float], parent_results: list[CaseResult] | None
    ) -> list[CaseResult]:
        """Run the cases that fail most often first. A pruned trial counts as failing them all.

        A trial is pruned once it has more failures than the best trial, or once its errors are
        clearly above `parent_results`, those of the feasible trial that it would replace.
        """
        counts = self._failure_counts
        pruned_results = [CaseResult(failure="not run")] * len(counts)
        results = pruned_results.copy()
        failure_count = 0
        excess_log_error = 0.0
        for index in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
            results[index] = self._runner.run_case(index, gains)
            if results[index].failure is not None:
                counts[index] += 1
                failure_count += 1
            elif parent_results is not None:
                excess_log_error += _compute_log_error(results[index])
                excess_log_error -= _compute_log_error(parent_results[index])
            has_more_failures = failure_count > self.best_rank.failure_count
            if has_more_failures or excess_log_error > MAX_EXCESS_LOG_ERROR:
                return pruned_results
        return results


def _list_cases(conditions: Any, references: Sequence[Config] | None) -> list[Case]:
    """Return a case for each combination of a condition and a reference."""
    variants: list[dict[str, Any]] = [{}]
    if references is not None:
        if not references or not all("_target_" in reference for reference in references):
            raise ArgumentError("references", "must list at least one config, each with a _target_")
        variants = [{"reference": reference} for reference in references]
    return [
        Case(name, variant | overrides)
        for name, overrides in parse_conditions(conditions).items()
        for variant in variants
    ]


def _group_results(cases: list[Case], results: list[CaseResult]) -> dict[str, list[CaseResult]]:
    results_by_condition: dict[str, list[CaseResult]] = {}
    for case, result in zip(cases, results, strict=True):
        results_by_condition.setdefault(case.condition, []).append(result)
    return results_by_condition


def _compute_log_error(result: CaseResult) -> float:
    return math.log(max(result.rms_error, MIN_ERROR))


def _average_errors(results: Sequence[CaseResult]) -> float:
    """Return the geometric mean of the RMS errors, or inf if `results` is empty."""
    logarithms = [_compute_log_error(result) for result in results]
    return math.exp(statistics.fmean(logarithms)) if logarithms else math.inf
