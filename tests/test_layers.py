"""Imports go downward only, and the lower layers do not know the libraries of the upper ones."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

import dmast

ROOT = Path(dmast.__file__).parent
LAYERS = ["errors", "algebra", "blocks", "labels", "models", "store", "api", "report", "cli", "__main__"]
MODULES = [path for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def imports(source, package):
    """Every name that a module imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def allowed(layer, name):
    top, *inner = name.split(".")
    if top == "dmast":
        # The package itself offers every layer, so it counts as the API.
        target = inner[0] if inner and inner[0] in LAYERS else "api"
        return LAYERS.index(target) <= LAYERS.index(layer)
    if layer in ("errors", "algebra"):
        return top in sys.stdlib_module_names or top in ("numpy", "scipy")
    return layer != "blocks" or top != "xarray"


def test_imports_go_downward_only():
    upward = []
    for path in MODULES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        assert parts[0] in LAYERS, f"{path} is in no layer"
        names = imports(path.read_text(encoding="utf-8"), ".".join(["dmast", *parts[:-1]]))
        upward += [f"{'/'.join(parts)} imports {name}" for name in names if not allowed(parts[0], name)]
    assert len(MODULES) > len(LAYERS)
    assert not upward


@pytest.mark.parametrize(
    "source", ["import dask.array", "from ..models import mast", "def f():\n from dmast import fill"]
)
def test_the_check_sees_each_way_of_importing(source):
    assert [allowed("algebra", name) for name in imports(source, "dmast.algebra")] == [False]
