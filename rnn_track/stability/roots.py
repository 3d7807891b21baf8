"""Linear members of a class, and their characteristic roots under constant delays.

An activation with a constant slope belongs to the class. If such a member has a root in the right
half-plane, no certificate can exist. Finding no such root proves nothing.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rnn_track.stability.lmi import Array
from rnn_track.stability.system import DelayedTerm, System

MAX_COLLOCATION_ROWS = 1200  # of the matrix whose eigenvalues approximate the roots
PHASES_PER_HALF_TURN = 48  # of the longest delay


class PhaseSweep(NamedTuple):
    """Phases φ = ωh, and the sorted real parts of the eigenvalues of `evaluate_matrix(iφ)`."""

    phases: Array
    real_parts: Array


class AxisCrossing(NamedTuple):
    """A longest delay h at which iω is a characteristic root."""

    delay: float
    frequency: float


class LinearMember:
    """The member ẋ = A x + Σₖ Aₖ x(t − fractionₖ·h) of `system`.

    `box_coordinates` interpolates the slopes, and then the amplifications, between their bounds:
    0 is the lower bound and 1 the upper.
    """

    def __init__(self, system: System, box_coordinates: Array) -> None:
        self.system = system
        self.box_coordinates = box_coordinates
        m = system.neuron_count
        lower, upper = system.amplification_bounds
        self.slopes = system.low + box_coordinates[:m] * (system.high - system.low)
        self.amplification = lower
        if system.is_cohen_grossberg:
            self.amplification = lower + box_coordinates[m:] * (upper - lower)
        gain = self.slopes[:, None] * system.readout
        terms = [DelayedTerm(system.linear, system.weight), *system.delayed]
        matrices = np.array([term.linear + term.weight @ gain for term in terms])
        matrices = self.amplification[:, None] * matrices
        self.undelayed = matrices[0]
        self.delayed = matrices[1:]
        max_lag = system.max_lag or 1
        starts = [term.lag if term.start is None else term.start for term in system.delayed]
        self.start_fractions = np.array(starts) / max_lag
        self.end_fractions = np.array([term.lag for term in system.delayed]) / max_lag
        # A bound on the modulus of every unstable root, independent of the states' units.
        self.root_bound = float(np.abs(np.linalg.eigvals(np.abs(matrices).sum(0))).max()) or 1.0

    def evaluate_matrix(self, z: complex | np.ndarray) -> np.ndarray:
        """Return A + Σₖ Aₖ κₖ(z), where z = s·h and κₖ is the Laplace transform of kernel k."""
        z = np.asarray(z, dtype=complex)[..., None]
        half_widths = z * (self.end_fractions - self.start_fractions) / 2
        centres = z * (self.end_fractions + self.start_fractions) / 2
        kernels = np.exp(-centres) * np.sinc(1j * half_widths / np.pi)
        return self.undelayed + np.tensordot(kernels, self.delayed, axes=1)

    def refine_root(self, root: complex, delay: float) -> complex | None:
        """Solve s = the nearest eigenvalue of `evaluate_matrix(s·h)` by the secant method."""
        from scipy.optimize import root_scalar

        def compute_residual(s: complex) -> complex:
            differences = np.linalg.eigvals(self.evaluate_matrix(s * delay)) - s
            return differences[np.abs(differences).argmin()]

        if delay == 0 or compute_residual(root) == 0:
            return complex(root + compute_residual(root))
        scale = self.root_bound
        with np.errstate(all="ignore"):
            try:
                nearby = root + 1e-7 * (abs(root) + 1e-6 * scale)
                refined = root_scalar(
                    compute_residual, method="secant", x0=root, x1=nearby, xtol=1e-14 * scale
                ).root
                return complex(refined) if abs(compute_residual(refined)) < 1e-12 * scale else None
            except np.linalg.LinAlgError:  # the iteration diverged
                return None

    def find_rightmost_root(self, delay: float) -> complex | None:
        """Return the rightmost root that Chebyshev collocation finds and refinement confirms."""
        guesses = np.linalg.eigvals(self._discretize_generator(delay))
        guesses = guesses[guesses.imag >= 0]
        guesses = guesses[np.argsort(-guesses.real)][:4]
        roots = [root for guess in guesses if (root := self.refine_root(guess, delay)) is not None]
        return max(roots, key=lambda root: root.real, default=None)

    def _discretize_generator(self, delay: float) -> Array:
        """Return the infinitesimal generator, collocated at Chebyshev points of [−h, 0]."""
        size = len(self.undelayed)
        cheb = np.polynomial.chebyshev
        if delay == 0 or not len(self.delayed):
            return self.undelayed + self.delayed.sum(axis=0)
        degree = max(2, int(min(8 + self.root_bound * delay / 2, 60, MAX_COLLOCATION_ROWS / size)))
        points = np.cos(np.pi * np.arange(degree + 1) / degree)  # 1 is the present time
        basis = np.linalg.inv(cheb.chebvander(points, degree))
        generator = np.kron(2 / delay * cheb.chebval(points, cheb.chebder(basis)).T, np.eye(size))
        generator[:size] = np.kron(np.eye(1, degree + 1), self.undelayed)
        terms = zip(self.start_fractions, self.end_fractions, self.delayed, strict=True)
        for start, end, matrix in terms:
            row = cheb.chebval(1 - 2 * end, basis)
            if start < end:
                integral = cheb.chebint(basis, lbnd=1 - 2 * end)
                row = cheb.chebval(1 - 2 * start, integral) / (2 * (end - start))
            generator[:size] += np.kron(row, matrix)
        return generator

    @cached_property
    def phase_sweep(self) -> PhaseSweep:
        half_turns = 1 if self.is_periodic else min(math.ceil(4 / self.end_fractions.min()), 16)
        phases = np.linspace(0, half_turns * np.pi, half_turns * PHASES_PER_HALF_TURN + 1)
        eigenvalues = np.linalg.eigvals(self.evaluate_matrix(1j * phases))
        return PhaseSweep(phases, np.sort(eigenvalues.real))

    @property
    def is_periodic(self) -> bool:
        """Whether all terms have the same point delay, so that the sweep has the period 2π."""
        return bool((self.start_fractions == 1).all())

    def find_crossings(self, min_delay: float) -> list[AxisCrossing]:
        """Return crossings of the imaginary axis from `min_delay` on, in order of delay."""
        from scipy.optimize import brentq

        def compute_eigenvalue(phase: float, rank: int) -> complex:
            return np.sort_complex(np.linalg.eigvals(self.evaluate_matrix(1j * phase)))[rank]

        def compute_real_part(phase: float, rank: int) -> float:
            return compute_eigenvalue(phase, rank).real

        phases, real_parts = self.phase_sweep
        crossings = []
        for i, rank in np.argwhere((real_parts[:-1] > 0) != (real_parts[1:] > 0)).tolist():
            lower, upper = phases[i : i + 2]
            if compute_real_part(lower, rank) * compute_real_part(upper, rank) > 0:
                continue  # the real part is zero up to rounding
            phase = brentq(compute_real_part, lower, upper, args=(rank,), xtol=1e-13)
            omega = compute_eigenvalue(phase, rank).imag
            if omega < 0 and self.is_periodic:
                phase = 2 * np.pi - phase
                omega = -omega
            if omega > 1e-9 * self.root_bound:
                first_turn = max(0, math.ceil((min_delay * omega - phase) / (2 * np.pi)))
                for turn in range(first_turn, first_turn + 3) if self.is_periodic else [0]:
                    delay = (phase + 2 * np.pi * turn) / omega
                    crossings.append(AxisCrossing(float(delay), float(omega)))
        return sorted(crossing for crossing in crossings if crossing.delay >= min_delay)
