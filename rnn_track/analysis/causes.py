"""Name the settings that are the likely cause of a divergence."""

from collections.abc import Mapping

from torch import Tensor

from rnn_track.analysis.margins import EXCESSIVE_GAIN, INSUFFICIENT_GAIN, DelayMargin
from rnn_track.control import ClosedLoop, Impulsive

MARGIN_TOLERANCE = 0.25  # relative error of the estimate
CONTROLLER_GAINS = ("kp", "ki", "kd", "bandwidth")


def describe_likely_cause(
    loop: ClosedLoop,
    margin: DelayMargin,
    latencies: Mapping[str, float],
    dt: float | None,
    end_time: float,
) -> str:
    """Return sentences with config keys and values, or "" if no setting is implicated.

    Args:
        loop: The loop that diverged.
        margin: Its delay margin.
        latencies: The parts of the loop latency, by config key.
        dt: The controller's sample time, or None in continuous time.
        end_time: The time of the last sample.
    """
    if loop.source is None:
        return ""
    if end_time < loop.start:
        return f"Control is off until start={loop.start:g}."
    if isinstance(loop.controller, Impulsive):
        return f"Shorten controller.interval={loop.controller.interval:g}."
    latency = sum(latencies.values())
    gains = _format_settings(_collect_gains(loop))
    if (trigger := loop.tracker.trigger) is not None:
        settings = {f"trigger.{name}": value for name, value in trigger.named_buffers()}
        return f"Check the gains ({gains}) against {_format_settings({**settings, **latencies})}."
    times = loop.process.get_delays_and_time_constants()
    time_constants = {"input.lag": times["input_lag"], "sensor.filter": times["sensor_filter"]}
    if margin.reason == INSUFFICIENT_GAIN:
        return (
            "The loop is unstable even without latency, so the gains are probably too low for "
            f"this unstable plant ({gains}). Raise controller.kp."
        )
    if margin.reason == EXCESSIVE_GAIN:
        hardware = _format_settings(time_constants | {"sampling.dt": dt or 0.0})
        advice = f"The loop gain is too high for {hardware}. Lower one of {gains}."
        if any(time_constants.values()) and loop.controller.ki is not None:
            return f"{advice} Keep controller.ki well below controller.kp over the total lag."
        return advice
    if margin.value and latency > (1 - MARGIN_TOLERANCE) * margin.value:
        relation = "exceeds" if latency > margin.value else "is close to"
        return (
            f"{_format_settings(latencies, ' + ')} {relation} the loop's delay margin of "
            f"{margin.value:.2g}. Reduce the latency, or lower one of {gains}."
        )
    if (limit := loop.actuator.limit) is not None:
        return f"input.limit={_format_value(limit)} may be too low to stabilize the plant."
    if margin.value and dt and margin.value < dt:
        hardware = _format_settings(time_constants | {"sampling.dt": dt})
        return f"The loop gain may be too high for {hardware}. Lower one of {gains}."
    if hardware := _format_settings({**latencies, **time_constants}):
        return f"Check the gains ({gains}) against {hardware}."
    if margin.value and loop.process.disturbance is not None:
        return f"The loop is stable, so disturbance is probably too large for the gains ({gains})."
    return f"If the plant is unstable, the gains may be too low ({gains})."


def _collect_gains(loop: ClosedLoop) -> dict[str, Tensor | float | None]:
    """Return the settings that act as loop gains, by config key."""
    gains: dict[str, object] = {"input.gain": loop.process.input_gain}
    for name in CONTROLLER_GAINS:
        gains[f"controller.{name}"] = getattr(loop.controller, name, None)
    gains |= {f"law.{name}": gain for name, gain in loop.law.get_feedback_gains().items()}
    if loop.controller.needs_krasovskii_terms:
        gains["controller.beta"] = loop.controller.beta
    return {key: value for key, value in gains.items() if isinstance(value, Tensor | float)}


def _format_settings(settings: Mapping[str, Tensor | float | None], separator: str = ", ") -> str:
    """Format `key=value` for each setting that is not None or 0."""
    values = {key: _format_value(value) for key, value in settings.items() if value is not None}
    return separator.join(f"{key}={value}" for key, value in values.items() if value != "0")


def _format_value(value: Tensor | float) -> str:
    """Format a number, or the maximum of a tensor."""
    return f"{float(value.max()) if isinstance(value, Tensor) else value:g}"
