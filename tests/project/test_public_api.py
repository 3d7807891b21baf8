"""The flat API is lazy and complete, and public callables document their arguments."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rnn_track
from rnn_track.typing import get_signature

PACKAGES = "analysis control control.sampled experiment networks solve stability sysid systems"


def list_public_callables():
    for package in PACKAGES.split():
        module = importlib.import_module(f"rnn_track.{package}")
        for name in module.__all__:
            target = getattr(module, name)
            if inspect.isclass(target) or inspect.isfunction(target):
                yield pytest.param(target, id=f"{package}.{name}")


def test_package_import_does_not_load_torch():
    script = "import sys, rnn_track; print(rnn_track.__version__, 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert re.fullmatch(r"\d+\.\d+\.\d+ False\n", output)


def test_top_level_names_alias_subpackage_objects():
    from rnn_track import ClosedLoop, Hopfield, SampledController, read_log

    assert ClosedLoop is rnn_track.control.ClosedLoop
    assert Hopfield is rnn_track.networks.Hopfield
    assert SampledController is rnn_track.control.sampled.SampledController
    assert read_log is rnn_track.sysid.read_log
    assert all(hasattr(rnn_track, name) for name in rnn_track.__all__)
    assert not hasattr(rnn_track, "Linear")  # control and networks both have one
    assert Path(rnn_track.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize("target", list(list_public_callables()))
def test_docstring_documents_each_argument(target):
    assert target.__doc__
    # A subclass may refer to its base class for the arguments that it inherits.
    owners = target.__mro__ if inspect.isclass(target) else [target]
    text = "\n".join(
        owner.__doc__ or "" for owner in owners if owner.__module__.startswith("rnn_track")
    )
    names = [
        name
        for name, parameter in get_signature(target).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    undocumented = [name for name in names if not re.search(rf"^ +(\w+, )*{name}[:,]", text, re.M)]
    assert undocumented == []
