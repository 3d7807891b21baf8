"""Tests that `train` runs outside the source tree, and that the extras agree with torch."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

# Runs `python -m rnn_track.train`, and prints the conf/ path of the imported package.
TRAIN_SCRIPT = """
import runpy
runpy.run_module("rnn_track.train", run_name="__main__", alter_sys=True)
import rnn_track.cli
print(rnn_track.cli.CONF)
"""


def run_process(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(source):
    run_process(
        sys.executable, "-m", "build", "--no-isolation", cwd=source
    )  # builds an sdist first
    return next((source / "dist").glob("*.whl"))


def create_git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author_options = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run_process("git", "init", cwd=source)
    run_process("git", "add", ".", cwd=source)
    run_process(
        "git", *author_options, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=source
    )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("create_distribution", [build_wheel, create_git_url])
def test_installed_train_runs_from_another_directory(create_distribution, tmp_path):
    source, site_directory, working_directory = (
        tmp_path / name for name in ("source", "site", "elsewhere")
    )
    for directory in ("rnn_track", "conf"):
        shutil.copytree(ROOT / directory, source / directory)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, source)
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline_options,
        "--target",
        site_directory,
        create_distribution(source),
    )
    working_directory.mkdir()

    environment = {**os.environ, "PYTHONPATH": str(site_directory)}
    output = run_process(
        sys.executable, "-c", TRAIN_SCRIPT, "duration=3", cwd=working_directory, env=environment
    )

    assert Path(output.splitlines()[-1]) == (site_directory / "rnn_track" / "conf").resolve()
    assert (site_directory / "rnn_track" / "py.typed").exists()
    (run_directory,) = (working_directory / "runs").iterdir()
    assert json.loads((run_directory / "metrics.json").read_text())["engine"] == "native"


def select_requirements(specifiers):
    """Return the requirements that apply to this platform, by package name."""
    requirements = map(Requirement, specifiers)
    return {item.name: item for item in requirements if not item.marker or item.marker.evaluate()}


def test_cuda_extra_uses_cuda_libraries_of_torch():
    """A second request for cuda-toolkit's libraries would conflict with torch's exact versions."""
    toolkit = select_requirements(metadata.requires("torch")).get("cuda-toolkit")
    if toolkit is None:
        pytest.skip("this build of torch installs no CUDA libraries")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (cupy,) = select_requirements(project["optional-dependencies"]["cuda"]).values()
    cuda_major_version = metadata.version("cuda-toolkit").partition(".")[0]
    assert cupy.name == f"cupy-cuda{cuda_major_version}x"
    assert not cupy.extras
    assert toolkit.extras >= {"cudart", "nvrtc"}  # what CuPy needs to compile a kernel
