"""The `past` argument of a vector field, which returns delayed states."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.solve.state import State, StateLayout, convert_to_tensor

type Past = Callable[..., State]
"""`past(lag, index=None)` returns x(t − lag), of shape (*lag.shape, *x.shape).

With `index`, it returns x[index] with each entry at its own lag. `lag` and `index` broadcast.
`past.derivative(lag, index=None)` returns ẋ(t − lag) likewise. One such call is a lookup.
"""

type PastReader = Callable[[int, Tensor, Tensor | None], Tensor]
"""An engine's lookup function, `reader(part, lag, index)`. `index` has the shape of `lag`.

For a state of n parts, `part` = n + i selects the derivative of part i.
"""


def make_past(layout: StateLayout, reader: PastReader) -> Past:
    """Return the user-facing `past`, which validates its arguments and calls `reader`."""

    past: Any = _make_lookup(layout, reader, 0)
    past.derivative = _make_lookup(layout, reader, len(layout.names))
    return past


def read_part(layout: StateLayout, past: Any, part: int, lag: Tensor, index: Tensor | None) -> Any:
    """Invert `make_past`: return the result of its `reader` for `part`."""
    is_derivative, part = divmod(part, len(layout.names))
    delayed = (past.derivative if is_derivative else past)(lag, index)
    return delayed[layout.names[part]] if layout.is_named else delayed


def _make_lookup(layout: StateLayout, reader: PastReader, first_part: int) -> Past:
    def past(lag: Any, index: Any = None) -> State:
        lag = convert_to_tensor(lag, "the lag of past").double()
        if index is not None:
            index = convert_to_tensor(index, "the index of past")
            lag, index = _broadcast_lag_and_index(lag, index)

        def read_checked(part: int) -> Tensor:
            if index is not None and not layout.shapes[part]:
                raise InputError("past got an index, but the state is a scalar")
            return reader(first_part + part, lag, index)

        return _LazyDelayedState(layout, read_checked) if layout.is_named else read_checked(0)

    return past


def _broadcast_lag_and_index(lag: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    if index.is_floating_point() or index.dtype == torch.bool:
        raise InputError(f"past needs an integer index, got {index.dtype}")
    try:
        return torch.broadcast_tensors(lag, index.long())
    except RuntimeError as error:
        raise InputError(
            f"past got a lag of shape {tuple(lag.shape)} and an index of shape "
            f"{tuple(index.shape)}, which do not broadcast"
        ) from error


class _LazyDelayedState(Mapping[str | None, Tensor]):
    """A named delayed state that reads a part on access, so unread parts need no stored history."""

    def __init__(self, layout: StateLayout, read_part: Callable[[int], Tensor]) -> None:
        self._part_indices = {name: part for part, name in enumerate(layout.names)}
        self._read_part = read_part

    def __getitem__(self, name: str | None) -> Tensor:
        return self._read_part(self._part_indices[name])

    def __contains__(self, name: object) -> bool:
        return name in self._part_indices

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._part_indices)

    def __len__(self) -> int:
        return len(self._part_indices)
