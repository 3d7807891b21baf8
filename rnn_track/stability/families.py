"""Constructors of the four families of systems. A constant input does not change any claim."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.stability.arrays import check_array
from rnn_track.stability.lmi import Array
from rnn_track.stability.system import DelayedTerm, System
from rnn_track.typing import TensorLike
from rnn_track.validation import check_float, check_type


class _MatrixTerm(NamedTuple):
    """A matrix with the `lag` and `start` of a `DelayedTerm`."""

    matrix: Array
    lag: float
    start: float | None = None


class _ParsedTerms(NamedTuple):
    undelayed: Array
    delayed: list[_MatrixTerm]
    max_delay: float | None  # None if the delays are unspecified


def linear(
    matrix: TensorLike = None,
    delayed_matrix: TensorLike = None,
    delay: TensorLike = None,
    distributed_matrix: TensorLike = None,
    window: TensorLike = None,
) -> System:
    """Describe a linear system with point delays and a distributed delay.

        ẋ = A x + Σₖ Aₖ x(t − τₖ) + A_w · (the mean of x over the last `window`)

    Args:
        matrix: A, shape (n, n). A number is a 1 × 1 matrix.
        delayed_matrix: The Aₖ, shape (n, n) or (k, n, n).
        delay: The τₖ, one for each delayed matrix. None leaves a single delay unspecified.
        distributed_matrix: A_w, shape (n, n).
        window: The length of the window, or None to leave it unspecified.

    Returns:
        A `System` without neurons.
    """
    terms = _parse_terms("matrix", matrix, delayed_matrix, delay, distributed_matrix, window)
    empty = np.zeros((len(terms.undelayed), 0))
    delayed = tuple(DelayedTerm(term.matrix, empty, term.lag, term.start) for term in terms.delayed)
    slopes = np.zeros(0)
    return System(terms.undelayed, empty, empty.T, slopes, slopes, delayed, delay=terms.max_delay)


def hopfield(
    decay: TensorLike = 1.0,
    weight: TensorLike = None,
    delayed_weight: TensorLike = None,
    slope: TensorLike = 1.0,
    least_slope: TensorLike = 0.0,
    delay: TensorLike = None,
    distributed_weight: TensorLike = None,
    window: TensorLike = None,
) -> System:
    """Describe a class of delayed Hopfield networks.

        ẋ = −Ax + W₀σ(x) + Σₖ Wₖσ(x(t − τₖ)) + W_w · (the mean of σ(x) over the last `window`)

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: W₀, shape (n, n). A number is a 1 × 1 matrix.
        delayed_weight: The Wₖ, shape (n, n) or (k, n, n).
        slope: The maximum slope of σ, a number or shape (n,).
        least_slope: The minimum slope of σ, a number or shape (n,).
        delay: The τₖ, one for each delayed matrix. None leaves a single delay unspecified.
        distributed_weight: W_w, shape (n, n).
        window: The length of the window, or None to leave it unspecified.

    Returns:
        The `System` that contains every activation with these slopes.
    """
    terms = _parse_terms("weight", weight, delayed_weight, delay, distributed_weight, window)
    size = len(terms.undelayed)
    delayed = tuple(DelayedTerm(np.zeros((size, size)), *term) for term in terms.delayed)
    low = check_array("least_slope", least_slope, (size,))
    high = check_array("slope", slope, (size,))
    if (low > high).any():
        raise ArgumentError("slope", f"must be at least least_slope={low}, got {high}")
    leakage = -np.diag(check_array("decay", decay, (size,)))
    return System(leakage, terms.undelayed, np.eye(size), low, high, delayed, delay=terms.max_delay)


def cohen_grossberg(
    decay: TensorLike = 1.0,
    weight: TensorLike = None,
    delayed_weight: TensorLike = None,
    slope: TensorLike = 1.0,
    least_slope: TensorLike = 0.0,
    delay: TensorLike = None,
    distributed_weight: TensorLike = None,
    window: TensorLike = None,
    amplification: TensorLike = (1.0, 2.0),
    damped: bool = False,
) -> System:
    """Describe a class of delayed Cohen–Grossberg networks.

        ẋ = −d(x) ⊙ [a(x) − the activation terms of `hopfield`]

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: As in `hopfield`.
        delayed_weight: As in `hopfield`.
        slope: As in `hopfield`.
        least_slope: As in `hopfield`.
        delay: As in `hopfield`.
        distributed_weight: As in `hopfield`.
        window: As in `hopfield`.
        amplification: The lower and upper bounds of d, shape (2,) or (2, n).
        damped: Whether a(x) is any function whose slopes are at least A. Otherwise it is Ax.

    Returns:
        The `System` that contains every activation and amplification within these bounds.
    """
    system = hopfield(
        decay, weight, delayed_weight, slope, least_slope, delay, distributed_weight, window
    )
    bounds = check_array("amplification", amplification)
    if bounds.shape not in ((2,), (2, system.size)):
        raise ArgumentError(
            "amplification",
            f"must be [low, high], with shape (2,) or (2, {system.size}), got {bounds.shape}",
        )
    bounds = bounds.reshape(2, -1) * np.ones(system.size)
    return replace(system, amplification=bounds, damped=bool(check_type("damped", damped, bool)))


def static(
    decay: TensorLike,
    weight: TensorLike,
    slope: TensorLike = 1.0,
    least_slope: TensorLike = 0.0,
    delay: float | None = None,
    gain: float = 1.0,
) -> System:
    """Describe a class of static neural networks.

        ẋ = −Ax + σ(gain · W x(t − τ))

    Args:
        decay: The diagonal of A, a number or shape (n,).
        weight: W, shape (n, n).
        slope: The maximum slope of σ, a number or shape (n,).
        least_slope: The minimum slope of σ, a number or shape (n,).
        delay: τ. It is 0 for no delay, and None leaves it unspecified.
        gain: A factor on W.

    Returns:
        The `System` that contains every activation with these slopes.
    """
    readout = check_float("gain", gain) * _check_matrix("weight", weight)
    delay = None if delay is None else check_float("delay", delay)
    system = hopfield(decay, None, np.eye(len(readout)), slope, least_slope, delay)
    return replace(system, readout=readout)


def _check_matrix(name: str, value: TensorLike, is_stack: bool = False) -> Array:
    """Return a square matrix, or a stack of shape (k, n, n). A number is a 1 × 1 matrix."""
    matrix = check_array(name, value)
    matrix = matrix if matrix.ndim else matrix.reshape(1, 1)
    if matrix.ndim not in (2, 2 + is_stack) or matrix.shape[-1] != matrix.shape[-2]:
        raise ArgumentError(name, f"must be a square matrix, got shape {matrix.shape}")
    return matrix[None] if is_stack and matrix.ndim == 2 else matrix


def _parse_terms(
    name: str,
    undelayed: TensorLike,
    delayed: TensorLike,
    delay: TensorLike,
    distributed: TensorLike,
    window: TensorLike,
) -> _ParsedTerms:
    """Validate the arguments `name`, `delayed_{name}` and `distributed_{name}` and their delays."""
    for delay_name, value, matrix_name, matrix in (
        ("delay", delay, f"delayed_{name}", delayed),
        ("window", window, f"distributed_{name}", distributed),
    ):
        if matrix is None and value is not None and check_array(delay_name, value).any():
            raise ArgumentError(
                delay_name, f"acts on {matrix_name}, which is not set; {name} has no delay"
            )
    terms = []
    is_specified = []
    if undelayed is not None:
        terms.append(_MatrixTerm(_check_matrix(name, undelayed), 0.0))
    if delayed is not None:
        matrices = _check_matrix(f"delayed_{name}", delayed, is_stack=True)
        delays = np.ravel(check_array("delay", 1.0 if delay is None else delay, minimum=0))
        if len(delays) != len(matrices):
            raise ArgumentError(
                "delay",
                f"must have one entry for each of {len(matrices)} delayed matrices, "
                f"got {len(delays)}",
            )
        terms += [_MatrixTerm(*pair) for pair in zip(matrices, delays.tolist(), strict=True)]
        is_specified.append(delay is not None)
    if distributed is not None:
        length = check_float("window", 1.0 if window is None else window, exclusive_minimum=0)
        terms.append(_MatrixTerm(_check_matrix(f"distributed_{name}", distributed), length, 0.0))
        is_specified.append(window is not None)
    names = f"{name}, delayed_{name} and distributed_{name}"
    if not terms:
        raise InputError(f"at least one of {names} must be set")
    if len(sizes := {len(term.matrix) for term in terms}) > 1:
        raise InputError(f"{names} must have the same size, got {sorted(sizes)}")
    if any(is_specified) and not all(is_specified):
        raise ArgumentError("delay", "must be set if and only if window is set")
    zero = np.zeros_like(terms[0].matrix)
    return _ParsedTerms(
        undelayed=sum((term.matrix for term in terms if term.lag == 0), zero),
        delayed=[term for term in terms if term.lag > 0],
        max_delay=max(term.lag for term in terms) if all(is_specified) else None,
    )
