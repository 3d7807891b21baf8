"""Build and run Lightning's Trainer for an offline fit: options, resuming and signals."""

import logging
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from rnn_track.errors import ArgumentError
from rnn_track.serialization import lock_directory
from rnn_track.training.callbacks import AtomicCheckpointIO, LastEpochCheckpoint, ResumableLogger
from rnn_track.training.checkpoints import read_checkpoint
from rnn_track.training.cluster_environment import add_local_environment, hide_cluster_variables
from rnn_track.training.module import SegmentData, ShootingModule
from rnn_track.typing import get_signature
from rnn_track.validation import check_integer, check_type

FIT_CHECKPOINT_NAME = "offline/last.ckpt"
_MAX_DEVICES = 1024
_FIXED_OPTIONS = {
    "reload_dataloaders_every_n_epochs": 1,  # L-BFGS takes the data in one batch
    "use_distributed_sampler": False,
    "num_sanity_val_steps": 0,  # they would count towards early stopping
    "inference_mode": False,
}


def run_trainer(
    module: ShootingModule,
    data: SegmentData,
    output_directory: Path | None,
    resume: bool,
    options: Mapping[str, Any],
) -> None:
    """Fit `module` to `data`, with the Trainer keywords `options`."""
    if resume and output_directory is None:
        raise ArgumentError("resume", "requires folder, the output directory of the saved fit")
    with _silence_lightning(), _use_single_thread(), hide_cluster_variables():
        trainer = _build_trainer(output_directory, options)
        interrupt_handler = signal.getsignal(signal.SIGINT)
        try:
            with nullcontext() if output_directory is None else lock_directory(output_directory):
                checkpoint_path = _find_checkpoint(module, output_directory) if resume else None
                trainer.fit(module, data, ckpt_path=checkpoint_path, weights_only=True)
        except MisconfigurationException as error:
            raise _make_trainer_error(error) from None
        except SIGTERMException:  # Lightning would exit with status 0
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as request:  # Lightning turns Ctrl-C into this
            if not isinstance(interrupt := request.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, interrupt_handler)  # Lightning leaves SIGINT ignored
            for process in getattr(trainer.strategy.launcher, "procs", ()):
                process.kill()  # the workers of ddp_spawn need not have received the signal
            raise interrupt from None


def check_trainer_options(options: Mapping[str, Any]) -> None:
    """Raise `ArgumentError` for `trainer.NAME` if that Trainer keyword cannot be used."""
    for name in options.keys() - get_signature(Trainer).parameters.keys():
        raise ArgumentError(f"trainer.{name}", "is not an option of Lightning's Trainer")
    for name in options.keys() & _FIXED_OPTIONS.keys():
        raise ArgumentError(
            f"trainer.{name}", f"cannot be set: the fit requires {_FIXED_OPTIONS[name]}"
        )
    if options.get("gradient_clip_val"):
        raise ArgumentError(
            "trainer.gradient_clip_val", "cannot be set: L-BFGS requires exact gradients"
        )
    if (node_count := options.get("num_nodes", 1)) != 1:
        raise ArgumentError(
            "trainer.num_nodes", f"must be 1, since a fit runs on one machine, got {node_count!r}"
        )
    check_type("trainer.enable_progress_bar", options.get("enable_progress_bar"), bool | None)
    check_type("trainer.accelerator", options.get("accelerator", "cpu"), str | Accelerator)
    devices = options.get("devices")
    if isinstance(devices, int) and devices != -1:  # -1 selects all devices
        check_integer("trainer.devices", devices, maximum=_MAX_DEVICES)
    max_epochs = options.get("max_epochs")
    if max_epochs not in (None, -1):  # both mean no limit to Lightning
        check_integer("trainer.max_epochs", check_type("trainer.max_epochs", max_epochs, int))


def _find_checkpoint(module: ShootingModule, output_directory: Path | None) -> Path | None:
    """Return the checkpoint to resume from. A fit that stopped in its first epoch has none."""
    if output_directory is None or not (path := output_directory / FIT_CHECKPOINT_NAME).exists():
        return None
    module.check_checkpoint(read_checkpoint(path))
    return path


def _build_trainer(output_directory: Path | None, options: Mapping[str, Any]) -> Trainer:
    check_trainer_options(options)
    defaults: dict[str, Any] = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 40,
        "log_every_n_steps": 1,
        "enable_model_summary": False,
        "enable_checkpointing": output_directory is not None,
        "logger": False,
        "plugins": [AtomicCheckpointIO()],
    }
    keywords = {**defaults, **options, **_FIXED_OPTIONS}
    keywords["plugins"] = add_local_environment(keywords["plugins"])
    if output_directory is not None:
        checkpoint_path = output_directory / FIT_CHECKPOINT_NAME
        callbacks = keywords["callbacks"] = [*options.get("callbacks", ())]
        if "logger" not in options:
            keywords["logger"] = ResumableLogger(checkpoint_path.parent)
            callbacks.append(keywords["logger"])
        if keywords["enable_checkpointing"]:
            callbacks.append(LastEpochCheckpoint(checkpoint_path))
    # Plain DDP would rerun the whole command in each process, and claim its run directory again.
    strategy = keywords.get("strategy", "auto")
    has_several_devices = keywords["devices"] not in (1, "auto")
    if strategy == "ddp" or (strategy == "auto" and has_several_devices):
        keywords["strategy"] = "ddp_spawn"
    try:
        return Trainer(**keywords)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise _make_trainer_error(error) from None


def _make_trainer_error(cause: Exception) -> ArgumentError:
    return ArgumentError("trainer", f"is invalid for Lightning: {cause}")


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch to one thread: its part of a fit is many small operations."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppress Lightning's informational messages, and restore the warning filters on exit."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
