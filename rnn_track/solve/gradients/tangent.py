"""The variational equation, whose error control selects the steps of a differentiable solve.

A state at rest has no local error, so its steps grow until the adjoint is unstable. The tangent
v = ∂x/∂ε, along one generic perturbation ε of everything that requires a gradient, obeys
v̇ = ∂f/∂ε. Steps that resolve both x and v resolve the gradient too.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnn_track.mappings import iterate_leaves, map_leaves
from rnn_track.solve.derivatives import compute_derivative
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import evaluate_equation, make_probe_point
from rnn_track.solve.events import Event
from rnn_track.solve.past import Past, make_past
from rnn_track.solve.state import State, StateLayout, flatten_parts
from rnn_track.solve.tolerance import compute_probe_direction

_MIN_RTOL = 1e-13  # the tangent's atol is automatic, which needs a positive rtol


def make_tangent_equation(
    equation: Equation, parameters: Sequence[Tensor], perturb_history: bool, engine: str
) -> Equation:
    """Return the equation of (x, v).

    Args:
        equation: The equation of x.
        parameters: The tensors of the field and of the history function that require a gradient.
        perturb_history: Whether to perturb the history even if it requires no gradient.
        engine: The value of the option `engine`.
    """
    layout = equation.layout
    system = _TangentSystem(equation, parameters)

    def make_tangents(parts: Sequence[Tensor], follow_requires_grad: bool) -> list[Tensor]:
        return [
            _make_direction(part, -index)
            * (perturb_history or (follow_requires_grad and part.requires_grad))
            for index, part in enumerate(parts, 1)
        ]

    is_constant = equation.history_function is None
    system.history_offsets = make_tangents(equation.history_end_state, is_constant)
    history: Any = (
        _TangentHistory(system, equation) if equation.is_neutral else system.evaluate_history
    )
    if is_constant:
        history = _join_state(equation.history_end_state, system.history_offsets)
    x0 = None
    if equation.x0 is not None:
        x0 = _join_state(equation.initial_state, make_tangents(equation.initial_state, True))
    settings = equation.settings
    atol = settings.atol
    settings = replace(
        settings,
        rtol=max(settings.rtol, _MIN_RTOL),
        atol={
            f"x{index}": atol.get(name) if isinstance(atol, dict) else atol
            for index, name in enumerate(layout.names)
        },
        fractional_order={
            f"{prefix}{index}": part.tolist()
            for index, part in enumerate(layout.unflatten_parts(torch.tensor(equation.orders)))
            for prefix in "xv"
        }
        if settings.is_fractional
        else None,
        engine=engine,
        events=tuple(map(system.wrap_event, range(len(settings.events)))),
    )
    return Equation(system, _observe_time, history, x0, equation.start, equation.end, settings)


class _TangentSystem:
    """The field and the history of the state {"x0": …, "v0": …}, with a pair for each part."""

    def __init__(self, equation: Equation, parameters: Sequence[Tensor]) -> None:
        self.func = equation.func
        self.events = equation.settings.events
        self.history = equation.history_function
        self.layout: StateLayout = equation.layout
        self.parameters = list(parameters)
        effects = _measure_effects(equation, parameters)
        self.directions = [
            _make_direction(tensor, index, effect)
            for index, (tensor, effect) in enumerate(zip(parameters, effects, strict=True))
        ]
        self.history_offsets: list[Tensor] = []

    def __call__(self, t: Tensor, state: State, past: Past) -> State:
        def evaluate_field(epsilon: Tensor) -> list[Tensor]:
            with self._perturb_parameters(epsilon):
                rates = self.func(t, *self._perturb_arguments(state, past, epsilon))
                return self.layout.split_state(rates, "the result of func")

        return _join_state(*_compute_derivative(evaluate_field, t))

    def wrap_event(self, index: int) -> Event:
        """Return the event of (x, v) that fires with event `index` of x."""
        event: Any = self.events[index]

        def apply_reset(t: Tensor, state: State, past: Past) -> State:
            def evaluate_reset(epsilon: Tensor) -> list[Tensor]:
                x, perturbed_past = self._perturb_arguments(state, past, epsilon)
                parts = [part.clone() for part in self.layout.split_state(x, "x")]
                with self._perturb_parameters(epsilon):
                    return self.layout.update_parts(
                        parts, event.reset(t, x, perturbed_past), "reset"
                    )

            return _join_state(*_compute_derivative(evaluate_reset, t))

        def evaluate_condition(t: Tensor, state: State, past: Past) -> Tensor:
            return event.condition(t, *self._perturb_arguments(state, past, 0.0))

        return replace(
            event,
            reset=event.reset and apply_reset,
            condition=event.condition and evaluate_condition,
        )

    def evaluate_history(self, t: Tensor) -> State:
        def evaluate_parts(epsilon: Tensor) -> list[Tensor]:
            assert self.history is not None
            with self._perturb_parameters(epsilon):
                return self.layout.split_state(self.history(t), "history", broadcast=True)

        values, tangents = _compute_derivative(evaluate_parts, t)
        pairs = zip(tangents, self.history_offsets, strict=True)
        return _join_state(values, [tangent + offset for tangent, offset in pairs])

    def _perturb_arguments(self, state: State, past: Any, epsilon: Any) -> tuple[State, Past]:
        """Return x + ε·v, and its past."""
        layout = self.layout

        def perturb_part(pairs: State, part: int) -> Tensor:
            return pairs[f"x{part}"] + epsilon * pairs[f"v{part}"]

        def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            is_derivative, part = divmod(part, len(layout.names))
            read = past.derivative if is_derivative else past
            return perturb_part(read(lag.detach(), index), part)

        x = layout.join_parts([perturb_part(state, part) for part in range(len(layout.names))])
        return x, make_past(layout, read_past)

    def _perturb_parameters(self, epsilon: Tensor) -> TorchFunctionMode:
        pairs = zip(self.parameters, self.directions, strict=True)
        return _TensorSubstitution({id(p): p.detach() + epsilon * d for p, d in pairs})


class _TangentHistory:
    """The history of a neutral equation's (x, v). Any slope of v serves to select the steps."""

    def __init__(self, system: _TangentSystem, equation: Equation) -> None:
        self._evaluate_history = system.evaluate_history
        self._evaluate_slope = equation.evaluate_history_slope

    def __call__(self, t: Tensor) -> State:
        return self._evaluate_history(t)

    def derivative(self, t: Tensor) -> State:
        slopes = self._evaluate_slope(t)
        return _join_state(slopes, [torch.zeros_like(slope) for slope in slopes])


class ParameterCollector(TorchFunctionMode):
    """Finds the tensors that require a gradient, and that its context reads but did not create."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Tensor] = []
        self._known_tensors: dict[int, Any] = {}  # kept alive, so that no id is reused

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for value in iterate_leaves((args, kwargs)):
            if isinstance(value, Tensor) and id(value) not in self._known_tensors:
                self.exclude_tensors([value])
                if value.requires_grad:
                    self.parameters.append(value)
        result = func(*args, **kwargs or {})
        self.exclude_tensors(iterate_leaves(result))
        return result

    def exclude_tensors(self, tensors: Iterable[Any]) -> None:
        """Treat `tensors` as created in the context."""
        self._known_tensors |= {id(tensor): tensor for tensor in tensors}


class _TensorSubstitution(TorchFunctionMode):
    """Replaces the operands of torch calls by their ids, which also reaches closures."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_leaves(self._replace_tensor, (args, kwargs or {}), Tensor)
        return func(*args, **kwargs)

    def _replace_tensor(self, tensor: Tensor) -> Tensor:
        return self._replacements.get(id(tensor), tensor)


def _compute_derivative(
    function: Callable[[Tensor], list[Tensor]], like: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    values, tangents = compute_derivative(function, like)
    # An isolated singularity, as of sqrt at 0, must not end the run.
    return values, [torch.where(v.abs() < math.inf, v, 0.0) for v in tangents]


def _measure_effects(equation: Equation, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return about |∂f/∂θ|/|f| for each entry of each parameter, at one point, or else 0."""
    leaves = [tensor.detach().double().requires_grad_() for tensor in parameters]
    time, state = make_probe_point(equation, 0.37)
    with suppress(Exception), torch.enable_grad():  # the field may be undefined there
        with _TensorSubstitution(dict(zip(map(id, parameters), leaves, strict=True))):
            slope = flatten_parts(evaluate_equation(equation, time, state).slope)
        weights = _make_direction(torch.ones_like(slope), 0)
        gradients = torch.autograd.grad(slope, leaves, weights, materialize_grads=True)
        return [(gradient.abs() / slope.detach().norm()).nan_to_num(0, 0) for gradient in gradients]
    return [torch.zeros_like(leaf) for leaf in leaves]


def _make_direction(tensor: Tensor, seed: int, effect: Tensor | None = None) -> Tensor:
    """Return a generic perturbation of `tensor`, in which no entry conceals the others.

    An entry moves by about its own size. One that is small only by chance, such as a weight near
    0, moves until its `effect` on the field is about 1, but by no more than 1.
    """
    magnitude = tensor.detach().double().abs().nan_to_num(posinf=0.0)
    if effect is not None:
        magnitude = torch.maximum(magnitude, effect.reciprocal().clamp(max=1))
    elif tensor.numel():
        magnitude = torch.where(magnitude > 0, magnitude, magnitude.max())
    index = torch.arange(tensor.numel()).to(magnitude).reshape(tensor.shape)
    pattern = compute_probe_direction(index + math.pi * seed, torch.floor)
    return torch.where(magnitude > 0, magnitude, 1.0) * (pattern + pattern.sign())


def _join_state(values: Sequence[Tensor], tangents: Sequence[Tensor]) -> State:
    return {
        f"{prefix}{index}": part.detach()
        for prefix, parts in (("x", values), ("v", tangents))
        for index, part in enumerate(parts)
    }


def _observe_time(t: Tensor, state: State, past: Past) -> Tensor:
    """The outputs only limit the steps, so this is the cheapest observer."""
    return t
