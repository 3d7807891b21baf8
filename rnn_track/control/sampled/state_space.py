"""A state-space model with an input dead time, for output-feedback control and simulation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.functional import jacobian

from rnn_track.compiler.precision import DefaultFloat64
from rnn_track.errors import ArgumentError
from rnn_track.systems.algebra import matvec
from rnn_track.systems.fractional import check_ordinary_system
from rnn_track.systems.plant import call_with_cloned_arguments
from rnn_track.typing import TensorLike
from rnn_track.validation import check_interval, check_tensor, make_buffer

_EQUILIBRIUM_STEPS = 200  # each is an eighth of the slowest time constant
_MAX_EQUILIBRIUM_DISTANCE = 20  # from the operating point, in units of `state_scale`


def make_model_buffer(value: TensorLike) -> Tensor:
    """Return a buffer that is derived from the argument `model`, which any error then names."""
    return make_buffer("model", value, None)


class DeadTimeModel(nn.Module):
    """ẋ = f(x, v), y = g(x, v), v(t) = u(t − θ), and its linearization (a, b, c, d).

    Args:
        model: A model from `rnn_track.sysid`, or a module with `forward(t, x, past, v)` and
            `output(x, v)` over leading batch axes, a `dead_time` for each input, and a typical
            state as its `history`.
        limits: The saturation limits (low, high) of u.
        idle: The input at whose equilibrium the model starts. None is the valid input nearest to 0.
        name: The name of the argument `model` in error messages.
    """

    def __init__(
        self, model: Any, limits: TensorLike, idle: TensorLike = None, name: str = "model"
    ) -> None:
        super().__init__()
        check_ordinary_system(model, "sampled control")
        plant = model.plant() if callable(getattr(model, "plant", None)) else model
        if not hasattr(plant, "output") or not hasattr(plant, "dead_time"):
            raise ArgumentError(
                name,
                f"must be an rnn or linear model from rnn_track.identify, or a module with "
                f"output(x, u) and dead_time, got {type(model).__name__}",
            )
        self.plant = plant
        self.input_count = torch.as_tensor(plant.dead_time).numel()
        if not self.input_count:
            raise ArgumentError(name, "must have at least one input, got none")
        dead_time = check_tensor("dead_time", plant.dead_time).flatten()
        self.dead_time = make_buffer("dead_time", dead_time, None, minimum=0)
        self.input_min, self.input_max = check_interval("limits", limits, (self.input_count,))
        idle_input = self.saturate_input(0 * self.input_min) if idle is None else idle
        self.idle_input = make_buffer("idle", idle_input, (self.input_count,))
        if (self.saturate_input(self.idle_input) != self.idle_input).any():
            raise ArgumentError("idle", f"must lie within the limits, got {idle!r}")
        self.input_midpoint = make_buffer("limits", (self.input_max + self.input_min) / 2, None)
        self.input_half_range = make_buffer("limits", (self.input_max - self.input_min) / 2, None)
        with DefaultFloat64():
            self._linearize_model()
            self.equilibrium = make_model_buffer(self._find_equilibrium())

    def get_fixed_tensors(self) -> list[Tensor]:
        """Return the tensors from which the linearization and the dead time were computed."""
        return [*self.parameters(), *self.buffers()]

    def compute_rate(self, x: Tensor, v: Tensor) -> Tensor:
        """Return f(x, v)."""
        return call_with_cloned_arguments(self.plant, x.new_zeros(()), x, _reject_past_lookup, v)

    def compute_output(self, x: Tensor, v: Tensor) -> Tensor:
        """Return g(x, v)."""
        return call_with_cloned_arguments(self.plant.output, x, v)

    def saturate_input(self, u: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(u, self.input_min), self.input_max)

    def compute_propagator(self, step: float) -> Tensor:
        """Return M = ∫₀ʰ exp(As) ds for h = `step`.

        The exponential Euler step x + M f(x, v) is exact for a linear model of any stiffness.
        """
        n = len(self.a)
        block = self.a.new_zeros(2 * n, 2 * n)
        block[:n, :n] = self.a
        block[:n, n:] = torch.eye(n)
        return torch.linalg.matrix_exp(step * block)[:n, n:].clone()

    def compute_step_response(self, time: float) -> Tensor:
        """Return the linearized response to steps of `input_half_range`, (outputs, inputs)."""
        return (self.c @ self.compute_propagator(time) @ self.b + self.d) * self.input_half_range

    @property
    def time_constant(self) -> float:
        """The time constant of the linearization's slowest mode."""
        return float(1 / torch.linalg.eigvals(self.a).abs().min())

    def _linearize_model(self) -> None:
        """Set the operating point `state_center`, the `state_scale` and the Jacobians."""
        if hasattr(self.plant, "y_scale"):  # an identified model has the statistics of its states
            network = self.plant.network
            n = self.plant.size
            center = network.mean[:n]
            scale = network.covariance.diagonal()[:n].sqrt() + 1e-9
            operating_input = self.plant.working_input
        else:
            history = getattr(self.plant, "history", None)
            center = torch.atleast_1d(check_tensor("model.history", history))
            scale = center.abs().clamp(min=1.0)
            operating_input = self.input_midpoint
        self.state_center = make_model_buffer(center)
        self.state_scale = make_model_buffer(scale)
        self.a, self.b = jacobian(self.compute_rate, (center, operating_input))
        self.c, self.d = jacobian(self.compute_output, (center, operating_input))
        self.output_count = len(self.c)

    @torch.no_grad()
    def _find_equilibrium(self) -> Tensor:
        """Return the steady state under `idle_input`, or `state_center` if none is near it."""
        x = self.state_center
        if torch.linalg.eigvals(self.a).real.max() < 0:
            propagator = self.compute_propagator(self.time_constant / 8)
            for _ in range(_EQUILIBRIUM_STEPS):
                x = x + matvec(propagator, self.compute_rate(x, self.idle_input))
        distance = (x - self.state_center).abs()
        is_near = (distance < _MAX_EQUILIBRIUM_DISTANCE * self.state_scale).all()
        return x if is_near else self.state_center


def _reject_past_lookup(*_: Any, **__: Any) -> Tensor:
    raise ArgumentError("model", "must not read past: only an input dead time can be predicted")
