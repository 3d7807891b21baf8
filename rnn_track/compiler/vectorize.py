"""Vectorize a program for one ensemble member into a program with one member in each SIMD lane.

With uniform control flow, all members take the same branches. The program may then branch only on
uniform values: those from common buffers, and the results of `Value.any` and `assume_uniform`.

With masked control flow, a branch runs if any member takes it, and a mask protects the state of
the other members, so that no member's result depends on its neighbours.
"""

import operator
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any

from rnn_track.compiler.ir import (
    Buffer,
    CodeBuilder,
    IRFunction,
    IRInstruction,
    Pointer,
    Value,
    Variable,
    walk_instructions,
)
from rnn_track.compiler.lane_layouts import (
    CommonLayout,
    InterleavedLayout,
    MemberRows,
    RowMajorLayout,
)
from rnn_track.compiler.uniformity import UniformityAnalysis
from rnn_track.errors import UnsupportedError

MAX_FLOAT_OPERATIONS = 9_000  # a larger program fills the lanes well enough with one member


def vectorize_with_uniform_control(
    code: CodeBuilder, per_member: Collection[str], lanes: int
) -> CodeBuilder:
    """Return the program for `lanes` members with uniform control flow.

    Each buffer named in `per_member` gets the shape (size, lanes).
    """
    return _Vectorizer(code, per_member, (), lanes, uniform_control=True).vectorize_program()


def vectorize_with_masked_control(
    code: CodeBuilder, per_member: Collection[str], row_major: Sequence[str], lanes: int
) -> CodeBuilder:
    """Return the program for `lanes` members with masked control flow.

    Buffers named in `per_member` get the shape (size, lanes), and those in `row_major` get
    (lanes, length). Two shared buffers are appended: `lengths`, with the length of each row-major
    buffer, and `results`, with an entry for each lane. A lane runs if its entry is negative, and
    stores its return value there.
    """
    vectorizer = _Vectorizer(code, per_member, row_major, lanes, uniform_control=False)
    return vectorizer.vectorize_program()


class _Vectorizer:
    """Maps each source value to a list of elements, each with one lane or one lane per member."""

    def __init__(
        self,
        source: CodeBuilder,
        per_member: Collection[str],
        row_major: Sequence[str],
        lanes: int,
        uniform_control: bool,
    ) -> None:
        if sum(map(_count_float_operations, source.functions)) > MAX_FLOAT_OPERATIONS:
            raise UnsupportedError(
                f"the program exceeds {MAX_FLOAT_OPERATIONS} operations, the limit for SIMD lanes"
            )
        self.code = CodeBuilder(lanes)
        self.lanes = lanes
        self._source = source
        self._uniform_control = uniform_control
        self._layouts: dict[Buffer, CommonLayout] = {}
        self._declare_buffers(per_member, row_major)
        varying_names = {*per_member, *row_major}
        varying_buffers = [b for b in source.shared_buffers if b.name in varying_names]
        self._uniformity = UniformityAnalysis(source.functions, varying_buffers, uniform_control)
        self._functions: dict[IRFunction, IRFunction] = {}
        self._values: dict[Value, Iterable[Value]] = {}
        self._variables: dict[Variable, list[Variable]] = {}
        self._mask: Variable | None = None  # the lanes that execute the current instruction
        self._exit_masks: list[Variable | None] = []  # the lanes that have exited each open loop

    def vectorize_program(self) -> CodeBuilder:
        for function in self._source.functions:
            self._vectorize_function(function)
        return self.code

    def _declare_buffers(self, per_member: Collection[str], row_major: Sequence[str]) -> None:
        code = self.code
        lanes = self.lanes
        for table, elements in self._source.tables.items():
            copy = replace(table, code=code, name=f"table_{table.name}")
            code.tables[copy] = elements
            self._layouts[table] = CommonLayout(Pointer(copy), lanes)
        copies = {b: code.add_shared_buffer(b.name, b.kind) for b in self._source.shared_buffers}
        if not self._uniform_control:
            lengths = Pointer(code.add_shared_buffer("lengths", "int"))
            self._results = Pointer(code.add_shared_buffer("results", "int"))
        for buffer, copy in copies.items():
            copy.size = buffer.size * (lanes if buffer.name in per_member else 1)
            if buffer.name in row_major:
                row_length = lengths + row_major.index(buffer.name)
                self._layouts[buffer] = RowMajorLayout(Pointer(copy), lanes, row_length)
            else:
                layout_class = InterleavedLayout if buffer.name in per_member else CommonLayout
                self._layouts[buffer] = layout_class(Pointer(copy), lanes)

    def _vectorize_function(self, source: IRFunction) -> None:
        code = self.code
        lanes = self.lanes
        is_masked = not self._uniform_control
        kinds = [parameter.kind for parameter in source.parameters]
        widths = [self._get_width(parameter) for parameter in source.parameters]
        if is_masked and not source.exported:  # the caller's mask is the last parameter
            kinds.append("bool")
            widths.append(lanes)
        with code.define_function(source.name, *kinds, exported=source.exported) as function:
            function.parameters = [
                replace(parameter, width=width)
                for parameter, width in zip(function.parameters, widths, strict=True)
            ]
            for original, parameter in zip(source.parameters, function.parameters, strict=False):
                self._values[original] = [parameter]
            for buffer in source.buffers:
                pointer = code.allocate_stack_array(buffer.kind, buffer.size * lanes)
                self._layouts[buffer] = InterleavedLayout(pointer, lanes)
            for variable in source.variables:
                zero = (
                    code.as_value(0)
                    .to(variable.slot.kind)
                    .broadcast_lanes(self._get_width(variable))
                )
                self._variables[variable] = [
                    code.declare_variable(zero) for _ in range(variable.slot.width)
                ]
            if is_masked and source.exported:
                self._mask = code.declare_variable(self._results.load(0, lanes) < 0)
            elif is_masked:
                self._mask = code.declare_variable(function.parameters[-1])
            self._vectorize_block(source.body)
        self._functions[source] = function

    def _get_width(self, item: Value | Variable) -> int:
        return self.lanes if self._uniformity.is_varying(item) else 1

    def _vectorize_block(self, block: list[IRInstruction]) -> None:
        with ExitStack() as guards:
            active = self._mask.value if self._mask else None
            for instruction in block:
                op, result, operands, detail = instruction
                if result is not None and (rows := self._get_member_rows(op, operands)):
                    row_results = [
                        self.code.emit_instruction(op, *row) for row in zip(*rows, strict=True)
                    ]
                    self._values[result] = MemberRows(row_results)
                    continue
                values = [self._get_elements(operand) for operand in operands]
                if result is not None:
                    self._values[result] = self._emit_expression(op, result, values, detail, active)
                elif op == "store":
                    (index,), elements = values
                    self._layouts[detail].emit_store(index, elements, active)
                elif op == "set":
                    self._emit_assignment(detail, values[0], active)
                elif op == "call":
                    self._emit_call(detail, [value for (value,) in values], active)
                elif active is None:
                    self._emit_uniform_control(op, [value for (value,) in values], detail)
                else:
                    self._emit_masked_control(instruction, [value for (value,) in values], active)
                    if op in ("if", "loop") and self._can_deactivate_lanes([instruction]):
                        assert self._mask
                        active = self._mask.value
                        guards.enter_context(self.code.emit_if(active.any()))

    def _get_member_rows(self, op: str, operands: Sequence[Value]) -> list[list[Value]] | None:
        """Return each operand as one row per member, if that avoids a transposition."""
        values = [self._values.get(operand) for operand in operands]
        if op not in ("add", "mul") or not any(isinstance(value, MemberRows) for value in values):
            return None
        rows = []
        for value in values:
            if isinstance(value, MemberRows):
                rows.append(value.rows)
            elif isinstance(value, list) and len(value) > 1 and len({*value}) == 1:
                members = value[0].broadcast_lanes(self.lanes)
                rows.append([members.take_lanes([lane] * len(value)) for lane in range(self.lanes)])
        return rows if len(rows) == len(operands) else None

    def _get_elements(self, value: Value) -> list[Value]:
        if value.constant is None:
            return list(self._values[value])
        return [self.code.make_constant(element) for element in value.constant[:, None]]

    def _emit_expression(
        self, op: str, result: Value, values: list[list[Value]], detail: Any, active: Value | None
    ) -> Iterable[Value]:
        match op:
            case "get":
                return [variable.value for variable in self._variables[detail]]
            case "load":
                return self._layouts[detail].emit_load(values[0][0], result.width, active)
            case "shuffle":
                return [values[0][lane] for lane in detail]
            case "concatenate" | "vector":
                return [element for value in values for element in value]
            case "any":
                per_member = reduce(operator.or_, values[0])
                return [per_member.any() if self._uniform_control else per_member]
            case "uniform" if self._uniform_control:
                return [element.take_lanes(0) for element in values[0]]
            case "uniform":
                return values[0]
        return [
            self._emit_elementwise_op(op, result, operands, detail)
            for operands in zip(*values, strict=True)
        ]

    def _emit_elementwise_op(
        self, op: str, result: Value, operands: Sequence[Value], detail: Any
    ) -> Value:
        code = self.code
        width = max(operand.width for operand in operands)
        operands = [operand.broadcast_lanes(width) for operand in operands]
        if op != "libm":
            return code.emit_instruction(op, *operands, kind=result.kind)
        calls = [
            code.emit_instruction(
                op, *(operand.take_lanes(lane) for operand in operands), detail=detail
            )
            for lane in range(width)
        ]
        return code.concatenate_lanes(calls)

    def _emit_assignment(
        self, source: Variable, elements: list[Value], active: Value | None
    ) -> None:
        for variable, value in zip(self._variables[source], elements, strict=True):
            if active is not None and source in self._uniformity.masked_variables:
                value = self.code.where(active, value, variable.value)
            variable.value = value

    def _emit_call(self, source: IRFunction, arguments: list[Value], active: Value | None) -> None:
        function = self._functions[source]
        arguments = arguments if active is None else [*arguments, active]
        pairs = zip(arguments, function.parameters, strict=True)
        self.code.emit_call(function, *(value.broadcast_lanes(p.width) for value, p in pairs))

    def _emit_uniform_control(self, op: str, operands: list[Value], detail: Any) -> None:
        code = self.code
        if any(operand.width > 1 for operand in operands):
            raise UnsupportedError("a branch condition differs between the ensemble members")
        if op == "if":
            then_block, else_block = detail
            with code.emit_if(operands[0]):
                self._vectorize_block(then_block)
            with code.emit_else():
                self._vectorize_block(else_block)
        elif op == "loop":
            with code.emit_loop():
                self._vectorize_block(detail)
        else:
            code.emit_statement(op, *operands)

    def _emit_masked_control(
        self, instruction: IRInstruction, operands: list[Value], active: Value
    ) -> None:
        code = self.code
        mask = self._mask
        assert mask
        no_lanes = code.as_value(False)
        op = instruction.op
        if op == "if" and self._uniformity.is_varying(instruction.operands[0]):
            remaining = no_lanes
            conditions = operands[0], ~operands[0]
            for condition, block in zip(conditions, instruction.detail, strict=True):
                mask.value = active & condition
                if block:
                    with code.emit_if(mask.value.any()):
                        self._vectorize_block(block)
                remaining = remaining | mask.value
            mask.value = remaining if self._can_deactivate_lanes([instruction]) else active
        elif op == "loop":
            self._emit_masked_loop(instruction, mask, active)
        elif op == "return":
            InterleavedLayout(self._results, self.lanes).emit_store(
                code.as_value(0), operands, active
            )
            mask.value = no_lanes
        elif op == "break" and (exit_mask := self._exit_masks[-1]):
            exit_mask.value = exit_mask.value | active
            mask.value = no_lanes
        else:
            self._emit_uniform_control(op, operands, instruction.detail)

    def _emit_masked_loop(self, loop: IRInstruction, mask: Variable, active: Value) -> None:
        code = self.code
        has_return = _contains_op(loop.detail, "return")
        exit_mask = None
        if has_return or id(loop) in self._uniformity.divergent_loop_ids:
            exit_mask = code.declare_variable(code.as_value(False).broadcast_lanes(self.lanes))
        self._exit_masks.append(exit_mask)
        with code.emit_loop():
            self._vectorize_block(loop.detail)
            if exit_mask:
                code.emit_break_if(~mask.value.any())
        self._exit_masks.pop()
        mask.value = exit_mask.value if exit_mask and has_return else active

    def _can_deactivate_lanes(self, block: list[IRInstruction]) -> bool:
        """Return whether some lanes may skip the code after `block` while others execute it."""
        in_divergent_loop = bool(self._exit_masks and self._exit_masks[-1])
        return _contains_op(block, "return") or (
            in_divergent_loop and _contains_op(block, "break", enter_loops=False)
        )


def _contains_op(block: list[IRInstruction], op: str, enter_loops: bool = True) -> bool:
    return any(instruction.op == op for instruction in walk_instructions(block, enter_loops))


def _count_float_operations(function: IRFunction) -> int:
    return sum(
        result.width
        for op, result, _, _ in walk_instructions(function.body)
        if result is not None
        and result.kind == "float"
        and op not in ("shuffle", "concatenate", "vector")
    )
