"""Tests of user-defined plants, and of settings that could silently give a wrong result."""

import networkx
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from rnn_track.errors import DivergenceError, InputError
from rnn_track.systems import Coupling, Graph
from rnn_track.systems.past import PastView, make_constant_reader
from rnn_track.training.checkpoints import load_network, make_checkpoint, read_checkpoint

HOPFIELD = "experiment=unknown_hopfield network=hopfield"
SHORT_RUN = "duration=1 survey=10 figures=false"
OFFLINE_FIT = "trainer=offline trainer.enable_progress_bar=false trainer.max_epochs=1"


class Leak(torch.nn.Module):
    history = (0.1, 0.2)

    def __init__(self, decay=1.0, order=1, limit=None):
        super().__init__()
        self.decay = decay
        self.order = order
        self.input_limit = limit

    def forward(self, t, x, past, u):
        return -self.decay * x + u


class RandomPlant(Leak):
    def __init__(self, decay=1.0):
        super().__init__(decay)
        self.draws = torch.rand(()).item(), np.random.rand()  # noqa: NPY002


class VaryingGainPlant(Leak):
    def input_matrix(self, x):
        return torch.eye(2) * (2 + torch.sin(x[0]))

    def forward(self, t, x, past, u):
        return -x + self.input_matrix(x) @ u


class SwitchedGainPlant(VaryingGainPlant):
    def input_matrix(self, x):
        return torch.eye(2) * (2.0 if x[0] > 0 else 3.0)


class LateNonlinearPlant(Leak):
    def forward(self, t, x, past, u):
        return u - torch.where(t > 2, x.square().sum() * x, x)


class InPlacePlant(Leak):
    def forward(self, t, x, past, u):
        u *= 0.5
        x *= -1
        return x + u


class HalfGainPlant(Leak):
    def forward(self, t, x, past, u):
        return -x + 0.5 * u


class Spring(Leak):
    def forward(self, t, x, past, u):
        return torch.stack([x[1], u[0] - x[0]])


class DeadZone(Leak):
    def forward(self, t, x, past, u):
        return -x + torch.nn.functional.softshrink(u, 30.0) * torch.tensor([1e-6, 1e6]) * (t > 5)


class FiniteEscapePlant(Leak):
    history = (0.5,)

    def forward(self, t, x, past, u):
        return x**2 + u


def make_plant_overrides(name):
    return f"experiment=custom network=linear plant._target_={__file__}:{name}"


def test_offline_fit_is_exact_with_unbatched_input_matrix(run_command):
    overrides = f"{make_plant_overrides('VaryingGainPlant')} {SHORT_RUN} {OFFLINE_FIT}"
    result = run_command(*overrides.split(), "duration=4", "trainer.max_epochs=7")
    weights = read_checkpoint(result.directory)["network"]
    slopes = weights["weights"][:, 1:] * weights["normaliser"] / weights["scale"]
    torch.testing.assert_close(slopes, -torch.eye(2).double(), atol=1e-4, rtol=0)


def test_branching_input_matrix_is_evaluated_per_state(build_experiment):
    x = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])
    assert build_experiment(make_plant_overrides("SwitchedGainPlant")).actuator.compute_effect(
        x, x
    ).tolist() == [[2, 2], [-3, 3]]


def test_random_plant_parameters_depend_on_seed_and_persist_after_change(build_experiment):
    initial_rng_state = torch.get_rng_state()
    first, repeated, other = (
        build_experiment(
            f"{make_plant_overrides('RandomPlant')} change.at=1 +change.plant.decay=2 seed={seed}"
        )
        for seed in (0, 0, 1)
    )
    assert first.plant.draws == repeated.plant.draws == first.process.last_plant.draws
    assert not set(first.plant.draws) & set(other.plant.draws)
    assert torch.equal(initial_rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("saved", "other", "expected_text"),
    [
        ("", "network.features.delayed.activation=relu", "features.delayed.activation"),
        ("", "lag=2", "lag"),
        ("", "network.decay=3", "network.decay"),
        ("network.scale=auto", "network.scale=1", "network.scale"),
    ],
)
def test_load_network_rejects_different_network_of_same_shape(
    build_experiment, tmp_path, saved, other, expected_text
):
    torch.save(
        make_checkpoint(build_experiment(f"{HOPFIELD} {saved}").network, 0.0, {}),
        tmp_path / "saved.pt",
    )
    load_network(build_experiment(f"{HOPFIELD} {saved} seed=1").network, tmp_path / "saved.pt")
    with pytest.raises(InputError, match=expected_text):
        load_network(build_experiment(f"{HOPFIELD} {other}").network, tmp_path / "saved.pt")


def test_compare_freezes_inner_weights(run_command):
    overrides = (
        f"experiment=unknown_hopfield network=hidden network.features.hidden.gain=50 {SHORT_RUN}"
    )
    overrides = f"{overrides} {OFFLINE_FIT} network.features.hidden.units=4".split()
    methods = "methods=[offline_integral]", "seeds=1", "change.at=null", "conditions=null"
    result = run_command(*overrides, *methods, name="compare")
    assert result.status == 0 and "Error before" not in result.out
    fitted_network, final_network = (
        read_checkpoint(result.directory / name / "seed_0")["network"]
        for name in ("offline", "offline_integral")
    )
    assert all(torch.equal(fitted_network[name], final_network[name]) for name in fitted_network)


def test_user_nodes_are_batched_only_if_batched_is_true():
    node = LateNonlinearPlant()
    coupling = Coupling(graph=networkx.cycle_graph(3))
    t = torch.tensor(3.0)
    x = torch.arange(6.0, dtype=torch.float64).reshape(3, 2)
    expected = coupling.build_matrix() @ x - x.square().sum(1, keepdim=True) * x
    torch.testing.assert_close(
        Graph([node], coupling)(t, x, PastView(make_constant_reader(x)), 0 * x), expected
    )
    node = Leak()
    node.batched = True
    assert len(Graph([node], coupling).groups) == 1


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_in_place_plant_does_not_modify_controller_tensors(build_experiment, engine):
    times = torch.linspace(0, 0.1, 3, dtype=torch.float64)
    runs = (
        build_experiment(make_plant_overrides(name)).simulate(times, engine=engine)
        for name in ("InPlacePlant", "HalfGainPlant")
    )
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    "case",
    [
        f"{make_plant_overrides('Spring')} +plant.order=2",
        f"{make_plant_overrides('Spring')} controller=identifier",
        make_plant_overrides("DeadZone"),
    ],
)
def test_valid_plants_pass_validation(build_experiment, case):
    assert build_experiment(case).history()["plant"].tolist() == [0.1, 0.2]


def test_identifier_survey_is_limited_to_run_duration(build_experiment):
    # x = 1/(2 − t), whose mean over the first second is ln 2.
    loop = build_experiment(
        f"{make_plant_overrides('FiniteEscapePlant')} controller=identifier duration=1"
    )
    assert loop.network.centre.item() == pytest.approx(np.log(2), rel=1e-2)
    with pytest.raises(DivergenceError, match=r"network\.scale"):
        build_experiment(
            f"{make_plant_overrides('FiniteEscapePlant')} controller=identifier duration=3"
        )


def test_override_may_use_relative_interpolation(run_command):
    overrides = "controller=pid", "law=frozen", "controller.kp=7", "controller.ki=${.kp}"
    result = run_command(*f"{HOPFIELD} {SHORT_RUN} duration=0.02".split(), *overrides)
    assert result.status == 0
    assert OmegaConf.load(result.directory / ".hydra/config.yaml").controller.ki == 7


def test_lyapunov_metric_is_absent_if_control_never_starts(run_command):
    result = run_command("duration=0.1", "figures=false", "++seed=1", "+unit=2", "lag=${unit}")
    assert "lyapunov" in result.trajectory and "lyapunov_max_increase" not in result.metrics


@pytest.mark.parametrize(
    ("name", "overrides", "expected_text"),
    [
        ("train", f"{make_plant_overrides('Leak')} +plant.order=2", "plant.order is 2"),
        ("train", make_plant_overrides("Spring"), "order = 2"),
        ("train", f"{make_plant_overrides('Spring')} coupling=ring", "order = 2"),
        ("train", f"{HOPFIELD} duration=40 change.at=50", "change.at must be below"),
        ("train", f"{HOPFIELD} duration=40 failure.at=40", "failure.at must be below"),
        (
            "train",
            f"{make_plant_overrides('Leak')} change.at=1 +change.plant.limit=0.1",
            "input_limit",
        ),
        ("train", f"{HOPFIELD} amplitude=0 noise.percent=50", "noise.std"),
        ("train", "+nosie.percent=5", "Did you mean noise?"),
        ("train", "+seeds=5", "seeds is not a setting"),
        ("train", "+nodes=5", "nodes is not a setting"),
        ("train", "experiment=dead_time input.lag=0.1", "input.lag does not apply"),
        ("train", "experiment=helicopter controller.beta=-5", "controller.beta"),
        ("train", "trainer=offline law.gain=-5", "law.gain"),
        (
            "train",
            f"{make_plant_overrides('Leak')} network.features.linear=null controller=lyapunov",
            "κ is 0",
        ),
        (
            "train",
            f"{HOPFIELD} {SHORT_RUN} {OFFLINE_FIT} +trainer.gradient_clip_val=1",
            "gradient_clip_val",
        ),
        ("compare", "trainer=online methods=[offline]", "trainer must be offline"),
        (
            "compare",
            "network=hidden network.features.hidden.gain=1 methods=[online_gradient]",
            "online_gradient",
        ),
        ("certify", "delay=1", "delay.at"),
        ("train", "delay=2", "delay must be one of constant"),
        ("train", "duration=${nothing}", "duration: Interpolation key 'nothing' not found"),
        ("train", "duration=[1", "Error: duration=[1: no viable"),
    ],
)
def test_invalid_config_is_refused_before_simulation(run_command, name, overrides, expected_text):
    result = run_command(*overrides.split(), name=name)
    assert result.status == 1
    assert expected_text in result.err
    assert not result.directory.exists()
