"""Offline fits by backpropagation through the solver, from Python and with trainer=offline."""

import math
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from rnn_track.control import ClosedLoop, Direct, Frozen, Noise
from rnn_track.errors import InputError
from rnn_track.networks import Activations, Linear, Model
from rnn_track.report.run import Run
from rnn_track.systems import MackeyGlass, Sines
from rnn_track.systems.delays import Constant, Gamma, Varying
from rnn_track.training.module import ShootingModule
from rnn_track.training.offline import fit, fit_network
from rnn_track.training.recording import Recording, record
from rnn_track.training.shooting import CubicInterpolant, ShootingLoss

QUIET = {"trainer": {"enable_progress_bar": False}}
OFFLINE = ["trainer=offline", "trainer.enable_progress_bar=false", "figures=false"]
HOPFIELD = ["experiment=unknown_hopfield", "network=hopfield", "duration=10", "survey=30", *OFFLINE]
HOPFIELD_WEIGHTS = [[2, -0.1, -1.5, -0.1], [-5, 3, -0.2, -2.5]]
LEARN_LAG = ["trainer.fit.learn=[weights,lags]", "network.features.delayed.delay=1.3"]
RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "4", "RANK": "1"}
# The variables of task 1 of 4.
CLUSTER_VARIABLES = {
    "slurm": {"SLURM_NTASKS": "4", "SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0"},
    "torchelastic": {
        **RENDEZVOUS,
        "LOCAL_RANK": "1",
        "GROUP_RANK": "1",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    },
    "lsf": {
        "LSB_JOBID": "7",
        "LSB_DJOB_RANKFILE": "hosts",
        "JSM_NAMESPACE_LOCAL_RANK": "1",
        "JSM_NAMESPACE_RANK": "1",
        "JSM_NAMESPACE_SIZE": "4",
    },
    "mpi": {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1"},
    "kubeflow": {**RENDEZVOUS, "NODE_RANK": "1"},
}


def make_parameter(value):
    return nn.Parameter(torch.tensor(value, dtype=torch.float64))


class LinearDelayPlant(nn.Module):
    """ẋ = a x + b x(t − τ) + u."""

    def __init__(self, a, b, delay):
        super().__init__()
        self.a = make_parameter(a)
        self.b = make_parameter(b)
        self.delay = delay

    def forward(self, t, x, past, u):
        return self.a * x + self.b * self.delay(t, x, past) + u


def make_sine_recording(lag=lambda t: 1.0, duration=20):
    """x = sin t + ½ sin 3t, with the input that makes it solve ẋ = −x + 2x(t − τ) + u."""
    t = torch.arange(100 * duration + 1, dtype=torch.float64)[:, None] / 100

    def compute_state(t):
        return t.sin() + 0.5 * (3 * t).sin()

    return Recording(
        compute_state(t),
        t.cos() + 1.5 * (3 * t).cos() + compute_state(t) - 2 * compute_state(t - lag(t)),
        0.01,
    )


def test_interpolant_reproduces_cubic_and_is_constant_outside_range():
    t = torch.arange(11, dtype=torch.float64) / 2
    interpolant = CubicInterpolant((t**3 - t)[:, None], 0.5)
    inside = torch.tensor([0.6, 2.0, 4.49], dtype=torch.float64)
    torch.testing.assert_close(interpolant(inside)[:, 0], inside**3 - inside)
    assert interpolant(torch.tensor([-3.0, 9.0]))[:, 0].tolist() == pytest.approx([0, 120])


def test_loss_is_zero_at_true_parameters_with_varying_delay():
    recording = make_sine_recording(lambda t: 1 + 0.5 * t.sin())
    with torch.no_grad():
        model = LinearDelayPlant(-1.0, 2.0, Varying(1.0, 0.5, 1.0))
        loss = ShootingLoss(model, recording, steps=10, skip=0.1, engine="native")
        assert loss(torch.arange(len(loss))) < 1e-12
        model.b += 0.1
        assert loss(torch.arange(len(loss))) > 1e-4


def test_engines_give_equal_gradients():
    gradients = []
    for engine in ("native", "torchdiffeq"):
        model = LinearDelayPlant(-0.5, 1.0, Constant(make_parameter(1.2)))
        loss = ShootingLoss(model, make_sine_recording(), steps=5, skip=0.1, engine=engine)
        gradients.append(torch.autograd.grad(loss(torch.arange(40)), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=0)


def test_validation_data_do_not_affect_parameters():
    recording = make_sine_recording()
    recording.inputs[1700:] *= 1.5  # inside the last fifth
    model = LinearDelayPlant(0.0, 0.0, Constant(1.0))
    one_epoch = {"adam_epochs": 0, "lbfgs_iterations": 50}
    result = fit(
        model, recording, skip=0.1, **one_epoch, trainer=QUIET["trainer"] | {"max_epochs": 1}
    )
    assert [model.a.item(), model.b.item()] == pytest.approx([-1, 2], abs=1e-4)
    assert result.validation_loss > 0.01


@pytest.mark.parametrize("guess", [1.4, 2.6])
def test_fit_recovers_mackey_glass_delay_from_noisy_recording(guess):
    noise = Noise((1,), std=0.008)  # 1 % of the reference's RMS
    network = Model(Linear(1))
    loop = ClosedLoop(MackeyGlass(delay=2.0), Sines(1), network, Direct(), Frozen(), noise=noise)
    lag = make_parameter(guess)
    gain = make_parameter(1.5)
    result = fit(MackeyGlass(gain=gain, delay=Constant(lag)), record(loop, 50.0), **QUIET)
    assert lag.item() == pytest.approx(2.0, rel=0.01)
    assert gain.item() == pytest.approx(2.0, rel=0.02)
    assert result.epochs < 40  # it stopped early


def test_recording_has_requested_excitation_and_applied_input():
    class Integrator(nn.Module):
        history = (0.5 * math.sin(1),)

        def forward(self, t, x, past, u):
            return u

    loop = ClosedLoop(Integrator(), Sines(1), Model(Linear(1)), Direct(), Frozen())
    recording = record(loop, 200.0, 0.01, excitation=0.2)
    reference = Sines(1)(torch.arange(20001, dtype=torch.float64) / 100)
    assert (recording.states - reference).std() / reference.std() == pytest.approx(0.2, rel=0.1)
    displacement = torch.cumulative_trapezoid(recording.inputs, dx=0.01, dim=0)
    torch.testing.assert_close(
        displacement, recording.states[1:] - recording.states[0], atol=5e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("delay", "options", "message"),
    [
        (1.0, {"steps": 500}, "steps is too large"),
        (1.0, {"validation": 0}, "validation"),
        (1.0, {"learn": ["biases"]}, "learn"),
        (0.0, {"learn": ["lags"]}, "no constant delay"),
        (Gamma(1.0, 2), {}, "gamma kernel"),
        (1.0, {"trainer": {"max_epoch": 3}}, "trainer.max_epoch"),
        (1.0, {"trainer": {"accelerator": "abacus"}}, "abacus"),
        (1.0, {"resume": True}, "resume requires folder"),
    ],
)
def test_invalid_option_is_named_in_error(delay, options, message):
    loop = ClosedLoop(MackeyGlass(), Sines(1), Model(Activations(1, delay)), Direct(), Frozen())
    with pytest.raises(InputError, match=message):
        fit_network(loop, make_sine_recording(), **options)


def test_offline_fit_is_frozen_and_pretrained_run_adapts(run_command):
    true_weights = np.broadcast_to([[1.0, 2, 0], [-3, 4, 0], [0, 2, 3]], (4, 3, 3))
    offline = run_command(*OFFLINE, "survey=20", "duration=10", directory="offline")
    weights = offline.trajectory["weights"]
    assert (weights == weights[0]).all()
    # The recording is chaotic, so rounding alone moves this error between 1e-3 and 6e-3.
    np.testing.assert_allclose(weights[0], true_weights, atol=2e-2)
    assert offline.metrics["rms_error"] < 1e-3
    assert offline.metrics["offline"]["data_seconds"] == 20
    assert offline.load_events("offline").Scalars("offline/validation_loss")

    online = run_command("pretrained=offline", "duration=3", "figures=false")
    np.testing.assert_array_equal(online.trajectory["weights"][0], weights[0])
    assert (online.trajectory["weights"][-1] != weights[0]).any()


def test_fit_recovers_hopfield_delay_and_resumes_bitwise(run_command, monkeypatch):
    overrides = [*HOPFIELD, *LEARN_LAG]
    expected = run_command(*overrides, directory="expected")
    assert expected.metrics["offline"]["lags"] == pytest.approx([1.0], rel=0.01)
    np.testing.assert_allclose(expected.trajectory["weights"][0], HOPFIELD_WEIGHTS, atol=1e-2)

    def run_command_until_interrupt(cls, method_name, should_interrupt, *overrides, **options):
        original_method = getattr(cls, method_name)

        def call_method_or_interrupt(self, *arguments):
            if should_interrupt(self):
                raise KeyboardInterrupt
            return original_method(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(cls, method_name, call_method_or_interrupt)
            result = run_command(*overrides, **options)
        assert result.status == 130 and "resume=out" in result.err
        return result

    # Interrupt once in each stage, after the epoch's points are logged, and once after the fit.
    handler = signal.getsignal(signal.SIGINT)
    epoch_end = (ShootingModule, "on_train_epoch_end")
    result = run_command_until_interrupt(*epoch_end, lambda module: module.epochs == 2, *overrides)
    assert signal.getsignal(signal.SIGINT) is handler
    assert bytes(Path.cwd()) not in Path("out/offline/last.ckpt").read_bytes()
    assert "network.decay was" in run_command(*overrides, "network.decay=3", "resume=out").err
    run_command_until_interrupt(
        *epoch_end, lambda module: module.epochs == 6, "resume=out", directory=None
    )
    run_command_until_interrupt(
        Run, "_prepare_chunk", lambda run: True, "resume=out", directory=None
    )
    assert run_command(*overrides, "resume=out").status == 0
    result.assert_identical(expected)

    # From now on, the run's checkpoint has the fitted network.
    shutil.rmtree("out/offline")
    duration = 2 * expected.metrics["time"]
    assert run_command("resume=out", f"duration={duration}", directory=None).status == 0
    final_weights = result.trajectory["weights"][-1]
    np.testing.assert_array_equal(final_weights, expected.trajectory["weights"][0])
    assert result.metrics["offline"]["epochs"] == expected.metrics["offline"]["epochs"]


def test_resume_rejects_fit_of_different_model(tmp_path):
    options = {"folder": tmp_path, "trainer": QUIET["trainer"] | {"max_epochs": 1}}
    fit(LinearDelayPlant(0.0, 0.0, Constant(1.0)), make_sine_recording(), **options)
    with pytest.raises(InputError, match="the model or the recording differs"):
        fit(
            LinearDelayPlant(0.5, 0.0, Constant(1.0)), make_sine_recording(), resume=True, **options
        )


@pytest.mark.parametrize("launcher", CLUSTER_VARIABLES)
def test_fit_ignores_cluster_environment(launcher, tmp_path, monkeypatch, load_run):
    def fit_plant(name):
        plant = LinearDelayPlant(0.0, 0.0, Constant(1.0))
        trainer = QUIET["trainer"] | {"max_epochs": 1}
        recording = make_sine_recording(duration=5)
        fit(plant, recording, folder=tmp_path / name, trainer=trainer, engine="torchdiffeq")
        return plant.a.item(), plant.b.item(), load_run(tmp_path / name).load_curves("offline")

    expected = fit_plant("local")
    monkeypatch.chdir(tmp_path)
    Path("hpc_ckpt_1.ckpt").write_text("another program's checkpoint")
    for name, value in CLUSTER_VARIABLES[launcher].items():
        monkeypatch.setenv(name, value)
    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: 4))
    if launcher == "mpi":
        monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi))
        monkeypatch.setattr("lightning.fabric.plugins.environments.mpi._MPI4PY_AVAILABLE", True)
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # what Lightning reads at import in task 1
    environment = dict(os.environ)
    assert fit_plant("cluster") == expected
    assert expected[2]
    assert dict(os.environ) == environment and rank_zero_only.rank == 1


def test_fit_rejects_several_nodes():
    plant = LinearDelayPlant(0.0, 0.0, Constant(1.0))
    with pytest.raises(InputError, match=r"trainer\.num_nodes must be 1"):
        fit(plant, make_sine_recording(), trainer={"num_nodes": 2})


def test_distributed_fit_matches_single_process(run_command, monkeypatch):
    for variables in CLUSTER_VARIABLES.values():  # the workers must ignore them too
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # Stop well before convergence, so that a fit to half the data would give other weights.
    few_epochs = [
        "trainer.fit.adam_epochs=1",
        "trainer.fit.lbfgs_iterations=3",
        "trainer.max_epochs=2",
    ]
    options = [
        *HOPFIELD,
        *LEARN_LAG,
        *few_epochs,
        "engine=torchdiffeq",
        "survey=10",
        "duration=0.1",
    ]
    single = run_command(*options, directory="one")
    distributed = run_command(
        *options, "trainer.devices=2", "trainer.strategy=ddp", directory="two"
    )
    assert distributed.status == 0
    np.testing.assert_allclose(
        distributed.trajectory["weights"], single.trajectory["weights"], rtol=1e-7
    )
    assert distributed.metrics["offline"]["lags"] == pytest.approx(
        single.metrics["offline"]["lags"]
    )
    assert abs(single.metrics["offline"]["lags"][0] - 1.3) > 0.01
    assert np.abs(single.trajectory["weights"][0] - HOPFIELD_WEIGHTS).max() > 0.01
