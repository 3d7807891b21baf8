"""Model validation by free-run simulation: scores, residual tests and warnings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.checks import check_log, check_scoring_arguments
from rnn_track.sysid.correlation import compute_autocorrelation, compute_cross_correlation
from rnn_track.sysid.excitation import get_excitation_warnings
from rnn_track.sysid.model import Model
from rnn_track.sysid.records import Log, Record
from rnn_track.typing import Array

MAX_CORRELATION_LAG = 25
Z_SCORE_99 = 2.576  # the half-width of the 99 % confidence band, in standard deviations


@dataclass(frozen=True)
class FreeRun:
    """A model's simulation of one record.

    Attributes:
        record: The measurements.
        y: The model's outputs, shape (samples, p).
        warmup: The number of initial samples that set the state and are not scored.
    """

    record: Record
    y: Array
    warmup: int

    @property
    def residual(self) -> Array:
        """Measured minus simulated outputs: NaN where not scored, infinite where diverged."""
        residual = self.record.y - np.where(np.isfinite(self.y), self.y, np.inf)
        residual[: self.warmup] = np.nan
        return residual


@dataclass(frozen=True)
class CorrelationTest:
    """A test of the hypothesis that a correlation function of the residual is zero.

    Attributes:
        lags: In samples, shape (lags,).
        values: The sample correlations, shape (lags, p) or (lags, p, m).
        band: The half-width of the 99 % confidence band, shape (p,) or (p, m).
    """

    lags: Array
    values: Array
    band: Array

    @property
    def out_of_band_fraction(self) -> Array:
        """The fraction of the lags at which the correlation lies outside the band."""
        return (np.abs(self.values) > self.band).mean(axis=0)

    @property
    def verdict(self) -> bool | None:
        """`passed`, or None if the test passed but a signal varies too little for it to fail."""
        is_inconclusive = (
            not self.values.size or (self.band > 0.75).any() or not self.values.any(axis=0).all()
        )
        return None if is_inconclusive and self.passed else self.passed

    @property
    def passed(self) -> bool:
        """Whether at most 10 % of the lags lie outside the band, and none beyond 4σ."""
        four_sigma = self.band * 4 / Z_SCORE_99
        return bool(
            (self.out_of_band_fraction <= 0.1).all() and (np.abs(self.values) <= four_sigma).all()
        )


@dataclass(frozen=True)
class Validation:
    """The result of `validate`.

    The residual tests use the test data, or the training data if there are no test data.

    Attributes:
        train: The free run of each training record.
        test: The free run of each test record.
        whiteness: The autocorrelation test of the residual.
        independence: The test of the cross-correlation between the residual and the inputs.
        metrics: The scores, under the keys of `metrics.json`. A score of each output is a list.
        warnings: One message for each reason not to trust the model or its scores.
    """

    train: list[FreeRun]
    test: list[FreeRun]
    whiteness: CorrelationTest
    independence: CorrelationTest
    metrics: dict[str, Any]
    warnings: list[str]


class _OutputScores(NamedTuple):
    rmse: list[float]
    fit_percent: list[float]


def predict(model: Model, log: Log, warmup: int = 20, horizon: int | None = None) -> list[FreeRun]:
    """Simulate a model on the inputs of a log.

    Args:
        model: A fitted model with the signals and the sample time of `log`.
        log: The data.
        warmup: The number of initial outputs of a record that set the state. No others are read.
        horizon: If set, the simulation restarts after this many samples, from the preceding
            `warmup` measured outputs.

    Returns:
        One free run for each record that has outputs after `warmup`.
    """
    check_scoring_arguments(log, warmup, horizon)
    _check_model_matches_log(model, log)
    return [
        _simulate_record(model, record, warmup, horizon or len(record))
        for record in log.records
        if not np.isnan(record.y[warmup:]).all()
    ]


def validate(
    model: Model, train: Log, test: Log | None = None, warmup: int = 20, horizon: int | None = None
) -> Validation:
    """Score a fitted model by free runs, and test its residuals and its stability.

    Args:
        model: The fitted model.
        train: The data to which it was fitted.
        test: Held-out data, if any.
        warmup: As for `predict`.
        horizon: As for `predict`.

    Returns:
        The free runs, residual tests, metrics and warnings.
    """
    check_log("train", train)
    if test is not None:
        check_log("test", test)
    train_runs = predict(model, train, warmup, horizon)
    test_runs = predict(model, test, warmup, horizon) if test else []
    with np.errstate(all="ignore"):
        metrics = {"parameters": model.parameter_count, "dead_time": model.dead_time.tolist()}
        for split, runs in ("train", train_runs), ("test", test_runs):
            rmse, fit_percent = _compute_scores(runs) if runs else (None, None)
            metrics |= {f"{split}_rmse": rmse, f"{split}_fit_percent": fit_percent}
        metrics["test_records"] = [
            {"name": run.record.name, "rmse": _compute_scores([run]).rmse} for run in test_runs
        ]
        metrics |= _compute_information_criteria(train_runs, model.parameter_count)
        whiteness, independence = _run_correlation_tests(test_runs or train_runs)
        instability = _detect_instability(model, train, train_runs + test_runs, warmup)
    metrics |= {
        "stable": instability is None,
        "residual_white": whiteness.verdict,
        "residual_independent_of_input": independence.verdict,
        "autocorrelation_outside_band": whiteness.out_of_band_fraction.tolist(),
        "input_correlation_outside_band": independence.out_of_band_fraction.tolist(),
    }
    warnings = [instability] if instability else []
    for split, runs in ("training", train_runs), ("test", test_runs):
        warnings += _get_poor_fit_warnings(split, runs, model.outputs) if runs else []
    warnings += get_excitation_warnings(train)
    if test and test_runs:
        warnings += _get_extrapolation_warnings(train, test)
        warnings += _get_warmup_warnings(model, test, test_runs, warmup)
    return Validation(train_runs, test_runs, whiteness, independence, metrics, warnings)


def _check_model_matches_log(model: Model, log: Log) -> None:
    if not isinstance(model, Model):
        raise ArgumentError(
            "model", f"must be the result of a fit or of load_model, got {type(model).__name__}"
        )
    for log_names, model_names in (log.inputs, model.inputs), (log.outputs, model.outputs):
        is_permuted = log_names != model_names and sorted(log_names) == sorted(model_names)
        if len(log_names) != len(model_names) or is_permuted:
            raise InputError(
                f"The log has the signals {log_names} where the model has {model_names}"
            )
    if abs(log.dt / model.dt - 1) > 1e-3:
        raise InputError(
            f"The log has dt={log.dt:g} and the model dt={model.dt:g}. "
            "Read the log with the model's dt."
        )


def _simulate_record(model: Model, record: Record, warmup: int, horizon: int) -> FreeRun:
    """Simulate `record` in segments of `horizon` samples, with a warm-up before each segment."""
    earlier = record.u[:0] if record.earlier is None else record.earlier
    offset = len(earlier)
    u = np.concatenate([earlier, record.u])
    y = np.empty_like(record.y)
    for start in range(0, len(record) - warmup, horizon):
        stop = min(start + warmup + horizon, len(record))
        segment = model.simulate(
            u[offset + start : offset + stop], record.y[start : start + warmup], u[: offset + start]
        )
        overlap = warmup if start else 0
        y[start + overlap : stop] = segment[overlap:]
    return FreeRun(record, y, warmup)


def _compute_scores(runs: list[FreeRun]) -> _OutputScores:
    """Return the RMSE and the fit 100 (1 − |y − ŷ| / |y − ȳ|) of each output."""
    residual = np.concatenate([run.residual for run in runs])
    y = np.concatenate([run.record.y for run in runs])
    is_scored = ~np.isnan(residual)

    def compute_mean(values: Array) -> Array:
        return np.where(is_scored, values, 0).sum(axis=0) / is_scored.sum(axis=0)

    rmse = np.sqrt(compute_mean(residual**2))
    std = np.sqrt(compute_mean((y - compute_mean(y)) ** 2))
    return _OutputScores(rmse.tolist(), (100 * (1 - rmse / std)).tolist())


def _compute_information_criteria(runs: list[FreeRun], parameter_count: int) -> dict[str, float]:
    """Return the metrics FPE = V (N + d) / (N − d) and AIC = N ln V + 2d.

    V is the determinant of the residual's covariance, N the sample count and d `parameter_count`.
    """
    residual = np.concatenate([run.residual for run in runs])
    is_scored = ~np.isnan(residual)
    values = np.where(is_scored, residual, 0)
    pair_counts = is_scored.T.astype(float) @ is_scored
    loss = np.linalg.det(values.T @ values / pair_counts.clip(1))
    sample_count = pair_counts.diagonal().mean()
    fpe = np.inf
    if sample_count > parameter_count:
        fpe = loss * (sample_count + parameter_count) / (sample_count - parameter_count)
    return {"fpe": float(fpe), "aic": float(sample_count * np.log(loss) + 2 * parameter_count)}


def _run_correlation_tests(runs: list[FreeRun]) -> tuple[CorrelationTest, CorrelationTest]:
    """Return the whiteness test and the independence test of the residuals."""
    max_lag = MAX_CORRELATION_LAG
    residual = np.concatenate([run.residual for run in runs])
    sample_count = (~np.isnan(residual)).sum(axis=0)
    residual_mean = np.nansum(residual, axis=0) / sample_count
    y = np.concatenate([run.record.y for run in runs])
    is_rounding_error = np.nansum(residual**2, axis=0) < 1e-24 * np.nansum(y**2, axis=0)
    errors = [(run.residual - residual_mean)[run.warmup :] * ~is_rounding_error for run in runs]
    inputs = [run.record.u[run.warmup :] for run in runs]
    all_inputs = np.concatenate(inputs)
    inputs = [(u - all_inputs.mean(axis=0)) * (np.ptp(all_inputs, axis=0) > 0) for u in inputs]
    bartlett_lags = max(max_lag, min(max(map(len, errors)) // 4, 1000))
    error_autocorrelation = compute_autocorrelation(errors, bartlett_lags)
    input_autocorrelation = compute_autocorrelation(inputs, bartlett_lags)
    whiteness = CorrelationTest(
        np.arange(1.0, max_lag + 1),
        error_autocorrelation[1 : max_lag + 1],
        Z_SCORE_99 / np.sqrt(sample_count),
    )

    pairs = [(e[:, :, None], u[:, None, :]) for e, u in zip(errors, inputs, strict=True)]
    causal = np.sum([compute_cross_correlation(e, u, max_lag) for e, u in pairs], axis=0)
    anticausal = np.sum([compute_cross_correlation(u, e, max_lag) for e, u in pairs], axis=0)
    error_energy = np.nansum(np.concatenate(errors) ** 2, axis=0)
    input_energy = np.nansum(np.concatenate(inputs) ** 2, axis=0)
    normalizer = np.sqrt(np.outer(error_energy, input_energy) + 1e-300)
    values = np.concatenate([anticausal[:0:-1], causal]) / normalizer
    # Bartlett's formula: the autocorrelation of both signals inflates the estimate's variance.
    inflation = (2 * error_autocorrelation.T @ input_autocorrelation - 1).clip(1)
    band = Z_SCORE_99 * np.sqrt(inflation / sample_count[:, None])
    return whiteness, CorrelationTest(np.arange(-max_lag, max_lag + 1.0), values, band)


def _detect_instability(model: Model, train: Log, runs: list[FreeRun], warmup: int) -> str | None:
    """Return a warning if a free run, a pole or the response to a constant input is unstable."""
    record = max(train.records, key=len)
    low = np.nanmin(train.y, axis=0)
    high = np.nanmax(train.y, axis=0)

    def exceeds_range(y: Array, factor: float) -> bool:
        return not (np.abs(y - (low + high) / 2) <= factor * (high - low)).all()

    if any(exceeds_range(run.y[warmup:], 100) for run in runs):
        return "The model is unstable: its free run diverges. Do not use it."
    poles = model.poles()
    if poles is not None and poles.real.max() * len(record) * model.dt > 0.2:
        return f"The model is unstable: it has a pole with the real part {poles.real.max():+.3g}."
    levels = np.quantile(train.u, [0.1, 0.9], axis=0) if train.inputs else train.u[:1]
    for level in levels:
        constant_input = np.tile(level, (min(5 * len(record), 100_000), 1))
        y = model.simulate(np.concatenate([record.u[:warmup], constant_input]), record.y[:warmup])
        if exceeds_range(y[warmup:], 20):
            return (
                "The model is unstable or integrates: under a constant input, its output exceeds "
                "20 times the training range. That is correct only if the plant does so too."
            )
    return None


def _get_poor_fit_warnings(split: str, runs: list[FreeRun], outputs: list[str]) -> list[str]:
    with np.errstate(all="ignore"):
        fit_percents = _compute_scores(runs).fit_percent
    u = np.concatenate([run.record.u for run in runs])
    has_constant_input = u.size and not np.ptp(u, axis=0).any()
    suffix = " The input is constant there, so this is inconclusive." if has_constant_input else ""
    return [
        f"On the {split} data, the model is no better than the mean of {name} "
        f"(fit {fit_percent:.0f} %).{suffix}"
        for name, fit_percent in zip(outputs, fit_percents, strict=True)
        if fit_percent < 5
    ]


def _get_warmup_warnings(model: Model, test: Log, runs: list[FreeRun], warmup: int) -> list[str]:
    """Warn of test records shorter than the warm-up, and of a dead time longer than it."""
    warnings = []
    if unscored_count := len(test.records) - len(runs):
        warnings.append(
            f"{unscored_count} of {len(test.records)} test records end within the warm-up, and are "
            "not scored."
        )
    earlier_count = min(
        0 if run.record.earlier is None else len(run.record.earlier) for run in runs
    )
    unknown_count = round(model.dead_time.max(initial=0) / model.dt) - earlier_count
    if unknown_count >= warmup:
        warnings.append(
            f"The first {unknown_count} test outputs depend on inputs before the record, which are "
            "assumed to equal its first input. If they did not, raise warmup to "
            f"{unknown_count + warmup} for an unbiased score."
        )
    return warnings


def _get_extrapolation_warnings(train: Log, test: Log) -> list[str]:
    low = train.u.min(axis=0)
    high = train.u.max(axis=0)
    excess = np.maximum(low - test.u.min(axis=0), test.u.max(axis=0) - high)
    return [
        f"In the test data, input {train.inputs[j]} goes well beyond its training range, "
        f"{low[j]:.4g} to {high[j]:.4g}."
        for j in np.flatnonzero(excess > 0.25 * (high - low))
    ]
