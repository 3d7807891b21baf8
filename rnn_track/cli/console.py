"""Output to a stream whose encoding lacks mathematical symbols, such as a pipe on Windows."""

import codecs
import io
import sys
import unicodedata

_ERROR_HANDLER_NAME = "rnn_track.transliterate"
_ASCII_SYMBOLS = {
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "≈": "~",
    "−": "-",
    "→": "->",
    "←": "<-",
    "‖": "||",
    "∞": "inf",
    "√": "sqrt",
}


def enable_transliteration() -> None:
    """Make stdout and stderr write an ASCII form of each character that they cannot encode."""
    codecs.register_error(_ERROR_HANDLER_NAME, _handle_encoding_error)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER_NAME)


def _handle_encoding_error(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    # The decomposition turns subscripts into digits, and separates a letter from its accent.
    characters = unicodedata.normalize("NFKD", error.object[error.start : error.end])
    return "".join(map(_transliterate_character, characters)), error.end


def _transliterate_character(character: str) -> str:
    name = unicodedata.name(character, "")
    if name.startswith("GREEK"):
        letter = name.split()[-1]
        return letter.title() if character.isupper() else letter.lower()
    escaped_character = character.encode("ascii", "backslashreplace").decode()
    return _ASCII_SYMBOLS.get(character, escaped_character)
