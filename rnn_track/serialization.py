"""Stored files: atomic writes, format versions, and loading that never executes code."""

import json
import math
import os
import pickle
import shutil
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from rnn_track.errors import InputError

VERSION_FIELD = "format_version"

type Destination = str | PathLike[str] | IO[bytes]

# What the parsers, and the code that interprets their result, raise for a corrupt file.
_CORRUPTION_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class FileFormat:
    """A kind of stored file, with the one implementation of saving and loading it.

    Attributes:
        description: The file's name in error messages, such as `a checkpoint`.
        version: The `format_version` that this release writes, and the highest that it reads.
    """

    description: str
    version: int

    def add_version(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Return `content` with `format_version` as its first key."""
        return {VERSION_FIELD: self.version, **content}

    def check_version(self, content: Mapping[str, Any], source: object) -> None:
        """Raise `InputError`, naming `source`, if `content` has no supported `format_version`."""
        version = np.asarray(content[VERSION_FIELD]).item()
        if not isinstance(version, int | float):
            raise self.make_corruption_error(source)
        if version > self.version:
            raise InputError(
                f"{source} was written by a newer rnn_track ({VERSION_FIELD}={version}, "
                f"supported: {self.version}): upgrade to open it"
            )

    def make_corruption_error(self, source: object) -> InputError:
        """Return the error for a `source` that is not a valid file of this format."""
        return InputError(f"{source} is corrupt, or is not {self.description} of rnn_track")

    @contextmanager
    def translate_read_errors(self, source: object) -> Iterator[None]:
        """Turn a failure to read or interpret `source` into an `InputError` that names it."""
        try:
            yield
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{source} cannot be read: {error.strerror or error}") from None
        except _CORRUPTION_ERRORS as error:
            raise self.make_corruption_error(source) from error

    def save_json(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        """Write strict JSON atomically. Arrays become lists, and NaN and infinity null."""
        text = json.dumps(convert_to_json(self.add_version(content)), indent=indent)
        with atomic_write(path) as file:
            file.write(f"{text}\n".encode())

    def load_json(self, path: Path) -> dict[str, Any]:
        """Read a JSON file of this format."""
        with self.translate_read_errors(path):
            content = json.loads(path.read_bytes())
            self.check_version(content, path)
        return content

    def save_torch(self, destination: Destination, content: Mapping[str, Any]) -> None:
        """Write tensors and plain values with `torch.save`, atomically if to a path."""
        with open_destination(destination) as file:
            try:
                torch.save(self.add_version(content), file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    def load_torch(self, path: Path, max_bytes: float = math.inf) -> dict[str, Any]:
        """Read a file of `save_torch` whose uncompressed size is at most `max_bytes`."""
        with self.translate_read_errors(path):
            with zipfile.ZipFile(path) as archive:  # torch does not verify the checksums
                size = sum(member.file_size for member in archive.infolist())
                if size > max_bytes or archive.testzip() is not None:
                    raise self.make_corruption_error(path)
            content = torch.load(path, map_location="cpu", weights_only=True)
            self.check_version(content, path)
        return content

    def save_npz(self, destination: Destination, arrays: Mapping[str, Any]) -> None:
        """Write a NumPy archive without pickles, atomically if to a path."""
        with open_destination(destination) as file:
            np.savez(file, allow_pickle=False, **self.add_version(arrays))

    def load_npz(self, path: Path) -> dict[str, Any]:
        """Read a file of `save_npz`."""
        with self.translate_read_errors(path), path.open("rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
            self.check_version(arrays, path)
        return arrays


BANDS_FORMAT = FileFormat("an ensemble's bands", 1)
CERTIFICATE_FORMAT = FileFormat("a certificate", 1)
CHECKPOINT_FORMAT = FileFormat("a checkpoint", 1)
CONTROLLER_STATE_FORMAT = FileFormat("a controller state", 1)
METRICS_FORMAT = FileFormat("a metrics file", 1)
MODEL_FORMAT = FileFormat("a fitted model", 1)
SEARCH_FORMAT = FileFormat("a saved search", 1)
SWEEP_JOB_FORMAT = FileFormat("a sweep job record", 1)
TRAJECTORY_FORMAT = FileFormat("a trajectory", 1)


def convert_to_json(value: Any) -> Any:
    """Return `value` in JSON's types: arrays as lists, paths as strings, NaN and infinity None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden name beside `path`, which `remove_temporary_files` matches."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files and directories that a killed process left in `directory`."""
    for path in list(directory.rglob(f".*.{'[0-9a-f]' * 8}.draft")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only once it is complete.

    Args:
        path: The destination. Its parent directories are created.
        sync: Whether to call `fsync` before the rename. A cache with checksums does not need it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_destination(destination: Destination) -> Iterator[IO[bytes]]:
    """Yield `atomic_write` of a path, or an open binary file unchanged."""
    if isinstance(destination, str | PathLike):
        with atomic_write(Path(destination)) as file:
            yield file
    else:
        yield destination


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, which the OS releases if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{directory} is in use by a run that is still in progress") from None
    with lock:
        yield
