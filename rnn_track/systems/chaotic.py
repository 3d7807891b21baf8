"""Chaotic systems with an additive input u on every state component."""

import torch
from torch import Tensor

from rnn_track.solve import Past
from rnn_track.systems.delays import Delay, convert_to_delay
from rnn_track.systems.plant import Input, Plant
from rnn_track.validation import make_buffer


class Lorenz(Plant):
    """The Lorenz system: ẋ = σ(y − x), ẏ = ρx − y − xz, ż = xy − βz.

    Args:
        sigma: σ.
        rho: ρ.
        beta: β.
    """

    history = (10.0, 0.0, 10.0)

    def __init__(self, sigma: float = 10.0, rho: float = 28.0, beta: float = 8 / 3) -> None:
        super().__init__()
        self.sigma = make_buffer("sigma", sigma)
        self.rho = make_buffer("rho", rho)
        self.beta = make_buffer("beta", beta)

    def forward(self, t: Tensor, state: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        x, y, z = state.unbind(-1)
        rates = [self.sigma * (y - x), (self.rho - z) * x - y, x * y - self.beta * z]
        return torch.stack(rates, -1) + u


class Chen(Plant):
    """The Chen system: ẋ = a(y − x), ẏ = (c − a)x + cy − xz, ż = xy − bz.

    Args:
        a: The coefficient a.
        b: The coefficient b.
        c: The coefficient c.
    """

    history = (-10.0, 0.0, 37.0)

    def __init__(self, a: float = 35.0, b: float = 3.0, c: float = 28.0) -> None:
        super().__init__()
        self.a = make_buffer("a", a)
        self.b = make_buffer("b", b)
        self.c = make_buffer("c", c)

    def forward(self, t: Tensor, state: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        x, y, z = state.unbind(-1)
        rates = [self.a * (y - x), (self.c - self.a - z) * x + self.c * y, x * y - self.b * z]
        return torch.stack(rates, -1) + u


class Rossler(Plant):
    """The Rössler system: ẋ = −y − z, ẏ = x + ay, ż = b + z(x − c).

    Args:
        a: The coefficient a.
        b: The coefficient b.
        c: The coefficient c.
    """

    history = (1.0, -6.0, 0.0)

    def __init__(self, a: float = 0.2, b: float = 0.2, c: float = 5.7) -> None:
        super().__init__()
        self.a = make_buffer("a", a)
        self.b = make_buffer("b", b)
        self.c = make_buffer("c", c)

    def forward(self, t: Tensor, state: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        x, y, z = state.unbind(-1)
        return torch.stack([-y - z, x + self.a * y, self.b + z * (x - self.c)], -1) + u


class Chua(Plant):
    """Chua's circuit: ẋ = α(y − h(x)), ẏ = x − y + z, ż = −βy, with a piecewise linear h.

    Args:
        alpha: α.
        beta: β.
        inner: The slope of h for |x| < 1.
        outer: The slope of h for |x| > 1.
    """

    history = (0.1, 0.0, 0.0)

    def __init__(
        self, alpha: float = 15.6, beta: float = 28.0, inner: float = -1 / 7, outer: float = 2 / 7
    ) -> None:
        super().__init__()
        self.alpha = make_buffer("alpha", alpha)
        self.beta = make_buffer("beta", beta)
        self.inner = make_buffer("inner", inner)
        self.outer = make_buffer("outer", outer)

    def forward(self, t: Tensor, state: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        x, y, z = state.unbind(-1)
        diode = self.outer * x + (self.inner - self.outer) * x.clamp(-1, 1)
        return torch.stack([self.alpha * (y - diode), x - y + z, -self.beta * y], -1) + u


class MackeyGlass(Plant):
    """The Mackey–Glass equation: ẋ = gain · y / (1 + |y|^power) − decay · x, y = x(t − τ).

    Args:
        gain: The production gain.
        power: The Hill exponent, above 0.
        decay: The decay rate.
        delay: τ, as a number or a `Delay`.
    """

    history = (0.5,)

    def __init__(
        self, gain: float = 2.0, power: float = 9.65, decay: float = 1.0, delay: Delay | float = 2.0
    ) -> None:
        super().__init__()
        self.gain = make_buffer("gain", gain)
        self.decay = make_buffer("decay", decay)
        self.power = make_buffer("power", power, exclusive_minimum=0)
        self.delay = convert_to_delay(delay)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        y = self.delay(t, x, past)
        return self.gain * y / (1 + y.abs() ** self.power) - self.decay * x + u
