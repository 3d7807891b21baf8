"""Code generation for the memory of a fractional equation: see `fractional.exponentials`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnn_track.compiler.elementary import emit_exp, emit_power
from rnn_track.compiler.ir import Pointer, Value
from rnn_track.solve.fractional import exponentials
from rnn_track.solve.fractional.collocation import (
    POINTS,
    SLOPE_COEFFICIENTS,
    STAGE_COUNT,
    compute_weighted_sum,
)
from rnn_track.solve.fractional.exponentials import MAX_EXPONENT, MODE_COUNT, RATES
from rnn_track.solve.native.workspace import Workspace
from rnn_track.solve.state import Vector

LANES = 8  # it divides MODE_COUNT

_EXPONENT_MASK = 0x7FF << 52  # of a float64


class Component(NamedTuple):
    """One component of the state, within a generated loop."""

    loop_index: Value | int
    offset: Value  # in a padded state vector
    order_index: Value  # in `MemoryEmitter.distinct_orders`


class MemoryEmitter:
    """Emits the code that advances the modes, and that evaluates a step's baseline from them.

    Attributes:
        baseline: b at each of `POINTS`, one state vector after another.
        step_powers: hᵅ for each of `distinct_orders`.
    """

    def __init__(self, workspace: Workspace, orders: Vector) -> None:
        self.workspace = workspace
        self.code = code = workspace.code
        self.distinct_orders, order_indices = np.unique(orders, return_inverse=True)
        self.fractional_count = int((orders < 1).sum())
        pairs = zip(workspace.offsets, workspace.layout.sizes, strict=True)
        offsets = np.concatenate([np.arange(start, start + size) for start, size in pairs])
        fractional_first = np.argsort(orders == 1, kind="stable")
        self._offsets = code.add_constant_table(offsets[fractional_first])
        self._order_indices = code.add_constant_table(order_indices[fractional_first])
        self._orders = code.add_constant_table(self.distinct_orders)
        self._points = code.add_constant_table(POINTS)
        self._rates = code.add_constant_table(RATES)
        weights = [*map(exponentials.compute_mode_weights, self.distinct_orders)]
        self._weights = code.add_constant_table(np.concatenate(weights))

        allocate = workspace.vectors.allocate_elements
        self.time = allocate(1)
        self.horizon = allocate(1)  # 0 until the first step
        self.origin = workspace.allocate_vector()
        self.modes = allocate(self.fractional_count * MODE_COUNT)
        self.baseline = allocate(len(POINTS) * workspace.padded_size)
        self.step_powers = allocate(len(self.distinct_orders))
        self._horizon_powers = allocate(len(self.distinct_orders))
        self._mode_factors = allocate(len(POINTS) * MODE_COUNT)  # rows that all components share

    def iterate_components(self, count: int) -> Iterator[Component]:
        """Emit a loop over the first `count` components. The fractional ones come first."""
        for index in self.code.emit_range(count):
            yield Component(index, self._offsets[index], self._order_indices[index])

    def emit_update(self, slopes: Pointer) -> None:
        """Bring the modes to the current time. `slopes` are those of the last accepted step."""
        workspace = self.workspace
        code = self.code
        with code.emit_if(self.horizon.value.eq(0.0)):
            unit = (workspace.resolution.value.bitcast("int") & _EXPONENT_MASK).bitcast("float")
            self.horizon.value = exponentials.HORIZON_PER_RESOLUTION * unit
            self.time.value = workspace.time.value
            workspace.emit_copy(self.origin, workspace.state)
        with code.emit_if(self.time.value < workspace.time.value):
            self._emit_advance(
                slopes, (workspace.time.value - self.time.value) / self.horizon.value
            )
            self.time.value = workspace.time.value

    def emit_baseline(self, length: Value) -> None:
        """Compute `baseline` and `step_powers` for a step of `length`."""
        workspace = self.workspace
        code = self.code
        stride = workspace.padded_size
        for index in code.emit_range(len(self.distinct_orders)):
            self.step_powers[index] = emit_power(length, self._orders[index])
            self._horizon_powers[index] = emit_power(self.horizon.value, self._orders[index])
        relative_length = length / self.horizon.value
        for point in code.emit_range(len(POINTS)):
            workspace.emit_copy(self.baseline + point * stride, workspace.state)
            elapsed = self._points[point] * relative_length
            for mode in code.emit_range(MODE_COUNT, LANES):
                decay = _emit_decay(elapsed * self._rates.load(mode, LANES))
                self._mode_factors[point * MODE_COUNT + mode] = decay
        for component in self.iterate_components(self.fractional_count):
            modes = self.modes + component.loop_index * MODE_COUNT
            weights = self._weights + component.order_index * MODE_COUNT
            zero = code.as_value(0.0).broadcast_lanes(LANES)
            sums = [code.declare_variable(zero) for _ in POINTS]
            for mode in code.emit_range(MODE_COUNT, LANES):
                terms = weights.load(mode, LANES) * modes.load(mode, LANES)
                for point, total in enumerate(sums):
                    total.value += terms * self._mode_factors.load(point * MODE_COUNT + mode, LANES)
            origin = self.origin[component.offset]
            scale = self._horizon_powers[component.order_index]
            for point, total in enumerate(sums):
                memory = scale * total.value.reduce_lanes(Value.__add__)
                self.baseline[point * stride + component.offset] = origin + memory

    def load_rows(self, rows: Pointer, offset: Value, count: int = STAGE_COUNT) -> list[Value]:
        """Return one component of `count` consecutive state vectors."""
        return [rows[row * self.workspace.padded_size + offset] for row in range(count)]

    def _emit_advance(self, slopes: Pointer, length: Value) -> None:
        """Integrate the modes exactly over a step, whose `length` is relative to the horizon."""
        code = self.code
        for mode in code.emit_range(MODE_COUNT, LANES):
            exponent = length * self._rates.load(mode, LANES)
            decay = _emit_decay(exponent)
            moments = exponentials.compute_moments(code.where, exponent, decay, STAGE_COUNT)
            for row, factor in enumerate([decay, *(length * moment for moment in moments)]):
                self._mode_factors[row * MODE_COUNT + mode] = factor
        for component in self.iterate_components(self.fractional_count):
            modes = self.modes + component.loop_index * MODE_COUNT
            values = self.load_rows(slopes, component.offset)
            coefficients = [compute_weighted_sum(row, values) for row in SLOPE_COEFFICIENTS]
            for mode in code.emit_range(MODE_COUNT, LANES):
                total = self._mode_factors.load(mode, LANES) * modes.load(mode, LANES)
                for row, coefficient in enumerate(coefficients, 1):
                    total += coefficient * self._mode_factors.load(row * MODE_COUNT + mode, LANES)
                modes[mode] = total


def _emit_decay(exponent: Value) -> Value:
    return emit_exp(-exponent.clamp_max(MAX_EXPONENT))
