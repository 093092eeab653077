"""A tiny DeepSeek-V4, whose four layers are of every kind. `deepseek_maker.py` makes it."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from support import llama_cpp
from support.cache import cached
from support.tiny import Case, TinyModel

_MAKER = Path(__file__).with_name("deepseek_maker.py")


def tiny_deepseek(dialect: str = "llama.cpp") -> TinyModel:
    """`llama.cpp` is the converter's file: MXFP4 experts, and F32. `widened` is that in F32 alone, and `ds4` is in
    that engine's Q2 types. Decoding crosses the window in the second case, and a run of 128 in the third."""

    def make(folder: Path) -> None:
        subprocess.run([sys.executable, "-P", _MAKER, folder, llama_cpp.source()], check=True)

    digest = hashlib.sha256(llama_cpp.RELEASE.encode() + _MAKER.read_bytes()).hexdigest()[:12]
    folder = cached(f"deepseek-{digest}", make)
    cases = json.loads((folder / ("ds4.json" if dialect == "ds4" else "llama.cpp.json")).read_text())
    return TinyModel(folder / f"{dialect}.gguf", folder / "hf", tuple(Case(**case) for case in cases))
