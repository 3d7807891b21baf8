"""Evaluate an equation at one point, with the history as its only past."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.compiler.call_recorder import CallRecorder
from rnn_track.solve.dense import DenseSolution
from rnn_track.solve.equation import Equation
from rnn_track.solve.state import flatten_parts


@dataclass(frozen=True)
class EquationEvaluation:
    """The user's functions at one point, with the flattened lags of their lookups."""

    slope: list[Tensor]
    outputs: list[Tensor]
    field_lags: Tensor
    output_lags: Tensor  # including those of the events
    lag_requires_grad: Tensor  # a Boolean for each of `field_lags`
    field_parts: NDArray[np.int64]  # for each of `field_lags`, as in `PastReader`
    output_parts: NDArray[np.int64]
    reset_states: list[list[Tensor]]  # by event
    changed_parts: list[list[int]]  # by event: the parts that its reset returns
    condition_start: int  # the index of the conditions' first entry in `output_lags`

    @property
    def condition_lags(self) -> Tensor:
        return self.output_lags[self.condition_start :]

    @property
    def condition_parts(self) -> NDArray[np.int64]:
        return self.output_parts[self.condition_start :]


def evaluate_equation(
    equation: Equation, time: float, x: Sequence[Tensor], recording: CallRecorder | None = None
) -> EquationEvaluation:
    """Evaluate the field just after `time`, as a step's first stage does, and the outputs at it."""
    recording = recording or CallRecorder(is_paused=True)
    solution = DenseSolution(equation)
    field_lags = [x[0].new_empty(0)]
    output_lags = [x[0].new_empty(0)]
    field_parts: list[int] = []
    output_parts: list[int] = []
    start_time = equation.make_time_tensor(equation.start)
    output_time = equation.make_time_tensor(time)
    stage_time = equation.make_time_tensor(time + equation.resolution)

    def read_past(
        t: Tensor, lags: list[Tensor], part: int, lag: Tensor, index: Tensor | None
    ) -> Tensor:
        recording.record_values("past", part, lag, index)
        with recording.pause_recording():
            lags.append(lag.to(equation.device, copy=True))
            (field_parts if lags is field_lags else output_parts).extend([part] * lag.numel())
            value = solution.read_past(t, x, part, lag, index)
        recording.mark_tensors_internal(value)
        return value

    recording.mark_tensors_internal([start_time, output_time, stage_time, *x])
    recording.record_values(equation.layout)
    with recording:
        slope = equation.evaluate_field(stage_time, x, partial(read_past, stage_time, field_lags))
        output_reader = partial(read_past, output_time, output_lags)
        outputs = equation.evaluate_observer(output_time, x, output_reader)
        recording.record_values(slope, outputs, equation.evaluate_history(start_time))
        reset_states = []
        for index in range(len(equation.settings.events)):
            with equation.translate_shape_errors(f"events[{index}].reset"):
                reset_states.append(equation.evaluate_reset(index, output_time, x, output_reader))
        condition_start = len(output_parts)
        if reset_states:
            with equation.translate_shape_errors("a condition in events"):
                levels = equation.evaluate_conditions(output_time, x, output_reader)
            recording.record_values(reset_states, levels)
        if equation.is_neutral and hasattr(equation.history_function, "derivative"):
            recording.record_values(equation.evaluate_history_slope(start_time))
    changed_parts = [
        [part for part, value in enumerate(state) if value is not x[part]] for state in reset_states
    ]
    masks = [torch.full_like(lag, lag.requires_grad, dtype=torch.bool) for lag in field_lags]
    return EquationEvaluation(
        slope,
        outputs,
        flatten_parts(field_lags),
        flatten_parts(output_lags),
        flatten_parts(masks),
        np.array(field_parts, np.int64),
        np.array(output_parts, np.int64),
        reset_states,
        changed_parts,
        condition_start,
    )


def evaluate_levels(equation: Equation, time: float, x: Sequence[Tensor]) -> list[Tensor]:
    """Evaluate only the conditions of the events."""
    t = equation.make_time_tensor(time)
    return equation.evaluate_conditions(t, x, partial(DenseSolution(equation).read_past, t, x))


def make_probe_point(equation: Equation, fraction: float) -> tuple[float, list[Tensor]]:
    """Return the time at `fraction` of the interval, and a perturbed copy of the initial state."""
    state = []
    for part in equation.initial_state:
        one_based_indices = torch.arange(1, part.numel() + 1, dtype=part.dtype, device=part.device)
        perturbation = torch.sin(100 * fraction * one_based_indices).reshape(part.shape)
        state.append(part.detach() * (1 + 0.1 * perturbation) + 0.01 * perturbation.abs())
    return equation.start + fraction * (equation.end - equation.start), state
