"""Who may import whom, in the source and in the tests. Imports inside functions and for type checking count too."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src"
PACKAGE = SOURCE / "undivided"

# From the bottom. `__init__` is the package itself, as in `import undivided as ud`.
LAYERS = [
    ("jit", "core"),
    ("scores",),
    ("masks",),
    ("backends",),
    ("ops",),
    ("api",),
    ("__init__",),
    ("distributed", "compat"),
    ("cli", "__main__"),
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imports(text, package):
    """The line and the absolute name of all that a module of `package` imports. `from a import b` gives a.b."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def imports_under(folder, root):
    for path in sorted(folder.rglob("*.py")):
        relative = path.relative_to(root)
        for line, name in imports(path.read_text("utf-8"), ".".join(relative.parts[:-1])):
            yield relative, line, name


def may_import(part, name):
    """The parts of the lowest layer do not know each other either."""
    top, other, *_ = *name.split("."), "__init__"
    if top != "undivided" or other == part:
        return True
    return HEIGHTS[part] > 0 and HEIGHTS.get(other, HEIGHTS["__init__"]) <= HEIGHTS[part]


def test_every_part_of_the_package_has_a_layer():
    assert {Path(path.relative_to(PACKAGE).parts[0]).stem for path in PACKAGE.rglob("*.py")} == HEIGHTS.keys()


def test_no_import_points_up():
    wrong = [
        f"{path}:{line} imports {name}"
        for path, line, name in imports_under(PACKAGE, SOURCE)
        if not may_import(Path(path.parts[1]).stem, name)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("part", "text", "allowed"),
    [
        ("core", "import torch.nn", True),
        ("core", "from . import checks", True),
        ("core", "from undivided import jit", False),
        ("jit", "import undivided.core.devices", False),
        ("masks", "from undivided.core.problem import Problem", True),
        ("masks", "from ..backends import dispatch", False),
        ("backends", "def late():\n    from undivided.ops import route", False),
        ("ops", "import undivided as ud", False),
        ("api", "from undivided import attention", False),
        ("compat", "from undivided import attention", True),
        ("compat", "from undivided import cli", False),
    ],
)
def test_the_rule_sees_every_form_of_import(part, text, allowed):
    assert [may_import(part, name) for _, name in imports(text, f"undivided.{part}")] == [allowed]


def test_nothing_imports_a_test_module():
    """What tests share belongs in support/."""
    modules = {path.stem for path in TESTS.rglob("test_*.py")} | {"conftest"}
    wrong = [
        f"{path}:{line} imports {name}"
        for path, line, name in imports_under(TESTS, TESTS.parent)
        if modules.intersection(name.split("."))
    ]
    assert not wrong, "\n".join(wrong)


def test_one_module_touches_pytorchs_private_names():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+")
    library = [path for path in PACKAGE.rglob("*.py") if "bench" not in path.parts]  # the benchmark drives the peers
    users = {path.name for path in library if private.search(_without_operators(path.read_text("utf-8")))}
    assert users == {"torch_internals.py"}


def _without_operators(text):
    """The borrowed kernels are ATen's operators, and our own adapter has a package named torch."""
    return text.replace("torch.ops.aten._", "").replace("compat.torch._", "")
