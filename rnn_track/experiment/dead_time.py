"""Output tracking through a dead time, from a config with a `trial` section."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rnn_track.config import TrainConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.factory import call_target, instantiate_targets
from rnn_track.config.section import make_unknown_key_error
from rnn_track.config.train import TrialConfig
from rnn_track.control.sampled import PIDController, PredictiveController, Trial
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.control.sampled.output_controller import OutputController, OutputSystem
from rnn_track.control.sampled.pid import PIDSystem
from rnn_track.control.sampled.predictive import check_predictive_settings, make_predictive_system
from rnn_track.errors import ArgumentError, prefix_errors
from rnn_track.report.directory import MODEL_NAME
from rnn_track.report.trial_run import TrialRun
from rnn_track.serialization import atomic_write
from rnn_track.systems import Signal
from rnn_track.training.checkpoints import CHECKPOINT_NAME, read_resumable_checkpoint
from rnn_track.training.online import Simulation
from rnn_track.training.samples import count_samples
from rnn_track.typing import Array, Config, get_signature
from rnn_track.validation import check_integer, check_interval, check_path, check_type


class DeadTimeExperiment:
    """The plant, reference and noise that every controller of a config is tested on.

    Args:
        config: A config of `train` with a `trial` section.
    """

    def __init__(self, config: Config | TrainConfig) -> None:
        self.config = config = parse_config(TrainConfig, config)
        if config.trial is None:
            raise ArgumentError("trial", "is missing: start from experiment=dead_time")
        _refuse_state_feedback_settings(config)
        _check_section_keys(config.trial)
        self.settings = config.trial
        self.dt = config.sample_time
        self.sample_count = count_samples(config.duration, self.dt)
        self.seed = check_integer("seed", config.seed, minimum=0, maximum=2**61)
        self.plant = load_plant_model(self.settings.plant, "trial.plant")
        self.trial = self._build_trial(self.seed, config.disturbance or None)
        reference = instantiate_targets(
            config.reference, "reference", {"size": self.trial.model.output_count}
        )
        if not isinstance(reference, Signal):
            raise ArgumentError("reference", "must be a signal here: sines, steps, spline or log")
        self._reference = reference

    def evaluate_reference(self, times: Array) -> Array:
        """Return the reference at `times`, shape (*times.shape, outputs)."""
        return self._reference(torch.from_numpy(times)).numpy()

    def run_controller(self, controller: OutputController) -> dict[str, Array]:
        """Return the signals of one run from rest."""
        return self.trial.run(controller, self.evaluate_reference, self.sample_count)

    def compute_rms_error(self, controller: OutputController) -> float:
        """Return the RMS error after the first quarter, which contains the initial transient."""
        signals = self.run_controller(controller)
        error = (signals["plant"] - signals["reference"])[self.sample_count // 4 :]
        return float(np.sqrt(np.mean(error**2)))

    def record_step_test(self) -> Any:
        """Return the `Log` of an open-loop test, with independent noise and no disturbance."""
        from rnn_track.sysid import Log

        trial = self._build_trial(self.seed + 1, None)
        arguments = dict(self.settings.step_test) | {"seed": self.seed}
        signals = call_target(trial.run_step_test, "trial.step_test", arguments)
        return Log.from_arrays(signals["control"], signals["measurement"], self.dt)

    def identify_model(self) -> Any:
        """Return a recurrent model fitted to a step test."""
        from rnn_track.sysid import fit_rnn

        # The controller's settings are checked before the fit spends its time.
        predictive = self.settings.predictive
        with prefix_errors("trial.predictive", *predictive.list_keys()):
            check_predictive_settings(self.dt, **predictive.get_options())
            if predictive.sensor_range is not None:
                check_interval(
                    "sensor_range", predictive.sensor_range, (self.trial.model.output_count,)
                )
        arguments = self.settings.fit | {"log": self.record_step_test(), "seed": self.seed}
        return call_target(fit_rnn, "trial.fit", arguments)

    def build_predictive_controller(self, model: Any) -> PredictiveController:
        """Return the configured predictive controller on `model`."""
        return build_predictive_controller(self.settings, model, self.dt)

    def build_pid(self, model: Any = None) -> PIDController:
        """Return an untuned PID controller, with a Smith predictor if `model` is given."""
        return PIDController(self.dt, self.settings.limits, self.settings.idle, model)

    def design_controller(self) -> Any:
        """Return the PID's gains or the predictive controller's model: given, or else found."""
        settings = self.settings
        if settings.control == "pid":
            return self.get_configured_gains() or self._search_gains()
        if settings.model is None:
            return self.identify_model()
        return load_plant_model(settings.model, "trial.model")

    def make_design_key(self) -> str:
        """Return a string that is equal for configs with the same `design_controller` result."""
        config = self.config
        settings = self.settings
        if settings.control == "pid":
            return repr(self.get_configured_gains() or config.source)
        if settings.model is not None:
            return repr((settings.model,))
        return repr((settings.model_dump(exclude={"predictive"}), config.noise, self.seed, self.dt))

    def build_field(self, design: Any) -> TrialField:
        """Return the closed loop under a result of `design_controller`, without compiling."""
        settings = self.settings
        system: OutputSystem
        if settings.control == "pid":
            system = PIDSystem(self.dt, settings.limits, settings.idle)
            system.set_gains(**design)
        else:
            arguments = _get_predictive_arguments(settings, design, self.dt)
            system = call_target(make_predictive_system, "trial.predictive", arguments)
        return TrialField(self.trial, system, self._reference)

    def get_configured_gains(self) -> dict[str, float]:
        """Return the entries of trial.gains that are set."""
        return {name: gain for name, gain in self.settings.gains if gain is not None}

    def _search_gains(self) -> dict[str, float]:
        arguments = {"cost": self.compute_rms_error, "ranges": self.settings.pid, "seed": self.seed}
        return call_target(self.build_pid().tune, "trial.pid", arguments)

    def _build_trial(self, seed: int, disturbance: Config | None) -> Trial:
        input_count = torch.as_tensor(getattr(self.plant, "dead_time", 0.0)).numel()
        load = instantiate_targets(disturbance, "disturbance", {"size": input_count, "seed": seed})
        arguments = {
            "plant": self.plant,
            "dt": self.dt,
            "limits": self.settings.limits,
            "idle": self.settings.idle,
            "noise": self.config.noise.std or 0.0,
            "quantum": self.settings.quantum,
            "load": check_type("disturbance", load, Signal | None),
            "substeps": self.settings.substeps,
            "seed": seed,
        }
        return call_target(Trial, "trial", arguments)


def build_predictive_controller(trial: TrialConfig, model: Any, dt: float) -> PredictiveController:
    """Return the predictive controller of the section `trial`, on `model` with sample time `dt`."""
    arguments = _get_predictive_arguments(trial, model, dt)
    return call_target(PredictiveController, "trial.predictive", arguments)


def _get_predictive_arguments(trial: TrialConfig, model: Any, dt: float) -> dict[str, Any]:
    arguments = {"model": model, "dt": dt, "limits": trial.limits, "idle": trial.idle}
    return arguments | trial.predictive.get_options()


def load_plant_model(source: Any, key: str) -> Any:
    """Return the model at `key`: a model file, its run directory, or a `_target_` section."""
    from rnn_track.sysid import load_model  # here, so that other runs do not import it

    if isinstance(source, Mapping):
        return instantiate_targets(source, key, {})
    path = check_path(key, source)
    with prefix_errors(key):
        return load_model(path / MODEL_NAME if path.is_dir() else path)


def prepare_dead_time_run(config: Config | TrainConfig, directory: Path) -> TrialRun:
    """Identify a model or tune a PID, and return the run. A resumed run reuses that result."""
    experiment = DeadTimeExperiment(config)
    config = experiment.config
    is_resuming = config.resume is not None
    notes = {}
    if is_resuming and (directory / CHECKPOINT_NAME).exists():
        notes = read_resumable_checkpoint(directory)["resume"].get("notes", {})
    if experiment.settings.control == "pid":
        notes["gains"] = notes.get("gains") or experiment.design_controller()
        field = experiment.build_field(notes["gains"])
    else:
        field = _prepare_predictive_field(experiment, notes, directory)
    return TrialRun(
        Simulation(field, config.duration, experiment.dt, **config.sampled_solver_options),
        directory,
        config.source,
        notes,
        config.figures,
        checkpoint_every=config.checkpoint_every,
        resume=is_resuming,
    )


def _prepare_predictive_field(
    experiment: DeadTimeExperiment, notes: dict[str, Any], directory: Path
) -> TrialField:
    settings = experiment.settings
    is_stored = experiment.config.resume is not None and (directory / MODEL_NAME).exists()
    if is_stored:
        model = load_plant_model(str(directory), "trial.model")
    else:
        model = experiment.design_controller()
    field = experiment.build_field(model)
    notes["model_dead_time"] = np.ravel(model.dead_time).tolist()
    notes["trial"] = get_controller_settings(settings)
    if hasattr(model, "save") and not is_stored:
        with atomic_write(directory / MODEL_NAME) as file:
            model.save(file)
    return field


def get_controller_settings(trial: TrialConfig) -> dict[str, Any]:
    """Return the settings that define the predictive controller, as metrics.json stores them."""
    return {
        "limits": trial.limits,
        "idle": trial.idle,
        "predictive": trial.predictive.get_options(),
    }


def _check_section_keys(trial: TrialConfig) -> None:
    """Refuse an unknown key of `fit` or `pid`, also if this run does not use that section."""
    from rnn_track.sysid import fit_rnn

    for key, section, function in (
        ("trial.fit", trial.fit, fit_rnn),
        ("trial.pid", trial.pid, PIDController.set_gains),
    ):
        _, *names = get_signature(function).parameters
        for name in section:
            if name not in names:
                raise make_unknown_key_error(key, name, names)


def _refuse_state_feedback_settings(config: TrainConfig) -> None:
    """Refuse the settings that this experiment would otherwise ignore silently."""
    settings = {
        "plant": config.plant,
        "network": config.network,
        "controller": config.controller,
        "law": config.law,
        "coupling": config.coupling,
        "start": config.start,
        "pretrained": config.pretrained,
        "input.limit": config.input.limit,
        "input.gain": config.input.gain != 1,
        "input.lag": config.input.lag,
        "input.delay": config.input.delay,
        "sensor.delay": config.sensor.delay,
        "sensor.filter": config.sensor.filter,
        "noise.percent": config.noise.percent,
        "change.at": config.change.at,
        "failure.at": config.failure.at,
        "pinning.nodes": config.pinning.nodes,
        "pinning.fraction": config.pinning.fraction,
        "trigger.threshold": config.trigger.threshold,
        "sampling.dt": config.sampling.dt,
        "sampling.latency": config.sampling.latency,
        "sampling.quantum": config.sampling.quantum,
        "sampling.sensor_range": config.sampling.sensor_range,
        "trainer.fit": config.trainer.is_offline,
    }
    for key, value in settings.items():
        if value:
            raise ArgumentError(key, "does not apply to this experiment: see its trial settings")
