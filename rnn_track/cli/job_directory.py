"""The output directory of a job, and the record of its config there."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rnn_track.cli.hydra_job import format_relative_path
from rnn_track.errors import prefix_errors
from rnn_track.report.directory import claim_run_directory
from rnn_track.training.checkpoints import CHECKPOINT_NAME


@contextmanager
def open_job_directory(cfg: DictConfig, outputs: Sequence[str]) -> Iterator[Path]:
    """Yield the job's output directory, and remove it if the job fails before it writes a file.

    If `cfg.resume` is set, yield that directory. If it equals hydra.run.dir and has neither .hydra
    nor a checkpoint yet, it is claimed as for a new job.

    Args:
        cfg: The job's config.
        outputs: Glob patterns of the files that the job may write.
    """
    job = HydraConfig.get()
    directory = Path(job.runtime.output_dir)
    hydra_directory = directory / ".hydra"
    if cfg.get("resume") is not None:
        resumed_directory = Path(str(cfg.resume)).expanduser()
        has_started = hydra_directory.exists() or (directory / CHECKPOINT_NAME).exists()
        if has_started or resumed_directory.resolve() != directory.resolve():
            with suppress(OSError):
                directory.rmdir()
            yield resumed_directory
            return
    with prefix_errors("hydra.run.dir"):
        claim_run_directory(format_relative_path(directory), outputs, hydra_directory.name)
    initial_entries = set(directory.iterdir())
    try:
        OmegaConf.save(cfg, hydra_directory / "config.yaml", resolve=True)
        OmegaConf.save(job.overrides.task, hydra_directory / "overrides.yaml")
        yield directory
    except BaseException:
        if set(directory.iterdir()) == initial_entries:
            shutil.rmtree(hydra_directory)
            with suppress(OSError):  # `directory` has files that predate the job
                directory.rmdir()
        raise
