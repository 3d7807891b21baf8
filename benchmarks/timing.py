"""Shared utilities of the speed benchmarks: CPU pinning, timing and Markdown tables."""

import os
import time
from collections.abc import Callable


def pin_to_one_core() -> None:
    """Call this before importing JAX or torch, which size their thread pools at import."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"


def measure_best_time(
    function: Callable[[], object], repeats: int = 7, clock: Callable[[], float] = time.process_time
) -> float:
    """Return the minimum time in seconds of `repeats` calls, after one warm-up call.

    The default clock is CPU time, which other processes disturb less than wall time.
    """
    times = []
    for _ in range(repeats + 1):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times[1:])


def print_table_row(*cells: str) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def print_table_header(*columns: str) -> None:
    """Print the header of a Markdown table."""
    print_table_row(*columns)
    print("|---" * len(columns) + "|")


class SpeedupTable:
    """Prints a Markdown table of our time against a peer's, one row at a time."""

    def __init__(self) -> None:
        print_table_header("Case", "Peer", "Peer, ms", "Ours, ms", "Ratio", "Target")

    def add_row(
        self, case: str, peer: str, peer_seconds: float, our_seconds: float, target_ratio: float
    ) -> None:
        ratio = peer_seconds / our_seconds
        times = f"{1e3 * peer_seconds:,.2f}", f"{1e3 * our_seconds:,.2f}"
        status = f"{target_ratio:g}" + ("" if ratio >= target_ratio else ", missed")
        print_table_row(case, peer, *times, f"{ratio:,.1f}", status)
