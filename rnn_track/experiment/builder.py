"""Construction of a `ClosedLoop` from a config."""

from typing import Any

from torch import Tensor, nn

from rnn_track.config import LoopConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.factory import call_target, instantiate_targets, seed_generators_from_name
from rnn_track.config.overrides import merge_arguments
from rnn_track.control import Change, ClosedLoop, Failure, Frozen, Identifier, Noise, Trigger
from rnn_track.errors import ArgumentError, InputError
from rnn_track.networks import Model
from rnn_track.systems import Coupling, Graph, Signal
from rnn_track.systems.coupling import select_pinned_nodes
from rnn_track.systems.delays import Delay
from rnn_track.systems.plant import get_input_shape, resolve_initial_state
from rnn_track.typing import Config, get_signature
from rnn_track.validation import check_integer, check_tensor, check_type

type SurveyCache = dict[str, tuple[Tensor, Tensor]]


def build_loop(
    config: Config | LoopConfig, plant: nn.Module | None = None, surveys: SurveyCache | None = None
) -> ClosedLoop:
    """Return the closed loop that a config of `train` describes.

    Args:
        config: A resolved config without sweeps, as `rnn_track.cli.plain` returns it.
        plant: Replaces the config's plant.
        surveys: A dict shared between calls, so that an unchanged reference system is simulated
            only once.
    """
    config = parse_config(LoopConfig, config)
    check_type("plant", plant, nn.Module | None)
    check_type("surveys", surveys, SurveyCache | None)
    if plant is None and config.plant is None:
        raise InputError("config has no plant: compose it from conf/train.yaml")
    seed = config.seed
    # Other groups hold copies of `delay`, so check it first, under the key that the user set.
    check_type("delay", instantiate_targets(config.delay, "delay", {}), Delay | float | None)
    coupling = instantiate_targets(config.coupling or None, "coupling", {"seed": seed})
    check_type("coupling", coupling, Coupling | None)

    with seed_generators_from_name(
        f"plant {seed}"
    ):  # the same draws, so that a change keeps random parameters
        change = _build_change(config, coupling, has_custom_plant=plant is not None)
    history = None
    if plant is None:
        with seed_generators_from_name(f"plant {seed}"):
            plant, history = _build_system(config.plant, "plant", coupling, {})
    else:
        plant = _replicate_system_on_graph(plant, "plant", coupling)
    x = resolve_initial_state(plant, history, "plant.history")
    order = check_integer("plant.order", getattr(plant, "order", 1), maximum=2)
    coupling = plant.coupling if isinstance(plant, Graph) else None
    state_arguments = {"size": x.shape[-1], "seed": seed}
    output_arguments = {"size": x.shape[-1] // order, "seed": seed}
    with seed_generators_from_name(f"reference {seed}"):
        reference, reference_history = _build_system(
            config.reference, "reference", coupling, output_arguments
        )

    network = instantiate_targets(
        config.network, "network", state_arguments, coupling=coupling, order=order
    )
    check_type("network", network, Model)
    input_arguments = {"size": get_input_shape(plant, x)[-1], "seed": seed}
    controller = instantiate_targets(config.controller, "controller", input_arguments, order=order)
    noise = _build_noise(config, x.shape)
    survey_duration = config.survey
    if config.duration is not None:
        _check_event_times(config, config.duration)
        if isinstance(controller, Identifier):  # it surveys the plant itself
            survey_duration = min(survey_duration, config.duration)
    law = instantiate_targets(config.law, "law", {})
    survey_key = _get_survey_key(config, plant)
    loop = ClosedLoop(
        plant,
        reference,
        network,
        controller,
        law if getattr(controller, "uses_model", True) else Frozen(),
        plant_history=x,
        reference_history=reference_history,
        input_limit=config.input.limit,
        input_gain=None if config.input.gain == 1 else config.input.gain,
        input_lag=config.input.lag,
        input_delay=config.input.delay,
        sensor_delay=config.sensor.delay,
        sensor_filter=config.sensor.filter,
        disturbance=instantiate_targets(
            config.disturbance or None, "disturbance", output_arguments
        ),
        noise=noise,
        change=change,
        pinned=_select_pinned_nodes(config, coupling),
        cached_survey=(surveys or {}).get(survey_key),
        failure=_build_failure(config, network),
        trigger=_build_trigger(config),
        start=config.start,
        surface=config.surface,
        survey=survey_duration,
        diagnose=config.diagnose,
    )
    if noise is not None and config.noise.percent:
        _scale_noise_to_reference(noise, loop)
    uses_survey = (network.has_auto_scale or config.noise.percent) and loop.source is not None
    if surveys is not None and uses_survey and survey_key not in surveys:
        surveys.clear()  # a survey of a large graph is large
        surveys[survey_key] = loop.sample_operating_region()
    return loop


def _build_system(
    section: Config | None, key: str, coupling: Coupling | None, offered: Config
) -> tuple[nn.Module, Any]:
    """Return a plant or reference, and the history that its section sets."""
    if section is None or "_target_" not in section:
        raise ArgumentError(
            key, f"must be an option of its group or have a _target_, got {section!r}"
        )
    arguments = {name: value for name, value in section.items() if name != "history"}
    if "nodes" in section:
        offered = {**offered, "coupling": coupling}
    system = check_type(key, instantiate_targets(arguments, key, {}, **offered), nn.Module)
    history = section.get("history")
    if isinstance(system, Signal) and key == "reference":
        return system, history
    if history is not None and getattr(system, "history", None) is None:
        state: Tensor = resolve_initial_state(system, history, f"{key}.history")
        system.history = state if coupling is None or state.ndim == 1 else state[0]
    return _replicate_system_on_graph(system, key, coupling), history


def _replicate_system_on_graph(system: nn.Module, key: str, coupling: Coupling | None) -> nn.Module:
    """With a coupling, return the graph that has `system` at every node."""
    try:
        get_signature(system.forward).bind("t", "x", "past", "u")
    except TypeError:
        raise ArgumentError(key, "needs a method forward(self, t, x, past, u)") from None
    if coupling is None or isinstance(system, Graph):
        return system
    return call_target(Graph, key, {"nodes": [system], "coupling": coupling})


def _build_change(
    config: LoopConfig, coupling: Coupling | None, has_custom_plant: bool
) -> Change | None:
    section = config.change.plant
    if config.change.at is None:
        return None
    if not section:
        raise ArgumentError("change.plant", "must say what changes, as in +change.plant.rho=35")
    if "_target_" not in section and has_custom_plant:
        raise ArgumentError("change.plant", "needs a _target_ when the plant is passed from Python")
    plant, _ = _build_system(merge_arguments(config.plant, section), "change.plant", coupling, {})
    return call_target(Change, "change", {"plant": plant, "at": config.change.at})


def _build_failure(config: LoopConfig, network: Model) -> Failure | None:
    if config.failure.at is None:
        return None
    arguments = dict(config.failure) | {"neurons": network.count, "seed": config.seed}
    return call_target(Failure, "failure", arguments)


def _build_trigger(config: LoopConfig) -> Trigger | None:
    if config.trigger.threshold is None:
        return None
    return call_target(Trigger, "trigger", dict(config.trigger))


def _build_noise(config: LoopConfig, shape: tuple[int, ...]) -> Noise | None:
    """With noise.percent, the result still needs `_scale_noise_to_reference`."""
    std = config.noise.percent / 100 or config.noise.std
    if std is None or not check_tensor("noise.std", std).any():
        return None
    arguments = {"shape": shape, "std": std, "interval": config.noise.interval, "seed": config.seed}
    return call_target(Noise, "noise", arguments)


def _scale_noise_to_reference(noise: Noise, loop: ClosedLoop) -> None:
    _, reference = loop.sample_operating_region()
    noise.std.mul_(reference.square().mean(0).sqrt())
    if not noise.std.all():
        raise ArgumentError(
            "noise.percent",
            "would give no noise on a component whose reference stays at 0: set noise.std instead",
        )


def _check_event_times(config: LoopConfig, duration: float) -> None:
    for key, time in (("change.at", config.change.at), ("failure.at", config.failure.at)):
        if time is not None and time >= duration:
            raise ArgumentError(key, f"must be below duration, {duration:g}, got {time:g}")


def _get_survey_key(config: LoopConfig, plant: nn.Module) -> str:
    """Identify the settings that the reference depends on. A graph plant supplies its coupling."""
    graph_section = config.plant if isinstance(plant, Graph) else None
    return repr([config.reference, config.coupling, config.seed, config.survey, graph_section])


def _select_pinned_nodes(config: LoopConfig, coupling: Coupling | None) -> Tensor | None:
    pinning = config.pinning
    if pinning.nodes is None and pinning.fraction is None:
        return None
    if coupling is None:
        key = "pinning.fraction" if pinning.nodes is None else "pinning.nodes"
        raise ArgumentError(key, "needs a graph: choose a coupling")
    arguments = dict(pinning) | {"coupling": coupling, "seed": config.seed}
    return call_target(select_pinned_nodes, "pinning", arguments)
