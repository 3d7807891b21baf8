"""Serialize a traced graph as JSON. A stored graph can call only torch's registered operations."""

import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnn_track.compiler.torch_internals import is_registered_operation
from rnn_track.compiler.trace import is_literal

_TORCH_ENUM_TYPES = torch.dtype | torch.layout | torch.memory_format


def serialize_graph(module: fx.GraphModule, external_tensors: Sequence[Tensor] | None) -> str:
    """Return `module` as JSON, or raise TypeError if it contains an unsupported value.

    Args:
        module: The graph.
        external_tensors: The tensors that are stored by index. Any other constant must be a
            literal. With None, all constants are stored by value.
    """
    node_indices = {node: index for index, node in enumerate(module.graph.nodes)}
    index_by_id = {id(tensor): index for index, tensor in enumerate(external_tensors or ())}

    def encode_value(value: Any) -> dict[str, Any]:
        if isinstance(value, fx.Node):
            return {"node": node_indices[value]}
        if isinstance(value, Tensor):
            return {"like": [value.shape, value.stride(), value.dtype]}
        if isinstance(value, _TORCH_ENUM_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        if value == torch.device("cpu"):
            return {"cpu": None}
        raise TypeError(f"{type(value)} cannot be serialized")

    def encode_target(node: fx.Node) -> Any:
        if node.op == "get_attr":
            tensor = getattr(module, str(node.target))
            if id(tensor) in index_by_id:
                return index_by_id[id(tensor)]
            if external_tensors is None or is_literal(node):
                return [tensor.flatten().tolist(), tensor.shape, tensor.dtype]
            raise TypeError("a constant is neither an external tensor nor a literal")
        if is_registered_operation(node.target):
            return str(node.target)
        if node.op in ("placeholder", "output") or node.target is operator.getitem:
            return None
        raise TypeError(f"{node.target} is not a registered torch operation")

    rows = [
        (node.op, encode_target(node), node.args, [*node.kwargs.items()], node.meta.get("val"))
        for node in node_indices
    ]
    return json.dumps(rows, default=encode_value)


def deserialize_graph(text: str, external_tensors: Sequence[Tensor]) -> fx.GraphModule:
    """Rebuild a graph. The example value of each node is a meta tensor, without data."""
    graph = fx.Graph()
    constants = dict[str, Tensor]()
    nodes = list[fx.Node]()

    def decode_value(item: Any) -> Any:
        match item:
            case list():
                return [*map(decode_value, item)]
            case {"node": index}:
                return nodes[index]
            case {"like": [shape, strides, dtype]}:
                return torch.empty_strided(shape, strides, dtype=decode_value(dtype), device="meta")
            case {"torch": name} if isinstance(getattr(torch, name), _TORCH_ENUM_TYPES):
                return getattr(torch, name)
            case {"cpu": None}:
                return torch.device("cpu")
        return item

    for row in json.loads(text):
        op, target, arguments, keywords, example = decode_value(row)
        if op == "get_attr":
            source = target
            target = f"constant_{len(nodes)}"
            constants[target] = (
                external_tensors[source] if isinstance(source, int) else _make_literal(*source)
            )
        elif op == "call_function":
            target = _resolve_operation(target, dict(keywords)) if target else operator.getitem
        else:
            target = f"{op}_{len(nodes)}"
        nodes.append(graph.create_node(op, target, tuple(arguments), dict(keywords)))
        nodes[-1].meta["val"] = example
    return fx.GraphModule(constants, graph)


def _resolve_operation(name: str, keywords: dict[str, Any]) -> Any:
    """Validate a stored call, since torch generates Python source with `keywords` verbatim."""
    operation = operator.attrgetter(name)(torch.ops)
    if not is_registered_operation(operation) or not all(map(str.isidentifier, keywords)):
        raise ValueError(f"a stored graph has an invalid call of {name}")
    return operation


def _make_literal(values: list[Any], shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).reshape(shape)
