"""Type legalization: split wide vector values into chunks of one register each.

LLVM also does this, but it moves lanes one at a time if a wide shuffle has an irregular shape.
Here each chunk of a shuffle is built from the few registers that hold its lanes.
"""

from dataclasses import replace
from itertools import count
from typing import Any

from rnn_track.compiler.ir import IRFunction, IRInstruction, Value, Variable

type _LaneSource = tuple[Value, int]  # a register and one of its lanes


def legalize_function(function: IRFunction, register_width: int) -> IRFunction:
    """Return an equivalent function with no "concatenate" and no value above `register_width`."""
    legalizer = _Legalizer(register_width)
    body = legalizer.legalize_block(function.body)
    variables = [chunk for chunks in legalizer.variables.values() for chunk in chunks]
    return replace(function, body=body, variables=variables)


class _Legalizer:
    def __init__(self, register_width: int) -> None:
        self.register_width = register_width
        self.variables: dict[Variable, list[Variable]] = {}
        self._chunks: dict[Value, list[Value]] = {}
        self._shuffle_sources: dict[Value, list[_LaneSource]] = {}
        self._output: list[IRInstruction] = []
        self._name_counter = count()

    def legalize_block(self, block: list[IRInstruction]) -> list[IRInstruction]:
        outer_output = self._output
        output = self._output = []
        for instruction in block:
            self._legalize_instruction(instruction)
        self._output = outer_output
        return output

    def _legalize_instruction(self, instruction: IRInstruction) -> None:
        op, result, operands, detail = instruction
        if op == "if":
            detail = tuple(map(self.legalize_block, detail))
        elif op == "loop":
            detail = self.legalize_block(detail)
        operand_chunks = [self._split_value(operand) for operand in operands]

        if op == "store":
            (address,), chunks = operand_chunks
            for start, chunk in zip(count(0, self.register_width), chunks):
                self._emit_statement(op, self._add_offset(address, start), chunk, detail=detail)
        elif op == "set":
            variables = self._split_variable(detail)
            for variable, chunk in zip(variables, operand_chunks[0], strict=True):
                self._emit_statement(op, chunk, detail=variable)
        elif result is None:
            self._emit_statement(op, *(chunk for (chunk,) in operand_chunks), detail=detail)
        else:
            self._chunks[result] = self._legalize_expression(op, result, operand_chunks, detail)

    def _legalize_expression(
        self, op: str, result: Value, operand_chunks: list[list[Value]], detail: Any
    ) -> list[Value]:
        ranges = self._compute_chunk_ranges(result)
        if op in ("shuffle", "concatenate", "vector"):
            registers = [chunk for chunks in operand_chunks for chunk in chunks]
            lanes = [(register, lane) for register in registers for lane in range(register.width)]
            sources = [lanes[lane] for lane in detail] if op == "shuffle" else lanes
            return [self._gather_lanes(sources[start : start + width]) for start, width in ranges]
        if op == "any":
            total, *others = (
                self._emit_instruction(op, result, 1, chunk) for chunk in operand_chunks[0]
            )
            for other in others:
                total = self._emit_instruction("or", result, 1, total, other)
            return [total]
        results = []
        for index, (start, width) in enumerate(ranges):
            if op == "load":
                operands = [self._add_offset(operand_chunks[0][0], start)]
            else:
                operands = [chunks[index] for chunks in operand_chunks]
            chunk_detail = self._split_variable(detail)[index] if op == "get" else detail
            results.append(
                self._emit_instruction(op, result, width, *operands, detail=chunk_detail)
            )
        return results

    def _gather_lanes(self, sources: list[_LaneSource]) -> Value:
        """Return one register with these lanes, reading as few registers as possible."""
        shuffled = self._shuffle_sources
        origins = [  # the lanes that earlier shuffles copied
            shuffled[register][lane] if register in shuffled else (register, lane)
            for register, lane in sources
        ]
        sources = min(origins, sources, key=_count_registers)
        first, *others = dict.fromkeys(register for register, _ in sources)
        width = len(sources)
        mask = [lane if register is first else -1 for register, lane in sources]
        if mask == list(range(first.width)) and not others:
            return first
        if others and all(register.width == 1 for register, _ in sources):
            result = self._emit_instruction(
                "vector", first, width, *(register for register, _ in sources)
            )
        elif not others:
            result = self._emit_instruction("shuffle", first, width, first, detail=mask)
        else:
            result = first
            for other in others:
                offset = max(result.width, other.width)
                mask = [
                    offset + lane if register is other else entry
                    for entry, (register, lane) in zip(mask, sources, strict=True)
                ]
                result = self._emit_instruction("blend", first, width, result, other, detail=mask)
                mask = [lane if entry >= 0 else -1 for lane, entry in enumerate(mask)]
        self._shuffle_sources[result] = sources
        return result

    def _split_value(self, value: Value) -> list[Value]:
        if value.constant is None:
            return self._chunks.get(value, [value])  # a parameter is a single chunk
        return [
            value.code.make_constant(value.constant[start : start + width])
            for start, width in self._compute_chunk_ranges(value)
        ]

    def _split_variable(self, variable: Variable) -> list[Variable]:
        if variable not in self.variables:
            self.variables[variable] = [
                Variable(self._make_value(variable.slot, width))
                for _, width in self._compute_chunk_ranges(variable.slot)
            ]
        return self.variables[variable]

    def _compute_chunk_ranges(self, value: Value) -> list[tuple[int, int]]:
        """Return the start lane and the width of each chunk."""
        starts = range(0, value.width, self.register_width)
        return [(start, min(self.register_width, value.width - start)) for start in starts]

    def _add_offset(self, address: Value, offset: int) -> Value:
        if not offset:
            return address
        return self._emit_instruction("add", address, 1, address, address.code.as_value(offset))

    def _make_value(self, prototype: Value, width: int) -> Value:
        return Value(prototype.code, prototype.kind, width, f"n{next(self._name_counter)}")

    def _emit_instruction(
        self, op: str, prototype: Value, width: int, *operands: Value, detail: Any = None
    ) -> Value:
        result = self._make_value(prototype, width)
        self._output.append(IRInstruction(op, result, operands, detail))
        return result

    def _emit_statement(self, op: str, *operands: Value, detail: Any) -> None:
        self._output.append(IRInstruction(op, None, operands, detail))


def _count_registers(sources: list[_LaneSource]) -> int:
    return len({register for register, _ in sources})
