"""Edge cases for delay solvers: unusual lags, discontinuities, dtypes and invalid input."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rnn_track import DivergenceError, InputError, Solver, ddeint
from rnn_track.solve.breakpoints import Breakpoints

TIGHT_TOLERANCES = {"rtol": 1e-10, "atol": 1e-10}


def evaluate_delayed_decay(t, x, past):
    return -past(1.0)


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("container", [list, tuple, np.array, make_tensor])
def test_past_accepts_zero_lag_in_any_container(container, engine):
    # sin t solves ẋ = x + x(t − π) − x(t − π/2).
    def evaluate_field(t, x, past):
        return make_tensor([1, 1, -1]) @ past(container([0, math.pi, math.pi / 2]))

    xs = ddeint(evaluate_field, torch.sin, [0, 3], engine=engine, **TIGHT_TOLERANCES)
    assert xs[-1].item() == pytest.approx(math.sin(3), abs=1e-7)


def test_lag_matrix_gives_per_connection_lags(engine):
    # With x = (sin t, cos t), every term below is the derivative of its row's component.
    lags = np.array([[0.5, 2.0], [1.0, 0.5]]) * math.pi
    weights = make_tensor([[-0.3, 0.7], [0.6, -0.4]])
    xs = ddeint(
        lambda t, x, past: (weights * past(lags, index=[0, 1])).sum(1),
        lambda t: torch.stack([t.sin(), t.cos()]),
        [0, 8],
        engine=engine,
        **TIGHT_TOLERANCES,
    )
    assert xs[-1].tolist() == pytest.approx([math.sin(8), math.cos(8)], abs=1e-7)


def test_index_selects_rows_of_named_state(engine):
    def evaluate_field(t, x, past):
        return {"rows": -past([1.0, 10.0], index=[0, -1])["rows"], "clock": 1.0}

    history = {"rows": make_tensor([[1, 2], [3, 4]]), "clock": 0.0}
    xs = ddeint(evaluate_field, history, [0, 2], engine=engine)
    torch.testing.assert_close(xs["rows"][-1], make_tensor([[-0.5, -1], [-3, -4]]))
    assert xs["clock"].tolist() == pytest.approx([0, 2])


def test_step_count_is_bounded_with_many_lags(engine):
    lags = np.random.default_rng(0).uniform(1, 2, 300)
    run = Solver(lambda t, x, past: -past(lags).mean(), engine=engine).start(1.0, 0, 2)
    assert run.advance([2.0]).item() == pytest.approx(-1 + np.mean((2 - lags) ** 2) / 2, abs=1e-9)
    assert run.steps < 400


def test_breakpoints_are_sums_of_lags():
    breakpoints = Breakpoints(
        0.0, 1.0, [0.85], np.array([0.3, 0.5]), 0, max_generation=2, resolution=1e-14
    )
    assert breakpoints.stops == pytest.approx([0.3, 0.5, 0.6, 0.8, 0.85, 1.0])


def test_float32_state_keeps_float64_time_precision(engine):
    omega = torch.tensor([3.0])
    start = 1e5
    xs = ddeint(
        lambda t, x, past: omega * torch.cos(omega * t) + past(2 * math.pi / 3) - x,
        lambda t: torch.sin(omega * t).float(),
        [start, start + 3],
        engine=engine,
        rtol=1e-6,
        atol=1e-6,
    )
    assert xs.dtype == torch.float32
    assert xs[-1].item() == pytest.approx(math.sin(3 * (start + 3)), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.3}])
@pytest.mark.parametrize("compare", [torch.gt, torch.ge])
def test_field_jump_uses_one_sided_limits(options, compare, engine):
    def evaluate_field(t, x, past):
        return compare(t, 0.7) * 2.0 - past(1.0)

    xs = ddeint(evaluate_field, 0.0, [0, 0.7, 1.7, 2.7], jumps=[0.7], engine=engine, **options)
    assert xs.tolist() == pytest.approx([0, 0, 2, 3], abs=1e-12)


def test_history_jump_uses_one_sided_limits(engine):
    options = {"method": "rk4", "step_size": 0.25, "jumps": [-0.4], "engine": engine}
    xs = ddeint(evaluate_delayed_decay, lambda t: (t >= -0.4).double(), [0, 0.6, 1], **options)
    assert xs.tolist() == pytest.approx([1, 1, 0.6], abs=1e-12)


def test_state_dependent_lag_keeps_order_across_jump(engine):
    # The lookup is at x − 2. It reaches the start when x = 2, where the rate drops from 2x to x.
    def evaluate_field(t, x, past):
        return x * torch.where(past(t - x + 2) < 0.5, 2.0, 1.0)

    xs = ddeint(evaluate_field, 0.0, [0, 0.5], x0=1.0, method="rk4", step_size=0.01, engine=engine)
    assert xs[-1].item() == pytest.approx(math.sqrt(2) * math.exp(0.5), abs=1e-8)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.3}])
def test_field_is_not_evaluated_after_end_time(options, engine):
    samples = make_tensor([1.0, 1.0])
    xs = ddeint(lambda t, x, past: samples[t.ceil().long()], 0.0, [0, 1], engine=engine, **options)
    assert xs[-1].item() == pytest.approx(1.0)


def test_dense_output_error_follows_tolerance(engine):
    times = torch.linspace(0, 6, 2000, dtype=torch.float64)
    xs = ddeint(lambda t, x, past: torch.cos(t), 0.0, times, engine=engine, rtol=0, atol=1e-10)
    assert (xs - times.sin()).abs().max() < 3e-9


def test_memory_is_independent_of_duration():
    solver = Solver(lambda t, x, past: torch.sin(t) - past(0.5), engine="native")
    peaks = []
    for end in (1, 100, 10_000):  # the first call compiles
        tracemalloc.start()
        solver(torch.ones(20), [0, end])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_torchdiffeq_discards_old_segments():
    run = Solver(evaluate_delayed_decay, method="rk4", step_size=0.25, engine="torchdiffeq").start(
        1.0, 0, 99
    )
    run.advance([99.0])
    assert len(run._solution.segments) < 30


def test_late_lag_increase_reads_correct_past(engine):
    def evaluate_field(t, x, past):
        return {"x": torch.cos(t), "y": past(torch.where(t > 19, 18.0, 0.1))["x"] * (t > 19)}

    xs = ddeint(evaluate_field, {"x": 0.0, "y": 0.0}, [0, 20], jumps=[19], engine=engine)
    assert xs["y"][-1].item() == pytest.approx(math.cos(1) - math.cos(2), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.07}])
@pytest.mark.parametrize("lag", [lambda t: 1 + t.sin() / 2, lambda t: 0.3])
def test_chunked_run_equals_single_call(lag, options, engine):
    solver = Solver(lambda t, x, past: -past(lag(t)), engine=engine, **options)
    times = np.linspace(0, 3, 200)
    run = solver.start(1.0, 0, 3)
    outputs = torch.cat([run.advance(chunk) for chunk in np.array_split(times, 37)])
    assert torch.equal(outputs, solver(1.0, times))


def test_restart_uses_new_state_and_tensor_values(engine):
    gain = make_tensor(1.0)
    lag = make_tensor(1.0)
    run = Solver(lambda t, x, past: -gain * past(lag), engine=engine).start(1.0, 0, 30)
    assert run.advance([2.0]).item() == pytest.approx(-0.5)
    gain.fill_(2)
    lag.fill_(10)
    run.restart(5.0)
    assert run.advance([0, 10, 20]).tolist() == pytest.approx([5, -15, 85])


def test_solver_handles_input_jump_at_every_step(engine):
    samples = make_tensor([1, -2, 4, 8])
    options = {"method": "rk4", "step_size": 0.5, "jumps": "steps", "engine": engine}
    xs = ddeint(lambda t, x, past: samples[t.floor().long()], 0.0, [0, 1, 2, 4], **options)
    assert xs.tolist() == pytest.approx([0, 1, -1, 11], abs=1e-13)


def test_constants_created_in_field_are_float64(engine):
    def evaluate_field(t, x, past):
        matrix = torch.zeros(2, 2, dtype=torch.float32)
        matrix[0][1] = 1.0
        return matrix @ (torch.arange(2) * 0.1) + torch.eye(2) @ make_tensor([0, 0.3]) + 0 * x

    xs = ddeint(evaluate_field, [0.0, 0.0], [0, 1000], engine=engine)
    assert xs[-1].tolist() == pytest.approx([100, 300], abs=1e-10)


def test_limits_tolerate_float32_roundoff(engine):
    lag = torch.tensor(0.1)
    run = Solver(lambda t, x, past: 1 + 0 * past(lag), max_delay=0.1, engine=engine).start(
        0, 0, 0.3
    )
    assert run.advance(torch.linspace(0, 0.3, 4))[-1].item() == pytest.approx(0.3)


def test_float32_module_is_widened_in_late_branch():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    layer.weight.zero_()
    layer.bias.fill_(2)
    xs = ddeint(lambda t, x, past: layer(x) if t > 1 else 0 * x, [1.0], [0, 2], jumps=[1])
    assert xs[-1].item() == pytest.approx(3)


def test_in_place_state_update_does_not_corrupt_solution():
    history = make_tensor([1.0])
    xs = ddeint(lambda t, x, past: x.mul_(-1), history, [0, 1])
    assert [history.item(), *xs[:, 0].tolist()] == pytest.approx([1, 1, 1 / math.e])


def test_write_to_widened_tensor_is_rejected(engine):
    matrix = torch.zeros(2, 2)

    def evaluate_field(t, x, past):
        matrix[0][1] = t
        return matrix @ x

    with pytest.raises(InputError, match=r"\.double\(\)"):
        ddeint(evaluate_field, [1.0, 1.0], [0, 1], engine=engine)


def test_trial_stage_outside_domain_is_retried(engine):
    def evaluate_tank_field(t, x, past):
        return torch.where(t < 5, 1.0, 0.1) - torch.sqrt(x)

    assert ddeint(evaluate_tank_field, 1.0, [0, 20], jumps=[5], engine=engine)[
        -1
    ].item() == pytest.approx(0.01)


def test_concurrent_solves_restore_default_dtype(engine):
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(
            lambda h: ddeint(evaluate_delayed_decay, h, [0, 2], engine=engine), range(8)
        )
        assert [xs[-1].item() for xs in runs] == pytest.approx([-h / 2 for h in range(8)])
    assert torch.get_default_dtype() == torch.float32


def test_observer_reads_past(engine):
    def observe_past(t, x, past):
        return {"rate": -past(1.0), "far": past(3.0), "time": t}

    outputs = ddeint(evaluate_delayed_decay, 1.0, [0, 3, 5], observe=observe_past, engine=engine)
    assert outputs["rate"][:2].tolist() == pytest.approx([-1, 0.5])
    assert outputs["far"].tolist() == pytest.approx([1, 1, -0.5])
    assert outputs["time"].tolist() == [0, 3, 5]


def test_history_accepts_integers_and_broadcasts_to_x0(engine):
    from_integers = ddeint(evaluate_delayed_decay, torch.tensor([1, 2]), [0, 2], engine=engine)
    assert from_integers[-1].tolist() == pytest.approx([-0.5, -1])
    broadcast = ddeint(evaluate_delayed_decay, 1, [0, 1], x0=make_tensor([1, 5]), engine=engine)
    assert broadcast[-1].tolist() == pytest.approx([0, 4])


def test_single_output_time_returns_initial_state(engine):
    assert ddeint(evaluate_delayed_decay, 3.0, [2.0], engine=engine).tolist() == [3.0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": [0, 2, 1]}, r"t\[2\]=1 follows t\[1\]=2"),
        ({"t": [0, 1, 1]}, "increase strictly"),
        ({"t": [0, math.nan]}, "t must be finite, got nan"),
        ({"t": []}, "at least one time"),
        ({"history": math.inf}, "history must be finite"),
        ({"history": "one"}, "history must be a tensor"),
        ({"history": torch.ones(0)}, "no elements"),
        (
            {"history": torch.ones(3), "x0": torch.ones(2)},
            r"history must have .* shape \(2,\), got \(3,\)",
        ),
        (
            {"func": lambda t, x, past: torch.ones(2) * x},
            r"func must have .* shape \(\), got \(2,\)",
        ),
        ({"func": lambda t, x, past: torch.eye(2) @ x}, r"initial state, which has shape \(\)"),
        ({"func": lambda t, x, past: {"y": x}}, "dict of"),
        ({"func": lambda t, x, past: None}, "result of func must be a tensor"),
        ({"func": lambda t, x, past: past(-1.0)}, "t=0, a lag is -1"),
        ({"func": lambda t, x, past: past(math.nan)}, "lag is nan"),
        ({"func": lambda t, x, past: past(1.5 - t)}, "t=1.5, .*at least 0"),
        ({"func": lambda t, x, past: past(t / 2), "max_delay": 0.6}, "t=1.2, .*max_delay=0.6"),
        ({"max_delay": 0.5}, "max_delay=0.5"),
        ({"func": lambda t, x, past: past([1.0], index=[3]), "history": [1.0]}, "index 3"),
        ({"method": "rk45"}, "one of dopri5, radau, rk4, euler"),
        ({"method": "rk4"}, "step_size must be given"),
        ({"step_size": 0.1}, "step_size must be omitted"),
        ({"method": "rk4", "step_size": 1e-12}, "max_steps"),
        ({"atol": -1}, "atol must be"),
        ({"jumps": [math.nan]}, "jumps must be finite, got nan"),
    ],
)
def test_input_error_describes_invalid_input(change, message, engine):
    with pytest.raises(InputError, match=message):
        ddeint(
            **{"func": evaluate_delayed_decay, "history": 1.0, "t": [0, 2], "engine": engine}
            | change
        )


def test_divergence_error_has_time_component_and_partial_outputs(engine):
    def evaluate_field(t, x, past):
        return {"stable": -x["stable"], "unstable": x["unstable"] ** 2}

    with pytest.raises(
        DivergenceError, match=r"diverged at t=1 \(unstable\[1\]\)"
    ) as exception_info:
        ddeint(evaluate_field, {"stable": 1.0, "unstable": [0.1, 1.0]}, [0, 0.5, 2], engine=engine)
    assert (exception_info.value.name, exception_info.value.index) == ("unstable", (1,))
    assert exception_info.value.partial["unstable"][:, 1].tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.1}])
def test_non_finite_field_raises_divergence_error(options, engine):
    with pytest.raises(DivergenceError, match="became non-finite") as exception_info:
        ddeint(lambda t, x, past: torch.sqrt(1.05 - t), 0.0, [0, 2], engine=engine, **options)
    assert exception_info.value.time == pytest.approx(1.05, abs=0.06)
