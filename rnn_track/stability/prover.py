"""Proofs of claims about one system, and the searches for the strongest provable claim."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rnn_track.errors import ArgumentError
from rnn_track.stability.certificate import Certificate, Proof
from rnn_track.stability.comparison import compute_m_matrix_margin, solve_m_matrix_weights
from rnn_track.stability.conversion import as_system
from rnn_track.stability.criteria import (
    MAX_ORDER,
    SizeLimitError,
    build_inequalities,
    select_criteria,
)
from rnn_track.stability.knots import FUNCTIONALS, Criterion
from rnn_track.stability.solvers import DEFAULT_SOLVER, check_solver, solve_inequalities
from rnn_track.stability.system import Claim
from rnn_track.validation import check_choice, check_float, check_integer

MAX_EXTENSION_ATTEMPTS = 200  # to extend a range of constant delays, for each criterion


class Prover:
    """A system, with the settings that all searches share. `certify` documents the settings."""

    def __init__(
        self,
        network: Any,
        order: int | None = None,
        functional: str = "auto",
        solver: str = DEFAULT_SOLVER,
        tolerance: float | None = None,
    ) -> None:
        self.order = None if order is None else check_integer("order", order, 0, MAX_ORDER)
        self.functional = check_choice("functional", functional, ["auto", *FUNCTIONALS, "m_matrix"])
        self.solver = check_solver("solver", solver)
        self.system = as_system(network)
        if tolerance is None:
            tolerance = 5e-4 if self.system.size + self.system.neuron_count <= 16 else 0.01
        self.tolerance = check_float("tolerance", tolerance, minimum=1e-8)
        if self.tolerance >= 1:
            raise ArgumentError("tolerance", f"must be below 1, got {self.tolerance:g}")
        self.units = self.system.compute_units()

    def select_criteria(self, claim: Claim) -> list[Criterion]:
        return select_criteria(self.system, claim, self.units, self.order, self.functional)

    def prove_with_criterion(self, claim: Claim, criterion: Criterion | None) -> Proof | None:
        """Return a verified proof by `criterion`, which is None for the M-matrix test."""
        if criterion is None:
            p = solve_m_matrix_weights(self.system, claim)
            is_proved = compute_m_matrix_margin(self.system, claim, p) > 0
            return Proof(claim, None, {"p": p}) if is_proved else None
        problem = build_inequalities(self.system, claim, criterion, self.units)
        values = None if problem is None else solve_inequalities(problem, self.solver)
        return None if values is None else Proof(claim, criterion, values)

    def prove_claim(self, claim: Claim) -> Proof | None:
        """Return the proof by the cheapest test that succeeds."""
        # Before `select_criteria`, which rejects systems that only the M-matrix test can handle.
        if proof := self.prove_with_criterion(claim, None):
            return proof
        for criterion in self.select_criteria(claim):
            if proof := self.prove_with_criterion(claim, criterion):
                return proof
        return None

    def prove_delay_independent(self, claim: Claim) -> Proof | None:
        """Return a proof of `claim` for delays of any length, if it is within the size limits."""
        with suppress(SizeLimitError):
            return self.prove_claim(claim.make_delay_independent())
        return None

    def make_certificate(self, *proofs: Proof) -> Certificate:
        ordered = sorted(proofs, key=lambda proof: (proof.claim.shortest, proof.claim.longest))
        return Certificate(self.system, self.units, tuple(ordered))

    def bisect_claim(
        self,
        make_claim: Callable[[float], Claim],
        criterion: Criterion | None,
        lower: float,
        upper: float,
    ) -> tuple[float, Proof | None]:
        """Return the largest provable value below `upper` and its proof, or (`lower`, None)."""
        best = None
        min_upper = 1e-6 * upper
        while upper - lower > self.tolerance * upper and upper > min_upper:
            middle = math.sqrt(lower * upper) if lower else upper / 4
            if proof := self.prove_with_criterion(make_claim(middle), criterion):
                lower = middle
                best = proof
            else:
                upper = middle
        return lower, best

    def prove_delay_range(self, claim: Claim, start: float, end: float) -> list[Proof]:
        """Return proofs for adjacent ranges of constant delays, from `start` towards `end`."""

        def restrict_claim(first: float, second: float) -> Claim:
            return replace(claim, shortest=min(first, second), longest=max(first, second))

        proofs: list[Proof] = []
        criteria = self.select_criteria(restrict_claim(start, end))
        for criterion in criteria:
            # A cheap criterion stops early: its last few per cent would take most of its time.
            min_relative_step = self.tolerance / 2 if criterion == criteria[-1] else 0.05
            step = abs(end - start)
            for _ in range(MAX_EXTENSION_ATTEMPTS):
                stop = end if step >= abs(end - start) else start + math.copysign(step, end - start)
                step = abs(stop - start)
                if proof := self.prove_with_criterion(restrict_claim(start, stop), criterion):
                    proofs.append(proof)
                    if stop == end:
                        return proofs
                    start = stop
                    step = 1.5 * step
                elif step > min_relative_step * max(start, 1e-3 * self.units.time):
                    step /= 2
                else:
                    break
        return proofs
