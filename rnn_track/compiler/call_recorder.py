"""Detect changes in the Python values that a trace freezes.

A recording lists the torch calls of one eager evaluation, with their Python arguments and the
data flow between them. While it stays the same, so does the traced graph, and the external tensors
can be substituted by index.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnn_track.compiler.captured_scalars import AUTOGRAD_FUNCTIONS, PYTHON_CONVERSIONS
from rnn_track.compiler.torch_internals import load_private_name
from rnn_track.compiler.trace import TracedProgram, is_literal

_SCALAR_TYPES = {int, float, bool, type(None), type(...)}


class CallRecorder(TorchFunctionMode):
    """Records the torch calls that are made within its context.

    Args:
        is_paused: Whether to record nothing, which needs none of torch's private names.

    Attributes:
        calls: The encoded calls, which compare equal between equivalent evaluations.
        external_tensors: The parameters, buffers and closure tensors, in order of first use.
        modifies_autograd: Whether the function uses `no_grad`, a custom `Function` or a hook,
            none of which the graph represents.
    """

    def __init__(self, is_paused: bool = False) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.external_tensors: list[Tensor] = []
        self.modifies_autograd = False
        self._python_read_ids: set[int] = set()  # converted to numbers, which the graph freezes
        self._index_by_id: dict[int, int] = {}
        self._tensors: list[Tensor] = []  # kept alive, so that no id is reused
        self._is_paused = is_paused

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        arguments = (*map(self._encode_value, args),)
        self.calls.append((func, arguments, kwargs and self._encode_value(kwargs)))
        if not torch.is_grad_enabled() or func in AUTOGRAD_FUNCTIONS:
            self.modifies_autograd = True
        result = func(*args, **kwargs)
        if func in PYTHON_CONVERSIONS:
            self._python_read_ids.update(id(value) for value in args if isinstance(value, Tensor))
        self.mark_tensors_internal(result)
        return result

    def get_python_read_ids(self) -> set[int] | None:
        """Return the ids of the tensors read into Python, or None if any is not external."""
        are_external = self._python_read_ids <= {*map(id, self.external_tensors)}
        return self._python_read_ids if are_external else None

    def record_values(self, *values: Any) -> None:
        """Append `values` to `calls`, as if they were the arguments of a call."""
        if not self._is_paused:
            self.calls.append(self._encode_value(values))

    def mark_tensors_internal(self, value: Any) -> None:
        """Treat the tensors in `value` as created by the function."""
        if isinstance(value, Tensor):
            self._index_by_id.setdefault(id(value), len(self._tensors))
            self._tensors.append(value)
        elif isinstance(value, list | tuple):
            for item in value:
                self.mark_tensors_internal(item)

    @contextmanager
    def pause_recording(self) -> Iterator[None]:
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _encode_value(self, value: Any) -> Any:
        """Encode a known tensor by its index, a new one by its metadata, and the rest by value."""
        if (index := self._index_by_id.get(id(value))) is not None:
            return index
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if type(value) is tuple:
            return (*map(self._encode_value, value),)  # x[0, 1] is not x[[0, 1]]
        if isinstance(value, Tensor):
            self.mark_tensors_internal(value)
            self.external_tensors.append(value)
            tracks_gradient = load_private_name("torch:_C._functorch.is_gradtrackingtensor")
            with load_private_name("torch:_C.DisableTorchFunction")():
                self.modifies_autograd |= tracks_gradient(value)
                strides = value.stride() if value.layout == torch.strided else None
                return value.shape, strides, value.dtype, value.device
        if isinstance(value, list | tuple):
            return [self._encode_value(item) for item in value]
        if isinstance(value, dict):
            return {key: self._encode_value(item) for key, item in value.items()}
        if isinstance(value, slice):
            return self._encode_value(("slice", value.start, value.stop, value.step))
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, value.tobytes()
        return value if callable(value) else repr(value)


class ConstantBinding:
    """Locates the constants of traced `programs` among the external tensors of later recordings.

    Attributes:
        is_reusable: Whether every constant is an external tensor, a literal or a NumPy array.
    """

    def __init__(self, recorder: CallRecorder, programs: Sequence[TracedProgram]) -> None:
        self._calls = recorder.calls
        index_by_id = {id(tensor): index for index, tensor in enumerate(recorder.external_tensors)}
        self._sources: list[list[int | Tensor]] = []  # an external tensor's index, or a value
        self.is_reusable = True
        literals = list[Tensor]()
        for program in programs:
            self._sources.append([])
            nodes = program.setup.graph.find_nodes(op="placeholder")
            for node, tensor in zip(nodes, program.constants, strict=True):
                is_external = id(tensor) in index_by_id
                self._sources[-1].append(index_by_id.get(id(tensor), tensor.detach().clone()))
                self.is_reusable &= is_external or is_literal(node) or _wraps_numpy_array(tensor)
                if is_literal(node):
                    literals.append(tensor)
                recorder.modifies_autograd |= not is_external and tensor.requires_grad

        # from_numpy and torch.Tensor([…]) create a tensor unrecorded. Only its values identify it.
        bound_indices = {
            source for sources in self._sources for source in sources if isinstance(source, int)
        }
        self._unrecorded_values = {
            index: tensor.clone()
            for index, tensor in enumerate(recorder.external_tensors)
            if index not in bound_indices
            and (_wraps_numpy_array(tensor) or _equals_any_candidate(tensor, literals))
        }

    def is_valid_for(self, recorder: CallRecorder) -> bool:
        """Return whether the programs can be reused for this evaluation."""
        return self.is_reusable and self.matches_calls(recorder)

    def matches_calls(self, recorder: CallRecorder) -> bool:
        """Return whether this evaluation made the same calls as the traced one."""
        return recorder.calls == self._calls and all(
            torch.equal(recorder.external_tensors[index], expected)
            for index, expected in self._unrecorded_values.items()
        )

    def get_constants(self, recorder: CallRecorder) -> list[list[Tensor]]:
        """Return the constants of each program for this evaluation."""
        tensors = recorder.external_tensors
        return [
            [tensors[source] if isinstance(source, int) else source for source in sources]
            for sources in self._sources
        ]


def _is_plain_tensor(tensor: Tensor) -> bool:
    is_wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return not is_wrapped and tensor.layout == torch.strided


def _wraps_numpy_array(tensor: Tensor) -> bool:
    return _is_plain_tensor(tensor) and not tensor.untyped_storage().resizable()


def _equals_any_candidate(tensor: Tensor, candidates: list[Tensor]) -> bool:
    return _is_plain_tensor(tensor) and any(map(tensor.equal, candidates))
