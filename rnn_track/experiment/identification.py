"""The identification that a config of `identify` describes."""

import sys
import time
from pathlib import Path
from typing import Any

from rnn_track.config import IdentifyConfig
from rnn_track.config.factory import instantiate_targets
from rnn_track.config.section import make_unknown_key_error
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.report import diagram
from rnn_track.report import identification as report
from rnn_track.report.directory import MODEL_NAME
from rnn_track.report.files import write_metrics
from rnn_track.sysid import Log, Model, ModularModel, validate
from rnn_track.sysid.checks import check_scoring_arguments
from rnn_track.sysid.excitation import check_excitation
from rnn_track.sysid.io.datasets import DATA_KEYS, read_split
from rnn_track.typing import Config


def run_identification(config: IdentifyConfig, directory: Path) -> list[str]:
    """Read the log, fit and validate a model, and write the results.

    The summary of the log and the stages of the fit are printed as they occur.

    Args:
        config: The config of `identify`.
        directory: Receives the model, metrics, free runs and figures.

    Returns:
        The lines of the summary of the results.
    """
    warmup: Any = config.data.get("warmup")
    train, test, metrics = _load_data(config.data, directory)

    start_time = time.perf_counter()
    arguments = {"log": train, "warmup": warmup, "seed": config.seed, "progress": _print_stage}
    model = instantiate_targets(config.model | arguments, "model", {})
    fit_seconds = time.perf_counter() - start_time
    if not isinstance(model, Model):
        raise ArgumentError("model._target_", "must be a function that fits and returns a Model")
    model.save(directory / MODEL_NAME)

    validation = validate(model, train, test, warmup, config.data.get("horizon"))
    metrics |= report.make_model_metrics(model, validation) | {"fit_seconds": fit_seconds}
    write_metrics(directory, metrics)
    report.save_predictions(directory / "prediction.npz", model, validation)
    if config.figures:
        figure_directory = directory / "figures"
        report.draw_model_fit(figure_directory / "fit.png", model, validation)
        report.draw_residuals(figure_directory / "residuals.png", model, validation)
        if isinstance(model, ModularModel):
            diagram.draw_diagram(figure_directory / "diagram.png", model)
            report.draw_search_fronts(figure_directory / "front.png", model)
    equations = report.format_search_summary(model) if isinstance(model, ModularModel) else []
    return [*report.format_model_summary(metrics), *equations]


def _load_data(data: Config, directory: Path) -> tuple[Log, Log | None, dict[str, Any]]:
    """Return the checked training and test logs, and the metrics of how they were read."""
    for key in data.keys() - DATA_KEYS:
        raise make_unknown_key_error("data", key, DATA_KEYS)
    with prefix_errors("data", *DATA_KEYS):
        train, test = read_split(data)
    metrics = report.make_log_metrics(train, test)
    print(*report.format_log_summary(metrics), sep="\n", flush=True)
    try:
        check_excitation(train)
    except InputError as error:
        write_metrics(directory, metrics | {"test_rmse": None, "warnings": [str(error)]})
        raise
    warmup: Any = data.get("warmup")
    with prefix_errors("data", *DATA_KEYS):
        for log in train, test or train:
            check_scoring_arguments(log, warmup, data.get("horizon"))
    return train, test, metrics


def _print_stage(stage: str) -> None:
    print(f"           {stage}", file=sys.stderr, flush=True)
