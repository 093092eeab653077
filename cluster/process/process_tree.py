"""Finds and kills the processes that Tandem has started."""

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

_EXIT_SECONDS = 20


def is_alive(process: psutil.Process) -> bool:
    """Return whether the process runs. A zombie counts if it still has threads, which may hold a GPU or a port."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def with_descendants(parents: Collection[psutil.Process]) -> set[psutil.Process]:
    found = set(parents)
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            found.update(parent.children(recursive=True))
    return found


def kill_all(processes: Collection[psutil.Process]) -> None:
    """Kill the processes and wait until they have exited, so that their ports and GPU memory are free."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
