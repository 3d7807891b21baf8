"""A private torch name that a release removes costs only the native engine."""

import ast
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import rnn_track
from rnn_track import Ensemble, Solver
from rnn_track.compiler import lower, torch_internals

PACKAGE = Path(rnn_track.__file__).parent
SOURCES = {path: path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
PRIVATE_PATHS = sorted(
    {*re.findall(r'_private_name\(\s*"(.*?)"', "".join(SOURCES.values()))}
    | {"torch:Tensor._base", "torch:Tensor._version", "torch:_ops.OpOverload._schema"}
    | {"torch:autograd.forward_ad._current_level"}
)
PRIVATE_ATTRIBUTES = {"_schema", *(name for name in dir(torch.Tensor) if re.match("_[^_]", name))}
GAIN = torch.ones((), dtype=torch.float64)


def find_private_uses(source):
    """Yield each private torch name that `source` imports or reads, and each eager look-up."""
    tree = ast.parse(source)
    imported = {}  # the dotted name that each local name stands for
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    names = [*imported.values()]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            names.append(f"{({'aten': 'torch.ops.aten'} | imported).get(root)}.{rest}")
            if node.attr in PRIVATE_ATTRIBUTES and root != "self":
                yield node.attr
    yield from (name for name in names if re.match(r"torch(\.\w+)*\.(_[^_]|experimental)", name))
    yield from find_import_time_lookups(tree)


def find_import_time_lookups(node):
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("load_private_name"):
        yield ast.unparse(node)
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from find_import_time_lookups(child)


def test_private_names_are_used_only_through_torch_internals():
    uses = {path: [*find_private_uses(source)] for path, source in SOURCES.items()}
    assert {path: found for path, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree as pytree",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "import torch\nTABLE = {torch.ops.aten._linalg_det.default: 1}",
        "from torch.autograd import forward_ad\ndef get_level(): return forward_ad._current_level",
        "def get_version(tensor): return tensor._version",
        "make_fx = load_private_name('torch.fx:make_fx')",
    ],
)
def test_check_detects_private_use(source):
    assert [*find_private_uses(source)]


def remove_name(path, monkeypatch):
    """Make `path` missing outside torch, as after a rename that torch's own code has followed."""
    owner_path, _, name = path.removesuffix(".default").replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner_path.replace("torch.ops", "torch:ops"))
    owner_class = type(owner) if isinstance(owner, ModuleType) else owner
    get_original = owner_class.__getattribute__

    def get_attribute(instance, attribute):
        if attribute == name and sys._getframe(1).f_globals["__name__"].split(".")[0] != "torch":
            raise AttributeError(name)
        return get_original(instance, attribute)

    if isinstance(owner, ModuleType):
        methods = {"__getattribute__": get_attribute}
        if hasattr(owner_class, "__getattr__"):  # `torch.ops` creates a missing name on demand
            methods["__getattr__"] = make_lazy_lookup(owner_class.__getattr__, name)
        monkeypatch.setattr(owner, "__class__", type("Renamed", (owner_class,), methods))
    else:
        monkeypatch.setattr(owner, "__getattribute__", get_attribute)


def make_lazy_lookup(get_original, missing_name):
    def get_attribute(instance, attribute):
        if attribute == missing_name:
            raise AttributeError(attribute)
        return get_original(instance, attribute)

    return get_attribute


def evaluate_field(t, x, past):
    """ẋ = −x(t − 1) for x > 0, through a captured scalar, a computed index and a decomposition."""
    rate = torch.nn.functional.leaky_relu(past(1.0))[None][(0 * t).long()]
    return -GAIN * rate


@pytest.mark.parametrize("path", PRIVATE_PATHS)
def test_solver_survives_missing_private_name(path, tmp_path, monkeypatch, caplog, request):
    monkeypatch.setenv("RNN_TRACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(lower, "_DECOMPOSITION_CACHE", {})
    torch_internals.find_private_name.cache_clear()
    request.addfinalizer(torch_internals.find_private_name.cache_clear)
    remove_name(path, monkeypatch)
    solver = Solver(evaluate_field, method="euler", step_size=0.25)
    history = torch.ones((), dtype=torch.float64, requires_grad=True)
    xs = solver(history, [0, 0.5])
    xs[-1].backward()
    assert [xs[-1].item(), history.grad.item()] == pytest.approx([0.5, 0.5])
    members = solver([2.0, 4.0], [0, 0.5], ensemble=Ensemble(histories=True))
    assert members[:, -1].tolist() == pytest.approx([1, 2])

    name = path.removesuffix(".default").replace(":", ".").rpartition(".")[2]
    is_optional = name in ("_current_level", "peek_interpreter_stack")
    assert solver.engine == ("native" if is_optional else "torchdiffeq")
    messages = [record.message for record in caplog.records if record.name == "rnn_track"]
    assert len(messages) == (not is_optional)
    assert all(re.fullmatch(rf".* needs \S*{name}\S*, which torch .* lacks\.", m) for m in messages)
