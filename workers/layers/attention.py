"""Grouped-query attention over the paged cache, split by heads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.activation.check import check_sigmoid_gate
from tandem.kernels.ops.attention.check import check_attention
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask, AttentionParams, ValueMode
from tandem.kernels.ops.attention.kv_cache import CACHE_BLOCK, CACHE_TYPES
from tandem.kernels.ops.check import Check
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.kv_cache.sliding_window import spare_pages
from tandem.workers.layers.rope import RoPE
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class Storing:
    """A loaded branch whose cache can also be written alone, as a drafter's is from the target's features."""

    forward: Forward
    store: Callable[[Tensor, Batch], object]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.forward(x, batch)


@dataclass(frozen=True)
class Attention:
    norm: WeightSpec
    projections: tuple[WeightSpec, ...]  # queries, keys, and values unless the keys stand for them
    biases: tuple[WeightSpec, ...]  # likewise, or none
    head_norms: tuple[WeightSpec, ...]  # queries and keys, or none
    output: WeightSpec
    axis: ShardAxis
    size: int
    rotary: RoPE
    epsilon: float
    gated: bool  # each head's query rows are followed by as many rows of a gate on its output
    mask: AttentionMask = CAUSAL  # with a window, each slot keeps only a ring of pages
    stores_prompts: bool = False  # rather than attend over them
    values: ValueMode = "plain"
    scale: float | None = None  # of the scores, if not the usual

    @classmethod
    def read(
        cls,
        header: Header,
        layer: int,
        rotary: RoPE,
        *,
        biased: bool = False,
        head_norms: bool = False,
        gated: bool = False,
        inputs: int | None = None,
        values: ValueMode = "plain",
    ) -> "Attention":
        at, width, size = f"blk.{layer}.attn_", header.count("embedding_length"), rotary.size
        queries = header.count("attention.head_count", layer=layer)
        keys = header.count("attention.head_count_kv", queries, layer)
        if queries % keys:
            header.refuse(f"{queries} query heads cannot share {keys} KV heads")
        axis = ShardAxis(f"blk.{layer}.heads", queries, queries // keys)
        parts = [("q", queries, size * (1 + gated), False), ("k", keys, size, True)]
        if values != "normed keys":
            parts.append(("v", keys, size, True))
        return cls(
            norm=header.parameter(f"{at}norm.weight", width),
            projections=tuple(
                header.parameter(
                    f"{at}{name}.weight", heads * rows, inputs or width, shard=ShardSpec(axis, "rows", rows, by_group)
                )
                for name, heads, rows, by_group in parts
            ),
            biases=tuple(
                header.parameter(f"{at}{name}.bias", heads * rows, shard=ShardSpec(axis, "columns", rows, by_group))
                for name, heads, rows, by_group in parts
                if biased
            ),
            head_norms=tuple(header.parameter(f"{at}{name}_norm.weight", size) for name in "qk" if head_norms),
            output=header.parameter(
                f"{at}output.weight", width, queries * size, shard=ShardSpec(axis, "columns", size)
            ),
            axis=axis,
            size=size,
            rotary=rotary,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
            gated=gated,
            values=values,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.norm, *self.projections, *self.biases, *self.head_norms, self.output

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        usual = self.size, self.rotary.adjacent_pairs, limits.cache_type, self.mask
        attention = Check(check_attention, usual if self.values == "plain" else (*usual, self.values))
        return (attention, Check(check_sigmoid_gate)) if self.gated else (attention,)

    def scratch_bytes(self, scratch: Scratch) -> int:
        projected = sum(each.shape[0] for each in self.projections)
        return scratch.matmul(projected, self.projections[0].shape[1]) + scratch.attention(
            self.axis.units, self.axis.units // self.axis.group, self.size
        )

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        kind = CACHE_TYPES[limits.cache_type]
        if kind.quantised and self.size % CACHE_BLOCK:
            raise CheckpointError(
                f"the {limits.cache_type} cache needs a head size that is a multiple of {CACHE_BLOCK}, "
                f"and this model's is {self.size}. Use -ctk f16."
            )
        token_bytes = 2 * kind.entry_bytes(self.size)
        if not self.mask.window:
            return (CacheFootprint(self.axis, token_bytes),)
        ring, spare = self._ring_pages(limits)
        return (CacheFootprint(self.axis, 0, (limits.parallel * ring + spare) * PAGE_TOKENS * token_bytes),)

    def load(self, loader: WeightLoader) -> Forward | None:
        queries, keys = (
            len(loader.columns(self.output)) // self.size,
            len(loader.rows(self.projections[1])) // self.size,
        )
        if not queries:
            return None
        kernels, scale = loader.kernels, self.scale or self.size**-0.5
        query_norm, key_norm = [loader.vector(each) for each in self.head_norms] or (None, None)
        heads = AttentionParams(
            num_heads=queries,
            num_kv_heads=keys,
            head_dim=self.size,
            inv_freq=self.rotary.frequencies.to(kernels.device),
            interleaved=self.rotary.adjacent_pairs,
            rope_scale=self.rotary.magnitude,
            bias=torch.cat([loader.vector(each) for each in self.biases]) if self.biases else None,
            query_norm=query_norm,
            key_norm=key_norm,
            epsilon=self.epsilon,
            value_mode=self.values,
        )
        if self.gated:
            qkv, gates = loader.unzipped_matrices(self.projections[0], self.size, *self.projections[1:])
        else:
            qkv, gates = loader.matrix(*self.projections), None
        project, mask = loader.projection(self.output), self.mask
        if mask.window:
            cache, rings = loader.ring_cache(keys, self.size, *self._ring_pages(loader.engine_config))
        else:
            cache, rings = loader.paged_cache(keys, self.size), None
        loader.caches[self.axis] = cache, rings

        def store(x: Tensor, batch: Batch) -> None:
            projected = kernels.linear(x, qkv, batch.invariant)
            kernels.rope_and_cache(projected, heads, cache, rings.direct(batch) if rings else batch)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            now, afterwards = rings.passes(batch) if rings else (batch, None)
            projected = kernels.linear(x, qkv, batch.invariant)
            attended = kernels.paged_attention(
                kernels.rope_and_cache(projected, heads, cache, now), cache, now, scale, mask
            )
            if afterwards:
                kernels.rope_and_cache(projected, heads, cache, afterwards)
            del projected
            if gates is not None:
                attended = kernels.sigmoid_gate(attended, kernels.linear(x, gates, batch.invariant))
            return project(attended, batch.invariant)

        return Storing(forward, store)

    def _ring_pages(self, limits: EngineConfig) -> tuple[int, int]:
        """Each slot's, and the spare ones. A checkpoint may be two drafts behind the furthest position written."""
        window, drafted, chunk = self.mask.window, 2 * (1 + limits.draft_max), limits.prefill_chunk
        tokens = max(window + drafted, chunk) if self.stores_prompts else window + max(drafted, PAGE_TOKENS)
        return -(-tokens // PAGE_TOKENS) + 1, 0 if self.stores_prompts else spare_pages(chunk)
