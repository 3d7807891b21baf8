"""The methods that `compare` runs, and the config sections that each replaces."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from omegaconf import OmegaConf

from rnn_track.config import CONF, FROZEN_LAW, TrainConfig
from rnn_track.config.factory import instantiate_targets
from rnn_track.config.overrides import get_setting
from rnn_track.control import ClosedLoop, Direct, Law
from rnn_track.control.reference import make_batch_arguments
from rnn_track.errors import ArgumentError
from rnn_track.experiment.baselines import BASELINES, make_baseline_config
from rnn_track.experiment.builder import SurveyCache, build_loop
from rnn_track.typing import Config
from rnn_track.validation import check_choice, check_type

METHOD_LABELS = {
    "pi": "PI",
    "pid": "PID, tuned",
    "adrc": "ADRC, tuned",
    "l1": "L1, tuned",
    "offline": "offline, frozen",
    "offline_integral": "offline, frozen + integral",
    "online_gradient": "online, gradient",
    "online_composite": "online, composite",
    "offline_then_online": "offline, then composite",
    "online_least_squares": "online, least squares",
}
PRETRAINED_METHODS = ("offline_integral", "offline_then_online")  # load the network of `offline`
_PD_GAIN_NAMES = ("kp", "kd", "filter_time")


def resolve_methods(names: Sequence[str]) -> list[str]:
    """Return the validated `names` in table order, with `offline` if another needs its fit."""
    if not names:
        raise ArgumentError(
            "methods", f"must list at least one of {', '.join(METHOD_LABELS)}, got {names!r}"
        )
    selected = {check_choice("methods", name, METHOD_LABELS) for name in names}
    if selected.intersection(PRETRAINED_METHODS):
        selected.add("offline")
    return [name for name in METHOD_LABELS if name in selected]


def make_method_sections(
    config: TrainConfig, surveys: SurveyCache, keep_controller: bool
) -> dict[str, Config]:
    """Return, for each method, the top-level sections that it replaces in `config`.

    The baselines have their default gains. `keep_controller` is that of `run_comparison`.
    """
    controller = check_type("controller", config.controller, Mapping[str, Any])
    law = check_type("law", config.law, Mapping[str, Any])
    check_type("law", instantiate_targets(law, "law", {}), Law)  # even if only its gain is used
    laws = {name: _select_law(name, law) for name in ("gradient", "composite", "least_squares")}
    frozen_loop = build_loop(config.source | {"law": FROZEN_LAW}, surveys=surveys)
    frozen_loop.tracker.check_support("compare")
    loop = build_loop(config.source | {"law": laws["composite"]}, surveys=surveys)
    if loop.reference is None or not loop.controller.uses_model:
        raise ArgumentError(
            "controller", "must track with the network: feedforward, direct, lyapunov or pid"
        )

    pd_gains = {name: controller[name] for name in _PD_GAIN_NAMES if name in controller}
    feedforward = _load_group_option("controller", "feedforward")
    pi = _load_group_option("controller", "linear")
    if controller["_target_"] == feedforward["_target_"]:
        feedforward |= controller
        pi |= pd_gains | {"ki": feedforward["ki"]}
        if not keep_controller:
            controller = _load_group_option("controller", "direct") | pd_gains
    else:
        # A gradient law acts as an integrator, so the methods without one get its gain as K_i.
        integral_gain = laws["gradient"]["gain"] * _compute_mean_feature_power(loop)
        pi["ki"] = controller.get("ki", 0.0) + integral_gain
        if isinstance(loop.controller, Direct):
            pi |= pd_gains
            feedforward |= pd_gains

    offline_trainer = {**get_setting(config.source, "trainer"), "freeze": True}
    return {
        **{name: make_baseline_config(name, config.source) for name in BASELINES},
        "pi": {"controller": pi, "law": FROZEN_LAW},
        "offline": {"controller": controller, "law": FROZEN_LAW, "trainer": offline_trainer},
        "offline_integral": {"controller": {**controller, "ki": pi["ki"]}, "law": FROZEN_LAW},
        "online_gradient": {"controller": controller, "law": laws["gradient"]},
        "online_composite": {"controller": controller, "law": laws["composite"]},
        "offline_then_online": {"controller": controller, "law": laws["composite"]},
        "online_least_squares": {"controller": feedforward, "law": laws["least_squares"]},
    }


def _select_law(name: str, configured_law: Config) -> Config:
    """Return `configured_law` if it is of the kind `name`, or else that kind with its gain γ."""
    law = _load_group_option("law", name)
    configured_target = configured_law.get("_target_")
    if law["_target_"] == configured_target:
        return configured_law
    # The gain of least squares is a covariance, which has no counterpart in the other laws.
    least_squares_target = _load_group_option("law", "least_squares")["_target_"]
    if least_squares_target in (law["_target_"], configured_target):
        return law
    return {**law, "gain": configured_law.get("gain", law["gain"])}


def _load_group_option(group: str, name: str) -> dict[str, Any]:
    option = OmegaConf.load(CONF / group / f"{name}.yaml")
    return cast(dict[str, Any], OmegaConf.to_container(option, resolve=True))


def _compute_mean_feature_power(loop: ClosedLoop) -> float:
    """Return the mean of |φ|² along the reference."""
    features = loop.network.compute_features(
        *make_batch_arguments(*loop.sample_operating_region())
    ).detach()
    return round(features.square().sum(-1).mean().item(), 9)
