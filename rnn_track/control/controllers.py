"""Feedback controllers. Each returns the effect G u. docs/controllers.md has the proofs."""

import math

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import ControllerInput, DelayedSignal, StateDict
from rnn_track.control.laws import Law, make_optional_buffer
from rnn_track.errors import ArgumentError, InputError
from rnn_track.networks import Model
from rnn_track.systems import Signal
from rnn_track.systems.algebra import compute_squared_norm, matvec
from rnn_track.systems.past import make_derived_past
from rnn_track.validation import check_argument_types, check_float, check_integer, make_buffer


class Controller(nn.Module):
    """Base class of the controllers. docs/custom-controllers.md shows how to write one.

        G u = forward(inputs) − K_i z − K_d (e − w)/T_f,      ż = e,      ẇ = (e − w)/T_f

    `forward` takes a `ControllerInput`, and returns shape (..., n). It includes the proportional
    term. A controller with states also overrides `initialize_state` and `compute_state_rates`.

    Args:
        kp: K_p, for use in `forward`. It also sets the decay rate of the anti-windup state.
        ki: K_i. With 0, there is no state z.
        kd: K_d. With 0, there is no state w.
        filter_time: T_f, the time constant of the derivative filter.

    Attributes:
        uses_model: Whether the controller reads the network. If not, a config's law is ignored.
        monotone: Whether V is non-increasing with a monotone law, in which case it is recorded.
        needs_krasovskii_terms: Whether V has an integral of |e|² over each delay of the features.
        filters: The states that also evolve before `start`.
        observer_states: The states that are driven by the measurement and the applied input.
        supports_fractional_order: Whether its design holds in a loop with Caputo derivatives.
    """

    uses_model = True
    monotone = False
    needs_krasovskii_terms = False
    filters = ("filtered error",)
    observer_states: tuple[str, ...] = ()
    supports_fractional_order = True

    def __init__(
        self, kp: float, ki: float = 0.0, kd: float = 0.0, filter_time: float = 0.01
    ) -> None:
        super().__init__()
        self.kp = make_buffer("kp", kp, minimum=0)
        self.ki = make_optional_buffer("ki", ki)
        self.kd = make_optional_buffer("kd", kd)
        self.filter_time = make_buffer("filter_time", filter_time, exclusive_minimum=0)

    def configure_for_network(self, network: Model, law: Law) -> None:
        """Called once by the tracker. Raises `InputError` for a combination without a proof."""
        has_memory = self.needs_krasovskii_terms or self.ki is not None or self.kd is not None
        if law.requires_memoryless_error and has_memory:
            raise ArgumentError(
                "law.dead_zone",
                "alone has a stability proof only for controller=direct with ki=0 and kd=0, and "
                "for controller=identifier. Also set law.radius or law.leakage",
            )

    def check_assumptions(self, network: Model) -> None:
        """Raise `InputError` if the current parameters and buffers violate the stability proof."""

    def initialize_state(self, output: Tensor) -> StateDict:
        """Return the initial values of a subclass's states. A run records `controller_NAME`.

        Args:
            output: The first measurement of x, or of q̇ for a second-order plant, shape (..., n).
        """
        return {}

    def compute_state_rates(self, inputs: ControllerInput, error: Tensor) -> StateDict:
        """Return the time derivative of each state of `initialize_state`.

        Args:
            inputs: The argument of `forward`. `inputs.get_state(name)` returns a state.
            error: `inputs.error` minus the part caused by actuator saturation, and 0 at nodes that
                are not pinned, shape (..., n). A state that integrates it does not wind up.
        """
        return {}

    def get_state_orders(self) -> dict[str, float]:
        """Return the order of the Caputo derivative of each state that has one, by its key."""
        return {}

    def initialize_pid_state(self, error: Tensor) -> StateDict:
        """Return z = 0 and w = 0 in the shape of `error`, for the gains that are not 0."""
        gains = {"integral": self.ki, "filtered error": self.kd}
        return {name: torch.zeros_like(error) for name, gain in gains.items() if gain is not None}

    def add_pid_terms(
        self, effect: Tensor, state: StateDict, error: Tensor
    ) -> tuple[Tensor, StateDict]:
        """Return `effect` with the integral and derivative terms, and the rates of z and w."""
        rates = {}
        if self.ki is not None:
            rates["integral"] = error
            effect = effect - self.ki * state["integral"]
        if self.kd is not None:
            rates["filtered error"] = (error - state["filtered error"]) / self.filter_time
            effect = effect - self.kd * rates["filtered error"]
        return effect, rates

    def initialize_observer(self, output: Tensor) -> StateDict:
        """Return the `observer_states` for the first output y, which is x or q̇, shape (..., n)."""
        return {}

    def compute_observer_rates(self, state: StateDict, output: Tensor, effect: Tensor) -> StateDict:
        """Return the rates of the `observer_states`. `effect` is G u after saturation."""
        return {}

    def update_observer(
        self, state: StateDict, previous: Tensor, output: Tensor, effect: Tensor, interval: Tensor
    ) -> StateDict:
        """Return the `observer_states` at the end of a sample interval.

        Args:
            state: The states at the start of the interval.
            previous: y at the start of the interval, shape (..., n).
            output: y at the end of the interval, shape (..., n).
            effect: G u for the input that was held during the interval, shape (..., n).
            interval: Its length. It is 0 at the first sample and after a long gap, and the change
                from `previous` to `output` must then not affect the estimates.
        """
        return {}

    def compute_anti_windup_rate(
        self, inputs: ControllerInput, saturation_error: DelayedSignal
    ) -> Tensor:
        """Return ė_Δ − G(sat(u) − u), the unforced dynamics of the saturation error e_Δ."""
        return -self.kp * saturation_error.value

    def compute_lyapunov_term(self, state: StateDict, error: Tensor) -> Tensor:
        """Return the controller's part of V: ½|e|² + ½K_i|z|² + ½K_d|w|²."""
        total = error.square().sum()
        if self.ki is not None:
            total = total + self.ki * state["integral"].square().sum()
        if self.kd is not None:
            total = total + self.kd * state["filtered error"].square().sum()
        return total / 2


class ModelFreeController(Controller):
    """Base class of the baselines, which use no network and therefore no adaptation law."""

    uses_model = False

    def configure_for_network(self, network: Model, law: Law) -> None:
        if law.initial(network.weights, network.weights[..., 0]):
            raise InputError(
                f"controller={type(self).__name__.lower()} has no network for a law to adapt: "
                "add law=frozen"
            )


class Linear(ModelFreeController):
    """G u = ṙ − K_p e − K_i z: PID control with the reference's rate as feedforward.

    Args:
        kp: The proportional gain K_p.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: The time constant of the derivative filter.
    """

    def __init__(
        self, kp: float = 20.0, ki: float = 100.0, kd: float = 0.0, filter_time: float = 0.01
    ) -> None:
        super().__init__(kp, ki, kd, filter_time)

    def forward(self, inputs: ControllerInput) -> Tensor:
        return inputs.reference_rate - self.kp * inputs.error


class Direct(Controller):
    """G u = ṙ − f̂(x) − K_p e: feedback linearization, with the model at the measured state.

    Its stability proof needs no bound on φ or on τ̇.

    Args:
        kp: The proportional gain K_p, above 0.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: The time constant of the derivative filter.
    """

    monotone = True

    def __init__(
        self, kp: float = 20.0, ki: float = 0.0, kd: float = 0.0, filter_time: float = 0.01
    ) -> None:
        super().__init__(check_float("kp", kp, exclusive_minimum=0), ki, kd, filter_time)

    def forward(self, inputs: ControllerInput) -> Tensor:
        return inputs.reference_rate - inputs.estimated_dynamics - self.kp * inputs.error


class Feedforward(Controller):
    """G u = ṙ − f̂(r) − K_p e − K_i z: `Linear` plus the model along the reference.

    The network adds no feedback, so the loop keeps the margins of its PID terms, which alone must
    stabilize the plant. docs/feedforward.md has the analysis.

    Args:
        kp: The proportional gain K_p, above 0.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: The time constant of the derivative filter.
    """

    def __init__(
        self, kp: float = 20.0, ki: float = 100.0, kd: float = 0.0, filter_time: float = 0.01
    ) -> None:
        super().__init__(check_float("kp", kp, exclusive_minimum=0), ki, kd, filter_time)

    def forward(self, inputs: ControllerInput) -> Tensor:
        demand = inputs.reference_rate - inputs.reference_known_dynamics
        return demand - inputs.reference_learned_dynamics - self.kp * inputs.error


class Lyapunov(Controller):
    """G u = ṙ − f̂(r) − (κ + K_p) e, with κ = (β/2)(Σₖ 1/(1 − μₖ) + L²‖Ŵ‖²) at each node.

    The model is evaluated along the reference, and κ dominates the delayed mismatch. L is the
    Lipschitz constant of φ, and μₖ bounds the rate of delay k. Coupling that is not dissipative
    (delayed or directed) is cancelled at the measured state instead.

    Args:
        beta: β, at least 1. From 2, the feedback is inverse optimal.
        kp: The additional proportional gain K_p.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: The time constant of the derivative filter.
    """

    monotone = True
    needs_krasovskii_terms = True
    supports_fractional_order = False  # the Lyapunov–Krasovskii theorem is for ordinary derivatives

    def __init__(
        self,
        beta: float = 2.0,
        kp: float = 0.0,
        ki: float = 0.0,
        kd: float = 0.0,
        filter_time: float = 0.01,
    ) -> None:
        super().__init__(kp, ki, kd, filter_time)
        self.beta = make_buffer("beta", beta, minimum=1)

    def configure_for_network(self, network: Model, law: Law) -> None:
        super().configure_for_network(network, law)
        self.check_assumptions(network)

    def check_assumptions(self, network: Model) -> None:
        if reason := self._find_violated_assumption(network):
            raise InputError(
                f"A controller that evaluates the model along the reference (lyapunov, pid) has no "
                f"proof for {reason}. Use controller=direct or feedforward, which also have PID "
                "terms"
            )

    def compute_kappa(self, network: Model, weights: Tensor) -> Tensor:
        """Return κ at each node, shape (..., 1), for Ŵ = `weights` of shape (..., n, m)."""
        delay_weight_sum = sum(
            (delay.connections or 1) / (1 - delay.compute_rate_bound()) for delay in network.delays
        )
        growth = network.lipschitz() ** 2 * compute_squared_norm(weights)[..., 0]
        return self.beta / 2 * (delay_weight_sum + growth)

    def forward(self, inputs: ControllerInput) -> Tensor:
        feedforward = inputs.reference_rate - self._evaluate_model(inputs, inputs.reference)
        return feedforward - self._compute_gain(inputs) * inputs.error

    def compute_anti_windup_rate(
        self, inputs: ControllerInput, saturation_error: DelayedSignal
    ) -> Tensor:
        reference = inputs.reference
        shifted_past = make_derived_past(
            reference.past,
            "cut off",
            lambda lag, index: reference.past(lag, index) + saturation_error.past(lag, index),
        )
        shifted = DelayedSignal(reference.value + saturation_error.value, shifted_past)
        change = self._evaluate_model(inputs, shifted) - self._evaluate_model(inputs, reference)
        return change - self._compute_gain(inputs) * saturation_error.value

    def _evaluate_model(self, inputs: ControllerInput, signal: DelayedSignal) -> Tensor:
        """Return f̂ at `signal`, but a non-dissipative coupling at the measured state."""
        network = inputs.network
        if (coupling := network.coupling) is None:
            known_dynamics = network.compute_known_dynamics(inputs.t, *signal)
        else:
            x, past = inputs.measured
            if coupling.delay is None:
                x = torch.where(coupling.evaluate_dissipativity(), signal.value, x)
            coupling_term = network.compute_coupling_term(inputs.t, x, past)
            known_dynamics = network.compute_decay_term(signal.value) + coupling_term
        return known_dynamics + matvec(inputs.weights, network.compute_features(inputs.t, *signal))

    def _compute_gain(self, inputs: ControllerInput) -> Tensor:
        """Return κ + K_p, shape (..., 1)."""
        return self.compute_kappa(inputs.network, inputs.weights) + self.kp

    def _find_violated_assumption(self, network: Model) -> str | None:
        """Return the first assumption of the stability proof that `network` violates."""
        max_delay_rate = max((delay.rate for delay in network.delays), default=0.0)
        min_decay = network.decay.min() + self.kp
        if network.outputs != network.size:
            return "a second-order plant: s = ė + Λe does not bound φ(x) − φ(r)"
        if math.isinf(max_delay_rate):
            return "a state-dependent delay: it needs a known bound τ̇ < 1"
        if max_delay_rate >= 1:
            return f"a delay whose rate τ̇ reaches {max_delay_rate:g}: it needs τ̇ < 1"
        if network.lipschitz().isinf():
            return "features with no Lipschitz constant (network=hopfield and hidden have one)"
        if network.adaptive_map_name:
            return "adaptive inner weights: they change the Lipschitz constant"
        if min_decay < 0:
            return "a negative network.decay whose magnitude exceeds controller.kp"
        if min_decay == 0 and self.beta == 1:
            return "controller.beta=1 with network.decay + controller.kp = 0: V̇ can be 0"
        if min_decay == 0 and not network.delays:
            return "constant features with network.decay + controller.kp = 0: κ is 0"
        return None


def pid(
    beta: float = 2.0,
    kp: float = 10.0,
    ki: float = 25.0,
    kd: float = 0.5,
    filter_time: float = 0.01,
    order: int = 1,
) -> Controller:
    """Make an adaptive controller with PID terms.

    Args:
        beta: β of `Lyapunov`.
        kp: The proportional gain K_p.
        ki: The integral gain K_i.
        kd: The derivative gain K_d.
        filter_time: The time constant of the derivative filter.
        order: The plant's order, 1 or 2.

    Returns:
        `Lyapunov` for order 1. `Direct` for order 2, where `Lyapunov` has no stability proof.
    """
    if check_integer("order", order, maximum=2) == 2:
        check_float("beta", beta, minimum=1)
        return Direct(kp, ki, kd, filter_time)
    return Lyapunov(beta, kp, ki, kd, filter_time)


class Identifier(Controller):
    """dx̂/dt = f̂(x) + G u + K_p (x − x̂): series-parallel identification, with no feedback.

    Args:
        kp: The estimator's gain K_p, above 0.
        excitation: The input u(t). None is u = 0.
    """

    monotone = True
    filters = ("estimate",)

    @check_argument_types
    def __init__(self, kp: float = 20.0, excitation: Signal | None = None) -> None:
        super().__init__(check_float("kp", kp, exclusive_minimum=0), filter_time=1.0)
        self.excitation = excitation

    def forward(self, inputs: ControllerInput) -> Tensor:
        """Return dx̂/dt − G u."""
        return inputs.estimated_dynamics + self.kp * inputs.error
