"""The schema of conf/train.yaml. That file and those of its groups document each setting.

A default here applies to a mapping from Python that omits the key, and equals the one in conf/.
Conditions that depend on the plant, such as shapes, are checked by the class that takes the value.
"""

from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from rnn_track.config.fields import (
    Arguments,
    Boolean,
    Float,
    NonNegativeFloat,
    NonNegativeInteger,
    NonNegativeNumbers,
    Numbers,
    PathText,
    PositiveFloat,
    PositiveInteger,
    Seed,
    make_choice_validator,
    make_validator,
)
from rnn_track.config.section import RootConfig, Section
from rnn_track.errors import ArgumentError
from rnn_track.solve import check_solver_options
from rnn_track.solve.settings import ENGINES
from rnn_track.validation import check_float, check_integer

FROZEN_LAW = {"_target_": "rnn_track.control.Frozen"}

MAX_THREADS = 1024


class InputConfig(Section):
    """The actuator between the controller and the plant."""

    gain: Numbers = 1.0
    limit: Any = None
    lag: NonNegativeFloat = 0.0
    delay: NonNegativeFloat = 0.0


class SensorConfig(Section):
    """The sensor between the plant and the controller."""

    delay: NonNegativeFloat = 0.0
    filter: NonNegativeFloat = 0.0


class NoiseConfig(Section):
    """Measurement noise, relative to the reference (`percent`) or absolute (`std`)."""

    percent: Annotated[float, make_validator(check_float, minimum=0, maximum=1000)] = 0.0
    std: NonNegativeNumbers | None = None
    interval: PositiveFloat = 0.01

    @model_validator(mode="after")
    def _check_exclusive_noise_levels(self) -> Self:
        if self.percent and self.std is not None:
            raise ArgumentError("percent", "and noise.std are both set: choose one")
        return self


class PinningConfig(Section):
    """The controlled nodes of a graph."""

    nodes: Any = None
    fraction: Float | None = None
    by: Annotated[str, make_choice_validator("degree", "random")] = "degree"


class ChangeConfig(Section):
    """A change of the plant's settings at time `at`."""

    at: Float | None = None
    plant: Arguments | None = Field(default_factory=dict)


class FailureConfig(Section):
    """The failure of a fraction of the network's neurons at time `at`."""

    at: Float | None = None
    fraction: Annotated[float, make_validator(check_float, exclusive_minimum=0, maximum=1)] = 0.3


class TriggerConfig(Section):
    """The arguments of `Trigger`. The input is continuous if `threshold` is None."""

    threshold: PositiveFloat | None = None
    relative_threshold: NonNegativeFloat = 0.0
    min_interval: PositiveFloat = 0.001
    max_interval: PositiveFloat = 1.0
    baseline: Boolean = True

    @model_validator(mode="after")
    def _check_threshold_is_set(self) -> Self:
        for name, field in type(self).model_fields.items():
            if self.threshold is None and getattr(self, name) != field.default:
                raise ArgumentError(name, "needs trigger.threshold")
        return self


class SamplingConfig(Section):
    """The arguments of `SampledLoop`. Control is continuous if `dt` is None."""

    dt: PositiveFloat | None = None
    latency: NonNegativeFloat = 0.0
    quantum: NonNegativeFloat = 0.0
    substeps: PositiveInteger = 2
    max_delay: NonNegativeFloat | None = None
    sensor_range: Any = None


class SolverConfig(Section):
    """The options of `Solver`, which defines their defaults and validates them."""

    method: Any = None
    rtol: Any = None
    atol: Any = None
    max_step: Any = None
    step_size: Any = None
    max_delay: Any = None
    max_steps: Any = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        check_solver_options(**self.get_options())
        return self


class RecordingConfig(Section):
    """The options of `record`, which defines their defaults."""

    duration: PositiveFloat | None = None
    sample_time: PositiveFloat | None = None
    excitation: NonNegativeFloat | None = None
    band: Numbers | None = None
    kp: Float | None = None
    ki: Float | None = None


class FitConfig(Section):
    """The options of `fit_network`, which defines their defaults and upper bounds."""

    learn: Any = None
    steps: PositiveInteger | None = None
    skip: NonNegativeFloat | None = None
    validation: PositiveFloat | None = None
    batch_size: PositiveInteger | None = None
    adam_epochs: NonNegativeInteger | None = None
    learning_rate: PositiveFloat | None = None
    lbfgs_iterations: PositiveInteger | None = None
    patience: PositiveInteger | None = None
    ridge: PositiveFloat | None = None


class TrainerConfig(Section):
    """Online or offline learning. Other keys go to Lightning's Trainer, which checks them."""

    model_config = ConfigDict(extra="allow")

    mode: Annotated[str, make_choice_validator("online", "offline")] = "online"
    freeze: Boolean = False
    data: RecordingConfig = Field(default_factory=RecordingConfig)
    fit: FitConfig = Field(default_factory=FitConfig)

    @property
    def is_offline(self) -> bool:
        return self.mode == "offline"

    @property
    def lightning_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_online_keys(self) -> Self:
        # conf/compare.yaml sets enable_progress_bar for either mode.
        offline_keys = self.model_fields_set - {"mode", "freeze", "enable_progress_bar"}
        if offline_keys and not self.is_offline:
            raise ArgumentError(min(offline_keys), "is a setting of trainer=offline")
        return self


class EnsembleConfig(Section):
    """The members at each point of the sweeps."""

    size: PositiveInteger = 1
    spread: NonNegativeFloat = 0.1
    blow_up: Annotated[float, make_validator(check_float, exclusive_minimum=1)] = 1000.0
    threads: Annotated[int, make_validator(check_integer, maximum=MAX_THREADS)] | None = None


class PredictiveConfig(Section):
    """The options of `PredictiveController`, which defines their defaults."""

    horizon: PositiveFloat | None = None
    response: PositiveFloat | None = None
    learning: NonNegativeFloat | None = None
    smoothing: PositiveFloat | None = None
    sensor_range: Any = None


class StepTestConfig(Section):
    """The open-loop test from which the controller's model is identified."""

    samples: PositiveInteger
    hold: PositiveFloat


class PIDGainsConfig(Section):
    """Arguments of `PIDController.set_gains`. If all are None, a search finds them."""

    kp: Float | None = None
    ki: Float | None = None
    kd: Float | None = None
    filter_time: PositiveFloat | None = None
    preview: NonNegativeFloat | None = None


class TrialConfig(Section):
    """Output tracking through a dead time. See conf/experiment/dead_time.yaml."""

    plant: Any
    limits: Any
    idle: Any
    quantum: NonNegativeFloat
    substeps: PositiveInteger
    control: Annotated[str, make_choice_validator("predictive", "pid")]
    model: Any
    step_test: StepTestConfig
    fit: Arguments
    predictive: PredictiveConfig
    pid: Arguments
    gains: PIDGainsConfig = Field(default_factory=PIDGainsConfig)


class LoopConfig(RootConfig):
    """The settings of `train`. Building a closed loop needs only the components."""

    VARIABLES: ClassVar[tuple[str, ...]] = ("nodes",)

    plant: Arguments | None = None
    reference: Arguments | None = None
    network: Arguments | None = None
    controller: Arguments | None = None
    law: Arguments | None = None
    delay: Any = None
    coupling: Arguments | None = None
    disturbance: Arguments | None = None

    amplitude: Numbers = 1.0
    lag: NonNegativeFloat = 1.0
    start: Float = 0.0
    surface: Numbers = 5.0
    survey: PositiveFloat = 100.0
    diagnose: Boolean = True
    input: InputConfig = Field(default_factory=InputConfig)
    sensor: SensorConfig = Field(default_factory=SensorConfig)
    noise: NoiseConfig = Field(default_factory=NoiseConfig)
    pinning: PinningConfig = Field(default_factory=PinningConfig)
    change: ChangeConfig = Field(default_factory=ChangeConfig)
    failure: FailureConfig = Field(default_factory=FailureConfig)
    trigger: TriggerConfig = Field(default_factory=TriggerConfig)

    duration: PositiveFloat | None = None
    sample_time: PositiveFloat = 0.01
    seed: Seed = 0
    engine: Annotated[str, make_choice_validator(*ENGINES)] = "auto"
    device: Annotated[str, make_choice_validator("cpu", "cuda")] = "cpu"
    pretrained: PathText | None = None
    resume: PathText | None = None
    checkpoint_every: NonNegativeFloat = 30.0
    figures: Boolean = True
    save_weights: Boolean = True
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    solver: SolverConfig = Field(default_factory=SolverConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    ensemble: EnsembleConfig = Field(default_factory=EnsembleConfig)
    trial: TrialConfig | None = None
    defaults_version: PositiveInteger = 1

    @property
    def solver_options(self) -> dict[str, Any]:
        """The keyword arguments of `Solver` that the config sets."""
        return {**self.solver.get_options(), "engine": self.engine, "seed": self.seed}

    @property
    def sampled_solver_options(self) -> dict[str, Any]:
        """Those that apply to a sampled loop, whose `substeps` replace the section `solver`."""
        return {"engine": self.engine, "seed": self.seed}

    def check_sampling_has_dt(self) -> None:
        """Refuse a setting of `sampling` that has no effect in a simulation without `dt`."""
        for name in ("latency", "quantum", "sensor_range"):
            if self.sampling.dt is None and getattr(self.sampling, name):
                raise ArgumentError(f"sampling.{name}", "needs sampling.dt")


class TrainConfig(LoopConfig):
    """The settings of one simulation."""

    duration: PositiveFloat
