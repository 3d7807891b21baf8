"""Run one job of a sweep, so that neither its failure nor its death stops the other jobs."""

import functools
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from rnn_track.cli.hydra_job import get_overrides
from rnn_track.cli.messages import EXPECTED_ERRORS, format_error
from rnn_track.report.interrupts import interrupt_on_termination
from rnn_track.report.sweep import JobRecord

_SHARED_PROCESS_LAUNCHERS = ("basic", "joblib")  # the death of one job's process stops them


class JobFailedError(Exception):
    """A job of a sweep failed, and its reason has been printed."""


def run_sweep_job(run_task: Callable[[], object], is_debugging: bool) -> object:
    """Return the result of `run_task`, and record the job's status.

    Args:
        run_task: The job.
        is_debugging: Whether to print the traceback of an expected error.

    Raises:
        JobFailedError: For any failure, since an exit or an unpicklable error would end all jobs.
    """
    job = HydraConfig.get()
    sweep_directory = Path(job.runtime.cwd, job.sweep.dir)
    record = JobRecord(sweep_directory, job.job.num, Path(job.runtime.output_dir), get_overrides())
    run_job = functools.partial(_run_recorded_task, run_task, record, is_debugging)
    # Only Linux has a safe fork, and a daemonic worker may not have child processes.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    try:
        with interrupt_on_termination():
            if can_fork and job.runtime.choices["hydra/launcher"] in _SHARED_PROCESS_LAUNCHERS:
                return _run_in_child_process(run_job, record)
            return run_job()
    except JobFailedError as error:
        print(f"Error: {error}\nThat was job {job.job.num}.", file=sys.stderr)
        raise


def _run_recorded_task(
    run_task: Callable[[], object], record: JobRecord, is_debugging: bool
) -> object:
    try:
        result = run_task()
    except SystemExit as request:
        if request.code:
            raise _record_failure(record, f"exit status {request.code}") from None
        result = None
    except Exception as error:
        is_expected = isinstance(error, EXPECTED_ERRORS)
        if is_debugging or not is_expected:
            traceback.print_exc()
        raise _record_failure(record, format_error(error) if is_expected else repr(error)) from None
    record.write_status("finished")
    return result


def _record_failure(record: JobRecord, reason: str, status: str = "failed") -> JobFailedError:
    record.write_status(status, reason)
    return JobFailedError(reason)


def _run_in_child_process(run_job: Callable[[], object], record: JobRecord) -> object:
    """Call `run_job` in a forked process, and forward an interrupt of this process to it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_outcome, args=(run_job, sender))
    with receiver:
        with sender:
            process.start()
        try:
            outcome = _receive_outcome(receiver)
        except KeyboardInterrupt as interrupt:
            process.terminate()
            for note in getattr(_receive_outcome(receiver), "__notes__", ()):
                interrupt.add_note(note)
            raise
        finally:
            process.join()
    if isinstance(outcome, EOFError):
        status = process.exitcode or 0
        if status >= 0:
            raise _record_failure(record, f"its process exited with status {status}")
        reason = f"killed by signal {-status} ({signal.strsignal(-status)})"
        raise _record_failure(record, reason, "unfinished")
    if isinstance(outcome, KeyboardInterrupt):  # the signal was sent to this job alone
        reason = "\n".join(["interrupted by a signal", *getattr(outcome, "__notes__", ())])
        raise _record_failure(record, reason, "unfinished")
    if isinstance(outcome, JobFailedError):
        raise outcome
    return outcome


def _send_outcome(run_job: Callable[[], object], sender: Connection) -> None:
    try:
        outcome = run_job()
    except (JobFailedError, KeyboardInterrupt) as error:
        outcome = error
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a forwarded one may arrive after the job's end
    with suppress(BrokenPipeError):
        sender.send(outcome)


def _receive_outcome(receiver: Connection) -> object:
    """Return the job's result or exception, or `EOFError` if its process ended without either."""
    try:
        return receiver.recv()
    except EOFError as error:
        return error
