import ast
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


def imported_modules():
    for folder in ("cluster", "workers", "placement", "kernels"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (each.name for each in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module


def test_every_package_that_the_source_imports_is_declared():
    packages = {name.partition(".")[0] for name in imported_modules()} - sys.stdlib_module_names - {"tandem"}
    providers = packages_distributions()
    assert "ray" in packages
    assert {name for name in packages if not DECLARED.keys() & map(canonicalize_name, providers[name])} == set()


def test_ray_is_bounded_above_while_its_private_names_are_used():
    assert any(name.startswith("ray._private") for name in imported_modules())
    assert any(bound.operator == "<" for bound in DECLARED["ray"].specifier)
