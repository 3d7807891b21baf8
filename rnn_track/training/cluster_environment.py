"""Keep an offline fit on one machine, whichever scheduler or launcher started its process.

Lightning treats the tasks of a Slurm, LSF, MPI or torchrun job as the ranks of one fit. Here each
task is a separate command with its own run directory, which spawns its own workers.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

# Lightning or torch reads these even under `LightningEnvironment`.
_CLUSTER_VARIABLES = (
    "GROUP_RANK",
    "JSM_NAMESPACE_RANK",
    "LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NODE_RANK",
    "RANK",
    "SLURM_NTASKS",  # makes Lightning load any hpc_ckpt_*.ckpt in the working directory
    "SLURM_PROCID",
    "TORCHELASTIC_USE_AGENT_STORE",
    "WORLD_SIZE",
)


def add_local_environment(plugins: Any) -> list[Any]:
    """Return the Trainer's `plugins` with a `LightningEnvironment`, which disables detection."""
    plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins] if plugins else []
    if any(isinstance(plugin, LightningEnvironment) for plugin in plugins):
        return plugins
    return [*plugins, LightningEnvironment()]


@contextmanager
def hide_cluster_variables() -> Iterator[None]:
    """Run as rank 0 without the job's rendezvous variables, and restore both on exit."""
    saved_values = {name: os.environ.pop(name) for name in _CLUSTER_VARIABLES if name in os.environ}
    rank_state: Any = rank_zero_only  # set at import; only rank 0 writes TensorBoard events
    saved_rank = rank_state.rank
    rank_state.rank = 0
    try:
        yield
    finally:
        rank_state.rank = saved_rank
        for name in _CLUSTER_VARIABLES:  # Lightning sets MASTER_PORT
            os.environ.pop(name, None)
        os.environ.update(saved_values)
