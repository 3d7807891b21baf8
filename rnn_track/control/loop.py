"""Plant, reference and adaptive controller as one delay differential equation."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control.actuator import Actuator
from rnn_track.control.controllers import Controller, Identifier
from rnn_track.control.delayed_state import DelayedState
from rnn_track.control.faults import Change, Failure, Noise
from rnn_track.control.fractional import REFERENCE_RATE_STATE, FractionalReferenceRate
from rnn_track.control.function_signal import TimeFunction
from rnn_track.control.ideal_weights import fit_ideal_weights
from rnn_track.control.impulsive import IMPULSE_STATE, Impulsive
from rnn_track.control.inputs import ReferenceSample, StateDict
from rnn_track.control.krasovskii import KrasovskiiFunctional
from rnn_track.control.laws import Law
from rnn_track.control.process import Process
from rnn_track.control.reference import (
    SignalReference,
    SystemReference,
    make_batch_arguments,
    make_reference_source,
    simulate_open_loop,
)
from rnn_track.control.tracker import ControllerOutput, Tracker
from rnn_track.control.trigger import Trigger
from rnn_track.errors import ArgumentError, DivergenceError, InputError
from rnn_track.networks import Model
from rnn_track.solve import Event, Past, ddeint
from rnn_track.solve.settings import check_times
from rnn_track.systems import Graph, OpenLoop, Signal
from rnn_track.systems.delays import Delay
from rnn_track.systems.fractional import (
    convert_to_order_option,
    get_fractional_order,
    is_fractional,
)
from rnn_track.systems.past import ConstantStatePast, GammaChains, select_past_entry
from rnn_track.systems.plant import (
    check_full_actuation,
    collect_switching_events,
    enter_solver_context,
    evaluate_diffusion,
    get_input_shape,
    resolve_initial_state,
)
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_float

_TIME_ROUNDOFF = 1e-12  # relative: a multiple of an interval may round to just below `start`


class ClosedLoop(nn.Module):
    """A plant under adaptive control, as a right-hand side for `ddeint` with a named state.

    >>> loop = ClosedLoop(plant, lambda t: torch.sin(t), network, Direct(), Composite())
    >>> run = loop.simulate(torch.linspace(0, 10, 1001))
    >>> error = run["plant"] - run["reference"]

    Args:
        plant: A module with `forward(t, x, past, u)`, which returns ẋ.
        reference: A `Signal`, a system that runs with u = 0, or a function of a scalar tensor t
            that returns a scalar or shape (n,). An `Identifier` ignores it, and accepts None.
        network: The model of the plant.
        controller: The feedback law.
        law: The adaptation law of the network's weights.
        plant_history: The plant's state at and before t = 0. The default is `plant.history`.
        reference_history: The same for a reference system.
        start: The time at which control and adaptation start.
        surface: Λ in s = ė + Λe for a second-order plant, a number or shape (n,).
        input_limit: The saturation limit of |u|. The default is `plant.input_limit`, if any.
        input_gain: A factor on u that the controller does not know.
        input_lag: The time constant of a first-order actuator.
        input_delay: The transport delay from the controller to the actuator.
        sensor_delay: The transport delay from the sensor filter to the controller.
        sensor_filter: The time constant of a first-order filter on the noisy measurement.
        disturbance: A signal that is added to ẋ, or to q̈.
        noise: Measurement noise.
        change: A plant that replaces `plant` during the run.
        failure: Features that fail during the run.
        survey: The duration of reference from which a network with scale="auto" is calibrated.
        diagnose: Whether to record the weight error and the Lyapunov function, if they exist.
        pinned: The indices of the controlled nodes of a graph. None controls all of them.
        cached_survey: An earlier result of `sample_operating_region` for the same reference.
        trigger: Holds u between event-triggered updates. None applies u continuously.

    Attributes:
        fractional_order: The solver's option of that name, or None for ordinary derivatives.
    """

    @check_argument_types
    def __init__(
        self,
        plant: nn.Module,
        reference: nn.Module | TimeFunction | None,
        network: Model,
        controller: Controller,
        law: Law,
        *,
        plant_history: TensorLike = None,
        reference_history: TensorLike = None,
        start: float = 0.0,
        surface: TensorLike = 5.0,
        input_limit: TensorLike = None,
        input_gain: TensorLike = None,
        input_lag: float = 0.0,
        input_delay: float = 0.0,
        sensor_delay: float = 0.0,
        sensor_filter: float = 0.0,
        disturbance: Signal | None = None,
        noise: Noise | None = None,
        change: Change | None = None,
        failure: Failure | None = None,
        survey: float = 100.0,
        diagnose: bool = True,
        pinned: TensorLike = None,
        cached_survey: tuple[Tensor, Tensor] | None = None,
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__()
        x = resolve_initial_state(plant, plant_history, "plant.history")
        self.plant_history = x
        self.process = Process(
            plant,
            x,
            input_gain,
            disturbance,
            noise,
            change,
            input_lag=input_lag,
            input_delay=input_delay,
            sensor_delay=sensor_delay,
            sensor_filter=sensor_filter,
        )
        self.order = self.process.order
        self.labels = getattr(plant, "labels", None) or getattr(reference, "labels", None)
        self.survey_duration = check_float("survey", survey, exclusive_minimum=0)
        self._cached_survey = cached_survey
        output_shape = (*x.shape[:-1], x.shape[-1] // self.order)
        if network.size != x.shape[-1] or network.weights.shape[:-1] != output_shape:
            raise ArgumentError(
                "network",
                f"must have size {x.shape[-1]} and outputs of shape {output_shape} for this plant "
                f"of order {self.order}, got size {network.size} and shape "
                f"{tuple(network.weights.shape[:-1])}: check its size, order and coupling",
            )

        limit = getattr(plant, "input_limit", None) if input_limit is None else input_limit
        matrix = getattr(plant, "input_matrix", None)
        actuator = Actuator(get_input_shape(plant, x), matrix, limit)
        actuator.share_plant_buffers(plant, {"matrix": matrix, "limit": limit})
        self.tracker = Tracker(
            network, controller, law, actuator, start, surface, failure, noise is not None, trigger
        )
        if pinned is not None:
            self.tracker.pin_nodes(pinned)

        self.source: SignalReference | SystemReference | None = None
        if not isinstance(controller, Identifier):
            self._check_actuation()
            self.source = make_reference_source(
                reference, reference_history, tuple(x.shape), self.order
            )
        if isinstance(controller, Impulsive):
            self._check_impulsive_actuation()
        self.reference_rate: FractionalReferenceRate | None = None
        self.fractional_order = self._configure_fractional_orders() or None
        if not network.is_calibrated:
            network.calibrate_scaling(*make_batch_arguments(*self.sample_operating_region()), x)

        self.kernels: dict[Hashable, str] = {}
        if self.process.is_stochastic or hasattr(self.reference, "diffusion"):
            self.diffusion = self._compute_diffusion
        self.ideal_weights: Tensor | None = None
        self.krasovskii: KrasovskiiFunctional | None = None
        self.monotone = False
        self.diagnose = bool(diagnose) and controller.uses_model and not network.adaptive_map_name
        self.diagnose &= pinned is None  # unpinned nodes do not adapt, so V may increase

    @property
    def plant(self) -> nn.Module:
        """The plant before any `change`."""
        return self.process.plant

    @property
    def network(self) -> Model:
        """The tracker's model."""
        return self.tracker.network

    @property
    def controller(self) -> Controller:
        """The tracker's controller."""
        return self.tracker.controller

    @property
    def law(self) -> Law:
        """The tracker's adaptation law."""
        return self.tracker.law

    @property
    def actuator(self) -> Actuator:
        """The nominal input matrix and the saturation limit."""
        return self.tracker.actuator

    @property
    def reference(self) -> nn.Module | None:
        """The reference signal or system, or None for an `Identifier`."""
        return None if self.source is None else next(self.source.children())

    @property
    def start(self) -> float:
        """The time at which control and adaptation start."""
        return 0.0 if self.tracker.start is None else self.tracker.start.item()

    @property
    def event_times(self) -> dict[str, float]:
        """The times of `start`, `change` and `failure`, by their labels in figures."""
        events = {"control on": self.start} if self.start else {}
        if self.process.change is not None:
            events["plant changes"] = self.process.change.at.item()
        if self.tracker.failure is not None:
            events["neurons fail"] = self.tracker.failure.at.item()
        return events

    @property
    def events(self) -> Sequence[Event]:
        """The solver's option `events`: switches of modes, impulses, and updates of a held u."""
        events = collect_switching_events([self.plant, self.process.last_plant, self.reference])
        if isinstance(self.controller, Impulsive):
            events.append(Event(self._apply_impulse, period=self.controller.interval))
        if self.tracker.trigger is not None:
            events.append(Event(self._update_held_input, times=[self.start]))
            events.append(
                Event(self._update_held_input, condition=self._compute_trigger, direction=1)
            )
        return events

    @property
    def jumps(self) -> list[float]:
        """The times of the right-hand side's discontinuities, including each module's `jumps`."""
        module_jumps = [time for child in self.children() for time in _collect_jumps(child)]
        times = [*self.event_times.values(), *module_jumps]
        if self.process.input_delay is not None:  # each jump of u reaches the plant later
            command_jumps = [0.0, self.start, *_collect_jumps(self.tracker)]
            if self.source is not None:
                command_jumps += _collect_jumps(self.source)
            if self.tracker.failure is not None:
                command_jumps.append(self.tracker.failure.at.item())
            times += [time + self.process.input_delay.item() for time in command_jumps if time >= 0]
        return sorted({time for time in times if time > 0})

    @property
    def max_delay(self) -> float | None:
        """The longest delay, or None if it is 0, unbounded, or unknown in a user's module."""
        packages = {type(module).__module__.partition(".")[0] for module in self.modules()}
        if not packages <= {"rnn_track", "torch"}:
            return None
        times = self.process.get_delays_and_time_constants()
        max_delay = max(
            _find_max_delay(self),
            _find_max_delay(self.source) + times["input_delay"],
            _find_max_delay(self.tracker) + times["input_delay"] + times["sensor_delay"],
        )
        return max_delay * (1 + 1e-12) if 0 < max_delay < math.inf else None

    def get_solver_options(self, **overrides: Any) -> dict[str, Any]:
        """Return the keywords of `Solver` that the loop determines, such as `jumps` and `events`.

        Args:
            **overrides: Further keywords. One that is not None replaces the loop's value.
        """
        options = {
            "jumps": self.jumps,
            "max_delay": self.max_delay,
            "events": self.events,
            "fractional_order": self.fractional_order,
        }
        return options | {name: value for name, value in overrides.items() if value is not None}

    def sample_operating_region(self) -> tuple[Tensor, Tensor]:
        """Sample the reference, or for an `Identifier` an open-loop run of the plant.

        Returns:
            The times, shape (samples,), and the states, shape (samples, *state shape).
        """
        try:
            if self.source is None:
                excitation = getattr(self.controller, "excitation", None)
                open_loop = OpenLoop(self.plant, excitation, self.plant_history)
                return simulate_open_loop(open_loop, self.survey_duration)
            return self._cached_survey or self.source.sample_trajectory(self.survey_duration)
        except DivergenceError as error:
            error.add_note(
                "That was before the run, in the open-loop run that calibrates network.scale=auto "
                "and noise.percent. Shorten survey, or set network.scale and noise.std."
            )
            raise

    def history(self, plant: Tensor | None = None) -> StateDict:
        """Return the named state at and before t = 0, with the network's current weights.

        Each call also recomputes the diagnostics that `observe` records.

        Args:
            plant: The plant's initial state. The default is `plant_history`.
        """
        self.process.check_time_constants()
        self.controller.check_assumptions(self.network)
        x = self.plant_history if plant is None else plant
        t = self.plant_history.new_zeros(())
        state = self.process.make_initial_state(t, x)
        state |= {} if self.source is None else self.source.make_initial_state()
        state |= {} if self.reference_rate is None else self.reference_rate.make_initial_state()
        past: Any = functools.partial(ConstantStatePast, state)
        state |= self.tracker.make_initial_state(self.process.measure_state(t, state, past).value)
        chains = GammaChains(self.kernels)
        with enter_solver_context():
            if self.diagnose:
                control, _ = self._evaluate_tracker(t, state, past, GammaChains({}))
                self._prepare_diagnostics(control.error)
            if self.krasovskii is not None:
                state["energy"] = torch.zeros_like(self.krasovskii.initial_rate)
            self._compute_rates(t, state, past, chains)  # adds the gamma kernels' states
        return {name: value.detach().clone() for name, value in (state | chains.initial).items()}

    def forward(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the time derivative of each state of `history`."""
        return self._compute_rates(t, state, past, GammaChains(self.kernels, state))

    def observe(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        """Return the signals that a run records. Only this method reads the ideal weights."""
        chains = GammaChains(self.kernels, state)
        control, reference = self._evaluate_tracker(t, state, past, chains)
        x = state["plant"]
        weights = control.inputs.weights
        if reference is None:
            signals = {"reference": state["estimate"], "plant": self.network.select_outputs(x)}
        elif self.order == 2:
            position, velocity = x.chunk(2, -1)
            signals = {"reference": reference.value.chunk(2, -1)[0], "plant": position}
            signals["velocity"] = velocity
        else:
            signals = {"reference": reference.value, "plant": x}
        signals |= {"control": control.u, "weights": weights}
        if isinstance(self.controller, Impulsive):
            signals["control"] = state[IMPULSE_STATE] / self.controller.interval
        if self.tracker.trigger is not None:
            signals["update_count"] = state["update count"][0]
        if "inner weights" in state:
            signals["inner_weights"] = state["inner weights"]
        for name in self.tracker.recorded_states:
            signals[name] = state[name]
        if self.ideal_weights is not None:
            # An ensemble member with another plant has another W*, which is not known.
            values = self._flatten_fit_inputs()
            is_current = (values == self._fit_inputs.to(values)).all()
            ideal_weights = torch.where(is_current, self.ideal_weights, torch.nan)
            signals["weight_error"] = (weights - ideal_weights).abs().amax()
            if self.monotone:
                value = self.controller.compute_lyapunov_term(state, control.error)
                if self.krasovskii is not None:
                    integral_past = select_past_entry(past, "energy", chains)
                    value = value + self.krasovskii(t, state["energy"], integral_past)
                law_term = self.law.compute_lyapunov_term(state, ideal_weights)
                signals["lyapunov"] = value + law_term
        return signals

    def simulate(self, times: Tensor, **options: Any) -> StateDict:
        """Integrate the loop from `history()`, without gradients.

        Args:
            times: Increasing output times that start at 0, shape (samples,).
            **options: Keyword arguments of `ddeint`.

        Returns:
            The signals of `observe`, each with time as its first axis.
        """
        if check_times("times", times)[0] != 0:
            raise ArgumentError("times", f"must start at 0, got {float(times[0]):g}")
        options = self.get_solver_options() | options
        with torch.no_grad():
            return ddeint(self, self.history(), times, observe=self.observe, **options)

    @torch.no_grad()
    def adopt(self, state: StateDict) -> None:
        """Copy the learned weights into `network`.

        Args:
            state: The loop's named state at one time.
        """
        weights = self.law.get_plant_weights(state, self.network.weights)
        if (failure := self.tracker.failure) is not None and state["time failed"] > 0:
            weights = weights * failure.active_mask
        self.network.weights.copy_(weights)
        if (layer := self.network.adaptive_layer) and "inner weights" in state:
            layer.weight.copy_(state["inner weights"])

    def _check_actuation(self) -> None:
        """Reject a plant, or a node of a graph, whose input does not drive every output."""
        plant = self.plant
        x = self.plant_history
        self.actuator.check_invertible(x)
        nodes = dict(zip(plant.nodes, x, strict=True)) if isinstance(plant, Graph) else {plant: x}
        for node, state in nodes.items():
            check_full_actuation(node, state, "plant")

    def _check_impulsive_actuation(self) -> None:
        """Reject the settings of u, since an impulse changes the state directly."""
        settings = {
            "input.gain": self.process.input_gain,
            "input.limit": self.actuator.limit,
            "input.lag": self.process.input_lag,
            "input.delay": self.process.input_delay,
            "plant.input_matrix": self.actuator.matrix,
            "a second-order plant": self.order if self.order == 2 else None,
        }
        for name, value in settings.items():
            if value is not None:
                raise InputError(
                    f"controller=impulsive resets the whole state, so it does not support {name}"
                )

    def _configure_fractional_orders(self) -> dict[str, Any]:
        """Set `reference_rate`, and return the orders below 1 by the key of their state."""
        shape = tuple(self.plant_history.shape)
        plant_order = get_fractional_order(self.plant, shape, "plant")
        changed_order = get_fractional_order(self.process.last_plant, shape, "change.plant")
        if not changed_order.equal(plant_order):
            raise ArgumentError("change.plant", "must have the plant's fractional_order")
        if self.order == 2 and is_fractional(self.plant):
            raise ArgumentError("plant.fractional_order", "does not support plant.order=2")
        self.tracker.plant_fractional_order = convert_to_order_option(plant_order)
        tensors = {"plant": plant_order}
        if self.source is not None:
            tensors["reference"] = get_fractional_order(self.reference, shape, "reference")
            if not tensors["reference"].equal(plant_order):
                self.reference_rate = FractionalReferenceRate(plant_order, tensors["reference"])
                tensors[REFERENCE_RATE_STATE] = self.reference_rate.state_order
        options = {name: convert_to_order_option(order) for name, order in tensors.items()}
        orders = {name: order for name, order in options.items() if order is not None}
        orders |= self.tracker.get_state_orders()
        if orders:
            self.tracker.check_fractional_support()
        return orders

    def _prepare_diagnostics(self, initial_error: Tensor) -> None:
        """Fit W*, and decide whether the proof that V is non-increasing covers this loop."""
        plant = self.process.last_plant
        shape = tuple(self.plant_history.shape)
        self.ideal_weights = fit_ideal_weights(plant, self.network, self.actuator, shape)
        if self.ideal_weights is not None:
            self._fit_inputs = self._flatten_fit_inputs().detach().clone()
        self.monotone = (
            self.ideal_weights is not None
            and self.fractional_order is None  # DᵅV ≤ 0 does not make V monotone
            and self.controller.monotone
            and self.process.is_ideal
            and self.tracker.failure is None
            and not hasattr(self, "diffusion")
            and getattr(self.reference, "continuous", True)
            and self.law.is_monotone_for(self.ideal_weights, self.network.weights)
        )
        delays = [delay for delay in self.network.delays if delay.longest > 0]
        has_integrals = self.monotone and self.controller.needs_krasovskii_terms and delays
        self.krasovskii = KrasovskiiFunctional(delays, initial_error) if has_integrals else None

    def _flatten_fit_inputs(self) -> Tensor:
        """Return the values on which W* depends."""
        plant = self.process.last_plant
        tensors = *plant.parameters(), *plant.buffers(), *self.network.buffers()
        maps = self.network.maps.values()
        cpu_ids = {id(tensor) for features in maps for tensor in features.get_fixed_tensors()}
        values = [tensor.flatten() for tensor in tensors if id(tensor) not in cpu_ids]
        return torch.cat(values).nan_to_num()

    def _compute_rates(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains
    ) -> StateDict:
        control, reference = self._evaluate_tracker(t, state, past, chains)
        u = control.u
        if self.process.input_delay is not None:
            u = self._compute_delayed_input(t, state, past, chains, self.process.input_delay)
        rates = self.process.compute_rates(t, state, past, chains, u)
        rates |= {} if reference is None else reference.rates
        rates |= self.tracker.compute_rates(state, control)
        if self.krasovskii is not None:
            rates["energy"] = self.krasovskii.compute_rate(control.error)
            if self.krasovskii.has_kernels:  # their states need rates, though only V reads them
                self.krasovskii(t, state["energy"], select_past_entry(past, "energy", chains))
        return rates | chains.rates

    def _evaluate_tracker(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains
    ) -> tuple[ControllerOutput, ReferenceSample | None]:
        reference = None if self.source is None else self.source(t, state, past, chains)
        if reference is not None and self.reference_rate is not None:
            reference = self.reference_rate(state, reference)
        measured = self.process.measure_state(t, state, past, chains)
        cutoff_past = select_past_entry(past, "cutoff", chains)
        return self.tracker.compute_control(t, state, measured, reference, cutoff_past), reference

    def _compute_control(self, t: Tensor, state: StateDict, past: Past) -> ControllerOutput:
        return self._evaluate_tracker(t, state, past, GammaChains(self.kernels, state))[0]

    def _apply_impulse(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        assert isinstance(self.controller, Impulsive)
        error = self.tracker.get_measured_error(self._compute_control(t, state, past))
        impulse = self.controller.compute_impulse(error)
        if self.tracker.start is not None:
            impulse = torch.where(t * (1 + _TIME_ROUNDOFF) >= self.tracker.start, impulse, 0.0)
        return {"plant": state["plant"] + impulse, IMPULSE_STATE: impulse}

    def _compute_trigger(self, t: Tensor, state: StateDict, past: Past) -> Tensor:
        assert self.tracker.trigger is not None
        error = self.tracker.get_measured_error(self._compute_control(t, state, past))
        return self.tracker.trigger.compute_condition(t, state, error)

    def _update_held_input(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        assert self.tracker.trigger is not None
        control = self._compute_control(t, state, past)
        error = self.tracker.get_measured_error(control)
        return self.tracker.trigger.compute_update(t, state, control.command, error)

    def _compute_delayed_input(
        self, t: Tensor, state: StateDict, past: Past, chains: GammaChains, delay: Tensor
    ) -> Tensor:
        """Return u(t − delay), or 0 if t < delay. u is not a state, so it is recomputed."""
        delayed: Any = DelayedState(state, past, delay)
        # A separate instance, so that the kernels' past rates do not replace the present ones.
        delayed_chains = GammaChains(self.kernels, None if chains.state is None else delayed)
        control, _ = self._evaluate_tracker(
            (t - delay).clamp(min=0), delayed, delayed.read_past, delayed_chains
        )
        return torch.where(t >= delay, control.u, 0.0)

    def _compute_diffusion(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        chains = GammaChains(self.kernels, state)
        diffusion = {}
        if self.process.is_stochastic:
            plant_past = select_past_entry(past, "plant", chains)
            diffusion["plant"] = self.process.compute_diffusion(t, state["plant"], plant_past)
        if self.reference is not None and hasattr(self.reference, "diffusion"):
            history = select_past_entry(past, "reference", chains)
            diffusion["reference"] = evaluate_diffusion(
                self.reference, t, state["reference"], history
            )
        return diffusion


def _find_max_delay(module: nn.Module | None) -> float:
    submodules = () if module is None else module.modules()
    return max((delay.longest for delay in submodules if isinstance(delay, Delay)), default=0.0)


def _collect_jumps(module: nn.Module) -> list[float]:
    """Return the `jumps` of `module` and of all its submodules."""
    return [float(time) for child in module.modules() for time in getattr(child, "jumps", ())]
