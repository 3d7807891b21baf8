"""Model selection: linear fits, successive halving of networks, growth and a committee."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rnn_track.errors import InputError
from rnn_track.sysid.correlation import estimate_time_scale
from rnn_track.sysid.excitation import count_sinusoids
from rnn_track.sysid.perceptron import as_numpy
from rnn_track.sysid.records import Record
from rnn_track.sysid.rnn import feedback, hysteresis, initialization, mechanics
from rnn_track.sysid.rnn.cross_validation import CrossValidationScore, compute_median_score
from rnn_track.sysid.rnn.fitting import NetworkFit
from rnn_track.sysid.rnn.linear import fit_linear_models, select_simplest_fit
from rnn_track.sysid.rnn.network import StateSpaceNetwork
from rnn_track.sysid.rnn.pole_constraint import constrain_pole_decay
from rnn_track.sysid.rnn.windows import (
    MIN_WINDOW_LENGTH,
    FitWindow,
    choose_decimation_factor,
    decimate_record,
    extract_records,
    prepend_equilibrium,
    select_windows,
)
from rnn_track.typing import Array

# An observation is one sample of one output.
SEARCH_OBSERVATIONS = 4500  # on which the candidates are compared
REFIT_OBSERVATIONS = 40_000  # on which the selected networks are refitted, at effort=1
MAX_CANDIDATES = 32  # up to 1,200 observations; with more data there are fewer local minima
DEFAULT_UNITS = 8
READOUT_UNITS = 4


class _Committee(NamedTuple):
    fits: list[NetworkFit]
    score: CrossValidationScore


class _InitialCondition(NamedTuple):
    """Whether the records start at rest, or else how many initial samples are not fitted."""

    is_at_rest: bool
    skip_count: int


@dataclass
class NetworkSearch:
    """The search of `fit_rnn`. The fields are its arguments, with `dead_time` in samples."""

    order: int | None
    units: int | None
    dead_time: Array | None
    members: int
    effort: float
    warmup: int
    rng: np.random.Generator
    progress: Callable[[str], None]

    def select_networks(
        self, records: list[Record]
    ) -> tuple[list[StateSpaceNetwork], dict[str, float]]:
        """Return the networks for scaled `records`, and the scores of `linear` and `rnn`."""
        has_inputs = bool(records[0].u.shape[1])
        p = records[0].y.shape[1]
        decimation = choose_decimation_factor(records, 1500)
        decimated = _decimate_records(records, decimation)
        dead_time = None if self.dead_time is None else self.dead_time / decimation
        if has_inputs:
            is_at_rest, skip_count = _choose_initial_condition(decimated, dead_time)
            if is_at_rest:
                records = [prepend_equilibrium(record) for record in records]
                decimated = [prepend_equilibrium(record) for record in decimated]
        else:
            skip_count = self.warmup // decimation
        windows = _make_windows(decimated, SEARCH_OBSERVATIONS, skip_count)
        sample_count = sum(len(window.y) for window in windows)
        max_order = min(max(6, 3 * p), max(sample_count // 25, p), 16)
        orders = [self.order] if self.order else list(range(1, max_order + 1))
        linear_fits = fit_linear_models(windows, orders, dead_time)
        linear_fit = select_simplest_fit(linear_fits)
        fits = [linear_fit]
        scores = {"linear": linear_fit.score}
        if self.units != 0 and linear_fit.rmse > 1e-5:
            self.progress(f"linear fit of order {linear_fit.network.shape.order}")
            committee = self._select_committee(linear_fits, decimation)
            scores["rnn"] = committee.score.value
            if committee.score.is_significantly_better(linear_fit.cross_validation_score):
                fits = committee.fits
        if dead_time is None and decimation == 1 and has_inputs:
            fits = [_refit_with_all_pole_dead_time(fit, linear_fits) for fit in fits]
        if not fits[0].network.shape.units:
            fits = [constrain_pole_decay(fits[0])]
        available = sum(len(record) - min(skip_count, len(record) // 4) for record in decimated)
        if decimation == 1 and sample_count > 0.95 * available:
            return [fit.finalize_network() for fit in fits], scores
        return self._refit_networks(fits, records, decimation, skip_count), scores

    def _select_committee(self, linear_fits: list[NetworkFit], decimation: int) -> _Committee:
        """Return the best unstructured networks, or one network of a physical structure."""
        linear_fit = select_simplest_fit(linear_fits)
        hysteresis_fits = []
        mass_fits = []
        if linear_fit.network.shape.inputs and not (self.order or self.units):
            hysteresis_fits = [
                fit.optimize_weights(40) for fit in hysteresis.make_initial_fits(linear_fit)
            ]
            mass_fits = [
                fit.optimize_weights(40)
                for fit in mechanics.make_initial_fits(linear_fit)
                if fit.rmse < 1
            ]
        # Under a periodic input, cross-validation cannot distinguish hysteresis from an
        # unstructured network that imitates it.
        records = extract_records(linear_fit.windows)
        if (
            hysteresis_fits
            and all(count_sinusoids(record.u[:, 0]) for record in records)
            and hysteresis_fits[0].rmse < linear_fit.rmse / 2
        ):
            return _Committee(hysteresis_fits, hysteresis_fits[0].cross_validation_score)
        candidates = self._make_candidate_fits(linear_fits, decimation)
        fits = self._grow_best_network(self._run_successive_halving(candidates))
        members = [fit for fit in fits[: self.members] if _is_eligible_for_committee(fit, fits[0])]
        committee = _Committee(
            members, compute_median_score([fit.cross_validation_score for fit in members])
        )
        for fit in hysteresis_fits + mass_fits:
            if fit.score < committee.score.value:
                committee = _Committee([fit], fit.cross_validation_score)
        return committee

    def _make_candidate_fits(
        self, linear_fits: list[NetworkFit], decimation: int
    ) -> list[NetworkFit]:
        """Return randomly initialised networks."""
        linear_fit = select_simplest_fit(linear_fits)
        n = linear_fit.network.shape.order
        m = linear_fit.network.shape.inputs
        p = linear_fit.network.shape.outputs
        units = self.units or (DEFAULT_UNITS if m else 2 * DEFAULT_UNITS)
        count = self._scale_count_by_effort(
            MAX_CANDIDATES * min(1, (1200 / linear_fit.target.size) ** 0.7)
        )
        if m:
            max_delay = max(len(window.y) for window in linear_fit.windows) // 8
        else:
            max_delay = self.warmup // decimation - 2
        candidates = feedback.make_initial_fits(
            linear_fit, self.order, units, max_delay, max(count // 4, 2), self.rng
        )
        if candidates and not m:  # with hidden states, each window of a series would overfit
            return candidates
        bases = [
            fit
            for fit in linear_fits
            if not fit.has_undamped_mode
            and fit.score < 2 * linear_fit.score
            and fit.network.shape.order <= max(n + 1, p + 2)
        ] or [linear_fit]
        bases += [
            fit
            for fit in linear_fits
            if fit.is_structured
            and fit.network.shape.order == 2 * p
            and fit.rmse < 1.5 * linear_fit.rmse
        ]
        if m and linear_fit.rmse > 0.5:
            candidates += initialization.initialize_from_rectified_input(
                linear_fit, self.order, units, READOUT_UNITS, self.rng
            )
        for base in (bases * count)[:count]:
            fit = initialization.initialize_from_linear_fit(base, units, READOUT_UNITS, self.rng)
            max_extra_states = 0 if self.order else max(n + 1, p + 3) - fit.network.shape.order
            extra_states = min(int(self.rng.integers(3)), max_extra_states)
            if extra_states > 0:
                fit = initialization.add_states(fit, extra_states, self.rng)
            candidates.append(fit)
        return candidates

    def _run_successive_halving(self, fits: list[NetworkFit]) -> list[NetworkFit]:
        """Optimise all fits briefly and the best 40 % further, and return those, best first."""
        self.progress(f"comparing {len(fits)} networks")
        fits = sorted((fit.optimize_weights(20, 3e-4) for fit in fits), key=_compute_interim_score)
        survivor_count = -(-2 * len(fits) // 5)
        fits = [fit.optimize_weights(50, 3e-4) for fit in fits[:survivor_count]]
        return sorted(fits, key=lambda fit: fit.score)

    def _grow_best_network(self, fits: list[NetworkFit]) -> list[NetworkFit]:
        """Continue or enlarge the best fit while it improves by 10 %. Return all, best first."""
        best = fits[0]
        for _ in range(self._scale_count_by_effort(5)):
            shape = best.network.shape
            self.progress(f"growing a network of order {shape.order} with {shape.units} units")
            candidates = [best.warm_start()]
            if not shape.taps:
                dense = initialization.remove_sparsity_constraints(best)
                if dense.free_mask.sum() > best.free_mask.sum():
                    candidates.append(dense)
                if not self.order and shape.order < 8:
                    candidates += [initialization.add_states(best, n, self.rng) for n in (1, 2)]
            if not self.units and shape.units < 3 * DEFAULT_UNITS:
                candidates.append(initialization.add_hidden_units(best, DEFAULT_UNITS, self.rng))
            enlarged_fit = min(
                (fit.optimize_weights(20) for fit in candidates), key=_compute_interim_score
            )
            enlarged_fit.optimize_weights(40)
            if not _compute_interim_score(enlarged_fit) < 0.9 * _compute_interim_score(best):
                break
            best = enlarged_fit
            fits = [enlarged_fit, *fits]
        return sorted(fits, key=lambda fit: fit.score)

    def _refit_networks(
        self, fits: list[NetworkFit], records: list[Record], decimation: int, skip_count: int
    ) -> list[StateSpaceNetwork]:
        """Refit to more of the log, and at a higher sample rate, than the search used."""
        budget = int(REFIT_OBSERVATIONS * self.effort)
        refit_decimation = min(decimation, -(-sum(record.y.size for record in records) // budget))
        windows = _make_windows(
            _decimate_records(records, refit_decimation),
            max(budget, SEARCH_OBSERVATIONS),
            skip_count * decimation // refit_decimation,
        )
        observation_count = sum(window.y.size for window in windows)
        self.progress(f"refitting to {observation_count:,} observations")
        networks = []
        for fit in fits[: max(3 * budget // observation_count, 1)]:
            refit = fit.warm_start(windows, decimation / refit_decimation)
            network = refit.optimize_weights(
                self._scale_count_by_effort(20), 1e-3
            ).finalize_network()
            network.scale_sample_rate(refit_decimation)
            networks.append(network)
        return networks

    def _scale_count_by_effort(self, count: float) -> int:
        return max(round(count * self.effort), 1)


def _decimate_records(records: list[Record], factor: int) -> list[Record]:
    """Return the decimated records that are long enough for a window."""
    decimated = [decimate_record(record, factor) for record in records]
    decimated = [record for record in decimated if len(record) >= MIN_WINDOW_LENGTH]
    if not decimated:
        raise InputError(
            f"Every record is too short: a fit needs one of {MIN_WINDOW_LENGTH * factor} samples"
        )
    return decimated


def _choose_initial_condition(records: list[Record], dead_time: Array | None) -> _InitialCondition:
    """Decide from low-order linear fits how to treat the start of the records.

    The outputs within the first dead time depend on inputs before the log, which may differ from
    the first logged input. Those outputs are then skipped.
    """
    p = records[0].y.shape[1]

    def fit_low_order_model(records: list[Record], skip_count: int) -> NetworkFit:
        windows = _make_windows(records, SEARCH_OBSERVATIONS, skip_count)
        fits = fit_linear_models(windows, [p, 2 * p], dead_time, refine_step=False)
        return min(fits, key=lambda fit: fit.rmse)

    baseline = fit_low_order_model(records, 0)
    skip_count = int(np.ceil(baseline.network.max_delay))
    if skip_count and fit_low_order_model(records, skip_count).rmse < 0.85 * baseline.rmse:
        return _InitialCondition(False, skip_count)
    extended = [prepend_equilibrium(record) for record in records]
    is_extended = sum(map(len, extended)) > sum(map(len, records))
    return _InitialCondition(
        is_extended and fit_low_order_model(extended, 0).rmse < 1.3 * baseline.rmse, 0
    )


def _make_windows(records: list[Record], max_observations: int, skip_count: int) -> list[FitWindow]:
    """Select windows. Those of a series are short, since its free run decays or is chaotic."""
    max_length = None if records[0].u.shape[1] else max(4 * estimate_time_scale(records), 24)
    max_samples = max_observations // records[0].y.shape[1]
    windows = select_windows(records, max_samples, skip_count, max_length)
    if not windows:
        raise InputError(
            f"The outputs are too sparse: no window has the {MIN_WINDOW_LENGTH} values of a fit"
        )
    return windows


def _is_eligible_for_committee(fit: NetworkFit, best: NetworkFit) -> bool:
    """Return whether `fit` may join `best` in a committee. A similar RMSE doubles the tolerance."""
    return fit.score <= (5 if fit.rmse < 1.5 * best.rmse else 2.5) * best.score


def _compute_interim_score(fit: NetworkFit) -> float:
    """Return the ranking criterion for unconverged fits, whose cross-validation is noisy."""
    return float(np.sqrt(fit.rmse * fit.score))


def _refit_with_all_pole_dead_time(fit: NetworkFit, linear_fits: list[NetworkFit]) -> NetworkFit:
    """Return a refit at the dead time of the best model without zeros, unless it is worse.

    A zero can approximate a short delay, so a general model determines its dead time poorly.
    """
    all_pole_fits = [
        other for other in linear_fits if other.is_structured or other.network.shape.order == 1
    ]
    if not all_pole_fits or fit in all_pole_fits or (fit.is_structured and fit.network.shape.units):
        return fit
    best_all_pole = min(all_pole_fits, key=lambda other: other.rmse)
    network = fit.network.copy()
    as_numpy(network.dead_time)[:] = as_numpy(best_all_pole.network.dead_time)
    free_mask = fit.free_mask.copy()
    network.unflatten_weights(free_mask)["dead_time"][:] = 0
    refit = NetworkFit(network, fit.windows, fit.initial_states, free_mask).optimize_weights(15)
    return refit if refit.rmse < 1.02 * fit.rmse and refit.score < 1.02 * fit.score else fit
