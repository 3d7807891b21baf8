"""Record a plant in closed loop, under PI control with a multisine excitation."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.control import ClosedLoop, Frozen, Linear
from rnn_track.control.inputs import ControllerInput, StateDict
from rnn_track.errors import ArgumentError, DivergenceError
from rnn_track.solve import Past
from rnn_track.systems.fractional import check_ordinary_system
from rnn_track.training.online import Simulation
from rnn_track.training.samples import count_samples
from rnn_track.typing import TensorLike
from rnn_track.validation import check_argument_types, check_float, check_tensor, make_buffer

MAX_RECORDING_ENTRIES = 20_000_000  # samples × states: a recording and its gradients are in memory
_SINE_COUNT = 8


@dataclass
class Recording:
    """Uniformly sampled input and state data, from t = 0.

    Args:
        states: The measured states, shape (samples, *state_shape).
        inputs: The applied inputs, shape (samples, *input_shape).
        sample_time: The spacing of the samples.
    """

    states: Tensor
    inputs: Tensor
    sample_time: float

    def __post_init__(self) -> None:
        self.states = check_tensor("states", self.states)
        self.inputs = check_tensor("inputs", self.inputs)
        self.sample_time = check_float("sample_time", self.sample_time, exclusive_minimum=0)
        for name, signal in (("states", self.states), ("inputs", self.inputs)):
            if signal.ndim < 2:
                raise ArgumentError(
                    name, f"must have shape (samples, components), got {tuple(signal.shape)}"
                )
        if len(self.inputs) != len(self.states):
            raise ArgumentError(
                "inputs",
                f"must have {len(self.states)} rows, as states has, got {len(self.inputs)}",
            )

    @property
    def duration(self) -> float:
        """The time of the last sample."""
        return (len(self.states) - 1) * self.sample_time


@check_argument_types
def record(
    loop: ClosedLoop,
    duration: float = 100.0,
    sample_time: float = 0.005,
    excitation: float = 0.15,
    band: TensorLike = (0.5, 10.0),
    kp: float = 20.0,
    ki: float = 100.0,
    **solver: Any,
) -> Recording:
    """Record the plant of `loop` under PI control, with a random multisine added to the input.

    The loop's noise, actuator saturation and disturbance apply, and a scheduled plant change does
    not. A loop with no reference keeps its identifier as the controller, and gets no multisine.

    Args:
        loop: The loop whose network will be fitted.
        duration: The length of the recording.
        sample_time: The spacing of the samples.
        excitation: The RMS tracking error that the multisine causes, relative to the standard
            deviation of the reference.
        band: The multisine's lowest and highest frequency, in rad/s.
        kp: The proportional gain.
        ki: The integral gain.
        **solver: Keywords of `rnn_track.Solver`.

    Returns:
        The measured states and the applied inputs.
    """
    check_ordinary_system(loop.plant, "trainer=offline")
    sample_count = count_samples(duration, sample_time)
    if sample_count * loop.plant_history.numel() > MAX_RECORDING_ENTRIES:
        raise ArgumentError(
            "duration", f"is too long: a recording has at most {MAX_RECORDING_ENTRIES:,} values"
        )
    controller = loop.controller
    if loop.reference is not None:
        reference = loop.sample_operating_region()[1]
        scale = loop.network.select_outputs(reference.std(0).maximum(0.1 * reference.mean(0).abs()))
        rms_error = check_float("excitation", excitation, minimum=0) * scale.where(scale > 0, 1.0)
        band = check_tensor("band", band, (2,), exclusive_minimum=0)
        controller = _MultisineController(kp, ki, rms_error, band, solver.get("seed"))
    noise = copy.deepcopy(loop.process.noise)
    if noise is not None:
        noise.seed += 1  # independent of the noise of the run that evaluates the fit
    hardware_times: dict[str, Any] = loop.process.get_delays_and_time_constants()
    recording_loop = _RecordingLoop(
        loop.plant,
        loop.reference,
        loop.network,
        controller,
        Frozen(),
        plant_history=loop.plant_history,
        reference_history=getattr(loop.source, "start", None),
        surface=loop.tracker.surface,
        input_limit=loop.actuator.limit,
        input_gain=loop.process.input_gain,
        disturbance=loop.process.disturbance,
        noise=noise,
        diagnose=False,
        **hardware_times,
    )
    recording_loop.tracker.inner_law = None
    end_time = (sample_count - 1) * sample_time
    try:
        chunks = list(Simulation(recording_loop, end_time, sample_time, **solver))
    except DivergenceError as error:
        error.add_note("The loop diverged while recording: raise its kp, or lower its excitation.")
        raise
    states = np.concatenate([chunk["plant"] for chunk in chunks])
    inputs = np.concatenate([chunk["control"] for chunk in chunks])
    return Recording(torch.from_numpy(states), torch.from_numpy(inputs), sample_time)


class _MultisineController(Linear):
    """PI control plus a multisine, whose amplitudes give a tracking error of `rms_error`."""

    def __init__(
        self, kp: float, ki: float, rms_error: Tensor, band: Tensor, seed: int | None
    ) -> None:
        super().__init__(kp, ki)
        generator = torch.Generator().manual_seed(seed or 0)
        shape = (2, *rms_error.shape, _SINE_COUNT)
        jitter, phase_fractions = torch.rand(shape, generator=generator, dtype=torch.float64)
        low, high = band
        frequencies = low * (high / low) ** ((torch.arange(_SINE_COUNT) + jitter) / _SINE_COUNT)
        # |excitation| / |e| at each frequency, for an integrator under PI control.
        rejection = torch.hypot(frequencies - float(ki) / frequencies, self.kp)
        amplitudes = rms_error[..., None] * math.sqrt(2 / _SINE_COUNT) * rejection
        self.frequencies = make_buffer("band", frequencies, None)
        self.phases = make_buffer("phases", 2 * math.pi * phase_fractions, None)
        self.amplitudes = make_buffer("excitation", amplitudes, None)

    def forward(self, s: ControllerInput) -> Tensor:
        sines = self.amplitudes * torch.sin(self.frequencies * s.t + self.phases)
        return super().forward(s) + sines.sum(-1)


class _RecordingLoop(ClosedLoop):
    """Observes only what hardware could log: the full measured state, and the input."""

    def observe(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        measured = self.process.measure_state(t, state, past)
        return {"plant": measured.value, "control": super().observe(t, state, past)["control"]}
