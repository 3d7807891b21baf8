"""Trace a torch function to an FX graph, and split off the part that depends only on constants."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rnn_track.compiler.captured_scalars import CapturedScalarMode, remove_constant_aliases
from rnn_track.compiler.decompositions import load_trace_time_decompositions
from rnn_track.compiler.ops.pointwise import FILL_OPS
from rnn_track.compiler.precision import DefaultFloat64
from rnn_track.compiler.subscripts import TensorSubscriptMode
from rnn_track.compiler.torch_internals import (
    get_private_attribute,
    is_registered_operation,
    load_private_name,
)
from rnn_track.errors import Error, UnsupportedError

MAX_NODES = 20_000
COMPILE_LOCK = threading.RLock()  # torch's tracer and LLVM both have global state

_MAX_PRECOMPUTED_IDENTITY_ELEMENTS = 1024
_DATA_DEPENDENCE_MARKERS = ("DataDependent", "numpy", "not allocated", "data pointer")
# Free inside the kernel, and large outside it. `*_like` and `new_*` would need their operand too.
_FREE_OPS = {"expand"} | {
    name for name in FILL_OPS if not name.endswith("_like") and not name.startswith("new_")
}


@dataclass(frozen=True)
class TracedProgram:
    """function(*arguments) = graph(*arguments, *setup(*constants)).

    Attributes:
        graph: The part that is compiled.
        setup: The part that depends only on `constants`. Torch runs it once for each solve, so it
            may use any operation, autograd differentiates it, and new values need no compilation.
        constants: The parameters, buffers and other tensors that the function captures.
        arguments: The placeholders of `graph` for the function's arguments.
        inputs: The placeholders of `graph` for the results of `setup`.
    """

    graph: fx.Graph
    setup: fx.GraphModule
    constants: list[Tensor]
    arguments: list[fx.Node]
    inputs: list[fx.Node]

    def compute_inputs(self, constants: Sequence[Tensor]) -> list[Tensor]:
        """Run `setup`, and return the values of `inputs`."""
        return self.setup.forward(*constants)

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]


def get_op_name(node: fx.Node) -> str:
    """Return the operation's name without its overload, or "" if `node` is not a call."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "__name__", "") if node.op == "call_function" else ""


def is_literal(node: fx.Node) -> bool:
    """Return whether a constant is a literal in the function, such as torch.tensor([1, 2])."""
    return bool(node.users) and all(get_op_name(user) == "lift_fresh_copy" for user in node.users)


def trace_function(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    constant_count: int = 0,
    tracer: Callable[..., fx.GraphModule] | None = None,
) -> TracedProgram:
    """Trace `function`, or raise `UnsupportedError` with the reason why it cannot be compiled.

    Args:
        function: Maps tensors to a sequence of tensors.
        arguments: Example tensors, of which only the shapes, strides and dtypes matter.
        constant_count: The number of trailing `arguments` that are treated as constants. They come
            first in `TracedProgram.constants`.
        tracer: Replaces `trace_with_fake_tensors`.
    """
    try:
        module = (tracer or trace_with_fake_tensors)(function, arguments)
    except Error:
        raise
    except Exception as error:  # the function runs eagerly, so tracing itself is what failed
        raise UnsupportedError(_describe_trace_failure(error)) from error
    if (node_count := len(module.graph.nodes)) > MAX_NODES:
        raise UnsupportedError(
            f"it has {node_count:,} operations, and the limit is {MAX_NODES:,}; "
            "replace its Python loops by whole-tensor operations"
        )
    for node in module.graph.nodes:
        _check_node_supported(node)
    _eliminate_common_subexpressions(module)
    _eliminate_dead_nodes(module.graph)
    return _split_constant_subgraph(module, arguments, constant_count)


def trace_with_fake_tensors(function: Any, arguments: Sequence[Any]) -> fx.GraphModule:
    """Trace on tensors without data, so that no value can be frozen into the graph unnoticed."""
    make_fx = load_private_name("torch.fx.experimental.proxy_tensor:make_fx")
    decompositions = load_trace_time_decompositions()

    def run_tracer(target: Any) -> fx.GraphModule:
        with COMPILE_LOCK, torch.inference_mode(False), torch.no_grad():
            tracer = make_fx(
                target, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True
            )
            return tracer(*arguments)

    def call_function(*values: Any) -> Any:
        with CapturedScalarMode(), TensorSubscriptMode(), DefaultFloat64():
            return function(*values)

    module = run_tracer(call_function)
    remove_constant_aliases(module)
    _replace_in_place_squeezes(module)
    if any(map(_is_mutating_node, module.graph.nodes)):
        module = run_tracer(_functionalize_module(module))
    return module


def _functionalize_module(module: fx.GraphModule) -> Callable[..., Any]:
    """`functionalize` tracks only arguments, so the captured tensors are passed as arguments."""
    captured = [node for node in module.graph.find_nodes(op="get_attr") if not is_literal(node)]

    @torch.func.functionalize
    def interpret_graph(tensors: list[Tensor], *arguments: Any) -> Any:
        environment = dict[fx.Node, Any](zip(captured, tensors, strict=True))
        return fx.Interpreter(module).run(*arguments, initial_env=environment)

    return lambda *arguments: interpret_graph(
        [getattr(module, node.target) for node in captured], *arguments
    )


def _replace_in_place_squeezes(module: fx.GraphModule) -> None:
    """matmul squeezes its result in place, which would otherwise force a second trace."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze_.dim):
        if node.args[0].op == "call_function" and len(node.args[0].users) == 1:
            node.target = torch.ops.aten.squeeze.dim
    module.recompile()


def _is_mutating_node(node: fx.Node) -> bool:
    return (
        is_registered_operation(node.target)
        and get_private_attribute(node.target, "_schema").is_mutable
    )


def _describe_trace_failure(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if any(marker in text for marker in _DATA_DEPENDENCE_MARKERS):
        return (
            "it reads a tensor's value into Python (an `if`, .item(), float(), math, NumPy or "
            "torch.tensor); torch.where and torch.stack would compile"
        )
    return f"it cannot be traced ({text.splitlines()[0]:.120})"


def _check_node_supported(node: fx.Node) -> None:
    tags = getattr(node.target, "tags", ())
    if _is_mutating_node(node):
        raise UnsupportedError("it modifies an argument, a parameter or a buffer in place")
    if torch.Tag.nondeterministic_seeded in tags:
        raise UnsupportedError(f"it draws random numbers ({get_op_name(node)})")
    if torch.Tag.data_dependent_output in tags:
        raise UnsupportedError("it reads a tensor's value into Python (.item() or float())")
    value = node.meta.get("val")
    if isinstance(value, Tensor) and not all(isinstance(size, int) for size in value.shape):
        raise UnsupportedError(f"it has a data-dependent shape ({get_op_name(node)} with a mask)")


def _eliminate_common_subexpressions(module: fx.GraphModule) -> None:
    first_nodes = dict[Any, fx.Node]()
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            tensor = getattr(module, node.target)
            key: Any = id(tensor)
            if is_literal(node):
                key = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
        elif node.op == "call_function":
            key = node.target, repr((node.args, node.kwargs))
        else:
            continue
        if first_nodes.setdefault(key, node) is not node:
            node.replace_all_uses_with(first_nodes[key])


def _eliminate_dead_nodes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output") and not node.users:
            graph.erase_node(node)


def _split_constant_subgraph(
    module: fx.GraphModule, examples: Sequence[Tensor], constant_count: int
) -> TracedProgram:
    nodes = list(module.graph.nodes)
    output = nodes[-1]
    placeholders = [node for node in nodes if node.op == "placeholder"]
    attributes = [node for node in nodes if node.op == "get_attr"]
    argument_count = len(placeholders) - constant_count
    arguments = placeholders[:argument_count]
    constant_nodes = placeholders[argument_count:] + attributes
    constants = [*examples[argument_count:], *(getattr(module, str(n.target)) for n in attributes)]

    varying = {*arguments, output}
    for node in nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    varying |= _find_scaled_identities(nodes, varying)
    compiled = set(varying)
    for node in reversed(nodes):
        if get_op_name(node) in _FREE_OPS and not compiled.isdisjoint(node.users):
            compiled.add(node)
    inputs = [n for n in nodes if n not in compiled and not compiled.isdisjoint(n.users)]

    setup_nodes = [node for node in nodes if node not in varying]
    setup = fx.GraphModule(torch.nn.Module(), _copy_subgraph(constant_nodes, setup_nodes, inputs))
    compiled_nodes = [node for node in nodes if node in compiled]
    graph = _copy_subgraph([*arguments, *inputs], compiled_nodes, output.args[0])
    copies = graph.find_nodes(op="placeholder")
    return TracedProgram(graph, setup, constants, copies[:argument_count], copies[argument_count:])


def _find_scaled_identities(nodes: list[fx.Node], varying: set[fx.Node]) -> set[fx.Node]:
    """Return the nodes of each large c·I, which is cheaper to compute in a loop than to load."""
    result: set[fx.Node] = set()
    for node in nodes:
        eye = next((x for x in node.all_input_nodes if get_op_name(x) == "eye"), None)
        if (
            eye is not None
            and get_op_name(node) == "mul"
            and eye.meta["val"].numel() > _MAX_PRECOMPUTED_IDENTITY_ELEMENTS
            and varying.issuperset(node.users)
            and len(eye.users) == 1
        ):
            result |= {node, eye}
    return result


def _copy_subgraph(inputs: list[fx.Node], nodes: list[fx.Node], outputs: Any) -> fx.Graph:
    graph = fx.Graph()
    copies = dict[fx.Node, fx.Node]()
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta = node.meta
    for node in nodes:
        if node not in copies and node.op != "output":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return graph
