"""guidellm, in an environment of its own that borrows this one's packages, so that torch is not downloaded again."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from support.cache import cached

RELEASE = "0.8.1"


def command() -> list[str]:
    return [str(cached(f"guidellm-{RELEASE}", _install) / "bin/python"), "-P", "-m", "guidellm"]


def _install(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "bin/python", "-P", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", f"guidellm=={RELEASE}"], check=True)
