"""Experiments described by a config: closed loops, runs, ensembles, tuning and comparisons."""

from rnn_track.experiment.builder import build_loop

__all__ = ["build_loop"]
