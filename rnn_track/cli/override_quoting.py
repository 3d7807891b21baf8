"""Quote the values on a command line that Hydra's override grammar cannot parse."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_QUOTED_ELEMENT = re.compile(r"""\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""")


@contextmanager
def quote_command_line() -> Iterator[None]:
    """Apply `quote_override` to each argument in `sys.argv`, from which Hydra reads them."""
    original_arguments = sys.argv
    sys.argv = [sys.argv[0], *map(quote_override, sys.argv[1:])]
    try:
        yield
    finally:
        sys.argv = original_arguments


def quote_override(argument: str) -> str:
    """Return `argument` with quotes around each element of its value that Hydra cannot parse.

    `key=[motor[0],b]` becomes `key=['motor[0]',b]`. An argument that Hydra accepts is unchanged,
    and so is one with unbalanced brackets or quotes, whose structure is ambiguous.
    """
    if argument.startswith("-") or _is_valid_override(argument):
        return argument
    if argument.startswith("'") and argument.endswith("'"):  # cmd.exe does not remove them
        return quote_override(argument[1:-1])
    key, separator, value = argument.partition("=")
    elements = _split_elements(value) or [value]
    quoted_argument = key + separator + ",".join(map(_quote_element, elements))
    return quoted_argument if _is_valid_override(quoted_argument) else argument


def format_text_override(key: str, text: str) -> str:
    """Return the override that sets `key` to the string `text`, with quotes only if necessary."""
    override = f"{key}={text}"
    is_literal = _is_valid_override(override) and (
        OverridesParser.create().parse_override(override).value() == text
    )
    return override if is_literal else f"{key}={_quote_text(text)}"


def _quote_element(element: str) -> str:
    if _is_valid_override(f"key={element}"):
        return element
    element = element.strip()
    function_call = re.fullmatch(r"(\w+)\((.*)\)", element)
    if function_call and function_call[1] in create_functions().definitions:
        return element  # Hydra's message describes the invalid argument
    if element.startswith(("'", '"')) or _split_elements(element) is None:
        return element
    brackets = element[0] + element[-1]
    items = _split_elements(element[1:-1])
    if brackets == "[]" and items is not None:
        return f"[{','.join(map(_quote_element, items))}]"
    if brackets == "{}" and items is not None:
        entries = (item.partition(":") for item in items)
        quoted_entries = (key + colon + _quote_element(value) for key, colon, value in entries)
        return f"{{{','.join(quoted_entries)}}}"
    return _quote_text(element)


def _split_elements(text: str) -> list[str] | None:
    """Split `text` at the commas outside brackets and quotes. Return None if it is unbalanced."""
    elements = []
    expected_brackets = []
    start = 0
    index = 0
    while index < len(text):
        # Elsewhere than at the start of an element, a quote is an apostrophe.
        is_element_start = index == 0 or text[index - 1] in ",:([{"
        if is_element_start and (quoted_element := _QUOTED_ELEMENT.match(text, index)):
            index = quoted_element.end()
            continue
        character = text[index]
        if character in _CLOSING_BRACKETS:
            expected_brackets.append(_CLOSING_BRACKETS[character])
        elif character in _CLOSING_BRACKETS.values():
            if not expected_brackets or expected_brackets.pop() != character:
                return None
        elif character == "," and not expected_brackets:
            elements.append(text[start:index])
            start = index + 1
        index += 1
    return None if expected_brackets else [*elements, text[start:]]


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _is_valid_override(argument: str) -> bool:
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return True
