"""Tiny folders that the quantisers' libraries wrote, and what transformers computes with the weights they decode."""

import hashlib
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.cache import cached
from support.models.tiny import Case
from support.script_process import ScriptProcess

# Their own requirements would replace our torch and transformers, so only what they import is installed.
_PACKAGES = {
    "transformers": "",
    "llmcompressor": "llmcompressor==0.15.0 compressed-tensors==0.20.1 loguru==0.8.0 accelerate==1.16.0 pillow==13.0.0",
    "ct012": "compressed-tensors==0.12.2 loguru==0.8.0",  # Later versions dropped actorder "group".
    "modelopt": "nvidia-modelopt==0.49.0 accelerate==1.16.0 omegaconf==2.4.0 antlr4-python3-runtime==4.9.3 pulp==3.3.2",
    "gptqmodel": """gptqmodel==7.7.0 accelerate==1.16.0 defuser==0.0.28 device-smi==0.5.7 dill==0.4.1 logbar==0.4.15
        pillow==13.0.0 pypcre==0.6.4 threadpoolctl==3.8.0 tokenicer==0.0.14 torchao==0.18.0""",
    "autoawq": "autoawq==0.2.9 accelerate==1.16.0",
}
_MAKER = Path(__file__).with_name("quantised_maker.py")


@dataclass(frozen=True)
class QuantisedFolder:
    hf: Path
    decoded: Path  # This is a float32 folder of the weights that the library reads from `hf`.
    cases: tuple[Case, ...]


def quantised_folder(scheme: str, source: str | Path = "qwen3", name: str = "") -> QuantisedFolder:
    """`scheme` is a library and one of its settings in `quantised_maker.py`, such as "autoawq:g128".

    `source` is a tiny model's family, or the folder of a real model called `name`, whose decoded copy is not kept.
    """
    library, setting = scheme.split(":")
    digest = hashlib.sha256(_MAKER.read_bytes()).hexdigest()[:12]
    folder = cached(
        f"quantised-folders-{digest}/{name or source}-{library}-{setting}",
        lambda folder: _makers[library].call(setting, str(source), str(folder)),
    )
    cases = json.loads((folder / "cases.json").read_text())
    return QuantisedFolder(folder / "hf", folder / "decoded", tuple(Case(**case) for case in cases))


def _installed(library: str) -> Path:
    def install(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-compile", "--no-build-isolation"]
        if packages := _PACKAGES[library].split():
            subprocess.run([*pip, "--target", folder, *packages], check=True, cwd=folder)

    return cached(f"{library}-{hashlib.sha256(_PACKAGES[library].encode()).hexdigest()[:8]}", install)


_makers = {name: ScriptProcess(name, lambda name=name: [_MAKER, name, _installed(name)]) for name in _PACKAGES}
