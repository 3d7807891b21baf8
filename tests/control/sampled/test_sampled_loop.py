"""`SampledLoop`: accuracy, reset, recording, snapshots, interrupts and the history length."""

import signal
import sys
import time

import numpy as np
import pytest
import torch

from rnn_track.control import Actuator, ClosedLoop, Direct, Frozen, Gradient, Linear, Noise, Tracker
from rnn_track.control.sampled import SampledController, SampledLoop, write_c
from rnn_track.errors import DivergenceError, InputError
from rnn_track.experiment.single_run import prepare_run
from rnn_track.networks import Bias, Model
from rnn_track.networks import Linear as LinearFeatures
from rnn_track.systems import Sines
from rnn_track.training.checkpoints import read_checkpoint
from rnn_track.training.online import Simulation

PENDULUM_SOURCE = """
import torch

class Pendulum(torch.nn.Module):
    history = (0.5, 0.0)
    order = 2

    def forward(self, t, x, past, u):
        angle, speed = x
        return torch.stack([speed, -9.8 * angle.sin() - 0.5 * past(0.5)[1] + u[0]])
"""


class SampledIntegrator(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return u


class ConstantDelayPlant(SampledIntegrator):
    def forward(self, t, x, past, u):
        return u - past(0.5)


class DecayingPlant(SampledIntegrator):
    def forward(self, t, x, past, u):
        return u - 10 * x


class VaryingDelayPlant(SampledIntegrator):
    def forward(self, t, x, past, u):
        return u - past(t / 2)


class PythonBranchPlant(SampledIntegrator):
    def forward(self, t, x, past, u):
        return u if x.item() < 5 else -x


class PermutedPlant(torch.nn.Module):
    history = (1.0, 2.0)

    def __init__(self):
        super().__init__()
        self.indices = torch.nn.Buffer(torch.tensor([1, 0]))

    def forward(self, t, x, past, u):
        return u - x[self.indices]


class DelayedFeatures(LinearFeatures):
    def forward(self, t, x, past):
        return past(0.25)


class UnbatchedLaw(Gradient):
    """Its `estimate` is valid for one state only, not for a batch."""

    def estimate(self, state, initial):
        return state["weights"].reshape(1, 1)


def make_proportional_loop(kp=4.0, plant=None, **options):
    parts = Sines(1, amplitude=0.0), Model(Bias(1)), Linear(kp, 0.0), Frozen()
    return ClosedLoop(plant or SampledIntegrator(), *parts, **options)


def solve_recurrence(gain, delay_samples, row_count):
    """x[k + 1] = x[k] − gain · x[k − delay_samples], with no input before it first arrives."""
    states = [1.0]
    for index in range(row_count - 1):
        feedback = states[index - delay_samples] if index >= delay_samples else 0.0
        states.append(states[-1] - gain * feedback)
    return np.array(states)


def test_reset_rereads_buffers_and_changes_the_latency():
    loop = make_proportional_loop(input_gain=1.0, input_delay=0.1)
    sampled = SampledLoop(loop, 0.1)
    np.testing.assert_allclose(sampled.run(30)["plant"][:, 0], solve_recurrence(0.4, 1, 30))
    loop.controller.kp.fill_(1.0)
    loop.process.input_gain.fill_(2.0)
    sampled.reset(latency=0.2)
    np.testing.assert_allclose(sampled.run(30)["plant"][:, 0], solve_recurrence(0.2, 3, 30))
    loop.process.input_delay.fill_(0.2)
    sampled.reset()
    for latency in (-1.0, float("nan"), 1e9, "long"):
        with pytest.raises(InputError, match=r"^latency must"):
            sampled.reset(latency)
    run = sampled.run(30, record_weights=False)
    np.testing.assert_allclose(run["plant"][:, 0], solve_recurrence(0.2, 4, 30), atol=1e-12)
    np.testing.assert_array_equal(run["t"], np.arange(30) / 10)
    assert "weights" not in run


def test_reset_rereads_actuator_lag_and_noise_seed():
    loop = make_proportional_loop(input_lag=0.5, noise=Noise((1,), 0.1, seed=1))
    sampled = SampledLoop(loop, 0.1)
    noise = Noise((1,), 0.1, seed=2)
    loop.process.noise.seed.copy_(noise.seed)
    loop.process.input_lag.fill_(0.05)
    sampled.reset()
    command = -4 * (1 + noise(torch.zeros((), dtype=torch.float64)).item())
    expected = 1 + command * (0.1 - 0.05 * (1 - np.exp(-2)))
    assert sampled.run(2)["plant"][1, 0] == pytest.approx(expected, abs=1e-12)


def test_reset_applies_changed_integer_constant():
    """With no feedback, ẋ = −x[indices] becomes ẋ = −x."""
    loop = ClosedLoop(PermutedPlant(), Sines(2, 0.0), Model(Bias(2)), Linear(0.0, 0.0), Frozen())
    sampled = SampledLoop(loop, 0.1)
    sampled.run(11)
    loop.plant.indices.copy_(torch.tensor([0, 1]))
    sampled.reset()
    np.testing.assert_allclose(sampled.run(11)["plant"][-1], np.exp(-1) * np.array([1, 2]), 1e-6)


def test_consecutive_runs_continue_across_strides_and_observers():
    sampled = SampledLoop(make_proportional_loop(1.0), 0.1, latency=0.3)
    runs = [sampled.run(2, 3), sampled.run(40, record_weights=False), sampled.run(3, 2)]
    indices = [0, 3, *range(6, 46), 46, 48, 50]
    states = np.concatenate([run["plant"][:, 0] for run in runs])
    np.testing.assert_allclose(states, solve_recurrence(0.1, 3, 51)[indices], atol=1e-12)
    assert ["weights" in run for run in runs] == [True, False, True]


def test_simulation_records_effort_between_its_samples():
    simulation = Simulation(SampledLoop(make_proportional_loop(), 0.1), 0.9, 0.3)
    states = np.concatenate([chunk["plant"][:, 0] for chunk in simulation])
    np.testing.assert_allclose(states, 0.6 ** np.arange(0, 12, 3))
    expected = [(k / 10, 4 * 0.6**k) for k in (1, 2, 4, 5, 7, 8)]
    np.testing.assert_allclose(simulation.backend.transients, expected)


@pytest.mark.parametrize(
    ("law", "sensor_range"),
    [(Gradient, None), (Gradient, (-0.05, 5)), (UnbatchedLaw, (-0.05, 0.9))],
)
def test_simulation_matches_step_interface(law, sensor_range):
    """With a range, the delayed feature reads across gaps. The last case also starts late."""
    network = Model(DelayedFeatures(1), weights=0.3)
    noise = Noise((1,), 0.05)
    reference = Sines(1, amplitude=0.05)
    loop = ClosedLoop(
        DecayingPlant(), reference, network, Direct(4.0), law(), noise=noise, input_limit=0.3
    )
    run = SampledLoop(loop, 0.012, sensor_range=sensor_range).run(400)
    controller = SampledController(loop.tracker, 0.012, sensor_range=sensor_range)
    times = torch.from_numpy(run["t"])
    rows = zip(
        run["plant"] + noise(times).numpy(), run["reference"], reference(times, 1), strict=True
    )
    is_skipped = []
    for index, arguments in enumerate(rows):
        u = controller.step(run["t"][index], *arguments)
        np.testing.assert_allclose(run["control"][index], u, atol=1e-10)
        np.testing.assert_allclose(run["weights"][index], controller.weights, atol=1e-10)
        is_skipped.append(controller.missed > 0)
    if sensor_range is not None:
        assert is_skipped[0] == (law is UnbatchedLaw)
        assert np.count_nonzero(np.diff(is_skipped[:-30])) > 10


def test_plant_that_cannot_be_compiled_runs_on_torchdiffeq(caplog):
    run = SampledLoop(make_proportional_loop(plant=PythonBranchPlant()), 0.1, 0.2).run(8)
    np.testing.assert_allclose(run["plant"][:, 0], solve_recurrence(0.4, 2, 8), atol=1e-12)
    assert "torchdiffeq" in caplog.text


def test_divergence_error_contains_partial_result():
    sampled = SampledLoop(make_proportional_loop(input_gain=10.0), 0.1)
    with pytest.raises(DivergenceError, match="lower dt or the gains") as caught:
        sampled.run(1000)
    states = caught.value.partial["plant"][:, 0]
    assert len(states) == pytest.approx(np.log(sys.float_info.max) / np.log(3), abs=6)
    np.testing.assert_allclose(states, (-3.0) ** np.arange(len(states)))
    assert caught.value.time == pytest.approx(len(states) / 10, abs=0.11)
    sampled.reset()
    np.testing.assert_allclose(sampled.run(3)["plant"][:, 0], [1, -3, 9])


def test_snapshot_restores_delayed_input_and_measurement():
    options = {"input_lag": 0.03, "input_delay": 0.13, "sensor_filter": 0.02}
    loop = make_proportional_loop(1.0, sensor_delay=0.27, **options)
    first, resumed = (Simulation(SampledLoop(loop, 0.1), 3.0, 0.1) for _ in range(2))
    chunks = iter(first)
    while first.sample_index < 7:
        next(chunks)
    snapshot = first.get_snapshot()
    resumed.restore_snapshot(snapshot)
    expected, actual = (np.concatenate([x["plant"] for x in run]) for run in (chunks, resumed))
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(InputError, match=r"latency was 0\.13, and is now 0\.23"):
        Simulation(SampledLoop(loop, 0.1, 0.1), 3.0, 0.1).restore_snapshot(snapshot)


def test_interrupt_stops_long_run():
    sampled = SampledLoop(make_proportional_loop(), 0.1)
    sampled.run(1)
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    start_time = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.4)
    try:
        with pytest.raises(KeyboardInterrupt):
            sampled.run(2, 5 * 10**8)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert time.process_time() - start_time < 2
    sampled.reset()
    np.testing.assert_allclose(sampled.run(3)["plant"][:, 0], [1, 0.6, 0.36])


def test_constant_delay_in_custom_plant_needs_no_max_delay():
    """By the method of steps, ẋ = −x(t − 0.5) gives 1 − t + max(t − 0.5, 0)²/2 until t = 1."""
    run = SampledLoop(make_proportional_loop(0.0, ConstantDelayPlant()), 0.01).run(101)
    expected = 1 - run["t"] + (run["t"] - 0.5).clip(0) ** 2 / 2
    np.testing.assert_allclose(run["plant"][:, 0], expected, atol=1e-12)


def test_time_varying_delay_is_checked_against_max_delay():
    """ẋ = −x(t/2) has the series Σ (−t)ᵏ / (k! 2^(k(k − 1)/2))."""
    loop = make_proportional_loop(0.0, VaryingDelayPlant())
    with pytest.raises(InputError, match="max_delay"):
        SampledLoop(loop, 0.01, max_delay=0.2).run(101)
    expected = 1 - 1 + 1 / 4 - 1 / 48 + 1 / 1536 - 1 / 122880
    final_state = SampledLoop(loop, 0.01).run(101)["plant"][-1, 0]
    assert final_state == pytest.approx(expected, abs=1e-5)


def test_constant_delay_in_custom_features_needs_no_max_delay(compile_export, tmp_path):
    """With y = r = t and Ŵ = 2, u = 1 − 2 max(t − 0.25, 0)."""
    network = Model(DelayedFeatures(1), weights=2.0)
    controller = SampledController(Tracker(network, Direct(4.0), Frozen(), Actuator((1,))), 0.01)
    write_c(controller, tmp_path)
    times = np.arange(100) / 100
    for implementation in (controller, compile_export(tmp_path, (1,))):
        commands = [
            implementation.step(t, np.array([t]), np.array([t]), np.ones(1))[0] for t in times
        ]
        np.testing.assert_allclose(commands, 1 - 2 * (times - 0.25).clip(0), atol=1e-12)


def test_readme_pendulum_runs_sampled_without_max_delay(compose_config, tmp_path):
    (tmp_path / "my_plant.py").write_text(PENDULUM_SOURCE)
    settings = f"experiment=custom plant._target_={tmp_path}/my_plant.py:Pendulum figures=false"
    sampling = "sampling.dt=0.01 sampling.latency=0.02"
    metrics = prepare_run(compose_config(f"{settings} {sampling}"), tmp_path / "run").execute(False)
    assert metrics["status"] == "finished" and metrics["rms_error"] < 0.02


@pytest.mark.parametrize(("latency", "quantum"), [(0, 0), (0.03, 0), (0.1, 0), (0.125, 0.07)])
def test_loop_with_latency_and_quantization_matches_recurrence(latency, quantum):
    zero_reference = Sines(1, amplitude=0.0)
    loop = ClosedLoop(
        SampledIntegrator(), zero_reference, Model(Bias(1)), Linear(4.0, 0.0), Frozen()
    )
    run = SampledLoop(loop, 0.1, latency, quantum).run(20)
    delay_samples, delay_remainder = divmod(round(latency * 1000), 100)
    x = [1.0]
    commands = [0.0] * (delay_samples + 1)
    for _ in range(19):
        commands.append(-4 * (quantum * round(x[-1] / quantum) if quantum else x[-1]))
        x.append(
            x[-1]
            + (
                delay_remainder * commands[-delay_samples - 2]
                + (100 - delay_remainder) * commands[-delay_samples - 1]
            )
            / 1000
        )
    np.testing.assert_allclose(run["plant"][:, 0], x, atol=1e-12)


@pytest.mark.parametrize(
    "overrides",
    [
        "start=0.5",
        "start=0 controller=pid input.limit=150 delay=gamma",
        "experiment=unknown_hopfield network=hopfield controller=direct law=composite",
        # ṙ(0) = 0, since only the sampled law starts its derivative filter at the first input.
        "experiment=unknown_hopfield network=hopfield input.lag=0.02 reference=spline",
        "experiment=arm network=hidden network.features.hidden.gain=1 law=leakage",
    ],
)
def test_sampled_loop_converges_to_continuous_loop(overrides, build_experiment):
    loop = build_experiment(overrides)
    continuous = loop.simulate(torch.linspace(0, 2, 21, dtype=torch.float64), rtol=1e-8, atol=1e-8)
    deviations = []
    for every in (125, 500):
        run = SampledLoop(loop, 0.1 / every, substeps=1).run(21, every)
        deviations.append(
            [abs(run[name] - continuous[name].numpy()).max() for name in ("plant", "weights")]
        )
    coarse, fine = np.array(deviations)
    assert fine[0] < coarse[0] / 3
    # After 2 s the least-squares weights are still ill-conditioned, and converge more slowly.
    assert fine[1] < coarse[1] / (1.5 if loop.law.compensates else 3)
    assert fine[0] < 0.01 * continuous["plant"].abs().max()


def test_train_runs_the_sampled_loop(compose_config, tmp_path):
    settings = "experiment=unknown_hopfield network=hopfield duration=40 figures=false"
    run = prepare_run(
        compose_config(f"{settings} sampling.dt=0.005 sampling.latency=0.001"), tmp_path
    )
    metrics = run.execute(progress=False)
    assert metrics["engine"] == "native" and metrics["rms_error"] < 1e-3
    weights = read_checkpoint(tmp_path)["network"]["weights"]
    assert abs(weights).max() == pytest.approx(5, abs=0.1)  # the plant's largest weight
    with pytest.raises(InputError, match=r"sampling.dt = 0.2 is too long"):
        prepare_run(compose_config(f"{settings} sampling.dt=0.2"), tmp_path)
