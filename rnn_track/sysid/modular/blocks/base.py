"""The base class of the blocks: parameters with units, and a step from one sample to the next."""

import reprlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.records import check_sample_time
from rnn_track.validation import check_type

type Tensors = Sequence[Tensor]
type StepFunction = Callable[[Tensor], Tensor]

MAX_DELAY_SAMPLES = 1_000_000
BLOCKS: dict[str, type[DiagramBlock]] = {}
_MAX_VALUE = 1e300  # folded gains exceed the range that `check_float` accepts


class ParameterSpec(NamedTuple):
    """The declaration of a block's parameter.

    Attributes:
        name: The keyword of the block's constructor.
        unit: An "amplitude" and a "level" have the unit of the block's input, and a "rate" has that
            unit per time.
        is_optional: Whether it may be omitted, in which case it is zero and is not counted.
    """

    name: str
    unit: Literal["gain", "amplitude", "level", "rate", "time", "delay", "lead", "damping"]
    is_optional: bool = False

    @property
    def is_nonnegative(self) -> bool:
        return self.unit not in ("gain", "level", "lead")

    @property
    def time_exponent(self) -> int:
        """The exponent of time in the parameter's unit."""
        return {"time": 1, "delay": 1, "lead": 1, "rate": -1}.get(self.unit, 0)


CENTRE = ParameterSpec("centre", "level", is_optional=True)
LEAD = ParameterSpec("lead", "lead", is_optional=True)


class DiagramBlock(nn.Module):
    """A single-input block, such as `Saturation(limit=8)`.

    Args:
        **values: The parameters of `parameter_specs`. Each one given becomes an `nn.Parameter`.
    """

    kind: ClassVar[str]
    parameter_specs: ClassVar[tuple[ParameterSpec, ...]] = ()
    state_count: ClassVar[int] = 0  # the number of initial deviations from the steady state
    is_discontinuous: ClassVar[bool] = False  # its output jumps, unless `softness` is positive
    is_smoothing: ClassVar[bool] = False  # its output is continuous, even under a zero-order hold
    has_delay_line: ClassVar[bool] = False  # its input is delayed by coefficients[0] samples
    has_fading_memory: ClassVar[bool] = False  # each constant input has one steady state
    is_dimensionless: ClassVar[bool] = False  # its output does not scale with its input

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            BLOCKS[cls.kind] = cls

    def __init__(self, **values: float):
        super().__init__()
        self.check_parameters(values)
        for spec in self.parameter_specs:
            value = torch.tensor(values.get(spec.name, 0.0), dtype=torch.float64)
            if spec.name in values:
                self.register_parameter(spec.name, nn.Parameter(value))
            else:
                self.register_buffer(spec.name, value)

    @classmethod
    def check_parameters(cls, values: dict[str, float]) -> None:
        """Raise `InputError` unless `values` has every required parameter, each within range."""
        specs = {spec.name: spec for spec in cls.parameter_specs}
        required = {spec.name for spec in cls.parameter_specs if not spec.is_optional}
        if not required <= values.keys() <= specs.keys():
            raise InputError(f"{cls.__name__} takes {list(specs)}, got {list(values)}")
        for name, value in values.items():
            minimum = 0.0 if specs[name].is_nonnegative else -_MAX_VALUE
            if name == "limit" or specs[name].unit == "time":  # the equations divide by these
                minimum = 1 / _MAX_VALUE
            cls._check_range(name, value, minimum)

    @classmethod
    def _check_range(cls, name: str, value: Any, minimum: float) -> None:
        if not minimum <= check_type(name, value, float) <= _MAX_VALUE:
            bound = " and above 0" if minimum > 0 else " and at least 0" if minimum == 0 else ""
            raise ArgumentError(
                name, f"of {cls.kind} must be finite{bound}, got {reprlib.repr(value)}"
            )

    @classmethod
    def compute_coefficients(cls, mode: Tensor, values: Tensors) -> Tensors:
        """Return the constants of `compute_step` for the parameter `values`, with time in samples.

        `mode` is the softness of a discontinuous block. For any other it is 1 if the input is
        continuous, and 0 if it is held.
        """
        return [*values, mode] if cls.is_discontinuous else values

    @classmethod
    def compute_initial_state(cls, coefficients: Tensors, x: Tensor, offsets: Tensors) -> Tensors:
        """Return the steady state for the constant input `x`, shifted by `offsets`."""
        return [x + offset for offset in offsets]

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Return the output and the next state."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, dt: float = 1.0, smooth: bool = False, softness: float = 0.0
    ) -> Tensor:
        """Simulate the block from the steady state of `x[0]`.

        Args:
            x: The input, shape (samples, ...). x[k] is held over the interval that ends at k.
            dt: The sample time.
            smooth: Whether to interpolate the samples linearly, instead of holding them.
            softness: The half-width of the ramp that replaces a discontinuity, for gradients.

        Returns:
            The output, with the shape of `x`.
        """
        if not isinstance(x, Tensor) or not x.ndim or not len(x):
            raise ArgumentError(
                "x", f"must be a tensor of shape (samples, ...), got {reprlib.repr(x)}"
            )
        _, step = self.start_simulation(x[0], dt, softness if self.is_discontinuous else smooth)
        return torch.stack([step(sample) for sample in x])

    def start_simulation(self, x: Tensor, dt: float, mode: float) -> tuple[Tensor, StepFunction]:
        """Return the steady output for `x`, and a function that processes the next sample."""
        check_sample_time(dt)
        if not isinstance(mode, bool):
            self._check_range("softness", mode, 0.0)
        values = [
            getattr(self, spec.name) / dt**spec.time_exponent for spec in self.parameter_specs
        ]
        mode_tensor = torch.tensor(float(mode), dtype=torch.float64)
        coefficients = self.compute_coefficients(mode_tensor, values)
        offsets = [torch.zeros_like(x)] * self.state_count
        state = self.compute_initial_state(coefficients, x, offsets)
        if self.has_delay_line and not coefficients[0] <= MAX_DELAY_SAMPLES:
            raise ArgumentError("delay", f"must be at most {MAX_DELAY_SAMPLES:,} samples")
        delay_line = deque([x] * (int(coefficients[0]) if self.has_delay_line else 0))

        def process_sample(sample: Tensor) -> Tensor:
            nonlocal state
            delay_line.append(sample)
            y, state = self.compute_step(coefficients, state, delay_line.popleft())
            return y

        steady_output, _ = self.compute_step(coefficients, state, x)
        return steady_output, process_sample
