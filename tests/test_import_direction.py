"""Each package imports only from those below it, no backend imports another, and no modules import in a circle."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

import neurun_py
from neurun_py.config.backend_names import BUILT_IN

ROOT = Path(neurun_py.__file__).parent
MODULES = {path.relative_to(ROOT).with_suffix("").parts: path for path in sorted(ROOT.rglob("*.py"))}

# From the bottom up.
LAYERS = (
    "errors", "executable", "runtime", "version", "wording", "timing", "interrupts", "building", "cache", "ir",
    "semantics", "config", "files", "passes", "tosa", "frontends", "simd", "contract", "kernels", "backends",
    "lowering", "compiler", "dump", "conformance", "session", "tuning", "shipping", "__init__", "compat",
    "onnx_backend", "pytorch", "cli", "__main__",
)  # fmt: skip
LAYER_OF = {name: number for number, name in enumerate(LAYERS)}
# Graphs know nothing of machine code, and kernels nothing of files and rewrites.
APART = ({"semantics", "frontends", "passes", "tosa"}, {"simd", "kernels"})


def module_of(name):
    """The file that a dotted name comes from, as a path below the root without its suffix."""
    for module in (name, (*name, "__init__")):
        if module in MODULES:
            return module
    return module_of(name[:-1])


def imported_by(source, package):
    """The modules of neurun_py that the source imports: at its top, in functions or for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            names = [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]
        else:
            continue
        for first, *rest in (name.split(".") for name in names):
            if first == "neurun_py":
                yield module_of(tuple(rest))


def objection(importer, imported):
    ours, theirs = importer[0], imported[0]
    if LAYER_OF[theirs] > LAYER_OF[ours]:
        return "it lies in a higher layer"
    if (ours in APART[0] and theirs in APART[1]) or (ours in APART[1] and theirs in APART[0] - {"semantics"}):
        return "graphs and kernels stand apart"
    if theirs == "backends" and imported[1:2] != importer[1:2] and set(imported[1:2]) & set(BUILT_IN):
        return "a backend is reached only through the registry"
    return None


@pytest.fixture(scope="module")
def imports():
    found = []
    for module, path in MODULES.items():
        assert module[0] in LAYER_OF, f"give {module[0]} a place in LAYERS"
        found += [(module, name) for name in imported_by(path.read_bytes(), ("neurun_py", *module[:-1]))]
    return found


def test_imports_point_downward(imports):
    faults = [(".".join(a), ".".join(b), reason) for a, b in imports if (reason := objection(a, b))]
    assert faults == []


def packages_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_the_runtime_needs_only_numpy():
    """The order of the layers leaves it no package of ours but `errors` and `executable`."""
    assert LAYERS[:3] == ("errors", "executable", "runtime")
    sources = [path.read_bytes() for module, path in MODULES.items() if module[0] in LAYERS[:3]]
    used = {package for source in sources for package in packages_in(source)}
    assert used - sys.stdlib_module_names == {"neurun_py", "numpy"}


def circle_in(imports):
    sorter = graphlib.TopologicalSorter()
    for importer, imported in imports:
        sorter.add(".".join(importer), ".".join(imported))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_modules_form_no_circle(imports):
    assert circle_in(imports) is None


@pytest.mark.parametrize(
    "source", ["if TYPE_CHECKING:\n  from neurun_py.ir.graph import Graph", "def f():\n  from . import Graph"]
)
def test_a_circle_is_noticed(imports, source):
    added = [(("ir", "tensor"), imported) for imported in imported_by(source, ("neurun_py", "ir"))]
    assert "ir.tensor" in circle_in([pair for pair in imports if pair[0][0] == "ir"] + added)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("ir.graph", "def f():\n  from neurun_py import session"),
        ("ir.graph", "from ..passes import engine"),
        ("passes.engine", "import neurun_py.kernels.rule"),
        ("backends.cpu.rules", "from neurun_py.backends import acl_like"),
        ("compiler.plan", "from neurun_py.backends.cpu import CpuBackend"),
        ("runtime.executor", "from neurun_py.ir import Graph"),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    importer = tuple(module.split("."))
    (imported,) = imported_by(source, ("neurun_py", *importer[:-1]))
    assert objection(importer, imported)
