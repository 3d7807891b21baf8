"""The entry "memory" of a fractional integration's snapshot."""

from typing import TypedDict

from rnn_track.solve.fractional.exponentials import compute_horizon, rescale_modes
from rnn_track.solve.state import Vector


class StoredMemory(TypedDict):
    """The memory of the components in the order of the flattened state.

    The modes lag one step behind the state, so that the last step can be undone.

    Attributes:
        time: The time up to which `modes` have integrated f.
        horizon: The unit of time of `modes`, or 0 before the first step.
        modes: Shape (fractional components, MODE_COUNT).
        origin: The state at the start time, shape (size,).
        slopes: f at the stages of the last step, shape (STAGE_COUNT, size).
        is_resolved: Whether that step met the tolerance, so that it can predict the next one.
    """

    time: float
    horizon: float
    modes: Vector
    origin: Vector
    slopes: Vector
    is_resolved: bool


def extend_horizon(memory: StoredMemory, resolution: float) -> StoredMemory:
    """Return `memory` for a run with this time `resolution`, which may end later."""
    horizon = compute_horizon(resolution)
    if not 0 < memory["horizon"] < horizon:
        return memory
    modes = rescale_modes(memory["modes"], horizon / memory["horizon"])
    return {**memory, "horizon": horizon, "modes": modes}
