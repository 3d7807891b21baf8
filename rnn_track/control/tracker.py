"""The complete adaptive controller, which maps the measurement and the reference to u."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.control.actuator import Actuator
from rnn_track.control.controllers import Controller, Identifier
from rnn_track.control.faults import Failure
from rnn_track.control.impulsive import Impulsive
from rnn_track.control.inner_law import InnerLaw
from rnn_track.control.inputs import (
    CONTROLLER_STATE_PREFIX,
    AdaptationSignals,
    ControllerInput,
    DelayedSignal,
    ReferenceSample,
    StateDict,
)
from rnn_track.control.laws import Law, make_optional_buffer
from rnn_track.control.trigger import HELD_STATES, Trigger
from rnn_track.errors import ArgumentError, InputError
from rnn_track.networks import Model
from rnn_track.networks.activations import ACTIVATION_FUNCTIONS
from rnn_track.solve import Past
from rnn_track.systems.plant import call_with_cloned_arguments
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_tensor, check_type, make_buffer


class ControllerOutput(NamedTuple):
    """The result of `Tracker.compute_control`.

    Attributes:
        u: The applied input: `command`, or its value at the last update of a `Trigger`.
        effect: G u.
        error: e − e_Δ, which drives the law and the controller's states.
        rates: The time derivatives of the controller's states.
        inputs: What the controller received.
        command: The input that the controller requests, after saturation.
    """

    u: Tensor
    effect: Tensor
    error: Tensor
    rates: StateDict
    inputs: ControllerInput
    command: Tensor


class Tracker(nn.Module):
    """A network, a controller and an adaptation law. It has no access to the plant.

    Under actuator saturation, the anti-windup state "cutoff" is the error e_Δ that sat(u) − u
    causes, and every integrating state is driven by e − e_Δ. The same holds for an input that a
    `Trigger` holds.

    Args:
        network: The model of the plant.
        controller: The feedback law.
        law: The adaptation law of the network's weights.
        actuator: The nominal input matrix and the saturation limit.
        start: Before this time u = 0, and only filter and observer states evolve.
        surface: Λ in s = ė + Λe for a second-order plant, a number or shape (n,).
        failure: Features that fail during the run.
        noisy: Whether the measurements are noisy, which enables the ridge of `Composite`.
        trigger: Holds u between its updates. None applies u continuously.

    Attributes:
        recorded_states: The keys of the states of `Controller.initialize_state`.
        plant_fractional_order: The nominal order α of the plant, which a loop sets. None is 1.
    """

    @check_argument_types
    def __init__(
        self,
        network: Model,
        controller: Controller,
        law: Law,
        actuator: Actuator,
        start: float = 0.0,
        surface: TensorLike = 5.0,
        failure: Failure | None = None,
        noisy: bool = True,
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.controller = controller
        self.law = law
        self.actuator = actuator
        self.start = make_optional_buffer("start", start)
        self.surface = make_buffer("surface", surface, (network.outputs,), exclusive_minimum=0)
        if failure is not None and len(failure.active_mask) != network.count:
            raise ArgumentError(
                "failure",
                f"must have neurons={network.count}, the network's feature count, "
                f"got {len(failure.active_mask)}",
            )
        self.failure = failure
        self.pinned: Tensor | None
        self.register_buffer("pinned", None, persistent=False)
        self.is_identifier = isinstance(controller, Identifier)
        if trigger is not None and isinstance(controller, Identifier | Impulsive):
            raise ArgumentError(
                "trigger",
                f"does not support controller={type(controller).__name__.lower()}, which has no "
                "feedback input to hold",
            )
        self.trigger = trigger
        self.plant_fractional_order: Any = None
        is_input_modified = actuator.limit is not None or trigger is not None
        self.has_anti_windup = is_input_modified and not self.is_identifier
        law.configure_for_network(network, noisy)
        controller.configure_for_network(network, law)
        output = network.weights.new_zeros(network.weights.shape[:-1])
        custom_state = self._initialize_custom_state(output)
        self.recorded_states = tuple(custom_state)
        self._custom_shapes = _get_custom_state_shapes(custom_state)
        self.inner_law = None
        if (layer := network.adaptive_layer) and controller.uses_model:
            if not law.robust or not ACTIVATION_FUNCTIONS[layer.activation].is_bounded:
                raise ArgumentError(
                    f"network.features.{network.adaptive_map_name}.gain",
                    "is above 0, and the proof for adaptive inner weights needs a bounded "
                    "activation and a law that bounds Ŵ: composite, leakage, e_modification, "
                    "projection or frozen",
                )
            self.inner_law = InnerLaw(network)

    def pin_nodes(self, nodes: TensorLike) -> None:
        """Control only these node indices. At other nodes u = 0, and the law's error is 0."""
        if self.network.coupling is None:
            raise ArgumentError("pinned", "needs a network on a graph")
        node_count = self.network.coupling.nodes
        indices = check_tensor("pinned", nodes, minimum=0, maximum=node_count - 1)
        if (indices != indices.round()).any():
            raise ArgumentError("pinned", "must contain integer node indices")
        mask = indices.new_zeros(node_count, 1).index_fill(0, indices.long().flatten(), 1)
        self.pinned = nn.Buffer(mask, persistent=False)

    def get_state_orders(self) -> dict[str, Any]:
        """Return the orders of the Caputo derivatives of the tracker's states, by their keys."""
        orders = self.controller.get_state_orders() | self.law.get_state_orders()
        if self.has_anti_windup or self.is_identifier:  # e_Δ and x̂ follow the plant's equation
            orders["estimate" if self.is_identifier else "cutoff"] = self.plant_fractional_order
        return {name: order for name, order in orders.items() if order not in (None, 1)}

    def check_support(self, feature: str) -> None:
        """Raise `InputError`, naming `feature`, if there are resets or Caputo derivatives."""
        if hybrid_feature := self.describe_hybrid_feature():
            raise InputError(f"{feature} does not support {hybrid_feature}")

    def describe_hybrid_feature(self) -> str | None:
        """Return the setting that needs resets or Caputo derivatives, or None if there is none."""
        if self.trigger is not None:
            return "event-triggered control (trigger.threshold)"
        if isinstance(self.controller, Impulsive):
            return "controller=impulsive"
        if self.plant_fractional_order is not None:
            return "a plant with a fractional_order below 1"
        return "a controller or law of fractional order" if self.get_state_orders() else None

    def check_fractional_support(self) -> None:
        """Raise `InputError` unless every part's design holds with Caputo derivatives."""
        if self.trigger is not None or isinstance(self.controller, Impulsive):
            raise InputError(f"fractional_order does not support {self.describe_hybrid_feature()}")
        if not self.controller.supports_fractional_order:
            raise InputError(
                f"The controller {type(self.controller).__name__} has no proof for a "
                "fractional_order below 1. Use controller=fractional_pid or direct"
            )
        if not self.law.supports_fractional_order or self.inner_law is not None:
            name = "of the inner weights" if self.inner_law else type(self.law).__name__
            raise InputError(
                f"The law {name} has no proof for a fractional_order below 1. Use "
                "law=fractional_gradient, frozen, or gradient without a dead_zone"
            )

    def make_initial_state(self, measured: Tensor) -> StateDict:
        """Return the tracker's states for the first measurement of the plant's state."""
        output = self.network.select_outputs(measured)
        state = self.law.initial(self.network.weights, output)
        state = state | self.controller.initialize_pid_state(output)
        state |= self.controller.initialize_observer(output)
        state |= self._initialize_custom_state(output)
        if self.is_identifier:
            state["estimate"] = output
        else:
            state |= self.law.initialize_compensation(output)
        if self.has_anti_windup:
            state["cutoff"] = torch.zeros_like(output)
        if self.trigger is not None:
            u = output.new_zeros(self.actuator.inputs)
            state |= self.trigger.make_initial_state(
                u, output, 0.0 if self.start is None else self.start
            )
        if self.inner_law is not None:
            state["inner weights"] = self.network.maps[self.network.adaptive_map_name].weight
        if self.failure is not None:
            # With "time failed", the state alone determines whether the failure has occurred.
            state["time failed"] = output.new_zeros(1)
        return state

    def compute_control(
        self,
        t: Tensor,
        state: StateDict,
        measured: DelayedSignal,
        reference: ReferenceSample | None,
        cutoff_past: Past,
    ) -> ControllerOutput:
        """Compute u and the rates of the controller's states.

        Args:
            t: The time.
            state: The states of `make_initial_state`.
            measured: The measurement of the plant's state.
            reference: The reference, or None for an `Identifier`.
            cutoff_past: The history of the state "cutoff".
        """
        inputs = self._make_controller_input(t, state, measured, reference)
        if isinstance(self.controller, Identifier):
            return self._evaluate_identifier(self.controller, inputs)

        error = inputs.error - state["cutoff"] if self.has_anti_windup else inputs.error
        error = self._mask_unpinned_nodes(error)
        effect, rates = self.controller.add_pid_terms(self.controller(inputs), state, error)
        if self.recorded_states:
            rates |= self._compute_custom_rates(inputs, error)
        if self.law.compensates and reference is not None:
            demand = reference.rate - inputs.reference_known_dynamics
            correction, compensation_rates = self.law.compute_compensation(
                state, demand, inputs.reference_learned_dynamics, self.controller.kp
            )
            effect = effect + correction
            rates |= compensation_rates
        effect = self._mask_inactive_values(t, effect)
        u = self.actuator.compute_input(measured.value, effect)
        if not self.has_anti_windup:
            return ControllerOutput(u, effect, error, rates, inputs, u)
        command = self._saturate_input(u)
        applied_u = command if self.trigger is None else state["held input"]
        effect_deficit = self.actuator.compute_effect(measured.value, applied_u - u)
        saturation_error = DelayedSignal(state["cutoff"], cutoff_past)
        unforced_rate = self.controller.compute_anti_windup_rate(inputs, saturation_error)
        rates["cutoff"] = unforced_rate + effect_deficit
        return ControllerOutput(applied_u, effect + effect_deficit, error, rates, inputs, command)

    def get_measured_error(self, control: ControllerOutput) -> Tensor:
        """Return the measured error of `control`, including e_Δ, with 0 at unpinned nodes."""
        return self._mask_unpinned_nodes(control.inputs.error)

    def compute_rates(self, state: StateDict, control: ControllerOutput) -> StateDict:
        """Return the rates of all states of `make_initial_state`."""
        inputs = control.inputs
        t = inputs.t
        output = self.network.select_outputs(inputs.measured.value)
        signals = self.make_adaptation_signals(
            control.error, inputs.features, output, inputs.known_dynamics, control.effect
        )
        rates = control.rates | self.law.rates(state, signals)
        if self.inner_law is not None:
            weights = inputs.weights if self.failure is None else self.failure(t, inputs.weights)
            rates["inner weights"] = self.inner_law(
                self.network, t, *inputs.measured, state["inner weights"], weights, control.error
            )
        if self.failure is not None:
            rates["time failed"] = (t >= self.failure.at).to(output.dtype).unsqueeze(0)
        unmasked_names = (*self.law.filters, *self.controller.filters, "time failed")
        rates = {
            name: rate if name in unmasked_names else self._mask_values_before_start(t, rate)
            for name, rate in rates.items()
        }
        if self.trigger is not None:
            rates |= {name: torch.zeros_like(state[name]) for name in HELD_STATES}
        return rates | self.controller.compute_observer_rates(state, output, control.effect)

    def make_adaptation_signals(
        self,
        error: Tensor,
        features: Tensor,
        output: Tensor,
        known_dynamics: Tensor,
        effect: Tensor,
    ) -> AdaptationSignals:
        """Return the law's inputs, from f₀(x) = `known_dynamics` and G u = `effect`."""
        scale: Tensor = self.network.scale
        if self.network.outputs != self.network.size:
            position_scale, velocity_scale = scale.chunk(2)
            scale = velocity_scale + self.surface * position_scale
        return AdaptationSignals(
            error=error,
            features=features,
            output=output,
            explained=known_dynamics + effect,
            prior=self.network.weights,
            known_dynamics=known_dynamics,
            kp=self.controller.kp,
            error_scale=scale,
        )

    def _make_controller_input(
        self, t: Tensor, state: StateDict, measured: DelayedSignal, sample: ReferenceSample | None
    ) -> ControllerInput:
        network = self.network
        if sample is None:
            error = network.select_outputs(measured.value) - state["estimate"]
            reference = measured
            rate = torch.zeros_like(error)
        else:
            reference = DelayedSignal(sample.value, sample.past)
            error = measured.value - sample.value
            rate = sample.rate
            if network.outputs != network.size:
                position_error, velocity_error = error.chunk(2, -1)
                error = velocity_error + self.surface * position_error
                rate = rate - self.surface * velocity_error
        weights = self.law.estimate(state, network.weights)
        features = network.compute_features(t, *measured, state.get("inner weights"))
        if self.failure is not None:
            weights = self.failure(t, weights)
            features = self.failure(t, features)
        return ControllerInput(
            t, measured, reference, error, rate, network, weights, features, state
        )

    def _evaluate_identifier(
        self, identifier: Identifier, inputs: ControllerInput
    ) -> ControllerOutput:
        """Apply the excitation, and return the rate of the estimate x̂."""
        t = inputs.t
        x = inputs.measured.value
        u = x.new_zeros(self.actuator.inputs)
        if identifier.excitation is not None:
            u = u + call_with_cloned_arguments(identifier.excitation, t)
            u = self._mask_inactive_values(t, self._saturate_input(u))
        effect = self.actuator.compute_effect(x, u)
        rates = {"estimate": identifier(inputs) + effect}
        if self.recorded_states:
            rates |= self._compute_custom_rates(inputs, inputs.error)
        return ControllerOutput(u, effect, inputs.error, rates, inputs, u)

    def _initialize_custom_state(self, output: Tensor) -> StateDict:
        """Return the states of `Controller.initialize_state` under their prefixed keys."""
        state = self.controller.initialize_state(output)
        argument = "controller.initialize_state()"
        check_type(argument, state, dict)
        for name, value in state.items():
            if not (isinstance(name, str) and name.isidentifier() and isinstance(value, Tensor)):
                raise ArgumentError(
                    argument,
                    f"must map identifiers to tensors, got {name!r}: {type(value).__name__}",
                )
        return {
            CONTROLLER_STATE_PREFIX + name: value.to(output.dtype) for name, value in state.items()
        }

    def _compute_custom_rates(self, inputs: ControllerInput, error: Tensor) -> StateDict:
        """Return the result of `Controller.compute_state_rates` under the prefixed keys."""
        rates = self.controller.compute_state_rates(inputs, error)
        rates = {CONTROLLER_STATE_PREFIX + name: rate for name, rate in rates.items()}
        if (shapes := _get_custom_state_shapes(rates)) != self._custom_shapes:
            raise ArgumentError(
                "controller.compute_state_rates()",
                f"must return tensors of the shapes {self._custom_shapes}, got {shapes}",
            )
        return rates

    def _saturate_input(self, u: Tensor) -> Tensor:
        limit = self.actuator.limit
        return u if limit is None else u.clamp(-limit, limit)

    def _mask_unpinned_nodes(self, value: Tensor) -> Tensor:
        return value if self.pinned is None else self.pinned * value

    def _mask_values_before_start(self, t: Tensor, value: Tensor) -> Tensor:
        return value if self.start is None else torch.where(t >= self.start, value, 0.0)

    def _mask_inactive_values(self, t: Tensor, value: Tensor) -> Tensor:
        """Return `value`, with 0 before `start` and at unpinned nodes."""
        return self._mask_values_before_start(t, self._mask_unpinned_nodes(value))


def _get_custom_state_shapes(state: StateDict) -> dict[str, tuple[int, ...] | None]:
    """Return the shape of each custom state by its unprefixed name, or None for a non-tensor."""
    return {
        key.removeprefix(CONTROLLER_STATE_PREFIX): (
            tuple(value.shape) if isinstance(value, Tensor) else None
        )
        for key, value in state.items()
    }
