"""Blocks with one state. The keyword arguments of each are the parameters in its equation."""

from torch import Tensor

from rnn_track.sysid.modular.blocks.base import (
    CENTRE,
    DiagramBlock,
    ParameterSpec,
    StepFunction,
    Tensors,
)
from rnn_track.sysid.modular.blocks.curves import clip_signal, compute_soft_sign


class Relay(DiagramBlock):
    """y switches to 1 above centre + width and to −1 below centre − width. Both default to 0."""

    kind = "relay"
    parameter_specs = (ParameterSpec("width", "amplitude", is_optional=True), CENTRE)
    state_count = 1
    is_discontinuous = True
    is_dimensionless = True

    @classmethod
    def compute_initial_state(cls, coefficients: Tensors, x: Tensor, offsets: Tensors) -> Tensors:
        return offsets

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        width, centre, softness = coefficients
        y = clip_signal(
            state[0],
            compute_soft_sign(x - centre - width, softness),
            compute_soft_sign(x - centre + width, softness),
        )
        return y, [y]


class Backlash(DiagramBlock):
    """The play operator: y = clip(previous y, x − width, x + width)."""

    kind = "backlash"
    parameter_specs = (ParameterSpec("width", "amplitude"),)
    state_count = 1

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        y = clip_signal(state[0], x - coefficients[0], x + coefficients[0])
        return y, [y]


class Stop(Backlash):
    """The stop operator: y = x − backlash(x), which follows the changes of x within ±`width`."""

    kind = "stop"

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        play, state = super().compute_step(coefficients, state, x)
        return x - play, state


class RateLimiter(DiagramBlock):
    """y tracks x subject to |ẏ| ≤ rate."""

    kind = "rate_limiter"
    parameter_specs = (ParameterSpec("rate", "rate"),)
    state_count = 1
    is_smoothing = True
    has_fading_memory = True

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        y = clip_signal(x, state[0] - coefficients[0], state[0] + coefficients[0])
        return y, [y]


class DeadTime(DiagramBlock):
    """y(t) = x(t − delay). The caller delays x by whole samples; `compute_step` interpolates."""

    kind = "dead_time"
    parameter_specs = (ParameterSpec("delay", "delay"),)
    state_count = 1
    has_delay_line = True
    has_fading_memory = True

    @classmethod
    def compute_coefficients(cls, mode: Tensor, values: Tensors) -> Tensors:
        whole_samples = values[0].detach().floor()
        return [whole_samples, values[0] - whole_samples]

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        return x + coefficients[1] * (state[0] - x), [x]


class Integrator(DiagramBlock):
    """ẏ = x."""

    kind = "integrator"
    state_count = 1
    is_smoothing = True

    @classmethod
    def compute_coefficients(cls, mode: Tensor, values: Tensors) -> Tensors:
        return [mode]

    @classmethod
    def compute_initial_state(cls, coefficients: Tensors, x: Tensor, offsets: Tensors) -> Tensors:
        return [offsets[0], x]

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        y = state[0] + x - 0.5 * coefficients[0] * (x - state[1])
        return y, [y, x]

    def start_simulation(self, x: Tensor, dt: float, mode: float) -> tuple[Tensor, StepFunction]:
        steady_output, step = super().start_simulation(x, dt, mode)
        return dt * steady_output, lambda sample: dt * step(sample)
