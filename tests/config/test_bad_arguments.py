"""Tests that each public class and function rejects an invalid argument and names it."""

import importlib
import inspect

import pytest
import torch

from rnn_track import control, networks, sysid, systems
from rnn_track.control import sampled
from rnn_track.systems.tank import Tank

PACKAGES = "systems systems.delays networks control control.sampled stability experiment"
PACKAGES += " solve sysid"
OTHER_CALLABLES = "experiment.tuning:tune systems.tank:Tank"
# Result types, which users do not construct.
SKIPPED_CLASSES = "Bound Bracket Certificate Degree PatternReport Pinning Witness"
SKIPPED_CLASSES += " Integration Log Member ModularModel Past Record State Validation"
# These arguments are validated against the vector field at run time. tests/solve covers them.
RUNTIME_CHECKED_ARGUMENTS = {
    "solve.Ensemble": ("parameters", "seeds"),
    "solve.Solver": ("atol", "fractional_order"),  # their keys and shapes depend on the state
    "solve.ddeint": ("history", "x0"),
}


def find_public_callables():
    callables = {}
    for package in PACKAGES.split():
        module = importlib.import_module(f"rnn_track.{package}")
        defined_names = [
            member_name
            for member_name, member in vars(module).items()
            if getattr(member, "__module__", 0) == module.__name__
        ]
        for name in getattr(
            module,
            "__all__",
            [member_name for member_name in defined_names if member_name[0].isupper()],
        ):
            callables[f"{package}.{name}"] = getattr(module, name)
    for module, name in (entry.split(":") for entry in OTHER_CALLABLES.split()):
        callables[f"{module}.{name}"] = getattr(
            importlib.import_module(f"rnn_track.{module}"), name
        )
    return {
        name: target
        for name, target in callables.items()
        if callable(target)
        and name.rpartition(".")[2] not in SKIPPED_CLASSES.split()
        and name != "sysid.Model"
        and get_argument_defaults(target)
    }


def get_argument_defaults(target):
    parameters = inspect.signature(target).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def get_accepted_type(target, key):
    annotation = str(inspect.signature(target).parameters[key].annotation)
    return bool if "bool" in annotation else str if "Path" in annotation else None


def make_model():
    return networks.Model(networks.Linear(1))


def make_loop():
    components = (
        systems.MackeyGlass(),
        systems.Sines(1),
        make_model(),
        control.Direct(),
        control.Gradient(),
    )
    return control.ClosedLoop(*components)


def make_graph():
    return systems.Graph([systems.Lorenz()], systems.Coupling(edges=[[0, 1]]))


def make_associative_memory():
    return networks.Hopfield(weight=[[2.0]])


def make_fitted_model(log):
    lag_chain = [
        {"kind": "input", "channel": 0, "direct": False},
        {"kind": "first_order", "time": 0.4},
    ]
    return sysid.ModularModel(log.dt, log.inputs, log.outputs, [lag_chain])


def get_argument_factories(name, compose_with_requirements, directory, log_file):
    """Return factories of a valid value by argument name: the shared ones, and those of `name`."""
    overrides = "experiment=unknown_hopfield network=linear law=gradient duration=0.05"
    unit_matrix = torch.ones(1, 1).numpy()

    def read_example_log():
        return sysid.read_log(log_file, "u", "y", time="t")

    factories = {
        "func": lambda: lambda t, x, past: -past(1.0),
        "log": read_example_log,
        "train": read_example_log,
        "actuator": lambda: control.Actuator((1,)),
        "config": lambda: compose_with_requirements("train", overrides),
        "controller": control.Direct,
        "coupling": lambda: systems.Coupling(edges=[[0, 1]]),
        "features": lambda: networks.Linear(1),
        "graph": make_graph,
        "law": control.Gradient,
        "loop": make_loop,
        "model": Tank,
        "modes": lambda: [systems.Lorenz()],
        "network": make_model,
        "node": systems.Lorenz,
        "nodes": lambda: [systems.Lorenz()],
        "plant": systems.MackeyGlass,
        "reference": lambda: systems.Sines(1),
        "tracker": lambda: make_loop().tracker,
    }
    values = {"size": 1, "times": [0, 2], "values": [0, 1], "lags": [[1.0]], "parts": [1.0, 2.0]}
    values |= {"decay": 1.0, "weight": [[0.5]], "inputs": (1,), "shape": (1,), "std": 0.1, "at": 1}
    values |= {"neurons": 3, "dt": 0.01, "limits": (0, 1), "folder": directory, "patterns": [[1.0]]}
    values |= {"kp": 1.0, "ki": 0.0, "kd": 0.0, "filter_time": 0.1, "gains": 1.0, "longest": 1.0}
    values |= {"history": 1.0, "t": [0.0, 1.0], "path": log_file, "input": "u", "output": "y"}
    values |= {
        "x": [1.0],
        "volume": 1.0,
        "linear": -unit_matrix,
        "readout": unit_matrix,
        "low": 0 * unit_matrix[0],
        "high": unit_matrix[0],
    }
    factories |= {key: lambda value=value: value for key, value in values.items()}
    delayed_network_factories = {"network": lambda: networks.Hopfield(delayed_weight=[[0.5]])}
    specific_factories = {
        "Coupling": {"edges": lambda: [[0, 1]]},
        "System": {"weight": lambda: unit_matrix},
        "Trial": {"plant": Tank},
        "linear": {"delayed_matrix": lambda: [[-1.0]]},
        "tune": {"gains": lambda: {"law.gain": (1, 9)}, "rounds": lambda: 1},
        "write_c": {"controller": lambda: sampled.PIDController(0.1, (0, 1))},
        "read_log": {"time": lambda: "t"},
        "load_model": {
            "path": lambda: (
                make_fitted_model(read_example_log()).save(directory / "m.pt") or directory / "m.pt"
            )
        },
        "fit_linear": {"order": lambda: 1, "dead_time": lambda: 0},
        "fit_rnn": dict.fromkeys(("order", "units", "members"), lambda: 1)
        | {"effort": lambda: 0.01},
        "fit_modular": {"generations": lambda: 1},
        "energy": {"network": make_associative_memory},
        "pattern_stability": {"network": make_associative_memory},
    }
    specific_factories |= dict.fromkeys(
        ("certify", "certify_delay", "decay_rate", "disturbance_gain"), delayed_network_factories
    )
    specific_factories |= dict.fromkeys(
        ("fit_narx", "fit_rbf"), dict.fromkeys(("lags", "units"), lambda: 1)
    )
    specific_factories |= {
        key: {"model": lambda: make_fitted_model(read_example_log())}
        for key in ("predict", "validate")
    }
    weight_factories = {"weight": factories["weight"], "delayed_weight": factories["weight"]}
    specific_factories |= dict.fromkeys(
        ("Hopfield", "CohenGrossberg", "hopfield", "cohen_grossberg"), weight_factories
    )
    specific_factories |= dict.fromkeys(
        ("FractionalHopfield", "MemristiveHopfield"), weight_factories
    )
    specific_factories["Event"] = {"reset": lambda: None, "condition": factories["func"]}
    return factories, specific_factories.get(name, {})


@pytest.mark.parametrize("name", find_public_callables())
def test_invalid_argument_is_refused_by_name(
    name,
    try_invalid_values,
    should_run_case,
    compose_with_requirements,
    log_file,
    tmp_path,
    monkeypatch,
):
    monkeypatch.chdir(tmp_path)
    target = find_public_callables()[name]
    defaults = get_argument_defaults(target)
    (factories, specific_factories) = get_argument_factories(
        target.__name__, compose_with_requirements, tmp_path, log_file
    )
    required_factories = {
        argument_name: factories.get(argument_name)
        for argument_name, value in defaults.items()
        if value is inspect.Parameter.empty
    } | specific_factories

    def call_target(**replacements):
        return target(
            **{
                argument_name: factory()
                for argument_name, factory in required_factories.items()
                if argument_name not in replacements
            },
            **replacements,
        )

    is_slow = (
        name.startswith(("experiment", "solve.ddeint", "sysid"))
        or "sampled" in name
        or "network" in specific_factories
    )
    fraction = 0.05 if is_slow else 1.0
    if should_run_case(fraction):
        call_target()
    problems = [
        problem
        for key in defaults
        if key not in RUNTIME_CHECKED_ARGUMENTS.get(name, ())
        for problem in try_invalid_values(
            lambda value, argument_name=key: call_target(**{argument_name: value}),
            key,
            get_accepted_type(target, key),
            fraction,
        )
    ]
    assert not problems, "\n".join(problems)
