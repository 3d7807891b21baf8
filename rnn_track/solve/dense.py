"""Dense output as torch tensors: the history, followed by one polynomial per step."""

import bisect
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.torch_internals import disable_function_modes
from rnn_track.errors import InputError
from rnn_track.solve.derivatives import differentiate_polynomial
from rnn_track.solve.equation import Equation
from rnn_track.solve.methods import MAX_EXTRAPOLATION, evaluate_polynomial
from rnn_track.solve.snapshot import StoredSteps, concatenate_parts, split_into_named_parts

# The sources of a lookup other than a segment, whose index is at least 0.
_HISTORY = -1
_CURRENT_STATE = -2


class DenseSegment(NamedTuple):
    """One step's interpolant: x(start + θ·length) = Σₚ θᵖ coefficients[p], with x flattened."""

    start: float
    length: float
    coefficients: Tensor

    def interpolate_state(self, time: Tensor | float) -> Tensor:
        return evaluate_polynomial((time - self.start) / self.length, self.coefficients.unbind())

    def truncate_segment(self, end: float) -> DenseSegment:
        """Return the same polynomial as a step that ends at `end`."""
        fraction = self.coefficients.new_tensor((end - self.start) / self.length)
        powers = fraction ** torch.arange(len(self.coefficients), device=fraction.device)
        return DenseSegment(self.start, end - self.start, powers[:, None] * self.coefficients)


class DiscardedSegmentError(Exception):
    """A lookup needs a segment that has been discarded."""


class DenseSolution:
    """The solution up to the current time, which lookups interpolate."""

    def __init__(self, equation: Equation) -> None:
        self.equation = equation
        self.segments: list[DenseSegment] = []
        self._start_times: list[float] = []
        self._offsets = [0, *accumulate(equation.layout.sizes)]

    def append_segment(self, segment: DenseSegment) -> None:
        self.segments.append(segment)
        self._start_times.append(segment.start)

    def pop_segment(self) -> DenseSegment:
        self._start_times.pop()
        return self.segments.pop()

    def discard_segments_before(self, time: float) -> None:
        """Discard the segments that end before `time`, once they are over half of the list."""
        stale_count = bisect.bisect(self._start_times, time) - 2
        if stale_count > len(self._start_times) // 2:
            del self._start_times[:stale_count], self.segments[:stale_count]

    def export_steps(self, end: float) -> StoredSteps:
        """Return the stored segments for a snapshot. The last one ends at `end`."""
        knots = np.array([*self._start_times, end])
        layout = self.equation.layout
        coefficients = np.empty((0, 0, layout.total_size))
        if self.segments:
            stacked = torch.stack([segment.coefficients for segment in self.segments])
            coefficients = stacked.detach().cpu().numpy()
        terms = split_into_named_parts(layout, coefficients)
        return StoredSteps(start=knots[:-1], end=knots[1:], rate=1 / np.diff(knots), terms=terms)

    def load_steps(self, steps: StoredSteps) -> None:
        """Append the segments of a result of `export_steps`."""
        terms = concatenate_parts(self.equation.layout, steps["terms"])
        rows = zip(steps["start"].tolist(), steps["end"].tolist(), terms, strict=True)
        for start, end, coefficients in rows:
            tensor = torch.tensor(coefficients, device=self.equation.device)
            self.append_segment(DenseSegment(start, end - start, tensor))

    def read_past(
        self, t: Tensor, x: Sequence[Tensor], part: int, lag: Tensor, index: Tensor | None
    ) -> Tensor:
        """Return state part `part` at t − lag, where `x` is the state at t. See `PastReader`."""
        self.equation.is_neutral |= part >= len(x)
        with disable_function_modes():
            reads_history = not self.segments or bool(((t - lag.to(t)) < self.equation.start).any())
        # The modes around the user's function triple the cost, and only a history needs them.
        needs_modes = reads_history and self.equation.history_function is not None
        with nullcontext() if needs_modes else disable_function_modes():
            return self._read_lookups(t, x[part % len(x)], part, lag, index)

    def _read_lookups(
        self, t: Tensor, current: Tensor, part: int, lag: Tensor, index: Tensor | None
    ) -> Tensor:
        lag = lag.to(current.device)
        if index is not None:
            index = _normalize_index(index.to(current.device).reshape(-1), len(current), float(t))
        item_shape = current.shape if index is None else current.shape[1:]
        times = (t - lag).reshape(-1)
        host_times = times.detach().cpu().numpy()

        sources = np.array(
            [bisect.bisect(self._start_times, time) - 1 for time in host_times.tolist()], int
        )
        is_derivative = part >= len(self.equation.layout.names)
        if is_derivative:  # a vanishing lag can hold the delayed time at the start, up to rounding
            is_early = host_times < self.equation.start + self.equation.resolution / 4
            sources[is_early] = _HISTORY
            host_times = np.where(is_early, -np.inf, host_times)
        if self.segments and ((sources == _HISTORY) & (host_times >= self.equation.start)).any():
            raise DiscardedSegmentError
        # The current state has no derivative with respect to time or the lag.
        if not lag.requires_grad and not is_derivative:
            sources[lag.reshape(-1).cpu().numpy() <= self.equation.resolution] = _CURRENT_STATE

        distinct_sources = sorted(set(sources.tolist()))
        if len(distinct_sources) == 1:
            value = self._read_source(distinct_sources[0], times, current, part, index)
            return value.reshape((*lag.shape, *item_shape))
        values = [current.new_empty((0, *item_shape))]
        lookup_indices = [np.empty(0, int)]
        for source in distinct_sources:
            (selected,) = np.nonzero(sources == source)
            rows = None if index is None else index[selected]
            values.append(self._read_source(source, times[selected], current, part, rows))
            lookup_indices.append(selected)
        inverse_permutation = torch.from_numpy(np.concatenate(lookup_indices).argsort())
        return torch.cat(values)[inverse_permutation].reshape((*lag.shape, *item_shape))

    def _read_source(
        self, source: int, times: Tensor, current: Tensor, part: int, rows: Tensor | None
    ) -> Tensor:
        """Return a part's values at `times` from one segment, the history or the current state."""
        equation = self.equation
        is_derivative, part = divmod(part, len(equation.layout.names))
        evaluate = equation.evaluate_history_slope if is_derivative else equation.evaluate_history
        if source >= 0:
            segment = self.segments[source]
            theta = ((times - segment.start) / segment.length).clamp(max=MAX_EXTRAPOLATION)
            coefficients = segment.coefficients[:, self._offsets[part] : self._offsets[part + 1]]
            item_shape = current.shape
            if rows is not None:
                coefficients = coefficients.reshape((len(coefficients), len(current), -1))[:, rows]
                item_shape = current.shape[1:]
            terms = list(coefficients.unbind())
            if is_derivative:
                terms = [term / segment.length for term in differentiate_polynomial(terms)]
            values = evaluate_polynomial(theta[:, None], terms)
            values = values.expand(len(theta), values.shape[-1])  # a constant has no axis of times
            return values.reshape((-1, *item_shape))
        if source == _HISTORY and equation.history_function is not None:
            clamped_times = times.clamp(max=equation.start)
            states = [evaluate(time)[part] for time in clamped_times]
            if rows is not None:
                states = [state[row] for state, row in zip(states, rows, strict=True)]
            return torch.stack(states)
        state = current if source == _CURRENT_STATE else evaluate(times[0])[part]
        return state.expand((len(times), *state.shape)).clone() if rows is None else state[rows]


def _normalize_index(index: Tensor, size: int, time: float) -> Tensor:
    """Check that `index` is in range for an axis of `size`, and make it non-negative."""
    out_of_range = index[(index < -size) | (index >= size)]
    if len(out_of_range):
        raise InputError(
            f"At t={time:.6g}, past got index {int(out_of_range[0])}, "
            f"but the state's first axis has size {size}."
        )
    return index % size
