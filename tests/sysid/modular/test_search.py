"""Plants with known blocks, simulated by SciPy, through the search and the command."""

import json
import math

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from rnn_track.errors import InputError
from rnn_track.report.diagram import draw_diagram
from rnn_track.sysid import Log, ModularModel, fit_modular, load_model, predict
from rnn_track.sysid.modular import BLOCKS
from rnn_track.sysid.modular.diagram import (
    iterate_nodes,
    make_block,
    make_feedback,
    make_gain,
    make_input,
    make_parallel,
    serialize_chain,
)
from rnn_track.sysid.modular.search import GeneticSearch


def make_step_input(samples, seed, hold=10):
    return np.repeat(np.random.default_rng(seed).uniform(-1, 1, samples), hold)[:samples]


def simulate_first_order(u, time_constant, dead_time=0):
    pole = np.exp(-1 / time_constant)
    return lfilter([0] * (dead_time + 1) + [1 - pole], [1, -pole], u)


def add_noise(y, std):
    return y + std * np.random.default_rng(99).normal(size=np.shape(y))


def get_block_parameters(model, output=0):
    return {
        node.kind: node.parameters
        for node in iterate_nodes(model.get_diagram(output))
        if node.kind in BLOCKS
    }


def compute_rmse(model, log):
    return np.sqrt(np.nanmean(predict(model, log)[0].residual ** 2, axis=0))


@pytest.fixture(scope="module")
def motor_logs():
    v = 12 * make_step_input(900, 0)
    y = 0.89 * simulate_first_order(v.clip(-8, 8) - v.clip(-1.5, 1.5), 0.15 / 0.02)
    return Log.from_arrays(v, add_noise(y, 0.04), dt=0.02).split(1 / 3)


def test_search_recovers_motor_in_physical_units(motor_logs):
    model = fit_modular(motor_logs[0], patience=12)
    parameters = get_block_parameters(model)
    assert parameters.keys() == {"saturation", "dead_zone", "first_order", "gain"}
    assert model.parameter_count == 4
    assert parameters["first_order"] == pytest.approx({"time": 0.15}, rel=0.01)
    assert parameters["dead_zone"] == pytest.approx({"width": 1.5}, rel=0.03)
    assert parameters["gain"] == pytest.approx({"gain": 0.89}, rel=0.01)
    assert compute_rmse(model, motor_logs[1]) < 1.15 * 0.04
    search = model.summary["searches"][0]
    sizes, errors = ([p[key] for p in search["front"]] for key in ("parameters", "held_out_rmse"))
    assert (np.diff(sizes) > 0).all() and (np.diff(errors) < 0).all() and len(sizes) > 2
    assert search["stopped_by"] == "patience"


def test_search_fits_mimo_plant_with_offset_and_missing_samples():
    u = np.column_stack([make_step_input(700, 1), make_step_input(700, 2, hold=7)])
    y = np.column_stack(
        [
            2 * simulate_first_order(u[:, 0], 6, dead_time=5) - simulate_first_order(u[:, 1], 2),
            simulate_first_order(u[:, 1], 4),
        ]
    )
    y = add_noise(y, 0.01) + 300
    y[::9] = np.nan
    train, test = Log.from_arrays(u + 50, y, dt=3.0).split(0.3)
    model = fit_modular(train, blocks=["first_order", "dead_time"], patience=10)
    assert model.dead_time == pytest.approx([15, 0], abs=0.3)
    assert model.parameter_count == 6 + 3
    assert (compute_rmse(model, test) < 0.0125).all()


def test_search_finds_feedback_loop():
    u = 2 * make_step_input(700, 3, hold=25)
    y = np.zeros(700)
    for k in range(699):
        y[k + 1] = 0.9 * y[k] + 0.1 * (u[k] - 2 * (y[k] - np.clip(y[k], -0.5, 0.5)))
    log = Log.from_arrays(u, add_noise(y, 0.002))
    model = fit_modular(log, blocks=["first_order", "dead_zone"], exclude=["parallel"], patience=15)
    assert any(node.kind == "feedback" for node in model.get_diagram())
    assert compute_rmse(model, log) < 0.0024


def test_long_log_is_decimated_for_search_and_refitted_in_full():
    u = make_step_input(20_000, 4, hold=700)
    log = Log.from_arrays(u, add_noise(simulate_first_order(u.clip(-0.5, 0.5), 400), 0.01), dt=1e-3)
    blocks = ["first_order", "saturation"]
    model = fit_modular(log, blocks=blocks, time_constants=[0.3], samples=1000, generations=4)
    assert get_block_parameters(model)["first_order"] == pytest.approx({"time": 0.4}, rel=0.01)


def test_sinusoidal_input_limits_parameters_and_model_generalizes():
    def make_log(amplitude):
        u = amplitude * np.sin(np.arange(800) / 16)
        x = [0.0]
        for value in u:
            x.append(np.clip(x[-1], value - 0.3, value + 0.3))
        return Log.from_arrays(u, add_noise(simulate_first_order(x[1:], 3), 0.002))

    messages = []
    model = fit_modular(make_log(1.0), patience=10, progress=messages.append)
    assert "at most 8 parameters" in messages[0]
    assert compute_rmse(model, make_log(0.5)) < 0.003


def test_excluded_blocks_are_absent_from_pareto_front(motor_logs):
    model = fit_modular(motor_logs[0], exclude=["saturation", "offset", "parallel"], generations=5)
    structures = " ".join(point["structure"] for point in model.summary["searches"][0]["front"])
    assert "first_order" in structures
    assert not any(token in structures for token in ("saturation", "offset", "|"))


@pytest.mark.parametrize("criterion", ["aic", "fpe", "mse"])
def test_criterion_selects_from_pareto_front(motor_logs, criterion):
    model = fit_modular(motor_logs[0], criterion=criterion, generations=6, max_parameters=9)
    front = model.summary["searches"][0]["front"]
    n = 200
    d, v = (np.array([p[key] for p in front]) for key in ("parameters", "held_out_rmse"))
    scores = {"aic": n * np.log(v**2) + 2 * d, "fpe": v**2 * (n + d) / (n - d), "mse": v}
    assert front[scores[criterion].argmin()]["chosen"] and d.max() <= 9


def test_result_depends_on_seed_but_not_on_workers_or_resume(motor_logs, tmp_path):
    def run_search(name, **settings):
        fit_modular(motor_logs[0], checkpoint=tmp_path / name, **settings)
        return (tmp_path / name).read_text()

    uninterrupted = run_search("whole", generations=4, workers=1)
    run_search("half", generations=2, workers=3)
    assert (
        run_search("resumed", generations=4, workers=2, resume=tmp_path / "half") == uninterrupted
    )
    assert run_search("other", generations=4, seed=1) != uninterrupted
    smaller = fit_modular(motor_logs[0], generations=4, max_parameters=3, resume=tmp_path / "whole")
    assert get_block_parameters(smaller).keys() == {"first_order", "gain"}
    with pytest.raises(InputError, match="other training data"):
        fit_modular(motor_logs[1], resume=tmp_path / "half")
    (tmp_path / "half").write_text(uninterrupted[:100])
    with pytest.raises(InputError, match="not a saved search"):
        fit_modular(motor_logs[0], resume=tmp_path / "half")


def test_search_returns_model_after_timeout(motor_logs):
    search = fit_modular(motor_logs[0], seconds=1e-6).summary["searches"][0]
    assert (search["generations"], search["stopped_by"]) == (1, "seconds")


def test_interrupt_saves_checkpoint(motor_logs, tmp_path, monkeypatch):
    run_generation = GeneticSearch.run_generation

    def interrupt_generation(search, pool):
        if search.generation == 2:
            raise KeyboardInterrupt
        run_generation(search, pool)

    monkeypatch.setattr(GeneticSearch, "run_generation", interrupt_generation)
    with pytest.raises(KeyboardInterrupt):
        fit_modular(motor_logs[0], checkpoint=tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["searches"][0]["generation"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": ["deadzone"]}, "blocks must be one of .*dead_zone.*got 'deadzone'"),
        ({"exclude": ["gain"]}, "exclude must not contain gain"),
        ({"criterion": "bic"}, "criterion must be one of aic"),
        ({"time_constants": [-1]}, "time_constants must be at least"),
        ({"seconds": 0}, "seconds must be at least"),
        ({"max_parameters": 1000}, "max_parameters must be"),
        ({"resume": "nowhere"}, "resume cannot be used: nowhere cannot be read"),
    ],
)
def test_invalid_setting_error_names_argument(motor_logs, settings, message):
    with pytest.raises(InputError, match=message):
        fit_modular(motor_logs[0], **settings)


def test_log_without_inputs_is_rejected(motor_logs):
    with pytest.raises(InputError, match="needs an input"):
        fit_modular(Log.from_arrays(None, motor_logs[0].y))


def test_checkpoint_preserves_infinity_and_verifies_checksum(motor_logs, tmp_path, monkeypatch):
    def raise_interrupt(search, pool):
        raise KeyboardInterrupt

    path = tmp_path / "search.json"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GeneticSearch, "run_generation", raise_interrupt)
        fit_modular(motor_logs[0], checkpoint=path)
    text = path.read_text()
    assert json.loads(text)["searches"][0]["populations"][0]["record"] == math.inf
    resumed = fit_modular(motor_logs[0], generations=1, resume=path)
    assert resumed.summary == fit_modular(motor_logs[0], generations=1).summary
    path.write_text(text.replace("Infinity", "1.0", 1))
    with pytest.raises(InputError, match="is corrupt"):
        fit_modular(motor_logs[0], generations=1, resume=path)


def test_identify_command_writes_outputs_and_resumes_search(motor_logs, tmp_path, run_command):
    table = np.hstack([motor_logs[0].u, motor_logs[0].y])
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header=r"v,$\w", comments="")
    data = [f"data.path={tmp_path}/log.csv", "data.input=0", "data.output=1", "data.dt=0.02"]

    def run_identify(directory, *overrides):
        result = run_command(
            "model=modular", *data, *overrides, name="identify", directory=directory
        )
        assert result.status == 0, result.err
        return result

    run_identify("first", "model.generations=2", "figures=false")
    result = run_identify("second", "model.generations=8", f"model.resume={tmp_path}/first")
    equations = result.metrics["equations"]
    assert all(line in result.out for line in equations)
    assert "generation 8" in result.err
    assert {"diagram.png", "front.png"} <= result.figures.keys()
    model = load_model(result.directory / "model.pt")
    assert model.equations() == equations
    assert compute_rmse(model, motor_logs[1]) < 0.05


def test_format_1_model_loads(tmp_path):
    chain = [{"kind": "input", "channel": 0, "direct": False}, {"kind": "first_order", "time": 4.0}]
    diagrams = [[*chain, {"kind": "gain", "gain": 2.0}]]
    scales = {"u_mean": 0.0, "u_scale": 1.0, "y_mean": 0.0, "y_scale": 1.0}
    content = {
        "format_version": 1,
        "kind": "modular",
        "settings": {"dt": 1.0, "inputs": ["u"], "outputs": ["y"], "diagrams": diagrams},
        "summary": {},
        "state": {name: torch.tensor([value]).double() for name, value in scales.items()},
    }
    torch.save(content, tmp_path / "model.pt")
    u = make_step_input(50, 5)
    y = 2 * simulate_first_order(u, 4)
    assert load_model(tmp_path / "model.pt").simulate(u, y[:5])[:, 0] == pytest.approx(y, abs=1e-6)


def test_diagram_plot_renders_every_block_and_connection(tmp_path):
    from matplotlib.image import imread

    blocks = [
        make_block(k, **{s.name: 0.5 for s in kind.parameter_specs}) for k, kind in BLOCKS.items()
    ]
    inner = make_parallel(
        [], [blocks[2], make_gain(2)], [make_input(1), *blocks[3:5], make_gain(3)]
    )
    loop = make_feedback(blocks[5:7], [inner, make_gain(-1)])
    chain = (
        make_input(),
        make_parallel([loop], [*blocks[7:11], make_gain(2)], blocks[11:15]),
        *blocks[15:],
        make_gain(2),
    )
    draw_diagram(tmp_path / "d.png", ModularModel(1, ["$u", "v"], ["y"], [serialize_chain(chain)]))
    image = imread(tmp_path / "d.png")[..., :3]
    edges = image[0], image[-1], image[:, 0], image[:, -1]
    assert image.min() < 0.2 and all(edge.min() == 1 for edge in edges)
