"""The thread-local modes give the results that torch gives with a default dtype of float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rnn_track import ddeint
from rnn_track.compiler.precision import DefaultFloat64, Float64Promotion

# With `k` an integer tensor above float32's resolution, `n` a small one, and `mask` Boolean.
COMPILABLE_EXPRESSIONS = """
    torch.tensor(0.1); torch.tensor([[1, 0.1]]); torch.as_tensor([0.1]); torch.tensor([1e300])
    torch.zeros(2) + 0.1; torch.ones(2, dtype=None) / 3; torch.eye(2) / 3; torch.empty(2).fill_(0.1)
    torch.full((2,), 0.1); torch.full((2,), fill_value=1e300); torch.full((2,), 3)
    torch.linspace(0, 1, 4); torch.logspace(0, 1, 4); torch.arange(0, 1, 0.3); torch.arange(3) / 3
    torch.hann_window(5); torch.fft.fftfreq(3); torch.scalar_tensor(3) / 7; torch.asarray(0.1)
    k / 3; k / n; 0.1 / n; k + 0.1; 0.1 - k; k // 0.3; k % 0.3; n**0.1; 1.1**n; n.reciprocal()
    torch.sin(k); n.exp(); torch.atan2(n, k); mask.sigmoid(); torch.true_divide(n, other=k)
    0.1 * mask; mask * 1e300; mask / 3; mask.float() / 3; n.clamp(0.1, 2.1); F.softsign(n)
    torch.where(mask, 0.1, 0.0); torch.where(mask, 1e300, 0); torch.where(mask, k, 0.1)
    k.where(mask, 0.1); torch.where(mask, 1, 2); k > 16777216.5; k == 16777216.0; 16777216.5 < k
    torch.le(k, other=16777216.5); k.float(); k * n; torch.zeros_like(k); n.new_ones(2)
"""
OTHER_EXPRESSIONS = """
    torch.rand(2); torch.randn(2); torch.normal(0.0, 1.0, (2,)); torch.normal(n.double(), 1.0)
    torch.tensor(0.1j); n * 0.1j; torch.fft.fft(k); torch.linspace(0.0, 1j, 4); n.sinc()
    torch.linspace(n[0].double(), n[1].double(), 4); torch.full((2,), n[1].double() / 7)
    torch.tensor([np.float64(0.1)]); torch.arange(np.float64(0.1), 1); torch.logsumexp(n, 0)
    torch.searchsorted(k, 16777216.5); torch.gradient(k)[0]; torch.trapezoid(k)
    torch.sparse_coo_tensor([[0]], [0.1], (2,), check_invariants=True).to_dense()
"""


def split_expressions(text):
    return [
        expression.strip() for line in text.strip().splitlines() for expression in line.split(";")
    ]


def evaluate_expression(expression, zero=0):
    """Return the value of `expression`. A traced `zero` keeps the operands from being constant."""
    n = torch.tensor([1, 3]) + zero
    operands = {"n": n, "k": n + 2**24, "mask": n > 2}
    return eval(expression, {"torch": torch, "F": F, "np": np, **operands})


def evaluate_with_float64_default(expression):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        return evaluate_expression(expression)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [DefaultFloat64, Float64Promotion])
def test_mode_matches_float64_default_dtype(mode):
    for expression in split_expressions(COMPILABLE_EXPRESSIONS + OTHER_EXPRESSIONS.lstrip()):
        expected = evaluate_with_float64_default(expression)
        torch.manual_seed(0)
        with mode():
            actual = evaluate_expression(expression)
        if expression == "mask.float() / 3" and mode is Float64Promotion:
            expected = torch.tensor([0, 1 / 3], dtype=torch.float64)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=expression)


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_solver_matches_float64_default_dtype(engine):
    expressions = set(split_expressions(COMPILABLE_EXPRESSIONS)) - {"mask.float() / 3"}

    def observe_expressions(t, x, past):
        return {text: evaluate_expression(text, x.long()) for text in sorted(expressions)}

    outputs = ddeint(lambda t, x, past: -x, 0.0, [0, 1], observe=observe_expressions, engine=engine)
    for expression in expressions:
        expected = evaluate_with_float64_default(expression).double()
        torch.testing.assert_close(
            outputs[expression][-1], expected, rtol=1e-15, atol=0, msg=expression
        )
