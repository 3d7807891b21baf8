"""Ring buffers of a discrete-time system's past signals, and the delays that size them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rnn_track.compiler.ir import Buffer, Pointer, Value
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.ops import LoweringContext
from rnn_track.compiler.tensors import Coordinates, IRTensor, LazyTensor, StridedTensor, VectorIndex
from rnn_track.compiler.trace import TracedProgram
from rnn_track.errors import ArgumentError
from rnn_track.solve.native.programs import evaluate_constant_lags, find_lookups, label_lookups
from rnn_track.systems.delays import Point, Window
from rnn_track.validation import check_float

MAX_HISTORY_ENTRIES = 100_000_000
_SPARE_KNOTS = 4  # a lookup can read two of the spare knots


def resolve_max_delay(module: nn.Module, max_delay: float | None) -> float:
    """Return `max_delay`, or by default the bound of the delay operators in `module`."""
    if max_delay is not None:
        return check_float("max_delay", max_delay, minimum=0)
    bounds = [child.longest for child in module.modules() if isinstance(child, Point | Window)]
    if math.inf in bounds:
        raise ArgumentError(
            "max_delay", "is required: a delay is unbounded, and a sampled history is finite"
        )
    return max(bounds, default=0.0)


@torch.no_grad()
def extend_max_delay(program: TracedProgram, max_delay: float, dt: float) -> float:
    """Return `max_delay`, or the program's longest constant delay if that needs a longer buffer.

    A buffer that is long enough keeps its size, because stored states have its shape.
    """
    if not find_lookups(program):
        return max_delay
    label_lookups(program, None)
    lags = evaluate_constant_lags(program, program.compute_inputs(program.constants))
    longest_lag = max(lags[lags.isfinite()].tolist(), default=0.0)
    reachable_knots = math.ceil(max_delay / dt) + _SPARE_KNOTS - 2
    return max_delay if longest_lag * (1 / dt) <= reachable_knots else longest_lag


class SampleHistory:
    """Emits code that resamples signals onto knots `dt` apart, so that a lookup needs no search.

    The current time is `phase` · dt after the knot `head`. Each signal has a ring buffer of
    `knot_count` rows, and one more row for its latest sample.
    """

    def __init__(
        self,
        loops: LoopEmitter,
        buffer: Buffer,
        signals: dict[str, StridedTensor],
        max_delay: float,
        dt: float,
    ) -> None:
        self.loops = loops
        self.signals = signals
        self.dt = dt
        self.knot_count = math.ceil(max_delay / dt) + _SPARE_KNOTS if signals else 1
        entry_count = self.knot_count * sum(math.prod(signal.shape) for signal in signals.values())
        if entry_count > MAX_HISTORY_ENTRIES:
            raise ArgumentError(
                "dt",
                f"= {dt:g} needs {entry_count:.3g} history entries for a delay of {max_delay:g}, "
                f"and the limit is {MAX_HISTORY_ENTRIES:,}",
            )
        self.head = buffer.allocate_elements(1)
        self.phase = buffer.allocate_elements(1)
        self.shapes = {
            name: (self.knot_count + 1, *signal.shape) for name, signal in signals.items()
        }
        self.rings = {
            name: buffer.allocate_elements(math.prod(shape)) for name, shape in self.shapes.items()
        }

    def emit_initialization(self) -> None:
        """Fill each ring buffer with the first sample of its signal."""
        for name, signal in self.signals.items():
            ring = StridedTensor.from_pointer(self.rings[name], self.shapes[name])
            self.loops.write_tensor(ring, signal.expand(ring.shape))

    def emit_append(self, elapsed: Value) -> Callable[[], None]:
        """Set the knots since the previous sample by linear interpolation to the current one.

        The next knot is extrapolated, so that lookups pass through the current sample.

        Returns:
            A function that emits the rollback. The next append overwrites every knot set here.
        """
        if not self.signals:
            return lambda: None
        code = self.loops.code
        latest_row = self.knot_count
        previous_phase = self.phase.value
        previous_head = self.head.value
        previous_samples = {
            name: self.loops.copy_tensor(self._get_row(name, latest_row)) for name in self.signals
        }
        elapsed_knots = elapsed * (1 / self.dt)
        crossed_knots = code.emit_instruction("floor", previous_phase + elapsed_knots)
        write_count = crossed_knots.clamp_max(self.knot_count - 1)
        phase = previous_phase + elapsed_knots - crossed_knots
        head = self._wrap_index((self.head.value + write_count).to("int"))
        for age in code.emit_range(write_count.to("int")):
            row_index = self._wrap_index(head - age)
            fraction = (crossed_knots - age - previous_phase) / elapsed_knots
            self._emit_knot(row_index, latest_row, fraction)
        self._emit_knot(self._wrap_index(head + 1), head, 1 / phase.clamp_min(1e-12))
        for name, signal in self.signals.items():
            self.loops.write_tensor(self._get_row(name, latest_row), signal)
        self.head.value = head
        self.phase.value = phase

        def emit_rollback() -> None:
            for age in code.emit_range(write_count.to("int") + 1):
                for name, sample in previous_samples.items():
                    self.loops.write_tensor(
                        self._get_row(name, self._wrap_index(head + 1 - age)), sample
                    )
            for name, sample in previous_samples.items():
                self.loops.write_tensor(self._get_row(name, latest_row), sample)
            self.head.value = previous_head
            self.phase.value = previous_phase

        return emit_rollback

    def emit_lookup(
        self, name: str, call: LoweringContext, lag: IRTensor, index: IRTensor | None
    ) -> Any:
        """Return the interpolated signal. A `lag` beyond the ring buffer sets the fault flag."""
        code = self.loops.code
        loops = self.loops
        lag_ndim = len(lag.shape)
        ring = StridedTensor.from_pointer(self.rings[name], self.shapes[name])
        head = self.head.value.to("int")
        phase = self.phase.value

        def emit_element(coordinates: Coordinates) -> Value:
            offset = phase - lag.read_elements(coordinates[:lag_ndim]).clamp_min(0.0) * (
                1 / self.dt
            )
            is_out_of_range = ~(offset >= 2 - self.knot_count)
            loops.set_fault_if(is_out_of_range)
            knot = code.emit_instruction("floor", code.where(is_out_of_range, 0.0, offset))
            component = list(coordinates[lag_ndim:])
            if index is not None:
                component.insert(
                    0, loops.check_index(index.read_elements(coordinates[:lag_ndim]), ring.shape[1])
                )
            row_index = head + knot.to("int")
            left, right = (
                ring.read_elements(
                    [VectorIndex.from_value(self._wrap_index(row_index + i)), *component]
                )
                for i in (0, 1)
            )
            return left + (offset - knot) * (right - left)

        return loops.copy_tensor(LazyTensor(call.shape, "float", emit_element))

    def _emit_knot(self, row_index: Value, start_index: Value | int, fraction: Value) -> None:
        """Store the point at `fraction` of the way from row `start_index` to the current sample."""
        for name, signal in self.signals.items():
            row = self._get_row(name, row_index)
            start = self._get_row(name, start_index)
            self.loops.write_tensor(row, _interpolate_rows(start, signal, fraction))

    def _wrap_index(self, index: Value) -> Value:
        code = self.loops.code
        index = code.where(index < 0, index + self.knot_count, index)
        return code.where(index >= self.knot_count, index - self.knot_count, index)

    def _get_row(self, name: str, index: Value | int) -> StridedTensor:
        shape = self.signals[name].shape
        row: Pointer = self.rings[name] + index * math.prod(shape)
        return StridedTensor.from_pointer(row, shape)


def _interpolate_rows(start: StridedTensor, end: StridedTensor, fraction: Value) -> LazyTensor:
    def emit_element(coordinates: Coordinates) -> Value:
        start_value = start.read_elements(coordinates)
        return start_value + fraction * (end.read_elements(coordinates) - start_value)

    return LazyTensor(end.shape, "float", emit_element)
