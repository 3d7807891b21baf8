"""The builder of Lyapunov–Krasovskii inequalities. docs/stability-proofs.md derives each term.

    V = ηᵀPη + Σ ℓ χᵀPχ + the Lur'e integrals of the activations + the integrals over the history

η contains the values at the knots and the integrals ℓΩₖ of every segment. A χ contains those
values, or the moments Ωₖ of one segment. The inequalities state that V > 0 and V̇ + 2αV < 0.
The names of the matrix variables are part of the certificate format.
"""

import math
from itertools import combinations, combinations_with_replacement, product
from typing import Any, NamedTuple

from rnn_track.stability.chains import ChainKind, ChainVertex, DelayTap, partition_history
from rnn_track.stability.integrals import IntegralTerms, Moments
from rnn_track.stability.knots import Criterion, Knot, SectorBuilder, SectorPair
from rnn_track.stability.lmi import (
    Array,
    LinearExpression,
    LMIProblem,
    MatrixVariable,
    QuadraticForm,
    StackedVector,
    make_zero_expression,
    stack_expressions,
    sum_forms,
)
from rnn_track.stability.system import Claim, System, Units

type Vertex = tuple[ChainVertex, ...]  # one for each chain


class _LengthProduct(NamedTuple):
    """The term ℓχᵀPχ, where ℓ is the length of `segment`."""

    P: MatrixVariable
    segment: int
    chi: LinearExpression


class _LureIntegral(NamedTuple):
    """The term λ∫ weight · integrand d(argument), with a weight between two bounds."""

    name: str
    integrand: LinearExpression
    argument: LinearExpression
    weighted_rate: LinearExpression  # the weight times the argument's time derivative
    min_weight: Any = 1.0  # a number or an array
    max_weight: Any = 1.0


def is_criterion_applicable(system: System, claim: Claim, criterion: Criterion) -> bool:
    """Return whether the functional of `criterion` is valid for `claim`."""
    has_delay = bool(system.delayed) and claim.longest > 0
    has_bounded_delay = has_delay and math.isfinite(claim.longest)
    if system.damped and (criterion.has_knot_states or has_bounded_delay):
        return False  # these need a bound on ẋ
    has_activation_mean = criterion.has_activation_history and criterion.order
    if has_delay and system.has_distributed_delay and not has_activation_mean:
        return False  # the mean of f over a window is its first moment
    if has_delay and claim.decay and claim.decay * claim.longest > 25:
        return False  # the check's error bound would not cover the rounding of the exponentials
    return not (has_delay and math.isinf(claim.longest) and claim.rate >= 1)


class Functional:
    """The expressions of one system, claim and criterion, and the forms built from them."""

    def __init__(self, system: System, claim: Claim, criterion: Criterion, units: Units) -> None:
        self.system = system.convert_units(units)
        self.claim = claim.convert_units(units)
        self.units = units
        self.problem = LMIProblem()
        self.xi = StackedVector()
        self.sectors = SectorBuilder(self.problem, self.system.readout, criterion)
        self.current = self.sectors.allocate_pair(self.xi)
        chains, taps = partition_history(self.system, self.claim)
        self.integrals = [
            IntegralTerms(str(i), chain, self.sectors, self.xi, self.claim.decay)
            for i, chain in enumerate(chains)
        ]
        self.disturbance = self.xi.allocate_entries(system.size if claim.gain else 0)
        self.rhs = self._build_rhs(taps)
        self.current_knot = Knot(self.current, self._build_current_rate())
        for terms in self.integrals:
            terms.knots[0] = self.current_knot
        delayed_values = [
            self.sectors.select_projected_signal(terms.knots[i].value)
            for terms in self.integrals
            for i in terms.state_knots
        ]
        knot_values = [] if system.damped else [*self.current, *delayed_values]
        self.knot_values = stack_expressions(knot_values)
        # Where the lengths are not one known number, the functional has products ℓχᵀPχ.
        has_products = criterion.has_knot_states and claim.shortest < claim.longest
        self.product_chain_indices = [
            i
            for i, chain in enumerate(chains)
            if has_products and chain.kind in (ChainKind.CONSTANT, ChainKind.BOUNDED_RATE)
        ]

    def list_vertices(self) -> list[Vertex]:
        return list(product(*(terms.chain.vertices for terms in self.integrals)))

    def build_inequalities(self) -> LMIProblem:
        """Add the inequalities for V̇ + 2αV < 0 and V > 0 to the problem, and return it."""
        vertices = self.list_vertices()
        for i, vertex in enumerate(vertices):
            form = self.bound_derivative(vertex) + self._build_supply_rate()
            form += self._build_sector_terms(f"corner {i}")
            self.problem.add_inequality(f"decrease at corner {i}", -form, self.xi)
        by_lengths = {tuple(part.lengths for part in vertex): vertex for vertex in vertices}
        for i, (first, second) in enumerate(combinations_with_replacement(by_lengths.values(), 2)):
            self._add_positivity_constraint(f"positive {i}", first, second)
        if self.claim.decay and len(by_lengths) > 1:
            self._add_convexity_constraint()
        return self.problem

    # The equation

    def _build_rhs(self, taps: list[list[DelayTap]]) -> LinearExpression:
        """Return the right-hand side of the equation, without amplification and damping."""
        system = self.system

        def apply_matrices(linear: Array, weight: Array, pair: SectorPair) -> LinearExpression:
            return linear @ pair.x + weight @ pair.compute_activation(system)

        rhs = apply_matrices(system.linear, system.weight, self.current)
        for term, term_taps in zip(system.delayed, taps, strict=True):
            if not term_taps:
                rhs += apply_matrices(term.linear, term.weight, self.current)
            for tap in term_taps:
                terms = self.integrals[tap.chain_index]
                if tap.is_mean:
                    pair = terms.moment_pairs[tap.knot_index - 1][0]
                else:
                    pair = terms.knots[tap.knot_index].value
                rhs += tap.weight * apply_matrices(term.linear, term.weight, pair)
        if self.claim.gain:  # w, added to ẋ, is w/d before amplification: at most w/min d
            rhs += (1 / system.amplification_bounds[0]) * self.disturbance
        return rhs

    def _build_current_rate(self) -> SectorPair:
        """Return (ẋ, ḟ). With amplification, ẋ = d·rhs lies between two multiples of rhs."""
        if self.system.damped:
            return SectorPair(make_zero_expression(0), make_zero_expression(0))
        lower, upper = self.system.amplification_bounds
        state_rate = lower * self.rhs
        if self.system.is_cohen_grossberg:
            self.amplification_excess = self.xi.allocate_entries(self.system.size)
            state_rate += (upper - lower) * self.amplification_excess
        return SectorPair(state_rate, self.xi.allocate_entries(self.system.neuron_count))

    def _build_sector_terms(self, name: str) -> QuadraticForm:
        """Return terms that are nonnegative along a solution, with new multipliers for `name`."""
        knots = [self.current_knot]
        for terms in self.integrals:
            if not terms.is_unbounded_window:
                knots += [terms.knots[i + 1] for i in range(terms.chain.segment_count)]
        pairs = [pair for knot in knots for pair in knot]
        pairs += [first.value - second.value for first, second in combinations(knots, 2)]
        form = sum_forms(
            self.sectors.build_sector_term(f"{name} slope {i}", pair)
            for i, pair in enumerate(pairs)
        )
        if self.system.is_cohen_grossberg and not self.system.damped:
            multiplier = self.problem.declare_multiplier(f"{name} gate", self.system.size)
            form += multiplier(self.amplification_excess, self.rhs - self.amplification_excess)
        return form

    def _build_supply_rate(self) -> QuadraticForm:
        """Return a positive multiple of |x|² − gain²|w|², in the original units."""
        if not self.claim.gain:
            return QuadraticForm()
        multiplier = self.problem.declare_multiplier("supply", 1)
        state_units: Any = self.units.states  # NumPy's stubs do not defer to `__rmul__`
        output = (state_units / self.claim.gain) * self.current.x
        return multiplier(output) - multiplier(state_units * self.disturbance)

    # The functional

    def _stack_augmented_state(
        self, knot_values: LinearExpression, vertex: Vertex, moments: list[Moments]
    ) -> LinearExpression:
        states = [
            terms.build_state(chain_vertex, chain_moments)
            for terms, chain_vertex, chain_moments in zip(
                self.integrals, vertex, moments, strict=True
            )
        ]
        return stack_expressions([knot_values, *states])

    def _declare_length_products(
        self, chain_index: int, knot_values: LinearExpression, moments: Moments
    ) -> list[_LengthProduct]:
        """Return the terms ℓⱼχᵀPχ of one chain. Any other such product is already part of ηᵀPη."""
        P = self.problem.declare_symmetric_matrix(f"P{chain_index} values", len(knot_values))
        products = [_LengthProduct(P, 0, knot_values)]
        for j, chi in enumerate(map(stack_expressions, moments)):
            P = self.problem.declare_symmetric_matrix(f"P{chain_index}.{j}", len(chi))
            products.append(_LengthProduct(P, j, chi))
        return products

    def bound_derivative(self, vertex: Vertex) -> QuadraticForm:
        """Return an upper bound of V̇ + 2αV at `vertex`."""
        chains = list(zip(self.integrals, vertex, strict=True))
        delayed_rates = [
            chain_vertex.speeds[i] * stack_expressions(terms.knots[i].rate)
            for terms, chain_vertex in chains
            for i in terms.state_knots
        ]
        knot_rates = stack_expressions([*self.current_knot.rate, *delayed_rates])
        eta = self._stack_augmented_state(
            self.knot_values, vertex, [terms.moments for terms in self.integrals]
        )
        state_rates = [terms.differentiate_state(chain_vertex) for terms, chain_vertex in chains]
        eta_rate = stack_expressions([knot_rates, *state_rates])
        P = self.problem.declare_symmetric_matrix("P", len(eta))
        form = 2.0 * P(eta, eta_rate + self.claim.decay * eta)
        for i in self.product_chain_indices:
            form += self._differentiate_length_products(i, vertex[i], knot_rates)
        _, lure_derivative = self._bound_lure_integrals(self.current)
        form += lure_derivative
        return form + sum_forms(terms.bound_derivative(part) for terms, part in chains)

    def _differentiate_length_products(
        self, chain_index: int, vertex: ChainVertex, knot_rates: LinearExpression
    ) -> QuadraticForm:
        """Return V̇ + 2αV for the terms ℓχᵀPχ of one chain."""
        terms = self.integrals[chain_index]
        products = self._declare_length_products(chain_index, self.knot_values, terms.moments)
        scaled_rates = [vertex.lengths[0] * knot_rates]  # ℓχ̇ of each product
        for j, moments in enumerate(terms.moments):
            integral_rate = stack_expressions(terms.differentiate_moments(j, vertex))
            scaled_rates.append(integral_rate - vertex.length_rates[j] * stack_expressions(moments))
        form = QuadraticForm()
        for (P, j, chi), scaled_rate in zip(products, scaled_rates, strict=True):
            growth = vertex.length_rates[j] * chi + (2 * self.claim.decay * vertex.lengths[j]) * chi
            form += P(chi, growth + 2.0 * scaled_rate)
        return form

    def _bound_lure_integrals(self, pair: SectorPair) -> tuple[QuadraticForm, QuadraticForm]:
        """Return a lower bound of the terms λ∫u dz, u = f and z − f, and an upper one of V̇ + 2αV.

        A slope in [0, 1] gives u²/2 ≤ ∫u dz ≤ uz − u²/2. With amplification there are also the
        terms λ∫(u/d) dz, for u = x as well, whose derivative contains rhs instead of ẋ.
        """
        system = self.system
        x, f = pair
        z = system.readout @ x
        terms = []
        if not system.damped:
            z_rate = system.readout @ self.current_knot.rate.x
            terms += [_LureIntegral("f", f, z, z_rate), _LureIntegral("z-f", z - f, z, z_rate)]
        if system.is_cohen_grossberg:
            m = system.neuron_count
            upper, lower = 1 / system.amplification_bounds
            terms += [
                _LureIntegral("f/d", f, z, self.rhs[:m], lower[:m], upper[:m]),
                _LureIntegral("(z-f)/d", z - f, z, self.rhs[:m], lower[:m], upper[:m]),
                _LureIntegral("x/d", x, x, self.rhs, lower, upper),
            ]
        value_bound = derivative_bound = QuadraticForm()
        for term in terms:
            u = term.integrand
            multiplier = self.problem.declare_multiplier(f"potential {term.name}", len(u))
            value_bound += 0.5 * multiplier(u, term.min_weight * u)
            decay_term = (self.claim.decay * term.max_weight) * (2.0 * term.argument - u)
            derivative_bound += multiplier(u, term.weighted_rate + decay_term)
        return value_bound, derivative_bound

    def _add_positivity_constraint(self, name: str, first: Vertex, second: Vertex) -> None:
        """Require a positive polar form of V, which is quadratic in the delays, at two vertices."""
        xi = StackedVector()
        pair = self.sectors.allocate_pair(xi)
        delayed_values = xi.allocate_entries(max(len(self.knot_values) - xi.size, 0))
        knot_values = stack_expressions([*pair, delayed_values])[: len(self.knot_values)]
        moments = [
            [[xi.allocate_entries(len(moment)) for moment in segment] for segment in terms.moments]
            for terms in self.integrals
        ]
        etas = (
            self._stack_augmented_state(knot_values, vertex, moments) for vertex in (first, second)
        )
        form = self.problem.variables["P"](*etas)
        lure_bound, _ = self._bound_lure_integrals(pair)
        form += lure_bound - self.sectors.build_sector_term(f"{name} sector", pair)
        for i in self.product_chain_indices:
            for P, j, chi in self._declare_length_products(i, knot_values, moments[i]):
                form += (first[i].lengths[j] + second[i].lengths[j]) / 2 * P(chi)
        for i, terms in enumerate(self.integrals):
            for vertex in first, second:
                form += 0.5 * terms.bound_value(vertex[i], moments[i])
            for j, segment in enumerate(moments[i]):
                # The moments of a segment of zero length enter no other term.
                if segment and first[i].lengths[j] == second[i].lengths[j] == 0:
                    multiplier = self.problem.declare_multiplier(f"{name} idle", 1)
                    form += multiplier(stack_expressions(segment))
        self.problem.add_inequality(name, form, xi)

    def _add_convexity_constraint(self) -> None:
        """Make 2αηᵀPη, which is not affine in the delays, convex so that the vertices bound it."""
        P = self.problem.variables["P"]
        xi = StackedVector()
        integrals = xi.allocate_entries(P.size - len(self.knot_values))
        eta = stack_expressions([make_zero_expression(len(self.knot_values)), integrals])
        self.problem.add_inequality("convex", P(eta), xi)
