"""The work of `compare`: tune the baselines, run each method, and evaluate it under conditions."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rnn_track.config import CompareConfig, TrainConfig
from rnn_track.config.overrides import apply_overrides, format_overrides, get_setting
from rnn_track.errors import ArgumentError, DivergenceError, InputError, UnsupportedError
from rnn_track.experiment.baselines import BASELINES, make_baseline_config, tune_baseline
from rnn_track.experiment.builder import SurveyCache, build_loop
from rnn_track.experiment.comparison_methods import (
    METHOD_LABELS,
    PRETRAINED_METHODS,
    make_method_sections,
    resolve_methods,
)
from rnn_track.experiment.robust_tuning import check_conditions, evaluate_conditions
from rnn_track.experiment.single_run import prepare_run
from rnn_track.experiment.trial_comparison import run_trial_comparison
from rnn_track.report.comparison import Comparison
from rnn_track.report.trajectory import open_trajectory
from rnn_track.training.samples import count_samples
from rnn_track.validation import check_float

_COMPARE_KEYS = set(CompareConfig.list_keys()) - set(TrainConfig.list_keys())
_ONLINE_TRAINER = {"mode": "online"}


def run_comparison(
    config: CompareConfig, directory: Path, keep_controller: bool = False
) -> Comparison:
    """Run each of `config.methods` with each seed, and save the tables and the figure.

    Args:
        config: The config of `compare`.
        directory: The output directory. Each run is in its <method>/seed_<n>.
        keep_controller: Whether the offline, gradient and composite methods keep a configured
            `feedforward` controller. Otherwise they use `direct`.

    Returns:
        The results that were saved.
    """
    if config.trial is not None:
        return run_trial_comparison(config, _make_base_config(config).source, directory)
    runner = _ComparisonRunner(config, directory, keep_controller)
    # The fit runs first, since only it can validate the trainer's settings.
    methods = sorted(runner.methods, key=lambda method: method != "offline")
    seeds = range(config.seed, config.seed + config.seeds)
    jobs = [(seed, method) for seed in seeds for method in methods]
    for seed, method in (progress_bar := tqdm(jobs, unit="run")):
        progress_bar.set_description(f"seed {seed}, {METHOD_LABELS[method]}")
        is_first_seed = seed == config.seed
        if is_first_seed and method in BASELINES:
            runner.tune_method(method)
        runner.run_method(method, seed)
        if is_first_seed and method not in BASELINES and config.conditions is not None:
            runner.evaluate_method(method, seed)
    return runner.save_results()


class _ComparisonRunner:
    """Validates the config of every method during construction, and collects their results."""

    def __init__(self, config: CompareConfig, directory: Path, keep_controller: bool) -> None:
        self.methods = resolve_methods(config.methods)
        self._config = config
        self._directory = directory
        base_config = _make_base_config(config)
        _check_base_config(base_config, self.methods)
        self._source = base_config.source
        surveys: SurveyCache = {}
        self._sections = make_method_sections(base_config, surveys, keep_controller)
        self._check_methods(surveys)

        labels = {method: METHOD_LABELS[method] for method in self.methods}
        self._comparison = Comparison(labels, base_config.change.at, "")
        self._fit_notes: dict[str, Any] = {}
        self._notes: list[str] = []
        if "pi" in self.methods:
            kp, ki = (get_setting(self._sections["pi"], f"controller.{k}") for k in ("kp", "ki"))
            self._notes.append(f"PI is not tuned: K_p = {kp:g}, K_i = {ki:.3g}.")

    def tune_method(self, method: str) -> None:
        """Tune a baseline under the conditions. Its later runs use the tuned gains."""
        config = self._config
        result = tune_baseline(
            method,
            self._source,
            config.conditions,
            rounds=config.rounds,
            population=config.population,
        )
        self._sections[method] = result.config
        comparison = self._comparison
        comparison.tuned_gains[method] = result.gains
        comparison.condition_errors[method] = result.errors
        caveat = "" if result.feasible else " (no trial passed every condition)"
        self._notes.append(f"{METHOD_LABELS[method]}: {format_overrides(result.gains)}{caveat}")

    def run_method(self, method: str, seed: int) -> None:
        """Run one method with one seed. A divergence is recorded, not raised."""
        run = prepare_run(
            self._make_run_config(method, seed),
            self._get_run_directory(method, seed),
            freeze=method == "offline_integral",
        )
        if method == "offline":
            self._fit_notes = run.notes
        elif method in PRETRAINED_METHODS:
            run.notes |= self._fit_notes  # the fit's data and time count for each of its users
        comparison = self._comparison
        try:
            comparison.add_run(
                method, seed, run.execute(progress=False), open_trajectory(run.directory)
            )
        except DivergenceError as error:
            message = f"{METHOD_LABELS[method]} diverged with seed {seed}: {error}"
            tqdm.write(message, file=sys.stderr)
            comparison.add_run(method, seed, {"status": "diverged", **run.notes}, None)

    def evaluate_method(self, method: str, seed: int) -> None:
        """Run a method under every condition. An offline method reuses the fit of `seed`."""
        config = self._make_run_config(method, seed)
        if method in ("offline", "offline_integral"):
            fit_directory = str(self._get_run_directory("offline", seed))
            config |= {"pretrained": fit_directory, "trainer": _ONLINE_TRAINER | {"freeze": True}}
        try:
            evaluation = evaluate_conditions(config, self._config.conditions)
        except (InputError, UnsupportedError) as error:  # such as a loop with no sampled form
            self._notes.append(f"{METHOD_LABELS[method]} cannot run under the conditions: {error}")
        else:
            self._comparison.condition_errors[method] = evaluation.errors

    def save_results(self) -> Comparison:
        comparison = self._comparison
        comparison.note = "\n".join(f"- {note}" for note in self._notes)
        comparison.save_files(self._directory)
        return comparison

    def _check_methods(self, surveys: SurveyCache) -> None:
        """Build every loop, so that an invalid setting is refused before the first run."""
        for method in self.methods:
            try:
                build_loop({**self._source, **self._sections[method]}, surveys=surveys)
            except InputError as error:
                error.add_note(f"Raised for the method {method}, which methods=[...] can omit.")
                raise
        baselines = [method for method in self.methods if method in BASELINES]
        if self._config.conditions is not None:
            check_conditions(make_baseline_config("pid", self._source), self._config.conditions)
        elif baselines:
            raise ArgumentError(
                "conditions", f"must not be null while methods includes {baselines[0]}"
            )

    def _make_run_config(self, method: str, seed: int) -> dict[str, Any]:
        config = {**self._source, "trainer": _ONLINE_TRAINER, **self._sections[method]}
        config["seed"] = seed
        if method in PRETRAINED_METHODS:
            config["pretrained"] = str(self._get_run_directory("offline", seed))
        return config

    def _get_run_directory(self, method: str, seed: int) -> Path:
        return self._directory / method / f"seed_{seed}"


def _make_base_config(config: CompareConfig) -> TrainConfig:
    """Return the settings of `train`, with change.at=halfway resolved to a time."""
    count_samples(config.duration, config.sample_time)
    source = {key: value for key, value in config.source.items() if key not in _COMPARE_KEYS}
    change_time = config.change.at
    if change_time == "halfway":
        change_time = config.duration / 2 if config.change.plant else None
        source = apply_overrides(source, {"change.at": change_time})
    if change_time is not None:
        check_float("change.at", change_time, exclusive_minimum=0, maximum=0.99 * config.duration)
    return TrainConfig.from_mapping(source)


def _check_base_config(config: TrainConfig, methods: list[str]) -> None:
    if config.pretrained is not None:
        raise ArgumentError(
            "pretrained", "must be null: it would favour some methods, so compare fits its networks"
        )
    if "offline" in methods and not config.trainer.is_offline:
        raise ArgumentError(
            "trainer", "must be offline in compare: select the methods with methods=[...]"
        )
