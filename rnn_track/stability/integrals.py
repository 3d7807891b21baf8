"""The integral terms of the functional, along one chain of knots.

Each span of the chain adds  ∫ e^{−2αθ} yᵀQy + w(θ) ṡᵀRṡ dθ  over its delays θ. Here s is the
projected signal, y = (x, f, ṡ), α is the decay rate, and w′ + 2αw = −1 with w = 0 at the last knot.
The names of the matrix variables are part of the certificate format.
"""

import math
from typing import NamedTuple

from rnn_track.stability.chains import ChainKind, ChainVertex, KnotChain
from rnn_track.stability.knots import Knot, SectorBuilder
from rnn_track.stability.legendre import LegendreSegment
from rnn_track.stability.lmi import (
    LinearExpression,
    MatrixVariable,
    QuadraticForm,
    StackedVector,
    make_zero_expression,
    stack_expressions,
    sum_forms,
)

type Moments = list[list[LinearExpression]]  # Ωₖ of one chain, by segment and then by k


class IntegralSpan(NamedTuple):
    """The segments between two knots that share Q and R, and the lower bounds of those two."""

    newer: int
    older: int
    Q: MatrixVariable
    Q_lower: MatrixVariable
    R: MatrixVariable
    R_lower: MatrixVariable


class IntegralTerms:
    """The knots, the moments and the integral terms of one chain. The caller adds knot 0."""

    def __init__(
        self, name: str, chain: KnotChain, sectors: SectorBuilder, xi: StackedVector, decay: float
    ) -> None:
        self.name = name
        self.chain = chain
        self.sectors = sectors
        self.problem = sectors.problem
        self.decay = decay
        self.is_unbounded_window = chain.kind is ChainKind.UNBOUNDED_WINDOW
        self.is_bounded = not self.is_unbounded_window and chain.kind != ChainKind.UNBOUNDED_DELAY
        self.has_arbitrary_rate = chain.kind is ChainKind.ARBITRARY_RATE
        self.has_knot_states = sectors.criterion.has_knot_states and not self.is_unbounded_window
        count = chain.segment_count
        span_ends = [(0, count)] if self.has_arbitrary_rate else [(j, j + 1) for j in range(count)]
        # The indices of the knots whose values are part of η.
        self.state_knots = [older for _, older in span_ends] if self.has_knot_states else []
        self.knots: dict[int, Knot] = {}
        for i in range(1, count + 1):
            value = sectors.allocate_pair(xi)
            self.knots[i] = Knot(value, sectors.allocate_projected_pair(xi, i in self.state_knots))
        order = sectors.criterion.order if self.is_bounded else 0
        self.moment_pairs = [
            [sectors.allocate_projected_pair(xi) for _ in range(order)] for _ in range(count)
        ]
        self.moments = [[stack_expressions(pair) for pair in pairs] for pairs in self.moment_pairs]
        self.spans = [self._declare_span(newer, older) for newer, older in span_ends]

    def _declare_span(self, newer: int, older: int) -> IntegralSpan:
        """Declare Q and R, which must dominate their lower bounds under the sector conditions."""
        sectors = self.sectors
        problem = self.problem
        name = f"{self.name}.{newer}"
        xi = StackedVector()
        value = sectors.allocate_pair(xi)
        knot = Knot(value, sectors.allocate_projected_pair(xi, self.has_knot_states))
        Q = problem.declare_symmetric_matrix(f"Q{name}", xi.size)
        projected = sectors.select_projected_signal(knot.value)
        Q_lower = self._declare_positive_definite_matrix(f"Q{name} floor", len(projected))
        sector_terms = sectors.build_sector_term(f"Q{name} sector", knot.value)
        sector_terms += sectors.build_sector_term(f"Q{name} slope", knot.rate)
        form = Q(self._stack_integrand(knot)) - Q_lower(projected) - sector_terms
        problem.add_inequality(f"Q{name}", form, xi)

        # Without the delayed derivatives, R cannot change from one span to the next.
        name = name if self.has_knot_states else self.name
        size = len(projected) if self.is_bounded else 0
        R = R_lower = self._declare_positive_definite_matrix(f"R{name} floor", size)
        if self.is_bounded and sectors.criterion.has_activation_history:
            R = problem.declare_symmetric_matrix(f"R{name}", size)
            if self.has_knot_states or newer == 0:
                xi = StackedVector()
                rate = sectors.allocate_pair(xi)
                form = R(stack_expressions(rate)) - R_lower(stack_expressions(rate))
                form -= sectors.build_sector_term(f"R{name} slope", rate)
                problem.add_inequality(f"R{name}", form, xi)
        return IntegralSpan(newer, older, Q, Q_lower, R, R_lower)

    def _declare_positive_definite_matrix(self, name: str, size: int) -> MatrixVariable:
        if name not in self.problem.variables:
            xi = StackedVector()
            variable = self.problem.declare_symmetric_matrix(name, size)
            self.problem.add_inequality(name, variable(xi.allocate_entries(size)), xi)
        return self.problem.variables[name]

    def _stack_integrand(self, knot: Knot) -> LinearExpression:
        """Return y = (x, f, ṡ) at `knot`."""
        rates = [self.sectors.select_projected_signal(knot.rate)] if self.has_knot_states else []
        return stack_expressions([*knot.value, *rates])

    def _get_segment(self, j: int) -> LegendreSegment:
        newer, older = (
            self.sectors.select_projected_signal(self.knots[i].value) for i in (j, j + 1)
        )
        return LegendreSegment(newer, older, self.moments[j])

    def build_state(self, vertex: ChainVertex, moments: Moments) -> LinearExpression:
        """Return the integrals ℓΩₖ, which are part of η."""
        segments = zip(vertex.lengths, moments, strict=True)
        return self._stack_segments(
            [[length * moment for moment in segment] for length, segment in segments]
        )

    def differentiate_state(self, vertex: ChainVertex) -> LinearExpression:
        """Return the time derivative of `build_state`."""
        segments = range(self.chain.segment_count)
        return self._stack_segments([self.differentiate_moments(j, vertex) for j in segments])

    def differentiate_moments(self, j: int, vertex: ChainVertex) -> list[LinearExpression]:
        """Return d(ℓΩₖ)/dt for each moment of segment j."""
        segment = self._get_segment(j)
        return [
            segment.differentiate_moment(k, vertex.speeds[j + 1], vertex.length_rates[j])
            for k in range(len(segment.moments))
        ]

    def _stack_segments(self, segments: Moments) -> LinearExpression:
        if self.has_arbitrary_rate:
            # Only the plain integral over both segments is independent of the knot between them.
            newer, older = segments
            return stack_expressions([newer[0] + older[0]] if newer else [])
        return stack_expressions(moment for segment in segments for moment in segment)

    def bound_value(self, vertex: ChainVertex, moments: Moments) -> QuadraticForm:
        """Return a lower bound of the integral terms, by Bessel's inequality."""
        max_delay = max(other.delays[-1] for other in self.chain.vertices)
        discount = math.exp(-2 * self.decay * max_delay)
        return sum_forms(
            (discount * vertex.lengths[j] * (2 * k + 1)) * span.Q_lower(moment)
            for span in self.spans
            for j in range(span.newer, span.older)
            for k, moment in enumerate(moments[j])
        )

    def bound_derivative(self, vertex: ChainVertex) -> QuadraticForm:
        """Return an upper bound of V̇ + 2αV for the integral terms."""
        form = QuadraticForm()
        for span in self.spans:
            if self.is_unbounded_window:  # Jensen's inequality for the mean of yᵀQy
                form += span.Q(self._stack_integrand(self.knots[0]))
                form -= vertex.speeds[1] * span.Q_lower(stack_expressions(self.knots[1].value))
                continue
            for i, sign in ((span.newer, 1.0), (span.older, -1.0)):
                discount, weight = self._bound_weights(vertex, i, is_upper=sign > 0)
                speed = sign * vertex.speeds[i]
                form += (speed * discount) * span.Q(self._stack_integrand(self.knots[i]))
                if self.has_knot_states or i == 0:  # a shared R cancels at the inner knots
                    rate = self.sectors.select_projected_signal(self.knots[i].rate)
                    form += (speed * weight) * span.R(rate)
        return form - self._bound_dissipation(vertex) if self.is_bounded else form

    def _bound_weights(self, vertex: ChainVertex, i: int, is_upper: bool) -> tuple[float, float]:
        """Bound e^{−2αθ} and w(θ) at knot i, which are convex in d, by a chord or a tangent."""
        delay = vertex.delays[i]
        distance = vertex.distances_to_end[i]
        a = 2 * self.decay
        if a == 0:
            return 1.0, distance
        vertices = [vertex] if is_upper else self.chain.vertices
        tangent_delay = max(other.delays[i] for other in vertices)
        tangent_distance = min(other.distances_to_end[i] for other in vertices)
        discount = math.exp(-a * tangent_delay) * (1 + a * (tangent_delay - delay))
        weight = math.expm1(a * tangent_distance) / a
        weight += math.exp(a * tangent_distance) * (distance - tangent_distance)
        return discount, weight

    def _build_bessel_bound(self, j: int, projections: list[LinearExpression]) -> QuadraticForm:
        """Return the right side of ℓ ∫ṡᵀRṡ ≥ Σₖ (2k + 1) ΓₖᵀRΓₖ over segment j."""
        R_lower = self.spans[0 if self.has_arbitrary_rate else j].R_lower
        return sum_forms((2.0 * k + 1) * R_lower(gamma) for k, gamma in enumerate(projections))

    def _bound_dissipation(self, vertex: ChainVertex) -> QuadraticForm:
        """Return a lower bound of ∫ṡᵀRṡ over the whole chain, affine in d."""
        degrees = range(self.sectors.criterion.order + 1)
        segments = range(self.chain.segment_count)
        projections = [
            [segment.project_derivative(k) for k in degrees]
            for segment in map(self._get_segment, segments)
        ]
        bounds = [self._build_bessel_bound(j, projections[j]) for j in segments]
        if self.chain.kind is ChainKind.CONSTANT:  # 1/ℓ lies above its tangent at the maximum ℓ
            max_lengths = self.chain.vertices[-1].lengths
            return sum_forms(
                ((2 - vertex.lengths[j] / max_lengths[j]) / max_lengths[j]) * bounds[j]
                for j in segments
            )
        gammas = stack_expressions(projections[0] + projections[1])
        S0, S1 = self._declare_slack_matrices(len(gammas) // 2)
        h = vertex.delays[-1]
        newer_fraction, older_fraction = (length / h for length in vertex.lengths)
        slack = older_fraction * S0(gammas) + newer_fraction * S1(gammas)
        return (1 / h) * (sum_forms(bounds) + slack)

    def _declare_slack_matrices(self, block_size: int) -> tuple[MatrixVariable, MatrixVariable]:
        """Return S₀, S₁ of reciprocal convexity: B₁/a + B₂/(1 − a) ≥ B₁ + B₂ + (1 − a)S₀ + aS₁."""
        problem = self.problem
        first_name = f"S{self.name} early"
        second_name = f"S{self.name} late"
        is_new = first_name not in problem.variables
        S0 = problem.declare_symmetric_matrix(first_name, 2 * block_size, slice(block_size, None))
        S1 = problem.declare_symmetric_matrix(second_name, 2 * block_size, slice(block_size))
        if is_new:
            xi = StackedVector()
            count = self.sectors.criterion.order + 1
            newer = [xi.allocate_entries(block_size // count) for _ in range(count)]
            older = [xi.allocate_entries(block_size // count) for _ in range(count)]
            bound = self._build_bessel_bound(0, newer) + self._build_bessel_bound(1, older)
            first = stack_expressions([*newer, make_zero_expression(block_size)])
            second = stack_expressions([make_zero_expression(block_size), *older])
            problem.add_inequality(first_name, bound - 2.0 * S0(first, second) - S1(second), xi)
            problem.add_inequality(second_name, bound - 2.0 * S1(first, second) - S0(first), xi)
        return S0, S1
