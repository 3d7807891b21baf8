"""The sampled controller that `export` writes, checked against the run that trained it."""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from rnn_track.config import FROZEN_LAW, ExportConfig, TrainConfig
from rnn_track.config.factory import check_allowed_targets
from rnn_track.config.migration import VERSION_KEY, migrate_config
from rnn_track.control import Tracker
from rnn_track.control.sampled import PredictiveController, SampledController
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.experiment.builder import build_loop
from rnn_track.experiment.dead_time import (
    build_predictive_controller,
    get_controller_settings,
    load_plant_model,
)
from rnn_track.mappings import flatten_mapping
from rnn_track.report.directory import METRICS_NAME
from rnn_track.serialization import METRICS_FORMAT
from rnn_track.training.checkpoints import CHECKPOINT_NAME, load_network, read_checkpoint
from rnn_track.training.samples import count_samples

_DEFAULT_DT = 0.001  # for a controller that ran in continuous time
_EXPORT_KEYS = set(ExportConfig.list_keys()) - set(TrainConfig.list_keys())
# The weights are meaningless under other values of these.
_FIXED_KEYS = ("network", "coupling")
# These may differ from the run's where the command line sets them.
_TUNABLE_KEYS = (
    "plant",
    "controller",
    "law",
    "surface",
    "input",
    "pinning",
    "sampling.sensor_range",
)


def merge_run_settings(config: ExportConfig, override_keys: Collection[str]) -> ExportConfig:
    """Return `config` with the settings of `config.run`, if the command line sets none of them."""
    if config.run is None or not set(override_keys) <= {*_EXPORT_KEYS, VERSION_KEY}:
        return config
    with prefix_errors("run"):
        stored_config = _get_run_config(read_checkpoint(config.run))
        if not stored_config:  # it was run from Python
            return config
        check_allowed_targets(stored_config, "Give this command the run's overrides too.")
        settings = {
            key: stored_config[key] for key in TrainConfig.list_keys() if key in stored_config
        }
        return ExportConfig.from_mapping(config.source | settings)


def build_deployed_tracker(
    config: ExportConfig, override_keys: Collection[str] = ()
) -> SampledController:
    """Return the controller that `config` describes, with the network of `config.run`.

    Args:
        config: The config of `export`.
        override_keys: The keys that the command line sets. Only these may differ from the run's.
    """
    if config.run is None and config.pretrained is not None:
        raise ArgumentError(
            "pretrained", f"is not read here: export it with run={config.pretrained}"
        )
    checkpoint: Mapping[str, Any] = {}
    is_frozen = config.run is not None and config.trainer.freeze
    if is_frozen:
        config = ExportConfig.from_mapping(config.source | {"law": FROZEN_LAW})
    if config.run is not None:
        with prefix_errors("run"):
            checkpoint = _read_finished_checkpoint(config.run)
            _check_run_settings(config, _get_run_config(checkpoint), override_keys)
    loop = build_loop(config)
    loop.tracker.check_support("export")
    if config.run is not None:
        with prefix_errors("run"):
            load_network(loop.network, config.run)
    # On a device, control starts at the first sample, sensors are noisy, and no neuron fails.
    tracker = Tracker(
        loop.network, loop.controller, loop.law, loop.actuator, surface=loop.tracker.surface
    )
    tracker.pinned = loop.tracker.pinned
    if is_frozen:
        tracker.inner_law = None
    dt = _select_dt(config, "sampling.dt", checkpoint, override_keys)
    max_delay = _select_max_delay(config, checkpoint, override_keys)
    try:
        return SampledController(tracker, dt, max_delay, config.sampling.sensor_range)
    except ArgumentError as error:
        if error.argument != "sensor_range":
            raise
        raise ArgumentError("sampling.sensor_range", error.problem) from None


def build_deployed_predictive_controller(
    config: ExportConfig, override_keys: Collection[str] = ()
) -> PredictiveController:
    """Return a trial's controller, with the model of `config.run` or of trial.model."""
    trial = config.trial
    assert trial is not None
    key, source = ("trial.model", trial.model) if config.run is None else ("run", config.run)
    if source is None or trial.control != "predictive":
        raise ArgumentError("run", "must be the directory of an identify run or a predictive trial")
    source_directory = Path(str(source)).expanduser()
    checkpoint: Mapping[str, Any] = {}
    if (source_directory / CHECKPOINT_NAME).is_file():  # identify writes none
        with prefix_errors(key):
            # trial.model takes only the fitted model, which is complete before the trial starts.
            read_source = read_checkpoint if config.run is None else _read_finished_checkpoint
            checkpoint = read_source(source_directory)
    metrics_path = source_directory / METRICS_NAME
    if metrics_path.is_file():
        with prefix_errors(key):
            stored = {"trial": METRICS_FORMAT.load_json(metrics_path).get("trial", {})}
            current = {"trial": get_controller_settings(trial)}
            for name, value in _find_unintended_changes(stored, current, override_keys):
                raise InputError(f"the run has {name} = {value}. Set that here too")
    dt = _select_dt(config, "sample_time", checkpoint, override_keys)
    return build_predictive_controller(trial, load_plant_model(source, key), dt)


def _select_dt(
    config: ExportConfig, key: str, checkpoint: Mapping[str, Any], override_keys: Collection[str]
) -> float:
    """Return the first that is set of `dt`, an override of `key`, the run's value and `key`."""
    # The controller's state has it even if the run was built in Python, without a config.
    run_dt = flatten_mapping(checkpoint).get("resume.simulation.controller.dt")
    if key in override_keys:
        run_dt = None
    return config.dt or run_dt or attrgetter(key)(config) or _DEFAULT_DT


def _select_max_delay(
    config: ExportConfig, checkpoint: Mapping[str, Any], override_keys: Collection[str]
) -> float | None:
    """Return `max_delay`, or else `sampling.max_delay` of the command line or of the run."""
    key = "sampling.max_delay"
    if config.max_delay is not None:
        return config.max_delay
    if key in override_keys:
        return config.sampling.max_delay
    return flatten_mapping(_get_run_config(checkpoint)).get(key, config.sampling.max_delay)


def _read_finished_checkpoint(run: str | Path) -> dict[str, Any]:
    """Return the checkpoint of `run`, or raise `InputError` if that run did not finish."""
    checkpoint = read_checkpoint(run)
    path = Path(run).expanduser()
    run_directory = path.parent if path.name == CHECKPOINT_NAME else path
    if (metrics_path := run_directory / METRICS_NAME).is_file():
        status = METRICS_FORMAT.load_json(metrics_path).get("status")
    else:  # the run was killed or is in progress, or its checkpoint was copied
        status = "finished" if _has_all_samples(checkpoint) else "unfinished"
    if status in ("interrupted", "unfinished"):
        raise InputError(
            f"{run} is {status}, and only a finished run can be exported. Continue it with "
            f"python -m rnn_track.train resume={run_directory}"
        )
    if status != "finished":
        raise InputError(
            f"{run} has status {status}, and only a finished run can be exported. "
            f"The reason is in {metrics_path}"
        )
    return checkpoint


def _has_all_samples(checkpoint: Mapping[str, Any]) -> bool:
    state = checkpoint.get("resume")  # absent after a failure in the first chunk
    if not isinstance(state, dict):
        return False
    return state["samples"] == count_samples(state["duration"], state["sample_time"])


def _get_run_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    config = checkpoint.get("config")
    return migrate_config(config) if isinstance(config, dict) else {}


def _check_run_settings(
    config: ExportConfig, stored_config: Mapping[str, Any], override_keys: Collection[str]
) -> None:
    changed_keys = [
        key
        for key in _FIXED_KEYS
        if key in stored_config and stored_config[key] != config.source.get(key)
    ]
    for key, _ in _find_unintended_changes(stored_config, config.source, override_keys):
        if any(_is_key_in_section(key, section_key) for section_key in _TUNABLE_KEYS):
            changed_keys.append(key)
    if changed_keys:
        raise InputError(
            f"the run has other settings of {', '.join(changed_keys)}. Give this command the run's "
            f"experiment and overrides too: see {config.run}/.hydra/overrides.yaml"
        )


def _find_unintended_changes(
    stored: Mapping[str, Any],
    current: Mapping[str, Any],
    override_keys: Collection[str],
    prefix: str = "",
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and stored value of each change that no override accounts for.

    Keys are compared one by one, so that an override of input.gain does not hide a missing
    input.limit. A section with another `_target_` counts as one change.
    """
    for name, stored_value in stored.items():
        key = f"{prefix}{name}"
        value: Any = current.get(name)
        are_sections = isinstance(stored_value, Mapping) and isinstance(value, Mapping)
        if are_sections and stored_value.get("_target_") == value.get("_target_"):
            yield from _find_unintended_changes(stored_value, value, override_keys, f"{key}.")
        elif stored_value != value and not any(
            _is_key_in_section(item, key) for item in override_keys
        ):
            yield key, stored_value


def _is_key_in_section(key: str, section_key: str) -> bool:
    return f"{key}.".startswith(f"{section_key}.")
