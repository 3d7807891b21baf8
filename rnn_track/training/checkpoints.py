"""Write and read checkpoints, and load a network from one."""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rnn_track.config.migration import DEFAULTS_VERSION, VERSION_KEY
from rnn_track.control import ClosedLoop
from rnn_track.errors import InputError
from rnn_track.mappings import map_leaves
from rnn_track.networks import Model
from rnn_track.serialization import CHECKPOINT_FORMAT
from rnn_track.stability.description import describe_model
from rnn_track.systems.delays import Constant
from rnn_track.typing import Config
from rnn_track.validation import check_argument_types

CHECKPOINT_NAME = "checkpoint.pt"


def make_checkpoint(network: Model, time: float, config: Config) -> dict[str, Any]:
    """Return a checkpoint of tensors and plain values. Loading it builds nothing from `config`."""
    return CHECKPOINT_FORMAT.add_version(
        {
            "network": {name: tensor.clone() for name, tensor in network.state_dict().items()},
            "description": network.describe_structure(),
            "outline": describe_model(network),  # all that a certificate needs
            "time": time,
            "config": config,
            VERSION_KEY: DEFAULTS_VERSION,  # of this release: a run from Python has no config
        }
    )


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    """Write atomically. NumPy values are converted, since `weights_only` loading rejects them."""

    def convert_array(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))

    content = map_leaves(np.generic.item, dict(content), np.generic)
    CHECKPOINT_FORMAT.save_torch(path, map_leaves(convert_array, content, np.ndarray))


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Read a checkpoint file, or the one in a run directory, without executing code from it."""
    path = Path(str(source)).expanduser()
    if path.is_dir():
        path /= CHECKPOINT_NAME
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    return CHECKPOINT_FORMAT.load_torch(path)


def read_resumable_checkpoint(run_directory: Path) -> dict[str, Any]:
    """Read a run's checkpoint, which must have the entries `resume` and `config`."""
    content = read_checkpoint(run_directory)
    if not all(isinstance(content.get(key), dict) for key in ("resume", "config")):
        raise InputError(f"{run_directory / CHECKPOINT_NAME} has no resume state")
    return content


def convert_to_numpy(content: Any) -> Any:
    """Return nested `content` with each tensor as an array."""
    return map_leaves(Tensor.numpy, content, Tensor)


@check_argument_types
def load_network(network: Model, source: str | Path) -> None:
    """Load the weights, hidden layers, scaling and learned delays of a saved run.

    Args:
        network: The network to modify. Its features must match the saved network's.
        source: A checkpoint file or a run directory.
    """
    _load_network_state(network, read_checkpoint(source), source)


def get_initial_state(loop: ClosedLoop) -> dict[str, Any]:
    """Return what was fitted, loaded or estimated before the run, and may not be reproducible."""
    noise = loop.process.noise
    return {
        "network": dict(loop.network.state_dict()),
        "noise_std": None if noise is None else noise.std,
    }


def load_initial_state(loop: ClosedLoop, run_directory: Path) -> None:
    """Load the result of `get_initial_state` that a run's checkpoint stores into `loop`."""
    initial_state = read_resumable_checkpoint(run_directory)["resume"].get("start", {})
    _load_network_state(loop.network, initial_state, run_directory)
    noise = loop.process.noise
    if noise is not None and initial_state["noise_std"] is not None:
        noise.std.copy_(initial_state["noise_std"])


def find_description_mismatch(saved: Any, current: Mapping[str, Any]) -> str | None:
    """Describe the first difference between two network descriptions, or return None.

    A setting that only one has is ignored: it was learned, or added by a later release.
    """
    if not isinstance(saved, dict):
        return None
    for name, value in current.items():
        if name in saved and not _are_values_close(saved[name], value):
            key = name.replace("maps.", "features.", 1)
            return (
                f"network.{key} was {reprlib.repr(saved[name])}, and is now {reprlib.repr(value)}"
            )
    return None


def freeze_delay(delay: Constant, lag: Tensor) -> None:
    """Fix `delay` at the learned `lag`, as a buffer that is saved with the network."""
    del delay.lag  # it may be a parameter
    delay.lag = nn.Buffer(lag.detach().clone())


def _load_network_state(network: Model, content: Mapping[str, Any], source: str | Path) -> None:
    saved = content.get("network")
    if not isinstance(saved, dict) or not all(isinstance(x, Tensor) for x in saved.values()):
        raise InputError(f"{source} has no network: pass a run directory or its {CHECKPOINT_NAME}")
    current = network.state_dict()
    delays = {
        f"{name}.lag": module
        for name, module in network.named_modules()
        if isinstance(module, Constant)
    }
    for name in sorted((current.keys() | saved.keys()) - delays.keys()):
        expected = _describe_shape(current.get(name))
        actual = _describe_shape(saved.get(name))
        if actual != expected:
            raise InputError(
                f"{source} has a different network: for {name}, expected {expected}, got "
                f"{actual}. Use the experiment and network of that run"
            )
    if mismatch := find_description_mismatch(
        content.get("description"), network.describe_structure()
    ):
        raise InputError(f"{source} has a different network: {mismatch}. Use that run's network")
    for name in delays.keys() & saved.keys():
        freeze_delay(delays[name], saved[name])
    network.load_state_dict(current | saved)


def _describe_shape(tensor: Tensor | None) -> str:
    return "no tensor" if tensor is None else f"shape {tuple(tensor.shape)}"


def _are_values_close(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_values_close, first, second, strict=True))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second)
    return first == second
