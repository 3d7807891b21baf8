"""Code generation for the limit on the stored steps that one implicit step reads.

`solve.radau.MAX_SPANNED_STEPS` gives the reason.
"""

import math

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.compiler.trace import TracedProgram
from rnn_track.solve import radau
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.programs import find_dependents, get_lookup_arguments
from rnn_track.solve.native.ring import END


class SpanLimitEmitter:
    """Emits the limit in advance for constant lags, and after a trial step for variable ones."""

    def __init__(self, functions: EquationEmitter, field: TracedProgram) -> None:
        self.functions = functions
        workspace = self.workspace = functions.workspace
        code = self.code = workspace.code
        self._max_length = workspace.vectors.allocate_elements(1)
        self._variable_cursors = workspace.cursors.allocate_elements(
            functions.variable_lookup_count
        )
        lookups = get_lookup_arguments(field)
        lag_nodes = dict.fromkeys(lookup.lag for lookup in lookups if not lookup.is_variable)
        constant_nodes = set(field.graph.nodes) - find_dependents(field, field.arguments)
        for node in reversed(field.graph.nodes):
            if node not in lag_nodes and constant_nodes.isdisjoint(node.users):
                constant_nodes.discard(node)
        with code.define_function("limit_span") as self._limit_span:
            time = workspace.time.value
            lowering = functions.make_lowering(field, time, workspace.get_parts(workspace.state))
            lowering.lower_nodes(node for node in field.graph.nodes if node in constant_nodes)
            self._max_length.value = math.inf
            for node in lag_nodes:
                lags = functions.loops.make_contiguous(lowering.values[node])
                cursors = workspace.cursors.allocate_elements(math.prod(lags.shape))
                for index in code.emit_range(math.prod(lags.shape)):
                    start = time - lags.read_flat_element(index)
                    end, _ = self._emit_span_ends(start, cursors + index)
                    self._max_length.value = self._max_length.value.clamp_max(end - start)

    def emit_max_length(self) -> Value:
        """Return the longest next step that the constant lags permit."""
        self.code.emit_call(self._limit_span)
        return self._max_length.value

    def emit_retry_fraction(self) -> Value:
        """Return the fraction of the trial step that the variable lags permit, or infinity."""
        functions = self.functions
        code = self.code
        fraction = code.declare_variable(math.inf)
        for index in code.emit_range(functions.variable_lookup_count):
            first = functions.first_lookup_times[index]
            ends = self._emit_span_ends(first, self._variable_cursors + index)
            fraction.value = fraction.value.clamp_max(
                radau.compute_retry_fraction(
                    code.where, first, functions.last_lookup_times[index], *ends
                )
            )
        return fraction.value

    def _emit_span_ends(self, time: Value, cursor: Pointer) -> list[Value]:
        """Return the end of each of `radau.SPAN_OFFSETS` from the step at `time`, or infinity."""
        code = self.code
        ring = self.functions.ring
        newest = self.workspace.newest_step.value
        ends = [code.declare_variable(math.inf) for _ in radau.SPAN_OFFSETS]
        with code.emit_if(newest >= 0):
            step, _ = ring.emit_step_search(time, cursor)
            for end, offset in zip(ends, radau.SPAN_OFFSETS, strict=True):
                is_stored = step + offset <= newest
                end.value = code.where(is_stored, ring.get_slot(step + offset)[END], math.inf)
        return [end.value for end in ends]
