"""The search range of each gain: its default, its validation and its logarithmic coordinates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnn_track.config import LoopConfig
from rnn_track.config.overrides import get_setting
from rnn_track.config.train import TrialConfig
from rnn_track.control.adrc import MAX_EXTENDED_STATES
from rnn_track.control.l1 import MAX_FILTER_ORDER
from rnn_track.errors import ArgumentError, InputError
from rnn_track.mappings import flatten_mapping
from rnn_track.typing import Config
from rnn_track.validation import check_float, check_tensor

AUTO = "auto"
SURFACE_RANGE = (0.3, 100.0)
LAW_GAIN_RANGE = (0.1, 1e5)

type Ranges = dict[str, tuple[float, float]]

_BANDWIDTH_RANGES = {"kp": (0.1, 300.0), "bandwidth": (0.1, 300.0), "input_gain": (0.3, 10.0)}
_CONTROLLER_RANGES: dict[str, Ranges] = {
    "Linear": {"kp": (0.1, 1e3), "ki": (0.1, 1e5), "kd": (1e-3, 10.0), "filter_time": (1e-3, 1.0)},
    "ADRC": _BANDWIDTH_RANGES,
    "L1": _BANDWIDTH_RANGES | {"predictor_gain": (1e-3, 10.0)},
    "Feedforward": {"kp": (0.1, 1e3), "ki": (0.1, 1e5)},
}
_OTHER_CONTROLLER_RANGES: Ranges = {"kp": (0.1, 1e3)}
_PREDICTIVE_RANGES: Ranges = {"learning": (1e-3, 10.0), "smoothing": (1e-4, 1.0)}
_MODEL_FREE_CONTROLLERS = ("Linear", "ADRC", "L1")
_STRUCTURES: dict[str, list[dict[str, Any]]] = {
    "ADRC": [
        {"controller.extended_states": state_count, "controller.reduced_order": reduced_order}
        for reduced_order, max_state_count in ((True, MAX_EXTENDED_STATES), (False, 1))
        for state_count in range(1, max_state_count + 1)
    ],
    "L1": [{"controller.filter_order": order} for order in range(1, MAX_FILTER_ORDER + 1)],
}


class GainSpace:
    """Maps gains to points of the unit cube, shape (gains,), on a log scale within `ranges`."""

    def __init__(self, ranges: Ranges) -> None:
        self._keys = list(ranges)
        self._lows, self._highs = np.array(list(ranges.values())).T

    def encode_gains(self, gains: Mapping[str, float]) -> np.ndarray:
        """Return the point of `gains`, after clipping each to its range."""
        clipped = np.clip([gains[key] for key in self._keys], self._lows, self._highs)
        return np.log(clipped / self._lows) / np.log(self._highs / self._lows)

    def decode_point(self, point: np.ndarray) -> dict[str, float]:
        """Return the gains, rounded to six digits so that the printed values are those that ran."""
        values = self._lows * (self._highs / self._lows) ** point
        return {key: float(f"{value:.6g}") for key, value in zip(self._keys, values, strict=True)}

    def list_edge_keys(self, point: np.ndarray) -> list[str]:
        """Return the gains that lie within 2 % of a bound of their range."""
        return [key for key, x in zip(self._keys, point, strict=True) if abs(x - 0.5) > 0.48]


def get_default_ranges(config: LoopConfig, order: int = 1) -> Ranges:
    """Return (low, high) by dotted key, for the config's controller and law.

    For a plant of `order` 2 the result includes `surface`.
    """
    controller = get_controller_name(config)
    controller_ranges = _CONTROLLER_RANGES.get(controller, _OTHER_CONTROLLER_RANGES)
    ranges = {f"controller.{name}": bounds for name, bounds in controller_ranges.items()}
    if controller not in _MODEL_FREE_CONTROLLERS and "gain" in (config.law or {}):
        ranges["law.gain"] = LAW_GAIN_RANGE
    return ranges | ({"surface": SURFACE_RANGE} if order == 2 else {})


def get_trial_ranges(trial: TrialConfig) -> Ranges:
    """Return (low, high) by dotted key, for the controller of a dead-time experiment."""
    if trial.control == "pid":
        names = [name for name, gain in trial.gains if gain is not None and name in trial.pid]
        return {f"trial.gains.{name}": trial.pid[name] for name in names}
    return {f"trial.predictive.{name}": bounds for name, bounds in _PREDICTIVE_RANGES.items()}


def list_structures(config: LoopConfig) -> list[dict[str, Any]]:
    """Return the overrides of each observer or filter order to try for the config's controller.

    Of the full-order observers only the standard one is listed: the others add more phase lag.
    """
    return _STRUCTURES.get(get_controller_name(config), [{}])


def resolve_auto_ranges(gains: Any, defaults: Ranges, prefix: str = "") -> Any:
    """Replace each "auto" in `gains` by the key's default range, or by None if it has none."""
    if isinstance(gains, Mapping):
        return {
            key: resolve_auto_ranges(value, defaults, f"{prefix}{key}.")
            for key, value in gains.items()
        }
    if isinstance(gains, str) and gains == AUTO:
        return defaults.get(prefix.removesuffix(".")) if prefix else defaults
    return gains


def check_ranges(config: Config, gains: Any, name: str = "gains") -> Ranges:
    """Return the validated (low, high) of each gain by dotted key.

    Args:
        config: The config in which each key must be a number.
        gains: Ranges by dotted or nested key. A range of None is omitted from the result.
        name: The name of `gains` in error messages.
    """
    ranges: Ranges = {}
    for key, bounds in flatten_mapping(gains if isinstance(gains, Mapping) else {}).items():
        if bounds is None:
            continue
        pair = check_tensor(f"{name}.{key}", bounds, exclusive_minimum=0)
        if pair.shape != (2,) or pair[0] >= pair[1]:
            raise ArgumentError(f"{name}.{key}", f"must be [low, high], got {bounds!r}")
        try:
            check_float(key, get_setting(config, key))
        except InputError as error:
            error.add_note(f"To keep the configured value, set {name}.{key}=null")
            raise
        ranges[key] = pair[0].item(), pair[1].item()
    if not ranges:
        raise ArgumentError(name, "must give [low, high] for at least one setting")
    return ranges


def get_controller_name(config: LoopConfig) -> str:
    """Return the last component of controller._target_, such as `ADRC`."""
    return str((config.controller or {}).get("_target_", "")).rpartition(".")[2]
