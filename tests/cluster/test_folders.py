"""Every folder that Tandem creates has mode 700."""

import os

import pytest

from tandem.cluster import local_ray
from tandem.cluster.cli.doctor import machine
from tandem.kernels.runtime.cache import cache_folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path / "cache" / "tandem"))
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / ".ray" / "token"))
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize("make", [cache_folder, machine._cache, local_ray.confine])
def test_new_folders_and_their_parents_are_private(tmp_path, make):
    make()
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*") if each.is_dir()} == {0o700}


def test_an_existing_kernel_cache_is_made_private_but_its_parent_is_unchanged(tmp_path):
    (tmp_path / "cache" / "tandem" / "kernels").mkdir(parents=True)
    assert [each.stat().st_mode & 0o777 for each in (cache_folder(), cache_folder().parent)] == [0o700, 0o777]
