"""Code generation for the error norm, and for the automatic atol of `solve.tolerance`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from rnn_track.compiler.ir import Value
from rnn_track.solve import tolerance
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.workspace import ChunkFunction
from rnn_track.solve.tolerance import Relaxation, ToleranceState


class ErrorNormEmitter:
    """Emits the code that reads and updates `workspace.atol` and `workspace.phase`."""

    def __init__(self, functions: EquationEmitter) -> None:
        self.functions = functions
        self.workspace = functions.workspace
        self.code = self.workspace.code

    def emit_squared_error_ratio(self, error: ChunkFunction, length: Value) -> Value:
        """Return the mean square of `error` divided by the tolerance, for a step of `length`."""
        workspace = self.workspace
        code = self.code
        variables = [code.declare_variable(value) for value in Relaxation()]
        with code.emit_if(length <= workspace.short_step.value):
            mean_atol = workspace.emit_state_sum(workspace.atol.load) / workspace.layout.total_size
            values = tolerance.compute_relaxation(
                code.where,
                mean_atol,
                workspace.rtol.value,
                length,
                workspace.short_step.value,
                workspace.resolution.value,
            )
            for variable, value in zip(variables, values, strict=True):
                variable.value = value
        relaxation = Relaxation(*(variable.value for variable in variables))

        def emit_term(offset: Value | int, width: int) -> Value:
            trial = workspace.trial_state.load(offset, width)
            ratio = error(offset, width) / tolerance.compute_tolerance(
                code.where,
                self._load_tolerance(offset, width),
                workspace.rtol.value,
                workspace.state.load(offset, width),
                trial,
                length * workspace.slopes[0].load(offset, width),
                relaxation,
            )
            return ratio * ratio + 0.0 * trial  # NaN unless the trial state is finite

        return workspace.emit_state_sum(emit_term, workspace.moving_parts) * (
            1 / workspace.layout.total_size
        )

    def emit_tolerance_update(self, length: Value) -> None:
        """Account for the accepted step from `state` to `trial_state`."""
        workspace = self.workspace
        short_length = self.code.where(length <= workspace.short_step.value, length, 0.0)
        with self.code.emit_if(workspace.probe_perturbation.value > 0.0):
            for offset, width in workspace.iterate_chunks(workspace.moving_parts):
                workspace.atol[offset], workspace.phase[offset] = tolerance.update_tolerance(
                    self.code.where,
                    self._load_tolerance(offset, width),
                    workspace.rtol.value,
                    workspace.state.load(offset, width),
                    workspace.trial_state.load(offset, width),
                    short_length * workspace.slopes[0].load(offset, width),
                )

    def emit_prediction(self, error: ChunkFunction) -> None:
        """Account for a rejected step that ended in `trial_state`."""
        workspace = self.workspace
        code = self.code

        def emit_instability(offset: Value | int, width: int) -> Value:
            return tolerance.is_unstable(
                self._load_tolerance(offset, width),
                workspace.state.load(offset, width),
                workspace.trial_state.load(offset, width),
                error(offset, width),
            ).to("float")

        with code.emit_if(workspace.emit_state_sum(emit_instability).eq(0.0)):
            for offset, width in workspace.iterate_chunks():
                workspace.atol[offset] = tolerance.apply_prediction(
                    code.where,
                    self._load_tolerance(offset, width),
                    workspace.rtol.value,
                    workspace.trial_state.load(offset, width),
                )

    def emit_probe(self, length: Value) -> None:
        """Probe the field near the current state. This overwrites the slopes of stages 1 to 3."""
        workspace = self.workspace
        code = self.code
        slopes = workspace.slopes[1:4]
        floor: Callable[[Value], Value] = partial(code.emit_instruction, "floor")
        point_count = code.declare_variable(0.0)
        with code.emit_loop():  # a loop, so that a small field is inlined only once
            workspace.emit_copy(slopes[2], slopes[1])
            workspace.emit_copy(slopes[1], slopes[0])
            point_count.value += 1.0
            distance = point_count.value * workspace.probe_perturbation.value
            for offset, width in workspace.iterate_chunks():
                index = code.make_constant(np.arange(width, dtype=float)) + offset
                factor = 1.0 + distance * tolerance.compute_probe_direction(index, floor)
                workspace.stage_state[offset] = factor * workspace.state.load(offset, width)
            time = tolerance.compute_probe_time(
                workspace.time.value, point_count.value, workspace.resolution.value
            )
            self.functions.emit_field_call(time, 1, workspace.stage_state)
            code.emit_break_if(point_count.value >= len(slopes))
        for offset, width in workspace.iterate_chunks():
            values = [slope.load(offset, width) for slope in slopes]
            current = self._load_tolerance(offset, width)
            workspace.atol[offset] = tolerance.apply_probe(code.where, current, length, values)

    def _load_tolerance(self, offset: Value | int, width: int) -> ToleranceState:
        workspace = self.workspace
        return ToleranceState(
            workspace.atol.load(offset, width), workspace.phase.load(offset, width)
        )
