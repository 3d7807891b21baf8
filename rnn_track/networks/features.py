"""Feature maps φ(t, x, past), from shape (..., size) to (..., count).

A map's input z is the concatenation of the state at each of its delays. A delay of 0 is the
current state, and a list of delays is a tapped delay line, for a plant whose delay is unknown.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.networks.activations import ACTIVATION_FUNCTIONS
from rnn_track.networks.recurrent import Delays
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.delays import Constant, Delay, PointwiseFunction, convert_to_delay, identity
from rnn_track.validation import (
    check_choice,
    check_component_count,
    check_float,
    check_integer,
    check_seed,
    check_shape,
    make_buffer,
    make_index_buffer,
)

MAX_FEATURES = 5000
MAX_DEGREE = 20
MAX_INPUTS = 20_000  # of one map: the state's size times its number of delays


class Features(nn.Module):
    """Base class of the feature maps.

    A subclass sets `count`, and defines `forward(t, x, past)`, which maps `self.read(t, x, past)`
    to shape (..., count).

    Args:
        size: The number of state components.
        delay: A delay, as a number or a `Delay`, or a list of them. 0 is the current state.

    Attributes:
        count: The number of features.
        inputs: The length of z.
        approximates: Whether the map has many overlapping units, so that W* is not unique.
    """

    count: int
    approximates = False

    def __init__(self, size: int, delay: Delays = 0.0) -> None:
        super().__init__()
        self.size = check_component_count(size)
        delay_list = delay if isinstance(delay, list | tuple) else [delay]
        if not delay_list:
            raise ArgumentError("delay", "must list at least one delay; 0 is the current state")
        delays = [convert_to_delay(item, connections=size) for item in delay_list]
        self.delays: Any = nn.ModuleList(delays)
        self.inputs = sum(size * (item.connections or 1) for item in delays)
        if self.inputs > MAX_INPUTS:
            raise ArgumentError(
                "delay", f"gives {self.inputs:,} inputs, and the limit is {MAX_INPUTS:,}"
            )
        self._zero_delay_values = {
            index: _read_buffer_values(item)
            for index, item in enumerate(delays)
            if item.longest == 0 and not item.connections and not list(item.parameters())
        }

    def sort_delays(self) -> list[Delay]:
        """Return `delays` in the order of z: first those that were 0 at construction."""
        indices = sorted(range(len(self.delays)), key=lambda i: i not in self._zero_delay_values)
        return [self.delays[index] for index in indices]

    def get_fixed_tensors(self) -> list[Tensor]:
        """Return the buffers of the zero delays, for which compiled code stores no history."""
        zero_delays = self.sort_delays()[: len(self._zero_delay_values)]
        return [buffer for delay in zero_delays for buffer in delay.buffers()]

    @property
    def is_redundant(self) -> bool:
        """Whether the features are nearly collinear, as three delays of a smooth signal are."""
        return self.approximates or len(self.delays) > 2

    def read(self, t: Tensor, x: Tensor, past: Past, fn: PointwiseFunction = identity) -> Tensor:
        """Return z, shape (..., inputs): fn(x) at each delay, with the zero delays first.

        Args:
            t: The time.
            x: The state, shape (..., size).
            past: The history of x.
            fn: An elementwise function, which is applied before a distributed delay averages.
        """
        blocks = []
        nonzero_delays = []
        for index, delay in enumerate(self.delays):
            if index not in self._zero_delay_values:
                nonzero_delays.append(delay)
            elif _read_buffer_values(delay) == self._zero_delay_values[index]:
                blocks.append(fn(x))
            else:
                blocks.append(delay(t, x, past, fn).flatten(x.ndim - 1))
        if len(nonzero_delays) > 1 and all(isinstance(delay, Constant) for delay in nonzero_delays):
            bank = fn(past(torch.stack([delay.lag for delay in nonzero_delays])))
            blocks.append(bank.movedim(0, -2).flatten(-2))
        else:
            blocks += [delay(t, x, past, fn).flatten(x.ndim - 1) for delay in nonzero_delays]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)

    def lipschitz(self) -> Tensor | float:
        """Return a global L with |φ(z) − φ(z′)| ≤ L |z − z′|, or infinity."""
        return math.inf


def _read_buffer_values(delay: Delay) -> list[Any]:
    """The solver records `tolist`, so it traces again for an ensemble member with other values."""
    return [buffer.tolist() for buffer in delay.buffers()]


class Bias(Features):
    """φ = 1.

    Args:
        size: The number of state components.
    """

    count = 1

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.delays = nn.ModuleList()

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        return torch.ones_like(x[..., :1])

    def lipschitz(self) -> float:
        return 0.0


class Activations(Features):
    """φ = σ(z), as in a Hopfield network. A distributed delay averages σ(x), not x.

    Args:
        size: The number of state components.
        delay: The delay of z, or a list of delays. 0 is the current state.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
    """

    def __init__(self, size: int, delay: Delays = 0.0, activation: str = "tanh") -> None:
        super().__init__(size, delay)
        self.activation = check_choice("activation", activation, ACTIVATION_FUNCTIONS)
        self.count = self.inputs

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        return self.read(t, x, past, ACTIVATION_FUNCTIONS[self.activation].value)

    def lipschitz(self) -> float:
        return 1.0


class Linear(Activations):
    """φ = z, as in ADALINE.

    Args:
        size: The number of state components.
        delay: The delay of z, or a list of delays. 0 is the current state.
    """

    def __init__(self, size: int, delay: Delays = 0.0) -> None:
        super().__init__(size, delay, "linear")


class Polynomial(Features):
    """All monomials of the entries of z in a range of degrees, as in a high-order network.

    Args:
        size: The number of state components.
        degree: The highest total degree.
        lowest: The lowest total degree, at least 1.
        delay: The delay of z, or a list of delays. 0 is the current state.
    """

    def __init__(self, size: int, degree: int = 2, lowest: int = 1, delay: Delays = 0.0) -> None:
        super().__init__(size, delay)
        self.degree = check_integer("degree", degree, maximum=MAX_DEGREE)
        degrees = range(check_integer("lowest", lowest, maximum=degree), degree + 1)
        self.count = sum(math.comb(self.inputs + d - 1, d) for d in degrees)
        if self.count > MAX_FEATURES:
            raise ArgumentError(
                "degree",
                f"{degree} makes {self.count} products of {self.inputs} inputs; "
                f"the limit is {MAX_FEATURES}",
            )
        # Shorter products are padded with the index of a constant 1.
        factors = [
            (*product, *[self.inputs] * (degree - d))
            for d in degrees
            for product in itertools.combinations_with_replacement(range(self.inputs), d)
        ]
        self.factors = make_index_buffer(list(zip(*factors, strict=True)))

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        z = torch.cat([self.read(t, x, past), torch.ones_like(x[..., :1])], -1)
        first_factor, *other_factors = (z.index_select(-1, column) for column in self.factors)
        return math.prod(other_factors, start=first_factor)

    def lipschitz(self) -> float:
        return 1.0 if self.degree == 1 else math.inf


class Hidden(Features):
    """φ = σ(V [z, 1]): a hidden layer with random inner weights V.

    Args:
        size: The number of state components.
        units: The number of units. None gives one for each component, as in a static network.
        delay: The delay of z, or a list of delays. 0 is the current state.
        spread: The approximate standard deviation of a unit's input, for z of unit variance.
        activation: σ: tanh, sigmoid, saturation, relu or linear.
        gain: The adaptation gain of V. With 0, V is fixed.
        radius: Projection keeps V within 1.1 · radius of its initial value.
        seed: The seed of V.
    """

    approximates = True

    def __init__(
        self,
        size: int,
        units: int | None = 48,
        delay: Delays = 0.0,
        spread: float = 1.0,
        activation: str = "tanh",
        gain: float = 0.0,
        radius: float = 10.0,
        seed: int = 0,
    ) -> None:
        super().__init__(size, delay)
        units = check_integer("units", size if units is None else units, maximum=MAX_FEATURES)
        self.count = units
        self.activation = check_choice("activation", activation, ACTIVATION_FUNCTIONS)
        self.gain = check_float("gain", gain, minimum=0)
        self.radius = check_float("radius", radius, exclusive_minimum=0)
        shape = check_shape("units", (units, self.inputs + 1))
        weight = torch.randn(shape, generator=_make_generator(seed), dtype=torch.float64)
        weight[:, :-1] /= math.sqrt(self.inputs)
        self.weight = nn.Parameter(check_float("spread", spread, minimum=0) * weight)

    def read_augmented_input(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return [z, 1], shape (..., inputs + 1)."""
        return torch.cat([self.read(t, x, past), torch.ones_like(x[..., :1])], -1)

    def forward(
        self, t: Tensor, x: Tensor, past: Past, inner_weights: Tensor | None = None
    ) -> Tensor:
        preactivation = matvec(
            self.weight if inner_weights is None else inner_weights,
            self.read_augmented_input(t, x, past),
        )
        return ACTIVATION_FUNCTIONS[self.activation].value(preactivation)

    def lipschitz(self) -> Tensor:
        return torch.linalg.matrix_norm(self.weight[..., :-1], 2).max()


class Radial(Features):
    """φⱼ = exp(−|z − cⱼ|² / 2w²): Gaussian radial basis functions, with Sobol points as centres.

    Args:
        size: The number of state components.
        units: The number of basis functions.
        delay: The delay of z, or a list of delays. 0 is the current state.
        reach: The centres lie in the cube ±reach.
        overlap: The width w, relative to the typical distance between neighbouring centres.
        seed: The seed of the Sobol sequence's scrambling.
    """

    approximates = True

    def __init__(
        self,
        size: int,
        units: int = 48,
        delay: Delays = 0.0,
        reach: float = 2.0,
        overlap: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(size, delay)
        self.count = check_integer("units", units, maximum=MAX_FEATURES)
        check_shape("units", (units, self.inputs))
        reach = check_float("reach", reach, exclusive_minimum=0)
        sobol = torch.quasirandom.SobolEngine(self.inputs, True, check_seed(seed))
        self.centres = nn.Parameter(reach * (2 * sobol.draw(units, dtype=torch.float64) - 1))
        spacing = 2 * reach / units ** (1 / self.inputs)
        self.width = make_buffer(
            "overlap", check_float("overlap", overlap, exclusive_minimum=0) * spacing
        )

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        squared_distance = (self.read(t, x, past).unsqueeze(-2) - self.centres).square().sum(-1)
        return torch.exp(squared_distance * (-0.5 / self.width**2))

    def lipschitz(self) -> Tensor:
        return math.sqrt(self.count / math.e) / self.width  # a Gaussian's slope is ≤ 1/(w√e)


class Additive(Features):
    """One-dimensional Gaussian bases on each entry of z, so that Ŵφ is an additive model.

    The number of units grows linearly with the length of z, where `Radial` needs exponentially
    many.

    Args:
        size: The number of state components.
        units: The number of basis functions, divided equally among the entries (at least 2 each).
        delay: The delay of z, or a list of delays. 0 is the current state.
        reach: Each entry's centres form a uniform grid on ±reach.
        overlap: The Gaussians' width, relative to the grid spacing.
        seed: The seed of each grid's random shift, which is up to a quarter of the spacing.
    """

    approximates = True

    def __init__(
        self,
        size: int,
        units: int = 48,
        delay: Delays = 0.0,
        reach: float = 2.0,
        overlap: float = 0.8,
        seed: int = 0,
    ) -> None:
        super().__init__(size, delay)
        units_per_input = max(2, check_integer("units", units, maximum=MAX_FEATURES) // self.inputs)
        self.count = units_per_input * self.inputs
        reach = check_float("reach", reach, exclusive_minimum=0)
        spacing = 2 * reach / units_per_input
        shift = (
            torch.rand(self.inputs, 1, generator=_make_generator(seed), dtype=torch.float64) / 2
            - 0.25
        )
        self.centres = nn.Parameter(spacing * (torch.arange(units_per_input) + 0.5 + shift) - reach)
        self.width = make_buffer(
            "overlap", check_float("overlap", overlap, exclusive_minimum=0) * spacing
        )

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        squared_distance = (self.read(t, x, past).unsqueeze(-1) - self.centres).square()
        return torch.exp(squared_distance * (-0.5 / self.width**2)).flatten(-2)

    def lipschitz(self) -> Tensor:
        return math.sqrt(self.centres.shape[-1] / math.e) / self.width


def universal(
    size: int,
    lags: Delays = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0),
    present_units: int = 30,
    past_units: int = 96,
    seed: int = 0,
) -> dict[str, Features]:
    """Make Gaussian feature maps for a plant of unknown form, for a `Model` with scale="auto".

    Args:
        size: The number of state components.
        lags: The delays at which the plant may read its state. Empty means none.
        present_units: The `units` of the `Additive` map of the current state.
        past_units: The `units` of the `Additive` map of the delayed states.
        seed: The seed of both maps.

    Returns:
        The maps by name: a bias, a quadratic in the state, and the `Additive` maps.
    """
    present_count = check_integer("present_units", present_units, maximum=MAX_FEATURES)
    maps = {
        "bias": Bias(size),
        "quadratic": Polynomial(size, degree=2),
        "present": Additive(size, present_count, seed=seed),
    }
    if lags:
        delay_list = lags if isinstance(lags, list | tuple) else [lags]
        delays = [convert_to_delay(lag, "lags", size) for lag in delay_list]
        units = check_integer("past_units", past_units, maximum=MAX_FEATURES)
        maps["past"] = Additive(size, units, delays, seed=seed + 1)
    return maps


def _make_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(check_seed(seed))
