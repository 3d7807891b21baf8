"""Simulation of a config at many sweep points and histories, with shared compilations."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from rnn_track.analysis.divergence import DivergenceCurves, find_divergence_time
from rnn_track.config import TrainConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.sweeps import (
    SweepPoint,
    expand_first_point,
    format_sweep_values,
    substitute_sweeps,
)
from rnn_track.control.inputs import StateDict
from rnn_track.control.sampled.sampled_field import SampledField
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.experiment.families import OUTPUT_NAMES, LoopFamily, LoopTrace
from rnn_track.experiment.kinds import LoopField, make_experiment_builder
from rnn_track.experiment.member_groups import MemberGroup, TensorBinding, infer_binding
from rnn_track.report.ensemble import MemberResult
from rnn_track.solve import Ensemble, Solver
from rnn_track.solve.ensemble import Member
from rnn_track.solve.native import ensemble_gpu
from rnn_track.solve.settings import SolverSettings
from rnn_track.training.samples import SampleGrid, make_sample_times
from rnn_track.typing import Config
from rnn_track.validation import check_type

_MAX_PENDING_BYTES = 2**27  # of the histories and tensors of members that are not yet solved
_MAX_CACHED_FAMILIES = 64
_PROBE_FRACTION = 0.382  # an interior point of a range, unlikely to be a special case of a formula


@dataclass
class EnsembleTimings:
    """Wall times in seconds. The field names are keys of metrics.json."""

    build_seconds: float = 0.0
    compile_seconds: float = 0.0
    solve_seconds: float = 0.0


def parse_first_point(config: Config) -> TrainConfig:
    """Validate a config that may contain sweeps, and return the settings of its first member."""
    return parse_config(TrainConfig, expand_first_point(check_type("config", config, Config)))


class Members:
    """Runs a config at given values of its sweeps, and caches the compiled code between calls.

    Copy 0 has the config's history and Itô path. Copy k has the same perturbation and path at
    every sweep point (common random numbers), so that the points are comparable.

    Args:
        config: A resolved config of `train`, which may contain grids and distributions.

    Attributes:
        config: The validated settings of the first member.
        times: The output times, shape (samples,).
        engines: The names of the engines that have run members.
        compile_count: The number of compilations so far.
        timings: The wall times so far.
    """

    def __init__(self, config: Config) -> None:
        self.config = parse_first_point(config)
        _check_ensemble_support(self.config)
        self.times = make_sample_times(self.config.duration, self.config.sample_time)
        if self.config.device == "cuda":
            ensemble_gpu.import_cupy()
        self.engines: set[str] = set()
        self.compile_count = 0
        self.timings = EnsembleTimings()
        self._source = {**config, "diagnose": False}
        self._families: list[LoopFamily] = []
        self._builder = make_experiment_builder(self.config)
        self._bindings: dict[str, TensorBinding] = {}
        self._templates: dict[Hashable, MemberGroup] = {}

    def run(self, points: Iterable[SweepPoint]) -> Iterator[MemberResult]:
        """Simulate the members at `points`.

        Args:
            points: For each, the value of every sweep by name and a range of copy indices. A
                `SweepDesign` yields those of the whole ensemble.

        Yields:
            Each member as it finishes. The members are numbered in the order of `points`.
        """
        pending: list[MemberGroup] = []
        pending_bytes = 0
        families: set[LoopFamily] = set()
        first_index = 0
        for point in points:
            for group in self._prepare_groups(point, first_index):
                pending.append(group)
                pending_bytes += group.nbytes
                families.add(group.family)
                if pending_bytes > _MAX_PENDING_BYTES or len(families) >= _MAX_CACHED_FAMILIES:
                    yield from self._solve_groups(pending)
                    pending = []
                    pending_bytes = 0
                    families = set()
            first_index += len(point.copies)
        yield from self._solve_groups(pending)

    def analyze_ranges(self, ranges: Mapping[str, Sequence[float]]) -> None:
        """Find the sweeps that `run` can write into tensors without building a new loop.

        Args:
            ranges: (low, high) of every sweep, by name.

        Raises:
            InputError: If a sweep has no effect on the loop.
        """
        corners = [{name: bounds[end] for name, bounds in ranges.items()} for end in (0, 1)]
        copy_index = int(self.config.ensemble.size != 1)  # copy 1 has a perturbed history

        @cache
        def build_probe(*items: tuple[str, float]) -> MemberGroup:
            point = SweepPoint(dict(items), range(copy_index, copy_index + 1))
            return next(self._build_groups(point, 0))

        def build_probes(name: str, *values: float) -> list[list[MemberGroup]]:
            return [
                [build_probe(*(corner | {name: value}).items()) for value in values]
                for corner in corners
            ]

        for name, (low, high) in ranges.items():
            pairs = build_probes(name, low, high)
            if low == high or not all(left.is_equal_except_tensors(right) for left, right in pairs):
                continue
            if not any(left.compute_difference_masks(right) for left, right in pairs):
                raise ArgumentError(
                    name, "has no effect on this experiment, so it cannot be varied"
                )
            if low * high <= 0:  # at 0 a term may be dropped, or the value refused
                continue
            values = low, low + _PROBE_FRACTION * (high - low), high
            with suppress(InputError):  # the setting accepts only integers
                if binding := infer_binding(values, build_probes(name, *values)):
                    self._bindings[name] = binding

    def _prepare_groups(self, point: SweepPoint, first_index: int) -> Iterable[MemberGroup]:
        """Derive the groups of `point` from a cached template if bindings allow, or build them."""
        bindings = {
            name: binding
            for name, binding in self._bindings.items()
            if binding.low <= point.values[name] <= binding.high
        }
        if not bindings:
            return self._build_groups(point, first_index)
        upper_bounds = {name: binding.high for name, binding in bindings.items()}
        group = self._get_template(SweepPoint({**point.values, **upper_bounds}, point.copies))
        is_same_family = all(binding.family is group.family for binding in bindings.values())
        if group.point.copies != point.copies or not is_same_family:
            return self._build_groups(point, first_index)
        for name, binding in bindings.items():
            group = binding.bind_value(group, point.values[name])
        return [replace(group, first_index=first_index, point=point)]

    def _get_template(self, point: SweepPoint) -> MemberGroup:
        """Return the first group of `point`, from a cache of bounded size."""
        key = *point.values.items(), point.copies
        if key not in self._templates:
            if sum(group.nbytes for group in self._templates.values()) > _MAX_PENDING_BYTES / 8:
                self._templates.clear()
            self._templates[key] = next(self._build_groups(point, 0))
        return self._templates[key]

    def _build_groups(self, point: SweepPoint, first_index: int) -> Iterator[MemberGroup]:
        """Build the loop of `point`, and yield its copies in groups of bounded size."""
        with self._measure_build_time(), _annotate_member_error(point):
            loop, settings = self.build_loop(point.values)
            history = loop.history()
            trace = LoopTrace(loop, history, self.config.duration, settings)
            family = self._get_family(loop, trace, history, settings)
            changed_tensors = family.find_changed_tensors(trace)
        history_bytes = sum(tensor.nbytes for tensor in history.values())
        group_size = max(_MAX_PENDING_BYTES // history_bytes, 1)
        for offset in range(0, len(point.copies), group_size):
            copies = point.copies[offset : offset + group_size]
            with self._measure_build_time():
                histories = self._perturb_history(loop, history, settings.seed, copies)
            yield MemberGroup(
                first_index + offset,
                SweepPoint(point.values, copies),
                family,
                replace(settings, events=(), fractional_order=None),  # both are the family's
                loop.start,
                changed_tensors,
                histories,
            )

    @contextmanager
    def _measure_build_time(self) -> Iterator[None]:
        """Add the wall time of the block, apart from compilation, to `build_seconds`."""
        start_time = time.perf_counter()
        initial_compile_seconds = self.timings.compile_seconds
        yield
        compile_seconds = self.timings.compile_seconds - initial_compile_seconds
        self.timings.build_seconds += time.perf_counter() - start_time - compile_seconds

    def build_loop(self, values: Mapping[str, float]) -> tuple[LoopField, SolverSettings]:
        """Return the loop and the solver options for these values of the sweeps."""
        config = parse_config(TrainConfig, substitute_sweeps(self._source, values))
        _check_ensemble_support(config)
        loop = self._builder.build_field(config)
        if isinstance(loop, SampledField):
            SampleGrid(config.duration, config.sample_time, loop.dt)  # validates `dt`
            options = loop.get_solver_options(**config.sampled_solver_options)
        else:
            options = loop.get_solver_options(**config.solver_options)
        with prefix_errors("solver", *config.solver.list_keys()):
            return loop, Solver(loop, **options).settings

    def _get_family(
        self, loop: LoopField, trace: LoopTrace, history: StateDict, settings: SolverSettings
    ) -> LoopFamily:
        """Return the cached family of `loop`, or compile a new one."""
        end_time = self.config.duration
        for family in self._families:
            if family.trace.is_compatible(trace):
                if family.is_native:
                    return family
                # The first loop has already warned of the fallback to torchdiffeq.
                settings = replace(settings, engine="torchdiffeq")
                return LoopFamily(loop, trace, history, end_time, settings)
        start_time = time.perf_counter()
        family = LoopFamily(loop, trace, history, end_time, settings)
        self.timings.compile_seconds += time.perf_counter() - start_time
        self.compile_count += family.is_native
        self._families = [*self._families[1 - _MAX_CACHED_FAMILIES :], family]
        return family

    def _perturb_history(
        self, loop: LoopField, history: StateDict, seed: int, copies: range
    ) -> StateDict:
        """Return each copy's history. Filters and kernel chains start from the perturbed plant."""
        spread = self.config.ensemble.spread
        if copies == range(1) or not spread:
            return {name: part.expand(len(copies), *part.shape) for name, part in history.items()}
        nominal = loop.plant_history
        draws = [
            np.random.default_rng([seed, index]).standard_normal(nominal.shape) * (index > 0)
            for index in copies
        ]
        scale = spread * torch.where(nominal == 0, 1.0, nominal.abs())
        plant_histories = nominal + scale * torch.from_numpy(np.stack(draws))
        try:
            return torch.vmap(loop.history)(plant_histories)
        except RuntimeError:  # a plant that vmap cannot batch
            states = [loop.history(plant_history) for plant_history in plant_histories]
            return {name: torch.stack([state[name] for state in states]) for name in history}

    def _solve_groups(self, groups: list[MemberGroup]) -> Iterator[MemberResult]:
        """Jumps and tolerances need no compilation, but all members of a batch share them."""
        batches = defaultdict(list)
        for group in groups:
            batches[group.family, replace(group.settings, seed=0, max_delay=math.inf)].append(group)
        for (family, settings), batch in batches.items():
            yield from self._solve_batch(family, settings, batch)

    def _solve_batch(
        self, family: LoopFamily, settings: SolverSettings, groups: list[MemberGroup]
    ) -> Iterator[MemberResult]:
        """Run the members of `groups` in one call of the family's solver."""
        family.solver.settings = replace(
            settings,
            events=family.solver.settings.events,
            fractional_order=family.solver.settings.fractional_order,
            max_delay=max(group.settings.max_delay for group in groups),
            engine=settings.engine if family.is_native else "torchdiffeq",
        )
        origins = [(group, offset) for group in groups for offset in range(len(group.point.copies))]
        histories, ensemble = self._stack_groups(family, groups)
        start_time = time.perf_counter()
        initial_compile_seconds = family.simd_compile_seconds
        dt = family.loop.dt if isinstance(family.loop, SampledField) else None
        grid = SampleGrid(self.config.duration, self.config.sample_time, dt)
        samples = grid.make_times(0, grid.sample_count)
        times = np.union1d(samples, grid.make_transient_times(settings.jumps))
        is_sample = np.isin(times, samples)
        for member in family.solver.members(histories, times, ensemble):
            yield self._make_outcome(member, times, is_sample, *origins[member.number])
        compile_seconds = family.simd_compile_seconds - initial_compile_seconds
        self.timings.compile_seconds += compile_seconds
        self.timings.solve_seconds += time.perf_counter() - start_time - compile_seconds
        self.engines.add(str(family.solver.engine))

    def _stack_groups(
        self, family: LoopFamily, groups: list[MemberGroup]
    ) -> tuple[StateDict, Ensemble]:
        """Return the histories and the `Ensemble`, both with a leading axis of members."""
        copy_counts = torch.tensor([len(group.point.copies) for group in groups])
        parameters = {}
        for name in family.trace.tensors:
            if any(name in group.changed_tensors for group in groups):
                values = torch.stack([group.get_tensor(name) for group in groups])
                parameters[name] = values.repeat_interleave(copy_counts, 0)
        histories = {
            name: torch.cat([group.histories[name] for group in groups])
            for name in groups[0].histories
        }
        seeds = None
        if family.is_stochastic:
            seeds = [
                _derive_path_seed(group.settings.seed, copy_index)
                for group in groups
                for copy_index in group.point.copies
            ]
        thread_count = self.config.ensemble.threads
        return histories, Ensemble(True, parameters, seeds, self.config.device, thread_count)

    def _make_outcome(
        self,
        member: Member,
        times: np.ndarray,
        is_sample: np.ndarray,
        group: MemberGroup,
        offset: int,
    ) -> MemberResult:
        """Split the outputs of the group's member at `offset` into samples and transients."""
        outputs: Any = member.outputs
        curves = {"t": times, **dict(zip(OUTPUT_NAMES, outputs.numpy().T, strict=True))}
        transients = np.column_stack([times[~is_sample], curves["effort"][~is_sample]])
        curves = {name: curve[is_sample] for name, curve in curves.items()}
        names = "error", "reference", "error_projection", "reference_projection"
        estimator = partial(
            self._builder.estimate_forced_error,
            group.family.loop,
            history=group.histories["plant"][offset],
            tensors=group.changed_tensors,
        )
        divergence_time = find_divergence_time(
            curves["t"],
            DivergenceCurves(*(curves[name] for name in names)),
            self.config.ensemble.blow_up,
            estimator,
        )
        return MemberResult(
            group.first_index + offset,
            group.point.values,
            group.point.copies[offset],
            curves,
            group.start_time,
            divergence_time,
            transients,
        )


def _check_ensemble_support(config: TrainConfig) -> None:
    """Refuse offline training."""
    if config.trainer.is_offline:
        raise ArgumentError(
            "trainer", "must be online in an ensemble. Fit once, and pass that run as pretrained"
        )


@contextmanager
def _annotate_member_error(point: SweepPoint) -> Iterator[None]:
    """Add the swept values to any `InputError`."""
    try:
        yield
    except InputError as error:
        if point.values:
            error.add_note(f"Raised for the member with {format_sweep_values(point.values)}")
        raise


def _derive_path_seed(seed: int, copy_index: int) -> int:
    """Return the seed of an Itô path. With seed + copy_index, two ensembles would share paths."""
    if copy_index == 0:
        return seed
    return int(np.random.default_rng([seed, copy_index, 1]).integers(2**62))
