"""The decorator that turns a function into a Hydra command."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rnn_track.cli.archived_defaults import select_defaults_version, use_defaults_version
from rnn_track.cli.console import enable_transliteration
from rnn_track.cli.garbage_collection import reduce_garbage_collection
from rnn_track.cli.hydra_job import find_referenced_names, get_overrides
from rnn_track.cli.job_directory import open_job_directory
from rnn_track.cli.messages import EXPECTED_ERRORS, format_error, translate_composition_errors
from rnn_track.cli.override_quoting import quote_command_line
from rnn_track.cli.sweep_job import JobFailedError, run_sweep_job
from rnn_track.cli.sweep_table import SweepTable
from rnn_track.config import CONF, LoopConfig
from rnn_track.config.section import RootConfig, make_unknown_key_error
from rnn_track.config.sweeps import find_sweeps
from rnn_track.errors import ArgumentError, InputError
from rnn_track.report.interrupts import TerminationInterrupt, interrupt_on_termination

_FULL_ERROR_VARIABLE = "HYDRA_FULL_ERROR"
_HYDRA_ALLOWLIST = (
    "rnn_track.cli.SweepTable",
    "rnn_track.cli.sweep_table.SweepTable",
    "hydra.experimental.callbacks.*",
    "hydra_plugins.*",
)

type Task = Callable[[DictConfig, Path], object]


def entry_point(
    config_name: str, schema: type[RootConfig] = RootConfig, outputs: Sequence[str] = ()
) -> Callable[[Task], Callable[[], None]]:
    """Return a decorator that makes a Hydra command of `task(cfg, directory)`.

    An expected failure prints a short message and exits with status 1; HYDRA_FULL_ERROR=1 adds
    the traceback. In a sweep, a failed job does not stop the others.

    Args:
        config_name: The command reads conf/<config_name>.yaml.
        schema: The class with which the task parses its config, if it has one.
        outputs: Glob patterns of the files that the task may write to `directory`, besides
            metrics.json. A directory with a match is refused.
    """

    def decorate_task(task: Task) -> Callable[[], None]:
        @functools.wraps(task)
        def run_command() -> None:
            is_debugging = os.environ.get(_FULL_ERROR_VARIABLE) == "1"
            run_task = functools.partial(_run_task, task, schema, outputs)
            job = functools.wraps(task)(functools.partial(_run_job, run_task, is_debugging))
            os.environ[_FULL_ERROR_VARIABLE] = "1"  # otherwise Hydra prints errors and exits
            # Only the commands that include conf/version.yaml read stored runs.
            reads_runs = issubclass(schema, LoopConfig)
            enable_transliteration()
            try:
                with (
                    interrupt_on_termination(),
                    quote_command_line(),
                    use_defaults_version(
                        select_defaults_version(sys.argv[1:] if reads_runs else [])
                    ),
                    translate_composition_errors(schema, _run_job.__code__),
                    reduce_garbage_collection(),
                    SweepTable.print_table_on_exit(),
                ):
                    hydra.main(str(CONF), config_name, execution_whitelist=_HYDRA_ALLOWLIST)(job)()
            except (JobFailedError, *EXPECTED_ERRORS) as error:
                if is_debugging:
                    raise
                is_printed = isinstance(error, JobFailedError)
                sys.exit(1 if is_printed else f"Error: {format_error(error)}")
            except KeyboardInterrupt as interrupt:
                notes = getattr(interrupt, "__notes__", ())
                is_terminated = isinstance(interrupt, TerminationInterrupt)
                message = "Terminated." if is_terminated else "Interrupted."
                print(message, *notes, sep="\n", file=sys.stderr)
                sys.exit(128 + (signal.SIGTERM if is_terminated else signal.SIGINT))
            finally:
                if not is_debugging:
                    del os.environ[_FULL_ERROR_VARIABLE]

        return run_command

    return decorate_task


def _run_job(
    run_task: Callable[[DictConfig], object], is_debugging: bool, cfg: DictConfig
) -> object:
    enable_transliteration()  # a launcher's worker process has streams of its own
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return run_sweep_job(functools.partial(run_task, cfg), is_debugging)
    try:
        return run_task(cfg)
    except EXPECTED_ERRORS as error:
        if is_debugging:
            raise
        print(f"Error: {format_error(error)}", file=sys.stderr)
        sys.exit(1)


def _run_task(
    task: Task, schema: type[RootConfig], outputs: Sequence[str], cfg: DictConfig
) -> object:
    # Name each sweep after its key, so that the copies which ${key} makes of it stay one axis.
    for key, sweep in find_sweeps(OmegaConf.to_container(cfg)):
        OmegaConf.update(cfg, f"{key}.name", sweep.get("name", key), force_add=True)
    with open_job_directory(cfg, outputs) as directory:
        _check_composed_config(cfg, schema)
        return task(cfg, directory)


def _check_composed_config(cfg: DictConfig, schema: type[RootConfig]) -> None:
    """Refuse the mistakes that only the composed config and the command line reveal."""
    if cfg.get("resume") is not None and HydraConfig.get().job.config_name != "train":
        raise ArgumentError("resume", "is a setting of train: this command cannot resume a run")
    if schema is RootConfig:
        return
    # Without that line, Hydra places an experiment's settings under the key `experiment`.
    if OmegaConf.is_config(cfg.get("experiment")):
        raise InputError("experiment: the first line of its file must be # @package _global_")
    for key in schema.list_keys():
        if (CONF / key).is_dir() and isinstance(cfg.get(key), str):
            raise ArgumentError(
                key,
                f"must be a mapping of settings, got {cfg[key]!r}. A file selects an option under "
                f"defaults, as in: - override /{key}: NAME",
            )
    added_keys = {
        override.lstrip("+").partition("=")[0] for override in get_overrides() if override[0] == "+"
    }
    for key in added_keys.intersection(schema.VARIABLES) - find_referenced_names(cfg):
        raise make_unknown_key_error("", key, schema.list_keys())
