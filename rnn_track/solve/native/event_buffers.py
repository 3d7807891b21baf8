"""The events' variables and log in the buffers of a native run."""

from rnn_track.solve.equation import Equation
from rnn_track.solve.event_record import EventRecord
from rnn_track.solve.event_schedule import EventSchedule
from rnn_track.solve.native.events import EventEmitter
from rnn_track.solve.native.memory import KernelBuffers
from rnn_track.solve.state import Vector


class NativeEventRecord(EventRecord):
    """Loads `schedule` into `buffers`, at the offsets that `emitter` chose."""

    def __init__(
        self,
        equation: Equation,
        schedule: EventSchedule,
        emitter: EventEmitter,
        buffers: KernelBuffers,
    ) -> None:
        super().__init__(equation, schedule)
        self._emitter = emitter
        self._buffers = buffers
        buffers.set_buffer("event_table", schedule.table)
        self.reset_record()

    def get_cells(self) -> Vector:
        return self._buffers.get_view(self._emitter.cells)[: 2 * self._emitter.state.size]

    def get_log_buffer(self) -> Vector:
        return self._buffers.arrays["event_log"].reshape(-1, 2)

    def allocate_log_buffer(self, capacity: int) -> None:
        self._buffers.allocate_buffer("event_log", 2 * capacity)
        self._buffers[self._emitter.log_capacity] = capacity
