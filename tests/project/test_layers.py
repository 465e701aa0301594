"""The package's structure. Imports in a function count, and for layers so do those of types."""

import ast
import graphlib

import pytest

from hsastream.backends import NAMES
from tests.kit import ROOT

# From the top down. A part imports only from itself and from those after it; "" is `__init__.py`.
LAYERS = [
    *("__main__", "pytest_plugin", "cli", "bench", ""),
    *("api", "direct", "debug", "graphs", "interop", "transfers", "runtime", "engine", "args"),
    *("backends", "amdgpu", "compiler", "rpc", "abi", "public", "native"),
    *("exiting", "switches", "stable", "store", "files", "log", "errors"),
]
# A Triton function is launched as a kernel is, and is compiled and tuned through a `Device`.
PART_OF = {"triton_support": "api"}
EVENT_LOOPS = {"trio", "asyncio", "anyio", "sniffio", "uvloop"}


def parse(package):
    """By its dotted name, each module's tree and the package that it is in."""
    found = {}
    for path in [*package.rglob("*.py"), *package.rglob("*.pyi")]:
        parts = path.relative_to(package.parent).with_suffix("").parts
        tree = ast.parse(path.read_text(encoding="utf-8"))
        found[".".join(parts).removesuffix(".__init__")] = tree, parts[:-1]
    return found


def executed(node):
    """The nodes below it, but for those under `if TYPE_CHECKING:`."""
    yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from executed(child)


def imports(modules, walk=ast.walk):
    """By module, those that it imports."""
    graph = {}
    for name, (tree, package) in modules.items():
        used = graph[name] = set()
        for node in walk(tree):
            if isinstance(node, ast.Import):
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) - node.level + 1] if node.level else ()
                base = ".".join([*start, *filter(None, [node.module])])
                inner = (f"{base}.{alias.name}" for alias in node.names)
                used.update(each if each in modules else base for each in inner)
    return graph


def circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def part(name):
    folder = [*name.split("."), ""][1]
    return PART_OF.get(folder, folder)


def nodes(*parts):
    assert set(parts) <= set(map(part, MODULES))
    return [
        (name, node)
        for name, (tree, _) in MODULES.items()
        if part(name) in parts
        for node in ast.walk(tree)
    ]


MODULES = parse(ROOT / "hsastream")
IMPORTS = imports(MODULES)
# `hs.bench` is loaded on first use, when the package is whole. Only type checkers see this import.
IMPORTS["hsastream"].discard("hsastream.bench")
EDGES = [(name, used) for name in IMPORTS for used in IMPORTS[name] if used in MODULES]


def test_imports_point_down():
    assert set(map(part, MODULES)) == set(LAYERS)
    assert len(EDGES) > 100
    assert [(a, b) for a, b in EDGES if LAYERS.index(part(b)) < LAYERS.index(part(a))] == []


def test_no_files_import_one_another_in_a_circle():
    """Types may: a buffer has a device, which makes buffers."""
    assert circle(imports(MODULES, executed)) is None


@pytest.mark.parametrize(
    "back",
    [
        "import sample.a",
        "from sample import a",
        "from . import a",
        "if TYPE_CHECKING:\n    pass\nelse:\n    from sample.a import A",
        "def late():\n    from .a import A",
    ],
)
def test_a_circle_is_found(tmp_path, back):
    (package := tmp_path / "sample").mkdir()
    sources = {"__init__": "", "a": "from sample.b import B", "b": "import sample.c", "c": ""}
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    assert circle(imports(parse(package), executed)) is None
    (package / "c.py").write_text(back)
    assert set(circle(imports(parse(package), executed))) == {"sample.a", "sample.b", "sample.c"}


def test_no_private_name_is_imported():
    """ruff refuses `thing._name`, but its rule for imports lets a package's own files through."""
    found = [
        (name, alias.name)
        for name, node in nodes(*LAYERS)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.name.startswith("_") and f"{node.module}.{alias.name}" not in MODULES
    ]
    assert found == []


def test_the_engine_knows_no_event_loop():
    below = LAYERS[LAYERS.index("engine") : LAYERS.index("errors")]  # errors has two of trio's
    used = [(name, each) for name in IMPORTS if part(name) in below for each in IMPORTS[name]]
    assert [(name, each) for name, each in used if each.split(".")[0] in EVENT_LOOPS] == []
    assert [name for name, node in nodes(*below) if isinstance(node, ast.AsyncFunctionDef)] == []


def test_no_code_is_generated():
    names = [(name, node.id) for name, node in nodes(*LAYERS) if isinstance(node, ast.Name)]
    assert [(name, used) for name, used in names if used in ("exec", "eval")] == []


def test_nothing_above_the_backends_names_one():
    above = LAYERS[: LAYERS.index("backends")]
    packages = tuple(f"hsastream.backends.{name}." for name in NAMES)
    packages += tuple(f"hsastream.native._{name}." for name in NAMES)
    assert [(a, b) for a, b in EDGES if part(a) in above and f"{b}.".startswith(packages)] == []
    constants = [(name, node) for name, node in nodes(*above) if isinstance(node, ast.Constant)]
    found = {name for name, node in constants if node.value in NAMES}
    assert found == {
        "hsastream.interop.libraries"
    }  # where they are PyTorch's names for its devices
