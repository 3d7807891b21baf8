"""`predict` and `validate`, with a model whose residuals are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from rnn_track.errors import InputError
from rnn_track.sysid import (
    Log,
    Model,
    Record,
    predict,
    validate,
)

from .helpers import (
    make_noise,
    make_steps,
)


class FirstOrderModel(Model):
    """y[k] = pole y[k−1] + gain u[k], with a nominal parameter count of 3."""

    parameter_count = 3

    def __init__(self, pole=0.0, gain=1.0):
        super().__init__(1.0, ["u0"], ["y0"])
        self.pole = pole
        self.gain = gain

    def free_run(self, u, y_start):
        state = self.pole * y_start[-1:]
        y = lfilter([self.gain], [1, -self.pole], u[len(y_start) :], axis=0, zi=state)[0]
        return np.concatenate([y_start, y])


def validate_on_split_log(u, y, model=None):
    return validate(model or FirstOrderModel(), *Log.from_arrays(u, y).split(0.5))


def test_scores_match_closed_forms():
    u = np.tile([2.0, 2, -2, -2], 60)
    error = np.tile([0.5, -0.5], 120)
    metrics = validate_on_split_log(u, u + error).metrics
    assert metrics["test_rmse"] == pytest.approx([0.5])
    assert metrics["test_fit_percent"] == pytest.approx([100 * (1 - 0.5 / np.sqrt(4.25))])
    assert metrics["fpe"] == pytest.approx(0.25 * 103 / 97)
    assert metrics["aic"] == pytest.approx(100 * np.log(0.25) + 6)


def test_exact_model_passes_all_residual_tests():
    u = make_steps(4000, 0)
    validation = validate_on_split_log(u, u + make_noise(4000, 0.1))
    assert (
        validation.whiteness.passed
        and validation.independence.passed
        and validation.metrics["stable"]
    )
    assert validation.whiteness.band == pytest.approx([2.576 / np.sqrt(1980)])
    assert not validation.warnings and validation.metrics["residual_independent_of_input"]


def test_coloured_noise_fails_whiteness_and_passes_independence():
    u = make_steps(4000, 0)
    validation = validate_on_split_log(u, u + lfilter([1], [1, -0.9], make_noise(4000, 0.05)))
    assert validation.whiteness.values[0] == pytest.approx([0.9], abs=0.03)
    assert not validation.whiteness.passed and validation.independence.passed


def test_residual_correlation_peaks_at_unmodelled_delay():
    u = make_noise(2000, 1.0)
    independence = validate_on_split_log(
        u, u + 0.3 * np.roll(u, 4) + make_noise(2000, 0.1, 1)
    ).independence
    assert independence.lags[np.abs(independence.values).argmax()] == 4
    assert not independence.passed


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        (FirstOrderModel(pole=3.0), "unstable: its free run diverges"),
        (FirstOrderModel(pole=1.0, gain=0.05), "unstable or integrates"),
        (FirstOrderModel(gain=-1.0), "test data, the model is no better than the mean of y0"),
    ],
)
def test_validation_warns_of_unstable_or_inaccurate_model(model, warning):
    u = make_steps(2000, 0)
    assert warning in " ".join(validate_on_split_log(u, u, model).warnings)


@pytest.mark.parametrize(
    ("u", "warning"),
    [
        (np.sin(np.arange(1000) / 5), "only 1 frequency"),
        (1.0 * (np.arange(1000) > 100), "one step"),
        (np.cumsum(np.arange(1000) % 7 == 0) * 1.0, "beyond its training range"),
    ],
)
def test_validation_warns_of_insufficient_excitation(u, warning):
    assert warning in " ".join(validate_on_split_log(u, u).warnings)


def test_independence_test_is_skipped_for_constant_input():
    u = 0.1 * (np.arange(1000) > 100)
    assert (
        validate_on_split_log(u, u + make_noise(1000, 0.01)).metrics[
            "residual_independent_of_input"
        ]
        is None
    )


def test_horizon_restarts_the_run_from_measurements():
    ramp = np.arange(30.0)
    run = predict(FirstOrderModel(pole=1.0, gain=0.0), Log.from_arrays(ramp, ramp), 2, horizon=4)[0]
    np.testing.assert_array_equal(run.residual[2:, 0], np.tile([1, 2, 3, 4], 7))


@pytest.mark.parametrize("steps", [-3, 2.5])
def test_forecast_rejects_negative_or_fractional_steps(steps):
    with pytest.raises(InputError, match="steps must"):
        FirstOrderModel().forecast(np.zeros(5), steps)


def test_predict_rejects_mismatched_dt_and_excessive_warmup():
    ramp = np.arange(30.0)
    with pytest.raises(InputError, match="dt=2 "):
        predict(FirstOrderModel(), Log.from_arrays(ramp, ramp, dt=2))
    with pytest.raises(InputError, match="warm-up of 30"):
        predict(FirstOrderModel(), Log.from_arrays(ramp, ramp), warmup=30)


def test_multi_output_scores_match_closed_forms():
    class ZeroModel(FirstOrderModel):
        def __init__(self):
            Model.__init__(self, 1.0, [], ["a", "b"])

        def free_run(self, u, y_start):
            return np.zeros((len(u), 2))

    first = np.tile([1.0, -1, 1, -1], 30)
    second = np.tile([1.0, 1, -1, -1], 30)
    record = Record(np.zeros((120, 0)), np.column_stack([first, first + 2 * second]))
    validation = validate(ZeroModel(), Log([record, record], 1.0, [], ["a", "b"]))
    # The covariance is [[1, 1], [1, 5]], over 200 samples. No lag reaches across the records.
    assert validation.metrics["train_rmse"] == pytest.approx([1, np.sqrt(5)])
    assert validation.metrics["fpe"] == pytest.approx(4 * 203 / 197)
    assert validation.metrics["aic"] == pytest.approx(200 * np.log(4) + 6)
    lags = np.arange(1, 26)
    assert validation.whiteness.values[:, 0] == pytest.approx((-1) ** lags * (1 - lags / 100))


def test_residual_tests_have_the_nominal_false_alarm_rate():
    fractions = []
    for seed in range(100):
        u = make_steps(600, seed)
        validation = validate_on_split_log(u, u + make_noise(600, 0.1, seed))
        fractions.append(
            [
                validation.whiteness.out_of_band_fraction[0],
                validation.independence.out_of_band_fraction[0, 0],
            ]
        )
    assert np.mean(fractions, axis=0) == pytest.approx([0.01, 0.01], abs=0.008)


def test_diverged_or_short_residual_is_not_reported_white():
    u = make_steps(2000, 0)
    assert not validate_on_split_log(u, u, FirstOrderModel(pole=3.0)).metrics["residual_white"]
    assert (
        validate_on_split_log(u[:48], u[:48] + make_noise(48, 0.1)).metrics["residual_white"]
        is None
    )


def test_validation_warns_of_long_dead_time_and_short_test_record():
    class LongDeadTimeModel(FirstOrderModel):
        dead_time = np.array([60.0])

    u = make_steps(400, 0)
    log = Log.from_arrays(u, u)
    assert "raise warmup to 80" in " ".join(validate(LongDeadTimeModel(), log, log).warnings)
    assert "raise warmup" not in " ".join(validate(LongDeadTimeModel(), *log.split(0.5)).warnings)
    test = replace(log, records=[log.records[0], log.records[0].get_slice(0, 10)])
    assert "1 of 2 test records" in " ".join(validate(FirstOrderModel(), log, test).warnings)
