"""Reject a vector field that is not a function of (t, x, past) alone, before it is integrated.

An adaptive method treats the difference between random evaluations as local error, and shrinks the
step until the run stalls. A fixed-step method has no error estimate, and accepts a random field.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rnn_track.compiler.side_effects import find_first_change, snapshot_generators
from rnn_track.errors import ArgumentError
from rnn_track.mappings import iterate_leaves
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import evaluate_equation, make_probe_point
from rnn_track.solve.state import flatten_parts

_MAX_SAMPLES_PER_POINT = 64  # a dropout layer may draw the same mask several times
_MIN_RELATIVE_NOISE = 1e-12  # a smaller difference may be rounding, as in a GPU's parallel sums


class _RunningStatisticsError(Exception):
    """Interrupts an evaluation before a normalization layer updates its running statistics."""


class _CallInspector(TorchFunctionMode):
    """Finds the torch calls that draw random numbers or update running statistics.

    Attributes:
        random_call_name: The first call during which a generator advanced, or None.
    """

    def __init__(self) -> None:
        super().__init__()
        self.random_call_name: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _updates_running_statistics(func, args, kwargs):
            raise _RunningStatisticsError
        if self.random_call_name is not None:
            return func(*args, **kwargs)
        generators = _find_generators(args, kwargs)
        previous_states = [generator.get_state() for generator in generators]
        result = func(*args, **kwargs)
        pairs = zip(generators, previous_states, strict=True)
        if not all(generator.get_state().equal(state) for generator, state in pairs):
            self.random_call_name = func.__name__
        return result


def check_deterministic_field(equation: Equation) -> None:
    """Raise `ArgumentError` for batch normalization in training mode, or for a random field.

    Another thread may advance a global generator too, so only differing results reject a field.
    """
    previous_generators = snapshot_generators(equation.func)
    inspector = _CallInspector()
    try:
        with inspector:
            _evaluate_slope(equation, equation.start, equation.initial_state)
    except _RunningStatisticsError:
        raise ArgumentError(
            "func",
            "calls BatchNorm or InstanceNorm in training mode, so every trial stage would update "
            "its running statistics. Call .eval() on it, or set track_running_stats=False.",
        ) from None
    except Exception:  # the engine evaluates the same point next, and reports the error
        return
    source = inspector.random_call_name or find_first_change(
        previous_generators, snapshot_generators(equation.func)
    )
    if source and equation.settings.tableau.is_adaptive and _has_visible_noise(equation):
        raise ArgumentError(
            "func",
            f"draws random numbers ({source}), so method={equation.settings.tableau.name} cannot "
            "estimate its local error. Call .eval() on a module with dropout, model noise with a "
            "`diffusion` method, or use method=euler or rk4 with a step_size.",
        )


def _updates_running_statistics(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is F.instance_norm:
        return kwargs["use_input_stats"] and kwargs["running_mean"] is not None
    return func is F.batch_norm and kwargs["training"] and args[1] is not None


def _find_generators(args: Any, kwargs: dict[str, Any]) -> list[torch.Generator]:
    """Return the generators from which a torch call with these arguments may draw."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    values = iterate_leaves((args, kwargs))
    return generators + [value for value in values if isinstance(value, torch.Generator)]


def _evaluate_slope(equation: Equation, time: float, state: list[Tensor]) -> Tensor:
    return flatten_parts(evaluate_equation(equation, time, state).slope).detach()


def _has_visible_noise(equation: Equation) -> bool:
    """Return whether evaluations at one point differ by more than `rtol` of the largest slope."""
    points = [(equation.start, equation.initial_state), make_probe_point(equation, 0.37)]
    references = []
    for time, state in points:
        with suppress(Exception):  # the field may be undefined at the probe point
            references.append((time, state, _evaluate_slope(equation, time, state)))
    scale = max((slope.nan_to_num(0).norm().item() for *_, slope in references), default=0.0)
    threshold = max(equation.settings.rtol, _MIN_RELATIVE_NOISE) * scale
    return any(
        (_evaluate_slope(equation, time, state) - slope).nan_to_num(0).norm() > threshold
        for _ in range(_MAX_SAMPLES_PER_POINT)
        for time, state, slope in references
    )
