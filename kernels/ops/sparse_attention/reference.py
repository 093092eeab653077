"""Sparse attention in plain torch. The CPU backend runs this too.

The loops take one token at a time, because torch's summation order depends on the shape.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.norm.reference import rms_norm
from tandem.kernels.ops.sparse_attention.interface import (
    BLOCK_TOKENS,
    PAGE_BLOCKS,
    Indexer,
    IndexerState,
    SparseAttentionOps,
)


class ReferenceSparseAttention(SparseAttentionOps):
    def store_block_keys(self, projected: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        size, ring = indexer.size, state.raw_keys.shape[1]
        offsets = 0 if batch.rope_offsets is None else batch.rope_offsets[batch.slots.long()]
        plain = (batch.positions + offsets)[:, None].expand(-1, 3)
        rotary = (plain if batch.rope_positions is None else batch.rope_positions).float()
        queries = torch.zeros(len(projected), indexer.heads, size)
        for row, slot, position in _real_tokens(batch):
            queries[row] = _rotated(projected[row, :-size].view(-1, size), indexer.query_norm, rotary[row], indexer)
            state.raw_keys[slot, position % ring, : size + 3] = torch.cat([projected[row, -size:], rotary[row]])
            if (position + 1) % BLOCK_TOKENS == 0:
                raw = state.raw_keys[slot, torch.arange(position + 1 - BLOCK_TOKENS, position + 1) % ring]
                key = _rotated(raw[:, :size].mean(0), indexer.key_norm, raw[0, size:], indexer)
                page = batch.page_table[slot, position // PAGE_TOKENS]
                state.keys[page, position % PAGE_TOKENS // BLOCK_TOKENS] = key.to(state.keys.dtype)
        return queries.flatten(1)

    def select_blocks(self, queries: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        selected = torch.zeros(len(queries), indexer.top_k, dtype=torch.int32)
        for row, slot, position in _real_tokens(batch):
            if (blocks := (position + 1) // BLOCK_TOKENS) > indexer.top_k:
                scores = block_scores(queries[row], state.keys, batch.page_table[slot], blocks)
                selected[row] = scores.argsort(descending=True, stable=True)[: indexer.top_k].sort().values
        return selected

    def sparse_attention(self, q: Tensor, cache: Tensor, selected: Tensor, batch: Batch, scale: float) -> Tensor:
        out = torch.zeros_like(q)
        for row, slot, position in _real_tokens(batch):
            seen = torch.arange(position + 1)
            if (blocks := (position + 1) // BLOCK_TOKENS) > selected.shape[1]:
                chosen = selected[row, :, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)
                seen = torch.cat([chosen.flatten(), seen[blocks * BLOCK_TOKENS :]])
            keys, values = _entries(cache, batch.page_table[slot, seen // PAGE_TOKENS], seen % PAGE_TOKENS)
            scores = q[row].clone().view(len(keys), -1, keys.shape[2]) @ keys.mT
            out[row] = ((scores * scale).softmax(2) @ values).flatten()
        return out


def block_scores(queries: Tensor, keys: Tensor, pages: Tensor, blocks: int) -> Tensor:
    """Return one token's scores for the first blocks of the sequence that has these pages."""
    held = keys[pages[: -(-blocks // PAGE_BLOCKS)]].flatten(0, 1)[:blocks].float()
    return (queries.float().clone().view(-1, keys.shape[2]) @ held.T).relu().sum(0)


def _real_tokens(batch: Batch) -> Iterator[tuple[int, int, int]]:
    places = enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True))
    return ((row, slot, position) for row, (slot, position) in places if position >= 0)


def _rotated(x: Tensor, norm: Tensor, rotary: Tensor, indexer: Indexer) -> Tensor:
    x, pairs = rms_norm(x, indexer.epsilon) * norm, len(indexer.inv_freq)
    angles = (rotary[torch.arange(pairs) % 3] * indexer.inv_freq).double()
    cos, sin = (angles.cos() * indexer.rope_scale).float(), (angles.sin() * indexer.rope_scale).float()
    a, b, rest = x.split([pairs, pairs, indexer.size - 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _entries(cache: Tensor, pages: Tensor, places: Tensor) -> Tensor:
    """Return these tokens' keys and values as float32 [2, KV heads, tokens, head size]."""
    if kv_cache.type_of(cache).quantised:
        distinct, pages = pages.unique(return_inverse=True)
        cache = kv_cache.read(cache[distinct])
    return cache[pages, :, :, places].permute(1, 2, 0, 3).float().contiguous()
