"""A Hopfield network whose weights depend on its state."""

from typing import override

from torch import Tensor

from rnn_track.errors import ArgumentError
from rnn_track.networks.recurrent import Delays, Hopfield
from rnn_track.solve import Past
from rnn_track.typing import TensorLike
from rnn_track.validation import check_tensor, make_buffer


class MemristiveHopfield(Hopfield):
    """ẋ = −Ax + W₀(x) σ(x) + Σₖ Wₖ(x) σ(x(t − τₖ)) + b + u: a memristive Hopfield network.

    Row i of each matrix has its inner value where |xᵢ| < Tᵢ, and its outer value where |xᵢ| > Tᵢ.
    An ideal switch has sliding modes on |xᵢ| = Tᵢ, where no classical solution exists. So the
    weights change smoothly within a layer around Tᵢ. The solution tends to Filippov's as the
    layer's width tends to 0, with an error proportional to that width.

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: The inner W₀, shape (n, n). None omits the term.
        delayed_weight: The inner Wₖ, shape (n, n) for one delay or (k, n, n) for k. None omits
            the terms.
        delay: τ, or a list of k delays.
        bias: b, a number or shape (n,). None is 0.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        slope: The maximum slope of σ, a number or shape (n,).
        outer_weight: The outer W₀, in the shape of `weight`. None equals the inner one.
        outer_delayed_weight: The outer Wₖ, in the shape of `delayed_weight`. None equals the
            inner one.
        threshold: T, above 0, a number or shape (n,).
        width: The width of the layer relative to T, above 0 and at most 1.
    """

    def __init__(
        self,
        decay: TensorLike = 1.0,
        weight: TensorLike = None,
        delayed_weight: TensorLike = None,
        delay: Delays = 1.0,
        bias: TensorLike = None,
        activation: str = "tanh",
        slope: TensorLike = 1.0,
        outer_weight: TensorLike = None,
        outer_delayed_weight: TensorLike = None,
        threshold: TensorLike = 1.0,
        width: float = 1e-3,
    ) -> None:
        super().__init__(decay, weight, delayed_weight, delay, bias, activation, slope)
        self.outer_weight = self._make_outer_buffer("weight", outer_weight)
        self.outer_delayed_weight = self._make_outer_buffer("delayed_weight", outer_delayed_weight)
        self.threshold = make_buffer("threshold", threshold, (self.size,), exclusive_minimum=0)
        self.width = make_buffer("width", width, exclusive_minimum=0, maximum=1)

    def compute_outer_fraction(self, x: Tensor) -> Tensor:
        """Return each row's share of the outer weights, in [0, 1] and in the shape of `x`."""
        depth = (0.5 + (x.abs() / self.threshold - 1) / self.width).clamp(0, 1)
        return depth.square() * (3 - 2 * depth)

    @override
    def compute_synaptic_input(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        inner_input = super().compute_synaptic_input(t, x, past)
        outer_input = self._apply_weights(
            self.weight if self.outer_weight is None else self.outer_weight,
            self.delayed_weight if self.outer_delayed_weight is None else self.outer_delayed_weight,
            t,
            x,
            past,
        )
        return inner_input + self.compute_outer_fraction(x) * (outer_input - inner_input)

    def _make_outer_buffer(self, inner_name: str, value: TensorLike) -> Tensor | None:
        if value is None:
            return None
        name = f"outer_{inner_name}"
        if (inner := getattr(self, inner_name)) is None:
            raise ArgumentError(name, f"needs {inner_name}, the value below the threshold")
        shape = tuple(check_tensor(name, value).shape)
        if inner.shape not in (shape, (1, *shape)):
            raise ArgumentError(
                name, f"must have the shape {tuple(inner.shape)} of {inner_name}, got {shape}"
            )
        return make_buffer(name, value, tuple(inner.shape))
