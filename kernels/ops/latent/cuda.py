"""Launches the kernels of latent attention. No grid depends on a position, so a CUDA graph can capture them."""

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.latent.interface import INDEX_SCORE_BYTES, LATENT_SPLITS, LatentOps, LatentParams, LatentState
from tandem.kernels.runtime.launch import Kernel, Launcher

_KEYS, _TEAM = 32, 4  # These match latent_attention.cu.
_PREFILL_TILES = 2  # Twice as many would spill registers.
_SCORE_WARPS, _SELECT_WARPS = 4, 16
_WRITE_RING = Kernel("latent_store.cu", "write_ring", 8)
SELECT = Kernel("latent_index.cu", f"index_top_k<{_SELECT_WARPS}>", _SELECT_WARPS, 4 * (2050 + 2 * _SELECT_WARPS))


class CudaLatent(LatentOps):
    launch: Launcher

    def store_latent(
        self, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        (tokens, width), (rank, size, inputs, _), compressors = projected.shape, latent.sections, latent.compressors
        for_queries, entries = (projected.new_empty(tokens, each, dtype=torch.float16) for each in (rank, size))
        ratio, span = (compressors[0].ratio, compressors[0].span) if compressors else (0, 0)
        index_size, absent = len(compressors[1].norm) if latent.index_topk else 0, (None,) * (2 - len(compressors))
        self.launch(
            Kernel("latent_store.cu", f"store_latent<{rank}, {size}, {index_size}, {ratio}, {span}>", 8, 4 * 8),
            (tokens, 2 + bool(compressors) + len(compressors), 1),
            *(projected, for_queries, entries, state.inputs, *state.pooled, *absent),
            *(latent.query_norm, latent.norm, latent.inv_freq),
            *(*(tensor for each in compressors for tensor in (each.offsets, each.norm)), *absent, *absent),
            *(batch.positions, batch.slots, batch.spans, batch.page_table, len(batch.spans), batch.page_table.shape[1]),
            *(width, state.inputs.shape[1], len(latent.inv_freq), int(batch.invariant), float(latent.epsilon)),
        )
        if compressors and not batch.invariant:
            _write_ring(self.launch, projected[:, rank + size : rank + size + inputs], state.inputs, batch)
        return for_queries, entries

    def index_top_k(
        self, queries: Tensor, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        heads, (_, page_entries, size), pages = latent.index_heads, state.pooled[1].shape, batch.page_table.shape[1]
        together = min(len(queries), max(1, INDEX_SCORE_BYTES // (4 * pages * page_entries)))
        scores = queries.new_empty(together, pages, page_entries)
        selected = batch.positions.new_empty(len(queries), latent.index_topk)
        function = f"score_entries<{heads}, {size}, {_SCORE_WARPS}>"
        score = Kernel("latent_index.cu", function, _SCORE_WARPS, 2 * heads * (size + 32) + 4 * size)
        for first in range(0, len(queries), together):
            tokens, positions = min(together, len(queries) - first), batch.positions[first:]
            self.launch(
                score,
                (tokens, min(-(-self.launch.num_sms // tokens), -(-pages // _SCORE_WARPS)), 1),
                *(queries[first:, -heads * size :], projected[first:, -heads:], state.pooled[1], scores),
                *(latent.inv_freq, positions, batch.slots[first:], batch.page_table, pages),
                *(queries.shape[1], projected.shape[1], len(latent.inv_freq), latent.index_topk),
            )
            self.launch(SELECT, (tokens, 1, 1), scores, selected[first:], positions, pages, latent.index_topk)
        return selected

    def latent_attention(
        self, q: Tensor, kv: Tensor, indices: Tensor | None, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        tokens, heads, size, group_heads = len(q), latent.heads, latent.size, latent.heads // latent.groups
        tiles, splits = (1, LATENT_SPLITS) if batch.invariant else (min(_PREFILL_TILES, -(-heads // 16)), 1)
        out = kv.new_empty(latent.groups, tokens, group_heads * size)
        parts = q.new_empty(tokens, heads, splits, size + 4) if batch.invariant else None
        pooled, ratio = (state.pooled[0], latent.compressors[0].ratio) if latent.compressors else (None, 0)
        arguments = (
            *(q, kv, state.window, pooled, indices, parts, out, latent.sinks, latent.inv_freq),
            *(batch.positions, batch.slots, batch.spans, batch.page_table, len(batch.spans), batch.page_table.shape[1]),
            *(q.shape[1], heads, group_heads, len(latent.inv_freq), latent.window, state.window.shape[1]),
            *(ratio, latent.index_topk, int(latent.causal), float(latent.epsilon)),
        )
        warps = _TEAM * tiles
        # Shared memory holds two stages, the scores and the angles.
        shared_bytes = 2 * 2 * _KEYS * (size + 8) + 4 * warps * 16 * _KEYS + 4 * size
        kernel = Kernel("latent_attention.cu", f"latent_attention<{size}, {tiles}, {splits}>", warps, shared_bytes)
        self.launch(kernel, (tokens, -(-heads // (16 * tiles)), splits), *arguments)
        if batch.invariant:
            join = Kernel("latent_attention.cu", f"join_latent<{size}, {splits}>", size // 64)
            self.launch(join, (tokens, heads + latent.causal, 1), *arguments)
        elif latent.causal:
            _write_ring(self.launch, kv, state.window, batch)
        return out

    def store_window(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        _write_ring(self.launch, entries, state.window, batch)


def _write_ring(launch: Launcher, lines: Tensor, rings: Tensor, batch: Batch) -> None:
    spans = batch.positions, batch.slots, batch.spans, len(batch.spans)
    sizes = lines.stride(0) * lines.itemsize, lines.shape[1] * lines.itemsize, rings.shape[1]
    launch(_WRITE_RING, (len(lines), 1, 1), lines, rings, *spans, *sizes)
