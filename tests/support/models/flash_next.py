"""A tiny Qwen3.8-Flash-Next with an MTP block. `flash_next_maker.py` makes it."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from support.cache import cached
from support.models.tiny import Case, TinyModel
from support.oracles import llama_cpp

_MAKER = Path(__file__).with_name("flash_next_maker.py")


def tiny_flash_next(file: str = "model") -> TinyModel:
    """Return the model in one of three files.

    `model` has no MTP block, and `mtp-model` has only that. `separate` has both, and keeps apart the matrices that the
    converter now merges. The folder `release`, beside `hf`, has the block too. The second case decodes across the
    indexer's budget, and the later ones start beyond it.
    """
    cases = json.loads((_folder() / "cases.json").read_text())
    return TinyModel(_folder() / f"{file}.gguf", _folder() / "hf", tuple(Case(**case) for case in cases))


def mtp_drafts() -> list[list[dict]]:
    """Return, for the first three cases, transformers' draft after each generated token."""
    return json.loads((_folder() / "drafts.json").read_text())


def _folder() -> Path:
    def make(folder: Path) -> None:
        subprocess.run([sys.executable, "-P", _MAKER, folder, llama_cpp.source()], check=True)

    digest = hashlib.sha256(llama_cpp.RELEASE.encode() + _MAKER.read_bytes()).hexdigest()[:12]
    return cached(f"flash-next-{digest}", make)
