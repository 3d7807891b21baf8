"""Divergence detection and stability margins of a closed loop. See docs/margins.md."""

from rnn_track.analysis.divergence import detect_divergence
from rnn_track.analysis.margins import DelayMargin, compute_delay_margin

__all__ = ["DelayMargin", "compute_delay_margin", "detect_divergence"]
