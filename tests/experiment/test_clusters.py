"""Sweeps with --multirun, under each Hydra launcher."""

import importlib.util
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rnn_track.report.run import Run
from rnn_track.report.sweep import JobRecord

SWEEP = "+plant.rate=1,13,14,-1000,2"  # an error that cannot be pickled, an exit, a divergence
EXPECTED_STATUSES = ["finished", "failed", "failed", "diverged", "finished"]
SWEEP_DIRECTORY = "runs"
INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "RNN_TRACK_CACHE")

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked only on Linux")


def assert_sweep_results(table):
    assert [row["status"] for row in table] == EXPECTED_STATUSES
    assert "rate must not be 13" in table[1]["reason"]
    assert table[2]["reason"] == "exit status 3"
    for row in (table[0], table[-1]):
        expected = math.exp(-0.75 * (float(row["plant.rate"]) + 1))
        assert float(row["max_error"]) == pytest.approx(expected, rel=1e-6)


def launch_sweep(working_directory, *overrides, sweep=SWEEP, command_prefix=(), env=None):
    """Run `sweep` in a subprocess, and return the sweep directory."""
    command = [*command_prefix, sys.executable, "-m", "rnn_track.train", "-m", *overrides, sweep]
    command.append(f"hydra.sweep.dir={SWEEP_DIRECTORY}")
    process = subprocess.run(
        command, cwd=working_directory, env=env, capture_output=True, text=True
    )
    directory = working_directory / SWEEP_DIRECTORY
    assert process.returncode == 1 and (directory / "runs.csv").exists(), process.stderr
    return directory


def test_sweep_table_lists_every_job(run_command, decay_overrides, read_table):
    overrides = *decay_overrides, SWEEP, f"hydra.sweep.dir={SWEEP_DIRECTORY}"
    result = run_command("-m", *overrides, directory=None)
    assert result.status == 1
    assert_sweep_results(read_table(result.directory))
    header, *rows = result.out.split("\n\n")[-2].splitlines()
    assert header.split()[:4] == ["job", "plant.rate", "status", "rms_error"]
    assert [row.split()[2] for row in rows] == EXPECTED_STATUSES


def test_sweep_runs_ensemble_jobs(run_command, decay_overrides, read_column):
    overrides = *decay_overrides, "ensemble.size=2,3", f"hydra.sweep.dir={SWEEP_DIRECTORY}"
    result = run_command("-m", *overrides, directory=None)
    assert result.status == 0
    assert read_column(result, "members") == [2, 3]


@requires_fork
def test_killed_job_does_not_stop_sweep(run_command, decay_overrides, read_table):
    overrides = *decay_overrides, "+plant.rate=15,16,1", f"hydra.sweep.dir={SWEEP_DIRECTORY}"
    result = run_command("-m", *overrides, directory=None)
    assert result.status == 1
    killed, terminated, finished = read_table(result.directory)
    assert (killed["status"], killed["reason"]) == ("unfinished", "killed by signal 9 (Killed)")
    assert (terminated["status"], terminated["reason"]) == ("unfinished", "interrupted by a signal")
    assert float(finished["max_error"]) == pytest.approx(math.exp(-1.5), rel=1e-6)


@requires_fork
def test_sigterm_stops_sweep_and_its_job(run_command, decay_overrides, read_table):
    overrides = *decay_overrides, "+plant.rate=17,1", f"hydra.sweep.dir={SWEEP_DIRECTORY}"
    result = run_command("-m", *overrides, directory=None)
    assert result.status == 143
    assert [row["status"] for row in read_table(result.directory)] == ["unfinished"]
    assert not (result.directory / "0").exists()  # the job has cleaned up


def test_table_is_current_before_sweep_ends(tmp_path, read_table):
    JobRecord(tmp_path, 0, tmp_path / "0", ["seed=0"]).write_status("finished")
    JobRecord(tmp_path, 1, tmp_path / "1", ["seed=1"])
    assert [row["status"] for row in read_table(tmp_path)] == ["finished", "unfinished"]


def test_resumed_sweep_updates_table(run_command, decay_overrides, read_table, monkeypatch):
    overrides = "-m", *decay_overrides, "+plant.rate=1", f"hydra.sweep.dir={SWEEP_DIRECTORY}"
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_compute_results", lambda *_: sys.exit(3))
        result = run_command(*overrides, directory=None)
    assert read_table(result.directory)[0]["status"] == "failed"
    assert "hydra.sweep.dir: runs already holds" in run_command(*overrides, directory=None).err
    assert run_command(*overrides, "resume=${hydra:runtime.output_dir}", directory=None).status == 0
    assert read_table(result.directory)[0]["status"] == "finished"


def test_joblib_launcher_reports_every_job(tmp_path, decay_overrides, read_table):
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    killed_rates = [15] if sys.platform == "linux" else []
    sweep = ",".join([SWEEP, *map(str, killed_rates)])
    table = read_table(launch_sweep(tmp_path, *decay_overrides, *launcher, sweep=sweep))
    assert_sweep_results(table[: len(EXPECTED_STATUSES)])
    for row, _ in zip(table[len(EXPECTED_STATUSES) :], killed_rates, strict=True):
        assert row["reason"] == "killed by signal 9 (Killed)"


@pytest.mark.skipif(
    not importlib.util.find_spec("hydra_plugins.hydra_submitit_launcher"),
    reason="needs hydra-submitit-launcher",
)
def test_submitit_launcher_reports_every_job(tmp_path, decay_overrides, read_table):
    directory = launch_sweep(tmp_path, *decay_overrides, "hydra/launcher=submitit_local")
    assert_sweep_results(read_table(directory))


def test_ray_launcher_runs_on_loopback(tmp_path, decay_overrides, read_table):
    """It runs in a network namespace with only loopback, with the settings of docs/clusters.md."""
    unshare = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    has_namespace = shutil.which("unshare") and subprocess.run([*unshare, "true"]).returncode == 0
    if not has_namespace:
        report_outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        report_outcome("needs unshare, ip and permission to create a network namespace")
    with tempfile.TemporaryDirectory() as home:  # a short path, since it holds Ray's sockets
        # Without this file Ray queries cloud metadata servers, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        # Otherwise Ray finds its IP address by connecting a UDP socket to a public DNS server.
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # With TPU:0 it does not probe for TPUs, whose type it reads from a metadata server.
        options = "address:local,include_dashboard:false,num_cpus:1,resources:{TPU:0}"
        launcher = "hydra/launcher=ray", f"+hydra.launcher.ray.init={{{options}}}"
        directory = launch_sweep(
            tmp_path, *decay_overrides, *launcher, command_prefix=unshare, env=env
        )
    assert_sweep_results(read_table(directory))
