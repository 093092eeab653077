"""Grouped-query attention over the paged KV cache, sharded by heads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.activation.check import check_sigmoid_gate
from tandem.kernels.ops.attention.check import check_attention, check_attention_sinks
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask, AttentionParams, ValueMode
from tandem.kernels.ops.attention.kv_cache import CACHE_BLOCK, CACHE_TYPES
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.norm.check import check_biased_norm
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.kv_cache.sliding_window import spare_pages
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.layers.rope import RoPE
from tandem.workers.protocol.step import max_span_tokens, rollback_tokens
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class Attention(Sublayer):
    norm: WeightSpec
    qkv_proj: tuple[WeightSpec, ...]  # It has no V if the values are made from the keys.
    qkv_bias: tuple[WeightSpec, ...]
    qk_norms: tuple[WeightSpec, ...]
    o_proj: WeightSpec
    axis: ShardAxis
    rope: RoPE
    epsilon: float
    gated: bool  # In the Q matrix, each head's rows are followed by as many rows of a gate on its output.
    mask: AttentionMask = CAUSAL  # With a sliding window, each slot keeps only a ring of pages.
    prefill_only_stores: bool = False  # A drafter's prefill writes the KV cache and does not attend.
    value_mode: ValueMode = "plain"
    scale: float | None = None  # It replaces 1 / sqrt(head_dim) as the factor of the scores.
    sinks: WeightSpec | None = None  # Each head has one more score in its softmax, which carries no value.
    o_bias: WeightSpec | None = None
    is_shared: bool = False  # Later layers attend to this layer's KV cache.

    @classmethod
    def read(
        cls,
        header: Header,
        layer: int,
        rope: RoPE,
        *,
        bias: bool = False,
        output_bias: bool = False,
        sinks: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        input_size: int | None = None,
        value_mode: ValueMode = "plain",
    ) -> "Attention":
        at, hidden_size, head_dim = f"blk.{layer}.attn_", header.hidden_size, rope.head_dim
        heads = header.count("attention.head_count", layer=layer)
        kv_heads = header.count("attention.head_count_kv", heads, layer)
        if heads % kv_heads:
            header.refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
        axis = ShardAxis(f"blk.{layer}.heads", heads, heads // kv_heads)
        by_kv_head = ShardSpec(axis, "rows", head_dim, by_group=True)
        parts = [("q", heads, ShardSpec(axis, "rows", head_dim * (1 + gated))), ("k", kv_heads, by_kv_head)]
        if value_mode != "normed keys":
            parts.append(("v", kv_heads, by_kv_head))
        by_head = ShardSpec(axis, "columns", head_dim)
        return cls(
            norm=header.weight(f"{at}norm.weight", hidden_size),
            qkv_proj=tuple(
                header.weight(f"{at}{name}.weight", count * shard.size, input_size or hidden_size, shard=shard)
                for name, count, shard in parts
            ),
            qkv_bias=tuple(
                header.weight(f"{at}{name}.bias", count * shard.size, shard=replace(shard, along="columns"))
                for name, count, shard in parts
                if bias
            ),
            qk_norms=tuple(header.weight(f"{at}{name}_norm.weight", head_dim) for name in "qk" if qk_norm),
            o_proj=header.weight(f"{at}output.weight", hidden_size, heads * head_dim, shard=by_head),
            axis=axis,
            rope=rope,
            epsilon=header.epsilon,
            gated=gated,
            value_mode=value_mode,
            sinks=header.weight(f"{at}sinks.weight", heads, shard=replace(by_head, size=1)) if sinks else None,
            o_bias=header.weight(f"{at}output.bias", hidden_size) if output_bias else None,
        )

    @property
    def head_dim(self) -> int:
        return self.rope.head_dim

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        common = self.head_dim, self.rope.interleaved, config.cache_type, self.mask
        attention = Check(check_attention, common if self.value_mode == "plain" else (*common, self.value_mode))
        optional = (
            (self.gated, Check(check_sigmoid_gate)),
            (self.sinks, Check(check_attention_sinks, (self.head_dim, config.cache_type, self.mask))),
            (self.o_bias, Check(check_biased_norm, self.norm.shape)),
        )
        return attention, *(check for needed, check in optional if needed)

    def scratch_bytes(self, scratch: Scratch) -> int:
        qkv = scratch.matmul(sum(each.shape[0] for each in self.qkv_proj), self.qkv_proj[0].shape[1])
        return qkv + scratch.attention(self.axis.units, self.axis.units // self.axis.group, self.head_dim)

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        cache_type = CACHE_TYPES[config.cache_type]
        if cache_type.quantised and self.head_dim % CACHE_BLOCK:
            raise CheckpointError(
                f"the {config.cache_type} cache needs a head size that is a multiple of {CACHE_BLOCK}, "
                f"and this model's is {self.head_dim}. Use -ctk f16."
            )
        token_bytes = 2 * cache_type.entry_bytes(self.head_dim)
        if not self.mask.window:
            return (CacheFootprint(self.axis, token_bytes),)
        ring, spare = self._window_pages(config)
        return (CacheFootprint(self.axis, 0, (config.parallel * ring + spare) * PAGE_TOKENS * token_bytes),)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module, bias = self._load_heads(loader, kv_cache), loader.vector(self.o_bias) if self.o_bias else None
        return LoadedSublayer(loader.vector(self.norm), (module,), output_bias=bias)

    def _load_heads(self, loader: WeightLoader, kv_cache: KVCache) -> Module | None:
        if not (heads := len(loader.columns(self.o_proj)) // self.head_dim):
            return None
        kv_heads = len(loader.rows(self.qkv_proj[1])) // self.head_dim
        if self.mask.window:
            kv_cache.add_sliding_window(self.axis, kv_heads, self.head_dim, *self._window_pages(kv_cache.config))
        else:
            kv_cache.add_attention(self.axis, kv_heads, self.head_dim)
        return LoadedAttention(self, heads, kv_heads, loader, kv_cache)

    def _window_pages(self, config: EngineConfig) -> tuple[int, int]:
        """Return the number of pages in each slot's ring, and the number of spare pages.

        The ring is longer than the window because a snapshot may be two drafts behind the last position written.
        A shared ring also holds a whole chunk, which the later layers read after it is written.
        """
        window, drafted, chunk = self.mask.window, rollback_tokens(config), config.prefill_chunk
        if self.prefill_only_stores:
            tokens, spare = max(window + drafted, chunk), 0
        elif self.is_shared:
            tokens, spare = window + max(drafted, chunk), 0
        else:
            tokens, spare = window + max(drafted, PAGE_TOKENS), spare_pages(chunk)
        return -(-tokens // PAGE_TOKENS) + 1, spare


class LoadedAttention(Module):
    def __init__(self, spec: Attention, heads: int, kv_heads: int, loader: WeightLoader, kv_cache: KVCache) -> None:
        self.kernels, self.mask, self.scale = loader.kernels, spec.mask, spec.scale or spec.head_dim**-0.5
        query_norm, key_norm = [loader.vector(each) for each in spec.qk_norms] or (None, None)
        self.params = AttentionParams(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=spec.head_dim,
            inv_freq=spec.rope.inv_freq.to(loader.kernels.device),
            interleaved=spec.rope.interleaved,
            rope_scale=spec.rope.scale,
            bias=torch.cat([loader.vector(each) for each in spec.qkv_bias]) if spec.qkv_bias else None,
            query_norm=query_norm,
            key_norm=key_norm,
            epsilon=spec.epsilon,
            value_mode=spec.value_mode,
        )
        if spec.gated:
            self.qkv_proj, self.gate_proj = loader.deinterleave(spec.qkv_proj[0], spec.head_dim, *spec.qkv_proj[1:])
        else:
            self.qkv_proj, self.gate_proj = loader.matrix(*spec.qkv_proj), None
        self.o_proj = RowParallelLinear(spec.o_proj, loader)
        self.sinks, self._is_shared = loader.vector(spec.sinks) if spec.sinks else None, spec.is_shared
        self.cache, self.window = kv_cache.attention[spec.axis]
        if not self.window:
            self.kernels.register_attention(heads, self.cache, max_span_tokens(kv_cache.config))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self._attend(x, batch), batch.invariant)

    def in_blocks(self, x: Tensor, batch: Batch, tokens: int) -> Iterator[Tensor]:
        return self.o_proj.in_blocks(self._attend(x, batch), tokens)

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, cache = self.kernels, self.cache
        write_back = None
        if window := self.window:
            batch, write_back = (window.in_ring(batch), None) if self._is_shared else window.for_attention(batch)
        qkv = kernels.linear(x, self.qkv_proj, batch.invariant)
        queries = kernels.rope_and_cache(qkv, self.params, cache, batch)
        attended = kernels.paged_attention(queries, cache, batch, self.scale, self.mask, self.sinks)
        del queries  # The plan's scratch memory does not cover temporaries past their last use.
        if write_back:
            kernels.rope_and_cache(qkv, self.params, cache, write_back)
        del qkv
        if self.gate_proj is not None:
            attended = kernels.sigmoid_gate(attended, kernels.linear(x, self.gate_proj, batch.invariant))
        return attended

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        qkv = self.kernels.linear(x, self.qkv_proj, batch.invariant)
        self.kernels.rope_and_cache(qkv, self.params, self.cache, self.window.in_ring(batch) if self.window else batch)
