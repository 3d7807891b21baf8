"""Tests that imports follow `LAYERS` and are acyclic, and that slow imports are lazy."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import rnn_track

PACKAGE = Path(rnn_track.__file__).parent

# A module may import from the same package, and from the packages in later rows.
LAYERS = [
    {"train", "tune", "compare", "identify", "certify", "export"},
    {"cli"},
    {"experiment"},
    {"report"},
    {"training"},
    {"config"},
    {"analysis"},
    {"sysid"},
    {"stability"},
    {"control"},
    {"networks"},
    {"systems"},
    {"solve"},
    {"compiler"},
    {"optimization"},
    {"serialization", "validation"},
    {"errors", "mappings", "runtime", "typing"},
]
LAYER_INDICES = {package: index for index, layer in enumerate(LAYERS) for package in layer}
FLAT_API_LAYER_INDEX = LAYER_INDICES["cli"]  # only commands may use the top-level API
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})
}


def find_imports(module, source):
    """Yield the full name of everything that the source imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] + ([node.module] if node.module else [])
            yield from (".".join([*base, alias.name]) for alias in node.names)


def find_layer_violations(module, source):
    importer = module.split(".")[1]
    for name in find_imports(module, source):
        library, package, *_ = *name.split("."), ""
        if (
            library in ("hydra", "omegaconf")
            and LAYER_INDICES[importer] > LAYER_INDICES["experiment"]
        ):
            yield f"{module} imports {name}, but Hydra stays in the entry points"
        is_upward = LAYER_INDICES.get(package, FLAT_API_LAYER_INDEX) <= LAYER_INDICES[importer]
        if library == "rnn_track" and package != importer and is_upward:
            yield f"{module} imports {name}, which is not below it"


def sort_modules(sources):
    """Return the modules in dependency order, or raise `graphlib.CycleError`."""
    graph = {}
    for module, source in sources.items():
        names = find_imports(module, source)
        modules = {name if name in sources else name.rpartition(".")[0] for name in names}
        graph[module] = modules & sources.keys()
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_modules_import_only_from_lower_layers():
    assert {module.split(".")[1] for module in SOURCES} <= LAYER_INDICES.keys()
    assert [message for item in SOURCES.items() for message in find_layer_violations(*item)] == []


def test_layer_check_detects_each_form_of_upward_import():
    for source in (
        "import rnn_track.control",
        "from rnn_track import ddeint",
        "from ..control.laws import Law",
        "def load_files():\n    from rnn_track.report import files",
        "import hydra",
    ):
        assert list(find_layer_violations("rnn_track.solve.history", source)), source
    assert not list(
        find_layer_violations("rnn_track.solve.history", "from ..errors import InputError")
    )


def test_modules_have_no_import_cycle():
    assert len(sort_modules(SOURCES)) == len(SOURCES)
    with pytest.raises(graphlib.CycleError):
        sort_modules({"p.a": "from p import b", "p.b": "def f():\n    from p.a import x"})


def test_commands_import_large_libraries_lazily():
    libraries = {"cvxpy", "lightning", "matplotlib", "networkx", "pandas", "scipy"}
    commands = ", ".join(f"rnn_track.{name}" for name in LAYERS[0])
    script = f"import sys, {commands}; print(*sorted({libraries} & sys.modules.keys()))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == []
