"""Tiny MTP and DSpark drafters for the tiny DeepSeek-V4, and what transformers' modules propose with them."""

import hashlib
import json
from pathlib import Path

from support.cache import cached
from support.draft_models.drafters import Proposal
from support.models.deepseek import tiny_deepseek
from support.oracles import llama_cpp
from support.script_process import ScriptProcess

_ORACLE = Path(__file__).with_name("deepseek_drafter_oracle.py")


def deepseek_drafter(kind: str, dialect: str = "llama.cpp") -> Path:
    """Return the `mtp` or `dspark` drafter as `llama.cpp` or `ds4` stores it. Both files hold the same weights.

    The dialect `inside` gives the target's file with the MTP block in it. `release` gives the folder that the files
    were converted from, which holds the target too.
    """
    return _made() / (f"{kind}-release" if dialect == "release" else f"{kind}-{dialect}.gguf")


def reference_proposals(kind: str, tokens: list[int], extents: list[tuple[int, int]]) -> list[Proposal]:
    """Return, for each (n, k), the k greedy draft tokens after `tokens[n]`."""
    return [Proposal(*each) for each in json.loads(_oracle.call("propose", kind, tokens, extents))]


def _made() -> Path:
    target = tiny_deepseek().gguf.parent
    digest = hashlib.sha256(_ORACLE.read_bytes()).hexdigest()[:12]
    return cached(f"drafters/{target.name}-{digest}", lambda folder: _oracle.call("make", str(folder)))


_oracle = ScriptProcess(
    "DeepSeek's drafters' oracle", lambda: [_ORACLE, tiny_deepseek().gguf.parent, llama_cpp.source()]
)
