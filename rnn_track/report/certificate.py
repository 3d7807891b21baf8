"""The metrics and summary of the certify command. `Not certified` never implies unstable."""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from rnn_track.report.metrics import Metrics
from rnn_track.stability import Bracket, Certificate, System

_SIGNIFICANT_DIGITS = 5


def make_claim_metrics(certificate: Certificate) -> Metrics:
    """Return the metrics of a loaded certificate."""
    claim = certificate.claim
    return {
        "certified": True,
        "certified_delay": certificate.max_delay,
        "shortest_delay": claim.shortest,
        "delay_rate": _encode_rate(claim.rate),
        "delay_independent": math.isinf(claim.longest),
        "delayed": bool(certificate.system.delayed),
        "method": certificate.method,
        "margin": certificate.check(),
        **({"decay_rate": claim.decay} if claim.decay else {}),
        **({"disturbance_gain": claim.gain} if claim.gain else {}),
    }


def make_bracket_metrics(
    system: System, bracket: Bracket, min_delay: float, max_rate: float
) -> Metrics:
    """Return the metrics of a search over delays from `min_delay` with |τ̇| ≤ `max_rate`."""
    certificate = bracket.certificate
    metrics: Metrics = {
        "certified": bracket.certified_delay is not None,
        "certified_delay": bracket.certified_delay,
        "unstable_delay": bracket.unstable_delay,
        "shortest_delay": min_delay,
        "delay_rate": _encode_rate(max_rate),
        "delay_independent": bracket.delay_independent,
        "delayed": bool(system.delayed),
        "certified_window": bracket.window,
        "method": None if certificate is None else certificate.method,
        "margin": None if certificate is None else certificate.check(),
        "witness": None,
    }
    if (witness := bracket.witness) is not None:
        metrics["witness"] = {
            "slopes": witness.slopes,
            "gates": witness.gates,
            "growth_rate": witness.root.real,
            "frequency": None if witness.sawtooth else abs(witness.root.imag),
            "sawtooth": witness.sawtooth,
        }
    if system.delayed and system.delay is not None:
        is_covered = certificate is not None and certificate.covers_delay(system.delay, system.rate)
        metrics |= {"own_delay": system.delay, "own_delay_certified": is_covered}
    return metrics


def format_certificate_summary(metrics: Metrics) -> list[str]:
    """Return the lines for the terminal, with each bound rounded conservatively."""
    if "gains" in metrics:
        return _format_pinning_summary(metrics)
    lines = [f"Stable     {_format_stable_range(metrics)}"]
    if metrics.get("method"):
        lines.append(f"Proof      {metrics['method']}; margin {metrics['margin']:.1e}")
    if metrics.get("witness"):
        lines.append(f"Unstable   {_format_witness(metrics)}")
    if "own_delay" in metrics:
        verdict = "certified" if metrics["own_delay_certified"] else "not certified"
        lines.append(f"Delay      the system's delay of {metrics['own_delay']:g} is {verdict}")
    if "decay_rate" in metrics:
        lines.append(f"Decay      {_format_bound(metrics, 'decay_rate', 'at least', _round_down)}")
    if "disturbance_gain" in metrics:
        bound = _format_bound(metrics, "disturbance_gain", "at most", _round_up)
        lines.append(f"Gain       {bound}")
    return lines


def _format_stable_range(metrics: Metrics) -> str:
    rate = metrics["delay_rate"]
    special_cases = {0: "constant delays", "any": "delays of any rate"}
    delays = special_cases.get(rate, f"delays with |τ̇| ≤ {rate}")
    if window := metrics.get("certified_window"):
        interval = f"from {_round_up(window[0])} to {_round_down(window[1])}"
        return f"for {delays} {interval}, and not for the shortest"
    if not metrics["certified"]:
        if metrics.get("witness"):
            return "not certified"
        return "not certified, and not shown unstable either"
    if not metrics["delayed"]:
        return "globally; the system has no delay"
    if metrics["delay_independent"]:
        return f"for {delays}, however long"
    min_delay = metrics["shortest_delay"]
    max_delay = metrics["certified_delay"]
    if min_delay == max_delay:
        return f"at a delay of {max_delay:g}"
    return f"for {delays} from {_round_up(min_delay)} to {_round_down(max_delay)}"


def _format_witness(metrics: Metrics) -> str:
    witness = metrics["witness"]
    text = "the system"
    if len(witness["slopes"]):
        text = f"the member with slopes {_format_array(witness['slopes'])}"
    if (witness["gates"] != 1).any():
        text += f" and amplifications {_format_array(witness['gates'])}"
    if metrics["delayed"]:
        text += f" at a delay of {_round_up(metrics['unstable_delay'])}"
    evidence = "simulated under a sawtooth delay" if witness["sawtooth"] else "by its roots"
    return f"{text}, {evidence}"


def _format_bound(
    metrics: Metrics, key: str, relation: str, round_bound: Callable[[float], str]
) -> str:
    text = "not certified" if metrics[key] is None else f"{relation} {round_bound(metrics[key])}"
    # A decay rate or a gain need not hold over the whole range of stable delays.
    if math.isfinite(delay := metrics.get("bounds_delay", math.inf)):
        scope = "for delays up to" if metrics["delay_rate"] else "at a delay of"
        text += f" {scope} {delay:g}"
    if attained := metrics.get(f"{key}_attained"):
        text += f"; a member has {attained:.5g}"
    return text


def _format_pinning_summary(metrics: Metrics) -> list[str]:
    basis = "estimated from samples, so not proved" if metrics["degrees_estimated"] else "proved"
    verdict = "passed" if metrics["margin"] > 0 else "not passed"
    lines = [
        f"Degrees    {_format_array(metrics['passivity_degrees'])} ({basis})",
        f"Pinned     nodes {metrics['pinned_nodes']}, gains {_format_array(metrics['gains'])}",
        f"Test       {verdict}, with margin {metrics['margin']:.4g}",
    ]
    if "final_distance" in metrics:
        lines.append(
            "Simulated  the distance to the equilibrium went from "
            f"{metrics['initial_distance']:.3g} to {metrics['final_distance']:.3g}"
        )
    return lines


def _encode_rate(rate: float) -> float | str:
    return "any" if math.isinf(rate) else rate


def _format_array(values: np.ndarray) -> str:
    return np.array2string(values, precision=4, separator=", ", threshold=12, max_line_width=999)


def _round_down(value: float) -> str:
    return _format_rounded(value, ROUND_FLOOR)


def _round_up(value: float) -> str:
    return _format_rounded(value, ROUND_CEILING)


def _format_rounded(value: float, rounding: str) -> str:
    rounded = Context(_SIGNIFICANT_DIGITS, rounding).create_decimal(repr(float(value)))
    return f"{float(rounded):g}"
