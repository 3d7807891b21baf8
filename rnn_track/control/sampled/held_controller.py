"""A `DiscreteTimeSystem` as the reset of an event, with its state in held parts of a solver's."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.discrete_system import DiscreteTimeSystem
from rnn_track.solve import Past
from rnn_track.systems.past import make_constant_reader
from rnn_track.systems.plant import enter_solver_context

# The names of the held parts, which are stored in checkpoints.
OUTPUT = "control"
STARTED = "started"  # 1 from the first valid sample, and 0 before it
START_TIME = "start time"  # of the first valid sample
SAMPLE_TIME = "sample time"  # of the latest valid sample
STATE_PREFIX = "controller "
LATEST_PREFIX = "latest "  # a delayed argument of `forward`, at the latest valid sample
FIRST_PREFIX = "first "  # the same at the first valid sample, which is its earlier history too


class HeldController(nn.Module):
    """Calls `system` once per sample, as `StepKernel` does for the step interface and in C.

    The system receives only its inputs, and the past of its inputs and of its own state.

    Attributes:
        state_names: The entries of the system's state.
        delayed_names: The inputs and entries whose history it reads.
        can_skip: Whether a measurement outside the sensor range skips a sample.
    """

    def __init__(self, system: DiscreteTimeSystem) -> None:
        super().__init__()
        self.system = system
        self.can_skip = system.has_sensor_range and "measurement" not in system.optional_inputs
        self._longest_lag = system.max_delay
        t = torch.zeros((), dtype=torch.float64)
        inputs = {name: t.new_zeros(shape) for name, shape in system.input_shapes.items()}
        delayed_shapes: dict[str, torch.Size] = {}

        def record_lookup(name: str, lag: Any, index: Tensor | None) -> Tensor:
            value = (inputs | state)[name]
            delayed_shapes[name] = value.shape
            self._longest_lag = max(self._longest_lag, float(torch.as_tensor(lag).max()))
            return make_constant_reader(value)(lag, index)

        with torch.no_grad(), enter_solver_context():
            state = system.make_initial_state(t, inputs)
            output = t.new_zeros(system.output_shape)
            system(t, t, dict(state), inputs | {"output": output}, record_lookup)
        self.state_names = tuple(state)
        self.delayed_names = tuple(delayed_shapes)
        self._part_shapes = {
            OUTPUT: output.shape,
            **dict.fromkeys((STARTED, START_TIME, SAMPLE_TIME), t.shape),
            **{STATE_PREFIX + name: value.shape for name, value in state.items()},
            **{LATEST_PREFIX + name: shape for name, shape in delayed_shapes.items()},
            **{FIRST_PREFIX + name: shape for name, shape in delayed_shapes.items()},
        }

    def make_history(self) -> StateDict:
        """Return the held parts before the first sample."""
        shapes = self._part_shapes.items()
        parts = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes}
        if self.system.initial_output is not None:
            parts[OUTPUT] = parts[OUTPUT] + self.system.initial_output
        return parts

    def select_state(self, parts: Mapping[str, Tensor]) -> StateDict:
        """Return the system's state, under its own names."""
        return {name: parts[STATE_PREFIX + name] for name in self.state_names}

    def initialize_parts(self, t: Tensor, inputs: StateDict) -> StateDict:
        """Return the parts that the first valid sample sets before `update_parts` reads them."""
        inputs = self._prepare_inputs(inputs)
        state = self.system.make_initial_state(t, inputs)
        return {
            STARTED: torch.ones_like(t),
            START_TIME: t,
            SAMPLE_TIME: t,
            **{STATE_PREFIX + name: state[name] for name in self.state_names},
            **{FIRST_PREFIX + name: (inputs | state)[name] for name in self.delayed_names},
        }

    def update_parts(self, t: Tensor, inputs: StateDict, parts: StateDict, past: Past) -> StateDict:
        """Return the parts that the sample at `t` changes.

        If `can_skip` is False, `initialize_parts` must have been applied at the first sample.
        """
        if not self.can_skip:
            return self._call_system(t, inputs, parts, past)
        initial_parts = {
            name: torch.where(parts[STARTED] > 0, parts[name], value)
            for name, value in self.initialize_parts(t, inputs).items()
        }
        updates = initial_parts | self._call_system(t, inputs, parts | initial_parts, past)
        is_valid = self.system.mask_out_of_range(inputs["measurement"]).isfinite().all()
        return {name: torch.where(is_valid, value, parts[name]) for name, value in updates.items()}

    def _prepare_inputs(self, inputs: StateDict) -> StateDict:
        """Apply the sensor range, and set the extended inputs to NaN."""
        system = self.system
        measurement = inputs["measurement"]
        if self.can_skip:  # a skipped call is evaluated too, and must not compute an invalid lag
            measurement = measurement.maximum(system.sensor_min).minimum(system.sensor_max)
        elif system.has_sensor_range:
            measurement = system.mask_out_of_range(measurement)
        missing_inputs = {
            name: measurement.new_full(system.input_shapes[name], math.nan)
            for name in system.extended_inputs
        }
        return inputs | missing_inputs | {"measurement": measurement}

    def _call_system(self, t: Tensor, inputs: StateDict, parts: StateDict, past: Past) -> StateDict:
        inputs = self._prepare_inputs(inputs)
        if self.system.reads_previous_output:
            inputs["output"] = parts[OUTPUT]
        state = self.select_state(parts)
        arguments = inputs | state
        read_history = partial(self._read_history, t, arguments, parts, past)
        state, output = self.system(t, t - parts[SAMPLE_TIME], state, inputs, read_history)
        return {
            OUTPUT: output,
            SAMPLE_TIME: t,
            **{STATE_PREFIX + name: state[name] for name in self.state_names},
            **{LATEST_PREFIX + name: arguments[name] for name in self.delayed_names},
        }

    def _read_history(
        self,
        t: Tensor,
        arguments: StateDict,
        parts: StateDict,
        past: Past,
        name: str,
        lag: Any,
        index: Tensor | None,
    ) -> Tensor:
        """Interpolate linearly between the valid samples of `name`, as `SampleHistory` does."""
        dt = self.system.dt
        lag = torch.as_tensor(lag, dtype=torch.float64).clamp(min=0)
        if index is not None:
            lag, index = torch.broadcast_tensors(lag, torch.as_tensor(index))

        def expand_trailing_axes(tensor: Tensor) -> Tensor:
            trailing_ndim = arguments[name].ndim - (index is not None)
            return tensor.reshape((*tensor.shape, *[1] * trailing_ndim))

        def read_sample(age: Tensor) -> Tensor:
            value = self._read_part(past, LATEST_PREFIX + name, age, index)
            current = make_constant_reader(arguments[name])(age, index)
            value = torch.where(expand_trailing_axes(age == 0), current, value)
            is_before_start = age * dt > t - parts[START_TIME] - dt / 2
            first = make_constant_reader(parts[FIRST_PREFIX + name])(age, index)
            return torch.where(expand_trailing_axes(is_before_start), first, value)

        age = lag * (1 / dt)
        newer_age = age.floor()
        older = read_sample(newer_age + 1)  # in a gap, it holds the valid sample before the gap
        fraction = age - newer_age
        if self.can_skip:
            newer_age, older_age = self._find_valid_samples(t, past, newer_age + 1)
            fraction = ((age - newer_age) / (older_age - newer_age).clamp(min=1)).clamp(max=1)
        newer = read_sample(newer_age)
        return newer + expand_trailing_axes(fraction) * (older - newer)

    def _find_valid_samples(self, t: Tensor, past: Past, age: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ages of the first valid sample after `age`, and of the last one up to it."""
        dt = self.system.dt
        older_time = self._read_part(past, SAMPLE_TIME, age)
        gap_end = age
        for exponent in reversed(range(math.ceil(self._longest_lag / dt + 1).bit_length())):
            candidate = (gap_end - 2**exponent).clamp(min=1)
            is_in_gap = self._read_part(past, SAMPLE_TIME, candidate) == older_time
            gap_end = torch.where(is_in_gap, candidate, gap_end)
        return gap_end - 1, ((t - older_time) / dt).round()

    def _read_part(self, past: Past, name: str, age: Tensor, index: Tensor | None = None) -> Tensor:
        """Return a held part as it was set `age` ≥ 1 samples ago, from the middle of its hold."""
        return past((age.clamp(min=1) - 0.5) * self.system.dt, index)[name]
