"""The tokens of one forward pass."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

PAGE_TOKENS = 64
SHORT_PREFILL_TOKENS = 256  # A prefill step of at most this many tokens keeps 16-bit operands, and never pauses.
Record = TypeVar("Record", bound=Any)


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass. All tensors are int32.

    A span is one sequence's tokens in the batch, which are adjacent and in order. A slot is a running sequence's index
    in the page table and in all other per-sequence state.
    """

    positions: Tensor  # [tokens]. Padding has position -1. Its results are undefined, and it writes no state.
    slots: Tensor  # [tokens]. This is the slot of each token's sequence.
    spans: Tensor  # [sequences, 2]. Each span has its first token's index and its length, which is 0 for padding.
    page_table: Tensor  # [slots, pages]. Each entry is the KV cache page of PAGE_TOKENS positions.
    longest: int  # No span has more tokens than this.
    # Decode and verification set this. A token's result must then be bit-identical whatever else is in the batch.
    invariant: bool
    tokens: Tensor | None = field(default=None, kw_only=True)  # [tokens]. Hash routing needs these token ids.
    # float32 [tokens, layers * size], with strided rows. A model with per-layer embeddings has these.
    layer_inputs: Tensor | None = field(default=None, kw_only=True)
    # [tokens, 3]. In M-RoPE, frequency i turns by a token's coordinate i % 3 instead of its position.
    rope_positions: Tensor | None = field(default=None, kw_only=True)
    # [slots]. Without `rope_positions`, RoPE adds this to the positions of the slot's tokens.
    rope_offsets: Tensor | None = field(default=None, kw_only=True)
    # [tokens], in prefill only. In a sliding window, a token sees up to this position of its span instead of up to its
    # own. It does not decrease within a span.
    last_visible: Tensor | None = field(default=None, kw_only=True)


def to_device(record: Record, device: torch.device) -> Record:
    tensors: dict[str, Any] = {k: v.to(device) for k, v in vars(record).items() if isinstance(v, Tensor)}
    return replace(record, **tensors)
