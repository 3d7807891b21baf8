"""Set up .venv with the tested versions, then run a command in it. Needs only Python.

python bootstrap.py train [overrides]     the main job; also compare, identify and certify
python bootstrap.py test [pytest options]
python bootstrap.py lint
python bootstrap.py docs                  build the API reference in build/api/
python bootstrap.py tensorboard           view everything under runs/
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
REQUIREMENT_FILES = (".python-version", "pyproject.toml", "constraints.txt")

# Each command is a list of `python -m` calls. Further arguments go to the last.
USER_COMMANDS = {
    name: [[f"rnn_track.{name}"]] for name in ("train", "compare", "identify", "certify")
}
USER_COMMANDS["tensorboard"] = [["tensorboard.main", "--logdir", "runs"]]
DEVELOPER_COMMANDS = {
    "test": [["pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]],
    "docs": [["docs.build_reference"]],
}


def run_module(arguments, working_directory=None):
    """Run a module of the environment, and exit with its status if it fails."""
    process = subprocess.Popen([PYTHON, "-m", *arguments], cwd=working_directory)
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:  # the child receives it too, and needs time to save its run
            continue
    if process.returncode:
        sys.exit(process.returncode)


def find_interpreter():
    """Return the interpreter that .python-version names, whichever one runs this script."""
    version = (ROOT / ".python-version").read_text().strip()
    if sys.version.startswith(f"{version}."):
        return sys.executable
    return shutil.which(f"python{version}") or sys.exit(
        f"rnn_track is tested on Python {version}, and this is {sys.version.split()[0]}. "
        f"Install Python {version}, and run this script with it."
    )


def create_environment():
    """Install the project in editable mode, unless that was done for the same requirements."""
    requirements = b"".join((ROOT / name).read_bytes() for name in REQUIREMENT_FILES)
    digest = hashlib.sha256(requirements + bytes(ROOT)).hexdigest()[:16]
    stamp = VENV / f"installed-{digest}"
    if stamp.exists():
        return
    python = find_interpreter()
    print(f"Installing into {VENV}. This happens once and takes a few minutes.", flush=True)
    subprocess.run([python, "-m", "venv", "--clear", VENV], cwd=ROOT, check=True)
    run_module(["pip", "install", "-q", "-c", "constraints.txt", "-e", ".[test,lint,docs]"], ROOT)
    stamp.touch()


def main():
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name not in USER_COMMANDS and name not in DEVELOPER_COMMANDS:
        sys.exit(__doc__)
    create_environment()
    *first_calls, last_call = USER_COMMANDS.get(name) or DEVELOPER_COMMANDS[name]
    for arguments in [*first_calls, last_call + sys.argv[2:]]:
        run_module(arguments, ROOT if name in DEVELOPER_COMMANDS else None)


if __name__ == "__main__":
    main()
