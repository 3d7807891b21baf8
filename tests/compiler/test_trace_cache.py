"""A cached trace is reused for the same function in a later process, never for an edited one."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from rnn_track import ddeint
from rnn_track.compiler import trace_cache
from rnn_track.compiler.graph_json import deserialize_graph

MATRIX = torch.tensor([[1.0, 2.0], [3.0, 5.0]], dtype=torch.float64)


def compute_constant_rate(field):
    """Return x(1) of ẋ = field(MATRIX + 0·x) with x(0) = 0, which equals the constant rate."""
    start = torch.zeros(2, dtype=torch.float64)
    xs = ddeint(lambda t, x, past: field(MATRIX + 0 * x), start, [0, 1], engine="native")
    return xs[-1].tolist()


def test_cache_hit_skips_tracer_import_and_uses_new_parameters():
    script = """import sys, torch, rnn_track
gain = torch.tensor(float(sys.argv[1]))
field = lambda t, x, past: -gain * torch.nn.functional.softplus(past(1.0)) * torch.tensor([1, 2])
x = rnn_track.ddeint(field, [0.0, 0.0], [0, 1], engine="native")
print(float(x[1, 1]), "torch._dynamo" in sys.modules)"""
    for gain, expected_import in ((1, "True"), (3, "False")):
        command = sys.executable, "-c", script, str(gain)
        final_value, has_imported_tracer = subprocess.check_output(command, text=True).split()
        assert (float(final_value), has_imported_tracer) == (
            pytest.approx(-2 * gain * math.log(2)),
            expected_import,
        )


@pytest.mark.parametrize(
    ("name", "keywords"), [("import_module", []), ("aten.neg.default", [["x=0, y", 0]])]
)
def test_deserialize_rejects_invalid_call(name, keywords):
    with pytest.raises(ValueError, match="invalid call"):
        deserialize_graph(json.dumps([["call_function", name, [], keywords, None]]), ())


def make_field_with_custom_backward(factor):
    class ScaledGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, cotangent: factor * cotangent)

    def compute_rate(m):
        with torch.enable_grad():
            row = m[0].detach().requires_grad_()
            return torch.autograd.grad(ScaledGradient.apply(row).sum(), row)[0]

    return compute_rate


EDITS = {
    "scalar": (lambda k: lambda m: m[0] * (k + 1), [1, 2], [2, 4]),
    "axis": (lambda k: lambda m: m.sum(k), [4, 7], [3, 8]),
    "tensor literal": (lambda k: lambda m: m[0] * torch.tensor([1, k]), [1, 0], [1, 2]),
    "list instead of tuple": (
        lambda k: lambda m: m[0] * m[[0, 1] if k else (0, 1)].sum(),
        [2, 4],
        [11, 22],
    ),
    "NumPy array": (lambda k: lambda m: m[0] + torch.from_numpy(np.full(2, k)), [1, 2], [2, 3]),
    "vmap axis": (lambda k: lambda m: torch.vmap(torch.sum, k)(m), [3, 8], [4, 7]),
    "custom backward": (lambda k: make_field_with_custom_backward(k + 1), [1, 1], [2, 2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_function_misses_cache(edit):
    make_field, *expected = EDITS[edit]
    actual = [compute_constant_rate(make_field(version)) for version in (0, 1)]
    assert actual == [pytest.approx(rate) for rate in expected]


def test_cache_key_distinguishes_tensor_read_from_equal_constant(monkeypatch):
    def compute_rate(t, x, past):
        return x * (t.tolist() if reads_time else 0.5)

    reads_time = False
    assert ddeint(compute_rate, 1.0, [0, 2], engine="native")[-1] == pytest.approx(math.e)
    with monkeypatch.context() as patch:
        patch.setattr(
            trace_cache, "trace_with_fake_tensors", lambda *_: pytest.fail("unexpected cache miss")
        )
        ddeint(compute_rate, 1.0, [0, 2], engine="native")
    reads_time = True
    assert ddeint(compute_rate, 1.0, [0, 2])[-1] == pytest.approx(math.e**2, rel=1e-5)
