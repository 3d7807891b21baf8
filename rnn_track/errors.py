"""Exceptions whose message names the cause, so that commands print them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Base class of the exceptions that rnn_track raises."""


class InputError(Error, ValueError):
    """An argument, setting or file is invalid. The message names it."""


class ArgumentError(InputError):
    """An `InputError` for one argument, whose name a caller can extend to a dotted config key.

    Args:
        argument: The argument's name, such as `rtol` or `history.0`.
        problem: The rest of the sentence, such as `must be above 0, got -1`.
    """

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument = argument
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.argument} {self.problem}"


class UnsupportedError(Error):
    """The native engine cannot compile this function. The message is a one-line reason."""


class DivergenceError(Error, RuntimeError):
    """The integration failed: the state became unbounded, or the equation is too stiff.

    Attributes:
        time: The last time reached.
        name: The failing entry of a named state, or None.
        index: The failing component within that entry.
        partial: The outputs computed before the failure.
    """

    time: float
    name: str | None
    index: tuple[int, ...]
    partial: Any


@contextmanager
def prefix_errors(key: str, *arguments: str) -> Iterator[None]:
    """Name the config key in each `InputError` raised inside the context.

    Args:
        key: The dotted key, such as `solver`.
        arguments: The names directly under `key`. An `ArgumentError` for one of them becomes
            `solver.rtol must ...`. Any other error becomes `solver: ...`.
    """
    try:
        yield
    except InputError as error:
        if isinstance(error, ArgumentError) and error.argument.partition(".")[0] in arguments:
            raise ArgumentError(f"{key}.{error.argument}", error.problem) from None
        raise InputError(f"{key}: {error}") from None
