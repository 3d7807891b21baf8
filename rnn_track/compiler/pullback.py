"""The vector–Jacobian product of a traced program, traced from autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from rnn_track.compiler.tensors import StridedTensor
from rnn_track.compiler.trace import TracedProgram, get_op_name, trace_function
from rnn_track.compiler.trace_cache import load_or_trace_graph

_MIN_SHARED_TRANSPOSE_SIZE = 128  # rows and columns


@dataclass(frozen=True)
class Pullback:
    """program(*arguments, *cotangents) → the gradients of `targets`.

    Attributes:
        program: Its first constants are the inputs of the forward program.
        targets: The nodes of the forward program that receive a gradient.
    """

    program: TracedProgram
    targets: list[fx.Node]

    def find_shared_inputs(
        self, forward_inputs: Sequence[StridedTensor]
    ) -> dict[fx.Node, StridedTensor]:
        """Return the inputs that can be views of `forward_inputs`, which saves cache space."""
        setup = self.program.setup.graph
        available = dict(zip(setup.find_nodes(op="placeholder"), forward_inputs, strict=False))
        sources: Any = setup.output_node().args[0]
        shared = {}
        for node, source in zip(self.program.inputs, sources, strict=True):
            if source in available:
                shared[node] = available[source]
            elif (
                get_op_name(source) == "t"
                and source.args[0] in available
                and _is_large_matvec_operand(node)
            ):
                shared[node] = available[source.args[0]].permute(1, 0)
        return shared


def _is_large_matvec_operand(matrix: fx.Node) -> bool:
    """A large matrix that multiplies only vectors is read as fast by rows as by columns."""
    multiplies_only_vectors = all(
        get_op_name(user) == "mm" and 1 in user.meta["val"].shape for user in matrix.users
    )
    return multiplies_only_vectors and min(matrix.meta["val"].shape) >= _MIN_SHARED_TRANSPOSE_SIZE


class _ReshapingInterpreter(fx.Interpreter):
    """Runs `view` as `reshape`, since the strides of the inputs may differ from the trace."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_view = str(target) in ("aten.view.default", "aten._unsafe_view.default")
        return (torch.reshape if is_view else target)(*args, **kwargs)


def trace_pullback(
    program: TracedProgram, leaves: Sequence[fx.Node], use_cache: bool = False
) -> Pullback:
    """Differentiate `program` with respect to `leaves`, a subset of its arguments and inputs.

    With `use_cache`, the trace comes from the disk cache. Every leaf is then a target, since only
    tracing shows which gradients are zero.
    """
    interpreter = _ReshapingInterpreter(fx.GraphModule(torch.nn.Module(), program.graph))
    placeholders = [*program.arguments, *program.inputs]
    cotangent_start = len(program.arguments)
    cotangent_end = cotangent_start + len(program.outputs)
    targets = list[fx.Node]()

    def compute_gradients(*values: Tensor) -> list[Tensor]:
        cotangents = values[cotangent_start:cotangent_end]
        primals = values[:cotangent_start] + values[cotangent_end:]
        operands = dict(zip(placeholders, primals, strict=True))
        with torch.enable_grad():
            operands |= {node: operands[node].detach().requires_grad_() for node in leaves}
            pairs = zip(interpreter.run(*operands.values()), cotangents, strict=True)
            differentiable = [(y, cotangent) for y, cotangent in pairs if y.requires_grad]
            inputs = [operands[node] for node in leaves]
            gradients: Sequence[Tensor | None] = [None] * len(leaves)
            if differentiable:
                outputs, grad_outputs = zip(*differentiable, strict=True)
                gradients = torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True)
        if use_cache:
            return [
                torch.zeros_like(x) if gradient is None else gradient
                for x, gradient in zip(inputs, gradients, strict=True)
            ]
        targets.extend(node for node, g in zip(leaves, gradients, strict=True) if g is not None)
        return [gradient for gradient in gradients if gradient is not None]

    nodes = [*program.arguments, *program.outputs, *program.inputs]
    examples = [torch.empty(n.meta["val"].shape, dtype=n.meta["val"].dtype) for n in nodes]
    tracer = None
    if use_cache:
        signature = [(example.shape, example.dtype) for example in examples]
        key = f"pullback by {leaves} of {program.graph} for {signature}"
        tracer = partial(load_or_trace_graph, key=key)
    backward = trace_function(compute_gradients, examples, len(program.inputs), tracer)
    return Pullback(backward, list(leaves) if use_cache else targets)
