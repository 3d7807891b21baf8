"""Delayed recurrent networks with fixed weights: plants, references and systems to certify."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.networks.activations import Activation
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.delays import Delay, convert_to_delay
from rnn_track.systems.fractional import check_fractional_order, convert_to_order_option
from rnn_track.systems.plant import Input, Plant
from rnn_track.typing import TensorLike
from rnn_track.validation import check_square_matrix, check_tensor, make_buffer

type Delays = Delay | float | Sequence[Delay | float]


class RecurrentNetwork(Plant):
    """Base class with a decay A = diag(decay), a bias b, an activation σ and delays."""

    def __init__(
        self,
        size: int,
        decay: TensorLike,
        delay: Delays,
        bias: TensorLike,
        activation: str,
        slope: TensorLike,
    ) -> None:
        super().__init__()
        self.size = size
        self.history = (0.5,) * size
        self.decay = make_buffer("decay", decay, (size,))
        self.bias = None if bias is None else make_buffer("bias", bias, (size,))
        self.activation = Activation(size, activation, slope)
        delay_list = delay if isinstance(delay, list | tuple) else [delay]
        self.delays: Any = nn.ModuleList(
            convert_to_delay(item, connections=size) for item in delay_list
        )


class Hopfield(RecurrentNetwork):
    """ẋ = −Ax + W₀ σ(x) + Σₖ Wₖ σ(x(t − τₖ)) + b + u: a delayed Hopfield network.

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: W₀, shape (n, n). None omits the term.
        delayed_weight: Wₖ, shape (n, n) for one delay or (k, n, n) for k. None omits the terms.
        delay: τ, or a list of k delays.
        bias: b, a number or shape (n,). None is 0.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        slope: The maximum slope of σ, a number or shape (n,).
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
    ) -> None:
        if weight is not None:
            size = len(check_square_matrix("weight", weight))
        elif delayed_weight is not None:
            size = (check_tensor("delayed_weight", delayed_weight).shape or (1,))[-1]
        else:
            raise ArgumentError("weight", "or delayed_weight must be given")
        super().__init__(
            size, decay, [] if delayed_weight is None else delay, bias, activation, slope
        )
        self.weight = None if weight is None else check_square_matrix("weight", weight)
        if delayed_weight is not None:
            shape = (len(self.delays), size, size)
            matrices = check_tensor("delayed_weight", delayed_weight)
            if matrices.shape != shape and (1, *matrices.shape) != shape:
                raise ArgumentError(
                    "delayed_weight",
                    f"must hold a {size} × {size} matrix for each of {shape[0]} "
                    f"delays, got shape {tuple(matrices.shape)}",
                )
            delayed_weight = make_buffer("delayed_weight", delayed_weight, shape)
        self.delayed_weight = delayed_weight

    def compute_synaptic_input(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return W₀ σ(x) + Σₖ Wₖ σ(x(t − τₖ)) + b."""
        return self._apply_weights(self.weight, self.delayed_weight, t, x, past)

    def _apply_weights(
        self, weight: Tensor | None, delayed_weight: Tensor | None, t: Tensor, x: Tensor, past: Past
    ) -> Tensor:
        terms = [] if weight is None else [matvec(weight, self.activation(x))]
        if delayed_weight is not None:
            matrices = delayed_weight.reshape(-1, self.size, self.size)
            for matrix, delay in zip(matrices, self.delays, strict=True):
                terms.append(delay.apply_weights(matrix, t, x, past, self.activation))
        if self.bias is not None:
            terms.append(self.bias)
        return sum(terms[1:], terms[0])

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        return self.compute_synaptic_input(t, x, past) - self.decay * x + u


class FractionalHopfield(Hopfield):
    """Dᵅx = −Ax + W₀ σ(x) + Σₖ Wₖ σ(x(t − τₖ)) + b + u, with Caputo's derivative from t = 0.

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: W₀, shape (n, n). None omits the term.
        delayed_weight: Wₖ, shape (n, n) for one delay or (k, n, n) for k. None omits the terms.
        delay: τ, or a list of k delays.
        bias: b, a number or shape (n,). None is 0.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        slope: The maximum slope of σ, a number or shape (n,).
        fractional_order: α in (0, 1], a number or shape (n,).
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
        fractional_order: TensorLike = 0.9,
    ) -> None:
        super().__init__(decay, weight, delayed_weight, delay, bias, activation, slope)
        orders = check_fractional_order("fractional_order", fractional_order, (self.size,))
        self.fractional_order = convert_to_order_option(orders)


def compute_amplification(amplification: Tensor, x: Tensor) -> Tensor:
    """Return d(x) = low + (high − low)/(1 + x²), which lies in (low, high]."""
    low, high = amplification.unbind()
    return low + (high - low) / (1 + x.square())


def check_amplification(amplification: TensorLike) -> Tensor:
    """Return (low, high) as a buffer, with 0 < low ≤ high."""
    bounds = make_buffer("amplification", amplification, (2,), exclusive_minimum=0)
    if bounds[0] > bounds[1]:
        raise ArgumentError("amplification", f"must be [low, high], got {bounds.tolist()}")
    return bounds


class CohenGrossberg(Hopfield):
    """ẋ = −d(x) ⊙ [a(x) − W₀ σ(x) − Σₖ Wₖ σ(x(t − τₖ)) − b] + u: a Cohen–Grossberg network.

    Args:
        decay: The diagonal of A in a(x) = Ax + cubic · x³, a number or shape (n,).
        weight: W₀, shape (n, n). None omits the term.
        delayed_weight: Wₖ, shape (n, n) for one delay or (k, n, n) for k. None omits the terms.
        delay: τ, or a list of k delays.
        bias: b, a number or shape (n,). None is 0.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        slope: The maximum slope of σ, a number or shape (n,).
        amplification: (low, high) in d(x) = low + (high − low)/(1 + x²).
        cubic: The coefficient of x³ in a(x), at least 0.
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
        amplification: TensorLike = (1.0, 2.0),
        cubic: float = 0.0,
    ) -> None:
        super().__init__(decay, weight, delayed_weight, delay, bias, activation, slope)
        self.amplification = check_amplification(amplification)
        self.cubic = make_buffer("cubic", cubic, minimum=0)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        self_inhibition = self.decay * x + self.cubic * x**3
        return (
            compute_amplification(self.amplification, x)
            * (self.compute_synaptic_input(t, x, past) - self_inhibition)
            + u
        )


class Static(RecurrentNetwork):
    """ẋ = −Ax + σ(W x(t − τ) + b) + u: a static neural network.

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: W, shape (n, n).
        delay: τ.
        bias: b, a number or shape (n,). None is 0.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        slope: The maximum slope of σ, a number or shape (n,).
    """

    def __init__(
        self,
        decay: TensorLike,
        weight: TensorLike,
        delay: Delay | float = 1.0,
        bias: TensorLike = None,
        activation: str = "tanh",
        slope: TensorLike = 1.0,
    ) -> None:
        matrix = check_square_matrix("weight", weight)
        super().__init__(len(matrix), decay, [delay], bias, activation, slope)
        self.weight = matrix

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        preactivation = self.delays[0].apply_weights(self.weight, t, x, past)
        if self.bias is not None:
            preactivation = preactivation + self.bias
        return self.activation(preactivation) - self.decay * x + u
