"""Saving, loading and checking certificates, and the solvers that produce them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from rnn_track import InputError, stability
from rnn_track.stability import Certificate, certify, linear, sdp_solver
from rnn_track.stability.criteria import build_inequalities
from rnn_track.stability.linear_map import LMIOperator
from rnn_track.stability.lmi import LMIProblem, StackedVector


@pytest.fixture(scope="module")
def certificate():
    return certify(stability.cohen_grossberg(1, 0.2, -2), 0.4, rate=0.3)


def test_save_and_load_preserve_claim_and_margin(certificate, tmp_path):
    certificate.save(tmp_path / "c.npz")
    loaded = Certificate.load(tmp_path / "c.npz")
    assert loaded.claim == stability.Claim(0.4, rate=0.3)
    assert loaded.check() == certificate.check() > 0


def test_save_appends_npz_suffix_and_accepts_open_file(certificate, tmp_path):
    certificate.save(str(tmp_path / "path"))
    with (tmp_path / "stream.npz").open("wb") as file:
        certificate.save(file)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["path.npz", "stream.npz"]
    assert all(Certificate.load(path).check() > 0 for path in tmp_path.iterdir())


def test_load_rejects_units_that_are_not_powers_of_two(certificate, tmp_path):
    replace(certificate, units=certificate.units._replace(time=3.0)).save(tmp_path / "c.npz")
    with pytest.raises(InputError, match=r"c\.npz is not a valid certificate.*powers of two"):
        Certificate.load(tmp_path / "c.npz")


def test_format_1_certificate_passes_check(request):
    """Written by version 0.1.0. Never replace it: a new functional needs a new format."""
    stored = Certificate.load(request.path.parent / "format_1.npz")
    assert stored.claim == stability.Claim(0.4, rate=0.3, decay=0.05)
    assert stored.check() > 0


def test_check_rejects_modified_certificates(certificate):
    (proof,) = certificate.proofs
    skewed = proof.values["P"] + np.triu(np.full_like(proof.values["P"], 1e-12), 1)
    changes = [
        {"claim": replace(proof.claim, longest=0.7)},
        {"values": proof.values | {"P": skewed}},
        {"values": proof.values | {"P": skewed * np.nan}},
        {"values": proof.values | {"corner 0 gate": -1e-30 * np.eye(1)}},
        {"values": {name: 0 * value for name, value in proof.values.items()}},
        {"values": {}},
        {"criterion": None, "values": {"p": np.ones(1)}},
    ]
    for change in changes:
        assert not replace(certificate, proofs=(proof._replace(**change),)).check() > 0
    stronger = stability.cohen_grossberg(1, 0.2, -4)
    assert not replace(certificate, system=stronger).check() > 0


@pytest.mark.parametrize(
    ("rate", "start", "is_valid"), [(0, 0.5, True), (0, 0.6, False), (0.1, 0.5, False)]
)
def test_check_accepts_only_adjacent_constant_delay_ranges(rate, start, is_valid):
    first = certify(linear(0, -1), 0.5, rate)
    second = certify(linear(0, -1), 1, rate, start)
    assert (replace(first, proofs=first.proofs + second.proofs).check() > 0) == is_valid


def test_margin_within_rounding_error_is_rejected():
    problem = LMIProblem()
    xi = StackedVector()
    x = xi.allocate_entries(1)
    problem.add_inequality(
        "a > b", problem.declare_multiplier("a", 1)(x) - problem.declare_multiplier("b", 1)(x), xi
    )
    assert problem.compute_margin({"a": np.eye(1) + 1e-14, "b": np.eye(1)}) <= 0
    assert problem.compute_margin({"a": np.eye(1) + 1e-10, "b": np.eye(1)}) > 0


def test_infeasible_solver_result_is_rejected(monkeypatch):
    def generate_identities(problem):
        yield {name: np.eye(variable.size) for name, variable in problem.variables.items()}

    monkeypatch.setattr(sdp_solver, "generate_candidates", generate_identities)
    assert certify(linear(0, -1), 2.0) is None


@pytest.mark.parametrize(("delay", "is_proved"), [(4.46, True), (4.48, False)])
@pytest.mark.parametrize("solver", ["structured", "clarabel"])
def test_solvers_agree_on_jensen_bound(make_system, solver, delay, is_proved):
    result = certify(
        make_system("linear_two"), delay, 0, delay, order=0, functional="plain", solver=solver
    )
    assert bool(result) == is_proved


def test_factored_operator_matches_expanded_operator(certificate):
    claim, criterion, _ = certificate.proofs[0]
    problem = build_inequalities(certificate.system, claim, criterion, certificate.units)
    operator = LMIOperator(problem)
    rng = np.random.default_rng(0)
    y = rng.normal(size=operator.scalar_count)
    scalings = [rng.normal(size=(block.size, block.size)) for block in operator.blocks]
    normal = 0
    for inequality, scaling, (size, columns), matrix in zip(
        problem.inequalities, scalings, operator.expand_blocks(), operator(y), strict=True
    ):
        expected = inequality.form.evaluate_matrix(operator.unpack_values(y), size)[0]
        np.testing.assert_allclose(matrix, expected, atol=1e-10)
        basis = columns.toarray().T.reshape(-1, size, size)
        scaled = (scaling.T @ (basis + basis.mT) / 2 @ scaling).reshape(len(y), -1)
        normal += scaled @ scaled.T
    np.testing.assert_allclose(
        np.triu(operator.build_normal_matrix(scalings)), np.triu(normal), atol=1e-7
    )


def test_load_rejects_corrupt_and_newer_files(certificate, tmp_path):
    path = tmp_path / "c.npz"
    path.write_text("text")
    with pytest.raises(InputError, match=r"c\.npz is corrupt, or is not a certificate"):
        Certificate.load(path)
    np.savez(path, header=json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer rnn_track"):
        Certificate.load(path)


def test_size_limit_does_not_apply_to_m_matrix_test():
    weight = np.random.default_rng(0).normal(size=(300, 300)) / 300
    assert stability.certify_delay(stability.hopfield(1, weight, weight / 9)).delay_independent
    with pytest.raises(InputError, match=r"limit is 400.*functional=m_matrix"):
        stability.certify_delay(stability.hopfield(1, weight, weight))
    assert certify(stability.hopfield(1, weight, weight), 1, functional="m_matrix") is None
