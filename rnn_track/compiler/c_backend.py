"""Translate the IR to C99 or CUDA. The output needs only <math.h>, and does not use the heap."""

import math
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rnn_track.compiler.ir import (
    MATH_INTRINSICS,
    Buffer,
    CodeBuilder,
    IRFunction,
    IRInstruction,
    ScalarKind,
    Value,
    walk_instructions,
)
from rnn_track.compiler.legalize import legalize_function

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_WRAPPING_OPS = ("add", "sub", "mul", "shl")  # done unsigned: signed overflow is undefined in C
_FLOAT32_MAX = 3.4e38
_FLOAT32_MIN_SUBNORMAL = 1e-45


def generate_c(
    code: CodeBuilder,
    float_type: str = "double",
    interleaved: Collection[str] = (),
    read_only: Collection[str] = (),
    cuda: bool = False,
) -> str:
    """Return static C functions whose parameters are the shared buffers, then the IR parameters.

    Args:
        code: The program.
        float_type: "double", or "float" for a program built with `inline_math=False`.
        interleaved: The names of the buffers whose elements have the stride `members`, which
            becomes the first parameter of each function.
        read_only: The names of the buffers to declare `const`, so that they can be in ROM.
        cuda: Whether to emit device functions. Large ones are `__noinline__`: inlined into every
            stage, they spill registers and take much longer to compile. Loops are not unrolled,
            which would take NVRTC ten times as long.
    """
    return _CPrinter(code, float_type, interleaved, read_only, cuda).format_module()


def generate_c_array(
    code: CodeBuilder,
    name: str,
    kind: ScalarKind,
    numbers: Iterable[Any],
    float_type: str = "double",
) -> str:
    """Return the definition of a constant array. A 0 is appended, since C has no empty arrays."""
    printer = _CPrinter(code, float_type)
    items = ", ".join(printer.format_literal(number, kind) for number in [*numbers, 0])
    body = textwrap.fill(
        items, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
    return f"static const {printer.types[kind]} {name}[] = {{\n{body}\n}};\n"


def generate_bitcast_helpers(qualifier: str) -> str:
    """Return the C functions for `Value.bitcast`, which the inlined elementary functions use."""
    union = "union { double real; long long bits; } u;"
    return f"""\
{qualifier} long long bits_as_int(double x) {{ {union} u.real = x; return u.bits; }}
{qualifier} double bits_as_float(long long x) {{ {union} u.bits = x; return u.real; }}
"""


class _CPrinter:
    def __init__(
        self,
        code: CodeBuilder,
        float_type: str,
        interleaved: Collection[str] = (),
        read_only: Collection[str] = (),
        cuda: bool = False,
    ) -> None:
        self.code = code
        self.interleaved = interleaved
        self.read_only = read_only
        self.cuda = cuda
        self.qualifier = "static __device__" if cuda else "static"
        self.types: dict[ScalarKind, str] = {"float": float_type, "int": "long long", "bool": "int"}
        self.is_float32 = float_type == "float"
        self.float_suffix = "f" if self.is_float32 else ""
        self.live: set[Any] = set()

    def format_module(self) -> str:
        functions = {function: legalize_function(function, 1) for function in self.code.functions}
        self.live = _find_live_items(functions)
        lines = []
        for table, elements in self.code.tables.items():
            if table in self.live:
                items = ", ".join(self.format_literal(element, table.kind) for element in elements)
                declaration = f"{self.qualifier} const {self.types[table.kind]} {table.name}[]"
                lines.append(f"{declaration} = {{{items}}};")
        for original, function in functions.items():
            if original in self.live:
                lines += self.format_function(function)
        return "\n".join(lines) + "\n"

    def format_function(self, function: IRFunction) -> Iterator[str]:
        declarations = {"members": "long long members"} if self.interleaved else {}
        restrict = "__restrict__ " if self.cuda else ""
        for buffer in self.code.shared_buffers:
            const = "const " if buffer.name in self.read_only else ""
            declarations[buffer.name] = f"{const}{self.types[buffer.kind]} *{restrict}{buffer.name}"
        for parameter in function.parameters:
            declarations[parameter.name] = f"{self.types[parameter.kind]} {parameter.name}"
        return_type = "long long" if function.exported else "void"
        noinline = "__noinline__ " if self.cuda and not function.is_inlined else ""
        signature = f"{return_type} {function.name}({', '.join(declarations.values())})"
        yield f"\n{self.qualifier} {noinline}{signature} {{"
        yield "  " + " ".join(f"(void){name};" for name in declarations)
        for variable in function.variables:
            if variable in self.live:
                yield f"  {self.types[variable.slot.kind]} {variable.slot.name} = 0;"
        for buffer in function.buffers:
            if buffer in self.live:
                yield f"  {self.types[buffer.kind]} {buffer.name}[{max(buffer.size, 1)}] = {{0}};"
        yield from self.format_block(function.body)
        yield "  return 0;\n}" if function.exported else "}"

    def format_block(self, block: list[IRInstruction]) -> Iterator[str]:
        for op, result, operands, detail in block:
            names = [self.format_operand(operand) for operand in operands]
            if result is not None and result in self.live:
                expression = self.format_expression(op, result, operands, names, detail)
                yield f"  const {self.types[result.kind]} {result.name} = {expression};"
            elif result is None and (op not in ("store", "set") or detail in self.live):
                yield from (f"  {line}" for line in self.format_statement(op, names, detail))

    def format_statement(self, op: str, names: list[str], detail: Any) -> list[str]:
        match op:
            case "store":
                index, value = names
                return [f"{self.format_element(detail, index)} = {value};"]
            case "set":
                return [f"{detail.slot.name} = {names[0]};"]
            case "call":
                arguments = ["members"] if self.interleaved else []
                arguments += [buffer.name for buffer in self.code.shared_buffers]
                return [f"{detail.name}({', '.join(arguments + names)});"]
            case "if":
                then_lines, else_lines = (list(self.format_block(block)) for block in detail)
                else_lines = ["} else {", *else_lines] if else_lines else []
                return [f"if ({names[0]}) {{", *then_lines, *else_lines, "}"]
            case "loop":
                pragma = ["#pragma unroll 1"] if self.cuda else []
                return [*pragma, "for (;;) {", *self.format_block(detail), "}"]
        return [" ".join([op, *names]) + ";"]  # break, return

    def format_expression(
        self, op: str, result: Value, operands: tuple[Value, ...], names: list[str], detail: Any
    ) -> str:
        if op == "get":
            return detail.slot.name
        x = names[0]
        operand_kind = operands[0].kind
        result_type = self.types[result.kind]
        if op in MATH_INTRINSICS or op == "libm":
            return f"{MATH_INTRINSICS.get(op, detail)}{self.float_suffix}({', '.join(names)})"
        match op:
            case "load":
                return self.format_element(detail, x)
            case "any" | "uniform":
                return x
            case "neg":
                return f"-{x}"
            case "select":
                return f"{x} ? {names[1]} : {names[2]}"
            case "round_to_float32":
                return f"(float){x}"
            case "bitcast":
                return f"bits_as_{result.kind}({x})"
            case "convert" if operand_kind == "float":  # saturating: out of range is undefined
                limit = f"9e18{self.float_suffix}"
                clamped = f"{x} > {limit} ? {limit} : {x} < -{limit} ? -{limit} : {x}"
                return f"{x} != {x} ? 0 : ({result_type})({clamped})"
            case "convert":
                return f"({result_type}){x}"
        if operand_kind == "int" and op in _WRAPPING_OPS:
            return f"({result_type})((unsigned {result_type}){x} {_OPERATORS[op]} {names[1]})"
        return f"{x} {_OPERATORS[op]} {names[1]}"

    def format_element(self, buffer: Buffer, index: str) -> str:
        stride = " * members" if buffer.name in self.interleaved else ""
        return f"{buffer.name}[{index}{stride}]"

    def format_operand(self, value: Value) -> str:
        if value.constant is None:
            return value.name
        return self.format_literal(value.constant[0], value.kind)

    def format_literal(self, number: Any, kind: ScalarKind) -> str:
        if kind != "float":
            text = "-9223372036854775807LL - 1" if number == -(2**63) else f"{int(number)}LL"
        elif math.isnan(number):
            text = "NAN"
        elif abs(number) > (_FLOAT32_MAX if self.is_float32 else sys.float_info.max):
            text = "-INFINITY" if number < 0 else "INFINITY"
        else:
            underflows = self.is_float32 and abs(number) < _FLOAT32_MIN_SUBNORMAL
            text = repr(0.0 if underflows else float(number)) + self.float_suffix
        return f"({text})" if text.startswith("-") else text


def _find_live_items(functions: dict[IRFunction, IRFunction]) -> set[Any]:
    """Return the live functions, values, variables and buffers. C compilers warn about dead ones.

    `functions` maps each function to its legalized form.
    """
    live: set[Any] = {function for function in functions if function.exported}
    local_buffers = {buffer for function in functions.values() for buffer in function.buffers}
    previous_count = 0
    while previous_count < len(live):
        previous_count = len(live)
        for original in reversed(functions):
            if original not in live:
                continue
            instructions = list(walk_instructions(functions[original].body))
            for op, result, operands, detail in reversed(instructions):
                if result is not None:
                    is_live = result in live
                elif op == "set" or (op == "store" and detail in local_buffers):
                    is_live = detail in live
                else:
                    is_live = True
                if is_live:
                    live.update(operands)
                    if op in ("load", "store", "get", "call"):
                        live.add(detail)
    return live
