"""The base classes of the schemas, which report each error under its dotted key."""

import difflib
import reprlib
import typing
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError
from pydantic_core import ErrorDetails

from rnn_track.errors import ArgumentError, InputError
from rnn_track.typing import Config


class Section(BaseModel):
    """A group of settings. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def get_options(self) -> dict[str, Any]:
        """Return the keys that the config sets, as keyword arguments.

        Unset keys are omitted, so the callee's parameter defaults apply.
        """
        return {name: value for name, value in self if name in self.model_fields_set}

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the names of the settings."""
        return list(cls.model_fields)


class RootConfig(Section):
    """The whole config of a command."""

    # Top-level keys that shipped files define only for interpolation.
    VARIABLES: ClassVar[tuple[str, ...]] = ()

    _source: dict[str, Any] = PrivateAttr()

    @property
    def source(self) -> dict[str, Any]:
        """The mapping that was parsed. Runs store it, and overrides apply to it."""
        return self._source

    @classmethod
    def from_mapping(cls, config: Config, ignored_keys: Iterable[str] = ()) -> Self:
        """Validate a resolved config that contains no sweeps.

        Args:
            config: Nested mappings, as `rnn_track.cli.plain` returns them.
            ignored_keys: Top-level keys that belong to another schema.

        Raises:
            InputError: For the first invalid setting. The message names its dotted key.
        """
        ignored = {*ignored_keys, *cls.VARIABLES} - cls.model_fields.keys()
        try:
            parsed = cls.model_validate({k: v for k, v in config.items() if k not in ignored})
        except ValidationError as error:
            # A misspelled key explains a missing one, so it is reported first.
            detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            raise _convert_error(cls, detail) from None
        parsed._source = dict(config)
        return parsed


def make_unknown_key_error(section_key: str, name: object, names: Iterable[str]) -> InputError:
    """Return the error for the unknown key `name`, with the closest of the valid `names`.

    Args:
        section_key: The dotted key of the section, or "" at the top level.
        name: The unknown key.
        names: The valid keys of the section.
    """
    names = list(names)
    prefix = f"{section_key}." if section_key else ""
    section_name = section_key.rpartition(".")[2] or "command"
    if matches := difflib.get_close_matches(str(name), names, 1):
        hint = f"Did you mean {prefix}{matches[0]}?"
    else:
        hint = f"It takes: {', '.join(names) or 'none'}"
    return ArgumentError(f"{prefix}{name}", f"is not a setting of this {section_name}. {hint}")


def find_section_class(schema: type[Section], path: Iterable[str]) -> type[Section] | None:
    """Return the class of the section at `path` in `schema`, or None if that is no section."""
    for name in path:
        annotation = schema.model_fields[name].annotation if name in schema.model_fields else None
        for candidate in (annotation, *typing.get_args(annotation)):
            if isinstance(candidate, type) and issubclass(candidate, Section):
                schema = candidate
                break
        else:
            return None
    return schema


def make_section_type_error(key: str, section: type[Section], value: Any) -> InputError:
    """Return the error for a `value` that is not a mapping, where `section` is expected."""
    keys = ", ".join(f"{key}.{name}" for name in section.list_keys())
    return ArgumentError(key, f"has the settings {keys}, got {reprlib.repr(value)}")


def _convert_error(schema: type[Section], detail: ErrorDetails) -> InputError:
    path = [str(part) for part in detail["loc"]]
    key = ".".join(path)
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, ArgumentError):
        return ArgumentError(".".join(filter(None, [key, cause.argument])), cause.problem)
    if isinstance(cause, InputError):
        return cause
    if detail["type"] == "missing":
        return ArgumentError(key, "is missing: set it, and do not delete it")
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        parent = find_section_class(schema, path[:-1]) or Section
        return make_unknown_key_error(".".join(path[:-1]), path[-1], parent.list_keys())
    return make_section_type_error(
        key, find_section_class(schema, path) or Section, detail["input"]
    )
