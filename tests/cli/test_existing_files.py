"""No command overwrites a user's file, and a refused directory is unchanged."""

from pathlib import Path

import pytest

from rnn_track.errors import InputError
from rnn_track.report.run import Run
from rnn_track.training.online import Simulation

SHORT_RUN = ["experiment=unknown_mackey_glass", "law=gradient", "duration=1", "figures=false"]


def write_user_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("user data")


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.mark.parametrize(
    ("command", "overrides", "file_name"),
    [
        ("train", "", "metrics.json"),
        ("train", "", "figures/error.png"),
        ("train", "ensemble.size=2", "members.csv"),
        ("train", "trainer=offline", "offline/last.ckpt"),
        ("train", "experiment=dead_time resume=out", "model.pt"),
        ("tune", "", "trials.csv"),
        ("compare", "", "pi/seed_0/metrics.json"),
        ("identify", "", "model.pt"),
        ("certify", "", "certificate.npz"),
    ],
)
def test_command_refuses_directory_with_output_name(run_command, command, overrides, file_name):
    write_user_file(f"out/{file_name}")
    expected = read_tree("out")
    result = run_command(*overrides.split(), name=command)
    assert result.status == 1
    assert "hydra.run.dir: out already holds" in result.err
    assert file_name.partition("/")[0] in result.err
    assert read_tree("out") == expected


@pytest.mark.parametrize("file_name", ["runs.csv", "multirun.yaml"])
def test_sweep_refuses_directory_with_output_name(run_command, file_name):
    write_user_file(f"out/{file_name}")
    expected = read_tree("out")
    result = run_command("-m", "seed=0,1", "hydra.sweep.dir=out", directory=None)
    assert result.status == 1 and file_name in result.err
    assert read_tree("out") == expected


def test_sweep_that_starts_no_job_releases_directory(run_command):
    result = run_command("-m", "law=gradient,nothing", "hydra.sweep.dir=out", directory=None)
    assert "law/nothing" in result.err
    assert read_tree("out") == {}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("file_name", ["metrics.json", "figures/error.png"])
def test_refused_run_leaves_no_lock_file(build_experiment, tmp_path, file_name, resume):
    write_user_file(tmp_path / file_name)
    expected = read_tree(tmp_path)
    run = Run(Simulation(build_experiment(" ".join(SHORT_RUN)), 1.0), tmp_path, resume=resume)
    with pytest.raises(InputError, match="already holds"):
        run.execute(progress=False)
    assert read_tree(tmp_path) == expected


def test_run_and_resume_preserve_other_files(run_command):
    names = "figures/mine.png", "events.out.tfevents.1700000000.host.1.0", ".paper.v2.draft"
    for name in names:
        write_user_file(f"out/{name}")
    assert run_command(*SHORT_RUN).status == 0
    assert run_command("resume=out", "duration=2", directory=None).status == 0
    assert [Path("out", name).read_text() for name in names] == ["user data"] * len(names)
