"""Field types of the schemas. They call `rnn_track.validation`, as constructors do."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from rnn_track.errors import ArgumentError
from rnn_track.validation import (
    check_choice,
    check_float,
    check_integer,
    check_path,
    check_tensor,
    check_type,
)


def make_validator(check: Callable[..., Any], *arguments: Any, **bounds: Any) -> PlainValidator:
    """Return a validator that applies `check(name, value, ...)`. The schema supplies the name."""
    return PlainValidator(lambda value: check("", value, *arguments, **bounds))


def make_choice_validator(*options: str) -> PlainValidator:
    """Return a validator that accepts the strings in `options`."""
    return make_validator(check_choice, options)


def _check_numbers(name: str, value: Any, **bounds: float) -> Any:
    check_tensor(name, value, None, **bounds)
    return value


def _check_unbounded_float(name: str, value: Any) -> float:
    return value if value == float("inf") else check_float(name, value, minimum=0)


def _check_path_text(name: str, value: Any) -> str:
    check_path(name, value)
    return str(value)


def _check_mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(name, f"must be a mapping of settings, got {reprlib.repr(value)}")
    return dict(value)


Boolean = Annotated[bool, make_validator(check_type, bool)]
String = Annotated[str, make_validator(check_type, str)]
PathText = Annotated[str, make_validator(_check_path_text)]
Float = Annotated[float, make_validator(check_float)]
NonNegativeFloat = Annotated[float, make_validator(check_float, minimum=0)]
NonNegativeOrInfinite = Annotated[float, make_validator(_check_unbounded_float)]
PositiveFloat = Annotated[float, make_validator(check_float, exclusive_minimum=0)]
NonNegativeInteger = Annotated[int, make_validator(check_integer, 0)]
PositiveInteger = Annotated[int, make_validator(check_integer)]
Seed = Annotated[int, make_validator(check_integer, 0, 2**62)]  # commands add offsets to it
Numbers = Annotated[Any, make_validator(_check_numbers)]  # a number or nested lists, unchanged
NonNegativeNumbers = Annotated[Any, make_validator(_check_numbers, minimum=0)]
# The arguments of a `_target_` or of a function, whose signature defines the valid keys.
Arguments = Annotated[dict[str, Any], make_validator(_check_mapping)]
