"""Levenberg–Marquardt around the interpreter, in native code, so that a whole fit is one call.

The SIMD lanes first hold perturbed copies of the parameters, for the finite-difference Jacobian,
and then eight damping factors.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from rnn_track.compiler import elementary
from rnn_track.compiler.ir import CodeBuilder, IRFunction, Pointer, Value
from rnn_track.compiler.jit import CompiledLibrary
from rnn_track.sysid.modular.interpreter import LANES, InterpreterEmitter

GRAM_SIZE = 128  # of the normal equations; row 0 belongs to the residual
# The row of `table` for each of `values`. A scale of 0 means multiplicative updates.
TABLE_FIELDS = ("value", "scale", "lower", "upper", "precision")
# The scalar inputs and outputs. The costs of the lanes follow them.
SCALAR_FIELDS = ("value_count", "total_weight", "tolerance", "cutoff", "gain", "offset")
_FINITE_DIFFERENCE_STEP = 1e-6
_DAMPING_FACTORS = 3e-3 * 8.0 ** np.arange(LANES)


class KernelBufferSpec(NamedTuple):
    dtype: str
    min_size: int


class FitKernel(NamedTuple):
    """A library whose function "fit" takes the addresses of the buffers, in this order."""

    library: CompiledLibrary
    buffer_specs: dict[str, KernelBufferSpec]


@cache
def get_fit_kernel() -> FitKernel:
    """Return the kernel, which is compiled on the first call."""
    code = CodeBuilder(32 * LANES)
    _FitEmitter(code)
    library = CompiledLibrary(code)
    specs = {
        buffer.name: KernelBufferSpec(f"{buffer.kind}64", buffer.size)
        for buffer in code.shared_buffers
    }
    return FitKernel(library, specs)


class _FitEmitter(InterpreterEmitter):
    """Emits `fit`, which minimizes Σ weight · (gain · output + offset − target)² over the unknowns.

    The gain and offset are solved exactly in every lane: both, only the gain, or neither, for a
    `linear_term_count` of 2, 1 or 0. Each value has a zero-mean prior with its `precision`. The fit
    stops when the relative improvement is below `tolerance`, or too slow for the cost to reach
    `cutoff`. It leaves the residual in the first lane of `outputs`.
    """

    def __init__(self, code: CodeBuilder):
        super().__init__(code)
        self.target = self.declare_float_buffer("target")
        self.weights = self.declare_float_buffer("weights")
        self.table = self.declare_float_buffer("table")
        self.scalars = self.declare_float_buffer("scalars")
        self.gram = self.declare_float_buffer("gram")
        self.cholesky_factor = self.declare_float_buffer("cholesky_factor")
        self.gram.buffer.allocate_elements(GRAM_SIZE * GRAM_SIZE)
        self.cholesky_factor.buffer.allocate_elements(GRAM_SIZE * GRAM_SIZE * LANES)
        self.costs = self.scalars + len(SCALAR_FIELDS)
        self.evaluate = self._emit_evaluate_function()
        with code.define_function("fit", exported=True):
            self._emit_fit_loop()

    def get_table_field(self, i: Value | int, name: str) -> Pointer:
        return self.table + (i * len(TABLE_FIELDS) + TABLE_FIELDS.index(name))

    def get_scalar_pointer(self, name: str) -> Pointer:
        return self.scalars + SCALAR_FIELDS.index(name)

    def _emit_fit_loop(self) -> None:
        code = self.code
        unknown_count = self.load_header("unknown_count")
        group_count = (unknown_count >> 3) + 1
        self._emit_table_broadcast()
        for iteration in code.emit_range(self.load_header("iterations")):
            for reverse_index in code.emit_range(group_count):
                group = group_count - 1 - reverse_index  # group 0 last, so that its cost remains
                self._emit_perturbation(group)
                code.emit_call(self.evaluate, group * self.load_sample_count() * LANES)
            cost = self.costs[0]
            code.emit_break_if(~(cost < np.inf) | (cost < 1e-26))
            noise_variance = cost / self.get_scalar_pointer("total_weight").value
            previous_cost = cost + noise_variance * self._emit_prior_penalty().take_lanes(0)
            self._emit_normal_equations(group_count)
            self._emit_damped_steps(cost, noise_variance)
            code.emit_call(self.evaluate, 0)
            self.costs[0] = self.costs.load(0, LANES) + noise_variance * self._emit_prior_penalty()
            best_lane = code.declare_variable(-1)
            min_cost = code.declare_variable(previous_cost)
            for lane in code.emit_range(LANES):
                with code.emit_if(self.costs[lane] < min_cost.value):
                    best_lane.value = lane
                    min_cost.value = self.costs[lane]
            code.emit_break_if(best_lane.value < 0)
            for i in code.emit_range(unknown_count + 1):
                self.get_table_field(i, "value").value = self.values[i * LANES + best_lane.value]
            ratio = min_cost.value / previous_cost
            projected_cost = min_cost.value * elementary.emit_power(ratio, 6)
            code.emit_break_if(ratio > 1 - self.get_scalar_pointer("tolerance").value)
            exceeds_cutoff = projected_cost > self.get_scalar_pointer("cutoff").value
            code.emit_break_if(exceeds_cutoff & (code.as_value(iteration) > 0))
        self._emit_table_broadcast()
        code.emit_call(self.evaluate, 0)

    def _emit_table_broadcast(self) -> None:
        """Copy each value of the table to all lanes."""
        for i in self.code.emit_range(self.get_scalar_pointer("value_count").value.to("int")):
            self.values[i * LANES] = self.get_table_field(i, "value").value.broadcast_lanes(LANES)

    def _emit_perturbation(self, group: Value) -> None:
        """Perturb one unknown in each lane of `group`. Lane 0 of group 0 stays unperturbed."""
        code = self.code
        lanes = code.make_constant(np.arange(LANES)) + group * LANES
        for i in code.emit_range(self.load_header("unknown_count") + 1):
            value = self.get_table_field(i, "value").value
            scale = self.get_table_field(i, "scale").value
            updated = value + _FINITE_DIFFERENCE_STEP * code.where(scale > 0, scale, value)
            self.values[i * LANES] = code.where(lanes.eq(i), updated, value)

    def _emit_prior_penalty(self) -> Value:
        total = self.code.declare_variable(self.zeros)
        for i in self.code.emit_range(self.load_header("unknown_count") + 1):
            value = self.values.load(i * LANES, LANES)
            total.value += self.get_table_field(i, "precision").value * value * value
        return total.value

    def _emit_evaluate_function(self) -> IRFunction:
        """Emit a function that simulates, converts outputs to residuals and stores the costs."""
        code = self.code
        with code.define_function("evaluate", "int") as evaluate:
            code.emit_call(self.simulate, *evaluate.parameters)
            outputs = self.outputs + evaluate.parameters[0]
            linear_term_count = self.load_header("linear_term_count")
            mean, square, product, cost = (code.declare_variable(self.zeros) for _ in range(4))
            target_mean = code.declare_variable(0.0)
            for k in code.emit_range(
                code.where(linear_term_count > 1, self.load_sample_count(), 0)
            ):
                weight = self.weights[k] * (1 / self.get_scalar_pointer("total_weight").value)
                mean.value += weight * outputs.load(k * LANES, LANES)
                target_mean.value += weight * self.target[k]
            for k in code.emit_range(
                code.where(linear_term_count > 0, self.load_sample_count(), 0)
            ):
                y = outputs.load(k * LANES, LANES) - mean.value
                square.value += self.weights[k] * y * y
                product.value += self.weights[k] * (self.target[k] - target_mean.value) * y
            # Regularizes the gain of an output that varies only by rounding.
            floor = (
                1e-18 * self.get_scalar_pointer("total_weight").value * mean.value * mean.value
                + 1e-200
            )
            gain = code.where(linear_term_count > 0, product.value / (square.value + floor), 1.0)
            offset = target_mean.value - gain * mean.value
            for k in code.emit_range(self.load_sample_count()):
                residual = gain * outputs.load(k * LANES, LANES) + (offset - self.target[k])
                outputs[k * LANES] = residual
                cost.value += self.weights[k] * residual * residual
            self.get_scalar_pointer("gain").value = gain.take_lanes(0)
            self.get_scalar_pointer("offset").value = offset.take_lanes(0)
            self.costs[0] = cost.value
        return evaluate

    def _emit_normal_equations(self, group_count: Value) -> None:
        """Compute the lower triangle of the Gram matrix [r J]ᵀ[r J]."""
        code = self.code
        sample_count = self.load_sample_count()
        is_first_lane = code.make_constant(np.arange(LANES) == 0)
        for k in code.emit_range(sample_count):
            base = self.outputs[k * LANES]
            weight = self.weights[k]
            for group in code.emit_range(group_count):
                index = (group * sample_count + k) * LANES
                differences = self.outputs.load(index, LANES) - base
                derivatives = differences * (1 / _FINITE_DIFFERENCE_STEP)
                is_residual = is_first_lane & code.as_value(group).eq(0)
                self.outputs[index] = weight * code.where(is_residual, base, derivatives)
        for a in code.emit_range(group_count):
            for b in code.emit_range(a + 1):
                sums = [code.declare_variable(self.zeros) for _ in range(LANES)]
                for k in code.emit_range(sample_count):
                    left = self.outputs + (a * sample_count + k) * LANES
                    right = self.outputs.load((b * sample_count + k) * LANES, LANES)
                    for lane, total in enumerate(sums):
                        total.value += left[lane] * right
                for lane, total in enumerate(sums):
                    self.gram[(a * LANES + lane) * GRAM_SIZE + b * LANES] = total.value

    def _emit_damped_steps(self, cost: Value, noise_variance: Value) -> None:
        """Take a damped step in each lane, by Cholesky factorization. Row 0 holds the solution."""
        code = self.code
        unknown_count = self.load_header("unknown_count")
        stride = unknown_count + 1

        def load_factor(i: Value | int, j: Value | int) -> Value:
            return self.cholesky_factor.load((i * stride + j) * LANES, LANES)

        def store_factor(i: Value | int, j: Value | int, value: Value) -> None:
            self.cholesky_factor[(i * stride + j) * LANES] = value

        def subtract_products(start: Value, i: Value | int, j: Value | int) -> Value:
            total = code.declare_variable(start.broadcast_lanes(LANES))
            for m in code.emit_range(j - 1):
                total.value -= load_factor(i, m + 1) * load_factor(j, m + 1)
            return total.value

        for n in code.emit_range(unknown_count):
            i = n + 1
            for m in code.emit_range(n):
                j = m + 1
                entry = subtract_products(self.gram[i * GRAM_SIZE + j], i, j)
                store_factor(i, j, entry * load_factor(j, j))
            precision = noise_variance * self.get_table_field(i, "precision").value
            curvature = self.gram[i * GRAM_SIZE + i]
            # Damping proportional to the cost bounds each step, even of an insensitive parameter.
            damping = code.make_constant(_DAMPING_FACTORS) * (cost + 1e-3 * curvature)
            diagonal = curvature + precision + damping
            store_factor(i, i, 1 / code.emit_instruction("sqrt", subtract_products(diagonal, i, i)))
            gradient = self.gram[i * GRAM_SIZE] + precision * self.get_table_field(i, "value").value
            store_factor(0, i, subtract_products(-gradient, 0, i) * load_factor(i, i))
        for n in code.emit_range(unknown_count):
            i = unknown_count - n
            total = code.declare_variable(load_factor(0, i))
            for m in code.emit_range(n):
                total.value -= load_factor(i + m + 1, i) * load_factor(0, i + m + 1)
            step = total.value * load_factor(i, i)
            store_factor(0, i, step)
            value, scale, lower, upper = (
                self.get_table_field(i, name).value for name in TABLE_FIELDS[:4]
            )
            step = code.where(step.eq(step), step, 0.0)
            multiplier = elementary.emit_exp(step.clamp_min(-2.0).clamp_max(2.0))
            updated = code.where(scale > 0, value + scale * step, value * multiplier)
            self.values[i * LANES] = updated.clamp_min(lower).clamp_max(upper)
