"""The stored form of an integration: plain values and arrays, independent of memory layout.

Both engines write these entries, whose keys are part of the checkpoint format. A state is a dict
of arrays by part name.

    equation      the settings that must be equal for a run to resume
    time, steps   the end of the last accepted step, and the number of accepted steps
    step          the size proposed for the next step
    last_output   the last output time, which lies within the last step
    state, slope  at `time`; the slope is None if it is not yet evaluated, as after a jump
    past          `StoredSteps` that cover the longest lag
    tolerance     the atol and phase of each component; release 0.1.0 had only a scalar atol
    breakpoints   the breakpoints located so far
    events        if there are any: the cells of `EventState`, and the log of recent firings
    memory        only with a fractional order: see `fractional.snapshot`
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from rnn_track.errors import InputError
from rnn_track.solve.equation import Equation
from rnn_track.solve.events import describe_event
from rnn_track.solve.state import StateLayout, Vector

type Snapshot = dict[str, Any]


class StoredSteps(TypedDict):
    """On step n, x(t) = Σₚ θᵖ terms[name][n, p], with θ = (t − start[n]) · rate[n]."""

    start: Vector
    end: Vector
    rate: Vector
    terms: dict[str, Vector]


def get_part_names(layout: StateLayout) -> list[str]:
    """Return the parts' keys in a snapshot. An unnamed state has the key "x"."""
    return ["x" if name is None else name for name in layout.names]


def split_into_named_parts(layout: StateLayout, flat: Vector) -> dict[str, Vector]:
    """Split the last axis of `flat`, a flattened state, into its parts."""
    parts = np.split(flat, np.cumsum(layout.sizes[:-1], dtype=int), axis=-1)
    return dict(zip(get_part_names(layout), parts, strict=True))


def concatenate_parts(layout: StateLayout, parts: Mapping[str, Vector]) -> Vector:
    """Invert `split_into_named_parts`."""
    return np.concatenate([parts[name] for name in get_part_names(layout)], axis=-1)


def describe_equation(equation: Equation, engine: str) -> dict[str, Any]:
    """Return the entry "equation" of a snapshot."""
    settings = equation.settings
    layout = equation.layout
    return {
        "engine": engine,
        "method": settings.tableau.name,
        **{name: getattr(settings, name) for name in ("step_size", "rtol", "atol", "seed")},
        **({"fractional_order": settings.fractional_order} if settings.is_fractional else {}),
        "start": equation.start,
        "events": [describe_event(event) for event in settings.events],
        "state": dict(zip(get_part_names(layout), layout.sizes, strict=True)),
    }


def check_compatibility(snapshot: Snapshot, equation: Equation, engine: str) -> None:
    """Raise `InputError` unless an integration of `equation` can resume from `snapshot`."""
    for name, current in describe_equation(equation, engine).items():
        if name == "atol" and current is None and "tolerance" not in snapshot:
            continue  # a run of release 0.1.0 keeps its own default
        if (saved := {"events": [], **snapshot["equation"]}[name]) != current:
            raise InputError(
                f"{name} was {saved!r:.200} in the saved run, and is {current!r:.200} now"
            )
    if snapshot["time"] > equation.end:
        raise InputError(
            f"the saved run is at t={snapshot['time']:g}, after the end time {equation.end:g}"
        )
