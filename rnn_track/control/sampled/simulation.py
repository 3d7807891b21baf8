"""Simulation of a `ClosedLoop` under a discrete-time controller."""

import math
from typing import Any

import numpy as np
import torch

from rnn_track.control.loop import ClosedLoop
from rnn_track.control.sampled.fixed_tensors import FixedTensors
from rnn_track.control.sampled.sampled_field import MAX_CONTROLLER_CALLS, MAX_RECORDED_ROWS
from rnn_track.control.sampled.tracking_field import TrackingField
from rnn_track.errors import DivergenceError, InputError
from rnn_track.solve import Solver
from rnn_track.solve.integration import Integration
from rnn_track.solve.settings import SolverSettings
from rnn_track.typing import Array, TensorLike
from rnn_track.validation import check_argument_types, check_integer

_HORIZON_GROWTH = 4


class SampledLoop:
    """A `ClosedLoop` whose controller runs every `dt`, with a zero-order hold on its output.

    Args:
        loop: The plant, reference and tracker.
        dt: The sample time.
        latency: A delay of the input, in addition to the loop's `input_delay`.
        quantum: The quantization step of the measurement, or 0 for none.
        substeps: The number of Runge–Kutta steps of the plant per sample.
        max_delay: A bound on the time-varying delays. Constant delays need none.
        sensor_range: The valid measurements (low, high). A sample outside it is skipped.

    Attributes:
        field: The loop as a vector field with `history`, `observe` and `get_solver_options`.
    """

    @check_argument_types
    def __init__(
        self,
        loop: ClosedLoop,
        dt: float,
        latency: float = 0.0,
        quantum: float = 0.0,
        substeps: int = 2,
        max_delay: float | None = None,
        sensor_range: TensorLike = None,
    ) -> None:
        self.loop = loop
        self.field = TrackingField(loop, dt, latency, quantum, substeps, max_delay, sensor_range)
        self._fixed_tensors = FixedTensors(loop)
        self._solvers: dict[bool, Solver] = {}  # by `record_weights`
        self._integration: Integration | None = None
        self._history = self.field.history()
        self._options = self.field.get_solver_options()
        self._records_weights = True
        self._horizon = 0  # the sample at the integration's end time
        self._sample_index = 0

    @property
    def latency(self) -> float:
        """The delay of the input, apart from the loop's `input_delay`."""
        return self.field.latency.item()

    @property
    def controller_state(self) -> dict[str, Array]:
        """A copy of the controller's state by name, after the latest row of `run`."""
        state = self._history if self._integration is None else self._integration.state
        parts = self.field.select_controller_state(state)
        return {name: part.numpy().copy() for name, part in parts.items()}

    def reset(self, latency: float | None = None) -> None:
        """Restart from t = 0 with the current values of the modules' buffers, without recompiling.

        A term that was absent at construction, such as a zero `input_lag`, stays absent.

        Args:
            latency: The new latency. None keeps the current one.
        """
        field = self.field
        self._fixed_tensors.check_unchanged()
        field.set_latency(self.latency if latency is None else latency)
        history = field.history()
        jumps = field.jumps
        max_delay = field.max_delay
        can_restart = (
            jumps == self._options["jumps"]
            and (max_delay or math.inf) <= (self._options["max_delay"] or math.inf)
            and all(map(torch.equal, history.values(), self._history.values(), strict=True))
        )
        self._sample_index = 0
        integration = self._integration
        self._integration = None
        if not can_restart:
            self._history = history
            self._options |= {"jumps": jumps, "max_delay": max_delay}
        elif integration is not None:
            try:
                integration.restart(history)
            except InputError:
                return  # `run` starts a new integration, which compiles again or names the cause
            self._integration = integration

    @check_argument_types
    def run(self, samples: int, every: int = 1, record_weights: bool = True) -> dict[str, Array]:
        """Continue the simulation for `samples` · `every` sample times.

        Args:
            samples: The number of rows to record.
            every: The number of sample times between rows.
            record_weights: Whether the result includes "weights".

        Returns:
            The signals by name, as in `ClosedLoop.simulate`, each with `samples` rows.

        Raises:
            DivergenceError: The loop diverged. The error's `partial` has the rows until then.
        """
        samples = check_integer("samples", samples, maximum=MAX_RECORDED_ROWS)
        every = check_integer("every", every, maximum=MAX_CONTROLLER_CALLS // samples)
        stop_index = self._sample_index + samples * every
        times = np.arange(self._sample_index, stop_index, every) / (1 / self.field.dt)
        integration = self._prepare_integration(stop_index, record_weights)
        self._sample_index = stop_index
        try:
            return convert_outputs(times, integration.advance(times))
        except DivergenceError as error:
            partial = convert_outputs(times, error.partial)
            error.partial = partial if len(partial["t"]) else None
            raise

    def _prepare_integration(self, stop_index: int, record_weights: bool) -> Integration:
        """Return the integration, after moving it to a later end time or another observer."""
        previous = self._integration
        is_long_enough = stop_index <= self._horizon
        if previous is not None and is_long_enough and record_weights == self._records_weights:
            return previous
        field = self.field
        observe = field.observe if record_weights else field.observe_without_weights
        solver = Solver(field, observe=observe, **self._options)
        settings: SolverSettings = solver.settings
        solver = self._solvers.setdefault(record_weights, solver)  # it has the compiled code
        solver.settings = settings
        horizon = self._horizon
        if not is_long_enough:
            horizon = max(stop_index, _HORIZON_GROWTH * horizon)
        integration = solver.start(self._history, 0.0, horizon * field.dt)
        if previous is not None and self._sample_index:
            integration.restore_snapshot(previous.get_snapshot())
        self._integration = integration
        self._horizon = horizon
        self._records_weights = record_weights
        return integration


def convert_outputs(times: Array, outputs: Any) -> dict[str, Array]:
    """Return the solver's named `outputs` as arrays, with their leading part of `times` as "t"."""
    signals = {name: output.numpy() for name, output in outputs.items()}
    return {"t": times[: len(signals["plant"])], **signals}
