"""Trace, compile and verify an equation, reusing the previous result while it is still valid."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress

import numpy as np
import torch

from rnn_track.compiler.call_recorder import CallRecorder, ConstantBinding
from rnn_track.compiler.side_effects import find_first_change, snapshot_python_state
from rnn_track.compiler.trace import COMPILE_LOCK
from rnn_track.errors import UnsupportedError
from rnn_track.solve.determinism import check_deterministic_field
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import evaluate_equation, evaluate_levels, make_probe_point
from rnn_track.solve.event_location import MAX_LEVEL
from rnn_track.solve.fractional.native_engine import NativeFractionalIntegration
from rnn_track.solve.fractional.support import check_equation
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.native.gradient import DifferentiableIntegration
from rnn_track.solve.native.kernel import KernelInputs, SolverKernel
from rnn_track.solve.native.programs import EquationPrograms, ProgramTensors
from rnn_track.solve.state import Vector, flatten_parts


class KernelCache:
    """Holds one solver's latest trace, and a kernel for each set of inputs that need a gradient."""

    def __init__(self) -> None:
        # The ids of the tensors whose values the trace contains as constants.
        self._specialized_ids: set[int] | None = None
        self._binding: ConstantBinding | None = None
        self._programs: EquationPrograms | UnsupportedError
        self._kernels: dict[tuple[bool, ...] | None, SolverKernel | UnsupportedError] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KernelCache, ()  # a copied or pickled solver does not include machine code

    def create_integration(self, equation: Equation) -> NativeIntegration:
        """Return a native integration of `equation`, or raise `UnsupportedError`."""
        if equation.device.type != "cpu":
            raise UnsupportedError(f"its state is on {equation.device}")
        recording = self._revalidate_trace(equation) or self._trace_equation(equation)
        if isinstance(self._programs, UnsupportedError):
            raise UnsupportedError(*self._programs.args)
        assert self._binding is not None
        constants = self._binding.get_constants(recording)
        prepared = self._programs.prepare_inputs(constants)

        tensors = [*equation.initial_state, *recording.external_tensors]
        differentiate = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if differentiate and recording.modifies_autograd:
            raise UnsupportedError("its gradient goes through no_grad, autograd.grad or a Function")
        if equation.settings.is_fractional:
            check_equation(equation)
            if differentiate:
                raise UnsupportedError("it has no adjoint for a fractional_order")
        kernel, kernel_inputs = self._get_kernel(equation, self._programs, prepared, differentiate)
        self._specialized_ids = (
            recording.get_python_read_ids() if self._binding.is_reusable else None
        )
        integration_class = DifferentiableIntegration if differentiate else NativeIntegration
        if equation.settings.is_fractional:
            integration_class = NativeFractionalIntegration
        return integration_class(equation, kernel, kernel_inputs, constants)

    def can_substitute_tensors(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return whether these tensors of the last function reach the kernel only as inputs."""
        specialized_ids = self._specialized_ids
        return specialized_ids is not None and specialized_ids.isdisjoint(map(id, tensors))

    def _get_kernel(
        self,
        equation: Equation,
        programs: EquationPrograms,
        prepared: ProgramTensors,
        differentiate: bool,
    ) -> tuple[SolverKernel, KernelInputs]:
        """Return the cached kernel if it is valid for `prepared`, or else compile a new one."""
        key = None
        if differentiate:
            key = tuple(value.requires_grad for values in prepared for value in values)
        kernel = self._kernels.get(key)
        if isinstance(kernel, UnsupportedError):
            raise UnsupportedError(*kernel.args)
        if kernel is not None:
            kernel_inputs = kernel.pack_inputs(prepared)
            if kernel.is_valid_for(kernel_inputs):
                return kernel, kernel_inputs
        try:
            with COMPILE_LOCK:
                kernel = SolverKernel(equation, programs, prepared, differentiate)
            kernel_inputs = kernel.pack_inputs(prepared)
            _verify_kernel(equation, kernel, kernel_inputs)
        except UnsupportedError as error:
            self._kernels[key] = error
            raise
        self._kernels[key] = kernel
        return kernel, kernel_inputs

    def _revalidate_trace(self, equation: Equation) -> CallRecorder | None:
        """Return a new recording of the equation if it matches the last trace, or else None."""
        if self._binding is None:
            return None
        with suppress(Exception):  # `_trace_equation` raises it again, and reports it
            recording = _record_evaluation(equation, self._needs_promotion)
            if self._binding.is_valid_for(recording):
                return recording
        return None

    def _trace_equation(self, equation: Equation) -> CallRecorder:
        """Trace the equation if it has no side effects and is deterministic."""
        self._binding = None
        self._kernels = {}
        self._needs_promotion = True  # `Float64Promotion` adds a third to the cost of a recording
        check_deterministic_field(equation)
        with equation.translate_shape_errors():  # this call also runs any lazy initialization
            _record_evaluation(equation)
        functions = (
            equation.func,
            equation.observer,
            equation.history_function,
            equation.settings.events,
        )
        previous_state = snapshot_python_state(*functions)
        recording = _record_evaluation(equation)
        change = find_first_change(previous_state, snapshot_python_state(*functions))
        if change is not None:
            raise UnsupportedError(f"calling it changes Python state ({change})")
        try:
            with COMPILE_LOCK:
                self._programs = EquationPrograms.from_equation(equation)
        except UnsupportedError as error:
            self._programs = error
            self._binding = ConstantBinding(recording, [])
            raise
        binding = ConstantBinding(recording, self._programs)
        if not binding.matches_calls(_record_evaluation(equation)):
            raise UnsupportedError("its torch operations differ from one call to the next")
        self._binding = binding
        with suppress(Exception):  # without promotion, mixed dtypes can fail
            self._needs_promotion = not binding.matches_calls(_record_evaluation(equation, False))
        return recording


def _record_evaluation(equation: Equation, use_promotion: bool = True) -> CallRecorder:
    """Return the torch calls of one evaluation at the initial state."""
    recording = CallRecorder()
    state = [part.detach() for part in equation.initial_state]
    precision_mode = equation.precision_mode
    equation.precision_mode = precision_mode if use_promotion else nullcontext
    try:
        with torch.enable_grad():  # so that a no_grad inside the function is detected
            evaluate_equation(equation, equation.start, state, recording)
    finally:
        equation.precision_mode = precision_mode
    return recording


def _verify_kernel(equation: Equation, kernel: SolverKernel, kernel_inputs: KernelInputs) -> None:
    """Raise `UnsupportedError` unless the machine code matches eager evaluation at three points."""
    points = [(equation.start, [part.detach() for part in equation.initial_state])]
    points += [make_probe_point(equation, fraction) for fraction in (0.37, 0.81)]
    for time, state in points:
        eager = None
        # The field may be undefined at a probe point. The gradient mode must match the kernel's,
        # since a zero lag that requires a gradient reads the past and not the current state.
        with suppress(Exception), torch.set_grad_enabled(kernel.tape is not None):
            eager = evaluate_equation(equation, time, [x.detach().requires_grad_() for x in state])
        if eager is None:
            continue
        run = NativeIntegration(equation, kernel, kernel_inputs)
        run.set_state(time, flatten_parts(state))
        _compare_results(time, run.evaluate_slope_and_outputs(), [eager.slope, eager.outputs])
        for event_index, reset_state in enumerate(eager.reset_states):
            run = NativeIntegration(equation, kernel, kernel_inputs)
            run.set_state(time, flatten_parts(state))
            expected = [reset_state]
            with suppress(Exception), torch.set_grad_enabled(kernel.tape is not None):
                expected.append(evaluate_levels(equation, time, reset_state))
            if kernel.tape is not None:
                run.buffers.allocate_buffer(
                    "tape", (len(eager.reset_states) + 1) * kernel.tape.stride
                )
                run.buffers[kernel.workspace.tape_capacity] = len(eager.reset_states) + 1
            _compare_results(time, run.evaluate_event(event_index), expected)


def _compare_results(
    time: float, native: Sequence[Vector] | None, eager: Sequence[Sequence[torch.Tensor]]
) -> None:
    for actual, parts in zip(native or (), eager, strict=False):
        expected = flatten_parts(parts).detach().numpy() if parts else np.empty(0)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
        is_clamped = np.abs(actual) == MAX_LEVEL
        is_close = np.isclose(actual, expected, rtol=0, atol=1e-7 * scale, equal_nan=True)
        if not (is_close | is_clamped).all():
            raise UnsupportedError(
                f"its compiled code disagrees with eager evaluation at t={time:.6g}"
            )
