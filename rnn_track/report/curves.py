"""The norms that are stored with a run's signals."""

import numpy as np

from rnn_track.training.samples import Signals

MAX_NODE_CURVES = 8


def compute_curves(chunk: Signals) -> Signals:
    """Return |e|, |u| and ‖Ŵ‖ at each sample, and for a graph |e| and ‖Ŵ‖ of its first nodes."""
    error = chunk["plant"] - chunk["reference"]
    curves = {"error": _compute_norms(error), "effort": _compute_norms(chunk["control"])}
    if "weights" in chunk:
        curves["weight_norm"] = _compute_norms(chunk["weights"])
    if error.ndim == 3:
        curves["node_error"] = _compute_norms(error[:, :MAX_NODE_CURVES], leading_axes=2)
        node_weights = chunk["weights"][:, :MAX_NODE_CURVES]
        curves["node_weight_norm"] = _compute_norms(node_weights, leading_axes=2)
    return curves


def _compute_norms(signal: np.ndarray, leading_axes: int = 1) -> np.ndarray:
    with np.errstate(over="ignore"):  # the last samples of a diverging run
        return np.linalg.norm(signal.reshape(*signal.shape[:leading_axes], -1), axis=-1)
