"""Uniformity analysis: which values may differ between the ensemble members in SIMD lanes."""

from collections.abc import Collection, Iterable

from rnn_track.compiler.ir import Buffer, IRFunction, IRInstruction, Value, Variable


class UniformityAnalysis:
    """Propagates non-uniformity from `varying_buffers` through `functions` to a fixed point.

    With `uniform_control`, the results of `Value.any` and `Value.assume_uniform` are uniform.

    Attributes:
        masked_variables: The variables that only a subset of the members that declared them may
            assign. They are varying, like those that are assigned a varying value.
        divergent_loop_ids: The ids of the loops that members may exit in different iterations.
    """

    def __init__(
        self,
        functions: Collection[IRFunction],
        varying_buffers: Iterable[Buffer],
        uniform_control: bool,
    ) -> None:
        self._varying: set[Value | Variable | Buffer] = {*varying_buffers}
        self._varying.update(buffer for function in functions for buffer in function.buffers)
        self._uniform_ops = ("any", "uniform") if uniform_control else ()
        self._declaration_depths: dict[Variable, int] = {}
        self.masked_variables: set[Variable] = set()
        self.divergent_loop_ids: set[int] = set()
        previous_count = -1
        while (count := len(self._varying) + len(self.divergent_loop_ids)) > previous_count:
            previous_count = count
            self._declaration_depths.clear()
            for function in reversed([*functions]):  # callers first
                self._visit_block(function.body, 0, None, 0)

    def is_varying(self, item: Value | Variable | Buffer) -> bool:
        return item in self._varying

    def _visit_block(
        self, block: list[IRInstruction], depth: int, loop: IRInstruction | None, loop_depth: int
    ) -> None:
        """`depth` counts the divergent constructs around `block`, and `loop_depth` at `loop`."""
        varying = self._varying
        for instruction in block:
            op, result, operands, detail = instruction
            has_varying_operand = not varying.isdisjoint(operands)
            if op == "if":
                for branch in detail:
                    self._visit_block(branch, depth + has_varying_operand, loop, loop_depth)
            elif op == "loop":
                body_depth = depth + (id(instruction) in self.divergent_loop_ids)
                self._visit_block(detail, body_depth, instruction, body_depth)
            elif op == "break" and depth > loop_depth:
                self.divergent_loop_ids.add(id(loop))
            elif op == "call":
                pairs = zip(detail.parameters, operands, strict=True)
                varying.update([parameter for parameter, value in pairs if value in varying])
            elif op == "set":
                if depth > self._declaration_depths.setdefault(detail, depth):
                    self.masked_variables.add(detail)
                if has_varying_operand or detail in self.masked_variables:
                    varying.add(detail)
            elif result is not None and op not in self._uniform_ops:
                reads_varying = op in ("get", "load") and detail in varying
                if has_varying_operand or reads_varying:
                    varying.add(result)
