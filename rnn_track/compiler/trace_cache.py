"""A disk cache of traces, because merely importing torch's tracer takes most of a second.

The key is the sequence of torch calls in one eager evaluation (see `call_recorder`). The user's
source may have changed since an entry was written. The key is therefore trusted only if every call
is to torch itself, and every external tensor is captured, not created by unrecorded code.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import resolve_name

from rnn_track.compiler.cache import CacheEntry, compute_source_digest
from rnn_track.compiler.call_recorder import CallRecorder
from rnn_track.compiler.captured_scalars import AUTOGRAD_FUNCTIONS
from rnn_track.compiler.graph_json import deserialize_graph, serialize_graph
from rnn_track.compiler.precision import DefaultFloat64
from rnn_track.compiler.trace import TracedProgram, trace_function, trace_with_fake_tensors

_STABLE_REPR_TYPES = torch.dtype | torch.device | np.dtype | bytes
_PROBE_VALUE = 0.5  # valid under a root, as a divisor and as an index; the examples may not be

type OpStubs = Mapping[Any, Callable[..., Tensor]]
"""For each operation that exists only in graphs, a function that returns a tensor of its shape."""


def trace_with_cache(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    op_stubs: OpStubs | None = None,
) -> TracedProgram:
    """`trace_function` through the cache. `function` is run eagerly, so it must be pure."""
    try:
        first, second = (_CacheKeyRecorder(function, arguments, op_stubs or {}) for _ in range(2))
        key = first.compute_key()
    except Exception:  # tracing reproduces any real error, and reports it
        return trace_function(function, arguments)
    if [*map(id, first.external_tensors)] != [*map(id, second.external_tensors)]:
        return trace_function(function, arguments)
    tracer = partial(load_or_trace_graph, key=key, external_tensors=first.external_tensors)
    return trace_function(function, arguments, tracer=tracer)


def load_or_trace_graph(
    function: Any,
    arguments: Sequence[Any],
    key: str,
    external_tensors: Sequence[Tensor] | None = None,
) -> fx.GraphModule:
    """Return the graph for `key`, which must fix all but the values of `external_tensors`."""
    entry = CacheEntry(".graph", torch.__version__, compute_source_digest(), key)
    if (content := entry.read_content()) is None:
        module = trace_with_fake_tensors(function, arguments)
        try:
            content = serialize_graph(module, external_tensors).encode()
        except TypeError:
            return module
        entry.write_content(content)
    # A miss also deserializes, so that it returns the same graph as a later hit.
    return deserialize_graph(content.decode(), external_tensors or ())


class _CacheKeyRecorder(CallRecorder):
    """Records one eager evaluation of `function`."""

    def __init__(self, function: Any, arguments: Sequence[Tensor], op_stubs: OpStubs) -> None:
        super().__init__()
        self._op_stubs = op_stubs
        values = [torch.full_like(example, _PROBE_VALUE) for example in arguments]
        self.record_values(values)
        self.external_tensors.clear()
        # No seeding here: a number drawn in Python is frozen into the trace, so the key needs it.
        with torch.no_grad(), self:
            with DefaultFloat64():
                results = function(*values)
            self.record_values(results)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in self._op_stubs:
            return super().__torch_function__(func, types, args, kwargs)
        self.record_values(str(func), args, kwargs)
        result = self._op_stubs[func](*args).fill_(_PROBE_VALUE)
        self.mark_tensors_internal(result)
        return result

    def compute_key(self) -> str:
        return json.dumps(_tag_sequence_types(self.calls), default=_get_stable_name)


def _tag_sequence_types(value: Any) -> Any:
    """Prefix each sequence with its type, because JSON does not distinguish tuples from lists."""
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_tag_sequence_types, value)]
    return value


def _get_stable_name(value: Any) -> str:
    """Return a name that identifies `value` in every process, or raise TypeError."""
    is_grad_switch = getattr(value, "__name__", "") == "_set_grad_enabled"
    if isinstance(value, _STABLE_REPR_TYPES) or is_grad_switch:
        return repr(value)
    name = resolve_name(value) if callable(value) and value not in AUTOGRAD_FUNCTIONS else None
    if name is None or not name.startswith(("torch.", "aten.")):
        raise TypeError(f"{value!r} has no name that is stable across processes")
    return name
