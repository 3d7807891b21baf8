"""A divergence verdict depends neither on the units, nor on a load that the loop rejects."""

import numpy as np
import pytest
import torch

from rnn_track.analysis import detect_divergence
from rnn_track.analysis.divergence import DivergenceCurves, find_divergence_time
from rnn_track.analysis.forcing import ForcedError, estimate_forced_error
from rnn_track.control import ClosedLoop, Frozen, Linear, Noise
from rnn_track.networks import Bias, Model
from rnn_track.systems import Sines

T = np.linspace(0, 40, 4001)


class LoadedIntegrator(torch.nn.Module):
    """ẋ = gain · u + offset + load · sin 3t."""

    history = (0.0,)

    def __init__(self, load=0.0, offset=0.0, gain=1.0):
        super().__init__()
        self.load = torch.nn.Buffer(torch.tensor(float(load), dtype=torch.float64))
        self.offset = offset
        self.gain = gain

    def forward(self, t, x, past, u):
        return self.gain * u + self.offset + self.load * torch.sin(3 * t)


def make_loop(plant, kp=20.0, **options):
    return ClosedLoop(plant, Sines(1), Model(Bias(1)), Linear(kp, 0.0), Frozen(), **options)


def make_signals(reference, error):
    columns = {"plant": reference + error, "reference": reference, "control": 1 - 20 * error}
    return {"t": T} | {name: column[:, None] for name, column in columns.items()}


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_forced_error_is_load_over_loop_gain(unit):
    loop = make_loop(LoadedIntegrator(100 * unit, 40 * unit, gain=unit), kp=20 / unit)
    assert estimate_forced_error(loop, 40.0) == pytest.approx((7 * unit, 10 * unit), rel=0.02)


def test_forced_error_of_second_order_plant_excludes_its_stiffness():
    class Spring(torch.nn.Module):
        history = (1.0, 0.0)
        order = 2

        def forward(self, t, x, past, u):
            return torch.stack([x[1], u[0] - 1000 * x[0] + 50])

    network = Model(Bias(2), order=2)
    loop = ClosedLoop(Spring(), Sines(1), network, Linear(20.0, 0.0), Frozen(), surface=5.0)
    assert estimate_forced_error(loop, 40.0) == pytest.approx((50 / (20 * 5), 0))


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_rejected_load_is_not_divergence(unit):
    reference = 1e-4 * unit * np.sin(T)
    loop = make_loop(LoadedIntegrator(100 * unit))
    error = unit * np.imag(100 / (20 + 3j) * (np.exp(3j * T) - np.exp(-20 * T)))
    assert detect_divergence(make_signals(reference, error), loop) is None
    limit_cycle = 30 * unit * np.sin(30 * T)
    assert "oscillation" in detect_divergence(make_signals(reference, error + limit_cycle), loop)

    offset = make_signals(reference, 5 * unit * (1 - np.exp(-20 * T)))
    assert detect_divergence(offset, make_loop(LoadedIntegrator(offset=100 * unit))) is None
    assert "offset" in detect_divergence(offset, make_loop(LoadedIntegrator()))

    noise = make_signals(reference, unit * np.random.default_rng(0).normal(size=len(T)) * (T > 0))
    assert detect_divergence(noise, make_loop(LoadedIntegrator(), noise=Noise((1,), unit))) is None


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_blow_up_time_does_not_depend_on_unit(unit):
    error = unit * np.exp(T)
    curves = DivergenceCurves(error, unit + 0 * T, error, 0 * T)
    time = find_divergence_time(T, curves, 1000.0, lambda *_: ForcedError(0.0, 0.0))
    assert time == pytest.approx(np.log(1000), abs=0.01)


def test_commands_accept_rejected_disturbance_at_tiny_reference(run_command):
    overrides = [
        *("experiment=custom", f"plant._target_='{__file__}:LoadedIntegrator'", "amplitude=1e-4"),
        *("network=linear", "controller=linear", "controller.ki=0", "law=frozen", "duration=40"),
        "figures=false",
    ]
    run = run_command(*overrides, "disturbance=sines", "disturbance.amplitude=1000")
    assert run.metrics["status"] == "finished"
    sweep = "+plant.load={grid:[1,1000]}", "controller.kp={grid:[20,200]}", "input.delay=0.01"
    ensemble = run_command(*overrides, *sweep, directory="ensemble")
    # kp · delay exceeds π/2 at kp = 200.
    assert (ensemble.metrics["members"], ensemble.metrics["diverged"]) == (4, 2)
    assert ensemble.metrics["worst"]["settings"] == {"controller.kp": 20, "plant.load": 1000}


def test_lorenz_under_pi_with_excessive_latency_is_diverged(run_command):
    result = run_command(
        *("experiment=unknown_lorenz", "controller=linear", "law=frozen", "figures=false"),
        *("sampling.dt=0.01", "sampling.latency=0.04", "save_weights=false"),
    )
    assert (result.status, result.metrics["status"]) == (1, "diverged")
    assert "sampling.latency=0.04" in result.metrics["reason"]
