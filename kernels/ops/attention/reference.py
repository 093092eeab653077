"""RoPE and paged attention in plain torch."""

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import AttentionMask, AttentionOps, AttentionParams
from tandem.kernels.ops.norm.reference import rms_norm


class ReferenceAttention(AttentionOps):
    def rope_and_cache(self, qkv: Tensor, heads: AttentionParams, cache: Tensor, batch: Batch) -> Tensor:
        if heads.bias is not None:
            qkv = qkv + heads.bias
        projected = qkv.view(len(qkv), heads.width // heads.head_dim, heads.head_dim)
        queries, keys = projected[:, : heads.num_heads], projected[:, heads.num_heads :][:, : heads.num_kv_heads]
        rotary = _rotary_positions(batch, len(heads.inv_freq))
        queries = _rope(queries, heads.query_norm, heads, rotary)
        if not heads.num_kv_heads:
            return queries.flatten(1)
        values = projected[:, -heads.num_kv_heads :]
        if heads.value_mode != "plain":
            values = rms_norm(values, heads.epsilon)
        keys = _rope(keys, heads.key_norm, heads, rotary)
        real = batch.positions >= 0
        positions = batch.positions[real].long()
        pages = batch.page_table[batch.slots[real].long(), positions // PAGE_TOKENS].long()
        kv_cache.write(cache, pages, positions % PAGE_TOKENS, torch.stack([keys, values], 1)[real])
        return queries.flatten(1)

    def paged_attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, mask: AttentionMask, sinks: Tensor | None = None
    ) -> Tensor:
        out, last_visible = torch.zeros_like(q), mask.last_visible(batch)
        for first, count in batch.spans.tolist():
            together = 1 if batch.invariant else max(count, 1)
            for row in range(first, first + count, together):
                rows = slice(row, row + together)
                pages, own = batch.page_table[int(batch.slots[row])], batch.positions[rows]
                lowest = ((own + 1 - mask.window) * bool(mask.window)).clamp(min=mask.first)
                highest = own if mask.causal else batch.positions[first + count - 1].expand_as(own)
                highest = highest if last_visible is None else last_visible[rows]
                out[rows] = _attend(q[rows], cache, pages, lowest, highest, scale, sinks)
        return out


def _rotary_positions(batch: Batch, pairs: int) -> Tensor:
    """Return the position that each token has for each frequency, as [tokens, `pairs` or 1]."""
    if batch.rope_positions is not None:
        return batch.rope_positions[:, torch.arange(pairs) % 3]
    offsets = 0 if batch.rope_offsets is None else batch.rope_offsets[batch.slots.long()]
    return (batch.positions + offsets)[:, None]


def _rope(x: Tensor, norm: Tensor | None, heads: AttentionParams, positions: Tensor) -> Tensor:
    x = x.clone() if norm is None else rms_norm(x, heads.epsilon) * norm
    pairs = len(heads.inv_freq)
    angles = (positions[:, None] * heads.inv_freq).double()
    cos, sin = (angles.cos() * heads.rope_scale).float(), (angles.sin() * heads.rope_scale).float()
    if heads.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def _attend(
    queries: Tensor, cache: Tensor, pages: Tensor, lowest: Tensor, highest: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    length = int(highest[-1]) + 1
    held = kv_cache.read(cache[pages[: -(-length // PAGE_TOKENS)].long()])
    keys, values = held.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length].contiguous()
    grouped = queries.clone().view(len(queries), len(keys), -1, held.shape[-1])
    scores = torch.einsum("rkgd,knd->kgrn", grouped, keys) * scale
    positions = torch.arange(length)
    scores.masked_fill_((positions < lowest[:, None]) | (positions > highest[:, None]), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(len(keys), -1, 1, 1).expand(-1, -1, len(queries), 1)], -1)
    return torch.einsum("kgrn,knd->rkgd", scores.softmax(-1)[..., :length], values).flatten(1)
