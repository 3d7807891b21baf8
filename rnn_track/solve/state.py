"""Conversion between a user's state (a tensor or a dict of tensors) and a list of its parts."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnn_track.compiler.torch_internals import disable_function_modes
from rnn_track.errors import ArgumentError

type Vector = NDArray[np.float64]

type State = Any
"""A tensor or a dict of tensors. Only the caller knows which."""

MAX_ELEMENTS = 2**30  # of one argument, and of the outputs of one call: 8 GiB
MAX_STATE_SIZE = 2**26  # a step holds 16 copies of the state


def convert_to_tensor(value: Any, argument: str) -> Tensor:
    """Return a tensor, number, array or nested list as a real tensor.

    Unlike `check_tensor`, this keeps the dtype and the autograd graph and reads no values, so it
    can run inside a trace. Errors call the value `argument`.
    """
    if isinstance(value, range | np.ndarray):  # these can be huge without occupying memory
        check_element_count(len(value) if isinstance(value, range) else value.size, argument)
    try:
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            value = torch.stack([convert_to_tensor(item, argument).double() for item in value])
        elif not isinstance(value, Tensor):
            value = torch.tensor(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            argument, f"must be a tensor or numbers, got {reprlib.repr(value)}"
        ) from error
    with disable_function_modes():  # these checks are not part of the user's function
        if value.is_complex():
            raise ArgumentError(argument, "must be real: stack its real and imaginary parts")
        if value.layout != torch.strided or value.is_meta:
            raise ArgumentError(argument, "must be a dense tensor that holds data")
        if isinstance(element_count := value.numel(), int):
            check_element_count(element_count, argument)
    return value


def check_element_count(
    count: int, argument: str, maximum: int = MAX_ELEMENTS, advice: str = ""
) -> None:
    """Raise `ArgumentError`, with `advice` appended, if `count` exceeds `maximum`."""
    if count > maximum:
        raise ArgumentError(
            argument, f"would have {count:,} elements, above the limit of {maximum:,}{advice}"
        )


@dataclass(frozen=True)
class StateLayout:
    """The names and shapes of a state's parts. A plain tensor is one part with the name None."""

    names: tuple[str | None, ...]
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def from_state(state: State, argument: str) -> StateLayout:
        """Return the layout of `state`. Errors call the value `argument`."""
        parts = _convert_parts(state, argument)
        if not parts:
            raise ArgumentError(argument, "must not be an empty dict")
        for name, part in parts.items():
            if part.numel() == 0:
                raise ArgumentError(format_part_name(argument, name), "has no elements")
        layout = StateLayout(tuple(parts), tuple(tuple(part.shape) for part in parts.values()))
        check_element_count(layout.total_size, argument, MAX_STATE_SIZE)
        return layout

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def total_size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_named(self) -> bool:
        return self.names != (None,)

    def split_state(self, state: State, argument: str, *, broadcast: bool = False) -> list[Tensor]:
        """Return the float64 parts of `state`. With `broadcast`, a scalar fills a whole part."""
        if broadcast and not isinstance(state, Mapping):
            state = self.join_parts([state] * len(self.names))
        named_parts = _convert_parts(state, argument)
        if set(named_parts) != set(self.names):
            expected = _describe_structure(self.names)
            actual = _describe_structure(named_parts)
            raise ArgumentError(argument, f"must be {expected} like the state, got {actual}")
        parts = []
        for name, shape in zip(self.names, self.shapes, strict=True):
            part = named_parts[name].double()
            if part.shape != shape:
                if part.numel() != 1 or not (broadcast or math.prod(shape) == 1):
                    raise ArgumentError(
                        format_part_name(argument, name),
                        f"must have the state's shape {shape}, got {tuple(part.shape)}. "
                        "The state takes its shape from x0, or else from history.",
                    )
                part = part.reshape(()).expand(shape)
            parts.append(part)
        return parts

    def update_parts(self, parts: Sequence[Tensor], update: State, argument: str) -> list[Tensor]:
        """Return `parts` with those in `update` replaced. A scalar fills a whole part."""
        if not self.is_named:
            return self.split_state(update, argument, broadcast=True)
        if not isinstance(update, Mapping):
            raise ArgumentError(
                argument, f"must be a dict like the state, got {type(update).__name__}"
            )
        state = {**self.join_parts(parts), **update}
        pairs = zip(
            self.names, parts, self.split_state(state, argument, broadcast=True), strict=True
        )
        return [new if name in update else old for name, old, new in pairs]

    def join_parts(self, parts: Sequence[Tensor]) -> State:
        """Invert `split_state`."""
        return dict(zip(self.names, parts, strict=True)) if self.is_named else parts[0]

    def unflatten_parts(self, flat: Tensor) -> list[Tensor]:
        """Split `flat`, shape (..., total_size), into parts of shape (..., *shape)."""
        chunks = flat.split(self.sizes, dim=-1) if len(self.names) > 1 else [flat]
        batch_shape = flat.shape[:-1]
        pairs = zip(chunks, self.shapes, strict=True)
        return [chunk.reshape((*batch_shape, *shape)) for chunk, shape in pairs]

    def locate_component(self, flat_index: int) -> tuple[str | None, tuple[int, ...]]:
        """Convert `flat_index`, in the flattened state, to a part name and an index in the part."""
        part = int(np.searchsorted(np.cumsum(self.sizes), flat_index, side="right"))
        index = np.unravel_index(flat_index - sum(self.sizes[:part]), self.shapes[part])
        return self.names[part], tuple(map(int, index))


def flatten_parts(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def get_result_dtypes(state: State) -> list[torch.dtype]:
    """Return the result dtype of each part of `state`: the part's dtype, or float64 if integer."""
    parts = _convert_parts(state, "the state").values()
    return [part.dtype if part.is_floating_point() else torch.float64 for part in parts]


def format_part_name(argument: str, name: str | None) -> str:
    """Return a part's name for error messages, such as `history['level']`."""
    return argument if name is None else f"{argument}[{name!r}]"


def _convert_parts(state: State, argument: str) -> dict[str | None, Tensor]:
    items = state.items() if isinstance(state, Mapping) else [(None, state)]
    return {name: convert_to_tensor(part, format_part_name(argument, name)) for name, part in items}


def _describe_structure(names: Iterable[str | None]) -> str:
    return "one tensor" if list(names) == [None] else f"a dict of {sorted(map(str, names))}"
