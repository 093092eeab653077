"""Tiny random drafters from llama.cpp's converter, and what their authors' code proposes with them.

Variant 0 of each kind borrows the target's embedding and head, and has widths that K-quants fit.

| kind    | 0                            | 1                                   | 2                                     |
|---------|------------------------------|-------------------------------------|---------------------------------------|
| dflash  | window of 80, not causal     | a sliding and a full layer, causal  | as 1, only the sliding layer causal   |
| dflash2 | likewise                     | full attention, other kernel sizes  | scaled embedding and logits, softcap  |
| dspark  | likewise; drafts from row 0  | speculators' layout, own embedding, |                                       |
|         |                              | reduced head; drafts from row 1     |                                       |
| eagle3  | SpecForge's layout           | speculators' layout, own embedding, | default aux layers, reduced head,     |
|         |                              | reduced head, norm_before_residual  | norm_before_fc                        |
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from support.cache import cached
from support.models.tiny import TinyModel
from support.oracles import llama_cpp
from support.script_process import ScriptProcess

KINDS = ("dflash", "dflash2", "dspark", "eagle3")
VARIANTS = {"dflash": 3, "dflash2": 3, "dspark": 2, "eagle3": 3}

_PACKAGES = ("dflash==0.1.0", "speculators==0.9.0")
_MAKER, _ORACLE = (Path(__file__).with_name(f"drafter_{job}.py") for job in ("maker", "oracle"))


@dataclass(frozen=True)
class TinyDrafter:
    gguf: Path  # F32, from llama.cpp's converter
    hf: Path
    block_size: int | None  # EAGLE-3 has none


@dataclass(frozen=True)
class Proposal:
    tokens: list[int]
    gap: float  # the least change in a logit that could alter a token


def tiny_drafter(kind: str, target: TinyModel, variant: int = 0) -> TinyDrafter:
    """Return a drafter for the target. Its files are shared between tests, so copy them before changing them."""
    if variant not in range(VARIANTS.get(kind, 0)):
        raise ValueError(f"there is no variant {variant} of {kind!r}; the counts are {VARIANTS}")
    folder = _made(f"{kind}-{variant}", target, "drafter", kind, variant)
    config = json.loads((folder / "hf/config.json").read_text())
    return TinyDrafter(
        folder / "model.gguf", folder / "hf", (config | config.get("dflash_config", {})).get("block_size")
    )


def with_mtp(target: TinyModel) -> TinyModel:
    """Return a Qwen3.5 model with the same weights and cases, and a random MTP block."""
    folder = _made("mtp", target, "mtp")
    return replace(target, gguf=folder / "model.gguf", hf=folder / "hf")


def tiny_assistant(target: TinyModel) -> TinyDrafter:
    """Return an assistant drafter for a Gemma 4 model."""
    digest = hashlib.sha256(_MAKER.with_name("assistant_maker.py").read_bytes()).hexdigest()[:8]
    folder = _made(f"assistant-{digest}", target, "assistant")
    return TinyDrafter(folder / "model.gguf", folder / "hf", None)


def reference_proposals(
    drafter: TinyDrafter | TinyModel,
    target: TinyModel,
    tokens: Sequence[int],
    extents: Sequence[tuple[int, int]],
    *,
    window: int | None = None,
) -> list[Proposal]:
    """Return, for each (n, k), the k greedy draft tokens after `tokens[n]`, once the target has run `tokens[:n]`.

    Rows and positions are llama.cpp's. With x the tokens:

    - DFlash, DFlash2 and DSpark run x[n] and k masks at positions n to n + k, whatever the block size, and
      read rows 1 to k. So where attention is not causal, every draft depends on k. DSpark with `sample_from_anchor`
      runs k rows in all, and reads them all. Its confidence head cuts nothing.
    - EAGLE-3 puts x[p + 1] with the aux hidden states of position p at position p, for p < n. No entry has zeros.
    - MTP puts x[p] with the target's final normed state of position p - 1 at position p, for p <= n.
      Position 0 does have an entry: x[0] with a zero state.
    - Gemma's assistant makes every draft at position n, over the target's keys and values of the positions before.

    The last entry gives the first draft. Each draft then takes the next position, with the state that produced it.
    A key is visible while query - key < window; `window` narrows the drafter's own.
    """
    pairs = [[int(n), int(k)] for n, k in extents]
    if wrong := [(n, k) for n, k in pairs if not (0 < n < len(tokens) and k > 0)]:
        raise ValueError(f"{len(tokens)} tokens cannot answer {wrong}")
    replies = _call("propose", str(drafter.hf), str(target.hf), list(map(int, tokens)), pairs, window)
    return [Proposal(*reply) for reply in replies]


def _made(name: str, target: TinyModel, *arguments: object) -> Path:
    # `support.models.tiny.quantised` names its copies after the last folder, so that alone must tell files apart.
    sources = [llama_cpp.RELEASE.encode(), "/".join(target.gguf.parts[-3:]).encode(), _MAKER.read_bytes()]
    name = f"drafters/{target.gguf.parent.name}-{name}-{hashlib.sha256(b''.join(sources)).hexdigest()[:12]}"
    return cached(name, lambda folder: _call(*arguments, str(target.gguf.parent), str(folder)))


def _call(*arguments: object) -> Any:
    return json.loads(_oracle.call(*arguments))


def _packages() -> Path:
    def install(folder: Path) -> None:
        # Their requirements are those of training, and would replace our transformers.
        pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, *_PACKAGES], check=True, cwd=folder)

    return cached("-".join(_PACKAGES).replace("==", "-"), install)


_oracle = ScriptProcess("the drafters' oracle", lambda: [_ORACLE, llama_cpp.source(), _packages()])
