"""The default atol has no unit, and an explicit one is honoured for each component."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from rnn_track import DivergenceError, Ensemble, InputError, Solver, ddeint

STIFF_DECAY_AT_30 = 0.226038  # of ẋ = −20x + 19x(t − 1) with history 1, by SciPy's method of steps


def compute_stiff_decay(t, x, past):
    return -20 * x + 19 * past(1.0)


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def count_steps(func, history, end, **options):
    run = Solver(func, **options).start(history, 0.0, end)
    return run.advance([end])[0], run.steps


def test_result_is_independent_of_unit():
    solver = Solver(compute_stiff_decay)
    for unit in (1e-200, 1e-30, 1e-12, 1.0, -1e6, 1e30):
        assert solver(unit, [0, 30])[-1] / unit == pytest.approx(STIFF_DECAY_AT_30, abs=1e-6)


def test_each_component_has_its_own_unit(engine):
    units = make_tensor([1e-15, 1e6])
    x = ddeint(compute_stiff_decay, units, [0, 30], engine=engine, rtol=1e-5)[-1]
    np.testing.assert_allclose(x / units, STIFF_DECAY_AT_30, atol=2e-5)


def test_ensemble_members_have_their_own_units():
    units = torch.logspace(-30, 30, 16, dtype=torch.float64)
    xs = ddeint(compute_stiff_decay, units, [0, 30], ensemble=Ensemble(histories=True))
    np.testing.assert_allclose(xs[:, -1] / units, STIFF_DECAY_AT_30, atol=1e-6)


def test_component_that_starts_at_zero_has_its_own_unit(engine):
    """The small component is the fast one, so the large one cannot select its steps."""
    gains = make_tensor([1e-20, 1e6])
    rates = make_tensor([40.0, 1.0])
    t = torch.linspace(0, 2, 5, dtype=torch.float64)
    xs = ddeint(lambda t, x, past: gains * torch.cos(rates * t), 0 * gains, t, engine=engine)
    np.testing.assert_allclose(xs * rates / gains, torch.sin(rates * t[:, None]), atol=2e-6)


def test_component_recovers_from_far_below_its_peak(engine):
    """x = exp(t²/2 − 10t) falls to 2e-22, and returns to 1."""
    x = ddeint(lambda t, x, past: (t - 10) * x, 1.0, [0, 20], engine=engine)[-1]
    assert x.item() == pytest.approx(1, abs=1e-3)


def test_hutchinson_equation_keeps_its_phase_after_deep_minimum():
    """The reference integrates log x by the method of steps. x falls to 1e-19."""
    pieces = [lambda t: [math.log(0.5)]]
    for start in range(20):
        delayed = pieces[-1]
        pieces.append(
            solve_ivp(
                lambda t, y, delayed=delayed: 4 * (1 - np.exp(delayed(t - 1))),
                (start, start + 1),
                delayed(start),
                method="DOP853",
                rtol=1e-11,
                atol=1e-11,
                dense_output=True,
            ).sol
        )
    expected = [piece(t)[0] for t, piece in enumerate(pieces)]
    xs = ddeint(lambda t, x, past: 4 * x * (1 - past(1.0)), 0.5, range(21))
    assert min(expected) < -35
    np.testing.assert_allclose(xs.log(), expected, atol=0.01)


@pytest.mark.parametrize(
    ("rate", "end", "expected"),
    [
        pytest.param(lambda t: t**6, 1, 1 / 7, id="high order"),
        pytest.param(lambda t: (1 - t.cos()) ** 3, 2 * math.pi, 5 * math.pi, id="quantized"),
        pytest.param(lambda t: t.sin() ** 2 + t.cos() ** 2 - 1, 10, 0, id="rounding only"),
        pytest.param(lambda t: (0.1 * t + 0.2 * t) - 0.3 * t, 10, 0, id="periodic rounding"),
        pytest.param(lambda t: (t - 0.7).clamp(min=0), 2.7, 2, id="late onset"),
    ],
)
def test_start_from_zero_does_not_stall(rate, end, expected, engine):
    x, step_count = count_steps(lambda t, x, past: rate(t), 0.0, end, engine=engine)
    assert x.item() == pytest.approx(expected, rel=1e-6, abs=1e-13)
    assert step_count < 1000


@pytest.mark.parametrize(("x0", "rtol"), [(1e-8, 1e-7), (1e-30, 1e-7), (1e-6, 1e-10)])
def test_step_input_on_tiny_state_is_solved(x0, rtol, engine):
    x = ddeint(lambda t, x, past: (t > 5) * 1.0 - x, x0, [0, 6], rtol=rtol, engine=engine)[-1]
    assert x.item() == pytest.approx(1 - 1 / math.e, abs=1e-5)


def test_arrival_at_zero_in_finite_time_does_not_stall():
    x, step_count = count_steps(lambda t, x, past: -x.sign() * x.abs() ** (2 / 3), 1.0, 50)
    assert abs(x) < 1e-8 and step_count < 20_000


def test_coulomb_friction_breaks_away_from_rest():
    """It sticks until t = 0.005, and then q = 20(s − sin s) with s = t − 0.005."""

    def compute_rates(t, x, past):
        return torch.stack([x[1], 20 * t - 0.1 * x[1].sign() - x[0]])

    x = ddeint(compute_rates, make_tensor([0, 0]), [0, 2])[-1]
    assert x[0].item() == pytest.approx(20 * (1.995 - math.sin(1.995)), rel=1e-6)


def test_integral_of_zero_tracking_error_does_not_stall():
    def compute_rates(t, x, past):
        error = x[0] - t.sin()
        return torch.stack([t.cos() - error - x[1], error])

    x, step_count = count_steps(compute_rates, make_tensor([0, 0]), 30)
    np.testing.assert_allclose(x, [math.sin(30), 0], atol=1e-6)
    assert step_count < 1000


def test_long_chain_from_zero_matches_gamma_distribution():
    def compute_rates(t, x, past):
        return torch.cat([torch.ones(1), x[:-1]]) - x

    x = ddeint(compute_rates, torch.zeros(100, dtype=torch.float64), [0, 100])[-1]
    expected = torch.special.gammainc(torch.arange(1.0, 101).double(), make_tensor(100))
    np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize(
    "make_atol", [lambda a, b: {"slow": a, "fast": [b, b]}, lambda a, b: {"fast": b}]
)
def test_explicit_atol_applies_to_its_own_component(make_atol, engine):
    def compute_rates(t, x, past):
        return {"slow": 0 * t, "fast": 1e-6 * torch.cos(50 * t).expand(2)}

    def compute_error(atol):
        history = {"slow": 1.0, "fast": [0.0, 0.0]}
        options = {"rtol": 1e-12, "atol": atol, "max_step": math.inf, "engine": engine}
        x = ddeint(compute_rates, history, [0, 1], **options)["fast"][-1]
        return abs(x[0] - 1e-6 * math.sin(50) / 50)

    assert compute_error(make_atol(1.0, 1e-13)) < 1e-12
    assert compute_error(make_atol(1e-13, 1.0)) > 1e-10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atol": [1e-9] * 3}, r"atol must broadcast to the state's shape \(2,\), got \(3,\)"),
        ({"atol": [1e-9, 0]}, "atol must be"),
        ({"atol": [1e-9, math.nan]}, "atol must be"),
        ({"atol": {"level": 1e-9}}, "atol has the key 'level'"),
        ({"rtol": 0}, "atol must be given for every component if rtol is 0"),
    ],
)
def test_invalid_atol_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        ddeint(compute_stiff_decay, [1.0, 1.0], [0, 1], **options)


def test_lag_gradient_at_state_jump_is_independent_of_unit():
    """With a history of 0, x = x₀(1 − (t − τ)) on τ < t < 2τ."""
    lag = make_tensor(1.0).requires_grad_()
    ddeint(lambda t, x, past: -past(lag), 0.0, [0, 1.5], x0=1e-20)[-1].backward()
    assert lag.grad.item() / 1e-20 == pytest.approx(1, abs=1e-6)


def test_snapshot_without_tolerance_entry_keeps_its_scalar_atol(engine):
    """Release 0.1.0 stored the default atol=1e-9, which is None now."""
    run = Solver(compute_stiff_decay, atol=1e-9, engine=engine).start(1e-4, 0, 2)
    run.advance([1.2])
    snapshot = run.get_snapshot()
    del snapshot["tolerance"]
    resumed = Solver(compute_stiff_decay, engine=engine).start(1e-4, 0, 2)
    resumed.restore_snapshot(snapshot)
    assert torch.equal(resumed.advance([2.0]), run.advance([2.0]))


def test_stall_under_oversized_atol_advises_lower_atol():
    with pytest.raises(DivergenceError, match="lower or omit it"):
        ddeint(compute_stiff_decay, 1e-12, [0, 300], atol=1e-9, max_steps=100)
