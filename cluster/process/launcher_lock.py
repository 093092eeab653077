"""A file lock by which a replica learns that its launcher, the `tandem serve` command, has exited.

The kernel releases the lock however the launcher ends. The lock file is next to the event log.
"""

import asyncio
import fcntl
from pathlib import Path
from typing import IO

_POLL_SECONDS = 0.5


def hold_launcher_lock(log_path: Path) -> IO[str]:
    """Take the lock. Closing the returned file releases it."""
    file = _lock_path(log_path).open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def has_launcher(log_path: Path) -> bool:
    """Return whether a launcher runs on this machine. There is none under `serve deploy`."""
    return _lock_path(log_path).exists()


async def wait_for_launcher_exit(log_path: Path) -> None:
    """Wait until the launcher has released the lock."""
    with _lock_path(log_path).open() as file:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)


def _lock_path(log_path: Path) -> Path:
    return log_path.with_name("launcher.lock")
