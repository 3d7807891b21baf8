"""The records that controllers and adaptation laws receive.

In the shapes, n is the number of tracked components and m the number of features. The leading
axes are the nodes of a graph.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.networks import Model
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec

# Separates the states of a user's controller from all others, and marks them for recording.
CONTROLLER_STATE_PREFIX = "controller_"

type StateDict = dict[str, Tensor]


class DelayedSignal(NamedTuple):
    """A signal at time t, and its history as `past(lag)`."""

    value: Tensor
    past: Past


class ReferenceSample(NamedTuple):
    """The reference at one instant.

    Attributes:
        value: r, or (r, ṙ) for a second-order plant.
        past: The history of `value`.
        rate: ṙ, or r̈ for a second-order plant.
        rates: The time derivative of the reference system's state. Empty for a signal.
    """

    value: Tensor
    past: Past
    rate: Tensor
    rates: StateDict


@dataclass
class ControllerInput:
    """The argument of `Controller.forward`. It does not contain the plant's dynamics.

    Attributes:
        t: The time, a scalar.
        measured: The measured state, as `measured.value` and `measured.past(lag)`.
        reference: r, or (r, ṙ) for a second-order plant, in the same form.
        error: e = x − r, or s = ė + Λe for a second-order plant, shape (..., n).
        reference_rate: ṙ, or r̈ − Λė for a second-order plant, broadcastable to (..., n).
        network: The model f̂ = f₀ + Ŵφ.
        weights: Ŵ, shape (..., n, m).
        features: φ(x), shape (..., m).
        state: The tracker's states, by name.
    """

    t: Tensor
    measured: DelayedSignal
    reference: DelayedSignal
    error: Tensor
    reference_rate: Tensor
    network: Model
    weights: Tensor
    features: Tensor
    state: StateDict = field(default_factory=dict)

    def get_state(self, name: str) -> Tensor:
        """Return the state `name` of `Controller.initialize_state`."""
        if CONTROLLER_STATE_PREFIX + name not in self.state:
            raise InputError(f"get_state({name!r}): initialize_state returns no state of that name")
        return self.state[CONTROLLER_STATE_PREFIX + name]

    @cached_property
    def known_dynamics(self) -> Tensor:
        """f₀(x), shape (..., n)."""
        return self.network.compute_known_dynamics(self.t, *self.measured)

    @cached_property
    def reference_known_dynamics(self) -> Tensor:
        """f₀(r), shape (..., n)."""
        return self.network.compute_known_dynamics(self.t, *self.reference)

    @cached_property
    def reference_learned_dynamics(self) -> Tensor:
        """Ŵφ(r), shape (..., n)."""
        inner_weights = self.state.get("inner weights")
        features = self.network.compute_features(self.t, *self.reference, inner_weights)
        return matvec(self.weights, features)

    @property
    def estimated_dynamics(self) -> Tensor:
        """f̂(x) = f₀(x) + Ŵφ(x), shape (..., n)."""
        return self.known_dynamics + matvec(self.weights, self.features)


class AdaptationSignals(NamedTuple):
    """The argument of `Law.rates`. The plant obeys d/dt output = explained + W*φ.

    Attributes:
        error: The tracking error, minus the part caused by actuator saturation, shape (..., n).
        features: φ(x), shape (..., m).
        output: x, or q̇ for a second-order plant, shape (..., n).
        explained: f₀(x) + G u, with u after saturation, shape (..., n).
        prior: Ŵ at the start of the run, shape (..., n, m).
        known_dynamics: f₀(x), shape (..., n).
        kp: The controller's proportional gain.
        error_scale: The network's scale in the units of `error`, shape (n,).
    """

    error: Tensor
    features: Tensor
    output: Tensor
    explained: Tensor
    prior: Tensor | float = 0.0
    known_dynamics: Tensor | float = 0.0
    kp: Tensor | float = 0.0
    error_scale: Tensor | float = 1.0
