"""Short messages for the errors that a user can correct."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rnn_track.cli.override_quoting import format_text_override
from rnn_track.config import CONF
from rnn_track.config.section import Section, find_section_class, make_section_type_error
from rnn_track.errors import Error, InputError
from rnn_track.report.summary import quote_argument
from rnn_track.validation import check_choice

EXPECTED_ERRORS = (Error, HydraException, OmegaConfBaseException, YAMLError, OSError)


def format_error(error: BaseException) -> str:
    """Return the message of `error` with its notes, and without Hydra's debugging details."""
    message = str(error)
    if not isinstance(error, Error):
        # Hydra and OmegaConf append their search path, node types and the whole command line.
        message = re.split(r"\n\s*(?:full_key:|Config search path:|To append to your)", message)[0]
        message = re.sub(
            r"^Error when parsing index: \d+, string: (.*) out of .*\n", r"\1: ", message
        )
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        if value and re.fullmatch(r"\+*[\w.]+", key, re.ASCII):
            argument = quote_argument(format_text_override(key, value))
            message = (
                f"{message.partition('\nSee https:')[0]}\nIf the value is text, write {argument}"
            )
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        message = f"{error.full_key}: {message}"
    elif isinstance(error.__cause__, OmegaConfBaseException):
        cause = str(error.__cause__).splitlines()[0].replace("in struct", "a setting")
        message = f"{message.removesuffix('.')}: {cause}"
    return "\n".join([message.strip(), *getattr(error, "__notes__", ())])


@contextmanager
def translate_composition_errors(schema: type[Section], job_code: CodeType) -> Iterator[None]:
    """Convert the built-in exceptions that Hydra raises while composing to `InputError`.

    Examples are delay=2, an invalid defaults list and an invalid launcher setting.

    Args:
        schema: The command's schema.
        job_code: The function that runs a job. An exception from inside it is not converted.
    """
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        is_from_job = any(frame.f_code is job_code for frame, _ in frames)
        if is_from_job or isinstance(error, EXPECTED_ERRORS):
            raise
        for argument in sys.argv[1:]:
            _check_group_override(schema, *argument.lstrip("+").partition("=")[::2])
        raise InputError(f"Hydra cannot use this config: {error}") from None


def _check_group_override(schema: type[Section], key: str, value: str) -> None:
    """Refuse a number or a mapping where Hydra expects an option of the config group `key`."""
    options = sorted(path.stem for path in (CONF / key).glob("*.yaml"))
    if not options or not key.isidentifier() or all(map(str.isidentifier, value.split(","))):
        return
    section = find_section_class(schema, [key])
    if section is not None and key == "delay":  # certify's section has the name of train's group
        raise make_section_type_error(key, section, value)
    check_choice(key, value, options)
