"""Qwen3.8-Flash-Next's gated attention, in which an indexer selects the blocks that each token sees.

The attention is sharded by heads. Every rank runs the whole indexer, and keeps all its keys.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.latent.interface import INDEX_SCORE_BYTES
from tandem.kernels.ops.sparse_attention.check import check_indexer, check_sparse_attention
from tandem.kernels.ops.sparse_attention.interface import (
    BLOCK_TOKENS,
    PAGE_BLOCKS,
    ROTARY_ITEMS,
    Indexer,
    IndexerState,
    decode_splits,
)
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.attention import Attention, LoadedAttention
from tandem.workers.layers.base import LoadedSublayer, Module, Wrapper
from tandem.workers.layers.rope import RoPE
from tandem.workers.protocol.step import rollback_tokens
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_MAX_RANKS = 1 << 10
_MAX_INDEX_HEADS, _MAX_BUDGET = 16, 1 << 14


@dataclass(frozen=True)
class SparseAttention(Wrapper):
    inner: Attention
    index_proj: tuple[WeightSpec, WeightSpec]  # They give the indexer's queries and its raw key.
    index_norms: tuple[WeightSpec, WeightSpec]
    top_k: int
    max_positions: int

    @classmethod
    def read(cls, header: Header, layer: int, rope: RoPE) -> "SparseAttention":
        at, keys = f"blk.{layer}.indexer.", ("head_count", "key_length", "top_k")
        heads, size, budget = (header.count(f"attention.indexer.{key}") for key in keys)
        if rope.head_dim % 64 or rope.head_dim > 256:
            header.refuse(f"sparse attention needs a head size of 64, 128, 192 or 256, not {rope.head_dim}")
        if heads > _MAX_INDEX_HEADS or size % 32 or not 2 * len(rope.inv_freq) <= size <= 256:
            header.refuse(
                f"the indexer may have up to {_MAX_INDEX_HEADS} heads, whose size is a multiple of 32 from the rotary "
                f"size to 256; it has {heads} of {size}"
            )
        if budget % BLOCK_TOKENS or budget > _MAX_BUDGET:
            header.refuse(f"attention.indexer.top_k must be a multiple of 4 up to {_MAX_BUDGET:,}, not {budget:,}")
        return cls(
            inner=Attention.read(header, layer, rope, qk_norm=True, gated=True),
            index_proj=(
                header.weight(f"{at}q_proj.weight", heads * size, header.hidden_size),
                header.weight(f"{at}k_proj.weight", size, header.hidden_size),
            ),
            index_norms=(header.weight(f"{at}q_norm.weight", size), header.weight(f"{at}k_norm.weight", size)),
            top_k=budget // BLOCK_TOKENS,
            max_positions=header.count("context_length"),
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, *self.index_proj, *self.index_norms

    @property
    def index_size(self) -> int:
        return self.index_proj[1].shape[0]

    @property
    def index_heads(self) -> int:
        return self.index_proj[0].shape[0] // self.index_size

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        indexer = Check(check_indexer, (self.index_heads, self.index_size, self.top_k))
        sparse = Check(check_sparse_attention, (self.inner.head_dim, config.cache_type, self.top_k))
        return *self.inner.checks(config), indexer, sparse

    def scratch_bytes(self, scratch: Scratch) -> int:
        """The selection outlives the indexer's other temporaries."""
        inner, (queries, hidden_size) = self.inner, self.index_proj[0].shape
        token_scores = 4 * -(-self.max_positions // PAGE_TOKENS) * PAGE_BLOCKS
        scores = min(scratch.tokens * token_scores, max(INDEX_SCORE_BYTES, token_scores))
        indexing = scratch.matmul(queries + self.index_size, hidden_size) + scores
        splits = decode_splits(self.top_k) if scratch.kind == "cuda" and scratch.invariant else 0
        attending = scratch.matmul(sum(each.shape[0] for each in inner.qkv_proj), hidden_size)
        attending += 4 * scratch.tokens * inner.axis.units * (1 + splits) * (inner.head_dim + 4)
        return 4 * scratch.tokens * self.top_k + max(indexing, attending)

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        # To the planner, the indexer's cache is the one group of an axis that every rank has a part of.
        axis = ShardAxis(f"{self.inner.axis.name}.indexer", _MAX_RANKS, _MAX_RANKS)
        token_bytes = _key_dtype(config).itemsize * self.index_size // BLOCK_TOKENS
        return *self.inner.caches(config), CacheFootprint(axis, token_bytes, 4 * math.prod(self._ring_shape(config)))

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        loaded, dtype = self.inner.load(loader, kv_cache), _key_dtype(kv_cache.config)
        items = self.index_size * dtype.itemsize // kv_cache.cache_type.dtype.itemsize
        keys = kv_cache.add_paged((PAGE_BLOCKS, items)).view(dtype)
        state = IndexerState(keys, kv_cache.add_state(self._ring_shape(kv_cache.config)))
        (attention,) = loaded.modules
        if not isinstance(attention, LoadedAttention):
            return loaded
        return replace(loaded, modules=(LoadedSparseAttention(self, attention, state, loader),))

    def _ring_shape(self, config: EngineConfig) -> tuple[int, ...]:
        return config.parallel, BLOCK_TOKENS - 1 + rollback_tokens(config), self.index_size + ROTARY_ITEMS


class LoadedSparseAttention(Module):
    def __init__(
        self, spec: SparseAttention, attention: LoadedAttention, state: IndexerState, loader: WeightLoader
    ) -> None:
        self.kernels, self.attention, self.state, params = loader.kernels, attention, state, attention.params
        self.index_proj, (query_norm, key_norm) = loader.matrix(*spec.index_proj), map(loader.vector, spec.index_norms)
        self.indexer = Indexer(
            spec.index_heads, spec.top_k, query_norm, key_norm, params.inv_freq, params.rope_scale, params.epsilon
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attention.o_proj(self._attend(x, batch), batch.invariant)

    def in_blocks(self, x: Tensor, batch: Batch, tokens: int) -> Iterator[Tensor]:
        return self.attention.o_proj.in_blocks(self._attend(x, batch), tokens)

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, attention = self.kernels, self.attention
        selected = kernels.select_blocks(self._index(x, batch), self.indexer, self.state, batch)
        qkv = kernels.linear(x, attention.qkv_proj, batch.invariant)
        queries = kernels.rope_and_cache(qkv, attention.params, attention.cache, batch)
        del qkv  # The plan's scratch memory does not cover temporaries past their last use.
        attended = kernels.sparse_attention(queries, attention.cache, selected, batch, attention.scale)
        return kernels.sigmoid_gate(attended, kernels.linear(x, attention.gate_proj, batch.invariant))

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        self._index(x, batch)
        self.attention.store_kv(x, batch)

    def _index(self, x: Tensor, batch: Batch) -> Tensor:
        """Store the indexer's keys, and return its queries."""
        projected = self.kernels.linear(x, self.index_proj, batch.invariant)
        return self.kernels.store_block_keys(projected, self.indexer, self.state, batch)


def _key_dtype(config: EngineConfig) -> torch.dtype:
    """The indexer's keys are small, and are not quantised with the KV cache."""
    return torch.float32 if config.cache_type == "f32" else torch.float16
