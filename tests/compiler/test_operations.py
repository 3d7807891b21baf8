"""Each compiled operation matches torch: in registers, in tiled loops, and as scalar code."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from rnn_track import UnsupportedError
from rnn_track.compiler.precision import DefaultFloat64
from rnn_track.compiler.trace import trace_function

from ..fuzz.memory_checkers import call_with_guard_pages, pad_allocations
from .standalone import StandaloneProgram


def run_compiled_function(function, *arguments, width=64):
    program = trace_function(function, arguments)
    return StandaloneProgram(program, width, accumulator_lanes=2 * width)(*arguments)


def assign_through_views(x, y):
    out = torch.zeros_like(x)
    out[0] = y[1]
    out[1:, ::2] += x[:-1, ::2]
    out[:, -1].mul_(2)
    out.diagonal().add_(1)
    out[out > 1] = 0.5
    return out


def make_cyclic_indices(x):
    return (torch.arange(2 * len(x)) * 7) % len(x)


def compute_row_indices(x):
    return (x[:, 0].sigmoid() * len(x)).floor().long()


def make_square_matrix(x, n):
    return x.reshape(-1)[: n * n].reshape(n, n)


def interpolate_sine(x, y):
    knots = torch.linspace(-4, 4, 37, dtype=torch.float64)
    right = torch.searchsorted(knots, x).clamp(1, 36)
    fraction = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    return torch.lerp(knots.sin()[right - 1], knots.sin()[right], fraction)


UNARY = "neg abs sign sgn exp expm1 exp2 tanh sigmoid sin cos tan atan sinh cosh asinh erf erfc"
UNARY += " floor ceil trunc round frac square relu reciprocal sinc isfinite nan_to_num deg2rad"
POSITIVE_DOMAIN = "sqrt rsqrt log log1p log2 log10"
ACTIVATIONS = "softplus gelu silu elu selu celu leaky_relu hardtanh softsign mish logsigmoid"
ACTIVATIONS += " relu6 hardsigmoid hardswish tanhshrink softshrink"

OPERATION_GROUPS = {
    "unary": lambda x, y: [getattr(torch, name)(x) for name in UNARY.split()],
    "positive": lambda x, y: [getattr(torch, name)(x.abs()) for name in POSITIVE_DOMAIN.split()],
    "inverse": lambda x, y: [f(x.tanh()) for f in (torch.asin, torch.acos, torch.atanh)],
    "activations": lambda x, y: [getattr(F, name)(x) for name in ACTIVATIONS.split()],
    "arithmetic": lambda x, y: [
        *(x + y[0], 2 - x, x * y[:, :1], x / y, torch.add(x, y, alpha=3), x % y, x // 0.3),
        *(x.fmod(y), torch.atan2(x, y), torch.hypot(x, y), torch.addcmul(x, x, y, value=2)),
        *(torch.copysign(x, y), torch.div(x, y, rounding_mode="trunc"), torch.logaddexp(x, y)),
    ],
    "powers": lambda x, y: [x**0, x**3, x**10, x**-2, x.abs() ** 9.65, 2**x, x.abs() ** y, x**0.5],
    "selection": lambda x, y: [
        *(torch.where(x > y, x, 0.0), x.clamp(-0.5, 0.3), x.clamp(min=y), torch.minimum(x, y)),
        *((x <= 0) & (y != 0) | ~(x >= y), (x < y) * y, x.masked_fill(y > 0, 2), x.max(y)),
        *(torch.heaviside(x, y), torch.logical_xor(x > 0, y), (x > 0) + (y > 0), x.float()),
    ],
    "integers": lambda x, y: [
        *((x * 9).long() // 4, (x * 9).long() % -4, (x * 99).long() >> 2, (x * 9).long() << 3),
        *((x * 9).long() ** 2, (x * 9).long().abs() & 5, (x * 9).int() / 2, (x > 0).sum(0)),
    ],
    "sums": lambda x, y: [
        *(x.sum(), x.sum(0), (x * y).sum(-1, keepdim=True), x.mean(), x.T.mean(1), x.prod(1)),
        *(x.cumsum(0), x.cumsum(1), x.cumprod(1), x.var(0), x.std(), x.trace(), x[:0].sum(0)),
    ],
    "extrema": lambda x, y: [
        *(x.max(), x.amin(0), *x.max(1), *x.min(0, keepdim=True), x.argmax(), (x > 1).any(1)),
        *((x > -1).all(0), x.softmax(-1), x.logsumexp(0), x.log_softmax(0)),
    ],
    "norms": lambda x, y: [
        *(x.norm(), x.norm(1, 0), x.norm(math.inf, 1), x.norm(3), torch.linalg.norm(x[0])),
        *(F.normalize(x), F.layer_norm(x, x.shape[1:]), torch.linalg.matrix_norm(x)),
    ],
    "matmul": lambda x, y: [
        *(x @ y.T, x.T @ y, x @ y[0], x[:, 0] @ y, x[0] @ y[0], torch.outer(x[0], y[:, 0])),
        *(F.linear(x, y, y[:, 0]), x[:, :2] @ y[:2], x @ y[:2].T, x[:, :2].T @ y, x.T @ y[:, :2]),
        *(torch.einsum("ij,ik,ik->ij", x, y, y), x[:, :, None] @ y[:, None, :3]),
        *(torch.linalg.cross(x[:, :3], y[:, :3]), torch.addmm(x, x, y.T @ y, beta=2, alpha=3)),
    ],
    "solves": lambda x, y: [
        *(
            torch.linalg.solve(make_square_matrix(x, 3), y[:3, 0]),
            torch.linalg.inv(make_square_matrix(y, 2)),
        ),
        *(
            torch.linalg.det(make_square_matrix(x, 3)),
            torch.linalg.solve(make_square_matrix(x, 2), y[:2]),
        ),
        torch.linalg.solve(torch.stack([x[:, :2], y[:, :2]], 1), y[:, 1:3]),
        torch.linalg.solve(
            make_square_matrix(x, 2) * (1 - torch.eye(2)), y[0, :2]
        ),  # needs pivoting
    ],
    "views": lambda x, y: [
        *(x.T.reshape(-1), x[1:, ::2], x.flip(0, 1), x.roll(1, 0), x.repeat(2, 1), x.diagonal(1)),
        *(*x.unbind(0)[:2], *x.split(2, 1)[-2:], x[0].expand(2, -1), x.diff(dim=0), x.tril()),
        *(x[0].diag(), x.unfold(1, 2, 1), x.repeat_interleave(2, 0), torch.kron(x[:2, :2], y)),
    ],
    "concatenation": lambda x, y: [
        *(torch.cat([x, y[:1], x[:0]]), torch.cat([x[:, :1], y], 1), torch.stack([x, y], -1)),
        *(
            F.pad(x, (1, 2, 0, 1), value=3),
            assign_through_views(x, y),
            torch.stack([x[0, 0], y[1, 1]]),
        ),
    ],
    "indexing": lambda x, y: [
        *(
            x[make_cyclic_indices(x)],
            x[:, [0, -1, 0]],
            x[[0, 1], [2, 0]],
            x[compute_row_indices(y)],
            x[compute_row_indices(y), 1],
        ),
        *(
            x.index_select(0, make_cyclic_indices(x)),
            x.gather(0, compute_row_indices(y)[:, None]),
            x[None][[0], :, [1, 2]],
        ),
        *(
            x[compute_row_indices(y)[0]],
            x[None, 1:, compute_row_indices(y)[1] % 3 - 3],
            x.T[..., compute_row_indices(y)[0]],
        ),
        interpolate_sine(x, y),
        torch.bucketize(x.round(), torch.tensor([-1.0, 0.0, 0.0, 1.0]).double(), right=True),
    ],
    "scatters": lambda x, y: [
        *(
            x.index_add(0, make_cyclic_indices(x), y[make_cyclic_indices(x)], alpha=2),
            x.index_add(0, compute_row_indices(y), y),
        ),
        *(
            x.index_add(1, torch.tensor([0, 0, 2]), y[:, :3]),
            x.scatter(0, compute_row_indices(y)[None, :3], 5),
        ),
        *(
            x.index_put((make_cyclic_indices(x),), y[0], accumulate=True),
            x.scatter_add(0, compute_row_indices(y)[:, None], y),
        ),
        x.index_copy(0, torch.tensor([2, 0]), y[:2]),
    ],
}


@pytest.mark.parametrize("group", OPERATION_GROUPS)
@pytest.mark.parametrize(("shape", "width"), [((4, 3), 64), ((19, 70), 64), ((4, 3), 1)])
def test_operation_group_matches_torch(group, shape, width):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn((2, *shape), dtype=torch.float64, generator=generator)
    results = run_compiled_function(OPERATION_GROUPS[group], x, y, width=width)
    for index, (actual, expected) in enumerate(
        zip(results, OPERATION_GROUPS[group](x, y), strict=True)
    ):
        torch.testing.assert_close(
            actual, expected.double(), rtol=1e-11, atol=1e-12, equal_nan=True, msg=f"item {index}"
        )


@pytest.mark.parametrize("accumulator_lanes", [32, 128])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 37, 1801), (7, 300, 221), (67, 515, 171), (9, 3, 22001)]
)
def test_blocked_matmul_and_its_transposes_match_torch(m, k, n, accumulator_lanes, monkeypatch):
    pad_allocations(monkeypatch, align_end=True)
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(s, generator=generator).double() for s in [(m, k), (k, n), (m, n)])
    program = trace_function(lambda a, b, c: [a @ b, c @ b.T, a.T @ c], [a, b, c])
    compiled = StandaloneProgram(program, accumulator_lanes=accumulator_lanes)
    actual = compiled(a, b, c, call=partial(call_with_guard_pages, align_end=True))
    torch.testing.assert_close(actual, [a @ b, c @ b.T, a.T @ c], rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "sigmoid", "sin", "cos"])
def test_inlined_function_is_within_4_ulp_and_preserves_special_values(name):
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(9, 3000, dtype=torch.float64, generator=generator)
    scales = torch.tensor([1e-300, 1e-8, 0.1, 1, 5, 30, 400, 1e5, 1e12], dtype=torch.float64)
    special = [0.0, math.nan, math.inf, -math.inf, 709.7, 709.9, -745.0, math.pi, math.pi / 2]
    x = torch.cat([(normal * scales[:, None]).ravel(), torch.tensor(special, dtype=torch.float64)])
    function = getattr(torch, name)
    (actual,) = run_compiled_function(lambda x: [function(x)], x)
    torch.testing.assert_close(actual, function(x), rtol=4 * 2.0**-52, atol=1e-320, equal_nan=True)


def compute_overflowing_integers(x, y):
    a = x.int()
    b = y.int()
    large = x.long() * 2**20 + 5
    small = y.long() % 7 - 3
    wrapped = [
        *(a + a, a - b, a * b, -a, a.abs(), a << 5, a << b % 40, a**3, a ** (b % 50)),
        *(a * a // 7, a * a < 0, a * a / 2, (a * a).long(), (a * a).amax(), large.int()),
        *(a.sum(dtype=torch.int32), a.cumsum(0, dtype=torch.int32), a.prod(dtype=torch.int32)),
        *(a @ b, a.index_add(0, torch.zeros(len(a), dtype=torch.int64), a), a.cumsum(0)),
        *(a < large[1], a // large[1], a.maximum(large[1]), a == 2**32 + 3, a % (2**32 + 7)),
    ]
    powers = [large**small, small ** (y.long() % 70), 3 ** (y.long() % 70), small**65, small**small]
    # Each half is exact in float64, in which the results are returned.
    return wrapped + [half for power in powers for half in (power >> 32, power & 0xFFFF_FFFF)]


@pytest.mark.parametrize(("repeat_count", "width"), [(1, 64), (9, 64), (1, 1)])
def test_integer_overflow_and_powers_match_torch(repeat_count, width):
    x = torch.tensor([2**31 - 1, 46341, -(2**31), 3, -70000, 1, 0, 2**30]).double()
    y = torch.tensor([2**31 - 1, 46341, 2, 39, 65537, -5, 0, 1]).double()
    arguments = x.repeat(repeat_count), y.repeat(repeat_count)
    results = run_compiled_function(compute_overflowing_integers, *arguments, width=width)
    with DefaultFloat64():
        expected = [result.double().tolist() for result in compute_overflowing_integers(*arguments)]
    assert expected[0][0] == -2
    assert [result.tolist() for result in results] == expected


def test_conversion_to_int32_saturates():
    x = torch.tensor([1e12, -1e300, math.nan, -7.9], dtype=torch.float64)
    (actual,) = run_compiled_function(lambda x: [x.int()], x)
    assert actual.tolist() == [2**31 - 1, -(2**31), 0, -7]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_integers_narrower_than_int32_are_unsupported(dtype):
    with pytest.raises(UnsupportedError, match=f"unsupported dtype {dtype}"):
        run_compiled_function(lambda x: [x.to(dtype) * 100], torch.ones(2, dtype=torch.float64))


def test_extrema_propagate_nan():
    def compute_extrema(x):
        return [x.max(), x.amin(), x.clamp(0, 1), x.relu(), torch.maximum(x, x.flip(0)), x.argmax()]

    x = torch.tensor([1.0, math.nan, -2.0, 3.0], dtype=torch.float64)
    for actual, expected in zip(
        run_compiled_function(compute_extrema, x), compute_extrema(x), strict=True
    ):
        torch.testing.assert_close(actual, expected.double(), equal_nan=True)


@pytest.mark.parametrize("index", [3.0, -4.0, 1e300, -math.inf])
def test_out_of_range_index_sets_fault(index):
    with pytest.raises(IndexError):
        run_compiled_function(
            lambda x: [x[x[:1].long()]], torch.tensor([index, 0, 0], dtype=torch.float64)
        )


def test_error_names_unsupported_operation():
    with pytest.raises(UnsupportedError, match="linalg_matrix_exp"):
        run_compiled_function(lambda x: [torch.matrix_exp(x)], torch.eye(2, dtype=torch.float64))


def test_unsupported_operation_on_constants_runs_in_setup():
    matrix = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]).double()
    x = torch.tensor([1.0, 0.0]).double()
    (actual,) = run_compiled_function(
        lambda x: [torch.matrix_exp(matrix) @ x + 0 * (matrix[0] @ matrix.T)], x
    )
    assert actual.tolist() == pytest.approx([math.cos(1), -math.sin(1)])
