"""Multiple shooting: solve a model over many short segments of a recording as one batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.solve import Past, Solver
from rnn_track.systems.past import PastView
from rnn_track.training.recording import Recording
from rnn_track.validation import check_integer

_SAMPLES_PER_STEP = 2  # so that the stages of a Runge–Kutta step fall on samples
_MAX_SEGMENT_STEPS = 10_000
_MIN_SEGMENTS = 10


class SegmentInputs(NamedTuple):
    """The arguments of a plant's `forward`, for a batch of times."""

    t: Tensor
    x: Tensor
    past: Past
    u: Tensor


class CubicInterpolant(nn.Module):
    """The cubic through the four nearest of uniform samples. It is constant outside their range."""

    def __init__(self, samples: Tensor, sample_time: float) -> None:
        super().__init__()
        extrapolated = 3 * samples[-1:] - 3 * samples[-2:-1] + samples[-3:-2]
        padded = torch.cat([samples[:1], samples, extrapolated])
        y0 = padded[:-3]
        y1 = padded[1:-2]
        y2 = padded[2:-1]
        y3 = padded[3:]
        coefficients = [
            y1,
            y2 - y0 / 3 - y1 / 2 - y3 / 6,
            (y0 + y2) / 2 - y1,
            (y3 - y0) / 6 + (y1 - y2) / 2,
        ]
        self.coefficients = nn.Buffer(torch.stack(coefficients, 1), persistent=False)
        self.sample_rate = 1 / sample_time

    def forward(self, times: Tensor) -> Tensor:
        """Return the values at `times`, shape (*times.shape, *sample.shape)."""
        interval_count, _, *sample_shape = self.coefficients.shape
        fractional_index = (times * self.sample_rate).clamp(0, interval_count)
        interval_index = fractional_index.detach().floor().clamp(max=interval_count - 1)
        fraction = (fractional_index - interval_index).reshape(
            *times.shape, *[1] * len(sample_shape)
        )
        c0, c1, c2, c3 = self.coefficients[interval_index.long()].unbind(times.ndim)
        return c0 + fraction * (c1 + fraction * (c2 + fraction * c3))


class SegmentField(nn.Module):
    """A batch of copies of `model` as one vector field. Copy i starts at `start_times[i]`.

    Each copy gets the recorded input, and its delayed terms read the recorded state. That is the
    exact history for any kind of delay that is longer than the segment.
    """

    def __init__(self, model: nn.Module, recording: Recording) -> None:
        super().__init__()
        self.model = model
        self.states = CubicInterpolant(recording.states, recording.sample_time)
        self.inputs = CubicInterpolant(recording.inputs, recording.sample_time)
        self.start_times: Tensor = nn.Buffer(torch.zeros(1, dtype=torch.float64), persistent=False)

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        times = self.start_times + t
        return self.model(times, x, self.make_past(times), self.inputs(times))

    def make_past(self, times: Tensor) -> Past:
        """Return the recorded history before each of `times`."""

        def read_state(lag: Any, index: Tensor | None) -> Tensor:
            lag = torch.as_tensor(lag, dtype=times.dtype)
            return self.states(times - lag[..., None] if index is None else times[index] - lag)

        return PastView(read_state)


class ShootingLoss(nn.Module):
    """The mean squared error of `model` over segments that each start from a measured state.

    Each component's error is divided by its RMS displacement within a segment, so predicting a
    constant state has a loss of 1.

    Args:
        model: A plant that accepts a batch.
        recording: The measured states and inputs.
        steps: The number of RK4 steps in a segment.
        skip: The fraction at the start of the recording that serves only as history.
        engine: The solver's engine.
    """

    def __init__(
        self, model: nn.Module, recording: Recording, steps: int, skip: float, engine: str
    ) -> None:
        super().__init__()
        length = _SAMPLES_PER_STEP * check_integer("steps", steps, maximum=_MAX_SEGMENT_STEPS)
        sample_count = len(recording.states)
        start_indices = torch.arange(round(skip * sample_count), sample_count)[:-length:length]
        if len(start_indices) < _MIN_SEGMENTS:
            raise ArgumentError(
                "steps",
                f"is too large: the recording has {len(start_indices)} segments of {steps} steps, "
                f"and a fit requires {_MIN_SEGMENTS}. Record for longer",
            )
        offsets = torch.arange(0, length + 1, _SAMPLES_PER_STEP)
        targets = recording.states[offsets[:, None] + start_indices]
        displacement = (targets[1:] - targets[0]).square().mean((0, 1)).sqrt()
        start_times = start_indices.double() * recording.sample_time
        self.field = SegmentField(model, recording)
        self.times = offsets.double() * recording.sample_time
        self.start_times = nn.Buffer(start_times, persistent=False)
        self.targets = nn.Buffer(targets, persistent=False)
        self.error_scale = nn.Buffer(displacement.where(displacement > 0, 1.0), persistent=False)
        self.engine = engine
        self._solvers: dict[int, Solver] = {}  # by batch size, which is a compile-time constant

    def __len__(self) -> int:
        return len(self.start_times)

    def forward(self, segments: Tensor) -> Tensor:
        """Return the loss over the segments with these indices."""
        batch_size = len(segments)
        if batch_size not in self._solvers:
            options: Any = {"step_size": float(self.times[1]), "engine": self.engine}
            self._solvers[batch_size] = Solver(self.field, method="rk4", **options)
        self.field.start_times = self.start_times[segments]
        targets = self.targets[:, segments]
        states: Any = self._solvers[batch_size](targets[0], self.times)
        return ((states[1:] - targets[1:]) / self.error_scale).square().mean()

    def estimate_derivatives(self, segments: Tensor) -> tuple[Tensor, SegmentInputs]:
        """Estimate ẋ at the midpoint of each step by a central difference.

        Returns:
            ẋ, shape (steps, segments, ...), and the model's arguments at those times, with the
            first two axes flattened into one.
        """
        step_size = self.times[1]
        field = self.field
        times = (self.times[:-1, None] + step_size / 2 + self.start_times[segments]).flatten()
        derivatives = self.targets[:, segments].diff(dim=0) / step_size
        arguments = SegmentInputs(
            times, field.states(times), field.make_past(times), field.inputs(times)
        )
        return derivatives, arguments
