"""The interpreter against torch, the diagram algebra, and the estimation of parameters."""

from random import Random

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from rnn_track.sysid import Record
from rnn_track.sysid.modular import BLOCKS, Diagram, ModularModel
from rnn_track.sysid.modular.diagram import (
    count_parameters,
    deserialize_chain,
    format_structure,
    iterate_nodes,
    make_block,
    make_feedback,
    make_gain,
    make_input,
    make_parallel,
    normalize_chain,
    serialize_chain,
)
from rnn_track.sysid.modular.equations import format_equations
from rnn_track.sysid.modular.estimation import FitData
from rnn_track.sysid.modular.simplify import has_unstable_loop

U = np.repeat(np.random.default_rng(0).normal(size=(10, 2)), 3, axis=0)


def simulate_chain(chain, u=U):
    return FitData([Record(u, np.zeros((len(u), 1)))]).simulate_chain(chain)


def make_random_chain(rng, depth=2):
    chain = []
    for _ in range(rng.randint(0, 3)):
        kind = rng.choice([*BLOCKS, "gain", "input", *["parallel", "feedback"] * 2 * depth])
        if kind == "input":
            chain.append(make_input(rng.randrange(2), rng.random() < 0.5))
        elif kind == "parallel":
            chain.append(make_parallel(*(make_random_chain(rng, depth - 1) for _ in range(3))))
        elif kind == "feedback":
            forward_path, feedback_path = (make_random_chain(rng, depth - 1) for _ in range(2))
            chain.append(
                make_feedback(
                    [*forward_path, make_block("first_order", time=2)],
                    [*feedback_path, make_gain(-0.3)],
                )
            )
        else:
            values = {
                s.name: rng.uniform(0.2, 2.5) * (1 if s.is_nonnegative else rng.choice([-1, 1]))
                for s in BLOCKS[kind].parameter_specs
                if not s.is_optional or rng.random() < 0.7
            }
            chain.append(make_block(kind, **values))
    return chain


CHAINS = [
    (make_input(), *make_random_chain(Random(i)), *make_random_chain(Random(-i)))
    for i in range(300)
]


def test_interpreter_matches_torch_blocks():
    assert {node.kind for chain in CHAINS[:50] for node in iterate_nodes(chain)} >= BLOCKS.keys()
    for chain in CHAINS[:50]:
        expected = Diagram(chain)(torch.from_numpy(U)).detach().numpy()
        assert simulate_chain(chain) == pytest.approx(expected, rel=1e-8, abs=1e-9), (
            format_structure(chain)
        )


def test_feedback_has_one_sample_delay():
    chain = make_input(), make_feedback([make_block("integrator")], [make_gain(-0.25)])
    u = np.vstack([np.zeros(2), U])
    assert simulate_chain(chain, u) == pytest.approx(lfilter([0, 1], [1, -0.75], u[:, 0]))


def test_normalization_preserves_output_and_serialization_round_trips():
    for chain in CHAINS:
        normalized = normalize_chain(chain)
        assert simulate_chain(normalized) == pytest.approx(
            simulate_chain(chain), rel=1e-7, abs=1e-8
        ), format_structure(chain)
        assert format_structure(normalize_chain(normalized)) == format_structure(normalized)
        assert deserialize_chain(serialize_chain(normalized)) == normalized


def test_normalization_merges_gains_and_removes_zero_branches():
    zero_branch = [make_block("tanh", limit=1), make_gain(0.0)]
    first_order = make_block("first_order", time=3)
    chain = (
        make_input(1),
        first_order,
        make_input(),
        make_gain(-2),
        make_block("saturation", limit=8, centre=1),
    )
    chain += make_parallel([make_gain(2)], zero_branch, [make_gain(3)]), first_order
    assert normalize_chain(chain) == (
        make_input(),
        make_block("saturation", limit=4, centre=-0.5),
        first_order,
        make_gain(-10),
    )
    assert count_parameters(normalize_chain(chain)) == 4


def test_diagram_in_physical_units_matches_scaled_model():
    for chain in CHAINS[50:80]:
        chain = (*normalize_chain(chain), make_block("offset", offset=0.7))
        model = ModularModel(0.02, ["a", "b"], ["y"], [serialize_chain(chain)])
        model.u_scale[:] = torch.tensor([30.0, 0.5])
        model.y_scale[:] = 7.0
        u = U * [30, 0.5]
        actual = model.module()(torch.from_numpy(u)).detach().numpy()
        assert actual == pytest.approx(7 * simulate_chain(chain), rel=1e-7, abs=1e-7), (
            format_structure(chain)
        )
        assert model.simulate(u, [np.nan])[:, 0] == pytest.approx(7 * simulate_chain(chain))


def test_equations_name_each_signal_once():
    loop = make_feedback(
        [make_block("first_order", time=0.5)], [make_block("relay"), make_gain(-2)]
    )
    branch = [make_input(1), make_block("dead_time", delay=0.25), make_gain(-3)]
    chain = (
        make_input(),
        make_parallel([make_block("dead_zone", width=1.5)], branch),
        loop,
        make_gain(4),
    )
    assert format_equations((*chain, make_block("offset", offset=-1)), ["v", "load"], "speed") == [
        "x1 = dead_zone(v, width=1.5)",
        "x2 = load(t − 0.25)",
        "x3 = x1 − 3 x2 − 2 x5    (fed back one sample late)",
        "x4 = 1 / (1 + 0.5 s) · x3",
        "x5 = relay(x4)",
        "speed = 4 x4 − 1",
    ]
    assert format_equations((make_input(), make_block("integrator")), ["x1"], "y") == [
        "xx1 = 1 / s · x1",
        "y = xx1",
    ]


def test_fit_recovers_parameters_and_ignores_held_out_samples():
    rng = np.random.default_rng(1)
    pole = np.exp(-1 / 30)
    records = []
    for start in (2.0, -1.0):
        u = np.repeat(rng.normal(size=40), 10)
        y = lfilter([0, 1 - pole], [1, -pole], u.clip(-0.8, 0.8)) + start * pole ** np.arange(400)
        records.append(Record(u[:, None], 3 * y[:, None] + 5))
    records[0].y[100:200] += 2
    records[1].y[::7] = np.nan
    holdout_mask = np.arange(800) // 100 == 1
    guess = make_input(), make_block("saturation", limit=1.2), make_block("first_order", time=8)
    fit = FitData(records, holdout_mask).fit_chain(guess, iterations=50, tolerance=1e-6)
    actual = fit.chain[1].parameters["limit"], fit.chain[2].parameters["time"], fit.gain, fit.offset
    assert actual == pytest.approx((0.8, 30, 3, 5), rel=1e-6)
    assert (
        fit.training_mse < 1e-12
        and fit.holdout_mse == pytest.approx(4)
        and fit.parameter_count == 4
    )


def test_initial_state_estimate_recovers_earlier_input_level():
    u = np.append(np.full(200, -0.7), np.repeat(np.random.default_rng(3).normal(size=20), 10))
    y = lfilter([0, 0, 0, 0.2], [1, -0.8], u)
    data = FitData([Record(u[200:, None], y[200:, None])])
    chain = (
        make_input(),
        make_block("dead_time", delay=2),
        make_block("first_order", time=-1 / np.log(0.8)),
    )
    estimated = data.estimate_initial_states(chain)
    assert estimated[0].initial_offsets == pytest.approx([-0.7 - u[200]], abs=1e-4)
    assert data.simulate_chain(estimated) == pytest.approx(y[200:], abs=1e-4)


def test_free_run_score_penalizes_unobservable_initial_state():
    u = 0.1 * np.sin(np.arange(600) / 9)[:, None]
    noise = np.random.default_rng(4).normal(0, 0.05, u.shape)
    y = 1 - np.exp(-np.arange(600) / 400)[:, None] + noise
    data = FitData([Record(u, y)], np.arange(600) >= 400, warmup=3)
    drift = data.fit_chain(
        (make_input(), make_block("second_order", time=300, damping=1)), iterations=50
    )
    assert drift.holdout_mse < 0.01 and data.score_free_run(drift).holdout_mse > 0.03


@pytest.mark.parametrize(
    ("weight", "is_unstable"), [(1e-4, True), (0.5, True), (0, False), (-1e-4, False)]
)
def test_unstable_loop_is_distinguished_from_integrator(weight, is_unstable):
    chain = make_input(), make_feedback([make_block("integrator")], [make_gain(weight)])
    assert has_unstable_loop(FitData([Record(U + 1, U[:, :1])]), chain) == is_unstable


def test_fit_estimates_discontinuous_block_parameters():
    u = np.random.default_rng(2).normal(size=(600, 2))
    y = (np.abs(u[:, :1] - 0.6 * u[:, 1:] - 0.5) < 0.7).astype(float)
    weighted = make_parallel([make_input(0, True)], [make_input(1, True), make_gain(-0.2)])
    fit = FitData([Record(u, y)]).fit_chain((weighted, make_block("window", width=1, centre=0.2)))
    assert fit.chain[1].parameters == pytest.approx({"width": 0.7, "centre": 0.5}, abs=0.03)


def test_diverging_diagram_has_infinite_error():
    u = np.tile(U, (30, 1))
    chain = make_input(), make_feedback([make_block("integrator")], [make_gain(5.0)])
    assert FitData([Record(u, u[:, :1])]).fit_chain(chain).training_mse == np.inf


def test_short_simulation_does_not_clamp_time_constant():
    model = ModularModel(
        1.0, ["u"], ["y"], [serialize_chain((make_input(), make_block("first_order", time=5e3)))]
    )
    u = np.minimum(np.arange(10.0), 1)
    expected = 1 - np.exp(-np.maximum(np.arange(10) - 1, 0) / 5e3)
    assert model.simulate(u, [np.nan])[:, 0] == pytest.approx(expected)


def test_initial_states_beyond_kernel_capacity_stay_at_rest():
    chain = make_input(), *[make_block("third_order", time=2, damping=1, lag=1)] * 6
    data = FitData([Record(U, simulate_chain(chain)[:, None])] * 8)
    assert data.simulate_chain(data.estimate_initial_states(chain)) == pytest.approx(
        np.tile(simulate_chain(chain), 8)
    )
