"""Pruning of the blocks and parameters of a diagram that the data do not support."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from rnn_track.sysid.modular.blocks import BLOCKS
from rnn_track.sysid.modular.diagram import (
    Chain,
    ChainPath,
    Node,
    count_free_states,
    fold_gains,
    iterate_nodes,
    iterate_subchains,
    make_block,
    make_gain,
    reset_initial_states,
    splice_nodes,
)
from rnn_track.sysid.modular.estimation import FINE_SOFTNESS, FitData, FitResult
from rnn_track.sysid.records import Record

MSE_FLOOR = 1e-12  # of the scaled squared error: below it, all fits count as exact
_STABILITY_TEST_SAMPLES = 200_000


class ChainEdit(NamedTuple):
    """The arguments of `splice_nodes`, after the chain."""

    path: ChainPath
    start: int
    stop: int
    replacement: Sequence[Node]


def iterate_reductions(chain: Chain) -> Iterator[ChainEdit]:
    """Yield each edit that removes a block, branch, loop, optional parameter or model order."""
    for path, subchain in iterate_subchains(chain):
        for i, node in enumerate(subchain):
            for replacement in _iterate_node_reductions(node):
                yield ChainEdit(path, i, i + 1, replacement)
            is_repeated = i and node.kind == subchain[i - 1].kind
            if is_repeated and node.kind in ("first_order", "dead_time"):
                name = BLOCKS[node.kind].parameter_specs[0].name
                total = node.parameters[name] + subchain[i - 1].parameters[name]
                yield ChainEdit(path, i - 1, i + 1, [make_block(node.kind, **{name: total})])


def _iterate_node_reductions(node: Node) -> Iterator[Sequence[Node]]:
    if node.kind == "parallel":
        for j in range(len(node.branches)):
            yield [node._replace(branches=node.branches[:j] + node.branches[j + 1 :])]
    elif node.kind == "feedback":
        yield node.branches[0]
    elif node.kind not in ("input", "gain"):
        yield []
        values = node.parameters
        for spec in BLOCKS[node.kind].parameter_specs:
            if spec.is_optional and spec.name in values:
                remaining = {name: value for name, value in values.items() if name != spec.name}
                reduced = make_block(node.kind, **remaining)
                yield [reduced._replace(initial_offsets=node.initial_offsets)]
        if node.kind == "third_order":
            time = values.pop("lag")
            yield [make_block("second_order", **values)]
            yield [make_block("first_order", time=time)]
        elif node.kind == "second_order":
            dominant_time = values["time"] * max(2 * values.pop("damping"), 1)
            yield [make_block("first_order", **values | {"time": dominant_time})]
        elif node.kind == "first_order":
            yield [make_gain(1 / values["time"]), make_block("integrator")]


def compute_parameter_penalty(fit: FitResult, sample_count: float) -> float:
    """Return the reduction of ln(MSE) that justifies one more parameter.

    It is the ln n / n of the Bayesian information criterion, plus a margin because the best of many
    diagrams was selected. A correlated residual reduces the effective n.
    """
    correlation = min(max(fit.residual_correlation, 0.0), 0.999)
    n = max(sample_count * (1 - correlation) / (1 + correlation), min(sample_count, 200))
    return max((math.log(n) + 5) / n, 0.01)


def _refine_chain(data: FitData, chain: Chain, has_offset: bool) -> FitResult:
    folded, _ = fold_gains(chain)
    fit = data.fit_chain(folded, has_offset, 60, 1e-5, softness=FINE_SOFTNESS)
    fit = data.fit_chain(fit.chain, has_offset, 60, 1e-7, softness=FINE_SOFTNESS[2:])
    return data.score_free_run(fit)


def prune_chain(
    data: FitData,
    chain: Chain,
    smaller_chains: list[Chain],
    has_offset: bool,
    is_admissible: Callable[[Chain], bool],
    pool: Executor,
) -> FitResult:
    """Refine `chain` on `data`, and apply reductions while they lower the penalized error.

    The `smaller_chains` that the search found are candidates in the first round too.
    """
    initial_chains = chain, reset_initial_states(chain, at_rest=True), reset_initial_states(chain)
    refined_fits = (
        _refine_chain(data, initial_chain, has_offset) for initial_chain in initial_chains
    )
    best = min(refined_fits, key=partial(_compute_objective, data, 0))
    while True:
        edits = iterate_reductions(best.chain)
        reductions = [fold_gains(splice_nodes(best.chain, *edit))[0] for edit in edits]
        candidates = [
            reduced for reduced in reductions if is_admissible(reduced) and _has_input(reduced)
        ]
        candidates += smaller_chains
        smaller_chains = []
        offset_flags = [best.offset is not None] * len(candidates)
        if best.offset is not None:
            candidates.append(best.chain)
            offset_flags.append(False)
        fit_candidate = partial(
            data.fit_chain,
            iterations=30,
            tolerance=1e-4,
            cutoff_mse=2 * best.training_mse,
            softness=FINE_SOFTNESS,
        )
        penalty = compute_parameter_penalty(best, data.training_count)
        objective = partial(_compute_objective, data, penalty)
        fits = list(pool.map(fit_candidate, candidates, offset_flags))
        pruned = min(pool.map(data.score_free_run, fits), key=objective, default=best)
        if not objective(pruned) < objective(best) - 1e-9:
            return best
        refined_fit = _refine_chain(data, pruned.chain, pruned.offset is not None)
        best = min(pruned, refined_fit, key=objective)


def _compute_objective(data: FitData, parameter_penalty: float, fit: FitResult) -> float:
    """Return the penalized log error. The noisier free-run error counts only if clearly larger."""
    node_count = sum(1 for _ in iterate_nodes(fit.chain))  # some nodes have no parameter
    complexity = fit.parameter_count + count_free_states(fit.chain) + node_count / 10
    return (
        math.log(max(fit.training_mse, fit.holdout_mse / 1.2) + MSE_FLOOR)
        + parameter_penalty * complexity
        + 100 * has_unstable_loop(data, fit.chain)
    )


def has_unstable_loop(data: FitData, chain: Chain) -> bool:
    """Return whether the output grows faster than integrators allow under a constant input.

    A slightly unstable loop can fit the drift of one log, but diverges in every longer run.
    """
    if all(node.kind != "feedback" for node in iterate_nodes(chain)):
        return False
    u = data.records[0].u[:_STABILITY_TEST_SAMPLES]
    u = np.concatenate([u, np.tile(u.mean(axis=0), (_STABILITY_TEST_SAMPLES, 1))])
    y = FitData([Record(u, u[:, :1] * 0)], max_delay=data.max_delay).simulate_chain(chain)
    earlier_peak = np.abs(y[: -_STABILITY_TEST_SAMPLES // 2]).max()
    return not np.abs(y).max() <= min(20 * earlier_peak, 1e30)


def _has_input(chain: Chain) -> bool:
    return any(node.kind == "input" for node in iterate_nodes(chain))
