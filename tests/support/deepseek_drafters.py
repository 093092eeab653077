"""Tiny MTP and DSpark drafters for the tiny DeepSeek-V4, and what transformers' modules propose with them."""

import hashlib
import json
from pathlib import Path

from support import llama_cpp
from support.cache import cached
from support.deepseek import tiny_deepseek
from support.drafters import Proposal
from support.orders import Taker

_ORACLE = Path(__file__).with_name("deepseek_drafter_oracle.py")


def deepseek_drafter(kind: str, dialect: str = "llama.cpp") -> Path:
    """`mtp` or `dspark`. The dialects hold the same weights. MTP's `inside` is the target's file with the block."""
    return _made() / f"{kind}-{dialect}.gguf"


def reference_proposals(kind: str, tokens: list[int], asks: list[tuple[int, int]]) -> list[Proposal]:
    """For each (n, k), the k greedy drafts that follow the anchor `tokens[n]`."""
    return [Proposal(*each) for each in json.loads(_oracle.order("propose", kind, tokens, asks))]


def _made() -> Path:
    target = tiny_deepseek().gguf.parent
    digest = hashlib.sha256(_ORACLE.read_bytes()).hexdigest()[:12]
    return cached(f"drafters/{target.name}-{digest}", lambda folder: _oracle.order("make", str(folder)))


_oracle = Taker("DeepSeek's drafters' oracle", lambda: [_ORACLE, tiny_deepseek().gguf.parent, llama_cpp.source()])
