"""Find the switches of a function: the torch operations whose result jumps at a threshold."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnn_track.solve.past import Past, PastReader, make_past
from rnn_track.solve.state import StateLayout, flatten_parts


class Switch(NamedTuple):
    """One call of a discontinuous operation.

    Attributes:
        level: g, which is smooth and 0 at the nearest threshold.
        side: An integer value for each entry of `level`, which changes at a threshold.
        evaluate: Maps any `side` to the operation's result on that side.
    """

    level: Tensor
    side: Tensor
    evaluate: Callable[[Tensor], Tensor]


class SwitchRecorder(TorchFunctionMode):
    """Records the switches within its context. A site is the index of a switch in call order.

    Args:
        sites: The sites to record, or None for those whose level requires a gradient.
        forced_sides: For some sites, the flattened sides that replace the true ones, or NaN.
    """

    def __init__(
        self, sites: Collection[int] | None = None, forced_sides: Mapping[int, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.switches: dict[int, Switch] = {}
        self.site_count = 0
        self._sites = sites
        self._forced_sides = forced_sides or {}
        self._is_paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_in_place = is_in_place_name(name)
        rule = _RULES.get(name.strip("_"))
        if rule is None or self._is_paused:
            return func(*args, **kwargs)
        site = self.site_count
        self.site_count += 1
        operands = (*args, *kwargs.values())
        if self._sites is None:
            is_selected = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
        else:
            is_selected = site in self._sites
        if not is_selected:
            return func(*args, **kwargs)
        original_args = (args[0].clone(), *args[1:]) if is_in_place else args
        result = func(*args, **kwargs)
        has_indices = isinstance(result, tuple)  # the values of max and min are continuous
        switch = rule(result[1] if has_indices else result, *original_args, **kwargs)
        if switch is None or (self._sites is None and not switch.level.requires_grad):
            return result
        self.switches[site] = switch._replace(side=switch.side.to(switch.level, copy=True))
        if site not in self._forced_sides:
            return result
        forced = self._forced_sides[site].reshape(switch.level.shape)
        value = switch.evaluate(torch.where(forced.isnan(), switch.side, forced))
        if has_indices:
            return type(result)((result[0], value.long().reshape(result[1].shape)))
        value = value.to(result.dtype).reshape(result.shape)
        return result.copy_(value) if is_in_place else value

    def make_past(self, layout: StateLayout, reader: PastReader) -> Past:
        """Return `past` for the recorded function. The solver's own comparisons are not sites."""

        def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            self._is_paused = True
            try:
                return reader(part, lag, index)
            finally:
                self._is_paused = False

        return make_past(layout, read_past)

    def flatten_levels(self) -> Tensor:
        return flatten_parts([switch.level for switch in self.switches.values()])

    def flatten_sides(self) -> Tensor:
        return flatten_parts([switch.side for switch in self.switches.values()])


def is_in_place_name(name: str) -> bool:
    """Return whether the torch function `name` modifies its first argument."""
    is_operator = name in ("__setitem__", "__imod__", "__iand__", "__ior__", "__ixor__")
    return is_operator or (name.endswith("_") and not name.endswith("__"))


def _make_comparison(result: Tensor, input: Any, other: Any) -> Switch:
    return Switch(input - other, result, lambda side: side)


def _make_sign(result: Tensor, input: Tensor) -> Switch:
    return Switch(input.clone(), input > 0, lambda side: 2 * side - 1)


def _make_sign_transfer(result: Tensor, signed: Tensor) -> Switch:
    level = signed.expand(result.shape).clone()
    return Switch(level, level > 0, lambda side: (2 * side - 1) * result.abs())


def _make_rounding(result: Tensor, input: Tensor, *, offset: float = 0.0) -> Switch:
    shifted = input + offset
    return Switch(shifted - shifted.detach().round(), result, lambda side: side)


def _make_round(result: Tensor, input: Tensor, decimals: int = 0) -> Switch:
    scale = 10.0**decimals
    switch = _make_rounding((result * scale).round(), input * scale, offset=0.5)
    return switch._replace(evaluate=lambda side: side / scale)


def _make_conversion(result: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Switch | None:
    is_truncation = not result.is_floating_point() and result.dtype != torch.bool
    return _make_rounding(result, input) if is_truncation else None


def _make_division(
    result: Tensor, input: Any, other: Any, rounding_mode: str | None = None
) -> Switch | None:
    return None if rounding_mode is None else _make_rounding(result, input / other)


def _make_remainder(result: Tensor, input: Any, other: Any = 1.0) -> Switch:
    quotient = ((input - result) / other).round()
    switch = _make_rounding(quotient, input / other)
    return switch._replace(evaluate=lambda side: input - side * other)


def _make_threshold(result: Tensor, input: Tensor, threshold: float, value: float, **_: Any) -> Any:
    return Switch(input - threshold, input > threshold, lambda side: input.where(side > 0, value))


def _make_hard_shrink(result: Tensor, input: Tensor, lambd: float = 0.5) -> Switch:
    return Switch(input.abs() - lambd, input.abs() > lambd, lambda side: side * input)


def _make_search(result: Tensor, sorted_sequence: Tensor, input: Any, **_: Any) -> Switch:
    def gather_boundary(index: Tensor) -> Tensor:
        index = index.clamp(0, sorted_sequence.shape[-1] - 1).long()
        if sorted_sequence.ndim == 1:
            return sorted_sequence[index.reshape(-1)].reshape(index.shape)
        return sorted_sequence.gather(-1, index)

    below = input - gather_boundary(result - 1)
    above = input - gather_boundary(result)
    return Switch(torch.where(below.abs() < above.abs(), below, above), result, lambda side: side)


def _make_extremum(
    sign: float, result: Tensor, input: Tensor, dim: Any = None, keepdim: bool = False, **_: Any
) -> Switch | None:
    """The side is the index itself, and the level is the gap between the two best entries."""
    if result.is_floating_point():  # max or min without indices
        return None
    values = sign * (input.flatten() if dim is None else input.movedim(dim, -1))
    index = torch.arange(values.shape[-1], device=values.device)
    best = result.reshape(values.shape[:-1])
    others = torch.where(index == best[..., None], -torch.inf, values)
    gap = values.amax(-1) - others.amax(-1)
    return Switch(torch.where(best < others.argmax(-1), gap, -gap), best, lambda side: side)


_RULES: dict[str, Callable[..., Switch | None]] = {
    **dict.fromkeys(
        ("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"), _make_comparison
    ),
    **dict.fromkeys(("sign", "sgn"), _make_sign),
    **dict.fromkeys(("floor", "ceil", "trunc", "fix"), _make_rounding),
    **dict.fromkeys(("long", "int", "to", "type"), _make_conversion),
    **dict.fromkeys(("div", "divide"), _make_division),
    **dict.fromkeys(("remainder", "fmod", "frac", "mod", "imod"), _make_remainder),
    **dict.fromkeys(
        ("atan2", "arctan2"), lambda result, input, other: _make_sign_transfer(result, input)
    ),
    "rmod": lambda result, divisor, dividend: _make_remainder(result, dividend, divisor),
    "copysign": lambda result, input, other: _make_sign_transfer(result, torch.as_tensor(other)),
    "round": _make_round,
    "threshold": _make_threshold,
    "hardshrink": _make_hard_shrink,
    "searchsorted": _make_search,
    "bucketize": lambda result, input, boundaries, **_: _make_search(result, boundaries, input),
    "signbit": lambda result, input: _make_comparison(result, input, 0.0),
    "abs": lambda result, input: _make_sign(result, input)._replace(
        evaluate=lambda side: (2 * side - 1) * input
    ),
    **dict.fromkeys(("argmax", "max"), partial(_make_extremum, 1.0)),
    **dict.fromkeys(("argmin", "min"), partial(_make_extremum, -1.0)),
}
