"""Lowers a `DiscreteTimeSystem` to one `step` function, for both machine code and exported C."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnn_track.compiler.inputs import InputPacker
from rnn_track.compiler.ir import Buffer, CodeBuilder, Pointer, Value
from rnn_track.compiler.loops import LoopEmitter, map_elementwise
from rnn_track.compiler.lower import GraphLowering
from rnn_track.compiler.tensors import StridedTensor
from rnn_track.compiler.trace import TracedProgram
from rnn_track.control.sampled.discrete_system import MAX_GAP_SAMPLES, DiscreteTimeSystem, Shapes
from rnn_track.control.sampled.history import SampleHistory
from rnn_track.solve.native.programs import PAST, find_lookups, trace_with_past
from rnn_track.systems.plant import enter_solver_context

# `check_sample_time` admits a loop gain of 1.5 per sample, and an integrator is unstable at 2.
_MAX_INTERVAL_RATIO = 4 / 3
_INTERVAL_SMOOTHING = 1 / 32  # jitter, one gap or 10 % of dropped calls stays within that ratio


class StepStatus(IntEnum):
    """The result of a controller's `step`. docs/sampled.md gives the order of precedence.

    After `NO_MEASUREMENT` and `WRONG_RATE` the output is new. After any other status but `OK`,
    the output and the controller's state are unchanged.
    """

    OK = 0
    SKIPPED = 1  # an input was not finite, or a measurement was out of range
    DIVERGED = 2  # the new output or state was not finite
    LOOKUP_OUT_OF_RANGE = 3  # a delay or an index was out of range
    BAD_TIME = 4  # t was not finite or did not increase, so the kernel was not called
    NO_MEASUREMENT = 5  # a model's prediction replaced a missing measurement
    WRONG_RATE = 6  # the mean interval between calls is not within 3/4 to 4/3 of dt


class BufferField(NamedTuple):
    """The location and shape of a named tensor in one of a kernel's buffers."""

    array: Pointer
    shape: tuple[int, ...]


class TracedSystem:
    """The methods of a `DiscreteTimeSystem`, traced as programs over flat lists of tensors."""

    def __init__(self, system: DiscreteTimeSystem) -> None:
        self.system = system
        t = torch.zeros((), dtype=torch.float64)
        inputs = {name: t.new_zeros(shape) for name, shape in system.input_shapes.items()}
        with enter_solver_context():
            state = system.make_initial_state(t, inputs)
        self.state_shapes: Shapes = {name: tuple(value.shape) for name, value in state.items()}
        arguments = inputs | state
        if system.reads_previous_output:
            arguments["output"] = t.new_zeros(system.output_shape)
        self.argument_names = list(arguments)
        self.initial_program = trace_with_past(self._call_initializer, [t, *inputs.values()])
        zeros = [t.new_zeros(value.shape) for value in arguments.values()]
        self.step_program = trace_with_past(self._call_forward, [t, t.clone(), *zeros])
        self.programs = [self.initial_program, self.step_program]
        if system.has_sensor_range:
            self.mask_program = trace_with_past(
                lambda measurement: [system.mask_out_of_range(measurement)], [inputs["measurement"]]
            )
            self.programs.append(self.mask_program)
        delayed_indices: set[Any] = {lookup.args[4] for lookup in find_lookups(self.step_program)}
        self.delayed_names = [self.argument_names[index] for index in sorted(delayed_indices)]

    def _call_initializer(self, t: Tensor, *values: Tensor) -> list[Tensor]:
        inputs = dict(zip(self.system.input_shapes, values, strict=True))
        state = self.system.make_initial_state(t, inputs)
        return [state[name] for name in self.state_shapes]

    def _call_forward(self, t: Tensor, elapsed: Tensor, *values: Tensor) -> list[Tensor]:
        arguments = dict(zip(self.argument_names, values, strict=True))

        def read_history(name: str, lag: Any, index: Tensor | None) -> Tensor:
            lag = torch.as_tensor(lag, dtype=torch.float64)
            if index is not None:
                lag, index = torch.broadcast_tensors(lag, torch.as_tensor(index))
            signal_index = self.argument_names.index(name)
            return PAST(t, arguments[name], lag, index, signal_index, True, False)

        inputs = {name: value for name, value in arguments.items() if name not in self.state_shapes}
        state = {name: arguments[name] for name in self.state_shapes}
        state, output = self.system(t, elapsed, state, inputs, read_history)
        return [output, *(state[name] for name in self.state_shapes)]


class StepKernel:
    """Emits the function `step` into `code`.

    Attributes:
        port_fields: What the caller sets: "t", "interval" (the time since the previous call), the
            system's inputs, and "extended". A caller that sets the `extended_inputs` also sets
            "extended" to 1, which `step` clears.
        state_fields: What persists between calls, initially zero: "started", "waited" (the time
            since the last valid sample), "missed", "output", the system's state and its history.
            These names are the keys of a saved state.
        interval_deviation: The exponential moving average of interval/dt − 1. It describes the
            caller and does not affect the output, so a saved state omits it.
    """

    def __init__(self, traced: TracedSystem, code: CodeBuilder) -> None:
        self.traced = traced
        self.code = code
        system = traced.system
        port_buffer = code.add_shared_buffer("ports", "float")
        state_buffer = code.add_shared_buffer("kept", "float")  # a member of the exported C struct
        self.loops = LoopEmitter(code, accumulator_lanes=2 * code.width)
        self.inputs = InputPacker(code)
        port_shapes = {"t": (), "interval": (), **system.input_shapes, "extended": ()}
        self.port_fields = _allocate_fields(port_buffer, port_shapes)
        bookkeeping = {"started": (), "waited": (), "missed": (), "output": system.output_shape}
        self.state_fields = _allocate_fields(state_buffer, bookkeeping | traced.state_shapes)
        self.tensors = {
            name: StridedTensor.from_pointer(field.array, field.shape)
            for name, field in (self.port_fields | self.state_fields).items()
        }
        signals = {name: self.tensors[name] for name in traced.delayed_names}
        history = SampleHistory(self.loops, state_buffer, signals, system.max_delay, system.dt)
        self.history = history
        self.state_fields["head"] = BufferField(history.head, ())
        self.state_fields["phase"] = BufferField(history.phase, ())
        for name, ring in history.rings.items():
            self.state_fields[f"past {name}"] = BufferField(ring, history.shapes[name])
        self.interval_deviation = state_buffer.allocate_elements(1)
        self._constants: dict[fx.Node, StridedTensor] = {}
        for program in traced.programs:
            self._constants |= self.inputs.add_inputs(program.inputs, _evaluate_constants(program))
        with code.define_function("step", exported=True):
            self._emit_step()

    def pack_constants(self) -> tuple[Tensor, Tensor]:
        """Return the contents of the last two shared buffers, from the system's current tensors."""
        return self.inputs.pack_inputs(self._collect_constants())

    def has_stale_constants(self) -> bool:
        """Return whether an integer tensor that is compiled into the code has changed since."""
        compiled = self.inputs.get_embedded_integers()
        if not len(compiled):
            return False
        return not torch.equal(
            compiled, self.inputs.get_embedded_integers(self._collect_constants())
        )

    def _collect_constants(self) -> list[Tensor]:
        return [value for program in self.traced.programs for value in _evaluate_constants(program)]

    def _emit_step(self) -> None:
        code = self.code
        loops = self.loops
        traced = self.traced
        system = traced.system
        started = self.state_fields["started"].array
        elapsed = self.state_fields["waited"].array
        missed_count = self.state_fields["missed"].array
        loops.fault.value = 0
        missed_count.value = missed_count.value + 1  # cleared below if the sample is valid
        self._mask_extended_inputs()
        if system.has_sensor_range:
            masked = self._emit_program(traced.mask_program, ["measurement"])
            self._store_values(["measurement"], masked)
        interval = self.port_fields["interval"].array
        elapsed.value = code.where(started.value > 0, elapsed.value + interval[0], 0)
        rate_status = self._emit_rate_check()
        required_names = [
            name for name in system.input_shapes if name not in system.optional_inputs
        ]
        with code.emit_if(
            self._emit_non_finite_check([self.tensors[name] for name in required_names])
        ):
            code.emit_return(int(StepStatus.SKIPPED))
        was_started = started.value
        with code.emit_if(was_started.eq(0)):
            initial_state = self._emit_program(traced.initial_program, ["t", *system.input_shapes])
            self._store_values(list(traced.state_shapes), initial_state)
            self.history.emit_initialization()
            started.value = 1
        emit_rollback = self.history.emit_append(elapsed.value)
        results = self._emit_program(traced.step_program, ["t", "waited", *traced.argument_names])
        has_fault = loops.fault.value.ne(0)
        with code.emit_if(has_fault | self._emit_non_finite_check(results)):
            emit_rollback()  # otherwise a delayed lookup would return the rejected sample
            started.value = was_started
            with code.emit_if(has_fault):
                code.emit_return(int(StepStatus.LOOKUP_OUT_OF_RANGE))
            code.emit_return(int(StepStatus.DIVERGED))
        elapsed.value = 0
        self._store_values(["output", *traced.state_shapes], results)
        if "measurement" in system.optional_inputs:
            with code.emit_if(self._emit_non_finite_check([self.tensors["measurement"]])):
                code.emit_return(int(StepStatus.NO_MEASUREMENT))
        missed_count.value = 0
        code.emit_return(rate_status)

    def _emit_rate_check(self) -> Value:
        """Update `interval_deviation`, and return `WRONG_RATE` or `OK`."""
        code = self.code
        deviation = self.interval_deviation
        with code.emit_if(self.state_fields["started"].array.value > 0):
            interval_ratio = self.port_fields["interval"].array.value * (1 / self.traced.system.dt)
            change = interval_ratio.clamp_max(MAX_GAP_SAMPLES) - 1 - deviation.value
            deviation.value = deviation.value + _INTERVAL_SMOOTHING * change
        mean_ratio = deviation.value + 1
        is_wrong = (mean_ratio > _MAX_INTERVAL_RATIO) | (mean_ratio < 1 / _MAX_INTERVAL_RATIO)
        return code.where(is_wrong, int(StepStatus.WRONG_RATE), int(StepStatus.OK))

    def _mask_extended_inputs(self) -> None:
        """Set the `extended_inputs` to NaN, unless the caller supplied them for this call."""
        is_supplied = self.port_fields["extended"].array
        for name in self.traced.system.extended_inputs:
            port = self.tensors[name]
            with self.code.emit_if(is_supplied.value.eq(0)):
                missing = map_elementwise(
                    lambda _: self.code.as_value(math.nan), port.shape, "float", port
                )
                self.loops.write_tensor(port, missing)
        is_supplied.value = 0

    def _emit_program(
        self, program: TracedProgram, argument_names: list[str]
    ) -> list[StridedTensor]:
        """Return copies of the results, since storing one may overwrite what another views."""

        def emit_lookup(
            call: Any, t: Any, x: Any, lag: Any, index: Any, signal_index: int, *_: Any
        ) -> Any:
            name = self.traced.argument_names[signal_index]
            return self.history.emit_lookup(name, call, lag, index)

        values = [self.tensors[name] for name in argument_names]
        arguments = dict(zip(program.arguments, values, strict=True))
        lowering = GraphLowering(self.loops, self._constants | arguments, {PAST: emit_lookup})
        return [self.loops.copy_tensor(result) for result in lowering.lower_graph(program.graph)]

    def _store_values(self, names: list[str], values: list[StridedTensor]) -> None:
        for name, value in zip(names, values, strict=True):
            self.loops.write_tensor(self.tensors[name], value)

    def _emit_non_finite_check(self, tensors: list[StridedTensor]) -> Value:
        total: Value = self.code.as_value(0.0)
        for tensor in tensors:  # 0 · x is NaN for an infinity too
            zeros = map_elementwise(lambda x: x * 0.0, tensor.shape, "float", tensor)
            axes = range(len(tensor.shape))
            tensor_sum = (
                self.loops.emit_reduction(zeros, axes, Value.__add__, 0.0) if axes else zeros
            )
            total = total + tensor_sum.read_elements([])
        return total.ne(0.0)


def _allocate_fields(buffer: Buffer, shapes: Shapes) -> dict[str, BufferField]:
    return {
        name: BufferField(buffer.allocate_elements(math.prod(shape)), shape)
        for name, shape in shapes.items()
    }


@torch.no_grad()
def _evaluate_constants(program: TracedProgram) -> list[Tensor]:
    return program.compute_inputs(program.constants)
