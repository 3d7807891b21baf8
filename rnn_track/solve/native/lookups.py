"""Code generation for lookups, the calls of `past`, and for their vector–Jacobian products."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from rnn_track.compiler.ir import IRFunction, Pointer, Value
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.ops import LoweringContext
from rnn_track.compiler.tensors import IRTensor, StridedTensor, VectorIndex
from rnn_track.solve.breakpoints import START_TOLERANCE
from rnn_track.solve.derivatives import differentiate_polynomial
from rnn_track.solve.equation import LOOKUP_SHIFT
from rnn_track.solve.methods import evaluate_polynomial
from rnn_track.solve.native.ring import RATE, StepRingBuffer


class _LookupSource(Enum):
    CURRENT_STATE = auto()
    HISTORY = auto()
    RING = auto()


class _Lookup(NamedTuple):
    """The read for one lag: `size` elements, from `offset` within a part of the state."""

    lag_index: Value | int  # in the flattened tensor of lags
    lag: Value
    time: Value
    offset: Value | int
    size: int
    cursor: Pointer
    is_variable: bool


@dataclass
class LookupCotangents:
    """The buffers to which lookups add their cotangents."""

    ring_bar: Pointer
    history_bar: Pointer
    emit_history_vjp: Callable[[Value], Value] | None  # time → its cotangent; None if constant


class LookupEmitter:
    """The lowering rules for `PAST` and `PAST_VJP`.

    Attributes:
        history: The generated function of time that writes `history_parts`.
        stage_fraction: If set, all steps are uniform and this is the stage's node cᵢ.
        time_buffer: If set, the next variable lookup stores its delayed times here.
        history_slope: Like `history` and `history_parts`, for its derivative. None means zero.
        is_right_continuous: Whether a lookup at a jump returns the value after it.
    """

    def __init__(
        self,
        ring: StepRingBuffer,
        loops: LoopEmitter,
        history: IRFunction,
        history_parts: list[Pointer],
    ) -> None:
        self.ring = ring
        self.workspace = ring.workspace
        self.code = ring.code
        self.loops = loops
        self.history = history
        self.history_parts = history_parts
        self.cotangents: LookupCotangents | None = None
        self.stage_fraction: Value | None = None
        self.time_buffer: Pointer | None = None
        self.history_slope: tuple[IRFunction, list[Pointer]] | None = None
        self.is_right_continuous = False

    def emit_past_read(
        self,
        call: LoweringContext,
        t: IRTensor,
        x: IRTensor,
        lag: IRTensor,
        index: IRTensor | None,
        part: int,
        is_variable: bool,
        needs_grad: bool,
    ) -> StridedTensor:
        """Return state part `part` at t − lag, or its derivative: see `PastReader`."""
        workspace = self.workspace
        is_derivative, part = divmod(part, len(workspace.offsets))
        code = self.code
        ring = self.ring
        result = self._allocate_temporary(call.shape)
        current_state = self.loops.materialize_in_memory(x)
        history = self.history_slope if is_derivative else (self.history, self.history_parts)

        def emit_copy(lookup: _Lookup, load: Callable[[Value | int, int], Value]) -> None:
            for start, width in code.iterate_chunks(lookup.size):
                result[lookup.lag_index * lookup.size + start] = load(lookup.offset + start, width)

        for lookup in self._iterate_lookups(t, x, lag, index, is_variable):
            if is_variable:
                self._emit_variable_lag_check(lookup)
            is_held = part in workspace.held_parts and not is_derivative
            for source in self._iterate_source_branches(lookup, needs_grad, is_derivative, is_held):
                if source is _LookupSource.CURRENT_STATE:
                    if not is_held:
                        workspace.has_zero_lag.value = 1
                    emit_copy(lookup, current_state.load)
                elif source is _LookupSource.HISTORY and history is None:
                    emit_copy(lookup, lambda _, width: code.as_value(0.0).broadcast_lanes(width))
                elif source is _LookupSource.HISTORY and history is not None:
                    function, history_parts = history
                    code.emit_call(function, lookup.time.clamp_max(workspace.start_time.value))
                    emit_copy(lookup, history_parts[part].load)
                else:
                    step, theta = self._emit_step_index(lookup)
                    slot = ring.get_slot(step)
                    coefficients = [slot + offset for offset in ring.coefficient_offsets[part]]
                    coefficients = coefficients[:1] if is_held else coefficients
                    rate = slot[RATE] if is_derivative else None
                    emit_copy(lookup, partial(_emit_polynomial, theta, coefficients, rate))
        if is_variable and self.time_buffer is not None:
            self.time_buffer += math.prod(lag.shape)
        return self._convert_temporary(result, call.shape)

    def emit_vjp(
        self,
        call: LoweringContext,
        cotangent: IRTensor,
        t: IRTensor,
        x: IRTensor,
        lag: IRTensor,
        index: IRTensor | None,
        part: int,
        is_variable: bool,
        needs_grad: bool,
    ) -> list[StridedTensor]:
        """Add `cotangent` to that of each lookup's source. Return the cotangents of x and lag."""
        workspace = self.workspace
        code = self.code
        ring = self.ring
        cotangents = self.cotangents
        assert cotangents is not None
        is_derivative, part = divmod(part, len(workspace.offsets))
        seeds = self.loops.materialize_in_memory(cotangent)
        state_bar = self._allocate_temporary(x.shape)
        lag_bar = self._allocate_temporary(lag.shape)
        for offset, width in code.iterate_chunks(math.prod(x.shape)):
            state_bar[offset] = code.as_value(0.0).broadcast_lanes(width)
        for lookup in self._iterate_lookups(t, x, lag, index, is_variable):
            seed = seeds + lookup.lag_index * lookup.size
            time_bar = code.declare_variable(0.0)
            for source in self._iterate_source_branches(lookup, needs_grad, is_derivative):
                if is_derivative:  # its history and its lag have no gradient in generated code
                    if source is _LookupSource.RING:
                        self._emit_derivative_vjp(lookup, part, seed, cotangents.ring_bar)
                elif source is _LookupSource.CURRENT_STATE:
                    self._emit_accumulation(lookup, state_bar, seed)
                elif source is _LookupSource.HISTORY:
                    part_bar = cotangents.history_bar + workspace.offsets[part]
                    self._emit_accumulation(lookup, part_bar, seed)
                    if cotangents.emit_history_vjp is not None:
                        time = lookup.time.clamp_max(workspace.start_time.value)
                        time_bar.value = cotangents.emit_history_vjp(time)
                else:
                    step, theta = ring.emit_step_search(lookup.time, lookup.cursor)
                    power = code.as_value(1.0)
                    for offset in ring.coefficient_offsets[part]:
                        slot_bar = ring.get_cotangent_slot(step, cotangents.ring_bar)
                        self._emit_accumulation(lookup, slot_bar + offset, seed, power)
                        power = power * theta
                    if needs_grad:
                        slot = ring.get_slot(step)
                        time_bar.value = self._emit_time_cotangent(lookup, slot, theta, part, seed)
            lag_bar[lookup.lag_index] = -time_bar.value
        return [
            self._convert_temporary(state_bar, x.shape),
            self._convert_temporary(lag_bar, lag.shape),
        ]

    def _emit_derivative_vjp(
        self, lookup: _Lookup, part: int, seed: Pointer, ring_bar: Pointer
    ) -> None:
        ring = self.ring
        step, theta = ring.emit_step_search(lookup.time, lookup.cursor)
        slot_bar = ring.get_cotangent_slot(step, ring_bar)
        factor = ring.get_slot(step)[RATE]
        for power, offset in enumerate(ring.coefficient_offsets[part][1:], 1):
            self._emit_accumulation(lookup, slot_bar + offset, seed, power * factor)
            factor = factor * theta

    def _emit_accumulation(
        self, lookup: _Lookup, target: Pointer, seed: Pointer, factor: Value | float = 1.0
    ) -> None:
        """Add factor · seed to the elements of `target` that `lookup` reads."""
        for start, width in self.code.iterate_chunks(lookup.size):
            offset = lookup.offset + start
            target[offset] = target.load(offset, width) + factor * seed.load(start, width)

    def _emit_step_index(self, lookup: _Lookup) -> tuple[Value, Value]:
        """Return the stored step that contains the lookup's time, and θ in it."""
        if self.stage_fraction is None:
            return self.ring.emit_step_search(lookup.time, lookup.cursor)
        return self.ring.emit_uniform_index(self.stage_fraction, lookup.lag)

    def _emit_time_cotangent(
        self, lookup: _Lookup, slot: Pointer, theta: Value, part: int, seed: Pointer
    ) -> Value:
        """Return seed · ẋ at the lookup's time."""
        total = self.code.declare_variable(0.0)
        coefficients = [slot + offset for offset in self.ring.coefficient_offsets[part]]
        for start, width in self.code.iterate_chunks(lookup.size):
            offset = lookup.offset + start
            derivative = _emit_polynomial(theta, coefficients, slot[RATE], offset, width)
            total.value += (derivative * seed.load(start, width)).reduce_lanes(Value.__add__)
        return total.value

    def _iterate_lookups(
        self, t: IRTensor, x: IRTensor, lag: IRTensor, index: IRTensor | None, is_variable: bool
    ) -> Iterator[_Lookup]:
        """Emit a loop over the entries of `lag`, and yield the lookup inside it."""
        lag_count = math.prod(lag.shape)
        time = t.read_elements(())
        if self.is_right_continuous:
            time = time + LOOKUP_SHIFT * self.workspace.resolution.value
        lags = self.loops.make_contiguous(lag)
        rows = None if index is None else self.loops.make_contiguous(index)
        size = math.prod(x.shape[index is not None :])
        cursors = self.workspace.cursors.allocate_elements(lag_count)
        for lag_index in self.code.emit_range(lag_count):
            row = VectorIndex.from_value(0)
            if rows is not None:
                row = self.loops.check_index(rows.read_flat_element(lag_index), x.shape[0])
            value = lags.read_flat_element(lag_index).assume_uniform()
            offset = row.to_value(self.code) * size
            yield _Lookup(
                lag_index, value, time - value, offset, size, cursors + lag_index, is_variable
            )

    def _iterate_source_branches(
        self, lookup: _Lookup, needs_grad: bool, is_derivative: int, is_held: bool = False
    ) -> Iterator[_LookupSource]:
        """Emit one branch for each possible source of `lookup`, and yield the source inside it."""
        workspace = self.workspace
        code = self.code
        if self.stage_fraction is not None:
            yield _LookupSource.RING
            return
        resolution = workspace.resolution.value
        # The current state has no derivative with respect to time or the lag.
        is_current = (
            code.as_value(False) if needs_grad or is_derivative else lookup.lag <= resolution
        )
        if is_held and not workspace.has_adjoint:  # this saves the iteration of an overlapping step
            is_current = is_current | (lookup.time > workspace.time.value + resolution)
        with code.emit_if(is_current):
            yield _LookupSource.CURRENT_STATE
        with code.emit_else():
            with code.emit_if(lookup.time > workspace.time.value + resolution):
                workspace.has_overlap.value = 1
            start = workspace.start_time.value
            if is_derivative:
                start = start + (START_TOLERANCE if lookup.is_variable else 0.25) * resolution
            is_before_start = lookup.time < start
            with code.emit_if(is_before_start | (workspace.newest_step.value < 0)):
                yield _LookupSource.HISTORY
            with code.emit_else():
                yield _LookupSource.RING

    def _emit_variable_lag_check(self, lookup: _Lookup) -> None:
        """Set the fault flag if the lag is out of range, and store the lookup's time."""
        workspace = self.workspace
        resolution = workspace.resolution.value
        is_negative = lookup.lag < -resolution
        with self.code.emit_if(is_negative | (lookup.lag > workspace.max_delay.value + resolution)):
            workspace.has_invalid_lag.value = self.loops.fault.value = 1
            workspace.invalid_lag.value = lookup.lag
            workspace.invalid_lag_time.value = lookup.time + lookup.lag
        if self.time_buffer is not None:
            self.time_buffer[lookup.lag_index] = lookup.time

    def _allocate_temporary(self, shape: tuple[int, ...]) -> Pointer:
        if self.loops.fits_in_registers(shape):
            return self.code.allocate_stack_array("float", math.prod(shape))
        return self.loops.materialize_in_memory(self.loops.allocate_tensor(shape, "float"))

    def _convert_temporary(self, array: Pointer, shape: tuple[int, ...]) -> StridedTensor:
        """Return a temporary array as a tensor, which is in registers if it is small."""
        tensor = StridedTensor.from_pointer(array, shape)
        return self.loops.copy_tensor(tensor) if self.loops.fits_in_registers(shape) else tensor


def _emit_polynomial(
    theta: Value, coefficients: list[Pointer], rate: Value | None, offset: Value | int, width: int
) -> Value:
    """Return one chunk of a stored step, or of its time derivative if `rate` = dθ/dt is given."""
    terms = [array.load(offset, width) for array in coefficients]
    if rate is None:
        return evaluate_polynomial(theta, terms)
    return rate * evaluate_polynomial(theta, differentiate_polynomial(terms))
