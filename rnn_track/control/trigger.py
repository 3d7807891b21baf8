"""Event-triggered updates of a held input. docs/event-triggered.md has the analysis."""

import torch
from torch import Tensor, nn

from rnn_track.control.inputs import StateDict
from rnn_track.validation import check_type, make_buffer

HELD_STATES = "held input", "held error", "update time", "update count"


class Trigger(nn.Module):
    """Holds u from the update at tₖ until |e(t) − e(tₖ)| ≥ δ + σ|e(t)|, for the measured error e.

    Consecutive updates are at least `min_interval` apart, which excludes Zeno behaviour for any
    plant and noise. With `min_interval` equal to `max_interval`, the updates are periodic.

    Args:
        threshold: δ, above 0, in the units of e.
        relative_threshold: σ, from 0 to 1.
        min_interval: The shortest time between updates, above 0.
        max_interval: The longest. Without it, a constant error would never be corrected.
        baseline: Whether a `Run` also searches for the equally accurate periodic loop.
    """

    def __init__(
        self,
        threshold: float = 0.01,
        relative_threshold: float = 0.0,
        min_interval: float = 0.001,
        max_interval: float = 1.0,
        baseline: bool = True,
    ) -> None:
        super().__init__()
        self.threshold = make_buffer("threshold", threshold, exclusive_minimum=0)
        self.relative_threshold = make_buffer(
            "relative_threshold", relative_threshold, minimum=0, maximum=1
        )
        self.min_interval = make_buffer("min_interval", min_interval, exclusive_minimum=0)
        self.max_interval = make_buffer(
            "max_interval", max_interval, minimum=self.min_interval.item()
        )
        self.baseline = check_type("baseline", baseline, bool)

    def make_initial_state(self, u: Tensor, error: Tensor, start_time: Tensor | float) -> StateDict:
        """Return the `HELD_STATES` before the first update, in the shapes of `u` and `error`."""
        zero = error.new_zeros(1)
        values = torch.zeros_like(u), torch.zeros_like(error), zero + start_time, zero
        return dict(zip(HELD_STATES, values, strict=True))

    def compute_condition(self, t: Tensor, state: StateDict, error: Tensor) -> Tensor:
        """Return a scalar that is negative until the next update is due."""
        deviation = torch.linalg.vector_norm(error - state["held error"])
        bound = self.threshold + self.relative_threshold * torch.linalg.vector_norm(error)
        elapsed_time = t - state["update time"][0]
        threshold_condition = torch.minimum(deviation - bound, elapsed_time - self.min_interval)
        return torch.maximum(threshold_condition, elapsed_time - self.max_interval)

    def compute_update(self, t: Tensor, state: StateDict, u: Tensor, error: Tensor) -> StateDict:
        """Return the `HELD_STATES` after an update to the input `u`."""
        values = u, error, t.reshape(1), state["update count"] + 1
        return dict(zip(HELD_STATES, values, strict=True))
