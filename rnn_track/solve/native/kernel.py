"""The machine code for one equation and one Runge–Kutta method."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.ir import CodeBuilder
from rnn_track.compiler.jit import CompiledLibrary, get_register_file_lanes, get_register_width
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.vectorize import (
    vectorize_with_masked_control,
    vectorize_with_uniform_control,
)
from rnn_track.errors import UnsupportedError
from rnn_track.solve.equation import Equation
from rnn_track.solve.event_schedule import EventStructure
from rnn_track.solve.fractional.native_stepping import FractionalEmitter
from rnn_track.solve.native.adjoint import AdjointEmitter
from rnn_track.solve.native.events import EventEmitter
from rnn_track.solve.native.functions import EquationEmitter
from rnn_track.solve.native.programs import (
    EquationPrograms,
    ProgramIndex,
    ProgramTensors,
    evaluate_constant_lags,
    get_lookup_arguments,
    label_lookups,
    list_lookup_parts,
)
from rnn_track.solve.native.radau_stepping import RadauEmitter
from rnn_track.solve.native.stepping import IntegratorEmitter
from rnn_track.solve.native.tape import Tape
from rnn_track.solve.native.workspace import Workspace

MAX_VECTOR_WIDTH = 64  # a tensor of up to this many elements stays in registers

# The buffers that differ between members in lockstep. They share all others.
PER_MEMBER_BUFFERS = (
    "vectors",
    "ring",
    "outputs",
    "float_inputs",
    "int_inputs",
    "float_scratch",
    "int_scratch",
)
# Members with independent steps access these at different offsets, so each has a contiguous row.
MEMBER_MAJOR_BUFFERS = ("ring", "outputs")

_LANE_VARIANT_WIDTH = 8
_MAX_VALUES_PER_LANE = 1024  # states and parameters; with more, the lanes exceed the L1 cache


class KernelInputs(NamedTuple):
    """The values that a kernel takes from the function's tensors."""

    floats: Tensor  # differentiable
    ints: Tensor
    specialized_ints: Tensor  # the integers that are compiled into the code
    field_lags: Tensor  # the constant ones
    output_lags: Tensor  # followed by those of the resets, and then of the conditions


class SolverKernel:
    """Generates and compiles the integrator.

    With `differentiate`, it includes the adjoint for the inputs that currently require a gradient.
    """

    def __init__(
        self,
        equation: Equation,
        programs: EquationPrograms,
        prepared: ProgramTensors,
        differentiate: bool,
        vector_width: int = MAX_VECTOR_WIDTH,
    ) -> None:
        self.programs = programs
        self._prepared = [[value.detach() for value in values] for values in prepared]
        for program, values in zip(programs, prepared, strict=True):
            pairs = zip(program.inputs, values, strict=True)
            gradient_inputs = [node for node, value in pairs if value.requires_grad]
            label_lookups(program, gradient_inputs if differentiate else None)
        slope_inputs = () if programs.slope_index is None else prepared[programs.slope_index]
        if differentiate and any(value.requires_grad for value in slope_inputs):
            raise UnsupportedError("past.derivative reads a history that requires a gradient")
        self.variable_lags_require_grad = any(
            lookup.is_variable and lookup.needs_grad
            for lookup in get_lookup_arguments(programs.field)
        )
        self.has_variable_lags = any(
            lookup.is_variable for program in programs for lookup in get_lookup_arguments(program)
        )

        self.code = CodeBuilder(vector_width)
        events = equation.settings.events
        self.constant_lookup_parts = list_lookup_parts(programs.field, is_variable=False)
        if programs.conditions_index is not None:  # a step must not span a pulse that they read
            parts = list_lookup_parts(programs[programs.conditions_index], is_variable=False)
            self.constant_lookup_parts = np.append(self.constant_lookup_parts, parts)
        self.variable_lookup_parts = list_lookup_parts(programs.field, is_variable=True)
        held_parts = programs.find_held_parts() if events else []
        self.event_structure = EventStructure(
            self.constant_lookup_parts, programs.find_changed_parts(), held_parts
        )
        self.workspace = Workspace(
            self.code, equation.layout, equation.settings.tableau, held_parts, differentiate
        )
        self.workspace.dense_parts = sorted(
            {*self.workspace.moving_parts, *programs.find_interpolated_parts()}
        )
        loops = LoopEmitter(self.code, accumulator_lanes=get_register_file_lanes() // 2)
        self.functions = EquationEmitter(
            self.workspace, loops, programs, prepared, equation.output_layout
        )
        self.tape = Tape(self.workspace) if differentiate else None
        self.radau = None
        if equation.settings.tableau.is_implicit:
            if differentiate:
                raise UnsupportedError('method="radau" has no compiled adjoint for gradients')
            self.radau = RadauEmitter(self.functions, programs.field, prepared[ProgramIndex.FIELD])
        is_sampled = equation.settings.is_sampled
        self.integrator = self.radau or (
            FractionalEmitter(self.functions, is_sampled, equation.orders)
            if equation.settings.is_fractional
            else IntegratorEmitter(self.functions, self.tape, is_sampled)
        )
        self.events = EventEmitter(self.functions, self.tape, programs, events) if events else None
        self.integrator.events = self.events
        self.integrator.emit_integration_loop()
        self.adjoint = None
        if self.tape:
            self.adjoint = AdjointEmitter(self.integrator, self.tape, programs, prepared)
            self.adjoint.emit_backward_loop()
        self._specialized_ints = self._append_band_check(
            self.functions.inputs.get_embedded_integers(), prepared
        )
        self.lane_compile_seconds = 0.0
        self.may_have_switches = True  # until `solve.gradients` has found none

    @cached_property
    def library(self) -> CompiledLibrary:
        """The machine code for one run on the host."""
        return CompiledLibrary(self.code)

    @cached_property
    def lockstep_library(self) -> CompiledLibrary | None:
        """The variant with one member per SIMD lane and common steps, or None if unsupported."""
        if self.programs.conditions_index is not None:
            return None
        return self._compile_lane_variant(
            "lockstep", partial(vectorize_with_uniform_control, per_member=PER_MEMBER_BUFFERS)
        )

    @cached_property
    def masked_library(self) -> CompiledLibrary | None:
        """The variant in which the SIMD lanes step independently, or None if unsupported."""
        excluded = (*MEMBER_MAJOR_BUFFERS, "times")
        interleaved = [
            buffer.name for buffer in self.code.shared_buffers if buffer.name not in excluded
        ]
        vectorize = partial(
            vectorize_with_masked_control, per_member=interleaved, row_major=MEMBER_MAJOR_BUFFERS
        )
        return self._compile_lane_variant("masked", vectorize, extra_buffer_count=2)

    def emit_forward_program(self, equation: Equation, vector_width: int) -> CodeBuilder:
        """Return `integrate` for another `vector_width`, which changes only the scratch buffers."""
        return SolverKernel(equation, self.programs, self._prepared, False, vector_width).code

    def pack_inputs(self, prepared: ProgramTensors) -> KernelInputs:
        """Return the programs' inputs in the layout of the kernel's input buffers."""
        inputs = self.functions.inputs
        values = [value for program_inputs in prepared for value in program_inputs]
        values += self.adjoint.prepare_inputs(prepared) if self.adjoint else []
        if self.radau:
            values += self.radau.jacobian.prepare_inputs(prepared[ProgramIndex.FIELD])
        field_lags, output_lags = map(
            evaluate_constant_lags, self.programs[:2], prepared[:2], strict=True
        )
        if self.events:
            other_lags = map(evaluate_constant_lags, self.programs[2:], prepared[2:], strict=True)
            output_lags = torch.cat([output_lags, *other_lags])
        return KernelInputs(
            *inputs.pack_inputs(values),
            self._append_band_check(inputs.get_embedded_integers(values), prepared),
            field_lags,
            output_lags,
        )

    def is_valid_for(self, kernel_inputs: KernelInputs) -> bool:
        """Return whether `kernel_inputs` has the integers that are compiled into the code."""
        return bool((kernel_inputs.specialized_ints == self._specialized_ints).all())

    def _append_band_check(self, integers: Tensor, prepared: ProgramTensors) -> Tensor:
        """Append an integer that is 0 while the inputs have the zeros of the Jacobian's band."""
        if self.radau is None:
            return integers
        count = self.radau.jacobian.structure.count_violations(prepared[ProgramIndex.FIELD])
        return torch.cat([integers, count])

    def _compile_lane_variant(
        self, name: str, vectorize: Callable[..., CodeBuilder], extra_buffer_count: int = 0
    ) -> CompiledLibrary | None:
        def rewrite_code(code: CodeBuilder) -> CodeBuilder:
            # Vectorizing across members makes one instruction per element. `integrate` is emitted
            # again with loops over the state, or instruction fetch would dominate the run time.
            functions = code.functions
            code.width = _LANE_VARIANT_WIDTH
            code.functions = [function for function in functions if not function.exported]
            try:
                self.integrator.emit_integration_loop()
                return vectorize(code, lanes=get_register_width())
            finally:
                code.width = MAX_VECTOR_WIDTH
                code.functions = functions

        start_time = time.perf_counter()
        sizes = {buffer.name: buffer.size for buffer in self.code.shared_buffers}
        if self.workspace.padded_size + sizes["float_inputs"] > _MAX_VALUES_PER_LANE:
            return None
        try:
            return self.library.compile_variant(name, self.code, rewrite_code, extra_buffer_count)
        except UnsupportedError:
            return None
        finally:
            self.lane_compile_seconds += time.perf_counter() - start_time
