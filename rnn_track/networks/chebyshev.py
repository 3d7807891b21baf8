"""Rational Chebyshev features: the default basis for a plant of unknown form."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from rnn_track.networks.features import MAX_FEATURES, Features
from rnn_track.networks.recurrent import Delays
from rnn_track.solve import Past
from rnn_track.systems.delays import convert_to_delay
from rnn_track.validation import (
    check_component_count,
    check_integer,
    make_buffer,
    make_index_buffer,
)

MAX_FACTORS = 3
DELAY_COST = 3.0  # a delayed factor counts as this many times its order
PRIOR_EXPONENT = 1.5  # amplitudes fall as cost^-1.5, like the series of a non-smooth function
LINEAR_AMPLITUDE = 0.5
QUADRATIC_AMPLITUDE = 0.3

type Term = tuple[tuple[int, int], ...]
"""The (input index, order) of each factor."""


class Chebyshev(Features):
    """φ = (1, z, xᵢxⱼ, products of Tₖ(zᵢ), Tₖ of each delayed zᵢ), Tₖ(z) = cos(k arccot(z/w)).

    z holds the state x now and at each of `lags`. The Tₖ are bounded and complete on the whole real
    line, so they are valid for any reference, and the polynomial terms extrapolate. A product of
    orders kᵢ has the cost Π(1 + kᵢ). The cheapest products are kept, with amplitudes that fall with
    the cost, so that least squares prefers a smooth model.

    Args:
        size: The number of state components.
        lags: The delays at which the plant may read its state. Empty means none. The first one also
            enters the products, where a short lag provides the rate of the state.
        present_units: The number of products, each of up to three factors.
        past_units: The number of functions of one delayed entry, divided equally among the entries.
        width: w. Half of the resolution lies within |z| < w.
    """

    approximates = True

    def __init__(
        self,
        size: int,
        lags: Delays = (0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0),
        present_units: int = 44,
        past_units: int = 112,
        width: float = 1.8,
    ) -> None:
        lag_list = lags if isinstance(lags, list | tuple) else [] if lags is None else [lags]
        delays = [convert_to_delay(lag, "lags", check_component_count(size)) for lag in lag_list]
        super().__init__(size, [0.0, *delays])
        self.width = make_buffer("width", width, exclusive_minimum=0)
        present_units = check_integer("present_units", present_units, maximum=MAX_FEATURES)
        past_units = check_integer("past_units", past_units, maximum=MAX_FEATURES)
        delayed_count = self.inputs - size
        order_count = max(1, past_units // delayed_count - 1) if delayed_count else 0
        polynomial_count = 1 + self.inputs + math.comb(size + 1, 2)
        self.count = polynomial_count + present_units + order_count * delayed_count
        check_integer("features", self.count, maximum=MAX_FEATURES)

        input_costs = [1.0] * size + [DELAY_COST] * delayed_count
        costs, terms = _select_terms(input_costs[: 2 * size], size, present_units)
        factor_count = max(map(len, terms))
        padded = torch.tensor([term + ((0, 0),) * (factor_count - len(term)) for term in terms])
        self.factor_inputs = make_index_buffer(padded[..., 0].T.contiguous())
        self.factor_orders = make_buffer("factor_orders", padded[..., 1].T, None)
        self.pairs = make_index_buffer(torch.triu_indices(size, size))
        past_costs = [DELAY_COST * (1 + order) for order in range(1, order_count + 1)]
        amplitudes = [
            1.0,
            *(LINEAR_AMPLITUDE * cost**-PRIOR_EXPONENT for cost in input_costs),
            *[QUADRATIC_AMPLITUDE] * self.pairs.shape[1],
            *((2 / cost) ** PRIOR_EXPONENT for cost in costs),
            *((2 / cost) ** PRIOR_EXPONENT for cost in past_costs for _ in range(delayed_count)),
        ]
        self.amplitudes = make_buffer("amplitudes", amplitudes, None)
        past_orders = torch.arange(1, order_count + 1, dtype=torch.float64)
        self.past_orders = nn.Buffer(past_orders, persistent=False) if order_count else None

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        z = self.read(t, x, past)
        angles = math.pi / 2 - torch.atan(z / self.width)
        first_factor, *other_factors = (
            torch.cos(orders * angles.index_select(-1, inputs))
            for inputs, orders in zip(self.factor_inputs, self.factor_orders, strict=True)
        )
        blocks = [
            torch.ones_like(x[..., :1]),
            z,
            x.index_select(-1, self.pairs[0]) * x.index_select(-1, self.pairs[1]),
            math.prod(other_factors, start=first_factor),
        ]
        if self.past_orders is not None:
            delayed_angles = angles[..., None, self.size :]
            blocks.append(torch.cos(self.past_orders[:, None] * delayed_angles).flatten(-2))
        return self.amplitudes * torch.cat(blocks, -1)


def _select_terms(
    input_costs: Sequence[float], present_count: int, term_count: int
) -> tuple[list[float], list[Term]]:
    """Return the cheapest products that contain one of the first `present_count` inputs."""
    max_cost = 2.0
    while True:
        candidates = sorted(
            (cost, len(term), term)
            for cost, term in _enumerate_terms(input_costs, max_cost, (), 1.0)
            if term[0][0] < present_count
        )[:term_count]
        if len(candidates) == term_count:
            return [cost for cost, _, _ in candidates], [term for _, _, term in candidates]
        max_cost *= 1.5


def _enumerate_terms(
    input_costs: Sequence[float], max_cost: float, prefix: Term, prefix_cost: float
) -> Iterator[tuple[float, Term]]:
    """Yield each extension of `prefix` by later inputs whose cost is at most `max_cost`."""
    if len(prefix) == MAX_FACTORS:
        return
    for index in range(prefix[-1][0] + 1 if prefix else 0, len(input_costs)):
        for order in itertools.count(1):
            cost = prefix_cost * input_costs[index] * (1 + order)
            if cost > max_cost:
                break
            term = (*prefix, (index, order))
            yield cost, term
            yield from _enumerate_terms(input_costs, max_cost, term, cost)
