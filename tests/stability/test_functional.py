"""The builder against the functional of docs/stability-proofs.md, evaluated by quadrature.

The trajectory is arbitrary, since a disturbance can make any trajectory a solution. With random
matrix variables, a wrong coefficient in any term breaks the identity.
"""

from itertools import pairwise

import numpy as np
import pytest
from numpy.polynomial.legendre import Legendre, leggauss

from rnn_track import stability
from rnn_track.stability.functional import Functional
from rnn_track.stability.knots import Criterion
from rnn_track.stability.lmi import StackedVector, stack_expressions
from rnn_track.stability.system import Claim, Units

NODES, WEIGHTS = leggauss(40)
H = 1.3
MU = 0.6
A, W0, W1, C = np.random.default_rng(0).normal(size=(4, 2, 2))
UNITS = Units(1.0, np.ones(2))
C = C / np.abs(C).max(axis=1, keepdims=True)  # so that the builder does not rescale the system
SYSTEM = stability.System(
    A, W0, C, np.zeros(2), np.ones(2), (stability.system.DelayedTerm(0.3 * A.T, W1),)
)


def evaluate_trajectory(t):
    """Return x, f, ẋ and ḟ."""
    phase = np.multiply.outer(t, [1.7, 2.9]) + np.array([0.3, 1.0])
    x = np.sin(phase) + 0.4
    dx = np.cos(phase) * [1.7, 2.9]
    f = np.tanh(x @ C.T)
    return x, f, dx, (1 - f**2) * (dx @ C.T)


def evaluate_quadratic(matrix, rows):
    return np.einsum("...i,ij,...j", rows, matrix, rows)


class ReferenceFunctional:
    """V(t), implemented from its definition alone."""

    def __init__(self, kind, criterion, decay, values):
        self.kind = kind
        self.criterion = criterion
        self.decay = decay
        self.values = values

    def get_delay(self, t):
        return {"point": H, "range": 0.7 * H}.get(self.kind, 0.5 + 0.37 * MU * t)

    def list_knot_delays(self, t):
        has_middle_knot = self.kind in ("varying", "arbitrary_rate")
        return [0, self.get_delay(t), H] if has_middle_knot else [0, self.get_delay(t)]

    def evaluate_signal(self, t, rate=False):
        x, f = evaluate_trajectory(t)[2 * rate : 2 * rate + 2]
        return np.concatenate([x, f], -1) if self.criterion.has_activation_history else x

    def compute_moments(self, t, newer, older, count, rate=False):
        s = self.evaluate_signal(t - older + (older - newer) * (NODES + 1) / 2, rate)
        return [WEIGHTS / 2 * Legendre.basis(k)(NODES) @ s for k in range(count)]

    def list_spans(self, t):
        delays = self.list_knot_delays(t)
        return [(0, H)] if self.kind == "arbitrary_rate" else list(pairwise(delays))

    def get_r_matrix(self, j, is_lower_bound=False):
        name = f"R0.{j}" if self.criterion.has_knot_states else "R0"
        return self.values[
            f"{name} floor" if is_lower_bound or not self.criterion.has_activation_history else name
        ]

    def __call__(self, t):
        order, has_knot_states, _ = self.criterion
        order = {"unbounded": 0, "arbitrary_rate": min(order, 1)}.get(self.kind, order)
        x, f, *_ = evaluate_trajectory(t)
        spans = self.list_spans(t)
        a = 2 * self.decay
        knot_values = [
            x,
            f,
            *(self.evaluate_signal(t - older) for _, older in spans if has_knot_states),
        ]
        moments = [self.compute_moments(t, *span, order) for span in spans]
        integrals = [(b - a) * m for (a, b), ms in zip(spans, moments, strict=True) for m in ms]
        V = evaluate_quadratic(self.values["P"], np.concatenate(knot_values + integrals))
        if "P0 values" in self.values:
            V += self.get_delay(t) * evaluate_quadratic(
                self.values["P0 values"], np.concatenate(knot_values)
            )
        z = C @ x
        V += np.diag(self.values["potential f"]) @ np.log(np.cosh(z))
        V += np.diag(self.values["potential z-f"]) @ (z**2 / 2 - np.log(np.cosh(z)))
        for j, (newer, older) in enumerate(spans):
            if f"P0.{j}" in self.values:
                chi = np.concatenate(moments[j])
                V += (older - newer) * evaluate_quadratic(self.values[f"P0.{j}"], chi)
            lag = newer + (older - newer) * (NODES + 1) / 2
            rate = self.evaluate_signal(t - lag, rate=True)
            y = np.concatenate(
                [*evaluate_trajectory(t - lag)[:2], *([rate] if has_knot_states else [])], -1
            )
            density = np.exp(-a * lag) * evaluate_quadratic(self.values[f"Q0.{j}"], y)
            if self.kind != "unbounded":
                distance_to_end = spans[-1][1] - lag
                density += (
                    np.expm1(a * distance_to_end) / a if a else distance_to_end
                ) * evaluate_quadratic(self.get_r_matrix(j), rate)
            V += (older - newer) / 2 * WEIGHTS @ density
        return V

    def compute_bessel_gap(self):
        """Return ∫ṡᵀRṡ minus its Bessel bound at the maximum length: the builder's only slack."""
        delays = self.list_knot_delays(0.0)
        gap = 0.0
        for j in range(0 if self.kind == "unbounded" else len(delays) - 1):
            newer = delays[j]
            older = delays[j + 1]
            span = 0 if self.kind == "arbitrary_rate" else j
            length = older - newer
            rate = self.evaluate_signal(-newer - length * (NODES + 1) / 2, rate=True)
            gap += length / 2 * WEIGHTS @ evaluate_quadratic(self.get_r_matrix(span), rate)
            inverse = (2 - length / H) / H if len(delays) == 2 else 1 / H
            for k, m in enumerate(
                self.compute_moments(0.0, newer, older, self.criterion.order + 1, True)
            ):
                gap -= (
                    inverse
                    * (2 * k + 1)
                    * evaluate_quadratic(self.get_r_matrix(span, is_lower_bound=True), length * m)
                )
        return gap


def solve_stacked_vector(functional, reference):
    """Return the ξ for which the functional's expressions take their true values at t = 0."""
    chain = functional.integrals[0]
    delays = reference.list_knot_delays(0.0)
    expressions = []
    expected = []
    for i, lag in enumerate(delays):
        for expression, value in zip(
            [*chain.knots[i].value, *chain.knots[i].rate], evaluate_trajectory(-lag), strict=True
        ):
            expressions.append(expression)
            expected.append(value[: len(expression)])
    for j, moments in enumerate(chain.moments):
        expressions += moments
        expected += reference.compute_moments(0.0, delays[j], delays[j + 1], len(moments))
    xi = np.linalg.solve(
        stack_expressions(expressions).pad_columns(functional.xi.size).matrix,
        np.concatenate(expected),
    )
    x, f, dx, _ = evaluate_trajectory(0.0)
    xd, fd, *_ = evaluate_trajectory(-delays[1])
    disturbance = functional.disturbance.pad_columns(len(xi)).matrix @ xi
    np.testing.assert_allclose(disturbance, dx - A @ x - W0 @ f - 0.3 * A.T @ xd - W1 @ fd)
    return xi


def compute_bound_and_derivative(kind, criterion, decay):
    shortest, longest, rate = {
        "point": (H, H, 0),
        "range": (0, H, 0),
        "varying": (0, H, MU),
        "arbitrary_rate": (0, H, np.inf),
        "unbounded": (0, np.inf, MU),
    }[kind]
    functional = Functional(SYSTEM, Claim(longest, shortest, rate, decay, 1.0), criterion, UNITS)
    rng = np.random.default_rng(1)
    values = {}
    for name, variable in functional.build_inequalities().variables.items():
        root = rng.normal(size=(variable.size, variable.size)) * (name[0] != "S")
        values[name] = np.diag(np.diag(root) ** 2) if variable.is_diagonal else root @ root.T
    reference = ReferenceFunctional(kind, criterion, decay, values)
    fraction = reference.get_delay(0.0) / H
    delay_weights = [1 - fraction, fraction]
    rate_weights = [(1 - 0.37) / 2, (1 + 0.37) / 2]
    vertex_weights = {
        "point": [1],
        "varying": np.kron(delay_weights, rate_weights),
        "unbounded": rate_weights,
    }
    xi = solve_stacked_vector(functional, reference)
    bound = sum(
        weight
        * evaluate_quadratic(
            functional.bound_derivative(vertex).evaluate_matrix(values, len(xi))[0], xi
        )
        for weight, vertex in zip(
            vertex_weights.get(kind, delay_weights), functional.list_vertices(), strict=True
        )
    )
    derivative = (reference(1e-5) - reference(-1e-5)) / 2e-5
    return bound, derivative + 2 * decay * reference(0.0) + reference.compute_bessel_gap(), values


CRITERIA = [
    Criterion(0, False, False),
    Criterion(2, False, True),
    Criterion(2, True, False),
    Criterion(3, True, True),
]


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize("kind", ["point", "range", "varying", "arbitrary_rate", "unbounded"])
def test_vertex_interpolation_matches_numerical_derivative(kind, criterion):
    bound, expected, _ = compute_bound_and_derivative(kind, criterion, 0.0)
    assert bound == pytest.approx(expected, rel=1e-7, abs=1e-6)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_decay_terms_are_exact_at_fixed_delay_except_lure_integrals(criterion):
    bound, expected, values = compute_bound_and_derivative("point", criterion, 0.4)
    x, f, *_ = evaluate_trajectory(0.0)
    z = C @ x
    for name, u, integral in (
        ("f", f, np.log(np.cosh(z))),
        ("z-f", z - f, z**2 / 2 - np.log(np.cosh(z))),
    ):
        slack = u * z - u**2 / 2 - integral
        assert (slack >= 0).all()
        expected += 0.8 * np.diag(values[f"potential {name}"]) @ slack
    assert bound == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize("kind", ["range", "varying", "arbitrary_rate"])
@pytest.mark.parametrize("decay", [0.01, 0.4])
def test_decay_terms_bound_derivative_over_delay_range(kind, criterion, decay):
    bound, expected, _ = compute_bound_and_derivative(kind, criterion, decay)
    assert bound > expected


def test_slack_matrices_satisfy_reciprocal_convexity(make_system):
    certificate = stability.certify(
        make_system("linear_two"), 3.0, rate=0.5, order=1, functional="knots"
    )
    values = certificate.proofs[0].values
    first, second = (np.kron(np.diag([1, 3]), values[f"R0.{j} floor"]) for j in (0, 1))
    for a in np.linspace(0.01, 0.99, 50):
        gap = np.kron(np.diag([1 / a - 1, 0]), first) + np.kron(np.diag([0, a / (1 - a)]), second)
        gap -= (1 - a) * values["S0 early"] + a * values["S0 late"]
        assert np.linalg.eigvalsh(gap)[0] > 0


def test_expression_magnitude_tracks_cancellation():
    x = StackedVector().allocate_entries(1)
    difference = 1e8 * x - (1e8 - 1) * x
    assert (difference.matrix.item(), difference.magnitude.item()) == (1, 2e8 - 1)
