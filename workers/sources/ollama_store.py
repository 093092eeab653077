"""Finds a model's manifest in Ollama's store on this machine, by the name that `ollama run` takes."""

import difflib
import glob
import os
import re
from pathlib import Path

from tandem.workers.checkpoint.base import CheckpointError

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
# The Linux installer's service, and the packages of Linux distributions, have stores of their own.
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?", re.ASCII
)
_LISTED = 12


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen)).absolute()]
    return [Path(os.path.expanduser("~/.ollama/models")), *map(Path, _SERVICE_STORES)]


def find(name: str) -> Path | None:
    """As in Ollama, letter case does not matter."""
    if not (match := _NAME.fullmatch(name)):
        return None
    wanted = match["host"] or _HOST, match["namespace"] or _NAMESPACE, match["model"], match["tag"] or _TAG
    found = [path for path in _manifests() if "/".join(path.parts[-4:]).lower() == "/".join(wanted).lower()]
    return next((path for path in found if path.parts[-4:] == wanted), found[0] if found else None)


def not_found(name: str) -> CheckpointError | None:
    """Return the error for a name that is more likely a model of Ollama's than a path."""
    if not (match := _NAME.fullmatch(name)):
        return None
    names = sorted(set(map(_shortest_name, _manifests())))
    close = [each for each in names if each.lower().startswith(f"{match['model'].lower()}:")]
    close = close or difflib.get_close_matches(name if match["tag"] else f"{name}:{_TAG}", names, cutoff=0.85)
    if not match["tag"] and not close:
        return None
    if names:
        cause = f"Ollama's store has no such model; it has {', '.join((close or names)[:_LISTED])}"
    else:
        cause = f"no Ollama model can be read in {', '.join(map(str, stores()))}. OLLAMA_MODELS names another store"
    return CheckpointError(f"{name}: no such file or folder, and {cause}")


def _manifests() -> list[Path]:
    patterns = (f"{glob.escape(str(store))}/manifests/*/*/*/*" for store in stores())
    return [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.isfile(path)]


def _shortest_name(manifest: Path) -> str:
    name = f"{'/'.join(manifest.parts[-4:-1])}:{manifest.name}"
    return name.removeprefix(f"{_HOST}/{_NAMESPACE}/").removeprefix(f"{_HOST}/")
