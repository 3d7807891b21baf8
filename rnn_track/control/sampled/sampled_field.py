"""The common form of sampled loops: a vector field, and a controller in a periodic event."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.discrete_system import DiscreteTimeSystem
from rnn_track.control.sampled.held_controller import HeldController
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.solve import Event, Past
from rnn_track.validation import check_float, check_integer, make_buffer

MAX_DELAY_SAMPLES = 1_000_000
MAX_SUBSTEPS = 10_000
MAX_RECORDED_ROWS = 10_000_000  # in the result of one run
MAX_CONTROLLER_CALLS = 1_000_000_000  # in one run, which then takes hours

_SELECTABLE_OPTIONS = ("engine", "seed", "max_steps")


@contextmanager
def annotate_divergence() -> Iterator[None]:
    """Add the settings of a sampled loop to the solver's advice in a `DivergenceError`."""
    try:
        yield
    except DivergenceError as error:
        error.args = (f"{error} In a sampled loop, lower dt or the gains, or raise substeps.",)
        raise


class SampledField(nn.Module):
    """A continuous plant under a discrete-time controller, as a right-hand side for `Solver`.

    The controller's state and output are parts of the named state whose rate is zero, so the
    output has a zero-order hold. The plant takes `substeps` steps of RK4 per sample.

    Args:
        system: The controller.
        quantum: The quantization step of the measurement, or 0 for none.
        substeps: The number of Runge–Kutta steps per sample.
    """

    def __init__(self, system: DiscreteTimeSystem, quantum: float, substeps: int) -> None:
        super().__init__()
        self.dt = system.dt
        self.substeps = check_integer("substeps", substeps, maximum=MAX_SUBSTEPS)
        quantum = check_float("quantum", quantum, minimum=0)
        self.quantum = make_buffer("quantum", quantum) if quantum else None
        self.controller = HeldController(system)

    @property
    def plant_history(self) -> Tensor:
        """The plant's state at and before t = 0."""
        raise NotImplementedError

    @property
    def start(self) -> float:
        """The time at which control starts."""
        return 0.0

    @property
    def events(self) -> list[Event]:
        """The controller's initialization, and its sample."""
        sample = Event(self._reset_at_sample, period=self.dt)
        if self.controller.can_skip:
            return [sample]
        return [Event(self._reset_at_start, times=[0.0]), sample]

    @property
    def jumps(self) -> list[float]:
        """The times of the field's discontinuities, apart from those that samples cause."""
        raise NotImplementedError

    @property
    def max_delay(self) -> float | None:
        """An upper bound on all lags, or None if none is known."""
        raise NotImplementedError

    def get_solver_options(self, **overrides: Any) -> dict[str, Any]:
        """Return the keywords of `Solver`. `overrides` may set engine, seed and max_steps."""
        for name in overrides.keys() - _SELECTABLE_OPTIONS:
            raise ArgumentError(name, "does not apply to a sampled loop: set its substeps")
        options = {
            "method": "rk4",
            "step_size": self.dt / self.substeps,
            "events": self.events,
            "jumps": self.jumps,
            "max_delay": self.max_delay,
            "max_steps": 1e18,  # the callers limit the number of samples
        }
        return options | {name: value for name, value in overrides.items() if value is not None}

    def history(self, plant: Tensor | None = None) -> StateDict:
        """Return the named state before t = 0, with the plant at `plant` or `plant_history`."""
        raise NotImplementedError

    def forward(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the time derivative of each state of `history`."""
        rates = self.compute_rates(t, state, past)
        return rates | {name: torch.zeros_like(state[name]) for name in state if name not in rates}

    def compute_input_delay(self) -> Tensor:
        """Return the time from a sample until its command arrives, a scalar or one per input."""
        raise NotImplementedError

    def compute_rates(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the rates of the parts that are not held."""
        raise NotImplementedError

    def sample_inputs(self, t: Tensor, state: StateDict, past: Past) -> tuple[StateDict, StateDict]:
        """Return the controller's inputs at the sample time `t`, and the parts to hold."""
        raise NotImplementedError

    def update_actuator(self, state: StateDict, controller_parts: StateDict) -> StateDict:
        """Return the parts that depend on the controller's new output."""
        return {}

    def observe(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the signals that a run records."""
        raise NotImplementedError

    def select_controller_state(self, state: Mapping[str, Tensor]) -> StateDict:
        """Return the controller's part of the named `state`, under the controller's names."""
        return self.controller.select_state(state)

    def quantize_measurement(self, measurement: Tensor) -> Tensor:
        """Round to the nearest multiple of `quantum`."""
        if self.quantum is None:
            return measurement
        return self.quantum * (measurement / self.quantum).round()

    def _reset_at_start(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        inputs, _ = self.sample_inputs(t, state, past)
        return self.controller.initialize_parts(t, inputs)

    def _reset_at_sample(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        # Dividing by the rate keeps round times exact, so a step at such a time is not missed.
        t = (t / self.dt).round() / (1 / self.dt)
        inputs, sensor_parts = self.sample_inputs(t, state, past)
        controller_parts = self.controller.update_parts(t, inputs, state, past)
        return sensor_parts | controller_parts | self.update_actuator(state, controller_parts)
