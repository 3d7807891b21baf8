"""The exported C compiles without warnings, and matches Python in closed loop."""

from pathlib import Path

import numpy as np
import pytest
import torch

from rnn_track import ddeint
from rnn_track.control.sampled import PIDController, SampledController, SampledLoop, write_c
from rnn_track.errors import InputError
from rnn_track.training.checkpoints import read_checkpoint, write_checkpoint

COMPOSITE = "controller=direct law=composite"


def record_inputs(loop, dt, samples):
    """Return the rows (t, measurement, reference, rate) of a closed loop."""
    field = SampledLoop(loop, dt, substeps=1).field
    times = torch.arange(samples, dtype=torch.float64) * dt

    def observe_inputs(t, state, past):
        return field.sample_inputs(t, state, past)[0]

    with torch.no_grad():
        options = field.get_solver_options()
        inputs = ddeint(field, field.history(), times, observe=observe_inputs, **options)
    columns = times, inputs["measurement"], inputs["reference"], inputs["rate"]
    return list(zip(*(column.numpy() for column in columns), strict=True))


def replay_inputs(controller, rows):
    """Return the commands. Some measurements are NaN, and most calls omit the rate."""
    return np.array(
        [
            controller.step(t, x * (np.nan if k % 97 == 50 else 1), r, None if k % 7 else rate)
            for k, (t, x, r, rate) in enumerate(rows)
        ]
    )


@pytest.mark.parametrize(
    ("overrides", "real", "tolerance"),
    [
        ("start=0", "double", 1e-9),
        ("start=0", "float", 1e-3),
        ("experiment=helicopter", "double", 1e-6),  # the covariance spans 8 decades
        (
            f"experiment=unknown_hopfield network=hopfield noise.std=0.001 {COMPOSITE}",
            "float",
            1e-3,
        ),
    ],
)
def test_c_matches_python_on_closed_loop_inputs(
    overrides, real, tolerance, build_experiment, compile_export, tmp_path
):
    loop = build_experiment(overrides)
    controller = SampledController(loop.tracker, 0.002)
    write_c(controller, tmp_path, real)
    device = compile_export(tmp_path, controller.system.output_shape, real)
    rows = record_inputs(loop, 0.002, 2000)
    expected, actual = (
        replay_inputs(implementation, rows) for implementation in (controller, device)
    )
    assert (abs(actual - expected).max(0) <= tolerance * abs(expected).max(0)).all()
    assert "alloc" not in (tmp_path / "controller.c").read_text()

    _, measurement, reference, _ = rows[-1]
    last_input = device.step(5.0, measurement, reference, None)
    for t, x, status in ((5.0, measurement, 4), (5.002, measurement * np.inf, 1)):
        assert (device.step(t, x, reference, None) == last_input).all()
        assert device.status == status


def test_default_law_is_stable_in_single_precision(build_experiment, compile_export, tmp_path):
    """Without extra process noise, rounding makes the covariance indefinite."""
    loop = build_experiment("experiment=unknown_hopfield")
    controller = SampledController(loop.tracker, 0.01)
    write_c(controller, tmp_path, "float")
    device = compile_export(tmp_path, controller.system.output_shape, "float")
    times = torch.arange(30_000, dtype=torch.float64) / 100
    references, rates = (loop.reference(times, order).numpy() for order in (0, 1))
    weight, delayed_weight = np.array([[[2, -0.1], [-5, 3]], [[-1.5, -0.1], [-0.2, -2.5]]])
    states = [np.full(2, 0.5)] * 101  # one delay of history
    commands = [0.0, 0.0]  # two samples of latency

    def compute_rate(x, delayed):
        return weight @ np.tanh(x) + delayed_weight @ np.tanh(delayed) - x + commands[-3]

    for t, reference, rate in zip(times.tolist(), references, rates, strict=True):
        x = states[-1]
        commands.append(device.step(t, x, reference, rate))
        slope = compute_rate(x, states[-101])  # Heun's method
        states.append(x + 0.005 * (slope + compute_rate(x + 0.01 * slope, states[-100])))
    errors = states[100:-1] - references
    assert np.abs(errors[5000:]).max() < 0.004  # the RMS error of PI is 0.04


def test_export_command_uses_stored_weights_and_config(compile_export, run_command):
    def run_export(overrides):
        return run_command(*overrides.split(), name="export", directory=None)

    def assert_rejected(overrides, message):
        result = run_export(overrides)
        assert result.status != 0
        assert message in result.err

    settings = "controller=direct law.gain=50 input.gain=1.1 input.limit=900"
    training = run_command("duration=3", "figures=false", *settings.split(), directory="run")
    assert training.status == 0
    assert_rejected("run=run out=c input.gain=1.1", "other settings of controller, law")
    without_limit = settings.removesuffix(" input.limit=900")
    assert_rejected(f"run=run out=c {without_limit}", "other settings of input.limit.")
    assert run_export(f"run=run out=explicit dt=0.001 {settings}").status == 0
    assert run_export("run=run out=c dt=0.001").status == 0
    assert Path("c/controller.c").read_text() == Path("explicit/controller.c").read_text()

    weights = read_checkpoint("run")["network"]["weights"].numpy()
    x = np.full((4, 3), 0.5)  # equal nodes, so the coupling is 0, and u = x − Ŵ tanh x
    u = compile_export(Path("c").resolve(), (4, 3)).step(0.0, x, x, 0 * x)
    assert abs(weights).max() > 1
    np.testing.assert_allclose(u, x - weights @ np.tanh(x[0]), atol=1e-12)

    checkpoint = read_checkpoint("run")
    checkpoint["config"]["plant"] = {"_target_": "os.mkdir", "path": "created"}
    write_checkpoint(Path("modified.pt"), checkpoint)
    assert_rejected("run=modified.pt out=c", "not in the allowlist")
    assert not Path("created").exists()


def test_write_c_rejects_non_generated_file_and_invalid_names(tmp_path):
    (tmp_path / "controller.c").write_text("int main(void);")
    with pytest.raises(InputError, match="not an earlier export"):
        write_c(None, tmp_path)
    with pytest.raises(InputError, match="C identifier"):
        write_c(None, tmp_path, name="my loop")
    with pytest.raises(InputError, match="standard header"):
        write_c(None, tmp_path, name="math")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int main(void);"]


def test_write_c_overwrites_only_unmodified_exports(tmp_path):
    header, source = write_c(PIDController(0.1, (0, 1)), tmp_path)
    header.write_bytes(header.read_bytes().replace(b"\n", b"\r\n"))
    source.write_text("/* Generated by rnn_track. The next export overwrites this file. */\n")
    write_c(PIDController(0.2, (0, 1)), tmp_path)
    assert "CONTROLLER_DT 0.2" in header.read_text()

    source.write_text(source.read_text() + "int read_sensor(void);\n")
    expected = header.read_bytes(), source.read_bytes()
    with pytest.raises(InputError, match=r"controller\.c was edited"):
        write_c(PIDController(0.3, (0, 1)), tmp_path)
    assert (header.read_bytes(), source.read_bytes()) == expected
