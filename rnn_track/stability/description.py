"""Delays and learned models as plain data, which a checkpoint can store without any code.

The keys and values of these descriptions are part of the checkpoint format.
"""

import math
from typing import Any

from rnn_track import networks
from rnn_track.errors import InputError
from rnn_track.systems import delays

type Description = dict[str, Any]


def describe_delay(delay: Any, delay_indices: dict[int, int]) -> Description:
    """Describe `delay`. `delay_indices` numbers the point delays, which vary independently."""
    if type(delay) is delays.Mixture:
        parts = [describe_delay(part, delay_indices) for part in delay.parts]
        return {"kind": "mixture", "shares": delay.normalize_shares().tolist(), "parts": parts}
    if type(delay) is delays.Gamma:
        return {"kind": "gamma", "mean": delay.mean.item(), "order": delay.order}
    if type(delay) is delays.Window and not delay.is_uniform:
        parts = [describe_delay(delays.Constant(lag), {}) for lag in delay.lags]
        return {"kind": "mixture", "shares": delay.shares.tolist(), "parts": parts}
    if type(delay) is delays.Window:
        return {"kind": "window", "start": delay.shortest, "longest": delay.longest}
    max_delay, rate = _compute_delay_bounds(delay)
    index = delay_indices.setdefault(id(delay), len(delay_indices))
    return {"kind": "point", "longest": max_delay.tolist(), "rate": rate, "number": index}


def _compute_delay_bounds(delay: Any) -> tuple[Any, float]:
    """Return the bounds on τ and on |τ̇| from the tensors, which training may have changed."""
    delay_type = type(delay)
    if delay_type in (delays.Constant, delays.PerConnection):
        return delay.lags if delay.connections else delay.lag, 0.0
    if delay_type is delays.Varying:
        rate = abs(delay.amplitude.item() * delay.frequency.item())
        return delay.mean + delay.amplitude.abs() * (rate > 0), rate
    if delay_type is delays.Sum:
        max_delays, rates = zip(*map(_compute_delay_bounds, delay.parts), strict=True)
        return sum(max_delays), sum(rates)
    if delay_type is delays.Proportional:
        rate = 1 - delay.ratio.item()
        return delay.ratio.new_tensor(math.inf if rate else 0.0), rate
    if delay_type is delays.StateDependent:
        return delay.base + delay.span.clamp(min=0), math.inf
    raise InputError(f"cannot certify a delay of type {delay_type.__name__}")


def check_point_delay(delay: Any, owner: str) -> Any:
    """Return `delay` if it is one point delay for all connections. `owner` is for the error."""
    if not isinstance(delay, delays.Point) or delay.connections:
        raise InputError(f"{owner} can be certified only if its neurons read one point delay")
    return delay


def describe_model(model: Any) -> Description:
    """Return what a certificate needs of a `Model`, or {"refusal": why it is unsupported}."""
    try:
        return _describe_supported_model(model)
    except InputError as error:
        return {"refusal": str(error)}


def _describe_supported_model(model: Any) -> Description:
    if type(model) is not networks.Model:
        raise InputError(f"cannot certify a {type(model).__name__}")
    delay_indices: dict[int, int] = {}
    description = {
        "maps": [_describe_features(features, delay_indices) for features in model.maps.values()],
        "weights": (model.normaliser * model.weights).detach().cpu(),
        "scale": model.scale.tolist(),
        "decay": model.decay.tolist(),
    }
    if (coupling := model.coupling) is not None:
        if coupling.delay is not None:
            raise InputError("cannot certify a model whose coupling is delayed")
        if not coupling.has_zero_row_sums:
            raise InputError("cannot certify a model with coupling.boundary=dirichlet")
        description["coupling"] = {
            "sources": coupling.sources.cpu(),
            "targets": coupling.targets.cpu(),
            "strengths": (coupling.strength * coupling.strengths).detach().cpu(),
            "inner": None if coupling.inner is None else coupling.inner.tolist(),
        }
    return description


def _describe_features(features: Any, delay_indices: dict[int, int]) -> Description:
    if type(features) is networks.Bias:
        return {"kind": "bias", "count": 1}
    if type(features) in (networks.Activations, networks.Linear):
        sorted_delays = features.sort_delays()
        return {
            "kind": "activations",
            "count": features.count,
            "activation": features.activation,
            "widths": [features.size * (delay.connections or 1) for delay in sorted_delays],
            "delays": [describe_delay(delay, delay_indices) for delay in sorted_delays],
        }
    if type(features) is networks.Hidden and len(features.delays) == 1:
        delay = check_point_delay(features.delays[0], "a hidden layer")
        return {
            "kind": "hidden",
            "count": features.count,
            "activation": features.activation,
            "weight": features.weight.detach().cpu().clone(),
            "delay": describe_delay(delay, delay_indices),
        }
    raise InputError(
        f"cannot certify a model with these {type(features).__name__} features. Supported are a "
        "bias, linear terms, activations, and hidden layers with one delay (try network=hopfield)"
    )
