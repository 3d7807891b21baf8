"""The delay margin of a linear loop, from the gain crossovers of its characteristic loci."""

from typing import NamedTuple

import numpy as np

from rnn_track.analysis.linearization import LinearizedPlant, LinearizedTracker

FREQUENCY_GRID = np.geomspace(1e-5, 4, 36)  # relative to the fastest closed-loop pole
REFINEMENT_COUNT = 3
# Slower growth, relative to the crossover frequency, is weight drift or a passing local effect.
MIN_RELATIVE_GROWTH_RATE = 0.02


class LinearLoop(NamedTuple):
    """A plant and a tracker at several operating points, and the hardware between them.

    `time_constants` are those of the first-order lags in the loop. `dt` is 0 in continuous time.
    """

    plant: LinearizedPlant
    tracker: LinearizedTracker
    time_constants: tuple[float, ...]
    dt: float


def compute_frozen_margins(loop: LinearLoop) -> np.ndarray:
    """Return the smallest latency that puts a pole on the imaginary axis, at each point.

    With λ an eigenvalue of the loop transfer matrix L(jω), that is the minimum of
    (arg λ + π)/ω over the crossovers |λ| = 1, less dt/2 for the zero-order hold.

    Returns:
        Shape (points,): 0 if the loop is unstable without latency, and inf with no crossover.
    """
    poles = np.linalg.eigvals(_build_closed_loop_matrix(loop))
    point_count = len(poles)
    frequencies = np.abs(poles).max(1, keepdims=True).clip(min=1e-9) * FREQUENCY_GRID
    if loop.dt:
        frequencies = frequencies.clip(max=np.pi / loop.dt)
    grid_points = np.arange(point_count).repeat(len(FREQUENCY_GRID))
    loci = _compute_characteristic_loci(loop, grid_points, frequencies.ravel())
    gains = _compute_log_gain(loci).reshape(*frequencies.shape, -1)
    points, intervals, branches = np.nonzero(np.diff(gains > 0, axis=1))

    # Regula falsi on log |λ| against log ω, for all crossovers at once.
    bounds = np.log([frequencies[points, intervals + side] for side in (0, 1)])
    values = np.array([gains[points, intervals + side, branches] for side in (0, 1)])
    indices = np.arange(len(points))
    for _ in range(REFINEMENT_COUNT):
        estimate = (bounds[0] * values[1] - bounds[1] * values[0]) / (values[1] - values[0])
        crossovers = np.exp(estimate)
        eigenvalues = _compute_characteristic_loci(loop, points, crossovers)[indices, branches]
        gain = _compute_log_gain(eigenvalues)
        side = ((gain > 0) == (values[1] > 0)).astype(int)
        bounds[side, indices] = estimate
        values[side, indices] = gain

    margins = np.full(point_count, np.inf)
    np.minimum.at(margins, points, np.angle(-eigenvalues) % (2 * np.pi) / crossovers)
    bandwidths = np.zeros(point_count)
    np.maximum.at(bandwidths, points, crossovers)
    is_unstable = poles.real.max(1) > MIN_RELATIVE_GROWTH_RATE * bandwidths + 1e-6
    return np.where(is_unstable, 0.0, (margins - loop.dt / 2).clip(min=0))


def _compute_log_gain(eigenvalues: np.ndarray) -> np.ndarray:
    return np.log(np.abs(eigenvalues) + 1e-30)


def _compute_characteristic_loci(
    loop: LinearLoop, points: np.ndarray, frequencies: np.ndarray
) -> np.ndarray:
    """Return the eigenvalues of L(jω) at the plant's input, by magnitude: (points, inputs)."""
    plant = loop.plant
    tracker = loop.tracker
    s = 1j * frequencies[:, None, None]

    def sum_delayed_terms(matrices: np.ndarray, delays: np.ndarray) -> np.ndarray:
        # Separate statements, because mypy takes a minute to resolve the nested overloads.
        exponents: np.ndarray = -s[:, None] * delays[:, None, None]
        delay_factors = np.exp(exponents)
        return (matrices[points] * delay_factors).sum(1)

    characteristic = s * np.eye(plant.b.shape[1]) - sum_delayed_terms(plant.a, plant.delays)
    response = np.linalg.solve(characteristic, plant.b[points])
    # A sampled tracker updates its state before it computes u, as backward Euler does.
    operator = -np.expm1(-s * loop.dt) / loop.dt if loop.dt else s
    characteristic = operator * np.eye(tracker.a.shape[1]) - tracker.a[points]
    states = np.linalg.solve(characteristic, tracker.b[points] @ response)
    transfer = -(
        tracker.c[points] @ states + sum_delayed_terms(tracker.d, tracker.delays) @ response
    )
    for time_constant in loop.time_constants:
        transfer = transfer / (1 + time_constant * s)
    eigenvalues = np.linalg.eigvals(transfer)
    return np.take_along_axis(eigenvalues, np.abs(eigenvalues).argsort(1), 1)


def _build_closed_loop_matrix(loop: LinearLoop) -> np.ndarray:
    """Return the state matrix without latency. Short state delays become 0; others are dropped."""
    plant = loop.plant
    tracker = loop.tracker
    undelayed = plant.a[:, 0] + plant.b @ tracker.d[:, 0]
    spectral_radius = np.abs(np.linalg.eigvals(undelayed)).max()
    a = plant.a[:, plant.delays * spectral_radius < 1].sum(1)
    d = tracker.d[:, tracker.delays * spectral_radius < 1].sum(1)
    point_count, state_size, input_size = plant.b.shape
    order = state_size + tracker.a.shape[1]
    size = order + input_size * len(loop.time_constants)
    matrix = np.zeros((point_count, size, size))
    matrix[:, :state_size, :state_size] = a
    matrix[:, state_size:order, :order] = np.concatenate([tracker.b, tracker.a], 2)
    signal = np.zeros((point_count, input_size, size))  # the input, as a function of the state
    signal[..., :order] = np.concatenate([d, tracker.c], 2)
    for index, time_constant in enumerate(loop.time_constants):
        start = order + index * input_size
        output = np.eye(input_size, size, start)
        matrix[:, start : start + input_size] = (signal - output) / time_constant
        signal = np.broadcast_to(output, signal.shape)
    matrix[:, :state_size] += plant.b @ signal
    return matrix
