"""A field with the same values as the user's, whose gradient includes the saltation terms.

Each crossing gets a step of negligible length. Its first stage adds factor·(g − g.detach()),
divided by that stage's weight. The term is 0, and its derivative is the saltation term, so the
ordinary adjoint of either engine carries it to the parameters, the state and the past.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import UnsupportedError
from rnn_track.solve.equation import Equation
from rnn_track.solve.gradients.crossings import Crossing, compute_time_unit
from rnn_track.solve.gradients.survey import SwitchSurvey
from rnn_track.solve.gradients.switches import SwitchRecorder
from rnn_track.solve.methods import RK4
from rnn_track.solve.past import Past, read_part
from rnn_track.solve.state import State, Vector

MAX_FACTOR_ELEMENTS = 2**26

_STEP_LENGTH = 100  # in multiples of the time resolution
_FIRST_STAGE_WINDOW = 4  # in the same unit: the second stage is at 20 or later
_MAX_ADAPTIVE_LAG_SHIFT = 1000  # in time units. A wider uncertainty belongs to a negligible jump.
_CHATTER_STEPS = 3  # an entry that crosses again within this many fixed steps is unresolved


def make_saltation_equation(
    equation: Equation, survey: SwitchSurvey, crossings: Sequence[Crossing], engine: str
) -> tuple[Equation, Vector]:
    """Return the equation for `engine`, and the start and end of each added step, shape (n, 2).

    Raises:
        UnsupportedError: If the crossings do not determine the gradient.
    """
    settings = equation.settings
    if equation.diffusion is not None:
        raise UnsupportedError(f"noise drives it across a switch at t={crossings[0].time:.6g}")
    if equation.is_neutral:
        raise UnsupportedError(f"past.derivative repeats the switch at t={crossings[0].time:.6g}")
    _check_no_chatter(crossings, settings.step_size)
    if settings.tableau.is_implicit:  # the terms enter through the first stage of a step
        raise UnsupportedError('method="radau" does not differentiate the time of a switch')
    unit = compute_time_unit(equation)
    groups = defaultdict(list)
    for crossing in crossings:  # after the short steps that cross the jump itself
        groups[(crossing.time - equation.start) // unit + 2].append(crossing)
    starts = equation.start + unit * np.array(list(groups))
    steps = np.stack([starts, starts + _STEP_LENGTH * equation.resolution], 1)

    # Powers of two, so that a training loop seldom compiles again.
    shape = [
        1 << (count - 1).bit_length() for count in (len(groups), max(map(len, groups.values())))
    ]
    if shape[0] * shape[1] * equation.layout.total_size > MAX_FACTOR_ELEMENTS:
        raise UnsupportedError(f"its switches cross too often ({len(crossings):,} times)")
    entries = np.zeros(shape, np.int64)
    factors = np.zeros((*shape, equation.layout.total_size))
    is_three_eighths_rule = engine == "torchdiffeq" and settings.tableau is RK4
    weight = 1 / 8 if is_three_eighths_rule else settings.tableau.a[-1][0]
    for row, group in enumerate(groups.values()):
        entries[row] = group[0].entry
        for column, crossing in enumerate(group):
            entries[row, column] = crossing.entry
            factors[row, column] = crossing.factor / (weight * (steps[row, 1] - steps[row, 0]))

    lag_shift = _select_lag_shift(crossings, settings.step_size, unit)
    padded_starts = np.pad(starts, (0, shape[0] - len(starts)), constant_values=np.inf)
    arrays = padded_starts, entries, factors, lag_shift, _FIRST_STAGE_WINDOW * equation.resolution
    tables = [torch.tensor(np.array(array), device=equation.device) for array in arrays]
    # The sensitivity jumps across each added step, and the lags propagate that as they do a jump.
    jumps = tuple(np.union1d(settings.jumps, steps).tolist())
    max_delay = settings.max_delay + lag_shift
    settings = replace(settings, engine=engine, jumps=jumps, max_delay=max_delay)
    field = _SaltationField(equation, survey, *tables)
    return equation.derive_equation(field, equation.observer, settings), steps


def _select_lag_shift(crossings: Sequence[Crossing], step_size: float, unit: float) -> float:
    """Return how much earlier δg must read the past, which is usually 0.

    A level may read the past at an earlier crossing, as with sign(x) and sign(past(τ)). Since ġ is
    a left derivative, δg must not include that crossing's term.
    """
    max_uncertainty = max(crossing.uncertainty for crossing in crossings)
    shift = 2 * (step_size or min(max_uncertainty, _MAX_ADAPTIVE_LAG_SHIFT * unit)) + 4 * unit
    times = np.array([crossing.time for crossing in crossings])
    for crossing in crossings:
        lookup_times = crossing.time - crossing.lags[crossing.lags > shift]
        if (
            times.searchsorted(lookup_times - shift) != times.searchsorted(lookup_times + shift)
        ).any():
            return shift
    return 0.0


def _check_no_chatter(crossings: Sequence[Crossing], step_size: float) -> None:
    last_times: dict[int, float] = {}
    for time, _, entry, *_ in crossings:
        if time - last_times.get(entry, -np.inf) < _CHATTER_STEPS * step_size:
            raise UnsupportedError(f"a switch chatters faster than step_size at t={time:.6g}")
        last_times[entry] = time


class _SaltationField:
    def __init__(
        self,
        equation: Equation,
        survey: SwitchSurvey,
        starts: Tensor,
        entries: Tensor,
        factors: Tensor,
        lag_shift: Tensor,
        window: Tensor,
    ) -> None:
        self.func = equation.func
        self.layout = equation.layout
        self.sites = list(survey.sizes)
        self.starts = starts
        self.entries = entries.double()  # integers would be compiled into the code
        self.factors = factors
        self.lag_shift = lag_shift
        self.window = window

    def __call__(self, t: Tensor, x: State, past: Past) -> State:
        layout = self.layout

        def read_earlier_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
            return read_part(layout, past, part, lag + (lag > 0) * self.lag_shift, index)

        copy = layout.join_parts([part.clone() for part in layout.split_state(x, "x")])
        with SwitchRecorder(self.sites) as recorder:
            self.func(t.clone(), copy, recorder.make_past(layout, read_earlier_past))
        row = (torch.searchsorted(self.starts, t.reshape(1)) - 1).clamp(min=0)
        elapsed = t - self.starts[row]
        levels = recorder.flatten_levels()[self.entries[row][0].long()]
        shifts = torch.where((elapsed > 0) & (elapsed < self.window), levels - levels.detach(), 0.0)
        terms = layout.unflatten_parts((shifts[:, None] * self.factors[row][0]).sum(0))
        rates = layout.split_state(self.func(t, x, past), "the result of func")
        return layout.join_parts([rate + term for rate, term in zip(rates, terms, strict=True)])
