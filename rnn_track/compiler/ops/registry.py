"""The registry of lowering rules, and the context that a rule receives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rnn_track.compiler.ir import CodeBuilder, ScalarKind
from rnn_track.compiler.loops import CoordinateMap, LoopEmitter
from rnn_track.compiler.tensors import IRTensor, LazyTensor, Shape, StridedTensor
from rnn_track.errors import UnsupportedError

type LoweringRule = Callable[..., Any]
"""Takes a `LoweringContext` and then the operation's arguments, under their ATen names where they
can be keywords. Returns IR tensors, or NotImplemented to request a decomposition."""

RULES: dict[str, LoweringRule] = {}

_KIND_BY_DTYPE: dict[torch.dtype, ScalarKind] = {
    torch.float64: "float",
    torch.float32: "float",
    torch.int64: "int",
    torch.int32: "int",
    torch.bool: "bool",
}


def register_rule[Rule: LoweringRule](op_names: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule for the space-separated ATen `op_names`."""

    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names.split(), rule))
        return rule

    return add_rule


def get_scalar_kind(dtype: torch.dtype) -> ScalarKind:
    """Return the IR kind that represents `dtype`, or raise `UnsupportedError`."""
    if dtype not in _KIND_BY_DTYPE:
        raise UnsupportedError(f"it uses a tensor of the unsupported dtype {dtype}")
    return _KIND_BY_DTYPE[dtype]


@dataclass(frozen=True)
class LoweringContext:
    """The operation that is being lowered. `shape` and `kind` are those of its result.

    Attributes:
        loops: The emitter to write to.
        op: The ATen overload.
        example_result: A fake tensor, or a sequence of them.
    """

    loops: LoopEmitter
    op: Any
    example_result: Any

    @property
    def code(self) -> CodeBuilder:
        return self.loops.code

    @property
    def op_name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def shape(self) -> Shape:
        return tuple(self.example_result.shape)

    @property
    def kind(self) -> ScalarKind:
        return get_scalar_kind(self.example_result.dtype)

    def broadcast_operand(self, operand: IRTensor | float, shape: Shape) -> IRTensor:
        """Broadcast a tensor or a number to `shape`."""
        if not isinstance(operand, IRTensor):
            return StridedTensor.from_scalar(self.code.as_value(operand), shape)
        if operand.shape == shape:
            return operand
        # A lazy tensor would be recomputed for every repetition.
        return self.loops.materialize_tensor(operand).expand(shape)

    def fill_result(self, value: float) -> StridedTensor:
        """Return a tensor of the result's shape and kind in which every element is `value`."""
        return StridedTensor.from_scalar(self.code.as_value(value).to(self.kind), self.shape)

    def gather_result(self, source: IRTensor, map_coordinates: CoordinateMap) -> LazyTensor:
        """Return the lazy result whose element at c is that of `source` at map_coordinates(c)."""
        tensor = self.loops.materialize_tensor(source)
        return LazyTensor(self.shape, self.kind, lambda c: tensor.read_elements(map_coordinates(c)))
