"""Differential evolution on the unit cube, advanced one generation at a time.

`rnn_track.optimization`, which wraps SciPy's, cannot serve robust tuning. SciPy's public function
runs a whole search, but successive halving interleaves several. It takes a scalar cost, not a
lexicographic rank. It does not pass a candidate's parent to the objective, which needs the parent
to prune the candidate.
"""

from collections.abc import Callable

import numpy as np

CROSSOVER_PROBABILITY = 0.9
MUTATION_SCALE_RANGE = (0.5, 1.1)
ELITE_FRACTION = 0.15
AXIS_MOVE_PROBABILITY = 0.2
AXIS_MOVE_RANGE = (0.02, 1.0)  # of the step length, which is log-uniform
LOCAL_STANDARD_DEVIATION = 0.1  # of the first generation's points around the initial one

type Rank = tuple[float, ...]
"""Compared lexicographically, and lower is better. Constraint violations come first."""


class DifferentialEvolution:
    """The strategy current-to-pbest/1/bin, with immediate replacement.

    Some candidates instead move an elite point along one axis. Differences between points cannot
    leave a plateau once the population has contracted on it, as where a gain is too small to act.

    Args:
        objective: Maps a point of shape (dimensions,) to its rank. Its second argument is the
            point that the first would replace, or None in the first generation.
        initial: A point of the first generation. Half of the others are drawn around it, since
            little of a wide range may be feasible, and the rest cover the whole cube.
        population: The number of evaluations in each generation.
        seed: The seed of the random generator.
    """

    def __init__(
        self,
        objective: Callable[[np.ndarray, np.ndarray | None], Rank],
        initial: np.ndarray,
        population: int,
        seed: int,
    ) -> None:
        self._objective = objective
        self._generator = np.random.default_rng(seed)
        strata = np.column_stack([self._generator.permutation(population) for _ in initial])
        self._points = (strata + self._generator.random(strata.shape)) / population
        offsets = self._generator.normal(
            0, LOCAL_STANDARD_DEVIATION, (population // 2, len(initial))
        )
        self._points[: len(offsets)] = (initial + offsets).clip(0, 1)
        self._points[0] = initial
        self._ranks: list[Rank] = []

    @property
    def best_rank(self) -> Rank:
        return min(self._ranks)

    def run_generation(self) -> None:
        """Evaluate the initial points at the first call, and one candidate per point afterwards."""
        if not self._ranks:
            self._ranks = [self._objective(point, None) for point in self._points]
            return
        for index in range(len(self._points)):
            candidate = self._generate_candidate(index)
            rank = self._objective(candidate, self._points[index])
            if rank <= self._ranks[index]:
                self._points[index] = candidate
                self._ranks[index] = rank

    def _generate_candidate(self, index: int) -> np.ndarray:
        points = self._points
        parent = points[index]
        order = sorted(range(len(points)), key=self._ranks.__getitem__)
        elite = self._generator.choice(order[: max(round(ELITE_FRACTION * len(points)), 1)])
        if self._generator.random() < AXIS_MOVE_PROBABILITY:
            return self._mutate_one_coordinate(points[elite])
        first, second = self._generator.choice(len(points), 2, replace=False)
        scale = self._generator.uniform(*MUTATION_SCALE_RANGE)
        mutant = parent + scale * (points[elite] - parent + points[first] - points[second])
        is_crossed = self._generator.random(len(parent)) < CROSSOVER_PROBABILITY
        is_crossed[self._generator.integers(len(parent))] = True
        candidate = np.where(is_crossed, mutant, parent)
        # Clipping would collapse the population onto a bound, so move halfway to it.
        bounded = candidate.clip(0, 1)
        return np.where(bounded == candidate, candidate, (parent + bounded) / 2)

    def _mutate_one_coordinate(self, point: np.ndarray) -> np.ndarray:
        axis = self._generator.integers(len(point))
        step_length = np.exp(self._generator.uniform(*np.log(AXIS_MOVE_RANGE)))
        coordinate = point[axis] + step_length * self._generator.choice([-1, 1])
        moved_point = point.copy()
        moved_point[axis] = 1 - abs(1 - abs(coordinate))  # reflected at both bounds
        return moved_point
