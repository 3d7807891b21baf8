"""`SampledController`: irregular sampling, invalid measurements, saved state and validation."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest

from rnn_track.control import (
    Actuator,
    Composite,
    Direct,
    Feedforward,
    Frozen,
    LeastSquares,
    Linear,
    Tracker,
)
from rnn_track.control.sampled import SampledController
from rnn_track.errors import DivergenceError, InputError
from rnn_track.networks import Bias, Model
from rnn_track.networks import Linear as LinearFeatures
from rnn_track.systems.delays import Proportional, StateDependent


def make_composite_tracker(limit=None, **law):
    """Return a tracker for ẋ = θ₀ + θ₁x + u."""
    network = Model([Bias(1), LinearFeatures(1)])
    composite = Composite(gain=100.0, covariance=1000.0, **law)
    return Tracker(network, Direct(10.0), composite, Actuator((1,), limit=limit))


def simulate_tracking(controller, times, x=0.5, is_dropped_at=lambda k: False):
    """Track sin t on ẋ = 2 + x + u, solved exactly. Return the errors, inputs and final state."""
    errors = []
    inputs = []
    for k, (t, next_time) in enumerate(pairwise(times)):
        (u,) = controller.step(t, np.nan if is_dropped_at(k) else x, np.sin(t), np.cos(t))
        errors.append(x - np.sin(t))
        inputs.append(u)
        x = (x + 2 + u) * np.exp(next_time - t) - 2 - u
    return np.array(errors), np.array(inputs), x


@pytest.fixture(scope="module")
def compiled_controller():
    return SampledController(make_composite_tracker(limit=6.0), 0.01)


@pytest.fixture
def controller(compiled_controller):
    compiled_controller.reset()
    return compiled_controller


def test_composite_law_identifies_unstable_plant_under_saturation(controller):
    errors, inputs, _ = simulate_tracking(controller, np.arange(3000) / 100)
    assert abs(errors[-500:]).max() < 1e-3
    assert abs(inputs).max() == 6.0
    np.testing.assert_allclose(controller.state["slow weights"], [[2, 1]], atol=1e-3)


def test_composite_law_tolerates_jitter_dropouts_nan_and_gap(controller):
    generator = np.random.default_rng(0)
    times = (np.arange(4000) + generator.uniform(-0.4, 0.4, 4000)) / 100
    times = times[(generator.random(4000) > 0.1) & ((times < 30) | (times > 30.5))]
    is_dropped = generator.random(4000) < 0.1
    errors, inputs, _ = simulate_tracking(controller, times, is_dropped_at=is_dropped.__getitem__)
    assert abs(errors[-300:]).max() < 5e-3
    skipped = np.flatnonzero(is_dropped[1 : len(inputs)]) + 1
    assert (inputs[skipped] == inputs[skipped - 1]).all()
    np.testing.assert_allclose(controller.state["slow weights"], [[2, 1]], atol=0.02)


@pytest.mark.parametrize("dropped_fraction", [0.0, 0.1])
def test_default_law_tolerates_jitter_dropouts_and_gap(dropped_fraction):
    network = Model([Bias(1), LinearFeatures(1)])
    tracker = Tracker(network, Feedforward(), LeastSquares(), Actuator((1,), limit=6.0))
    generator = np.random.default_rng(0)
    times = (np.arange(4000) + generator.uniform(-0.4, 0.4, 4000)) / 100
    times = times[(times < 30) | (times > 30.5)]
    is_dropped = generator.random(4000) < dropped_fraction
    errors, _, _ = simulate_tracking(
        SampledController(tracker, 0.01), times, is_dropped_at=is_dropped.__getitem__
    )
    assert abs(errors[-300:]).max() < 1e-3  # the error of PI is 1e-2


def test_default_law_learns_from_applied_input():
    """The actuator clips, unknown to the controller. Only `applied` gives ẋ = 2 + x + u."""
    tracker = Tracker(
        Model([Bias(1), LinearFeatures(1)]), Feedforward(), LeastSquares(), Actuator((1,))
    )
    controller = SampledController(tracker, 0.01)
    x = applied = 0.0
    for t in np.arange(3000) / 100:
        (u,) = controller.step(t, x, np.sin(t), np.cos(t), applied=applied)
        applied = max(u, -3.2)
        x = (x + 2 + applied) * np.exp(0.01) - 2 - applied
    np.testing.assert_allclose(controller.weights, [[2, 1]], atol=0.05)


def test_initial_nan_measurement_returns_zero_and_counts_as_missed(controller):
    assert [controller.step(t, np.nan, 0.0)[0] for t in (0, 0.01)] == [0, 0]
    assert controller.missed == 2
    assert controller.step(0.02, 0.1, 0.0)[0] == pytest.approx(-1.0)
    assert controller.missed == 0


def test_controller_resumes_exactly_from_loaded_state(controller, tmp_path):
    times = np.arange(400) / 100
    *_, x = simulate_tracking(controller, times[:201])
    controller.save(tmp_path / "state.npz")
    expected = simulate_tracking(controller, times[200:], x)[1]
    restored = SampledController(make_composite_tracker(limit=6.0), 0.01)
    restored.load(tmp_path / "state.npz")
    assert (simulate_tracking(restored, times[200:], x)[1] == expected).all()
    with pytest.raises(InputError, match="another controller"):
        SampledController(make_composite_tracker(), 0.01).load(tmp_path / "state.npz")
    (tmp_path / "state.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(InputError, match="corrupt"):
        restored.load(tmp_path / "state.npz")


@pytest.mark.parametrize("delay", [0.0042, 0.137, StateDependent(0.1, 0.3, 1e9)])
@pytest.mark.filterwarnings("ignore:step must be called about every dt")
def test_history_of_ramp_is_exact_under_jitter_and_gaps(delay):
    network = Model(LinearFeatures(1, delay), weights=1.0)
    controller = SampledController(Tracker(network, Direct(), Frozen(), Actuator((1,))), 0.01)
    intervals = np.random.default_rng(1).choice(
        [0.003, 0.01, 0.027, 2.0], 300, p=[0.3, 0.4, 0.29, 0.01]
    )
    times = np.cumsum(intervals)
    inputs = np.array([controller.step(t, t, t, 0.0)[0] for t in times])  # u = −x(t − lag)
    lag = getattr(delay, "shortest", delay)
    is_after_warmup = times > times[0] + 0.2
    np.testing.assert_allclose(-inputs[is_after_warmup], times[is_after_warmup] - lag, atol=1e-12)
    assert inputs[0] == -times[0]


def test_missing_rate_defaults_to_backward_difference():
    tracker = Tracker(Model(Bias(1)), Linear(1.0, 0.0), Frozen(), Actuator((1,)))
    controller = SampledController(tracker, 0.1)
    inputs = [controller.step(t, 3 * t, 3 * t)[0] for t in (5.0, 5.1, 5.25)]
    assert inputs == pytest.approx([0, 3, 3])


def test_step_rejects_invalid_arguments_and_overflow(controller):
    with pytest.raises(InputError, match=r"measurement must have shape \(1,\), got \(2,\)"):
        controller.step(0.0, [1.0, 2.0], 0.0)
    controller.step(0.0, 1.0, 0.0)
    with pytest.raises(InputError, match="t must be finite and increase"):
        controller.step(0.0, 1.0, 0.0)
    with pytest.raises(DivergenceError):
        controller.step(0.01, 1e308, 0.0)
    assert all(np.isfinite(value).all() for value in controller.state.values())


@pytest.mark.parametrize("outlier_index", [0, 30])
def test_overflowing_measurement_is_rolled_back(outlier_index):
    network = Model([Bias(1), LinearFeatures(1, 0.05)])
    tracker = Tracker(network, Direct(10.0), Composite(), Actuator((1,), limit=6.0))
    controller = SampledController(tracker, 0.01)
    runs = []
    times = np.arange(100) * 0.0093
    for measurement in (np.nan, 1e308):
        controller.reset()
        simulate_tracking(controller, times[: outlier_index + 1])
        with nullcontext() if np.isnan(measurement) else pytest.raises(DivergenceError):
            controller.step(times[outlier_index], measurement, 0.0)
        runs.append(simulate_tracking(controller, times[outlier_index + 1 :])[1])
    assert (runs[0] == runs[1]).all()


def test_load_applies_new_limits_and_keeps_missed_count(controller, tmp_path):
    assert controller.step(0.0, 5.0, 0.0) == controller.step(0.01, np.nan, 0.0) == -6
    controller.save(tmp_path / "state.npz")
    restored = SampledController(make_composite_tracker(limit=1.0), 0.01)
    with pytest.raises(InputError, match="time"):
        restored.load(tmp_path / "state.npz", time=np.nan)
    restored.load(tmp_path / "state.npz")
    assert restored.step(0.02, np.nan, 0.0) == -1
    assert restored.missed == 2
    with pytest.raises(InputError, match="t must be a number"):
        restored.step(None, 0.0, 0.0)


def test_unstable_sample_time_and_unbounded_delay_are_rejected():
    with pytest.raises(InputError, match=r"feedback .* loop gain of 2 per sample"):
        SampledController(make_composite_tracker(bandwidth=1.0), 0.2)
    with pytest.raises(InputError, match=r"law.bandwidth = 20 exceeds .* dt to 0.0[45]"):
        SampledController(make_composite_tracker(), 0.1)
    unbounded_tracker = Tracker(
        Model(LinearFeatures(1, Proportional())), Direct(), Frozen(), Actuator((1,))
    )
    with pytest.raises(InputError, match="max_delay is required"):
        SampledController(unbounded_tracker, 0.01)
    bounded_controller = SampledController(unbounded_tracker, 0.01, max_delay=1.0)
    bounded_controller.step(1.0, 0.0, 0.0)
    with pytest.raises(InputError, match="Set max_delay"):
        bounded_controller.step(3.0, 0.0, 0.0)
