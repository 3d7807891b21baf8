"""Tuning of gains for the minimum error of an ensemble, subject to a limit on control effort.

Differential evolution searches the logarithms of the gains, and each generation is one ensemble.
Gains within the limit always rank above those beyond it, so there is no penalty weight to choose.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnn_track.config.commands import EFFORT_METRICS, MAX_POPULATION, MAX_ROUNDS, MIN_POPULATION
from rnn_track.config.overrides import apply_overrides, get_setting
from rnn_track.config.sweeps import SweepDesign, SweepPoint
from rnn_track.errors import ArgumentError
from rnn_track.experiment.gain_ranges import GainSpace, Ranges, check_ranges
from rnn_track.experiment.kinds import make_experiment_builder
from rnn_track.experiment.members import Members, parse_first_point
from rnn_track.optimization import run_differential_evolution, sample_latin_hypercube
from rnn_track.typing import Array, Config
from rnn_track.validation import check_argument_types, check_choice, check_float, check_integer

PI_GAINS = {"controller.kp": (0.1, 1e3), "controller.ki": (0.1, 1e5)}
DEFAULT_ROUNDS = 10
DEFAULT_POPULATION = 12

# Both exceed the logarithm of any float.
_INFEASIBLE_COST = 1e4
_DIVERGED_COST = 1e5


class TuningTrial(NamedTuple):
    """One evaluation of the objective.

    Attributes:
        gains: The values by dotted key.
        error: The RMS error, aggregated over the trial's runs. It is inf if any diverged.
        effort: The maximum effort of those runs. It is inf if any diverged.
    """

    gains: dict[str, float]
    error: float
    effort: float


@dataclass(frozen=True)
class TuningResult:
    """The result of `tune`.

    Attributes:
        best: The best trial of the search.
        test: Its gains, evaluated on held-out histories and draws.
        effort_limit: The limit that applied.
        at_edge: The gains that ended within 2 % of a bound of their range, on its log scale.
        trials: All trials, in the order of evaluation.
    """

    best: TuningTrial
    test: TuningTrial
    effort_limit: float
    at_edge: list[str]
    trials: list[TuningTrial]

    @property
    def feasible(self) -> bool:
        """Whether the best trial is within `effort_limit` and did not diverge."""
        return self.best.effort <= self.effort_limit and math.isfinite(self.best.error)


@check_argument_types
def tune(
    config: Config,
    gains: Mapping[str, Any],
    effort_limit: float | None = None,
    effort: str = "peak_control",
    rounds: int = DEFAULT_ROUNDS,
    population: int = DEFAULT_POPULATION,
    on_round: Callable[[], object] = lambda: None,
) -> TuningResult:
    """Minimize the RMS of the members' `rms_error`, subject to a limit on every member's effort.

    Each trial runs the config's whole ensemble, so the gains are chosen for all values of its
    grids and distributions.

    >>> tune(config, {"controller.kp": (1, 1000), "law.gain": (1, 1e5)}, 500).best.gains

    Args:
        config: A resolved config of `train`. Its seed also seeds the search.
        gains: (low, high) by dotted or nested key. A range of None leaves that setting unchanged.
        effort_limit: The upper bound on `effort`. None is the effort at the configured gains.
        effort: `peak_control`, `control_effort` or `control_energy`.
        rounds: The number of generations.
        population: The number of trials in each generation.
        on_round: Called after each generation.

    Returns:
        The best of the rounds × population trials, and its evaluation on held-out members.
    """
    check_search_options(effort, rounds, population)
    settings = parse_first_point(config)
    ranges = check_ranges(config, gains)
    objective = _EnsembleObjective(config, settings.ensemble.size, ranges, effort)
    initial_gains = {key: get_setting(config, key) for key in ranges}
    if effort_limit is None:
        effort_limit = objective.evaluate_gains([initial_gains])[0].effort
        if not 0 < effort_limit < math.inf:
            raise ArgumentError(
                "effort_limit",
                f"must be set, since the configured gains give {effort}={effort_limit:g}",
            )
    limit = check_float("effort_limit", effort_limit, exclusive_minimum=0)

    space = GainSpace(ranges)
    trials: list[TuningTrial] = []

    def evaluate_generation(points: Array) -> Array:
        generation = objective.evaluate_gains([space.decode_point(point) for point in points])
        trials.extend(generation)
        on_round()
        return np.array([_compute_cost(trial, limit) for trial in generation])

    initial_points = sample_latin_hypercube(population, len(ranges), settings.seed)
    initial_points[0] = space.encode_gains(initial_gains)
    run_differential_evolution(  # with no tolerance, so every search has the same number of trials
        evaluate_generation,
        [(0, 1)] * len(ranges),
        population=initial_points,
        generation_count=rounds - 1,
        seed=settings.seed,
        vectorized=True,
    )
    best = min(trials, key=lambda trial: _compute_cost(trial, limit))
    (test,) = objective.evaluate_gains([best.gains], held_out=True)
    at_edge = space.list_edge_keys(space.encode_gains(best.gains))
    return TuningResult(best, test, limit, at_edge, trials)


def as_pi(config: Config) -> dict[str, Any]:
    """Return the same experiment under PI control without learning, to tune over `PI_GAINS`.

    Args:
        config: A resolved config of `train`, which may contain grids and distributions.

    Returns:
        A copy of `config` with another controller and law.
    """
    return make_experiment_builder(parse_first_point(config)).make_pi_config(config)


def check_search_options(effort: str, rounds: int, population: int) -> None:
    """Validate the arguments that `tune` and `tune_under_conditions` have in common."""
    check_choice("effort", effort, EFFORT_METRICS)
    check_integer("rounds", rounds, maximum=MAX_ROUNDS)
    check_integer("population", population, MIN_POPULATION, MAX_POPULATION)


class _EnsembleObjective:
    """Evaluates gains on `size` copies at each sweep point, or on `size` held-out copies."""

    def __init__(self, config: Config, size: int, ranges: Ranges, effort: str) -> None:
        self._effort = effort
        design = SweepDesign(config, 2 * size)
        self._search_points = _select_copies(design, 0, size)
        self._held_out_points = _select_copies(design, size, 2 * size)
        # Each gain becomes a sweep, whose value the points of a trial supply.
        sweeps = {key: {"name": key, "grid": [low]} for key, (low, _) in ranges.items()}
        self._members = Members(apply_overrides(config, sweeps))
        sweep_bounds = {name: axis.bounds for name, axis in design.axes.items()}
        self._is_sampled = self._members.config.sampling.dt is not None
        if self._is_sampled:  # a bound may be too high for sampling.dt, so each trial is built
            ranges = {key: (get_setting(config, key),) * 2 for key in ranges}
        self._members.analyze_ranges(sweep_bounds | ranges)

    def evaluate_gains(
        self, candidates: Sequence[dict[str, float]], held_out: bool = False
    ) -> list[TuningTrial]:
        """Run all `candidates` as one ensemble, and return a trial for each.

        Gains that a sampled controller would refuse for its `dt` count as diverged.
        """
        design = self._held_out_points if held_out else self._search_points
        valid_candidates = [gains for gains in candidates if self._suits_sample_time(gains, design)]
        trials = iter(self._run_candidates(valid_candidates, design) if valid_candidates else ())
        return [
            next(trials) if gains in valid_candidates else TuningTrial(gains, math.inf, math.inf)
            for gains in candidates
        ]

    def _suits_sample_time(self, gains: dict[str, float], design: list[SweepPoint]) -> bool:
        if not self._is_sampled:
            return True
        try:
            for point in design:
                self._members.build_loop({**point.values, **gains})
        except ArgumentError as error:
            if error.argument != "sampling.dt":
                raise
            return False
        return True

    def _run_candidates(
        self, candidates: Sequence[dict[str, float]], design: list[SweepPoint]
    ) -> list[TuningTrial]:
        points = [
            SweepPoint({**point.values, **gains}, point.copies)
            for gains in candidates
            for point in design
        ]
        scores = np.empty((sum(len(point.copies) for point in points), 2))
        for outcome in self._members.run(points):
            results = outcome.compute_metrics()
            scores[outcome.member_index] = results["rms_error"], results[self._effort]
        scores[np.isnan(scores)] = np.inf
        errors, efforts = scores.T.reshape(2, len(candidates), -1)
        rms_errors = np.sqrt(np.square(errors).mean(1)).tolist()
        max_efforts = efforts.max(1).tolist()
        return list(map(TuningTrial, candidates, rms_errors, max_efforts, strict=True))


def _select_copies(design: SweepDesign, start: int, stop: int) -> list[SweepPoint]:
    """Return the points of `design`, restricted to the copy indices in range(start, stop)."""
    return [
        SweepPoint(point.values, copies)
        for point in design
        if (copies := range(max(point.copies.start, start), min(point.copies.stop, stop)))
    ]


def _compute_cost(trial: TuningTrial, effort_limit: float) -> float:
    """Order feasible trials by error, then infeasible ones by effort, then diverged ones."""
    if math.isinf(trial.error):
        return _DIVERGED_COST
    if trial.effort > effort_limit:
        return _INFEASIBLE_COST + math.log(trial.effort / effort_limit)
    return math.log(max(trial.error, 1e-300))
