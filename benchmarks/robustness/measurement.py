"""Run one controller on one plant, for every reference, seed and condition."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.robustness.cases import REFERENCES, make_reference
from rnn_track.analysis import detect_divergence
from rnn_track.config import TrainConfig
from rnn_track.config.overrides import apply_overrides
from rnn_track.control import ClosedLoop
from rnn_track.errors import DivergenceError
from rnn_track.experiment import build_loop
from rnn_track.experiment.conditions import HARDWARE_CONDITIONS
from rnn_track.experiment.shared_loop import HardwareSettings, SharedLoop, copy_tensors

MAX_LATENCY = 0.128
BISECTION_COUNT = 7
# These give the loop every buffer that a condition sets. Its noise.std is that of 1 % noise.
_HARDWARE_OVERRIDES = {
    "sampling.dt": 0.01,
    "input.gain": 2.0,
    "input.lag": 0.01,
    "noise.percent": 1.0,
    "diagnose": False,
}


class ErrorMetrics(NamedTuple):
    """Metrics of |e|. All are infinite if the run diverged."""

    rms: float = math.inf  # over the last quarter
    final_peak: float = math.inf  # over the last quarter
    peak: float = math.inf  # over the whole run


def count_outputs(config: dict[str, Any]) -> int:
    return build_loop(config).network.outputs


class ConditionSimulator:
    """Simulates every seed and condition of one kind of reference, with one compilation."""

    def __init__(self, config: dict[str, Any], reference_kind: str) -> None:
        self._config = apply_overrides(config, _HARDWARE_OVERRIDES)
        self._reference_kind = reference_kind
        self._output_count = count_outputs(config)
        loop = self._build_loop(0)
        self._shared_loop = SharedLoop(loop, TrainConfig.from_mapping(self._config))
        self._noise_std = loop.process.noise.std.clone()

    def set_seed(self, seed: int) -> None:
        """Use the reference and the noise of `seed`."""
        source = self._build_loop(seed)
        copy_tensors(source, self._shared_loop.loop)
        self._noise_std = source.process.noise.std

    def measure_errors(self, condition: dict[str, Any]) -> ErrorMetrics:
        """Simulate the loop under `condition`, which has overrides by dotted key."""
        hardware = HardwareSettings(
            latency=condition.get("sampling.latency", 0.0),
            input_gain=condition.get("input.gain"),
            input_lag=condition.get("input.lag"),
            noise_std=self._noise_std * condition.get("noise.percent", 0.0),
        )
        try:
            signals = self._shared_loop.simulate_hardware(hardware)
        except DivergenceError:
            return ErrorMetrics()
        signals = {name: signal[:-1] for name, signal in signals.items()}  # t < duration
        if detect_divergence(signals):
            return ErrorMetrics()
        error = np.linalg.norm(signals["plant"] - signals["reference"], axis=-1)
        final_error = error[3 * len(error) // 4 :]
        rms = math.sqrt(np.mean(final_error**2))
        return ErrorMetrics(rms, float(final_error.max()), float(error.max()))

    def find_failure_latency(self) -> float:
        """Bisect, to 1 ms, for the latency at which the run diverges."""
        low = 0.0
        high = MAX_LATENCY
        for _ in range(BISECTION_COUNT):
            middle = (low + high) / 2
            if math.isinf(self.measure_errors({"sampling.latency": middle}).rms):
                high = middle
            else:
                low = middle
        return (low + high) / 2

    def _build_loop(self, seed: int) -> ClosedLoop:
        reference = make_reference(self._reference_kind, self._config, self._output_count, seed)
        return build_loop(self._config | {"seed": seed, "reference": reference})


def measure_controller(config: dict[str, Any], seeds: Iterable[int]) -> dict[str, list]:
    """Return "errors" by (reference, seed, condition), and the failure latency by seed."""
    errors = []
    margins = []
    for kind in REFERENCES:
        simulator = ConditionSimulator(config, kind)
        errors.append([])
        for seed in seeds:
            simulator.set_seed(seed)
            errors[-1].append(list(map(simulator.measure_errors, HARDWARE_CONDITIONS.values())))
            if kind == "aperiodic":
                margins.append(simulator.find_failure_latency())
    return {"errors": errors, "margins": margins}
