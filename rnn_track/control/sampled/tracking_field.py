"""A `ClosedLoop` whose tracker runs in discrete time, as a vector field with events."""

from collections.abc import Mapping
from functools import partial
from typing import Any, override

import torch
from torch import Tensor

from rnn_track.control.inputs import ReferenceSample, StateDict
from rnn_track.control.loop import ClosedLoop
from rnn_track.control.process import Process
from rnn_track.control.sampled.discrete_system import replace_members
from rnn_track.control.sampled.first_order_lag import evaluate_decay, make_filter_quadrature
from rnn_track.control.sampled.held_controller import OUTPUT, STARTED
from rnn_track.control.sampled.sampled_field import MAX_DELAY_SAMPLES, SampledField
from rnn_track.control.sampled.tracking import DiscretizedTracker
from rnn_track.errors import InputError
from rnn_track.solve import Event, Past
from rnn_track.systems.past import ConstantStatePast, GammaChains, select_past_entry
from rnn_track.systems.plant import enter_solver_context
from rnn_track.typing import TensorLike
from rnn_track.validation import check_float, make_buffer


class TrackingField(SampledField):
    """The equations of a `SampledLoop`, which documents the arguments.

    The actuator's lag and the sensor's filter are linear, and are solved in closed form, so any
    time constant is stable. The held part "actuator" is (u, a − u) at the latest sample, before
    the input delay. The held part "sensor" is the filter's output after the sensor delay.
    """

    def __init__(
        self,
        loop: ClosedLoop,
        dt: float,
        latency: float,
        quantum: float,
        substeps: int,
        max_delay: float | None,
        sensor_range: TensorLike,
    ) -> None:
        system = DiscretizedTracker(loop.tracker, dt, max_delay)
        if sensor_range is not None:
            system.set_sensor_range(sensor_range)
        if hasattr(loop, "diffusion"):
            raise InputError("a sampled loop supports measurement noise, but not a diffusion term")
        super().__init__(system, quantum, substeps)
        self.loop = loop
        self.latency = make_buffer("latency", 0.0)
        self.set_latency(latency)
        self._variable_lag_bound = max_delay
        self._kernel_names: dict[Any, str] = {}
        self._make_kernel_states(self._make_continuous_history(loop.plant_history))

    @property
    @override
    def plant_history(self) -> Tensor:
        return self.loop.plant_history

    @property
    @override
    def start(self) -> float:
        return self.loop.start

    @property
    @override
    def events(self) -> list[Event]:
        events = [*self.loop.events, *super().events]
        if self.loop.process.input_lag is not None and self.substeps > 1:
            # `evaluate_decay` is discontinuous between steps, so each needs one-sided limits.
            events.append(Event(None, period=self.dt / self.substeps))
        return events

    @property
    @override
    def jumps(self) -> list[float]:
        return self.loop.jumps

    @property
    @override
    def max_delay(self) -> float | None:
        bounds = self.loop.max_delay, self._variable_lag_bound
        if bounds == (None, None):
            return None
        hardware_times = self.loop.process.get_delays_and_time_constants()
        hardware_delay = float(self.compute_input_delay()) + hardware_times["sensor_delay"]
        return max(bound or 0.0 for bound in bounds) + hardware_delay + 2 * self.dt

    def select_loop_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename those of this module's named `tensors` that belong to `loop`, relative to it."""
        own_tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        loop_tensors = *self.loop.named_parameters(), *self.loop.named_buffers()
        loop_names = {id(tensor): name for name, tensor in loop_tensors}
        return {
            loop_names[id(own_tensors[name])]: tensor
            for name, tensor in tensors.items()
            if id(own_tensors[name]) in loop_names
        }

    def set_latency(self, latency: float) -> None:
        """Validate the delays of the input and the sensor, and overwrite the buffer `latency`."""
        times = self.loop.process.get_delays_and_time_constants()
        limit = MAX_DELAY_SAMPLES * self.dt
        input_delay = check_float("input.delay", times["input_delay"], minimum=0, maximum=limit)
        check_float("sensor.delay", times["sensor_delay"], minimum=0, maximum=limit)
        self.latency.fill_(check_float("latency", latency, minimum=0, maximum=limit - input_delay))

    @override
    def compute_input_delay(self) -> Tensor:
        input_delay = self.loop.process.input_delay
        return self.latency if input_delay is None else self.latency + input_delay

    @override
    def history(self, plant: Tensor | None = None) -> StateDict:
        process = self.loop.process
        process.check_time_constants()
        x = self.plant_history if plant is None else plant
        state = self._make_continuous_history(x)
        if self._kernel_names:
            state |= self._make_kernel_states(state)
        if process.input_lag is not None:
            state["actuator"] = torch.zeros(2, *process.input_shape, dtype=torch.float64)
        if process.sensor_filter is not None:
            state["sensor"] = process.add_noise(self.plant_history.new_zeros(()), x)
        state = {name: value.detach().clone() for name, value in state.items()}
        return state | self.controller.make_history()

    @override
    def compute_rates(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        delay = self.compute_input_delay()
        time_constant = self.loop.process.input_lag
        if time_constant is None:
            u = past(delay)[OUTPUT]
        else:
            command, deviation = past(delay)["actuator"]
            decay = evaluate_decay(t, delay, time_constant, self.dt, self.substeps)
            u = command + decay * deviation
        chains = GammaChains(self._kernel_names, state)
        return self._compute_continuous_rates(t, state, past, chains, u)

    @override
    def sample_inputs(self, t: Tensor, state: StateDict, past: Past) -> tuple[StateDict, StateDict]:
        process = self._make_reseedable_process(t)
        sensor_parts = {}
        if process.sensor_filter is None:
            measurement = process.measure_state(t, state, past).value
        else:
            measurement = sensor_parts["sensor"] = self._advance_filter(process, t, state, past)
        target = self._evaluate_reference(t, state, past, GammaChains(self._kernel_names, state))
        inputs = {
            "measurement": self.quantize_measurement(measurement),
            "reference": target.value,
            "rate": target.rate.expand(self.controller.system.input_shapes["rate"]),
        }
        return inputs, sensor_parts

    @override
    def update_actuator(self, state: StateDict, controller_parts: StateDict) -> StateDict:
        if (time_constant := self.loop.process.input_lag) is None:
            return {}
        previous_command, deviation = state["actuator"]
        position = previous_command + torch.exp(-self.dt / time_constant) * deviation
        command = controller_parts[OUTPUT]
        return {"actuator": torch.stack([command, position - command])}

    @override
    def observe(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        initial_weights = self.loop.network.weights
        weights = self.loop.law.estimate(self.select_controller_state(state), initial_weights)
        if self.controller.can_skip:
            weights = torch.where(state[STARTED] > 0, weights, initial_weights)
        return self.observe_without_weights(t, state, past) | {"weights": weights}

    def observe_without_weights(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the signals of `observe` other than "weights"."""
        target = self._evaluate_reference(t, state, past, GammaChains(self._kernel_names, state))
        signals = {"reference": target.value, "plant": state["plant"], "control": state[OUTPUT]}
        if self.loop.order == 2:
            signals["reference"] = target.value.chunk(2, -1)[0]
            signals["plant"], signals["velocity"] = state["plant"].chunk(2, -1)
        controller_state = self.select_controller_state(state)
        return signals | {
            name: controller_state[name] for name in self.loop.tracker.recorded_states
        }

    def _make_continuous_history(self, x: Tensor) -> StateDict:
        assert self.loop.source is not None
        return {"plant": x} | self.loop.source.make_initial_state()

    def _make_kernel_states(self, state: StateDict) -> StateDict:
        """Return the initial states of the gamma kernels in the plant and the reference."""
        chains = GammaChains(self._kernel_names)
        t = self.plant_history.new_zeros(())
        u = t.new_zeros(self.loop.process.input_shape)
        with enter_solver_context():
            self._compute_continuous_rates(t, state, partial(ConstantStatePast, state), chains, u)
        return chains.initial

    def _compute_continuous_rates(
        self, t: Tensor, state: StateDict, past: Any, chains: GammaChains, u: Tensor
    ) -> StateDict:
        target = self._evaluate_reference(t, state, past, chains)
        rate = self.loop.process(t, state["plant"], select_past_entry(past, "plant", chains), u)
        return {"plant": rate} | target.rates | chains.rates

    def _evaluate_reference(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains
    ) -> ReferenceSample:
        assert self.loop.source is not None
        return self.loop.source(t, state, past, chains)

    def _advance_filter(self, process: Process, t: Tensor, state: StateDict, past: Past) -> Tensor:
        """Return the filter's output at t − sensor_delay, from its value one sample earlier."""
        assert process.sensor_filter is not None
        delay = process.sensor_delay
        delay = torch.zeros_like(self.latency) if delay is None else delay
        lags, weights = make_filter_quadrature(
            delay, self.compute_input_delay(), process.sensor_filter, self.dt, self.substeps
        )
        values = process.add_noise((t - lags).clamp(min=0), past(lags)["plant"])
        weights = weights.reshape(-1, *[1] * state["sensor"].ndim)
        return state["sensor"] + (weights * (values - state["sensor"])).sum(0)

    def _make_reseedable_process(self, t: Tensor) -> Process:
        """Return the process with a noise seed that depends on `t` in the trace.

        Otherwise its hash would be an integer constant of the code, which a restart cannot change.
        """
        process = self.loop.process
        if (noise := process.noise) is None:
            return process
        seed = noise.seed + torch.zeros_like(t, dtype=torch.int64)
        return replace_members(process, noise=replace_members(noise, seed=seed))
