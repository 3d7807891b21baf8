"""Model-in-the-loop simulation of an output-feedback controller."""

import math
from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rnn_track.control.faults import Noise
from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.compiled_system import convert_signal
from rnn_track.control.sampled.discrete_system import HistoryReader
from rnn_track.control.sampled.field_runner import FieldRunner
from rnn_track.control.sampled.fixed_tensors import FixedTensors
from rnn_track.control.sampled.held_controller import OUTPUT
from rnn_track.control.sampled.output_controller import OutputController, OutputSystem
from rnn_track.control.sampled.sampled_field import MAX_RECORDED_ROWS, MAX_SUBSTEPS, SampledField
from rnn_track.control.sampled.state_space import DeadTimeModel
from rnn_track.errors import ArgumentError
from rnn_track.solve import Past
from rnn_track.systems import Signal
from rnn_track.typing import Array, TensorLike
from rnn_track.validation import (
    check_argument_types,
    check_float,
    check_integer,
    check_tensor,
    make_buffer,
)

_MIN_TABLE_ROWS = 2048  # a table's size is compiled in, so runs of similar length share one


class TrialField(SampledField):
    """A trial's plant under an output controller, as a vector field with events.

    Args:
        trial: The plant, its noise and its load.
        system: The controller.
        reference: A `Signal`, or a `ReferenceTable`.
    """

    def __init__(
        self, trial: Trial, system: OutputSystem, reference: Signal | ReferenceTable
    ) -> None:
        model = trial.model
        if not math.isclose(system.dt, trial.dt):
            raise ArgumentError(
                "controller", f"must have the trial's dt={trial.dt:g}, got {system.dt:g}"
            )
        sizes = *system.output_shape, *system.input_shapes["measurement"]
        if sizes != (model.input_count, model.output_count):
            raise ArgumentError(
                "controller",
                f"must have the plant's {model.input_count} inputs and {model.output_count} "
                f"outputs, got {sizes[0]} and {sizes[1]}",
            )
        super().__init__(system, trial.quantum, trial.substeps)
        self.model = model
        self.noise = trial.noise
        self.load = trial.load
        self.reference = reference
        self.offsets = make_buffer("preview", np.append(0.0, system.preview), None)

    @property
    @override
    def plant_history(self) -> Tensor:
        return self.model.equilibrium

    @property
    @override
    def jumps(self) -> list[float]:
        return sorted({float(time) for time in getattr(self.load, "jumps", ()) if time > 0})

    @property
    @override
    def max_delay(self) -> float:
        return (
            max(float(self.model.dead_time.max()), self.controller.system.max_delay) + 2 * self.dt
        )

    @override
    def history(self, plant: Tensor | None = None) -> StateDict:
        x = self.plant_history if plant is None else plant
        reference_size = self.controller.system.input_shapes["reference"][1]
        return {
            "plant": x.clone(),
            "applied": self.model.idle_input.clone(),  # the controller may assume another
            "output": torch.zeros(self.model.output_count, dtype=torch.float64),
            "measurement": torch.zeros(self.model.output_count, dtype=torch.float64),
            "reference": torch.zeros(reference_size, dtype=torch.float64),
            **self.controller.make_history(),
        }

    @override
    def compute_input_delay(self) -> Tensor:
        return self.model.dead_time

    @override
    def compute_rates(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        v = self._read_input(t, past, self.model.dead_time)
        return {"plant": self.model.compute_rate(state["plant"], v)}

    @override
    def sample_inputs(self, t: Tensor, state: StateDict, past: Past) -> tuple[StateDict, StateDict]:
        # The output depends on the input just before t, which is read in the middle of its hold.
        lag = ((self.model.dead_time / self.dt + 1e-9).floor() + 0.5) * self.dt
        output = self.model.compute_output(state["plant"], self._read_input(t, past, lag))
        measurement = self.quantize_measurement(output + self.noise(t))
        if isinstance(self.reference, ReferenceTable):
            references = self.reference(t)
        else:
            references = self.reference(t + self.offsets)
        inputs = {"measurement": measurement, "reference": references[1:]}
        return inputs, {"output": output, "measurement": measurement, "reference": references[0]}

    @override
    def update_actuator(self, state: StateDict, controller_parts: StateDict) -> StateDict:
        return {"applied": controller_parts[OUTPUT]}

    @override
    def observe(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        return {
            "plant": state["output"],
            "measurement": state["measurement"],
            "control": state[OUTPUT],
            "reference": state["reference"],
        }

    def _read_input(self, t: Tensor, past: Past, lag: Tensor) -> Tensor:
        v = past(lag, torch.arange(self.model.input_count))["applied"]
        return v if self.load is None else v + self.load(t)


class ReferenceTable(nn.Module):
    """A reference that was evaluated in advance, for a function that cannot be traced.

    Args:
        shape: (samples, 1 + k, columns): at each sample, the reference and its k previews.
        dt: The sample time.
    """

    def __init__(self, shape: tuple[int, ...], dt: float) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.dt = dt

    def forward(self, t: Tensor) -> Tensor:
        """Return the entry of the sample at `t`, shape (1 + k, columns)."""
        index = (t / self.dt).round().clamp(0, len(self.values) - 1).long()
        return self.values[index[None]][0]


class _OpenLoopSystem(OutputSystem):
    """Applies its input "reference" to the plant."""

    def __init__(self, model: DeadTimeModel, dt: float) -> None:
        super().__init__(dt)
        self.preview = np.zeros(1)
        self.output_shape = (model.input_count,)
        self.input_shapes = {
            "measurement": (model.output_count,),
            "reference": (1, model.input_count),
        }

    def make_initial_state(self, t: Tensor, inputs: StateDict) -> StateDict:
        return {}

    def forward(
        self,
        t: Tensor,
        elapsed: Tensor,
        state: StateDict,
        inputs: StateDict,
        read_history: HistoryReader,
    ) -> tuple[StateDict, Tensor]:
        return state, inputs["reference"][0]


class Trial:
    """Simulates a `PredictiveController` or `PIDController` with a model as the plant.

    Args:
        plant: A model, as `PredictiveController` accepts.
        dt: The sample time.
        limits: The range (low, high) of the input, each a number or shape (inputs,).
        idle: The input at whose equilibrium a run starts. None is the valid input nearest to 0.
        noise: The standard deviation of Gaussian measurement noise, a number or shape (outputs,).
        quantum: The quantization step of the measurement, or 0 for none.
        load: A disturbance that is added to the input after the dead time.
        substeps: The number of Runge–Kutta steps per sample.
        seed: The seed of the noise.
    """

    @check_argument_types
    def __init__(
        self,
        plant: Any,
        dt: float,
        limits: TensorLike,
        idle: TensorLike = None,
        noise: TensorLike = 0.0,
        quantum: float = 0.0,
        load: Signal | None = None,
        substeps: int = 2,
        seed: int = 0,
    ) -> None:
        self.model = model = DeadTimeModel(plant, limits, idle, "plant")
        self.dt = check_float("dt", dt, exclusive_minimum=0)
        output_shape = (model.output_count,)
        noise = check_tensor("noise", noise, output_shape, minimum=0)
        if load is not None and load.size != model.input_count:
            raise ArgumentError(
                "load", f"must have {model.input_count} components, one per input, got {load.size}"
            )
        self.noise = Noise(output_shape, noise, self.dt, seed)
        self.load = load
        self.quantum = check_float("quantum", quantum, minimum=0)
        self.substeps = check_integer("substeps", substeps, maximum=MAX_SUBSTEPS)
        self._fixed_tensors = FixedTensors(model)
        self._runner: FieldRunner | None = None  # of the latest controller

    @check_argument_types
    def run(
        self, controller: OutputController, reference: Callable[[Array], ArrayLike], samples: int
    ) -> dict[str, Array]:
        """Reset the controller, and simulate the closed loop from rest.

        Args:
            controller: The controller to simulate.
            reference: A function from times (k,) to reference values (k, outputs).
            samples: The number of samples.

        Returns:
            "t" (samples,); "plant" (the noise-free output), "measurement" and "reference", each
            (samples, outputs); and "control" (samples, inputs).
        """
        if type(controller).step is not OutputController.step:
            raise ArgumentError(
                "controller", "must not override step: a trial runs only its compiled equations"
            )
        controller.reset()
        samples = check_integer("samples", samples, maximum=MAX_RECORDED_ROWS)
        times = np.arange(samples)[:, None] / (1 / self.dt) + np.append(0.0, controller.preview)
        return self._simulate_system(controller.system, self._evaluate_reference(reference, times))

    def run_step_test(self, samples: int, hold: float, seed: int = 0) -> dict[str, Array]:
        """Apply random input steps within the limits in open loop, from rest.

        Args:
            samples: The number of samples.
            hold: The mean duration of an input level.
            seed: The seed of the levels and their durations.

        Returns:
            The signals of `run`, without "reference".
        """
        samples = check_integer("samples", samples, maximum=MAX_RECORDED_ROWS)
        hold = check_float("hold", hold, exclusive_minimum=0)
        generator = np.random.default_rng(check_integer("seed", seed, minimum=0))
        model = self.model
        shape = (samples, model.input_count)
        levels = generator.uniform(model.input_min.numpy(), model.input_max.numpy(), shape)
        levels[0] = model.idle_input.numpy()
        is_step = generator.random(shape) < self.dt / hold
        level_indices = np.cumsum(is_step, 0).clip(max=samples - 1)
        inputs = np.take_along_axis(levels, level_indices, 0)
        signals = self._simulate_system(_OpenLoopSystem(model, self.dt), np.stack([inputs] * 2, 1))
        del signals["reference"]
        return signals

    def _evaluate_reference(self, reference: Callable[[Array], ArrayLike], times: Array) -> Array:
        values = convert_signal("reference", reference(times.ravel()))
        output_count = self.model.output_count
        if values.shape not in ((times.size, output_count), (times.size * output_count,)):
            raise ArgumentError(
                "reference",
                f"must give {output_count} values for each of {times.size} times, "
                f"got shape {values.shape}",
            )
        values = values.reshape(*times.shape, output_count)
        for time in times[~np.isfinite(values).all(-1)][:1]:
            raise ArgumentError("reference", f"must be finite, but is not at t={time:g}")
        return values

    def _simulate_system(self, system: OutputSystem, references: Array) -> dict[str, Array]:
        """Run `system` from rest, for as many samples as its table of `references` has."""
        self._fixed_tensors.check_unchanged()
        sample_count = len(references)
        runner: Any = self._runner
        if (
            runner is None
            or runner.field.controller.system is not system
            or len(runner.field.reference.values) < sample_count
        ):
            row_count = max(_MIN_TABLE_ROWS, 1 << (sample_count - 1).bit_length())
            table = ReferenceTable((row_count, *references.shape[1:]), self.dt)
            runner = self._runner = FieldRunner(TrialField(self, system, table))
        runner.field.reference.values[:sample_count] = torch.tensor(references)
        runner.restart()
        return runner.run_samples(sample_count, 1, runner.field.observe)
