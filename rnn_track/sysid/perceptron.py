"""The perceptron with a linear bypass from which the recurrent and NARX models are built."""

import torch
from torch import Tensor, nn

from rnn_track.sysid.least_squares import LevenbergMarquardt
from rnn_track.typing import Array


class Perceptron(nn.Module):
    """f(z) = L z + W σ(Vᵀz), where the last entry of z is 1 and multiplies the biases.

    A hidden unit is either tanh a, which saturates, or the ramp √(1 + a²) − 1, which is
    asymptotically linear. Two ramps model a rectifier, dead zone or saturation that would need many
    tanh units.

    Attributes:
        linear: L, shape (outputs, inputs).
        inner: V, shape (inputs, units).
        outer: W, shape (outputs, units).
        ramp: 1 for a ramp and 0 for a tanh unit, shape (units,).
    """

    ramp: Tensor

    def __init__(self, inputs: int, outputs: int, units: int):
        super().__init__()
        self.units = units
        self.linear = nn.Parameter(torch.zeros(outputs, inputs, dtype=torch.float64))
        self.inner = nn.Parameter(torch.zeros(inputs, units, dtype=torch.float64))
        self.outer = nn.Parameter(torch.zeros(outputs, units, dtype=torch.float64))
        self.register_buffer("ramp", torch.zeros(units, dtype=torch.float64))

    def forward(self, z: Tensor) -> Tensor:
        """Return f(z), shape (..., outputs), for `z` of shape (..., inputs)."""
        if not self.units:
            return z @ self.linear.T
        return z @ self.linear.T + self._compute_activations(z)[0] @ self.outer.T

    def compute_jacobians(self, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return ∂f/∂z (..., outputs, inputs) and the blocks ∂f/∂(L, V, W) (..., outputs, size)."""
        eye = torch.eye(len(self.linear), dtype=z.dtype)[:, :, None]
        linear_block = (eye * z[..., None, None, :]).flatten(-2)
        if not self.units:
            return self.linear, [linear_block]
        activation, derivative = self._compute_activations(z)
        gain = self.outer * derivative[..., None, :]
        inner_block = (z[..., None, :, None] * gain[..., :, None, :]).flatten(-2)
        outer_block = (eye * activation[..., None, None, :]).flatten(-2)
        return self.linear + gain @ self.inner.T, [linear_block, inner_block, outer_block]

    @torch.no_grad()
    def fit_weights(
        self, z: Tensor, target: Array, linear_decay: float, hidden_decay: float, iterations: int
    ) -> None:
        """Regress `target` on the rows of `z`, with one weight decay on L and one on V and W."""

        def set_weights(w: Array) -> None:
            nn.utils.vector_to_parameters(torch.tensor(w), self.parameters())

        def compute_residual(w: Array) -> Array:
            set_weights(w)
            return (self(z).numpy() - target).ravel()

        def linearize_residual(w: Array) -> tuple[Array, Array]:
            residual = compute_residual(w)
            jacobian = torch.cat(self.compute_jacobians(z)[1], dim=-1)
            return residual, jacobian.reshape(-1, len(w)).numpy()

        w = nn.utils.parameters_to_vector(self.parameters()).numpy()
        precision = 0 * w + hidden_decay + 1e-10
        precision[: self.linear.numel()] = linear_decay + 1e-10
        optimizer = LevenbergMarquardt(compute_residual, linearize_residual, w, precision, 0 * w)
        optimizer.minimize_cost(iterations, 1e-3)
        set_weights(optimizer.w)

    def _compute_activations(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return σ(a) and σ′(a) at a = Vᵀz."""
        a = z @ self.inner
        tanh = torch.tanh(a)
        root = torch.sqrt(1 + a * a)
        is_ramp = self.ramp > 0
        return torch.where(is_ramp, root - 1, tanh), torch.where(is_ramp, a / root, 1 - tanh * tanh)


def concat_with_bias(x: Tensor, *others: Tensor | None) -> Tensor:
    """Return (x, *others, 1) along the last axis, skipping None: the input of a `Perceptron`."""
    present = [other for other in others if other is not None]
    return torch.cat([x, *present, torch.ones_like(x[..., :1])], dim=-1)


def as_numpy(tensor: Tensor) -> Array:
    """Return a writable NumPy view of a parameter or buffer."""
    return tensor.detach().numpy()
