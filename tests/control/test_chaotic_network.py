"""The chaotic network experiment, against states that SciPy integrated to about 1e-7."""

import json
from pathlib import Path

import pytest
import torch

EXPECTED = json.loads(Path(__file__).with_name("chaotic_network.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_states_match_scipy_and_lyapunov_function_is_non_increasing(
    name, build_experiment, simulate_loop
):
    t, run = simulate_loop(build_experiment(f"experiment={name}"), 4.0, tolerance=1e-12)
    for time, states in EXPECTED[name].items():
        for key, value in states.items():
            actual = run[key][round(float(time) * 100)]
            torch.testing.assert_close(actual, actual.new_tensor(value), atol=1e-4, rtol=0)
    assert not run["control"][t < 2].any()
    assert run["lyapunov"][t >= 2].diff().max() < 1e-7


def test_composite_law_converges_to_ideal_weights(
    build_experiment, simulate_loop, compute_final_rms
):
    _, run = simulate_loop(build_experiment("law=composite_high_gain"), 40.0, tolerance=1e-11)
    ideal_weights = torch.tensor([[1.0, 2, 0], [-3, 4, 0], [0, 2, 3]], dtype=torch.float64)
    assert compute_final_rms(run["error"]) < 1e-8
    assert (run["weights"][-1] - ideal_weights).abs().max() < 1e-6
    assert run["weight_error"][-1].item() == pytest.approx(
        (run["weights"][-1] - ideal_weights).abs().max().item(), abs=1e-12
    )


def test_disabled_options_add_no_state(build_experiment):
    assert set(build_experiment("diagnose=false").history()) == {"plant", "reference", "weights"}
    assert set(build_experiment("experiment=chaotic_network_known diagnose=false").history()) == {
        "plant",
        "reference",
    }
