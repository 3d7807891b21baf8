"""The selection of the functionals to try, and the size limits of their inequalities."""

import math

from rnn_track.errors import InputError
from rnn_track.stability.chains import partition_history
from rnn_track.stability.functional import Functional, is_criterion_applicable
from rnn_track.stability.knots import FUNCTIONALS, Criterion
from rnn_track.stability.lmi import LMIProblem
from rnn_track.stability.system import Claim, System, Units

MAX_ORDER = 8
MAX_VARIABLES = 6000  # a step of the solver then takes seconds and about 400 MB
MAX_ROWS = 400
MAX_VERTICES = 64
VARIABLE_BUDGET = 2000  # of an automatically selected criterion, or twice those of the cheapest


class SizeLimitError(InputError):
    """The inequalities would exceed a documented size limit."""


def build_inequalities(
    system: System, claim: Claim, criterion: Criterion, units: Units
) -> LMIProblem | None:
    """Return the problem whose solution proves `claim`, or None if `criterion` does not apply."""
    if not is_criterion_applicable(system, claim, criterion):
        return None
    chains = partition_history(system, claim).chains
    projected_size = system.size + system.neuron_count * criterion.has_activation_history
    moment_count = criterion.order if math.isfinite(claim.longest) else 0
    rows_per_segment = system.size + system.neuron_count
    rows_per_segment += projected_size * (moment_count + criterion.has_knot_states)
    segment_count = sum(chain.segment_count for chain in chains)
    row_count = system.size + 2 * system.neuron_count + segment_count * rows_per_segment
    vertex_count = math.prod(len(chain.vertices) for chain in chains)
    _check_problem_size(system, criterion, row_count, MAX_ROWS, "rows")
    _check_problem_size(system, criterion, vertex_count, MAX_VERTICES, "vertices")
    problem = Functional(system, claim, criterion, units).build_inequalities()
    _check_problem_size(
        system, criterion, problem.scalar_count, MAX_VARIABLES, "decision variables"
    )
    return problem


def _check_problem_size(
    system: System, criterion: Criterion, count: int, maximum: int, quantity: str
) -> None:
    if count <= maximum:
        return
    min_order = int(system.has_distributed_delay)
    is_cheapest = not criterion.has_knot_states and criterion.order <= min_order
    hint = "" if is_cheapest else f"Try functional=plain with order={min_order}. "
    raise SizeLimitError(
        f"With {system.size} states, {system.neuron_count} neurons and {len(system.delayed)} "
        f"delays the inequalities have {count} {quantity}, and the limit is {maximum}. {hint}"
        "The M-matrix test, functional=m_matrix, is the cheapest and has no such limit."
    )


def select_criteria(
    system: System, claim: Claim, units: Units, order: int | None, functional: str
) -> list[Criterion]:
    """Return a cheap criterion and the largest within the budget, given `order` and `functional`.

    If the cheapest exceeds the budget, it is the only one. If it exceeds a limit, that is an error.
    """
    if functional == "m_matrix":
        return []
    costs: dict[Criterion, int] = {}
    for criterion in _list_candidate_criteria(system, claim, order, functional):
        try:
            problem = build_inequalities(system, claim, criterion, units)
        except SizeLimitError:
            if costs:
                break
            raise
        if problem is None:
            continue
        # The cost of a solver step grows with the number of vertices too.
        cost = problem.scalar_count * max(1, len(problem.inequalities) // 25)
        if costs and cost > max(VARIABLE_BUDGET, 2 * min(costs.values())):
            break
        costs[criterion] = cost
    if not costs:
        return []
    *_, largest = costs
    cheaper = [criterion for criterion, cost in costs.items() if cost <= 0.55 * costs[largest]]
    return [*cheaper[:3][-1:], largest]


def _list_candidate_criteria(
    system: System, claim: Claim, order: int | None, functional: str
) -> list[Criterion]:
    """Return the distinct criteria that `order` and `functional` allow, cheapest first."""
    if not system.delayed or claim.longest in (0, math.inf):  # the functional has no moments
        defaults = [(0, "plain"), (0, "knots"), (0, "full")]
    else:
        defaults = [(0, "plain"), (1, "plain"), (2, "plain")]
        defaults += [(1, "knots"), (2, "knots"), (2, "full")]
        if claim.rate == 0 or not system.neuron_count:
            defaults += [(3, "full"), (4, "full")]
    criteria = []
    for default_order, default_functional in defaults:
        flags = FUNCTIONALS.get(functional, FUNCTIONALS[default_functional])
        criterion = Criterion(default_order if order is None else order, *flags)
        if system.has_distributed_delay:  # the mean over a window is the first moment of x and f
            criterion = Criterion(max(criterion.order, 1), criterion.has_knot_states, True)
        criteria.append(criterion)
    return list(dict.fromkeys(criteria))
