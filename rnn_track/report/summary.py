"""The terminal summaries of a run, a trial and an ensemble, and the alignment of text tables."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

type SummaryRow = tuple[str, str]
"""A label and its text."""


def format_run_summary(metrics: Mapping[str, Any], run_directory: Path) -> str:
    """Return the summary of a finished `Run`."""
    return format_rows([*_make_run_rows(metrics), *make_directory_rows(run_directory)])


def format_trial_summary(metrics: Mapping[str, Any], run_directory: Path) -> str:
    """Return the summary of a finished `TrialRun`."""
    return format_rows([*_make_trial_rows(metrics), *make_directory_rows(run_directory)])


def format_ensemble_summary(metrics: Mapping[str, Any], run_directory: Path) -> str:
    """Return the summary of a finished ensemble."""
    return format_rows([*_make_ensemble_rows(metrics), *make_directory_rows(run_directory)])


def make_directory_rows(run_directory: Path) -> list[SummaryRow]:
    """Return the rows with the directory and with the command that opens it in TensorBoard."""
    command = format_command("tensorboard", "--logdir", str(run_directory))
    return [("Directory", str(run_directory)), ("View", command)]


def format_command(program: str, *arguments: str) -> str:
    """Return a shell command, with the program's full path if this environment is not activated."""
    installed_path = shutil.which(program, path=sysconfig.get_path("scripts"))
    if installed_path is not None and installed_path != shutil.which(program):
        program = installed_path
    return " ".join(map(quote_argument, [program, *arguments]))


def quote_argument(argument: str) -> str:
    """Quote `argument` if necessary, for a POSIX shell or for both cmd.exe and PowerShell."""
    if sys.platform != "win32":
        # Double quotes keep the single quotes of a Hydra string legible.
        if "'" in argument and not re.search(r'["$`\\!]', argument):
            return f'"{argument}"'
        return shlex.quote(argument)
    quoted_argument = subprocess.list2cmdline([argument])  # it quotes only for whitespace
    is_safe = quoted_argument.startswith('"') or re.fullmatch(r"[\w+=:./\\~-]+", argument)
    return quoted_argument if is_safe else f'"{quoted_argument}"'


def format_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines of left-aligned columns."""
    return "\n".join("  ".join(row).rstrip() for row in pad_columns(rows))


def pad_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Pad each cell with spaces to the width of its column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths, strict=True)) for row in rows]


def _make_run_rows(metrics: Mapping[str, Any]) -> Iterator[SummaryRow]:
    if fit := metrics.get("offline"):
        loss = f"validation loss {fit['validation_loss']:.2g} after {fit['epochs']} epochs"
        yield (
            "Offline fit",
            f"{loss} on {fit['data_seconds']:g} s of data, in {fit['seconds']:.1f} s",
        )
        if fit["lags"]:
            yield "Learned delays", ", ".join(f"{lag:.5g}" for lag in fit["lags"])
    yield "RMS error", _format_error(metrics, "over the last quarter")
    if nodes := metrics.get("nodes"):
        counts = f"{nodes['count']:,}, of which {nodes['pinned']:,} are controlled"
        median = f"median error {nodes['median_rms_error']:.3g}"
        yield "Nodes", f"{counts}: {median}, worst {nodes['worst_rms_error']:.3g}"
    yield "RMS effort", f"{metrics['control_effort']:.4g} (peak {metrics['peak_control']:.4g})"
    if "updates" in metrics:
        yield "Updates", _format_updates(metrics["updates"])
    if "delay_margin" in metrics:
        yield "Delay margin", _format_delay_margin(metrics)
    if "weight_error" in metrics:
        yield "Weight error", f"{metrics['weight_error']:.3g} at the end"
    if "lyapunov_max_increase" in metrics:
        increase = metrics["lyapunov_max_increase"]
        text = f"increased by at most {increase:.2g}" if increase else "never increased"
        yield "Lyapunov V", f"{text} between samples"
    for label, change in metrics.get("changes", {}).items():
        if "peak_error" in change:
            yield label.capitalize(), _format_recovery(change)
    steps = f"{metrics['steps']:,} steps in {metrics['solve_seconds']:.2g} s"
    yield "Engine", f"{metrics['engine']}, {steps}"


def _make_trial_rows(metrics: Mapping[str, Any]) -> Iterator[SummaryRow]:
    if "gains" in metrics:
        gains = (f"{name} = {gain:.3g}" for name, gain in metrics["gains"].items())
        yield "Tuned PID", ", ".join(gains)
    else:
        dead_times = (f"{dead_time:.4g}" for dead_time in metrics["model_dead_time"])
        yield "Model", f"dead time {', '.join(dead_times)}"
    yield "RMS error", _format_error(metrics, "after the first quarter")
    yield "Input change", f"{metrics['rms_input_change']:.3g} per sample (RMS)"


def _make_ensemble_rows(metrics: Mapping[str, Any]) -> Iterator[SummaryRow]:
    yield "Members", f"{metrics['members']:,}, of which {metrics['diverged']:,} diverged"
    if "rms_error" in metrics:
        yield "RMS error", f"median {metrics['rms_error']:.3g} over the last quarter"
        yield "RMS effort", f"median {metrics['control_effort']:.4g}"
        for label in ("best", "worst"):
            member = metrics[label]
            settings = "".join(f" {key}={value:.4g}" for key, value in member["settings"].items())
            text = f"{member['rms_error']:.3g}, member {member['member']}{settings}"
            yield label.capitalize(), text
    engine = f"{metrics['engine']} on {metrics['device']}"
    compiles = "1 compile" if metrics["compiles"] == 1 else f"{metrics['compiles']} compiles"
    yield "Engine", f"{engine}, {compiles}, solved in {metrics['solve_seconds']:.2g} s"


def _format_error(metrics: Mapping[str, Any], interval: str) -> str:
    return f"{metrics['rms_error']:.3g} {interval} (maximum {metrics['max_error']:.3g})"


def _format_updates(updates: Mapping[str, Any]) -> str:
    text = f"{updates['total']:,}, of which {updates['last_quarter']:,} in the last quarter"
    if "saved_fraction" not in updates:
        return text
    return (
        f"{text}; periodic control needs {updates['periodic_last_quarter']:,} there to be as "
        f"accurate: {updates['saved_fraction']:.0%} saved"
    )


def _format_delay_margin(metrics: Mapping[str, Any]) -> str:
    margin = metrics["delay_margin"]
    if margin is None:
        return f"not available: {metrics['delay_margin_reason']}"
    text = f"{margin:.2g} s of total latency (now {metrics['latency']:g} s)"
    return f"{text}: {metrics['delay_margin_reason']}" if "delay_margin_reason" in metrics else text


def _format_recovery(change: Mapping[str, Any]) -> str:
    recovery_time = change["recovery_time"]
    if recovery_time is None:
        outcome = "not recovered"
    elif recovery_time == 0:
        outcome = "never above the recovery threshold"
    else:
        outcome = f"recovered in {recovery_time:.3g} s"
    return (
        f"at {change['time']:g} s: error {change['rms_error_before']:.3g} before, peak "
        f"{change['peak_error']:.3g}, {change['rms_error_after']:.3g} after; {outcome}"
    )
