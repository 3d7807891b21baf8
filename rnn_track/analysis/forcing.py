"""The size of the tracking error that loads, disturbances and noise cause in a stable loop."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.analysis.linearization import MeanDelayChains, map_over_batch
from rnn_track.control import ClosedLoop
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.systems.past import PastView, make_constant_reader
from rnn_track.systems.plant import enter_solver_context, supports_batching

TIME_COUNT = 64
MAX_TIME_CONSTANT_FRACTION = 1 / 32  # of the run: a slower loop does not reject anything in it
NOISE_PEAK_FACTOR = 3.0  # standard deviations
PROBE_INPUT = 1e-3
PROBE_STATE_FRACTION = 1e-3


class ForcedError(NamedTuple):
    """An estimate of the error of a stable loop, in the units of the plant's state.

    Attributes:
        peak: The largest norm.
        swing: The peak-to-peak value over the last half of the run, summed over the components.
    """

    peak: float
    swing: float


def estimate_forced_error(
    loop: ClosedLoop,
    end_time: float,
    extra_times: Sequence[float] = (),
    history: Tensor | None = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> ForcedError:
    """Return e = w(t)/k, plus the noise, where k is the proportional gain around the loop.

    The forcing w(t) = f(t, x₀, u = 0) + d(t) is the rate with the state held at its history, so
    it includes a load inside the plant's own equation. Its term linear in x₀ is removed, unless
    that increases it.

    Args:
        loop: The closed loop. It is not modified.
        end_time: The end of the run.
        extra_times: Times at which to evaluate w besides `TIME_COUNT` others, for a short pulse.
        history: x₀. The default is the loop's.
        tensors: Replacements of the loop's parameters and buffers, by dotted name.
    """
    times = torch.cat([_make_probe_times(end_time), torch.tensor(extra_times, dtype=torch.float64)])
    replacements = {f"loop.{name}": tensor for name, tensor in (tensors or {}).items()}
    arguments = times, end_time, loop.plant_history if history is None else history
    with torch.no_grad(), enter_solver_context():
        return torch.func.functional_call(_ForcedErrorEstimator(loop), replacements, arguments)


def estimate_trial_forcing(
    field: TrialField, end_time: float, tensors: Mapping[str, Tensor]
) -> ForcedError:
    """Return the open-loop response to a trial's load, plus its noise and quantization step.

    Args:
        field: The trial. It is not modified.
        end_time: The end of the run.
        tensors: Replacements of its parameters and buffers, by dotted name.
    """
    peak = NOISE_PEAK_FACTOR * float(tensors.get("noise.std", field.noise.std).norm())
    if field.quantum is not None:
        peak += float(tensors.get("quantum", field.quantum))
    if field.load is None:
        return ForcedError(peak, 0.0)
    replacements = {
        name.removeprefix("load."): tensor
        for name, tensor in tensors.items()
        if name.startswith("load.")
    }
    times = _make_probe_times(end_time)
    model = field.model
    with enter_solver_context():
        loads = torch.func.functional_call(field.load, replacements, times)
        response = model.compute_step_response(min(model.time_constant, end_time))
        errors = (loads / model.input_half_range) @ response.T
    low, high = errors[times >= end_time / 2].aminmax(dim=0)
    return ForcedError(peak + float(errors.norm(dim=1).max()), float((high - low).sum()))


def _make_probe_times(end_time: float) -> Tensor:
    """Return a low-discrepancy sequence, since equal spacing can alias with a period."""
    return end_time * (torch.arange(TIME_COUNT, dtype=torch.float64) * (5**0.5 - 1) / 2 % 1)


class _ForcedErrorEstimator(nn.Module):
    """A module, so that `functional_call` can substitute the tensors of an ensemble member."""

    def __init__(self, loop: ClosedLoop) -> None:
        super().__init__()
        self.loop = loop

    def forward(self, times: Tensor, end_time: float, x: Tensor) -> ForcedError:
        loop = self.loop
        process = loop.process

        def make_past(state: Tensor) -> PastView:
            return PastView(make_constant_reader(state), "plant", MeanDelayChains({}))

        def compute_rate(t: Tensor, u: Tensor, state: Tensor = x) -> Tensor:
            return loop.network.select_outputs(process(t, state, make_past(state), u))

        inputs = x.new_zeros(len(times), 1, *process.input_shape)
        can_batch = supports_batching(process.plant) and supports_batching(process.last_plant)
        forcing = map_over_batch(compute_rate, times, inputs, can_batch)[:, 0]
        forcing = forcing.nan_to_num(0.0, 0.0, 0.0)

        # The input gain that the controller does not know of is part of the loop gain.
        probe = x.new_full(process.input_shape, PROBE_INPUT)
        actual_effect = compute_rate(times[0], probe) - forcing[0]
        input_gain = actual_effect.norm() / loop.actuator.compute_effect(x, probe).norm()
        kp = getattr(loop.controller, "kp", None)
        kp = torch.as_tensor(kp if isinstance(kp, Tensor | int | float) else 0.0)
        min_bandwidth = 1 / (MAX_TIME_CONSTANT_FRACTION * end_time)
        bandwidth = max(min_bandwidth, float(input_gain * kp.min()))
        loop_gain = bandwidth
        if loop.order == 2:
            loop_gain *= max(min_bandwidth, float(loop.tracker.surface.min()))

        # The term A x₀ of a fast plant is not a load.
        nearby_rate = compute_rate(times[0], inputs[0, 0], (1 - PROBE_STATE_FRACTION) * x)
        load = forcing - (forcing[0] - nearby_rate) / PROBE_STATE_FRACTION
        peak = min(float(w.flatten(1).norm(dim=1).max()) for w in (forcing, load)) / loop_gain
        if process.noise is not None:
            peak += NOISE_PEAK_FACTOR * float(process.noise.std.expand_as(x).norm())
        if process.is_stochastic:
            diffusion = process.compute_diffusion(times[0], x, make_past(x))
            peak += NOISE_PEAK_FACTOR * float(diffusion.norm()) * bandwidth**0.5 / loop_gain
        low, high = forcing[times >= end_time / 2].aminmax(dim=0)
        return ForcedError(peak, float((high - low).sum()) / loop_gain)
