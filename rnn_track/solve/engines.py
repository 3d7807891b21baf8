"""Choose the engine for an equation."""

import logging
from collections.abc import Callable

from rnn_track.errors import UnsupportedError
from rnn_track.solve.eager import EagerIntegration
from rnn_track.solve.eager_radau import EagerRadauIntegration
from rnn_track.solve.equation import Equation
from rnn_track.solve.fractional.eager_engine import EagerFractionalIntegration
from rnn_track.solve.integration import Integration
from rnn_track.solve.native.compile import KernelCache

_logger = logging.getLogger("rnn_track")


class EngineSelector:
    """Creates the integrations of one function, and keeps its compiled code between them.

    Args:
        subject: The function's name in messages.
    """

    def __init__(self, subject: str = "func") -> None:
        self.kernel_cache = KernelCache()
        self._subject = subject
        self._fallback_reason = ""

    def create_integration(self, equation: Equation) -> Integration:
        """Return an integration on the engine that `equation.settings` selects."""
        eager_class: Callable[[Equation], Integration] = EagerIntegration
        if equation.settings.is_fractional:
            eager_class = EagerFractionalIntegration
        elif equation.settings.tableau.is_implicit:
            eager_class = EagerRadauIntegration
        return self._try_native_engine(equation) or eager_class(equation)

    def _try_native_engine(self, equation: Equation) -> Integration | None:
        """Return a native integration, or None to fall back to torchdiffeq."""
        engine = equation.settings.engine
        if engine == "torchdiffeq":
            return None
        try:
            return self.kernel_cache.create_integration(equation)
        except UnsupportedError as error:
            subject = self._subject
            if engine == "native":
                raise UnsupportedError(
                    f"The native engine cannot run {subject}: {error}."
                ) from error
            if str(error) != self._fallback_reason:
                self._fallback_reason = str(error)
                _logger.warning("Using the slower torchdiffeq engine for %s: %s.", subject, error)
            return None
