"""A `DiscreteTimeSystem` as machine code with its buffers, callable from Python."""

import ctypes
import functools
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from rnn_track.compiler.ir import CodeBuilder
from rnn_track.compiler.jit import CompiledLibrary, get_register_file_lanes
from rnn_track.control.sampled.discrete_system import DiscreteTimeSystem
from rnn_track.control.sampled.fixed_tensors import FixedTensors
from rnn_track.control.sampled.history import extend_max_delay
from rnn_track.control.sampled.kernel import BufferField, StepKernel, StepStatus, TracedSystem
from rnn_track.errors import ArgumentError, DivergenceError, InputError
from rnn_track.serialization import CONTROLLER_STATE_FORMAT, VERSION_FIELD
from rnn_track.typing import Array, TensorLike
from rnn_track.validation import check_argument_types, check_float

_HEADER_KEYS = (VERSION_FIELD, "dt", "time")


class CompiledSystem:
    """A compiled discrete-time system. This is the base class of all sampled controllers.

    Args:
        system: The system to compile.
        sensor_range: The valid measurements (low, high), each a number or one per component. Any
            other measurement counts as missing.

    Attributes:
        state: Live views of everything that persists between calls, by name.
    """

    def __init__(self, system: DiscreteTimeSystem, sensor_range: TensorLike = None) -> None:
        if sensor_range is not None:
            system.set_sensor_range(sensor_range)
        self.system = system
        self.fixed_tensors = FixedTensors(system)
        self.dt = system.dt
        self.traced = TracedSystem(system)
        system.max_delay = extend_max_delay(self.traced.step_program, system.max_delay, system.dt)
        code = CodeBuilder(get_register_file_lanes() // 4)
        self._kernel = StepKernel(self.traced, code)
        dtypes = {"float": torch.float64, "int": torch.int64}
        self._buffers = [
            torch.zeros(buffer.size + 1, dtype=dtypes[buffer.kind]).numpy()
            for buffer in code.shared_buffers
        ]
        port_buffer, self._state_buffer = self._buffers[:2]
        self._ports = _make_field_views(port_buffer, self._kernel.port_fields)
        self.state = _make_field_views(self._state_buffer, self._kernel.state_fields)
        self._clock: Any = port_buffer.data  # a memoryview is faster to write than an array
        self._output = self.state["output"]
        self._library = CompiledLibrary(code)
        step: Any = self._library["step"]
        addresses = [ctypes.c_void_p(buffer.ctypes.data) for buffer in self._buffers]
        self._call_kernel = functools.partial(step, *addresses)
        self.reset()

    def reset(self) -> None:
        """Clear the state and the history, and reread the modules' gains and weights."""
        if self._kernel.has_stale_constants():
            raise InputError(
                "reset cannot apply a changed integer tensor, such as a graph's edges, because "
                "it is compiled in. Construct the controller or the loop again"
            )
        self.fixed_tensors.check_unchanged()
        self._state_buffer[:] = 0
        if self.system.initial_output is not None:
            self._output[...] = self.system.initial_output.numpy()
        for buffer, values in zip(self._buffers[-2:], self._kernel.pack_constants(), strict=True):
            buffer[: len(values)] = values.detach().numpy()
        self.time = -math.inf
        self._status = 0

    @property
    def time(self) -> float:
        """The time of the latest call. It is stored in the port "t"."""
        return self._clock[0]

    @time.setter
    def time(self, value: float) -> None:
        self._clock[0] = float(value)

    @property
    def status(self) -> StepStatus:
        """The result of the latest call, as the exported C function returns it."""
        return StepStatus(self._status)

    @property
    def missed(self) -> int:
        """The number of consecutive latest calls that were skipped or lacked a measurement."""
        return int(self.state["missed"])

    @check_argument_types
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the complete state, including the history.

        Args:
            path: The destination, a NumPy archive.
        """
        CONTROLLER_STATE_FORMAT.save_npz(path, self.get_snapshot())

    @check_argument_types
    def load(self, path: str | os.PathLike[str], time: float | None = None) -> None:
        """Restore a state that `save` wrote from an identically constructed controller.

        Args:
            path: The saved state.
            time: The time of the save on the current clock, if the clock has restarted since.
        """
        time = None if time is None else check_float("time", time)
        snapshot = CONTROLLER_STATE_FORMAT.load_npz(Path(path))
        with CONTROLLER_STATE_FORMAT.translate_read_errors(path):
            snapshot |= {key: float(snapshot[key]) for key in _HEADER_KEYS}
        if time is not None:
            snapshot["time"] = time
        self.restore_snapshot(snapshot, str(path))

    def get_snapshot(self) -> dict[str, Any]:
        """Return a copy of the state, from which `restore_snapshot` continues exactly."""
        arrays = {name: values.copy() for name, values in self.state.items()}
        return CONTROLLER_STATE_FORMAT.add_version({"dt": self.dt, "time": self.time, **arrays})

    def restore_snapshot(
        self, snapshot: Mapping[str, Any], source: str = "the saved state"
    ) -> None:
        """Restore a result of `get_snapshot`. `source` names the snapshot in error messages."""
        CONTROLLER_STATE_FORMAT.check_version(snapshot, source)
        if snapshot["dt"] != self.dt:
            raise InputError(f"{source} was saved at dt = {snapshot['dt']:g}, not {self.dt:g}")
        arrays = {name: values for name, values in snapshot.items() if name not in _HEADER_KEYS}
        self._check_state_arrays(arrays, source)
        self._state_buffer[:] = 0  # the snapshot omits the mean interval between calls
        self._status = 0
        for name, values in arrays.items():
            self.state[name][...] = values
        # The limits may have changed since the save.
        self._output[...] = self.system.saturate_output(torch.from_numpy(self._output)).numpy()
        self.time = snapshot["time"]

    def _check_state_arrays(self, arrays: Mapping[str, Array], source: str) -> None:
        for name in sorted(arrays.keys() | self.state.keys()):
            actual = arrays[name].shape if name in arrays else "none"
            expected = self.state[name].shape if name in self.state else "none"
            if actual != expected:
                raise InputError(
                    f"{source} belongs to another controller: {name} must have shape {expected}, "
                    f"got {actual}"
                )
        upper_bounds = {
            "head": self._kernel.history.knot_count,
            "phase": 1,
            "waited": math.inf,
            "missed": math.inf,
        }
        is_finite = all(
            values.dtype == np.float64 and np.isfinite(values).all() for values in arrays.values()
        )
        if not is_finite or not all(0 <= arrays[key] < end for key, end in upper_bounds.items()):
            raise InputError(f"{source} is corrupt: its values are out of range")

    def get_port(self, name: str) -> Array:
        """Return a live view of an input of the next call."""
        return self._ports[name]

    def set_input(self, name: str, value: ArrayLike) -> None:
        """Set an input of the next call. `value` is not broadcast."""
        port = self._ports[name]
        array = convert_signal(name, value)
        if array.shape != port.shape and not array.size == port.size == 1:
            raise ArgumentError(name, f"must have shape {port.shape}, got {array.shape}")
        port[...] = array

    def run_step(self, t: float) -> Array:
        """Call the kernel once on the current inputs, and return a copy of the output."""
        t = convert_time(t)
        clock = self._clock
        previous_time = clock[0]
        if not previous_time < t < math.inf:
            self._status = StepStatus.BAD_TIME
            raise ArgumentError("t", f"must be finite and increase, got {t} after {previous_time}")
        clock[0] = t
        clock[1] = t - previous_time
        previous_status = self._status
        if (status := self._call_kernel()) or previous_status:
            self.check_status(status)
            if status == StepStatus.WRONG_RATE and previous_status != status:
                warnings.warn(
                    f"step must be called about every dt={self.dt:g}, so status is WRONG_RATE. "
                    "Check the unit of t, or construct the controller with the actual sample time",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return self._output.copy()

    def check_status(self, status: int) -> None:
        """Record the `StepStatus` of the latest call, and raise an error if that call failed."""
        self._status = status
        if status == StepStatus.LOOKUP_OUT_OF_RANGE:
            raise InputError(
                f"past was read at t = {self.time:g} with an invalid index, or with a delay beyond "
                f"the stored history of {self.system.max_delay:g}. Set max_delay "
                "to a bound on the time-varying delays"
            )
        if status == StepStatus.DIVERGED:
            error = DivergenceError(
                f"The sampled loop became non-finite at t = {self.time:g}. Lower dt or the "
                "gains, or check the sign and magnitude of the input matrix."
            )
            error.time = self.time
            error.name = None
            error.index = ()
            error.partial = None
            raise error


def convert_signal(name: str, value: ArrayLike) -> Array:
    """Return `value` as a float64 array. Unlike a setting, a signal may contain NaN."""
    try:
        return np.asarray(value, np.float64)
    except TypeError, ValueError, OverflowError, RuntimeError:
        raise ArgumentError(
            name, f"must be a regular array of numbers, got {value!r:.60}"
        ) from None


def convert_time(t: float) -> float:
    """Return the argument `t` as a float. `check_float` is too slow to call at every sample."""
    try:
        return float(t)
    except TypeError, ValueError, OverflowError:
        raise ArgumentError("t", f"must be a number, got {t!r:.60}") from None


def _make_field_views(buffer: Array, fields: dict[str, BufferField]) -> dict[str, Array]:
    return {
        name: buffer[field.array.offset :][: math.prod(field.shape)].reshape(field.shape)
        for name, field in fields.items()
    }
