"""Initial nonlinear fits: existing fits extended by units or states that have no effect yet."""

import numpy as np

from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.perceptron import Perceptron, as_numpy
from rnn_track.sysid.records import Record
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.linear import fit_linear_models, get_feedthrough_mask, whiten_states
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.windows import FitWindow, extract_records


def initialize_from_linear_fit(
    fit: NetworkFit, units: int, readout_units: int, rng: np.random.Generator
) -> NetworkFit:
    """Add random hidden units with zero outgoing weights to a linear fit."""
    linear, initial_states = whiten_states(fit)
    network = StateSpaceNetwork(linear.shape._replace(units=units, readout_units=readout_units))
    shared_keys = ("dead_time", "rate", "field.linear", "readout.linear")
    network.load_state_dict({key: linear.state_dict()[key] for key in shared_keys}, strict=False)
    randomize_hidden_units(network.field, rng)
    randomize_hidden_units(network.readout, rng)
    free_mask = network.make_mask(1)
    masks = network.unflatten_weights(free_mask)
    linear_masks = linear.unflatten_weights(fit.free_mask)
    n = linear.shape.order
    for name in "dead_time", "field.linear", "readout.linear":
        masks[name][:] = linear_masks[name]
    masks["field.linear"][:, -1] = 1
    masks["readout.linear"][:, -1] = 1
    masks["readout.inner"][n:-1] = linear_masks["readout.linear"][0, n:-1, None]
    if fit.is_structured:  # keep the sparsity pattern of the process model
        masks["field.linear"][:, :n] = as_numpy(linear.field.linear)[:, :n] != 0
        masks["readout.linear"][:, :n] = as_numpy(linear.readout.linear)[:, :n] != 0
        masks["readout.inner"][: n // 2] = 0
    as_numpy(network.readout.inner)[:] *= masks["readout.inner"]
    # Most plants are nonlinear in few signals, so the inputs, the slowest state and the output
    # equation are each kept linear at random.
    if rng.random() < 0.5:
        masks["field.inner"][n:-1] = 0
    if n > 1 and rng.random() < 0.25:
        masks["field.inner"][np.argmin(as_numpy(linear.rate))] = 0
    if rng.random() < 0.3:
        masks["readout.inner"][:] = 0
        masks["readout.outer"][:] = 0
    as_numpy(network.field.inner)[:] *= masks["field.inner"]
    return NetworkFit(network, fit.windows, initial_states, free_mask)


def initialize_from_rectified_input(
    fit: NetworkFit, order: int | None, units: int, readout_units: int, rng: np.random.Generator
) -> list[NetworkFit]:
    """Return initial fits from a linear model of |u|, if that is better than the linear `fit`.

    A linear fit explains nothing of an even response, such as that of a heater to its voltage. Ramp
    units approximate the absolute value.
    """
    m = fit.network.shape.inputs
    p = fit.network.shape.outputs
    windows = [
        FitWindow(Record(np.abs(record.u), record.y), start, stop)
        for record, start, stop in fit.windows
    ]
    dead_time = None if fit.dead_time_mask.any() else as_numpy(fit.network.dead_time)
    orders = [order] if order else [p, 2 * p]
    linear_fits = fit_linear_models(windows, orders, dead_time, refine_step=False)
    best = min(linear_fits, key=lambda candidate: candidate.score)
    if not best.rmse < fit.rmse or units < m:
        return []
    n = best.network.shape.order
    fits = []
    for _ in range(3):
        base = initialize_from_linear_fit(best, units, readout_units, rng)
        field = base.network.field
        gains = as_numpy(field.linear)[:, n:-1] / 3  # |u| ≈ (ramp(3u) + 1) / 3
        as_numpy(field.inner)[:, :m] = 3 * np.eye(n + m + 1)[:, n:-1]
        as_numpy(field.ramp)[:m] = 1
        as_numpy(field.outer)[:, :m] = gains
        as_numpy(field.linear)[:, n:-1] = 0
        as_numpy(field.linear)[:, -1] += gains.sum(axis=1)
        base.network.unflatten_weights(base.free_mask)["field.inner"][n:] = 1
        fits.append(NetworkFit(base.network, fit.windows, base.initial_states, base.free_mask))
    return fits


def add_states(fit: NetworkFit, count: int, rng: np.random.Generator) -> NetworkFit:
    """Return a fit with `count` more states, which have almost no effect on the outputs yet.

    They filter the inputs or the other states at a random rate: one state as a first-order lag, or
    two as a resonance.
    """
    source = fit.network
    n = source.shape.order
    m = source.shape.inputs
    network = StateSpaceNetwork(source.shape._replace(order=n + count))
    new_states = slice(n, n + count)
    weights = network.get_weights()
    free_mask = network.make_mask(1)
    for vector, source_vector, fill in (
        (weights, source.get_weights(), 0),
        (free_mask, fit.free_mask, 1),
    ):
        for name, view in source.unflatten_weights(source_vector).items():
            if name.endswith(("linear", "inner")):
                view = np.insert(view, [n] * count, fill, axis=int(name.endswith("linear")))
            network.unflatten_weights(vector)[name][: len(view)] = view
    network.set_weights(weights)
    for layer, source_layer in (network.field, source.field), (network.readout, source.readout):
        as_numpy(layer.ramp)[:] = as_numpy(source_layer.ramp)
        as_numpy(layer.inner)[new_states] = 0.1 * rng.normal(size=(count, layer.units))
    time_scale = estimate_time_scale(extract_records(fit.windows))
    rate = np.exp(rng.uniform(np.log(0.5 / time_scale), np.log(min(30 / time_scale, 1.0))))
    as_numpy(network.rate)[:] = np.append(as_numpy(source.rate), [rate] * count)
    rows = as_numpy(network.field.linear)[new_states]
    rows[:, new_states] = -1 if count == 1 else np.array([[0, 1], [-1, -rng.uniform(0.2, 1)]])
    is_input_driven = m and rng.random() < 0.7
    drivers = n + count + np.arange(m) if is_input_driven else np.arange(n)
    rows[-1, drivers] = rng.normal(size=len(drivers))
    as_numpy(network.dead_time)[:] *= np.where(fit.dead_time_mask, rng.random(), 1)
    initial_states = np.pad(fit.initial_states, [(0, 0), (0, count)])
    x = NetworkFit(network, fit.windows, initial_states, free_mask).simulate_states()
    if 1e-6 < (std := x[:, new_states].std()) < np.inf:
        rows[-1, drivers] /= std
    return NetworkFit(network, fit.windows, initial_states, free_mask)


def add_hidden_units(fit: NetworkFit, count: int, rng: np.random.Generator) -> NetworkFit:
    """Return a fit with `count` more hidden units, whose outgoing weights are zero.

    Half of them are perturbed copies of the most salient units, since one nonlinearity often needs
    several units.
    """
    source = fit.network
    units = source.shape.units
    network = StateSpaceNetwork(source.shape._replace(units=units + count))
    randomize_hidden_units(network.field, rng)
    inner = as_numpy(source.field.inner)
    saliency = np.abs(as_numpy(source.field.outer)).sum(axis=0) * np.linalg.norm(inner[:-1], axis=0)
    salient_units = np.argsort(-saliency)[: max(units // 2, 1)]
    copy_count = count // 2
    copies = inner[:, np.resize(salient_units, copy_count)]
    copies[:-1] *= rng.uniform(0.7, 2, copy_count)
    copies[-1] += rng.normal(size=copy_count)
    as_numpy(network.field.inner)[:, units : units + copy_count] = copies
    for name, values in source.state_dict().items():
        network.state_dict()[name][..., : values.shape[-1]] = values
    free_mask = network.make_mask(1)
    for name, view in source.unflatten_weights(fit.free_mask).items():
        network.unflatten_weights(free_mask)[name][..., : view.shape[-1]] = view
    return NetworkFit(network, fit.windows, fit.initial_states, free_mask)


def remove_sparsity_constraints(fit: NetworkFit) -> NetworkFit:
    """Return a fit with all weights free, except fixed dead times and delayed feedthrough."""
    free_mask = np.ones_like(fit.free_mask)
    masks = fit.network.unflatten_weights(free_mask)
    n = fit.network.shape.order
    masks["dead_time"][:] = fit.dead_time_mask
    masks["readout.linear"][:, n:-1] = get_feedthrough_mask(fit)
    masks["readout.inner"][n:-1] = get_feedthrough_mask(fit)[:, None]
    free_mask = np.maximum(free_mask, fit.free_mask)
    return NetworkFit(fit.network, fit.windows, fit.initial_states, free_mask)


def randomize_hidden_units(layer: Perceptron, rng: np.random.Generator) -> None:
    """Draw the inner weights and unit types. Half of the units read one signal, like friction."""
    inner = as_numpy(layer.inner)
    signal_count = inner.shape[0] - 1
    units = layer.units
    inner[:] = rng.normal(size=inner.shape) / np.sqrt(signal_count)
    for unit, signal in enumerate(np.resize(rng.permutation(signal_count), units // 2)):
        inner[:-1, unit] = 1.5 * (np.arange(signal_count) == signal)
    inner[-1] = 0.7 * rng.normal(size=units)
    as_numpy(layer.ramp)[:] = rng.random(units) < rng.choice([0.5, 1.0])
