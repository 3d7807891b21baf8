"""The driver of a fractional kernel, which adds the memory to its snapshots."""

import numpy as np

from rnn_track.compiler.ir import Pointer
from rnn_track.solve.fractional.collocation import STAGE_COUNT
from rnn_track.solve.fractional.exponentials import MODE_COUNT
from rnn_track.solve.fractional.native_stepping import FractionalEmitter
from rnn_track.solve.fractional.snapshot import StoredMemory, extend_horizon
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.snapshot import Snapshot
from rnn_track.solve.state import Vector


class NativeFractionalIntegration(NativeIntegration):
    """An integration of Dᵅx = f in machine code."""

    @property
    def _emitter(self) -> FractionalEmitter:
        assert isinstance(self.kernel.integrator, FractionalEmitter)
        return self.kernel.integrator

    def _get_engine_snapshot(self) -> Snapshot:
        buffers = self.buffers
        memory = self._emitter.memory
        stored = StoredMemory(
            time=buffers[memory.time],
            horizon=buffers[memory.horizon],
            modes=self._get_modes().copy(),
            origin=buffers.read_vector(memory.origin),
            slopes=np.stack([*map(buffers.read_vector, self._get_slope_pointers())]),
            is_resolved=bool(buffers[self._emitter.is_resolved]),
        )
        return {**super()._get_engine_snapshot(), "memory": stored}

    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        super()._restore_engine_snapshot(snapshot)
        buffers = self.buffers
        memory = self._emitter.memory
        stored = extend_horizon(snapshot["memory"], self.equation.resolution)
        buffers[memory.time] = stored["time"]
        buffers[memory.horizon] = stored["horizon"]
        buffers[self._emitter.is_resolved] = stored["is_resolved"]
        self._get_modes()[:] = stored["modes"]
        buffers.write_vector(memory.origin, stored["origin"])
        for pointer, values in zip(self._get_slope_pointers(), stored["slopes"], strict=True):
            buffers.write_vector(pointer, values)

    def _get_modes(self) -> Vector:
        """Return a view of the modes, shape (fractional components, MODE_COUNT)."""
        memory = self._emitter.memory
        size = memory.fractional_count * MODE_COUNT
        return self.buffers.get_view(memory.modes)[:size].reshape(-1, MODE_COUNT)

    def _get_slope_pointers(self) -> list[Pointer]:
        stride = self.workspace.padded_size
        return [self._emitter.stage_slopes + stage * stride for stage in range(STAGE_COUNT)]
