"""Latent attention in plain torch. The CPU backend runs this too.

It takes one token at a time, so a token's result is the same in any batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.latent.interface import Compressor, LatentOps, LatentParams, LatentState
from tandem.kernels.ops.norm.reference import rms_norm


class _Token(NamedTuple):
    row: int  # This is the token's index in the batch.
    position: int
    slot: int
    span: range  # These are the indices of its span's tokens.


class ReferenceLatent(LatentOps):
    def store_latent(
        self, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        for_queries, own, inputs, _ = projected.split(list(latent.sections), 1)
        normed, entries = torch.zeros(for_queries.shape), torch.zeros(own.shape, dtype=state.window.dtype)
        for token in _tokens(batch):
            normed[token.row] = rms_norm(for_queries[token.row], latent.epsilon) * latent.query_norm
            entries[token.row] = _rope(rms_norm(own[token.row], latent.epsilon) * latent.norm, latent, token.position)
            if not latent.compressors or (token.position + 1) % (ratio := latent.compressors[0].ratio):
                continue
            recent = _recent(token, latent.compressors[0].span, inputs, state.inputs)
            parts = recent.split([each.inputs for each in latent.compressors], 1)
            for compressor, part, pooled in zip(latent.compressors, parts, state.pooled, strict=True):
                entry = rms_norm(_pool(part, compressor), latent.epsilon) * compressor.norm
                place = _places(torch.tensor(token.position // ratio), ratio, batch.page_table[token.slot])
                pooled[place] = _rope(entry, latent, token.position + 1 - ratio).to(pooled.dtype)
        _write_ring(inputs, state.inputs, batch)
        return normed, entries

    def index_top_k(
        self, queries: Tensor, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        selected, ratio = torch.zeros(len(queries), latent.index_topk, dtype=torch.int32), latent.compressors[0].ratio
        for token in _tokens(batch):
            if (count := (token.position + 1) // ratio) > latent.index_topk:
                keys = state.pooled[1][_places(torch.arange(count), ratio, batch.page_table[token.slot])].float()
                heads = queries[token.row, latent.heads * latent.size :].view(latent.index_heads, -1)
                matches = (keys @ _rope(heads, latent, token.position).T).relu()
                scores = (matches * projected[token.row, -latent.index_heads :]).sum(1)
                selected[token.row] = scores.argsort(descending=True, stable=True)[: latent.index_topk].sort().values
        return selected

    def latent_attention(
        self, q: Tensor, kv: Tensor, indices: Tensor | None, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        out = torch.zeros(latent.groups, len(q), latent.heads // latent.groups * latent.size)
        for token in _tokens(batch):
            after = 0 if latent.causal else token.span.stop - 1 - token.row
            last = token._replace(row=token.row + after, position=token.position + after)
            seen = _recent(last, latent.window + (0 if latent.causal else len(token.span)), kv, state.window)
            if latent.compressors:
                ratio = latent.compressors[0].ratio
                count = (token.position + 1) // ratio
                wanted = torch.arange(count) if indices is None or count <= latent.index_topk else indices[token.row]
                seen = torch.cat([seen, state.pooled[0][_places(wanted.long(), ratio, batch.page_table[token.slot])]])
            heads, seen = q[token.row, : latent.heads * latent.size].view(latent.heads, -1), seen.float()
            scores = _rope(rms_norm(heads, latent.epsilon), latent, token.position) @ seen.T * latent.size**-0.5
            probs = torch.cat([scores, latent.sinks[:, None]], 1).softmax(1)[:, :-1]
            out[:, token.row] = _rope(probs @ seen, latent, -token.position).view(latent.groups, -1)
        if latent.causal:
            _write_ring(kv, state.window, batch)
        return out

    def store_window(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        _write_ring(entries, state.window, batch)


def _tokens(batch: Batch) -> Iterator[_Token]:
    positions, slots = batch.positions.tolist(), batch.slots.tolist()
    for first, count in batch.spans.tolist():
        span = range(first, first + count)
        yield from (_Token(row, positions[row], slots[row], span) for row in span if positions[row] >= 0)


def _recent(token: _Token, count: int, rows: Tensor, rings: Tensor) -> Tensor:
    """Return the rows of the `count` positions that end at this token, from the ring and then from its own span."""
    own = rows[max(token.span.start, token.row + 1 - count) : token.row + 1]
    earlier = torch.arange(max(0, token.position + 1 - count), token.position + 1 - len(own))
    return torch.cat([rings[token.slot, earlier % rings.shape[1]], own])


def _write_ring(rows: Tensor, rings: Tensor, batch: Batch) -> None:
    for token in _tokens(batch) if rings.numel() else ():
        rings[token.slot, token.position % rings.shape[1]] = rows[token.row]


def _pool(inputs: Tensor, compressor: Compressor) -> Tensor:
    ratio, size = compressor.ratio, len(compressor.norm)
    values, logits = inputs.chunk(2, 1)
    logits = logits + compressor.offsets.repeat(len(inputs) // ratio, 1)
    values, logits = (torch.cat([each[:-ratio, :size], each[-ratio:, -size:]]) for each in (values, logits))
    return (values * logits.softmax(0)).sum(0)


def _places(entries: Tensor, ratio: int, pages: Tensor) -> tuple[Tensor, Tensor]:
    last = (entries + 1) * ratio - 1
    return pages[last // PAGE_TOKENS].long(), last % PAGE_TOKENS // ratio


def _rope(x: Tensor, latent: LatentParams, position: int) -> Tensor:
    angles, still = (position * latent.inv_freq).double(), x.shape[-1] - 2 * len(latent.inv_freq)
    cos, sin, a, b = angles.cos().float(), angles.sin().float(), x[..., still::2], x[..., still + 1 :: 2]
    return torch.cat([x[..., :still], torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)], -1)
