"""Puts the heads of a Gated DeltaNet in the order that the kernels read, which is that of Qwen3.5's GGUF files.

There, the value heads take the key heads in turn. transformers and Qwen3-Next's GGUF files list each key head's value
heads together. The columns of `ssm_out` always keep their order, which `GatedDeltaNet` allows for.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.storage import StoredTensor

SIZE_KEYS = "ssm.group_count", "ssm.time_step_rank", "ssm.state_size"
# Qwen3-Next stores each of these pairs as one matrix, which lists one key head's rows of both after another's.
FUSED = {"ssm_in": ("attn_qkv", "attn_gate"), "ssm_ba": ("ssm_beta", "ssm_alpha")}


class LinearHeads(NamedTuple):
    """The values of SIZE_KEYS. `k_heads` divides `v_heads`."""

    k_heads: int
    v_heads: int
    head_dim: int

    def reordered(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        """Return what a layer's tensor becomes, under names without `blk.N.`. Most tensors stay as they are."""
        stem, _, kind = name.partition(".")
        if stem not in FUSED:
            return {name: self._in_turn(name, tensor)}
        parts = self._split(stem, tensor) if kind == "weight" else (tensor, tensor)  # Both keep the matrix's scale.
        names = (f"{each}.{kind}" for each in FUSED[stem])
        return {each: self._in_turn(each, part) for each, part in zip(names, parts, strict=True)}

    def _split(self, stem: str, tensor: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
        ratio = self.v_heads // self.k_heads
        sizes = [self.head_dim * heads for heads in (1, 1, ratio, ratio)] if stem == "ssm_in" else [ratio, ratio]
        _require_rows(tensor, rows := self.k_heads * sum(sizes))
        sections = [
            [(top + start, top + stop) for top in range(0, rows, sum(sizes))]
            for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])
        ]
        return views.take_rows(tensor, list(itertools.chain(*sections[:-1]))), views.take_rows(tensor, sections[-1])

    def _in_turn(self, name: str, tensor: StoredTensor) -> StoredTensor:
        k_heads, v_heads, head_dim = self
        if name in ("ssm_a", "ssm_dt.bias"):
            if tensor.info.shape != (v_heads,):
                raise views.ViewError(f"it has shape {list(tensor.info.shape)}, and there are {v_heads} value heads")
            return views.computed((v_heads,), lambda each: each[self._order()], tensor)
        # Each entry gives the rows that precede the value heads, and the rows of one head.
        layouts = {
            **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), (2 * k_heads * head_dim, head_dim)),
            **dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight"), (0, 1)),
            "attn_gate.weight": (0, head_dim),
        }
        if name not in layouts:
            return tensor
        first, size = layouts[name]
        _require_rows(tensor, first + v_heads * size)
        heads = [(first + head * size, first + (head + 1) * size) for head in self._order()]
        return views.take_rows(tensor, [(0, first), *heads])

    def _order(self) -> list[int]:
        k_heads, v_heads, _ = self
        return [head % k_heads * (v_heads // k_heads) + head // k_heads for head in range(v_heads)]


def _require_rows(tensor: StoredTensor, rows: int) -> None:
    if tensor.info.shape[:-1] != (rows,):
        raise views.ViewError(f"it has shape {list(tensor.info.shape)}, and the linear heads call for {rows} rows")
