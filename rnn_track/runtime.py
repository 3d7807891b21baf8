"""Process-wide state: the global random generators and the available CPU cores.

A user's module may draw from the global generators. The built-in noise sources do not: they are
stateless functions of a seed and the time.
"""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def get_random_state() -> dict[str, Any]:
    """Return the states of the global Python, NumPy and torch generators, as plain data."""
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    return {
        "python": random.getstate(),
        "numpy": (name, np.array(keys, np.int64), *rest),
        "torch": torch.get_rng_state().numpy(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore the global generators from a result of `get_random_state`."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    torch.set_rng_state(torch.from_numpy(state["torch"]))


@contextmanager
def seed_global_generators(seed: int = 0) -> Iterator[None]:
    """Seed the global generators with `seed`, and restore their states on exit."""
    previous_state = get_random_state()
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(previous_state)
