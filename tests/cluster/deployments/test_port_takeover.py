"""A new replica takes over the HTTP port from its predecessor."""

import signal
import subprocess
import sys

import msgspec
import psutil
import pytest

from support.servers.server import living
from tandem.cluster.deployments.ports import take_over

ADDRESS = "127.0.0.1", 8000


@pytest.fixture
def owner():
    with psutil.Popen(
        [sys.executable, "-c", "import time; input(); time.sleep(0.3)"], stdin=subprocess.PIPE
    ) as process:
        yield process
        if living([process]):
            process.kill()


def store_with(owner, stop_seconds, age=0):
    return {repr(ADDRESS): msgspec.json.encode((owner.pid, owner.create_time() - age, stop_seconds))}


def test_an_owner_that_drains_is_waited_for(owner):
    owner.stdin.write(b"\n")
    owner.stdin.flush()
    take_over(store := store_with(owner, 300), ADDRESS, 7.0)
    assert owner.wait(0) == 0
    assert store == store_with(psutil.Process(), 7.0)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_owner_that_is_frozen_or_late_is_killed(owner, is_frozen):
    if is_frozen:
        owner.suspend()
    take_over(store_with(owner, 3600 if is_frozen else 0.1), ADDRESS, 7)
    assert owner.wait(0) == -signal.SIGKILL


def test_a_later_process_with_the_same_pid_is_left_alone(owner):
    take_over(store_with(owner, 0, age=60), ADDRESS, 7)
    assert living([owner])
