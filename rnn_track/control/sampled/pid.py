"""A discrete PID controller with an optional Smith predictor, and its tuning."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.discrete_system import (
    MAX_GAP_SAMPLES,
    HistoryReader,
)
from rnn_track.control.sampled.output_controller import OutputController, OutputSystem
from rnn_track.control.sampled.state_space import DeadTimeModel, make_model_buffer
from rnn_track.errors import ArgumentError
from rnn_track.optimization import run_differential_evolution
from rnn_track.systems.algebra import matvec
from rnn_track.typing import Array, TensorLike
from rnn_track.validation import (
    check_argument_types,
    check_choice,
    check_float,
    check_integer,
    check_interval,
    check_tensor,
    make_buffer,
)

_GAIN_NAMES = ("kp", "ki", "kd", "filter_time", "preview")


class PIDSystem(OutputSystem):
    """The uncompiled system of a `PIDController`, which documents the arguments.

    The states "x" and "y" are those of the Smith predictor's model, without the dead time.
    """

    def __init__(
        self, dt: float, limits: TensorLike, idle: float | None = None, model: Any = None
    ) -> None:
        low, high = map(float, check_interval("limits", limits, ()))
        idle = min(max(0.0, low), high) if idle is None else idle
        check_tensor("idle", idle, minimum=low, maximum=high)
        predictor = None if model is None else DeadTimeModel(model, limits, idle)
        if predictor is not None and (predictor.input_count, predictor.output_count) != (1, 1):
            raise ArgumentError(
                "model",
                "must have one input and one output, "
                f"got {predictor.input_count} and {predictor.output_count}",
            )
        super().__init__(dt)
        self.limits = make_buffer("limits", limits, (2,))
        self.gains = make_buffer("gains", 1.0, (4,))
        self.initial_output = make_buffer("idle", idle, (1,))
        self.input_shapes = {"measurement": (1,), "reference": (1, 1)}
        self.output_shape = (1,)
        self.model = predictor
        if predictor is not None:
            with torch.no_grad():
                output = predictor.compute_output(predictor.equilibrium, predictor.idle_input)
                self.equilibrium_output = make_model_buffer(output)
                self.propagator = make_model_buffer(predictor.compute_propagator(dt))
            self.max_delay = float(predictor.dead_time)
        self.set_gains()

    def set_gains(
        self,
        kp: float = 1.0,
        ki: float = 0.0,
        kd: float = 0.0,
        filter_time: float | None = None,
        preview: float = 0.0,
    ) -> None:
        """Overwrite the gains. `PIDController.set_gains` documents the arguments."""
        filter_time = self.dt if filter_time is None else filter_time
        filter_time = check_float("filter_time", filter_time, exclusive_minimum=0)
        gains = [check_float("kp", kp), check_float("ki", ki), check_float("kd", kd), filter_time]
        self.gains.copy_(check_tensor("gains", gains))
        self.preview = np.array([check_float("preview", preview, minimum=0)])

    def saturate_output(self, output: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(output, self.limits[0]), self.limits[1])

    def make_initial_state(self, t: Tensor, inputs: StateDict) -> StateDict:
        assert self.initial_output is not None
        error = inputs["reference"][0] - inputs["measurement"]
        state = {"integral": self.initial_output, "filtered": error}
        if self.model is None:
            return state
        return state | {"x": self.model.equilibrium, "y": self.equilibrium_output}

    def forward(
        self,
        t: Tensor,
        elapsed: Tensor,
        state: StateDict,
        inputs: StateDict,
        read_history: HistoryReader,
    ) -> tuple[StateDict, Tensor]:
        kp, ki, kd, filter_time = self.gains
        model = self.model
        error = inputs["reference"][0] - inputs["measurement"]
        if model is not None:
            error = error - (state["y"] - read_history("y", model.dead_time[0], None))
        derivative = (error - state["filtered"]) / (filter_time + elapsed)
        integral = state["integral"] + elapsed.clamp(max=MAX_GAP_SAMPLES * self.dt) * ki * error
        unsaturated = kp * error + integral + kd * derivative
        u = self.saturate_output(unsaturated)
        is_winding_up = (unsaturated - u) * ki * error > 0
        state = state | {"integral": torch.where(is_winding_up, state["integral"], integral)}
        state["filtered"] = state["filtered"] + elapsed * derivative
        if model is not None:
            state["x"] = state["x"] + matvec(self.propagator, model.compute_rate(state["x"], u))
            state["y"] = model.compute_output(state["x"], u)
        return state, u


class PIDController(OutputController):
    """A single-loop PID controller with a filtered derivative and clamping anti-windup.

    Args:
        dt: The sample time.
        limits: The saturation limits (low, high) of u.
        idle: The initial value of the integral term. None is the valid input nearest to 0.
        model: A model with one input and one output, as `PredictiveController` accepts. It makes
            the controller a Smith predictor.
        sensor_range: The valid measurements (low, high). Any other counts as missing.
        **gains: The arguments of `set_gains`.
    """

    def __init__(
        self,
        dt: float,
        limits: TensorLike,
        idle: float | None = None,
        model: Any = None,
        sensor_range: TensorLike = None,
        **gains: float,
    ) -> None:
        self._pid = PIDSystem(dt, limits, idle, model)
        super().__init__(self._pid, sensor_range)
        self.set_gains(**gains)

    def set_gains(
        self,
        kp: float = 1.0,
        ki: float = 0.0,
        kd: float = 0.0,
        filter_time: float | None = None,
        preview: float = 0.0,
    ) -> None:
        """Set the gains and reset the state, without recompiling.

        Args:
            kp: The proportional gain.
            ki: The integral gain.
            kd: The derivative gain.
            filter_time: The time constant of the derivative filter. None is `dt`.
            preview: The offset from t at which the reference is read.
        """
        self._pid.set_gains(kp, ki, kd, filter_time, preview)
        self.reset()

    @check_argument_types
    def tune(
        self,
        cost: Callable[[PIDController], float],
        ranges: Mapping[str, Any],
        rounds: int = 25,
        seed: int = 0,
    ) -> dict[str, float]:
        """Set the gains that minimize `cost`, by differential evolution over their logarithms.

        Args:
            cost: A function of this controller, called once for each candidate.
            ranges: Positive bounds (low, high), by argument name of `set_gains`.
            rounds: The maximum number of generations.
            seed: The seed of the search.

        Returns:
            The best gains, by name.
        """

        def decode_gains(log_gains: Array) -> dict[str, float]:
            return dict(zip(ranges, np.exp(log_gains).tolist(), strict=True))

        def evaluate_cost(log_gains: Array) -> float:
            self.set_gains(**decode_gains(log_gains))
            return cost(self)

        if not ranges:
            raise ArgumentError("ranges", "must give (low, high) for at least one gain")
        bounds = [_compute_log_bounds(name, interval) for name, interval in ranges.items()]
        rounds = check_integer("rounds", rounds, maximum=10_000)
        seed = check_integer("seed", seed, minimum=0)
        best_point = run_differential_evolution(
            evaluate_cost, bounds, population=6, generation_count=rounds, seed=seed, tolerance=1e-3
        )
        best_gains = decode_gains(best_point)
        self.set_gains(**best_gains)
        return best_gains


def _compute_log_bounds(name: str, interval: Any) -> list[float]:
    check_choice("ranges", name, _GAIN_NAMES)
    low, high = check_tensor(name, interval, (2,), minimum=1e-30, maximum=1e30).log().tolist()
    if low > high:
        raise ArgumentError(name, f"must be (low, high), got {interval!r}")
    return [low, high]
