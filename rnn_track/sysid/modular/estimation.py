"""Simulation of a diagram on records, and estimation of its parameters, by the compiled kernel."""

import math
import threading
from typing import NamedTuple

import numpy as np

from rnn_track.sysid.modular.blocks import BLOCKS
from rnn_track.sysid.modular.diagram import (
    Chain,
    ChainPath,
    Node,
    count_free_states,
    count_parameters,
    make_gain,
    map_nodes,
    reset_initial_states,
    splice_nodes,
)
from rnn_track.sysid.modular.interpreter import (
    CELL_SIZE,
    HEADER_FIELDS,
    INITIAL_OFFSET_COLUMN,
    LANES,
    MODE_COLUMN,
    OPCODE_COLUMN,
    OPERAND_COLUMN,
    OPERATIONS,
    PARAMETER_COLUMN,
    ROW_SIZE,
)
from rnn_track.sysid.modular.kernel import GRAM_SIZE, SCALAR_FIELDS, TABLE_FIELDS, get_fit_kernel
from rnn_track.sysid.modular.program import PROBE, DiagramInstruction, compile_instructions
from rnn_track.sysid.records import Record
from rnn_track.typing import Array

MAX_ESTIMATED_RECORDS = 8  # records whose initial state is estimated; later ones start at rest
# The successive softnesses of discontinuous blocks, in standard deviations of their inputs.
COARSE_SOFTNESS = (0.2, 0.03)
FINE_SOFTNESS = (0.03, 0.01, 0.003, 0.001)
_OPCODES = {operation: opcode for opcode, operation in enumerate(OPERATIONS)}
_TABLE_WIDTH = len(TABLE_FIELDS)
_MAX_VALUE = 1e30


class FitResult(NamedTuple):
    """The model y = gain · chain(u) + offset, with its mean squared errors."""

    chain: Chain
    gain: float
    offset: float | None
    training_mse: float
    holdout_mse: float  # equal to `training_mse` if no samples are held out
    residual_correlation: float  # between consecutive samples
    parameter_count: int

    @property
    def full_chain(self) -> Chain:
        """The chain with the gain and the offset as its last nodes."""
        offset = [] if self.offset is None else [Node("offset", (self.offset,))]
        return (*self.chain, make_gain(self.gain), *offset)


class _KernelResult(NamedTuple):
    residual: Array
    gain: float
    offset: float
    cost: float  # the weighted sum of squared residuals


class FitData:
    """The scaled records of one output. Any number of threads may use it concurrently.

    Args:
        records: The records, each with one output column.
        holdout_mask: For each sample of all records, whether it is scored but not fitted.
        warmup: The number of first samples from which `score_free_run` estimates initial states.
        max_delay: The bound on dead times, in samples. None is a third of the longest record.
    """

    def __init__(
        self,
        records: list[Record],
        holdout_mask: np.ndarray | None = None,
        warmup: int = 0,
        max_delay: float | None = None,
    ):
        self.records = records
        self.boundaries = np.cumsum([0, *map(len, records)])
        held_inputs = np.concatenate([np.concatenate([r.u[:1], r.u[:-1]]) for r in records])
        direct_inputs = np.concatenate([record.u for record in records])
        self.u = np.ascontiguousarray(np.hstack([held_inputs, direct_inputs]), dtype=np.float64)
        y = np.concatenate([record.y[:, 0] for record in records], dtype=np.float64)
        is_measured = ~np.isnan(y)
        for i in range(MAX_ESTIMATED_RECORDS, len(records)):
            start, stop = self.boundaries[i : i + 2]
            is_measured[start : min(start + warmup, stop)] = False
        holdout_mask = np.zeros(len(y), bool) if holdout_mask is None else holdout_mask
        self.target = np.where(is_measured, y, 0.0)
        self.measured_weights = is_measured.astype(float)
        self.weights = self.measured_weights * ~holdout_mask
        self.holdout_weights = self.measured_weights * holdout_mask
        self.training_count = float(self.weights.sum())
        self.holdout_count = float(self.holdout_weights.sum())
        self.input_count = held_inputs.shape[1]
        self.estimated_record_count = min(len(records), MAX_ESTIMATED_RECORDS)
        max_length = max(map(len, records))
        self.max_delay = max_length / 3 if max_delay is None else max_delay
        self.bounds = {
            "time": (0.1, 100.0 * max_length),
            "delay": (1e-3, self.max_delay),
            "damping": (1e-3, 20.0),
        }
        self._thread_local = threading.local()
        if warmup:
            warmup_records = [record.get_slice(0, warmup) for record in records]
            self._warmup_data = FitData(warmup_records, max_delay=self.max_delay)
            self._score_weights = self.holdout_weights
            if not self.holdout_count:
                is_scored = [np.arange(len(r)) >= max(warmup, len(r) // 10) for r in records]
                self._score_weights = self.measured_weights * np.concatenate(is_scored)

    def simulate_chain(self, chain: Chain, clamp_parameters: bool = False) -> Array:
        """Return the output from the chain's initial offsets, optionally within a fit's bounds."""
        tables = _ProgramTables(self, compile_instructions(chain), clamp_parameters)
        return tables.simulate_output()

    def probe_signal(self, chain: Chain, path: ChainPath, index: int) -> Array:
        """Return the input of node `index` of the subchain at `path`."""
        probed_chain = splice_nodes(chain, path, index, index, [PROBE])
        return self.simulate_chain(probed_chain, clamp_parameters=True)

    def estimate_initial_states(self, chain: Chain) -> Chain:
        """Fit the initial offsets: at rest, unless a free initial state is clearly better."""
        rest_cost, rest_chain = self._fit_initial_offsets(reset_initial_states(chain, at_rest=True))
        free_cost, free_chain = self._fit_initial_offsets(reset_initial_states(chain))
        # The fraction of the cost that the additional unknowns remove from pure noise, with margin.
        additional_count = count_free_states(free_chain) - count_free_states(rest_chain)
        fraction = (2 * additional_count + 2) / max(self.training_count, 1)
        return rest_chain if rest_cost * max(1 - fraction, 0.25) <= free_cost else free_chain

    def _fit_initial_offsets(self, chain: Chain) -> tuple[float, Chain]:
        tables = _ProgramTables(self, compile_instructions(chain), fit_parameters=False)
        iterations = 30 if self.training_count and tables.unknown_count < GRAM_SIZE else 0
        result = tables.minimize_cost(iterations, 0, 1e-4, math.inf, COARSE_SOFTNESS)
        return result.cost, tables.read_chain(chain)

    def fit_chain(
        self,
        chain: Chain,
        has_offset: bool = True,
        iterations: int = 12,
        tolerance: float = 2e-3,
        cutoff_mse: float = math.inf,
        softness: tuple[float, ...] = COARSE_SOFTNESS,
    ) -> FitResult:
        """Fit all parameters and initial offsets. Stop early if `cutoff_mse` is unreachable."""
        tables = _ProgramTables(self, compile_instructions(chain))
        linear_term_count = 1 + has_offset
        parameter_count = count_parameters(chain) + linear_term_count
        failure = FitResult(chain, 1.0, None, math.inf, math.inf, 1.0, parameter_count)
        if tables.unknown_count >= GRAM_SIZE:
            return failure
        residual, gain, offset, cost = tables.minimize_cost(
            iterations, linear_term_count, tolerance, cutoff_mse * self.training_count, softness
        )
        if not cost < _MAX_VALUE or not np.abs(residual).max() < _MAX_VALUE:
            return failure
        residual *= self.measured_weights
        training_mse = holdout_mse = cost / self.training_count
        if self.holdout_count:
            holdout_mse = float(self.holdout_weights @ residual**2) / self.holdout_count
        correlation = float(residual[1:] @ residual[:-1] / (residual @ residual + 1e-300))
        return FitResult(
            tables.read_chain(chain),
            gain,
            offset if has_offset else None,
            training_mse,
            holdout_mse,
            correlation,
            parameter_count,
        )

    def score_free_run(self, fit: FitResult) -> FitResult:
        """Recompute `holdout_mse` with initial states that are estimated from the warm-up alone.

        This exposes a diagram that uses a non-decaying initial state as a hidden parameter.
        """
        weights = self._score_weights
        if not (fit.training_mse < math.inf and weights.any()):
            return fit
        y = self.simulate_chain(self._warmup_data.estimate_initial_states(fit.full_chain))
        residual = (y - self.target).clip(-_MAX_VALUE, _MAX_VALUE)
        mse = float(weights @ residual**2 / weights.sum())
        return fit._replace(holdout_mse=mse if mse < _MAX_VALUE else math.inf)

    def reserve_buffers(self, **min_sizes: int) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """Return this thread's kernel buffers, grown to `min_sizes`, and their addresses."""
        local = vars(self._thread_local)
        if not local:
            specs = get_fit_kernel().buffer_specs
            shared = {"u": self.u, "target": self.target, "weights": self.weights}
            local["arrays"] = {name: np.empty(0) for name in specs} | shared
            local["addresses"] = {
                name: array.ctypes.data for name, array in local["arrays"].items()
            }
            min_sizes = {name: spec.min_size + 1 for name, spec in specs.items()} | min_sizes
        for name, size in min_sizes.items():
            if local["arrays"][name].size < size:
                storage = np.zeros(size + LANES, get_fit_kernel().buffer_specs[name].dtype)
                aligned = storage[-storage.ctypes.data % 64 // 8 :]  # on a cache line
                local["arrays"][name] = aligned
                local["addresses"][name] = aligned.ctypes.data
        return local["arrays"], local["addresses"]


class _ProgramTables:
    """The kernel's input for one program: a row for each instruction, and the table of values.

    The table is flat, with the `TABLE_FIELDS` of each value. Its first value is zero, the unknowns
    follow, and the constants come last. Without `fit_parameters`, only the initial offsets are
    unknown.
    """

    def __init__(
        self, data: FitData, program: list[DiagramInstruction], fit_parameters: bool = True
    ):
        self.data = data
        self.program = program
        self.rows = [[_OPCODES[step.operation], step.cell, 0, 0, 0, 0, 0, 0] for step in program]
        self.table = [0.0] * _TABLE_WIDTH
        self.delay_line_count = 0
        self.discontinuous_indices: list[int] = []
        self._add_initial_offsets()
        self.unknown_count = len(self.table) // _TABLE_WIDTH - 1
        self._add_parameters(clamp=fit_parameters)
        if fit_parameters:
            self.unknown_count = len(self.table) // _TABLE_WIDTH - 1
        self._add_operands_and_modes()

    def _add_initial_offsets(self) -> None:
        rest_inputs = {
            step.node.channel: step.node
            for step in self.program
            if step.operation == "input" and step.node.initial_offsets
        }

        def add_offsets(node: Node) -> int:
            index = len(self.table) // _TABLE_WIDTH
            count = self._count_offsets(node)
            scale, precision = (10.0, 0.0) if node.kind == "integrator" else (1.0, 1.0)
            for offset in (node.initial_offsets + (0.0,) * count)[:count]:
                self.table += offset, scale, -_MAX_VALUE, _MAX_VALUE, precision
            return index

        index_by_channel: dict[int, int] = {}
        for row, (operation, node, _, _) in zip(self.rows, self.program, strict=True):
            if operation == "input" and rest_inputs:
                channel = node.channel
                if channel not in index_by_channel:
                    index_by_channel[channel] = add_offsets(rest_inputs.get(channel, node))
                row[INITIAL_OFFSET_COLUMN] = index_by_channel[channel]
            elif operation in BLOCKS and not (rest_inputs and BLOCKS[operation].has_fading_memory):
                row[INITIAL_OFFSET_COLUMN] = add_offsets(node)

    def _add_parameters(self, clamp: bool) -> None:
        table = self.table
        for row, (operation, node, _, _) in zip(self.rows, self.program, strict=True):
            if operation not in BLOCKS:
                continue
            pairs = zip(BLOCKS[operation].parameter_specs, node.values, strict=True)
            for column, (spec, value) in enumerate(pairs, PARAMETER_COLUMN):
                if value is None:
                    continue
                row[column] = len(table) // _TABLE_WIDTH
                if spec.is_nonnegative:
                    lower, upper = self.data.bounds.get(spec.unit, (1 / _MAX_VALUE, _MAX_VALUE))
                    table += min(max(value, lower), upper) if clamp else value, 0, lower, upper, 0
                else:
                    scale = 1.0 if spec.unit == "level" else abs(value) + 0.3
                    table += value, scale, -_MAX_VALUE, _MAX_VALUE, 0

    def _add_operands_and_modes(self) -> None:
        input_count = self.data.input_count
        for i, (operation, node, _, is_continuous) in enumerate(self.program):
            row = self.rows[i]
            is_discontinuous = operation in BLOCKS and BLOCKS[operation].is_discontinuous
            if operation == "input":
                assert 0 <= node.channel < input_count
                row[OPERAND_COLUMN] = node.channel + node.direct * input_count
            elif operation == "dead_time":
                row[OPERAND_COLUMN] = self.delay_line_count
                self.delay_line_count += 1
            elif is_continuous or is_discontinuous:
                row[MODE_COLUMN] = len(self.table) // _TABLE_WIDTH
                self.table += 0.0 if is_discontinuous else 1.0, 0, 0, 0, 0
                if is_discontinuous:
                    self.discontinuous_indices.append(i)

    def _count_offsets(self, node: Node) -> int:
        per_record = 1 if node.kind == "input" else BLOCKS[node.kind].state_count
        return self.data.estimated_record_count * per_record

    def minimize_cost(
        self,
        iterations: int,
        linear_term_count: int,
        tolerance: float,
        cutoff: float,
        softness: tuple[float, ...],
    ) -> _KernelResult:
        """Fit the unknowns, with ever steeper ramps for the discontinuities, which lack gradients.

        Every stage is scored with the exact discontinuities, and the best one is kept.
        """
        if not self.discontinuous_indices:
            return self.call_kernel(iterations, linear_term_count, tolerance, cutoff)
        std_by_offset = {
            _TABLE_WIDTH * self.rows[i][MODE_COLUMN]: self._measure_input_std(i)
            for i in self.discontinuous_indices
        }
        best = self.call_kernel(0, linear_term_count)
        best_table = self.table[:]
        for fraction in softness:
            for offset, std in std_by_offset.items():
                self.table[offset] = fraction * std
            ramp_cost = self.call_kernel(iterations, linear_term_count, tolerance, cutoff).cost
            for offset in std_by_offset:
                self.table[offset] = 0.0
            result = self.call_kernel(0, linear_term_count)
            if result.cost < np.nan_to_num(best.cost, nan=np.inf):
                best = result
                best_table = self.table[:]
            if ramp_cost > 1.5 * cutoff:
                break
        self.table = best_table
        return best

    def simulate_output(self) -> Array:
        return self.call_kernel(0, 0).residual + self.data.target

    def call_kernel(
        self,
        iterations: int,
        linear_term_count: int,
        tolerance: float = 0.0,
        cutoff: float = math.inf,
    ) -> _KernelResult:
        """Run up to `iterations` Levenberg–Marquardt steps, and update the table."""
        data = self.data
        sample_count = len(data.target)
        instruction_count = len(self.rows)
        table_size = len(self.table)
        delay_line_length = 1 << int(data.max_delay + 2).bit_length()
        assert self.unknown_count < GRAM_SIZE or not iterations
        header_size = len(HEADER_FIELDS)
        arrays, addresses = data.reserve_buffers(
            header=header_size + len(data.boundaries),
            scalars=len(SCALAR_FIELDS) + LANES,
            program=instruction_count * ROW_SIZE,
            table=table_size,
            values=table_size * 2,
            cells=instruction_count * CELL_SIZE,
            delay_lines=self.delay_line_count * delay_line_length * LANES,
            outputs=sample_count * LANES * (self.unknown_count // LANES + 1 if iterations else 1),
        )
        arrays["header"][:header_size] = (  # in the order of HEADER_FIELDS
            instruction_count,
            2 * data.input_count,
            delay_line_length,
            len(data.records),
            data.estimated_record_count,
            self.unknown_count,
            linear_term_count,
            iterations,
        )
        arrays["header"][header_size : header_size + len(data.boundaries)] = data.boundaries
        arrays["program"][: instruction_count * ROW_SIZE] = [i for row in self.rows for i in row]
        arrays["table"][:table_size] = self.table
        # The first four of SCALAR_FIELDS are inputs. The gain, the offset and the costs follow.
        arrays["scalars"][:4] = table_size // _TABLE_WIDTH, data.training_count, tolerance, cutoff
        get_fit_kernel().library["fit"](*addresses.values())
        if iterations:
            self.table = arrays["table"][:table_size].tolist()
        residual = arrays["outputs"][: sample_count * LANES : LANES].copy()
        return _KernelResult(residual, *arrays["scalars"][4:7].tolist())

    def read_chain(self, chain: Chain) -> Chain:
        """Return `chain` with the parameters and initial offsets of the table."""
        values = self.table[::_TABLE_WIDTH]
        pairs = zip(self.rows, self.program, strict=True)
        rows = (row for row, step in pairs if step.operation in BLOCKS or step.operation == "input")

        def read_node(node: Node) -> list[Node]:
            row = next(rows)
            start = row[INITIAL_OFFSET_COLUMN]
            offsets = tuple(values[start : start + self._count_offsets(node)]) if start else ()
            indices = row[PARAMETER_COLUMN : PARAMETER_COLUMN + len(node.values)]
            parameters = tuple(values[index] if index else None for index in indices)
            return [Node(node.kind, parameters, (), offsets, node.channel, node.direct)]

        return map_nodes(chain, read_node)

    def _measure_input_std(self, index: int) -> float:
        """Return the standard deviation of the input of instruction `index`, by a probe there."""
        original_rows = self.rows
        *rows, probe_row = original_rows
        cell_readers = {_OPCODES["load"], _OPCODES["add"]}
        for i, row in enumerate(rows):
            if row[OPCODE_COLUMN] in cell_readers and row[OPERAND_COLUMN] >= index:
                rows[i] = row[:]
                rows[i][OPERAND_COLUMN] += 1
        self.rows = [*rows[:index], probe_row, *rows[index:]]
        signal = self.simulate_output()
        self.rows = original_rows
        return float(signal.std()) if np.abs(signal).max() < _MAX_VALUE else 0.0
