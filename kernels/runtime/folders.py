"""Makes folders that only their owner can enter."""

from contextlib import suppress
from pathlib import Path


def make_private(folder: Path) -> None:
    """Create the folder and its missing parents with mode 700. `Path.mkdir` gives parents the default mode."""
    for each in [*reversed(folder.parents), folder]:
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)


def keep_private(folder: Path) -> None:
    """Create the folder, or close an existing one to other users. Use this only on Tandem's own folders."""
    make_private(folder)
    with suppress(OSError):  # The folder may be read-only, or another user's.
        folder.chmod(folder.stat().st_mode & 0o700)
