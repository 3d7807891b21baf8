"""Structured linear models made of two first-order lags in series.

They describe most thermal and flow processes. A few input steps determine their few weights, though
not those of an unstructured model of the same order. The inputs drive the first half of the states,
each of which drives one state of the second half.
"""

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.network import NetworkShape, StateSpaceNetwork
from rnn_track.sysid.rnn.windows import FitWindow, extract_records
from rnn_track.typing import Array


def fit_coupled_lags(
    shape: NetworkShape, dead_time: Array, windows: list[FitWindow], learn_dead_time: bool
) -> NetworkFit:
    """Fit two lags for each output. The first lags take every input and are coupled."""
    network = _make_series_lags(shape, dead_time, windows)
    p = shape.outputs
    gain_mask = network.make_mask()
    network.unflatten_weights(gain_mask)["field.linear"][:p, 2 * p :] = 1
    coupling_mask = network.make_mask()
    network.unflatten_weights(coupling_mask)["field.linear"][:p, :p] = 1
    free_mask = gain_mask + coupling_mask
    network.unflatten_weights(free_mask)["field.linear"][p:, p : 2 * p] = np.eye(p)
    network.unflatten_weights(free_mask)["dead_time"][:] = learn_dead_time
    fit = NetworkFit(network, windows, np.zeros((len(windows), 2 * p)), gain_mask).optimize_weights(
        3
    )
    fit = NetworkFit(fit.network, windows, fit.initial_states, free_mask, is_structured=True)
    return fit.add_weight_prior(network.get_weights(), coupling_mask, 4.0).optimize_weights(60)


def fit_channel_lags(
    shape: NetworkShape, dead_time: Array, windows: list[FitWindow], learn_dead_time: bool
) -> NetworkFit:
    """Fit two uncoupled lags for each pair of an input and an output."""
    network = _make_series_lags(shape, dead_time, windows)
    n = shape.order
    gain_mask = network.make_mask()
    gain_views = network.unflatten_weights(gain_mask)
    gain_views["field.linear"][: n // 2, n:-1] = np.tile(np.eye(shape.inputs), (shape.outputs, 1))
    gain_views["readout.linear"][:, -1] = 1
    pole_mask = network.make_mask()
    network.unflatten_weights(pole_mask)["field.linear"][:, :n] = np.eye(n)
    free_mask = gain_mask + pole_mask
    network.unflatten_weights(free_mask)["dead_time"][:] = learn_dead_time
    # The initial states of the channels to one output are not separately identifiable.
    fit = NetworkFit(network, windows, np.zeros((len(windows), n)), gain_mask)
    fit.add_state_prior(0.3).optimize_weights(3)
    fit = NetworkFit(fit.network, windows, fit.initial_states, free_mask, is_structured=True)
    fit.add_state_prior(0.3).add_weight_prior(network.get_weights(), pole_mask, 10.0)
    return fit.optimize_weights(60)


def _make_series_lags(
    shape: NetworkShape, dead_time: Array, windows: list[FitWindow]
) -> StateSpaceNetwork:
    """Return a network of lag pairs around the outputs' time scale, with zero input gains."""
    network = StateSpaceNetwork(shape)
    half = shape.order // 2
    eye = np.eye(half)
    time_scale = estimate_time_scale(extract_records(windows))
    rates = np.minimum([0.7 / time_scale, 3 / time_scale], 0.8)
    as_numpy(network.rate)[:] = np.repeat(rates, half)
    as_numpy(network.field.linear)[:, : 2 * half] = np.block([[-eye, 0 * eye], [eye, -eye]])
    summation = np.repeat(np.eye(shape.outputs), half // shape.outputs, axis=1)
    as_numpy(network.readout.linear)[:, half : 2 * half] = summation
    as_numpy(network.dead_time)[:] = dead_time
    return network
