"""The public analyses: global stability, the delay margin, the decay rate and the L₂ gain."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError
from rnn_track.stability.certificate import Certificate, Proof
from rnn_track.stability.conversion import as_system
from rnn_track.stability.criteria import SizeLimitError
from rnn_track.stability.knots import Criterion
from rnn_track.stability.prover import Prover
from rnn_track.stability.roots import LinearMember
from rnn_track.stability.sawtooth import find_sawtooth_witness
from rnn_track.stability.system import Claim, System
from rnn_track.stability.witness import (
    MAX_SEARCH_STATES,
    Witness,
    confirm_instability,
    find_first_instability,
    find_peak_gain,
    find_rightmost_root,
)
from rnn_track.validation import check_argument_types, check_float


@dataclass(frozen=True)
class Bracket:
    """Bounds on the delay margin. Between `certified_delay` and `unstable_delay` nothing is known.

    Attributes:
        certified_delay: Every delay from the shortest searched up to this one is proved stable.
            None if nothing was proved.
        certificate: The proof of that range, or of `window`.
        witness: An unstable member of the class, or None if none was found.
        window: If the shortest delay is unstable, a later range of constant delays that is proved
            stable.
    """

    certified_delay: float | None
    certificate: Certificate | None
    witness: Witness | None = None
    window: tuple[float, float] | None = None

    @property
    def unstable_delay(self) -> float | None:
        """The delay at which `witness` is unstable."""
        return self.witness.delay if self.witness else None

    @property
    def delay_independent(self) -> bool:
        """Whether the proof holds for every delay. `certified_delay` is then the search's end."""
        return self.certificate is not None and math.isinf(self.certificate.claim.longest)


@dataclass(frozen=True)
class Bound:
    """A bound on a decay rate or an L₂ gain.

    Attributes:
        certified: The proved value, or None.
        attained: The worst value found in a member, on which no proof can improve, or None.
        certificate: The proof of `certified`.
    """

    certified: float | None
    attained: float | None
    certificate: Certificate | None


def certify(
    network: Any,
    delay: float | None = None,
    rate: float | None = None,
    shortest: float = 0.0,
    **settings: Any,
) -> Certificate | None:
    """Prove global asymptotic stability for all delays from `shortest` to `delay`.

    Args:
        network: A `System`, or a network module that `as_system` accepts.
        delay: The longest delay, which may be infinite. Defaults to the longest delay of `network`.
        rate: The bound on |τ̇|: 0 for a constant delay, and infinity for any delay signal.
            Defaults to the delay rate bound of `network`.
        shortest: The shortest delay.
        **settings: `order` is the number of Legendre moments per segment (default: by size).
            `functional` is "auto", "plain", "knots", "full", or "m_matrix" for that test alone.
            `solver` is "structured", or a solver of cvxpy such as "clarabel". `tolerance` is the
            relative width at which a search stops (default: 5e-4, or 0.01 for more than 16 states
            and neurons together).

    Returns:
        The certificate, or None if no proof was found. None does not imply instability.
    """
    prover = Prover(network, **settings)
    claim = _make_range_claim(prover.system, delay, rate, shortest)
    if proof := prover.prove_claim(claim):
        return prover.make_certificate(proof)
    if not prover.system.delayed or math.isinf(claim.longest):
        return None
    # This test needs no bound on ẋ, and does not weaken with the length of the delay.
    if proof := prover.prove_delay_independent(claim):
        return prover.make_certificate(proof)
    if claim.rate or claim.longest == claim.shortest:
        return None
    if not all(prover.prove_claim(Claim(end, end)) for end in (claim.shortest, claim.longest)):
        return None
    proofs = prover.prove_delay_range(claim, claim.shortest, claim.longest)
    is_complete = proofs and proofs[-1].claim.longest == claim.longest
    return prover.make_certificate(*proofs) if is_complete else None


def compute_bracket_at_delay(
    network: Any, delay: float, shortest: float = 0.0, **settings: Any
) -> Bracket:
    """Return the result of `certify` or, without a proof, an unstable constant delay if found."""
    if certificate := certify(network, delay, shortest=shortest, **settings):
        is_finite = certificate.system.delayed and math.isfinite(delay)
        return Bracket(delay if is_finite else certificate.max_delay, certificate)
    witness, _ = find_first_instability(as_system(network), shortest)
    return Bracket(None, None, witness)


@check_argument_types
def certify_delay(
    network: Any,
    rate: float | None = None,
    shortest: float = 0.0,
    longest: float | None = None,
    simulate: bool = True,
    **settings: Any,
) -> Bracket:
    """Bracket the delay margin of a network. Several delays keep their proportions.

    Args:
        network: A `System`, or a network module that `as_system` accepts.
        rate: The bound on |τ̇|, as in `certify`.
        shortest: The delay at which the search starts.
        longest: The finite delay at which it ends. None is 1000 time constants.
        simulate: Whether to simulate time-varying delays, which can lower `unstable_delay`.
        **settings: As in `certify`.

    Returns:
        The longest delay that is proved stable, and the shortest that is shown unstable.
    """
    prover = Prover(network, **settings)
    system = prover.system
    if longest is None:
        longest = max(system.compute_search_horizon(), 2 * check_nonnegative("shortest", shortest))
    claim = _make_range_claim(system, check_nonnegative("longest", longest), rate, shortest)
    if math.isinf(claim.longest):
        raise ArgumentError("longest", "must be finite. Delay independence is always tested")
    if system.delayed and (
        proof := prover.prove_with_criterion(Claim(math.inf, rate=math.inf), None)
    ):
        return Bracket(claim.longest, prover.make_certificate(proof))
    prover.select_criteria(claim)  # rejects a system that is too large before any work is done
    witness, member = find_first_instability(system, claim.shortest)
    if witness and member and witness.delay == claim.shortest:
        return _find_stable_window(prover, claim, witness, member)
    if not system.delayed:
        proof = prover.prove_claim(Claim(0.0))
        return Bracket(0.0, prover.make_certificate(proof)) if proof else Bracket(None, None)
    if not witness and (proof := prover.prove_delay_independent(claim)):
        return Bracket(claim.longest, prover.make_certificate(proof))
    upper_bound = min(witness.delay if witness else math.inf, claim.longest)
    proofs = _maximize_certified_delay(prover, claim, upper_bound)
    certificate = prover.make_certificate(*proofs) if proofs else None
    certified_delay = certificate.claim.longest if certificate else None
    if simulate and claim.rate and member and certified_delay:
        search_range = replace(claim, longest=upper_bound)
        witness = find_sawtooth_witness(member, search_range, certified_delay) or witness
    return Bracket(certified_delay, certificate, witness)


def _maximize_certified_delay(prover: Prover, claim: Claim, upper_bound: float) -> list[Proof]:
    """Return the proofs of the longest range from `claim.shortest`, up to `upper_bound`."""
    best = prover.prove_claim(replace(claim, longest=claim.shortest))
    if not best:
        return []
    if upper_bound < claim.longest:
        upper_bound = max(upper_bound * (1 - prover.tolerance / 2), claim.shortest)
    if claim.rate == 0:
        return prover.prove_delay_range(claim, claim.shortest, upper_bound) or [best]
    for criterion in prover.select_criteria(claim):
        if upper_bound == claim.longest and (
            proof := prover.prove_with_criterion(claim, criterion)
        ):
            return [proof]
        _, proof = prover.bisect_claim(
            lambda h: replace(claim, longest=h), criterion, best.claim.longest, upper_bound
        )
        best = proof or best
    return [best]


def _find_stable_window(
    prover: Prover, claim: Claim, witness: Witness, member: LinearMember
) -> Bracket:
    """Search between the imaginary-axis crossings, since a delay can stabilize a system."""
    if prover.system.delayed and claim.rate == 0:
        crossings = member.find_crossings(claim.shortest)
        boundaries = [crossing.delay for crossing in crossings if crossing.delay < claim.longest]
        slack = prover.tolerance / 2
        for low, high in pairwise([*boundaries[:8], claim.longest]):
            middle = math.sqrt(low * high)
            root = member.find_rightmost_root(middle)
            point_claim = replace(claim, shortest=middle, longest=middle)
            if root is not None and root.real < 0 and (proof := prover.prove_claim(point_claim)):
                below = prover.prove_delay_range(claim, middle, min(low * (1 + slack), middle))
                above = prover.prove_delay_range(claim, middle, max(high * (1 - slack), middle))
                certificate = prover.make_certificate(proof, *below, *above)
                window = certificate.claim.shortest, certificate.claim.longest
                return Bracket(None, certificate, witness, window)
    return Bracket(None, None, witness)


def decay_rate(
    network: Any, delay: float | None = None, rate: float | None = None, **settings: Any
) -> Bound:
    """Find the largest α for which |x − x*| = O(exp(−αt)) can be proved.

    Args:
        network: A `System`, or a network module that `as_system` accepts.
        delay: The one constant delay or, if `rate` is positive, the longest. None is the network's.
        rate: The bound on |τ̇|, as in `certify`.
        **settings: As in `certify`.

    Returns:
        The certified lower bound on the decay rate, and the slowest rate found in a member.
    """
    prover = Prover(network, **settings)
    system = prover.system
    claim = _make_nominal_claim(system, delay, rate)
    if math.isinf(claim.longest) and system.delayed:
        raise ArgumentError("delay", "must be finite: no decay rate holds for all delays at once")
    attained = None
    if system.size <= MAX_SEARCH_STATES:
        roots = [find_rightmost_root(system, h)[0] for h in {claim.shortest, claim.longest}]
        attained = min((-root.real for root in roots if root is not None), default=None)
    upper_bound = attained
    if upper_bound is None:
        upper_bound = system.compute_coupling_bounds().sum(axis=1).max()
    if upper_bound <= 0:
        return Bound(None, attained, None)

    def make_claim(decay: float) -> Claim:
        return replace(claim, decay=decay)

    lower_bound, best = prover.bisect_claim(make_claim, None, 0.0, upper_bound)
    with suppress(*[SizeLimitError] if best else []):  # the M-matrix test's result suffices
        criteria = prover.select_criteria(claim)
        for proof in _generate_tighter_proofs(
            prover, claim, make_claim, criteria, lower_bound, upper_bound
        ):
            best = proof
    if best is None:
        return Bound(None, attained, None)
    return Bound(best.claim.decay, attained, prover.make_certificate(best))


def disturbance_gain(
    network: Any, delay: float | None = None, rate: float | None = None, **settings: Any
) -> Bound:
    """Find the smallest L₂ gain γ that can be proved for a disturbance w added to ẋ.

        ∫|x − x*|² ≤ γ² ∫|w|², from rest

    Args:
        network: A `System`, or a network module that `as_system` accepts.
        delay: The one constant delay or, if `rate` is positive, the longest. None is the network's.
        rate: The bound on |τ̇|, as in `certify`.
        **settings: As in `certify`.

    Returns:
        The certified upper bound on the gain, and the largest gain found in a member.
    """
    prover = Prover(network, **settings)
    system = prover.system
    claim = _make_nominal_claim(system, delay, rate)
    if prover.functional == "m_matrix":
        raise ArgumentError("functional", "must not be m_matrix, which cannot bound a gain")
    attained = None
    finite_delay = claim.longest if math.isfinite(claim.longest) else 0.0
    if system.damped and claim.longest:  # only the delay-independent inequality applies
        claim = claim.make_delay_independent()
    criteria = prover.select_criteria(replace(claim, gain=1.0))
    if system.size <= MAX_SEARCH_STATES:
        root, member = find_rightmost_root(system, finite_delay)
        if confirm_instability(member, finite_delay, root):
            return Bound(None, math.inf, None)
        attained = find_peak_gain(system, finite_delay)
    if attained:
        upper_bound = 1 / attained
    else:
        upper_bound = float(np.linalg.norm(system.compute_coupling_bounds(), 2))

    def make_claim(inverse_gain: float) -> Claim:
        return replace(claim, gain=1 / inverse_gain)

    proofs = list(_generate_tighter_proofs(prover, claim, make_claim, criteria, 0.0, upper_bound))
    if not proofs:
        return Bound(None, attained, None)
    return Bound(proofs[-1].claim.gain, attained, prover.make_certificate(proofs[-1]))


def _generate_tighter_proofs(
    prover: Prover,
    stability_claim: Claim,
    make_claim: Callable[[float], Claim],
    criteria: list[Criterion],
    lower: float,
    upper: float,
) -> Iterable[Proof]:
    """Yield a proof for each criterion that raises the provable value above the previous one."""
    for criterion in criteria:
        if lower or prover.prove_with_criterion(stability_claim, criterion):
            lower, proof = prover.bisect_claim(make_claim, criterion, lower, upper)
            if proof:
                yield proof


def _make_range_claim(
    system: System, delay: float | None, rate: float | None, shortest: float
) -> Claim:
    """Return the claim for a delay range. The delay and rate default to those of `system`."""
    if delay is None and system.delay is None and system.delayed:
        raise ArgumentError("delay", "must be set, since the system's delay is unspecified")
    longest = check_nonnegative("delay", (system.delay or 0.0) if delay is None else delay)
    rate = check_nonnegative("rate", system.rate if rate is None else rate)
    return Claim(longest, check_nonnegative("shortest", shortest), rate)


def _make_nominal_claim(system: System, delay: float | None, rate: float | None) -> Claim:
    """Return the claim for one constant delay, or for all time-varying delays up to `delay`."""
    claim = _make_range_claim(system, delay, rate, 0.0)
    if not system.delayed:
        return Claim(0.0)
    is_constant = claim.rate == 0 and math.isfinite(claim.longest)
    return replace(claim, shortest=claim.longest) if is_constant else claim


def check_nonnegative(name: str, value: Any) -> float:
    """Return `value` as a float that is at least 0. Unlike in `check_float`, it may be infinite."""
    if isinstance(value, float | np.floating) and value == math.inf:
        return math.inf
    return check_float(name, value, minimum=0)
