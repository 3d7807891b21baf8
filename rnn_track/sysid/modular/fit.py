"""The entry point of block-diagram identification: search, select, prune and refine."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from os import PathLike
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError, InputError
from rnn_track.runtime import get_cpu_count
from rnn_track.sysid.checks import check_fit_arguments
from rnn_track.sysid.correlation import estimate_dead_times, estimate_time_scale
from rnn_track.sysid.excitation import count_sinusoids
from rnn_track.sysid.io.logs import convert_to_list
from rnn_track.sysid.model import Model
from rnn_track.sysid.modular.blocks import BLOCKS
from rnn_track.sysid.modular.checkpoint import restore_searches, save_searches
from rnn_track.sysid.modular.diagram import (
    fold_gains,
    format_structure,
    normalize_chain,
    rescale_time,
    reset_initial_states,
    serialize_chain,
)
from rnn_track.sysid.modular.estimation import FitData, FitResult
from rnn_track.sysid.modular.kernel import get_fit_kernel
from rnn_track.sysid.modular.model import ModularModel
from rnn_track.sysid.modular.mutation import CONNECTIONS, SearchSpace
from rnn_track.sysid.modular.search import CRITERIA, GeneticSearch
from rnn_track.sysid.modular.simplify import MSE_FLOOR, prune_chain
from rnn_track.sysid.modular.subsampling import (
    compute_decimation_factor,
    make_holdout_mask,
    subsample_records,
)
from rnn_track.sysid.preprocessing import mask_spikes
from rnn_track.sysid.records import Log, Record
from rnn_track.validation import check_choice, check_float, check_integer, check_path

MAX_REFINEMENT_SAMPLES = 100_000
MAX_GENERATIONS = 1_000_000
_REPORT_INTERVAL = 2.0  # seconds


def fit_modular(
    log: Log,
    *,
    blocks: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    time_constants: Sequence[float] = (),
    criterion: str = "aic",
    max_parameters: int | None = None,
    generations: int = 300,
    patience: int = 50,
    seconds: float | None = None,
    samples: int = 3000,
    workers: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    warmup: int = 20,
    seed: int = 0,
    progress: Callable[[str], None] = lambda message: None,
) -> ModularModel:
    """Identify a block diagram for each output, by genetic programming.

    Args:
        log: The training data, with at least one input.
        blocks: The kinds of block to allow, from `BLOCKS`. None allows all. Gains, offsets, sums
            and feedback loops are added to any list.
        exclude: Kinds of block to rule out, or "offset", "parallel" or "feedback".
        time_constants: Approximate values in the log's time unit, near which most new blocks start.
        criterion: "aic", "fpe" or "mse", which selects from the Pareto front by held-out error.
        max_parameters: The limit for each output, from 2 to 60. None is 20, or fewer if the input
            is sinusoidal.
        generations: The maximum number of generations, including those before a resume.
        patience: The number of generations without progress after which the search stops.
        seconds: A time limit for the search, checked after each generation.
        samples: The maximum number of samples that the search uses.
        workers: The number of threads. None uses all cores.
        checkpoint: A file to which the search is saved periodically and on an interrupt.
        resume: A saved search to continue, or its run directory.
        warmup: The number of first samples from which a free run estimates its initial state.
        seed: The seed of the search. The result does not depend on `workers`.
        progress: A function that receives progress messages.

    Returns:
        The model. Its `summary` has the equations and each output's Pareto front.
    """
    check_fit_arguments(log, warmup, seed, progress)
    if not log.inputs:
        raise InputError("A block diagram needs an input. For a time series, use model=rnn.")
    allowed_kinds = _select_allowed_block_kinds(blocks, exclude)
    time_constants = [
        check_float("time_constants", value, minimum=log.dt / 1e3, maximum=log.dt * 1e9)
        for value in convert_to_list(time_constants)
    ]
    time_limit = math.inf
    if seconds is not None:
        time_limit = check_float("seconds", seconds, minimum=1e-9, maximum=1e9)
    checkpoint = None if checkpoint is None else check_path("checkpoint", checkpoint)
    resume = None if resume is None else check_path("resume", resume)
    if checkpoint is not None and checkpoint.is_dir():
        raise ArgumentError("checkpoint", f"must be a file, but {checkpoint} is a directory")
    check_choice("criterion", criterion, CRITERIA)
    if max_parameters is not None:
        check_integer("max_parameters", max_parameters, 2, 60)
    check_integer("generations", generations, 1, MAX_GENERATIONS)
    check_integer("patience", patience, 1, MAX_GENERATIONS)
    check_integer("samples", samples, 100, MAX_REFINEMENT_SAMPLES)
    workers = get_cpu_count() if workers is None else check_integer("workers", workers, 1, 256)

    log, spike_count = mask_spikes(log)
    scaler = Model(log.dt, log.inputs, log.outputs)
    scaler.fit_scaling(log)
    # The signals are not centred, since blocks such as a dead zone depend on where zero is.
    scaler.u_mean.zero_()
    scaler.y_mean.zero_()
    scaled_records = [scaler.scale_record(record) for record in log.records]
    records_by_output = [
        [Record(record.u, record.y[:, j : j + 1]) for record in scaled_records]
        for j in range(len(log.outputs))
    ]
    strides = [compute_decimation_factor(records, samples) for records in records_by_output]
    # Under a sinusoid the held-out samples repeat the fitted ones, and cannot expose a diagram that
    # overfits this one cycle. It determines a filter's gain and phase, and a few harmonics.
    sinusoid_count = math.inf if max_parameters else _count_input_sinusoids(scaled_records)
    max_parameters = max_parameters or int(min(8 * sinusoid_count, 20))
    if sinusoid_count < math.inf:
        progress(
            f"The input is sinusoidal: at most {max_parameters} parameters, "
            f"{2 * sinusoid_count} of them dynamic"
        )
    searches = []
    for records, stride in zip(records_by_output, strides, strict=True):
        subset = subsample_records(records, samples, stride)
        prior_times = [value / (log.dt * stride) for value in time_constants]
        space = _make_search_space(subset, allowed_kinds, prior_times, sinusoid_count)
        data = FitData(subset, make_holdout_mask(subset), max(warmup // stride, min(warmup, 5)))
        if min(data.training_count, data.holdout_count) < 5:
            raise ArgumentError("samples", "leaves the search too few measurements. Increase it")
        searches.append(GeneticSearch(data, space, max_parameters, seed))
    if resume is not None:
        try:
            restore_searches(resume, searches)
        except InputError as error:
            raise ArgumentError("resume", f"cannot be used: {error}") from None

    def save_checkpoint() -> None:
        if checkpoint is not None:
            save_searches(checkpoint, searches)

    save_checkpoint()  # so that an unwritable path fails before the search
    get_fit_kernel()  # compiled once, before the threads start
    diagrams = []
    summaries = []
    with ThreadPoolExecutor(workers) as pool, np.errstate(all="ignore"):
        for j, search in enumerate(searches):
            name = log.outputs[j]
            y_scale = float(scaler.y_scale[j])
            try:
                for _ in _run_search(
                    search, pool, generations, patience, time_limit / len(searches)
                ):
                    save_checkpoint()
                    progress(f"{name}, {_format_progress(search, y_scale)}")
            except KeyboardInterrupt as interrupt:
                save_checkpoint()
                if checkpoint is not None:
                    interrupt.add_note(f"Continue with model.resume={checkpoint}")
                raise
            front = search.compute_pareto_front()
            if not front:
                raise ArgumentError(
                    "max_parameters", f"of {max_parameters} leaves no diagram for {name}"
                )
            selected_index = search.select_front_index(front, criterion)
            full_records = subsample_records(records_by_output[j], MAX_REFINEMENT_SAMPLES)
            *smaller_chains, selected_chain = (
                fold_gains(rescale_time(fit.chain, strides[j]))[0]
                for fit in front[: selected_index + 1]
            )
            final = prune_chain(
                FitData(full_records, warmup=warmup),
                selected_chain,
                smaller_chains,
                search.has_offset,
                search.space.is_admissible,
                pool,
            )
            diagrams.append(
                serialize_chain(reset_initial_states(normalize_chain(final.full_chain)))
            )
            summary = {
                "generations": search.generation,
                "stopped_by": _get_stop_reason(search, generations, patience) or "seconds",
                "front": _summarize_pareto_front(front, selected_index, y_scale),
                "parameters": final.parameter_count,
                "rmse": y_scale * math.sqrt(final.training_mse),
            }
            summaries.append(summary)

    model = ModularModel(log.dt, log.inputs, log.outputs, diagrams)
    model.load_state_dict(scaler.state_dict())
    model.summary = {
        "model": "modular",
        "equations": model.equations(),
        "diagrams": [serialize_chain(model.get_diagram(j)) for j in range(len(diagrams))],
        "criterion": criterion,
        "searches": summaries,
        "spikes_ignored": spike_count,
    }
    return model


def _run_search(
    search: GeneticSearch, pool: Executor, generations: int, patience: int, time_limit: float
) -> Iterator[None]:
    """Run generations until a stop condition holds. Yield every few seconds, and at the end."""
    start_time = report_time = time.monotonic()
    while not _get_stop_reason(search, generations, patience):
        search.run_generation(pool)
        now = time.monotonic()
        if now - start_time >= time_limit:
            break
        if now - report_time >= _REPORT_INTERVAL:
            report_time = now
            yield
    yield


def _get_stop_reason(search: GeneticSearch, generations: int, patience: int) -> str | None:
    """Return the name of the setting that ends the search, or None if it continues."""
    archive = search.archive
    is_exact = archive.members and archive.members[0].holdout_mse < MSE_FLOOR
    if archive.stall_count >= (min(patience, 10) if is_exact else patience):
        return "patience"
    return "generations" if search.generation >= generations else None


def _format_progress(search: GeneticSearch, y_scale: float) -> str:
    status = "no valid diagram yet"
    if search.archive.members:
        best = search.archive.members[0]
        rmse = y_scale * math.sqrt(best.holdout_mse)
        status = f"held-out RMSE {rmse:.4g} with {best.parameter_count} parameters"
    return f"generation {search.generation}: {status}"


def _summarize_pareto_front(
    front: list[FitResult], selected_index: int, y_scale: float
) -> list[dict[str, Any]]:
    return [
        {
            "parameters": fit.parameter_count,
            "fitted_rmse": y_scale * math.sqrt(fit.training_mse),
            "held_out_rmse": y_scale * math.sqrt(fit.holdout_mse),
            "structure": format_structure(fit.chain),
            "chosen": i == selected_index,
        }
        for i, fit in enumerate(front)
    ]


def _make_search_space(
    records: list[Record],
    allowed_kinds: frozenset[str],
    prior_times: list[float],
    sinusoid_count: float,
) -> SearchSpace:
    estimates = estimate_dead_times(records) if "dead_time" in allowed_kinds else []
    return SearchSpace(
        allowed_kinds,
        time_constants=tuple(prior_times) or (float(estimate_time_scale(records)),),
        delays=tuple(float(delay) for estimate in estimates for delay in estimate if delay > 0),
        has_user_time_constants=bool(prior_times),
        max_dynamic_parameters=2 * sinusoid_count,
    )


def _count_input_sinusoids(records: list[Record]) -> float:
    """Return the number of sinusoids in the inputs of all records, or infinity for other inputs."""
    inputs = [u for record in records for u in record.u.T if np.ptp(u)]
    return sum(count_sinusoids(u) or math.inf for u in inputs) or math.inf


def _select_allowed_block_kinds(blocks: Any, exclude: Any) -> frozenset[str]:
    """Return `blocks` with the gain, the offset and the connections, minus `exclude`."""
    included = set(BLOCKS) if blocks is None else _check_block_kinds("blocks", blocks)
    excluded = _check_block_kinds("exclude", exclude)
    if "gain" in excluded:
        raise ArgumentError("exclude", "must not contain gain: every diagram ends in one")
    return frozenset({*included, "gain", "offset", *CONNECTIONS} - excluded)


def _check_block_kinds(name: str, value: Any) -> set[str]:
    options = [*BLOCKS, *CONNECTIONS]
    kinds = list(value) if isinstance(value, set | frozenset) else convert_to_list(value)
    return {check_choice(name, kind, options) for kind in kinds}
