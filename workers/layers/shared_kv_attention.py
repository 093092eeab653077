"""Attention with queries alone, over the cache that a layer of another model has written."""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention.check import check_query_rope
from tandem.kernels.ops.attention.interface import AttentionMask, AttentionParams
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.norm.check import check_norm
from tandem.placement.schema.footprint import CacheFootprint, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.rope import RoPE
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class SharedKVBatch(Batch):
    """Its rows lie just past the end of what is cached."""

    cached: Batch  # the same rows, each at its sequence's last cached position


@dataclass(frozen=True)
class SharedKVAttention:
    """It is split as its source is, and must be loaded after it, by the same loader."""

    source: Attention
    norm: WeightSpec
    queries: WeightSpec
    query_norm: WeightSpec
    output: WeightSpec
    rotary: RoPE
    epsilon: float
    mask: AttentionMask

    @classmethod
    def read(
        cls, header: Header, layer: int, rotary: RoPE, source: Attention, mask: AttentionMask
    ) -> "SharedKVAttention":
        at, width, size, axis = f"blk.{layer}.attn_", header.count("embedding_length"), source.size, source.axis
        if (heads := header.count("attention.head_count", layer=layer), rotary.size) != (axis.units, size):
            header.refuse(
                f"layer {layer} has {heads} heads of {rotary.size}, "
                f"but the target's layer whose cache it reads has {axis.units} of {size}"
            )
        return cls(
            source=source,
            norm=header.parameter(f"{at}norm.weight", width),
            queries=header.parameter(f"{at}q.weight", heads * size, width, shard=ShardSpec(axis, "rows", size)),
            query_norm=header.parameter(f"{at}q_norm.weight", size),
            output=header.parameter(f"{at}output.weight", width, heads * size, shard=ShardSpec(axis, "columns", size)),
            rotary=rotary,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
            mask=mask,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.norm, self.queries, self.query_norm, self.output

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        queries = Check(check_query_rope, (self.source.size, limits.cache_type, self.source.values))
        return *self.source.checks(limits), queries, Check(check_norm, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        axis = self.source.axis
        attention = scratch.attention(axis.units, axis.units // axis.group, self.source.size)
        return scratch.matmul(*self.queries.shape) + attention

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return ()

    def load(self, loader: WeightLoader) -> Forward | None:
        source, kernels = self.source, loader.kernels
        if not (count := len(loader.rows(self.queries)) // source.size):
            return None
        heads = AttentionParams(
            num_heads=count,
            num_kv_heads=0,
            head_dim=source.size,
            inv_freq=self.rotary.frequencies.to(kernels.device),
            interleaved=self.rotary.adjacent_pairs,
            rope_scale=self.rotary.magnitude,
            query_norm=loader.vector(self.query_norm),
            epsilon=self.epsilon,
            value_mode=source.values,  # It has none. This picks the kernel that its source has loaded.
        )
        (cache, rings), scale = loader.caches[source.axis], source.scale or source.size**-0.5
        weight, project, no_heads = loader.matrix(self.queries), loader.projection(self.output), cache[:, :, :0]

        def forward(x: Tensor, batch: Batch) -> Tensor:
            assert isinstance(batch, SharedKVBatch)
            now, cached = (rings.direct(each) if rings else each for each in (batch, batch.cached))
            queries = kernels.rope_and_cache(kernels.linear(x, weight, True), heads, no_heads, now)
            return project(kernels.paged_attention(queries, cache, cached, scale, self.mask), True)

        return forward
