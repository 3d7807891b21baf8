"""Validation of the solver's options and output times."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError
from rnn_track.solve.arguments import check_float_option, convert_times
from rnn_track.solve.events import Event, check_events
from rnn_track.solve.fractional.collocation import CollocationTableau
from rnn_track.solve.fractional.options import check_fractional_order, select_collocation
from rnn_track.solve.methods import TABLEAUS, ButcherTableau
from rnn_track.solve.state import Vector, convert_to_tensor, format_part_name
from rnn_track.validation import check_choice, check_seed

ENGINES = ("auto", "native", "torchdiffeq")
FLOAT32_ROUNDOFF = 2.0**-24  # the relative tolerance of limits, since torch.tensor(0.1) > 0.1
_MIN_RELATIVE_DURATION = 1e-12  # of the largest time: about 100 × `Equation.resolution`


@dataclass(frozen=True)
class SolverSettings:
    """The validated options of a `Solver`."""

    tableau: ButcherTableau
    rtol: float
    atol: Any  # None, a number or nested lists, or a dict of them by part name
    max_step: float | None
    step_size: float  # 0 for an adaptive method
    jumps: tuple[float, ...]
    is_sampled: bool  # jumps="steps": the field may jump at every point of the fixed grid
    max_delay: float  # infinite if none was given
    max_steps: float | None
    engine: str
    seed: int
    events: tuple[Event, ...]
    fractional_order: Any  # None, or plain values as for `atol`

    @property
    def is_fractional(self) -> bool:
        """Whether any order is below 1."""
        return isinstance(self.tableau, CollocationTableau)

    @staticmethod
    def from_options(
        *,
        method: str,
        rtol: float,
        atol: Any,
        max_step: float | None,
        step_size: float | None,
        jumps: Any,
        max_delay: float | None,
        max_steps: float | None,
        engine: str,
        seed: int,
        events: Any,
        fractional_order: Any,
    ) -> SolverSettings:
        """Validate the options of `ddeint`. An `ArgumentError` names the invalid one."""
        tableau = TABLEAUS[check_choice("method", method, TABLEAUS)]
        fractional_order = check_fractional_order(fractional_order)
        tableau = select_collocation(fractional_order, method, step_size) or tableau
        if tableau.is_adaptive and step_size is not None:
            raise ArgumentError(
                "step_size", f"must be omitted for the adaptive method={method}; or use method=rk4"
            )
        if not tableau.is_adaptive and step_size is None:
            raise ArgumentError("step_size", f"must be given for the fixed-step method={method}")
        if not tableau.is_adaptive and max_step is not None:
            raise ArgumentError("max_step", f"must be omitted for the fixed-step method={method}")
        is_sampled = isinstance(jumps, str) and jumps == "steps"
        if is_sampled and tableau.is_adaptive:
            raise ArgumentError("jumps", 'can be "steps" only for a method with a fixed step_size')
        if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
            seed = int(seed)
        if step_size is not None:
            step_size = check_float_option("step_size", step_size, exclusive_minimum=0)
        if max_delay is not None:
            max_delay = check_float_option("max_delay", max_delay, minimum=0)
        if max_steps is not None:
            max_steps = check_float_option("max_steps", max_steps, exclusive_minimum=0)
        if max_step is not None and not (type(max_step) is float and max_step == math.inf):
            max_step = check_float_option("max_step", max_step, exclusive_minimum=0)
        return SolverSettings(
            tableau,
            rtol=check_float_option("rtol", rtol, minimum=0),
            atol=_check_atol(atol),
            max_step=max_step,
            step_size=step_size or 0.0,
            jumps=() if is_sampled else tuple(np.unique(convert_times("jumps", jumps)).tolist()),
            is_sampled=is_sampled,
            max_delay=math.inf if max_delay is None else max_delay * (1 + FLOAT32_ROUNDOFF),
            max_steps=max_steps,
            engine=check_choice("engine", engine, ENGINES),
            seed=check_seed(seed),
            events=check_events(events),
            fractional_order=fractional_order,
        )


def check_times(name: str, values: Any) -> Vector:
    """Return `values` as a non-empty, finite, strictly increasing vector."""
    times = convert_times(name, values)
    if times.ndim != 1 or not times.size:
        raise ArgumentError(name, f"must be a vector of at least one time, got shape {times.shape}")
    (violations,) = np.nonzero(times[1:] <= times[:-1])
    if violations.size:
        index = violations[0]
        raise ArgumentError(
            name,
            f"must increase strictly, but {name}[{index + 1}]={times[index + 1]:.17g} "
            f"follows {name}[{index}]={times[index]:.17g}",
        )
    return np.ascontiguousarray(times)


def check_time_span(name: str, values: Any) -> Vector:
    """Return the times of a whole run, if float64 can resolve steps within their span."""
    times = check_times(name, values)
    start = float(times[0])
    end = float(times[-1])
    min_duration = _MIN_RELATIVE_DURATION * max(abs(start), abs(end))
    if len(times) > 1 and not min_duration < end - start < math.inf:
        raise ArgumentError(
            name,
            f"spans {start:.17g} to {end:.17g}, which float64 cannot divide into steps. "
            "Move the time origin closer to the start.",
        )
    return times


def _check_atol(atol: Any) -> Any:
    """Return `atol` as plain values, which a snapshot stores and compares."""
    if not isinstance(atol, Mapping):
        return _check_tolerances("atol", atol)
    if not atol:
        raise ArgumentError("atol", "must not be an empty dict")
    return {name: _check_tolerances(format_part_name("atol", name), atol[name]) for name in atol}


def _check_tolerances(name: str, values: Any) -> Any:
    if values is None:
        return None
    tensor = convert_to_tensor(values, name)
    if tensor.numel() <= 1:
        return check_float_option(name, values, exclusive_minimum=0)
    for extreme in (tensor.min(), tensor.max()):
        check_float_option(name, extreme, exclusive_minimum=0)
    return tensor.double().tolist()
