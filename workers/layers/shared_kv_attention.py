"""Attention that projects only queries, and reads the KV cache that an earlier layer or another model has written."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention.check import check_query_rope
from tandem.kernels.ops.attention.interface import AttentionMask, AttentionParams
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.norm.check import check_norm
from tandem.placement.schema.footprint import ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.layers.rope import RoPE
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class SharedKVBatch(Batch):
    """A drafter's batch, whose tokens lie just past the end of the KV cache."""

    cached: Batch  # It has the same tokens, each at its sequence's last cached position.


def last_tokens(batch: Batch) -> tuple[Tensor, Batch]:
    """Return the index of each span's last token in a prefill, and the batch of only those tokens.

    Layers that store no keys or values need to compute no others.
    """
    rows = batch.spans.sum(1) - 1
    firsts = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    names = "positions", "slots", "tokens", "layer_inputs", "rope_positions", "last_visible"
    picked = {name: each[rows] for name in names if (each := getattr(batch, name)) is not None}
    return rows, replace(batch, spans=torch.stack([firsts, torch.ones_like(firsts)], 1), longest=1, **picked)


@dataclass(frozen=True)
class SharedKVAttention(Sublayer):
    """It is sharded as `source` is, and must be loaded after it in the same rank."""

    source: Attention
    norm: WeightSpec
    q_proj: WeightSpec
    q_norm: WeightSpec
    o_proj: WeightSpec
    rope: RoPE
    epsilon: float
    mask: AttentionMask

    @classmethod
    def read(
        cls, header: Header, layer: int, rope: RoPE, source: Attention, mask: AttentionMask
    ) -> "SharedKVAttention":
        at, hidden_size, head_dim, axis = f"blk.{layer}.attn_", header.hidden_size, source.head_dim, source.axis
        if (heads := header.count("attention.head_count", layer=layer), rope.head_dim) != (axis.units, head_dim):
            header.refuse(
                f"layer {layer} has {heads} heads of {rope.head_dim}, "
                f"but the layer whose cache it reads has {axis.units} of {head_dim}"
            )
        by_rows, by_columns = ShardSpec(axis, "rows", head_dim), ShardSpec(axis, "columns", head_dim)
        return cls(
            source=source,
            norm=header.weight(f"{at}norm.weight", hidden_size),
            q_proj=header.weight(f"{at}q.weight", heads * head_dim, hidden_size, shard=by_rows),
            q_norm=header.weight(f"{at}q_norm.weight", head_dim),
            o_proj=header.weight(f"{at}output.weight", hidden_size, heads * head_dim, shard=by_columns),
            rope=rope,
            epsilon=header.epsilon,
            mask=mask,
        )

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        queries = Check(check_query_rope, (self.source.head_dim, config.cache_type, self.source.value_mode))
        return *self.source.checks(config), queries, Check(check_norm, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        axis = self.source.axis
        attention = scratch.attention(axis.units, axis.units // axis.group, self.source.head_dim)
        return scratch.matmul(*self.q_proj.shape) + attention

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module = LoadedSharedKVAttention(self, loader, kv_cache) if loader.rows(self.q_proj) else None
        return LoadedSublayer(loader.vector(self.norm), (module,))


class LoadedSharedKVAttention(Module):
    def __init__(self, spec: SharedKVAttention, loader: WeightLoader, kv_cache: KVCache) -> None:
        source = spec.source
        self.kernels, self.mask, self.scale = loader.kernels, spec.mask, source.scale or source.head_dim**-0.5
        self.params = AttentionParams(
            num_heads=len(loader.rows(spec.q_proj)) // source.head_dim,
            num_kv_heads=0,
            head_dim=source.head_dim,
            inv_freq=spec.rope.inv_freq.to(loader.kernels.device),
            interleaved=spec.rope.interleaved,
            rope_scale=spec.rope.scale,
            query_norm=loader.vector(spec.q_norm),
            epsilon=spec.epsilon,
            value_mode=source.value_mode,  # There are no values, but this picks the kernel that `source` has loaded.
        )
        self.q_proj, self.o_proj = loader.matrix(spec.q_proj), RowParallelLinear(spec.o_proj, loader)
        self.cache, self.window = kv_cache.attention[source.axis]
        self._no_heads = self.cache[:, :, :0]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, invariant = self.kernels, batch.invariant
        batches = batch, batch.cached if isinstance(batch, SharedKVBatch) else batch
        current, cached = map(self.window.in_ring, batches) if self.window else batches
        queries = kernels.rope_and_cache(
            kernels.linear(x, self.q_proj, invariant), self.params, self._no_heads, current
        )
        return self.o_proj(kernels.paged_attention(queries, self.cache, cached, self.scale, self.mask), invariant)
