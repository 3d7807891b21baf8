"""The generator of the native interpreter, which runs any diagram from the traced blocks.

Every signal is a SIMD vector of LANES numbers, one for each set of parameter values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rnn_track.compiler.ir import CodeBuilder, IRFunction, Pointer, Value, Variable
from rnn_track.compiler.loops import LoopEmitter, make_full_coordinates
from rnn_track.compiler.lower import GraphLowering
from rnn_track.compiler.tensors import RegisterStorage, StridedTensor
from rnn_track.compiler.trace_cache import trace_with_cache
from rnn_track.sysid.modular.blocks import BLOCKS, DiagramBlock, SummingJunction, Tensors

LANES = 8
OPERATIONS = ("input", "store", "load", "add", "probe", *BLOCKS)

# The columns of an instruction's row. From MODE_COLUMN on, they are indices into `values`.
OPCODE_COLUMN = 0
OPERAND_COLUMN = 1  # a cell, a column of `u` or a delay line
MODE_COLUMN = 2
INITIAL_OFFSET_COLUMN = 3  # the first of the node's offsets
PARAMETER_COLUMN = 4  # the first of up to four parameters
ROW_SIZE = 8

CELL_SIZE = 20 * LANES  # the memory of each instruction: its state, then its coefficients
_COEFFICIENT_OFFSET = 4 * LANES

# The integers that describe a call. The records' boundaries follow them.
HEADER_FIELDS = (
    "instruction_count",
    "column_count",
    "delay_line_length",
    "record_count",
    "estimated_record_count",
    "unknown_count",
    "linear_term_count",
    "iterations",
)

type _EmitFunction = Callable[..., list[Value]]


class _TracedBlock(NamedTuple):
    """The emitters of one block's equations."""

    emit_initialization: _EmitFunction  # (x, mode, parameters, offsets) → (coefficients, state)
    emit_step: _EmitFunction  # (x, coefficients, state) → (y, state)
    coefficient_count: int
    state_size: int


class InterpreterEmitter:
    """Emits `simulate(offset)`, which writes every sample's output to `outputs` from `offset` on.

    `values` holds a vector for each parameter, after a vector of zeros. Only the first
    `estimated_record_count` records have initial offsets, and the others start at rest. The length
    of a delay line is a power of two.
    """

    def __init__(self, code: CodeBuilder):
        self.code = code
        self.loops = LoopEmitter(code, accumulator_lanes=code.width)
        self.header = Pointer(code.add_shared_buffer("header", "int"))
        self.program = Pointer(code.add_shared_buffer("program", "int"))
        self.u = self.declare_float_buffer("u")
        self.values = self.declare_float_buffer("values")
        self.cells = self.declare_float_buffer("cells")
        self.delay_lines = self.declare_float_buffer("delay_lines")
        self.outputs = self.declare_float_buffer("outputs")
        self.zeros = code.make_constant(np.zeros(LANES))
        self._emit_sum = self._trace_function(lambda a, b: [SummingJunction()(a, b)], 2)
        self._blocks = {kind: self._trace_block(block) for kind, block in BLOCKS.items()}
        self.simulate = self._emit_simulate_function()

    def declare_float_buffer(self, name: str) -> Pointer:
        return Pointer(self.code.add_shared_buffer(name, "float"))

    def load_header(self, name: str) -> Value:
        return self.header[HEADER_FIELDS.index(name)]

    def load_sample_count(self) -> Value:
        return self.header[self.load_header("record_count") + len(HEADER_FIELDS)]

    def _emit_simulate_function(self) -> IRFunction:
        code = self.code
        boundaries = self.header + len(HEADER_FIELDS)
        with code.define_function("initialize", "int", "int", "int") as initialize:
            record, start, output_offset = initialize.parameters
            for i in code.emit_range(self.load_header("instruction_count")):
                self.cells[i * CELL_SIZE] = self.zeros
            self._emit_instruction_loop(start, output_offset, record)
        with code.define_function("simulate", "int") as simulate:
            (output_offset,) = simulate.parameters
            for i in code.emit_range(self.load_header("record_count")):
                start = boundaries[i]
                code.emit_call(initialize, i, start, output_offset)
                for k in code.emit_range(boundaries[i + 1] - start):
                    self._emit_instruction_loop(start + k, output_offset, None)
        return simulate

    def _emit_instruction_loop(self, k: Value, output_offset: Value, record: Value | None) -> None:
        """Emit all instructions at sample k. With a `record`, they initialize the blocks for it."""
        code = self.code
        x = code.declare_variable(self.zeros)
        for i in code.emit_range(self.load_header("instruction_count")):
            row = self.program + i * ROW_SIZE
            cell = self.cells + i * CELL_SIZE
            emit_case = partial(self._emit_operation, x, row, cell, k, output_offset, record)
            self._emit_dispatch(row[OPCODE_COLUMN], 0, len(OPERATIONS), emit_case)

    def _emit_dispatch(
        self, opcode: Value, low: int, high: int, emit_case: Callable[[str], None]
    ) -> None:
        """Emit a binary search for `opcode` among the operations [low:high]."""
        if high - low == 1:
            emit_case(OPERATIONS[low])
            return
        middle = (low + high) // 2
        with self.code.emit_if(opcode < middle):
            self._emit_dispatch(opcode, low, middle, emit_case)
        with self.code.emit_else():
            self._emit_dispatch(opcode, middle, high, emit_case)

    def _emit_operation(
        self,
        x: Variable,
        row: Pointer,
        cell: Pointer,
        k: Value,
        output_offset: Value,
        record: Value | None,
        operation: str,
    ) -> None:
        if operation == "input":
            x.value = self._emit_input(row, cell, k, record)
        elif operation == "store":
            cell[0] = x.value
        elif operation == "load":
            x.value = self.cells.load(row[OPERAND_COLUMN] * CELL_SIZE, LANES)
        elif operation == "add":
            stored = self.cells.load(row[OPERAND_COLUMN] * CELL_SIZE, LANES)
            (x.value,) = self._emit_sum(x.value, stored)
        elif operation == "probe":
            self.outputs[output_offset + k * LANES] = x.value
        elif record is None:
            x.value = self._emit_block_step(operation, x.value, row, cell, k)
        else:
            x.value = self._emit_block_initialization(operation, x.value, row, cell, record)

    def _emit_input(self, row: Pointer, cell: Pointer, k: Value, record: Value | None) -> Value:
        """Read a column of `u`, which has the held inputs and then the direct ones.

        At a record's first sample, a held input is still at its earlier level.
        """
        column_count = self.load_header("column_count")
        if record is None:
            offset = cell.load(0, LANES)
            cell[0] = self.zeros
        else:
            (index,) = self._emit_offset_indices(row, record, 1)
            offset = self.values.load(index * LANES, LANES)
            cell[0] = self.code.where(2 * row[OPERAND_COLUMN] < column_count, offset, 0.0)
        return self.u[k * column_count + row[OPERAND_COLUMN]] + offset

    def _emit_block_initialization(
        self, kind: str, x: Value, row: Pointer, cell: Pointer, record: Value
    ) -> Value:
        block = BLOCKS[kind]
        traced = self._blocks[kind]
        indices = [row[MODE_COLUMN]]
        indices += [row[PARAMETER_COLUMN + j] for j in range(len(block.parameter_specs))]
        indices += self._emit_offset_indices(row, record, block.state_count)
        arguments = [self.values.load(index * LANES, LANES) for index in indices]
        results = traced.emit_initialization(x, *arguments)
        coefficients = results[: traced.coefficient_count]
        state = results[traced.coefficient_count :]
        _store_vectors(cell, state)
        _store_vectors(cell + _COEFFICIENT_OFFSET, coefficients)
        if block.has_delay_line:
            x = state[0]
            length = self.load_header("delay_line_length")
            cell[LANES] = coefficients[0].to("int").bitcast("float")
            for j in self.code.emit_range(length):
                self.delay_lines[(row[OPERAND_COLUMN] * length + j) * LANES] = x
        return traced.emit_step(x, *coefficients, *state)[0]

    def _emit_offset_indices(self, row: Pointer, record: Value, count: int) -> list[Value]:
        """Return the indices in `values` of a node's initial offsets for `record`, or zeros."""
        start = row[INITIAL_OFFSET_COLUMN]
        has_offsets = (record < self.load_header("estimated_record_count")) & (start > 0)
        return [self.code.where(has_offsets, start + record * count + j, 0) for j in range(count)]

    def _emit_block_step(self, kind: str, x: Value, row: Pointer, cell: Pointer, k: Value) -> Value:
        traced = self._blocks[kind]
        if BLOCKS[kind].has_delay_line:
            length = self.load_header("delay_line_length")
            line = self.delay_lines + row[OPERAND_COLUMN] * length * LANES
            line[(k & (length - 1)) * LANES] = x
            delays = (cell[LANES + lane].bitcast("int") for lane in range(LANES))
            indices = (((k - delay) & (length - 1)) * LANES for delay in delays)
            x = self.code.concatenate_lanes(
                [line[index + lane] for lane, index in enumerate(indices)]
            )
        coefficients = _load_vectors(cell + _COEFFICIENT_OFFSET, traced.coefficient_count)
        y, *state = traced.emit_step(x, *coefficients, *_load_vectors(cell, traced.state_size))
        _store_vectors(cell, state)
        return y

    def _trace_block(self, block: type[DiagramBlock]) -> _TracedBlock:
        parameter_count = len(block.parameter_specs)
        one = torch.ones(LANES, dtype=torch.float64)
        example = block.compute_coefficients(one, [one] * parameter_count)
        coefficient_count = len(example)
        state_size = len(block.compute_initial_state(example, one, [one] * block.state_count))

        def initialize_block(x: torch.Tensor, mode: torch.Tensor, *values: torch.Tensor) -> Tensors:
            coefficients = block.compute_coefficients(mode, values[:parameter_count])
            state = block.compute_initial_state(coefficients, x, values[parameter_count:])
            return [*coefficients, *state]

        def step_block(x: torch.Tensor, *values: torch.Tensor) -> Tensors:
            y, state = block.compute_step(values[:coefficient_count], values[coefficient_count:], x)
            return [y, *state]

        return _TracedBlock(
            self._trace_function(initialize_block, 2 + parameter_count + block.state_count),
            self._trace_function(step_block, 1 + coefficient_count + state_size),
            coefficient_count,
            state_size,
        )

    def _trace_function(self, function: Callable[..., Tensors], arity: int) -> _EmitFunction:
        """Trace `function` of `arity` vectors, and return a function that emits it inline."""
        program = trace_with_cache(
            function, [torch.ones(LANES, dtype=torch.float64) for _ in range(arity)]
        )
        assert not program.inputs, "a block's equation must not capture a tensor"

        def emit_inlined_function(*arguments: Value) -> list[Value]:
            tensors = (
                StridedTensor.from_storage(RegisterStorage(value), (LANES,)) for value in arguments
            )
            lowering = GraphLowering(self.loops, dict(zip(program.arguments, tensors, strict=True)))
            results = lowering.lower_graph(program.graph)
            return [
                tensor.read_elements(make_full_coordinates((LANES,))).broadcast_lanes(LANES)
                for tensor in results
            ]

        return emit_inlined_function


def _load_vectors(array: Pointer, count: int) -> list[Value]:
    return [array.load(j * LANES, LANES) for j in range(count)]


def _store_vectors(array: Pointer, values: Sequence[Value]) -> None:
    for j, value in enumerate(values):
        array[j * LANES] = value
