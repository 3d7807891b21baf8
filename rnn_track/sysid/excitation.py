"""Tests of whether the inputs of a log excite the plant enough to identify it."""

import numpy as np

from rnn_track.errors import InputError
from rnn_track.sysid.records import Log
from rnn_track.typing import Array


def check_excitation(log: Log) -> None:
    """Raise `InputError` if `log` has inputs and all of them are constant."""
    if log.inputs and log.records and not np.ptp(log.u, axis=0).any():
        levels = ", ".join(f"{level:g}" for level in log.u[0])
        raise InputError(
            f"Input {', '.join(log.inputs)} is constant at {levels} in the training data. It does "
            "not excite the plant, which therefore cannot be identified. Log the plant before and "
            "after steps of the input."
        )


def get_excitation_warnings(log: Log) -> list[str]:
    """Return a warning for each way in which the inputs excite the plant poorly."""
    warnings = []
    varies = np.ptp(log.u, axis=0) > 0
    for j, name in enumerate(log.inputs):
        step_count = sum(np.count_nonzero(np.diff(record.u[:, j])) for record in log.records)
        if not varies[j]:
            warnings.append(f"Input {name} is constant, so its effect is not identified.")
        elif step_count <= 2 and len(log.records) <= 2:
            warnings.append(
                f"Input {name} excites the plant poorly: it has only one step or two. The model is "
                "valid only for similar steps."
            )
        elif sinusoid_count := count_sinusoids(max(log.records, key=len).u[:, j]):
            noun = "frequency" if sinusoid_count == 1 else "frequencies"
            warnings.append(
                f"Input {name} excites the plant poorly: it has only {sinusoid_count} {noun}. The "
                "model is not valid at other frequencies."
            )
    if varies.sum() > 1 and np.linalg.eigvalsh(np.corrcoef(log.u[:, varies].T))[0] < 0.01:
        warnings.append("The inputs are nearly collinear, so their effects cannot be separated.")
    return warnings


def count_sinusoids(u: Array) -> int:
    """Return the number of sinusoids of which `u` consists if it is at most three, or else 0."""
    power = np.abs(np.fft.rfft((u - u.mean()) * np.blackman(len(u)))) ** 2
    total_power = power.sum()
    for count in range(1, 4):
        peak = int(power.argmax())
        if peak < 4:  # a slow drift or a few steps, which the Blackman window cannot resolve
            return 0
        power[peak - 3 : peak + 4] = 0
        if power.sum() < 1e-3 * total_power:
            return count
    return 0
