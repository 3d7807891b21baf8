"""The plant interface, its evaluation and validation, and open-loop simulation."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.compiler.precision import Float64Promotion
from rnn_track.errors import ArgumentError, InputError
from rnn_track.solve import Event, Past
from rnn_track.solve.events import get_own_events
from rnn_track.systems.fractional import is_fractional
from rnn_track.systems.past import GammaChains, PastView, make_constant_reader, select_past_entry
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_tensor

type Input = Tensor | float


class Plant(nn.Module):
    """Optional base class of plants: ẋ = forward(t, x, past, u), with the state on the last axis.

    Any module with that `forward` is a plant. This class only declares the optional attributes.

    Attributes:
        history: The state at and before t = 0.
        order: 2 if x = (q, q̇) and u acts on q̈.
        input_matrix: The nominal G, as a matrix or a method of x. None is the identity.
        input_limit: The maximum |u|, as one number or one per input.
        labels: The names of the components, for figures.
        batched: Whether every method treats the leading axes of x as a batch.
        fractional_order: α in (0, 1], a number or one per component. `forward` then returns the
            Caputo derivative Dᵅx.
    """

    history: Any
    order: int
    input_matrix: Any
    input_limit: Any
    labels: Any
    batched: bool
    fractional_order: Any


@contextmanager
def enter_solver_context() -> Iterator[None]:
    """Evaluate modules as the solver does: without gradients, and in float64 for any dtype."""
    with torch.no_grad(), Float64Promotion():
        yield


def _is_defined_in_package(system: object) -> bool:
    return type(system).__module__.startswith("rnn_track.")


def supports_batching(system: object) -> bool:
    """Return `system.batched`. User classes default to False, because no probe can verify it."""
    return bool(getattr(system, "batched", _is_defined_in_package(system)))


def call_with_cloned_arguments(function: Any, *arguments: Any) -> Tensor:
    """Call `function`. User code gets cloned tensors, since `x *= 2` would modify the state."""
    if not _is_defined_in_package(getattr(function, "__self__", function)):
        arguments = tuple(
            argument.clone() if isinstance(argument, Tensor) else argument for argument in arguments
        )
    return function(*arguments)


def evaluate_dynamics(system: nn.Module, t: Tensor, x: Tensor, past: Past, u: Input) -> Tensor:
    """Return ẋ of a plant."""
    return call_with_cloned_arguments(system, t, x, past, u)


def evaluate_diffusion(system: nn.Module, t: Tensor, x: Tensor, past: Past) -> Tensor:
    """Return h in dx = ẋ dt + h dW. It is 0 for a system without `diffusion`."""
    if not hasattr(system, "diffusion"):
        return torch.zeros_like(x)
    return call_with_cloned_arguments(system.diffusion, t, x, past)


def collect_switching_events(systems: Iterable[object]) -> list[Event]:
    """Return the distinct `events` of `systems`, which must be periodic and have no reset."""
    events = {}
    for system in systems:
        for event in get_own_events(system):
            if event.period is None or event.reset is not None:
                raise InputError(
                    f"{type(system).__name__}.events must contain only Event(None, period=...) "
                    "within a loop, a graph or Switched. For other events, call ddeint on it"
                )
            events[event.period] = event
    return list(events.values())


def resolve_initial_state(
    system: nn.Module, history: TensorLike = None, name: str = "history"
) -> Tensor:
    """Return `history` broadcast to the shape of `system.history`, which is also the default."""
    default = getattr(system, "history", None)
    if default is None and history is None:
        raise ArgumentError(name, "is missing: give the state at t = 0, such as [0.1, 0.0]")
    shape = torch.atleast_1d(check_tensor(name, history if default is None else default)).shape
    state = check_tensor(name, default if history is None else history)
    try:
        return check_tensor(name, state, tuple(shape))
    except ArgumentError as error:
        problem = f"{error.problem}. Set it to null for the system's default"
        raise ArgumentError(name, problem) from None


@enter_solver_context()
def evaluate_input_matrix(system: nn.Module, x: Tensor) -> Tensor | None:
    """Return the nominal G at `x`, or None for the identity."""
    matrix = getattr(system, "input_matrix", None)
    if matrix is None or callable(matrix):
        return matrix and call_with_cloned_arguments(matrix, x)
    return check_tensor("input_matrix", matrix)


def get_input_shape(system: nn.Module, x: Tensor) -> tuple[int, ...]:
    """Return the shape of u for the state `x`."""
    matrix = evaluate_input_matrix(system, x)
    input_count = x.shape[-1] // getattr(system, "order", 1) if matrix is None else matrix.shape[-1]
    return (*x.shape[:-1], input_count)


@enter_solver_context()
def check_plant(system: nn.Module, x: Tensor, name: str) -> None:
    """Validate the order, input matrix and result shape of the argument `name`, before a solve."""
    order = getattr(system, "order", 1)
    size = x.shape[-1]
    if order not in (1, 2) or size % order:
        raise ArgumentError(
            f"{name}.order", f"must be 1, or 2 with x = (q, q̇); got {order!r}, {size = }"
        )
    matrix = evaluate_input_matrix(system, x)
    if matrix is not None and (matrix.ndim < 2 or matrix.shape[-2] != size // order):
        raise ArgumentError(
            f"{name}.input_matrix",
            f"must have shape ({size // order}, inputs), got {tuple(matrix.shape)}",
        )
    u = x.new_zeros(get_input_shape(system, x))
    rate = _evaluate_with_constant_history(system, 0.0, x, u)
    if not isinstance(rate, Tensor) or rate.shape != x.shape:
        actual = f"shape {tuple(rate.shape)}" if isinstance(rate, Tensor) else type(rate).__name__
        raise ArgumentError(
            name, f"must return a tensor of its state's shape {tuple(x.shape)}, got {actual}"
        )
    if order == 2 and not _is_defined_in_package(system):
        x = _perturb_state(x, torch.Generator().manual_seed(0))
        position_rate = _evaluate_with_constant_history(system, 0.0, x, u).chunk(2, -1)[0]
        velocity = x.chunk(2, -1)[1]
        if not torch.allclose(position_rate.to(x.dtype), velocity):
            raise ArgumentError(
                f"{name}.order",
                "is 2, so x must be all positions and then all velocities, but the first half of "
                "ẋ differs from the second half of x. Reorder the state, or rename the attribute "
                "if it has another meaning",
            )


@enter_solver_context()
def check_full_actuation(system: nn.Module, x: Tensor, name: str) -> None:
    """Reject an underactuated user plant. The probed responses never reach a controller."""
    if _is_defined_in_package(system):
        return
    generator = torch.Generator().manual_seed(0)
    order = getattr(system, "order", 1)
    tracked_count = x.shape[-1] // order
    input_shape = get_input_shape(system, x)
    # The magnitudes range from within any saturation limit to beyond any dead zone.
    magnitudes = torch.logspace(-1, 4, 4 * input_shape[-1] + 8)
    rank = 0
    for t in (0.0, 1.0, 10.0, 100.0):  # the input gain may be zero at first
        state = _perturb_state(x, generator)
        unforced_rate = _evaluate_with_constant_history(system, t, state, x.new_zeros(input_shape))
        responses = []
        for magnitude in magnitudes:
            u = magnitude * torch.randn(input_shape, generator=generator, dtype=x.dtype)
            forced_rate = _evaluate_with_constant_history(system, t, state, u)
            responses.append((forced_rate - unforced_rate)[..., -tracked_count:])
        response_matrix = torch.stack(responses, -1)
        if not response_matrix.isfinite().all():
            return
        for axis in (-2, -1):  # the rank must not depend on the magnitude of u or the units of x
            response_matrix = nn.functional.normalize(response_matrix, dim=axis, eps=1e-300)
        rank = max(rank, int(torch.linalg.matrix_rank(response_matrix, rtol=1e-9).min()))
        if rank == tracked_count:
            return
    raise ArgumentError(
        name,
        f"is underactuated: the response to u has rank {rank}, below the {tracked_count} tracked "
        f"components. {describe_actuation_remedy(order)}",
    )


def describe_actuation_remedy(order: int) -> str:
    """Return the advice for an underactuated plant of this `order`."""
    if order == 1:
        return "If x = (q, q̇), give the plant order = 2"
    return "Each q̈ needs an independent input, so a plant such as a cart-pole is not supported"


def _evaluate_with_constant_history(system: nn.Module, t: float, x: Tensor, u: Tensor) -> Tensor:
    return evaluate_dynamics(
        system, x.new_tensor(t), x, PastView(make_constant_reader(x), "", GammaChains({})), u
    )


def _perturb_state(x: Tensor, generator: torch.Generator) -> Tensor:
    """Return a state without zeros or equal entries, near enough to `x` to be in the domain."""
    return x + 0.01 * x.where(x != 0, 1.0) * torch.rand(x.shape, generator=generator, dtype=x.dtype)


class OpenLoop(nn.Module):
    """A plant without a controller, as a vector field for `ddeint`.

    The state is a mapping: the entry "plant", and the filter states of any gamma kernels.

    >>> field = OpenLoop(plant)
    >>> xs = ddeint(field, field.history(), t)["plant"]

    Args:
        plant: A module with `forward(t, x, past, u)`.
        input: The function u(t). None is zero input.
        history: The state at and before t = 0. A tensor may have batch axes. None selects
            `plant.history`.
    """

    @check_argument_types
    def __init__(
        self,
        plant: nn.Module,
        input: Callable[[Tensor], Tensor] | None = None,
        history: TensorLike = None,
    ) -> None:
        super().__init__()
        self.plant = plant
        self.input = input
        is_batched = isinstance(history, Tensor) and history.ndim > 0
        self.initial_state = (
            history.to(torch.float64) if is_batched else resolve_initial_state(plant, history)
        )
        self.input_shape = get_input_shape(plant, self.initial_state)
        self.kernel_names: dict[Hashable, str] = {}
        if hasattr(plant, "diffusion"):
            self.diffusion = self._compute_diffusion

    @property
    def events(self) -> list[Event]:
        """The solver's option `events`: the plant's switches."""
        return collect_switching_events([self.plant])

    @property
    def fractional_order(self) -> dict[str, Any] | None:
        """The solver's option `fractional_order`, or None for an ordinary plant."""
        return {"plant": self.plant.fractional_order} if is_fractional(self.plant) else None

    @enter_solver_context()
    def history(self) -> dict[str, Tensor]:
        """Return the initial named state, for the `history` argument of `ddeint`."""
        chains = GammaChains(self.kernel_names)
        x = self.initial_state
        past = PastView(make_constant_reader(x), "plant", chains)
        evaluate_dynamics(self.plant, x.new_zeros(()), x, past, x.new_zeros(self.input_shape))
        return {"plant": x} | chains.initial

    def forward(self, t: Tensor, state: dict[str, Tensor], past: Past) -> dict[str, Tensor]:
        chains = GammaChains(self.kernel_names, state)
        x = state["plant"]
        u = (
            x.new_zeros(self.input_shape)
            if self.input is None
            else call_with_cloned_arguments(self.input, t)
        )
        return {
            "plant": evaluate_dynamics(
                self.plant, t, x, select_past_entry(past, "plant", chains), u
            )
        } | chains.rates

    def _compute_diffusion(
        self, t: Tensor, state: dict[str, Tensor], past: Past
    ) -> dict[str, Tensor]:
        plant_past = select_past_entry(past, "plant", GammaChains(self.kernel_names, state))
        return {"plant": evaluate_diffusion(self.plant, t, state["plant"], plant_past)}
