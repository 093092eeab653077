"""Launches the kernels of sparse attention. No grid depends on a position, so a CUDA graph can capture them."""

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.latent.cuda import SELECT
from tandem.kernels.ops.latent.interface import INDEX_SCORE_BYTES
from tandem.kernels.ops.sparse_attention.interface import (
    PAGE_BLOCKS,
    Indexer,
    IndexerState,
    SparseAttentionOps,
    decode_splits,
)
from tandem.kernels.runtime.launch import Kernel, Launcher

_WARPS, _SCORED_TOGETHER, _JOIN_WARPS = 4, 8, 8  # These match block_index.cu and sparse_attention.cu.
_SCORE_BLOCKS_PER_SM = 4


class CudaSparseAttention(SparseAttentionOps):
    launch: Launcher

    def store_block_keys(self, projected: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        queries = projected.new_empty(len(projected), indexer.heads * indexer.size, dtype=torch.float16)
        self.launch(
            Kernel("block_index.cu", f"store_block_keys<{indexer.size}>", _WARPS, 4 * _WARPS * indexer.size),
            (len(projected), indexer.heads // _WARPS + 1, 1),
            *(projected, queries, state.keys, state.raw_keys, indexer.query_norm, indexer.key_norm, indexer.inv_freq),
            *(batch.positions, batch.slots, batch.spans, batch.page_table, batch.rope_positions, batch.rope_offsets),
            *(len(batch.spans), batch.page_table.shape[1], indexer.heads, len(indexer.inv_freq)),
            *(state.raw_keys.shape[1], int(batch.invariant), float(indexer.rope_scale), float(indexer.epsilon)),
        )
        return queries

    def select_blocks(self, queries: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        pages, sequences, top_k = batch.page_table.shape[1], len(batch.spans), indexer.top_k
        together = min(len(queries), max(1, INDEX_SCORE_BYTES // (4 * pages * PAGE_BLOCKS)))
        scores = queries.new_empty(together, pages, PAGE_BLOCKS, dtype=torch.float32)
        selected = batch.positions.new_empty(len(queries), top_k)
        score = Kernel("block_index.cu", f"score_blocks<{indexer.heads}, {indexer.size}>", _WARPS)
        for first in range(0, len(queries), together):
            tokens = min(together, len(queries) - first)
            most_runs = min(tokens, tokens // _SCORED_TOGETHER + sequences)
            self.launch(
                score,
                (max(most_runs, _SCORE_BLOCKS_PER_SM * self.launch.num_sms), 1, 1),
                *(queries, state.keys, scores, batch.positions, batch.slots, batch.spans, batch.page_table),
                *(sequences, pages, first, first + tokens, top_k),
            )
            self.launch(SELECT, (tokens, 1, 1), scores, selected[first:], batch.positions[first:], pages, top_k)
        return selected

    def sparse_attention(self, q: Tensor, cache: Tensor, selected: Tensor, batch: Batch, scale: float) -> Tensor:
        kv_heads, size, bits = cache.shape[2], kv_cache.head_size(cache), kv_cache.type_of(cache).bits
        tokens, heads, top_k = len(q), q.shape[1] // size, selected.shape[1]
        group, splits, out = heads // kv_heads, decode_splits(top_k) if batch.invariant else 1, torch.empty_like(q)
        parts = q.new_empty(tokens, heads, splits, size + 4, dtype=torch.float32) if batch.invariant else out
        function = f"sparse_attention<{size}, {bits}, {int(batch.invariant)}>"
        self.launch(
            Kernel("sparse_attention.cu", function, 1, 2 * 16 * (size + 32)),
            (tokens, splits, kv_heads * -(-group // 16)),
            *(q, cache, selected, parts, batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1]),
            *(kv_heads, group, top_k, float(scale)),
        )
        if batch.invariant:
            join = Kernel("sparse_attention.cu", f"join_sparse<{size}, {splits}>", _JOIN_WARPS, 4 * _JOIN_WARPS * size)
            self.launch(join, (tokens, heads, 1), parts, out, batch.positions, top_k)
        return out
