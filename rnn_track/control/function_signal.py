"""A Python function of time as a reference signal, with derivatives by forward-mode AD."""

import functools
import reprlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from rnn_track.compiler.torch_internals import FORWARD_AD_LOCK
from rnn_track.errors import ArgumentError
from rnn_track.systems import Signal
from rnn_track.systems.plant import enter_solver_context
from rnn_track.typing import TensorLike

# Not round numbers, where a user's function is likely to have its discontinuities.
PROBE_TIMES = (0.0137, 0.173, 0.619, 1.371, 3.113, 7.937, 23.17, 71.93)
FINITE_DIFFERENCE_STEPS = (1e-5, 1e-6)
DERIVATIVE_TOLERANCE = 1e-3  # relative
ROUNDING_TOLERANCE = 1e-8  # of a finite difference, relative to the differenced values

type TimeFunction = Callable[[Tensor], TensorLike]


class FunctionSignal(Signal):
    """r(t) = `function(t)`. The constructor rejects a function that it cannot differentiate.

    Args:
        function: Maps a scalar tensor t to a scalar, which is broadcast, or to shape (size,).
        size: The number of tracked components.
        order: The highest derivative that the loop evaluates.
    """

    continuous = False  # unknown, so the loop does not claim that V is non-increasing

    def __init__(self, function: TimeFunction, size: int, order: int) -> None:
        super().__init__()
        self.function = function
        self.size = size
        with enter_solver_context(), warnings.catch_warnings():
            # The first jvp of a process loads rules that torch compiles with torch.jit.script.
            warnings.filterwarnings("ignore", ".*torch.jit.script", FutureWarning)
            self._check_vectorization()
            for derivative in range(1, order + 1):
                self._check_derivative(derivative)

    def forward(self, t: Tensor, derivative: int = 0) -> Tensor:
        """Return the derivative of this order at the times `t`, shape (*t.shape, size)."""
        evaluate = functools.partial(self._compute_derivative, derivative)
        if t.ndim == 0:
            return evaluate(t)
        return torch.vmap(evaluate)(t.flatten()).reshape(*t.shape, self.size)

    def _compute_derivative(self, derivative: int, t: Tensor) -> Tensor:
        if derivative == 0:
            return self._compute_value(t)
        evaluate = functools.partial(self._compute_derivative, derivative - 1)
        with FORWARD_AD_LOCK:
            return torch.func.jvp(evaluate, (t,), (torch.ones_like(t),))[1]

    def _compute_value(self, t: Tensor) -> Tensor:
        result = self.function(t.clone())  # the function may modify its argument in place
        value = _convert_to_tensor(result, t)
        if value.shape not in ((), (self.size,)):
            raise ArgumentError(
                "reference",
                f"must return a scalar or shape ({self.size},), got shape {tuple(value.shape)}",
            )
        return value.expand(self.size)

    def _check_vectorization(self) -> None:
        """Evaluate under vmap, which rejects every conversion of t to a Python or NumPy value."""
        try:
            self(torch.tensor(PROBE_TIMES))
        except ArgumentError:
            raise
        except Exception as error:
            raise ArgumentError(
                "reference",
                "must be a function of one tensor t that uses only torch operations, so that it "
                "can be differentiated: torch.sin for math.sin or np.sin, torch.where for `if`, "
                f"torch.stack for torch.tensor. It raised {type(error).__name__}: {error!s:.120}",
            ) from error

    def _check_derivative(self, derivative: int) -> None:
        """Compare with central differences, which detect a `detach` or a rounded t."""
        if not all(self(torch.zeros(()), d).isfinite().all() for d in (derivative - 1, derivative)):
            raise ArgumentError(
                "reference", f"must be finite at t=0, with its derivatives to order {derivative}"
            )
        times = torch.tensor(PROBE_TIMES)
        automatic = self(times, derivative)
        coarse, fine = (
            (self(times + step, derivative - 1) - self(times - step, derivative - 1)) / (2 * step)
            for step in FINITE_DIFFERENCE_STEPS
        )
        rounding_error = ROUNDING_TOLERANCE * self(times, derivative - 1).abs()
        tolerance = DERIVATIVE_TOLERANCE * fine.abs() + rounding_error
        has_converged = (coarse - fine).abs() <= tolerance / 10
        is_wrong = has_converged & ~((automatic - fine).abs() <= tolerance)
        if is_wrong.any():
            row, column = is_wrong.nonzero()[0].tolist()
            raise ArgumentError(
                "reference",
                f"must be differentiable by torch: at t={times[row]:g}, automatic differentiation "
                f"gives {automatic[row, column]:.6g} for derivative {derivative}, and finite "
                f"differences give {fine[row, column]:.6g}. Remove any detach() of t",
            )


def _convert_to_tensor(value: TensorLike, like: Tensor) -> Tensor:
    """Convert a function's result, stacking a list so that its entries keep their derivatives."""
    if isinstance(value, list | tuple) and value:
        return torch.stack([_convert_to_tensor(entry, like) for entry in value])
    is_tensor = isinstance(value, Tensor)
    if value is None or isinstance(value, str) or (is_tensor and value.is_complex()):
        raise ArgumentError("reference", f"must return real numbers, got {reprlib.repr(value)}")
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)
