"""The recurrent state-space network with delays, in scaled signals and with time in samples."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.sysid.perceptron import Perceptron, as_numpy, concat_with_bias
from rnn_track.typing import Array


class NetworkShape(NamedTuple):
    """The sizes of a network, on which its compiled code depends. The field names are stored.

    Attributes:
        order: The number of states, n.
        inputs: The number of inputs, m.
        outputs: The number of outputs, p.
        units: The number of hidden units in the state equation.
        readout_units: The number of hidden units in the output equation.
        taps: The number of delays at which the outputs are fed back.
        substeps: The number of Runge–Kutta steps per sample.
    """

    order: int
    inputs: int
    outputs: int
    units: int = 0
    readout_units: int = 0
    taps: int = 0
    substeps: int = 1


class StateSpaceNetwork(nn.Module):
    """ẋ = ρ ⊙ f(x, v, y(t − τ₁), …),  y = g(x, v),  v(t) = u(t − θ).

    Without hidden units, this is a linear state-space model. In a network with taps, the outputs
    are the first p states, so that measured outputs can serve as the history. The last four
    attributes are statistics of the training run, from which a new run's state is estimated.

    Attributes:
        field: The perceptron f.
        readout: The perceptron g.
        dead_time: θ, shape (m,).
        lag: The feedback delays τ, shape (taps,).
        rate: ρ, shape (n,), which keeps the weights of slow and fast states near 1.
        typical: Samples of the state, shape (32, n).
        mean: The mean of (x, v), shape (n + m,).
        covariance: The covariance of (x, v), shape (n + m, n + m).
        noise: The standard deviation and lag-one autocorrelation of the residual, shape (2, p).
    """

    rate: Tensor
    typical: Tensor
    mean: Tensor
    covariance: Tensor
    noise: Tensor

    def __init__(self, shape: NetworkShape):
        super().__init__()
        self.shape = shape
        n = shape.order
        m = shape.inputs
        p = shape.outputs
        self.dead_time = nn.Parameter(torch.zeros(m, dtype=torch.float64))
        self.lag = nn.Parameter(torch.full((shape.taps,), 2.0, dtype=torch.float64))
        self.field = Perceptron(n + m + p * shape.taps + 1, n, shape.units)
        self.readout = Perceptron(n + m + 1, p, shape.readout_units)
        self.register_buffer("rate", torch.ones(n, dtype=torch.float64))
        self.register_buffer("typical", torch.zeros(32, n, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(n + m, dtype=torch.float64))
        self.register_buffer("covariance", torch.eye(n + m, dtype=torch.float64))
        self.register_buffer("noise", torch.tensor([[0.1] * p, [0.0] * p], dtype=torch.float64))

    def forward(self, x: Tensor, v: Tensor | None, feedback: Tensor | None = None) -> Tensor:
        """Return ẋ. `feedback` is (y(t − τ₁), y(t − τ₂), …), shape (..., taps · p)."""
        return self.rate * self.field(concat_with_bias(x, v, feedback))

    def compute_output(self, x: Tensor, v: Tensor | None) -> Tensor:
        """Return y = g(x, v)."""
        return self.readout(concat_with_bias(x, v))

    def copy(self) -> StateSpaceNetwork:
        network = StateSpaceNetwork(self.shape)
        network.load_state_dict(self.state_dict())
        return network

    def get_weights(self) -> Array:
        """Return a copy of all parameters as one vector, in the order of `parameters()`."""
        return np.concatenate([as_numpy(parameter).ravel() for parameter in self.parameters()])

    def set_weights(self, weights: Array) -> None:
        """Copy a vector in the layout of `get_weights` into the parameters."""
        views = self.unflatten_weights(weights).values()
        for parameter, values in zip(self.parameters(), views, strict=True):
            as_numpy(parameter)[...] = values

    def unflatten_weights(self, vector: Array) -> dict[str, Array]:
        """Return writable views of a vector in the layout of `get_weights`, by parameter name."""
        views = {}
        offset = 0
        for name, parameter in self.named_parameters():
            views[name] = vector[offset : offset + parameter.numel()].reshape(parameter.shape)
            offset += parameter.numel()
        return views

    def make_mask(self, fill_value: float = 0.0) -> Array:
        """Return a constant vector in the layout of `get_weights`."""
        return np.full(sum(parameter.numel() for parameter in self.parameters()), float(fill_value))

    @property
    def max_delay(self) -> float:
        """The longest dead time or feedback delay, in samples."""
        return float(max([0, *as_numpy(self.dead_time), *as_numpy(self.lag)]))

    @property
    def state_matrix(self) -> Array:
        """A of the linear part, per sample."""
        return as_numpy(self.rate)[:, None] * as_numpy(self.field.linear)[:, : self.shape.order]

    def compute_poles(self) -> np.ndarray:
        """Return the eigenvalues of `state_matrix`."""
        return np.linalg.eigvals(self.state_matrix)

    def scale_sample_rate(self, factor: float) -> None:
        """Convert the network to describe the same plant at `factor` times the sample rate."""
        as_numpy(self.rate)[:] /= factor
        as_numpy(self.dead_time)[:] *= factor
        as_numpy(self.lag)[:] *= factor
