"""Tests that each command and config option rejects an invalid setting and names it."""

import copy
import functools
import importlib
import itertools

import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from rnn_track import train
from rnn_track.config import CONF, CertifyConfig, TrainConfig

SHORT_RUN = "duration=0.02 survey=1 figures=false"
SMALL_EXPERIMENT = f"experiment=unknown_hopfield network=linear law=gradient {SHORT_RUN}"
TRAIN_KEYS = [key for key in TrainConfig.list_keys() if key != "trial"]

FAULTS = "noise.std=0.1 change.at=0.01 failure.at=0.01"
TANK_EXPERIMENT = "experiment=dead_time duration=1 figures=false"
TANK_WITH_MODEL = f"{TANK_EXPERIMENT} +trial.model._target_=rnn_track.systems.tank.Tank"
SCALAR_SYSTEM = "system=linear_scalar order=0"
LOG_DATA = "data=log figures=false"
ONE_METHOD = f"{SMALL_EXPERIMENT} seeds=1 methods=[pi]"
ONE_SEARCH = "conditions=hardware pi_gains=null rounds=1 population=5"

# Each row is (command, overrides, the keys that the command reads with these overrides).
SECTIONS = [
    ("train", SMALL_EXPERIMENT, " ".join(TRAIN_KEYS)),
    ("train", f"{SMALL_EXPERIMENT} sampling.dt=0.01", "sampling"),
    ("train", f"{SMALL_EXPERIMENT} ensemble.size=2", "ensemble"),
    ("train", f"{SMALL_EXPERIMENT} {FAULTS}", "noise change failure"),
    ("train", f"{SMALL_EXPERIMENT} coupling=ring pinning.fraction=0.5", "pinning"),
    ("train", TANK_EXPERIMENT, "trial.step_test trial.predictive.horizon"),
    ("train", TANK_WITH_MODEL, "trial noise.std"),
    ("train", "experiment=dead_time_pid duration=0.2 figures=false", "trial.pid"),
    ("compare", f"{ONE_METHOD} conditions=null", "seeds methods change law controller"),
    ("compare", ONE_METHOD, "conditions rounds population"),
    (
        "tune",
        f"{SMALL_EXPERIMENT} rounds=1",
        "gains pi_gains effort effort_limit rounds population",
    ),
    (
        "tune",
        f"{SMALL_EXPERIMENT} {ONE_SEARCH}",
        "conditions search_orders effort_limit gains.surface",
    ),
    ("export", SMALL_EXPERIMENT, "run out dt real name max_delay sampling.sensor_range"),
    ("certify", SCALAR_SYSTEM, " ".join(CertifyConfig.list_keys())),
    ("certify", "system=lorenz_chen pinning.duration=0.01", "pinning"),
    ("identify", f"{LOG_DATA} model=narx model.lags=1 model.units=1", "seed figures data model"),
    ("identify", f"{LOG_DATA} model=rbf model.lags=1 model.units=2", "model"),
    ("identify", f"{LOG_DATA} model=linear model.order=1 model.dead_time=0", "model"),
    (
        "identify",
        f"{LOG_DATA} model.order=1 model.units=1 model.members=1 model.effort=0.01",
        "model",
    ),
    ("identify", f"{LOG_DATA} model=modular model.generations=1 model.checkpoint=null", "model"),
]
# These keys accept any string. The error for a missing file names the path, not the key.
FREE_TEXT_KEYS = "out", "model.checkpoint", "data.path", "data.test_path", "data.root", "data.sheet"
FREE_TEXT_KEYS += "plant.path", "reference.path"
# The keys that are unused with the given overrides. Another row of `SECTIONS` covers them.
UNUSED_KEYS = {
    SMALL_EXPERIMENT: ("sampling.max_delay", "ensemble.threads", "change.plant"),
    TANK_WITH_MODEL: ("trial.pid", "trial.step_test", "trial.fit"),
    SCALAR_SYSTEM: ("pinning.metric", "pinning.nodes"),
}


def walk_settings(node, key):
    """Yield the dotted key and value of `node` and its descendants. A list of numbers is a leaf."""
    yield key, node
    is_section_list = isinstance(node, list) and any(isinstance(item, dict) for item in node)
    for name, item in (
        node.items() if isinstance(node, dict) else enumerate(node) if is_section_list else ()
    ):
        yield from walk_settings(item, f"{key}.{name}")


def locate_setting(config, key):
    *path, leaf_name = (int(name) if name.isdigit() else name for name in key.split("."))
    for name in path:
        config = config[name]
    return config, leaf_name


def is_option_group(command, key):
    if command == "certify":
        return key == "system"
    return command == "train" and key != "ensemble" and (CONF / key).is_dir()


@pytest.fixture
def find_problems(try_invalid_values, tmp_path, monkeypatch):
    """Run a command on its config with each bad value at each key, as its entry point would."""
    monkeypatch.chdir(tmp_path)
    job = OmegaConf.create({"mode": None, "overrides": {"task": []}})
    monkeypatch.setattr(HydraConfig, "get", lambda: job)
    monkeypatch.setattr(train, "plain", dict)  # going through OmegaConf would double the time
    directories = (tmp_path / str(number) for number in itertools.count())

    def find_problems(command, config, keys):
        task = importlib.import_module(f"rnn_track.{command}").main.__wrapped__

        def run_with_value(key, value):
            modified_config = copy.deepcopy(config)
            directory = next(directories)
            section, name = locate_setting(modified_config, key)
            section[name] = value
            directory.mkdir()

            task(
                modified_config if command == "train" else OmegaConf.create(modified_config),
                directory,
            )

        for key, default in keys:
            accepted_type = (
                bool if isinstance(default, bool) else str if key in FREE_TEXT_KEYS else None
            )
            yield from try_invalid_values(
                functools.partial(run_with_value, key), key, accepted_type, fraction=0.04
            )

    return find_problems


@pytest.mark.parametrize(("command", "overrides", "sections"), SECTIONS, ids=range(len(SECTIONS)))
def test_invalid_command_setting_is_refused_by_name(
    command, overrides, sections, compose_with_requirements, find_problems
):
    config = compose_with_requirements(command, overrides)
    keys = []
    for key in sections.split():
        section, name = locate_setting(config, key)
        # `test_invalid_option_setting_is_refused_by_name` covers the keys inside a group.
        is_group = is_option_group(command, key)
        keys += [(key, section[name])] if is_group else walk_settings(section[name], key)
    keys = [item for item in keys if not item[0].startswith(UNUSED_KEYS.get(overrides, ()))]
    problems = list(find_problems(command, config, keys))
    assert not problems, "\n".join(problems)


TESTED_SETTINGS = set()


def test_invalid_option_setting_is_refused_by_name(option, make_valid_config, find_problems):
    """A setting that several options share is tested only once."""
    command, group, _ = option
    config = make_valid_config(option)
    keys = []
    for key, value in walk_settings(config.get(group), group):
        section, name = locate_setting(config, key)
        owner = section.get("_target_", key) if isinstance(section, dict) else key
        if key != group and (owner, name) not in TESTED_SETTINGS:
            TESTED_SETTINGS.add((owner, name))
            keys.append((key, value))
    problems = list(find_problems(command, config, keys))
    assert not problems, "\n".join(problems)
