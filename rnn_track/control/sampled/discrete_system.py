"""Discrete-time systems written in torch, which `StepKernel` compiles."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import StateDict
from rnn_track.validation import check_float, check_interval, make_buffer

MAX_GAP_SAMPLES = 4.5  # in sample times; adaptation and integration do not span a longer gap

type Shapes = dict[str, tuple[int, ...]]
type HistoryReader = Callable[[str, Any, Tensor | None], Tensor]
"""`read_history(name, lag, index)`: an input or state of earlier calls, linearly interpolated."""


class DiscreteTimeSystem(nn.Module):
    """A map (state, inputs) → (state, output) that is called about every `dt`.

    A call with a non-finite required input is skipped. A measurement outside the sensor range
    counts as non-finite.

    Attributes:
        input_shapes: The shape of each input, by name.
        output_shape: The shape of the output.
        optional_inputs: The inputs that may be NaN.
        extended_inputs: Optional inputs that are NaN unless the caller supplies them for that
            call. In C they belong to a second entry point.
        reads_previous_output: Whether `forward` receives the previous output as `inputs["output"]`.
        max_delay: The longest delay that `read_history` must support.
        has_sensor_range: Whether `set_sensor_range` was called.
        initial_output: The output until the first valid call. None is zero.
    """

    input_shapes: Shapes
    output_shape: tuple[int, ...]
    optional_inputs: tuple[str, ...] = ()
    extended_inputs: tuple[str, ...] = ()
    reads_previous_output = False
    max_delay = 0.0
    has_sensor_range = False
    initial_output: Tensor | None

    def __init__(self, dt: float) -> None:
        super().__init__()
        self.dt = check_float("dt", dt, exclusive_minimum=0)
        self.register_buffer("initial_output", None, persistent=False)
        self.epsilon = make_buffer("epsilon", torch.finfo(torch.float64).eps)

    @contextmanager
    def override_epsilon(self, dtype: torch.dtype) -> Iterator[None]:
        """Set `epsilon` to the machine epsilon of `dtype`, while constants are read for export."""
        previous = self.epsilon.item()
        self.epsilon.fill_(torch.finfo(dtype).eps)
        try:
            yield
        finally:
            self.epsilon.fill_(previous)

    def set_sensor_range(self, sensor_range: Any) -> None:
        """Set the valid interval (low, high) of the input "measurement"."""
        self.sensor_min, self.sensor_max = check_interval(
            "sensor_range", sensor_range, self.input_shapes["measurement"]
        )
        self.has_sensor_range = True

    def mask_out_of_range(self, measurement: Tensor) -> Tensor:
        """Return `measurement` with NaN for each component outside the sensor range."""
        is_valid = (measurement >= self.sensor_min) & (measurement <= self.sensor_max)
        return torch.where(is_valid, measurement, torch.nan)

    def saturate_output(self, output: Tensor) -> Tensor:
        """Clamp `output` to the system's limits, if it has any."""
        return output

    def make_initial_state(self, t: Tensor, inputs: StateDict) -> StateDict:
        """Return the state before the first call, given that call's `inputs`."""
        raise NotImplementedError

    def forward(
        self,
        t: Tensor,
        elapsed: Tensor,
        state: StateDict,
        inputs: StateDict,
        read_history: HistoryReader,
    ) -> tuple[StateDict, Tensor]:
        """Return the next state and the output.

        `elapsed` is the time since the last call that was not skipped, and 0 in the first call.
        """
        raise NotImplementedError


def replace_members(module: Any, **members: Tensor | nn.Module) -> Any:
    """Return a shallow copy of `module` with the named buffers or submodules replaced."""
    result = copy.copy(module)
    result._buffers = {name: members.get(name, buffer) for name, buffer in module._buffers.items()}
    result._modules = {name: members.get(name, child) for name, child in module._modules.items()}
    return result
