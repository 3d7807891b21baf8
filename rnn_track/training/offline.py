"""Fit a model to a recording by backpropagation through the solver."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rnn_track.control import Actuator, ClosedLoop, LearnedPlant
from rnn_track.errors import ArgumentError, InputError
from rnn_track.systems.delays import Constant, Gamma
from rnn_track.systems.fractional import check_ordinary_system
from rnn_track.systems.plant import enter_solver_context
from rnn_track.training.checkpoints import freeze_delay
from rnn_track.training.parametrizations import (
    LogParametrization,
    RelativeParametrization,
    WhitenedParametrization,
)
from rnn_track.training.recording import Recording
from rnn_track.training.shooting import ShootingLoss
from rnn_track.validation import check_argument_types, check_choice, check_float, check_integer

_MODEL_PREFIX = "field.model."  # of the model's parameter names in `ShootingLoss`
_MAX_COUNT = 10**9


class OfflineFitResult(NamedTuple):
    """The result of `fit` and `fit_network`.

    Attributes:
        validation_loss: The lowest validation loss, which is that of the fitted parameters.
        epochs: The number of epochs of both stages.
    """

    validation_loss: float
    epochs: int


@check_argument_types
def fit_network(
    loop: ClosedLoop,
    recording: Recording,
    learn: Sequence[str] = ("weights", "features"),
    **options: Any,
) -> OfflineFitResult:
    """Fit the network of `loop` to a recording, in place.

    Args:
        loop: The loop whose network is fitted.
        recording: The measured states and inputs of its plant.
        learn: The parameters to fit: any of `weights` (Ŵ, and the inner weights that would adapt
            online), `features` (all hidden layers and centres) and `lags` (the features' constant
            delays).
        **options: Keywords of `fit`.

    Returns:
        The validation loss and the number of epochs.
    """
    check_fit_options(learn=learn)
    check_ordinary_system(loop.plant, "trainer=offline")
    network = copy.deepcopy(loop.network).requires_grad_(False)
    if "weights" in learn:
        network.weights.requires_grad_()
        if network.adaptive_layer is not None:
            network.adaptive_layer.requires_grad_()
    if "features" in learn:
        network.maps.requires_grad_()
    delays = {}
    if "lags" in learn:
        delays = {
            f"maps.{name}": module
            for name, module in network.maps.named_modules()
            if isinstance(module, Constant) and module.longest > 0
        }
        if not delays:
            raise ArgumentError("learn", "lists lags, but the features have no constant delay")
    for delay in delays.values():
        delay.lag = nn.Parameter(delay.lag.clone())

    actuator = loop.actuator
    if not actuator.batched:  # evaluate G(x)u once, at the measured states
        with enter_solver_context():
            effects = actuator.compute_effect(recording.states, recording.inputs)
        recording = Recording(recording.states, effects, recording.sample_time)
        actuator = Actuator(tuple(effects.shape[1:]))
    result = fit(LearnedPlant(network, actuator), recording, **options)

    for name, delay in delays.items():
        freeze_delay(loop.network.get_submodule(name), delay.lag)  # type: ignore[arg-type]
    loop.network.load_state_dict(loop.network.state_dict() | network.state_dict())
    return result


@check_argument_types
def fit(
    model: nn.Module,
    recording: Recording,
    *,
    steps: int = 10,
    skip: float = 0.05,
    validation: float = 0.2,
    batch_size: int = 128,
    adam_epochs: int = 5,
    learning_rate: float = 0.03,
    lbfgs_iterations: int = 10,
    patience: int = 5,
    ridge: float = 1e-6,
    seed: int = 0,
    engine: str = "auto",
    folder: str | Path | None = None,
    resume: bool = False,
    trainer: Mapping[str, Any] | None = None,
) -> OfflineFitResult:
    """Fit the parameters of `model` that require a gradient, in place, by multiple shooting.

    Args:
        model: A plant `model(t, x, past, u)` that accepts a batch: t has shape (batch,), and x
            and u have a leading batch axis.
        recording: The measured states and inputs.
        steps: The number of RK4 steps in a segment. A step spans two samples.
        skip: The fraction at the start of the recording that serves only as history.
        validation: The fraction of the segments, at the end, that is held out for validation.
        batch_size: The number of segments in a minibatch of Adam.
        adam_epochs: The maximum number of epochs of Adam, which precedes L-BFGS.
        learning_rate: Adam's learning rate.
        lbfgs_iterations: The number of L-BFGS iterations in an epoch.
        patience: A stage stops early after this many epochs without a 1 % improvement.
        ridge: The regularization of a network's feature covariance, relative to its trace.
        seed: The seed of the shuffling.
        engine: The solver's engine.
        folder: The output directory for TensorBoard events and a checkpoint, or None.
        resume: Whether to continue from the checkpoint in `folder`.
        trainer: Keywords of Lightning's Trainer.

    Returns:
        The validation loss and the number of epochs.
    """
    # Imported here, since Lightning takes a second to load.
    from rnn_track.training.module import (
        DIVERGED_LOSS,
        OptimizerSchedule,
        SegmentData,
        ShootingModule,
    )
    from rnn_track.training.trainer import run_trainer

    check_ordinary_system(model, "fit")
    if any(isinstance(module, Gamma) for module in model.modules()):
        raise InputError("The model has a gamma kernel, whose states a recording does not contain")
    schedule = OptimizerSchedule(adam_epochs, learning_rate, lbfgs_iterations, patience)
    check_fit_options(
        skip=skip, validation=validation, batch_size=batch_size, ridge=ridge, **vars(schedule)
    )
    loss = ShootingLoss(copy.deepcopy(model), recording, steps, skip, engine)
    # Validate on the end: interleaved segments would share their history with training segments.
    segments = range(len(loss))
    validation_count = max(1, round(validation * len(segments)))
    training_segments = segments[:-validation_count]
    data = SegmentData(training_segments, segments[-validation_count:], batch_size, seed)
    parametrizations = _make_parametrizations(loss, training_segments, float(ridge))
    module = ShootingModule(loss, parametrizations, schedule)
    loss.requires_grad_(False)

    run_trainer(module, data, None if folder is None else Path(folder), resume, trainer or {})
    if module.best_loss.isfinite() and module.best_loss >= DIVERGED_LOSS:
        raise ArgumentError(
            "steps",
            "is too large for this model, which diverged within a segment in every epoch. "
            "Lower it or the recording's sample_time, or raise ridge",
        )
    module.restore_best_parameters()
    with torch.no_grad():
        for name, value in module.compute_model_parameters().items():
            model.get_parameter(name.removeprefix(_MODEL_PREFIX)).copy_(value)
    return OfflineFitResult(float(module.best_loss), int(module.epochs))


def get_learned_lags(network: nn.Module) -> list[float]:
    """Return the delays that a fit has set, in the order of the features."""
    return [float(lag) for name, lag in network.state_dict().items() if name.endswith(".lag")]


def check_fit_options(**options: Any) -> None:
    """Validate keywords of `fit_network`, as far as that is possible without the recording."""
    for name, value in options.items():
        if name in _OPTION_VALIDATORS:
            _OPTION_VALIDATORS[name](name, value)


def _check_parameter_groups(name: str, groups: Any) -> None:
    if not isinstance(groups, list | tuple) or not groups:
        raise ArgumentError(name, f"must be a list such as [weights, lags], got {groups!r}")
    for group in groups:
        check_choice(name, group, ("weights", "features", "lags"))


_OPTION_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "learn": _check_parameter_groups,
    "skip": partial(check_float, minimum=0, maximum=0.9),
    "validation": partial(check_float, exclusive_minimum=0, maximum=0.9),
    "adam_epochs": partial(check_integer, minimum=0, maximum=_MAX_COUNT),
    **dict.fromkeys(("learning_rate", "ridge"), partial(check_float, exclusive_minimum=0)),
    **dict.fromkeys(
        ("steps", "batch_size", "lbfgs_iterations", "patience"),
        partial(check_integer, maximum=_MAX_COUNT),
    ),
}


@torch.no_grad()
def _make_parametrizations(
    loss: ShootingLoss, training_segments: range, ridge: float
) -> dict[str, RelativeParametrization]:
    model = loss.field.model
    lag_ids = {id(module.lag) for module in model.modules() if isinstance(module, Constant)}
    parametrizations: dict[str, RelativeParametrization] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = LogParametrization if id(parameter) in lag_ids else RelativeParametrization
            parametrizations[_MODEL_PREFIX + name] = kind(parameter)
    if not parametrizations:
        raise ArgumentError("model", "has no parameter that requires a gradient")
    if isinstance(model, LearnedPlant) and model.network.weights.requires_grad:
        network = model.network
        derivatives, arguments = loss.estimate_derivatives(torch.tensor(training_segments))
        features = network.compute_features(arguments.t, arguments.x, arguments.past)
        residuals = network.select_outputs(derivatives - model(*arguments).view_as(derivatives))
        parametrizations[f"{_MODEL_PREFIX}network.weights"] = WhitenedParametrization(
            network.weights, features.unflatten(0, derivatives.shape[:2]), residuals, ridge
        )
    return parametrizations
