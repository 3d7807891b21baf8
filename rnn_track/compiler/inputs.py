"""The memory layout of the tensors that `TracedProgram.compute_inputs` passes to a kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from rnn_track.compiler.ir import Buffer, CodeBuilder, Pointer
from rnn_track.compiler.ops.registry import get_scalar_kind
from rnn_track.compiler.tensors import StridedTensor
from rnn_track.errors import UnsupportedError

MAX_EMBEDDED_INTEGERS = 256


class InputPacker:
    """Packs input tensors into one float buffer and one integer buffer.

    Short integer tensors, such as the edge list of a small graph, are embedded in the code
    instead: a compile-time index is a shuffle, whereas a run-time index goes through memory.
    """

    def __init__(self, code: CodeBuilder) -> None:
        self._code = code
        self._float_buffer = code.add_shared_buffer("float_inputs", "float")
        self._int_buffer = code.add_shared_buffer("int_inputs", "int")
        self._slots: list[Pointer | Tensor] = []  # each input's address, or its embedded value

    def add_inputs(
        self, nodes: Sequence[fx.Node], values: Sequence[Tensor]
    ) -> dict[fx.Node, StridedTensor]:
        """Assign a slot to each of `values`, and return the IR tensor of each of `nodes`."""
        tensors = {}
        for node, value in zip(nodes, values, strict=True):
            if value.layout != torch.strided:
                raise UnsupportedError("it uses a sparse tensor; index_add would compile")
            kind = get_scalar_kind(value.dtype)
            shape = tuple(value.shape)
            if kind == "int" and shape and 0 < value.numel() <= MAX_EMBEDDED_INTEGERS:
                self._slots.append(value.clone())
                tensors[node] = StridedTensor.from_numpy(self._code, value.long().numpy().copy())
            else:
                buffer = self._float_buffer if kind == "float" else self._int_buffer
                pointer = buffer.allocate_elements(math.prod(shape))
                self._slots.append(pointer)
                tensors[node] = StridedTensor.from_pointer(pointer, shape, kind)
        return tensors

    def get_embedded_integers(self, values: Sequence[Tensor] | None = None) -> Tensor:
        """Return the integers embedded in the code, or those that `values` would embed."""
        parts = [torch.empty(0, dtype=torch.int64)]
        for index, slot in enumerate(self._slots):
            if not isinstance(slot, Pointer):
                parts.append((slot if values is None else values[index]).reshape(-1))
        return torch.cat(parts)

    def pack_inputs(self, values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the contents of the float buffer, which is differentiable, and the int buffer."""
        return (
            self._pack_buffer(self._float_buffer, torch.float64, values),
            self._pack_buffer(self._int_buffer, torch.int64, values),
        )

    def _pack_buffer(self, buffer: Buffer, dtype: torch.dtype, values: Sequence[Tensor]) -> Tensor:
        parts = [torch.empty(0, dtype=dtype)]
        end = 0
        for slot, value in zip(self._slots, values, strict=True):
            if isinstance(slot, Pointer) and slot.buffer is buffer:
                assert isinstance(slot.offset, int)
                if slot.offset > end:  # alignment padding
                    parts.append(torch.zeros(slot.offset - end, dtype=dtype))
                parts.append(value.reshape(-1))
                end = slot.offset + value.numel()
        return torch.cat(parts)
