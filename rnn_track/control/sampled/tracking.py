"""The discrete-time form of a `Tracker`. docs/sampled.md describes the discretization."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rnn_track.control.inputs import DelayedSignal, ReferenceSample, StateDict
from rnn_track.control.least_squares import LeastSquares
from rnn_track.control.sampled.compiled_system import CompiledSystem
from rnn_track.control.sampled.discrete_system import (
    MAX_GAP_SAMPLES,
    DiscreteTimeSystem,
    HistoryReader,
    replace_members,
)
from rnn_track.control.sampled.gains import (
    check_sample_time,
    compute_implicit_step_gains,
    compute_integral_gain,
    compute_max_step,
)
from rnn_track.control.sampled.history import resolve_max_delay
from rnn_track.control.tracker import ControllerOutput, Tracker
from rnn_track.errors import InputError
from rnn_track.systems.past import GammaChains, PastView, make_constant_reader
from rnn_track.typing import Array, TensorLike
from rnn_track.validation import check_argument_types

MIN_JUMP = 0.02  # second difference of the reference, relative to the network's scale


class DiscretizedTracker(DiscreteTimeSystem):
    """A tracker whose adaptation adds no sample of delay.

    Each call advances the filters over the interval that has just ended, updates the weights from
    the new error, and then computes u with the new weights.
    """

    optional_inputs = ("rate", "applied")
    extended_inputs = ("applied",)
    reads_previous_output = True

    def __init__(self, tracker: Tracker, dt: float, max_delay: float | None = None) -> None:
        super().__init__(dt)
        network = tracker.network
        tracker.check_support("sampled control")
        if tracker.is_identifier:
            raise InputError("controller=identifier has no control input, and so no sampled form")
        if not network.is_calibrated:
            raise InputError("network.scale is auto and not yet set: give a scale, or a ClosedLoop")
        check_sample_time(tracker, self.dt)
        self.tracker = tracker
        self.max_delay = resolve_max_delay(network, max_delay)
        state_shape = (*network.weights.shape[:-2], network.size)
        self.output_shape = tuple(tracker.actuator.inputs)
        self.input_shapes = {
            "measurement": state_shape,
            "reference": state_shape,
            "rate": network.weights.shape[:-1],
            "applied": self.output_shape,
        }
        self.kernel_names: dict[Hashable, str] = {}

    def saturate_output(self, output: Tensor) -> Tensor:
        limit = self.tracker.actuator.limit
        return output if limit is None else output.clamp(-limit, limit)

    def make_initial_state(self, t: Tensor, inputs: StateDict) -> StateDict:
        tracker = self.tracker
        state = tracker.make_initial_state(inputs["measurement"])
        chains = GammaChains(self.kernel_names)
        signals = inputs | state

        def read_constant_history(name: str, lag: Any, index: Tensor | None) -> Tensor:
            return make_constant_reader(signals[name])(lag, index)

        rate = torch.zeros_like(inputs["rate"])
        action = _evaluate_tracker(
            tracker, state, t, inputs | {"rate": rate}, read_constant_history, chains
        )
        tracker.compute_rates(state, action)  # discovers the gamma kernels that only a law reads
        if tracker.law.compensates:
            state["last slope"] = rate
        return state | chains.initial | self._collect_values_for_next_sample(inputs, action, chains)

    def forward(
        self,
        t: Tensor,
        elapsed: Tensor,
        state: StateDict,
        inputs: StateDict,
        read_history: HistoryReader,
    ) -> tuple[StateDict, Tensor]:
        # In the first call there is no previous output for a finite difference.
        time_since_output = torch.where(elapsed > 0, elapsed, 1e12 * self.dt)
        tracker, step = self._discretize_law(elapsed, time_since_output)
        law = tracker.law
        step_fraction = step / elapsed.clamp(min=1e-30)
        reference_change = (
            tracker.network.select_outputs(inputs["reference"]) - state["last reference"]
        )
        slope = step_fraction * reference_change / step.clamp(min=1e-30)
        if law.compensates:
            previous_slope = state["last slope"]
            state = state | {"last slope": slope}
            slope = self._limit_reference_slope(slope, previous_slope)
        inputs = inputs | {"rate": torch.where(inputs["rate"].isfinite(), inputs["rate"], slope)}

        state = state | self._correct_for_applied_input(state, inputs)
        state = state | self._update_observer(state, inputs, elapsed)
        euler_names = [name for name in state if f"rate of {name}" in state]
        state |= {name: state[name] + step * state[f"rate of {name}"] for name in euler_names}
        chains = GammaChains(self.kernel_names, state)
        action = _evaluate_tracker(tracker, state, t, inputs, read_history, chains)
        state = state | self._update_law_filters(tracker, state, action, step, step_fraction)

        compensation = law.initialize_compensation(action.error)
        updated = (*euler_names, *law.filters, *tracker.controller.observer_states, *compensation)
        state |= self._update_adaptive_states(tracker, state, action, step, elapsed, updated)

        implicit_tracker = compute_implicit_step_gains(tracker, state, step, self.dt)
        action = _evaluate_tracker(implicit_tracker, state, t, inputs, read_history, chains)
        for name in compensation:
            state[name] = state[name] + time_since_output * action.rates[name]
        return state | self._collect_values_for_next_sample(inputs, action, chains), action.u

    def _limit_reference_slope(self, slope: Tensor, previous: Tensor) -> Tensor:
        """Remove the impulse of a reference jump, which the law's lead term would amplify."""
        network = self.tracker.network
        is_jump = (slope - previous).abs() * self.dt > MIN_JUMP * network.select_outputs(
            network.scale
        )
        return torch.where(is_jump & (previous.abs() < slope.abs()), previous, slope)

    def _discretize_law(self, elapsed: Tensor, time_since_output: Tensor) -> tuple[Tracker, Tensor]:
        """Return the tracker for this call, and the part of `elapsed` over which it adapts."""
        tracker = self.tracker
        is_gap = elapsed > MAX_GAP_SAMPLES * self.dt
        step = torch.where(is_gap, 0.0, torch.minimum(elapsed, compute_max_step(tracker)))
        if not isinstance(tracker.law, LeastSquares):
            return tracker, step
        law = tracker.law.make_discrete_law(self.dt, time_since_output, self.epsilon)
        law.interval = torch.minimum(step, 1 / law.compute_bandwidth(tracker.controller.kp))
        return replace_members(tracker, law=law), law.interval

    def _correct_for_applied_input(self, state: StateDict, inputs: StateDict) -> StateDict:
        """Add G (applied − commanded) to the stored terms that contain the previous input."""
        applied = inputs["applied"]
        deviation = torch.where(applied.isfinite(), applied - inputs["output"], 0.0)
        effect = self.tracker.actuator.compute_effect(inputs["measurement"], deviation)
        names = "last effect", "rate of cutoff"
        return {name: state[name] + effect for name in names if name in state}

    def _update_observer(self, state: StateDict, inputs: StateDict, elapsed: Tensor) -> StateDict:
        """Advance the controller's observer over the interval that has just ended."""
        controller = self.tracker.controller
        if not controller.observer_states:
            return {}
        output = self.tracker.network.select_outputs(inputs["measurement"])
        interval = torch.where(elapsed > MAX_GAP_SAMPLES * self.dt, 0.0, elapsed)
        return controller.update_observer(
            state, state["last output"], output, state["last effect"], interval
        )

    def _update_law_filters(
        self,
        tracker: Tracker,
        state: StateDict,
        action: ControllerOutput,
        step: Tensor,
        step_fraction: Tensor,
    ) -> StateDict:
        """Advance the law's filters by the trapezoidal rule, with u under a zero-order hold."""
        law = tracker.law
        if not law.filters:
            return {}
        controller_input = action.inputs
        features = (state["last features"] + controller_input.features) / 2
        known = (state["last known"] + controller_input.known_dynamics) / 2
        signals = tracker.make_adaptation_signals(
            action.error, features, state["last output"], known, state["last effect"]
        )
        rates = law.rates(state, signals)
        filters = {name: state[name] + step * rates[name] for name in law.filters if name in state}
        if "filtered output" in filters:
            # The output's change outside the step must not enter the derivative estimate.
            change = (
                tracker.network.select_outputs(controller_input.measured.value)
                - state["last output"]
            )
            filters["filtered output"] = filters["filtered output"] + (1 - step_fraction) * change
        return filters

    def _update_adaptive_states(
        self,
        tracker: Tracker,
        state: StateDict,
        action: ControllerOutput,
        step: Tensor,
        elapsed: Tensor,
        excluded_names: tuple[str, ...],
    ) -> StateDict:
        """Advance the weights and the controller's states by a linearly implicit Euler step."""
        # Dividing the error by 1 + stiffness is the implicit step of (e, Ŵ), which is stable.
        stiffness = step**2 * compute_integral_gain(tracker, state, action.inputs.features)
        implicit_tracker = compute_implicit_step_gains(tracker, state, step, self.dt)
        rates = implicit_tracker.compute_rates(
            state, action._replace(error=action.error / (1 + stiffness))
        )
        updates = {}
        for name, rate in rates.items():
            if name in excluded_names:
                continue
            if name == "filtered error":
                implicit_rate = rate / (1 + elapsed / tracker.controller.filter_time)
                updates[name] = state[name] + elapsed * implicit_rate
            else:
                updates[name] = state[name] + step * rate
        return updates

    def _collect_values_for_next_sample(
        self, inputs: StateDict, action: ControllerOutput, chains: GammaChains
    ) -> StateDict:
        """Return the values of this sample that the next one reads."""
        tracker = self.tracker
        controller_input = action.inputs
        stored_values = {"last reference": tracker.network.select_outputs(inputs["reference"])}
        stored_values |= {f"rate of {name}": rate for name, rate in chains.rates.items()}
        if "cutoff" in action.rates:
            stored_values["rate of cutoff"] = action.rates["cutoff"]
        if tracker.law.filters or tracker.controller.observer_states:
            stored_values["last output"] = tracker.network.select_outputs(
                controller_input.measured.value
            )
            if tracker.law.filters:
                stored_values["last features"] = controller_input.features
                stored_values["last known"] = controller_input.known_dynamics
            stored_values["last effect"] = action.effect
        return stored_values


def _evaluate_tracker(
    tracker: Tracker,
    state: StateDict,
    t: Tensor,
    inputs: StateDict,
    read_history: HistoryReader,
    chains: GammaChains,
) -> ControllerOutput:
    def make_past(name: str) -> PastView:
        return PastView(partial(read_history, name), name, chains)

    measured = DelayedSignal(inputs["measurement"], make_past("measurement"))
    target = ReferenceSample(inputs["reference"], make_past("reference"), inputs["rate"], {})
    return tracker.compute_control(t, state, measured, target, make_past("cutoff"))


class SampledController(CompiledSystem):
    """A `Tracker` as a discrete-time controller, whose `step` is called about every `dt`.

    >>> controller = SampledController(loop.tracker, dt=0.001)
    >>> u = controller.step(t, measurement, reference)

    Args:
        tracker: The network, controller, adaptation law and actuator.
        dt: The nominal sample time. It is rejected if it is too long for the gains.
        max_delay: A bound on the time-varying delays. Constant delays need none.
        sensor_range: The valid measurements (low, high). A sample outside it is skipped.
    """

    @check_argument_types
    def __init__(
        self,
        tracker: Tracker,
        dt: float,
        max_delay: float | None = None,
        sensor_range: TensorLike = None,
    ) -> None:
        super().__init__(DiscretizedTracker(tracker, dt, max_delay), sensor_range)
        self.tracker = tracker

    def step(
        self,
        t: float,
        measurement: ArrayLike,
        reference: ArrayLike,
        rate: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> Array:
        """Compute the control input for one sample.

        Args:
            t: The time, which must increase from call to call.
            measurement: x, or (q, q̇) for a second-order plant. Shape (n,), or (nodes, n).
            reference: r, or (r, ṙ) for a second-order plant, in the same shape.
            rate: ṙ, or r̈ for a second-order plant. None is a backward difference of `reference`.
            applied: The mean input that the plant received since the previous call, in the shape
                of the result. Laws, observers and anti-windup use it in place of the command. A
                non-finite component defaults to the command.

        Returns:
            The input to hold until the next call. If `measurement` or `reference` is not finite,
            it is the previous input. `status` reports that, and a wrong call rate.
        """
        self.set_input("measurement", measurement)
        self.set_input("reference", reference)
        if rate is None:
            self._ports["rate"].fill(math.nan)
        else:
            self.set_input("rate", rate)
        if applied is not None:
            self.set_input("applied", applied)
        self._ports["extended"].fill(applied is not None)
        return self.run_step(t)

    @property
    def weights(self) -> Array:
        """A copy of the current weight estimate Ŵ."""
        if self.state["started"]:
            return self.estimate_weights(self.state).copy()
        return self.tracker.network.weights.detach().numpy().copy()

    def estimate_weights(self, state: Any) -> Any:
        """Return Ŵ for `state`, a mapping of NumPy arrays with the keys of `self.state`."""
        initial: Any = self.tracker.network.weights.detach().numpy()
        return self.tracker.law.estimate(state, initial)
