"""Lower an FX graph to the IR, node by node, fusing elementwise operations."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from rnn_track.compiler.blocked_matmul import accumulate_matmul
from rnn_track.compiler.decompositions import find_decomposition
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.narrow_integers import wrap_int32_operands, wrap_int32_result
from rnn_track.compiler.ops import RULES, LoweringContext
from rnn_track.compiler.ops.registry import LoweringRule, get_scalar_kind
from rnn_track.compiler.tensors import LazyTensor, StridedTensor
from rnn_track.compiler.trace import get_op_name
from rnn_track.compiler.trace_cache import load_or_trace_graph
from rnn_track.errors import UnsupportedError
from rnn_track.mappings import iterate_leaves

_MAX_FUSED_OPERATIONS = 24  # in one lazy tensor; each is a level of Python recursion
_MAX_DECOMPOSITION_DEPTH = 8
_MIN_IN_PLACE_MATMUL_SIZE = 64  # rows and columns of the result
_DECOMPOSITION_CACHE: dict[str, fx.GraphModule | None] = {}


class GraphLowering:
    """Emits the IR for the nodes of a graph.

    Args:
        loops: The emitter to write to.
        values: The IR tensors of the placeholders, and of any nodes that are already lowered.
        custom_rules: The lowering rules of operations that the caller defines, by operation.
        depth: The number of decompositions that enclose this graph.
    """

    def __init__(
        self,
        loops: LoopEmitter,
        values: Mapping[fx.Node, Any],
        custom_rules: Mapping[Any, LoweringRule] | None = None,
        depth: int = 0,
    ) -> None:
        self.loops = loops
        self.values = dict(values)
        self.custom_rules = custom_rules or {}
        self.depth = depth
        self._fused_counts: dict[fx.Node, int] = {}

    def lower_nodes(self, nodes: Iterable[fx.Node]) -> None:
        """Lower each of `nodes` that has no entry in `values` yet."""
        for node in nodes:
            if node.op == "call_function" and node not in self.values:
                self.values[node] = self._fuse_or_materialize_tensor(node, self._lower_node(node))

    def lower_graph(self, graph: fx.Graph) -> Any:
        """Lower all of `graph`, and return the IR tensors of its outputs."""
        self.lower_nodes(graph.nodes)
        return fx.node.map_arg(graph.output_node().args[0], self.values.__getitem__)

    def accumulate_results(self, graph: fx.Graph, targets: Sequence[StridedTensor]) -> None:
        """Add each output of `graph` to its target. A large matmul accumulates in place."""
        outputs: Any = graph.output_node().args[0]
        in_place_matmuls = {node for node in outputs if self._is_large_matmul(node)}
        self.lower_nodes(node for node in graph.nodes if node not in in_place_matmuls)
        for node, target in zip(outputs, targets, strict=True):
            if node in in_place_matmuls:
                factors = (
                    self.loops.materialize_tensor(self.values[factor]) for factor in node.args
                )
                accumulate_matmul(self.loops, target, *factors)
            else:
                self.loops.write_tensor(target, self.values[node], operator.add)

    def _is_large_matmul(self, node: fx.Node) -> bool:
        if node.target is not torch.ops.aten.mm.default or len(node.users) > 1:
            return False
        is_large = min(node.meta["val"].shape) >= _MIN_IN_PLACE_MATMUL_SIZE
        inner_size = node.all_input_nodes[-1].meta["val"].shape[0]
        return self.loops.code.width > 1 and is_large and inner_size > 0

    def _is_large_array(self, tensor: Any) -> bool:
        is_array = isinstance(tensor, StridedTensor) and tensor.is_contiguous
        return is_array and not self.loops.fits_in_registers(tensor.shape)

    def _fuse_or_materialize_tensor(self, node: fx.Node, value: Any) -> Any:
        """Keep a tensor lazy only if that saves a pass over memory and repeats no work."""
        if isinstance(value, list | tuple):
            return [item if item is None else self.loops.materialize_tensor(item) for item in value]
        if not isinstance(value, LazyTensor):
            return value
        fused_count = 1 + sum(self._fused_counts.get(x, 0) for x in node.all_input_nodes)
        user_operands = [*iterate_leaves([(user.args, user.kwargs) for user in node.users])]
        if (
            self.loops.fits_in_registers(value.shape)
            or user_operands.count(node) > 1
            or fused_count > _MAX_FUSED_OPERATIONS
        ):
            return self.loops.materialize_tensor(value)
        self._fused_counts[node] = fused_count
        return value

    def _lower_node(self, node: fx.Node) -> Any:
        args: Any = fx.node.map_arg(node.args, self.values.__getitem__)
        kwargs = fx.node.map_arg(node.kwargs, self.values.__getitem__)
        if node.target is operator.getitem:
            sequence, index = args
            return sequence[index]
        if node.target is torch.ops.aten.clone.default and self._is_large_array(args[0]):
            return args[0]  # no operation of a graph modifies its operands
        context = LoweringContext(self.loops, node.target, node.meta["val"])
        for example in iterate_leaves(context.example_result):
            if isinstance(example, torch.Tensor):
                get_scalar_kind(example.dtype)  # raises for an unsupported dtype
        rule = self.custom_rules.get(node.target)
        if rule is None and getattr(node.target, "namespace", "") == "aten":
            rule = RULES.get(get_op_name(node))
        result = NotImplemented
        if rule is not None:
            result = rule(context, *wrap_int32_operands(node, args), **kwargs)
        if result is NotImplemented:
            return self._lower_decomposition(node)
        return wrap_int32_result(node, result)

    def _lower_decomposition(self, node: fx.Node) -> Any:
        message = f"the operation {get_op_name(node)} has no lowering rule"
        module = _trace_decomposition(node) if self.depth < _MAX_DECOMPOSITION_DEPTH else None
        if module is None:
            raise UnsupportedError(message)
        operands = [self.loops.materialize_tensor(self.values[x]) for x in node.all_input_nodes]
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for constant in module.graph.find_nodes(op="get_attr"):
            array = getattr(module, constant.target).numpy()
            values[constant] = StridedTensor.from_numpy(self.loops.code, array)
        try:
            return GraphLowering(self.loops, values, depth=self.depth + 1).lower_graph(module.graph)
        except UnsupportedError as error:  # name the user's operation, not one of its parts
            raise UnsupportedError(message) from error


def _trace_decomposition(node: fx.Node) -> fx.GraphModule | None:
    """Return an equivalent graph of simpler operations, or None if there is none."""
    decomposition = find_decomposition(node.target)
    if decomposition is None:
        return None
    operands = node.all_input_nodes
    examples = [operand.meta["val"] for operand in operands]

    def bind_operands(values: Sequence[Any]) -> Any:
        bound = dict(zip(operands, values, strict=True))
        return fx.node.map_arg((node.args, node.kwargs), bound.__getitem__)

    def call_decomposition(*values: Any) -> Any:
        args, kwargs = bind_operands(values)
        result = decomposition(*args, **kwargs)
        return list(result) if isinstance(result, tuple) else result

    signature = bind_operands([(i, x.shape, x.dtype) for i, x in enumerate(examples)])
    key = repr((node.target, signature))
    if key not in _DECOMPOSITION_CACHE:
        try:
            arguments = [torch.empty(x.shape, dtype=x.dtype) for x in examples]
            module = load_or_trace_graph(call_decomposition, arguments, key)
            module.graph.eliminate_dead_code()
        except UnsupportedError:
            raise
        except Exception:  # the decomposition does not support these arguments
            module = None
        _DECOMPOSITION_CACHE[key] = module
    return _DECOMPOSITION_CACHE[key]
