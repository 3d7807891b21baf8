"""Genetic programming with an island model. Each island keeps the best diagrams of every size."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from random import Random

import numpy as np

from rnn_track.sysid.modular.diagram import (
    count_free_states,
    count_parameters,
    format_structure,
    is_at_rest,
)
from rnn_track.sysid.modular.estimation import FitData, FitResult
from rnn_track.sysid.modular.mutation import MutationOperator, SearchSpace
from rnn_track.sysid.modular.simplify import MSE_FLOOR, compute_parameter_penalty

ISLAND_COUNT = 4
OFFSPRING_PER_TASK = 16  # the result does not depend on which thread runs which task
TASKS_PER_ISLAND = 3  # in each generation
_STRUCTURES_PER_SIZE = 3
_RESTART_GENERATIONS = 12  # without progress, after which an island is reinitialized

# Functions of the held-out MSE, the number n of held-out samples and the number d of parameters.
CRITERIA: dict[str, Callable[[float, float, int], float]] = {
    "aic": lambda mse, n, d: n * math.log(mse) + 2 * d,
    "fpe": lambda mse, n, d: mse * (n + d) / (n - d) if n > d else math.inf,
    "mse": lambda mse, n, d: mse,
}


@dataclass
class DiagramPopulation:
    """An island or the archive."""

    members: list[FitResult] = field(default_factory=list)  # in order of increasing objective
    stall_count: int = 0  # generations since the last significant improvement
    best_objective: float = math.inf  # at that improvement


class GeneticSearch:
    """The search for one output's diagram.

    The state between generations is `islands` and `archive`, and all random numbers derive from the
    seed and the generation. So a resumed search is identical to an uninterrupted one.
    """

    def __init__(self, data: FitData, space: SearchSpace, max_parameters: int, seed: int):
        self.data = data
        self.space = space
        self.max_parameters = max_parameters
        self.seed = seed
        self.has_offset = "offset" in space.allowed_kinds
        self.sample_count = data.training_count + data.holdout_count
        self.islands = [DiagramPopulation() for _ in range(ISLAND_COUNT)]
        self.archive = DiagramPopulation()
        self.generation = 0

    def run_generation(self, pool: Executor) -> None:
        batches = list(pool.map(self._generate_offspring, range(ISLAND_COUNT * TASKS_PER_ISLAND)))
        islands = []
        for i, island in enumerate(self.islands):
            offspring = [fit for batch in batches[i::ISLAND_COUNT] for fit in batch]
            islands.append(self._select_survivors(island, offspring))
        members = [fit for island in islands for fit in island.members]
        archive = self._select_survivors(self.archive, members)
        islands = [
            DiagramPopulation() if island.stall_count >= _RESTART_GENERATIONS else island
            for island in islands
        ]
        # The state is assigned last, so that an interrupt saves a whole generation.
        self.islands = islands
        self.archive = archive
        self.generation += 1

    def compute_pareto_front(self) -> list[FitResult]:
        """Return the diagrams whose held-out error is below that of every smaller one."""
        front: list[FitResult] = []
        members = sorted(
            self.archive.members, key=lambda fit: (fit.parameter_count, fit.holdout_mse)
        )
        for fit in members:
            is_dominated = front and fit.holdout_mse >= front[-1].holdout_mse
            if fit.parameter_count <= self.max_parameters and not is_dominated:
                front.append(fit)
        return front

    def select_front_index(self, front: list[FitResult], criterion: str) -> int:
        """Return the index of the member of `front` that minimizes `criterion`."""
        scores = [
            CRITERIA[criterion](
                fit.holdout_mse + MSE_FLOOR, self.data.holdout_count, fit.parameter_count
            )
            for fit in front
        ]
        return scores.index(min(scores))

    def _compute_objective(self, fit: FitResult) -> float:
        """Return the penalized log error by which survivors are selected.

        It includes the training samples, or selection would overfit the held-out ones. A free
        initial state can distort the fit as a parameter can, so it has the same penalty.
        """
        data = self.data
        n = self.sample_count
        mse = (fit.training_mse * data.training_count + fit.holdout_mse * data.holdout_count) / n
        complexity = fit.parameter_count + count_free_states(fit.chain)
        return math.log(mse + MSE_FLOOR) + complexity * max(math.log(n) / n, 0.02)

    def _generate_offspring(self, task_index: int) -> list[FitResult]:
        """Generate and fit one batch of diagrams, and return those that would enter the island."""
        rng = Random(f"{self.seed} {self.generation} {task_index}")
        island = self.islands[task_index % ISLAND_COUNT]
        members = island.members
        # A stalled island takes its crossover donors from the archive of all islands.
        donors = self.archive.members if island.stall_count > _RESTART_GENERATIONS // 3 else members
        operator = MutationOperator(self.data, self.space, rng, [fit.chain for fit in donors])
        offspring = []
        with np.errstate(all="ignore"):
            for _ in range(OFFSPRING_PER_TASK):
                draw = rng.random()
                if not members or draw < 0.04:
                    chain = operator.generate_chain()
                else:
                    chain = members[int(len(members) * rng.random() ** 3)].chain
                    if draw >= 0.08:  # otherwise the parent's fit is continued
                        chain = operator.mutate_chain(chain)
                size = count_parameters(chain) + 1 + self.has_offset
                if size <= self.max_parameters and self.space.is_admissible(chain):
                    errors = (fit.training_mse for fit in members if fit.parameter_count <= size)
                    cutoff = 1.2 * min(errors, default=math.inf)
                    fit = self.data.fit_chain(chain, self.has_offset, 15, cutoff_mse=cutoff)
                    offspring.append(fit)
        offspring_ids = {id(fit) for fit in offspring}
        survivors = self._select_survivors(island, offspring).members
        return [self.data.score_free_run(fit) for fit in survivors if id(fit) in offspring_ids]

    def _select_survivors(
        self, population: DiagramPopulation, offspring: Iterable[FitResult]
    ) -> DiagramPopulation:
        """Keep the best structures of each size, unless a smaller diagram is clearly better."""
        scored = [
            (self._compute_objective(fit), fit)
            for fit in (*population.members, *offspring)
            if fit.training_mse + fit.holdout_mse < math.inf
        ]
        survivors: list[FitResult] = []
        structures_by_size: dict[int, list[tuple[str, bool]]] = {}
        best_by_size: dict[int, float] = {}
        for objective, fit in sorted(scored, key=lambda pair: pair[0]):
            structures = structures_by_size.setdefault(fit.parameter_count, [])
            is_dominated = any(
                size < fit.parameter_count and best + 0.03 < objective
                for size, best in best_by_size.items()
            )
            if is_dominated or len(structures) >= _STRUCTURES_PER_SIZE:
                continue
            structure = format_structure(fit.chain), is_at_rest(fit.chain)
            if structure not in structures:
                best_by_size.setdefault(fit.parameter_count, objective)
                structures.append(structure)
                survivors.append(fit)
        if survivors:
            objective = self._compute_objective(survivors[0])
            min_improvement = compute_parameter_penalty(survivors[0], self.sample_count)
            if objective < population.best_objective - min_improvement:
                return DiagramPopulation(survivors, 0, objective)
        return DiagramPopulation(survivors, population.stall_count + 1, population.best_objective)
