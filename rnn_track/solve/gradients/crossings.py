"""Locate the times at which a switch makes the field jump, and measure each jump.

If the level g of a switch crosses 0 at t*, a perturbation moves t* by −δg/ġ. That adds
(f⁺ − f⁻)·δg/ġ to δx: the saltation term, which differentiating the steps alone omits.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.precision import Float64Promotion
from rnn_track.errors import UnsupportedError
from rnn_track.solve.engines import EngineSelector
from rnn_track.solve.equation import Equation
from rnn_track.solve.gradients.survey import SwitchSurvey
from rnn_track.solve.gradients.switches import SwitchRecorder
from rnn_track.solve.integration import Integration
from rnn_track.solve.past import Past, read_part
from rnn_track.solve.state import State, Vector, flatten_parts
from rnn_track.solve.tolerance import GOLDEN_FRACTION

_TIME_UNIT_FRACTION = GOLDEN_FRACTION * 1e-9  # irrational, to avoid round stop times
_MIN_TIME_UNIT = 1e4  # in multiples of the time resolution
_MAX_ELEMENTS_PER_CHUNK = 2**20
_MAX_EXTRAPOLATION = 10  # in intervals: a level that is further from 0 jumped and did not cross
_KINK_RATIO_RANGE = 1e-4, 0.1  # of f⁺ − f⁻ at a crossing to that at the interval's far end
_MAX_UNCERTAINTY = 1000  # in time units
_RATE_DISTANCE = 30  # in intervals: how far before a crossing ġ may be measured
_MAX_REFINEMENTS = 3
_REFINEMENT_OFFSETS = np.outer([-1, 1], [0.3, 0.1, 0.03, 0.01, 0.003, 0.001]).ravel()
_SAMPLES_PER_E_FOLD = 8  # of the crossings of a site that has only been continuous


class Crossing(NamedTuple):
    """One entry's crossing, with the factor (f⁺ − f⁻)/ġ of its saltation term, shape (size,)."""

    time: float
    uncertainty: float
    entry: int  # in the flattened levels
    factor: Vector
    lags: Vector  # of the field's lookups at `time`


class _Samples(NamedTuple):
    """The outputs of `_SwitchObserver` at consecutive times, and each level's left derivative."""

    time: Vector
    level: Vector
    side: Vector
    operands: Vector
    level_rate: Vector


def compute_time_unit(equation: Equation) -> float:
    """Return η: crossings are resolved to it, and ġ is a difference quotient over it."""
    duration = equation.end - equation.start
    return max(_TIME_UNIT_FRACTION * duration, _MIN_TIME_UNIT * equation.resolution)


class CrossingFinder:
    """Solves an equation without gradients, and tests the crossings of its switches.

    Args:
        equation: The equation.
        survey: Its switches.
        selector: Creates the integrations.
        engine: The value of the option `engine` for them.
        mesh: The times at which the steps must end. `find_crossings` refines this attribute.
    """

    def __init__(
        self,
        equation: Equation,
        survey: SwitchSurvey,
        selector: EngineSelector,
        engine: str,
        mesh: Vector,
    ) -> None:
        self._equation = equation
        self._survey = survey
        self._selector = selector
        self._engine = engine
        self.mesh = mesh
        self._event_times = np.empty(0)
        self._site_by_entry = np.repeat(list(survey.sizes), list(survey.sizes.values()))

    @torch.no_grad()
    def find_crossings(self) -> list[Crossing]:
        """Return the crossings at which the field jumps, in order of time.

        Raises:
            UnsupportedError: If their saltation terms cannot be computed.
        """
        # Most sites, such as where(x > 0, x, 0), are continuous and cross often. A site is
        # therefore only sampled until it shows a jump, and then the search is repeated.
        discontinuous_sites: set[int] = set()
        max_uncertainty = _MAX_UNCERTAINTY * compute_time_unit(self._equation)
        refinement_count = 0
        while True:
            if self._equation.settings.events:
                self._event_times = self._find_event_times()
            crossings, sampled_sites = self._search_run(discontinuous_sites)
            discontinuous_sites |= {self._site_by_entry[crossing.entry] for crossing in crossings}
            if not discontinuous_sites.isdisjoint(sampled_sites):
                continue
            # The error control shortens the steps only around a large jump.
            stops = [
                crossing.time + crossing.uncertainty * _REFINEMENT_OFFSETS
                for crossing in crossings
                if crossing.uncertainty > max_uncertainty
            ]
            if (
                not stops
                or refinement_count == _MAX_REFINEMENTS
                or self._equation.settings.step_size
            ):
                return crossings
            self.mesh = np.union1d(self.mesh, stops)
            refinement_count += 1

    def _create_run(self) -> Integration:
        """Return an integration on the mesh, whose outputs are those of `_SwitchObserver`."""
        equation = self._equation
        settings = replace(equation.settings, engine=self._engine)
        if settings.tableau.is_adaptive:
            settings = replace(settings, max_step=math.inf)  # the mesh already has the limit
        observed = equation.derive_equation(
            equation.func, _SwitchObserver(equation, self._survey), settings, as_float64=True
        )
        return self._selector.create_integration(observed)

    def _find_event_times(self) -> Vector:
        """Return the sorted times of all firings. A level may jump there without crossing."""
        equation = self._equation
        run = self._create_run()
        run.add_stops(self.mesh)
        run.advance([equation.end])
        times: list[Any] = [[], *run.event_times.values()]
        for event in equation.settings.events:
            times.append(event.times or ())
            if event.period is not None:
                times.append(np.arange(equation.start, equation.end, event.period))
        return np.unique(np.concatenate(times))

    def _is_at_event(self, start: float, end: float) -> bool:
        """Return whether an event lies between two samples. Its reset has the saltation term."""
        return self._event_times.searchsorted(start) != self._event_times.searchsorted(end, "right")

    def _search_run(self, complete_sites: Collection[int]) -> tuple[list[Crossing], set[int]]:
        """Return the jumps found in one run, and the sites with crossings that were not tested."""
        crossings = []
        sampled_sites = set()
        counts = Counter[int]()
        next_tests = Counter[int]()
        for samples in self._iterate_samples():
            widths = np.diff(samples.time)[:, None]
            rates = samples.level_rate[:-1]
            with np.errstate(invalid="ignore"):  # a threshold may be infinite
                is_crossing = (
                    (np.diff(samples.side, axis=0) != 0)
                    & (rates * np.diff(samples.level, axis=0) > 0)
                    & (np.abs(samples.level[:-1]) <= _MAX_EXTRAPOLATION * np.abs(rates) * widths)
                )
            for row, entry in zip(*is_crossing.nonzero(), strict=True):
                if self._is_at_event(*samples.time[row : row + 2]):
                    continue
                site = self._site_by_entry[entry]
                counts[site] += 1
                if site not in complete_sites and counts[site] < next_tests[site]:
                    sampled_sites.add(site)
                    continue
                next_tests[site] = counts[site] + 1 + counts[site] // _SAMPLES_PER_E_FOLD
                if crossing := self._test_crossing(samples, row, entry, is_crossing[row]):
                    crossings.append(crossing)
        return sorted(crossings, key=lambda crossing: crossing.time), sampled_sites

    def _iterate_samples(self) -> Iterator[_Samples]:
        """Yield chunks of samples at about the steps' ends. Each repeats the previous last one."""
        equation = self._equation
        settings = equation.settings
        run = self._create_run()
        unit = compute_time_unit(equation)
        stops = np.concatenate([run.breakpoints.stops, [equation.start], self._event_times])
        run.add_stops(self.mesh)
        times = np.concatenate([self.mesh, stops - 2 * unit, stops + 2 * unit])
        if settings.step_size:
            times = np.append(times, np.arange(equation.start, equation.end, settings.step_size))
        times = equation.start + 2 * unit * np.unique((times - equation.start) // (2 * unit))
        times = times[(times > equation.start) & (times < equation.end)]
        chunk_size = max(_MAX_ELEMENTS_PER_CHUNK // run.equation.output_layout.total_size, 1)
        previous = None
        for chunk in np.split(times, range(chunk_size, len(times), chunk_size)):
            earlier = chunk - unit
            outputs = run.advance(np.stack([earlier, chunk], 1).ravel())
            level, side, operands = (output.cpu().numpy() for output in outputs.values())
            with np.errstate(invalid="ignore"):
                rate = (level[1::2] - level[::2]) / (chunk - earlier)[:, None]
            samples = _Samples(chunk, level[1::2], side[1::2], operands[1::2], rate)
            if previous is not None:
                pairs = zip(previous, samples, strict=True)
                samples = _Samples(*(np.concatenate([old[-1:], new]) for old, new in pairs))
            # The interpolant of the short steps at a jump mixes the slopes of both sides.
            widths = np.diff(samples.time, append=math.inf)
            distances = np.minimum(_RATE_DISTANCE * widths, 2 * _MAX_UNCERTAINTY * unit)
            earlier_rows = samples.time.searchsorted(samples.time - distances)
            previous = samples._replace(level_rate=samples.level_rate[earlier_rows])
            yield previous

    def _test_crossing(
        self, samples: _Samples, row: int, entry: int, is_crossing: Vector
    ) -> Crossing | None:
        """Return the crossing of `entry` after sample `row`, or None if the field is continuous."""
        distances = np.abs(samples.level[row : row + 2])
        with np.errstate(invalid="ignore"):
            fractions = distances[0] / distances.sum(0)
        fraction = fractions[entry]
        # The interval's crossings happen one at a time, so their jumps add up to the total.
        is_earlier = (fractions < fraction) | (
            (fractions == fraction) & (np.arange(len(fractions)) < entry)
        )
        before = np.where(is_earlier, samples.side[row + 1], samples.side[row])
        before = np.where(is_crossing, before, np.nan)
        after = before.copy()
        after[entry] = samples.side[row + 1, entry]

        def interpolate_sample(values: Vector, theta: float) -> Vector:
            return values[row] + theta * (values[row + 1] - values[row])

        def measure_jump(theta: float) -> tuple[Vector, Vector, float]:
            time = float(interpolate_sample(samples.time, theta))
            operands = interpolate_sample(samples.operands, theta)
            left, levels = self._evaluate_field(time, operands, before)
            right, _ = self._evaluate_field(time, operands, after)
            if len(left) != len(right):
                raise UnsupportedError(f"a switch changes the lookups of func at t={time:.6g}")
            return right - left, left, abs(levels[entry])

        jump, values, residual = measure_jump(fraction)
        if not np.isfinite(jump).all():  # x/|x| is 0/0 at the crossing itself
            jump, values, residual = measure_jump(fraction + 1e-3 * (0.5 - fraction) + 1e-6)
        # Across a mere kink, f⁺ − f⁻ vanishes with g, at least as fast as √g does.
        far_jump, _, _ = measure_jump(float(fraction < 0.5))
        kink_ratio = np.clip(4 * np.sqrt(residual / distances[:, entry].max()), *_KINK_RATIO_RANGE)
        is_jump = np.abs(jump) > kink_ratio * np.abs(far_jump) + 1e-12 * np.abs(values)
        if not is_jump.any():
            return None
        time = float(interpolate_sample(samples.time, fraction))
        size = self._equation.layout.total_size
        if is_jump[size:].any():
            raise UnsupportedError(f"a switch makes a lag jump at t={time:.6g}")
        width = samples.time[row + 1] - samples.time[row]
        factor = np.where(is_jump, jump, 0.0)[:size] / samples.level_rate[row, entry]
        return Crossing(time, width, int(entry), factor, np.unique(values[size:]))

    def _evaluate_field(self, time: float, operands: Vector, sides: Vector) -> list[Vector]:
        """Return the field followed by its lags, and the levels, for `operands` and `sides`."""
        equation = self._equation
        layout = equation.layout
        sizes = self._survey.sizes
        values = torch.tensor(operands, device=equation.device)
        forced_sides = torch.tensor(sides, device=equation.device).split(list(sizes.values()))
        recorder = SwitchRecorder(sizes, dict(zip(sizes, forced_sides, strict=True)))
        lags = []
        unread = values[layout.total_size :]

        def replay_lookup(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            nonlocal unread
            shape = (*lag.shape, *layout.shapes[part % len(layout.shapes)][index is not None :])
            lags.append(lag.to(values, copy=True))
            if math.prod(shape) > len(unread):
                raise UnsupportedError(f"a switch changes the lookups of func at t={time:.6g}")
            value, unread = unread.tensor_split([math.prod(shape)])
            return value.reshape(shape).clone()

        x = layout.join_parts(layout.unflatten_parts(values[: layout.total_size].clone()))
        t = equation.make_time_tensor(time)
        with Float64Promotion():
            with recorder:
                rates = equation.func(t, x, recorder.make_past(layout, replay_lookup))
            parts = layout.split_state(rates, "the result of func")
        results = flatten_parts([*parts, *lags]), recorder.flatten_levels()
        return [result.cpu().numpy() for result in results]


class _SwitchObserver:
    """Returns the levels and sides of the switches, and the operands x and past of the field."""

    def __init__(self, equation: Equation, survey: SwitchSurvey) -> None:
        self.func = equation.func
        self.layout = equation.layout
        self.survey = survey

    def __call__(self, t: Tensor, x: State, past: Past) -> State:
        layout = self.layout
        operands = [flatten_parts(layout.split_state(x, "x"))]

        def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            operands.append(read_part(layout, past, part, lag, index))
            return operands[-1].clone()

        with SwitchRecorder(self.survey.sizes) as recorder:
            self.func(t, x, recorder.make_past(layout, read_past))
        if recorder.site_count != self.survey.site_count:
            raise UnsupportedError("a Python branch changes the switches of func")
        return {
            "level": recorder.flatten_levels(),
            "side": recorder.flatten_sides(),
            "operands": flatten_parts(operands),
        }
