"""One compiled closed loop that simulates many hardware settings by overwriting its buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.config import TrainConfig
from rnn_track.control import ClosedLoop
from rnn_track.control.sampled import SampledLoop
from rnn_track.solve import Solver
from rnn_track.training.samples import count_samples, make_sample_times

NEGLIGIBLE_LAG = 1e-12  # represents input.lag=0 in a sampled loop that has an actuator state
MAX_SOLVER_STEPS_PER_SAMPLE = 100  # a continuous run that needs more has failed


class HardwareSettings(NamedTuple):
    """The settings that can change without a compilation. None is ideal hardware."""

    latency: float = 0.0
    input_gain: Tensor | float | None = None
    input_lag: Tensor | float | None = None
    noise_std: Tensor | None = None


class SharedLoop:
    """A closed loop that is compiled on first use, and simulated with its current tensors.

    Args:
        loop: It must have an input gain, an actuator lag and noise if any run sets them.
        config: Supplies the duration, and the sampling or solver options.
    """

    def __init__(self, loop: ClosedLoop, config: TrainConfig) -> None:
        self.loop = loop
        self._config = config
        self._times = make_sample_times(config.duration, config.sample_time)
        self._sampled_loop: SampledLoop | None = None
        self._solver: Solver | None = None

    @torch.no_grad()
    def simulate_hardware(self, hardware: HardwareSettings) -> Mapping[str, np.ndarray]:
        """Run from t = 0 with `hardware`, and return the signals of `ClosedLoop.simulate`."""
        process = self.loop.process
        _assign_buffer(process.input_gain, hardware.input_gain, 1.0)
        _assign_buffer(process.input_lag, hardware.input_lag, NEGLIGIBLE_LAG)
        if process.noise is not None:
            _assign_buffer(process.noise.std, hardware.noise_std, 0.0)
        if self._config.sampling.dt is None:
            return self._simulate_continuous()
        return self._simulate_sampled(self._config.sampling.dt, hardware.latency)

    def _simulate_sampled(self, dt: float, latency: float) -> Mapping[str, np.ndarray]:
        if self._sampled_loop is None:
            self._sampled_loop = SampledLoop(self.loop, **dict(self._config.sampling))
        self._sampled_loop.reset(latency)
        row_count = count_samples(self._config.duration, dt)
        return self._sampled_loop.run(row_count, record_weights=False)

    def _simulate_continuous(self) -> Mapping[str, np.ndarray]:
        loop = self.loop
        if self._solver is None:
            max_steps = MAX_SOLVER_STEPS_PER_SAMPLE * max(len(self._times), 1000)
            options = loop.get_solver_options(**self._config.solver_options)
            options.setdefault("max_steps", max_steps)
            self._solver = Solver(loop, observe=loop.observe, **options)
        signals: Any = self._solver(loop.history(), self._times)
        return {name: signal.numpy() for name, signal in (signals | {"t": self._times}).items()}


def get_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by dotted name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


@torch.no_grad()
def copy_tensors(source: nn.Module, target: nn.Module) -> None:
    """Overwrite the parameters and buffers of `target` in place, without a compilation."""
    source_tensors = get_tensors(source)
    for name, tensor in get_tensors(target).items():
        tensor.copy_(source_tensors[name])


def _assign_buffer(buffer: Tensor | None, value: Tensor | float | None, default: float) -> None:
    if buffer is not None:
        buffer[...] = default if value is None else value
