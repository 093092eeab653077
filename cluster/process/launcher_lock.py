"""Tells a replica that the command which started it has gone, however it ended: Serve would keep the GPUs for ever."""

import asyncio
import fcntl
from pathlib import Path
from typing import IO

_POLL_SECONDS = 0.5


def hold_lifeline(journal: Path) -> IO[str]:
    """Closing it cuts the line, as does its holder's death."""
    file = _beside(journal).open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def has_lifeline(journal: Path) -> bool:
    """Not under `serve deploy`, nor on another machine."""
    return _beside(journal).exists()


async def lifeline_cut(journal: Path) -> None:
    """Returns when it is."""
    with _beside(journal).open() as file:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)


def _beside(journal: Path) -> Path:
    return journal.with_name("lifeline")
