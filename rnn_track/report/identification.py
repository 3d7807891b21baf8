"""The metrics, summary, predictions and figures of the identify command."""

from pathlib import Path
from typing import Any

import numpy as np

from rnn_track.report.metrics import Metrics
from rnn_track.report.plots.identification import (
    MAX_OUTPUT_PANELS,
    CorrelationPanel,
    FreeRunColumn,
    draw_correlations,
    draw_free_runs,
)
from rnn_track.report.plots.pareto_front import ParetoPanel, draw_pareto_fronts
from rnn_track.serialization import atomic_write
from rnn_track.sysid import Log, Model, ModularModel, Validation
from rnn_track.sysid.validation import FreeRun

_PER_SIGNAL_METRICS = (
    "test_rmse",
    "train_rmse",
    "test_fit_percent",
    "train_fit_percent",
    "dead_time",
)
_MAX_LISTED_RECORDS = 6
_MAX_DRAWN_TEST_RECORDS = 3
_MAX_DRAWN_INPUTS = 3
_STOP_REASONS = {
    "patience": "converged",
    "generations": "stopped at the generation limit",
    "seconds": "stopped at the time limit",
}
# By the result of a correlation test, which is None if the test has too little power.
_WHITENESS_TEXTS = {True: "white", False: "not white", None: "too little to test for whiteness"}
_INDEPENDENCE_TEXTS = {
    True: ", uncorrelated with the input",
    False: ", correlated with the input",
    None: "; the input varies too little to test against",
}


def make_log_metrics(train: Log, test: Log | None) -> Metrics:
    """Return the metrics that describe the training and test data."""
    logs = [train, test] if test else [train]
    return {
        "rows_read": sum(log.rows_read for log in logs),
        "dt": train.dt,
        "inputs": train.inputs,
        "outputs": train.outputs,
        "train_samples": train.samples,
        "test_samples": test.samples if test else 0,
        "notes": [note for log in logs for note in log.notes],
    }


def make_model_metrics(model: Model, validation: Validation) -> Metrics:
    """Return a model's metrics. A per-signal one is a number for one signal, and else a list."""
    metrics: Metrics = model.summary | validation.metrics | {"warnings": validation.warnings}
    metrics |= {key: _unwrap_singleton(metrics[key]) for key in _PER_SIGNAL_METRICS}
    metrics["test_records"] = [
        record | {"rmse": _unwrap_singleton(record["rmse"])} for record in metrics["test_records"]
    ]
    return metrics


def format_log_summary(metrics: Metrics) -> list[str]:
    """Return the terminal lines for the result of `make_log_metrics`."""
    signals = f"{', '.join(metrics['inputs']) or 'no input'} -> {', '.join(metrics['outputs'])}"
    return [
        f"Log        {metrics['rows_read']:,} rows, step {metrics['dt']:.6g}: {signals}",
        *(f"Note       {note}" for note in metrics["notes"]),
        "Split      {train_samples:,} samples to train, {test_samples:,} to test".format(**metrics),
    ]


def format_model_summary(metrics: Metrics) -> list[str]:
    """Return the terminal lines for the model and its validation."""
    model = metrics["model"]
    orders = metrics.get("order") or []
    if len(orders) == 1:
        model += f" of order {orders[0]}"
    elif orders:
        model += f", {len(orders)} networks of orders {orders}"
    lines = [
        f"Model      {model}, {metrics['parameters']} parameters, in {metrics['fit_seconds']:.1f} s"
    ]
    if spike_count := metrics.get("spikes_ignored"):
        lines.append(f"Note       {spike_count} spikes are excluded from the fit, but are scored.")
    if metrics["dead_time"] is not None:
        lines.append(f"Dead time  {_format_numbers(metrics['dead_time'], '.3g')}")
    for label, split in ("Training", "train"), ("Test", "test"):
        if (rmse := metrics[f"{split}_rmse"]) is not None:
            fit = _format_numbers(metrics[f"{split}_fit_percent"], ".1f")
            lines.append(f"{label:<10} RMSE {_format_numbers(rmse, '.4g')}, fit {fit} %")
    if 1 < len(metrics["test_records"]) <= _MAX_LISTED_RECORDS:
        for record in metrics["test_records"]:
            rmse = _format_numbers(record["rmse"], ".4g")
            lines.append(f"           {record['name']}: RMSE {rmse}")
    lines.append(f"Criteria   FPE {metrics['fpe']:.4g}, AIC {metrics['aic']:.1f}")
    residual = _WHITENESS_TEXTS[metrics["residual_white"]]
    if metrics["inputs"]:
        residual += _INDEPENDENCE_TEXTS[metrics["residual_independent_of_input"]]
    lines.append(f"Residual   {residual}")
    return lines + [f"Warning    {warning}" for warning in metrics["warnings"]]


def format_search_summary(model: ModularModel) -> list[str]:
    """Return the terminal lines for a modular model's equations and structure searches."""
    lines = [
        f"{'' if index else 'Equations':<10} {equation}"
        for index, equation in enumerate(model.equations())
    ]
    for search in model.summary["searches"]:
        stop_reason = _STOP_REASONS[search["stopped_by"]]
        front = (
            f"{point['parameters']}: {point['held_out_rmse']:.3g}" for point in search["front"]
        )
        lines.append(f"Search     {search['generations']} generations, {stop_reason}")
        lines.append(f"Front      held-out RMSE by parameter count, {', '.join(front)}")
    return lines


def save_predictions(path: Path, model: Model, validation: Validation) -> None:
    """Write the free runs on the test records, or else on the training records, concatenated."""
    runs = validation.test or validation.train
    arrays: dict[str, Any] = {
        "t": np.concatenate([_make_sample_times(run, model.dt) for run in runs]),
        "record": np.concatenate([np.full(len(run.y), index) for index, run in enumerate(runs)]),
        "input": np.concatenate([run.record.u for run in runs]),
        "measured": np.concatenate([run.record.y for run in runs]),
        "model": np.concatenate([run.y for run in runs]),
        "scored": np.concatenate([~np.isnan(run.residual) for run in runs]),
    }
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def draw_model_fit(path: Path, model: Model, validation: Validation) -> None:
    """Draw the free runs on the first training and test records."""

    def make_column(title: str, run: FreeRun) -> FreeRunColumn:
        times = _make_sample_times(run, model.dt)
        return FreeRunColumn(title, times, run.record.u, run.record.y, run.y, run.warmup)

    has_several_tests = len(validation.test) > 1
    training_runs = validation.train[: 1 if has_several_tests else 2]
    columns = [make_column("training", run) for run in training_runs]
    for run in validation.test[:_MAX_DRAWN_TEST_RECORDS]:
        columns.append(make_column(run.record.name if has_several_tests else "test", run))
    draw_free_runs(path, columns, model.inputs, model.outputs)


def draw_residuals(path: Path, model: Model, validation: Validation) -> None:
    """Draw each residual's autocorrelation, and its cross-correlation with the first inputs."""
    auto = validation.whiteness
    cross = validation.independence
    output_names = model.outputs[:MAX_OUTPUT_PANELS]
    rows = []
    for i in range(len(output_names)):
        row = [CorrelationPanel("itself", auto.lags, auto.values[:, i], auto.band[i])]
        for j, name in enumerate(model.inputs[:_MAX_DRAWN_INPUTS]):
            row.append(CorrelationPanel(name, cross.lags, cross.values[:, i, j], cross.band[i, j]))
        rows.append(row)
    draw_correlations(path, rows, output_names)


def draw_search_fronts(path: Path, model: ModularModel) -> None:
    """Draw the Pareto front of the structure search of each output."""
    panels = []
    for name, search in zip(model.outputs, model.summary["searches"], strict=True):
        front = search["front"]
        panel = ParetoPanel(
            output_name=name,
            parameter_counts=np.array([point["parameters"] for point in front]),
            held_out_rmse=np.array([point["held_out_rmse"] for point in front]),
            fitted_rmse=np.array([point["fitted_rmse"] for point in front]),
            is_chosen=np.array([point["chosen"] for point in front]),
            final_parameter_count=search["parameters"],
            final_rmse=search["rmse"],
        )
        panels.append(panel)
    draw_pareto_fronts(path, panels)


def _make_sample_times(run: FreeRun, dt: float) -> np.ndarray:
    return run.record.start + dt * np.arange(len(run.y))


def _unwrap_singleton(values: list[float] | None) -> list[float] | float | None:
    if not values:
        return None
    return values[0] if len(values) == 1 else values


def _format_numbers(values: Any, format_spec: str) -> str:
    return " / ".join(format(value, format_spec) for value in np.atleast_1d(values))
