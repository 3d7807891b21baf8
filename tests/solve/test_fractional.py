"""Caputo equations against closed forms, and the combinations that they refuse."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.special import erfcx, gamma

from rnn_track import DivergenceError, Event, InputError, Solver, ddeint
from rnn_track.solve.fractional import exponentials

TIMES = np.linspace(0, 4, 17)
ENGINE_RTOL = {"native": 1e-7, "torchdiffeq": 1e-4}  # the default, and one that is quick in Python


def make_vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def evaluate_relaxation(t, x, past):
    return -x


def evaluate_delayed_feedback(t, x, past):
    return -past(1.0)


def compute_delayed_feedback(order, times, lag=1.0, gain=1.0, history=1.0):
    """Return the solution of Dᵅx = −gain·x(t − lag) from x(0) = 1, by the method of steps."""
    k = np.arange(1, 200)[:, None]

    def sum_series(first_shift):
        elapsed = np.maximum(times - (k - 1 + first_shift) * lag, 0)
        return ((-gain) ** k * elapsed ** (k * order) / gamma(k * order + 1)).sum(0)

    return 1 + history * sum_series(0) + (1 - history) * sum_series(1)


def invert_laplace_transform(transform, times, count=24):
    """Apply the fixed Talbot method, which is accurate to about 1e-11."""
    angle = np.arange(1, count)[:, None] * np.pi / count
    cotangent = 1 / np.tan(angle)
    radius = 0.4 * count / times
    s = radius * angle * (cotangent + 1j)
    terms = (
        np.exp(times * s) * transform(s) * (1 + 1j * (angle + (angle * cotangent - 1) * cotangent))
    )
    return radius / count * (transform(radius) * np.exp(radius * times) / 2 + terms.real.sum(0))


@pytest.mark.parametrize("order", [1e-3, 0.1, 0.5, 0.9, 1 - 1e-9])
def test_sum_of_exponentials_matches_kernel(order):
    times = np.geomspace(2.0**-49, 1, 999)
    kernel = np.exp(-np.outer(times, exponentials.RATES)) @ exponentials.compute_mode_weights(order)
    np.testing.assert_allclose(kernel, times ** (order - 1) / math.gamma(order), rtol=1e-11)


def test_half_order_relaxation_matches_closed_form(engine):
    rtol = ENGINE_RTOL[engine]
    xs = ddeint(evaluate_relaxation, 1.0, TIMES, fractional_order=0.5, engine=engine, rtol=rtol)
    np.testing.assert_allclose(xs, erfcx(np.sqrt(TIMES)), rtol=rtol)


@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-10])
def test_error_follows_tolerance_over_ten_decades(rtol):
    times = np.append(0, np.logspace(-3, 7, 41))
    run = Solver(evaluate_relaxation, fractional_order=0.5, rtol=rtol).start(1.0, 0, times[-1])
    np.testing.assert_allclose(run.advance(times), erfcx(np.sqrt(times)), rtol=0, atol=rtol)
    assert run.steps < 1000  # an explicit method would need about 1e7


@pytest.mark.parametrize("time_unit", [1e-12, 1e12])
def test_result_is_independent_of_units(time_unit):
    units = make_vector(1e-30, 1e30)
    rate = make_vector(time_unit**-0.5)
    xs = ddeint(lambda t, x, past: -rate * x, units, TIMES * time_unit, fractional_order=0.5)
    np.testing.assert_allclose(xs, np.outer(erfcx(np.sqrt(TIMES)), units), rtol=1e-7)


@pytest.mark.parametrize("order", [0.1, 0.5, 0.999])
@pytest.mark.parametrize(("lag", "history"), [(1.0, 1.0), (1.0, 0.0), (1e-3, 1.0)])
def test_constant_lag_matches_method_of_steps(order, lag, history):
    lags = make_vector(lag)[0]
    xs = ddeint(
        lambda t, x, past: -0.6 * past(lags), history, TIMES, x0=1.0, fractional_order=order
    )
    expected = compute_delayed_feedback(order, TIMES, lag, 0.6, history)
    np.testing.assert_allclose(xs, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("lag", [1.0, 0.01])
def test_torchdiffeq_matches_method_of_steps(lag):
    options = {"fractional_order": 0.7, "engine": "torchdiffeq", "rtol": 1e-5, "max_step": math.inf}
    xs = ddeint(lambda t, x, past: -past(lag), 0.0, TIMES[:7], x0=1.0, **options)
    expected = compute_delayed_feedback(0.7, TIMES[:7], lag, history=0.0)
    np.testing.assert_allclose(xs, expected, rtol=0, atol=1e-5)


def test_proportional_lag_matches_power_series():
    k = np.arange(60)[:, None]
    terms = (-(TIMES**0.4)) ** k * 0.5 ** (0.4 * k * (k - 1) / 2) / gamma(0.4 * k + 1)
    xs = ddeint(lambda t, x, past: -past(t / 2), 1.0, TIMES, fractional_order=0.4)
    np.testing.assert_allclose(xs, terms.sum(0), rtol=0, atol=1e-7)


def test_state_dependent_lag_matches_manufactured_solution(engine):
    """The solution is x = 1 + t^0.6, whose singularity the lookup crosses."""

    def evaluate_field(t, x, past):
        delayed_time = t - (1 + t**0.6) / 4
        return math.gamma(1.6) + 1 + delayed_time.clamp_min(0) ** 0.6 - past(x / 4)

    rtol = ENGINE_RTOL[engine]
    options = {"engine": engine, "rtol": rtol, "max_step": math.inf}
    xs = ddeint(evaluate_field, 1.0, TIMES[:5], fractional_order=0.6, **options)
    np.testing.assert_allclose(xs, 1 + TIMES[:5] ** 0.6, rtol=rtol)


@pytest.mark.parametrize("jumps", [(), (1.234,)])
def test_jump_of_field_matches_closed_form(jumps):
    xs = ddeint(lambda t, x, past: (t > 1.234) * 1.0, 0.0, TIMES, fractional_order=0.2, jumps=jumps)
    expected = np.maximum(TIMES - 1.234, 0) ** 0.2 / math.gamma(1.2)
    np.testing.assert_allclose(xs, expected, rtol=0, atol=1e-7)


def test_step_that_passes_a_pulse_is_removed_from_memory(engine):
    def evaluate_pulse(t, x, past):
        return 1.0 + 100 * ((t > 3.001) & (t < 3.003))

    times = np.array([0, 3.001, 3.003, 4])
    options = {"engine": engine, "rtol": ENGINE_RTOL[engine]}
    x = ddeint(evaluate_pulse, 0.0, times, fractional_order=0.9, **options)[-1]
    expected = (4**0.9 + 100 * (0.999**0.9 - 0.997**0.9)) / gamma(1.9)
    assert x == pytest.approx(expected, rel=30 * options["rtol"])  # the jumps are not declared


def test_mixed_orders_match_closed_form(engine):
    """Each component integrates the previous one, so the orders add up."""

    def evaluate_chain(t, x, past):
        return {"chain": torch.cat([x["source"], x["chain"][:-1]]), "source": 1 + 0 * x["source"]}

    history = {"source": make_vector(0.0), "chain": make_vector(0, 0, 0)}
    rtol = ENGINE_RTOL[engine]
    orders = {"chain": [0.3, 1.0, 0.8]}
    options = {"engine": engine, "rtol": rtol, "atol": rtol, "max_step": math.inf}
    xs = ddeint(evaluate_chain, history, TIMES, fractional_order=orders, **options)
    powers = np.array([1.0, 1.3, 2.3, 3.1])
    expected = TIMES[:, None] ** powers / gamma(powers + 1)
    np.testing.assert_allclose(torch.cat([xs["source"], xs["chain"]], 1), expected, rtol, rtol)


@pytest.mark.parametrize("order", [0.1, 0.5, 0.9])
def test_high_gain_fractional_pi_loop_matches_laplace_transform(order):
    def evaluate_loop(t, x, past):
        error = 1 - x[0]
        return torch.stack([-x[0] + 1000 * error + 500 * x[1], error])

    def evaluate_transform(s):
        controller = 1000 + 500 * s**-0.7
        return controller / (s**order + 1 + controller) / s

    run = Solver(evaluate_loop, fractional_order=[order, 0.7]).start(make_vector(0, 0), 0, 4)
    expected = invert_laplace_transform(evaluate_transform, TIMES[1:])
    np.testing.assert_allclose(run.advance(TIMES)[1:, 0], expected, rtol=1e-7)
    assert run.steps < 1000


def test_stiff_component_keeps_its_tolerance():
    """The solution is x = 1 + t²·⁵, and the steps are far longer than the time constant."""

    def evaluate_field(t, x, past):
        return math.gamma(3.5) / 2 * t**2 + 1e6 * (1 + t**2.5 - x)

    xs = ddeint(evaluate_field, 1.0, TIMES, fractional_order=0.5, max_step=math.inf)
    np.testing.assert_allclose(xs, 1 + TIMES**2.5, rtol=2e-7)


def test_difference_of_equal_terms_needs_no_short_steps():
    def evaluate_field(t, x, past):
        return torch.stack([-0.3 * x[0], -0.1 * x[1] - 0.2 * x[1], x[0] - x[1]])

    run = Solver(evaluate_field, fractional_order=0.5).start(make_vector(1, 1, 0), 0, 4)
    assert run.advance(TIMES)[:, 2].abs().max() < 1e-12
    assert run.steps < 200


def test_iterate_outside_domain_of_field_is_retried(engine):
    """The solution is x = 1 + t, and the first explicit iterate is negative."""

    def evaluate_field(t, x, past):
        return t**0.5 / math.gamma(1.5) + 100 * ((1 + t).log() - x.log())

    xs = ddeint(evaluate_field, 1.0, [0, 1], fractional_order=0.5, step_size=0.5, engine=engine)
    assert xs[-1] == pytest.approx(2, abs=1e-4)


def test_order_one_is_the_ordinary_equation():
    xs = ddeint(evaluate_delayed_feedback, 1.0, TIMES, fractional_order=1)
    assert torch.equal(xs, ddeint(evaluate_delayed_feedback, 1.0, TIMES))
    assert xs[8] == pytest.approx(-0.5)


@pytest.mark.parametrize(("is_smooth", "expected_order"), [(True, 5.5), (False, 1.5)])
def test_fixed_steps_have_expected_order(is_smooth, expected_order):
    def evaluate_smooth_field(t, x, past):
        """Return f = t⁶ along the solution."""
        return t**6 + math.gamma(7) / math.gamma(7.5) * t**6.5 - x

    func, x0, expected = evaluate_relaxation, 1.0, erfcx(1.0)
    if is_smooth:
        func, x0, expected = evaluate_smooth_field, 0.0, math.gamma(7) / math.gamma(7.5)
    errors = [
        ddeint(func, x0, [0, 1], fractional_order=0.5, step_size=step, rtol=1e-13)[-1] - expected
        for step in (1 / 16, 1 / 32)
    ]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(expected_order, abs=0.2)


@pytest.mark.parametrize(
    "options", [{"rtol": 1e-3}, {"step_size": 0.15}], ids=["adaptive", "fixed"]
)
def test_restored_run_is_bitwise_equal(options, engine):
    def evaluate_field(t, x, past):
        return torch.sin(3 * t) - past(0.5).flip(0)

    history = make_vector(1.0, 0.5)
    solver = Solver(evaluate_field, fractional_order=[1, 0.6], engine=engine, **options)
    uninterrupted = solver.start(history, 0, 4)
    snapshot = uninterrupted.get_snapshot()
    for times in ([0.0], [0.3], [0.3001, 0.5], [0.7]):
        run = solver.start(history, 0, 4)
        run.restore_snapshot(pickle.loads(pickle.dumps(snapshot)))
        assert torch.equal(run.advance(times), uninterrupted.advance(times))
        snapshot = run.get_snapshot()


@pytest.mark.parametrize("end", [3.0, 1e6])
def test_restored_run_supports_later_end_time(end, engine):
    rtol = ENGINE_RTOL[engine]
    options = {"engine": engine, "rtol": rtol, "max_step": math.inf}
    solver = Solver(evaluate_relaxation, fractional_order=0.5, **options)
    short_run = solver.start(1.0, 0, 1)
    short_run.advance([1.0])
    long_run = solver.start(1.0, 0, end)
    long_run.restore_snapshot(short_run.get_snapshot())
    expected = erfcx(np.sqrt([1.5, end]))
    np.testing.assert_allclose(long_run.advance([1.5, end]), expected, rtol=0, atol=rtol)


def test_restart_clears_memory():
    run = Solver(evaluate_relaxation, fractional_order=0.5).start(1.0, 0, 1)
    run.advance([1.0])
    run.restart(2.0)
    assert run.advance([1.0]).item() == pytest.approx(2 * 0.4275835762, rel=1e-7)


def test_restore_rejects_another_order():
    snapshot = Solver(evaluate_relaxation, fractional_order=0.5).start(1.0, 0, 1).get_snapshot()
    run = Solver(evaluate_relaxation, fractional_order=0.9).start(1.0, 0, 1)
    with pytest.raises(InputError, match=r"fractional_order was 0\.5"):
        run.restore_snapshot(snapshot)


def test_memory_does_not_grow_with_steps():
    run = Solver(evaluate_delayed_feedback, fractional_order=0.9, step_size=0.05).start(
        1.0, 0, 2000
    )
    sizes = []
    for time in (20.0, 2000.0):
        run.advance([time])
        sizes.append(sum(array.nbytes for array in run.buffers.arrays.values()))
    assert run.steps >= 40_000
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(("power", "gain"), [(2, 1.0), (3, 1.0), (1, 500.0)])
def test_unbounded_solution_raises_divergence_error(power, gain):
    """With α = 0.1, an implicit step can continue each of these on a spurious, bounded branch."""
    with pytest.raises(DivergenceError):
        ddeint(lambda t, x, past: gain * x**power, 1.0, [0, 1], fractional_order=0.1)


def test_fixed_step_without_solution_names_step_size():
    with pytest.raises(DivergenceError, match=r"did not converge.*Lower step_size"):
        ddeint(lambda t, x, past: -x.sign(), 0.1, [0, 1], fractional_order=0.5, step_size=0.5)


def test_negative_lag_is_reported():
    with pytest.raises(InputError, match="At t=1, a lag is -"):
        ddeint(lambda t, x, past: -past(1 - t), 1.0, [0, 2], fractional_order=0.8)


class NoisyRelaxation(torch.nn.Module):
    def forward(self, t, x, past):
        return -x

    def diffusion(self, t, x, past):
        return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"fractional_order": order}, r"fractional_order must lie in \(0, 1\]")
            for order in (0, 1.5, math.nan, True, [], [0.5, -0.5])
        ),
        ({"fractional_order": "half"}, "fractional_order must be a tensor or numbers"),
        ({"fractional_order": [1, 1, 1]}, "fractional_order must broadcast"),
        ({"fractional_order": {"y": 0.5}}, "fractional_order has the key 'y'"),
        (
            {"fractional_order": torch.tensor(0.5, requires_grad=True)},
            "must not require a gradient",
        ),
        ({"method": "euler", "step_size": 0.1}, "fractional_order .* method=euler"),
        ({"method": "rk4"}, "step_size must be given"),
        ({"events": [Event(None, times=[0.5])]}, "fractional_order .* events"),
        (
            {"func": lambda t, x, past: past.derivative(1.0) / 2},
            "fractional_order .* past.derivative",
        ),
        (
            {"observe": lambda t, x, past: past.derivative(1.0)},
            "fractional_order .* past.derivative",
        ),
        ({"func": NoisyRelaxation()}, "fractional_order .* noise"),
        ({"t": [1e9, 1e9 + 1]}, "Move the time origin"),
        ({"t": [0, 1e-14, 1]}, "Solve a shorter interval"),
    ],
)
def test_unsupported_input_is_refused_by_name(arguments, message, engine):
    defaults = {"func": evaluate_relaxation, "history": 1.0, "t": [0, 1], "fractional_order": 0.5}
    with pytest.raises(InputError, match=message):
        ddeint(**defaults | arguments, engine=engine)
