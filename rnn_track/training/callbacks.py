"""The Lightning callbacks and plugin that write an offline fit's checkpoint and curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only

from rnn_track.training.checkpoints import write_checkpoint
from rnn_track.training.event_file import EventFile


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the destination and renames.

    Lightning writes to the system's temporary directory, from which a move may be a copy.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        write_checkpoint(Path(path), checkpoint)


class LastEpochCheckpoint(ModelCheckpoint):
    """Overwrites the file `path` after every epoch."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, path.stem, enable_version_counter=False)

    def state_dict(self) -> dict[str, Any]:
        return {}  # the default has absolute paths, which a shared run must not disclose


class ResumableLogger(Logger, Callback):
    """A TensorBoard logger whose points are in the checkpoint, so resuming duplicates none."""

    name = ""
    version = "offline"
    state_key = "Curves"  # the key in stored checkpoints

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._event_file: EventFile | None = None
        self._points: list[tuple[dict[str, float], int]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = state_dict["points"]

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._event_file = EventFile(self._directory, replace=True)
        for scalars, step in self._points:
            self._event_file.add_scalars(scalars, step)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._event_file is not None:
            self._points.append((dict(metrics), step or 0))
            self._event_file.add_scalars(metrics, step or 0)
            self._event_file.flush()

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the event file of the run has the hyperparameters."""

    def finalize(self, status: str) -> None:
        event_file = self._event_file
        self._event_file = None  # first, since `close` raises on a full disk
        if event_file is not None:
            event_file.close()
