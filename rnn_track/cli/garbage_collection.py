"""Garbage collector settings that shorten a command's start-up, run and exit."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector during imports, which otherwise spend 8 % of their time in it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move the new objects to the oldest generation, unscanned
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Freeze the imported objects: scanning torch's and matplotlib's takes a third of a run."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(10_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        atexit.register(_skip_garbage_collection_at_exit)


def _skip_garbage_collection_at_exit() -> None:
    if "triton" not in sys.modules:  # torch's tracer loads it, and it lists frozen objects as leaks
        gc.freeze()
