"""Convert a sampled run's snapshot of release 0.1.0 into a history function for the solver.

Such a snapshot has two entries, each with ring buffers in the layout of `SampleHistory`:

    controller   a `CompiledSystem` after the call at the sample before `rig["samples"]`
    rig          the plant at that sample, and in "waiting" the commands that are still in transit
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled import held_controller
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.control.sampled.sampled_field import SampledField
from rnn_track.errors import InputError
from rnn_track.serialization import CONTROLLER_STATE_FORMAT
from rnn_track.typing import Array


class MigratedHistory:
    """The named state of `field` as a function of time, up to the sample at which it resumes.

    Attributes:
        sample_index: The index of that sample, whose event has not fired.
        start_time: Its time.
        jumps: The later times at which the earlier commands reach the plant.
    """

    def __init__(self, field: SampledField, snapshot: Mapping[str, Any]) -> None:
        rig = snapshot["rig"]
        controller = snapshot["controller"]
        CONTROLLER_STATE_FORMAT.check_version(controller, "the saved state")
        self._constants = field.history()
        if "measurements" in rig or self._constants.keys() & {"actuator", "sensor"}:
            raise InputError(
                "its format stores no past for input.lag, sensor.delay or sensor.filter"
            )
        self._dt = field.dt
        self._step_size = field.dt / field.substeps
        self.sample_index = int(rig["samples"])
        self.start_time = self.sample_index / (1 / field.dt)
        self._held_rows: StateDict = {}  # one per sample, and the last is the latest
        self._continuous_rows: StateDict = {}  # one per step, and the last is at `start_time`
        self._load_controller(field, controller)
        self._load_plant(field, rig)
        delays = field.compute_input_delay().reshape(-1, 1).numpy()
        arrivals = self._make_sample_times(math.ceil(delays.max() / field.dt) + 1) + delays
        self.jumps = arrivals[arrivals > self.start_time].tolist()

    def __call__(self, t: Tensor) -> StateDict:
        state = dict(self._constants)
        for name, rows in self._held_rows.items():
            index = (t / self._dt).floor() + (len(rows) - self.sample_index)
            state[name] = _select_row(rows, index)
        for name, rows in self._continuous_rows.items():
            position = (t - self.start_time) / self._step_size + (len(rows) - 1)
            index = position.floor()
            earlier = _select_row(rows, index)
            state[name] = earlier + (position - index) * (_select_row(rows, index + 1) - earlier)
        return state

    def _load_controller(self, field: SampledField, snapshot: Mapping[str, Any]) -> None:
        sample_time = float(snapshot["time"] - snapshot["waited"])
        self._set_constant(held_controller.OUTPUT, snapshot["output"])
        self._set_constant(held_controller.STARTED, snapshot["started"])
        self._set_constant(held_controller.SAMPLE_TIME, sample_time)
        for name in field.controller.state_names:
            self._set_constant(held_controller.STATE_PREFIX + name, snapshot[name])
        for name in field.controller.delayed_names:
            times = self._make_sample_times(len(snapshot[f"past {name}"])).clip(max=sample_time)
            rows = _read_ring(snapshot, name, sample_time - times)
            self._held_rows[held_controller.LATEST_PREFIX + name] = rows
            self._held_rows[held_controller.SAMPLE_TIME] = torch.tensor(times)
            self._set_constant(held_controller.START_TIME, times[0])
            self._set_constant(held_controller.FIRST_PREFIX + name, rows[0])

    def _load_plant(self, field: SampledField, rig: Mapping[str, Any]) -> None:
        plant = rig["plant"]
        if not math.isclose(plant["dt"], self._step_size):
            raise InputError("substeps differs from that of the saved state")
        if isinstance(field, TrialField):
            self._set_constant("plant", plant["x"])
            times = self._make_sample_times(len(plant["past u"]) // field.substeps + 2)
            self._held_rows["applied"] = _read_ring(plant, "u", plant["time"] - times)
            return
        if len(rig["waiting"]) != int(round(float(field.compute_input_delay()) / field.dt, 9)) + 2:
            raise InputError("latency differs from that of the saved state")
        self._held_rows[held_controller.OUTPUT] = torch.tensor(rig["waiting"])
        for name in self._constants.keys() - field.controller.make_history().keys():
            self._set_constant(name, plant[name])
            if f"past {name}" in plant:
                times = self.start_time - self._step_size * np.arange(
                    len(plant[f"past {name}"]), 0, -1
                )
                rows = _read_ring(plant, name, plant["time"] - times)
                self._continuous_rows[name] = torch.cat([rows, self._constants[name][None]])

    def _set_constant(self, name: str, value: Any) -> None:
        tensor = torch.as_tensor(value, dtype=torch.float64).clone()
        if tensor.shape != self._constants[name].shape:
            raise InputError(f"the saved state has another shape of {name}: {tuple(tensor.shape)}")
        self._constants[name] = tensor

    def _make_sample_times(self, count: int) -> Array:
        """Return the times of the `count` samples before `start_time`."""
        return np.arange(self.sample_index - count, self.sample_index) / (1 / self._dt)


def _read_ring(snapshot: Mapping[str, Any], name: str, lags: Array) -> Tensor:
    """Return the signal `name` at `lags` before the snapshot's latest valid call."""
    knots = snapshot[f"past {name}"][:-1]
    offsets = (snapshot["phase"] - lags.clip(min=0) / snapshot["dt"]).clip(min=2 - len(knots))
    indices = int(snapshot["head"]) + np.floor(offsets).astype(int)
    fractions = (offsets % 1).reshape(-1, *[1] * (knots.ndim - 1))
    earlier = knots[indices % len(knots)]
    return torch.tensor(earlier + fractions * (knots[(indices + 1) % len(knots)] - earlier))


def _select_row(rows: Tensor, index: Tensor) -> Tensor:
    return rows[index.clamp(0, len(rows) - 1).long()[None]][0]
