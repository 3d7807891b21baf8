"""The intermediate representation (IR): typed SIMD values, memory and structured control flow.

A program is built by running Python. Each operator on a `Value`, and each access through a
`Pointer` or a `Variable`, appends an instruction to the current block of its `CodeBuilder`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type ScalarKind = Literal["float", "int", "bool"]
type Operand = Value | float
type Chunk = tuple[Value | int, int]  # a start index and a length

NUMPY_DTYPES = {"float": np.float64, "int": np.int64, "bool": np.bool_}
MATH_INTRINSICS = {
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "abs": "fabs",
}
"""The operations that both libm and the LLVM intrinsics provide, with their common name."""

_KIND_BY_NUMPY_CODE: dict[str, ScalarKind] = {"f": "float", "i": "int", "b": "bool"}
_PROMOTION_ORDER: tuple[ScalarKind, ...] = ("bool", "int", "float")
_COMPARISONS = ("lt", "le", "eq", "ne")
_CONSTANT_FOLDING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_MAX_INLINED_INSTRUCTIONS = 150  # a larger function gains little from a copy at each call site
_CACHE_LINE_ELEMENTS = 8


def _make_binary_method(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def emit_operator(self: Value, other: Operand) -> Value:
        return self.code.emit_binary(op, *((other, self) if swap else (self, other)))

    return emit_operator


@dataclass(frozen=True, eq=False)
class Value:
    """An immutable vector of `width` lanes of float64, int64 or bool.

    A value with one lane broadcasts against a wider operand. `constant` holds the lanes if they
    are known at compile time.
    """

    code: CodeBuilder
    kind: ScalarKind
    width: int
    name: str = ""
    constant: NDArray[Any] | None = None

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected operators

    __add__ = _make_binary_method("add")
    __radd__ = _make_binary_method("add", swap=True)
    __sub__ = _make_binary_method("sub")
    __rsub__ = _make_binary_method("sub", swap=True)
    __mul__ = _make_binary_method("mul")
    __rmul__ = _make_binary_method("mul", swap=True)
    __truediv__ = _make_binary_method("div")
    __rtruediv__ = _make_binary_method("div", swap=True)
    __and__ = _make_binary_method("and")
    __or__ = _make_binary_method("or")
    __xor__ = _make_binary_method("xor")
    __lshift__ = _make_binary_method("shl")
    __rshift__ = _make_binary_method("shr")
    __lt__ = _make_binary_method("lt")
    __gt__ = _make_binary_method("lt", swap=True)
    __le__ = _make_binary_method("le")
    __ge__ = _make_binary_method("le", swap=True)
    # Named as in torch. `==` stays the identity comparison, because values are dict keys.
    eq = _make_binary_method("eq")
    ne = _make_binary_method("ne")

    def __neg__(self) -> Value:
        return self.code.emit_instruction("neg", self) if self.kind == "float" else 0 - self

    def __abs__(self) -> Value:
        return (
            self.code.emit_instruction("abs", self)
            if self.kind == "float"
            else self.clamp_min(-self)
        )

    def __invert__(self) -> Value:
        return self ^ (True if self.kind == "bool" else -1)

    def __bool__(self) -> bool:
        raise TypeError("an IR value is unknown at compile time: branch with CodeBuilder.emit_if")

    def clamp_min(self, bound: Operand) -> Value:
        """Return max(self, bound). A NaN in `self` propagates."""
        return self.code.where(self < bound, bound, self)

    def clamp_max(self, bound: Operand) -> Value:
        """Return min(self, bound). A NaN in `self` propagates."""
        return self.code.where(self > bound, bound, self)

    def to(self, kind: ScalarKind) -> Value:
        """Convert numerically to `kind`."""
        if kind == self.kind:
            return self
        if self.constant is not None and self.kind != "float":
            return self.code.make_constant(self.constant.astype(NUMPY_DTYPES[kind]))
        return (
            self.ne(0) if kind == "bool" else self.code.emit_instruction("convert", self, kind=kind)
        )

    def bitcast(self, kind: ScalarKind) -> Value:
        """Reinterpret the bits of each lane as `kind`."""
        return self.code.emit_instruction("bitcast", self, kind=kind)

    def take_lanes(self, lanes: Any) -> Value:
        """Return the lanes at the compile-time indices `lanes`, in that order."""
        lanes = np.asarray(lanes).ravel()
        if np.array_equal(lanes, np.arange(self.width)):
            return self
        if self.constant is not None:
            return self.code.make_constant(self.constant[lanes])
        return self.code.emit_instruction("shuffle", self, width=len(lanes), detail=lanes)

    def broadcast_lanes(self, width: int) -> Value:
        """Repeat a single lane `width` times. A value of that width is returned unchanged."""
        return self if self.width == width else self.take_lanes(np.zeros(width, int))

    def reduce_lanes(
        self,
        combine: Callable[[Value, Value], Value],
        shape: tuple[int, ...] = (-1,),
        axis: int = 0,
    ) -> Value:
        """Reduce over `axis` of the lanes viewed as `shape`, by halving to minimize shuffles."""
        lanes = np.arange(self.width).reshape(shape)
        half = lanes.shape[axis] // 2
        if not half:
            return self
        low, high, remainder = np.split(lanes, [half, 2 * half], axis)
        halved = combine(self.take_lanes(low), self.take_lanes(high))
        reduced = halved.reduce_lanes(combine, low.shape, axis)
        return combine(reduced, self.take_lanes(remainder)) if remainder.size else reduced

    def any(self) -> Value:
        """Return the OR of all lanes, and of all members after `vectorize_with_uniform_control`."""
        return self.code.emit_instruction("any", self, width=1)

    def assume_uniform(self) -> Value:
        """Return `self`, declared equal for all members under `vectorize_with_uniform_control`."""
        return self.code.emit_instruction("uniform", self)


@dataclass(eq=False)
class Buffer:
    """Memory that the caller passes in, or that is local to a function. Booleans are integers."""

    code: CodeBuilder
    name: str
    kind: ScalarKind
    size: int = 0

    def allocate_elements(self, size: int) -> Pointer:
        """Append `size` elements, aligned to a cache line if they can fill one."""
        start = self.size
        if size >= _CACHE_LINE_ELEMENTS:
            start += -start % _CACHE_LINE_ELEMENTS
        self.size = start + size
        return Pointer(self, start)


@dataclass(eq=False)
class Pointer:
    """An offset into a buffer. Indexing emits a load or a store, and `value` is element 0."""

    buffer: Buffer
    offset: Value | int = 0

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(self.buffer, self.offset + offset)

    def __getitem__(self, index: Value | int) -> Value:
        return self.load(index, 1)

    def load(self, index: Value | int, width: int) -> Value:
        """Load `width` consecutive elements, starting at `index`."""
        code = self.buffer.code
        address = code.as_value(self.offset + index)
        return code.emit_instruction(
            "load", address, kind=self.buffer.kind, width=width, detail=self.buffer
        )

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        """Store all lanes of `value` consecutively, starting at `index`."""
        code = self.buffer.code
        address = code.as_value(self.offset + index)
        converted = code.as_value(value).to(self.buffer.kind)
        code.emit_statement("store", address, converted, detail=self.buffer)

    @property
    def value(self) -> Value:
        return self[0]

    @value.setter
    def value(self, value: Operand) -> None:
        self[0] = value


@dataclass(eq=False)
class Variable:
    """A mutable local that carries a value across loop iterations or out of a branch."""

    slot: Value

    @property
    def value(self) -> Value:
        return self.slot.code.emit_instruction(
            "get", kind=self.slot.kind, width=self.slot.width, detail=self
        )

    @value.setter
    def value(self, value: Operand) -> None:
        code = self.slot.code
        converted = code.as_value(value).to(self.slot.kind).broadcast_lanes(self.slot.width)
        code.emit_statement("set", converted, detail=self)


class IRInstruction(NamedTuple):
    """One operation. A statement has no `result`.

    `detail` is the compile-time argument: the two blocks of "if", the body of "loop", the buffer
    of "load" and "store", the variable of "get" and "set", the lane indices of "shuffle", the
    callee of "call", or the function name of "libm".
    """

    op: str
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any


def walk_instructions(
    block: list[IRInstruction], enter_loops: bool = True
) -> Iterator[IRInstruction]:
    """Yield each instruction in pre-order, including those in branches and, by default, loops."""
    for instruction in block:
        yield instruction
        if instruction.op == "if":
            for branch in instruction.detail:
                yield from walk_instructions(branch, enter_loops)
        elif instruction.op == "loop" and enter_loops:
            yield from walk_instructions(instruction.detail)


@dataclass(eq=False)
class IRFunction:
    """A function of all shared buffers and then `parameters`. If `exported`, it returns an int."""

    name: str
    parameters: list[Value]
    exported: bool
    body: list[IRInstruction] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    instruction_count: int = 0
    operation_count: int = 0  # scalar operations per call; a dynamic loop counts once

    @property
    def is_inlined(self) -> bool:
        return self.instruction_count <= _MAX_INLINED_INSTRUCTIONS


class CodeBuilder:
    """Builds and holds one IR program.

    Args:
        width: The preferred maximum number of lanes in a value. 1 keeps every tensor in memory.
        inline_math: If False, every elementary function calls libm, which also suits float32.
    """

    def __init__(self, width: int, inline_math: bool = True) -> None:
        self.width = width
        self.inline_math = inline_math
        self.shared_buffers: list[Buffer] = []
        self.tables: dict[Buffer, NDArray[Any]] = {}
        self.functions: list[IRFunction] = []
        self.block: list[IRInstruction] = []
        self._function_stack: list[IRFunction] = []
        self._trip_count = 1  # the product over the open loops of known length
        self._names = (f"v{number}" for number in count())

    # Values

    def make_constant(self, lanes: NDArray[Any]) -> Value:
        """Return a compile-time constant with the flattened elements of `lanes`."""
        kind = _KIND_BY_NUMPY_CODE[lanes.dtype.kind]
        return Value(self, kind, lanes.size, constant=lanes.ravel())

    def as_value(self, operand: Operand) -> Value:
        """Return a `Value` unchanged, and a Python number as a constant."""
        return operand if isinstance(operand, Value) else self.make_constant(np.array(operand))

    def emit_instruction(
        self,
        op: str,
        *operands: Value,
        kind: ScalarKind | None = None,
        width: int = 0,
        detail: Any = None,
    ) -> Value:
        """Append an instruction whose result has, by default, the type of the last operand."""
        result = Value(
            self, kind or operands[-1].kind, width or operands[-1].width, next(self._names)
        )
        self._append_instruction(IRInstruction(op, result, operands, detail))
        return result

    def emit_statement(self, op: str, *operands: Value, detail: Any = None) -> None:
        """Append an instruction that has no result."""
        self._append_instruction(IRInstruction(op, None, operands, detail))

    def emit_binary(self, op: str, left: Operand, right: Operand) -> Value:
        """Append a binary operation. Integers are constant-folded, so that indices stay static."""
        a, b = self.promote_operands(left, right)
        if a.kind == "int" and op in _CONSTANT_FOLDING:
            if a.constant is not None and b.constant is not None:
                return self.make_constant(_CONSTANT_FOLDING[op](a.constant, b.constant))
            identity = int(op == "mul")
            if b.constant is not None and (b.constant == identity).all():
                return a
        return self.emit_instruction(op, a, b, kind="bool" if op in _COMPARISONS else None)

    def where(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Select lane by lane, as `torch.where` does."""
        a, b = self.promote_operands(if_true, if_false)
        width = max(a.width, condition.width)
        return self.emit_instruction(
            "select",
            condition.broadcast_lanes(width),
            a.broadcast_lanes(width),
            b.broadcast_lanes(width),
        )

    def promote_operands(self, *operands: Operand) -> list[Value]:
        """Convert the operands to a common kind and width."""
        values = [self.as_value(operand) for operand in operands]
        kind = max((value.kind for value in values), key=_PROMOTION_ORDER.index)
        width = max(value.width for value in values)
        return [value.to(kind).broadcast_lanes(width) for value in values]

    def concatenate_lanes(self, values: Sequence[Value]) -> Value:
        """Return one value with the lanes of all `values`, in order."""
        if len(values) == 1:
            return values[0]
        constants = [value.constant for value in values if value.constant is not None]
        if len(constants) == len(values):
            return self.make_constant(np.concatenate(constants))
        width = sum(value.width for value in values)
        if width == len(values):
            return self.emit_instruction("vector", *values, width=width)
        half = len(values) // 2
        low = self.concatenate_lanes(values[:half])
        high = self.concatenate_lanes(values[half:])
        return self.emit_instruction("concatenate", low, high, width=width)

    # Memory

    def add_shared_buffer(self, name: str, kind: ScalarKind) -> Buffer:
        """Declare a buffer that the caller passes in. It must not alias any other."""
        self.shared_buffers.append(Buffer(self, name, kind))
        return self.shared_buffers[-1]

    def allocate_stack_array(self, kind: ScalarKind, size: int) -> Pointer:
        """Allocate `size` elements on the stack of the current function."""
        buffer = Buffer(self, next(self._names), "int" if kind == "bool" else kind, size)
        self._function_stack[-1].buffers.append(buffer)
        return Pointer(buffer)

    def add_constant_table(self, elements: NDArray[Any]) -> Pointer:
        """Embed `elements` in the program as a read-only array."""
        elements = elements.astype(np.int64) if elements.dtype == bool else elements
        kind = _KIND_BY_NUMPY_CODE[elements.dtype.kind]
        buffer = Buffer(self, next(self._names), kind, elements.size)
        self.tables[buffer] = elements
        return Pointer(buffer)

    def declare_variable(self, initial: Operand) -> Variable:
        """Declare a variable with the type and value of `initial`."""
        value = self.as_value(initial)
        variable = Variable(Value(self, value.kind, value.width, next(self._names)))
        self._function_stack[-1].variables.append(variable)
        variable.value = value
        return variable

    # Control flow

    @contextmanager
    def define_function(
        self, name: str, *kinds: ScalarKind, exported: bool = False
    ) -> Iterator[IRFunction]:
        """Emit the context's body into a new function with scalar parameters of `kinds`."""
        parameters = [Value(self, kind, 1, next(self._names)) for kind in kinds]
        unique_name = f"{name}_{next(self._names)}"
        function = IRFunction(name if exported else unique_name, parameters, exported)
        self._function_stack.append(function)
        with self.use_block(function.body):
            yield function
        self.functions.append(self._function_stack.pop())

    def emit_call(self, function: IRFunction, *arguments: Operand) -> None:
        """Call a function that is not exported."""
        converted = [
            self.as_value(argument).to(parameter.kind)
            for argument, parameter in zip(arguments, function.parameters, strict=True)
        ]
        self.emit_statement("call", *converted, detail=function)
        caller = self._function_stack[-1]
        caller.operation_count += self._trip_count * function.operation_count
        if function.is_inlined:
            caller.instruction_count += function.instruction_count

    def emit_return(self, status: Value | int) -> None:
        """Return `status` from an exported function."""
        self.emit_statement("return", self.as_value(status))

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        """Emit the context's body as a branch on the scalar `condition`."""
        then_block: list[IRInstruction] = []
        with self.use_block(then_block):
            yield
        self.emit_statement("if", condition, detail=(then_block, []))

    @contextmanager
    def emit_else(self) -> Iterator[None]:
        """Emit the context's body as the else branch of the preceding `emit_if`."""
        assert self.block[-1].op == "if"
        _, else_block = self.block[-1].detail
        with self.use_block(else_block):
            yield

    @contextmanager
    def emit_loop(self) -> Iterator[None]:
        """Emit the context's body as a loop that runs until a break or a return."""
        body: list[IRInstruction] = []
        with self.use_block(body):
            yield
        self.emit_statement("loop", detail=body)

    def emit_break_if(self, condition: Value) -> None:
        """Exit the innermost loop if `condition` holds."""
        with self.emit_if(condition):
            self.emit_statement("break")

    def emit_range(self, stop: Value | int, step: int = 1) -> Iterator[Value | int]:
        """Emit a counted loop: the body of `for i in code.emit_range(n)` runs once in Python."""
        if isinstance(stop, int) and stop <= step:
            yield from range(0, stop, step)
            return
        counter = self.declare_variable(0)
        outer_trip_count = self._trip_count
        if isinstance(stop, int):
            self._trip_count *= stop // step
        with self.emit_loop():
            index = counter.value
            self.emit_break_if(index >= stop)
            yield index
            counter.value = index + step
        self._trip_count = outer_trip_count

    def iterate_chunks(self, size: int, chunk_size: int = 0) -> Iterator[Chunk]:
        """Emit a loop over `size` elements in chunks, and then the shorter remainder."""
        chunk_size = chunk_size or (size if size <= self.width else max(self.width // 2, 1))
        remainder = size % chunk_size
        for start in self.emit_range(size - remainder, chunk_size):
            yield start, chunk_size
        if remainder:
            yield size - remainder, remainder

    @contextmanager
    def use_block(self, block: list[IRInstruction]) -> Iterator[None]:
        """Append instructions to `block` within the context."""
        outer_block = self.block
        self.block = block
        try:
            yield
        finally:
            self.block = outer_block

    def _append_instruction(self, instruction: IRInstruction) -> None:
        self.block.append(instruction)
        function = self._function_stack[-1]
        function.instruction_count += instruction.op != "shuffle"
        function.operation_count += self._trip_count * getattr(instruction.result, "width", 1)
