"""The compile cache with corrupt entries, a read-only directory, a full disk and concurrency."""

import ctypes
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from rnn_track.compiler import jit

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]
NOBODY_UID = 65534


@pytest.fixture
def cache_directory(monkeypatch):
    """A cache directory outside pytest's temporary directory, which only its owner can access."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("RNN_TRACK_CACHE", directory)
        yield Path(directory)


def load_program(number):
    """Load a program that returns `number`, as a new process would. Return True on a cache miss."""
    generated = []

    def generate_ir():
        generated.append(f"define i64 @answer() {{ ret i64 {number} }}")
        return generated[0]

    engine = jit._load_or_compile_object_code(f"program {number}", generate_ir)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(engine.get_function_address("answer"))() == number
    return bool(generated)


def start_process(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    return process


def wait_for_success(process):
    process.join()
    return process.exitcode == 0


def flip_bit(entry, other_entry):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)


def replace_with_directory(entry, other_entry):
    entry.unlink()
    (entry / "inside").mkdir(parents=True)


CORRUPTIONS = {
    "emptied": lambda entry, other_entry: entry.write_bytes(b""),
    "zeroed": lambda entry, other_entry: entry.write_bytes(bytes(entry.stat().st_size)),
    "one bit": flip_bit,
    "another program": lambda entry, other_entry: shutil.copy(other_entry, entry),
    "directory": replace_with_directory,
    "all deleted": lambda entry, other_entry: shutil.rmtree(entry.parent),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_once(corruption, cache_directory):
    load_program(1)
    (other_entry,) = cache_directory.iterdir()
    load_program(2)
    (entry,) = set(cache_directory.iterdir()) - {other_entry}
    CORRUPTIONS[corruption](entry, other_entry)
    assert [load_program(2), load_program(2)] == [True, False]


def test_read_only_cache_serves_hits_and_tolerates_misses(cache_directory):
    def load_as_unprivileged_user():
        if os.getuid() == 0:  # root may write anywhere
            os.setuid(NOBODY_UID)
        assert not os.access(cache_directory, os.W_OK)
        assert [load_program(1), load_program(2), load_program(2)] == [False, True, True]

    load_program(1)
    for path in (cache_directory, *cache_directory.iterdir()):
        path.chmod(0o500)
        if os.getuid() == 0:
            os.chown(path, NOBODY_UID, NOBODY_UID)
    assert wait_for_success(start_process(load_as_unprivileged_user))
    assert len(list(cache_directory.iterdir())) == 1


def test_full_disk_leaves_no_partial_entry(cache_directory):
    def load_with_file_size_limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert load_program(1)

    assert wait_for_success(start_process(load_with_file_size_limit))
    assert not list(cache_directory.iterdir())


def test_only_stale_temporary_entries_are_removed(cache_directory):
    old = cache_directory / f".{'a' * 64}.o.00000000.draft"
    fresh = cache_directory / f".{'b' * 64}.o.00000000.draft"
    for path in (old, fresh):
        path.touch()
    os.utime(old, (0, 0))
    load_program(1)
    assert fresh.exists() and not old.exists()


def test_concurrent_processes_tolerate_entry_deletion(cache_directory):
    workers = [start_process(lambda: [load_program(n % 5) for n in range(40)]) for _ in range(4)]
    while any(worker.is_alive() for worker in workers):
        for entry in cache_directory.glob("*.o"):
            entry.unlink()
        workers[0].join(0.01)
    assert all(map(wait_for_success, workers))
    assert all(
        map(
            wait_for_success,
            [start_process(lambda: [*map(load_program, range(5))]) for _ in range(4)],
        )
    )
    assert len(list(cache_directory.iterdir())) == 5
    assert not any(map(load_program, range(5)))
