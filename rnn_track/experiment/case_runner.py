"""Simulation of cases with changing gains, with one compilation for each loop structure.

A case is the config of one run under one condition.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rnn_track.analysis import detect_divergence
from rnn_track.config import TrainConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.factory import instantiate_targets
from rnn_track.config.overrides import Overrides, apply_overrides, get_setting
from rnn_track.config.sweeps import find_sweeps
from rnn_track.control import ADRC, L1, ClosedLoop, Linear
from rnn_track.control.sampled.gains import check_sample_time
from rnn_track.errors import ArgumentError, DivergenceError, InputError
from rnn_track.experiment.builder import SurveyCache, build_loop
from rnn_track.experiment.conditions import annotate_condition_error
from rnn_track.experiment.gain_ranges import Ranges
from rnn_track.experiment.shared_loop import HardwareSettings, SharedLoop, copy_tensors, get_tensors
from rnn_track.training.checkpoints import load_network
from rnn_track.typing import Config
from rnn_track.validation import check_float


class Case(NamedTuple):
    """The name of a condition, and the overrides that turn the base config into the case's."""

    condition: str
    overrides: Overrides


class CaseResult(NamedTuple):
    """The metrics of one run, as docs/runs.md defines them. After a failure they are infinite."""

    rms_error: float = math.inf
    peak_control: float = math.inf
    control_effort: float = math.inf
    control_energy: float = math.inf
    failure: str | None = None


class CaseRunner:
    """Runs any of `cases` with changed gains.

    Cases that differ only in sampling.latency, input.gain, input.lag and noise share one compiled
    loop. Each run overwrites that loop's buffers.

    Args:
        config: The base config, a resolved config of `train`.
        cases: The overrides of each case.
        plant: Replaces the plant of every case, as in `build_loop`.
        window: The final fraction of a run over which the RMS values are taken.
    """

    def __init__(
        self,
        config: Config,
        cases: Sequence[Case],
        plant: nn.Module | None = None,
        window: float = 0.25,
    ) -> None:
        self._window = check_float("window", window, exclusive_minimum=0, maximum=1)
        self._hardware: list[HardwareSettings] = []
        configs = []
        indices_by_structure: dict[str, list[int]] = {}
        surveys: SurveyCache = {}
        for index, case in enumerate(cases):
            with annotate_condition_error(case.condition):
                case_config = parse_case_config(apply_overrides(config, case.overrides))
                loop = build_loop(case_config, plant, surveys)
                case_config.check_sampling_has_dt()
                structure_key = _compute_structure_key(case_config, loop)
            configs.append(case_config)
            self._hardware.append(_get_hardware_settings(case_config, loop))
            indices_by_structure.setdefault(structure_key, []).append(index)
        self._loops: dict[int, _TunableLoop] = {}
        for indices in indices_by_structure.values():
            hardware = [self._hardware[index] for index in indices]
            self._loops |= dict.fromkeys(
                indices, _TunableLoop(configs[indices[0]], hardware, plant)
            )

    def check_gains_are_tunable(self, ranges: Ranges) -> None:
        """Raise `InputError` unless each key changes the controller's tensors and nothing else."""
        self._loops[0].check_gains_are_tunable(ranges)

    def run_case(self, index: int, gains: Mapping[str, float]) -> CaseResult:
        """Simulate `cases[index]` with `gains`, which are overrides by dotted key."""
        loop = self._loops[index]
        if reason := loop.set_gains(gains):
            return CaseResult(failure=reason)
        try:
            signals = loop.shared_loop.simulate_hardware(self._hardware[index])
        except DivergenceError as error:
            return CaseResult(failure=str(error))
        if reason := detect_divergence(signals, loop.shared_loop.loop):
            return CaseResult(failure=reason)
        return _compute_metrics(signals, self._window)


class _TunableLoop:
    """A `SharedLoop` with replaceable gains and the union of the states that `hardware` needs."""

    def __init__(
        self, config: TrainConfig, hardware: Sequence[HardwareSettings], plant: nn.Module | None
    ) -> None:
        self._source = apply_overrides(config.source, _make_hardware_overrides(hardware))
        self._source["diagnose"] = False
        self._dt = config.sampling.dt
        self._plant = plant
        self._surveys: SurveyCache = {}
        self._gains: dict[str, float] = {}
        self.shared_loop = SharedLoop(self._build_loop({}), config)

    def check_gains_are_tunable(self, ranges: Ranges) -> None:
        expected_shapes = _get_shapes(self.shared_loop.loop.tracker)
        for key, bounds in ranges.items():
            low, high = (self._build_loop({key: bound}).tracker for bound in bounds)
            if not _get_shapes(low) == _get_shapes(high) == expected_shapes:
                raise ArgumentError(
                    key, "changes the controller's structure, so it cannot be tuned"
                )
            high_tensors = get_tensors(high)
            if all(tensor.equal(high_tensors[name]) for name, tensor in get_tensors(low).items()):
                raise ArgumentError(
                    key,
                    "has no effect on the controller's gains, so it cannot be tuned under "
                    "conditions",
                )

    @torch.no_grad()
    def set_gains(self, gains: Mapping[str, float]) -> str | None:
        """Copy the gains into the loop. Return the reason if sampling.dt is too long for them."""
        tracker = self.shared_loop.loop.tracker
        if gains != self._gains:
            if self._has_only_model_free_gains(gains):  # several times faster than a whole loop
                source = apply_overrides(self._source, gains)
                controller = instantiate_targets(
                    get_setting(source, "controller"), "controller", {}
                )
                copy_tensors(controller, tracker.controller)
                surface = get_setting(source, "surface")
                tracker.surface[...] = torch.as_tensor(surface, dtype=torch.float64)
            else:
                copy_tensors(self._build_loop(gains).tracker, tracker)
            self._gains = dict(gains)
        if self._dt is not None:
            try:
                check_sample_time(tracker, self._dt)
            except InputError as error:
                return str(error)
        return None

    def _has_only_model_free_gains(self, gains: Mapping[str, float]) -> bool:
        is_built_in = type(self.shared_loop.loop.controller) in (Linear, ADRC, L1)
        return is_built_in and all(
            key == "surface" or key.startswith("controller.") for key in gains
        )

    def _build_loop(self, gains: Mapping[str, float]) -> ClosedLoop:
        config = parse_config(TrainConfig, apply_overrides(self._source, gains))
        loop = build_loop(config, self._plant, self._surveys)
        if config.pretrained is not None and loop.controller.uses_model:
            load_network(loop.network, config.pretrained)
        if config.trainer.freeze:
            loop.tracker.inner_law = None
        return loop


def parse_case_config(config: Config) -> TrainConfig:
    """Validate a config that must describe one closed loop with no offline fit."""
    for key, _ in find_sweeps(config):
        raise ArgumentError(key, "is a grid or distribution: list its values as conditions instead")
    parsed = parse_config(TrainConfig, config)
    if parsed.trial is not None:
        raise ArgumentError("conditions", "need an experiment with state feedback, not a trial")
    if parsed.trainer.is_offline:
        raise ArgumentError("trainer", "must be online under conditions. Pass a fit as pretrained")
    return parsed


def _get_hardware_settings(config: TrainConfig, loop: ClosedLoop) -> HardwareSettings:
    process = loop.process
    noise_std = None if process.noise is None else process.noise.std
    return HardwareSettings(
        config.sampling.latency, process.input_gain, process.input_lag, noise_std
    )


def _make_hardware_overrides(hardware: Sequence[HardwareSettings]) -> Overrides:
    """Return overrides that give a loop every buffer that any entry of `hardware` sets."""
    overrides: dict[str, Any] = {}
    for settings in hardware:
        if settings.input_gain is not None:
            overrides["input.gain"] = np.asarray(settings.input_gain).tolist()
        if settings.input_lag is not None:
            overrides["input.lag"] = float(settings.input_lag)
        if settings.noise_std is not None:
            overrides |= {"noise.percent": 0.0, "noise.std": settings.noise_std.tolist()}
    return overrides


def _compute_structure_key(config: TrainConfig, loop: ClosedLoop) -> str:
    """Return a string that is equal for the cases that can share a compiled loop."""
    ideal_hardware = {"input.gain": 1.0, "noise.percent": 0.0, "noise.std": None}
    if config.sampling.dt is not None:  # a negligible lag makes a continuous loop stiff
        ideal_hardware |= {"sampling.latency": 0.0, "input.lag": 0.0}
    # A law may have additional states when the measurement is noisy.
    has_noisy_law = loop.controller.uses_model and loop.process.noise is not None
    return repr((apply_overrides(config.source, ideal_hardware), has_noisy_law))


def _get_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in get_tensors(module).items()}


def _compute_metrics(signals: Mapping[str, np.ndarray], window: float) -> CaseResult:
    t = signals["t"]
    start = t.searchsorted((1 - window) * t[-1])
    error = signals["plant"][start:] - signals["reference"][start:]
    control = signals["control"].reshape(len(t), -1)
    squared_effort = np.einsum("tk,tk->t", control, control)
    return CaseResult(
        rms_error=math.sqrt(np.square(error).sum() / len(error)),
        peak_control=math.sqrt(squared_effort.max()),
        control_effort=math.sqrt(squared_effort[start:].mean()),
        control_energy=float(np.trapezoid(squared_effort, t)),
    )
