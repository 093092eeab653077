"""The kernel cache keeps compiled kernels, passed checks and tuned configs between starts. It is safe to delete."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tandem.kernels.runtime.folders import keep_private

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    folder = Path(os.environ.get("TANDEM_CACHE") or "~/.cache/tandem").expanduser() / "kernels"
    try:
        keep_private(folder)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    folder = Path(tempfile.mkdtemp(prefix="tandem-"))
    log.warning("The kernel cache is not writable, so every start compiles again. Set TANDEM_CACHE to a folder.")
    os.environ["TANDEM_CACHE"] = str(folder)
    return cache_folder()


def cached(label: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return the value stored under this key, or make and store it. Several processes may call this at once."""
    made = stored(label, key)
    if made is None:
        made = make()
        _write(_path(label, key), made)
    return made


def stored(label: str, key: str) -> bytes | None:
    try:
        content = _path(label, key).read_bytes()
    except FileNotFoundError:
        return None
    whole = hashlib.sha256(content[32:]).digest() == content[:32]  # The driver crashes on a truncated binary.
    return content[32:] if whole else None


def store(label: str, key: str, value: bytes) -> None:
    """Store the value, unless the key already has one."""
    with locked(label):
        cached(label, key, lambda: value)


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Hold a lock against every process that shares the cache. The lock is released if its holder dies."""
    with open(cache_folder() / f"{name}.lock", "w") as file:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def tuning_seconds() -> float:
    """Return how long a first start may time kernels. At 0, every optional kernel is off."""
    text = os.environ.get("TANDEM_TUNE") or "30"
    if not (text.isascii() and text.isdigit() and len(text) < 6):
        raise ValueError(f"TANDEM_TUNE must be a whole number of seconds, or 0 for no tuning, not {text!r}")
    return float(text)


def _path(label: str, key: str) -> Path:
    return cache_folder() / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def _write(path: Path, value: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(hashlib.sha256(value).digest() + value)
    os.replace(file.name, path)
