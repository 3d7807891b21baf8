"""Give int32 tensors torch's overflow behaviour. The IR stores every integer in 64 bits."""

from typing import Any

import torch
from torch import fx

from rnn_track.compiler.ir import Value
from rnn_track.compiler.loops import map_elementwise
from rnn_track.compiler.ops.pointwise import FILL_OPS
from rnn_track.compiler.tensors import IRTensor, StridedTensor
from rnn_track.compiler.trace import get_op_name

_INT32 = torch.iinfo(torch.int32)
_COMPARISON_OPS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNTAGGED_POINTWISE_OPS = ("floor_divide", "__lshift__", "__rshift__")


def wrap_int32_operands(node: fx.Node, arguments: Any) -> Any:
    """Return `arguments`, with integers wrapped to int32 if `node` computes in int32.

    Torch converts a Python int or a 0-dim int64 tensor to the dtype of an int32 operand.
    """
    examples: Any = fx.node.map_arg(node.args, lambda operand: operand.meta["val"])
    name = get_op_name(node)
    if name in _COMPARISON_OPS:
        dtype = torch.result_type(*examples)
    elif name in _UNTAGGED_POINTWISE_OPS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        dtype = _get_dtype(node)
    else:
        return arguments
    if dtype != torch.int32:
        return arguments
    return [
        argument if getattr(example, "dtype", None) == torch.int32 else _wrap_operand(argument)
        for argument, example in zip(arguments, examples, strict=True)
    ]


def wrap_int32_result(node: fx.Node, result: Any) -> Any:
    """Return `result`, the lowered value of `node`, within the range of int32 if it is int32."""
    if _get_dtype(node) != torch.int32:
        return result
    is_unchanged = getattr(node.target, "is_view", False) or get_op_name(node) in FILL_OPS
    if is_unchanged and isinstance(result, StridedTensor):  # compile-time indices stay constant
        return result
    if get_op_name(node) == "_to_copy" and _get_dtype(node.all_input_nodes[0]).is_floating_point:
        return map_elementwise(_saturate_value, result.shape, "int", result)
    return _wrap_operand(result)


def _get_dtype(node: fx.Node) -> Any:
    return getattr(node.meta["val"], "dtype", None)  # None for a sequence of tensors


def _wrap_operand(operand: Any) -> Any:
    if isinstance(operand, IRTensor) and operand.kind == "int":
        return map_elementwise(_wrap_value, operand.shape, "int", operand)
    return _wrap_value(operand) if type(operand) is int else operand


def _wrap_value(value: Any) -> Any:
    """Sign-extend the low 32 bits of an IR value or a Python int."""
    return ((value - _INT32.min) & 0xFFFF_FFFF) + _INT32.min


def _saturate_value(value: Value) -> Value:
    return value.clamp_min(_INT32.min).clamp_max(_INT32.max)
