"""The M-matrix test, which bounds each |xᵢ| by a linear system with no negative couplings.

It holds for delays of any length and any rate, and costs one linear solve.
"""

import math

import numpy as np

from rnn_track.stability.lmi import EPSILON, Array
from rnn_track.stability.system import Claim, System


def _build_comparison_matrix(system: System, claim: Claim) -> tuple[Array, Array]:
    """Return M, with D⁺|x| ≤ d ⊙ M|x| for |x| ∝ exp(−decay·t), and its magnitude for rounding."""
    min_amplification, max_amplification = system.amplification_bounds
    centre = (system.high + system.low)[:, None] / 2 * system.readout
    radius = (system.high - system.low)[:, None] / 2 * np.abs(system.readout)
    nominal = system.linear + system.weight @ centre
    diagonal = np.diag(nominal)
    matrix = np.abs(nominal) + np.abs(system.weight) @ radius
    matrix += np.diag(diagonal - np.abs(diagonal) + claim.decay / min_amplification)
    for term in system.delayed:
        delay = claim.longest * term.lag / system.max_lag
        bound = np.abs(term.linear + term.weight @ centre) + np.abs(term.weight) @ radius
        matrix += bound * (math.exp(min(claim.decay * delay, 700)) if claim.decay else 1.0)
    magnitude = np.abs(matrix) + 2 * system.compute_coupling_bounds() / max_amplification[:, None]
    return matrix, magnitude


def solve_m_matrix_weights(system: System, claim: Claim) -> Array:
    """Return p with Mp = −1, which is positive if and only if −M is a nonsingular M-matrix."""
    matrix, _ = _build_comparison_matrix(system, claim)
    try:
        return np.linalg.solve(matrix, -np.ones(system.size))
    except np.linalg.LinAlgError:
        return np.zeros(system.size)


def compute_m_matrix_margin(system: System, claim: Claim, p: Array) -> float:
    """Return a number that is positive only if p > 0 and Mp < 0 in exact arithmetic."""
    exponent = claim.decay * claim.longest if claim.decay else 0.0
    if claim.gain is not None or exponent > 50 or p.shape != (system.size,) or not (p > 0).all():
        return -math.inf
    matrix, magnitude = _build_comparison_matrix(system, claim)
    depth = system.size + system.neuron_count + len(system.delayed) + 500
    scale = magnitude @ p
    if not (np.isfinite(scale) & (scale > 1e-200)).all():
        return -math.inf
    return float((-(matrix @ p) / scale).min() - depth * EPSILON * math.exp(exponent))
