"""The schemas agree with conf/, and name the dotted key of each invalid setting."""

import math
import pickle

import pytest
import yaml
from omegaconf import OmegaConf

from rnn_track.config import CONF, LoopConfig, TrainConfig
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.experiment import build_loop
from rnn_track.mappings import flatten_mapping


def test_schema_defaults_equal_yaml_defaults():
    yaml_defaults = {}
    for name in ("train", "loop/default"):
        yaml_defaults |= yaml.safe_load((CONF / f"{name}.yaml").read_bytes())
    yaml_defaults["ensemble"] = yaml.safe_load((CONF / "ensemble/default.yaml").read_bytes())
    for key in ("defaults", "hydra", "duration"):
        del yaml_defaults[key]
    schema_defaults = flatten_mapping(
        LoopConfig.from_mapping({}).model_dump(include=set(yaml_defaults))
    )
    assert schema_defaults == flatten_mapping(yaml_defaults)


@pytest.mark.parametrize("value", [0, True, math.nan, "8", 2.5])
def test_invalid_value_is_reported_under_its_dotted_key(value):
    with pytest.raises(ArgumentError) as error:
        LoopConfig.from_mapping({"trainer": {"mode": "offline", "fit": {"batch_size": value}}})
    assert error.value.argument == "trainer.fit.batch_size"


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"bogus": 1}, "bogus"),
        ({"noise": {"precent": 1}}, "noise.precent"),
        ({"solver": {"rtoll": 1}}, "solver.rtoll"),
        ({"trainer": {"mode": "offline", "data": {"kd": 1}}}, "trainer.data.kd"),
        ({"law": {"_target_": "rnn_track.control.Gradient", "gian": 1}}, "law.gian"),
    ],
)
def test_build_loop_rejects_unknown_key(change, key, compose_with_requirements):
    with pytest.raises(ArgumentError, match="is not a setting") as error:
        build_loop(compose_with_requirements("train") | change)
    assert error.value.argument == key


@pytest.mark.parametrize("command", ["tune", "export"])
def test_build_loop_accepts_tune_and_export_configs(command, compose_with_requirements):
    assert build_loop(compose_with_requirements(command)).history()["plant"].shape == (4, 3)
    with pytest.raises(ArgumentError, match="is not a setting"):
        TrainConfig.from_mapping(compose_with_requirements(command))


def test_build_loop_accepts_omegaconf_containers(compose_config):
    assert build_loop(OmegaConf.create(compose_config())).history()["plant"].shape == (4, 3)


def test_prefix_errors_extends_argument_name_without_reading_message():
    with pytest.raises(ArgumentError) as error, prefix_errors("law", "gain"):
        raise ArgumentError("gain", "must be above 0")
    assert str(pickle.loads(pickle.dumps(error.value))) == "law.gain must be above 0"
    with pytest.raises(InputError, match=r"^law: gain is odd$"), prefix_errors("law", "gain"):
        raise InputError("gain is odd")
