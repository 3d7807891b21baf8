"""Complete experiments: accuracy, faults, and a user's plant."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rnn_track import ddeint
from rnn_track.control import LearnedPlant, Noise
from rnn_track.systems import Lorenz

PI = "controller=linear law=frozen"
COMPOSITE = "controller=direct law=composite_high_gain"
LORENZ = f"experiment=unknown_lorenz network=polynomial {COMPOSITE}"
SET_POINT = "reference=steps reference.times=[0] reference.values=[0.6]"
EXAMPLE = Path(__file__).parents[2] / "examples" / "my_plant.py"


@pytest.mark.parametrize(
    "overrides", [LORENZ, f"experiment=unknown_hopfield network=hopfield {COMPOSITE}"]
)
def test_spanning_features_identify_plant_exactly(
    overrides, build_experiment, simulate_loop, compute_final_rms
):
    _, run = simulate_loop(build_experiment(overrides), 100.0, 0.1, 1e-11)
    assert compute_final_rms(run["error"]) < 1e-8 and run["weight_error"][-1] < 1e-6


def test_identifier_recovers_the_lorenz_equations(build_experiment):
    loop = build_experiment("experiment=identify_lorenz survey=10")
    states = ddeint(loop, loop.history(), torch.tensor([0.0, 50.0]), rtol=1e-10, atol=1e-10)
    loop.adopt({name: values[-1] for name, values in states.items()})
    x = torch.tensor([[1.0, 2.0, 3.0], [-8.0, 7.0, 27.0]], dtype=torch.float64)
    actual = LearnedPlant(loop.network, loop.actuator)(0, x, None, torch.zeros_like(x))
    expected = x.new_tensor([[10, 23, -6], [150, -15, -128]])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_ideal_weights_are_reported_only_if_they_exist(build_experiment):
    for overrides, exists in [
        (LORENZ, True),
        ("experiment=unknown_chua network=polynomial", False),
        ("network.features.delayed.delay=1.001", False),
        ("delay=gamma network.features.delayed.delay=1.0", False),
    ]:
        loop = build_experiment(overrides)
        loop.history()
        assert (loop.ideal_weights is not None) == exists, overrides


def test_controller_never_evaluates_the_plant(build_experiment):
    class CallCountingLorenz(Lorenz):
        calls = 0

        def forward(self, *arguments):
            CallCountingLorenz.calls += 1
            return super().forward(*arguments)

    loop = build_experiment(LORENZ, CallCountingLorenz())
    state = loop.history()
    before = CallCountingLorenz.calls
    loop.observe(torch.zeros((), dtype=torch.float64), state, None)
    assert CallCountingLorenz.calls == before
    assert loop.plant not in list(loop.tracker.modules())


@pytest.mark.parametrize("event", ["change.at=30", "failure.at=30 network=hidden"])
def test_error_recovers_after_fault(event, build_experiment, simulate_loop):
    t, run = simulate_loop(build_experiment(f"{LORENZ} {event}"), 100.0, 0.02, 1e-6)
    error = run["error"].norm(dim=-1)
    peak_error = error[(t >= 30) & (t < 35)].max()
    assert peak_error > 3 * error[(t > 25) & (t < 30)].max()
    assert error[t > 90].max() < peak_error / 5
    if "failure" in event:
        assert (run["weights"][-1] == 0).all(0).sum() == round(0.3 * 52)


def test_adopt_zeroes_failed_neurons_only_after_failure(build_experiment):
    loop = build_experiment(f"{LORENZ} law=gradient failure.at=1 failure.fraction=0.5")
    with torch.no_grad():
        states = ddeint(loop, loop.history(), torch.tensor([0.0, 0.5, 1.5]), jumps=loop.jumps)
    for row, failed_count in ((1, 0), (2, 5)):
        loop.adopt({name: values[row] for name, values in states.items()})
        assert (loop.network.weights == 0).all(0).sum() == failed_count


def test_input_gain_and_disturbance_give_analytic_steady_state(build_experiment, simulate_loop):
    class FirstOrderPlant(torch.nn.Module):
        history = (0.0,)

        def forward(self, t, x, past, u):
            return u - x

    loop = build_experiment(
        f"experiment=custom {PI} controller.ki=0 network=linear amplitude=0 reference.offset=2 "
        "input.gain=0.7 disturbance=steps disturbance.times=[0,1] disturbance.values=[0,3]",
        FirstOrderPlant(),
    )
    _, run = simulate_loop(loop, 4.0, 1.0)
    assert run["plant"][1].item() == pytest.approx(28 / 15, abs=1e-5)  # 0 = 14(2 − x) − x + d
    assert run["plant"][4].item() == pytest.approx(31 / 15, abs=1e-7)


def test_noise_is_seeded_and_has_given_std():
    t = torch.linspace(0, 400, 20011, dtype=torch.float64)
    noise = Noise((2,), [0.1, 3.0], seed=4)(t)
    torch.testing.assert_close(noise.std(0), noise.new_tensor([0.1, 3.0]), rtol=0.03, atol=0)
    assert torch.corrcoef(noise.T)[0, 1].abs() < 0.03
    assert torch.equal(noise, Noise((2,), [0.1, 3.0], seed=4)(t))
    assert not torch.allclose(noise, Noise((2,), [0.1, 3.0], seed=5)(t))


def test_adaptive_loop_has_lower_error_than_pi_under_measurement_noise(
    build_experiment, simulate_loop, compute_final_rms
):
    loop = build_experiment(f"{LORENZ} noise.percent=1 {PI} controller.ki=0")
    assert loop.process.noise.std.tolist() == pytest.approx([0.1 * 0.625**0.5] * 3, rel=0.02)
    t, run = simulate_loop(loop, 1.0, tolerance=1e-5)
    expected = loop.reference(t, 1) - 20 * (run["error"] + loop.process.noise(t))
    torch.testing.assert_close(run["control"], expected)

    learned, baseline = (
        simulate_loop(build_experiment(f"{LORENZ} noise.percent=1 {other}"), 40.0, 0.1, 1e-5)[1]
        for other in ("", PI)
    )
    assert compute_final_rms(learned["error"]) < compute_final_rms(baseline["error"]) / 10


@pytest.mark.parametrize(("ridge", "has_drift"), [("", False), ("law.ridge=0", True)])
@pytest.mark.parametrize(
    "case",
    [
        "unknown_mackey_glass network=gaussian_bumps",
        f"unknown_hopfield network=hopfield {SET_POINT}",
    ],
)
def test_ridge_prevents_weight_drift_under_noise(
    case, ridge, has_drift, build_experiment, simulate_loop
):
    loop = build_experiment(f"experiment={case} {COMPOSITE} noise.percent=1 {ridge}")
    weight_norms = simulate_loop(loop, 300.0, 1.0, 1e-4)[1]["weights"].flatten(1).norm(dim=1)
    assert (weight_norms[-1] > 30) == has_drift  # either plant needs weights of a norm of about 7


@pytest.mark.parametrize("name", ["helicopter", "arm"])
def test_second_order_plants_have_lower_error_than_pi(
    name, build_experiment, simulate_loop, compute_final_rms
):
    _, run = simulate_loop(build_experiment(f"experiment={name}"), 40.0, 0.1, 1e-5)
    _, baseline = simulate_loop(build_experiment(f"experiment={name} {PI}"), 40.0, 0.1, 1e-5)
    assert compute_final_rms(run["error"]) < compute_final_rms(baseline["error"]) / 5
    if name == "helicopter":
        assert (run["control"].abs().amax(0) <= torch.tensor([24.0, 15.0])).all()


def test_langevin_reference_gives_ornstein_uhlenbeck_error(build_experiment, simulate_loop):
    # With exact weights, de = −ke dt − h dW, whose variance is h²/2k.
    loop = build_experiment(
        "experiment=hes1_langevin controller=direct law=frozen "
        "network.weights=[[2,-0.1,-1.5,-0.1],[-5,3,-0.2,-2.5]]"
    )
    t, run = simulate_loop(loop, 200.0, 0.1, method="euler", step_size=1e-3, seed=1)
    mrna, protein = run["reference"][t > 2].T
    variance = (mrna.clamp(min=0) + 0.03 * protein) / 10 / (2 * 20)
    assert (run["error"][t > 2, 1] ** 2 / variance).mean().item() == pytest.approx(1.0, abs=0.1)


def test_custom_plant_runs_from_another_directory(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    overrides = "experiment=custom plant._target_=my_plant.py:Reactor +plant.heat=6 duration=20"
    command = [sys.executable, "-m", "rnn_track.train", *overrides.split()]
    subprocess.run([*command, "figures=false", "hydra.run.dir=out"], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["engine"] == "native" and metrics["rms_error"] < 0.01
