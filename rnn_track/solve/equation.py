"""An initial value problem, with the user's functions adapted to lists of float64 tensors."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.precision import Float64Promotion
from rnn_track.compiler.torch_internals import disable_function_modes
from rnn_track.errors import ArgumentError, Error
from rnn_track.solve import noise
from rnn_track.solve.arguments import check_callable
from rnn_track.solve.derivatives import compute_derivative
from rnn_track.solve.events import check_level
from rnn_track.solve.fractional.options import make_combination_error
from rnn_track.solve.methods import EULER
from rnn_track.solve.past import Past, PastReader, make_past
from rnn_track.solve.settings import SolverSettings
from rnn_track.solve.state import (
    State,
    StateLayout,
    Vector,
    check_element_count,
    format_part_name,
    get_result_dtypes,
)
from rnn_track.solve.step_limit import StepLimit
from rnn_track.solve.tolerance import (
    NEGLIGIBLE_STEP,
    SHORT_STEP_FRACTION,
    ToleranceState,
    initialize_tolerance,
)

type VectorField = Callable[[Tensor, State, Past], State]

LOOKUP_SHIFT = 0.5  # in multiples of the time resolution


class Equation:
    """ẋ = func(t, x, past) on [start, end], with x = history before `start`.

    Attributes:
        resolution: The smallest significant time difference. A shorter lag counts as zero. At a
            breakpoint the field is evaluated this far inside the step, for a one-sided limit.
        short_step: The largest step size that counts as short in `solve.tolerance`.
        explicit_atol: The user's atol of each component, or NaN where it is automatic.
        orders: The order of each component's derivative.
        precision_mode: Creates the context in which the user's functions run.
        is_neutral: Whether an evaluation so far has called `past.derivative`.
        lookup_shift: Added to the delayed times of all functions but the field. With events, it
            makes a lookup at a jump return the value after it.
        initial_state: The parts of x(start).
        history_end_state: The parts of the history at `start`. They differ if `x0` is given.
    """

    def __init__(
        self,
        func: VectorField,
        observer: VectorField | None,
        history: Any,
        x0: State | None,
        start: float,
        end: float,
        settings: SolverSettings,
    ) -> None:
        self.func = func
        self.observer = observer
        self.history = history
        self.x0 = x0
        self.history_function = history if callable(history) else None
        self.start = start
        self.end = end
        self.settings = settings
        self.resolution = 32 * sys.float_info.epsilon * max(abs(start), abs(end))
        # The transients of a stiff equation take short steps, and need the full accuracy.
        short_fraction = 0.0 if settings.tableau.is_implicit else SHORT_STEP_FRACTION
        self.short_step = max(short_fraction * (end - start), NEGLIGIBLE_STEP * self.resolution)
        self.is_neutral = False
        self.lookup_shift = LOOKUP_SHIFT * self.resolution if settings.events else 0.0
        self.precision_mode: Callable[[], AbstractContextManager[Any]] = Float64Promotion
        self.step_limit = StepLimit.from_option(settings.max_step, end - start, self.resolution)

        if callable(history):
            check_callable("history", history, "t")
        with self.precision_mode():
            history_end = history(torch.tensor(start)) if callable(history) else history
        initial_state = history_end if x0 is None else x0
        argument = "history" if x0 is None else "x0"
        self.layout = StateLayout.from_state(initial_state, argument)
        self.history_end_state = self.layout.split_state(history_end, "history", broadcast=True)
        self.set_initial_state(initial_state, argument)
        self.explicit_atol = self._expand_atol()
        self.orders = np.nan_to_num(self._expand_option("fractional_order"), nan=1.0)
        self.device = self.initial_state[0].device
        self.output_dtypes = get_result_dtypes(initial_state)
        self.output_layout = self.layout  # the observer's first evaluation replaces it

        self.diffusion = getattr(func, "diffusion", None)
        if not callable(self.diffusion):
            self.diffusion = None
        elif settings.is_fractional:
            raise make_combination_error("noise", "Remove the diffusion method of func")
        elif settings.tableau is not EULER:
            raise ArgumentError(
                "func",
                f"has a diffusion method, so it needs method=euler and a step_size, "
                f"got method={settings.tableau.name}",
            )
        self._noise_start = self.make_time_tensor(start)
        self.seed = torch.tensor(settings.seed, device=self.device)

    def derive_equation(
        self,
        func: VectorField,
        observer: VectorField | None,
        settings: SolverSettings,
        as_float64: bool = False,
    ) -> Equation:
        """Return an equation with the same history and interval. `as_float64` is for outputs."""
        x0 = self.layout.join_parts(self.initial_state) if as_float64 else self.x0
        derived = Equation(func, observer, self.history, x0, self.start, self.end, settings)
        if observer is not None and observer is self.observer:
            derived.output_layout = self.output_layout
            derived.output_dtypes = self.output_dtypes
        return derived

    def set_initial_state(self, state: State, argument: str) -> None:
        """Set x(start). Errors call the value `argument`."""
        self.initial_state = self.layout.split_state(state, argument)
        for name, part in zip(self.layout.names, self.initial_state, strict=True):
            if not part.isfinite().all():
                raise ArgumentError(
                    format_part_name(argument, name), "must be finite at the start time"
                )

    def initialize_tolerance(self, state: Vector) -> ToleranceState:
        """Return the tolerance for the initial `state`, shape (size,) or (size, members)."""
        return initialize_tolerance(self.explicit_atol, self.settings.rtol, state)

    def make_time_tensor(self, time: float) -> Tensor:
        return torch.tensor(time, dtype=torch.float64, device=self.device)

    def evaluate_history(self, t: Tensor) -> list[Tensor]:
        if self.history_function is None:
            return self.history_end_state
        with self.precision_mode():
            return self.layout.split_state(
                self.history_function(t.clone()), "history", broadcast=True
            )

    def evaluate_history_slope(self, t: Tensor) -> list[Tensor]:
        """Return the parts of the history's derivative: its method `derivative`, or by autograd."""
        if self.history_function is None:
            return [torch.zeros_like(part) for part in self.history_end_state]
        derivative = getattr(self.history_function, "derivative", None)
        if derivative is None:
            requires_grad = any(part.requires_grad for part in self.evaluate_history(t))
            return compute_derivative(
                lambda shift: self.evaluate_history(t + shift), t, create_graph=requires_grad
            )[1]
        with self.precision_mode():
            slope = derivative(t.clone())
            return self.layout.split_state(slope, "history.derivative", broadcast=True)

    def evaluate_field(self, t: Tensor, x: Sequence[Tensor], reader: PastReader) -> list[Tensor]:
        """Return the parts of ẋ, including the noise of an Itô equation."""
        with self.precision_mode():
            drift = self.func(*self._make_arguments(t, x, reader))
            drift = self.layout.split_state(drift, "the result of func")
            if self.diffusion is None:
                return drift
            return self._add_noise(t, drift, self.diffusion(*self._make_arguments(t, x, reader)))

    def evaluate_observer(self, t: Tensor, x: Sequence[Tensor], reader: PastReader) -> list[Tensor]:
        """Return the parts of the output at `t`, which is `x` if there is no observer."""
        if self.observer is None:
            return list(x)
        with self.precision_mode():
            outputs = self.observer(*self._make_arguments(t, x, reader))
            if self.output_layout is self.layout:
                # Hidden from recordings, in which the first call must equal the later ones.
                with disable_function_modes():
                    self.output_layout = StateLayout.from_state(outputs, "the result of observe")
                self.output_dtypes = self.output_dtypes[:1] * len(self.output_layout.names)
            return self.output_layout.split_state(outputs, "the result of observe")

    def evaluate_reset(
        self, event_index: int, t: Tensor, x: Sequence[Tensor], reader: PastReader
    ) -> list[Tensor]:
        """Return the parts of the state after an event. One that it omits is that of `x`."""
        reset = self.settings.events[event_index].reset
        if reset is None:
            return list(x)
        with self.precision_mode():
            result = reset(*self._make_arguments(t, x, reader))
            return self.layout.update_parts(x, result, f"the result of events[{event_index}].reset")

    def evaluate_conditions(
        self, t: Tensor, x: Sequence[Tensor], reader: PastReader
    ) -> list[Tensor]:
        """Return the scalar condition of each event that has one."""
        levels = []
        with self.precision_mode():
            for index, event in enumerate(self.settings.events):
                if event.condition is not None:
                    level = event.condition(*self._make_arguments(t, x, reader))
                    levels.append(check_level(index, level))
        return levels

    def check_output_size(self, row_count: int) -> None:
        """Raise `InputError` if `row_count` outputs would exceed the size limit."""
        advice = ". Use fewer times, a smaller `observe`, Solver.start or Solver.members."
        element_count = row_count * self.output_layout.total_size
        check_element_count(element_count, "The outputs at t", advice=advice)

    def unflatten_outputs(self, rows: Tensor) -> State:
        """Convert `rows`, shape (..., times, output size), to the user's structure and dtypes."""
        pairs = zip(self.output_layout.unflatten_parts(rows), self.output_dtypes, strict=True)
        return self.output_layout.join_parts([part.to(dtype) for part, dtype in pairs])

    @contextmanager
    def translate_shape_errors(self, argument: str = "func") -> Iterator[None]:
        """Report a failure of the first evaluation with its likely cause, the state's shape."""
        try:
            yield
        except Error:
            raise
        except (RuntimeError, IndexError) as error:
            shapes = self.layout.join_parts(self.layout.shapes)  # type: ignore[arg-type]
            raise ArgumentError(
                argument,
                f"failed on the initial state, which has shape {shapes} "
                f"(from x0, or else from history): {error}",
            ) from error

    def _make_arguments(
        self, t: Tensor, x: Sequence[Tensor], reader: PastReader
    ) -> tuple[Tensor, State, Past]:
        """Copy `t` and `x`, so that an in-place change of them does not reach the lookups."""
        state = self.layout.join_parts([part.clone() for part in x])
        return t.clone(), state, make_past(self.layout, reader)

    def _expand_option(self, option: str) -> Vector:
        """Broadcast a setting to the flattened state, with NaN where it is omitted."""
        layout = self.layout
        setting = getattr(self.settings, option)
        if not isinstance(setting, dict):
            setting = dict.fromkeys(layout.names, setting)
        for name in setting.keys() - set(layout.names):
            raise ArgumentError(option, f"has the key {name!r}, which is not a part of the state")
        parts = []
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            values = np.array(setting.get(name), float)  # None becomes NaN
            try:
                parts.append(np.broadcast_to(values, shape).ravel())
            except ValueError:
                raise ArgumentError(
                    format_part_name(option, name),
                    f"must broadcast to the state's shape {shape}, got {values.shape}",
                ) from None
        return np.concatenate(parts)

    def _expand_atol(self) -> Vector:
        settings = self.settings
        explicit_atol = self._expand_option("atol")
        if settings.tableau.is_adaptive and settings.rtol == 0 and np.isnan(explicit_atol).any():
            raise ArgumentError("atol", "must be given for every component if rtol is 0")
        return explicit_atol

    def _add_noise(self, t: Tensor, drift: list[Tensor], diffusion: State) -> list[Tensor]:
        """Return f + g ξₙ/√h with one ξₙ per step, whose Euler step is an Euler–Maruyama step."""
        layout = self.layout
        if isinstance(diffusion, Mapping) and layout.is_named:
            diffusion = {**dict.fromkeys(layout.names, 0.0), **diffusion}
        gains = layout.split_state(diffusion, "the result of diffusion", broadcast=True)
        step_size = self.settings.step_size
        step_index = torch.floor((t - self._noise_start) / step_size + 1e-3).long()
        samples = noise.sample_normal(self.seed, step_index, (layout.total_size,))
        white_noise = layout.unflatten_parts(samples / math.sqrt(step_size))
        return [f + g * xi for f, g, xi in zip(drift, gains, white_noise, strict=True)]
