"""The schemas of conf/tune.yaml, compare.yaml, export.yaml, certify.yaml and identify.yaml."""

from collections.abc import Mapping, MutableSequence
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from rnn_track.config.fields import (
    Arguments,
    Boolean,
    Float,
    NonNegativeInteger,
    NonNegativeOrInfinite,
    Numbers,
    PathText,
    PositiveFloat,
    Seed,
    String,
    make_choice_validator,
    make_validator,
)
from rnn_track.config.section import RootConfig, Section
from rnn_track.config.train import ChangeConfig, LoopConfig, TrainConfig
from rnn_track.errors import ArgumentError
from rnn_track.typing import Config
from rnn_track.validation import check_float, check_integer, check_type

EFFORT_METRICS = ("peak_control", "control_effort", "control_energy")
MAX_ROUNDS = 10_000
MIN_POPULATION = 5
MAX_POPULATION = 10_000
MAX_SEED_COUNT = 1000

Rounds = Annotated[int, make_validator(check_integer, 1, MAX_ROUNDS)]
Population = Annotated[int, make_validator(check_integer, MIN_POPULATION, MAX_POPULATION)]


class TuneConfig(TrainConfig):
    """The settings of `tune`."""

    gains: Arguments | None
    pi_gains: Arguments | None
    conditions: Any
    search_orders: Boolean
    effort: Annotated[str, make_choice_validator(*EFFORT_METRICS)]
    effort_limit: PositiveFloat | None
    rounds: Rounds | None
    population: Population | None


def _check_change_time(value: Any) -> Any:
    return value if value in (None, "halfway") else check_float("", value)


class CompareChangeConfig(ChangeConfig):
    """A change of the plant, whose time may also be `halfway`."""

    at: Annotated[Any, PlainValidator(_check_change_time)] = None


class CompareConfig(TrainConfig):
    """The settings of `compare`."""

    change: CompareChangeConfig
    seeds: Annotated[int, make_validator(check_integer, 1, MAX_SEED_COUNT)]
    methods: Annotated[list[str], make_validator(check_type, list[str])]
    conditions: Any
    rounds: Rounds
    population: Population


class ExportConfig(TrainConfig):
    """The settings of `export`."""

    run: PathText | None
    out: PathText | None
    dt: PositiveFloat | None
    real: String
    name: String
    max_delay: Float | None


class DelayRangeConfig(Section):
    """The delays that a certificate covers."""

    rate: NonNegativeOrInfinite | None = None
    min: NonNegativeOrInfinite | None = 0.0
    max: NonNegativeOrInfinite | None = None
    at: NonNegativeOrInfinite | None = None

    @model_validator(mode="after")
    def _check_bound_order(self) -> Self:
        if any(bound is not None and bound < (self.min or 0) for bound in (self.at, self.max)):
            raise ArgumentError("min", "must not exceed delay.at or delay.max")
        return self


class CertifyPinningConfig(Section):
    """The arguments of `stability.pin`, and the duration of the confirming simulation."""

    equilibrium: Numbers = 0.0
    metric: Numbers | None = None
    nodes: Any = None
    margin: PositiveFloat = 1.0
    duration: PositiveFloat = 5.0


class CertifyConfig(RootConfig):
    """The settings of `certify`."""

    system: Arguments | None = None
    checkpoint: PathText | None
    check: PathText | None
    delay: DelayRangeConfig = Field(default_factory=DelayRangeConfig)
    decay_rate: Boolean
    disturbance_gain: Boolean
    order: NonNegativeInteger | None
    functional: String
    lmi_solver: String
    tolerance: PositiveFloat | None
    simulate: Boolean
    pinning: CertifyPinningConfig = Field(default_factory=CertifyPinningConfig)


class IdentifyConfig(RootConfig):
    """The settings of `identify`. `data` and `model` are validated where they are used."""

    data: Arguments
    model: Arguments
    seed: Seed
    figures: Boolean

    @model_validator(mode="after")
    def _check_model_keys(self) -> Self:
        for name in sorted(self.model.keys() & {"log", "warmup", "seed", "progress"}):
            raise ArgumentError(f"model.{name}", "is set by the command. Use data.warmup or seed.")
        return self


_TRAIN_EXTENSIONS = (TuneConfig, CompareConfig, ExportConfig)
_EXTENSION_KEYS = frozenset(key for schema in _TRAIN_EXTENSIONS for key in schema.list_keys())


def find_setting_keys(config: Config) -> set[str]:
    """Return the top-level keys of the command of `config`: `train`, or one that extends it."""
    train_keys = set(TrainConfig.list_keys())
    for schema in _TRAIN_EXTENSIONS:
        if config.keys() >= set(schema.list_keys()) - train_keys:
            return set(schema.list_keys())
    return train_keys


def parse_config[Schema: LoopConfig](schema: type[Schema], config: Config | LoopConfig) -> Schema:
    """Validate the argument of a Python function, which may be the config of a larger command.

    Args:
        schema: `LoopConfig` or `TrainConfig`.
        config: A resolved mapping without sweeps. An instance of `schema` is returned as it is.
    """
    if isinstance(config, schema):
        return config
    source = config.source if isinstance(config, LoopConfig) else config
    if not isinstance(source, dict):
        source = check_type("config", _convert_containers(source), Config)
    return schema.from_mapping(source, _EXTENSION_KEYS)


def _convert_containers(value: Any) -> Any:
    """Return other mappings and lists, such as OmegaConf's, as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _convert_containers(item) for key, item in value.items()}
    if isinstance(value, MutableSequence):
        return [_convert_containers(item) for item in value]
    return value
