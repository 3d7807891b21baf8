"""NARX baselines, which map past inputs and outputs to the next output by a perceptron or RBFs."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import DivergenceError, InputError
from rnn_track.solve import Solver
from rnn_track.sysid.checks import check_fit_arguments
from rnn_track.sysid.correlation import estimate_dead_times
from rnn_track.sysid.least_squares import compute_rms
from rnn_track.sysid.model import MODEL_CLASSES, Model
from rnn_track.sysid.perceptron import Perceptron, as_numpy, concat_with_bias
from rnn_track.sysid.preprocessing import delay_columns, interpolate_missing, mask_spikes
from rnn_track.sysid.records import Log, Record
from rnn_track.sysid.rnn.simulation import round_up_capacity
from rnn_track.sysid.validation import FreeRun, predict
from rnn_track.typing import Array
from rnn_track.validation import check_integer

MAX_REGRESSION_ROWS = 10_000  # taken at a uniform stride from the whole log


class AutoregressiveModel(Model):
    """y[k] = y[k−1] + F(y[k−1], …, y[k−lags], u[k−1−d], …, u[k−lags−d]).

    Args:
        dt: The sample time.
        inputs: The names of the m inputs.
        outputs: The names of the p outputs.
        lags: The regressor order.
        units: The number of hidden units of F.

    Attributes:
        delay: The dead time d in samples, shape (m,).
    """

    delay: Tensor

    def __init__(self, dt: float, inputs: list[str], outputs: list[str], lags: int, units: int):
        super().__init__(dt, inputs, outputs, lags=lags, units=units)
        self.lags = lags
        self.regressor_count = lags * (len(inputs) + len(outputs))
        self.register_buffer("delay", torch.zeros(len(inputs), dtype=torch.float64))

    def predict_increment(self, regressors: Tensor) -> Tensor:
        """Return F, shape (..., p), for `regressors` of shape (..., regressor_count)."""
        raise NotImplementedError

    def fit_regularization_path(
        self, regressors: Array, increments: Array, rng: np.random.Generator
    ) -> Iterator[None]:
        """Fit F under decreasing regularisation, and yield after each fit."""
        raise NotImplementedError

    @property
    def dead_time(self) -> Array:
        return self.dt * as_numpy(self.delay)

    @property
    def memory(self) -> int:
        return int(as_numpy(self.delay).max(initial=0))

    def build_input_regressors(self, u: Array) -> Array:
        """Return the rows (u[k−1−d], …, u[k−lags−d]), shape (samples, lags · m)."""
        delay = as_numpy(self.delay)
        return np.hstack([delay_columns(u, delay + lag + 1) for lag in range(self.lags)])

    def build_training_set(self, records: list[Record]) -> tuple[Array, Array]:
        """Return the regressors and the increments y[k] − y[k−1] of the rows without NaN."""
        tables = []
        stride = sum(map(len, records)) // MAX_REGRESSION_ROWS + 1
        for record in records:
            start = min(self.lags + self.memory, max(len(record) // 2, self.lags))
            rows = np.arange(start, len(record), stride)
            past_outputs = [record.y[rows - lag - 1] for lag in range(self.lags)]
            past_inputs = self.build_input_regressors(record.u)[rows]
            tables.append(np.hstack([*past_outputs, past_inputs, record.y[rows] - past_outputs[0]]))
        table = np.concatenate(tables)
        table = table[~np.isnan(table).any(axis=1)]
        return table[:, : self.regressor_count], table[:, self.regressor_count :]

    def free_run(self, u: Array, y_start: Array) -> Array:
        warmup = len(y_start)
        if warmup == len(u):
            return y_start
        past_outputs = interpolate_missing(y_start)[(warmup - 1 - np.arange(self.lags)).clip(0)]
        simulator = _get_simulator(
            self.kind,
            len(self.inputs),
            len(self.outputs),
            self.lags,
            self.settings["units"],
            round_up_capacity(len(u)),
            threading.get_ident(),
        )
        y = simulator.simulate(self, past_outputs, self.build_input_regressors(u)[warmup:])
        padding = np.full((len(u) - warmup - len(y), y_start.shape[1]), np.nan)
        return np.concatenate([y_start, y, padding])


class _RecursionSimulator(nn.Module):
    """The recursion of a model, compiled as a vector field for Euler steps of length 1.

    The state is the last `lags` outputs, newest first.
    """

    inputs: Tensor

    def __init__(self, model: AutoregressiveModel, capacity: int):
        super().__init__()
        self.model = model
        lags = model.lags
        self.register_buffer("inputs", torch.zeros(capacity, lags * len(model.inputs)).double())
        solver = Solver(self, method="euler", step_size=1.0, observe=lambda t, x, past: x[0])
        initial_state = torch.zeros(lags, len(model.outputs)).double()
        self.integration = solver.start(initial_state, 0, capacity - 1)

    def forward(self, t: Tensor, x: Tensor, past: Any) -> Tensor:
        regressors = x.flatten()
        if self.model.inputs:
            regressors = torch.cat([regressors, self.inputs[(t + 0.5).floor().long()]])
        increment = self.model.predict_increment(regressors)[None]
        return torch.cat([increment, x[:-1] - x[1:]]) if len(x) > 1 else increment

    def simulate(self, model: AutoregressiveModel, past_outputs: Array, inputs: Array) -> Array:
        """Return one output for each row of `inputs`, or fewer if the simulation diverges."""
        self.model.load_state_dict(model.state_dict())
        self.inputs.numpy()[: len(inputs)] = inputs
        self.integration.restart(torch.from_numpy(past_outputs))
        try:
            y: Any = self.integration.advance(torch.arange(len(inputs) + 1).double())
        except DivergenceError as error:
            y = error.partial
        return y[1:].numpy()


@lru_cache(maxsize=16)
def _get_simulator(
    kind: str,
    input_count: int,
    output_count: int,
    lags: int,
    units: int,
    capacity: int,
    thread_id: int,
) -> _RecursionSimulator:
    """Return a cached simulator. It is mutable, so `thread_id` is part of the cache key."""
    model: Any = MODEL_CLASSES[kind](
        1.0, ["u"] * input_count, ["y"] * output_count, lags=lags, units=units
    )
    return _RecursionSimulator(model.requires_grad_(False), capacity)


class NarxModel(AutoregressiveModel):
    """F is a perceptron with one hidden layer of tanh units and a linear bypass."""

    kind = "narx"

    def __init__(self, dt: float, inputs: list[str], outputs: list[str], lags: int, units: int):
        super().__init__(dt, inputs, outputs, lags, units)
        self.layer = Perceptron(self.regressor_count + 1, len(outputs), units)

    def predict_increment(self, regressors: Tensor) -> Tensor:
        return self.layer(concat_with_bias(regressors))

    def fit_regularization_path(
        self, regressors: Array, increments: Array, rng: np.random.Generator
    ) -> Iterator[None]:
        layer = self.layer
        z = concat_with_bias(torch.from_numpy(regressors))
        as_numpy(layer.linear)[:] = np.linalg.lstsq(z.numpy(), increments, rcond=1e-3)[0].T
        inner = rng.normal(size=layer.inner.shape) / np.sqrt(self.regressor_count)
        as_numpy(layer.inner)[:] = inner
        variance = compute_rms(layer(z).numpy() - increments) ** 2
        for decay in (30, 3, 0.3, 0.03):
            layer.fit_weights(z, increments, 0.1 * decay * variance, decay * variance, 25)
            yield


class RbfModel(AutoregressiveModel):
    """F(z) = W (exp(−|z − cᵢ|² / 2s²), z, 1), with the centres cᵢ from k-means."""

    kind = "rbf"

    def __init__(self, dt: float, inputs: list[str], outputs: list[str], lags: int, units: int):
        super().__init__(dt, inputs, outputs, lags, units)
        feature_count = units + self.regressor_count + 1
        self.centres = nn.Parameter(torch.zeros(units, self.regressor_count, dtype=torch.float64))
        self.spread = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.weights = nn.Parameter(torch.zeros(feature_count, len(outputs)).double())

    def compute_features(self, regressors: Tensor) -> Tensor:
        """Return the basis functions, the regressors and 1, concatenated along the last axis."""
        squared_distance = ((regressors[..., None, :] - self.centres) ** 2).sum(-1)
        return concat_with_bias(torch.exp(-squared_distance / (2 * self.spread**2)), regressors)

    def predict_increment(self, regressors: Tensor) -> Tensor:
        return self.compute_features(regressors) @ self.weights

    def fit_regularization_path(
        self, regressors: Array, increments: Array, rng: np.random.Generator
    ) -> Iterator[None]:
        from scipy.cluster.vq import kmeans

        units = len(self.centres)
        initial_rows = rng.choice(len(regressors), units, replace=len(regressors) < units)
        centres = kmeans(regressors, regressors[initial_rows], thresh=1e-3)[0]
        # k-means drops empty clusters, so the remaining centres are repeated.
        as_numpy(self.centres)[:] = np.resize(centres, self.centres.shape)
        for spread in (1.0, 0.4):
            as_numpy(self.spread)[...] = spread * np.sqrt(self.regressor_count)
            features = self.compute_features(torch.from_numpy(regressors)).numpy()
            is_hidden = np.arange(features.shape[1]) < units
            for ridge in (1, 1e-2, 1e-4, 1e-6):
                gram = features.T @ features + np.diag(ridge * np.where(is_hidden, 1, 0.01))
                as_numpy(self.weights)[:] = np.linalg.solve(gram, features.T @ increments)
                yield


def fit_narx(
    log: Log, *, lags: int | None = None, units: int = 8, **common: Any
) -> AutoregressiveModel:
    """Fit a perceptron to the one-step increments of the outputs.

        y[k] = y[k−1] + F(y[k−1], …, y[k−lags], u[k−1−d], …, u[k−lags−d])

    Args:
        log: The training data.
        lags: The regressor order, at most 50 and at most `warmup`. None selects it.
        units: The number of tanh units.
        common: `warmup`, `seed` and `progress`, as for `fit_rnn`.

    Returns:
        The fitted model.
    """
    return _fit_autoregressive_model(NarxModel, log, lags, units, **common)


def fit_rbf(
    log: Log, *, lags: int | None = None, units: int = 40, **common: Any
) -> AutoregressiveModel:
    """Fit the model of `fit_narx` with Gaussian radial basis functions as F.

    Args:
        log: The training data.
        lags: The regressor order, at most 50 and at most `warmup`. None selects it.
        units: The number of basis functions.
        common: `warmup`, `seed` and `progress`, as for `fit_rnn`.

    Returns:
        The fitted model.
    """
    return _fit_autoregressive_model(RbfModel, log, lags, units, **common)


@torch.no_grad()
def _fit_autoregressive_model(
    model_class: type[AutoregressiveModel],
    log: Log,
    lags: int | None,
    units: int,
    warmup: int = 20,
    seed: int = 0,
    progress: Callable[[str], None] = lambda message: None,
) -> AutoregressiveModel:
    """Select the regressor order, dead time and regularisation by the free-run error.

    The weights are fitted to the first 80 % of each record. The selection criterion combines the
    error on the whole record with that on its last 20 %.
    """
    check_fit_arguments(log, warmup, seed, progress)
    if lags is not None:
        check_integer("lags", lags, maximum=min(warmup, 50))
    check_integer("units", units, maximum=200)
    log, spike_count = mask_spikes(log)
    rng = np.random.default_rng(seed)
    tails = [record.get_slice(max(len(record) - 20_000, 0), None) for record in log.records]
    selection_log = replace(log, records=tails)
    horizon = None if log.inputs else 50

    def make_model(order: int) -> AutoregressiveModel:
        return model_class(log.dt, log.inputs, log.outputs, order, units)

    best_model = None
    best_error = np.inf
    default_orders = (2, 4, 8) if log.inputs else (2, 4, 8, 20)
    for order in [lags] if lags else sorted({min(order, warmup) for order in default_orders}):
        progress(f"regressor order {order}")
        records = make_model(order).fit_scaling(log)
        train = [record.get_slice(0, len(record) * 4 // 5) for record in records]
        delays = estimate_dead_times([record.get_slice(0, 50_000) for record in records])
        for delay in delays or [np.zeros(())]:
            model = make_model(order)
            model.fit_scaling(log)
            as_numpy(model.delay)[:] = delay
            regressors, increments = model.build_training_set(train)
            if len(regressors) <= 2 * order:
                continue
            for _ in model.fit_regularization_path(regressors, increments, rng):
                runs = predict(model, selection_log, warmup, horizon)
                error = np.hypot(*(_compute_scaled_rmse(runs, model, start) for start in (0, 0.8)))
                if error < best_error or best_model is None:
                    best_model = make_model(order)
                    best_model.load_state_dict(model.state_dict())
                    best_error = error
    if best_model is None:
        raise InputError("The log has too few consecutive output values to fit a NARX model")
    best_model.summary = {
        "model": model_class.kind,
        "lags": best_model.lags,
        "units": units,
        "spikes_ignored": spike_count,
    }
    return best_model


def _compute_scaled_rmse(runs: list[FreeRun], model: Model, start_fraction: float) -> float:
    """Return the RMS of the scaled residuals after `start_fraction` of each record."""
    residuals = [
        run.residual[int(start_fraction * len(run.residual)) :] / as_numpy(model.y_scale)
        for run in runs
    ]
    values = np.concatenate(residuals) if residuals else np.array([np.inf])
    return compute_rms(values[~np.isnan(values)])
