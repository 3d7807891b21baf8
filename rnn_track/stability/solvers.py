"""The interface to the semidefinite solvers. A result is accepted only if it passes the check."""

import warnings
from collections.abc import Iterator

import numpy as np

from rnn_track.stability.linear_map import LMIOperator
from rnn_track.stability.lmi import LMIProblem, VariableValues
from rnn_track.validation import check_choice

DEFAULT_SOLVER = "structured"


def solve_inequalities(problem: LMIProblem, solver: str = DEFAULT_SOLVER) -> VariableValues | None:
    """Return verified feasible matrices, or None. `solver` may name an SDP solver of cvxpy."""
    if solver == DEFAULT_SOLVER:
        from rnn_track.stability.sdp_solver import generate_candidates

        candidates = generate_candidates(problem)
    else:
        candidates = _generate_cvxpy_candidates(problem, solver)
    return next((values for values in candidates if problem.compute_margin(values) > 0), None)


def check_solver(name: str, solver: str) -> str:
    """Return `solver` in lower case, if it is the default or an installed SDP solver of cvxpy."""
    if isinstance(solver, str):
        solver = solver.lower()
        if solver == DEFAULT_SOLVER:
            return solver
    import cvxpy
    from cvxpy.reductions.solvers.defines import SOLVER_MAP_CONIC

    cones = {cvxpy.constraints.PSD, getattr(cvxpy.constraints, "SvecPSD", None)}
    options = [
        option.lower()
        for option in cvxpy.installed_solvers()
        if cones & set(getattr(SOLVER_MAP_CONIC.get(option), "SUPPORTED_CONSTRAINTS", ()))
    ]
    return check_choice(name, solver, [DEFAULT_SOLVER, *options])


def _generate_cvxpy_candidates(problem: LMIProblem, solver: str) -> Iterator[VariableValues]:
    """Solve F(y) ⪰ I, which by scaling is equivalent to F(y) ≻ 0. The status is ignored."""
    import cvxpy as cp

    operator = LMIOperator(problem)
    y = cp.Variable(operator.scalar_count)
    constraints: list[cp.Constraint] = [
        cp.reshape(expanded @ y, (size, size), order="C") >> np.eye(size)
        for size, expanded in operator.expand_blocks()
    ]
    if operator.multiplier_offset < operator.scalar_count:
        constraints.append(y[operator.multiplier_offset :] >= 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an inaccurate solution may still pass the check
        try:
            cp.Problem(cp.Minimize(0), constraints).solve(solver=solver.upper())
        except cp.SolverError:
            return
    if y.value is not None:
        yield operator.unpack_values(np.asarray(y.value))
