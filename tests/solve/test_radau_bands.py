"""The band structure of the implicit method's Jacobian, and its linear algebra."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from torch import nn
from torch.nn import functional

from rnn_track import Solver, UnsupportedError, ddeint
from rnn_track.compiler.band_lu import CHUNK_SIZE, BandMatrix
from rnn_track.compiler.ir import CodeBuilder, Pointer
from rnn_track.compiler.jit import CompiledLibrary

SIZE = 30


def get_structure(func, history):
    run = Solver(func, method="radau", engine="native").start(history, 0, 1)
    return run.kernel.radau.jacobian.structure


def compute_laplacian(u):
    padded = functional.pad(u, (1, 1))
    return padded[2:] - 2 * u + padded[:-2]


def compute_rates_in_place(t, x, past):
    rates = -x
    rates[1:] += x[:-1]
    rates[-3:-1] = x[-2:]
    rates[-1] = x[-3]
    return rates


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    ("size", "lower", "upper"),
    [(1, 0, 0), (4, 3, 3), (19, 2, 1), (19, 5, 4), (60, 9, 3), (30, 2, 12), (21, 20, 20)],
)
def test_band_solution_matches_numpy(size, lower, upper, is_complex):
    generator = np.random.default_rng(size)
    values = generator.normal(size=(size + 1, size, 2)) @ [1, 1j * is_complex]
    dense = np.triu(np.tril(values[:-1], upper), -lower)
    code = CodeBuilder(64)
    storage, vector = (Pointer(code.add_shared_buffer(name, "float")) for name in ("lu", "vector"))
    matrix = BandMatrix(code, size, lower, upper, is_complex)
    parts = [
        vector + CHUNK_SIZE + index * (size + 2 * CHUNK_SIZE) for index in range(1 + is_complex)
    ]
    with code.define_function("solve", exported=True):
        matrix.emit_factorization(storage)
        matrix.emit_solution(storage, parts)
        code.emit_return(0)
    factors = np.zeros(matrix.storage_size)
    for row, column in np.argwhere(dense).tolist():
        entry = dense[row, column]
        for pointer, part in zip(
            matrix.get_entry(storage, row, column), (entry.real, entry.imag), strict=False
        ):
            factors[pointer.offset] = part
    solution = np.pad([values[-1].real, values[-1].imag], ((0, 0), (CHUNK_SIZE, CHUNK_SIZE)))
    CompiledLibrary(code)["solve"](factors.ctypes.data, solution.ctypes.data)
    np.testing.assert_allclose(
        [1, 1j] @ solution[:, CHUNK_SIZE:-CHUNK_SIZE], np.linalg.solve(dense, values[-1])
    )


def test_delayed_heat_equation_matches_closed_form():
    """u = a(t)·sin x, where ȧ = −λa − a(t − 1) is solved by the method of steps."""
    spacing = math.pi / 201
    profile = torch.sin(spacing * torch.arange(1, 201, dtype=torch.float64))
    solver = Solver(
        lambda t, u, past: compute_laplacian(u) / spacing**2 - past(1.0), method="radau"
    )
    run = solver.start(profile, 0, 2)
    outputs = run.advance([1.0, 2.0])
    rate = 2 * (1 - math.cos(spacing)) / spacing**2
    first = (1 + 1 / rate) * math.exp(-rate) - 1 / rate
    second = 1 / rate**2 + (first - 1 / rate**2 - (1 + 1 / rate)) * math.exp(-rate)
    expected = torch.outer(profile.new_tensor([first, second]), profile)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-8)
    assert run.steps < 150
    assert run.kernel.radau.jacobian.structure.diagonal_count == 3


def test_ring_of_two_species_with_short_stiff_lag_is_reordered():
    """The lag shifts the solution by about 1e-9 of its rate, so expm gives the expected value."""

    def compute_rates(t, x, past):
        u = x["u"]
        diffusion = 100 * (u.roll(1) - 2 * u + u.roll(-1))
        return {"u": diffusion - x["v"], "v": 1e5 * (u - past(1e-9)["v"])}

    start = torch.randn(SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    run = Solver(compute_rates, method="radau").start({"u": start, "v": start}, 0, 1)
    outputs = run.advance([1.0])
    identity = np.eye(SIZE)
    diffusion = 100 * (np.roll(identity, 1, 0) - 2 * identity + np.roll(identity, -1, 0))
    matrix = np.block([[diffusion, -identity], [1e5 * identity, -1e5 * identity]])
    np.testing.assert_allclose(
        outputs["u"][0], (expm(matrix) @ start.repeat(2).numpy())[:SIZE], atol=1e-7
    )
    assert run.kernel.radau.jacobian.structure.diagonal_count <= 11
    assert run.steps < 500


@pytest.mark.parametrize(
    ("func", "diagonal_count"),
    [
        (lambda t, x, past: torch.where(x > 9, functional.pad(x[3:], (0, 3)), -x).relu(), 4),
        (lambda t, x, past: x[(torch.arange(SIZE) + t.long()) % SIZE], SIZE),
        (lambda t, x, past: -past(1 + x[0] ** 2), SIZE),
        (compute_rates_in_place, 4),
    ],
    ids=["inactive branch", "index that varies", "lag of one component", "assignments"],
)
def test_band_holds_for_every_state_and_time(func, diagonal_count):
    assert get_structure(func, torch.zeros(SIZE)).diagonal_count == diagonal_count


def test_matrix_that_loses_its_zeros_is_analyzed_again():
    class LinearSystem(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Buffer(-1e4 * torch.eye(SIZE, dtype=torch.float64))

        def forward(self, t, x, past):
            return self.matrix @ x

    func = LinearSystem()
    solver = Solver(func, method="radau")
    history = torch.linspace(1, 2, SIZE, dtype=torch.float64)
    assert solver.start(history, 0, 1).kernel.radau.jacobian.structure.diagonal_count == 1
    func.matrix += 1e4 / SIZE
    run = solver.start(history, 0, 1)
    torch.testing.assert_close(run.advance([1.0])[0], history.mean().expand(SIZE))
    assert run.steps < 300


@pytest.mark.parametrize(
    ("size", "engine", "message"),
    [
        (501, "native", "250,000 entries in the band"),
        (5001, "native", "5,000 components"),
        (1001, "torchdiffeq", "1,000 components"),
    ],
)
def test_oversized_system_is_refused(size, engine, message):
    with pytest.raises(UnsupportedError, match=f"radau.*{message}"):
        ddeint(
            lambda t, x, past: -x.mean() * x,
            torch.ones(size),
            [0, 1],
            method="radau",
            engine=engine,
        )
