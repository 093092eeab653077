"""Gives the whole run the embedded cluster's environment, so that Ray stays on loopback however a test starts it."""

import functools
import os
import shutil

import pytest

from tandem.cluster import local_ray
from tandem.cluster.process import paths


def pytest_configure(config):
    home = local_ray.make_folder()
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    cache = paths.user_home() / ".cache"
    cache.mkdir(exist_ok=True)
    (home / ".cache").symlink_to(cache)
    os.environ.update(local_ray.own_home(home), RAY_AUTH_TOKEN_PATH=str(home / "token"))
    # To the code under test, this is the user's home.
    del os.environ[paths.USER_HOME]
    local_ray.confine()
    os.environ["TANDEM_DRAFT_DEADLINE"] = "120"  # Drafts then arrive in time even on a busy machine.
    os.environ.setdefault("TANDEM_TUNE", "0")
    os.environ["USE_HUB_KERNELS"] = "0"  # Beside a GPU, transformers would download kernels instead of using torch.
    # On a shared machine, torch's threads spin while they wait for each other, which slows small operations.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@functools.cache
def _has_gpu():
    import torch

    return torch.cuda.is_available()
