"""Find the switches that the gradient of a function passes through."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from rnn_track.compiler.captured_scalars import PYTHON_CONVERSIONS
from rnn_track.mappings import iterate_leaves
from rnn_track.solve.gradients.switches import SwitchRecorder, is_in_place_name

_DIVISIONS = {"div", "divide", "true_divide", "truediv", "rtruediv", "rdiv", "reciprocal"}
_PERMUTATIONS = {"sort", "argsort", "topk", "kthvalue", "median", "cummax", "cummin"}

type _Source = int | str
"""A site, or the name of an operation whose indices jump and that is not a switch."""


class SwitchSurvey(NamedTuple):
    """The switches whose levels require a gradient, and whose results reach the output."""

    sizes: dict[int, int]  # the number of entries, by site
    site_count: int  # including the other switches
    unsupported_name: str | None  # of a sorting operation whose indices reach the output


class SwitchTracer(SwitchRecorder):
    """Follows each switch's result through the later torch calls, up to any `detach`."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, tuple[Tensor, set[_Source]]] = {}  # by id, which the tensor keeps
        self._used: set[_Source] = set()
        self._kinks: set[_Source] = set()  # abs is continuous, unless it enters a quotient

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        site = self.site_count
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        operands = [value for value in iterate_leaves((args, kwargs)) if isinstance(value, Tensor)]
        sources = self._find_sources(operands)
        if name in ("detach", "detach_") or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return result
        if name.strip("_") in _DIVISIONS:
            self._kinks -= sources
        outputs = [value for value in iterate_leaves(result) if isinstance(value, Tensor)]
        new_sources: set[_Source] = {site} if site in self.switches else set()
        if name.strip("_") == "abs":
            self._kinks |= new_sources
        if name in _PERMUTATIONS and any(operand.requires_grad for operand in operands):
            new_sources = {name} if not outputs[-1].is_floating_point() else set()
        for output in outputs:  # of values and indices, only the last jump
            self._sources[id(output)] = (
                output,
                sources | (new_sources if output is outputs[-1] else set()),
            )
        # Python numbers and other views of a modified tensor cannot be followed.
        if func in PYTHON_CONVERSIONS or is_in_place_name(name):
            self._used |= sources | new_sources
        return result

    def mark_used(self, values: Iterable[Any]) -> None:
        """Treat `values` as outputs of the function."""
        self._used |= self._find_sources(values)

    def make_survey(self) -> SwitchSurvey:
        """Return the switches on which the outputs depend."""
        used = self._used - self._kinks
        sizes = {
            site: switch.level.numel() for site, switch in self.switches.items() if site in used
        }
        names = [source for source in used if isinstance(source, str)]
        return SwitchSurvey(sizes, self.site_count, min(names, default=None))

    def _find_sources(self, values: Iterable[Any]) -> set[_Source]:
        entries = [self._sources[id(value)] for value in values if id(value) in self._sources]
        return {source for _, sources in entries for source in sources}
