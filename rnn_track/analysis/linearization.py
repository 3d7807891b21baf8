"""Frozen-time linear models of a loop's plant and tracker, by finite differences.

The modules are evaluated eagerly, so any plant, controller and law is covered without compilation.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from rnn_track.control import ClosedLoop
from rnn_track.control.inputs import DelayedSignal, StateDict
from rnn_track.control.tracker import Tracker
from rnn_track.errors import UnsupportedError
from rnn_track.systems.past import ConstantStatePast, GammaChains, PastView, make_constant_reader
from rnn_track.systems.plant import evaluate_dynamics, supports_batching

FINITE_DIFFERENCE_STEP = 1e-6
MAX_DELAY_COUNT = 3  # more distinct state delays are merged into this many
MAX_KRYLOV_BLOCKS = 6
DEFLATION_TOLERANCE = 1e-6


class OperatingPoints(NamedTuple):
    """Times (points,), plant states (points, *state shape) and inputs (points, *input shape)."""

    t: Tensor
    x: Tensor
    u: Tensor


class LinearizedPlant(NamedTuple):
    """ẋ = Σₖ Aₖ x(t − τₖ) + B u, with τ₀ = 0."""

    a: np.ndarray  # (points, delays, n, n)
    b: np.ndarray  # (points, n, inputs)
    delays: np.ndarray


class LinearizedTracker(NamedTuple):
    """ż = A z + B y and u = C z + Σₖ Dₖ y(t − τₖ), with τ₀ = 0."""

    a: np.ndarray  # (points, order, order)
    b: np.ndarray  # (points, order, n)
    c: np.ndarray  # (points, inputs, order)
    d: np.ndarray  # (points, delays, inputs, n)
    delays: np.ndarray


class MeanDelayChains(GammaChains):
    """Replaces each gamma kernel by a point delay at its mean."""

    @override
    def apply_filter(self, key: Any, value: Tensor, rate: Tensor, initialize_stages: Any) -> Tensor:
        return initialize_stages()[-1]


def linearize_plant(loop: ClosedLoop, points: OperatingPoints) -> LinearizedPlant:
    """Linearize the plant, after any change and with `input.gain`, at each of `points`."""
    plant = loop.process.last_plant
    input_gain = loop.process.input_gain

    def compute_rate(t: Tensor, x: Tensor, past: PastView, u: Tensor) -> Tensor:
        return evaluate_dynamics(
            plant, t, x, past, u if input_gain is None else input_gain * u
        ).flatten()

    t, x, u = (values[-1] for values in points)
    delays = _find_delays(lambda past: compute_rate(t, x, past, u), x)
    tap_size = len(delays) * x.numel()

    def evaluate_flattened_field(t: Tensor, arguments: Tensor) -> Tensor:
        taps = arguments[:tap_size].reshape(len(delays), *x.shape)
        past = _make_past(taps, delays)
        return compute_rate(t, taps[0], past, arguments[tap_size:].reshape(u.shape))

    base = torch.cat([points.x.flatten(1).repeat(1, len(delays)), points.u.flatten(1)], 1)
    steps = FINITE_DIFFERENCE_STEP * base.abs().clamp(min=0.01)
    # The base point is evaluated twice, to detect a plant that draws random numbers.
    arguments = torch.cat([base[:, None].repeat(1, 2, 1), base[:, None] + steps.diag_embed()], 1)
    rates = map_over_batch(evaluate_flattened_field, points.t, arguments, supports_batching(plant))
    if not torch.allclose(rates[:, 0], rates[:, 1], rtol=1e-12, atol=1e-12, equal_nan=True):
        raise UnsupportedError("the plant's forward is not deterministic")
    jacobian = ((rates[:, 2:] - rates[:, :1]) / steps[..., None]).mT.numpy()
    a = _split_by_delay(jacobian[..., :tap_size], len(delays))
    return LinearizedPlant(a, jacobian[..., tap_size:], delays)


def linearize_tracker(
    loop: ClosedLoop, tracker: Tracker, state: Mapping[str, Tensor], points: OperatingPoints
) -> LinearizedTracker:
    """Linearize the map from the measurement to u, with the weights that `state` holds.

    At each point the reference is held at the plant's state, so the error is zero. The tracker's
    state has thousands of entries, but the measurement excites few directions of it. A block
    Arnoldi iteration finds those, with one batched evaluation per block.
    """
    function = _TrackerFunction(loop, tracker, state, points)
    point_count = len(points.t)
    state_size = points.x[0].numel()
    tap_size = len(function.delays) * state_size
    base = function.compute_base_arguments()
    order = base.shape[1] - tap_size

    def compute_directional_derivatives(directions: Tensor, step: float) -> tuple[Tensor, Tensor]:
        arguments = torch.cat([base[:, None], base[:, None] + step * directions], 1)
        results = function.evaluate_batch(arguments)
        derivatives = (results[:, 1:] - results[:, :1]) / step
        return derivatives[..., :order], derivatives[..., order:]

    directions = torch.eye(tap_size, base.shape[1]).expand(point_count, -1, -1)
    step = FINITE_DIFFERENCE_STEP * max(points.x.abs().max().item(), 0.01)
    rates, feedthrough = compute_directional_derivatives(directions, step)
    b = rates[:, :state_size]
    block = b
    basis = b[:, :0]
    images = basis
    outputs = feedthrough[:, :0]
    for _ in range(MAX_KRYLOV_BLOCKS if order else 0):
        block = _orthonormalize_block(block, basis)
        if not block.shape[1]:
            break
        basis = torch.cat([basis, block], 1)
        directions = torch.nn.functional.pad(block, (tap_size, 0))
        block, output = compute_directional_derivatives(directions, FINITE_DIFFERENCE_STEP)
        images = torch.cat([images, block], 1)
        outputs = torch.cat([outputs, output], 1)
    return LinearizedTracker(
        (basis @ images.mT).numpy(),
        (basis @ b.mT).numpy(),
        outputs.mT.numpy(),
        _split_by_delay(feedthrough.mT.numpy(), len(function.delays)),
        function.delays,
    )


class _TrackerFunction:
    """The map from (measurement taps, tracker state) to (state rates, u), on flat vectors."""

    def __init__(
        self,
        loop: ClosedLoop,
        tracker: Tracker,
        state: Mapping[str, Tensor],
        points: OperatingPoints,
    ) -> None:
        assert loop.source is not None
        self._tracker = tracker
        self._points = points
        self._time = points.t[-1].clamp(min=loop.start)
        x = points.x[-1]
        initial = tracker.make_initial_state(x)
        learned_names = [
            *tracker.law.initial(tracker.network.weights, tracker.network.select_outputs(x))
        ]
        learned_names.append("inner weights")
        self._learned_state = {name: state[name] for name in learned_names if name in initial}
        # A covariance multiplies an error that is zero here, so its perturbation is second order.
        self._shapes = {k: value.shape for k, value in initial.items() if "covariance" not in k}
        if not tracker.law.adds_feedback:
            self._shapes = {
                k: shape for k, shape in self._shapes.items() if k not in self._learned_state
            }
        source_state = loop.source.make_initial_state()
        self._reference_sample = loop.source(
            self._time,
            source_state,
            lambda lag, index=None: ConstantStatePast(source_state, lag, index),
            MeanDelayChains({}),
        )
        self.delays = _find_delays(lambda past: self._compute_rates(x, x, past, initial), x)

    def compute_base_arguments(self) -> Tensor:
        """Return each point's arguments, with the law's filters in steady state: (points, size)."""
        law = self._tracker.law
        states = [self._tracker.make_initial_state(x) | self._learned_state for x in self._points.x]
        taps = self._points.x.flatten(1).repeat(1, len(self.delays))
        base = torch.cat(
            [taps, torch.stack([self._flatten_state(state, taps) for state in states])], 1
        )
        bandwidth = getattr(law, "bandwidth", None)
        if law.adds_feedback and law.filters and bandwidth is not None:
            steps = {
                name: torch.full(shape, (name in law.filters) / float(bandwidth))
                for name, shape in self._shapes.items()
            }
            flat_steps = self._flatten_state(steps, taps)
            for _ in range(2):  # an Euler step of 1/ω settles one first-order stage exactly
                rates = self.evaluate_batch(base[:, None])[:, 0, : len(flat_steps)]
                base[:, taps.shape[1] :] += flat_steps * rates
        return base

    def evaluate_batch(self, arguments: Tensor) -> Tensor:
        """Map (points, batch, argument size) to (points, batch, state size + input size)."""
        return map_over_batch(self._evaluate_sample, self._points.x, arguments, True)

    def _evaluate_sample(self, reference: Tensor, arguments: Tensor) -> Tensor:
        sizes = [len(self.delays) * reference.numel(), *map(math.prod, self._shapes.values())]
        taps, *parts = arguments.split(sizes)
        taps = taps.reshape(len(self.delays), *reference.shape)
        pairs = zip(self._shapes.items(), parts, strict=True)
        state = self._learned_state | {name: part.reshape(shape) for (name, shape), part in pairs}
        rates, u = self._compute_rates(reference, taps[0], _make_past(taps, self.delays), state)
        return torch.cat([self._flatten_state(rates, u), u.flatten()])

    def _compute_rates(
        self, reference: Tensor, measurement: Tensor, past: PastView, state: StateDict
    ) -> tuple[StateDict, Tensor]:
        sample = self._reference_sample._replace(
            value=reference,
            past=PastView(make_constant_reader(reference), "reference", MeanDelayChains({})),
            rate=torch.zeros_like(self._reference_sample.rate),
        )
        cutoff = torch.zeros_like(self._tracker.network.select_outputs(reference))
        cutoff_past = PastView(make_constant_reader(cutoff), "cutoff", MeanDelayChains({}))
        measured = DelayedSignal(measurement, past)
        control = self._tracker.compute_control(self._time, state, measured, sample, cutoff_past)
        if not self._tracker.law.adds_feedback:  # its states are fixed, so its rates are not needed
            fixed = {name: measurement.new_zeros(()) for name in self._shapes}
            return fixed | control.rates, control.u
        return self._tracker.compute_rates(state, control), control.u

    def _flatten_state(self, state: StateDict, like: Tensor) -> Tensor:
        parts = [state[name].expand(shape).flatten() for name, shape in self._shapes.items()]
        return torch.cat(parts) if parts else like.new_zeros(0)


def _find_delays(evaluate: Callable[[PastView], object], x: Tensor) -> np.ndarray:
    """Return 0, followed by the delays at which `evaluate` reads the past."""
    lags = [np.empty(0)]

    def record_lag(lag: Any, index: Tensor | None) -> Tensor:
        lags.append(torch.as_tensor(lag).flatten().numpy())
        return make_constant_reader(x)(lag, index)

    evaluate(PastView(record_lag, "plant", MeanDelayChains({})))
    delays = np.unique(np.concatenate(lags))
    delays = delays[delays > 0]
    if len(delays) > MAX_DELAY_COUNT:
        delays = np.array([group.mean() for group in np.array_split(delays, MAX_DELAY_COUNT)])
    return np.append(0.0, delays)


def _make_past(taps: Tensor, delays: np.ndarray) -> PastView:
    """Make a history that is `taps[k]` at delays nearest to `delays[k]`. Only 0 reads tap 0."""
    boundaries = ((delays[:-1] + delays[1:]) / 2 * (delays[:-1] > 0)).tolist()

    def read_past(lag: Any, index: Tensor | None) -> Tensor:
        lag = torch.as_tensor(lag)
        value = make_constant_reader(taps[0])(lag, index)
        lags = lag.reshape((*lag.shape, *[1] * (taps.ndim - 1 - (index is not None))))
        for tap, boundary in zip(taps[1:], boundaries, strict=True):
            value = torch.where(lags > boundary, make_constant_reader(tap)(lag, index), value)
        return value

    return PastView(read_past, "plant", MeanDelayChains({}))


def map_over_batch(
    function: Callable[[Tensor, Tensor], Tensor], points: Tensor, arguments: Tensor, use_vmap: bool
) -> Tensor:
    """Return `function(points[i], arguments[i, j])` for all i and j."""
    repeated = points.repeat_interleave(arguments.shape[1], 0)
    rows = arguments.flatten(0, 1)
    if use_vmap:
        try:
            return torch.vmap(function)(repeated, rows).unflatten(0, arguments.shape[:2])
        except RuntimeError:  # a user's module branches on a tensor, or converts one to a number
            pass
    results = [function(point, row) for point, row in zip(repeated, rows, strict=True)]
    return torch.stack(results).unflatten(0, arguments.shape[:2])


def _split_by_delay(jacobian: np.ndarray, delay_count: int) -> np.ndarray:
    """Reshape (points, rows, delays · n) to (points, delays, rows, n)."""
    return jacobian.reshape(*jacobian.shape[:2], delay_count, -1).swapaxes(1, 2)


def _orthonormalize_block(block: Tensor, basis: Tensor) -> Tensor:
    """Return orthonormal rows for the part of `block` outside `basis`, with dependent rows 0."""
    block = torch.nn.functional.normalize(block.nan_to_num(0.0, 0.0, 0.0), dim=-1)
    for _ in range(2):  # one pass of Gram–Schmidt leaves rounding error in the basis
        block = block - block @ basis.mT @ basis
    squares, vectors = torch.linalg.eigh(block @ block.mT)
    is_independent = squares > DEFLATION_TOLERANCE**2
    scales = torch.where(is_independent, squares.rsqrt(), 0.0)
    return (scales[..., None] * (vectors.mT @ block))[:, is_independent.any(0)]
