"""Timed, periodic and state-triggered events against closed forms, on both engines."""

import math

import numpy as np
import pytest
import torch

from rnn_track import ArgumentError, DivergenceError, Event, InputError, Solver, ddeint

GRAVITY = 9.81
FIRST_IMPACT = math.sqrt(2 / GRAVITY)


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def delayed_decay(t, x, past):
    return -past(1.0)


def unit_rate(t, x, past):
    return torch.ones_like(x)


def halve_state(t, x, past):
    return x / 2


def free_fall(t, x, past):
    return torch.stack([x[1], torch.full_like(x[1], -GRAVITY)])


def make_bounce(restitution, direction=-1, floor=0.0):
    return Event(
        lambda t, x, past: x * make_tensor([1.0, -restitution]),
        condition=lambda t, x, past: x[0] - floor,
        direction=direction,
    )


def clock_and_counter(t, x, past):
    return {"clock": torch.ones_like(x["clock"]), "digits": torch.zeros_like(x["digits"])}


def make_digit_event(digit, **trigger):
    """Append `digit` to a decimal number, which records the order of the firings."""
    return Event(lambda t, x, past: {"digits": 10 * x["digits"] + digit}, **trigger)


def solve_digits(events, t, **options):
    history = {"clock": make_tensor(0.0), "digits": make_tensor(0.0)}
    return ddeint(clock_and_counter, history, t, events=events, **options)["digits"].tolist()


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.23}])
@pytest.mark.parametrize(
    "trigger",
    [{"times": [0.5]}, {"condition": lambda t, x, past: t - 0.5}],
    ids=["timed", "condition"],
)
def test_a_jump_passes_down_the_delay(engine, trigger, options):
    """The solution is piecewise polynomial, so it is exact only if steps end at 1.5 and 2.5."""
    events = [Event(halve_state, **trigger)]
    t = [0, 0.5, 1, 2, 3]
    x = ddeint(delayed_decay, make_tensor(1.0), t, events=events, engine=engine, **options)
    assert x.tolist() == pytest.approx([1, 0.25, -0.25, -0.625, -0.625 + 53 / 96], abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"method": "euler", "step_size": 0.03}])
def test_sample_and_hold(engine, options):
    def field(t, x, past):
        return {"x": -2 * x["held"], "held": torch.zeros_like(x["held"])}

    sample = Event(lambda t, x, past: {"held": x["x"]}, period=0.1)
    history = {"x": make_tensor(1.0), "held": make_tensor(7.0)}
    t = np.linspace(0, 2, 21)
    x = ddeint(field, history, t, events=[sample], engine=engine, **options)
    expected = 0.8 ** np.arange(21)
    np.testing.assert_allclose(x["x"], expected, rtol=1e-12)
    np.testing.assert_allclose(x["held"], expected, rtol=1e-12)


def test_ten_million_periods_do_not_drift():
    def field(t, x, past):
        return torch.stack([-1e-4 * x[1], torch.zeros_like(x[1])])

    sample = Event(lambda t, x, past: x[0].expand(2), period=1e-3)
    x = ddeint(field, make_tensor([1.0, 0.0]), [0, 1e4], events=[sample], engine="native")
    expected = math.exp(1e7 * math.log1p(-1e-7))
    assert x[-1].tolist() == pytest.approx([expected, expected], rel=1e-9)


@pytest.mark.parametrize("latency", [0.0, 0.03, 0.1, 0.25])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.05}])
def test_a_held_value_arrives_after_its_latency(engine, latency, options):
    def field(t, x, past):
        return {"x": -past(latency)["held"], "held": torch.zeros_like(x["held"])}

    sample = Event(lambda t, x, past: {"held": x["x"]}, period=0.1)
    history = {"x": make_tensor(1.0), "held": make_tensor(0.0)}
    x = ddeint(field, history, np.linspace(0, 1, 11), events=[sample], engine=engine, **options)
    expected = []
    for index in range(11):
        durations = np.clip(0.1 * (index - np.arange(index)) - latency, 0, 0.1)
        expected.append(1 - durations @ expected)
    np.testing.assert_allclose(x["x"], expected, atol=1e-12)


def test_a_reset_reads_the_past_after_earlier_jumps(engine):
    def add_previous_terms(t, x, past):
        return past(0.1) + past(0.2)

    events = [Event(add_previous_terms, period=0.1)]
    t = np.arange(7) / 10
    x = ddeint(lambda t, x, past: 0 * x, make_tensor(1.0), t, events=events, engine=engine)
    assert x.tolist() == pytest.approx([2, 3, 5, 8, 13, 21, 34])


@pytest.mark.parametrize("direction", [-1, 0])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 2.0}])
def test_impact_times_of_a_ball(engine, direction, options):
    solver = Solver(free_fall, events=[make_bounce(0.8, direction)], engine=engine, **options)
    x = solver(make_tensor([1.0, 0.0]), np.linspace(0, 3, 31))
    expected = FIRST_IMPACT * (9 - 8 * 0.8 ** np.arange(6))
    np.testing.assert_allclose(solver.event_times[0], expected, rtol=1e-11)
    assert (x[:, 0] > 0).all()


@pytest.mark.parametrize(
    ("restitution", "direction", "floor"),
    [(0.8, -1, 0.0), (0.8, 0, 1.0), (0.3, 0, 0.0), (0.3, -1, 100.0), (1e-3, -1, 1.0)],
)
def test_accumulating_impacts_end_the_run(engine, restitution, direction, floor):
    events = [make_bounce(restitution, direction, floor)]
    history = make_tensor([1 + floor, 0.0])
    with pytest.raises(DivergenceError, match=r"events\[0\] accumulate") as info:
        ddeint(free_fall, history, [0, 0.2, 5], events=events, engine=engine)
    limit = FIRST_IMPACT * (1 + restitution) / (1 - restitution)
    assert info.value.time == pytest.approx(limit, rel=1e-5)
    assert len(info.value.partial) == 2


def test_a_relay_without_hysteresis_reports_chatter(engine):
    def field(t, x, past):
        return {"x": 0.5 - x["mode"], "mode": torch.zeros_like(x["mode"])}

    events = [
        Event(
            lambda t, x, past, sign=sign: {"mode": float(sign)},
            condition=lambda t, x, past: x["x"],
            direction=sign,
        )
        for sign in (1, -1)
    ]
    history = {"x": make_tensor(1.0), "mode": make_tensor(1.0)}
    with pytest.raises(DivergenceError, match="accumulate at t=2: it chatters"):
        ddeint(field, history, [0, 4], events=events, engine=engine)


def test_a_delayed_condition_gives_a_triangle_wave(engine):
    def field(t, x, past):
        return {"x": -x["mode"], "mode": torch.zeros_like(x["mode"])}

    switch = Event(
        lambda t, x, past: {"mode": past(1.0)["x"].sign()},
        condition=lambda t, x, past: past(1.0)["x"],
    )
    history = {"x": make_tensor(1.0), "mode": make_tensor(1.0)}
    x = ddeint(field, history, [0, 2, 4, 7], events=[switch], engine=engine)
    assert x["x"].tolist() == pytest.approx([1, -1, 1, 0], abs=1e-11)


def test_simultaneous_events_fire_once_in_order(engine):
    events = [
        make_digit_event(1, condition=lambda t, x, past: 0.3 * x["clock"] - 0.21),
        make_digit_event(2, times=[-1, 0, 0.7, 1, 5]),
        make_digit_event(3, condition=lambda t, x, past: t - 0.7),
        make_digit_event(4, period=1.0),
        make_digit_event(5, condition=lambda t, x, past: x["clock"] - 1),
    ]
    assert solve_digits(events, [0, 0.7, 1], engine=engine) == [24, 24123, 24123245]


def test_crossings_within_one_step_fire_in_order_of_time(engine):
    events = [
        make_digit_event(1, condition=lambda t, x, past: (x["clock"] - 0.5) * (x["clock"] - 0.501)),
        make_digit_event(2, condition=lambda t, x, past: x["clock"] - 0.5005),
    ]
    assert solve_digits(events, [0, 1], method="rk4", step_size=1.0, engine=engine) == [0, 121]


def test_a_condition_faster_than_the_state_is_resolved():
    event = Event(None, condition=lambda t, x, past: torch.sin(100 * t) - 0.99, direction=1)
    solver = Solver(unit_rate, events=[event])
    solver(make_tensor(0.0), [0, 100])
    expected = (math.asin(0.99) + 2 * math.pi * np.arange(1592)) / 100
    np.testing.assert_allclose(solver.event_times[0], expected, rtol=1e-10)


def test_a_reset_triggers_another_condition(engine):
    events = [
        make_digit_event(1, condition=lambda t, x, past: x["clock"] - 5, direction=1),
        Event(lambda t, x, past: {"clock": x["clock"] + 10}, times=[0.5]),
    ]
    assert solve_digits(events, [0, 0.4, 0.5, 1], engine=engine) == [0, 0, 1, 1]


def test_integrate_and_fire_does_not_trigger_itself(engine):
    spike = Event(lambda t, x, past: 0.0, condition=lambda t, x, past: x - 1)
    solver = Solver(lambda t, x, past: 2 - x, events=[spike], engine=engine)
    solver(make_tensor(0.0), [0, 5])
    np.testing.assert_allclose(solver.event_times[0], math.log(2) * np.arange(1, 8), rtol=1e-7)


@pytest.mark.parametrize("gap", [0.0, 3e-13, 0.25])
def test_one_event_resets_a_population(engine, gap):
    spike = Event(
        lambda t, x, past: torch.where(x > 1, x - 1, x),
        condition=lambda t, x, past: x.max() - 1,
        direction=1,
    )
    options = {"method": "euler", "step_size": 0.5, "engine": engine}
    x = ddeint(unit_rate, make_tensor([0.5, 0.5 - gap]), [0, 10], events=[spike], **options)
    assert x[-1].tolist() == pytest.approx([0.5, 0.5 - gap], abs=1e-11)


def test_a_condition_sees_a_delayed_pulse(engine):
    def field(t, x, past):
        return torch.zeros_like(x)

    events = [
        Event(None, condition=lambda t, x, past: past(0.37) - 0.5, direction=1),
        Event(lambda t, x, past: 1.0, period=5.0),
        Event(lambda t, x, past: 0.0, times=0.01 + 5 * np.arange(4)),
    ]
    solver = Solver(field, events=events, engine=engine)
    solver(make_tensor(0.0), [0, 19])
    np.testing.assert_allclose(solver.event_times[0], 0.37 + 5 * np.arange(4))


def test_outputs_repeat_after_a_terminal_event(engine):
    impact = Event(None, condition=lambda t, x, past: x[0], terminal=True)
    solver = Solver(
        free_fall,
        events=[impact],
        observe=lambda t, x, past: torch.stack([t, x[1]]),
        engine=engine,
    )
    outputs = solver(make_tensor([1.0, 0.0]), [0, 0.1, 1, 2])
    expected = np.outer([0, 0.1, FIRST_IMPACT, FIRST_IMPACT], [1, -GRAVITY])
    np.testing.assert_allclose(outputs, expected, rtol=1e-12)
    assert solver.termination_time == pytest.approx(FIRST_IMPACT)
    solver(make_tensor([100.0, 0.0]), [0, 1])
    assert solver.termination_time is None


def test_float32_output_times_return_the_state_after_the_reset(engine):
    t = torch.linspace(0, 0.9, 10)
    events = [Event(lambda t, x, past: x + 1, period=0.1)]
    x = ddeint(lambda t, x, past: 0 * x, torch.zeros(()), t, events=events, engine=engine)
    assert x.tolist() == list(range(1, 11))


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_measured_order_with_a_delay_and_a_state_event(method, order):
    """ẋ = x + x(t − 1) from zero history, halved at x = 2, has a closed form up to t = 2."""
    event = Event(lambda t, x, past: x / 2, condition=lambda t, x, past: t - 0.37, direction=1)
    expected = 0.5 * math.exp(2) + math.e * (0.37 + 0.5 * 0.63)
    errors = []
    for step_size in (0.05, 0.025):
        options = {"method": method, "step_size": step_size, "x0": make_tensor(1.0)}
        x = ddeint(lambda t, x, past: x + past(1.0), 0.0, [0, 2], events=[event], **options)
        errors.append(abs(x[-1] - expected))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.3)


def test_pieces_and_a_resume_equal_one_call(engine):
    events = [
        Event(lambda t, x, past: x - 0.6, condition=lambda t, x, past: x - 1, direction=1),
        Event(lambda t, x, past: 0.9 * x, period=0.7),
    ]
    solver = Solver(lambda t, x, past: 2 - past(0.9), events=events, engine=engine, rtol=1e-5)
    t = np.sort(np.append(np.linspace(0, 4, 15), [1.9, 1.9001, 2.1]))
    expected = solver(make_tensor(0.0), t)
    expected_times = solver.event_times[0]
    run = solver.start(make_tensor(0.0), 0, 4)
    pieces = []
    times = []
    for piece in np.array_split(t, 9):
        pieces.append(run.advance(piece))
        times.append(run.event_times[0])
        snapshot = run.get_snapshot()
        run = solver.start(make_tensor(0.0), 0, 4)
        run.restore_snapshot(snapshot)
    assert len(expected_times) > 5
    assert torch.equal(torch.cat(pieces), expected)
    assert torch.equal(torch.cat(times), expected_times)
    other = Solver(solver.func, events=events[:1], engine=engine, rtol=1e-5)
    with pytest.raises(InputError, match="events was"):
        other.start(make_tensor(0.0), 0, 4).restore_snapshot(snapshot)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of times, period and condition, got none"),
        ({"times": [1], "period": 1}, "got times and period"),
        ({"period": 0}, "period"),
        ({"times": [math.nan]}, "times must be finite"),
        ({"times": [1], "direction": 1}, "direction applies only"),
        ({"condition": unit_rate, "direction": 2}, "direction must be"),
        ({"condition": lambda x: x}, "condition must be callable as"),
        ({"period": 1, "terminal": True}, "terminal"),
    ],
)
def test_invalid_event(options, message):
    with pytest.raises(ArgumentError, match=message):
        Event(halve_state, **options)


@pytest.mark.parametrize(
    ("event", "error", "message"),
    [
        (halve_state, ArgumentError, "must be a list of Event"),
        (Event(lambda t, x, past: None, period=1), ArgumentError, r"events\[0\].reset"),
        (Event(lambda t, x, past: x.repeat(2), period=1), ArgumentError, "state's shape"),
        (Event(None, condition=lambda t, x, past: x), ArgumentError, "must be a scalar"),
        (Event(None, condition=lambda t, x, past: t > 1), ArgumentError, "Boolean"),
        (Event(halve_state, period=1e-12), ArgumentError, r"events\[0\].period .* max_steps"),
        (Event(lambda t, x, past: x / 0, times=[1]), DivergenceError, "non-finite state at t=1"),
        (Event(None, condition=lambda t, x, past: (1 - t).sqrt() + 1), DivergenceError, "NaN"),
    ],
)
def test_errors_name_the_event(engine, event, error, message):
    with pytest.raises(error, match=message):
        ddeint(unit_rate, torch.ones(2), [0, 2], events=[event], engine=engine)


def test_the_events_of_the_field_are_never_dropped():
    def field(t, x, past):
        return 0 * x

    doubling = Event(lambda t, x, past: 2 * x, times=[0.7])
    options = {"engine": "torchdiffeq"}
    field.events = ["an unrelated attribute"]
    assert ddeint(field, 1.0, [0, 1], events=[doubling], **options)[-1] == 2
    field.events = [Event(halve_state, period=0.5)]
    assert ddeint(field, 1.0, [0, 1], **options)[-1] == 1 / 8
    assert ddeint(field, 1.0, [0, 1], events=[*field.events, doubling], **options)[-1] == 1 / 4
    with pytest.raises(ArgumentError, match="would replace those of func"):
        ddeint(field, 1.0, [0, 1], events=[doubling])
