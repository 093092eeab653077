"""A tiny DeepSeek-V4, whose four layers are of every kind. `deepseek_maker.py` makes it."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from support.cache import cached
from support.models.tiny import Case, TinyModel
from support.oracles import llama_cpp

_MAKER = Path(__file__).with_name("deepseek_maker.py")


def tiny_deepseek(dialect: str = "llama.cpp") -> TinyModel:
    """Return the model in one of three files.

    `llama.cpp` is the converter's file, with MXFP4 experts and F32 elsewhere. `widened` has the same values in F32, and
    `ds4` has that engine's Q2 types. The second case decodes across the window's edge, and the third across the end of
    a compressed span of 128 tokens.
    """

    def make(folder: Path) -> None:
        subprocess.run([sys.executable, "-P", _MAKER, folder, llama_cpp.source()], check=True)

    digest = hashlib.sha256(llama_cpp.RELEASE.encode() + _MAKER.read_bytes()).hexdigest()[:12]
    folder = cached(f"deepseek-{digest}", make)
    cases = json.loads((folder / ("ds4.json" if dialect == "ds4" else "llama.cpp.json")).read_text())
    return TinyModel(folder / f"{dialect}.gguf", folder / "hf", tuple(Case(**case) for case in cases))
