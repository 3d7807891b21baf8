"""Certificates: a claim with the matrices that prove it, which can be saved and checked again."""

import json
import math
import os
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnn_track.errors import InputError
from rnn_track.serialization import CERTIFICATE_FORMAT, Destination, open_destination
from rnn_track.stability.comparison import compute_m_matrix_margin
from rnn_track.stability.criteria import build_inequalities
from rnn_track.stability.knots import Criterion
from rnn_track.stability.lmi import Array, VariableValues
from rnn_track.stability.system import Claim, DelayedTerm, System, Units

_SYSTEM_MATRICES = ("linear", "weight", "readout", "low", "high")


class Proof(NamedTuple):
    """The matrices of one functional or, if `criterion` is None, the M-matrix test's vector.

    The keys of `values`, and their meaning, are part of the file format.
    """

    claim: Claim
    criterion: Criterion | None
    values: VariableValues


@dataclass(frozen=True, eq=False)
class Certificate:
    """A proof of global stability that can be checked without a solver.

    Attributes:
        system: The class of systems that it covers.
        units: The units of time and state to which its matrices refer.
        proofs: One proof, or several whose ranges of constant delays are adjacent.
    """

    system: System
    units: Units
    proofs: tuple[Proof, ...]

    @property
    def claim(self) -> Claim:
        """The union of the proofs' claims."""
        claims = [proof.claim for proof in self.proofs]
        return replace(claims[0], longest=max(claim.longest for claim in claims))

    @property
    def max_delay(self) -> float:
        """The longest certified delay: 0 without delays, and the search horizon for infinity."""
        longest = self.claim.longest if self.system.delayed else 0.0
        return longest if math.isfinite(longest) else self.system.compute_search_horizon()

    @property
    def method(self) -> str:
        """The names of the tests that the proofs use."""
        names = [str(proof.criterion or "M-matrix") for proof in self.proofs]
        return ", ".join(dict.fromkeys(names))

    def covers_delay(self, delay: float, rate: float) -> bool:
        """Return whether the claim covers the longest delay `delay` with |τ̇| ≤ `rate`."""
        claim = self.claim
        shortest = 0 if rate else delay
        return rate <= claim.rate and claim.shortest <= shortest <= delay <= claim.longest

    def check(self) -> float:
        """Rebuild every inequality and evaluate it at the stored matrices, without a solver.

        Returns:
            The minimum margin, after the bound on rounding errors is subtracted. The claim is
            proved if and only if it is positive.
        """
        for previous, current in pairwise(proof.claim for proof in self.proofs):
            shifted = replace(previous, shortest=current.shortest, longest=current.longest)
            is_adjacent = previous.shortest <= current.shortest <= previous.longest
            if previous.rate or shifted != current or not is_adjacent:
                return -math.inf
        return min(self._compute_margin(proof) for proof in self.proofs)

    def _compute_margin(self, proof: Proof) -> float:
        claim, criterion, values = proof
        if criterion is None:
            return compute_m_matrix_margin(self.system, claim, values.get("p", np.zeros(0)))
        problem = build_inequalities(self.system, claim, criterion, self.units)
        return -math.inf if problem is None else problem.compute_margin(values)

    def save(self, file: Destination) -> None:
        """Write a NumPy archive of plain arrays, with a JSON header.

        Args:
            file: An open binary file, or a path, to which `.npz` is appended if it is missing.
        """
        system = self.system
        header = {
            "lags": [(term.lag, term.start) for term in system.delayed],
            "damped": system.damped,
            "time_unit": self.units.time,
            "proofs": [
                {"claim": asdict(proof.claim), "criterion": proof.criterion}
                for proof in self.proofs
            ],
        }
        arrays = {f"system/{name}": getattr(system, name) for name in _SYSTEM_MATRICES}
        arrays["state_units"] = self.units.states
        if system.amplification is not None:
            arrays["system/amplification"] = system.amplification
        for i, term in enumerate(system.delayed):
            arrays |= {f"delayed/{i}/linear": term.linear, f"delayed/{i}/weight": term.weight}
        for i, proof in enumerate(self.proofs):
            arrays |= {f"proof/{i}/{name}": value for name, value in proof.values.items()}
        header_text = json.dumps(CERTIFICATE_FORMAT.add_version(header))
        if isinstance(file, str | os.PathLike):
            file = f"{os.fspath(file).removesuffix('.npz')}.npz"
        with open_destination(file) as stream:
            np.savez_compressed(stream, header=header_text, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> Certificate:
        """Read a saved certificate without verifying it.

        Args:
            path: A file written by `save`.

        Returns:
            The certificate. It proves nothing until `check` returns a positive margin.
        """
        with CERTIFICATE_FORMAT.translate_read_errors(path):
            with np.load(path, allow_pickle=False) as archive:
                header = json.loads(str(archive["header"]))
                CERTIFICATE_FORMAT.check_version(header, path)
                names = (name for name in archive if name != "header")
                arrays = {name: archive[name].astype(np.float64) for name in names}
            try:
                return cls._deserialize_archive(header, arrays)
            except InputError as error:
                raise InputError(f"{path} is not a valid certificate: {error}") from None

    @classmethod
    def _deserialize_archive(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Certificate:
        delayed = tuple(
            DelayedTerm(arrays[f"delayed/{i}/linear"], arrays[f"delayed/{i}/weight"], *lags)
            for i, lags in enumerate(header["lags"])
        )
        matrices: dict[str, Any] = {name: arrays[f"system/{name}"] for name in _SYSTEM_MATRICES}
        system = System(
            **matrices,
            delayed=delayed,
            amplification=arrays.get("system/amplification"),
            damped=header["damped"],
        )
        units = Units(header["time_unit"], arrays["state_units"])
        mantissas, _ = np.frexp([units.time, *units.states])
        if (mantissas != 0.5).any():
            raise InputError("time_unit and state_units must be powers of two")
        if not header["proofs"]:
            raise InputError("the list of proofs is empty")
        proofs = []
        for i, entry in enumerate(header["proofs"]):
            prefix = f"proof/{i}/"
            values = {
                name.removeprefix(prefix): value
                for name, value in arrays.items()
                if name.startswith(prefix)
            }
            criterion = entry["criterion"] and Criterion(*entry["criterion"])
            proofs.append(Proof(Claim(**entry["claim"]), criterion, values))
        return cls(system, units, tuple(proofs))
