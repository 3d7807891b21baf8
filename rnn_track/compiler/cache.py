"""The disk cache of traces and machine code. Deleting it costs only recompilation time."""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from rnn_track.serialization import atomic_write

_CHECKSUM_BYTES = 32
_STALE_AFTER_SECONDS = 3600  # an older temporary file was left by a killed process
# Only the temporary files of entries, since RNN_TRACK_CACHE may name a directory with other files.
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{64}\..*\.draft")


@cache
def compute_source_digest() -> str:
    """Hash the compiler's and the solver's source, for keys that lack the generated program."""
    package = Path(__file__).parents[1]
    files = (path for name in ("compiler", "solve") for path in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


class CacheEntry:
    """One file in the cache, named by the hash of `key_parts` and protected by a checksum."""

    def __init__(self, suffix: str, *key_parts: str) -> None:
        directory = os.environ.get("RNN_TRACK_CACHE") or platformdirs.user_cache_dir("rnn_track")
        digest = hashlib.sha256("\n".join(key_parts).encode()).hexdigest()
        self._path = Path(directory, digest + suffix)

    def read_content(self) -> bytes | None:
        """Return the content, or None if it is missing, corrupt or writable by another user."""
        with suppress(OSError):
            data = self._path.read_bytes()
            checksum = data[:_CHECKSUM_BYTES]
            content = data[_CHECKSUM_BYTES:]
            if _is_private(self._path.parent) and checksum == self._compute_checksum(content):
                return content
        return None

    def write_content(self, content: bytes) -> None:
        """Store `content` atomically. A full or read-only disk is not an error."""
        path = self._path
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)  # a rename cannot replace a directory
            with atomic_write(path, sync=False) as file:  # the checksum detects a torn write
                file.write(self._compute_checksum(content) + content)
            _remove_stale_temporary_files(path.parent)

    def _compute_checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + content).digest()


def _remove_stale_temporary_files(directory: Path) -> None:
    for path in directory.glob(".*.draft"):
        is_temporary_entry = _TEMPORARY_NAME.fullmatch(path.name)
        if is_temporary_entry and time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS:
            path.unlink()


def _is_private(directory: Path) -> bool:
    """Return whether the current user owns `directory` and no other user can write to it."""
    status = directory.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
