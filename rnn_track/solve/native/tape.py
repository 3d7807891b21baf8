"""Code generation for the tape: the record of accepted steps that the adjoint reads in reverse."""

from typing import NamedTuple

from rnn_track.compiler.ir import Pointer, Value
from rnn_track.solve.native.workspace import (
    IntegratorStatus,
    StepInterval,
    Workspace,
    pad_to_cache_line,
)

_START, _END, _ENDS_AT_STOP, _HAS_OVERLAP, _STARTS_AT_STOP = range(5)  # offsets in the header
_KIND, _STEP_INDEX, _EVENT_DETAIL = range(5, 8)
_HEADER_SIZE = 8

# The kinds of entry other than a reset, whose kind is the index of its event.
STEP_ENTRY = -1
OUTPUT_ENTRY = -2  # the state after the events, which the outputs at their time return


class TapeEntry(NamedTuple):
    """The header of an entry. Events have only `step.start` and the last three fields."""

    step: StepInterval
    has_overlap: Value  # a lookup fell inside this step
    starts_at_stop: Value  # its first slope was evaluated, and not reused by FSAL
    kind: Value
    step_index: Value  # the number of earlier steps
    event_detail: Value  # a step's event time or infinity, or else the number of earlier outputs


class Tape:
    """A buffer in which each entry holds a step's times, its initial state and its slopes."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.code = workspace.code
        self.entries = Pointer(self.code.add_shared_buffer("tape", "float"))
        self._vectors = [workspace.state, *workspace.slopes]
        self._vector_stride = pad_to_cache_line(workspace.padded_size)
        self.stride = _HEADER_SIZE + len(self._vectors) * self._vector_stride
        self.reuses_slope = workspace.vectors.allocate_elements(1)  # no stop ended the last step

    def emit_capacity_check(self, entry_count: int = 1) -> None:
        workspace = self.workspace
        required = workspace.tape_length.value + entry_count
        with self.code.emit_if(required > workspace.tape_capacity.value):
            self.code.emit_return(IntegratorStatus.TAPE_FULL)

    def emit_entry_store(self, step: StepInterval, event_time: Value) -> None:
        """Append the current step, which is cut short at `event_time` unless that is infinite."""
        workspace = self.workspace
        entry = self._emit_entry_append(STEP_ENTRY, event_time, self._vectors)
        entry[_END] = step.end
        entry[_ENDS_AT_STOP] = step.ends_at_stop
        entry[_HAS_OVERLAP] = workspace.has_overlap.value
        entry[_STARTS_AT_STOP] = self.reuses_slope.value.eq(0)
        self.reuses_slope.value = ~step.ends_at_stop

    def emit_event_store(self, kind: int) -> None:
        """Append the current state, before a reset or as an `OUTPUT_ENTRY`."""
        workspace = self.workspace
        self._emit_entry_append(kind, workspace.output_index.value, [workspace.state])

    def emit_entry_removal(self) -> None:
        """Remove the last entry. The next step evaluates its first slope again."""
        self.workspace.tape_length.value -= 1
        self.reuses_slope.value = 0.0

    def emit_entry_load(self, index: Value) -> TapeEntry:
        """Copy the state and slopes of entry `index` to the workspace, and return its header."""
        workspace = self.workspace
        entry = self.entries + index * self.stride
        workspace.emit_copy(workspace.state, entry + _HEADER_SIZE)
        with self.code.emit_if(entry[_KIND].eq(float(STEP_ENTRY))):
            for vector_index, vector in enumerate(workspace.slopes, 1):
                offset = _HEADER_SIZE + vector_index * self._vector_stride
                workspace.emit_copy(vector, entry + offset)
        ends_at_stop = entry[_ENDS_AT_STOP].to("bool")
        has_overlap = entry[_HAS_OVERLAP].to("bool")
        starts_at_stop = entry[_STARTS_AT_STOP].to("bool")
        start = entry[_START]
        end = entry[_END]
        step = StepInterval(start, end, ends_at_stop, end - start)
        kind, step_index = (entry[offset].to("int") for offset in (_KIND, _STEP_INDEX))
        return TapeEntry(step, has_overlap, starts_at_stop, kind, step_index, entry[_EVENT_DETAIL])

    def _emit_entry_append(self, kind: int, event_detail: Value, vectors: list[Pointer]) -> Pointer:
        workspace = self.workspace
        entry = self.entries + workspace.tape_length.value * self.stride
        entry[_START] = workspace.time.value
        entry[_KIND] = kind
        entry[_STEP_INDEX] = workspace.step_count.value
        entry[_EVENT_DETAIL] = event_detail
        for vector_index, vector in enumerate(vectors):
            workspace.emit_copy(entry + (_HEADER_SIZE + vector_index * self._vector_stride), vector)
        workspace.tape_length.value += 1
        return entry
