"""The declared dependencies cover the source, and only one module uses Ray's private names."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
DECLARED = {
    canonicalize_name(each.name): each
    for each in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
}


SOURCES = [path for folder in ("cluster", "workers", "placement", "kernels") for path in (ROOT / folder).rglob("*.py")]
PRIVATE_RAY_NAME = re.compile(r"(ray|serve)\b.*\._[a-z]|ray\.(experimental|dashboard|serve\.context)")


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{each.name}" for each in node.names)


def private_ray_names(path):
    """Return the private names of Ray's that a file imports, reads as attributes, or passes as keywords."""
    names = list(imported_names(path))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            names += [f"{ast.unparse(node.func)}.{each.arg}" for each in node.keywords]
    return set(filter(PRIVATE_RAY_NAME.match, names))


def test_every_package_that_the_source_imports_is_declared():
    packages = (
        {name.partition(".")[0] for path in SOURCES for name in imported_names(path)}
        - sys.stdlib_module_names
        - {"tandem"}
    )
    providers = packages_distributions()
    assert "ray" in packages
    assert {name for name in packages if not DECLARED.keys() & map(canonicalize_name, providers[name])} == set()


def test_only_ray_compat_uses_rays_private_names_and_ray_is_bounded_above():
    found = {path.name: names for path in SOURCES if (names := private_ray_names(path))}
    assert found.keys() == {"ray_compat.py"}
    assert {"ray._private.parameter.RayParams", "serve.delete._blocking"} <= found["ray_compat.py"]
    assert any(bound.operator == "<" for bound in DECLARED["ray"].specifier)
