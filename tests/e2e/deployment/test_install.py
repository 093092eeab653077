"""Packaging. The external tests take minutes, need a package index, and install the committed tree."""

import importlib.metadata
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.servers.server import DRAFT, TARGET, Server

ROOT = Path(__file__).parents[3]
PACKAGES = ("cluster", "workers", "placement", "kernels")


def sources(root):
    files = (path for package in PACKAGES for path in (root / package).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in files if "__pycache__" not in path.parts}


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def test_a_wheel_holds_exactly_the_source_files(tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"tandem/{path}" for path in sources(tmp_path)}
    assert {Path(name).suffix for name in shipped} >= {".py", ".cu", ".cuh", ".h", ".html", ".js", ".css"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def bin_folder(tmp_path_factory):
    """Return the bin folder of a new environment that has only torch, in the version used here."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", f"torch=={importlib.metadata.version('torch').partition('+')[0]}")
    return folder / "bin"


def assert_serves(bin_folder, requirement, elsewhere):
    run(bin_folder / "pip", "uninstall", "--quiet", "--yes", "tandem-serve")
    run(bin_folder / "pip", "install", "--quiet", requirement)
    flags = ["-m", TARGET, "-md", DRAFT, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-c", "1k", "-ub", "64"]
    env = {"PYTHONPATH": "", "TANDEM_CACHE": str(elsewhere)}  # It must compile the sources that it shipped with.
    with Server(*flags, command=(bin_folder / "tandem", "serve"), env=env, cwd=elsewhere) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client().chat.completions.create(model=TARGET, messages=question, temperature=0, max_tokens=20)
        assert "Paris" in reply.choices[0].message.content
        assert reply.timings["draft_n_accepted"] > 0


@pytest.mark.external
@pytest.mark.timeout(1800)
def test_an_installed_wheel_serves(clone, bin_folder, tmp_path):
    run(bin_folder / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    assert_serves(bin_folder, wheel, tmp_path)


@pytest.mark.external
@pytest.mark.timeout(1800)
def test_an_install_from_a_git_url_serves(clone, bin_folder, tmp_path):
    assert_serves(bin_folder, f"git+{clone.as_uri()}", tmp_path)
