"""Model predictive control with dead-time compensation and an adaptive Kalman filter."""

import math
from typing import Any

import torch
from torch import Tensor

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.discrete_system import HistoryReader
from rnn_track.control.sampled.kalman_filter import (
    FINITE_DIFFERENCE_STEP,
    ExtendedKalmanFilter,
    make_perturbations,
)
from rnn_track.control.sampled.output_controller import OutputController, OutputSystem
from rnn_track.control.sampled.state_space import DeadTimeModel, make_model_buffer
from rnn_track.errors import ArgumentError
from rnn_track.systems.algebra import matvec
from rnn_track.typing import TensorLike
from rnn_track.validation import check_float, make_buffer

_DEFAULT_LEARNING = 0.1
_DEFAULT_SMOOTHING = 0.01
_MAX_DEAD_TIME_STEPS = 12  # model steps across the shortest dead time
_HORIZON_STEPS = 8  # model steps across the rest of the prediction
_MAX_QUADRATURE_POINTS = 16  # for the mean of the input over one model step


class _PredictiveSystem(OutputSystem):
    """The planned input is a ramp over `horizon`, parameterized by its two endpoints.

    Each sample takes one Gauss–Newton step on the endpoints, to minimize the predicted tracking
    error. The states "input" and "aim" are the start and the end of the ramp.
    """

    optional_inputs = ("measurement",)

    def __init__(
        self,
        model: DeadTimeModel,
        dt: float,
        horizon: float,
        response: float,
        learning: float,
        smoothing: float,
    ) -> None:
        super().__init__(dt)
        self.model = model
        self.kalman_filter = ExtendedKalmanFilter(model, dt, response, learning)
        self.initial_output = model.idle_input
        self.horizon = horizon
        min_dead_time, max_dead_time = map(float, model.dead_time.aminmax())
        self.max_delay = max_dead_time + 2 * dt
        self.dead_time_steps = min(math.ceil(min_dead_time / dt), _MAX_DEAD_TIME_STEPS)
        dead_time_step = min_dead_time / max(self.dead_time_steps, 1)
        horizon_step = (horizon + max_dead_time - min_dead_time) / _HORIZON_STEPS
        self.dead_time_propagator = make_model_buffer(model.compute_propagator(dead_time_step))
        self.horizon_propagator = make_model_buffer(model.compute_propagator(horizon_step))
        step_sizes = torch.tensor(
            [dead_time_step] * self.dead_time_steps + [horizon_step] * _HORIZON_STEPS,
            dtype=torch.float64,
        )
        self.preview = step_sizes.cumsum(0)[self.dead_time_steps :].numpy()
        self._build_input_quadrature(step_sizes)

        perturbations = make_perturbations(2 * model.input_count).reshape(-1, 2, model.input_count)
        self.perturbations = make_model_buffer(perturbations * model.input_half_range)
        self.output_scale = make_model_buffer(model.compute_step_response(horizon).norm(dim=1))
        self.smoothing = make_buffer("smoothing", smoothing)
        self.input_shapes = {
            "measurement": (model.output_count,),
            "reference": (_HORIZON_STEPS, model.output_count),
        }
        self.output_shape = (model.input_count,)

    def _build_input_quadrature(self, step_sizes: Tensor) -> None:
        """Express the mean delayed input of each model step by past inputs and ramp endpoints."""
        dt = self.dt
        point_count = min(math.ceil(float(step_sizes.max()) / dt), _MAX_QUADRATURE_POINTS)
        fractions = (torch.arange(point_count, dtype=torch.float64) + 0.5) / point_count
        arrival_times = step_sizes.cumsum(0)[:, None] - step_sizes[:, None] * fractions
        send_times = arrival_times[..., None] - self.model.dead_time  # (steps, points, inputs)
        ramp_fractions = ((send_times - dt / 2) / self.horizon).clamp(max=1)
        ramp_basis = torch.stack([1 - ramp_fractions, ramp_fractions])
        self.history_lags = make_model_buffer((-send_times - dt / 2).clamp(min=0))
        self.history_weights = make_model_buffer((send_times < 0).double() / point_count)
        self.ramp_weights = make_model_buffer((ramp_basis * (send_times >= 0)).mean(2))

    def saturate_output(self, output: Tensor) -> Tensor:
        return self.model.saturate_input(output)

    def make_initial_state(self, t: Tensor, inputs: StateDict) -> StateDict:
        idle_input = self.model.idle_input
        return self.kalman_filter.make_initial_state() | {"input": idle_input, "aim": idle_input}

    def forward(
        self,
        t: Tensor,
        elapsed: Tensor,
        state: StateDict,
        inputs: StateDict,
        read_history: HistoryReader,
    ) -> tuple[StateDict, Tensor]:
        model = self.model
        input_indices = torch.arange(model.input_count)
        elapsed_samples = (elapsed / self.dt).clamp(max=2.0)
        # Each input is recorded at the end of its zero-order hold, dt/2 after the midpoint.
        lag = model.dead_time + (elapsed_samples - 1) * self.dt / 2
        delayed_input = read_history("input", lag, input_indices)
        measurement = inputs["measurement"]
        state = state | self.kalman_filter(state, delayed_input, elapsed_samples, measurement)

        past_inputs = read_history("input", self.history_lags, input_indices)
        pending_inputs = (self.history_weights * past_inputs).sum(1)
        ramp_start = state["input"] + (state["aim"] - state["input"]) * (self.dt / self.horizon)
        endpoints = torch.stack([ramp_start, state["aim"]])
        outputs = self._predict_outputs(state, pending_inputs, endpoints + self.perturbations)
        residuals = ((outputs - inputs["reference"]) / self.output_scale).flatten(1)
        update = self._compute_gauss_newton_step(residuals, endpoints)
        endpoints = model.saturate_input(endpoints + model.input_half_range * update)
        return state | {"input": endpoints[0], "aim": endpoints[1]}, endpoints[0]

    def _predict_outputs(self, state: StateDict, pending_inputs: Tensor, plans: Tensor) -> Tensor:
        """Return the outputs at t + `preview` under each plan, shape (plans, times, outputs)."""
        model = self.model
        correct_input = self.kalman_filter.correct_input
        x = state["estimate"]
        weights = state["weights"]
        for v in pending_inputs[: self.dead_time_steps]:
            rate = model.compute_rate(x, correct_input(x, v, weights))
            x = x + matvec(self.dead_time_propagator, rate)
        x = x.expand(len(plans), -1)
        outputs = []
        for step in range(self.dead_time_steps, len(pending_inputs)):
            v = pending_inputs[step] + (plans * self.ramp_weights[:, step]).sum(1)
            rate = model.compute_rate(x, correct_input(x, v, weights))
            x = x + matvec(self.horizon_propagator, rate)
            outputs.append(model.compute_output(x, correct_input(x, v, weights)))
        return torch.stack(outputs, 1)

    def _compute_gauss_newton_step(self, residuals: Tensor, endpoints: Tensor) -> Tensor:
        """Return the damped step. Endpoints that would saturate are fixed for a second solve."""
        half_range = self.model.input_half_range
        jacobian_transpose = (residuals[1:] - residuals[0]) / FINITE_DIFFERENCE_STEP
        identity = torch.eye(len(jacobian_transpose))
        damping = self.smoothing * _HORIZON_STEPS * identity
        hessian = jacobian_transpose @ jacobian_transpose.T + damping
        negative_gradient = -matvec(jacobian_transpose, residuals[0])
        unconstrained_step = torch.linalg.solve(hessian, negative_gradient).reshape(endpoints.shape)
        unconstrained = endpoints + half_range * unconstrained_step
        saturated = self.model.saturate_input(unconstrained)
        is_active = (unconstrained != saturated).flatten()
        step_to_limit = ((saturated - endpoints) / half_range).flatten()
        matrix = torch.where(is_active[:, None], identity, hessian)
        right_side = torch.where(is_active, step_to_limit, negative_gradient)
        return torch.linalg.solve(matrix, right_side).reshape(endpoints.shape)


def check_predictive_settings(dt: float, **settings: Any) -> None:
    """Validate the model-independent arguments of `PredictiveController`, before any fit."""
    for name, minimum in (("horizon", 2 * dt), ("response", dt)):
        if settings.get(name) is not None:
            check_float(name, settings[name], minimum=minimum)
    check_float("learning", settings.get("learning", 0), minimum=0)
    check_float("smoothing", settings.get("smoothing", 1), exclusive_minimum=0)


def make_predictive_system(
    model: Any,
    dt: float,
    limits: TensorLike,
    idle: TensorLike = None,
    horizon: float | None = None,
    response: float | None = None,
    learning: float = _DEFAULT_LEARNING,
    smoothing: float = _DEFAULT_SMOOTHING,
    sensor_range: TensorLike = None,
) -> OutputSystem:
    """Return the uncompiled system of a `PredictiveController` with these arguments."""
    dead_time_model = DeadTimeModel(model, limits, idle)
    dt = check_float("dt", dt, exclusive_minimum=0)
    check_predictive_settings(
        dt, horizon=horizon, response=response, learning=learning, smoothing=smoothing
    )
    if horizon is None:
        if not dead_time_model.time_constant < 1e5 * dt:
            raise ArgumentError(
                "horizon", "is required, because the model has no finite time constant"
            )
        horizon = max(dead_time_model.time_constant / 2, 4 * dt)
    if response is None:
        response = float(horizon) + float(dead_time_model.dead_time.max())
    settings = map(float, (horizon, response, learning, smoothing))
    with torch.no_grad():
        system = _PredictiveSystem(dead_time_model, dt, *settings)
    if sensor_range is not None:
        system.set_sensor_range(sensor_range)
    return system


class PredictiveController(OutputController):
    """Offset-free model predictive control of a plant with a dead time and unmeasured states.

        ẋ = f(x, v),    y = g(x, v),    v(t) = u(t − θ)

    >>> controller = PredictiveController(load_model("model.pt"), dt=1.0, limits=(0, 100))
    >>> u = controller.step(t, temperature, profile)

    Args:
        model: An `rnn` or `linear` model from `rnn_track.sysid`, or a module like `Tank`.
        dt: The sample time.
        limits: The saturation limits (low, high), each a number or shape (inputs,).
        idle: The input at whose equilibrium the plant starts. None is the valid input nearest to 0.
        horizon: The duration of the planned ramp. None is half the slowest time constant.
        response: The approximate time in which a load disturbance is estimated. None is
            `horizon` plus the longest dead time.
        learning: The adaptation rate of the model correction, relative to that of its bias.
        smoothing: The damping of the Gauss–Newton step.
        sensor_range: The valid measurements (low, high). Any other counts as missing.
    """

    def __init__(
        self,
        model: Any,
        dt: float,
        limits: TensorLike,
        idle: TensorLike = None,
        horizon: float | None = None,
        response: float | None = None,
        learning: float = _DEFAULT_LEARNING,
        smoothing: float = _DEFAULT_SMOOTHING,
        sensor_range: TensorLike = None,
    ) -> None:
        settings = horizon, response, learning, smoothing, sensor_range
        super().__init__(make_predictive_system(model, dt, limits, idle, *settings))
