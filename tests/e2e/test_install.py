"""What a user installs. The conformance tests take minutes and need a package index; they use the committed tree."""

import importlib.metadata
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.server import DRAFT, TARGET, Server

ROOT = Path(__file__).parents[2]
PACKAGES = ("cluster", "workers", "placement", "kernels")


def sources(root):
    files = (path for package in PACKAGES for path in (root / package).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in files if "__pycache__" not in path.parts}


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def test_the_build_settings_cover_every_source_file():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = [ROOT.joinpath(*package.split(".")[1:]) for package in settings["packages"]]
    patterns = ["*.py", *settings["package-data"]["*"]]
    shipped = {path.relative_to(ROOT) for folder in folders for pattern in patterns for path in folder.glob(pattern)}
    assert sources(ROOT) - shipped == set()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def bin_folder(tmp_path_factory):
    """A new environment with only torch, of the release in use here."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", f"torch=={importlib.metadata.version('torch').partition('+')[0]}")
    return folder / "bin"


def assert_serves(bin_folder, requirement, elsewhere):
    run(bin_folder / "pip", "uninstall", "--quiet", "--yes", "tandem-serve")
    run(bin_folder / "pip", "install", "--quiet", requirement)
    flags = ["-m", TARGET, "-md", DRAFT, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-c", "1k", "-ub", "64"]
    env = {"PYTHONPATH": "", "TANDEM_CACHE": str(elsewhere)}  # so that it compiles the sources it was shipped with
    with Server(*flags, command=(bin_folder / "tandem", "serve"), env=env, cwd=elsewhere) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client().chat.completions.create(model=TARGET, messages=question, temperature=0, max_tokens=20)
        assert "Paris" in reply.choices[0].message.content
        assert reply.timings["draft_n_accepted"] > 0


@pytest.mark.external
@pytest.mark.timeout(1800)
def test_a_wheel_holds_every_source_file_and_serves(clone, bin_folder, tmp_path):
    run(bin_folder / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {f"tandem/{path}" for path in sources(clone)} <= set(archive.namelist())
    assert_serves(bin_folder, wheel, tmp_path)


@pytest.mark.external
@pytest.mark.timeout(1800)
def test_an_install_from_a_git_url_serves(clone, bin_folder, tmp_path):
    assert_serves(bin_folder, f"git+{clone.as_uri()}", tmp_path)
