"""Detect unbounded growth and sustained oscillation in a run. docs/margins.md has the criteria."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.analysis.forcing import ForcedError, estimate_forced_error
from rnn_track.control import ClosedLoop
from rnn_track.errors import ArgumentError
from rnn_track.validation import check_type

BLOCK_SIZE = 1 << 17  # array elements read at a time
MAX_WINDOW_SAMPLES = 1 << 16
SEGMENT_COUNT = 32  # of the error envelope
BLOW_UP_FACTOR = 1000.0
GROWTH_FACTOR = 10.0
SWING_FRACTION = 0.3  # minimum peak-to-peak swing, relative to the reference amplitude
APERIODIC_SWING_FACTOR = 4.0  # the same for an oscillation that is not narrowband
FORCED_SWING_FACTOR = 3.0  # for a sensitivity peak of 2 and projection weights of up to 1.5
MIN_SWING_COUNT = 4  # in each half of a window
VARIATION_RATIO = 3.0  # total variation of the plant over that of the reference
STEP_VARIATION_RATIO = 15.0  # the same for steps, after which a stable loop may ring
MAX_AUTOCORRELATION = -0.65  # differenced white noise reaches -0.5

type ForcedErrorEstimator = Callable[[float, Sequence[float]], ForcedError]
"""`estimate_forced_error` of one loop, as a function of `end_time` and `extra_times`."""


class DivergenceCurves(NamedTuple):
    """The scalar signals that the criteria use, each of shape (samples,).

    A projection is a sum over the components of the actuated nodes, weighted by
    `make_projection_weights`. Unlike a norm, it keeps the sign and the frequency.
    """

    error_norm: np.ndarray
    reference_norm: np.ndarray
    error_projection: np.ndarray
    reference_projection: np.ndarray


class _ErrorSummary(NamedTuple):
    """A run's curves in bounded memory. The projections cover at most its last half."""

    envelope: np.ndarray
    initial_error: float
    reference_peak: float
    error_projection: np.ndarray
    reference_projection: np.ndarray


def make_projection_weights(shape: tuple[int, ...]) -> Tensor:
    """Return distinct weights in [0.5, 1.5), so that components in antiphase do not cancel."""
    indices = torch.arange(math.prod(shape), dtype=torch.float64).reshape(shape)
    golden_sequence = 0.5 + (1 + math.sqrt(5)) / 2 * indices
    return 0.5 + golden_sequence - golden_sequence.floor()


def compute_projections(observed: Mapping[str, Tensor]) -> Tensor:
    """Return the error and reference projections at one instant, shape (2,), inside a solver."""
    reference = observed["reference"]
    is_actuated = observed["control"].abs().sum(-1, keepdim=True) > 0
    weights = torch.where(is_actuated, make_projection_weights(tuple(reference.shape)), 0.0)
    signals = observed["plant"] - reference, reference
    return torch.stack([(weights * signal).sum() for signal in signals])


def detect_divergence(signals: Mapping[str, Any], loop: ClosedLoop | None = None) -> str | None:
    """Return why a run has diverged, or None if it has not. No criterion depends on the units.

    Args:
        signals: `t` of shape (samples,), `plant` and `reference` of shape (samples, ..., n), and
            `control` of shape (samples, ..., inputs). Arrays, tensors or the stored signals of
            `open_trajectory`, which are read in blocks.
        loop: The loop that produced `signals`. With it, an error that its loads, disturbance and
            noise explain is not a divergence, however small the reference is.

    Returns:
        A sentence that names the criterion and its values, or None.
    """
    check_type("loop", loop, ClosedLoop | None)
    for name in ("t", "plant", "reference", "control"):
        if name not in signals:
            raise ArgumentError("signals", f"must have the key {name!r}, got {sorted(signals)}")
        if len(signals[name]) != len(signals["t"]):
            raise ArgumentError(
                f"signals[{name!r}]",
                f"must have {len(signals['t'])} samples, like signals['t'], "
                f"got {len(signals[name])}",
            )
    shape = np.shape(signals["plant"][:1])[1:]
    weights = make_projection_weights(shape or (1,)).numpy()

    def read_curves(rows: slice) -> DivergenceCurves:
        plant, reference, control = (
            np.asarray(signals[name][rows], float) for name in ("plant", "reference", "control")
        )
        row_count = len(plant)
        is_actuated = (control != 0).reshape(row_count, *weights.shape[:-1], -1).any(-1)
        row_weights = (is_actuated[..., None] * weights).reshape(row_count, -1)
        reference = reference.reshape(row_count, -1)
        error = plant.reshape(row_count, -1) - reference
        return DivergenceCurves(
            np.sqrt(np.einsum("tk,tk->t", error, error)),
            np.sqrt(np.einsum("tk,tk->t", reference, reference)),
            np.einsum("tk,tk->t", error, row_weights),
            np.einsum("tk,tk->t", reference, row_weights),
        )

    estimator = None if loop is None else partial(estimate_forced_error, loop)
    block_length = max(BLOCK_SIZE // weights.size, 1)
    return _find_divergence_reason(signals["t"], read_curves, block_length, estimator)


def find_divergence_time(
    t: np.ndarray, curves: DivergenceCurves, blow_up_factor: float, estimator: ForcedErrorEstimator
) -> float | None:
    """Return when |e| exceeds its bound, or the end time if `detect_divergence` fails, or None.

    Args:
        t: The sample times of an ensemble member.
        curves: Its curves, which are NaN after a failure of the solver.
        blow_up_factor: The bound, relative to the largest of |e(0)|, |r| so far and the forced
            error.
        estimator: The forced error of its loop.
    """
    error = curves.error_norm
    reference_peak = np.fmax.accumulate(curves.reference_norm)
    scale = np.fmax(reference_peak, error[0])
    (indices,) = np.nonzero(~(error <= blow_up_factor * scale))  # NaN counts too
    if len(indices):
        rows = [indices[0], int(np.nan_to_num(error).argmax())]
        scale = np.fmax(scale, estimator(t[-1], _select_forcing_times(t, rows)).peak)
        is_unbounded = (scale > 0) & (error > blow_up_factor * scale)
        (indices,) = np.nonzero(is_unbounded | ~np.isfinite(error))
    if len(indices):
        return float(t[indices[0]])
    reason = _find_divergence_reason(
        t, lambda rows: DivergenceCurves(*(curve[rows] for curve in curves)), BLOCK_SIZE, estimator
    )
    return None if reason is None else float(t[-1])


def _select_forcing_times(t: Any, rows: Sequence[int]) -> list[float]:
    """Return the times of `rows` and of their predecessors: a pulse can end at the error's peak."""
    return [float(t[max(row - offset, 0)]) for row in rows for offset in (0, 1)]


@np.errstate(over="ignore", invalid="ignore")
def _find_divergence_reason(
    t: Any,
    read_curves: Callable[[slice], DivergenceCurves],
    block_length: int,
    estimator: ForcedErrorEstimator | None,
) -> str | None:
    """Apply the divergence criteria to the curves, read `block_length` samples at a time."""
    sample_count = len(t)
    if not sample_count:
        return None
    window_start = max(sample_count // 2, sample_count - MAX_WINDOW_SAMPLES)
    window = np.empty((2, sample_count - window_start))
    envelope = np.zeros(SEGMENT_COUNT)
    initial_error = 0.0
    reference_peak = 0.0
    peak_row = 0
    for start in range(0, sample_count, block_length):
        stop = min(start + block_length, sample_count)
        curves = read_curves(slice(start, stop))
        is_finite = np.isfinite(curves.error_norm)
        if not is_finite.all():
            return f"The tracking error is non-finite at t={t[start + int(is_finite.argmin())]:g}."
        if start == 0:
            initial_error = curves.error_norm[0]
        reference_peak = max(reference_peak, curves.reference_norm.max())
        if curves.error_norm.max() > envelope.max():
            peak_row = start + int(curves.error_norm.argmax())
        segments = np.arange(start, stop) * SEGMENT_COUNT // sample_count
        np.maximum.at(envelope, segments, curves.error_norm)
        if stop > window_start:
            skipped = max(window_start - start, 0)
            columns = slice(start + skipped - window_start, stop - window_start)
            window[0, columns] = curves.error_projection[skipped:]
            window[1, columns] = curves.reference_projection[skipped:]

    summary = _ErrorSummary(envelope, initial_error, reference_peak, *window)
    if estimator is None:
        return _apply_criteria(t, summary, None)
    # The estimate evaluates the plant, so a run that passes without it does not pay for it.
    if _apply_criteria(t, summary, ForcedError(sys.float_info.min, 0.0)) is None:
        return None
    forced_error = estimator(float(t[sample_count - 1]), _select_forcing_times(t, [peak_row]))
    return _apply_criteria(t, summary, forced_error)


def _apply_criteria(t: Any, summary: _ErrorSummary, forced_error: ForcedError | None) -> str | None:
    """Return the first criterion that a run with a finite error meets, or None."""
    envelope, initial_error, reference_peak, error, reference = summary
    sample_count = len(t)
    forced_peak, forced_swing = forced_error or (0.0, 0.0)
    first_peak = envelope[(envelope > 0).argmax()]
    scale = max(reference_peak, initial_error, forced_peak) or first_peak
    if sample_count >= SEGMENT_COUNT and _is_error_growing(
        envelope, scale, is_actuated=bool(error.any())
    ):
        return (
            f"The tracking error grows without bound: it reaches {envelope[-4:].max():.3g} by "
            f"t={t[sample_count - 1]:g}, where the reference is at most {reference_peak:.3g}."
        )
    # A chaotic plant that escapes control need be neither growing nor periodic.
    late_peaks = envelope.reshape(8, -1).max(1)[4:]
    is_far = late_peaks.min() > GROWTH_FACTOR * scale
    if forced_error is None:  # an unknown load may explain an offset
        is_far &= np.ptp(error) > 0.5 * np.abs(error).max()
    if is_far and error.any() and late_peaks[-1] > 0.25 * late_peaks.max():
        return (
            f"The run ends in a large oscillation or offset: the tracking error stays at up to "
            f"{late_peaks.max():.3g}, where the reference is at most {reference_peak:.3g}."
        )
    # An offset does not count in full: an oscillation of 10 K around 300 K is large.
    amplitude = max(np.ptp(reference) / 2, 0.1 * reference_peak, 0.2 * initial_error, 0.01 * scale)
    min_swing = max(SWING_FRACTION * amplitude, FORCED_SWING_FACTOR * forced_swing)
    min_aperiodic_swing = APERIODIC_SWING_FACTOR * max(amplitude, scale)
    for length in (len(error), len(error) // 4, len(error) // 16):
        # The short windows are for a late onset. A slow decay would look sustained in them.
        if length < 6 * MIN_SWING_COUNT or np.ptp(error[-length:]) < 0.8 * np.ptp(error):
            break
        if _is_error_oscillating(
            error[-length:], reference[-length:], min_swing, min_aperiodic_swing
        ):
            peak = envelope[-math.ceil(length * SEGMENT_COUNT / sample_count) :].max()
            return (
                f"The run ends in a large oscillation: from t={t[sample_count - length]:g} the "
                f"tracking error reaches {peak:.3g} "
                f"without decaying, where the reference is at most {reference_peak:.3g}."
            )
    return None


def _is_error_growing(envelope: np.ndarray, scale: float, is_actuated: bool) -> bool:
    """Return whether the error envelope is far above `scale`, and its growth is not slowing."""
    eighths = envelope.reshape(8, -1).max(1)
    if eighths[-1] > max(BLOW_UP_FACTOR * scale, 1.1 * eighths[:-1].max()):
        return True
    if not is_actuated or eighths[-1] < max(envelope.max(), GROWTH_FACTOR * scale):
        return False
    # Linear drift gives 1.6 over the last half. The last eighth must grow exponentially.
    for peaks, min_ratio in ((eighths[-4:], 1.3), (envelope[-4:], 4.0)):
        increments = np.diff(peaks)
        is_sustained = increments.min() > 0 and increments[-1] > 0.95 * increments[0]
        if is_sustained and peaks[-1] > min_ratio * peaks[0]:
            return True
    return False


def _is_error_oscillating(
    error: np.ndarray, reference: np.ndarray, min_swing: float, min_aperiodic_swing: float
) -> bool:
    """Return whether `error` has large, sustained, periodic swings not due to `reference`."""
    first, second = np.array_split(error, 2)
    if np.ptp(second) < max(min_swing, 0.8 * np.ptp(first)) and not _has_oscillation_bursts(
        error, min_swing
    ):
        return False
    reference_steps = np.abs(np.diff(reference))
    is_step = reference_steps > 5 * reference_steps.mean()
    explained = reference_steps @ np.where(is_step, STEP_VARIATION_RATIO, VARIATION_RATIO)
    if np.abs(np.diff(error + reference)).sum() <= explained:
        return False
    if min(_count_swings(half, min_swing) for half in (first, second)) < MIN_SWING_COUNT:
        return False
    if np.ptp(second) > min_aperiodic_swing:
        return True  # too large for noise, as when a chaotic plant escapes control
    return _compute_min_autocorrelation(np.diff(error)) < MAX_AUTOCORRELATION


def _has_oscillation_bursts(error: np.ndarray, threshold: float) -> bool:
    """Return whether the oscillation regrows. Bursts vary, so the last may be the smaller."""
    ranges = np.ptp(error[len(error) % 8 :].reshape(8, -1), axis=1)
    regrows = ranges > np.maximum(2 * np.minimum.accumulate(ranges), threshold)
    return bool(regrows[4:].any())


def _count_swings(signal: np.ndarray, threshold: float) -> int:
    """Count the monotonic runs of `signal` that exceed `threshold`, in alternating directions."""
    is_rising = np.diff(signal) > 0
    turning_points = np.flatnonzero(is_rising[1:] != is_rising[:-1]) + 1
    swings = np.diff(signal[turning_points])
    directions = swings[np.abs(swings) > threshold] > 0
    return int(np.count_nonzero(directions[1:] != directions[:-1])) + bool(len(directions))


def _compute_min_autocorrelation(signal: np.ndarray) -> float:
    """Return the minimum normalized autocorrelation, which is near −1 for a narrowband signal."""
    size = 1 << (2 * len(signal)).bit_length()
    spectrum = np.fft.rfft(signal / np.abs(signal).max(), size)
    autocorrelation = np.fft.irfft(np.abs(spectrum) ** 2)[: len(signal)]
    return float(autocorrelation.min() / autocorrelation[0])
