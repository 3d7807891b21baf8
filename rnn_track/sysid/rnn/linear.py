"""Linear state-space models with dead time, which also initialise every recurrent fit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnn_track.sysid.correlation import estimate_dead_times, estimate_time_scale
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.preprocessing import delay_columns, interpolate_missing
from rnn_track.sysid.records import Record
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.network import NetworkShape, StateSpaceNetwork
from rnn_track.sysid.rnn.process_models import fit_channel_lags, fit_coupled_lags
from rnn_track.sysid.rnn.windows import FitWindow, extract_records, split_rows_by_window
from rnn_track.typing import Array

MAX_POLE_PER_STEP = 1.3  # the magnitude up to which RK4 is accurate to a few percent


class _FreeDynamics(NamedTuple):
    """A and C of the unforced system ẋ = A x, y = C x."""

    state_matrix: Array
    output_matrix: Array


def fit_linear_models(
    windows: list[FitWindow],
    orders: list[int],
    dead_time: Array | None,
    substeps: int = 1,
    refine_step: bool = True,
) -> list[NetworkFit]:
    """Fit a linear model of each order, until two further orders bring no improvement.

    Args:
        windows: The data, in scaled signals.
        orders: The orders to try, ascending.
        dead_time: The fixed dead times in samples, shape (m,), or None to fit them.
        substeps: The number of Runge–Kutta steps per sample.
        refine_step: Whether to try more `substeps` if the selected model has fast poles.

    Returns:
        The fits, including those of the structured process models, simplest first.
    """
    records = extract_records(windows)
    m = records[0].u.shape[1]
    p = records[0].y.shape[1]
    learn_dead_time = dead_time is None
    initial_guesses = (
        estimate_dead_times(records) or [np.zeros(m)] if dead_time is None else [dead_time]
    )
    fits: list[NetworkFit] = []
    for order in orders:
        shape = NetworkShape(order, m, p, substeps=substeps)
        candidates = [
            _make_initial_fit(shape, initial_guess, windows, not fits)
            for initial_guess in initial_guesses
        ]
        if fits and fits[-1].network.shape.order == order - 1:
            candidates += _generate_higher_order_fits(fits[-1], shape)
        candidates = [
            _unfreeze_weights(fit, learn_dead_time).optimize_weights(8, 1e-3) for fit in candidates
        ]
        best = min(candidates, key=lambda fit: fit.rmse * (1.3 if fit.has_undamped_mode else 1))
        best = _unfreeze_weights(best, learn_dead_time).optimize_weights(40)
        fits.append(
            _add_feedthrough_if_significant(best, initial_guesses[0], learn_dead_time)
            if m
            else best
        )
        if len(fits) - fits.index(select_simplest_fit(fits)) > 2 and order >= 2 * p + 1:
            break
    # With one input, the coupled model includes the other.
    process_models = [(fit_coupled_lags, 2 * p), (fit_channel_lags, 2 * p * m)][: min(m, 2)]
    for fit_process_model, order in process_models:
        if order in orders or (len(orders) > 2 and order <= 8):  # unless another order is imposed
            shape = NetworkShape(order, m, p, substeps=substeps)
            candidates = [
                fit_process_model(shape, initial_guess, windows, learn_dead_time)
                for initial_guess in initial_guesses
            ]
            index = sum(fit.network.shape.order == 1 for fit in fits) if p == 1 else 0
            fits.insert(index, min(candidates, key=lambda fit: fit.score if m > 1 else fit.rmse))
    best = select_simplest_fit(fits)
    if (
        refine_step
        and substeps < 4
        and np.abs(best.network.compute_poles()).max() > MAX_POLE_PER_STEP * substeps
    ):
        lower_orders = [order for order in orders if order <= best.network.shape.order]
        refined_fits = fit_linear_models(windows, lower_orders, dead_time, 2 * substeps)
        if _is_better_or_simpler_fit(select_simplest_fit(refined_fits), best):
            return refined_fits
    return fits


def select_simplest_fit(fits: list[NetworkFit]) -> NetworkFit:
    """Return the first fit whose cross-validation is not significantly worse than the best."""
    best_score = min(fits, key=lambda fit: fit.score).cross_validation_score
    return next(
        fit for fit in fits if not best_score.is_significantly_better(fit.cross_validation_score)
    )


def get_feedthrough_mask(fit: NetworkFit) -> np.ndarray:
    """Return which inputs may have direct feedthrough, shape (m,).

    After a dead time, feedthrough would only imitate a dead time that is one sample shorter.
    """
    return as_numpy(fit.network.dead_time) < 1


def whiten_states(fit: NetworkFit) -> tuple[StateSpaceNetwork, Array]:
    """Return an equivalent linear network and its initial states, in whitened coordinates.

    The new states are uncorrelated, have unit variance, and are ordered from slow to fast. Those of
    a structured fit have a physical meaning, and are only centred and scaled.
    """
    x = fit.simulate_states()
    network = fit.network.copy()
    n = network.shape.order
    if not np.isfinite(x).all():
        return network, fit.initial_states
    mean = x.mean(axis=0)
    std = x.std(axis=0) + 1e-9
    segments = split_rows_by_window(x, fit.windows)
    # x = mean + basis @ new state
    if fit.is_structured:
        basis = np.diag(std)
        increments = np.concatenate([np.diff(segment / std, axis=0) for segment in segments])
        squared_rates = increments.var(axis=0)
    else:
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov((x / std).T)))
        basis = std[:, None] * axes * np.sqrt(variances.clip(1e-6))
        increments = np.concatenate([np.diff(segment, axis=0) for segment in segments])
        velocity = np.linalg.solve(basis, increments.T)
        squared_rates, rotation = np.linalg.eigh(velocity @ velocity.T / velocity.shape[1])
        basis = basis @ rotation
    field = as_numpy(network.field.linear)
    readout = as_numpy(network.readout.linear)
    rate = as_numpy(network.rate)
    field *= rate[:, None]
    for matrix in field, readout:
        matrix[:, -1] += matrix[:, :n] @ mean
        matrix[:, :n] = matrix[:, :n] @ basis
    rate[:] = np.sqrt(squared_rates.clip(1 / len(x) ** 2))
    field[:] = np.linalg.solve(basis, field) / rate[:, None]
    return network, np.linalg.solve(basis, (fit.initial_states - mean).T).T


def _is_better_or_simpler_fit(fit: NetworkFit, other: NetworkFit) -> bool:
    """Return whether `fit` is significantly better, or of lower order and not much worse."""
    if fit.cross_validation_score.is_significantly_better(other.cross_validation_score):
        return True
    is_simpler = fit.network.shape.order < other.network.shape.order
    return is_simpler and not other.cross_validation_score.is_significantly_better(
        fit.cross_validation_score
    )


def _make_initial_fit(
    shape: NetworkShape, dead_time: Array, windows: list[FitWindow], include_lags: bool
) -> NetworkFit:
    """Return the best of the subspace estimates at several strides and, optionally, of lags."""
    records = extract_records(windows)
    time_scale = estimate_time_scale(records)
    strides = sorted({1, max(time_scale // 8, 1), max(time_scale // 24, 1)})
    estimates = [_estimate_subspace_model(records, shape, dead_time, stride) for stride in strides]
    candidates = [dynamics for dynamics in estimates if dynamics is not None]
    if include_lags or not candidates:
        candidates.append(_make_parallel_lags(shape, records))
    fits = [_fit_input_gains(shape, dynamics, dead_time, windows) for dynamics in candidates]
    return min(fits, key=lambda fit: fit.rmse)


def _add_feedthrough_if_significant(
    fit: NetworkFit, min_dead_time: Array, learn_dead_time: bool
) -> NetworkFit:
    """Return a fit with D ≠ 0 if that is significantly better, or else `fit`."""
    shape = fit.network.shape
    candidates = [fit] if get_feedthrough_mask(fit).any() else []
    if not min_dead_time.any():
        dynamics = _make_parallel_lags(shape, extract_records(fit.windows))
        candidates.append(
            _fit_input_gains(shape, dynamics, min_dead_time, fit.windows, feedthrough=True)
        )
    if not candidates:
        return fit
    best = min(candidates, key=lambda candidate: candidate.rmse)
    best = _unfreeze_weights(best, learn_dead_time, feedthrough=True).optimize_weights(15)
    return (
        best
        if best.cross_validation_score.is_significantly_better(fit.cross_validation_score)
        else fit
    )


def _unfreeze_weights(
    fit: NetworkFit, learn_dead_time: bool, feedthrough: bool = False
) -> NetworkFit:
    """Return a fit in whitened states in which A, B, C and the offsets are all free."""
    network, initial_states = whiten_states(fit)
    free_mask = network.make_mask(1)
    views = network.unflatten_weights(free_mask)
    views["dead_time"][:] = learn_dead_time
    views["readout.linear"][:, network.shape.order : -1] = feedthrough * get_feedthrough_mask(fit)
    return NetworkFit(network, fit.windows, initial_states, free_mask)


def _fit_input_gains(
    shape: NetworkShape,
    dynamics: _FreeDynamics,
    dead_time: Array,
    windows: list[FitWindow],
    feedthrough: bool = False,
) -> NetworkFit:
    """Given A and C, fit the input gains, offsets and initial states, which enter linearly."""
    network = StateSpaceNetwork(shape)
    n = shape.order
    as_numpy(network.field.linear)[:, :n] = dynamics.state_matrix
    as_numpy(network.readout.linear)[:, :n] = dynamics.output_matrix
    as_numpy(network.dead_time)[:] = dead_time
    free_mask = network.make_mask()
    views = network.unflatten_weights(free_mask)
    views["field.linear"][:, n:-1] = 1
    views["readout.linear"][:, n:-1] = feedthrough
    views["readout.linear"][:, -1] = 1
    fit = NetworkFit(network, windows, np.zeros((len(windows), n)), free_mask)
    fit.optimizer.damping = 1e-10
    return fit.optimize_weights(1)


def _make_parallel_lags(shape: NetworkShape, records: list[Record]) -> _FreeDynamics:
    """Return first-order lags in parallel, with time constants near the outputs' time scale."""
    n = shape.order
    rates = np.minimum(np.geomspace(1, 4, n) / estimate_time_scale(records), np.linspace(0.8, 1, n))
    output_matrix = np.cos(np.outer(np.arange(shape.outputs), np.arange(n) + 0.5))
    return _FreeDynamics(np.diag(-rates), output_matrix)


def _generate_higher_order_fits(fit: NetworkFit, shape: NetworkShape) -> Iterator[NetworkFit]:
    """Yield `fit` with one more lag: a slow one, and a fast one that replaces some dead time."""
    network = fit.network
    n = network.shape.order
    pole_magnitudes = np.abs(network.compute_poles())
    fast_rate = min(3 * pole_magnitudes.max(), shape.substeps)
    slow_rate = max(pole_magnitudes.min() / 5, 1 / len(fit.target))
    new_column = (-1.0) ** np.arange(shape.outputs)
    output_matrix = np.column_stack([as_numpy(network.readout.linear)[:, :n], new_column])
    for rate, replaced_delay in (slow_rate, 0), (fast_rate, 1 / fast_rate):
        state_matrix = np.diag(np.full(n + 1, -rate))
        state_matrix[:n, :n] = network.state_matrix
        dead_time = (as_numpy(network.dead_time) - replaced_delay * fit.dead_time_mask).clip(0)
        dynamics = _FreeDynamics(state_matrix, output_matrix)
        yield _fit_input_gains(shape, dynamics, dead_time, fit.windows)


def _estimate_subspace_model(
    records: list[Record], shape: NetworkShape, dead_time: Array, stride: int
) -> _FreeDynamics | None:
    """Return A and C by MOESP on every `stride`-th sample, or None if there are too few."""
    from scipy.linalg import cdf2rdf
    from scipy.ndimage import uniform_filter1d

    m = shape.inputs
    p = shape.outputs
    horizon = max(2 * shape.order // p + 2, min(12, max(map(len, records)) // (8 * stride)))
    span = (2 * horizon - 1) * stride + 1
    hankel_blocks = []
    for record in records:
        if len(record) > span:
            signals = np.hstack([delay_columns(record.u, dead_time), interpolate_missing(record.y)])
            signals = uniform_filter1d(signals, stride, axis=0)
            view = np.lib.stride_tricks.sliding_window_view(signals, span, axis=0)
            hankel_blocks.append(view[..., ::stride].transpose(0, 2, 1))
    row_count = sum(map(len, hankel_blocks))
    if row_count < 2 * horizon * (m + p):
        return None
    past, future = np.split(np.concatenate(hankel_blocks), 2, axis=1)
    blocks = np.ones(row_count), future[..., :m], past, future[..., m:]
    data = np.hstack([block.reshape(row_count, -1) for block in blocks])
    cholesky = np.linalg.cholesky(data.T @ data + 1e-9 * row_count * np.eye(data.shape[1]))
    # The part of the future outputs that the past explains, beyond the future inputs.
    projection = cholesky[-horizon * p :, 1 + horizon * m : -horizon * p]
    observability = np.linalg.svd(projection)[0][:, : shape.order]
    transition = np.linalg.lstsq(observability[:-p], observability[p:])[0]
    roots, eigenvectors = np.linalg.eig(transition)
    poles = (np.log(np.abs(roots) + 1e-9) + 1j * np.angle(roots) * (roots.imag != 0)) / stride
    # Reflect unstable poles, and limit fast ones to the stability region of RK4.
    poles = -np.abs(poles.real) - 1e-9 + 1j * poles.imag
    poles /= (1 + (np.abs(poles) / (2.2 * shape.substeps)) ** 4) ** 0.25
    state_matrix, eigenvectors = cdf2rdf(poles, eigenvectors)
    return _FreeDynamics(state_matrix, observability[:p] @ eigenvectors)
