"""Fixtures that test each config option, setting and argument with invalid values.

THOROUGH=1 runs every case. Otherwise a random subset of the slow cases runs, seeded by SAMPLE.
"""

import copy
import functools
import math
import os
import random
import re
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from hydra.errors import HydraException

from rnn_track.config import CONF, TrainConfig
from rnn_track.config.factory import instantiate_targets
from rnn_track.errors import DivergenceError, InputError
from rnn_track.experiment import build_loop

INVALID_VALUES = ["no good", math.nan, [[1.0], [1.0, 2.0]], {"oops": 1}, True, [math.nan] * 2]
EXTREME_VALUES = [None, [], [1.0] * 7, -1, 0, 0.5, math.inf, 10**12, 1e-12, 1e300, 1e-300, 10**30]
TIMEOUT_SECONDS = 30  # CPU time per case, which may include compiling a fit
MAX_MESSAGE_LENGTH = 500
THOROUGH = bool(os.environ.get("THOROUGH"))
SAMPLE = os.environ.get("SAMPLE", "0")

# The overrides that an option requires, and those that keep its run short.
REQUIRED_OVERRIDES = {
    "plant=custom": "plant._target_={root}/examples/my_plant.py:Reactor",
    "plant=log": "plant.path={wave} plant.input=[u] plant.output=[y] plant.time=t",
    "reference=log": "reference.path={wave} reference.output=[y] reference.time=t",
    "data=log": "data.path={log} data.input=[u] data.output=[y] data.time=t",
    "solver=rk4": "solver.step_size=2.5e-4",  # the engines' two rules differ by 7e-4 at 1e-3
    "trainer=offline": "trainer.max_epochs=1 trainer.enable_progress_bar=false "
    "trainer.data.duration=0.06 trainer.data.sample_time=0.001 trainer.fit.steps=2",
    "experiment=dead_time": "trial.step_test.samples=200 trial.fit.units=1 trial.fit.effort=0.01",
    "experiment=small_world": "nodes=20",
    "experiment=reaction_diffusion": "coupling.points=2",
}
REQUIRED_OVERRIDES |= {
    "experiment=custom": REQUIRED_OVERRIDES["plant=custom"],
    "experiment=replay": REQUIRED_OVERRIDES["plant=log"],
}
REQUIRED_OVERRIDES |= {"experiment=scale_free": "nodes=20"}
# Adaptive fractional steps start from a tiny size, which takes the eager engine a minute.
REQUIRED_OVERRIDES |= dict.fromkeys(
    (
        "experiment=fractional_network",
        "plant=fractional_hopfield",
        "reference=fractional_hopfield",
        "controller=fractional_pid",
        "law=fractional_gradient",
    ),
    "solver=rk4 solver.step_size=0.002",
)


class CaseTimeout(BaseException):
    """A `BaseException`, so that no `except Exception` catches it."""


@contextmanager
def limit_cpu_time():
    """Raise `CaseTimeout` after `TIMEOUT_SECONDS` of CPU time, if the platform has `setitimer`."""

    def raise_timeout(*_):
        raise CaseTimeout

    if not hasattr(signal, "setitimer"):
        yield
        return
    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def diagnose_error_handling(call, name, must_refuse):
    """Run `call`, which passes an invalid `name`. Return how it was mishandled, or None."""
    try:
        with limit_cpu_time():
            call()
    except (InputError, DivergenceError) as error:
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        if len(message) > MAX_MESSAGE_LENGTH:
            return f"long: {message[:200]}"
        # An extreme value may conflict with another setting, so the error may name either.
        is_named = not must_refuse or re.search(
            rf"(?<![a-z]){name.replace('_', '[._]')}(?![a-z])", message
        )
        return None if is_named else f"unnamed: {message}"
    except (Exception, CaseTimeout) as error:
        return f"raw: {error!r:.200}"
    return "accepted" if must_refuse else None


@pytest.fixture
def should_run_case(request):
    """Return a predicate that selects a fixed pseudo-random `fraction` of a test's cases."""
    test_name = request.node.name
    return lambda fraction, case="": (
        THOROUGH or random.Random(f"{SAMPLE} {test_name} {case}").random() < fraction
    )


@pytest.fixture
def try_invalid_values(should_run_case):
    def find_problems(call, key, accepted_type, fraction):
        """Call `call(value)` with a `fraction` of the bad values of the dotted `key`.

        `accepted_type` is bool or str if every value of that type is valid.
        """
        name = [part for part in key.split(".") if not part.isdigit()][-1]
        cases = [
            (candidate_value, True)
            for candidate_value in INVALID_VALUES
            if type(candidate_value) is not accepted_type
        ] + [(candidate_value, False) for candidate_value in EXTREME_VALUES]
        for value, must_refuse in cases:
            # An extreme value may be accepted, and then runs a full simulation.
            if not should_run_case(fraction if must_refuse else fraction**2, (key, value)):
                continue
            if problem := diagnose_error_handling(
                functools.partial(call, copy.deepcopy(value)), name, must_refuse
            ):
                yield f"{key}={value!r}: {problem}"

    return find_problems


@pytest.fixture(scope="session")
def log_file(tmp_path_factory):
    """A CSV file with the columns t, u and y: a first-order lag's response to random steps."""
    path = tmp_path_factory.mktemp("log") / "log.csv"
    generator = np.random.default_rng(0)
    u = generator.uniform(-1, 1, 40).repeat(5)
    y = np.convolve(u, np.append(0, 0.2 * 0.8 ** np.arange(50)))[:200] + generator.normal(
        0, 0.01, 200
    )
    np.savetxt(path, np.c_[np.arange(200) / 10, u, y], delimiter=",", header="t,u,y", comments="")
    return path


@pytest.fixture(scope="session")
def compose_with_requirements(compose_config, log_file):
    """Return a function that composes a command's config, with what its options require."""
    wave_path = log_file.with_name("wave.csv")
    t = np.arange(50) / 10  # a smooth signal, because the replay is time-compressed
    np.savetxt(
        wave_path, np.c_[t, np.sin(t), np.cos(t)], delimiter=",", header="t,u,y", comments=""
    )

    def compose_command(command, overrides=""):
        required = " ".join(REQUIRED_OVERRIDES.get(option, "") for option in overrides.split())
        required = required.format(root=CONF.parent, log=log_file, wave=wave_path)
        return compose_config(overrides, required, command=command)

    return compose_command


GROUPS = {
    "train": [
        name
        for name in ("experiment", *TrainConfig.list_keys())
        if (CONF / name).is_dir() and name != "ensemble"
    ],
    "certify": ["system"],
}
OPTIONS = [
    (command, group, file.stem)
    for command in ("train", "certify")
    for group in GROUPS[command]
    for file in sorted((CONF / group).glob("*.yaml"))
]
SHORT_RUN = "duration=0.004 sample_time=0.002 start=0.001 survey=1 figures=false"
ANY_PLANT = "experiment=arm network=linear law=gradient network.scale=1 ~change.plant.friction"
SAME_PLANT_AND_REFERENCE = f"{ANY_PLANT} plant={{name}} reference={{name}}"
# An option that is invalid with the defaults must be valid with one of these overrides.
FALLBACK_OVERRIDES = {
    "plant": [
        SAME_PLANT_AND_REFERENCE,
        f"{SAME_PLANT_AND_REFERENCE} coupling=edges",
        ANY_PLANT,
        f"{ANY_PLANT} controller=identifier",
    ],
    "reference": [SAME_PLANT_AND_REFERENCE, f"{SAME_PLANT_AND_REFERENCE} coupling=edges"],
    "coupling": [f"{ANY_PLANT} plant=chua"],
    "system": ["system.weight=[[0.5]]", "system.matrix=[[-1.0]]"],
}
DEFAULT_FALLBACK_OVERRIDES = ["controller=direct", "law=frozen", "controller=direct law=leakage"]


@pytest.fixture(params=OPTIONS, ids=lambda option: "=".join(option[1:]))
def option(request):
    """The tuple (command, group, name), for each YAML file of each config group."""
    return request.param


@pytest.fixture(scope="session")
def make_valid_config(compose_with_requirements):
    """Return a function from an option to a short config, using the first valid fallback."""

    @functools.cache
    def find_valid_config(option):
        command, group, name = option
        reasons = []
        for fallback in ["", *FALLBACK_OVERRIDES.get(group, DEFAULT_FALLBACK_OVERRIDES)]:
            overrides = fallback.format(name=name)
            overrides += "" if f"{group}={name}" in overrides else f" {group}={name}"
            if command == "certify":
                overrides += " order=0 pinning.duration=0.01"
            else:
                overrides += " duration=1 figures=false" if "dead_time" in name else f" {SHORT_RUN}"
            try:
                config = compose_with_requirements(command, overrides)
                if command == "certify":
                    instantiate_targets(config["system"], "system", {})
                elif "trial" not in config:
                    build_loop(config)
            except (InputError, HydraException) as error:
                reasons.append(f"{fallback}: {error}")
            else:
                return config
        pytest.fail(f"{group}={name} works in no setting:\n" + "\n".join(reasons))

    return lambda option: copy.deepcopy(find_valid_config(option))
