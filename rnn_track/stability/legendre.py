"""Identities for the Legendre moments of a signal s over a segment of the history.

On a segment of length ℓ the moments are Ωₖ = (1/ℓ)∫Lₖs, where Lₖ is the Legendre polynomial that is
1 at the newer end and (−1)ᵏ at the older one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rnn_track.stability.lmi import LinearExpression


class LegendreSegment(NamedTuple):
    """The values of s at the two ends of a segment, and its moments Ωₖ."""

    newer: LinearExpression
    older: LinearExpression
    moments: Sequence[LinearExpression]

    def project_derivative(self, k: int) -> LinearExpression:
        """Return Γₖ = ∫Lₖṡ, by integration by parts. It needs the moments below k."""
        result = self.newer - (-1.0) ** k * self.older
        for i in range(k - 1, -1, -2):
            result -= 2.0 * (2 * i + 1) * self.moments[i]
        return result

    def differentiate_moment(self, k: int, speed: float, length_rate: float) -> LinearExpression:
        """Return d(ℓΩₖ)/dt, if the older end moves at `speed` and ℓ̇ = `length_rate`."""
        dilation = self.newer - float(k) * self.moments[k]
        for i in range(k):
            dilation -= (2.0 * i + 1) * self.moments[i]
        return speed * self.project_derivative(k) + length_rate * dilation
