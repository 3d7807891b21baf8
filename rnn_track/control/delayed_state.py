"""A named state and its history, shifted by a constant delay."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from rnn_track.solve import Past


class DelayedState(Mapping[str, Tensor]):
    """The state at t − `delay`. An entry is read on first use, so the others need no history.

    Args:
        names: The entries of the state.
        past: The past of the named state at t.
        delay: A scalar.
    """

    def __init__(self, names: Collection[str], past: Past, delay: Tensor) -> None:
        self._names = names
        self._past: Any = past
        self._delay = delay
        self._cache: dict[str, Tensor] = {}

    def read_past(self, lag: Any, index: Tensor | None = None) -> Any:
        """Return the state at t − delay − lag. This is the `past` of time t − delay."""
        return self._past(self._delay + lag, index=index)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._cache:
            self._cache[name] = self._past(self._delay)[name]
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __or__(self, entries: Mapping[str, Tensor]) -> DelayedState:
        merged = DelayedState(dict.fromkeys([*self._names, *entries]), self._past, self._delay)
        merged._cache = {**self._cache, **entries}
        return merged
