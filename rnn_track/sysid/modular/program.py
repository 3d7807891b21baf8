"""A diagram as instructions for an accumulator machine, and as a torch module that runs them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.sysid.modular.blocks import BLOCKS, DiagramBlock, SummingJunction
from rnn_track.sysid.modular.diagram import Chain, Node

PROBE = Node("probe")  # inserted into a chain, it makes the signal at that index the output


class DiagramInstruction(NamedTuple):
    """A block, or "input", "store", "load", "add" or "probe". `cell` is the "store" to read."""

    operation: str
    node: Node = PROBE
    cell: int = 0
    is_continuous: bool = False  # whether its input is continuous rather than held


def compile_instructions(chain: Chain) -> list[DiagramInstruction]:
    """Return the program of `chain`, with its blocks in the order of `iterate_nodes`."""
    program: list[DiagramInstruction] = []

    def emit_store() -> int:
        program.append(DiagramInstruction("store"))
        return len(program) - 1

    def emit_chain(subchain: Chain, is_continuous: bool) -> bool:
        """Append the instructions of `subchain`, and return whether its output is continuous."""
        for node in subchain:
            if node.kind == "parallel":
                input_cell = emit_store()
                branch_continuity = [emit_chain(node.branches[0], is_continuous)]
                for branch in node.branches[1:]:
                    sum_cell = emit_store() if len(program) > input_cell + 1 else input_cell
                    if sum_cell != input_cell:
                        program.append(DiagramInstruction("load", cell=input_cell))
                    branch_continuity.append(emit_chain(branch, is_continuous))
                    program.append(DiagramInstruction("add", cell=sum_cell))
                is_continuous = all(branch_continuity)
            elif node.kind == "feedback":
                junction_index = len(program)
                program.append(DiagramInstruction("add"))
                is_continuous = emit_chain(node.branches[0], is_continuous)
                output_cell = emit_store()
                emit_chain(node.branches[1], is_continuous)
                program[junction_index] = DiagramInstruction("add", cell=emit_store())
                program.append(DiagramInstruction("load", cell=output_cell))
            else:
                program.append(DiagramInstruction(node.kind, node, 0, is_continuous))
                if node.kind != "probe":
                    is_continuous = node.kind != "input" and (
                        is_continuous or BLOCKS[node.kind].is_smoothing
                    )
        return is_continuous

    emit_chain(chain, False)
    if all(instruction.operation != "probe" for instruction in program):
        program.append(DiagramInstruction("probe"))
    return program


class Diagram(nn.Module):
    """A block diagram as a differentiable torch module.

    Args:
        chain: The nodes, such as a result of `ModularModel.get_diagram`.
        dt: The sample time, in the time unit of the parameters.
    """

    def __init__(self, chain: Chain, dt: float = 1.0):
        super().__init__()
        self.program = compile_instructions(chain)
        self.dt = dt
        self.sum = SummingJunction()
        self.blocks = nn.ModuleList(
            BLOCKS[operation](**node.parameters)
            for operation, node, _, _ in self.program
            if operation in BLOCKS
        )

    def forward(self, u: Tensor, softness: float = 0.0) -> Tensor:
        """Simulate the diagram from rest.

        Args:
            u: The inputs, shape (samples, inputs), under a zero-order hold.
            softness: The half-width of the ramp that replaces each discontinuity, for gradients.

        Returns:
            The output, shape (samples,).
        """
        input_count = 1 + max(instruction.node.channel for instruction in self.program)
        if not isinstance(u, Tensor) or u.ndim != 2 or not len(u) or u.shape[1] < input_count:
            actual = tuple(u.shape) if isinstance(u, Tensor) else type(u).__name__
            raise ArgumentError(
                "u", f"must be a tensor of shape (samples, {input_count}), got {actual}"
            )
        zero = u.new_zeros(())
        blocks = iter(self.blocks)
        cells: dict[int, Tensor] = {}
        step_functions: dict[int, Callable[[Tensor], Tensor]] = {}
        x = zero
        outputs = []
        for k in range(-1, len(u)):  # the first pass initializes each block at rest
            for i, (operation, node, cell, is_continuous) in enumerate(self.program):
                if operation == "input":
                    x = u[max(k - (not node.direct), 0), node.channel]
                elif operation == "store":
                    cells[i] = x
                elif operation == "load":
                    x = cells[cell]
                elif operation == "add":
                    x = self.sum(x, cells.get(cell, zero))
                elif operation == "probe":
                    outputs.append(x)
                elif k < 0:
                    block = next(blocks)
                    assert isinstance(block, DiagramBlock)
                    x, step_functions[i] = block.start_simulation(
                        x, self.dt, softness if block.is_discontinuous else is_continuous
                    )
                else:
                    x = step_functions[i](x)
        return torch.stack(outputs[1:])
