"""Translate the IR to LLVM assembly."""

import struct
from collections.abc import Iterable
from itertools import count
from typing import Any

from rnn_track.compiler.ir import (
    MATH_INTRINSICS,
    Buffer,
    CodeBuilder,
    IRFunction,
    IRInstruction,
    ScalarKind,
    Value,
)
from rnn_track.compiler.legalize import legalize_function

_SCALAR_TYPES = {"float": "double", "int": "i64", "bool": "i1"}
_INTRINSIC_SUFFIXES = {"float": "f64", "int": "i64", "bool": "i1"}

# "contract" allows fused multiply-adds and nothing else: NaN and infinity keep their semantics.
_FLOAT_OPCODES = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INT_OPCODES = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    "shr": "ashr",
    "div": "sdiv",
    "lt": "icmp slt",
    "le": "icmp sle",
    "eq": "icmp eq",
    "ne": "icmp ne",
}
_BINARY_OPCODES = {
    "float": _FLOAT_OPCODES,
    "int": _INT_OPCODES,
    "bool": _INT_OPCODES | {"lt": "icmp ult", "le": "icmp ule"},
}
_CONVERSION_OPCODES = {
    ("int", "float"): "sitofp",
    ("bool", "float"): "uitofp",
    ("bool", "int"): "zext",
}


def generate_llvm(code: CodeBuilder, register_width: int, triple: str) -> str:
    """Return an LLVM module for the target `triple`, with `register_width` lanes per register."""
    # Stack probes make an overflow hit the guard page. On Windows LLVM always emits them, as calls
    # of `__chkstk`, and would read "inline-asm" as the name of another function to call.
    probe_attribute = "" if "windows" in triple else '"probe-stack"="inline-asm"'
    return _LLVMPrinter(code, probe_attribute).format_module(register_width)


def _format_type(value: Value) -> str:
    scalar_type = _SCALAR_TYPES[value.kind]
    return scalar_type if value.width == 1 else f"<{value.width} x {scalar_type}>"


def _format_intrinsic_suffix(value: Value) -> str:
    return ("" if value.width == 1 else f"v{value.width}") + _INTRINSIC_SUFFIXES[value.kind]


def _format_literal(number: Any, kind: ScalarKind) -> str:
    return f"0x{struct.pack('>d', number).hex()}" if kind == "float" else str(int(number))


def _format_typed_literals(numbers: Iterable[Any], kind: ScalarKind) -> str:
    return ", ".join(f"{_SCALAR_TYPES[kind]} {_format_literal(number, kind)}" for number in numbers)


def _format_operand(value: Value) -> str:
    if value.constant is None:
        return f"%{value.name}"
    lanes = value.constant
    if value.width == 1:
        return _format_literal(lanes[0], value.kind)
    if lanes.tobytes() == lanes[:1].tobytes() * value.width:
        return f"splat ({_format_typed_literals(lanes[:1], value.kind)})"
    return f"<{_format_typed_literals(lanes, value.kind)}>"


def _format_typed_operands(*values: Value) -> str:
    return ", ".join(f"{_format_type(value)} {_format_operand(value)}" for value in values)


def _format_shuffle_mask(lanes: Iterable[int]) -> str:
    items = [f"i32 {lane}" if lane >= 0 else "i32 poison" for lane in lanes]
    return f"<{len(items)} x i32> <{', '.join(items)}>"


class _LLVMPrinter:
    """`write_*` appends lines. `format_*` returns text, and may first append temporaries."""

    def __init__(self, code: CodeBuilder, probe_attribute: str) -> None:
        self.code = code
        self.probe_attribute = probe_attribute
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.loop_exit_labels: list[str] = []
        self.name_counter = count()

    def format_module(self, register_width: int) -> str:
        for table, elements in self.code.tables.items():
            array_type = f"[{len(elements)} x {_SCALAR_TYPES[table.kind]}]"
            items = _format_typed_literals(elements, table.kind)
            self.lines.append(f"@{table.name} = private constant {array_type} [{items}]")
        for function in self.code.functions:
            self.write_function(legalize_function(function, register_width))
        return "\n".join(self.lines + sorted(self.declarations))

    def write_function(self, function: IRFunction) -> None:
        parameters = []
        for buffer in self.code.shared_buffers:
            # A known size lets LLVM hoist loads out of loops.
            size_attribute = f"dereferenceable({8 * buffer.size})" if buffer.size else ""
            parameters.append(f"ptr noalias align 8 {size_attribute} %{buffer.name}")
        parameters += map(_format_typed_operands, function.parameters)
        prefix = "i64" if function.exported else "internal fastcc void"
        inline = "alwaysinline" if function.is_inlined and not function.exported else "noinline"
        self.lines.append(
            f"define {prefix} @{function.name}({', '.join(parameters)}) {inline} nounwind "
            f'"min-legal-vector-width"="512" {self.probe_attribute} {{'
        )
        for variable in function.variables:
            self.lines.append(f"%{variable.slot.name} = alloca {_format_type(variable.slot)}")
        for buffer in function.buffers:
            self.lines.append(f"%{buffer.name} = alloca [{buffer.size} x i64], align 64")
        self.write_block(function.body)
        self.lines.append("ret i64 0\n}" if function.exported else "ret void\n}")

    def write_block(self, block: list[IRInstruction]) -> None:
        for op, result, operands, detail in block:
            if result is None:
                self.write_statement(op, operands, detail)
            else:
                expression = self.format_expression(op, result, operands, detail)
                self.lines.append(f"%{result.name} = {expression}")

    def write_statement(self, op: str, operands: tuple[Value, ...], detail: Any) -> None:
        write_line = self.lines.append
        label = f"b{next(self.name_counter)}"
        match op:
            case "store":
                index, value = operands
                address = self.format_address(detail, index)
                write_line(f"store {_format_typed_operands(value)}, {address}, align 8")
            case "set":
                write_line(f"store {_format_typed_operands(*operands)}, ptr %{detail.slot.name}")
            case "call":
                arguments = [f"ptr %{buffer.name}" for buffer in self.code.shared_buffers]
                arguments += map(_format_typed_operands, operands)
                write_line(f"call fastcc void @{detail.name}({', '.join(arguments)})")
            case "if":
                condition = _format_typed_operands(*operands)
                write_line(f"br {condition}, label %{label}.then, label %{label}.else")
                for branch, block in zip(("then", "else"), detail, strict=True):
                    write_line(f"{label}.{branch}:")
                    self.write_block(block)
                    write_line(f"br label %{label}")
                write_line(f"{label}:")
            case "loop":
                write_line(f"br label %{label}.again\n{label}.again:")
                self.loop_exit_labels.append(label)
                self.write_block(detail)
                write_line(f"br label %{label}.again\n{self.loop_exit_labels.pop()}:")
            case "break":
                write_line(f"br label %{self.loop_exit_labels[-1]}\n{label}:")
            case "return":
                write_line(f"ret {_format_typed_operands(*operands)}\n{label}:")

    def format_expression(
        self, op: str, result: Value, operands: tuple[Value, ...], detail: Any
    ) -> str:
        if op == "get":
            return f"load {_format_type(result)}, ptr %{detail.slot.name}"
        first = operands[0]
        if op in MATH_INTRINSICS:
            name = f"llvm.{MATH_INTRINSICS[op]}.{_format_intrinsic_suffix(result)}"
            return self.format_call(name, result, operands)
        match op:
            case "load":
                return f"load {_format_type(result)}, {self.format_address(detail, first)}, align 8"
            case "neg":
                return f"fneg {_format_typed_operands(first)}"
            case "select":
                return f"select {_format_typed_operands(*operands)}"
            case "libm":
                return self.format_call(detail, result, operands)
            case "any" | "uniform" if first.width == 1:
                return f"bitcast {_format_typed_operands(first)} to {_format_type(first)}"
            case "any":
                name = f"llvm.vector.reduce.or.{_format_intrinsic_suffix(first)}"
                return self.format_call(name, result, operands)
            case "bitcast":
                return f"bitcast {_format_typed_operands(first)} to {_format_type(result)}"
            case "convert" if first.kind == "float":  # saturating, because NaN would be undefined
                suffixes = ".".join(map(_format_intrinsic_suffix, (result, first)))
                return self.format_call(f"llvm.fptosi.sat.{suffixes}", result, operands)
            case "convert":
                opcode = _CONVERSION_OPCODES[first.kind, result.kind]
                return f"{opcode} {_format_typed_operands(first)} to {_format_type(result)}"
            case "round_to_float32":
                float32_type = _format_type(first).replace("double", "float")
                rounded = self.write_temporary(
                    f"fptrunc {_format_typed_operands(first)} to {float32_type}"
                )
                return f"fpext {float32_type} {rounded} to {_format_type(first)}"
            case "shuffle" if result.width == 1:
                return f"extractelement {_format_typed_operands(first)}, i32 {detail[0]}"
            case "shuffle":
                return self.format_shuffle(first, detail)
            case "vector":
                return self.format_vector(operands)
            case "blend":
                width = max(value.width for value in operands)
                padded = [self.format_padded_vector(value, width) for value in operands]
                return f"shufflevector {', '.join(padded)}, {_format_shuffle_mask(detail)}"
        opcode = _BINARY_OPCODES[first.kind][op]
        return f"{opcode} {_format_typed_operands(first)}, {_format_operand(operands[1])}"

    def write_temporary(self, expression: str) -> str:
        """Assign `expression` to a new register, and return the register's name."""
        name = f"%t{next(self.name_counter)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def format_address(self, buffer: Buffer, index: Value) -> str:
        base = f"@{buffer.name}" if buffer in self.code.tables else f"%{buffer.name}"
        expression = f"getelementptr inbounds i64, ptr {base}, {_format_typed_operands(index)}"
        return f"ptr {self.write_temporary(expression)}"

    def format_call(self, name: str, result: Value, operands: tuple[Value, ...]) -> str:
        callee = f"{_format_type(result)} @{name}"
        types = ", ".join(map(_format_type, operands))
        self.declarations.add(f"declare {callee}({types}) nounwind willreturn memory(none)")
        return f"call {callee}({_format_typed_operands(*operands)})"

    def format_vector(self, scalars: tuple[Value, ...]) -> str:
        insert = f"insertelement <{len(scalars)} x {_SCALAR_TYPES[scalars[0].kind]}>"
        expression = f"{insert} poison, {_format_typed_operands(scalars[0])}, i32 0"
        for lane, scalar in enumerate(scalars[1:], 1):
            previous = self.write_temporary(expression)
            expression = f"{insert} {previous}, {_format_typed_operands(scalar)}, i32 {lane}"
        return expression

    def format_shuffle(self, value: Value, lanes: Iterable[int]) -> str:
        vector_type = f"<{value.width} x {_SCALAR_TYPES[value.kind]}>"
        if value.width == 1:
            name = self.write_temporary(self.format_vector((value,)))
        else:
            name = _format_operand(value)
        mask = _format_shuffle_mask(lanes)
        return f"shufflevector {vector_type} {name}, {vector_type} poison, {mask}"

    def format_padded_vector(self, value: Value, width: int) -> str:
        if value.width == width > 1:
            return _format_typed_operands(value)
        lanes = [lane if lane < value.width else -1 for lane in range(width)]
        name = self.write_temporary(self.format_shuffle(value, lanes))
        return f"<{width} x {_SCALAR_TYPES[value.kind]}> {name}"
