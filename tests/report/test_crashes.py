"""Fault injection at every stage of a run: resuming must give the uninterrupted result.

Each run is a forked process, which takes milliseconds since it need not import torch.
"""

import errno
import itertools
import math
import os
import shutil
import signal
import sys
import traceback

import numpy as np
import pytest

from rnn_track.control import ClosedLoop, Direct, Gradient
from rnn_track.errors import InputError
from rnn_track.networks import Activations, Model
from rnn_track.report.run import Run
from rnn_track.report.trajectory import open_trajectory
from rnn_track.serialization import lock_directory
from rnn_track.systems import MackeyGlass, Sines
from rnn_track.training.checkpoints import read_checkpoint
from rnn_track.training.online import Simulation

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]

FAULT_STRIDE = int(os.environ.get("RNN_TRACK_CRASH_EVERY", "17"))  # 1 tests every file operation
FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}


def make_simulation(duration):
    loop = ClosedLoop(MackeyGlass(), Sines(1), Model(Activations(1, 0.5)), Direct(), Gradient())
    return Simulation(loop, duration, 0.05, method="rk4", step_size=0.01)


@pytest.fixture(scope="module")
def simulation():
    """It never runs in this process, so each child process starts it from t = 0."""
    return make_simulation(3.02)


@pytest.fixture(scope="module")
def extended_simulation():
    return make_simulation(6.0)


def run_in_child_process(function):
    """Call `function` in a forked process. Return the exit status, negative for a signal."""
    if (child_pid := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            function()
            status = 0
        except KeyboardInterrupt:
            status = 130
        except OSError as error:
            status = error.errno
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def execute_run(simulation, directory, resume=False, fault=None, fault_index=None, figures=False):
    """Run in a child, which calls `fault` before its write operation number `fault_index`."""
    operation_counter = itertools.count()

    def inject_fault(event, arguments):
        if event not in FILE_OPERATIONS or str(directory) not in str(arguments[0]):
            return
        is_read_only = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not is_read_only and next(operation_counter) == fault_index:
            fault()

    def run_with_audit_hook():
        sys.addaudithook(inject_fault)
        run = Run(simulation, directory, figures=figures, checkpoint_every=0, resume=resume)
        run.execute(progress=False)

    return run_in_child_process(run_with_audit_hook)


def send_sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)


def send_sigint_twice():
    send_sigint()
    send_sigint()


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_readable_prefix(directory, expected_trajectory):
    """Assert that every file loads, and that the samples are a prefix of the expected ones."""
    for path in directory.glob("trajectory.partial/*.npy"):
        np.load(path)
    if any(directory.glob("trajectory.*")):
        for name, stored in open_trajectory(directory).items():
            np.testing.assert_array_equal(stored, expected_trajectory[name][: len(stored)])
    if (directory / "checkpoint.pt").exists():
        read_checkpoint(directory)


@pytest.mark.parametrize(
    ("fault", "expected_status"),
    [
        (send_sigkill, -signal.SIGKILL),
        (send_sigint, 130),
        (send_sigint_twice, 130),
        (raise_disk_full, errno.ENOSPC),
    ],
)
def test_resume_after_fault_at_any_file_operation(
    fault, expected_status, simulation, tmp_path, load_run
):
    assert execute_run(simulation, tmp_path / "expected") == 0
    expected = load_run(tmp_path / "expected")
    failure_count = 0
    for index in itertools.count(3, FAULT_STRIDE):
        directory = tmp_path / str(index)
        status = execute_run(simulation, directory, fault=fault, fault_index=index)
        if status == 0 and index > 100:
            break
        assert status in (expected_status, 0), index  # mkdir of an existing directory may fail
        assert_readable_prefix(directory, expected.trajectory)
        assert execute_run(simulation, directory, resume=True) == 0, index
        load_run(directory).assert_identical(expected)
        failure_count += status != 0
    assert failure_count > 5


def test_resume_after_kill_while_extending_finished_run(
    simulation, extended_simulation, tmp_path, load_run
):
    execute_run(simulation, tmp_path / "short")
    shutil.copytree(tmp_path / "short", tmp_path / "expected")
    assert execute_run(extended_simulation, tmp_path / "expected", resume=True) == 0
    expected = load_run(tmp_path / "expected")
    np.testing.assert_array_equal(expected.trajectory["t"], np.arange(121) / 20)
    for index in range(2, 70, math.ceil(FAULT_STRIDE / 3)):
        directory = shutil.copytree(tmp_path / "short", tmp_path / str(index))
        status = execute_run(
            extended_simulation, directory, resume=True, fault=send_sigkill, fault_index=index
        )
        assert status == -signal.SIGKILL
        # Until the extended run has a checkpoint, the shorter run must remain complete.
        if read_checkpoint(directory)["resume"]["duration"] == simulation.duration:
            assert open_trajectory(directory)["t"][-1] == simulation.duration
        assert execute_run(extended_simulation, directory, resume=True) == 0, index
        load_run(directory).assert_identical(expected)


def test_resume_after_kill_while_drawing_figures(simulation, tmp_path, load_run):
    def kill_at_phase_figure(event, arguments):
        if event == "os.rename" and "phase.png" in str(arguments[0]):
            send_sigkill()

    def install_audit_hook():
        sys.addaudithook(kill_at_phase_figure)

    directory = tmp_path / "killed"
    status = execute_run(
        simulation, directory, fault=install_audit_hook, fault_index=0, figures=True
    )
    assert status == -signal.SIGKILL
    assert execute_run(simulation, directory, resume=True, figures=True) == 0
    assert execute_run(simulation, tmp_path / "expected", figures=True) == 0
    assert len(load_run(directory).figures) == 4
    load_run(directory).assert_identical(load_run(tmp_path / "expected"))


@pytest.mark.parametrize("max_bytes", [60, 300, 2_000, 12_000])
def test_resume_after_partial_write(max_bytes, simulation, tmp_path, load_run):
    def limit_file_size():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    execute_run(simulation, tmp_path / "expected")
    expected = load_run(tmp_path / "expected")
    directory = tmp_path / "failed"
    assert execute_run(simulation, directory, fault=limit_file_size, fault_index=80) == errno.EFBIG
    assert_readable_prefix(directory, expected.trajectory)
    assert execute_run(simulation, directory, resume=True) == 0
    load_run(directory).assert_identical(expected)


def test_locked_directory_is_rejected_and_unchanged(simulation, tmp_path):
    def assert_resume_fails():
        with pytest.raises(InputError, match="in use"):
            Run(simulation, tmp_path, resume=True).execute(progress=False)

    execute_run(simulation, tmp_path, fault=send_sigkill, fault_index=100)
    files_before = read_all_files(tmp_path)
    with lock_directory(tmp_path):
        assert run_in_child_process(assert_resume_fails) == 0
    assert read_all_files(tmp_path) == files_before
