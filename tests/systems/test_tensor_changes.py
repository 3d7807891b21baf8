"""Changing a parameter or buffer of any module equals constructing the module with that value.

A factory takes `pick(special, generic)`, which returns one of its arguments. The special values
are those for which a constructor could omit a term: 0, 1, symmetric matrices and equal delays.
"""

import dataclasses
import importlib
import pkgutil

import numpy as np
import pytest
import torch
from torch import nn

import rnn_track
from rnn_track import Ensemble, control, ddeint, networks, stability, systems
from rnn_track.control.sampled.discrete_system import DiscreteTimeSystem
from rnn_track.control.sampled.fixed_tensors import FixedTensors
from rnn_track.control.sampled.model_in_the_loop import Trial, TrialField
from rnn_track.control.sampled.pid import PIDSystem
from rnn_track.control.sampled.predictive import _PredictiveSystem
from rnn_track.control.sampled.state_space import DeadTimeModel
from rnn_track.control.sampled.tracking import DiscretizedTracker
from rnn_track.control.sampled.tracking_field import TrackingField
from rnn_track.errors import InputError
from rnn_track.experiment.shared_loop import copy_tensors, get_tensors
from rnn_track.sysid.model import Model as IdentifiedModel
from rnn_track.sysid.modular.blocks import BLOCKS
from rnn_track.sysid.modular.diagram import Node, make_block, serialize_chain
from rnn_track.sysid.modular.model import ModularModel
from rnn_track.sysid.modular.program import Diagram
from rnn_track.sysid.narx import NarxModel, RbfModel
from rnn_track.sysid.replay import Replay, input_rates
from rnn_track.sysid.rnn.model import RecurrentModel
from rnn_track.systems import delays
from rnn_track.systems.coupling import PerEdge
from rnn_track.systems.plant import enter_solver_context
from rnn_track.systems.tank import Tank

PACKAGES = "networks", "systems", "control", "stability", "sysid"
# These exist only within one call, or get all of their values at each call. No user can edit them.
INTERNAL_CLASSES = {
    "SawtoothDelaySystem",
    "_RecursionSimulator",
    "_ForcedField",
    "_SensitivityField",
    "ReferenceTable",
    "_OpenLoopSystem",
}
DERIVED_ATTRIBUTES = (
    *("shortest", "longest", "rate", "span", "jumps", "continuous", "monotone", "robust"),
    *("requires_memoryless_error", "is_calibrated", "start", "max_delay", "memory", "history"),
)
MATRIX = [[0.4, -0.7], [0.2, 0.9]]
IDENTITY = [[1.0, 0.0], [0.0, 1.0]]
ZEROS = [[0.0, 0.0], [0.0, 0.0]]


def pick_special(special, generic):
    return special


def pick_generic(special, generic):
    return generic


def make_delays(pick):
    return [
        delays.Constant(pick(0.0, 0.3)),
        delays.Constant(pick(1.0, 0.4)),
        delays.Constant(pick(1.0, 1.7)),
        delays.PerConnection(pick([[1.0, 1.0], [1.0, 1.0]], [[0.2, 0.0], [1.5, 0.7]])),
        delays.Varying(1.0, pick(0.0, 0.4), pick(0.0, 1.3)),
        delays.Sum([pick(1.0, 0.2), delays.Varying(pick(1.0, 0.5), pick(0.0, 0.3))]),
        delays.Gamma(pick(1.0, 0.6)),
        delays.Mixture([pick(1.0, 0.5), delays.Varying(1.0, pick(0.0, 0.2))], pick(1.0, [1, 3])),
    ]


def make_hopfield(pick, network_class=networks.Hopfield, **arguments):
    delay_list = make_delays(pick)
    return network_class(
        decay=pick(1.0, [0.7, 1.2]),
        weight=pick(ZEROS, MATRIX),
        delayed_weight=[pick(IDENTITY, MATRIX)] * len(delay_list),
        delay=delay_list,
        bias=pick(0.0, [0.1, -0.2]),
        slope=pick(1.0, [0.4, 1.5]),
        **arguments,
    )


def make_model(pick, features, model_class=networks.Model, **arguments):
    return model_class(
        features,
        decay=pick(0.0, 0.3),
        weights=pick(0.0, 0.2),
        centre=pick(0.0, 0.1),
        scale=pick(1.0, 1.6),
        **arguments,
    )


def make_all_features(pick):
    taps = [pick(0.0, 0.3), pick(1.0, 0.6), pick(1.0, 1.4)]
    return [
        networks.Bias(2),
        networks.Linear(2, taps),
        networks.Polynomial(2, delay=pick(0.0, 0.5)),
        networks.Chebyshev(2, taps[1:], 4, 8, width=pick(1.0, 1.8)),
        networks.Hidden(2, 3, spread=pick(0.0, 1.2)),
        networks.Radial(2, 3, reach=pick(1.0, 2.0)),
        networks.Additive(2, 4, overlap=pick(1.0, 0.8)),
    ]


def make_coupling(pick, delay=None):
    matrix = pick([[0, 1, 0], [1, 0, 1], [0, 1, 0]], [[0, 2, 0], [0.5, 0, 1], [0, -1, 0]])
    inner = pick(IDENTITY, MATRIX)
    return systems.Coupling(matrix=matrix, strength=pick(1.0, 0.7), inner=inner, delay=delay)


class BufferedInputPlant(systems.Plant):
    """A user's plant whose input matrix is a buffer, in single precision."""

    history = (0.3, -0.2)

    def __init__(self, matrix, limit=None):
        super().__init__()
        self.input_matrix = nn.Buffer(torch.tensor(matrix))
        self.input_limit = None if limit is None else nn.Buffer(torch.tensor(limit))

    def forward(self, t, x, past, u):
        return self.input_matrix @ u - x


def make_graph(pick, delay=None):
    node = networks.Hopfield(weight=pick(IDENTITY, MATRIX))
    return systems.Graph([node, networks.Static(1.0, MATRIX), node], make_coupling(pick, delay))


def make_sines(pick, size=2):
    return systems.Sines(size, pick(1.0, 0.6), pick(0.0, 1.3), offset=pick(0.0, 0.2))


def make_loop(pick, controller, law, plant=None, reference=None, network=None, **arguments):
    plant = plant or networks.Hopfield(delayed_weight=MATRIX, slope=pick(1.0, 0.5))
    network = network or make_model(pick, networks.Activations(2, [0.0, pick(1.0, 0.7)]))
    return control.ClosedLoop(
        plant, reference or make_sines(pick), network, controller, law, **arguments
    )


def make_hardware_loop(pick):
    return make_loop(
        pick,
        control.Feedforward(pick(1.0, 3.0), pick(1.0, 2.0), pick(1.0, 0.1), pick(1.0, 0.2)),
        control.LeastSquares(pick(1.0, 5.0), pick(0.0, 0.01), pick(0.0, 0.2), pick(0.0, 9.0)),
        reference=systems.Steps(2, [0, pick(1.0, 0.015)], [0, pick(0.0, 1.0)], rise=0),
        start=pick(1.0, 0.005),
        input_limit=pick(1.0, 0.8),
        input_gain=pick(1.0, 1.3),
        input_lag=pick(1.0, 0.2),
        input_delay=pick(1.0, 0.01),
        sensor_delay=pick(1.0, 0.3),
        sensor_filter=pick(1.0, 0.1),
        disturbance=systems.Spline(2, [0, pick(1.0, 2.0), 3], pick([0, 0, 0], [1, -1, 2])),
        noise=control.Noise((2,), pick(0.0, 0.1), pick(1.0, 0.02), seed=pick(0, 7)),
        change=control.Change(networks.Hopfield(weight=pick(ZEROS, MATRIX)), pick(0.0, 0.015)),
        failure=control.Failure(4, pick(0.0, 0.015), pick(1.0, 0.5)),
    )


def make_lyapunov_loop(pick):
    def make_delay():
        return delays.Varying(1.0, pick(0.0, 0.5), 1.2)

    return make_loop(
        pick,
        control.Lyapunov(pick(1.0, 2.0), 1.0),
        control.Gradient(pick(1.0, 4.0)),
        networks.Hopfield(delayed_weight=MATRIX, delay=make_delay()),
        networks.Hopfield(weight=MATRIX, bias=pick(0.0, 0.3)),
        networks.Model(networks.Activations(2, make_delay()), decay=1.0),
        reference_history=[0.1, -0.4],
    )


def make_graph_loop(pick):
    graph = make_graph(pick)
    network = make_model(pick, networks.Activations(2), coupling=graph.coupling)
    history = [[0.1, 0.5], [-0.3, 0.2], [0.7, 0.0]]
    controller = control.Lyapunov(kp=1.0)
    return make_loop(
        pick, controller, control.Frozen(), graph, None, network, plant_history=history, pinned=[0]
    )


def make_composite(pick):
    return control.Composite(
        pick(1.0, 3.0), pick(0.0, 0.5), bandwidth=pick(1.0, 9.0), ridge=pick(1.0, 0.01)
    )


def randomize_tensors(module, pick):
    """Set the tensors of an identified model, which its constructor does not take."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in get_tensors(module).items():
            change = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
            tensor += pick(0.0, 2.0 if name == "delay" else 0.1) * change
    return module


def make_recurrent_model(pick):
    shape = {"order": 2, "inputs": 1, "outputs": 1, "units": 2}
    return randomize_tensors(RecurrentModel(0.1, ["u"], ["y"], [shape]), pick)


def make_diagram(pick):
    blocks = [
        make_block(kind, **{spec.name: pick(1.0, 0.6) for spec in block.parameter_specs})
        for kind, block in BLOCKS.items()
    ]
    return Diagram((Node("input"), Node("parallel", branches=tuple((node,) for node in blocks))))


def make_modular_model(pick):
    chain = serialize_chain((Node("input"), make_block("first_order", time=2.0)))
    return randomize_tensors(ModularModel(0.1, ["u"], ["y"], [chain]), pick)


def make_replay(pick, directory):
    rows = pick(np.zeros((4, 2)), np.array([[1, 2], [0, 3], [-1, 1], [2, 5]]))
    path = directory / f"{pick('special', 'generic')}.csv"
    np.savetxt(path, rows, delimiter=",", header="u,y", comments="")
    plant = Replay(1.0, path=path, input="u", output="y", dt=1.0)
    return nn.ModuleList([plant, input_rates(plant)])


FACTORIES = {
    "Lorenz": lambda pick: systems.Lorenz(pick(0, 10), pick(1, 28), pick(1, 3)),
    "Chen": lambda pick: systems.Chen(pick(0, 35), pick(1, 3), pick(0, 28)),
    "Rossler": lambda pick: systems.Rossler(pick(0, 0.2), pick(0, 0.3), pick(1, 5)),
    "Chua": lambda pick: systems.Chua(pick(1, 15), pick(0, 28), pick(1, -0.1), pick(1, 0.3)),
    "MackeyGlass": lambda pick: systems.MackeyGlass(
        pick(1, 2), pick(1, 9), pick(0, 1), delays.Proportional(pick(1.0, 0.5))
    ),
    "Duffing": lambda pick: systems.Duffing(pick(0, 0.3), pick(0, 0.5), pick(0, 1.2)),
    "Pendulum": lambda pick: systems.Pendulum(pick(0, 0.3), pick(0, 0.5), pick(1, 1.2)),
    "VanDerPol": lambda pick: systems.VanDerPol(pick(0, 2), pick(0, 0.5), pick(1, 1.2)),
    "Helicopter": lambda pick: systems.Helicopter(pick(0, 0.2), thrust=pick(IDENTITY, MATRIX)),
    "Arm": lambda pick: systems.Arm(pick([2, 1, 0], [3, 0.5, 0.2]), pick(0, [5, 1])),
    "Hes1": lambda pick: systems.Hes1(
        pick(1, 90), pick(1, 5), pick(0, 0.1), delays.StateDependent(0.5, pick(0.5, 1.25))
    ),
    "Repressilator": lambda pick: systems.Repressilator(pick(0, 50), pick(0, 1), volume=pick(1, 9)),
    "Tank": lambda pick: Tank(pick(0.0, 1.0), pick(1.0, 0.2)),
    "Hopfield": make_hopfield,
    "CohenGrossberg": lambda pick: make_hopfield(
        pick, networks.CohenGrossberg, amplification=pick(1.0, [1, 2]), cubic=pick(0.0, 0.3)
    ),
    "MemristiveHopfield": lambda pick: make_hopfield(
        pick,
        networks.MemristiveHopfield,
        outer_weight=pick(ZEROS, IDENTITY),
        outer_delayed_weight=[pick(IDENTITY, ZEROS)] * len(make_delays(pick)),
        threshold=pick(1.0, [0.2, 0.5]),
        width=pick(1.0, 0.4),
    ),
    "FractionalHopfield": lambda pick: networks.FractionalHopfield(
        pick(0.0, 1.2), pick(IDENTITY, MATRIX), fractional_order=[0.7, 0.9]
    ),
    "Switched": lambda pick: systems.Switched(
        [networks.Hopfield(weight=pick(ZEROS, MATRIX)), networks.Static(1.0, MATRIX)],
        dwell_time=pick(1.0, 0.01),
        sequence=pick([0, 0], [1, 0]),
    ),
    "Diffusion": lambda pick: systems.Graph(
        [networks.Static(1.0, MATRIX)],
        systems.Diffusion(3, pick(4.0, 1.5), pick(0.0, 0.2), inner=pick(IDENTITY, MATRIX)),
    ),
    "Static": lambda pick: networks.Static(
        pick(0, 1), pick(IDENTITY, MATRIX), pick(0.0, 0.8), slope=pick(1.0, 0.3)
    ),
    "Window": lambda pick: networks.Hopfield(
        delayed_weight=pick(ZEROS, MATRIX), delay=delays.Window(0.0, 1.0, 3)
    ),
    "Graph": lambda pick: make_graph(pick, pick(0.0, 0.4)),
    "PerEdge": lambda pick: make_graph(pick, PerEdge(0.2, 0.2)),
    "Pinned": lambda pick: stability.Pinned(make_graph(pick), pick(0.0, 2.0), pick(0.0, 0.1)),
    "Model": lambda pick: make_model(pick, networks.Activations(2, make_delays(pick)[:-2])),
    "features": lambda pick: make_model(pick, make_all_features(pick)),
    "LearnedPlant": lambda pick: control.LearnedPlant(
        make_model(
            pick, networks.Linear(2), networks.CohenGrossbergModel, amplification=pick(1.0, [1, 2])
        ),
        control.Actuator((2,), pick(IDENTITY, MATRIX)),
    ),
    "hardware": make_hardware_loop,
    "Lyapunov": make_lyapunov_loop,
    "Lyapunov on a graph": make_graph_loop,
    "Composite": lambda pick: make_loop(pick, control.Direct(pick(1.0, 4.0)), make_composite(pick)),
    "inner weights": lambda pick: make_loop(
        pick,
        control.Direct(),
        control.Gradient(2.0, pick(1.0, 0.1), pick(1.0, 0.2), pick(1.0, 0.3), pick(1.0, 0.01)),
        reference=torch.sin,
        network=make_model(pick, networks.Hidden(2, 3, gain=pick(1.0, 3.0))),
    ),
    "Linear": lambda pick: make_loop(
        pick,
        control.Linear(pick(0.0, 2.0)),
        control.Frozen(),
        BufferedInputPlant(pick(IDENTITY, MATRIX), pick(1.0, 0.25)),
    ),
    "ADRC": lambda pick: make_loop(
        pick, control.ADRC(pick(1, 3), pick(1, 5), pick(1, 0.7)), control.Frozen()
    ),
    "L1": lambda pick: make_loop(
        pick, control.L1(pick(1, 3), pick(1, 5), pick(1, 0.7)), control.Frozen()
    ),
    "Impulsive": lambda pick: make_loop(
        pick, control.Impulsive(pick(1.0, 0.4), 0.01), control.Frozen()
    ),
    "Trigger": lambda pick: make_loop(
        pick,
        control.Direct(),
        control.Gradient(),
        trigger=control.Trigger(pick(1.0, 0.01), pick(0.0, 0.1), pick(1.0, 0.01), pick(1.0, 0.02)),
    ),
    "FractionalPID": lambda pick: make_loop(
        pick,
        control.FractionalPID(pick(1.0, 3.0), pick(1.0, 2.0), pick(1.0, 0.1), pick(1.0, 0.2)),
        control.FractionalGradient(pick(1.0, 4.0)),
        networks.FractionalHopfield(delayed_weight=MATRIX),
    ),
    "Identifier": lambda pick: make_loop(
        pick, control.Identifier(pick(1, 5), make_sines(pick)), control.Gradient()
    ),
    "DiscretizedTracker": lambda pick: DiscretizedTracker(
        make_loop(pick, control.Direct(1.0), make_composite(pick)).tracker, 0.1, max_delay=1.0
    ),
    "TrackingField": lambda pick: TrackingField(
        make_hardware_loop(pick), 0.01, pick(0, 0.005), 0.0, 1, 2.0, None
    ),
    "RecurrentModel": make_recurrent_model,
    "IdentifiedPlant": lambda pick: make_recurrent_model(pick).plant(),
    "NarxModel": lambda pick: randomize_tensors(NarxModel(0.1, ["u"], ["y"], 1, 2), pick),
    "RbfModel": lambda pick: randomize_tensors(RbfModel(0.1, ["u"], ["y"], 1, 2), pick),
    "ModularModel": make_modular_model,
    "Diagram": make_diagram,
}
# A network whose state dict has all of its differing tensors.
LOADED_FACTORIES = "RecurrentModel", "IdentifiedPlant", "NarxModel", "RbfModel", "Diagram"
ENSEMBLE_FACTORIES = "Hopfield", "Model", "Pinned", "Lyapunov on a graph"


def make_fixed_systems():
    """Return the systems whose matrices come from a linearization of the model."""
    model = DeadTimeModel(Tank(), (0, 1))
    with torch.no_grad():
        return [
            PIDSystem(0.1, (0, 1), 0.0, Tank()),
            _PredictiveSystem(model, 0.1, 1.0, 2.0, 0.1, 0.01),
            TrialField(Trial(Tank(), 0.1, (0, 1)), PIDSystem(0.1, (0, 1)), systems.Sines(1)),
        ]


def make_field(module):
    """Return a vector field for `module`, and its initial state."""
    if isinstance(module, control.ClosedLoop):
        return module, module.history()
    if isinstance(module, stability.Pinned):
        return module, {"x": module.graph.history}
    if isinstance(module, networks.Model):
        return module, {"x": torch.tensor([0.3, -0.6], dtype=torch.float64)}
    history = None if hasattr(module, "history") else [0.3, -0.6]
    field = systems.OpenLoop(module, lambda t: (0.5 + t).expand(field.input_shape), history)
    if hasattr(module, "dead_time"):
        field.input_shape = module.dead_time.shape
    return field, field.history()


def integrate_field(field, state, **options):
    """Take three Euler steps from a history that varies, so that each delay has an effect."""

    def evaluate_history(t):
        factor = 1 + 0.3 * torch.sin(t)
        names = state.keys() & {"x", "plant", "reference", "sensor"}
        parts = state | {name: factor * state[name] for name in names}
        return parts.get("x", parts)

    method = "rk4" if getattr(field, "fractional_order", None) else "euler"
    options = {"engine": "torchdiffeq", "method": method, "step_size": 0.01} | options
    return ddeint(field, evaluate_history, [0.0, 0.03], **options)


def step_discrete_system(system):
    """Take one step that is longer than the time constant of the law's filter."""

    def read_history(name, lag, index):
        return (inputs | state)[name] * torch.exp(-torch.as_tensor(lag))

    t = torch.tensor(0.3, dtype=torch.float64)
    inputs = {name: t.expand(shape) for name, shape in system.input_shapes.items()}
    inputs["output"] = t.expand(system.output_shape)
    with enter_solver_context():
        state = system.make_initial_state(t, inputs)
        return system(t, t, state, inputs, read_history)


@torch.no_grad()
def compute_outputs(module):
    samples = torch.sin(torch.arange(8, dtype=torch.float64))[:, None]
    if isinstance(module, IdentifiedModel):
        return module(samples, samples[:3])
    if isinstance(module, Diagram):
        return module(2 * samples)
    if isinstance(module, DiscreteTimeSystem):
        return step_discrete_system(module)
    if isinstance(module, TrackingField):
        options = module.get_solver_options(engine="torchdiffeq")
        return ddeint(module, module.history(), [0.0, 0.03], observe=module.observe, **options)
    field, state = make_field(module)
    outputs = [integrate_field(field, state)]
    if isinstance(module, control.ClosedLoop):
        outputs.append(integrate_field(field, state, observe=module.observe))
    return outputs


def collect_python_values(module):
    """Return the public numbers and flags of all submodules, whether stored or computed."""
    values = {}
    for path, child in module.named_modules():
        for name in {*vars(child), *DERIVED_ATTRIBUTES}:
            value = getattr(child, name, None)
            items = value if isinstance(value, list | tuple) else [value]
            if not name.startswith("_") and all(isinstance(item, int | float) for item in items):
                values[f"{path}.{name}"] = [float(item) for item in items]
    return values


def assert_equivalent(module, expected):
    torch.testing.assert_close(compute_outputs(module), compute_outputs(expected), rtol=0, atol=0)
    values = collect_python_values(module)
    expected_values = collect_python_values(expected)
    for stored in values, expected_values:
        stored.pop("tracker.network.maps.0.gain", None)  # the law's buffer is `inner_law.gain`
    assert values == expected_values


@pytest.mark.parametrize("name", FACTORIES)
def test_editing_in_place_equals_construction(name):
    make_module = FACTORIES[name]
    module = make_module(pick_special)
    expected = make_module(pick_generic)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(compute_outputs(module), compute_outputs(expected))
    copy_tensors(expected, module)
    assert_equivalent(module, expected)


@pytest.mark.parametrize("name", LOADED_FACTORIES)
def test_loading_a_state_dict_equals_construction(name):
    module = FACTORIES[name](pick_special)
    expected = FACTORIES[name](pick_generic)
    module.load_state_dict(expected.state_dict())
    assert_equivalent(module, expected)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
@pytest.mark.parametrize("name", ENSEMBLE_FACTORIES)
@torch.no_grad()
def test_an_ensemble_member_equals_construction(name, engine):
    field, _ = make_field(FACTORIES[name](pick_special))
    expected_field, state = make_field(FACTORIES[name](pick_generic))
    tensors = get_tensors(field)
    parameters = {
        key: value[None]
        for key, value in get_tensors(expected_field).items()
        if not value.equal(tensors[key])
    }
    members = integrate_field(field, state, engine=engine, ensemble=Ensemble(parameters=parameters))
    member = torch.utils._pytree.tree_map(lambda part: part[0], members)
    expected = integrate_field(expected_field, state)
    torch.testing.assert_close(member, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["Hopfield", "CohenGrossberg", "Static", "Model"])
def test_the_system_to_certify_follows_an_edit(name):
    module = FACTORIES[name](pick_special)
    expected = FACTORIES[name](pick_generic)
    copy_tensors(expected, module)
    actual, expected = (dataclasses.asdict(stability.as_system(x)) for x in (module, expected))
    np.testing.assert_equal(actual, expected)


def test_a_replayed_log_follows_an_edit(tmp_path):
    module = make_replay(pick_special, tmp_path)
    expected = make_replay(pick_generic, tmp_path)
    copy_tensors(expected, module)
    assert_equivalent(module[0], expected[0])
    assert module[0].history == [2, 1]
    t = torch.tensor(0.4, dtype=torch.float64)
    assert module[1](t).equal(expected[1](t))


def test_a_linearized_model_refuses_an_edit():
    for system in make_fixed_systems():
        fixed_tensors = FixedTensors(system)
        for name, tensor in get_tensors(system.model).items():
            fixed_tensors.check_unchanged()
            original = tensor.clone()
            tensor += 1
            with pytest.raises(InputError, match=f"({name}|initial_output) has changed"):
                fixed_tensors.check_unchanged()
            tensor.copy_(original)


def test_every_module_class_is_covered(tmp_path):
    shipped_classes = set()
    for info in pkgutil.walk_packages(rnn_track.__path__, "rnn_track."):
        if info.name.split(".")[1] in PACKAGES:
            shipped_classes |= {
                value
                for value in vars(importlib.import_module(info.name)).values()
                if isinstance(value, type)
                and issubclass(value, nn.Module)
                and value.__module__ == info.name
            }
    modules = [make_module(pick_generic) for make_module in FACTORIES.values()]
    for module in modules:
        if isinstance(module, control.ClosedLoop):
            module.history()  # adds the Krasovskii functional
    modules += [*make_fixed_systems(), make_replay(pick_generic, tmp_path)]
    modules.append(make_field(FACTORIES["Lorenz"](pick_generic))[0])
    covered_classes = {
        base for module in modules for child in module.modules() for base in type(child).__mro__
    }
    assert {value.__name__ for value in shipped_classes - covered_classes} == INTERNAL_CLASSES
