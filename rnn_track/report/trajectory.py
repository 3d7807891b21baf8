"""Stream a run's signals to disk, pack them into trajectory.npz, and read them back in slices.

While trajectory.partial/ exists, it takes precedence over the archive. It is created and removed
by one atomic rename each.
"""

import math
import os
import shutil
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from rnn_track.errors import InputError
from rnn_track.report.directory import ARCHIVE_NAME, PARTIAL_NAME
from rnn_track.serialization import (
    TRAJECTORY_FORMAT,
    VERSION_FIELD,
    atomic_write,
    make_temporary_path,
)
from rnn_track.training.samples import Signals


@dataclass(frozen=True)
class MappedArray:
    """A read-only array on disk. Indexing maps it into memory for as long as the result exists.

    Attributes:
        path: The file.
        offset: The position of the first entry in the file, in bytes.
        shape: The array's shape, with time as axis 0.
        dtype: The type of the entries.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype or self.dtype)
        mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        return np.array(mapped, dtype, copy=copy)

    @property
    def row_bytes(self) -> int:
        """The size of one sample in bytes."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def limit_rows(self, max_rows: int) -> MappedArray:
        """Return a view of at most the first `max_rows` rows."""
        return replace(self, shape=(min(len(self), max_rows), *self.shape[1:]))


def open_trajectory(run_directory: str | Path) -> dict[str, MappedArray]:
    """Open the signals of a run that has finished, has stopped early or is in progress.

    Args:
        run_directory: The directory with `trajectory.npz` or `trajectory.partial/`.

    Returns:
        The signals by name, all with the same number of samples. Only indexed slices are loaded.
    """
    partial_directory = Path(run_directory) / PARTIAL_NAME
    is_partial = partial_directory.is_dir()
    source = partial_directory if is_partial else Path(run_directory) / ARCHIVE_NAME
    if not source.exists():
        raise InputError(f"there is no trajectory in {run_directory}")
    with TRAJECTORY_FORMAT.translate_read_errors(source):
        signals = _map_directory(source) if is_partial else _map_archive(source)
        TRAJECTORY_FORMAT.check_version(signals, source)
        del signals[VERSION_FIELD]
        sample_count = min(len(signals["t"]), *map(len, signals.values()))
    return {name: signal.limit_rows(sample_count) for name, signal in signals.items()}


def _map_directory(directory: Path) -> dict[str, MappedArray]:
    signals = {}
    for path in sorted(directory.glob("*.npy")):
        with path.open("rb") as file:
            signals[path.stem] = _map_npy(path, file)
    return signals


def _map_archive(path: Path) -> dict[str, MappedArray]:
    """Map the uncompressed members in place, since `numpy.load` reads a whole member."""
    signals = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member):  # parses the local header, and leaves `file` after it
                signals[member.filename.removesuffix(".npy")] = _map_npy(path, file)
    return signals


def _map_npy(path: Path, file: IO[bytes]) -> MappedArray:
    """Return the array whose NPY header is at the current position of `file`."""
    npy.read_magic(file)
    shape, _, dtype = npy.read_array_header_1_0(file)
    if dtype.kind not in "fi":
        raise ValueError(f"expected a numeric dtype, got {dtype}")
    array = MappedArray(path, file.tell(), shape, dtype)
    if not shape:
        return array
    # After a power failure, the header can count rows that never reached the disk.
    return array.limit_rows((path.stat().st_size - array.offset) // max(array.row_bytes, 1))


class TrajectoryWriter:
    """Appends each signal to `trajectory.partial/<name>.npy`, and packs those files at the end.

    `numpy.load` can open the files at any moment, so a killed run keeps its samples.

    Args:
        run_directory: The output directory.
        expected_sample_count: The number of samples of the complete run.

    Attributes:
        sample_count: The number of samples written.
    """

    def __init__(self, run_directory: Path, expected_sample_count: int) -> None:
        self._run_directory = run_directory
        self._archive_path = run_directory / ARCHIVE_NAME
        self._partial_directory = run_directory / PARTIAL_NAME
        self._expected_sample_count = expected_sample_count
        self._signals: dict[str, MappedArray] = {}
        self.sample_count = 0

    def append_chunk(self, chunk: Signals) -> None:
        """Write a chunk. The first one determines the signals' names, shapes and types."""
        if not self._signals:
            self._create_files(chunk)
        for name, signal in self._signals.items():
            with signal.path.open("ab") as file:
                file.write(chunk[name].tobytes())
        self.sample_count += len(chunk["t"])
        self._resize_files()

    def sync_files(self) -> None:
        """Call `fsync` on each file, so that a checkpoint can rely on the samples."""
        for signal in self._signals.values():
            with signal.path.open("ab") as file:
                os.fsync(file.fileno())

    def check_resume_preconditions(self, sample_count: int) -> None:
        """Raise `InputError` unless `sample_count` samples are stored and the rest fit on disk."""
        signals = open_trajectory(self._run_directory)
        if (stored_count := len(signals["t"])) < sample_count:
            raise InputError(
                f"the trajectory in {self._run_directory} has {stored_count:,} samples, and its "
                f"checkpoint requires {sample_count:,}"
            )
        if not self._has_complete_archive(sample_count):
            row_bytes = sum(signal.row_bytes for signal in signals.values())
            self._check_disk_space(row_bytes, stored_count)

    def reopen_files(self, sample_count: int) -> None:
        """Continue after the first `sample_count` stored samples, and delete any later ones."""
        self.sample_count = sample_count
        if self._has_complete_archive(sample_count):
            return
        if not self._partial_directory.is_dir():
            temporary_directory = make_temporary_path(self._partial_directory)
            try:
                with zipfile.ZipFile(self._archive_path) as archive:
                    archive.extractall(temporary_directory)
            except zipfile.BadZipFile as error:  # a full disk must remain an OSError
                raise TRAJECTORY_FORMAT.make_corruption_error(self._archive_path) from error
            temporary_directory.rename(self._partial_directory)
        self._signals = open_trajectory(self._run_directory)
        self._resize_files()
        self.sync_files()
        self._archive_path.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Delete `trajectory.partial/`, after an atomic rename."""
        directory = self._partial_directory
        if directory.is_dir():
            shutil.rmtree(directory.rename(make_temporary_path(directory)))
        self._signals = {}

    def pack_files(self) -> None:
        """Replace `trajectory.partial/` by `trajectory.npz`."""
        if not self._signals:
            return
        self._resize_files()  # an interrupt may have occurred between two signals
        with atomic_write(self._archive_path) as file, zipfile.ZipFile(file, "w") as archive:
            for name in (VERSION_FIELD, *sorted(self._signals)):
                archive.write(self._partial_directory / f"{name}.npy", f"{name}.npy")
        self.remove_partial_files()

    def _has_complete_archive(self, sample_count: int) -> bool:
        return sample_count == self._expected_sample_count and not self._partial_directory.is_dir()

    def _create_files(self, chunk: Signals) -> None:
        self._check_disk_space(sum(signal[0].nbytes for signal in chunk.values()), 0)
        temporary_directory = make_temporary_path(self._partial_directory)
        temporary_directory.mkdir()
        empty_signals = {name: signal[:0] for name, signal in chunk.items()}
        for name, value in TRAJECTORY_FORMAT.add_version(empty_signals).items():
            np.save(temporary_directory / f"{name}.npy", value)
        temporary_directory.rename(self._partial_directory)
        self._signals = open_trajectory(self._run_directory)

    def _check_disk_space(self, row_bytes: int, stored_count: int) -> None:
        required_bytes = (2 * self._expected_sample_count - stored_count) * row_bytes  # pack copies
        free_bytes = shutil.disk_usage(self._run_directory).free
        if required_bytes > free_bytes:
            advice = "Free disk space" if stored_count else "Shorten duration or raise sample_time"
            raise InputError(
                f"The trajectory needs {required_bytes / 1e9:.3g} GB of disk, and "
                f"{free_bytes / 1e9:.3g} GB are free. {advice}."
            )

    def _resize_files(self) -> None:
        """Set each file to `sample_count` rows. NumPy pads the header so that axis 0 can grow."""
        for signal in self._signals.values():
            header = {
                "descr": npy.dtype_to_descr(signal.dtype),
                "fortran_order": False,
                "shape": (self.sample_count, *signal.shape[1:]),
            }
            with signal.path.open("r+b") as file:
                npy.write_array_header_1_0(file, header)
                file.truncate(signal.offset + self.sample_count * signal.row_bytes)
