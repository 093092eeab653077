"""Compiled kernels and the results of checks, kept between starts. Anything here can be deleted."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    folder = Path(os.environ.get("TANDEM_CACHE") or "~/.cache/tandem").expanduser() / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    folder = Path(tempfile.mkdtemp(prefix="tandem-"))
    log.warning("The kernel cache is not writable, so every start compiles again. Set TANDEM_CACHE to a folder.")
    os.environ["TANDEM_CACHE"] = str(folder)
    return cache_folder()


def cached(label: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key before, or returns now. Safe when several processes start at once."""
    path = cache_folder() / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    if path.exists():
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # The driver crashes on half a binary.
            return stored[32:]
    made = make()
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(hashlib.sha256(made).digest() + made)
    os.replace(file.name, path)
    return made
