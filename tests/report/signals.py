"""Synthetic signals whose metrics are known in closed form."""

import numpy as np

TIMES = np.arange(2001) / 100


def make_signals(error, **extra_signals):
    """Return signals with |e| = `error`, |u| = 5 and ‖Ŵ‖ = 2t."""
    zeros = np.zeros((len(TIMES), 2))
    return {
        "t": TIMES,
        "plant": error[:, None] * [0.6, 0.8],
        "reference": zeros,
        "control": zeros + np.array([3.0, 4.0]),
        "weights": np.broadcast_to(TIMES[:, None, None], (len(TIMES), 2, 2)),
        **extra_signals,
    }


def split_into_chunks(signals):
    for rows in np.split(np.arange(len(TIMES)), [2, 7, 500, 1999]):
        yield {name: signal[rows] for name, signal in signals.items()}
