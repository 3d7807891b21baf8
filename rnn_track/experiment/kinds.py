"""The two kinds of experiment, state feedback and a trial with dead time, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, override

from torch import Tensor

from rnn_track.analysis.forcing import ForcedError, estimate_forced_error, estimate_trial_forcing
from rnn_track.config import FROZEN_LAW, ExportConfig, TrainConfig
from rnn_track.config.overrides import apply_overrides
from rnn_track.config.sweeps import expand_first_point
from rnn_track.control import ClosedLoop
from rnn_track.control.sampled import PredictiveController, SampledController
from rnn_track.control.sampled.sampled_field import SampledField
from rnn_track.control.sampled.tracking_field import TrackingField
from rnn_track.errors import prefix_errors
from rnn_track.experiment import deployment, single_run
from rnn_track.experiment.builder import SurveyCache, build_loop
from rnn_track.experiment.dead_time import DeadTimeExperiment, prepare_dead_time_run
from rnn_track.experiment.gain_ranges import Ranges, get_default_ranges, get_trial_ranges
from rnn_track.report.summary import format_run_summary, format_trial_summary
from rnn_track.report.writer import RunWriter
from rnn_track.training.checkpoints import load_network
from rnn_track.typing import Config

type LoopField = ClosedLoop | SampledField
"""A vector field with `history`, `observe` and `get_solver_options`."""


class ExperimentBuilder(ABC):
    """Builds what each command needs from the configs of one kind of experiment.

    An instance caches the surveys, fits and searches that its configs have in common.
    """

    @abstractmethod
    def prepare_run(self, config: TrainConfig, directory: Path) -> RunWriter:
        """Return the single run of `config`, after any fit or search."""

    @abstractmethod
    def format_summary(self, metrics: Mapping[str, Any], directory: Path) -> str:
        """Return the terminal summary of a finished single run."""

    @abstractmethod
    def build_field(self, config: TrainConfig) -> LoopField:
        """Return the equations of an ensemble's member."""

    @abstractmethod
    def estimate_forced_error(
        self,
        field: Any,
        end_time: float,
        extra_times: Sequence[float],
        history: Tensor,
        tensors: Mapping[str, Tensor],
    ) -> ForcedError:
        """Return the forced error of a result of `build_field`, with a member's `tensors`."""

    @abstractmethod
    def build_deployed_controller(
        self, config: ExportConfig, override_keys: Collection[str]
    ) -> SampledController | PredictiveController:
        """Return the controller that `export` writes."""

    @abstractmethod
    def get_default_ranges(self, config: TrainConfig) -> Ranges:
        """Return the ranges that `auto` selects in `tune`."""

    def fill_gains(self, config: Config) -> Config:
        """Return `config`, which may contain sweeps, with the gains that a run would search for."""
        return config

    @abstractmethod
    def make_pi_config(self, config: Config) -> dict[str, Any]:
        """Return the same experiment under PI control. `config` may contain sweeps."""


class StateFeedbackBuilder(ExperimentBuilder):
    """A `ClosedLoop`, in continuous time or with `sampling.dt`."""

    def __init__(self) -> None:
        self._surveys: SurveyCache = {}

    @override
    def prepare_run(self, config: TrainConfig, directory: Path) -> RunWriter:
        return single_run.prepare_run(config, directory)

    @override
    def format_summary(self, metrics: Mapping[str, Any], directory: Path) -> str:
        return format_run_summary(metrics, directory)

    @override
    def build_field(self, config: TrainConfig) -> LoopField:
        config.check_sampling_has_dt()
        loop = build_loop(config, surveys=self._surveys)
        if config.pretrained is not None:
            load_network(loop.network, config.pretrained)
        if config.sampling.dt is None:
            return loop
        with prefix_errors("sampling", *config.sampling.list_keys()):
            return TrackingField(loop, **dict(config.sampling))

    @override
    def estimate_forced_error(
        self,
        field: Any,
        end_time: float,
        extra_times: Sequence[float],
        history: Tensor,
        tensors: Mapping[str, Tensor],
    ) -> ForcedError:
        if isinstance(field, TrackingField):
            tensors = field.select_loop_tensors(tensors)
            field = field.loop
        return estimate_forced_error(field, end_time, extra_times, history, tensors)

    @override
    def build_deployed_controller(
        self, config: ExportConfig, override_keys: Collection[str]
    ) -> SampledController:
        return deployment.build_deployed_tracker(config, override_keys)

    @override
    def get_default_ranges(self, config: TrainConfig) -> Ranges:
        return get_default_ranges(config)

    @override
    def make_pi_config(self, config: Config) -> dict[str, Any]:
        gains = {"kp": 20.0, "ki": 100.0, "kd": 0.0, "filter_time": 0.01}
        controller = {"_target_": "rnn_track.control.Linear", **gains}
        return {**config, "controller": controller, "law": dict(FROZEN_LAW)}


class DeadTimeBuilder(ExperimentBuilder):
    """Output feedback through a dead time: a config with a `trial` section."""

    def __init__(self) -> None:
        self._designs: dict[str, Any] = {}

    @override
    def prepare_run(self, config: TrainConfig, directory: Path) -> RunWriter:
        return prepare_dead_time_run(config, directory)

    @override
    def format_summary(self, metrics: Mapping[str, Any], directory: Path) -> str:
        return format_trial_summary(metrics, directory)

    @override
    def build_field(self, config: TrainConfig) -> LoopField:
        experiment = DeadTimeExperiment(config)
        key = experiment.make_design_key()
        if key not in self._designs:
            self._designs[key] = experiment.design_controller()
        return experiment.build_field(self._designs[key])

    @override
    def estimate_forced_error(
        self,
        field: Any,
        end_time: float,
        extra_times: Sequence[float],
        history: Tensor,
        tensors: Mapping[str, Tensor],
    ) -> ForcedError:
        return estimate_trial_forcing(field, end_time, tensors)

    @override
    def build_deployed_controller(
        self, config: ExportConfig, override_keys: Collection[str]
    ) -> PredictiveController:
        return deployment.build_deployed_predictive_controller(config, override_keys)

    @override
    def get_default_ranges(self, config: TrainConfig) -> Ranges:
        assert config.trial is not None
        return get_trial_ranges(config.trial)

    @override
    def fill_gains(self, config: Config) -> Config:
        experiment = DeadTimeExperiment(expand_first_point(config))
        if experiment.settings.control != "pid" or experiment.get_configured_gains():
            return config
        return apply_overrides(config, {"trial.gains": experiment.design_controller()})

    @override
    def make_pi_config(self, config: Config) -> dict[str, Any]:
        gains = {"kp": 0.1, "ki": 0.1, "kd": None, "filter_time": None}
        return apply_overrides(config, {"trial.control": "pid", "trial.gains": gains})


def make_experiment_builder(config: TrainConfig) -> ExperimentBuilder:
    """Return a new builder for the kind of experiment that `config` describes."""
    return StateFeedbackBuilder() if config.trial is None else DeadTimeBuilder()
