"""Many open-ended runs of one `SampledField` from a single compilation."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.sampled_field import SampledField, annotate_divergence
from rnn_track.errors import DivergenceError, InputError
from rnn_track.solve import Solver
from rnn_track.solve.equation import VectorField
from rnn_track.solve.integration import Integration
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.typing import Array

_HORIZON_GROWTH = 4


class FieldRunner:
    """Advances `field` by whole samples. The solver's end time grows as the run needs it."""

    def __init__(self, field: SampledField) -> None:
        self.field = field
        self._solvers: dict[VectorField | None, Solver] = {}  # by observer
        self._integration: Integration | None = None
        self._history = field.history()
        self._horizon = 0  # the sample at the integration's end time
        self._sample_index = 0

    @property
    def state(self) -> StateDict:
        """The named state after the latest row, or the history before the first."""
        return self._history if self._integration is None else self._integration.state

    def restart(self) -> None:
        """Return to t = 0, with the current values of the field's tensors."""
        integration = self._integration
        previous_history = self._history
        self._history = self.field.history()
        self._integration = None
        self._sample_index = 0
        if integration is None or not self._has_current_settings(integration):
            return
        if all(map(torch.equal, self._history.values(), previous_history.values(), strict=True)):
            # A longer constant lag or a changed integer tensor needs another `Solver.start`.
            with suppress(InputError):
                integration.restart(self._history)
                self._integration = integration

    def run_samples(self, row_count: int, stride: int, observe: VectorField) -> dict[str, Array]:
        """Return "t" and the signals of `observe` at `row_count` samples, `stride` apart.

        Raises:
            DivergenceError: Its `partial` has the rows until the failure, or is None.
        """
        stop_index = self._sample_index + row_count * stride
        times = np.arange(self._sample_index, stop_index, stride) / (1 / self.field.dt)
        integration = self._prepare_integration(stop_index, observe)
        self._sample_index = stop_index
        try:
            with annotate_divergence():
                return _convert_outputs(times, integration.advance(times))
        except DivergenceError as error:
            partial = _convert_outputs(times, error.partial)
            error.partial = partial if len(partial["t"]) else None
            raise

    def _has_current_settings(self, integration: Integration) -> bool:
        settings = integration.equation.settings
        if settings.jumps != tuple(self.field.jumps):
            return False
        if isinstance(integration, NativeIntegration) and not integration.kernel.has_variable_lags:
            return True  # `max_delay` is slow to compute, and `restart` checks the constant lags
        return (self.field.max_delay or math.inf) <= settings.max_delay

    def _prepare_integration(self, stop_index: int, observe: VectorField) -> Integration:
        """Return the integration, after moving it to a later end time or another observer."""
        previous = self._integration
        is_long_enough = stop_index <= self._horizon
        if previous is not None and is_long_enough and previous.equation.observer == observe:
            return previous
        new_solver = Solver(self.field, observe=observe, **self.field.get_solver_options())
        solver = self._solvers.setdefault(observe, new_solver)  # it keeps the compiled code
        solver.settings = new_solver.settings
        horizon = self._horizon
        if not is_long_enough:
            horizon = max(stop_index, _HORIZON_GROWTH * horizon)
        integration = solver.start(self._history, 0.0, horizon * self.field.dt)
        if previous is not None and self._sample_index:
            integration.restore_snapshot(previous.get_snapshot())
        self._integration = integration
        self._horizon = horizon
        return integration


def _convert_outputs(times: Array, outputs: Any) -> dict[str, Array]:
    signals = {name: output.numpy() for name, output in outputs.items()}
    return {"t": times[: len(signals["plant"])], **signals}
