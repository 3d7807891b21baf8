"""The native solve as an autograd function, with gradient checkpointing.

The run is divided into segments. Only the last segment's tape is stored, and the backward pass
recomputes each of the others from a checkpoint. Segments grow with the total size of the
checkpoints, so that both take memory proportional to the square root of the step count.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.ir import Pointer
from rnn_track.errors import UnsupportedError
from rnn_track.mappings import iterate_leaves
from rnn_track.solve.jump_sensitivity import find_delayed_jumps
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.native.workspace import IntegratorStatus
from rnn_track.solve.snapshot import Snapshot, StoredSteps
from rnn_track.solve.state import Vector, flatten_parts

MIN_SEGMENT_BYTES = 30_000_000  # a run whose tape fits in this is never recomputed


@dataclass(frozen=True)
class _SegmentCheckpoint:
    snapshot: Snapshot
    tape_values: list[float]  # of `DifferentiableIntegration._tape_scalars`
    byte_count: int


class DifferentiableIntegration(NativeIntegration):
    """A native integration that records a tape, and whose outputs have a gradient."""

    def run_forward(self) -> Tensor:
        """Integrate segment by segment, with a checkpoint before each, and return the outputs."""
        tape = self.kernel.tape
        buffers = self.buffers
        workspace = self.workspace
        assert tape is not None
        bytes_per_step = 8 * (tape.stride + buffers.ring.stride)
        self.set_output_times(self._output_times)
        self._checkpoints: list[_SegmentCheckpoint] = []
        while True:
            checkpoint_bytes = sum(checkpoint.byte_count for checkpoint in self._checkpoints)
            segment_steps = max(max(MIN_SEGMENT_BYTES, checkpoint_bytes) // bytes_per_step, 1)
            segment_steps = int(min(segment_steps, 2 * self._estimate_step_count(math.inf)))
            if events := self.equation.settings.events:  # they fire together, in one segment
                segment_steps = max(segment_steps, len(events) + 1)
            if segment_steps * tape.stride > len(buffers.arrays["tape"]):
                buffers.allocate_buffer("tape", segment_steps * tape.stride)
            self._reserve_ring_slots(buffers.ring_capacity, segment_steps)
            buffers[workspace.tape_length] = 0
            buffers[workspace.is_first_segment] = not self._checkpoints
            buffers[workspace.tape_capacity] = segment_steps
            buffers[workspace.pinned_time] = self.time
            self._checkpoints.append(self._make_checkpoint())
            if self.run_kernel() is IntegratorStatus.DONE:
                self._taped_checkpoint = self._checkpoints[-1]
                outputs = self.outputs
                self.outputs = outputs.detach()  # avoids a reference cycle through the graph
                return outputs

    def run_backward(self, outputs_bar: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cotangents of the float inputs, the initial state and the jump times."""
        buffers = self.buffers
        workspace = self.workspace
        adjoint = self.kernel.adjoint
        assert adjoint is not None
        jumps = np.stack([self._jump_times, np.zeros_like(self._jump_times)], 1)
        buffers.set_buffer("jumps", jumps)
        buffers.set_buffer("outputs_bar", outputs_bar.contiguous().numpy())
        buffers.allocate_buffer("inputs_bar", len(buffers.arrays["float_inputs"]), np.zeros)
        buffers.allocate_buffer("cotangents", len(buffers.arrays["cotangents"]), np.zeros)
        window_steps = min(
            self._estimate_step_count(self.history_window), buffers.ring_capacity - 1
        )
        slot_count = 1 << int(window_steps).bit_length()
        buffers.allocate_buffer("ring_bar", slot_count * buffers.ring.stride, np.zeros)
        for checkpoint in reversed(self._checkpoints):
            if checkpoint is not self._taped_checkpoint:
                self._recompute_segment(checkpoint)
            buffers[workspace.jump_count] = len(jumps)
            buffers[workspace.cotangent_ring_mask] = slot_count - 1
            status = IntegratorStatus.PAUSED
            while status is IntegratorStatus.PAUSED:
                buffers[workspace.iteration_budget] = self._iterations_per_slice
                status = buffers.call_function("backpropagate")
        return (
            torch.from_numpy(buffers.arrays["inputs_bar"]),
            torch.from_numpy(buffers.read_vector(adjoint.end_bar)),
            torch.from_numpy(jumps[:, 1]),
        )

    @property
    def _tape_scalars(self) -> list[Pointer]:
        """The workspace scalars that a segment needs in addition to a snapshot."""
        workspace = self.workspace
        tape = self.kernel.tape
        assert tape is not None
        return [
            workspace.output_index,
            workspace.tape_length,
            workspace.tape_capacity,
            workspace.pinned_time,
            workspace.is_first_segment,
            tape.reuses_slope,
        ]

    def _compute_outputs(self, times: Vector) -> Tensor:
        self._output_times = times
        jumps = find_delayed_jumps(
            self.equation, self.kernel_inputs.field_lags, self.kernel.variable_lags_require_grad
        )
        self._jump_times = jumps.times
        if len(jumps.times):
            self.add_stops(jumps.times)
        initial_state = flatten_parts(self.equation.initial_state)
        return _SolveFunction.apply(
            self, self.kernel_inputs.floats, initial_state, jumps.time_shifts
        )

    def _export_past(self) -> StoredSteps | None:
        """Return None if the ring buffer never overwrites a step, so that no copy is needed."""
        return super()._export_past() if math.isfinite(self.history_window) else None

    def _make_checkpoint(self) -> _SegmentCheckpoint:
        snapshot = self.get_snapshot()
        byte_count = sum(getattr(leaf, "nbytes", 8) for leaf in iterate_leaves(snapshot))
        tape_values = [self.buffers[scalar] for scalar in self._tape_scalars]
        return _SegmentCheckpoint(snapshot, tape_values, byte_count)

    def _recompute_segment(self, checkpoint: _SegmentCheckpoint) -> None:
        """Fill the tape with the segment that starts at `checkpoint`."""
        buffers = self.buffers
        self.restore_snapshot(checkpoint.snapshot)
        for scalar, value in zip(self._tape_scalars, checkpoint.tape_values, strict=True):
            buffers[scalar] = value
        if self._taped_checkpoint is self._checkpoints[-1]:  # the caller owns the original outputs
            buffers.set_buffer("outputs", np.empty(self.outputs.shape))
        self.run_kernel()
        self._taped_checkpoint = checkpoint


class _SolveFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: DifferentiableIntegration, *differentiable_inputs: Tensor) -> Tensor:
        ctx.run = run
        return run.run_forward()

    @staticmethod
    def backward(ctx: Any, outputs_bar: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "The native engine computes first derivatives only. "
                'For create_graph=True, pass engine="torchdiffeq".'
            )
        return None, *ctx.run.run_backward(outputs_bar)
