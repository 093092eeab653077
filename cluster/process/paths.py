"""The user's home and cache folders. The embedded Ray gives its processes another HOME, so `~` is not enough."""

import os
from pathlib import Path

USER_HOME = "TANDEM_USER_HOME"  # This variable holds the user's real home in the embedded Ray's processes.


def user_home() -> Path:
    return Path(os.environ.get(USER_HOME) or Path.home())


def cache_folder() -> Path:
    return Path(os.environ.get("TANDEM_CACHE") or user_home() / ".cache" / "tandem").expanduser().absolute()
