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


class _Row(NamedTuple):
    line: int  # its place in the batch
    position: int
    slot: int
    run: range  # the lines of its run


class ReferenceLatent(LatentOps):
    def store_latent(
        self, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        for_queries, own, inputs, _ = projected.split(list(latent.sections), 1)
        normed, entries = torch.zeros(for_queries.shape), torch.zeros(own.shape, dtype=state.window.dtype)
        for row in _rows(batch):
            normed[row.line] = rms_norm(for_queries[row.line], latent.epsilon) * latent.query_norm
            entries[row.line] = _turn(rms_norm(own[row.line], latent.epsilon) * latent.norm, latent, row.position)
            if not latent.compressors or (row.position + 1) % (ratio := latent.compressors[0].ratio):
                continue
            recent = _recent(row, latent.compressors[0].span, inputs, state.inputs)
            parts = recent.split([each.inputs for each in latent.compressors], 1)
            for compressor, part, pooled in zip(latent.compressors, parts, state.pooled, strict=True):
                entry = rms_norm(_pool(part, compressor), latent.epsilon) * compressor.norm
                place = _places(torch.tensor(row.position // ratio), ratio, batch.page_table[row.slot])
                pooled[place] = _turn(entry, latent, row.position + 1 - ratio).to(pooled.dtype)
        _write_ring(inputs, state.inputs, batch)
        return normed, entries

    def index_top_k(
        self, queries: Tensor, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        selected, ratio = torch.zeros(len(queries), latent.index_topk, dtype=torch.int32), latent.compressors[0].ratio
        for row in _rows(batch):
            if (count := (row.position + 1) // ratio) > latent.index_topk:
                index = state.pooled[1][_places(torch.arange(count), ratio, batch.page_table[row.slot])].float()
                heads = queries[row.line, latent.heads * latent.size :].view(latent.index_heads, -1)
                matches = (index @ _turn(heads, latent, row.position).T).relu()
                scores = (matches * projected[row.line, -latent.index_heads :]).sum(1)
                selected[row.line] = scores.argsort(descending=True, stable=True)[: latent.index_topk].sort().values
        return selected

    def latent_attention(
        self,
        queries: Tensor,
        entries: Tensor,
        selected: Tensor | None,
        latent: LatentParams,
        state: LatentState,
        batch: Batch,
    ) -> Tensor:
        out = torch.zeros(latent.groups, len(queries), latent.heads // latent.groups * latent.size)
        for row in _rows(batch):
            after = 0 if latent.causal else row.run.stop - 1 - row.line
            last = row._replace(line=row.line + after, position=row.position + after)
            seen = _recent(last, latent.window + (0 if latent.causal else len(row.run)), entries, state.window)
            if latent.compressors:
                ratio = latent.compressors[0].ratio
                count = (row.position + 1) // ratio
                wanted = torch.arange(count) if selected is None or count <= latent.index_topk else selected[row.line]
                seen = torch.cat([seen, state.pooled[0][_places(wanted.long(), ratio, batch.page_table[row.slot])]])
            heads, seen = queries[row.line, : latent.heads * latent.size].view(latent.heads, -1), seen.float()
            scores = _turn(rms_norm(heads, latent.epsilon), latent, row.position) @ seen.T * latent.size**-0.5
            chances = torch.cat([scores, latent.sinks[:, None]], 1).softmax(1)[:, :-1]
            out[:, row.line] = _turn(chances @ seen, latent, -row.position).view(latent.groups, -1)
        if latent.causal:
            _write_ring(entries, state.window, batch)
        return out

    def store_window(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        _write_ring(entries, state.window, batch)


def _rows(batch: Batch) -> Iterator[_Row]:
    positions, slots = batch.positions.tolist(), batch.slots.tolist()
    for first, count in batch.spans.tolist():
        run = range(first, first + count)
        yield from (_Row(line, positions[line], slots[line], run) for line in run if positions[line] >= 0)


def _recent(row: _Row, count: int, lines: Tensor, rings: Tensor) -> Tensor:
    """Those of the last `count` positions, up to the row's: from before its run, and then the run's own."""
    own = lines[max(row.run.start, row.line + 1 - count) : row.line + 1]
    earlier = torch.arange(max(0, row.position + 1 - count), row.position + 1 - len(own))
    return torch.cat([rings[row.slot, earlier % rings.shape[1]], own])


def _write_ring(lines: Tensor, rings: Tensor, batch: Batch) -> None:
    for row in _rows(batch) if rings.numel() else ():
        rings[row.slot, row.position % rings.shape[1]] = lines[row.line]


def _pool(inputs: Tensor, compressor: Compressor) -> Tensor:
    ratio, size = compressor.ratio, len(compressor.norm)
    values, logits = inputs.chunk(2, 1)
    logits = logits + compressor.offsets.repeat(len(inputs) // ratio, 1)
    values, logits = (torch.cat([each[:-ratio, :size], each[-ratio:, -size:]]) for each in (values, logits))
    return (values * logits.softmax(0)).sum(0)


def _places(entries: Tensor, ratio: int, pages: Tensor) -> tuple[Tensor, Tensor]:
    last = (entries + 1) * ratio - 1
    return pages[last // PAGE_TOKENS].long(), last % PAGE_TOKENS // ratio


def _turn(x: Tensor, latent: LatentParams, position: int) -> Tensor:
    angles, still = (position * latent.inv_freq).double(), x.shape[-1] - 2 * len(latent.inv_freq)
    cos, sin, a, b = angles.cos().float(), angles.sin().float(), x[..., still::2], x[..., still + 1 :: 2]
    return torch.cat([x[..., :still], torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)], -1)
