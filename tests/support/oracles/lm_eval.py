"""lm-evaluation-harness, in an environment of its own that borrows this one's packages."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from support.cache import cached

RELEASE = "0.4.13"


def command() -> list[str]:
    return [str(cached(f"lm-eval-{RELEASE}", _install) / "bin/python"), "-P", "-m", "lm_eval"]


def _install(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    pip = [folder / "bin/python", "-P", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", f"lm_eval[api]=={RELEASE}", "accelerate"], check=True)
