"""Ensembles: many integrations of one function that differ in history, parameters or seed."""

import logging
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, DivergenceError, InputError
from rnn_track.mappings import iterate_leaves, map_leaves
from rnn_track.runtime import get_cpu_count
from rnn_track.solve.state import State, convert_to_tensor, format_part_name
from rnn_track.validation import check_choice, check_integer

MAX_MEMBERS = 10_000_000
MAX_THREADS = 1024
DEVICES = ("cpu", "cuda")

_logger = logging.getLogger("rnn_track")


@dataclass(frozen=True)
class Ensemble:
    """The values that differ between the members of an ensemble.

    The function is written for one member. Each value here has a leading member axis.

    Args:
        histories: Whether `history` (unless it is a function) and `x0` have a member axis.
        parameters: Values for parameters and buffers of `func`, by dotted name. Each has shape
            (members, *tensor.shape), or (members,) to fill the tensor with one number.
        seeds: The seeds of an Itô equation, shape (members,).
        device: "cpu", or "cuda" for one member per GPU thread. All tensors stay on the CPU.
        threads: The number of CPU threads. The default is one per core.
    """

    histories: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)
    seeds: Any = None
    device: str = "cpu"
    threads: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.histories, bool):
            raise ArgumentError(
                "histories", f"must be True or False, got {reprlib.repr(self.histories)}"
            )
        if not isinstance(self.parameters, Mapping):
            raise ArgumentError(
                "parameters", f"must be a dict of dotted names, got {reprlib.repr(self.parameters)}"
            )
        check_choice("device", self.device, DEVICES)
        if self.threads is not None:
            check_integer("threads", self.threads, maximum=MAX_THREADS)


class Member(NamedTuple):
    """The result of one member of an ensemble.

    Attributes:
        number: The member's index in the ensemble.
        outputs: Shape (len(t), *x.shape), or a dict of such tensors. NaN after a divergence.
        error: The `DivergenceError` if the member diverged, or else None.
    """

    number: int
    outputs: State
    error: DivergenceError | None = None


class MemberResults(NamedTuple):
    """The stacked outputs of members that finished together, or of one member that diverged."""

    indices: Sequence[int]
    outputs: State
    error: DivergenceError | None = None

    def iterate_members(self) -> Iterator[Member]:
        for row, index in enumerate(self.indices):
            yield Member(index, _select_member(self.outputs, row), self.error)


def run_member(index: int, solve: Callable[[], State], time_count: int) -> MemberResults:
    """Call `solve` for member `index`. If it diverges, pad its outputs to `time_count` with NaN."""

    def pad_with_nan(rows: Tensor) -> Tensor:
        padding = rows.new_full((time_count - len(rows), *rows.shape[1:]), torch.nan)
        return torch.cat([rows, padding])[None]

    try:
        with annotate_member_error(index):
            return MemberResults([index], map_leaves(lambda rows: rows[None], solve()))
    except DivergenceError as error:
        outputs = map_leaves(pad_with_nan, error.partial)
        return MemberResults([index], outputs, error.with_traceback(None))


def stack_outputs(results: Iterable[MemberResults], member_count: int) -> State:
    """Return all members' outputs in order, and log one warning for those that diverged."""
    stacked = None
    errors = {}
    for indices, outputs, error in results:
        if stacked is None:
            stacked = map_leaves(
                lambda part: part.new_empty(member_count, *part.shape[1:]), outputs
            )
        for destination, part in zip(iterate_leaves(stacked), iterate_leaves(outputs), strict=True):
            destination[torch.as_tensor(np.asarray(indices))] = part
        if error:
            errors[indices[0]] = error
    if errors:
        first_index = min(errors)
        message = "%d of %d members diverged. The first is member %d: %s"
        _logger.warning(message, len(errors), member_count, first_index, errors[first_index])
    return stacked


@contextmanager
def annotate_member_error(index: int) -> Iterator[None]:
    """Add the member's index to each `InputError` raised inside the context."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Member {index} of the ensemble: {error}") from error


class EnsembleInputs:
    """The per-member values of an `Ensemble`, validated against the function and the history."""

    def __init__(self, ensemble: Ensemble, func: Any, history: Any, x0: State | None) -> None:
        if not isinstance(ensemble, Ensemble):
            raise ArgumentError("ensemble", f"must be an Ensemble, got {reprlib.repr(ensemble)}")
        self.device = ensemble.device
        self.thread_count = ensemble.threads or get_cpu_count()
        # A history that is also a tensor of `func` must not be replaced by a member's value.
        history = map_leaves(Tensor.detach, history, Tensor)
        self._func = func
        self._history = history
        self._x0 = x0
        self._member_counts: dict[str, int] = {}

        self.histories = None
        self.initial_states = None
        if ensemble.histories and not callable(history):
            self.histories = self._check_stacked_state("history", history)
        if ensemble.histories and x0 is not None:
            self.initial_states = self._check_stacked_state("x0", x0)
        self.seeds = None if ensemble.seeds is None else self._check_seeds(ensemble.seeds)
        self.original_tensors = {name: _get_tensor(func, name) for name in ensemble.parameters}
        self.parameters = {
            name: self._check_parameter(name, value) for name, value in ensemble.parameters.items()
        }

        if not self._member_counts:
            raise ArgumentError("ensemble", "must vary the histories, parameters or seeds")
        if len(set(self._member_counts.values())) != 1:
            counts = ", ".join(f"{name} has {count}" for name, count in self._member_counts.items())
            raise ArgumentError("ensemble", f"must have one member count, but {counts}")
        self.member_count = next(iter(self._member_counts.values()))
        if not 0 < self.member_count <= MAX_MEMBERS:
            raise ArgumentError(
                "ensemble", f"must have 1 to {MAX_MEMBERS:,} members, got {self.member_count:,}"
            )

    def get_history(self, index: int) -> Any:
        return self._history if self.histories is None else _select_member(self.histories, index)

    def get_x0(self, index: int) -> State | None:
        if self.initial_states is None:
            return self._x0
        return _select_member(self.initial_states, index)

    def call_with_parameters(self, index: int, callback: Callable[[], State]) -> State:
        """Return `callback()`, evaluated while `func` holds the parameters of member `index`."""
        if not self.parameters:
            return callback()
        tensors = {f"func.{name}": rows[index].clone() for name, rows in self.parameters.items()}
        return torch.func.functional_call(_CallbackModule(self._func), tensors, callback)

    def _check_stacked_tensor(self, name: str, value: Any) -> Tensor:
        """Return `value` as a tensor with a member axis, and record that axis's length."""
        tensor = convert_to_tensor(value, name).detach()
        if not tensor.ndim:
            raise ArgumentError(name, "must have a leading axis of members in an ensemble")
        self._member_counts[name] = len(tensor)
        return tensor

    def _check_stacked_state(self, name: str, state: State) -> State:
        if not isinstance(state, Mapping):
            return self._check_stacked_tensor(name, state)
        return {
            key: self._check_stacked_tensor(format_part_name(name, key), part)
            for key, part in state.items()
        }

    def _check_seeds(self, value: Any) -> Tensor:
        seeds = self._check_stacked_tensor("seeds", value)
        is_integer = not seeds.is_floating_point() and seeds.dtype != torch.bool
        if not is_integer or seeds.ndim > 1 or (seeds < 0).any():
            raise ArgumentError("ensemble.seeds", "must be a list of non-negative integers")
        return seeds

    def _check_parameter(self, name: str, value: Any) -> Tensor:
        original = self.original_tensors[name]
        values = self._check_stacked_tensor(name, value)
        argument = f"ensemble.parameters[{name!r}]"
        if values.ndim == 1:  # one number per member fills the whole tensor
            values = values.reshape(-1, *[1] * original.ndim).expand(-1, *original.shape)
        if values.shape[1:] != original.shape:
            expected = ", ".join(["members", *map(str, original.shape)])
            raise ArgumentError(
                argument, f"must have shape ({expected}), got {tuple(values.shape)}"
            )
        if values.is_floating_point() and not original.is_floating_point():
            raise ArgumentError(argument, f"must have dtype {original.dtype}, got {values.dtype}")
        return values.to(original)


class _CallbackModule(nn.Module):
    """Lets `functional_call` replace the tensors of `func` for the duration of any callback."""

    def __init__(self, func: nn.Module) -> None:
        super().__init__()
        self.func = func

    def forward(self, callback: Callable[[], State]) -> State:
        return callback()


def _select_member(stacked: State, index: int) -> State:
    return map_leaves(lambda part: part[index], stacked)


def _get_tensor(func: Any, name: str) -> Tensor:
    """Return the parameter or buffer of `func` with the dotted `name`."""
    if not isinstance(func, nn.Module):
        raise ArgumentError("func", "must be an nn.Module if ensemble.parameters is given")
    tensors = dict[str, Tensor](func.named_parameters(remove_duplicate=False))
    tensors |= func.named_buffers(remove_duplicate=False)
    if name not in tensors:
        raise ArgumentError(
            "func", f"has no parameter or buffer {name!r}. It has {', '.join(tensors):.300}"
        )
    return tensors[name]
